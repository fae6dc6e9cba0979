//! Follows whether the server answers, and whether connections to it can be opened.

use std::time::Duration;

use super::{LONG_WAIT, Outage, SAMPLE_INTERVAL, SECOND, Sample, recent::Recent};

/// A server that has answered nothing for this long after a check is silent. A check times out sooner.
const SILENT: u32 = 3 * SECOND;
/// An unanswered check is followed up from this age, since its connection alone may have been cut.
const IN_DOUBT: u32 = SECOND;
/// An outage counts once it has held clients up for a second of the last four.
const DOWN: (u32, u32) = (SECOND, 4 * SECOND);
/// Failed connects that hold nobody up count after this long. One failure alone is remembered for less.
const NO_LOGINS: u32 = 8 * SECOND;
const CHECK_INTERVAL: u32 = 3 * SECOND;

#[derive(Debug, Default)]
pub struct ServerWatch {
    /// The samples since the server last answered anything, and how many of them came after a check was sent.
    quiet: u32,
    unanswered: u32,
    /// The samples until another wait check may be asked for.
    check_pause: u32,
    down: Recent,
    failing: Recent,
    /// The last failure to open a connection. It is `None` if the server has only been silent.
    outage: Option<Outage>,
}

impl ServerWatch {
    pub fn handle_sample(&mut self, sample: &Sample) {
        let has_answered = sample.queries > 0 || sample.has_passed_check;
        let is_asked = (self.unanswered > 0 || sample.is_checking) && !sample.is_paused && !sample.is_unused;
        self.quiet = if has_answered { 0 } else { self.quiet.saturating_add(1) };
        self.unanswered = if is_asked && !has_answered { self.unanswered.saturating_add(1) } else { 0 };

        let is_stalled = self.quiet >= SILENT && sample.holders.longest_wait >= LONG_WAIT;
        let is_failing = sample.outage.is_some() && !sample.is_paused;
        if is_failing || !self.is_down() {
            self.outage.clone_from(&sample.outage);
        }
        self.down.push(self.unanswered >= SILENT || is_failing && (sample.needs_connection || is_stalled));
        self.failing.push(is_failing);
        self.check_pause = self.check_pause.saturating_sub(1);
    }

    /// Only a check tells a frozen server from a long query, so one is due while a client has a long wait.
    pub fn poll_check(&mut self, has_long_wait: bool) -> bool {
        let is_due = (has_long_wait || self.is_in_doubt()) && self.check_pause == 0;
        if is_due {
            self.check_pause = CHECK_INTERVAL;
        }
        is_due
    }

    /// Whether clients are held up, because the server is silent or no connection can be opened.
    pub fn is_down(&self) -> bool {
        self.down.within(DOWN.1).count() >= DOWN.0
    }

    pub fn was_just_down(&self) -> bool {
        self.down.within(1).any()
    }

    /// Whether connects keep failing, even if the open connections are enough for now.
    pub fn takes_no_logins(&self) -> bool {
        self.failing.within(NO_LOGINS).count() == NO_LOGINS
    }

    pub fn is_in_doubt(&self) -> bool {
        self.unanswered >= IN_DOUBT
    }

    /// Whether it is down, and has given no answer on the open connections either.
    pub fn is_silent(&self) -> bool {
        self.is_down() && self.quiet >= SILENT
    }

    pub fn quiet_for(&self) -> Duration {
        SAMPLE_INTERVAL * self.quiet
    }

    pub fn outage(&self) -> Option<&Outage> {
        self.outage.as_ref()
    }
}
