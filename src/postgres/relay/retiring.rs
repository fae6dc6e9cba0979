//! What a client does when the pool wants its backend closed: it moves if it can, and is warned if it cannot.

use std::{
    pin::Pin,
    task::Context,
    time::{Duration, Instant},
};

use tokio::time::{Sleep, sleep, timeout};
use tracing::debug;

use super::{BackendState, Disconnect, Relay};
use crate::{
    credentials::EndReason,
    frontend::{ClientError, Mode, pump::Stop},
    pool::{CloseReason, Ending, Loan, LoanStatus, PoolHandle, PooledConnection, Signal},
    postgres::{
        PgConnector,
        backend::{AdvisoryLock, LockMoveError, ScriptError},
        listen,
        sql::Flags,
        tracker::Tracker,
        wire::{PgError, sqlstate},
    },
};

const TICK: Duration = Duration::from_secs(1);
/// Work that may yet end or move is left this long, or a quarter of the lease's rest, before its client is warned.
const PATIENCE: Duration = Duration::from_secs(10);
/// The client's requests wait while it gets a second backend, so that wait is short.
const SUCCESSOR_TIMEOUT: Duration = Duration::from_secs(2);
/// After a failed move, the next waits this many times as long as that one took.
const BACKOFF_FACTOR: u32 = 10;

/// The state of a client whose backend has been recalled.
pub struct Retirement {
    timer: Pin<Box<Sleep>>,
    since: Instant,
    next_try_at: Instant,
    /// The client should try to move the next time that its backend is idle.
    pub may_try: bool,
    is_warned: bool,
}

/// Why a client that holds state stays on its backend.
enum Stay {
    /// The client's state cannot move, for as long as it has this.
    Holds(&'static str),
    /// Another try may work.
    ForNow,
    Ended(Disconnect),
}

impl From<ScriptError> for Stay {
    fn from(_: ScriptError) -> Self {
        Self::ForNow
    }
}

impl Retirement {
    pub fn new() -> Box<Self> {
        let (timer, now) = (Box::pin(sleep(TICK / 4)), Instant::now());
        Box::new(Self { timer, since: now, next_try_at: now, may_try: true, is_warned: false })
    }

    pub fn is_due(&mut self, cx: &mut Context<'_>) -> bool {
        self.timer.as_mut().poll(cx).is_ready()
    }
}

/// Returns how a client is ended whose backend must close at once.
pub fn eviction(reason: CloseReason) -> (Ending, PgError) {
    let code = if reason == CloseReason::WrongServer { sqlstate::CONNECTION_FAILURE } else { sqlstate::ADMIN_SHUTDOWN };
    (Ending::of_eviction(reason), PgError::new(code, ClientError::evicted(reason).text))
}

/// Names the first kind of state among `pins` that cannot move.
fn immovable(pins: Flags) -> Option<&'static str> {
    const KINDS: [(Flags, &str); 5] = [
        (Flags::TAINT, "state that no other session can have, such as a loaded library"),
        (Flags::UNREADABLE, "a setting that leasepool cannot read"),
        (Flags::TEMP, "a temporary object"),
        (Flags::CURSOR, "a cursor WITH HOLD"),
        (Flags::PREPARED, "a statement from PREPARE"),
    ];
    KINDS.iter().find(|(flag, _)| pins.contains(*flag)).map(|(_, words)| *words)
}

impl<'r> Relay<'r> {
    /// Leaves the backend if the client's state can move to another. With a `forced_by`, the client ends if it cannot.
    pub(super) async fn move_session(&mut self, forced_by: Option<CloseReason>) -> Result<(), Disconnect> {
        let is_allowed = self.may_move() && forced_by != Some(CloseReason::Shutdown);
        let is_drained = matches!(&self.backend, BackendState::Held(loan) if loan.link.is_empty());
        let Some(tracker) = self.tracker() else { return Ok(()) };
        let is_pinned = !(tracker.pins().is_empty() || tracker.needs_probe());
        let may_try = is_allowed && is_drained && tracker.is_idle() && !is_pinned;
        if may_try && tracker.server.is_started() {
            self.suspect_anything();
            self.probe().await.map_err(|end| forced_by.map_or(end, |reason| eviction(reason).into()))?;
        }
        let Some(tracker) = self.tracker() else { return Ok(()) };
        let (can_move, pin) = (may_try && tracker.can_move(), tracker.pin_reason());
        match forced_by.map(eviction) {
            _ if can_move => {
                self.note_move("its backend is being retired");
                let keeps_place = self.rules.mode == Mode::Session || self.client.stop == Stop::NeedsBackend;
                if let Some(loan) = self.take_loan().filter(|_| keeps_place) {
                    self.backend = BackendState::Queued(loan.exchange(self.borrower));
                }
                Ok(())
            }
            None => Ok(()),
            Some((ending, mut error)) => {
                // When no new lease has come, it does not matter what the client holds.
                let pin = pin.filter(|_| forced_by != Some(CloseReason::Credentials(EndReason::Expired)));
                error.text.extend(pin.map(|pin| format!(", and its state ({pin}) cannot move to another")));
                Err(Disconnect::Fatal(ending, error))
            }
        }
    }

    fn pins(&mut self) -> Flags {
        self.tracker().map(|tracker| tracker.pins()).unwrap_or_default()
    }

    fn may_move(&self) -> bool {
        self.rules.mode != Mode::Session || self.rules.move_sessions
    }

    pub(super) fn note_move(&self, why: &str) {
        if self.rules.mode == Mode::Session {
            self.pool.moves.count(self.pool.name(), why);
        }
    }

    pub(super) fn handle_retirement_tick(&mut self) {
        let (Some(retirement), BackendState::Held(loan)) = (&mut self.retirement, &self.backend) else { return };
        let now = Instant::now();
        let patience = loan.drains_until().map(|end| PATIENCE.min(end.saturating_duration_since(retirement.since) / 4));
        retirement.timer.as_mut().reset((now + patience.unwrap_or(TICK).clamp(TICK / 10, TICK)).into());
        retirement.may_try |= retirement.next_try_at <= now;
        if patience.is_some_and(|patience| retirement.since + patience <= now) {
            let is_working = loan.server.awaits_bytes() || loan.server.is_in_transaction() || loan.server.is_in_batch();
            self.warn(if is_working {
                "a long transaction or query"
            } else {
                "advisory locks or LISTEN, which cannot move while the pool has no second backend to spare"
            });
        }
    }

    /// Tells the client and the operator, once, that the client will be ended with its backend's lease.
    fn warn(&mut self, holding: &'static str) {
        let (Some(retirement), BackendState::Held(loan)) = (&mut self.retirement, &mut self.backend) else { return };
        if retirement.is_warned {
            return;
        }
        self.session.update_application_name(&mut self.borrower.application_name.lock());
        let Some(left) = loan.warn_of_lease_end(holding) else { return };
        retirement.is_warned = true;
        let text = format!(
            "leasepool will end this connection in {}, when the Vault lease of its backend ends, \
             if it still has {holding}",
            humantime::format_duration(left)
        );
        loan.server.send_notice(&PgError::new(sqlstate::WARNING, text), &mut self.client.link.outbox);
    }

    /// Moves a client that holds advisory locks or listens to another backend. Its own must be idle.
    pub(super) async fn relocate(&mut self) -> Result<(), Disconnect> {
        let began = Instant::now();
        let outcome = self.try_to_relocate().await;
        if let Some(retirement) = &mut self.retirement {
            (retirement.may_try, retirement.next_try_at) = (false, began + began.elapsed() * BACKOFF_FACTOR);
        }
        self.pass_notifications();
        match outcome {
            Ok(()) | Err(Stay::ForNow) => {}
            Err(Stay::Holds(holding)) => self.warn(holding),
            Err(Stay::Ended(disconnect)) => return Err(disconnect),
        }
        Ok(())
    }

    async fn try_to_relocate(&mut self) -> Result<(), Stay> {
        let pins = self.pins();
        let BackendState::Held(loan) = &mut self.backend else { return Ok(()) };
        let may_stay = !matches!(
            loan.status(),
            LoanStatus::Recalled(CloseReason::Credentials(EndReason::Rotated) | CloseReason::Reconnect)
        );
        match immovable(pins) {
            _ if !self.may_move() => {
                return Err(Stay::Holds("its session, which move_sessions = false keeps in place"));
            }
            Some(holding) => return Err(Stay::Holds(holding)),
            None if pins == Flags::LISTEN && self.pool.backends.is_paused() => {
                return Err(Stay::Ended(listen::paused().into()));
            }
            None if may_stay || self.pool.backends.is_paused() => return Err(Stay::ForNow),
            None => {}
        }
        self.movable_locks().await?;
        let successor = timeout(SUCCESSOR_TIMEOUT, self.pool.backends.acquire_successor(self.borrower)).await;
        let Ok(Ok((mut next, _overlap))) = successor else { return Err(Stay::ForNow) };
        match self.hand_over(&mut next).await {
            Ok(()) => self.switch_to(next),
            Err(stay) => {
                if next.server.is_broken {
                    next.discard(CloseReason::Broken)
                } else {
                    next.release_for_reset()
                }
                return Err(stay);
            }
        }
        Ok(())
    }

    async fn movable_locks(&mut self) -> Result<Vec<AdvisoryLock>, Stay> {
        let BackendState::Held(loan) = &mut self.backend else { return Err(Stay::ForNow) };
        let locks = loan.advisory_locks().await?;
        AdvisoryLock::obstacle(&locks).map_or(Ok(locks), |holding| Err(Stay::Holds(holding)))
    }

    /// Gives `next` the client's settings, channels and locks. If that fails, the old backend still has them all.
    async fn hand_over(&mut self, next: &mut Loan<'r, PgConnector>) -> Result<(), Stay> {
        self.suspect_anything();
        self.probe().await.map_err(Stay::Ended)?;
        let pins = self.pins();
        immovable(pins).map_or(Ok(()), |holding| Err(Stay::Holds(holding)))?;
        next.reset().await?;
        self.pool.apply(next, &self.session.settings).await?;
        let locks = self.movable_locks().await?;
        let BackendState::Held(loan) = &mut self.backend else { return Err(Stay::ForNow) };
        if loan.info().server != next.info().server {
            return Err(Stay::ForNow);
        }
        // The marker also proves that both backends are in one database. A standby cannot send one.
        let (channels, mut cut) = (loan.channels().await?, usize::MAX);
        if !loan.server.parameters.is_standby {
            cut = loan.hand_channels_to(next, &channels).await?.ok_or(Stay::ForNow)?;
        }
        match loan.hand_locks_to(next, &locks).await {
            Ok(()) => loan.notifications.truncate(cut),
            Err(LockMoveError::Blocked) => return Err(Stay::ForNow),
            Err(LockMoveError::Lost) => {
                let text = "terminating connection because its advisory locks could not all move to another backend";
                loan.server.is_broken = true;
                return Err(Stay::Ended(Disconnect::Fatal(
                    Ending::RestoreFailed,
                    PgError::new(sqlstate::CONNECTION_FAILURE, text),
                )));
            }
        }
        Ok(())
    }

    fn switch_to(&mut self, next: Loan<'r, PgConnector>) {
        let pins = self.pins();
        self.pass_notifications();
        let BackendState::Held(loan) = &mut self.backend else { return };
        loan.replace_with(next);
        let backend = &mut **loan;
        let mut tracker = Tracker { client: &mut self.session, server: &mut backend.server, rules: &self.rules };
        tracker.start(&mut backend.link.outbox);
        tracker.set_pins(pins);
        debug!(pool = self.pool.name(), client = %self.borrower, "moved locks and channels to another backend");
        self.note_move("its backend is being retired");
        // The new backend may have been recalled already, and that signal may have been taken for the old one's.
        (self.retirement, self.signals) = (None, self.signals | Signal::LOAN);
    }
}
