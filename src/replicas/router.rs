//! Decides where each transaction goes. It does no I/O and reads no clock.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use super::{
    Access, Consistency, Fallback, Position, PrimaryReading, Reader, Reads, ReplicaReading, ReplicaRules, ServerFacts,
    pace::Pace,
    reader::{Claim, Effect, Needs},
    standing::{Standing, Trouble},
    timeline::Timeline,
};
use crate::telemetry::LabeledCounter;

/// A client waits for a replica to catch up only if that has been less than this far behind.
const NEARLY_CURRENT: Duration = Duration::from_millis(250);
/// Beyond this many users, those that have not written lately share one entry.
const MIN_USERS_KEPT: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Choice {
    Primary,
    Replica(usize),
    /// Wait briefly until [`Router::has_replica_for`] the client, and then ask again.
    CatchUp,
}

/// The state of one pool's replicas.
///
/// Report each reading of a server to a `handle_*` method. For each transaction call [`route`](Self::route), then
/// [`handle_loan`](Self::handle_loan) if it has named a replica, and [`handle_reply`](Self::handle_reply) after each
/// reply has been received and before the client gets it.
pub struct Router<P> {
    pub rules: ReplicaRules,
    pub pace: Pace,
    pub fallbacks: LabeledCounter,
    timeline: Timeline<P>,
    primary_error: Option<String>,
    replicas: Vec<Standing<P>>,
    /// No replica has had a higher epoch when it was added.
    generation: u64,
    /// When each user last wrote, and the latest such moment among those that have been forgotten.
    writes: HashMap<u64, Instant>,
    forgotten_write: Option<Instant>,
    users_kept: usize,
    /// Equally loaded replicas take turns.
    turn: usize,
}

impl<P: Position> Router<P> {
    pub fn new(rules: ReplicaRules) -> Self {
        Self {
            rules,
            pace: Pace::default(),
            fallbacks: LabeledCounter::of(Fallback::LABELS),
            timeline: Timeline::default(),
            primary_error: None,
            replicas: Vec::new(),
            generation: 0,
            writes: HashMap::new(),
            forgotten_write: None,
            users_kept: MIN_USERS_KEPT,
            turn: 0,
        }
    }

    pub fn handle_rules(&mut self, rules: ReplicaRules, count: usize, now: Instant) {
        // Nothing has recorded what users wrote before.
        if (self.rules.consistency, rules.consistency) == (Consistency::Client, Consistency::User) {
            self.forgotten_write = Some(now);
        }
        self.rules = rules;
        self.replicas.truncate(count);
        while self.replicas.len() < count {
            let added = self.new_standing();
            self.replicas.push(added);
        }
    }

    /// Forgets a replica whose place in the list now stands for another server.
    pub fn handle_replaced(&mut self, index: usize) {
        let fresh = self.new_standing();
        if let Some(replica) = self.replicas.get_mut(index) {
            *replica = fresh;
        }
    }

    fn new_standing(&mut self) -> Standing<P> {
        self.generation += 1 << 32;
        Standing::new(self.generation)
    }

    pub fn handle_primary(&mut self, outcome: Result<PrimaryReading<P>, String>, began: Instant) {
        match outcome {
            Ok(reading) => {
                let continues = self.timeline.push(reading, began);
                self.replicas.iter_mut().for_each(|replica| replica.handle_primary(&self.timeline, continues));
                self.primary_error = None;
            }
            Err(error) => self.primary_error = Some(format!("the primary's position cannot be read: {error}")),
        }
    }

    /// Returns whether the replica's address has led to another server than before.
    pub fn handle_replica(&mut self, index: usize, reading: ReplicaReading<P>, now: Instant) -> bool {
        let Some(replica) = self.replicas.get_mut(index) else { return false };
        let has_switched = replica.handle_server(reading.server, now);
        replica.handle_reading(reading, &self.timeline, now);
        has_switched
    }

    pub fn handle_failure(&mut self, index: usize, reason: Fallback, text: String) {
        if let Some(replica) = self.replicas.get_mut(index) {
            replica.handle_failure(reason, text);
        }
    }

    pub fn replicas(&self) -> &[Standing<P>] {
        &self.replicas
    }

    pub fn has_read_primary(&self) -> bool {
        self.timeline.server().is_some()
    }

    pub fn primary_error(&self) -> Option<&str> {
        self.primary_error.as_deref()
    }

    /// Returns why the replica is left out, if it is.
    pub fn trouble<'r>(&'r self, replica: &'r Standing<P>, now: Instant) -> Option<Trouble<'r>> {
        match replica.trouble(self.rules.max_lag, self.timeline.newest().map(|(_, at)| at), now)? {
            (Fallback::Unchecked, text) => Some((Fallback::Unchecked, self.primary_error().unwrap_or(text))),
            trouble => Some(trouble),
        }
    }

    /// Whether each replica has had its verdict, or none can be had.
    pub fn is_settled(&self, since: Instant) -> bool {
        let is_fresh = self.timeline.newest().is_some_and(|(_, at)| at >= since);
        self.primary_error.is_some() || is_fresh && !self.replicas.iter().any(Standing::is_pending)
    }

    /// Returns the pause before the next readings, or `None` if a pool that `may_rest` needs none.
    pub fn plan(&mut self, may_rest: bool, now: Instant) -> Option<Duration> {
        let in_service = self.replicas.iter().filter(|replica| self.trouble(replica, now).is_none());
        let slowest = in_service.map(|replica| replica.progress.complete_until).min().unwrap_or(Some(now));
        let pause = self.pace.plan(slowest, self.rules.max_lag, may_rest || self.replicas.is_empty(), now);
        let awaits_primary = self.primary_error.is_none() && self.replicas.iter().any(Standing::is_unconfirmed);
        pause.map(|pause| if awaits_primary { super::pace::BRISK } else { pause })
    }

    /// `load` says how many clients hold or await a connection to a replica, or gives `None` if it is paused.
    pub fn route(
        &mut self,
        reader: &mut Reader,
        (access, needs): (Access, Needs),
        load: impl Fn(usize) -> Option<usize>,
        now: Instant,
    ) -> Choice {
        let detour = reader.detour.take();
        (reader.visit, reader.effect) = (None, access.effect);
        let is_read =
            access.claim == Claim::Declared || (access.claim, self.rules.reads) == (Claim::Select, Reads::Auto);
        if !is_read || self.replicas.is_empty() {
            // A SELECT can write through code that is not known, and only `reads = "auto"` takes that risk.
            if access.effect == Effect::Reads {
                reader.effect = Effect::Writes;
            }
            return Choice::Primary;
        }
        // The replica may have refused it because it writes.
        if detour == Some(Fallback::Refused) {
            reader.effect = Effect::Writes;
        }
        self.pace.handle_demand(now);
        self.turn = self.turn.wrapping_add(1);
        let reason = match detour.or_else(|| self.obstacle(needs)).map_or_else(|| self.choose(reader, load, now), Err) {
            Ok(index) => {
                reader.visit = Some((index, self.replicas[index].epoch));
                return Choice::Replica(index);
            }
            Err(reason) => reason,
        };
        if reason == Fallback::EarlierRead && self.has_nearly_current(now) && reader.is_due_to_catch_up() {
            return Choice::CatchUp;
        }
        self.fallbacks.count(reason.label());
        Choice::Primary
    }

    fn obstacle(&self, needs: Needs) -> Option<Fallback> {
        let servers = self.replicas.iter().map(Standing::server).chain([self.timeline.server()]);
        if needs.has_role && self.rules.has_own_login {
            Some(Fallback::Session)
        } else if needs.is_serializable.unwrap_or_else(|| servers.flatten().any(|server| server.is_serializable)) {
            Some(Fallback::Serializable)
        } else {
            needs.obstacle
        }
    }

    fn choose(&self, reader: &Reader, load: impl Fn(usize) -> Option<usize>, now: Instant) -> Result<usize, Fallback> {
        let count = self.replicas.len();
        let rate = |index| Ok((self.judge(reader, index, now).and(load(index).ok_or(Fallback::Paused))?, index));
        let rated = (0..count).map(|offset| rate((self.turn % count + offset) % count));
        let best = rated.min_by_key(|rating| rating.map(|(load, _)| load));
        best.unwrap_or(Err(Fallback::Unchecked)).map(|(_, index)| index)
    }

    /// Says whether the client may read on this replica.
    fn judge(&self, reader: &Reader, index: usize, now: Instant) -> Result<(), Fallback> {
        let replica = &self.replicas[index];
        self.trouble(replica, now).map_or(Ok(()), |(reason, _)| Err(reason))?;
        let has = |moment: Option<Instant>| moment.is_none() || replica.progress.complete_until > moment;
        let is_home = reader.home == Some((index, replica.epoch));
        if !(has(self.write_of(reader.user)) && (is_home || has(reader.wrote_at))) {
            Err(Fallback::OwnWrite)
        } else if !(is_home || has(reader.seen_at)) {
            Err(Fallback::EarlierRead)
        } else {
            Ok(())
        }
    }

    fn write_of(&self, user: u64) -> Option<Instant> {
        let is_shared = self.rules.consistency == Consistency::User;
        is_shared.then(|| self.writes.get(&user).copied().max(self.forgotten_write)).flatten()
    }

    fn has_nearly_current(&self, now: Instant) -> bool {
        let is_near = |until: Instant| now < until + NEARLY_CURRENT;
        self.replicas.iter().any(|replica| replica.progress.complete_until.is_some_and(is_near))
    }

    pub fn has_replica_for(&self, reader: &Reader, now: Instant) -> bool {
        (0..self.replicas.len()).any(|index| self.judge(reader, index, now).is_ok())
    }

    /// Takes the server of the connection that the client has been lent, or why it has got none. Returns whether the
    /// client may use it. If not, its next route is to the primary.
    pub fn handle_loan(&mut self, reader: &mut Reader, lent: Result<ServerFacts, Fallback>, now: Instant) -> bool {
        let Some((index, epoch)) = reader.visit else { return true };
        let verdict = lent.and_then(|server| {
            self.replicas.get_mut(index).ok_or(Fallback::Unchecked)?.handle_server(server, now);
            self.trouble(&self.replicas[index], now).map_or(Ok(()), |(reason, _)| Err(reason))?;
            if self.replicas[index].epoch == epoch { Ok(()) } else { Err(Fallback::Unchecked) }
        });
        match verdict {
            Ok(()) => self.replicas[index].reads += 1,
            Err(reason) => (reader.visit, reader.detour) = (None, Some(reason)),
        }
        verdict.is_ok()
    }

    /// `now` must be read after the reply has been received.
    pub fn handle_reply(&mut self, reader: &mut Reader, now: Instant) {
        let effect = reader.note_reply(now);
        if effect != Effect::Nothing {
            self.pace.handle_outrun(now);
        }
        if effect == Effect::Writes && self.rules.consistency == Consistency::User {
            self.writes.entry(reader.user).and_modify(|at| *at = now.max(*at)).or_insert(now);
            if self.writes.len() > self.users_kept {
                self.forget_old_writes(now);
            }
        }
    }

    fn forget_old_writes(&mut self, now: Instant) {
        let old = self.writes.extract_if(|_, at| *at + self.rules.max_lag < now).map(|(_, at)| at).max();
        self.forgotten_write = self.forgotten_write.max(old);
        self.users_kept = MIN_USERS_KEPT.max(2 * self.writes.len());
    }
}
