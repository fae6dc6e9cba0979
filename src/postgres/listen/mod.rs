//! Lets all of a pool's listeners share one connection.
//!
//! A client listens on its own backend for as long as it holds one, so its SQL behaves as on a direct connection.
//! When it gives the backend back, it is *parked*: the shared connection listens for it, and queues its notifications.
//! Before its next request it is unparked. A [`Marker`] is the exact cut in each direction.
//!
//! `subscribers` keeps who listens on what, and does no I/O. `connection` is the task that holds the shared connection.

mod connection;
mod subscribers;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
pub use subscribers::Delivery;
use subscribers::{SubscriberId, Subscribers};
use tokio::{sync::Notify, time::timeout};

use super::{
    PgConnector,
    backend::{Backend, Marker, ScriptError},
    sql::Name,
    wire::{PgError, sqlstate},
};
use crate::pool::{Borrower, Ending, Pool};

/// How long a client waits for each step of being parked, before it keeps its backend instead.
const PARK_TIMEOUT: Duration = Duration::from_secs(3);
/// The shared connection may have much to deliver before it reaches a marker, and giving up ends the client.
const UNPARK_TIMEOUT: Duration = Duration::from_secs(30);

/// Why a listener must be ended, and what it is told.
pub type ListenError = (Ending, PgError);

pub fn gap(why: impl std::fmt::Display) -> ListenError {
    let text = format!("terminating connection because it may miss notifications: {why}");
    (Ending::NotificationGap, PgError::new(sqlstate::CONNECTION_FAILURE, text))
}

pub fn paused() -> ListenError {
    gap("the pool is paused")
}

/// The listeners of one pool.
pub struct Listeners {
    backends: Arc<Pool<PgConnector>>,
    subscribers: Mutex<Subscribers>,
    marker_channel: Name,
    /// Wakes the shared connection's task when the channels have changed.
    wake: Notify,
    /// Wakes the clients that wait for a LISTEN or a marker.
    progress: Notify,
}

/// One client's place among the listeners, whether it is parked or not.
pub struct Subscription {
    listeners: Arc<Listeners>,
    id: SubscriberId,
}

impl Listeners {
    pub fn new(backends: Arc<Pool<PgConnector>>) -> Arc<Self> {
        let (subscribers, wake, progress) = Default::default();
        Arc::new(Self { backends, subscribers, marker_channel: Marker::new_channel(), wake, progress })
    }

    pub fn count(&self) -> usize {
        self.subscribers.lock().count()
    }

    pub fn subscribe(self: &Arc<Self>, borrower: &Arc<Borrower>) -> Subscription {
        Subscription { listeners: self.clone(), id: self.subscribers.lock().add(borrower.clone()) }
    }

    /// Waits at most `limit` for `is_done`.
    async fn wait(&self, limit: Duration, is_done: impl Fn(&Subscribers) -> bool) {
        let wait = async {
            loop {
                let progress = self.progress.notified();
                if is_done(&self.subscribers.lock()) {
                    return;
                }
                progress.await;
            }
        };
        timeout(limit, wait).await.ok();
    }
}

impl Subscription {
    /// Hands the backend's `channels` to the shared connection, and returns whether that worked. The backend's
    /// `notifications` are the client's either way. `encoding` is the client's, if that is not the server's.
    pub async fn park(
        &self,
        backend: &mut Backend,
        channels: Vec<Name>,
        encoding: Option<Name>,
    ) -> Result<bool, ScriptError> {
        let (listeners, id) = (&self.listeners, self.id);
        self.set_channels(channels, encoding);
        listeners.wait(PARK_TIMEOUT, |subscribers| !subscribers.awaits_listen(id)).await;
        let marker = Marker::on(listeners.marker_channel.clone());
        if listeners.subscribers.lock().expect_marker(id, &marker.payload).is_none() {
            return Ok(false);
        }
        let cut = backend.send_marker(&marker, &[]).await?;
        let is_parked = self.await_marker(PARK_TIMEOUT).await;
        if is_parked {
            backend.unlisten_at(cut).await?;
        }
        Ok(is_parked)
    }

    /// Makes `backend` listen in place of the shared connection. Its `notifications` follow those that are queued.
    /// Returns false if the backend has failed, and the client is still parked.
    pub async fn unpark(&self, backend: &mut Backend) -> Result<bool, ListenError> {
        let marker = Marker::on(self.listeners.marker_channel.clone());
        let channels = self.listeners.subscribers.lock().expect_marker(self.id, &marker.payload);
        let channels = channels.ok_or_else(|| gap("the pool's listening connection was lost"))?;
        let sent = backend.send_marker(&marker, &channels).await;
        let is_parked = self.await_marker(if sent.is_ok() { UNPARK_TIMEOUT } else { Duration::ZERO }).await;
        match sent {
            Ok(cut) if !is_parked => {
                backend.notifications.drain(..cut);
                Ok(true)
            }
            Ok(_) => Err(gap("the pool's listening connection is 30 s behind, or on another server")),
            Err(ScriptError::Broken(_)) if is_parked => Ok(false),
            Err(error) => Err(gap(error)),
        }
    }

    /// Returns whether the client is parked. A marker that comes later is ignored.
    async fn await_marker(&self, limit: Duration) -> bool {
        self.listeners.wait(limit, |subscribers| !subscribers.awaits_marker(self.id)).await;
        self.listeners.subscribers.lock().forget_marker(self.id)
    }

    /// Tells the shared connection that this client needs nothing of it for now.
    pub fn withdraw(&self) {
        self.set_channels(Vec::new(), None);
    }

    fn set_channels(&self, channels: Vec<Name>, encoding: Option<Name>) {
        let mut subscribers = self.listeners.subscribers.lock();
        subscribers.set_channels(self.id, channels, encoding);
        if subscribers.claim_connection() {
            self.listeners.backends.spawn(connection::run(self.listeners.clone()));
        } else if subscribers.has_changes() {
            self.listeners.wake.notify_one();
        }
    }

    /// Moves queued notifications to `out`, until that holds `limit` bytes.
    pub fn deliver(&self, out: &mut Vec<u8>, limit: usize) -> Delivery {
        self.listeners.subscribers.lock().deliver(self.id, out, limit)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.listeners.subscribers.lock().remove(self.id);
        self.listeners.wake.notify_one();
    }
}
