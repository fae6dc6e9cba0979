//! Sets of global transaction ids, as MySQL and MariaDB write them.

use std::collections::BTreeMap;

use crate::replicas::Position;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    /// MySQL numbers the transactions of each server, and of each tag within that.
    Server(Box<str>, Box<str>),
    /// MariaDB numbers those of each domain, whichever server makes them.
    Domain(u32),
}

/// For each source, the first and the last number of each run of transactions. The runs are in order, with gaps between.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Gtids(BTreeMap<Source, Vec<(u64, u64)>>);

impl Gtids {
    /// Reads a list such as `UUID:1-5:7:tag:1,UUID:3`. In `gtid_owned`, a number also has `#` and its thread.
    pub fn of_mysql(text: &str) -> Option<Self> {
        let mut all = Self::default();
        for entry in text.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            let (mut parts, mut tag) = (entry.split(':'), "");
            let server = parts.next()?;
            for part in parts {
                if !part.starts_with(|first: char| first.is_ascii_digit()) {
                    tag = part;
                    continue;
                }
                let run = part.split('#').next()?;
                let (first, last) = run.split_once('-').unwrap_or((run, run));
                let runs = all.0.entry(Source::Server(server.into(), tag.into())).or_default();
                runs.push((first.parse().ok()?, last.parse().ok()?));
            }
        }
        all.0.values_mut().for_each(merge);
        Some(all)
    }

    /// Reads a list such as `0-1-100,1-2-5`, which has the last transaction of each domain.
    pub fn of_mariadb(text: &str) -> Option<Self> {
        let domain = |entry: &str| {
            let (domain, rest) = entry.split_once('-')?;
            Some((Source::Domain(domain.parse().ok()?), vec![(0, rest.split_once('-')?.1.parse().ok()?)]))
        };
        text.split(',').map(str::trim).filter(|entry| !entry.is_empty()).map(domain).collect::<Option<_>>().map(Self)
    }
}

fn merge(runs: &mut Vec<(u64, u64)>) {
    runs.sort_unstable();
    runs.dedup_by(|next, kept| {
        let is_joined = next.0 <= kept.1.saturating_add(1);
        if is_joined {
            kept.1 = kept.1.max(next.1);
        }
        is_joined
    });
}

impl Position for Gtids {
    fn includes(&self, other: &Self) -> bool {
        other.0.iter().all(|(source, wanted)| {
            let runs = self.0.get(source).map_or(&[][..], Vec::as_slice);
            wanted.iter().all(|(first, last)| {
                runs.get(runs.partition_point(|(_, end)| end < last)).is_some_and(|(start, _)| start <= first)
            })
        })
    }

    /// MySQL's ids name their server, so one that the primary lacks cannot be taken for one that it makes later.
    fn is_ahead_of(&self, primary: &Self) -> bool {
        let mut domains = primary.0.iter().filter(|(source, _)| matches!(source, Source::Domain(_)));
        domains.any(|(domain, runs)| self.0.get(domain).is_some_and(|own| own > runs))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mysqls_sets_are_compared_run_by_run() {
        let includes = |own, other| Gtids::of_mysql(own).unwrap().includes(&Gtids::of_mysql(other).unwrap());
        assert!(includes("a:1-5:7-9,\nb:1", "a:2-4:8") && includes("a:1", "") && includes("a:1-3,a:4#17", "a:1-4"));
        assert!(!includes("a:1-5:7-9", "a:5-7") && !includes("a:1-5", "a:6") && !includes("a:1-5", "a:1,b:1"));
        assert!(includes("a:1-2:tag:1-9", "a:tag:9") && !includes("a:1-9:tag:1", "a:tag:2"));
        assert_eq!(Gtids::of_mysql("a:1-x"), None);
    }

    #[test]
    fn mariadbs_positions_are_compared_domain_by_domain() {
        let [early, late, wide] = ["0-1-9", "0-2-10", "0-1-9,7-1-3"].map(|text| Gtids::of_mariadb(text).unwrap());
        assert!(late.includes(&early) && !early.includes(&late) && !late.includes(&wide) && wide.includes(&early));
        assert!(late.is_ahead_of(&early) && !early.is_ahead_of(&late) && !wide.is_ahead_of(&early));
        assert_eq!((Gtids::of_mariadb(""), Gtids::of_mariadb("0-1")), (Some(Gtids::default()), None));
    }
}
