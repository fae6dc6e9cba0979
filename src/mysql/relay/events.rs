//! What a client's task does off the path of its queries: resets, kills, evictions and timeouts.

use std::time::Instant;

use super::{Disconnect, Event, Relay};
use crate::{
    credentials::EndReason,
    frontend::{ClientError, RegisteredClient},
    mysql::{
        MyConnector, MyPool,
        backend::variant_of,
        sql::Kill,
        tracker::{Linger, Topics},
        wire::{MyError, code},
    },
    pool::{CloseReason, Ending, Loan, Overdue, PoolHandle, PooledConnection, Signal},
};

impl Relay<'_> {
    pub(super) async fn handle(&mut self, event: Event) -> Result<(), Disconnect> {
        let holds_up_client = matches!(event, Event::Reopen | Event::SetUp | Event::Settle | Event::Reset);
        let _own_request = holds_up_client.then(|| self.borrower.begin_own_request());
        if let Some(loan) = &mut self.loan
            && let Err(error) = loan.finish_read_back(&mut self.session).await
            && !matches!(event, Event::Disconnect(_))
        {
            return Err(Disconnect::lost(&error));
        }
        // A probe costs less than the reset that an unread backend would get.
        let is_leaving = matches!(&event, Event::Reset)
            || matches!(&event, Event::Disconnect(end) if !matches!(**end, Disconnect::Fatal(..)));
        let is_put_off =
            |loan: &Loan<'_, MyConnector>| loan.server.linger == Some(Linger::Briefly) && !loan.server.is_busy();
        if is_leaving && self.loan.as_ref().is_some_and(is_put_off) {
            self.settle().await?;
        }
        match event {
            Event::Disconnect(end) => return Err(*end),
            Event::Reopen => self.reopen(true).await,
            Event::SetUp => self.set_up().await?,
            Event::Settle => self.settle().await?,
            Event::Evicted(reason) => self.handle_eviction(reason).await?,
            Event::Reset => self.reset().await?,
            Event::Kill(kill) => {
                let outcome = self.kill(kill).await;
                self.session.answer(outcome.as_ref().copied(), &mut self.client.link.outbox);
            }
            Event::CatchUp => self.catch_up().await,
            Event::Cancel => self.cancel().await,
            Event::Overdue => self.handle_overdue().await?,
            Event::LingerTick => self.handle_linger_tick(),
            Event::RetirementTick => self.handle_retirement_tick(),
        }
        Ok(())
    }

    pub(super) async fn reopen(&mut self, wants_database: bool) {
        let Some(loan) = &mut self.loan else { return };
        let (connector, variant) = (&loan.pool().connector, variant_of(self.session.capabilities));
        // A recall of the old connection is one of its slot, so it holds for the new one too.
        let is_recalled = loan.server.is_recalled;
        match loan
            .reopen(|conninfo| async move { connector.connect_as(&conninfo, variant, wants_database).await })
            .await
        {
            Ok(()) => loan.server.is_recalled = is_recalled,
            Err(_) if loan.server.is_replica => {
                self.discard(CloseReason::Broken);
                self.leave_unreachable_replica();
            }
            Err(cause) => {
                self.discard(CloseReason::Broken);
                self.session.refuse(
                    code::CON_COUNT.with(format!("pool \"{}\" cannot open a connection: {cause}", self.pool.name())),
                );
            }
        }
    }

    /// Moves the client if it has nothing that cannot move, and ends it otherwise.
    async fn handle_eviction(&mut self, reason: CloseReason) -> Result<(), Disconnect> {
        let evicted = || Disconnect::Fatal(Ending::of_eviction(reason), ClientError::evicted(reason).into());
        let Some(loan) = &mut self.loan else { return Ok(()) };
        loan.server.is_recalled = true;
        if !loan.server.is_busy() && loan.link.is_empty() && reason != CloseReason::Shutdown {
            self.settle().await.map_err(|_| evicted())?;
        }
        let Some(server) = self.server() else { return Ok(()) };
        // When no new lease has come, it does not matter what the client holds.
        let pin = server.pin_reason().filter(|_| reason != CloseReason::Credentials(EndReason::Expired));
        let mut end = evicted();
        if let (Disconnect::Fatal(_, error), Some(pin)) = (&mut end, pin) {
            error.text += &format!(", and its state ({pin}) cannot move to another");
        }
        Err(end)
    }

    /// The client gets its OK only once its transaction is rolled back and its locks are free.
    async fn reset(&mut self) -> Result<(), Disconnect> {
        let outlasts_reset = Topics::DATABASE | Topics::ROLE;
        if self.server().is_some_and(|server| server.unread.has(outlasts_reset)) {
            self.probe(outlasts_reset).await?;
        }
        let known = self.pool.backends.connector.defaults();
        if let Some(backend) = self.loan.as_deref_mut().filter(|backend| backend.server.is_started()) {
            let is_reset = backend.reset().await.is_ok();
            if !is_reset || backend.is_outdated() {
                self.discard(if is_reset { CloseReason::Tainted } else { CloseReason::Broken });
            }
        }
        self.loan.iter().for_each(|loan| loan.unpin());
        self.pin = None;
        known.iter().for_each(|defaults| self.session.reset(defaults));
        self.session.answer(Ok(()), &mut self.client.link.outbox);
        Ok(())
    }

    /// The victim's own task does the rest, since only it knows what runs where.
    async fn kill(&mut self, Kill { id, is_of_query }: Kill) -> Result<(), MyError> {
        if let Some(pid) = id.try_into().ok().filter(|pid| self.frontend.clients.get(*pid).is_none())
            && self.frontend.kill_at_sibling(pid, &self.borrower.identity.owner(), is_of_query).await
        {
            return Ok(());
        }
        let is_mysql = |client: &RegisteredClient| {
            client.route.as_ref().is_some_and(|route| route.protocol_pool::<MyPool>().is_some())
        };
        let victim =
            id.try_into().ok().and_then(|pid| self.frontend.clients.get(pid)).filter(is_mysql).ok_or_else(|| {
                code::NO_SUCH_THREAD.with(format!(
                    "Unknown thread id: {id}; leasepool takes only the id that a client got at its login"
                ))
            })?;
        if (victim.user_id, &victim.borrower.identity.user) != (self.session.user, &self.borrower.identity.user) {
            return Err(code::KILL_DENIED.with(format!("You are not owner of thread {id}")));
        }
        victim.borrower.signals.send(if is_of_query { Signal::CANCEL } else { Signal::KILL });
        Ok(())
    }

    /// The relay sends and releases nothing until the KILL has ended, so that cannot hit a later query.
    async fn cancel(&mut self) {
        if let Some(loan) = &mut self.loan {
            loan.server.is_broken |= !loan.kill_query().await;
        }
    }

    /// Acts on each of the pool's timeouts that has really passed.
    async fn handle_overdue(&mut self) -> Result<(), Disconnect> {
        self.note_activity(Instant::now());
        let (pool, activity) = (&self.pool.backends, self.borrower.activity(Instant::now()));
        let timeouts = pool.timeouts();
        for (overdue, _) in timeouts.countdowns(&activity).filter(|(_, left)| left.is_zero()) {
            let (ending, key) = match (overdue, &mut self.loan) {
                (Overdue::IdleInTransaction, _) => (Ending::IdleInTransaction, "idle_in_transaction_timeout"),
                (Overdue::ClientIdle, _) => (Ending::ClientIdle, "client_idle_timeout"),
                (Overdue::Query, _) if timeouts.has_outlived_cancel(&activity) => {
                    (Ending::QueryTimeout, "query_timeout: the query did not stop when killed")
                }
                (Overdue::Query, Some(loan)) if loan.server.is_running() => {
                    if loan.server.handle_query_timeout() {
                        pool.count_timeout(overdue);
                        self.cancel().await;
                    }
                    continue;
                }
                (Overdue::Leak, Some(loan)) => {
                    self.leak.suspect(
                        pool.name(),
                        self.borrower,
                        &activity,
                        loan.info().pid,
                        &loan.server.last_statement(),
                    );
                    continue;
                }
                (Overdue::Leak | Overdue::Query, _) => continue,
            };
            if overdue != Overdue::Query {
                pool.count_timeout(overdue);
            }
            let error = code::NET_READ_INTERRUPTED.with(format!("terminating connection due to leasepool's {key}"));
            return Err(Disconnect::Fatal(ending, error));
        }
        Ok(())
    }
}
