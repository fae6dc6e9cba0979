//! Chooses between the primary and a replica for each transaction, and follows what the client has seen on either.

use std::{sync::Arc, time::Instant};

use super::{BackendState, Disconnect, Event, Relay};
use crate::{
    frontend::{Mode, pump::Stop},
    net::Pipe,
    pool::{BorrowResult, Ending, Pool},
    postgres::{
        PgConnector,
        state::Parameters,
        tracker::{ClientSession, Tracker, judge_reply},
        wire::{PgError, sqlstate},
    },
    replicas::{Access, Destination, Effect, Fallback, Needs, Reader, Replicas, SecondTry, Verdict, explain_pin},
};

/// What a client of a pool with replicas has, once it has sent a request.
pub struct Routing {
    reader: Reader,
    /// How many transactions the client had ended when its last was routed.
    routed_after: u64,
    /// The length of that transaction's request, if the primary could take it over.
    repeatable_length: Option<usize>,
    /// The parameters that the client had been sent before that request.
    parameters: Option<Arc<Parameters>>,
}

impl Routing {
    fn of<'a>(place: &'a mut Option<Box<Self>>, session: &ClientSession) -> &'a mut Self {
        place.get_or_insert_with(|| {
            let reader = Reader::new(session.user, (session.queries > 0).then(Instant::now));
            Box::new(Self { reader, routed_after: 0, repeatable_length: None, parameters: None })
        })
    }

    /// Call it when the tracker has handled what is in `pipe`, and before the client gets any of it.
    #[inline(never)]
    pub(super) fn follow_reply(
        place: &mut Option<Box<Self>>,
        replicas: &Replicas<PgConnector>,
        tracker: &Tracker,
        second_try: &mut SecondTry,
        pipe: &mut Pipe,
    ) {
        let (routing, is_idle) = (Self::of(place, tracker.client), tracker.is_idle());
        let ended = tracker.client.transactions - routing.routed_after;
        if ended > u64::from(is_idle) || tracker.server.may_have_left_read_only() {
            routing.reader.note_unjudged_request();
        }
        second_try.filter(pipe, |reply| match judge_reply(reply) {
            Verdict::Undecided if is_idle => Verdict::Served,
            verdict => verdict,
        });
        replicas.note_reply(&mut routing.reader);
    }
}

impl<'r> Relay<'r> {
    /// Returns the pool for the transaction that starts with `unread`.
    #[inline(never)]
    pub(super) fn route(
        &mut self,
        replicas: &'r Replicas<PgConnector>,
        unread: &[u8],
        now: Instant,
    ) -> Result<&'r Arc<Pool<PgConnector>>, Event> {
        let (session, outline) = (&self.session, self.session.outline(unread, self.rules.statement_bytes_per_client));
        let mut request =
            if self.rules.mode == Mode::Session { (Access::WRITE, Needs::default()) } else { session.access(&outline) };
        if self.listener.is_some() {
            request.1.obstacle = Some(Fallback::Session);
            // A notification has shown the client its sender's commit.
            request.0.effect = request.0.effect.max(Effect::Reads);
        }
        let routing = Routing::of(&mut self.routing, session);
        routing.routed_after = session.transactions;
        routing.repeatable_length = outline.repeatable_length().filter(|_| !session.is_in_local_transaction());
        match replicas.route(&mut routing.reader, request, now) {
            Destination::Primary => Ok(&self.pool.backends),
            Destination::Replica(pool) => Ok(pool),
            Destination::CatchUp => Err(Event::CatchUp),
        }
    }

    /// Returns `None` if the answer is a replica's and will not do, so that the client must borrow again.
    #[inline]
    pub(super) fn admit(&mut self, answer: BorrowResult<'r, PgConnector>) -> Option<BorrowResult<'r, PgConnector>> {
        match (&mut self.routing, self.pool.replicas.get()) {
            (Some(routing), Some(replicas)) => replicas.admit(&mut routing.reader, answer),
            _ => Some(answer),
        }
    }

    /// Call it just before a backend gets the first request of its loan.
    #[inline(never)]
    pub(super) fn keep_for_second_try(&mut self, unread: &[u8]) {
        let (Some(routing), BackendState::Held(loan)) = (&mut self.routing, &mut self.backend) else { return };
        let request =
            routing.repeatable_length.filter(|_| loan.server.is_replica).and_then(|length| unread.get(..length));
        routing.parameters = request.map(|_| self.session.parameters.clone());
        loan.second_try.keep(request);
    }

    /// Puts a request that a replica has refused back before the client's unread bytes, as if it had not been sent.
    pub(super) fn try_on_primary(&mut self) {
        let (Some(routing), BackendState::Held(loan)) = (&mut self.routing, &mut self.backend) else { return };
        let Some(request) = loan.second_try.take_refused() else { return };
        self.session.forget_statements_of(request);
        self.client.link.inbox.splice(..0, request.iter().copied());
        routing.parameters.take().into_iter().for_each(|known| self.session.parameters = known);
        routing.reader.fall_back(Fallback::Refused);
        self.give_back();
        self.client.stop = Stop::NeedsBytes;
    }

    pub(super) async fn catch_up(&mut self) {
        if let (Some(routing), Some(replicas)) = (&self.routing, self.pool.replicas.get()) {
            replicas.catch_up(&routing.reader).await;
        }
    }

    /// A client that kept a replica's backend could never write again, and its locks would exclude nobody.
    pub(super) fn end_if_pinned_to_replica(&mut self) -> Result<(), Disconnect> {
        let tracker = self.tracker().filter(|tracker| tracker.server.is_replica);
        let Some(reason) = tracker.and_then(|tracker| tracker.pin_reason()) else { return Ok(()) };
        Err(Disconnect::Fatal(
            Ending::RestoreFailed,
            PgError::new(sqlstate::FEATURE_NOT_SUPPORTED, explain_pin(reason)),
        ))
    }
}
