//! What is known of one replica, and whether that lets it serve reads. It does no I/O.

use std::time::{Duration, Instant};

use super::{
    Fallback, Position, ReplicaReading, ServerFacts,
    timeline::{Progress, Timeline},
};

/// An address that leads to another server twice within this time is taken to be a load balancer's.
const SWITCH_WINDOW: Duration = Duration::from_secs(60);
/// Such an address is then left out for this long.
const SHUNNED_FOR: Duration = Duration::from_secs(30);

/// Why a replica is left out, with the words for an operator.
pub type Trouble<'a> = (Fallback, &'a str);

enum State<P> {
    Unread,
    Failed(Fallback, String),
    /// The position and when it was read. It counts only once a later reading of the primary has got as far.
    Unconfirmed(P, Instant),
    Following(P, Instant),
    /// It has been ahead of the primary at this position, which a later position of the primary's does not mend.
    Diverged(P),
}

pub struct Standing<P> {
    state: State<P>,
    server: Option<ServerFacts>,
    /// Grows whenever the replica may have lost what it has shown a client, as in a restart.
    pub epoch: u64,
    pub progress: Progress,
    pub reads: u64,
    switched_at: Option<Instant>,
    shunned_until: Option<Instant>,
}

impl<P: Position> Standing<P> {
    pub fn new(epoch: u64) -> Self {
        let (progress, switched_at, shunned_until) = Default::default();
        Self { state: State::Unread, server: None, epoch, progress, reads: 0, switched_at, shunned_until }
    }

    fn start_over(&mut self, state: State<P>) {
        (self.state, self.progress, self.epoch) = (state, Progress::default(), self.epoch + 1);
    }

    pub fn handle_failure(&mut self, reason: Fallback, text: String) {
        self.start_over(State::Failed(reason, text));
        self.server = None;
    }

    /// Takes the server that one of the replica's connections has reached. Returns whether others have reached another.
    pub fn handle_server(&mut self, server: ServerFacts, now: Instant) -> bool {
        let has_switched = self.server.replace(server).is_some_and(|known| known.instance != server.instance);
        if has_switched {
            self.start_over(State::Unread);
            if self.switched_at.replace(now).is_some_and(|at| now < at + SWITCH_WINDOW) {
                self.shunned_until = Some(now + SHUNNED_FOR);
            }
        }
        has_switched
    }

    /// Call [`handle_server`](Self::handle_server) first.
    pub fn handle_reading(&mut self, reading: ReplicaReading<P>, timeline: &Timeline<P>, now: Instant) {
        let Some(replayed) = reading.replayed else {
            let text = "it takes writes; a replica must be in recovery, or have read_only on";
            return self.start_over(State::Failed(Fallback::Promoted, text.into()));
        };
        match &self.state {
            _ if self.is_of_other_cluster(timeline) => self.mark_other_cluster(),
            State::Diverged(stuck) if *stuck == replayed => {}
            State::Following(before, _) if replayed.includes(before) => {
                self.progress = timeline.progress_of(&replayed);
                self.state = State::Following(replayed, now);
            }
            _ => self.start_over(State::Unconfirmed(replayed, now)),
        }
    }

    /// Takes a new reading of the primary. `continues` says whether the readings before it still hold.
    pub fn handle_primary(&mut self, timeline: &Timeline<P>, continues: bool) {
        let (State::Unconfirmed(replayed, read_at) | State::Following(replayed, read_at)) = &self.state else { return };
        let Some((primary, began)) = timeline.newest() else { return };
        let (replayed, read_at) = (replayed.clone(), *read_at);
        if self.is_of_other_cluster(timeline) {
            self.mark_other_cluster();
        } else if read_at <= began && replayed.is_ahead_of(primary) {
            self.start_over(State::Diverged(replayed));
        } else if read_at <= began || continues && matches!(self.state, State::Following(..)) {
            self.progress = timeline.progress_of(&replayed);
            self.state = State::Following(replayed, read_at);
        } else {
            self.start_over(State::Unconfirmed(replayed, read_at));
        }
    }

    fn is_of_other_cluster(&self, timeline: &Timeline<P>) -> bool {
        self.server.zip(timeline.server()).is_some_and(|(own, primary)| own.cluster != primary.cluster)
    }

    fn mark_other_cluster(&mut self) {
        self.start_over(State::Failed(
            Fallback::Mismatch,
            "it has another cluster or database than the primary".into(),
        ));
    }

    pub fn server(&self) -> Option<ServerFacts> {
        self.server
    }

    /// Whether its first verdict is still to come.
    pub fn is_pending(&self) -> bool {
        matches!(self.state, State::Unread | State::Unconfirmed(..))
    }

    pub fn is_unconfirmed(&self) -> bool {
        matches!(self.state, State::Unconfirmed(..))
    }

    pub fn is_shunned(&self, now: Instant) -> bool {
        self.shunned_until.is_some_and(|until| now < until)
    }

    pub fn lag(&self) -> Option<Duration> {
        matches!(self.state, State::Following(..)).then_some(self.progress.lag)
    }

    /// Returns why it is left out, if it is. `primary_read_at` is when the newest reading of the primary began.
    pub fn trouble(&self, max_lag: Duration, primary_read_at: Option<Instant>, now: Instant) -> Option<Trouble<'_>> {
        let is_recent = |moment: Option<Instant>| moment.is_some_and(|moment| now <= moment + max_lag);
        Some(match &self.state {
            _ if self.is_shunned(now) => {
                (Fallback::Mismatch, "its address leads to more than one server; list each replica by itself")
            }
            State::Failed(reason, text) => (*reason, text),
            State::Diverged(_) => (Fallback::Mismatch, "it has been ahead of the primary, so it follows another one"),
            State::Following(..) if is_recent(self.progress.shipped_until) => return None,
            State::Following(..) if is_recent(primary_read_at) => match self.progress.shipped_until {
                Some(_) => (Fallback::Lag, "it is more than max_lag behind the primary"),
                None => (Fallback::Lag, "it lacks what the primary had when leasepool first asked"),
            },
            _ => (Fallback::Unchecked, "it has not been compared with the primary lately"),
        })
    }
}
