//! Ends a client that stops half-way through reading or writing, since it would keep a backend for ever.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use tokio::time::{Instant, Sleep, sleep};

use crate::net::Link;

pub struct StallTimer {
    timeout: Duration,
    /// The timer and how many bytes the client had moved when it was set. It exists only during a stall.
    timer: Option<(Pin<Box<Sleep>>, u64)>,
}

impl StallTimer {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, timer: None }
    }

    /// Call it when nothing more can move. `stalled_at` says what the client has stopped doing, if a backend waits for
    /// it. Returns the error's text once no byte has moved for the whole timeout.
    #[inline]
    pub fn poll(&mut self, cx: &mut Context<'_>, client: &Link, stalled_at: Option<&str>) -> Poll<String> {
        let Some(what) = stalled_at else {
            self.timer = None;
            return Poll::Pending;
        };
        self.poll_timer(cx, client, what)
    }

    #[inline(never)]
    fn poll_timer(&mut self, cx: &mut Context<'_>, client: &Link, what: &str) -> Poll<String> {
        let (timeout, traffic) = (self.timeout, client.bytes_read + client.bytes_written);
        let (timer, seen) = self.timer.get_or_insert_with(|| (Box::pin(sleep(timeout)), traffic));
        if std::mem::replace(seen, traffic) != traffic {
            timer.as_mut().reset(Instant::now() + timeout);
        }
        std::task::ready!(timer.as_mut().poll(cx));
        Poll::Ready(format!("terminating connection because the client stopped {what} for longer than stall_timeout"))
    }
}
