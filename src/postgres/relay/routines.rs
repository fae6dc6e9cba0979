//! Keeps a client's scan in step with what its pool knows of stored code, and lends its backend for the polls.

use std::time::Instant;

use super::{BackendState, Relay};
use crate::{
    frontend::stored_code::{MAX_AGE, POLL_INTERVAL},
    postgres::{backend::ScriptError, routines::Need},
};

/// How far one client has kept up with its pool's routines.
#[derive(Default)]
pub struct RoutinesSeen {
    version: u64,
    /// The number of the last transaction before which a poll was tried. The first transaction has the number 1.
    polled_before: u64,
    /// The number of the last transaction after which a poll was considered.
    polled_after: u64,
}

impl Relay<'_> {
    #[inline]
    pub(super) fn follow_suspects(&mut self) {
        if self.routines.version != self.pool.routines.version() {
            self.take_new_suspects();
        }
    }

    #[cold]
    fn take_new_suspects(&mut self) {
        let (version, suspects) = self.pool.routines.suspects();
        self.routines.version = version;
        self.session.set_suspects(suspects);
        self.tracker().iter_mut().for_each(|tracker| tracker.handle_new_suspects());
    }

    /// Whether the transaction that is about to start must wait for a poll.
    #[inline]
    pub(super) fn needs_poll_first(&self, now: Instant) -> bool {
        self.pool.routines.is_older_than(MAX_AGE, now) && self.routines.polled_before != self.session.transactions + 1
    }

    /// Whether a poll is due now that the backend is idle. It says so at most once for each transaction.
    #[inline]
    pub(super) fn claim_poll(&mut self, now: Instant) -> bool {
        let ended = self.session.transactions;
        std::mem::replace(&mut self.routines.polled_after, ended) != ended
            && self.pool.routines.is_older_than(POLL_INTERVAL, now)
    }

    /// Brings the pool's suspects up to date on the client's backend. It fails only if that is lost.
    pub(super) async fn refresh_routines(&mut self, need: Need) -> Result<(), ScriptError> {
        let BackendState::Held(loan) = &mut self.backend else { return Ok(()) };
        if need == Need::Fresh {
            self.routines.polled_before = self.session.transactions + 1;
        }
        // A replica's catalog may be older than what is known, so only the primary is asked.
        if loan.server.is_replica {
            if need == Need::Fresh {
                self.suspect_anything();
            }
            return Ok(());
        }
        let outcome = self.pool.routines.refresh(loan, need).await;
        loan.server.is_broken |= outcome.is_err();
        let is_fresh = outcome?;
        // The transaction may have run code that it created and dropped, or that is not known yet.
        if need == Need::AfterDdl || need == Need::Poll && !is_fresh {
            self.suspect_anything();
        }
        self.follow_suspects();
        Ok(())
    }

    /// Makes the next probe ask about all that any code may do.
    pub(super) fn suspect_anything(&mut self) {
        let anything = self.pool.routines.anything();
        self.tracker().iter_mut().for_each(|tracker| tracker.suspect(&anything));
    }
}
