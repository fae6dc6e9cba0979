//! The answer to `/status?view=summary`: a count by state, and the worst pools. Its size does not grow with their number.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{PoolerHandle, advice::Adviser, status, view::View};
use crate::pool::{Condition, Diagnosis};

pub const DEFAULT_LIMIT: usize = 50;
/// What the summary calls a pool that is `healthy` only as far as is known, because it has no connection.
const UNCHECKED: &str = "unchecked";

/// Lists up to `limit` of the pools whose name, database or state has each word of `filter`. The counts are of all.
pub fn of(pooler: &impl PoolerHandle, filter: &str, limit: usize) -> Value {
    let (frontend, filter) = (pooler.frontend(), filter.to_lowercase());
    let (routes, mut counts, mut matches) = (frontend.directory().routes(), BTreeMap::<_, usize>::new(), Vec::new());
    for route in &routes {
        let diagnosis = route.pool.diagnosis();
        *counts.entry(state_of(&diagnosis)).or_default() += 1;
        let names = [route.pool.name(), &route.database].map(str::to_lowercase);
        let others = || diagnosis.others.iter().map(|other| other.condition.label());
        let has = |word: &str| {
            names.iter().any(|name| name.contains(word))
                || others().chain([state_of(&diagnosis)]).any(|state| names_state(word, state))
        };
        if filter.split_whitespace().all(has) {
            // A burst does not move a pool up, or the list would never hold still.
            matches.push(((diagnosis.worst.condition.min(Condition::Burst), !diagnosis.is_checked), route));
        }
    }
    matches.sort_by_key(|(rank, _)| *rank);
    let (view, adviser) =
        (View::of_some(frontend, matches.iter().take(limit).map(|(_, route)| *route)), Adviser::new(pooler));
    let mut summary = status::process(pooler, &view);
    summary["counts"] = counts.into_iter().collect();
    summary["matches"] = matches.len().into();
    summary["pools"] = view.pools.iter().map(|pool| status::headline(&view, pool, &adviser)).collect();
    summary
}

/// The words that the page shows for a state count too, as in "slow backend" and "not checked".
fn names_state(word: &str, state: &str) -> bool {
    let shown = if state == UNCHECKED { "not_checked" } else { state };
    word == state || shown.split('_').any(|part| part == word)
}

fn state_of(diagnosis: &Diagnosis) -> &'static str {
    match diagnosis.worst.condition {
        Condition::Healthy if !diagnosis.is_checked => UNCHECKED,
        condition => condition.label(),
    }
}
