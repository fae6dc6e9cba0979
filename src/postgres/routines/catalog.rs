//! A copy of the definitions in one database, and the queries that keep it up to date.
//!
//! A poll compares cheap hints. For a source whose hint has changed, a digest of each bucket shows which buckets to
//! read again. Each [`Catalog::step`] is one bounded query, so a large read can give its backend back in between.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::{Duration, Instant},
};

use super::{
    definition::{Definition, Reach, number},
    graph::{self, Findings},
    sources::{self, BUCKET_BITS, Hints, ROUTINES, SOURCES},
};
use crate::{
    net::Endpoint,
    pool::PooledConnection,
    postgres::{
        backend::{Backend, ScriptError},
        sql::{self, Language, Name},
        wire::Fields,
    },
};

const ROWS_A_STEP: u32 = 500;
/// A poll checks the names of this many suspect relations without waiting for a hint.
const NAMES_A_POLL: usize = 200;
/// Every source is compared now and then whatever its hint says, because a standby's statistics count no changes.
const FULL_CHECK_INTERVAL: Duration = Duration::from_secs(300);
/// Temporary tables change some hints all the time. So a source that takes longer than `QUICK` is compared as a whole
/// at most once in this many times as long. Only the objects made since are compared in between.
const REST_FACTOR: u32 = 10_000;
const QUICK: Duration = Duration::from_millis(10);
/// An object may be committed after others that have a newer OID, so this many older buckets are compared too.
const LATE_BUCKETS: u32 = 16;

/// The last comparison of a whole source.
#[derive(Clone, Copy)]
struct Comparison {
    at: Instant,
    took: Duration,
    newest_bucket: u32,
}

#[derive(Default)]
struct Bucket {
    rows: u32,
    digest: u64,
    /// This is `None` until the rows that have this digest have been read.
    definitions: Option<Vec<Definition>>,
}

#[derive(Default)]
pub struct Catalog {
    buckets: [BTreeMap<u32, Bucket>; SOURCES.len()],
    /// Each server counts changes by itself.
    hints: HashMap<Endpoint, Hints>,
    /// The sources whose digests must be compared.
    doubted: BTreeSet<usize>,
    all_doubted_at: Option<Instant>,
    compared: [Option<Comparison>; SOURCES.len()],
    /// The sources of which only the newest rows have been compared since their hint changed.
    postponed: BTreeSet<usize>,
    suspect_relations: Vec<u32>,
    unchecked_relations: Vec<u32>,
    /// A definition has changed since [`find_suspects`](Self::find_suspects) last ran.
    pub has_changed: bool,
    judges_reads: bool,
}

impl Catalog {
    /// Has the definitions say what a pool with replicas must know, which takes reading them again.
    pub fn judge_reads(&mut self) {
        if !self.judges_reads {
            *self = Self { judges_reads: true, has_changed: true, ..Self::default() };
        }
    }

    pub fn doubt_everything(&mut self) {
        self.doubted.extend(0..SOURCES.len());
        self.unchecked_relations.clone_from(&self.suspect_relations);
    }

    /// Counts the rows of all sources, or only those that are waiting to be read.
    pub fn rows(&self, only_unread: bool) -> u32 {
        let buckets = self.buckets.iter().flat_map(BTreeMap::values);
        buckets.filter(|bucket| !only_unread || bucket.definitions.is_none()).map(|bucket| bucket.rows).sum()
    }

    /// Finds out which sources may have changed.
    pub async fn poll(&mut self, backend: &mut Backend) -> Result<(), ScriptError> {
        let hints = Hints::parse(&backend.read_catalog(&Hints::query()).await?.concat());
        let before = self.hints.entry(backend.info().server).or_default();
        let differs = |index: &usize| before.of_sources.get(*index) != hints.of_sources.get(*index);
        self.doubted.extend((0..SOURCES.len()).filter(differs).chain(hints.have_routines_changed.then_some(ROUTINES)));
        if before.of_relation_names != hints.of_relation_names || self.suspect_relations.len() <= NAMES_A_POLL {
            self.unchecked_relations.clone_from(&self.suspect_relations);
        }
        *before = hints;
        let rested: Vec<_> =
            self.postponed.iter().copied().filter(|source| self.first_bucket_to_compare(*source) == 0).collect();
        self.doubted.extend(rested);
        let cost: Duration = self.compared.iter().flatten().map(|last| last.took).sum();
        if self.all_doubted_at.is_none_or(|at| at.elapsed() > FULL_CHECK_INTERVAL.max(cost * REST_FACTOR)) {
            (self.all_doubted_at, self.compared) = (Some(Instant::now()), Default::default());
            self.doubt_everything();
        }
        Ok(())
    }

    fn first_bucket_to_compare(&self, source: usize) -> u32 {
        let is_resting = |last: &Comparison| last.took > QUICK && last.at.elapsed() < last.took * REST_FACTOR;
        let last = self.compared[source].filter(is_resting).filter(|_| SOURCES[source].only_grows());
        last.map_or(0, |last| last.newest_bucket.saturating_sub(LATE_BUCKETS))
    }

    /// Compares one doubted source with the server. Returns false if there is none.
    async fn compare_next(&mut self, backend: &mut Backend) -> Result<bool, ScriptError> {
        let Some(&source) = self.doubted.first() else { return Ok(false) };
        let (first, at) = (self.first_bucket_to_compare(source), Instant::now());
        let digests = backend.read_catalog(&SOURCES[source].digests(first)).await?.concat();
        let mut known = self.buckets[source].split_off(&first);
        for entry in digests.as_chunks().0.iter().map(|entry| u128::from_be_bytes(*entry)) {
            let (number, rows, digest) = ((entry >> 96) as u32, (entry >> 64) as u32, entry as u64);
            let same = known.remove(&number).filter(|bucket| (bucket.rows, bucket.digest) == (rows, digest));
            self.buckets[source].insert(number, same.unwrap_or(Bucket { rows, digest, definitions: None }));
        }
        self.has_changed |= !known.is_empty();
        if first > 0 {
            self.postponed.insert(source);
        } else {
            let newest_bucket =
                self.hints.get(&backend.info().server).map_or(0, |hints| hints.newest_type >> BUCKET_BITS);
            self.compared[source] = Some(Comparison { at, took: at.elapsed(), newest_bucket });
            self.postponed.remove(&source);
        }
        self.doubted.remove(&source);
        Ok(true)
    }

    /// Does the next piece of work. Returns false if there is none.
    pub async fn step(&mut self, backend: &mut Backend) -> Result<bool, ScriptError> {
        Ok(self.compare_next(backend).await? || self.read_next(backend).await? || self.check_names(backend).await?)
    }

    async fn read_next(&mut self, backend: &mut Backend) -> Result<bool, ScriptError> {
        let is_unread = |bucket: &Bucket| bucket.definitions.is_none();
        let Some(source) = self.buckets.iter().position(|buckets| buckets.values().any(is_unread)) else {
            return Ok(false);
        };
        let (mut read, mut rows) = (BTreeMap::<u32, Vec<Definition>>::new(), 0);
        for (number, bucket) in self.buckets[source].iter().skip_while(|(_, bucket)| !is_unread(bucket)) {
            if !is_unread(bucket) || rows >= ROWS_A_STEP {
                break;
            }
            rows += bucket.rows;
            read.insert(*number, Vec::new());
        }
        let (Some(first), Some(last)) = (read.keys().next(), read.keys().last()) else { return Ok(false) };
        let rows = backend.read_catalog(&SOURCES[source].definitions(*first..=*last)).await?;
        for definition in rows.iter().filter_map(|row| Definition::parse(row, self.judges_reads)).flatten() {
            read.entry(definition.oid >> BUCKET_BITS).or_default().push(definition);
        }
        for (number, definitions) in read {
            self.buckets[source].entry(number).or_default().definitions = Some(definitions);
        }
        self.has_changed = true;
        Ok(true)
    }

    /// Renaming a relation changes no row of any source.
    async fn check_names(&mut self, backend: &mut Backend) -> Result<bool, ScriptError> {
        if self.unchecked_relations.is_empty() {
            return Ok(false);
        }
        let kept = self.unchecked_relations.len().saturating_sub(ROWS_A_STEP as usize * 10);
        let rows = backend.read_catalog(&sources::relation_names(&self.unchecked_relations[kept..])).await?;
        self.unchecked_relations.truncate(kept);
        let name_of = |mut fields: Fields| Some((number(fields.text().ok()?)?, Name::from(fields.text().ok()?)));
        let names: HashMap<_, _> = rows.iter().filter_map(|row| name_of(Fields(row))).collect();
        let buckets = self.buckets[ROUTINES + 1..].iter_mut().flat_map(BTreeMap::values_mut);
        for definition in buckets.flat_map(|bucket| &mut bucket.definitions).flatten() {
            if let Some(name) = names.get(&definition.relation).filter(|name| **name != definition.relation_name) {
                (definition.relation_name, self.has_changed) = (name.clone(), true);
            }
        }
        Ok(true)
    }

    /// This takes time in proportion to the catalog. It leaves the names of new suspects for the next step to check.
    pub fn find_suspects(&mut self, harmless: &[String]) -> Findings {
        let is_named = |each: &Definition, name: &String| each.reach == Reach::Call && *name.as_bytes() == *each.name;
        let buckets = self.buckets.iter().flat_map(BTreeMap::values);
        let all = buckets.flat_map(|bucket| &bucket.definitions).flatten();
        let (trusted, mut others): (Vec<_>, Vec<_>) =
            all.partition(|each| harmless.iter().any(|name| is_named(each, name)));
        let unmatched =
            harmless.iter().filter(|name| !trusted.iter().any(|each| is_named(each, name))).cloned().collect();
        let for_routing: Vec<_> = trusted.iter().filter_map(|each| each.only_for_routing()).collect();
        others.extend(&for_routing);
        let findings = Findings { unmatched, ..graph::find_suspects(&others) };
        let before = std::mem::replace(&mut self.suspect_relations, findings.relations.clone());
        self.unchecked_relations.extend(findings.relations.iter().filter(|oid| before.binary_search(oid).is_err()));
        self.has_changed = false;
        findings
    }
}

/// Returns the settings that the `newest` routines set. The server picks the bodies, which is faster than a read.
pub async fn preview_settings(backend: &mut Backend, newest: u32) -> Result<BTreeSet<Name>, ScriptError> {
    let bodies = backend.read_catalog(&sources::bodies_with_settings(newest)).await?;
    Ok(bodies.iter().flat_map(|body| sql::scan_body(body, Language::PlPgSql, false).0.settings).collect())
}
