//! Follows the clients that fail for a reason that no other finding names, such as `max_clients` or lost backends.

use super::{ClientFailures, SECOND, Sample, recent::Recent};

/// Failures last if this many samples of the window show some, at least [`SPREAD`] apart, and one is [`FRESH`].
const ENOUGH: u32 = 3;
const WINDOW: u32 = 12 * SECOND;
const SPREAD: u32 = 4 * SECOND;
const FRESH: u32 = 6 * SECOND;
/// Logins are far rarer than requests, so two refusals are enough. They are looked for, and stay fresh, for longer.
const LOGIN_WINDOW: u32 = 63;
const LOGIN_FRESH: u32 = 8 * SECOND;

#[derive(Debug, Default)]
pub struct FailureWatch {
    failed: Recent,
    denied: Recent,
    refused_logins: Recent,
    /// The failures since the window was last empty.
    run: ClientFailures,
}

impl FailureWatch {
    /// `explains_denials` says that another finding accounts for the requests that get no connection.
    pub fn handle_sample(&mut self, sample: &Sample, explains_denials: bool) {
        self.failed.push(sample.failures.is_some());
        self.refused_logins.push(sample.failures.as_ref().is_some_and(|failures| failures.has_refused_login));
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
        let is_spread = |failures: Recent, fresh| {
            failures.ages().is_some_and(|(newest, oldest)| newest < fresh && oldest - newest >= SPREAD)
        };
        self.either().count() >= ENOUGH && is_spread(self.either(), FRESH)
            || is_spread(self.refused_logins.within(LOGIN_WINDOW), LOGIN_FRESH)
    }

    /// Returns the failures so far, if there has been one lately.
    pub fn fresh(&self) -> Option<&ClientFailures> {
        (self.either().within(FRESH).any() || self.refused_logins.within(LOGIN_FRESH).any()).then_some(&self.run)
    }

    fn either(&self) -> Recent {
        self.failed.or(self.denied).within(WINDOW)
    }
}
