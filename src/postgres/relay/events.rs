//! What a client's task does off the path of its queries: probes, set-up, cancels and timeouts.

use std::time::Instant;

use tracing::warn;

use super::{BackendState, Disconnect, Event, Relay};
use crate::{
    frontend::{Mode, pump::Stop},
    pool::{Ending, Overdue, PoolHandle, Signal},
    postgres::{
        backend::{ProbeRequest, ScriptError},
        routines::Need,
        tracker::Tracker,
        wire::{PgError, sqlstate},
    },
};

impl Relay<'_> {
    pub(super) async fn handle(&mut self, event: Event) -> Result<(), Disconnect> {
        let holds_up_client = matches!(event, Event::SetUp | Event::Probe | Event::Poll);
        let _own_request = holds_up_client.then(|| self.borrower.begin_own_request());
        match (event, &mut self.backend) {
            (Event::Disconnect(end), _) => return Err(*end),
            (Event::Overdue, _) => self.handle_overdue().await?,
            (Event::Probe, BackendState::Held(loan)) if loan.server.is_in_transaction() => {
                loan.skip_probe_ahead().await?;
                self.pass_notifications();
            }
            (Event::Probe, _) => {
                self.probe().await?;
                // The ReadyForQuery waits, so that the backend is free by the time the client's next connection asks.
                if self.should_park() {
                    self.park().await?;
                }
            }
            (Event::Park, _) => self.park().await?,
            (Event::Relocate, _) => self.relocate().await?,
            (Event::RetirementTick, _) => self.handle_retirement_tick(),
            (Event::Poll, _) => {
                self.refresh_routines(Need::Poll).await.ok();
                self.pass_notifications();
            }
            (Event::Move(forced_by), _) => self.move_session(forced_by).await?,
            (Event::CatchUp, _) => self.catch_up().await,
            (Event::SecondTry, _) => self.try_on_primary(),
            (Event::SetUp, _) => self.set_up_backend().await?,
            (Event::Cancel, BackendState::Held(loan)) => {
                self.signals -= Signal::CANCEL;
                loan.server.handle_cancel();
                // The relay sends and releases nothing until the cancel ends, so it cannot hit a later query.
                loan.server.is_broken |= !loan.cancel().await;
            }
            (Event::RoleCheck, BackendState::Held(loan)) => {
                self.signals -= Signal::ROLE_CHECK;
                loan.check_roles().await.ok();
                self.pass_notifications();
            }
            (Event::Cancel | Event::RoleCheck, _) => {}
        }
        Ok(())
    }

    /// Acts on each of the pool's timeouts that has really passed.
    async fn handle_overdue(&mut self) -> Result<(), Disconnect> {
        self.note_activity(Instant::now());
        let (pool, activity) = (&self.pool.backends, self.borrower.activity(Instant::now()));
        let timeouts = pool.timeouts();
        let fatal = |ending, code, key| {
            Disconnect::Fatal(ending, PgError::new(code, format!("terminating connection due to leasepool's {key}")))
        };
        for (overdue, _) in timeouts.countdowns(&activity).filter(|(_, left)| left.is_zero()) {
            match (overdue, &mut self.backend) {
                (Overdue::Leak, BackendState::Held(loan)) => {
                    self.session.update_application_name(&mut self.borrower.application_name.lock());
                    let statement = loan.server.last_statement.without_literals();
                    self.leak.suspect(pool.name(), self.borrower, &activity, loan.server.pid, &statement);
                }
                (Overdue::IdleInTransaction, _) => {
                    pool.count_timeout(overdue);
                    return Err(fatal(
                        Ending::IdleInTransaction,
                        sqlstate::IDLE_IN_TRANSACTION_TIMEOUT,
                        "idle_in_transaction_timeout",
                    ));
                }
                (Overdue::ClientIdle, _) => {
                    pool.count_timeout(overdue);
                    return Err(fatal(Ending::ClientIdle, sqlstate::IDLE_SESSION_TIMEOUT, "client_idle_timeout"));
                }
                (Overdue::Query, _) if timeouts.has_outlived_cancel(&activity) => {
                    let why = "query_timeout: the query did not stop when cancelled";
                    return Err(fatal(Ending::QueryTimeout, sqlstate::QUERY_CANCELED, why));
                }
                (Overdue::Query, BackendState::Held(loan)) if !loan.server.is_replaying() => {
                    if loan.server.handle_query_timeout() {
                        pool.count_timeout(overdue);
                        loan.server.is_broken |= !loan.cancel().await;
                    }
                }
                (Overdue::Leak | Overdue::Query, _) => {}
            }
        }
        Ok(())
    }

    /// Prepares the backend for the client in round trips of their own, which can be retried on another backend.
    async fn set_up_backend(&mut self) -> Result<(), Disconnect> {
        if self.needs_poll_first(Instant::now()) && self.refresh_routines(Need::Fresh).await.is_err() {
            self.discard_broken_backend();
        }
        // A listener's backend must have its encoding before the first notification comes.
        let is_parked = self.is_parked();
        let differs = |tracker: Tracker| {
            tracker.needs_set_up() || tracker.needs_reset() || is_parked && tracker.has_other_settings()
        };
        if self.tracker().is_some_and(differs) {
            self.restore_settings().await?;
        }
        self.unpark().await?;
        let BackendState::Held(loan) = &mut self.backend else { return Ok(()) };
        if self.session.is_in_failed_transaction() {
            if let Err(error) = loan.fail_transaction().await {
                self.discard_broken_backend();
                return if self.listener.is_some() { Err(error.into()) } else { Ok(()) };
            }
            // From here on the backend has the client's transaction, so a cancel must not give it back.
            let backend = &mut **loan;
            Tracker { client: &mut self.session, server: &mut backend.server, rules: &self.rules }
                .start(&mut backend.link.outbox);
            self.client.stop = Stop::NeedsBytes;
        }
        Ok(())
    }

    async fn restore_settings(&mut self) -> Result<(), Disconnect> {
        let needs_reset = self.tracker().is_some_and(|tracker| tracker.needs_reset());
        let BackendState::Held(loan) = &mut self.backend else { return Ok(()) };
        let outcome = if needs_reset { loan.reset().await } else { Ok(()) };
        let outcome = match outcome {
            Ok(()) => self.pool.apply(loan, &self.session.settings).await.map(drop),
            failed => failed,
        };
        match outcome {
            Err(error @ (ScriptError::Sql(..) | ScriptError::TempBuffersFixed)) => {
                let PgError { code, text } = error.to_pg_error();
                let text = format!("cannot restore this session's settings on another backend: {text}");
                Err(Disconnect::Fatal(Ending::RestoreFailed, PgError { code, text }))
            }
            // Nothing of the client's was sent, so another backend will do.
            Err(ScriptError::Broken(_)) => {
                self.discard_broken_backend();
                Ok(())
            }
            Ok(()) => Ok(()),
        }
    }

    /// Writes the probe behind the request that has just been passed on.
    #[cold]
    pub(super) fn probe_ahead(&mut self, out: &mut Vec<u8>) {
        let Some((suspected, has_seen_error)) = self.tracker().map(|tracker| tracker.suspicions()) else { return };
        let BackendState::Held(loan) = &mut self.backend else { return };
        let (startup, recorded) = (&*self.session.startup, &self.session.settings);
        loan.probe_ahead(ProbeRequest { suspected: &suspected, has_seen_error, startup, recorded }, out);
    }

    /// Finds out what the last transaction left behind, and pins or unpins the backend.
    pub(super) async fn probe(&mut self) -> Result<(), Disconnect> {
        if self.tracker().is_some_and(|tracker| tracker.has_run_ddl()) {
            self.refresh_routines(Need::AfterDdl).await?;
        }
        let Some((suspected, has_seen_error)) = self.tracker().map(|tracker| tracker.suspicions()) else {
            return Ok(());
        };
        let BackendState::Held(loan) = &mut self.backend else { return Ok(()) };
        let request = ProbeRequest {
            suspected: &suspected,
            has_seen_error,
            startup: &self.session.startup,
            recorded: &self.session.settings,
        };
        let findings = match loan.probe(request).await {
            Ok(findings) => Some(findings),
            Err(error @ ScriptError::Broken(_)) => return Err(error.into()),
            Err(error) => {
                let (pool, error) = (self.pool.name(), error.to_string());
                warn!(pool, error, "cannot read a client's state, so it keeps its backend");
                None
            }
        };
        loan.skip_probe_ahead().await?;
        let mut ready = std::mem::take(&mut loan.notifications);
        let mut tracker = Tracker { client: &mut self.session, server: &mut loan.server, rules: &self.rules };
        tracker.handle_findings(findings, &mut ready);
        let pins = tracker.pins();
        self.end_if_pinned_to_replica()?;
        if self.follow_listening(pins) || pins.is_empty() {
            self.unpin();
        } else {
            self.pin()?;
        }
        self.client.link.outbox.append(&mut ready);
        self.session.update_application_name(&mut self.borrower.application_name.lock());
        Ok(())
    }

    pub(super) fn pin(&mut self) -> Result<(), Disconnect> {
        let reason = self.tracker().and_then(|tracker| tracker.pin_reason());
        match (&self.backend, reason) {
            (BackendState::Held(loan), Some(reason)) if self.rules.mode != Mode::Session => loan
                .pin(reason)
                .map_err(|limit| Disconnect::Fatal(Ending::MaxPinned, self.pool.too_many_pins(reason, limit))),
            _ => Ok(()),
        }
    }

    fn unpin(&self) {
        if let BackendState::Held(loan) = &self.backend {
            loan.unpin();
        }
    }
}
