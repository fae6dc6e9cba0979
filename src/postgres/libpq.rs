//! What libpq's users expect: the keys of its connection strings, the names of its Unix sockets, and psql's options.

use std::path::{Path, PathBuf};

use crate::{
    credentials::{
        OptionKind::{self, Choice, Number, Sensitive, Text},
        Syntax,
    },
    net::Endpoint,
};

pub const ALPN: &[u8] = b"postgresql";
/// This is PgBouncer's port too.
pub const DEFAULT_LISTEN_PORT: u16 = 6432;
pub const SSL_MODES: &[&str] = &["disable", "allow", "prefer", "require", "verify-ca", "verify-full"];

/// Each number's maximum is the most that Linux takes.
pub const LIBPQ: &Syntax = &Syntax {
    schemes: &["postgres://", "postgresql://"],
    default_port: 5432,
    options: &[
        ("application_name", Text),
        // A custom setting in it may hold a key.
        ("options", Sensitive),
        ("connect_timeout", Number(65_535, "seconds")),
        ("sslmode", Choice(SSL_MODES)),
        ("sslrootcert", OptionKind::Path(&["system"])),
        ("sslcert", OptionKind::Path(&[])),
        ("sslkey", OptionKind::Path(&[])),
        ("sslsni", Choice(&["0", "1"])),
        ("channel_binding", Choice(&["disable", "prefer", "require"])),
        ("target_session_attrs", Choice(&["any", "read-write", "read-only", "primary", "standby", "prefer-standby"])),
        ("load_balance_hosts", Choice(&["disable", "random"])),
        ("keepalives", Choice(&["0", "1"])),
        ("keepalives_idle", Number(32_767, "seconds")),
        ("keepalives_interval", Number(32_767, "seconds")),
        ("keepalives_count", Number(127, "probes")),
        ("tcp_user_timeout", Number(i32::MAX as u32, "milliseconds")),
    ],
    unsupported: judge_unsupported,
};

/// The keys that leasepool does not support. Each row has the keys, the values that ask for nothing more than leasepool
/// does anyway, and the advice for any other value.
const UNSUPPORTED: &[(&[&str], &[&str], &str)] = &[
    (&["hostaddr"], &[], "give the address as `host`"),
    (&["gssencmode"], &["disable", "prefer"], "GSSAPI encryption is never used; use `sslmode`"),
    (&["sslnegotiation"], &["postgres"], "TLS always starts with an SSLRequest; remove it"),
    (&["client_encoding"], &[], "each client chooses its own; put a default in the pool's `settings`"),
    (&["require_auth"], &[], "`channel_binding=require` allows only SCRAM over TLS"),
    (&["fallback_application_name"], &[], "use `application_name`"),
    (&["passfile", "service", "servicefile"], &[], "use the pool's `credentials` with source = \"file\""),
    (&["requiressl"], &[], "use `sslmode=require`"),
    (&["sslpassword"], &[], "give `sslkey` a key that is not encrypted"),
    (&["sslcrl", "sslcrldir"], &[], "certificate revocation lists are not read; remove it"),
    (&["ssl_min_protocol_version", "ssl_max_protocol_version"], &[], "TLS is always 1.2 or 1.3; remove it"),
    (&["replication"], &[], "a client asks for replication in its own connection string"),
    (&["krbsrvname", "gsslib", "gssdelegation"], &[], "GSSAPI is never used; remove it"),
    (
        &["oauth_issuer", "oauth_client_id", "oauth_client_secret", "oauth_scope"],
        &[],
        "give a password or a certificate",
    ),
    (&["scram_client_key", "scram_server_key"], &[], "give `password`"),
    (&["sslcertmode", "sslcompression", "sslkeylogfile", "requirepeer"], &[], "remove it"),
    (&["min_protocol_version", "max_protocol_version"], &[], "backends always speak 3.0; remove it"),
];

/// Returns `None` if `name` is not in the list. So an error can only quote a key of ours, and never a password.
fn judge_unsupported(name: &str, value: &str) -> Option<Result<(), String>> {
    let (_, harmless, advice) = UNSUPPORTED.iter().find(|(names, ..)| names.contains(&name))?;
    Some(if harmless.contains(&value) { Ok(()) } else { Err(format!("libpq's `{name}` is not supported: {advice}")) })
}

/// A path that is a socket's own already stays as it is.
pub fn socket_path(directory: &Path, port: u16) -> PathBuf {
    let is_socket = directory.file_stem().is_some_and(|stem| stem == ".s.PGSQL");
    if is_socket { directory.to_owned() } else { directory.join(format!(".s.PGSQL.{port}")) }
}

/// Returns the words of the psql command that runs `sql` at one of leasepool's own listeners, from the same host.
pub fn psql_command(listener: &Endpoint, user: Option<&str>, database: &str, sql: &str) -> Vec<String> {
    let (host, port) = match listener {
        Endpoint::Tcp(address) if address.ip().is_unspecified() => ("localhost".to_owned(), address.port().to_string()),
        Endpoint::Tcp(address) => (address.ip().to_string(), address.port().to_string()),
        Endpoint::Unix(path) => {
            let [directory, port] = [path.parent().map(Path::as_os_str), path.extension()];
            (directory.unwrap_or_default().display().to_string(), port.unwrap_or_default().display().to_string())
        }
    };
    let login = user.into_iter().flat_map(|user| ["-U", user]);
    ["psql", "-h", &host, "-p", &port]
        .into_iter()
        .chain(login)
        .chain(["-d", database, "-c", sql])
        .map(str::to_owned)
        .collect()
}
