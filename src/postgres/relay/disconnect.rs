//! How a client's connection ends, and what then becomes of its backend.

use std::time::Instant;

use tokio::time::timeout;

use super::{BackendState, Event, Relay};
use crate::{
    frontend::{ClientError, Mode},
    net::LINGER,
    pool::{CloseReason, Ending, Signal},
    postgres::{
        backend::ScriptError,
        tracker::{Fault, Tracker},
        wire::{PgError, sqlstate},
    },
};

/// How a client's connection ends.
#[derive(Debug)]
pub enum Disconnect {
    /// The client sent Terminate.
    Goodbye,
    Vanished,
    /// leasepool ends the client with this error.
    Fatal(Ending, PgError),
}

impl Disconnect {
    pub(super) fn for_signals(signals: Signal) -> Self {
        Self::Fatal(Ending::of_signals(signals), ClientError::terminated(signals).into())
    }
}

impl From<(Ending, PgError)> for Disconnect {
    fn from((ending, error): (Ending, PgError)) -> Self {
        Self::Fatal(ending, error)
    }
}

impl From<ScriptError> for Disconnect {
    fn from(error: ScriptError) -> Self {
        Self::Fatal(Ending::BackendLost, error.to_pg_error())
    }
}

impl From<Disconnect> for Event {
    fn from(disconnect: Disconnect) -> Self {
        Self::Disconnect(Box::new(disconnect))
    }
}

impl From<Fault> for Event {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Client(ending, error) => Disconnect::Fatal(ending, error),
            Fault::Server(violation) => {
                Disconnect::Fatal(Ending::BackendLost, PgError::new(sqlstate::CONNECTION_FAILURE, violation))
            }
        }
        .into()
    }
}

impl Relay<'_> {
    pub(super) async fn disconnect(&mut self, end: &Disconnect) {
        self.listener = None;
        let may_interrupt = self.tracker().is_none_or(|tracker| tracker.server.may_interrupt());
        self.note_activity(Instant::now());
        self.leak.clear(self.pool.name(), self.borrower);
        let lease_end = match (end, &self.backend) {
            (Disconnect::Fatal(Ending::BackendLost, _), BackendState::Held(loan)) => loan.lease_end(),
            _ => None,
        };
        self.give_back();
        if let Disconnect::Fatal(ending, error) = end {
            let ending = lease_end.map_or(*ending, Ending::of_eviction);
            self.session.update_application_name(&mut self.borrower.application_name.lock());
            self.pool.backends.note_ended(self.borrower, ending, &error.text);
            if may_interrupt {
                error.write_fatal(&mut self.client.link.outbox);
            }
            self.client.link.hang_up().await;
        } else if matches!(end, Disconnect::Goodbye) && self.client.link.is_congested() {
            timeout(LINGER, self.client.link.flush()).await.ok();
        }
    }

    pub(super) fn discard_broken_backend(&mut self) {
        if let Some(loan) = self.take_loan() {
            loan.discard(CloseReason::Broken);
        }
    }

    pub(super) fn give_back(&mut self) {
        let Some(mut loan) = self.take_loan() else { return };
        let is_drained = loan.link.is_empty() && loan.server.probe_ahead.is_none();
        let mut tracker = Tracker { client: &mut self.session, server: &mut loan.server, rules: &self.rules };
        let is_session = self.rules.mode == Mode::Session && tracker.server.is_started();
        if tracker.server.is_broken {
            loan.discard(CloseReason::Broken);
        } else if !(is_drained && tracker.is_quiet()) {
            loan.discard(CloseReason::Abandoned);
        } else if tracker.is_tainted() {
            loan.discard(CloseReason::Tainted);
        } else if tracker.finish() || is_session {
            loan.release_for_reset();
        } else {
            loan.release();
        }
    }
}
