//! The primary's recent positions, each with the moment at which it was asked for. It does no I/O.

use std::time::{Duration, Instant};

use super::{Position, PrimaryReading, ServerFacts};

/// Beyond this many samples the older ones are thinned out, so that a long lag is measured more coarsely.
const MAX_SAMPLES: usize = 512;

struct Sample<P> {
    shipped: P,
    latest: P,
    /// When the first and the last of the readings that gave these positions began.
    first_at: Instant,
    last_at: Instant,
}

pub struct Timeline<P> {
    server: Option<ServerFacts>,
    samples: Vec<Sample<P>>,
}

/// How far a replica has got, as moments of this process's clock.
#[derive(Debug, Clone, Copy, Default)]
pub struct Progress {
    /// The replica has every commit that any client had made or seen before this.
    pub complete_until: Option<Instant>,
    /// The replica has all that the primary had shipped before this.
    pub shipped_until: Option<Instant>,
    /// For how long the primary has been known to have something that the replica lacks.
    pub lag: Duration,
}

impl<P> Default for Timeline<P> {
    fn default() -> Self {
        Self { server: None, samples: Vec::new() }
    }
}

impl<P: Position> Timeline<P> {
    /// Returns false if the reading does not continue the earlier ones, as after a failover. Those are then dropped.
    pub fn push(&mut self, reading: PrimaryReading<P>, began: Instant) -> bool {
        let PrimaryReading { server, shipped, latest } = reading;
        let is_same_server = self.server.replace(server).is_some_and(|known| known.instance == server.instance);
        let continues = is_same_server && self.samples.last().is_none_or(|last| latest.includes(&last.shipped));
        if !continues {
            self.samples.clear();
        }
        match self.samples.last_mut() {
            Some(last) if (&last.shipped, &last.latest) == (&shipped, &latest) => last.last_at = began,
            _ => self.samples.push(Sample { shipped, latest, first_at: began, last_at: began }),
        }
        if self.samples.len() > MAX_SAMPLES {
            let mut places = 0..;
            self.samples.retain(|_| places.next().is_some_and(|place| place % 2 == 0 || place > MAX_SAMPLES / 2));
        }
        continues
    }

    pub fn server(&self) -> Option<ServerFacts> {
        self.server
    }

    /// Returns the newest position, and when its reading began.
    pub fn newest(&self) -> Option<(&P, Instant)> {
        self.samples.last().map(|sample| (&sample.latest, sample.last_at))
    }

    pub fn progress_of(&self, replayed: &P) -> Progress {
        let reach = |position: fn(&Sample<P>) -> &P| {
            let is_reached = |sample: &Sample<P>| replayed.includes(position(sample));
            // A later sample may ask for less than an earlier one, so a search alone would not do.
            let count = match self.samples.last() {
                Some(newest) if is_reached(newest) => self.samples.len(),
                _ => self.samples.partition_point(is_reached),
            };
            (count, self.samples[..count].last().filter(|sample| is_reached(sample)).map(|sample| sample.last_at))
        };
        let ((count, shipped_until), (_, complete_until)) = (reach(|it| &it.shipped), reach(|it| &it.latest));
        let missed = self.samples.get(count).zip(self.samples.last());
        let lag = missed.map_or(Duration::ZERO, |(first, newest)| newest.last_at - first.first_at);
        Progress { complete_until, shipped_until, lag }
    }
}
