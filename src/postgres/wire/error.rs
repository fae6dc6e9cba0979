//! Writes leasepool's own errors, and reads or amends the server's.

use std::fmt;

use pgwire::{
    error::ErrorInfo,
    messages::response::{ErrorResponse, NoticeResponse},
};

use super::{Fields, Violation, write};
use crate::frontend::{ClientError, ClientErrorKind};

pub mod sqlstate {
    pub const WARNING: &str = "01000";
    pub const CONNECTION_FAILURE: &str = "08006";
    pub const PROTOCOL_VIOLATION: &str = "08P01";
    pub const FEATURE_NOT_SUPPORTED: &str = "0A000";
    pub const INVALID_PARAMETER_VALUE: &str = "22023";
    pub const READ_ONLY_TRANSACTION: &str = "25006";
    pub const IN_FAILED_TRANSACTION: &str = "25P02";
    pub const IDLE_IN_TRANSACTION_TIMEOUT: &str = "25P03";
    pub const UNKNOWN_STATEMENT: &str = "26000";
    pub const INVALID_AUTHORIZATION: &str = "28000";
    pub const UNKNOWN_PORTAL: &str = "34000";
    pub const SERIALIZATION_FAILURE: &str = "40001";
    pub const INSUFFICIENT_PRIVILEGE: &str = "42501";
    pub const SYNTAX_ERROR: &str = "42601";
    pub const TOO_MANY_CONNECTIONS: &str = "53300";
    pub const LIMIT_EXCEEDED: &str = "54000";
    pub const NOT_IN_PREREQUISITE_STATE: &str = "55000";
    pub const QUERY_CANCELED: &str = "57014";
    pub const ADMIN_SHUTDOWN: &str = "57P01";
    pub const IDLE_SESSION_TIMEOUT: &str = "57P05";
}

/// An error that leasepool sends to a client, or that it has read from the server.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text} (SQLSTATE {code})")]
pub struct PgError {
    pub code: String,
    pub text: String,
}

impl PgError {
    pub fn new(code: &str, text: impl fmt::Display) -> Self {
        Self { code: code.to_owned(), text: text.to_string() }
    }

    pub fn from_server(body: &[u8]) -> Self {
        let field = |kind| error_field(body, kind).map(String::from_utf8_lossy);
        Self::new(&field(b'C').unwrap_or("XX000".into()), field(b'M').unwrap_or("an error with no message".into()))
    }

    pub fn write_error(&self, out: &mut Vec<u8>) {
        write::encode(out, ErrorResponse::from(self.info("ERROR")));
    }

    pub fn write_fatal(&self, out: &mut Vec<u8>) {
        write::encode(out, ErrorResponse::from(self.info("FATAL")));
    }

    pub fn write_warning(&self, out: &mut Vec<u8>) {
        write::encode(out, NoticeResponse::from(self.info("WARNING")));
    }

    pub fn write_notice(&self, out: &mut Vec<u8>) {
        write::encode(out, NoticeResponse::from(self.info("NOTICE")));
    }

    fn info(&self, severity: &str) -> ErrorInfo {
        let mut info = ErrorInfo::new(severity.to_owned(), self.code.clone(), self.text.replace('\0', " "));
        info.severity_nonlocalized = Some(severity.to_owned());
        info
    }
}

impl From<ClientError> for PgError {
    fn from(ClientError { kind, mut text }: ClientError) -> Self {
        if kind == ClientErrorKind::TlsRequired {
            text += "; connect with sslmode=require or stronger";
        }
        let code = match kind {
            ClientErrorKind::TooManyClients => sqlstate::TOO_MANY_CONNECTIONS,
            ClientErrorKind::Unavailable => "57P03",
            ClientErrorKind::TlsRequired => sqlstate::INVALID_AUTHORIZATION,
            ClientErrorKind::WrongPassword => "28P01",
            ClientErrorKind::UnknownDatabase => "3D000",
            ClientErrorKind::Forbidden => sqlstate::INSUFFICIENT_PRIVILEGE,
            ClientErrorKind::Timeout => sqlstate::QUERY_CANCELED,
            ClientErrorKind::Terminated => sqlstate::ADMIN_SHUTDOWN,
            ClientErrorKind::Syntax => sqlstate::SYNTAX_ERROR,
            ClientErrorKind::UnknownClient => "42704",
            ClientErrorKind::BadConfig => "F0000",
            ClientErrorKind::ReadOnlySetting => "55P02",
            ClientErrorKind::Incomplete => sqlstate::NOT_IN_PREREQUISITE_STATE,
        };
        Self::new(code, text)
    }
}

impl From<Violation> for PgError {
    fn from(violation: Violation) -> Self {
        Self::new(sqlstate::PROTOCOL_VIOLATION, violation)
    }
}

impl From<std::io::Error> for PgError {
    fn from(error: std::io::Error) -> Self {
        let is_garbled = error.kind() == std::io::ErrorKind::InvalidData;
        Self::new(if is_garbled { sqlstate::PROTOCOL_VIOLATION } else { sqlstate::CONNECTION_FAILURE }, error)
    }
}

fn fields(body: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    let mut rest = Fields(body);
    std::iter::from_fn(move || rest.text().ok()?.split_first().map(|(kind, text)| (*kind, text)))
}

pub fn error_field(body: &[u8], kind: u8) -> Option<&[u8]> {
    fields(body).find(|(found, _)| *found == kind).map(|(_, text)| text)
}

/// Writes the server's error with some fields replaced or added.
pub fn rewrite_error(out: &mut Vec<u8>, body: &[u8], changes: &[(u8, &[u8])]) {
    let kept = fields(body).filter(|(kind, _)| changes.iter().all(|(changed, _)| changed != kind));
    let mut rewritten = Vec::new();
    for (kind, text) in kept.chain(changes.iter().copied()) {
        rewritten.extend([&[kind], text, b"\0"].concat());
    }
    write::message(out, b'E', &[&rewritten, b"\0"]);
}
