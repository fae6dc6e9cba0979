//! What the users of the mysql client expect: the keys of a connection string, the names of Unix sockets, and its options.

use std::path::{Path, PathBuf};

use crate::{
    credentials::{
        OptionKind::{self, Choice, Number},
        Syntax,
    },
    net::Endpoint,
};

/// This is ProxySQL's port too.
pub const DEFAULT_LISTEN_PORT: u16 = 6033;

pub const MYSQL: &Syntax = &Syntax {
    schemes: &["mysql://", "mariadb://"],
    default_port: 3306,
    options: &[
        ("socket", OptionKind::Path(&[])),
        ("connect-timeout", Number(65_535, "seconds")),
        ("ssl-mode", OptionKind::Keyword(&["DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY"])),
        ("ssl-ca", OptionKind::Path(&[])),
        ("ssl-capath", OptionKind::Path(&[])),
        ("ssl-cert", OptionKind::Path(&[])),
        ("ssl-key", OptionKind::Path(&[])),
        ("server-public-key-path", OptionKind::Path(&[])),
        ("target_session_attrs", Choice(&["any", "read-write", "read-only"])),
        ("load_balance_hosts", Choice(&["disable", "random"])),
    ],
    unsupported: judge_unsupported,
};

/// Keys of the mysql client and of drivers that leasepool does not take, with the advice for each.
const UNSUPPORTED: &[(&[&str], &str)] = &[
    (&["ssl", "tls", "sslmode", "sslMode", "useSSL", "ssl-verify-server-cert"], "use `ssl-mode`"),
    (&["charset", "collation", "default-character-set", "characterEncoding"], "each client chooses its own; remove it"),
    (&["get-server-public-key", "allowPublicKeyRetrieval"], "the key is asked for when it is needed; remove it"),
    (&["ssl-crl", "ssl-crlpath"], "certificate revocation lists are not read; remove it"),
    (&["tls-version", "ssl-cipher", "tls-ciphersuites"], "TLS is always 1.2 or 1.3, with safe ciphers; remove it"),
    (&["compress", "compression-algorithms"], "backends are never compressed; remove it"),
    (&["init-command"], "use the pool's `settings`"),
];

fn judge_unsupported(name: &str, _value: &str) -> Option<Result<(), String>> {
    let (_, advice) = UNSUPPORTED.iter().find(|(names, _)| names.contains(&name))?;
    Some(Err(format!("`{name}` is not supported: {advice}")))
}

/// A socket is named by its own path, and not by a directory.
pub fn socket_path(path: &Path, _port: u16) -> PathBuf {
    path.to_owned()
}

/// Returns the words of the mysql command that runs `sql` at one of leasepool's own listeners, from the same host.
pub fn client_command(listener: &Endpoint, user: Option<&str>, database: &str, sql: &str) -> Vec<String> {
    let place = match listener {
        Endpoint::Tcp(address) if address.ip().is_unspecified() => {
            vec!["-h127.0.0.1".into(), format!("-P{}", address.port())]
        }
        Endpoint::Tcp(address) => vec![format!("-h{}", address.ip()), format!("-P{}", address.port())],
        Endpoint::Unix(path) => vec![format!("-S{}", path.display())],
    };
    let login = user.into_iter().flat_map(|user| ["-u", user, "-p"]);
    ["mysql".to_owned()].into_iter().chain(place).chain(login.chain([database, "-e", sql]).map(str::to_owned)).collect()
}
