//! Follows the uses between definitions, to find all the code that leads to session state. It does no I/O.

use std::{borrow::Cow, collections::BTreeSet};

use super::definition::{Definition, Reach, keys_of_word};
use crate::{
    frontend::{
        SuspectRoutine,
        stored_code::{Reached, Spread, StoredCode, spread_effects},
    },
    postgres::sql::{Effects, Flags, Key, MAX_SETTINGS, Name, Suspects, Use},
};

/// What each flag says of a routine, for the console.
const MEANINGS: [(Flags, &str); 9] = [
    (Flags::TAINT, "leaves state that no reset removes"),
    (Flags::UNREADABLE, "sets a setting whose name is computed"),
    (Flags::LOCK, "takes an advisory lock"),
    (Flags::LISTEN, "listens"),
    (Flags::TEMP, "may create a temporary object"),
    (Flags::CURSOR, "holds a cursor"),
    (Flags::PREPARED, "prepares a statement"),
    (Flags::SETS_ANY, "may change any setting"),
    (Flags::READS_SEQUENCE, "reads currval or lastval"),
];

#[derive(Default)]
pub struct Findings {
    pub suspects: Suspects,
    pub report: Vec<SuspectRoutine>,
    /// The relations that are suspect. A statement reaches them by name, so a new name matters.
    pub relations: Vec<u32>,
    /// The names that were declared harmless, and that no definition has.
    pub unmatched: Vec<String>,
}

pub fn find_suspects(definitions: &[&Definition]) -> Findings {
    let Spread { reached, by_key } = spread_effects(definitions);
    let mut findings = Findings { suspects: Suspects { by_key, ..Suspects::default() }, ..Findings::default() };
    let (mut all, mut custom) = (Flags::empty(), BTreeSet::new());
    for (definition, Reached { effects, cause }) in
        definitions.iter().zip(&reached).filter_map(|(own, all)| Some((own, all.as_deref()?)))
    {
        all |= effects.flags;
        custom.extend(definition.effects.iter().flat_map(|own| &own.settings));
        match definition.reach {
            Reach::Always => drop(findings.suspects.always.include(effects)),
            Reach::Read | Reach::Write | Reach::Truncate | Reach::Maintenance => {
                findings.relations.push(definition.relation)
            }
            Reach::Call | Reach::Ddl => {}
        }
        // Code that can only release state is not worth an operator's attention.
        if describe(effects).is_some() {
            let own = definition.effects.as_deref().and_then(describe);
            let used = cause.map(|cause| format!("reaches {} {}", definitions[cause].kind, definitions[cause].title()));
            findings.report.push(SuspectRoutine {
                kind: definition.kind.to_string(),
                name: definition.title(),
                reason: definition.obscurity.map(str::to_owned).or(own).or(used).unwrap_or_default(),
            });
        }
    }
    // Within a transaction it is too late to discard other clients' values, so that is done when one begins.
    if all.contains(Flags::READS_SEQUENCE) {
        for key in ["begin", "start"].into_iter().flat_map(keys_of_word) {
            findings.suspects.by_key.entry(key).or_default().flags |= Flags::READS_SEQUENCE;
        }
    }
    // One domain with a volatile default must not keep every query from the replicas.
    findings.suspects.always.flags -= Flags::VOLATILE | Flags::NEEDS_PRIMARY;
    findings.suspects.anything = anything(custom);
    findings.relations.sort_unstable();
    findings.relations.dedup();
    findings.report.sort_unstable();
    findings.report.dedup_by(|a, b| a == b || a.kind == "view" && (&a.kind, &a.name) == (&b.kind, &b.name));
    findings
}

/// Returns the effects of unknown code, which may call a routine that sets one of these settings.
pub fn anything<'n>(settings: impl IntoIterator<Item = &'n Name>) -> Effects {
    let custom = settings.into_iter().filter(|name| name.contains(&b'.'));
    Effects { settings: custom.take(MAX_SETTINGS / 2).cloned().collect(), ..Flags::ANYTHING.into() }
}

impl StoredCode for Definition {
    type Key = Key;
    type Effects = Effects;

    fn effects(&self) -> Option<&Effects> {
        self.effects.as_deref()
    }

    fn keys(&self) -> Vec<Key> {
        self.keys()
    }

    fn uses(&self) -> &[Key] {
        &self.uses
    }

    fn include(known: &mut Effects, more: &Effects) -> bool {
        known.include(more)
    }

    fn through(key: Key, effects: &Effects) -> Cow<'_, Effects> {
        if key == key.used_as(Use::Attribute) {
            Cow::Owned(without_blind_pins(effects))
        } else {
            Cow::Borrowed(effects)
        }
    }

    fn is_notable(effects: &Effects) -> bool {
        describe(effects).is_some()
    }
}

/// Some effects pin a client with no probe to confirm them. A column that only has a routine's name must not do that.
fn without_blind_pins(effects: &Effects) -> Effects {
    let (blind, mut effects) = (Flags::TAINT | Flags::UNREADABLE, effects.clone());
    if effects.flags.intersects(blind) {
        effects.flags = (effects.flags - blind) | Flags::ANYTHING;
    }
    effects
}

fn describe(effects: &Effects) -> Option<String> {
    let sets = effects.settings.iter().map(|name| format!("sets {}", String::from_utf8_lossy(name)));
    let others = MEANINGS.iter().filter(|(flag, _)| effects.flags.contains(*flag)).map(|(_, words)| words.to_string());
    let resets = effects.flags.contains(Flags::RESETS_ALL).then(|| "resets all settings".to_owned());
    Some(sets.chain(others).chain(resets).collect::<Vec<_>>().join(", ")).filter(|words| !words.is_empty())
}
