//! Follows the clients that fail for a reason that no other finding names, such as `max_clients` or lost backends.

use super::{ClientFailures, SECOND, Sample, recent::Recent};

/// Failures last if this many samples of the window show some, at least [`SPREAD`] apart, and one is [`FRESH`].
const ENOUGH: u32 = 3;
const WINDOW: u32 = 12 * SECOND;
const SPREAD: u32 = 4 * SECOND;
const FRESH: u32 = 6 * SECOND;

#[derive(Debug, Default)]
pub struct FailureWatch {
    failed: Recent,
    denied: Recent,
    /// The failures since the window was last empty.
    run: ClientFailures,
}

impl FailureWatch {
    /// `explains_denials` says that another finding accounts for the requests that get no connection.
    pub fn handle_sample(&mut self, sample: &Sample, explains_denials: bool) {
        self.failed.push(sample.failures.is_some());
        self.denied.push(sample.denied > 0);
        if explains_denials {
            self.denied = Recent::default();
        }
        if !self.either().any() {
            self.run = ClientFailures::default();
        } else if let Some(failures) = &sample.failures {
            self.run.count += failures.count;
            self.run.last_error.clone_from(&failures.last_error);
        } else if sample.denied > 0 && !explains_denials {
            self.run.count += sample.denied;
            let cause = sample.outage.as_ref().map(|outage| format!(": {}", outage.error));
            self.run.last_error = format!("a request got no backend{}", cause.unwrap_or_default());
        }
    }

    pub fn is_lasting(&self) -> bool {
        let is_spread = |(newest, oldest): (u32, u32)| newest < FRESH && oldest - newest >= SPREAD;
        self.either().count() >= ENOUGH && self.either().ages().is_some_and(is_spread)
    }

    /// Returns the failures so far, if there has been one lately.
    pub fn fresh(&self) -> Option<&ClientFailures> {
        self.either().within(FRESH).any().then_some(&self.run)
    }

    fn either(&self) -> Recent {
        self.failed.or(self.denied).within(WINDOW)
    }
}
