//! Decides what becomes of a backend that is idle or lost: it goes back, or is probed first, or its client keeps it.

use std::time::Instant;

use super::{BackendState, Disconnect, Event, Relay};
use crate::{
    frontend::{
        Mode,
        pump::{MAX_BYTES_WITHOUT_BACKEND, Stop},
    },
    pool::{CloseReason, Ending, LoanStatus, Signal},
    postgres::{
        tracker::Tracker,
        wire::{PgError, sqlstate},
    },
};

impl Relay<'_> {
    pub(super) fn lose_backend(&mut self, error: &std::io::Error) -> Result<(), Event> {
        let can_hide_loss =
            self.tracker().is_some_and(|tracker| tracker.may_lose_backend() && tracker.server.may_interrupt());
        if !can_hide_loss {
            if let BackendState::Held(loan) = &mut self.backend {
                loan.server.is_broken = true;
            }
            let is_replica = self.tracker().is_some_and(|tracker| tracker.server.is_replica);
            let server = if is_replica { "a PostgreSQL replica" } else { "PostgreSQL" };
            let text = format!("the connection to {server} was lost: {error}");
            return Err(Disconnect::Fatal(Ending::BackendLost, PgError::new(sqlstate::CONNECTION_FAILURE, text)).into());
        }
        if let Some(loan) = self.take_loan() {
            self.note_move("its backend was lost");
            loan.discard(CloseReason::Broken);
        }
        self.client.may_resume = true;
        Ok(())
    }

    #[inline]
    pub(super) fn release_if_idle(&mut self, now: Instant) -> Result<(), Event> {
        let BackendState::Held(loan) = &mut self.backend else { return Ok(()) };
        let (backend, rules) = (&mut **loan, &self.rules);
        if backend.second_try.is_refused() && !(backend.server.awaits_bytes() || backend.server.is_in_batch()) {
            return Err(Event::SecondTry);
        }
        if backend.server.is_at_probe() {
            return Err(Event::Probe);
        }
        let tracker = Tracker { client: &mut self.session, server: &mut backend.server, rules };
        let is_about_to_start = !tracker.server.is_started() && self.client.stop == Stop::NeedsBackend;
        if !tracker.is_idle() || !backend.link.is_empty() || is_about_to_start && !tracker.server.is_broken {
            return Ok(());
        }
        if tracker.server.is_broken {
            return self.lose_backend(&std::io::Error::other("the server ended it"));
        }
        if tracker.needs_probe() {
            return Err(Event::Probe);
        }
        if self.claim_poll(now) {
            return Err(Event::Poll);
        }
        self.release_if_free(now)
    }

    /// Releases a backend that is idle and needs no probe, unless the client must keep it.
    #[inline]
    fn release_if_free(&mut self, now: Instant) -> Result<(), Event> {
        let BackendState::Held(loan) = &mut self.backend else { return Ok(()) };
        let rules = &self.rules;
        let mut tracker = Tracker { client: &mut self.session, server: &mut loan.server, rules };
        let is_recalled = tracker.server.is_recalled();
        let is_receiving =
            self.client.stop == Stop::NeedsBytes && self.client.link.inbox.len() >= MAX_BYTES_WITHOUT_BACKEND;
        match (tracker.can_move(), rules.mode) {
            (true, Mode::Transaction | Mode::Statement) if is_receiving && !is_recalled => Ok(()),
            (true, Mode::Transaction | Mode::Statement) => {
                // A request may have been waiting for the replica's backend to go back.
                self.client.may_resume |= tracker.server.is_replica;
                tracker.finish();
                self.take_loan().into_iter().for_each(|loan| loan.release_at(now));
                self.signals -= Signal::ROLE_CHECK;
                Ok(())
            }
            (true, Mode::Session) if rules.move_sessions && is_recalled => Err(Event::Move(None)),
            // After a failover, the client's locks and LISTENs on the old server are useless.
            _ if is_recalled && loan.status() == LoanStatus::Recalled(CloseReason::WrongServer) => {
                Err(Event::Move(Some(CloseReason::WrongServer)))
            }
            _ => self.next_chore().map_or(Ok(()), Err),
        }
    }

    /// Returns what is due for a client that keeps an idle backend.
    fn next_chore(&mut self) -> Option<Event> {
        if self.should_park() {
            Some(Event::Park)
        } else if self.retirement.as_ref().is_some_and(|retirement| retirement.may_try) {
            Some(Event::Relocate)
        } else {
            self.signals.contains(Signal::ROLE_CHECK).then_some(Event::RoleCheck)
        }
    }
}
