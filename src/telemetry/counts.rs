//! Counters and histograms that need neither atomics nor allocation to update.

use std::{sync::LazyLock, time::Duration};

use prometheus::proto;

/// A count for each of a fixed set of reasons, so that every series exists from the start.
#[derive(Debug, Clone)]
pub struct LabeledCounter(Vec<(&'static str, u64)>);

impl LabeledCounter {
    pub fn of(reasons: &[&'static str]) -> Self {
        Self(reasons.iter().map(|reason| (*reason, 0)).collect())
    }

    pub fn count(&mut self, reason: &'static str) {
        match self.0.iter_mut().find(|(known, _)| *known == reason) {
            Some((_, count)) => *count += 1,
            None => self.0.push((reason, 1)),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.0.iter().copied()
    }
}

/// Counts durations in fixed buckets.
#[derive(Debug, Clone)]
pub struct Histogram {
    bounds_micros: &'static [u64],
    /// There is a count for each bound, and a last one for observations above all the bounds.
    counts: Vec<u64>,
    sum: Duration,
}

impl Histogram {
    /// Makes a histogram with buckets from 100 µs to a minute.
    pub fn of_latencies() -> Self {
        Self::new(&[
            100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000,
            2_500_000, 5_000_000, 10_000_000, 60_000_000,
        ])
    }

    /// Makes a histogram with buckets from a second to a day.
    pub fn of_ages() -> Self {
        static BOUNDS: LazyLock<[u64; 11]> =
            LazyLock::new(|| [1, 5, 15, 60, 300, 600, 1_200, 1_800, 3_600, 14_400, 86_400].map(|s| s * 1_000_000));
        Self::new(&*BOUNDS)
    }

    fn new(bounds_micros: &'static [u64]) -> Self {
        Self { bounds_micros, counts: vec![0; bounds_micros.len() + 1], sum: Duration::ZERO }
    }

    #[inline]
    pub fn observe(&mut self, duration: Duration) {
        let micros = u64::try_from(duration.as_micros()).unwrap_or(u64::MAX);
        self.counts[self.bounds_micros.iter().take_while(|bound| **bound < micros).count()] += 1;
        self.sum = self.sum.saturating_add(duration);
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    pub fn sum(&self) -> Duration {
        self.sum
    }

    /// Converts to Prometheus's form, in which a bucket counts every observation at or below its bound.
    pub(super) fn to_proto(&self) -> proto::Histogram {
        let buckets = self.bounds_micros.iter().enumerate().map(|(index, bound)| {
            let mut bucket = proto::Bucket::default();
            bucket.set_upper_bound(*bound as f64 / 1e6);
            bucket.set_cumulative_count(self.counts[..=index].iter().sum());
            bucket
        });
        let mut histogram = proto::Histogram::default();
        histogram.set_bucket(buckets.collect());
        histogram.set_sample_count(self.count());
        histogram.set_sample_sum(self.sum.as_secs_f64());
        histogram
    }
}
