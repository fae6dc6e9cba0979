//! Follows whether clients wait, and whether that is due to the server, to idle holders or to the pool's size.

use std::{collections::VecDeque, time::Duration};

use super::{Baseline, Holders, SAMPLE_INTERVAL, SECOND, Sample, ServerWatch, recent::Recent};

/// Most questions are asked of this many samples.
pub const WINDOW: u32 = 4 * SECOND;
/// Something becomes a problem when this many of them show it, and stays one while the smaller number do.
const PERSISTENT: u32 = 3 * SECOND;
const STILL_PERSISTENT: u32 = PERSISTENT / 2;
/// Slow answers are rare by nature, so they are looked for in this many samples.
const LONG_WINDOW: u32 = 8 * SECOND;
/// This many of the latest samples of a full pool vote on the cause. A refusal counts only once it is this old.
const VOTERS: u32 = 5;
/// Clients that queue for less than this in all, between two samples, have not been held up.
const NOTICEABLE_WAIT: Duration = Duration::from_millis(25);
/// A client that has waited for this long is queueing, even if the pool has room on paper.
const LASTING_WAIT: Duration = Duration::from_secs(2);
/// A burst has at least this many clients queued at once.
const SMALLEST_BURST: u64 = 3;
/// A burst has passed when this many samples show no newly queued client.
const BURST_OVER: usize = 2;
/// A burst is reported for this long after its last queueing.
const BURST_SHOWN: u32 = 10 * SECOND;

#[derive(Debug, Default)]
pub struct LoadWatch {
    /// The figures of the last [`WINDOW`] samples, newest first.
    figures: VecDeque<Figures>,
    queueing: Recent,
    refusing: Recent,
    full: Recent,
    /// Half of the holders wait on a slow server, or half are idle in a transaction.
    slow_votes: Recent,
    idle_votes: Recent,
    /// Two or more clients wait on the server.
    crowded: Recent,
    slow_answers: Recent,
    quick_answers: Recent,
    found_slow: Recent,
    has_lasting_queue: bool,
    episode: Option<Episode>,
}

#[derive(Debug, Clone, Copy)]
struct Figures {
    queued: usize,
    newly_queued: u64,
    refused: u64,
    queries: u64,
    query_time: Duration,
}

/// A period in which clients queued, with gaps shorter than [`WINDOW`].
#[derive(Debug, Clone, Copy, Default)]
struct Episode {
    clients: u64,
    most_at_once: u64,
    samples_since: u32,
    /// Whether the queueing lasted, or a client was refused, or the pool was paused or could not connect.
    is_more_than_burst: bool,
    has_passed: bool,
}

impl LoadWatch {
    pub fn handle_sample(&mut self, sample: &Sample, baseline: &Baseline, server: &ServerWatch) {
        let Sample { queued, newly_queued, refused, queries, query_time, in_use, ref holders, .. } = *sample;
        self.figures.truncate(WINDOW as usize - 1);
        self.figures.push_front(Figures { queued, newly_queued, refused, queries, query_time });

        let can_lend = !sample.is_paused && !server.was_just_down();
        let has_waited = newly_queued > 0 && sample.wait_time >= NOTICEABLE_WAIT || sample.longest_wait >= LASTING_WAIT;
        let is_queueing = can_lend && (queued > 0 || refused > 0 || has_waited);
        let is_slow = sample.mean_query_time().is_some_and(|mean| mean > baseline.slow());
        let is_half = |count: usize| count > 0 && count * 2 >= in_use;
        self.queueing.push(is_queueing);
        self.refusing.push(can_lend && refused > 0);
        self.full.push(is_queueing || in_use >= sample.max_size);
        // One long report is no sign of a slow server, even if it is half of a small pool.
        self.slow_votes.push(is_slow || is_half(holders.slow) && holders.slow >= holders.running.min(2));
        self.idle_votes.push(is_half(holders.idlers));
        self.crowded.push(holders.running >= 2);
        self.slow_answers.push(is_slow);
        self.quick_answers.push(queries > 0 && !is_slow);

        let has_refused = self.refusing.within(WINDOW).ages().is_some_and(|(_, oldest)| oldest >= VOTERS);
        self.has_lasting_queue = has_refused || persists(self.queueing, self.has_lasting_queue);
        self.found_slow.push(self.slowness_fills_pool() || self.answers_are_slow(baseline) || self.is_stuck(sample));
        self.follow_episode(sample, is_queueing, !can_lend || refused > 0 || self.has_lasting_queue || self.is_slow());
    }

    fn slowness_fills_pool(&self) -> bool {
        self.has_majority(self.slow_votes) && (self.has_lasting_queue || persists(self.full, self.is_slow()))
    }

    /// Whether several clients keep getting answers that are far slower than usual, although the pool may have room.
    fn answers_are_slow(&self, baseline: &Baseline) -> bool {
        let [slow, quick] = [self.slow_answers, self.quick_answers].map(|answers| answers.within(LONG_WINDOW).count());
        let has_recovered = self.quick_answers.within(WINDOW).count() > self.slow_answers.within(WINDOW).count();
        let is_mostly_slow = slow >= quick.max(2) || slow > 0 && quick == 0;
        baseline.usual().is_some() && persists(self.crowded, self.is_slow()) && is_mostly_slow && !has_recovered
    }

    /// Whether clients get no answer at all. A few long queries do not count while the others are served.
    fn is_stuck(&self, Sample { holders, max_size, in_use, .. }: &Sample) -> bool {
        let serves_nobody = !self.quick_answers.or(self.slow_answers).within(LONG_WINDOW).any()
            && holders.longest_wait >= SAMPLE_INTERVAL * LONG_WINDOW;
        holders.lock_wait.as_ref().is_some_and(|wait| wait.longest >= Holders::STUCK)
            || holders.stuck >= 2 && (serves_nobody || holders.stuck * 2 >= *max_size)
            || holders.stuck >= 1 && serves_nobody && in_use >= max_size
    }

    fn has_majority(&self, votes: Recent) -> bool {
        let voters = self.full.within(WINDOW).latest(VOTERS);
        votes.and(voters).count() * 2 > voters.count()
    }

    /// Queueing counts as a burst only once it is seen to pass, so that a lasting problem is never first reported as
    /// one.
    fn follow_episode(&mut self, sample: &Sample, is_queueing: bool, has_problem: bool) {
        if is_queueing {
            let ongoing = self.episode.filter(|episode| episode.samples_since < WINDOW).unwrap_or_default();
            let most_at_once = ongoing.most_at_once.max(sample.newly_queued).max(sample.queued as u64);
            let clients = ongoing.clients + sample.newly_queued;
            self.episode = Some(Episode { clients, most_at_once, samples_since: 0, ..ongoing });
        }
        let Some(episode) = &mut self.episode else { return };
        let has_no_arrivals = self.figures.iter().take(BURST_OVER).all(|figures| figures.newly_queued == 0);
        let has_shrunk = self.figures.get(BURST_OVER).is_some_and(|earlier| sample.queued < earlier.queued);
        // Slow answers come in waves, and the queue shrinks at each.
        let may_be_slow = self.slow_votes.within(SECOND).any();
        episode.has_passed |= has_no_arrivals && !may_be_slow && (sample.queued == 0 || has_shrunk);
        episode.is_more_than_burst |= has_problem;
        episode.samples_since += u32::from(!is_queueing);
        self.episode.take_if(|episode| episode.samples_since > BURST_SHOWN);
    }

    /// A verdict stands for a second, so that it does not flicker between two slow answers.
    pub fn is_slow(&self) -> bool {
        self.found_slow.within(SECOND).any()
    }

    pub fn is_starved_by_idlers(&self) -> bool {
        self.has_lasting_queue && self.has_majority(self.idle_votes)
    }

    pub fn is_undersized(&self) -> bool {
        self.has_lasting_queue && !self.is_slow() && !self.is_starved_by_idlers()
    }

    pub fn has_lasting_queue(&self) -> bool {
        self.has_lasting_queue
    }

    /// Returns how many times clients queued in a burst that has just passed.
    pub fn burst(&self) -> Option<u64> {
        let is_burst = |own: &Episode| own.has_passed && !own.is_more_than_burst && own.most_at_once >= SMALLEST_BURST;
        self.episode.filter(is_burst).map(|episode| episode.clients)
    }

    pub fn has_queued(&self) -> bool {
        self.queueing.within(WINDOW).any()
    }

    /// Whether the queue has had clients in it for the whole of the last second.
    pub fn is_queue_growing(&self) -> bool {
        self.queueing.within(SECOND).count() == SECOND
    }

    pub fn longest_queue(&self) -> usize {
        self.figures.iter().map(|figures| figures.queued).max().unwrap_or(0)
    }

    pub fn refused(&self) -> u64 {
        self.figures.iter().map(|figures| figures.refused).sum()
    }

    /// Returns the median of the recent samples' mean query times, which one long report does not move.
    pub fn recent_query_time(&self) -> Option<Duration> {
        let answered = self.figures.iter().filter(|figures| figures.queries > 0).take(VOTERS as usize);
        let mut means: Vec<_> = answered.map(|own| own.query_time.div_f64(own.queries as f64)).collect();
        means.sort_unstable();
        means.get(means.len() / 2).copied()
    }
}

fn persists(recent: Recent, did_persist: bool) -> bool {
    recent.within(WINDOW).count() >= if did_persist { STILL_PERSISTENT } else { PERSISTENT }
}
