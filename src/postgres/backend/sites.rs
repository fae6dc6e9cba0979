//! What a pool remembers of its servers' addresses: which to try first, and how to even out its connections. Pure.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::net::Endpoint;

/// An address that failed is tried last for this long.
const SHUNNED_FOR: Duration = Duration::from_secs(10);
const REMEMBERED_FOR: Duration = Duration::from_secs(3600);
/// At most one connection in this many moves at a time, so that the pool keeps serving.
const MOVING_SHARE: usize = 4;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Candidate {
    pub host: String,
    pub endpoint: Endpoint,
    /// Where its host stands in the URL.
    pub position: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Fit,
    /// It answers, but is not of the kind that is wanted.
    Unfit,
    Dead,
}

/// Counts toward its address's load for as long as it lives.
#[derive(Debug, Clone, Default)]
pub struct Presence(Arc<()>);

#[derive(Debug, Default)]
struct Site {
    presence: Presence,
    last: Option<(Verdict, Instant)>,
}

impl Site {
    fn load(&self) -> usize {
        Arc::strong_count(&self.presence.0) - 1
    }

    fn fresh_verdict(&self, now: Instant) -> Option<Verdict> {
        self.last.filter(|(_, at)| now < *at + SHUNNED_FOR).map(|(verdict, _)| verdict)
    }
}

#[derive(Debug, Default)]
pub struct Sites(HashMap<Endpoint, Site>);

impl Sites {
    pub fn record(&mut self, endpoint: &Endpoint, verdict: Verdict, now: Instant) {
        self.0.retain(|_, site| site.load() > 0 || site.last.is_some_and(|(_, at)| now < at + REMEMBERED_FOR));
        self.0.entry(endpoint.clone()).or_default().last = Some((verdict, now));
    }

    pub fn fresh_verdict(&self, endpoint: &Endpoint, now: Instant) -> Option<Verdict> {
        self.0.get(endpoint)?.fresh_verdict(now)
    }

    pub fn is_unfit(&self, endpoint: &Endpoint) -> bool {
        self.0.get(endpoint).is_some_and(|site| site.load() > 0 && matches!(site.last, Some((Verdict::Unfit, _))))
    }

    pub fn was_dead(&self, endpoint: &Endpoint) -> bool {
        self.0.get(endpoint).is_some_and(|site| matches!(site.last, Some((Verdict::Dead, _))))
    }

    pub fn is_shunned(&self, endpoint: &Endpoint, now: Instant) -> bool {
        self.fresh_verdict(endpoint, now).is_some_and(|verdict| verdict != Verdict::Fit)
    }

    /// Takes the best of `queue`: by the URL's order, or with `rng` the least loaded, and in both cases the shunned last.
    pub fn take_best(
        &mut self,
        queue: &mut Vec<Candidate>,
        mut rng: Option<&mut fastrand::Rng>,
        now: Instant,
    ) -> Option<(Candidate, Presence)> {
        let (best, _) = queue.iter().enumerate().min_by_key(|(_, Candidate { endpoint, position, .. })| {
            let load = self.0.get(endpoint).map_or(0, Site::load);
            let rank = rng.as_mut().map_or((*position, 0), |rng| (load, rng.u32(..)));
            (self.fresh_verdict(endpoint, now).map_or(0, |verdict| verdict as u8), rank)
        })?;
        let candidate = queue.remove(best);
        let presence = self.0.entry(candidate.endpoint.clone()).or_default().presence.clone();
        Some((candidate, presence))
    }
}

/// Given the server of each connection, returns that of each which should make way for one to `welcoming`.
/// Those at `unwanted` servers go first. The rest go only if `is_balanced`, and until the spread is even.
pub fn moves(
    placed: &[Endpoint],
    welcoming: &[Endpoint],
    is_unwanted: impl Fn(&Endpoint) -> bool,
    is_balanced: bool,
) -> Vec<Endpoint> {
    let mut loads: HashMap<_, usize> = welcoming.iter().map(|endpoint| (endpoint, 0)).collect();
    placed.iter().for_each(|endpoint| *loads.entry(endpoint).or_default() += 1);
    let next = || {
        let (to, fewest) =
            welcoming.iter().map(|endpoint| (endpoint, loads[endpoint])).min_by_key(|(_, load)| *load)?;
        let occupied = loads.iter().filter(|(_, load)| **load > 0);
        let (&from, &most) = occupied.max_by_key(|(endpoint, load)| (is_unwanted(endpoint), **load))?;
        (is_unwanted(from) || is_balanced && most > fewest + 1).then(|| {
            loads.extend([(from, most - 1), (to, fewest + 1)]);
            from.clone()
        })
    };
    std::iter::from_fn(next).take(placed.len().div_ceil(MOVING_SHARE)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn candidates(count: usize) -> Vec<Candidate> {
        let endpoint = |position| Endpoint::Tcp(([127, 0, 0, 1], position as u16).into());
        (0..count).map(|position| Candidate { host: String::new(), endpoint: endpoint(position), position }).collect()
    }

    #[test]
    fn a_failed_address_goes_last_until_it_is_forgiven() {
        let (mut sites, all, now) = (Sites::default(), candidates(3), Instant::now());
        sites.record(&all[0].endpoint, Verdict::Dead, now);
        sites.record(&all[1].endpoint, Verdict::Unfit, now);
        let mut order_at = |now| {
            let mut queue = all.clone();
            std::iter::from_fn(|| Some(sites.take_best(&mut queue, None, now)?.0.position)).collect::<Vec<_>>()
        };
        assert_eq!(order_at(now), [2, 1, 0]);
        assert_eq!(order_at(now + SHUNNED_FOR), [0, 1, 2]);
    }

    #[test]
    fn any_spread_becomes_even_and_then_rests() {
        for seed in 0..300 {
            let (mut rng, mut sites, now) = (fastrand::Rng::with_seed(seed), Sites::default(), Instant::now());
            let all = candidates(rng.usize(1..6));
            let endpoints: Vec<_> = all.iter().map(|candidate| candidate.endpoint.clone()).collect();
            let were_up = rng.usize(1..=all.len());
            let mut open: Vec<_> = (0..rng.usize(1..40))
                .map(|_| sites.take_best(&mut all[..were_up].to_vec(), Some(&mut rng), now).unwrap())
                .collect();
            let placed = |open: &[(Candidate, _)]| open.iter().map(|(at, _)| at.endpoint.clone()).collect::<Vec<_>>();
            for _ in 0..MOVING_SHARE {
                let leaving = moves(&placed(&open), &endpoints, |_| false, true);
                assert!(leaving.len() <= open.len().div_ceil(MOVING_SHARE), "seed {seed}");
                for from in leaving {
                    open.remove(open.iter().position(|(at, _)| at.endpoint == from).unwrap());
                    open.push(sites.take_best(&mut all.clone(), Some(&mut rng), now).unwrap());
                }
            }
            let loads = endpoints.iter().map(|endpoint| open.iter().filter(|(at, _)| at.endpoint == *endpoint).count());
            assert!(loads.clone().max().unwrap() <= loads.min().unwrap() + 1, "seed {seed}");
            assert_eq!(moves(&placed(&open), &endpoints, |_| false, true), [], "seed {seed}");
        }
    }
}
