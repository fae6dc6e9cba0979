//! One piece of stored code: what it does by itself, what it uses, and how a statement reaches it.

use super::sources::MAX_BODY_BYTES;
use crate::postgres::{
    sql::{self, Effects, Flags, Key, Language, Name, Use},
    wire::Fields,
};

/// The first words of the statements that fire an event trigger.
const DDL_WORDS: [&str; 10] =
    ["create", "alter", "drop", "grant", "revoke", "comment", "import", "refresh", "reindex", "security"];
const MAINTENANCE_WORDS: [&str; 5] = ["analyze", "analyse", "vacuum", "reindex", "cluster"];

/// Which statements run the code.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// Those that call it by name.
    Call,
    /// Those that name its relation.
    Read,
    /// Those that write to its relation.
    Write,
    /// Those that write to its relation, and any TRUNCATE that cascades.
    Truncate,
    /// Those that write to its relation, and maintenance, which need not name it.
    Maintenance,
    Ddl,
    /// Any statement, because operators, casts and domains can be used without a name.
    Always,
}

#[derive(Debug, Clone)]
pub struct Definition {
    pub oid: u32,
    pub kind: Box<str>,
    pub name: Name,
    pub reach: Reach,
    pub relation: u32,
    pub relation_name: Name,
    /// This is `None` for code that leaves nothing behind by itself, as most does.
    pub effects: Option<Box<Effects>>,
    /// Why not all of the code can be read.
    pub obscurity: Option<&'static str>,
    pub uses: Box<[Key]>,
}

impl Definition {
    /// Returns what still counts of a routine that is declared harmless: it may write, or take a lock.
    pub fn only_for_routing(&self) -> Option<Self> {
        let flags = self.effects.as_ref()?.flags & (Flags::VOLATILE | Flags::NEEDS_PRIMARY);
        let effects = (!flags.is_empty()).then(|| Box::new(flags.into()))?;
        Some(Self { effects: Some(effects), obscurity: None, uses: Box::default(), ..self.clone() })
    }

    /// Reads one row of a source. A view has two definitions, because a write to it goes on to its tables. A row that
    /// can reach no code has none. `judges_reads` says that the pool has replicas.
    pub fn parse(row: &[u8], judges_reads: bool) -> Option<Vec<Self>> {
        let mut fields = Fields(row);
        let [oid, kind, name, reach, relation, relation_name, uses, writes, language, is_volatile] =
            [(); 10].map(|()| fields.text().unwrap_or_default());
        let (mut effects, obscurity, named) = read_body(fields.0, language, judges_reads);
        if judges_reads && is_volatile == b"t" {
            effects.flags |= Flags::VOLATILE;
        }
        let relation = number(relation)?;
        let with_reach = |reach: Reach| {
            let usage = if writes == b"t" || reach == Reach::Write { Use::Write } else { Use::Read };
            let mut uses: Vec<_> = used_keys(uses, relation, usage).chain(named.iter().copied()).collect();
            uses.sort_unstable();
            Some(Self {
                oid: number(oid)?,
                kind: String::from_utf8_lossy(kind).into(),
                name: name.into(),
                reach,
                relation,
                relation_name: relation_name.into(),
                effects: (effects != Effects::default()).then(|| Box::new(effects.clone())),
                obscurity,
                uses: uses.into(),
            })
        };
        let reaches: &[Reach] = match reach {
            b"c" => &[Reach::Call],
            b"r" => &[Reach::Read],
            b"v" => &[Reach::Read, Reach::Write],
            b"w" => &[Reach::Write],
            b"t" => &[Reach::Truncate],
            b"i" => &[Reach::Maintenance],
            b"d" => &[Reach::Ddl],
            _ => &[Reach::Always],
        };
        let all = reaches.iter().filter_map(|reach| with_reach(*reach));
        Some(all.filter(|each| each.effects.is_some() || !each.uses.is_empty()).collect())
    }

    /// Lists the keys under which statements and other definitions reach this one.
    pub fn keys(&self) -> Vec<Key> {
        let of_relation = |usage| [Key::of_oid(self.relation, usage), Key::of_name(&self.relation_name, usage)];
        match self.reach {
            Reach::Call => {
                let by_name = Key::of_name(&self.name, Use::Call);
                vec![Key::of_oid(self.oid, Use::Call), by_name, by_name.used_as(Use::Attribute)]
            }
            Reach::Read => [of_relation(Use::Read), of_relation(Use::Write)].concat(),
            Reach::Write => of_relation(Use::Write).into(),
            Reach::Truncate => [&of_relation(Use::Write)[..], &[Key::of_name(b"cascade", Use::Write)]].concat(),
            Reach::Maintenance => of_relation(Use::Write)
                .into_iter()
                .chain(MAINTENANCE_WORDS.into_iter().flat_map(keys_of_word))
                .collect(),
            Reach::Ddl => DDL_WORDS.into_iter().flat_map(keys_of_word).collect(),
            Reach::Always => Vec::new(),
        }
    }

    /// Returns its name as an operator would know it, such as `audit on orders`.
    pub fn title(&self) -> String {
        let parts = [&self.name, &self.relation_name].into_iter().filter(|part| !part.is_empty());
        parts.map(|part| String::from_utf8_lossy(part)).collect::<Vec<_>>().join(" on ")
    }
}

/// Returns the keys that match a word wherever it stands.
pub fn keys_of_word(word: &str) -> [Key; 2] {
    [Use::Read, Use::Write].map(|usage| Key::of_name(word.as_bytes(), usage))
}

pub fn number(text: &[u8]) -> Option<u32> {
    str::from_utf8(text).ok()?.parse().ok()
}

/// Leaves out the definition's own relation, on which it always depends.
fn used_keys(list: &[u8], own_relation: u32, usage: Use) -> impl Iterator<Item = Key> {
    list.split(|byte| *byte == b' ').filter_map(move |used| match used.split_first()? {
        (b'p', oid) => Some(Key::of_oid(number(oid)?, Use::Call)),
        (_, oid) => Some(Key::of_oid(number(oid).filter(|oid| *oid != own_relation)?, usage)),
    })
}

fn read_body(body: &[u8], language: &[u8], judges_reads: bool) -> (Effects, Option<&'static str>, Vec<Key>) {
    let known = match language {
        b"sql" => Language::Sql,
        b"plpgsql" => Language::PlPgSql,
        // The extension is well known, or the function is not volatile. So only what its body plainly does counts.
        b"of an extension" => {
            let read = read_body(body, b"plpgsql", judges_reads);
            return if read.1.is_some() { Default::default() } else { read };
        }
        b"c" => return (Flags::ANYTHING.into(), Some("is volatile and written in C"), Vec::new()),
        _ => Language::Other,
    };
    let (scanned, named) = sql::scan_body(body, known, judges_reads);
    let mut effects = Effects::default();
    effects.absorb_unbound(&scanned);
    effects.flags -= Flags::STATEMENT_KINDS - Flags::VOLATILE;
    (effects.assigned, effects.sequences) = (Vec::new(), Vec::new());
    let obscurity = match known {
        _ if body.len() >= MAX_BODY_BYTES => Some("is too long to read"),
        Language::Other => Some("is written in a language other than SQL and PL/pgSQL"),
        _ => effects.runs_unknown_code().then_some("runs dynamic SQL"),
    };
    effects.flags |= obscurity.map_or(Flags::empty(), |_| Flags::ANYTHING);
    (effects, obscurity, named)
}
