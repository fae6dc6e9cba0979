//! What both protocols need to know which stored code may leave session state: when to look at the catalog again, and
//! how effects spread from the code that has them to the code that uses it.

use std::{
    borrow::Cow,
    collections::{HashMap, VecDeque},
    hash::Hash,
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, Instant},
};

use foldhash::fast::FixedState;

/// A poll is due this long after the last one.
pub const POLL_INTERVAL: Duration = Duration::from_secs(4);
/// No statement is sent on the strength of an older poll. This is the window for DDL that is made elsewhere.
pub const MAX_AGE: Duration = Duration::from_secs(5);
/// How long a client waits for another client's poll, before it goes on without it.
pub const MAX_WAIT: Duration = Duration::from_millis(250);

/// Knows when a pool's last poll began. Its moments are microseconds, and zero is always too old.
pub struct PollClock {
    created_at: Instant,
    polled_at: AtomicU64,
}

impl Default for PollClock {
    fn default() -> Self {
        Self { created_at: Instant::now(), polled_at: AtomicU64::new(0) }
    }
}

impl PollClock {
    pub fn now(&self) -> u64 {
        self.moment(Instant::now())
    }

    #[inline]
    pub fn moment(&self, at: Instant) -> u64 {
        let elapsed = at.saturating_duration_since(self.created_at);
        (elapsed.as_secs() + MAX_AGE.as_secs()) * 1_000_000 + u64::from(elapsed.subsec_micros())
    }

    #[inline]
    pub fn polled_at(&self) -> u64 {
        self.polled_at.load(Ordering::Acquire)
    }

    #[inline]
    pub fn is_older_than(&self, age: Duration, now: Instant) -> bool {
        self.moment(now) >= self.polled_at() + age.as_micros() as u64
    }

    pub fn note_poll(&self, began: u64) {
        self.polled_at.fetch_max(began, Ordering::Release);
    }

    /// Has the next statement wait for a poll.
    pub fn expire(&self) {
        self.polled_at.store(0, Ordering::Release);
    }
}

/// A routine, a trigger, a view, or anything else that leads to code.
pub trait StoredCode {
    type Key: Copy + Eq + Hash;
    type Effects: Clone + Default;

    /// Returns what it does by itself.
    fn effects(&self) -> Option<&Self::Effects>;

    /// Lists the keys under which statements and other code reach it.
    fn keys(&self) -> Vec<Self::Key>;

    fn uses(&self) -> &[Self::Key];

    /// Adds the effects of a namesake. Returns whether anything was new.
    fn include(known: &mut Self::Effects, more: &Self::Effects) -> bool;

    /// Adds the effects of code that is used. Returns whether anything was new.
    fn include_used(known: &mut Self::Effects, used: &Self::Effects) -> bool {
        Self::include(known, used)
    }

    /// Returns what is left of the effects when they are reached under this key.
    fn through(_: Self::Key, effects: &Self::Effects) -> Cow<'_, Self::Effects> {
        Cow::Borrowed(effects)
    }

    /// Whether the effects are worth an operator's attention.
    fn is_notable(effects: &Self::Effects) -> bool;
}

pub struct Spread<C: StoredCode> {
    /// For each definition, its effects with those of all that it uses.
    pub reached: Vec<Option<Box<Reached<C::Effects>>>>,
    pub by_key: HashMap<C::Key, C::Effects, FixedState>,
}

#[derive(Default)]
pub struct Reached<E> {
    pub effects: E,
    /// The first notable definition that it was found to use.
    pub cause: Option<usize>,
}

/// Effects only grow, and a definition is visited again only when they do. So cycles end.
pub fn spread_effects<C: StoredCode>(definitions: &[&C]) -> Spread<C> {
    let own = |definition: &&C| Some(Box::new(Reached { effects: definition.effects()?.clone(), cause: None }));
    let mut reached: Vec<_> = definitions.iter().map(own).collect();
    let mut changed: VecDeque<_> = (0..definitions.len()).filter(|index| reached[*index].is_some()).collect();
    let mut by_key = HashMap::default();
    let users = if changed.is_empty() { HashMap::default() } else { index_users(definitions) };
    while let Some(index) = changed.pop_front() {
        let effects = reached[index].as_ref().map(|found| found.effects.clone()).unwrap_or_default();
        let is_notable = C::is_notable(&effects);
        for key in definitions[index].keys() {
            let effects = C::through(key, &effects);
            if !C::include(by_key.entry(key).or_default(), &effects) {
                continue;
            }
            for &user in users.get(&key).into_iter().flatten() {
                let known = reached[user].get_or_insert_default();
                if C::include_used(&mut known.effects, &effects) {
                    known.cause = known.cause.or(is_notable.then_some(index));
                    changed.push_back(user);
                }
            }
        }
    }
    Spread { reached, by_key }
}

/// Maps each key that some definition has to the definitions that use it.
fn index_users<C: StoredCode>(definitions: &[&C]) -> HashMap<C::Key, Vec<usize>, FixedState> {
    let mut users: HashMap<_, Vec<usize>, _> =
        definitions.iter().flat_map(|definition| definition.keys()).map(|key| (key, Vec::new())).collect();
    for (index, definition) in definitions.iter().enumerate() {
        for key in definition.uses() {
            users.get_mut(key).into_iter().for_each(|users| users.push(index));
        }
    }
    users
}
