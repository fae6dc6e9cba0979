//! Looks at a request before it has a backend, and says whether a replica could serve its transaction.

use super::{ClientSession, ServerSession};
use crate::{
    postgres::{
        sql::{self, Begin, Effects, Flags, IDENTITIES},
        wire::{Fields, HEADER, error_field, header},
    },
    replicas::{Access, Claim, Effect, Fallback, Needs, Verdict},
};

/// A batch with more Parse messages than this counts as one whose statements are not known.
const MAX_PARSES: usize = 8;
/// A standby gives these for what the primary may allow: a write, a function that needs the primary, an unlogged table,
/// a conflict with recovery, and a right that only the primary's login has.
const REFUSALS: [&[u8]; 5] = [b"25006", b"55000", b"0A000", b"40001", b"42501"];

/// What the start of a client's unread bytes shows of its next request.
#[derive(Default)]
pub struct Outline {
    /// The flags that any of its statements has, and those of the first that it runs.
    any: Flags,
    first: Flags,
    runs: usize,
    has_ended: bool,
    touches_data: bool,
    /// It may do more to the session than its flags say about the kinds of its statements.
    is_notable: bool,
    /// This is `None` unless the whole request is there.
    length: Option<usize>,
    /// leasepool could not undo what the request does to the client's statements, or may answer a part of it.
    is_final: bool,
}

impl Outline {
    fn note_sql(&mut self, effects: &Effects) {
        self.any |= effects.flags | if effects.needs_primary() { Flags::NEEDS_PRIMARY } else { Flags::empty() };
        self.is_notable |= !effects.is_ordinary();
    }

    fn note_run(&mut self, flags: Flags) {
        if self.runs == 0 {
            self.first = flags;
        }
        // What follows the end of a read-only transaction may write.
        if self.has_ended {
            self.any |= Flags::PREFERS_PRIMARY;
        }
        self.has_ended |= flags.contains(Flags::ONLY_ENDS);
        self.touches_data |= !flags.intersects(Flags::TOUCHES_NO_DATA | Flags::ONLY_ENDS);
        self.runs += 1;
    }

    /// Returns the request's length, if the primary could take it over from a replica that has refused it.
    pub fn repeatable_length(&self) -> Option<usize> {
        let may_have_effect = self.is_notable || self.any.intersects(Flags::BEGINS | Flags::VOLATILE);
        self.length.filter(|_| !(may_have_effect || self.is_final))
    }
}

/// Lists the messages at the start of `bytes`. The last one's body may be cut short, which the flag then says.
fn messages(mut bytes: &[u8]) -> impl Iterator<Item = (u8, &[u8], bool)> {
    std::iter::from_fn(move || {
        let (tag, length) = header(bytes).ok()??;
        let (message, rest) = bytes.split_at((HEADER + length).min(bytes.len()));
        bytes = rest;
        Some((tag, &message[HEADER..], message.len() == HEADER + length))
    })
}

impl ClientSession {
    /// `budget` is the pool's `statement_bytes_per_client`.
    pub fn outline(&self, unread: &[u8], budget: usize) -> Outline {
        let mut outline = Outline::default();
        let (mut parsed, mut parses, mut length) = ([(&b""[..], Flags::empty()); MAX_PARSES], 0, 0);
        let scan = |sql: &[u8]| sql::scan_with(sql, self.parameters.dialect, self.suspects.as_ref());
        for (tag, body, is_whole) in messages(unread) {
            let mut fields = Fields(body);
            match (tag, fields.name()) {
                (b'Q', _) => {
                    let effects = scan(body);
                    outline.note_run(effects.flags);
                    outline.note_sql(&self.statements.expand(effects));
                }
                (b'P', Ok(name)) if parses < MAX_PARSES => {
                    let effects = scan(fields.0);
                    outline.note_sql(&effects);
                    outline.is_final |= self.statements.get(name).is_some();
                    // A statement that leasepool cannot remember pins its backend.
                    if !name.is_empty() && !self.statements.can_remember(name, body.len(), budget) {
                        outline.any |= Flags::PREFERS_PRIMARY;
                    }
                    (parsed[parses], parses) = ((name, effects.flags), parses + 1);
                }
                (b'B', Ok(_)) => {
                    let name = fields.name().unwrap_or_default();
                    let just_parsed = parsed[..parses].iter().rfind(|(parsed, _)| *parsed == name);
                    let known = self.statement(name).filter(|_| just_parsed.is_none()).map(|known| &known.effects);
                    known.inspect(|effects| outline.note_sql(effects));
                    outline.note_run(just_parsed.map(|it| it.1).or(known.map(|it| it.flags)).unwrap_or_default());
                }
                (b'D', Ok([b'S', name @ ..])) => {
                    outline.is_final |= parsed[..parses].iter().all(|(parsed, _)| *parsed != name);
                }
                (b'D' | b'E' | b'C' | b'H' | b'S', _) => {}
                (b'F', _) => outline.any |= Flags::PREFERS_PRIMARY,
                _ => break,
            }
            length += HEADER + body.len();
            if matches!(tag, b'Q' | b'S' | b'F') {
                outline.length = Some(length).filter(|_| is_whole && tag != b'F');
                break;
            }
        }
        outline
    }

    /// Says what the transaction that starts with this request needs.
    pub fn access(&self, request: &Outline) -> (Access, Needs) {
        let setting = |name: &[u8]| self.settings.get(name);
        let is_read_only =
            self.parameters.is_read_only_by_default || setting(b"default_transaction_read_only") == Some(b"on");
        let begin = self.deferred_begin();
        let is_declared = match begin {
            _ if self.is_in_failed_transaction() => false,
            Some(begin) => begin.is_read_only().unwrap_or(is_read_only),
            None => is_read_only || request.first.contains(Flags::BEGINS_READ_ONLY),
        };
        let prefers_primary = request.any.intersects(Flags::PREFERS_PRIMARY | Flags::NEEDS_PRIMARY);
        let is_alone = request.length.is_some() && !self.is_in_local_transaction();
        let is_known = is_alone && !request.any.intersects(Flags::VOLATILE | Flags::UNKNOWN_CODE);
        let is_select =
            is_known && request.runs == 1 && request.first.contains(Flags::ONLY_SELECTS) && !request.is_notable;
        let (claim, effect) = match (is_declared, is_select && !prefers_primary) {
            (true, _) if prefers_primary => (Claim::Declared, Effect::Writes),
            (true, _) => (Claim::Declared, Effect::Reads),
            (false, true) => (Claim::Select, Effect::Reads),
            (false, false) => (Claim::None, Effect::Writes),
        };
        let access = match is_known && !request.touches_data {
            // A SET that a replica would refuse is no read that has fallen back.
            true => Access { claim: if prefers_primary { Claim::None } else { claim }, effect: Effect::Nothing },
            false => Access { claim, effect },
        };
        let by_default = setting(b"default_transaction_isolation").map(|level| level == b"serializable");
        let needs = Needs {
            obstacle: if self.avoids_replicas {
                Some(Fallback::Session)
            } else {
                prefers_primary.then_some(Fallback::Statement)
            },
            is_serializable: begin.and_then(Begin::is_serializable).or(by_default),
            has_role: IDENTITIES.iter().any(|name| setting(name).is_some()),
        };
        (access, needs)
    }

    /// Forgets the statements that a request has prepared, so that it can be sent again.
    pub fn forget_statements_of(&mut self, request: &[u8]) {
        let names =
            messages(request).filter(|(tag, ..)| *tag == b'P').filter_map(|(_, body, _)| Fields(body).name().ok());
        names.for_each(|name| self.statements.remove(name));
    }
}

impl ServerSession {
    pub fn may_have_left_read_only(&self) -> bool {
        self.loan.transaction.may_have_left_read_only
    }
}

/// Judges the start of a replica's reply to a lone request.
pub fn judge_reply(reply: &[u8]) -> Verdict {
    for (tag, body, is_whole) in messages(reply) {
        match tag {
            b'1' | b'2' | b'3' | b't' | b'T' | b'n' => {}
            b'E' if !is_whole => break,
            b'E' if error_field(body, b'V') == Some(b"ERROR")
                && error_field(body, b'C').is_some_and(|code| REFUSALS.contains(&code)) =>
            {
                return Verdict::Refused;
            }
            _ => return Verdict::Served,
        }
    }
    Verdict::Undecided
}
