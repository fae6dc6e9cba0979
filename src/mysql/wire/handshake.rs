//! The packets of a login, which leasepool both reads and writes, since it is a server and a client.

use super::{Capabilities, Fields, Status, Violation, command, write_counted};

pub const CLEAR_PASSWORD: &[u8] = b"mysql_clear_password";
pub const NATIVE_PASSWORD: &[u8] = b"mysql_native_password";
pub const CACHING_SHA2: &[u8] = b"caching_sha2_password";
/// The messages of `caching_sha2_password` after its first proof.
pub const REQUEST_PUBLIC_KEY: u8 = 2;
pub const FAST_AUTH_SUCCESS: u8 = 3;
pub const PERFORM_FULL_AUTH: u8 = 4;

pub const NONCE_BYTES: usize = 20;
/// A request for TLS is a response that ends before the user's name.
pub const TLS_REQUEST_BYTES: usize = 32;
const PROTOCOL_VERSION: u8 = 10;
const MAX_PACKET_BYTES: u32 = 1 << 30;

/// The packet with which a server opens a connection.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Greeting {
    pub version: String,
    pub connection_id: u32,
    pub nonce: [u8; NONCE_BYTES],
    pub capabilities: Capabilities,
    pub collation: u8,
    pub status: Status,
    pub plugin: Vec<u8>,
}

/// Who a client says that it is, in its answer to the greeting or in COM_CHANGE_USER.
#[derive(Clone, PartialEq, Eq)]
pub struct Response {
    pub capabilities: Capabilities,
    pub collation: u16,
    pub user: Vec<u8>,
    pub proof: Vec<u8>,
    /// Empty if the client names none.
    pub database: Vec<u8>,
    pub plugin: Vec<u8>,
    pub program: String,
}

impl Greeting {
    pub fn parse(payload: &[u8]) -> Result<Self, Violation> {
        let mut fields = Fields(payload);
        if fields.u8()? != PROTOCOL_VERSION {
            return Err(Violation("the server does not speak the MySQL protocol"));
        }
        let version = String::from_utf8_lossy(fields.terminated()).into_owned();
        let (connection_id, first_part, _) = (fields.u32()?, fields.bytes(8)?, fields.u8()?);
        let (low, collation, status, high) = (fields.u16()?, fields.u8()?, fields.u16()?, fields.u16()?);
        let (nonce_length, _) = (usize::from(fields.u8()?), fields.bytes(10)?);
        let nonce = [first_part, fields.bytes(nonce_length.saturating_sub(8).max(13))?].concat();
        Ok(Self {
            version,
            connection_id,
            nonce: *nonce.first_chunk().ok_or(Violation("the nonce is too short"))?,
            capabilities: Capabilities::from_bits_truncate(u32::from(high) << 16 | u32::from(low)),
            collation,
            status: Status::from_bits_retain(status),
            plugin: fields.terminated().to_vec(),
        })
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        let (flags, (first_part, second_part)) = (self.capabilities.bits().to_le_bytes(), self.nonce.split_at(8));
        out.extend([&[PROTOCOL_VERSION], self.version.as_bytes(), &[0], &self.connection_id.to_le_bytes()].concat());
        out.extend([first_part, &[0], &flags[..2], &[self.collation], &self.status.bits().to_le_bytes()].concat());
        out.extend([&flags[2..], &[NONCE_BYTES as u8 + 1], &[0; 10], second_part, &[0], &self.plugin, &[0]].concat());
    }
}

impl Response {
    pub fn asks_for_tls(payload: &[u8]) -> bool {
        let flags = Fields(payload).u32().map(Capabilities::from_bits_truncate);
        payload.len() == TLS_REQUEST_BYTES && flags.is_ok_and(|flags| flags.contains(Capabilities::CLIENT_SSL))
    }

    /// Clients claim flags that were not `offered`, and those are dropped.
    pub fn parse(payload: &[u8], offered: Capabilities) -> Result<Self, Violation> {
        let mut fields = Fields(payload);
        let capabilities = Capabilities::from_bits_truncate(fields.u32()?) & offered;
        if !capabilities.contains(Capabilities::CLIENT_PROTOCOL_41) {
            return Err(Violation("the client does not speak the protocol of MySQL 4.1 and later"));
        }
        let (_, collation, _) = (fields.u32()?, fields.u8()?, fields.bytes(23)?);
        let user = fields.terminated().to_vec();
        let proof = match capabilities.contains(Capabilities::CLIENT_PLUGIN_AUTH_LENENC_CLIENT_DATA) {
            true => fields.counted()?,
            false => fields.u8().and_then(|count| fields.bytes(count.into()))?,
        };
        let database =
            if capabilities.contains(Capabilities::CLIENT_CONNECT_WITH_DB) { fields.terminated() } else { &[] };
        Ok(Self::ending_with(fields, capabilities, collation.into(), user, proof, database))
    }

    /// Reads what follows the command byte. A client that names no collation keeps the one that it had.
    pub fn parse_change_user(payload: &[u8], capabilities: Capabilities, collation: u16) -> Result<Self, Violation> {
        let mut fields = Fields(payload);
        let user = fields.terminated().to_vec();
        let proof = fields.u8().and_then(|count| fields.bytes(count.into()))?;
        let (database, collation) = (fields.terminated(), fields.u16().unwrap_or(collation));
        Ok(Self::ending_with(fields, capabilities, collation, user, proof, database))
    }

    fn ending_with(
        mut fields: Fields,
        capabilities: Capabilities,
        collation: u16,
        user: Vec<u8>,
        proof: &[u8],
        database: &[u8],
    ) -> Self {
        let plugin = if capabilities.contains(Capabilities::CLIENT_PLUGIN_AUTH) { fields.terminated() } else { &[] };
        let plugin = if plugin.is_empty() { NATIVE_PASSWORD } else { plugin }.to_vec();
        let mut attributes = Fields(fields.counted().unwrap_or_default());
        let pairs: Vec<_> =
            std::iter::from_fn(|| Some((attributes.counted().ok()?, attributes.counted().ok()?))).collect();
        let value_of = |wanted: &[u8]| pairs.iter().find(|(name, _)| *name == wanted).map(|(_, value)| *value);
        let program = value_of(b"program_name").or_else(|| value_of(b"_client_name")).unwrap_or_default();
        let program = String::from_utf8_lossy(&program[..program.len().min(64)]).into_owned();
        Self { capabilities, collation, user, proof: proof.to_vec(), database: database.to_vec(), plugin, program }
    }

    pub fn write_tls_request(&self, out: &mut Vec<u8>) {
        let (flags, limit) = (self.capabilities.bits().to_le_bytes(), MAX_PACKET_BYTES.to_le_bytes());
        out.extend([&flags[..], &limit, &[self.collation as u8], &[0; 23]].concat());
    }

    /// A backend chooses its database later, once its role is active.
    pub fn write(&self, out: &mut Vec<u8>) {
        self.write_tls_request(out);
        out.extend([&self.user[..], &[0]].concat());
        write_counted(out, &self.proof);
        self.write_ending(out);
    }

    pub fn write_change_user(&self, out: &mut Vec<u8>) {
        out.extend([&[command::CHANGE_USER], &self.user[..], &[0, self.proof.len() as u8], &self.proof].concat());
        out.extend([&[0][..], &self.collation.to_le_bytes()].concat());
        self.write_ending(out);
    }

    fn write_ending(&self, out: &mut Vec<u8>) {
        out.extend([&self.plugin[..], &[0]].concat());
        let mut attributes = Vec::new();
        [b"program_name", self.program.as_bytes()].iter().for_each(|text| write_counted(&mut attributes, text));
        write_counted(out, &attributes);
    }
}
