//! The task that holds a pool's shared listening connection for as long as a client needs it, and replaces it.

use std::{
    future::pending,
    pin::Pin,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::time::{MissedTickBehavior, interval, sleep};
use tracing::{debug, warn};

use super::{ListenError, Listeners, gap, paused, subscribers::Translations};
use crate::{
    pool::{Borrower, CloseReason, Loan, LoanStatus, PoolHandle, Signal, Successor},
    postgres::{
        PgConnector,
        backend::{Backend, Notification, ScriptError},
        relay::eviction,
        state::Settings,
    },
};

const TICK: Duration = Duration::from_secs(1);
/// The connection is kept this long after its last channel has gone.
const LINGER: Duration = Duration::from_secs(2);
/// A server that has vanished sends nothing, and nor does a quiet one. Only a round trip tells them apart.
const PING_INTERVAL: Duration = Duration::from_secs(10);
/// How long the connection may be the only one that a budget allows, while queries wait.
const MAX_STARVATION: Duration = Duration::from_secs(2);
/// Other clients get a turn after this many notifications. Waking a listener costs far more than queueing one for it,
/// so large turns are what lets many listeners keep up.
const NOTIFICATIONS_A_TURN: usize = 256;
/// A notification counts once more for each this many bytes, so that a listener can send on a turn's worth at once.
const BYTES_A_NOTIFICATION: usize = 512;
/// With SQL_ASCII, the server converts nothing.
const SETTINGS: [(&str, &str); 4] = [
    ("application_name", NAME),
    ("client_encoding", "SQL_ASCII"),
    ("idle_session_timeout", "0"),
    ("statement_timeout", "0"),
];
const NAME: &str = "leasepool listen";

type Opening<'l> = Pin<Box<dyn Future<Output = Result<Successor<'l, PgConnector>, String>> + Send + 'l>>;

struct SharedConnection<'l> {
    listeners: &'l Listeners,
    borrower: &'l Arc<Borrower>,
    loan: Loan<'l, PgConnector>,
    needed_at: Instant,
    pinged_at: Instant,
    had_room_at: Instant,
}

pub async fn run(listeners: Arc<Listeners>) {
    let (pool, borrower) = (listeners.backends.name(), Arc::new(Borrower::of_leasepool(NAME)));
    let opened = open(&listeners, &borrower, Duration::ZERO).await.and_then(|(loan, _overlap)| {
        if loan.share() {
            return Ok(loan);
        }
        loan.release_for_reset();
        Err("it would leave the pool no connection for queries".to_owned())
    });
    let error = match opened {
        Ok(loan) => {
            let (listeners, borrower, now) = (&*listeners, &borrower, Instant::now());
            let mut shared =
                SharedConnection { listeners, borrower, loan, needed_at: now, pinged_at: now, had_room_at: now };
            let Err(error) = shared.serve().await else { return shared.loan.release_for_reset() };
            shared.loan.retire();
            error
        }
        Err(error) => {
            warn!(pool, error, "cannot get a connection for listeners, so each keeps its own");
            gap(error)
        }
    };
    let count = listeners.subscribers.lock().handle_connection_end(&error);
    debug!(pool, count, error = error.1.text, "gave up the listening connection");
    listeners.progress.notify_waiters();
}

async fn open<'l>(
    listeners: &'l Listeners,
    borrower: &Arc<Borrower>,
    delay: Duration,
) -> Result<Successor<'l, PgConnector>, String> {
    if !delay.is_zero() {
        sleep(delay).await;
    }
    let settings = SETTINGS.map(|(name, value)| (name.as_bytes().into(), value.as_bytes().into()));
    let settings = Arc::new(Settings::new(settings.into()));
    loop {
        let (mut loan, overlap) =
            listeners.backends.acquire_successor(borrower).await.map_err(|error| error.to_string())?;
        let prepare = async |backend: &mut Backend| {
            backend.reset().await?;
            backend.apply(&settings).await?;
            backend.change_channels(std::slice::from_ref(&listeners.marker_channel), &[]).await
        };
        match prepare(&mut loan).await {
            Ok(()) => return Ok((loan, overlap)),
            // An idle backend may have broken unnoticed, and another will do.
            Err(ScriptError::Broken(_)) if loan.server.has_served => loan.discard(CloseReason::Broken),
            Err(error) => return Err(error.to_string()),
        }
    }
}

fn lost(error: impl std::fmt::Display) -> ListenError {
    gap(format!("the pool's listening connection failed: {error}"))
}

impl<'l> SharedConnection<'l> {
    /// Returns `Ok` once no client needs the connection.
    async fn serve(&mut self) -> Result<(), ListenError> {
        let (mut ticks, mut successor) = (interval(TICK), None::<Opening<'l>>);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            self.change_channels().await?;
            let arrived = std::mem::take(&mut self.loan.notifications);
            self.dispatch(&arrived).await?;
            if self.loan.server.is_broken {
                return Err(lost("it was cut off"));
            }
            let has_news = tokio::select! {
                received = self.loan.receive_notifications() => received.map(|()| false).map_err(lost)?,
                () = self.listeners.wake.notified() => false,
                signals = self.borrower.signals.wait(Signal::LOAN | Signal::ROLE_CHECK) => {
                    if signals.contains(Signal::ROLE_CHECK) {
                        self.loan.check_roles().await.ok();
                    }
                    true
                }
                opened = async { if let Some(opening) = &mut successor { opening.await } else { pending().await } } => {
                    let is_replaced = match opened {
                        Ok(opened) => self.replace(opened).await?,
                        Err(_) => false,
                    };
                    successor = (!is_replaced).then(|| self.open_successor(TICK));
                    true
                }
                _ = ticks.tick() => {
                    if !self.handle_tick().await? {
                        return Ok(());
                    }
                    true
                }
            };
            if has_news && self.needs_successor()? && successor.is_none() {
                successor = Some(self.open_successor(Duration::ZERO));
            }
        }
    }

    fn open_successor(&self, delay: Duration) -> Opening<'l> {
        Box::pin(open(self.listeners, self.borrower, delay))
    }

    fn needs_successor(&self) -> Result<bool, ListenError> {
        match self.loan.status() {
            _ if self.listeners.backends.is_paused() => Err(paused()),
            LoanStatus::Recalled(CloseReason::WrongServer) | LoanStatus::Evicted(CloseReason::WrongServer) => {
                Err(gap("its server no longer fits target_session_attrs"))
            }
            LoanStatus::Recalled(CloseReason::Budget) => Err(gap("the pool has lost its share of the budget")),
            LoanStatus::Evicted(reason) => Err(eviction(reason)),
            LoanStatus::Recalled(_) | LoanStatus::Good => Ok(self.loan.is_due()),
        }
    }

    /// Returns whether the connection is still needed. If not, the next listener starts a new task.
    async fn handle_tick(&mut self) -> Result<bool, ListenError> {
        let now = Instant::now();
        if self.pinged_at + PING_INTERVAL <= now {
            self.pinged_at = now;
            self.loan.ping().await.map_err(lost)?;
        }
        if !self.listeners.backends.is_starved() {
            self.had_room_at = now;
        } else if self.had_room_at + MAX_STARVATION < now {
            return Err(gap("the pool's share of the budget has no room for a listening connection"));
        }
        let mut subscribers = self.listeners.subscribers.lock();
        if !subscribers.is_unused() {
            self.needed_at = now;
        } else if self.needed_at + LINGER <= now {
            subscribers.handle_connection_end(&gap("it is not needed"));
            return Ok(false);
        }
        Ok(true)
    }

    async fn change_channels(&mut self) -> Result<(), ListenError> {
        let (listen, unlisten) = self.listeners.subscribers.lock().take_changes();
        if !(listen.is_empty() && unlisten.is_empty()) {
            self.loan.change_channels(&listen, &unlisten).await.map_err(lost)?;
            self.listeners.subscribers.lock().confirm(&listen);
            self.listeners.progress.notify_waiters();
        }
        Ok(())
    }

    /// Queues these notifications for their listeners.
    async fn dispatch(&mut self, arrived: &[u8]) -> Result<(), ListenError> {
        let (subscribers, mut work) = (&self.listeners.subscribers, 0);
        for notification in Notification::all_in(arrived) {
            let Notification { message, channel, payload, .. } = notification;
            if *channel == *self.listeners.marker_channel {
                subscribers.lock().handle_marker(payload);
                self.listeners.progress.notify_waiters();
                continue;
            }
            let translations = self.translate(notification).await?;
            subscribers.lock().handle_notification(channel, message, &translations);
            work += 1 + message.len() / BYTES_A_NOTIFICATION;
            if work >= NOTIFICATIONS_A_TURN {
                work = 0;
                tokio::task::yield_now().await;
            }
        }
        if work > 0 {
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    async fn translate(&mut self, notification: Notification<'_>) -> Result<Translations, ListenError> {
        let mut translations = Translations::new();
        if notification.channel.is_ascii() && notification.payload.is_ascii() {
            return Ok(translations);
        }
        let encodings = self.listeners.subscribers.lock().encodings(notification.channel);
        for encoding in encodings {
            let translated = match self.loan.convert(notification, &encoding).await {
                Err(error @ ScriptError::Broken(_)) => return Err(lost(error)),
                outcome => outcome.map(Arc::from).map_err(|error| error.to_pg_error()),
            };
            translations.push((encoding, translated));
        }
        Ok(translations)
    }

    /// Moves to the new connection. Returns false if that one has failed.
    async fn replace(&mut self, (mut next, overlap): Successor<'l, PgConnector>) -> Result<bool, ListenError> {
        // Its markers so far have reached the old connection too.
        next.notifications.clear();
        let channels = self.listeners.subscribers.lock().listened();
        let cut = match self.loan.hand_channels_to(&mut next, &channels).await {
            Ok(Some(cut)) => cut,
            Ok(None) => return Err(gap("the pool has moved to another server or database")),
            Err(error) if self.loan.server.is_broken => return Err(lost(error)),
            Err(_) => return Ok(false),
        };
        let before = self.loan.notifications[..cut].to_vec();
        self.loan.replace_with(next);
        drop(overlap);
        self.dispatch(&before).await.map(|()| true)
    }
}
