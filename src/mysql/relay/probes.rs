//! The round trips that a client's task makes for its client: set-up, probes and polls of the catalog.

use std::time::Instant;

use tracing::warn;

use super::{Disconnect, Relay};
use crate::{
    frontend::Mode,
    mysql::{
        backend::QueryError,
        sql::Effects,
        state::Database,
        tracker::{NextTransaction, SetUp, Topics},
    },
    pool::{CloseReason, PooledConnection},
};

impl Relay<'_> {
    /// Keeps the client's scan in step with what its pool knows of stored code.
    #[inline]
    pub(super) fn keep_up_with_routines(&mut self, now: Instant) {
        let routines = &self.pool.routines;
        if self.session.suspects.version != routines.version() {
            self.session.suspects = routines.suspects();
            self.session.plan_again();
        }
        self.session.needs_poll = self.polled_before != self.session.queries + 1
            && self.may_move()
            && routines.is_due(self.logged_in_at, now);
    }

    #[inline]
    pub(super) fn note_ddl(&mut self) {
        if std::mem::take(&mut self.session.has_run_ddl) {
            self.pool.routines.note_ddl();
        }
    }

    async fn poll_catalog(&mut self, newer_than: u64) -> Result<(), QueryError> {
        // A replica's catalog may be older than what is known, so only the primary is asked.
        let Some(backend) = self.loan.as_deref_mut().filter(|backend| !backend.server.is_replica) else {
            return Ok(());
        };
        self.pool.routines.refresh(self.pool.name(), backend, newer_than).await?;
        self.keep_up_with_routines(Instant::now());
        Ok(())
    }

    /// Does the next step of what the waiting request needs. The tracker asks again if there is more.
    pub(super) async fn set_up(&mut self) -> Result<(), Disconnect> {
        let Some(loan) = &mut self.loan else { return Ok(()) };
        let (is_started, has_served) = (loan.server.is_started(), loan.has_served);
        let needed = match SetUp::of(&mut self.session, &mut loan.server) {
            None => return Ok(()),
            Some(SetUp::Probe(topics)) => {
                self.session.plan_again();
                return self.probe(topics).await;
            }
            Some(SetUp::Settings(wanted)) if loan.is_better_reset_for(&wanted) => SetUp::Reset,
            Some(SetUp::Settings(wanted))
                if loan.has_init_connect
                    && wanted.database == Database::None
                    && loan.server.settings.database != Database::None =>
            {
                self.reopen(false).await;
                return Ok(());
            }
            Some(needed) => needed,
        };
        let (mut is_reset, may_reset) = (needed == SetUp::Reset, !is_started && loan.server.is_used());
        let mut outcome = self.carry_out(needed).await;
        // Some variables take more rights to set back than to set.
        if matches!(outcome, Err(QueryError::Sql(_))) && may_reset && !is_reset {
            (is_reset, outcome) = (true, self.carry_out(SetUp::Reset).await);
        }
        match outcome {
            Ok(()) if is_reset && self.loan.as_ref().is_some_and(|loan| loan.is_outdated()) => {
                self.discard(CloseReason::Reconnect)
            }
            Ok(()) => {}
            Err(QueryError::Sql(mut error)) if !is_reset => {
                error.text = format!("cannot restore this session on another backend: {}", error.text);
                self.session.refuse(error);
            }
            // Nothing of the client's was sent, so another backend will do.
            Err(_) if !is_started && has_served => self.discard(CloseReason::Broken),
            Err(error) => {
                self.loan.iter_mut().for_each(|loan| loan.server.is_broken = true);
                return Err(Disconnect::lost(&error));
            }
        }
        Ok(())
    }

    async fn carry_out(&mut self, needed: SetUp) -> Result<(), QueryError> {
        let Some(backend) = self.loan.as_deref_mut() else { return Ok(()) };
        backend.save_leftovers(&mut self.session).await?;
        match needed {
            SetUp::Reset => backend.reset().await,
            SetUp::Probe(topics) => backend.probe(&mut self.session, topics).await,
            SetUp::Poll => {
                self.polled_before = self.session.queries + 1;
                self.poll_catalog(self.logged_in_at).await
            }
            SetUp::Settings(wanted) => backend.apply(wanted).await,
            SetUp::MultiStatements(is_wanted) => backend.set_multi_statements(is_wanted).await,
            SetUp::InsertId(id) => backend.restore_insert_id(id).await,
            SetUp::Show(shown) => backend.show(shown).await,
            SetUp::CountTransactions => {
                backend.server.next_transaction = NextTransaction::Counted(backend.count_transactions().await?);
                Ok(())
            }
            SetUp::ClearLeftovers => backend.clear_leftovers().await,
        }
    }

    pub(super) async fn probe(&mut self, topics: Topics) -> Result<(), Disconnect> {
        let is_urgent = self.server().is_some_and(|server| server.unread.has(Topics::URGENT));
        let outcome = self.probe_with_catalog(topics).await;
        self.note_ddl();
        let Some(server) = self.loan.as_mut().map(|loan| &mut loan.server) else { return Ok(()) };
        match outcome {
            Ok(()) => {}
            Err(QueryError::Broken(error)) => return Err(Disconnect::lost(&error)),
            Err(QueryError::Sql(error)) => {
                warn!(pool = self.pool.name(), %error, "cannot read a client's state, so it keeps its backend");
                (server.unread.topics, server.shown) = (server.unread.topics - topics, Effects::empty());
                server.pins |= Effects::OTHER;
            }
        }
        if is_urgent {
            let is_shared = server.settings == self.session.settings;
            self.pool.share_settings(&mut self.session.settings);
            if is_shared {
                server.settings = self.session.settings.clone();
            }
        }
        Ok(())
    }

    /// A procedure that was not known when it was called may be in the catalog by now.
    async fn probe_with_catalog(&mut self, topics: Topics) -> Result<(), QueryError> {
        let Some(backend) = self.loan.as_deref_mut() else { return Ok(()) };
        backend.probe(&mut self.session, topics).await?;
        if !backend.server.unread.take(Topics::CALLS, topics) {
            return Ok(());
        }
        let calls = std::mem::take(&mut backend.server.unread.traces.calls);
        self.pool.routines.note_ddl();
        self.poll_catalog(0).await?;
        let Some(backend) = self.loan.as_deref_mut() else { return Ok(()) };
        backend.apply(self.session.settings.clone()).await?;
        for key in calls {
            let code =
                self.session.suspects.by_key.get(&key).map_or(Effects::ROUTINE.into(), |code| code.out_of_order());
            backend.server.record_code(code.effects, *code.traces.unwrap_or_default());
        }
        backend.server.unread.topics |= Topics::GUARDS;
        backend.probe(&mut self.session, topics).await
    }

    /// Returns the topics that cannot wait for the client's next request, although it may keep its backend.
    #[inline]
    pub(super) fn pressing_topics(&self) -> Topics {
        let Some(server) = self.server().filter(|server| !server.unread.is_empty()) else { return Topics::empty() };
        let is_interested = self.session.rules.mode == Mode::Transaction || server.is_recalled;
        let of_holds = Topics::all() - Topics::INSERT_ID - Topics::CALLS;
        match server.is_in_transaction() {
            _ if server.unread.has(Topics::HOLDS | Topics::EXPRESSIONS) && server.has_many_holds() => of_holds,
            false if is_interested && server.unread.has(Topics::HOLDS | Topics::EXPRESSIONS) => of_holds,
            false if server.unread.has(Topics::READ_ONLY) => Topics::URGENT | Topics::READ_ONLY,
            _ if server.unread.has(Topics::GUARDS | Topics::NEXT_TRANSACTION) => Topics::URGENT,
            _ => Topics::empty(),
        }
    }

    /// Asks the backend what the client has left on it, and releases it if that is nothing.
    pub(super) async fn settle(&mut self) -> Result<(), Disconnect> {
        if let Some(loan) = self.loan.as_mut().filter(|loan| loan.server.needs_status()) {
            loan.ask_for_status(&mut self.session).await.map_err(|error| Disconnect::lost(&error))?;
        }
        let pressing = self.pressing_topics();
        if !pressing.is_empty() || self.server().is_some_and(|server| !server.shown.is_empty()) {
            self.probe(pressing).await?;
        }
        // A replica's backend cannot be kept, so all must be known of it even if it is pinned.
        if self.wants_to_leave() || self.server().is_some_and(|it| it.is_replica && !it.is_in_transaction()) {
            self.probe(Topics::all()).await?;
        }
        self.session.plan_again();
        if self.wants_to_leave() && self.server().is_some_and(|server| server.unread.is_empty()) {
            self.leave(Instant::now());
        }
        Ok(())
    }
}
