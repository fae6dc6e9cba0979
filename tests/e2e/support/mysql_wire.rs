//! A blocking client of the MySQL protocol that shows every packet, and takes any capability flags.

use std::{
    io::{self, Read, Write},
    net::TcpStream,
    os::unix::net::UnixStream,
    path::Path,
};

pub use mysql_common::constants::{CapabilityFlags as Flags, Command};
use mysql_common::{
    io::ReadMysqlExt,
    scramble::{scramble_native, scramble_sha256},
};

use super::{WAIT_TIMEOUT, pooler::PASSWORD};

pub const MAX_PAYLOAD: usize = 0xFF_FFFF;
pub const NATIVE: &str = "mysql_native_password";
pub const SHA2: &str = "caching_sha2_password";
const ALWAYS: Flags = Flags::CLIENT_LONG_PASSWORD
    .union(Flags::CLIENT_PROTOCOL_41)
    .union(Flags::CLIENT_TRANSACTIONS)
    .union(Flags::CLIENT_SECURE_CONNECTION)
    .union(Flags::CLIENT_CONNECT_WITH_DB)
    .union(Flags::CLIENT_PLUGIN_AUTH);
const MORE_RESULTS: u16 = 8;
pub const CURSOR_EXISTS: u16 = 0x40;
pub const OUT_PARAMETERS: u16 = 0x1000;

#[derive(Clone, Copy)]
pub struct Login<'a> {
    pub user: &'a str,
    pub password: &'a str,
    pub database: &'a str,
    pub plugin: &'a str,
    pub flags: Flags,
    pub collation: u8,
}

/// The number is zero if the connection has closed.
#[derive(Debug, Clone, PartialEq)]
pub struct Error(pub u16, pub String);

#[derive(Debug, Default, Clone, PartialEq)]
pub struct Reply {
    pub packets: Vec<Vec<u8>>,
    /// The rows of the last result that had any.
    pub rows: Vec<Vec<u8>>,
    /// The places in `packets` of the EOFs that come before rows.
    pub early_eofs: Vec<usize>,
    pub affected_rows: u64,
    pub status: u16,
    pub error: Option<Error>,
}

pub trait Socket: Read + Write + Send {}
impl<S: Read + Write + Send> Socket for S {}

pub struct Client {
    pub socket: Box<dyn Socket>,
    pub id: u32,
    pub version: String,
    /// What it sends when the server asks for a file.
    pub file: Vec<u8>,
    flags: Flags,
    nonce: Vec<u8>,
    sequence: u8,
}

impl Login<'static> {
    pub const APP: Self = Self {
        user: "app",
        password: PASSWORD,
        database: "shop",
        plugin: SHA2,
        flags: Flags::CLIENT_MULTI_STATEMENTS.union(Flags::CLIENT_MULTI_RESULTS).union(Flags::CLIENT_PS_MULTI_RESULTS),
        collation: 45,
    };
    pub const ORDERS: Self = Self { database: "orders", ..Self::APP };
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        assert_ne!(error.kind(), io::ErrorKind::WouldBlock, "no reply came");
        Self(0, error.to_string())
    }
}

fn error_in(packet: &[u8]) -> Error {
    let text = if packet[3] == b'#' { &packet[9..] } else { &packet[3..] };
    Error(u16::from_le_bytes([packet[1], packet[2]]), String::from_utf8_lossy(text).into())
}

fn proof(plugin: &[u8], nonce: &[u8], password: &str) -> Vec<u8> {
    match plugin == SHA2.as_bytes() {
        true => scramble_sha256(nonce, password.as_bytes()).map(Vec::from),
        false => scramble_native(nonce, password.as_bytes()).map(Vec::from),
    }
    .unwrap_or_default()
}

/// Returns a statement's id, the flags and the iteration count of an execute, and then `parameters`.
pub fn execute(id: u32, has_cursor: bool, parameters: &[u8]) -> Vec<u8> {
    [&id.to_le_bytes()[..], &[has_cursor.into(), 1, 0, 0, 0], parameters].concat()
}

/// Returns up to eight parameters of type BIGINT.
pub fn numbers(values: &[i64], has_types: bool) -> Vec<u8> {
    let types = [8, 0].repeat(if has_types { values.len() } else { 0 });
    [vec![0, has_types.into()], types, values.iter().flat_map(|value| value.to_le_bytes()).collect()].concat()
}

impl Client {
    pub fn at_port(port: u16, login: Login) -> Result<Self, Error> {
        let socket = TcpStream::connect(("127.0.0.1", port))?;
        socket.set_read_timeout(Some(WAIT_TIMEOUT)).and(socket.set_nodelay(true))?;
        Self::log_in(Box::new(socket), login)
    }

    pub fn at_socket(path: &Path, login: Login) -> Result<Self, Error> {
        let socket = UnixStream::connect(path)?;
        socket.set_read_timeout(Some(WAIT_TIMEOUT))?;
        Self::log_in(Box::new(socket), login)
    }

    pub fn log_in(socket: Box<dyn Socket>, login: Login) -> Result<Self, Error> {
        let flags = login.flags | ALWAYS;
        let mut client =
            Self { socket, id: 0, version: String::new(), file: Vec::new(), flags, nonce: Vec::new(), sequence: 0 };
        let greeting = client.read()?;
        if greeting[0] == 0xFF {
            return Err(error_in(&greeting));
        }
        let (version, rest) = greeting[1..].split_at(greeting[1..].iter().position(|byte| *byte == 0).unwrap());
        client.version = String::from_utf8_lossy(version).into();
        client.id = u32::from_le_bytes(rest[1..5].try_into().unwrap());
        client.nonce = [&rest[5..13], &rest[32..44]].concat();
        let start = [&flags.bits().to_le_bytes()[..], &[0, 0, 0, 64, login.collation], &[0; 23]].concat();
        client.write(&[&start, &client.identity(login), login.plugin.as_bytes(), &[0]].concat());
        client.finish_login(login).map(|()| client)
    }

    fn identity(&self, login: Login) -> Vec<u8> {
        let proof = proof(login.plugin.as_bytes(), &self.nonce, login.password);
        [login.user.as_bytes(), &[0, proof.len() as u8], &proof, login.database.as_bytes(), &[0]].concat()
    }

    fn finish_login(&mut self, login: Login) -> Result<(), Error> {
        loop {
            match &self.read()?[..] {
                [0, ..] => return Ok(()),
                [1, 3] => {}
                [1, 4] => self.write(&[login.password.as_bytes(), &[0]].concat()),
                b"\xFEmysql_clear_password\0" => self.write(&[login.password.as_bytes(), &[0]].concat()),
                [0xFE, rest @ ..] => {
                    let (plugin, nonce) = rest.split_at(rest.iter().position(|byte| *byte == 0).unwrap());
                    self.write(&proof(plugin, &nonce[1..21], login.password));
                }
                packet => return Err(error_in(packet)),
            }
        }
    }

    pub fn change_user(&mut self, login: Login) -> Result<(), Error> {
        let payload = [&self.identity(login)[..], &[login.collation, 0], login.plugin.as_bytes(), &[0]].concat();
        self.send(Command::COM_CHANGE_USER, &payload);
        self.finish_login(login)
    }

    /// Writes a message of any size. A failure shows at the next read.
    pub fn write(&mut self, payload: &[u8]) {
        let last = payload.len().is_multiple_of(MAX_PAYLOAD).then_some(&[][..]);
        for packet in payload.chunks(MAX_PAYLOAD).chain(last) {
            let header = packet.len() as u32 | u32::from(self.sequence) << 24;
            self.socket.write_all(&[&header.to_le_bytes(), packet].concat()).ok();
            self.sequence = self.sequence.wrapping_add(1);
        }
    }

    /// Reads a message of any size, and checks the numbers of its packets.
    pub fn read(&mut self) -> Result<Vec<u8>, Error> {
        let (mut payload, mut header) = (Vec::new(), [0; 4]);
        loop {
            self.socket.read_exact(&mut header)?;
            assert_eq!(header[3], self.sequence, "a packet is out of order");
            let (start, length) = (payload.len(), u32::from_le_bytes(header) as usize & MAX_PAYLOAD);
            payload.extend(vec![0; length]);
            self.socket.read_exact(&mut payload[start..])?;
            self.sequence = self.sequence.wrapping_add(1);
            if length < MAX_PAYLOAD {
                return Ok(payload);
            }
        }
    }

    pub fn send(&mut self, command: Command, argument: impl AsRef<[u8]>) {
        self.sequence = 0;
        self.write(&[&[command as u8], argument.as_ref()].concat());
    }

    pub fn run(&mut self, command: Command, argument: impl AsRef<[u8]>) -> Reply {
        self.send(command, argument);
        self.reply_to(command)
    }

    /// Expects the reply to the next of several commands that were sent at once.
    pub fn next_reply(&mut self) -> Reply {
        self.sequence = 1;
        self.reply_to(Command::COM_QUERY)
    }

    pub fn reply_to(&mut self, command: Command) -> Reply {
        let mut reply = Reply::default();
        reply.error = self.read_reply(command, &mut reply).err();
        reply
    }

    fn next(&mut self, reply: &mut Reply) -> Result<Vec<u8>, Error> {
        let packet = self.read()?;
        reply.packets.push(packet.clone());
        if packet[0] == 0xFF { Err(error_in(&packet)) } else { Ok(packet) }
    }

    fn read_status(&self, packet: &[u8], reply: &mut Reply) {
        let mut rest = &packet[1..];
        if packet[0] == 0xFE && !self.flags.contains(Flags::CLIENT_DEPRECATE_EOF) {
            rest = &rest[2..];
        } else {
            (reply.affected_rows, _) = (rest.read_lenenc_int().unwrap(), rest.read_lenenc_int().unwrap());
        }
        reply.status = u16::from_le_bytes([rest[0], rest[1]]);
    }

    fn read_definitions(&mut self, count: u64, reply: &mut Reply) -> Result<(), Error> {
        (0..count).try_for_each(|_| self.next(reply).map(drop))?;
        if count > 0 && !self.flags.contains(Flags::CLIENT_DEPRECATE_EOF) {
            let eof = self.next(reply)?;
            assert_eq!((eof[0], eof.len()), (0xFE, 5));
            self.read_status(&eof, reply);
            reply.early_eofs.push(reply.packets.len() - 1);
        }
        Ok(())
    }

    fn read_rows(&mut self, reply: &mut Reply) -> Result<(), Error> {
        reply.rows.clear();
        loop {
            match self.next(reply)? {
                end if end[0] == 0xFE && end.len() < MAX_PAYLOAD => break self.read_status(&end, reply),
                row => reply.rows.push(row),
            }
        }
        Ok(())
    }

    fn read_reply(&mut self, command: Command, reply: &mut Reply) -> Result<(), Error> {
        match command {
            Command::COM_STMT_FETCH | Command::COM_FIELD_LIST => return self.read_rows(reply),
            Command::COM_STATISTICS => return self.next(reply).map(drop),
            _ => {}
        }
        loop {
            let first = self.next(reply)?;
            match first[0] {
                0 if command == Command::COM_STMT_PREPARE => {
                    let count = |at: usize| u16::from_le_bytes([first[at], first[at + 1]]).into();
                    return self
                        .read_definitions(count(7), reply)
                        .and_then(|()| self.read_definitions(count(5), reply));
                }
                0 | 0xFE => self.read_status(&first, reply),
                0xFB => {
                    self.file.clone().chunks(8192).chain([&[][..]]).for_each(|piece| self.write(piece));
                    continue;
                }
                _ => {
                    reply.status = 0;
                    self.read_definitions((&first[..]).read_lenenc_int().unwrap(), reply)?;
                    let early = reply.status;
                    if early & CURSOR_EXISTS == 0 {
                        self.read_rows(reply)?;
                    }
                    // MySQL has these flags only in the first of the two EOFs, and MariaDB has them in both.
                    if early & OUT_PARAMETERS != 0 {
                        reply.status |= OUT_PARAMETERS | MORE_RESULTS;
                        reply.packets.last_mut().unwrap()[3..].copy_from_slice(&reply.status.to_le_bytes());
                    }
                }
            }
            if reply.status & MORE_RESULTS == 0 {
                return Ok(());
            }
        }
    }

    /// Returns the rows as lines, with `|` between their values.
    pub fn try_sql(&mut self, sql: &str) -> Result<String, Error> {
        self.run(Command::COM_QUERY, sql).text()
    }

    #[track_caller]
    pub fn sql(&mut self, sql: &str) -> String {
        match self.try_sql(sql) {
            Ok(rows) => rows,
            Err(error) => panic!("{sql}: {error:?}"),
        }
    }

    #[track_caller]
    pub fn error(&mut self, sql: &str) -> Error {
        self.try_sql(sql).expect_err(sql)
    }

    /// Opens a transaction that holds a backend, which a lone BEGIN does not.
    #[track_caller]
    pub fn hold_backend(&mut self) {
        self.sql("BEGIN");
        self.sql("DO 1");
    }

    pub fn prepare(&mut self, sql: &str) -> Result<u32, Error> {
        let reply = self.run(Command::COM_STMT_PREPARE, sql);
        reply.error.map_or_else(|| Ok(u32::from_le_bytes(reply.packets[0][1..5].try_into().unwrap())), Err)
    }
}

impl Reply {
    pub fn text(self) -> Result<String, Error> {
        let line = |mut row: &[u8]| {
            let mut values = Vec::new();
            while !row.is_empty() {
                let value = if row[0] == 0xFB {
                    row.split_off(..1).map(|_| b"NULL".to_vec())
                } else {
                    row.read_lenenc_str().ok()
                };
                values.push(String::from_utf8_lossy(&value.unwrap()).into_owned());
            }
            values.join("|")
        };
        self.error.map_or_else(|| Ok(self.rows.iter().map(|row| line(row)).collect::<Vec<_>>().join("\n")), Err)
    }
}
