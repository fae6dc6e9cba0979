//! A client that sends exactly the bytes that it is given.

use std::{
    collections::BTreeMap,
    fmt,
    io::{BufReader, Read, Write},
    net::TcpStream,
};

use postgres_protocol::authentication::{
    md5_hash,
    sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256},
};

use super::WAIT_TIMEOUT;

pub const SYNC: &[u8] = b"S\0\0\0\x04";
pub const FLUSH: &[u8] = b"H\0\0\0\x04";
pub const TERMINATE: &[u8] = b"X\0\0\0\x04";
pub const COPY_DONE: &[u8] = b"c\0\0\0\x04";

pub fn message(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    [&[tag], &packet(parts)[..]].concat()
}

/// A message with no tag, as at the start of a connection.
pub fn packet(parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    [&(body.len() as u32 + 4).to_be_bytes(), &body[..]].concat()
}

pub fn startup(minor: u16, parameters: &[(&str, &str)]) -> Vec<u8> {
    let pairs: String = parameters.iter().map(|(name, value)| format!("{name}\0{value}\0")).collect();
    packet(&[&[0, 3], &minor.to_be_bytes(), pairs.as_bytes(), b"\0"])
}

pub fn query(sql: impl AsRef<[u8]>) -> Vec<u8> {
    message(b'Q', &[sql.as_ref(), b"\0"])
}

pub fn parse(name: &str, sql: impl AsRef<[u8]>) -> Vec<u8> {
    parse_typed(name, sql, &[])
}

pub fn parse_typed(name: &str, sql: impl AsRef<[u8]>, types: &[u32]) -> Vec<u8> {
    let oids: Vec<u8> = types.iter().flat_map(|oid| oid.to_be_bytes()).collect();
    message(b'P', &[name.as_bytes(), b"\0", sql.as_ref(), b"\0", &(types.len() as u16).to_be_bytes(), &oids])
}

pub fn bind(portal: &str, name: &str, values: &[&str]) -> Vec<u8> {
    let encoded = values.iter().map(|value| [&(value.len() as u32).to_be_bytes(), value.as_bytes()].concat());
    let encoded = encoded.collect::<Vec<_>>().concat();
    message(
        b'B',
        &[format!("{portal}\0{name}\0\0\0").as_bytes(), &(values.len() as u16).to_be_bytes(), &encoded, &[0, 0]],
    )
}

pub fn execute(portal: &str, rows: u32) -> Vec<u8> {
    message(b'E', &[portal.as_bytes(), b"\0", &rows.to_be_bytes()])
}

/// Encodes a Bind and an Execute.
pub fn call(name: &str, values: &[&str]) -> Vec<u8> {
    [bind("", name, values), execute("", 0)].concat()
}

/// Encodes a Parse, a Bind and an Execute of the unnamed statement.
pub fn extended(sql: &str, values: &[&str]) -> Vec<u8> {
    [parse("", sql), call("", values)].concat()
}

pub fn describe(kind: char, name: &str) -> Vec<u8> {
    message(b'D', &[format!("{kind}{name}\0").as_bytes()])
}

pub fn close(kind: char, name: &str) -> Vec<u8> {
    message(b'C', &[format!("{kind}{name}\0").as_bytes()])
}

pub fn copy_data(data: &str) -> Vec<u8> {
    message(b'd', &[data.as_bytes()])
}

/// A message from the server. The tag is zero once the connection has closed.
#[derive(Clone)]
pub struct Reply {
    pub tag: u8,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn field(&self, kind: char) -> String {
        let text = String::from_utf8_lossy(&self.body);
        text.split('\0').find_map(|field| field.strip_prefix(kind)).unwrap_or_default().to_owned()
    }

    #[track_caller]
    pub fn assert_error(&self, severity: &str, code: &str, words: &str) {
        let is_expected = self.tag == b'E'
            && self.field('V') == severity
            && self.field('C') == code
            && self.field('M').contains(words);
        assert!(is_expected, "expected {severity} {code} with \"{words}\", and got {self:?}");
    }

    /// The names and type OIDs of a RowDescription.
    pub fn columns(&self) -> Vec<(String, u32)> {
        let (mut rest, mut columns) = (&self.body[2..], Vec::new());
        while let Some(end) = rest.iter().position(|byte| *byte == 0) {
            columns.push((
                rest[..end].escape_ascii().to_string(),
                u32::from_be_bytes(rest[end + 7..end + 11].try_into().unwrap()),
            ));
            rest = &rest[end + 19..];
        }
        columns
    }

    /// Describes the reply, leaving out what may differ between two correct servers.
    pub fn summary(&self) -> String {
        let tag = char::from(self.tag);
        match self.tag {
            b'E' | b'N' => format!("{tag} {} {} {}", self.field('V'), self.field('C'), self.field('M')),
            b'A' => format!("A {}", self.body[4..].escape_ascii()),
            b'T' => {
                let (mut rest, mut columns) = (&self.body[2..], String::from("T"));
                while let Some(end) = rest.iter().position(|byte| *byte == 0) {
                    columns += &format!(" {}:{:?}", rest[..end].escape_ascii(), &rest[end + 7..end + 19]);
                    rest = &rest[end + 19..];
                }
                columns
            }
            _ if self.body.len() > 300 => {
                format!("{tag} {:?}", aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &self.body))
            }
            _ => format!("{tag} {}", self.body.escape_ascii()),
        }
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.summary())
    }
}

#[derive(Debug)]
pub struct Client {
    pub socket: BufReader<TcpStream>,
    port: u16,
    pub key: Vec<u8>,
    pub parameters: BTreeMap<String, String>,
    /// The name that an MD5 login is salted with.
    user: String,
    /// The summary of every reply since login.
    pub transcript: Vec<String>,
}

impl Client {
    pub fn open(port: u16) -> std::io::Result<Self> {
        let socket = TcpStream::connect(("127.0.0.1", port))?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(WAIT_TIMEOUT))?;
        Ok(Self {
            socket: BufReader::new(socket),
            port,
            key: Vec::new(),
            parameters: BTreeMap::new(),
            user: String::new(),
            transcript: Vec::new(),
        })
    }

    pub fn try_connect(port: u16, parameters: &[(&str, &str)], password: &str) -> Result<Self, Reply> {
        let mut client = Self::open(port).map_err(|_| Reply { tag: 0, body: Vec::new() })?;
        client.user.extend(parameters.iter().find(|(name, _)| *name == "user").map(|(_, user)| *user));
        client.send(&[&startup(0, parameters)]);
        client.log_in(password)?;
        client.transcript.clear();
        Ok(client)
    }

    pub fn log_in(&mut self, password: &str) -> Result<(), Reply> {
        let mut scram = ScramSha256::new(password.as_bytes(), ChannelBinding::unsupported());
        loop {
            let reply = self.receive();
            match (reply.tag, &reply.body[..]) {
                (b'R', [0, 0, 0, 10, ..]) => {
                    let length = (scram.message().len() as u32).to_be_bytes();
                    self.send(&[&message(b'p', &[SCRAM_SHA_256.as_bytes(), b"\0", &length, scram.message()])]);
                }
                (b'R', [0, 0, 0, 11, challenge @ ..]) => {
                    scram.update(challenge).unwrap();
                    self.send(&[&message(b'p', &[scram.message()])]);
                }
                (b'R', [0, 0, 0, 12, proof @ ..]) => scram.finish(proof).unwrap(),
                (b'R', [0, 0, 0, 3]) => self.send(&[&message(b'p', &[password.as_bytes(), b"\0"])]),
                (b'R', &[0, 0, 0, 5, a, b, c, d]) => {
                    let answer = md5_hash(self.user.as_bytes(), password.as_bytes(), [a, b, c, d]);
                    self.send(&[&message(b'p', &[answer.as_bytes(), b"\0"])]);
                }
                (b'K', key) => self.key = key.to_vec(),
                (b'Z', _) => return Ok(()),
                (b'E' | 0, _) => return Err(reply),
                _ => {}
            }
        }
    }

    /// A write that fails shows as the end of the connection at the next read.
    pub fn send(&mut self, messages: &[&[u8]]) {
        self.socket.get_mut().write_all(&messages.concat()).ok();
    }

    #[track_caller]
    pub fn receive(&mut self) -> Reply {
        loop {
            let mut header = [0; 5];
            if let Err(error) = self.socket.read_exact(&mut header) {
                let recent = &self.transcript[self.transcript.len().saturating_sub(10)..];
                assert_ne!(error.kind(), std::io::ErrorKind::WouldBlock, "no reply came after {recent:#?}");
                return Reply { tag: 0, body: Vec::new() };
            }
            let mut body = vec![0; u32::from_be_bytes(header[1..].try_into().unwrap()) as usize - 4];
            self.socket.read_exact(&mut body).unwrap();
            let reply = Reply { tag: header[0], body };
            if reply.tag != b'S' {
                self.transcript.push(reply.summary());
                return reply;
            }
            let text = String::from_utf8_lossy(&reply.body);
            let (name, value) =
                text.trim_end_matches('\0').split_once('\0').unwrap_or((text.trim_end_matches('\0'), ""));
            self.parameters.insert(name.to_owned(), value.to_owned());
        }
    }

    /// The replies up to one with this tag, or up to the end of the connection.
    #[track_caller]
    pub fn until(&mut self, tag: u8) -> Vec<Reply> {
        let mut replies = vec![self.receive()];
        while ![tag, 0].contains(&replies[replies.len() - 1].tag) {
            replies.push(self.receive());
        }
        replies
    }

    #[track_caller]
    pub fn sql(&mut self, sql: impl AsRef<[u8]>) -> Vec<Reply> {
        self.send(&[&query(sql)]);
        self.until(b'Z')
    }

    /// Sends the messages and a Sync, and returns the replies.
    #[track_caller]
    pub fn batch(&mut self, messages: &[&[u8]]) -> Vec<Reply> {
        self.send(&[messages, &[SYNC]].concat());
        self.until(b'Z')
    }

    pub fn try_value(&mut self, sql: &str) -> Result<String, Reply> {
        first_column(self.sql(sql))
    }

    /// Returns the first column, with a line for each row.
    #[track_caller]
    pub fn value(&mut self, sql: &str) -> String {
        match self.try_value(sql) {
            Ok(value) => value,
            Err(error) => panic!("{sql}: {error:?}"),
        }
    }

    /// Opens a transaction that holds a backend, which a lone BEGIN does not.
    #[track_caller]
    pub fn hold_backend(&mut self) {
        self.value("BEGIN; SELECT 1");
    }

    /// Returns each row as a map from column name to value. NULL becomes an empty string.
    #[track_caller]
    pub fn rows(&mut self, sql: &str) -> Vec<BTreeMap<String, String>> {
        let replies = self.sql(sql);
        assert_eq!(replies[0].tag, b'T', "{sql}: {replies:?}");
        let columns = replies[0].columns();
        let row = |reply: &Reply| {
            let mut rest = &reply.body[2..];
            let cells = columns.iter().map(|(name, _)| {
                let length = i32::from_be_bytes(rest.split_off(..4).unwrap().try_into().unwrap()).max(0);
                (name.clone(), String::from_utf8_lossy(rest.split_off(..length as usize).unwrap()).into_owned())
            });
            cells.collect()
        };
        replies.iter().filter(|reply| reply.tag == b'D').map(row).collect()
    }

    #[track_caller]
    pub fn error(&mut self, sql: &str) -> Reply {
        self.try_value(sql).expect_err(sql)
    }

    /// Sends a cancel request, and returns once the server has closed the connection that carried it.
    pub fn cancel(&self) {
        let mut cancel_connection = Self::open(self.port).unwrap();
        cancel_connection.send(&[&packet(&[&80_877_102u32.to_be_bytes(), &self.key])]);
        assert_eq!(cancel_connection.receive().tag, 0);
    }

    /// Returns once the server has closed the connection.
    pub fn quit(mut self) -> Vec<String> {
        self.send(&[TERMINATE]);
        self.until(0);
        self.transcript
    }
}

pub fn first_column(replies: Vec<Reply>) -> Result<String, Reply> {
    if let Some(failure) = replies.iter().find(|reply| matches!(reply.tag, b'E' | 0)) {
        return Err(failure.clone());
    }
    let rows = replies.iter().filter(|reply| reply.tag == b'D').map(|row| {
        let length = i32::from_be_bytes(row.body[2..6].try_into().unwrap()).max(0) as usize;
        String::from_utf8_lossy(&row.body[6..6 + length]).into_owned()
    });
    Ok(rows.collect::<Vec<_>>().join("\n"))
}
