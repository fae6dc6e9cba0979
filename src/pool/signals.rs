//! Gets the attention of a client's task, without putting a channel or a timer on the path of its queries.

use std::{
    sync::atomic::{AtomicU16, Ordering},
    task::{Poll, Waker},
};

use atomic_waker::AtomicWaker;

bitflags::bitflags! {
    /// What others can ask of a client's task.
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub struct Signal: u16 {
        /// The pool wants its connection back: see [`Loan::status`](super::Loan::status).
        const LOAN = 1;
        /// The pool needs a role check, and has no idle connection to run it on.
        const ROLE_CHECK = 1 << 1;
        /// Cancel the running query.
        const CANCEL = 1 << 2;
        /// The process is stopping, so end the client between transactions.
        const DRAIN = 1 << 3;
        /// The config no longer admits the client, so end it between transactions.
        const DISMISS = 1 << 4;
        /// End the client now.
        const KILL = 1 << 5;
        /// The client seems to be past one of the pool's [`ClientTimeouts`](super::ClientTimeouts).
        const OVERDUE = 1 << 6;
        /// Notifications are queued for the client.
        const NOTIFICATION = 1 << 7;
        /// This comes with `DISMISS`, if the reason is that the client's token has expired.
        const EXPIRED = 1 << 8;
    }
}

/// The signals that one task has not taken yet.
#[derive(Debug, Default)]
pub struct Signals {
    pending: AtomicU16,
    waker: AtomicWaker,
}

impl Signals {
    pub fn send(&self, signal: Signal) {
        self.pending.fetch_or(signal.bits(), Ordering::AcqRel);
        self.wake();
    }

    /// Wakes the task without a signal.
    pub fn wake(&self) {
        self.waker.wake();
    }

    /// Has the next signal wake `waker`. Call it before [`take`](Self::take), or a signal could be missed.
    pub fn register(&self, waker: &Waker) {
        self.waker.register(waker);
    }

    /// Returns and clears the pending signals among `wanted`.
    #[inline]
    pub fn take(&self, wanted: Signal) -> Signal {
        if self.pending.load(Ordering::Acquire) & wanted.bits() == 0 {
            return Signal::empty();
        }
        Signal::from_bits_truncate(self.pending.fetch_and(!wanted.bits(), Ordering::AcqRel)) & wanted
    }

    /// Waits for any of the `wanted` signals, and takes them.
    pub async fn wait(&self, wanted: Signal) -> Signal {
        std::future::poll_fn(|cx| {
            self.register(cx.waker());
            Some(self.take(wanted)).filter(|taken| !taken.is_empty()).map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}
