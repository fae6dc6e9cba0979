//! Chooses between the primary and a replica for each transaction, and follows what the client has seen on either.

use std::{sync::Arc, time::Instant};

use super::{Event, Relay};
use crate::{
    frontend::Mode,
    mysql::{
        MyConnector,
        tracker::{ClientSession, ServerSession},
        wire::{HEADER_BYTES, Header},
    },
    net::Pipe,
    pool::{BorrowResult, Pool},
    replicas::{Access, Claim, Destination, Fallback, Reader, Replicas, SecondTry},
};

/// What a client of a pool with replicas has, once it has sent a request.
pub struct Routing {
    reader: Reader,
    /// The primary could take over the request that was routed last.
    is_repeatable: bool,
}

impl Routing {
    fn of<'a>(place: &'a mut Option<Box<Self>>, session: &ClientSession) -> &'a mut Self {
        place.get_or_insert_with(|| {
            Box::new(Self {
                reader: Reader::new(session.user, (session.queries > 0).then(Instant::now)),
                is_repeatable: false,
            })
        })
    }

    /// Call it when the tracker has handled what is in `pipe`, and before the client gets any of it.
    #[inline(never)]
    pub(super) fn follow_reply(
        place: &mut Option<Box<Self>>,
        replicas: &Replicas<MyConnector>,
        (client, server): (&ClientSession, &ServerSession),
        second_try: &mut SecondTry,
        pipe: &mut Pipe,
    ) {
        let routing = Self::of(place, client);
        if server.routed.is_unjudged {
            routing.reader.note_unjudged_request();
        }
        second_try.filter(pipe, |_| server.judge_reply(client));
        replicas.note_reply(&mut routing.reader);
    }
}

impl<'r> Relay<'r> {
    /// Returns the pool for the transaction that starts with `unread`.
    #[inline(never)]
    pub(super) fn route(
        &mut self,
        replicas: &'r Replicas<MyConnector>,
        unread: &[u8],
        now: Instant,
    ) -> Result<&'r Arc<Pool<MyConnector>>, Event> {
        let ((mut access, mut needs), is_repeatable) = self.session.access(unread);
        if self.session.rules.mode == Mode::Session {
            access = Access::WRITE;
        }
        // A SELECT may call a function that is not known yet. The primary's backend will look.
        if access.claim == Claim::Select && self.pool.routines.is_stale(now) {
            needs.obstacle = needs.obstacle.or(Some(Fallback::Unchecked));
        }
        let routing = Routing::of(&mut self.routing, &self.session);
        (routing.is_repeatable, self.session.is_routed) = (is_repeatable, true);
        match replicas.route(&mut routing.reader, (access, needs), now) {
            Destination::Primary => Ok(&self.pool.backends),
            Destination::Replica(pool) => Ok(pool),
            Destination::CatchUp => Err(Event::CatchUp),
        }
    }

    /// Returns `None` if the answer is a replica's and will not do, so that the client must borrow again.
    #[inline]
    pub(super) fn admit(&mut self, answer: BorrowResult<'r, MyConnector>) -> Option<BorrowResult<'r, MyConnector>> {
        match (&mut self.routing, self.pool.replicas.get()) {
            (Some(routing), Some(replicas)) => replicas.admit(&mut routing.reader, answer),
            _ => Some(answer),
        }
    }

    /// Call it while `unread` starts with the request that was routed.
    #[inline(never)]
    pub(super) fn keep_for_second_try(&mut self, unread: &[u8]) {
        let (Some(routing), Some(loan)) = (&self.routing, &mut self.loan) else { return };
        let request = Header::read(unread).and_then(|header| unread.get(..HEADER_BYTES + header.length));
        let request = request.filter(|_| routing.is_repeatable && loan.server.is_replica);
        loan.second_try.keep(request);
        loan.server.routed.is_repeatable = loan.second_try.is_undecided();
    }

    /// Puts a request that a replica has refused back before the client's unread bytes, as if it had not been sent.
    #[cold]
    pub(super) fn try_on_primary(&mut self) {
        let (Some(routing), Some(backend)) = (&mut self.routing, self.loan.as_deref_mut()) else { return };
        let Some(request) = backend.second_try.take_refused() else { return };
        if self.session.take_back_request(&mut backend.server) {
            self.client.link.inbox.splice(..0, request.iter().copied());
        }
        routing.reader.fall_back(Fallback::Refused);
        self.client.may_resume = true;
    }

    /// Sends the waiting request to the primary, since its replica has failed a login.
    pub(super) fn leave_unreachable_replica(&mut self) {
        self.routing.iter_mut().for_each(|routing| routing.reader.fall_back(Fallback::Unreachable));
    }

    pub(super) async fn catch_up(&mut self) {
        if let (Some(routing), Some(replicas)) = (&self.routing, self.pool.replicas.get()) {
            replicas.catch_up(&routing.reader).await;
        }
    }
}
