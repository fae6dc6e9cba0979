//! Sends leasepool's own SQL without disturbing the client's statements and portals.

use super::write;

/// The name of a script's statement and portal. A simple Query or an unnamed Parse would destroy the client's unnamed
/// statement and portal.
const OWN: &[u8] = b"leasepool_own";
const BYTEA: [u8; 4] = 17u32.to_be_bytes();
/// A list of format codes that makes all parameters, or all columns, binary.
const ALL_BINARY: &[u8] = &[0, 1, 0, 1];

/// Writes leasepool's own SQL as extended-protocol messages, with no Sync.
///
/// Values are sent and read as `bytea`, so they are never parsed as SQL, and the client's encoding cannot make them
/// invalid. The script is over when all the CloseComplete replies that [`end`](Self::end) counts have arrived.
pub struct Script<'a> {
    out: &'a mut Vec<u8>,
    closes: u32,
}

impl<'a> Script<'a> {
    pub fn new(out: &'a mut Vec<u8>) -> Self {
        let mut script = Self { out, closes: 0 };
        // An earlier script that failed within a transaction may have left this portal open.
        script.close_portal(OWN);
        script
    }

    pub fn run(&mut self, sql: impl AsRef<[u8]>) {
        self.prepare_as(OWN, sql.as_ref(), write::NO_TYPES);
        self.execute(&[]);
    }

    /// Runs SQL that is given in pieces.
    pub fn run_joined(&mut self, [a, b, c, d]: [&[u8]; 4]) {
        self.close(OWN);
        write::message(self.out, b'P', &[OWN, b"\0", a, b, c, d, b"\0", write::NO_TYPES]);
        self.execute(&[]);
    }

    pub fn prepare(&mut self, sql: &str, parameters: u16) {
        let types = [&parameters.to_be_bytes(), &BYTEA.repeat(parameters.into())[..]].concat();
        self.prepare_own(sql, &types);
    }

    pub fn prepare_own(&mut self, sql: &str, types: &[u8]) {
        self.prepare_as(OWN, sql.as_bytes(), types);
    }

    pub fn prepare_as(&mut self, name: &[u8], sql: &[u8], types: &[u8]) {
        self.close(name);
        write::parse(self.out, name, sql, types);
    }

    pub fn describe(&mut self, name: &[u8]) {
        write::describe_statement(self.out, name);
    }

    pub fn execute(&mut self, values: &[&[u8]]) {
        let (count, more) = (values.len() as u16, values.iter().map(|value| 4 + value.len()).sum::<usize>());
        let start = [OWN, b"\0", OWN, b"\0", ALL_BINARY, &count.to_be_bytes()];
        write::start_of(self.out, b'B', &start, more + ALL_BINARY.len());
        for value in values {
            self.out.extend((value.len() as u32).to_be_bytes());
            self.out.extend(*value);
        }
        self.out.extend(ALL_BINARY);
        write::message(self.out, b'E', &[OWN, b"\0", &[0; 4]]);
        self.close_portal(OWN);
    }

    /// Opens a portal that runs nothing.
    pub fn open_empty_portal(&mut self, name: &[u8]) {
        self.prepare("", 0);
        write::message(self.out, b'B', &[name, b"\0", OWN, b"\0", &[0; 6]]);
    }

    pub fn close_portal(&mut self, name: &[u8]) {
        write::message(self.out, b'C', &[b"P", name, b"\0"]);
        self.closes += 1;
    }

    pub fn close(&mut self, name: &[u8]) {
        write::close_statement(self.out, name);
        self.closes += 1;
    }

    /// Returns how many CloseComplete replies to expect.
    pub fn end(mut self) -> u32 {
        self.close(OWN);
        self.closes
    }
}
