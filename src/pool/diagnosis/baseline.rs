//! How long a query usually takes, learned from the pool's own traffic.
//!
//! Queries are judged in blocks, so that one long report weighs no more than its block. A block that is much slower
//! than usual is taken for an incident, and teaches nothing. Only an unbroken run of them becomes the new usual time.

use std::time::Duration;

use super::{SAMPLE_INTERVAL, Sample};

const MINUTE: Duration = Duration::from_secs(60);
const TRANSACTIONS_TO_LEARN: u64 = 100;
/// A block is at least this long, and has at least this many queries.
const BLOCK: (Duration, u64) = (Duration::from_secs(5), 20);
/// A block counts for no more than this, so that an idle night does not make the morning's first minute last.
const LONGEST_BLOCK: Duration = Duration::from_secs(30);
/// The usual time follows a fall over about a minute. It follows a rise slowly, or it would creep up with an incident.
const FALL: Duration = MINUTE;
const RISE: Duration = MINUTE.saturating_mul(10);
/// Raised times become usual after this long. They take six times as long while clients suffer from them.
const LASTING: Duration = MINUTE.saturating_mul(10);
const DISTURBED_PACE: u32 = 6;
/// A usual time that may have come from an incident is in doubt for this long.
const DOUBT: Duration = MINUTE.saturating_mul(30);

/// A raised time is this many times the usual one, and at least this much more.
const RAISED_MARGIN: (u32, Duration) = (2, Duration::from_millis(1));
/// A slow query takes this many times the usual time, and at least this much more. Less could be scheduling noise.
const SLOW_MARGIN: (u32, Duration) = (4, Duration::from_millis(50));
const SLOW_WITHOUT_BASELINE: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub struct Baseline {
    usual: Option<Duration>,
    doubt_left: Duration,
    /// The doubt is only that clients have been queueing ever since the usual time was learned.
    awaits_calm: bool,
    block: Block,
    /// The blocks since the last one that had the usual time.
    raised: Block,
}

#[derive(Debug, Default)]
struct Block {
    span: Duration,
    transactions: u64,
    queries: u64,
    time: Duration,
    is_disturbed: bool,
}

impl Block {
    fn mean(&self) -> Duration {
        self.time.div_f64(self.queries.max(1) as f64)
    }
}

impl Baseline {
    pub fn usual(&self) -> Option<Duration> {
        self.usual
    }

    pub fn slow(&self) -> Duration {
        self.usual.map_or(SLOW_WITHOUT_BASELINE, |usual| beyond(usual, SLOW_MARGIN))
    }

    pub fn is_raised(&self, time: Duration) -> bool {
        self.usual.is_some_and(|usual| time > beyond(usual, RAISED_MARGIN))
    }

    /// Says why the usual time may be that of a slow server, if it may.
    pub fn doubt(&self) -> Option<&'static str> {
        match self.awaits_calm {
            _ if self.doubt_left.is_zero() => None,
            true => Some("The usual time was learned while clients queued"),
            false => Some("The usual time was learned only recently"),
        }
    }

    /// `is_disturbed` says that clients have been queueing, or that the server has been down.
    pub fn learn(&mut self, sample: &Sample, is_disturbed: bool) {
        let block = &mut self.block;
        block.span += SAMPLE_INTERVAL;
        block.transactions += sample.transactions;
        (block.queries, block.time) = (block.queries + sample.queries, block.time + sample.query_time);
        block.is_disturbed |= is_disturbed;
        let is_whole = match self.usual {
            None => block.transactions >= TRANSACTIONS_TO_LEARN,
            Some(_) => block.span >= BLOCK.0 && block.queries >= BLOCK.1,
        };
        if is_whole {
            let block = std::mem::take(block);
            self.judge(&Block { span: block.span.min(LONGEST_BLOCK), ..block });
        }
    }

    fn judge(&mut self, block: &Block) {
        let mean = block.mean();
        match self.usual {
            // No time this short counts as slow, whatever the real usual time is.
            None if mean <= SLOW_MARGIN.1 => {
                self.accept(mean, if block.is_disturbed { DOUBT } else { Duration::ZERO });
                self.awaits_calm = block.is_disturbed;
            }
            None if !block.is_disturbed => self.accept(mean, DOUBT),
            Some(usual) if !self.is_raised(mean) => {
                let pace = if mean < usual { FALL } else { RISE };
                let weight = if block.is_disturbed && mean > usual { 0.0 } else { block.span.div_duration_f64(pace) };
                let usual = usual.mul_f64(1.0 - weight) + mean.mul_f64(weight);
                let (awaited_calm, doubt_left) = (self.awaits_calm, self.doubt_left.saturating_sub(block.span));
                self.accept(usual, if awaited_calm && !block.is_disturbed { Duration::ZERO } else { doubt_left });
                self.awaits_calm = awaited_calm && block.is_disturbed;
            }
            _ => {
                let raised = &mut self.raised;
                raised.span += if block.is_disturbed { block.span / DISTURBED_PACE } else { block.span };
                (raised.queries, raised.time) = (raised.queries + block.queries, raised.time + block.time);
                if raised.span >= LASTING {
                    self.accept(self.raised.mean(), DOUBT);
                }
            }
        }
    }

    fn accept(&mut self, usual: Duration, doubt_left: Duration) {
        *self = Self { usual: Some(usual), doubt_left, ..Self::default() };
    }
}

fn beyond(usual: Duration, (factor, least): (u32, Duration)) -> Duration {
    (usual * factor).max(usual + least)
}
