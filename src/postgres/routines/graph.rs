//! Follows the uses between definitions, to find all the code that leads to session state. It does no I/O.

use std::collections::{BTreeSet, VecDeque};

use super::definition::{Definition, Reach, keys_of_word};
use crate::{
    frontend::SuspectRoutine,
    postgres::sql::{Effects, Flags, KeyMap, MAX_SETTINGS, Name, Suspects, Use},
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

/// One definition's effects with those of all that it uses, and the first suspect that it was found to use.
type Reached = (Effects, Option<usize>);

pub fn find_suspects(definitions: &[&Definition]) -> Findings {
    let (reached, by_key) = spread_effects(definitions);
    let mut findings = Findings { suspects: Suspects { by_key, ..Suspects::default() }, ..Findings::default() };
    let (mut all, mut custom) = (Flags::empty(), BTreeSet::new());
    for (definition, (effects, cause)) in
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

/// Effects only grow, and a definition is visited again only when they do. So cycles end.
fn spread_effects(definitions: &[&Definition]) -> (Vec<Option<Box<Reached>>>, KeyMap<Effects>) {
    let own = |definition: &&Definition| definition.effects.as_deref().map(|own| Box::new((own.clone(), None)));
    let mut reached: Vec<_> = definitions.iter().map(own).collect();
    let mut changed: VecDeque<_> = (0..definitions.len()).filter(|index| reached[*index].is_some()).collect();
    let mut by_key = KeyMap::<Effects>::default();
    let users = if changed.is_empty() { KeyMap::default() } else { index_users(definitions) };
    while let Some(index) = changed.pop_front() {
        let effects = reached[index].as_ref().map(|found| found.0.clone()).unwrap_or_default();
        let is_notable = describe(&effects).is_some();
        let if_called = without_blind_pins(&effects);
        for key in definitions[index].keys() {
            let effects = if key == key.used_as(Use::Attribute) { &if_called } else { &effects };
            if !by_key.entry(key).or_default().include(effects) {
                continue;
            }
            for &user in users.get(&key).into_iter().flatten() {
                let (known, cause) = &mut **reached[user].get_or_insert_default();
                if known.include(effects) {
                    *cause = cause.or(is_notable.then_some(index));
                    changed.push_back(user);
                }
            }
        }
    }
    (reached, by_key)
}

/// Some effects pin a client with no probe to confirm them. A column that only has a routine's name must not do that.
fn without_blind_pins(effects: &Effects) -> Effects {
    let (blind, mut effects) = (Flags::TAINT | Flags::UNREADABLE, effects.clone());
    if effects.flags.intersects(blind) {
        effects.flags = (effects.flags - blind) | Flags::ANYTHING;
    }
    effects
}

/// Maps each key that some definition has to the definitions that use it.
fn index_users(definitions: &[&Definition]) -> KeyMap<Vec<usize>> {
    let mut users: KeyMap<Vec<usize>> =
        definitions.iter().flat_map(|definition| definition.keys()).map(|key| (key, Vec::new())).collect();
    for (index, definition) in definitions.iter().enumerate() {
        for key in &definition.uses {
            users.get_mut(key).into_iter().for_each(|users| users.push(index));
        }
    }
    users
}

fn describe(effects: &Effects) -> Option<String> {
    let sets = effects.settings.iter().map(|name| format!("sets {}", String::from_utf8_lossy(name)));
    let others = MEANINGS.iter().filter(|(flag, _)| effects.flags.contains(*flag)).map(|(_, words)| words.to_string());
    let resets = effects.flags.contains(Flags::RESETS_ALL).then(|| "resets all settings".to_owned());
    Some(sets.chain(others).chain(resets).collect::<Vec<_>>().join(", ")).filter(|words| !words.is_empty())
}
