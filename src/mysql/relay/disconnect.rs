//! How a client's session ends, and what then becomes of its backend.

use std::fmt::Display;

use std::time::Instant;

use tokio::time::timeout;

use super::{Event, Relay};
use crate::{
    frontend::{ClientError, Mode},
    mysql::{
        tracker::{Interrupt, ServerSession},
        wire::{MyError, code},
    },
    net::LINGER,
    pool::{CloseReason, Ending, Signal},
};

#[derive(Debug)]
pub enum Disconnect {
    /// The client sent COM_QUIT.
    Goodbye,
    Vanished,
    /// The connection goes on with a new login, which this payload starts.
    ChangeUser(Box<[u8]>),
    /// The client's own `wait_timeout` has passed.
    Idle,
    /// leasepool ends the client with this error.
    Fatal(Ending, MyError),
}

impl Disconnect {
    pub(super) fn for_signals(signals: Signal) -> Self {
        Self::Fatal(Ending::of_signals(signals), ClientError::terminated(signals).into())
    }

    pub(super) fn lost(cause: &dyn Display) -> Self {
        Self::Fatal(Ending::BackendLost, code::NET_READ.with(format!("the connection to the server was lost: {cause}")))
    }
}

impl From<Disconnect> for Event {
    fn from(disconnect: Disconnect) -> Self {
        Self::Disconnect(Box::new(disconnect))
    }
}

impl From<Interrupt> for Event {
    fn from(interrupt: Interrupt) -> Self {
        match interrupt {
            Interrupt::SetUp => Self::SetUp,
            Interrupt::Settle => Self::Settle,
            Interrupt::Reset => Self::Reset,
            Interrupt::Kill(kill) => Self::Kill(kill),
            Interrupt::ChangeUser(payload) => Disconnect::ChangeUser(payload).into(),
            Interrupt::Fatal(ending, error) => Disconnect::Fatal(ending, *error).into(),
            Interrupt::ServerFault(cause) => Disconnect::lost(&cause).into(),
        }
    }
}

impl Relay<'_> {
    pub(super) async fn disconnect(&mut self, end: Disconnect) -> Disconnect {
        let may_interrupt = self.server().is_none_or(ServerSession::may_interrupt);
        let lease_end = self.loan.as_ref().and_then(|loan| loan.lease_end());
        self.note_activity(Instant::now());
        self.leak.clear(self.pool.name(), self.borrower);
        self.give_back();
        match &end {
            Disconnect::Fatal(ending, error) => {
                let ending = lease_end.filter(|_| *ending == Ending::BackendLost).map_or(*ending, Ending::of_eviction);
                self.pool.backends.note_ended(self.borrower, ending, &error.text);
                if may_interrupt {
                    self.session.write_fatal(error, &mut self.client.link.outbox);
                }
                self.client.link.hang_up().await;
            }
            Disconnect::Idle => {
                let error =
                    code::CLIENT_INTERACTION_TIMEOUT.with("the client was idle for longer than its wait_timeout");
                self.pool.backends.note_ended(self.borrower, Ending::ClientIdle, &error.text);
                // MariaDB only hangs up. MySQL numbers this error zero, which drivers take for a lost connection.
                if !self.session.dialect.is_mariadb {
                    error.write(&mut self.client.link.outbox, &mut 0);
                }
                self.client.link.hang_up().await;
            }
            Disconnect::Goodbye if self.client.link.is_congested() => {
                drop(timeout(LINGER, self.client.link.flush()).await)
            }
            _ => {}
        }
        end
    }

    fn give_back(&mut self) {
        self.ticket = None;
        let Some(mut loan) = self.take_loan() else { return };
        loan.has_served = true;
        let (server, is_session) = (&loan.server, self.session.rules.mode == Mode::Session);
        if server.is_broken {
            loan.discard(CloseReason::Broken);
        } else if server.is_busy() || !loan.link.is_empty() {
            loan.discard(CloseReason::Abandoned);
        } else if server.is_tainted() {
            loan.discard(CloseReason::Tainted);
        } else if !(server.is_free() && server.unread.is_empty() && server.shown.is_empty())
            || is_session && server.is_started()
        {
            loan.release_for_reset();
        } else {
            loan.server.finish();
            loan.release();
        }
    }
}
