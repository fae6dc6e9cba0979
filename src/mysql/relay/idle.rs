//! Ends a client that has been idle for longer than the `wait_timeout` that it has set. Its backends never do that.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use tokio::time::{Instant, Sleep, sleep};

use super::{Disconnect, Relay};

pub struct IdleTimer {
    sleep: Pin<Box<Sleep>>,
    /// The client's bytes in both directions, when the timer was last set.
    traffic: u64,
}

impl Relay<'_> {
    #[cold]
    pub(super) fn poll_wait_timeout(&mut self, cx: &mut Context<'_>) -> Poll<Disconnect> {
        let link = &self.client.link;
        if !(self.session.is_between_requests() && link.is_empty()) {
            return Poll::Pending;
        }
        let (traffic, limit) =
            (link.bytes_read + link.bytes_written, Duration::from_secs(self.session.wait_timeout.into()));
        let timer = self.idle.get_or_insert_with(|| Box::new(IdleTimer { sleep: Box::pin(sleep(limit)), traffic }));
        if std::mem::replace(&mut timer.traffic, traffic) != traffic {
            timer.sleep.as_mut().reset(Instant::now() + limit);
        }
        timer.sleep.as_mut().poll(cx).map(|()| Disconnect::Idle)
    }
}
