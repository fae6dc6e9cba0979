//! Parses the first packet of a connection. This file does no I/O.

use std::borrow::Cow;

use crate::postgres::{
    backend::Replication,
    state::Values,
    wire::{Fields, MAX_NAME_BYTES, PgError, Violation, sqlstate, write},
};

/// This is PostgreSQL's own limit.
pub const MAX_PACKET_BYTES: usize = 10_000;
const NEWEST_MINOR: u16 = 2;
/// A request code of our own, far from PostgreSQL's.
const FORWARDED_CANCEL: u16 = 0x4C50;

#[derive(Debug, PartialEq, Eq)]
pub enum FirstPacket {
    Tls,
    GssEncryption,
    Cancel(Cancel),
    Startup(Box<Startup>),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Cancel {
    pub pid: i32,
    pub secret: Vec<u8>,
    /// Another replica has passed it on, so it goes no further.
    pub is_forwarded: bool,
}

pub fn forwarded_cancel(pid: i32, secret: &[u8]) -> Vec<u8> {
    let code = 1234 << 16 | u32::from(FORWARDED_CANCEL);
    [&(12 + secret.len() as u32).to_be_bytes(), &code.to_be_bytes(), &pid.to_be_bytes(), secret].concat()
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Startup {
    pub user: Vec<u8>,
    pub database: Vec<u8>,
    pub replication: Option<Replication>,
    pub settings: Values,
    /// The client says that it is pg_isready, which wants any answer and runs nothing.
    pub is_health_check: bool,
    minor: u16,
    /// Each name ends in its NUL.
    unknown_extensions: Vec<Vec<u8>>,
}

impl FirstPacket {
    /// `packet` starts after the length field.
    pub fn parse(packet: &[u8]) -> Result<Self, PgError> {
        let mut fields = Fields(packet);
        match (fields.count()?, fields.count()? as u16) {
            (1234, code @ (5678 | FORWARDED_CANCEL)) => Ok(Self::Cancel(Cancel {
                pid: fields.int()?,
                secret: fields.0.to_vec(),
                is_forwarded: code == FORWARDED_CANCEL,
            })),
            (1234, 5679) => Ok(Self::Tls),
            (1234, 5680) => Ok(Self::GssEncryption),
            (3, minor) => Startup::parse(minor, fields).map(Box::new).map(Self::Startup),
            (major, minor) => {
                let text =
                    format!("unsupported frontend protocol {major}.{minor}: server supports 3.0 to 3.{NEWEST_MINOR}");
                Err(PgError::new(sqlstate::FEATURE_NOT_SUPPORTED, text))
            }
        }
    }
}

impl Startup {
    fn parse(minor: u16, mut fields: Fields) -> Result<Self, PgError> {
        let mut startup = Self { minor, ..Self::default() };
        let mut from_options = Values::new();
        while let name @ [_, ..] = fields.text()? {
            let value = fields.text()?;
            match name {
                b"user" => startup.user = value[..value.len().min(MAX_NAME_BYTES)].to_vec(),
                b"database" => startup.database = value[..value.len().min(MAX_NAME_BYTES)].to_vec(),
                b"options" => from_options = parse_options(value)?,
                b"replication" => startup.replication = parse_replication(value)?,
                _ if name.starts_with(b"_pq_.") => startup.unknown_extensions.push([name, b"\0"].concat()),
                _ => drop(startup.settings.insert(name.to_ascii_lowercase().into(), value.into())),
            }
        }
        if !fields.0.is_empty() {
            return Err(Violation("invalid startup packet layout: expected terminator as last byte").into());
        }
        if startup.user.is_empty() {
            let text = "no PostgreSQL user name specified in startup packet";
            return Err(PgError::new(sqlstate::INVALID_AUTHORIZATION, text));
        }
        if startup.database.is_empty() {
            startup.database = startup.user.clone();
        }
        for (name, value) in from_options {
            startup.settings.entry(name).or_insert(value);
        }
        drop_inert(&mut startup.settings)?;
        startup.is_health_check = startup.raw_application_name() == b"pg_isready";
        Ok(startup)
    }

    fn raw_application_name(&self) -> &[u8] {
        self.settings.get(&b"application_name"[..]).map_or(b"", |name| name)
    }

    /// Returns the name, truncated as the server would truncate it.
    pub fn application_name(&self) -> Cow<'_, str> {
        let name = self.raw_application_name();
        String::from_utf8_lossy(&name[..name.len().min(MAX_NAME_BYTES)])
    }

    /// Protocol 3.2 allows a key that cannot be guessed.
    pub fn cancel_secret_length(&self) -> usize {
        if self.minor >= 2 { 32 } else { 4 }
    }

    /// Writes NegotiateProtocolVersion, if the client asked for more than we speak.
    pub fn negotiate(&self, out: &mut Vec<u8>) {
        if self.minor > NEWEST_MINOR || !self.unknown_extensions.is_empty() {
            let version = 3 << 16 | i32::from(self.minor.min(NEWEST_MINOR));
            let (count, names) = (self.unknown_extensions.len() as u32, self.unknown_extensions.concat());
            write::message(out, b'v', &[&version.to_be_bytes(), &count.to_be_bytes(), &names]);
        }
    }
}

fn parse_replication(value: &[u8]) -> Result<Option<Replication>, PgError> {
    if value == b"database" {
        return Ok(Some(Replication::Logical));
    }
    let is_on = parse_boolean(value).ok_or_else(|| invalid_value("replication", value))?;
    Ok(is_on.then_some(Replication::Physical))
}

/// PostgreSQL takes any unambiguous prefix of these words as a boolean.
fn parse_boolean(value: &[u8]) -> Option<bool> {
    let value = value.to_ascii_lowercase();
    let is_among = |words: [&str; 4]| words.iter().any(|word| word.as_bytes().starts_with(&value));
    let (is_true, is_false) = (is_among(["true", "yes", "on", "1"]), is_among(["false", "no", "off", "0"]));
    (is_true != is_false).then_some(is_true)
}

/// At a login the server checks these and then ignores them, while `SET` would act on them.
fn drop_inert(values: &mut Values) -> Result<(), PgError> {
    type Check = fn(&str) -> bool;
    const INERT: [(&str, Check); 4] = [
        ("seed", |value| value.trim().parse().is_ok_and(|seed: f64| seed.abs() <= 1.0)),
        ("transaction_read_only", |value| parse_boolean(value.as_bytes()).is_some()),
        ("transaction_deferrable", |value| parse_boolean(value.as_bytes()).is_some()),
        ("transaction_isolation", |value| {
            let levels = ["serializable", "repeatable read", "read committed", "read uncommitted"];
            levels.iter().any(|level| level.eq_ignore_ascii_case(value))
        }),
    ];
    for (name, is_valid) in INERT {
        let Some(value) = values.remove(name.as_bytes()) else { continue };
        if !str::from_utf8(&value).is_ok_and(is_valid) {
            return Err(invalid_value(name, &value));
        }
    }
    Ok(())
}

fn invalid_value(name: &str, value: &[u8]) -> PgError {
    let text = format!("invalid value for parameter \"{name}\": \"{}\"", String::from_utf8_lossy(value));
    PgError::new(sqlstate::INVALID_PARAMETER_VALUE, text)
}

/// Parses `-c name=value` and `--name=value`, split at spaces that no backslash escapes.
fn parse_options(options: &[u8]) -> Result<Values, PgError> {
    let (mut words, mut is_escaped) = (vec![Vec::new()], false);
    for &byte in options {
        match (std::mem::take(&mut is_escaped), byte, words.last_mut()) {
            (false, b'\\', _) => is_escaped = true,
            (false, b' ' | b'\t'..=b'\r', _) | (.., None) => words.push(Vec::new()),
            (.., Some(word)) => word.push(byte),
        }
    }
    let mut words = words.iter().map(Vec::as_slice).filter(|word| !word.is_empty());
    let mut values = Values::new();
    while let Some(word) = words.next() {
        let assignment = match word {
            b"-c" => words.next(),
            _ => word.strip_prefix(b"-c").or(word.strip_prefix(b"--")),
        };
        let split = assignment.and_then(|assignment| assignment.split_at_checked(memchr::memchr(b'=', assignment)?));
        let Some((name, [_, value @ ..])) = split else {
            let word = String::from_utf8_lossy(assignment.unwrap_or(word));
            let text = format!("invalid startup option \"{word}\": write -c name=value or --name=value");
            return Err(PgError::new(sqlstate::SYNTAX_ERROR, text));
        };
        let name = name.iter().map(|byte| if *byte == b'-' { b'_' } else { byte.to_ascii_lowercase() });
        values.insert(name.collect(), value.into());
    }
    Ok(values)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(pairs: &[&str]) -> Result<Startup, PgError> {
        let packet = [&[0, 3, 0, 0], pairs.join("\0").as_bytes(), b"\0\0"].concat();
        match FirstPacket::parse(&packet)? {
            FirstPacket::Startup(startup) => Ok(*startup),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn options_take_every_spelling_and_yield_to_plain_parameters() {
        let options = r"-c Work_Mem=1MB  -clock_timeout=2s --search-path=a,\ b\\ -c timezone=UTC";
        let startup = parse(&["user", "u", "TimeZone", "Asia/Tokyo", "options", options]).unwrap();
        let found: Vec<_> = startup.settings.iter().map(|(name, value)| [&**name, value].join(&b'=')).collect();
        assert_eq!(
            found,
            ["lock_timeout=2s", r"search_path=a, b\", "timezone=Asia/Tokyo", "work_mem=1MB"].map(str::as_bytes)
        );
        assert_eq!(startup.database, b"u");
    }

    #[test]
    fn bad_packets_get_the_servers_codes() {
        assert_eq!(parse(&["database", "d"]).unwrap_err().code, "28000");
        assert_eq!(parse(&["user", "u", "options", "-c work_mem"]).unwrap_err().code, "42601");
        assert_eq!(parse(&["user", "u", "", "x"]).unwrap_err().code, "08P01");
        assert_eq!(FirstPacket::parse(&[0, 2, 0, 0]).unwrap_err().code, "0A000");
    }
}
