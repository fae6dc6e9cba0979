//! The clients that are logged in, by the keys with which they may be cancelled.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
};

use parking_lot::Mutex;
use subtle::ConstantTimeEq;
use tokio::sync::Notify;

use crate::pool::{Doorbell, Ring};

/// Linux gives no process an id this high, so none of ours can be mistaken for a backend's.
const LOWEST_PID: i32 = (1 << 22) + 1;

#[derive(Default)]
pub struct Registry {
    state: Mutex<State>,
    emptied: Notify,
}

#[derive(Default)]
struct State {
    clients: HashMap<i32, Member>,
    admitted: u64,
    is_draining: bool,
}

struct Member {
    secret: Box<[u8]>,
    doorbell: Arc<Doorbell>,
}

/// Dropping it takes the client off the list.
pub struct Membership {
    registry: Arc<Registry>,
    pub pid: i32,
    /// Never zero, and never used twice.
    pub serial: u64,
    pub doorbell: Arc<Doorbell>,
}

impl Registry {
    /// `None` if there are `most` clients already.
    pub fn admit(self: &Arc<Self>, secret: &[u8], most: usize) -> Option<Membership> {
        let mut state = self.state.lock();
        if state.clients.len() >= most {
            return None;
        }
        let doorbell = Arc::new(Doorbell::default());
        if state.is_draining {
            doorbell.ring(Ring::DRAIN);
        }
        state.admitted += 1;
        loop {
            let pid = fastrand::i32(LOWEST_PID..);
            if let Entry::Vacant(place) = state.clients.entry(pid) {
                place.insert(Member { secret: secret.into(), doorbell: doorbell.clone() });
                return Some(Membership { registry: self.clone(), pid, serial: state.admitted, doorbell });
            }
        }
    }

    /// The client's own task does the rest, since only it knows what is running, and where.
    pub fn cancel(&self, pid: i32, secret: &[u8]) {
        if let Some(member) = self.state.lock().clients.get(&pid).filter(|member| member.secret.ct_eq(secret).into()) {
            member.doorbell.ring(Ring::CANCEL);
        }
    }

    pub fn is_draining(&self) -> bool {
        self.state.lock().is_draining
    }

    pub fn len(&self) -> usize {
        self.state.lock().clients.len()
    }

    /// Tells every client to leave between transactions, and returns when all have.
    pub async fn drain(&self) {
        {
            let mut state = self.state.lock();
            state.is_draining = true;
            state.clients.values().for_each(|member| member.doorbell.ring(Ring::DRAIN));
        }
        while self.len() > 0 {
            self.emptied.notified().await;
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let mut state = self.registry.state.lock();
        state.clients.remove(&self.pid);
        if state.is_draining && state.clients.is_empty() {
            self.registry.emptied.notify_one();
        }
    }
}
