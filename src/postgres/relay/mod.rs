//! One logged-in client: its two directions, and the backend that it holds now and then.
//!
//! The common path is [`Relay::poll`], which neither allocates nor awaits. Anything rarer is an
//! [`Event`], handled by a boxed future, so that an idle client's task stays small.

mod events;
mod pumps;
mod stall;

use std::{future::poll_fn, sync::Arc, time::Duration};

use super::{
    Route,
    backend::Connector,
    link::Link,
    tracker::{Client, Stop, Tracker},
    wire::Complaint,
};
use crate::pool::{CloseReason, Doorbell, Loan, Ring, Ticket};

pub struct Relay<'r> {
    route: &'r Route,
    doorbell: &'r Arc<Doorbell>,
    link: Link,
    client: Client,
    hold: Hold<'r>,
    /// Why the client's bytes were last left alone.
    stop: Stop,
    /// Something has happened that may let them go on.
    may_resume: bool,
    has_hung_up: bool,
    /// Rings that could not be acted on yet.
    rings: Ring,
    stall: stall::Watch,
}

enum Hold<'r> {
    Nothing,
    Queued(Ticket<'r, Connector>),
    Backend(Loan<'r, Connector>),
}

#[derive(Debug)]
enum Event {
    Review,
    CarefulStart,
    Cancel,
    Audit,
    /// The backend must go: at once if there is a reason, else as soon as the session can move.
    Move(Option<CloseReason>),
    End(Box<End>),
}

#[derive(Debug)]
pub enum End {
    Goodbye,
    Vanished,
    /// We end it, and tell the client this.
    Fatal(Complaint),
}

impl From<End> for Event {
    fn from(end: End) -> Self {
        Self::End(Box::new(end))
    }
}

impl<'r> Relay<'r> {
    pub fn new(
        route: &'r Route,
        doorbell: &'r Arc<Doorbell>,
        link: Link,
        client: Client,
        stall_timeout: Duration,
    ) -> Self {
        Self {
            route,
            doorbell,
            link,
            client,
            hold: Hold::Nothing,
            stop: Stop::NeedsBytes,
            may_resume: true,
            has_hung_up: false,
            rings: Ring::empty(),
            stall: stall::Watch::new(stall_timeout),
        }
    }

    pub async fn run(&mut self) -> End {
        loop {
            let event = poll_fn(|cx| self.poll(cx)).await;
            if let Err(end) = Box::pin(self.handle(event)).await {
                Box::pin(self.end(&end)).await;
                return end;
            }
            self.may_resume = true;
        }
    }

    fn tracker(&mut self) -> Option<Tracker<'_>> {
        let Hold::Backend(loan) = &mut self.hold else { return None };
        Some(Tracker { client: &mut self.client, server: &mut loan.server, rules: &self.route.rules })
    }

    fn take_loan(&mut self) -> Option<Loan<'r, Connector>> {
        match std::mem::replace(&mut self.hold, Hold::Nothing) {
            Hold::Backend(loan) => Some(loan),
            _ => None,
        }
    }
}
