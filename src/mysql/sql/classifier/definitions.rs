//! Reads the body in a CREATE apart from the request, since that only runs if a later statement reaches it.

use super::{Classifier, Origin, statements::Position};
use crate::mysql::sql::{Effects, Key, MAX_NAMES, Suspects, Use, lexer::Token};

/// END closes a block only if it stands where a statement could start, and no IF, LOOP or the like follows it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Edge {
    Inside,
    Start,
    End,
}

/// A routine or a trigger that is being defined.
#[derive(Debug)]
pub struct NewCode {
    body: Classifier,
    key: Key,
    pub wants_text: bool,
}

fn follow_blocks(depth: u16, edge: Edge, token: Token) -> Position {
    let is_other_end = matches!(token, Token::Word(b"if" | b"case" | b"loop" | b"while" | b"repeat" | b"for"));
    let depth = depth.saturating_sub((edge == Edge::End && !is_other_end).into());
    match token {
        Token::Symbol(b';') if depth == 0 => Position::Start,
        Token::Symbol(b';') => Position::Definition(depth, Edge::Start),
        Token::Word(b"begin") => Position::Definition(depth.saturating_add(1), Edge::Start),
        Token::Word(b"end") if edge == Edge::Start => Position::Definition(depth, Edge::End),
        _ => Position::Definition(depth, Edge::Inside),
    }
}

impl Classifier {
    /// Returns the position after the kind of object in a body's own CREATE.
    pub(super) fn note_header(&mut self, kind: &[u8]) -> Position {
        self.scan.effects -= Effects::USES_TABLES;
        match kind {
            b"trigger" => Position::Header(Token::Word(b"row")),
            b"procedure" | b"function" => Position::Header(Token::Symbol(b'(')),
            _ => Position::Control,
        }
    }

    pub(super) fn begin_definition(&mut self, kind: &[u8]) -> Position {
        let usage = match kind {
            b"function" => Some(Use::Function),
            b"procedure" => Some(Use::Procedure),
            b"trigger" => Some(Use::Write),
            _ => None,
        };
        self.new_code = usage.map(|usage| {
            let mut body = Self { origin: Origin::Body, dialect: self.dialect, is_in_program: true, ..Self::default() };
            body.position = body.note_header(kind);
            Box::new(NewCode { body, key: Key::new(b"", usage), wants_text: false })
        });
        let is_first = if self.statements == 1 { Effects::STARTS_WITH_BODY } else { Effects::empty() };
        self.note(Effects::DEFINES | is_first, Position::Definition(0, Edge::Inside))
    }

    #[cold]
    pub(super) fn go_on_in_definition(
        &mut self,
        depth: u16,
        edge: Edge,
        token: Token,
        text: &[u8],
        suspects: &Suspects,
    ) -> Position {
        if let Some(code) = &mut self.new_code {
            // The last name in the header is the routine's, or that of the trigger's table.
            if let (Position::Header(_), Token::Word(name) | Token::Name(name)) = (code.body.position, token)
                && !matches!(token, Token::Word(b"for" | b"each" | b"row"))
            {
                code.key = Key::new(name, code.key.1);
            }
            code.wants_text = code.body.handle(token, text, suspects);
        }
        let next = follow_blocks(depth, edge, token);
        if let Some(code) = self.new_code.take_if(|_| next == Position::Start) {
            self.end_definition(*code, suspects);
        }
        next
    }

    fn end_definition(&mut self, NewCode { mut body, key, .. }: NewCode, suspects: &Suspects) {
        body.finish(suspects);
        let mut code = body.scan.into_code();
        for used in body.uses {
            let known = [suspects.by_key.get(&used), self.defined.get(&used)];
            for other in known.into_iter().flatten() {
                code.include(&other.out_of_order());
            }
            if used.1 == Use::Procedure && known == [None, None] && !suspects.is_all_harmless {
                code.effects |= Effects::ROUTINE;
            }
        }
        code.effects |= Effects::CODE;
        let code = if key.1 == Use::Procedure { code } else { code.out_of_order() };
        match self.defined.len() < MAX_NAMES {
            true => _ = self.defined.entry(key).or_default().include(&code),
            false => self.scan.effects |= Effects::ROUTINE,
        }
    }
}
