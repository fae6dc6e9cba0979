//! One routine, trigger or view, and the suspects that all of them together make. It does no I/O.

use std::{collections::BTreeSet, sync::Arc};

use crate::{
    frontend::{
        SuspectRoutine,
        stored_code::{Reached, Spread, StoredCode, spread_effects},
    },
    mysql::{
        sql::{self, Dialect, Effects, Key, Scan, Suspects, Traces, Use},
        state::{Database, Name},
    },
};

/// What each kind of state says of a routine, for the console.
const MEANINGS: [(Effects, &str); 8] = [
    (Effects::TEMP, "creates a temporary table"),
    (Effects::LOCK, "takes a lock"),
    (Effects::XA, "starts an XA transaction"),
    (Effects::PREPARED, "prepares a statement"),
    (Effects::EXECUTES, "runs dynamic SQL"),
    (Effects::SETTING.union(Effects::USER_VARIABLE), "sets a variable that cannot move"),
    (Effects::NEXT_TRANSACTION, "sets up the next transaction"),
    (Effects::ROUTINE.union(Effects::OTHER), "runs code that cannot be read"),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Function,
    Package,
    Procedure,
    Trigger,
    View,
}

/// What a body does by itself, and what it names.
#[derive(Debug)]
pub struct Body {
    code: Scan,
    uses: Arc<[Key]>,
}

/// A row of the catalog.
pub struct Object {
    pub kind: Kind,
    pub database: Database,
    pub name: String,
    /// This is empty unless it is a trigger.
    pub table: String,
    /// `None` if the pool's user may not read it.
    pub body: Option<Arc<Body>>,
}

#[derive(Default)]
pub struct Findings {
    pub suspects: Suspects,
    pub report: Vec<SuspectRoutine>,
    pub unreadable: Vec<String>,
    /// The names that were declared harmless, and that nothing has.
    pub unmatched: Vec<String>,
}

struct Definition<'o> {
    object: &'o Object,
    keys: Vec<Key>,
    effects: Option<Scan>,
    uses: Arc<[Key]>,
}

impl Body {
    /// `variables` are the server's. A SET of any other name is one of the routine's own variable.
    pub fn read(kind: Kind, text: &[u8], dialect: Dialect, variables: &BTreeSet<Name>) -> Self {
        let (mut scan, uses) = sql::scan_body(text, dialect);
        scan.traces.iter_mut().for_each(|traces| traces.variables.retain(|name| variables.contains(name)));
        // One statement may run it for many rows.
        if kind != Kind::Procedure {
            scan.doubt_expressions();
        }
        let mut code = scan.into_code();
        // A write must not fail over what its trigger might have read.
        if kind == Kind::Trigger {
            code.effects -= Effects::READS_LEFTOVERS;
        }
        Self { code, uses: uses.into() }
    }

    /// What is left of code that has been declared harmless. Following its variables can do no harm.
    fn only_variables(&self) -> Scan {
        let only = |all: &Traces| Traces {
            variables: all.variables.clone(),
            user_variables: all.user_variables.clone(),
            ..Traces::default()
        };
        let effects =
            self.code.effects & (Effects::INSERT_ID | Effects::WAIT_TIMEOUT | Effects::TRACKER) | Effects::MARKS;
        Scan { traces: self.code.traces.as_deref().map(only).map(Box::new), ..effects.into() }
    }
}

impl Object {
    fn key(&self, usage: Use) -> Key {
        let name = if self.kind == Kind::Trigger { &self.table } else { &self.name };
        Key::new(name.to_ascii_lowercase().as_bytes(), usage)
    }

    fn keys(&self) -> Vec<Key> {
        let usages: &[Use] = match self.kind {
            Kind::Function => &[Use::Function],
            Kind::Procedure => &[Use::Procedure],
            Kind::Trigger => &[Use::Write],
            Kind::Package | Kind::View => &[Use::Read, Use::Write],
        };
        usages.iter().map(|usage| self.key(*usage)).collect()
    }

    fn kind_name(&self) -> String {
        format!("{:?}", self.kind).to_lowercase()
    }

    fn title(&self) -> String {
        if self.kind == Kind::Trigger { format!("{} on {}", self.name, self.table) } else { self.name.clone() }
    }

    /// `procedures` are all that the pool's user can see. A definer may be allowed to call others.
    fn define(&self, is_harmless: bool, procedures: &BTreeSet<Key>) -> Definition<'_> {
        let body = self.body.as_deref().filter(|_| !is_harmless);
        let mut code = match body {
            Some(body) => body.code.clone(),
            None if is_harmless => self.body.as_deref().map_or(Effects::MARKS.into(), Body::only_variables),
            None => (Effects::ROUTINE | Effects::MARKS | Effects::INSERT_ID | Effects::READS_LATER).into(),
        };
        let uses = body.map_or_else(Arc::default, |body| body.uses.clone());
        if uses.iter().any(|key| key.1 == Use::Procedure && !procedures.contains(key)) {
            code.effects |= Effects::ROUTINE;
        }
        code.effects |= Effects::CODE;
        code.effects.set(Effects::ELSEWHERE, self.database != Database::OfPool);
        code.traces.iter_mut().for_each(|traces| traces.qualify(&self.database));
        Definition { object: self, keys: self.keys(), effects: Some(code), uses }
    }

    /// A view has two definitions, because a write to it goes on to its tables. One that may not be read uses `all`.
    fn define_view(&self, all: &[Arc<[Key]>; 2]) -> [Definition<'_>; 2] {
        let [read, written] = self.body.as_ref().map_or_else(
            || all.clone(),
            |body| [body.uses.clone(), body.uses.iter().map(|key| key.used_as(Use::Write)).collect()],
        );
        let own = self.body.as_ref().map(|body| body.code.clone()).filter(|code| *code != Scan::default());
        [
            Definition { object: self, keys: self.keys(), effects: own, uses: read },
            Definition { object: self, keys: vec![self.key(Use::Write)], effects: None, uses: written },
        ]
    }
}

impl StoredCode for Definition<'_> {
    type Key = Key;
    type Effects = Scan;

    fn effects(&self) -> Option<&Scan> {
        self.effects.as_ref()
    }

    fn keys(&self) -> Vec<Key> {
        self.keys.clone()
    }

    fn uses(&self) -> &[Key] {
        &self.uses
    }

    fn include(known: &mut Scan, more: &Scan) -> bool {
        known != more && known.include(more)
    }

    fn include_used(known: &mut Scan, used: &Scan) -> bool {
        known.include(&used.out_of_order())
    }

    fn is_notable(effects: &Scan) -> bool {
        describe(effects).is_some()
    }
}

pub fn find_suspects(objects: &[Object], harmless: &[String]) -> Findings {
    let is_named = |object: &Object, name: &String| object.name.eq_ignore_ascii_case(name);
    let of_kind = |kind| objects.iter().filter(move |object| object.kind == kind);
    let procedures = of_kind(Kind::Procedure).flat_map(Object::keys).collect();
    let code = objects.iter().filter(|object| object.kind != Kind::View);
    let mut definitions: Vec<_> =
        code.map(|object| object.define(harmless.iter().any(|name| is_named(object, name)), &procedures)).collect();
    let notable = |kind| {
        let is_notable = |each: &&Definition| each.object.kind == kind && each.effects().and_then(describe).is_some();
        definitions.iter().filter(is_notable).flat_map(|each| each.keys()).take(sql::MAX_NAMES).collect()
    };
    let all = [notable(Kind::Function), notable(Kind::Trigger)];
    let views = of_kind(Kind::View).filter(|view| !harmless.iter().any(|name| is_named(view, name)));
    definitions.extend(views.flat_map(|view| view.define_view(&all)));
    let Spread { reached, by_key } = spread_effects(&definitions.iter().collect::<Vec<_>>());
    let mut findings = Findings { suspects: Suspects { by_key, ..Suspects::default() }, ..Findings::default() };
    for (definition, reached) in definitions.iter().zip(&reached) {
        let Some(Reached { cause, .. }) = reached.as_deref().filter(|all| describe(&all.effects).is_some()) else {
            continue;
        };
        let (object, cause) = (definition.object, cause.map(|cause| definitions[cause].object));
        let used = cause.map(|cause| format!("reaches {} {}", cause.kind_name(), cause.title()));
        let reason = match object.body {
            None => Some("may not be read by the pool's user".to_owned()),
            Some(_) => definition.effects().and_then(describe).or(used),
        };
        findings.unreadable.extend(object.body.is_none().then(|| object.title()));
        let (kind, name) = (object.kind_name(), object.title());
        findings.report.push(SuspectRoutine { kind, name, reason: reason.unwrap_or_default() });
    }
    findings.report.sort_unstable();
    findings.report.dedup_by(|a, b| a == b || a.kind == "view" && (&a.kind, &a.name) == (&b.kind, &b.name));
    findings.unreadable.sort_unstable();
    findings.unreadable.dedup();
    findings.unmatched =
        harmless.iter().filter(|name| !objects.iter().any(|object| is_named(object, name))).cloned().collect();
    findings
}

/// Returns `None` for code that leaves no state.
pub fn describe(code: &Scan) -> Option<String> {
    let (mut effects, mut words) = (code.effects, Vec::new());
    if let Some(traces) = &code.traces {
        words.extend(traces.variables.iter().map(|name| format!("sets {name}")));
        words.extend(traces.user_variables.iter().map(|name| format!("sets @{name}")));
        effects = traces.opened.iter().fold(effects, |effects, hold| effects | hold.kind());
        effects |= if traces.locks.is_empty() { Effects::empty() } else { Effects::LOCK };
    }
    words.extend(MEANINGS.iter().filter(|(kind, _)| effects.intersects(*kind)).map(|(_, words)| words.to_string()));
    Some(words.join(", ")).filter(|words| !words.is_empty())
}
