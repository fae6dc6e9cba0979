//! Keeps one source's keys, reads them again now and then, and keeps the last good ones while that fails.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{
    runtime::Handle,
    sync::{Notify, watch},
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use super::{KeyLocation, KeySource, source::TIMEOUT, verify::Key};
use crate::clock::{self, Backoff};

/// Any stranger can name a key that does not exist. So after a read that a login has caused, the next must wait.
const URL_PAUSE: Duration = Duration::from_secs(5);
const FILE_PAUSE: Duration = Duration::from_millis(100);
const RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));

/// Its task runs until it is dropped.
pub struct KeyCache {
    state: watch::Receiver<State>,
    wanted: Arc<Notify>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct State {
    /// This is `None` until a read has worked.
    keys: Option<Arc<[Key]>>,
    read_at: Option<Instant>,
    /// How many reads have ended, well or badly.
    reads: u64,
    is_pausing: bool,
}

impl KeyCache {
    pub fn start(source: KeySource, runtime: &Handle) -> Self {
        let ((sender, state), wanted) = (watch::channel(State::default()), Arc::<Notify>::default());
        Self { state, _task: AbortOnDropHandle::new(runtime.spawn(keep_fresh(source, sender, wanted.clone()))), wanted }
    }

    pub fn keys(&self) -> Option<Arc<[Key]>> {
        self.state.borrow().keys.clone()
    }

    /// Returns how long ago a read last worked.
    pub fn age(&self) -> Option<Duration> {
        self.state.borrow().read_at.map(|at| at.elapsed())
    }

    /// Has the keys read as soon as the rate allows.
    pub fn request_refresh(&self) {
        self.wanted.notify_one();
    }

    /// Asks for a read, and waits for it if it can start at once. Returns whether a read has ended meanwhile.
    pub(super) async fn refresh(&self) -> bool {
        let mut state = self.state.clone();
        let seen = state.borrow().reads;
        self.request_refresh();
        let ended = timeout(TIMEOUT, state.wait_for(|state| state.reads > seen || state.is_pausing)).await;
        ended.is_ok_and(|state| state.is_ok_and(|state| state.reads > seen))
    }
}

async fn keep_fresh(source: KeySource, state: watch::Sender<State>, wanted: Arc<Notify>) {
    let pause = if matches!(source.location, KeyLocation::File(_)) { FILE_PAUSE } else { URL_PAUSE };
    let (mut retry, mut rng, mut logged, mut was_wanted) = (RETRY, fastrand::Rng::new(), None, false);
    loop {
        let (outcome, now) = (source.fetch().await, Instant::now());
        let problem = match &outcome {
            Ok(keys) if keys.is_empty() => Some("it has no public key for signatures, so no token is accepted".into()),
            Ok(_) => None,
            Err(error) => Some(error.clone()),
        };
        match (&problem, &logged) {
            (Some(error), _) if problem != logged => warn!(%source, error, "cannot read the keys for tokens"),
            (None, Some(_)) => info!(%source, "the keys for tokens can be read again"),
            _ => {}
        }
        logged = problem;
        if logged.is_some() {
            retry.fail(now, &mut rng)
        } else {
            retry.reset()
        }
        state.send_modify(|state| {
            (state.reads, state.is_pausing) = (state.reads + 1, was_wanted);
            if let Ok(keys) = outcome {
                (state.keys, state.read_at) = (Some(keys.into()), Some(now));
            }
        });
        if was_wanted {
            sleep(pause).await;
            state.send_modify(|state| state.is_pausing = false);
        }
        was_wanted = tokio::select! {
            biased;
            () = wanted.notified() => true,
            () = clock::sleep_until(clock::earlier(retry.retry_at(), Some(now + source.refresh))) => false,
        };
    }
}
