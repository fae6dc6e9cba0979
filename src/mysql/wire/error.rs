//! ERR packets, and the error number for each of leasepool's own errors.

use std::fmt;

use super::{Fields, Violation, marker, write_packet};
use crate::{
    frontend::{ClientError, ClientErrorKind},
    pool::{BorrowError, BorrowErrorKind},
};

/// An error number and its SQLSTATE.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Code(pub u16, [u8; 5]);

/// The names are the server's, without `ER_`.
pub mod code {
    use super::Code;

    pub const CON_COUNT: Code = Code(1040, *b"08004");
    pub const HANDSHAKE: Code = Code(1043, *b"08S01");
    pub const ACCESS_DENIED: Code = Code(1045, *b"28000");
    pub const UNKNOWN_COM: Code = Code(1047, *b"08S01");
    pub const BAD_DB: Code = Code(1049, *b"42000");
    pub const SERVER_SHUTDOWN: Code = Code(1053, *b"08S01");
    pub const PARSE: Code = Code(1064, *b"42000");
    pub const NO_SUCH_THREAD: Code = Code(1094, *b"HY000");
    pub const KILL_DENIED: Code = Code(1095, *b"HY000");
    pub const UNKNOWN: Code = Code(1105, *b"HY000");
    pub const NOT_ALLOWED_COMMAND: Code = Code(1148, *b"42000");
    pub const NET_PACKETS_OUT_OF_ORDER: Code = Code(1156, *b"08S01");
    pub const NET_READ: Code = Code(1158, *b"08S01");
    pub const NET_READ_INTERRUPTED: Code = Code(1159, *b"08S01");
    pub const WRONG_ARGUMENTS: Code = Code(1210, *b"HY000");
    pub const SPECIFIC_ACCESS_DENIED: Code = Code(1227, *b"42000");
    pub const NOT_SUPPORTED_YET: Code = Code(1235, *b"42000");
    pub const UNKNOWN_STMT_HANDLER: Code = Code(1243, *b"HY000");
    pub const READ_ONLY_TRANSACTION: Code = Code(1792, *b"25006");
    pub const QUERY_INTERRUPTED: Code = Code(1317, *b"70100");
    pub const STMT_HAS_NO_OPEN_CURSOR: Code = Code(1421, *b"HY000");
    pub const SECURE_TRANSPORT_REQUIRED: Code = Code(3159, *b"HY000");
    pub const CLIENT_INTERACTION_TIMEOUT: Code = Code(4031, *b"HY000");
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MyError {
    pub code: Code,
    pub text: String,
}

impl Code {
    pub fn with(self, text: impl fmt::Display) -> MyError {
        MyError { code: self, text: text.to_string() }
    }
}

impl MyError {
    /// An error that comes in place of a greeting has no SQLSTATE.
    pub fn parse(payload: &[u8]) -> Result<Self, Violation> {
        let mut fields = Fields(payload);
        let number = fields.u8().and_then(|_| fields.u16())?;
        let (state, text) = match fields.0.strip_prefix(b"#").and_then(<[u8]>::split_first_chunk) {
            Some((state, text)) => (*state, text),
            None => (code::UNKNOWN.1, fields.0),
        };
        Ok(Code(number, state).with(String::from_utf8_lossy(text)))
    }

    pub fn write(&self, out: &mut Vec<u8>, sequence: &mut u8) {
        let Code(number, state) = self.code;
        let parts = [&[marker::ERR][..], &number.to_le_bytes(), b"#", &state, self.text.as_bytes()];
        write_packet(out, sequence, |out| out.extend(parts.concat()));
    }

    pub fn write_in_place_of_greeting(&self, out: &mut Vec<u8>) {
        let parts = [&[marker::ERR][..], &self.code.0.to_le_bytes(), self.text.as_bytes()];
        write_packet(out, &mut 0, |out| out.extend(parts.concat()));
    }
}

impl fmt::Display for MyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (error {})", self.text, self.code.0)
    }
}

impl From<ClientError> for MyError {
    fn from(ClientError { kind, text }: ClientError) -> Self {
        use ClientErrorKind::*;
        let code = match kind {
            TooManyClients => code::CON_COUNT,
            Unavailable | Terminated => code::SERVER_SHUTDOWN,
            TlsRequired => code::SECURE_TRANSPORT_REQUIRED,
            WrongPassword => code::ACCESS_DENIED,
            UnknownDatabase => code::BAD_DB,
            Forbidden => code::SPECIFIC_ACCESS_DENIED,
            Timeout => code::NET_READ_INTERRUPTED,
            Syntax => code::PARSE,
            UnknownClient => code::NO_SUCH_THREAD,
            BadConfig | ReadOnlySetting | Incomplete => code::UNKNOWN,
        };
        Self { code, text }
    }
}

impl From<&BorrowError> for MyError {
    fn from(error: &BorrowError) -> Self {
        let code = match error.kind {
            BorrowErrorKind::Stopping => code::SERVER_SHUTDOWN,
            BorrowErrorKind::NoDatabase => code::BAD_DB,
            BorrowErrorKind::LoginRefused => code::ACCESS_DENIED,
            BorrowErrorKind::QueueFull | BorrowErrorKind::TimedOut | BorrowErrorKind::Unreachable => code::CON_COUNT,
        };
        code.with(error)
    }
}
