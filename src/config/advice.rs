//! Advises an operator who tries to SET a config key at the console, which PgBouncer allows and leasepool does not.

use super::{Config, import};

/// PgBouncer's keys that leasepool has an equivalent for, each with the words that name that equivalent.
const EQUIVALENTS: &[(&[&str], &str)] = &[
    (&["max_client_conn"], "`max_clients` in [listen]"),
    (&["default_pool_size", "pool_size"], "the pool's `max_size`"),
    (&["max_db_client_connections"], "the pool's `max_db_clients`"),
    (&["autodb_idle_timeout"], "the pool's `remove_after`"),
    (&["min_pool_size"], "the pool's `min_size`"),
    (&["pool_mode"], "the pool's `mode`"),
    (&["query_wait_timeout"], "the pool's `acquire_timeout`"),
    (&["idle_transaction_timeout"], "the pool's `idle_in_transaction_timeout`"),
    (&["server_idle_timeout"], "the pool's `idle_timeout`"),
    (&["server_lifetime"], "the pool's `max_lifetime`"),
    (&["server_check_delay"], "the pool's `check_after`"),
    (&["server_connect_timeout"], "`connect_timeout` in the pool's `url`"),
    (&["server_tls_sslmode", "server_tls_ca_file", "server_tls_cert_file", "server_tls_key_file"], "the pool's `url`"),
    (&["client_tls_sslmode", "client_tls_ca_file", "client_tls_cert_file", "client_tls_key_file"], "`tls` in [listen]"),
    (&["client_login_timeout"], "`login_timeout` in [listen]"),
    (&["listen_addr", "listen_port", "unix_socket_dir", "unix_socket_mode"], "`address` in [listen]"),
    (&["so_reuseport"], "`reuse_port` in [listen]"),
    (&["max_user_client_connections"], "the user's `max_clients`"),
    (&["admin_users", "stats_users"], "the user's `admin`"),
    (&["auth_type", "auth_file", "auth_user", "auth_query", "auth_dbname", "auth_ldap_options"], "[users.NAME]"),
    (&["auth_hba_file", "auth_ident_file"], "[[access]]"),
    (&["log_connections", "log_disconnections"], "[audit]"),
];
/// PgBouncer's keys that are neither in the list above nor known to the import.
const OTHERS: [&str; 3] = ["cancel_wait_timeout", "query_wait_notify", "scram_iterations"];
/// Keys with these prefixes get no advice, because PostgreSQL has session settings of the same
/// names and drivers set them.
const OF_SESSIONS: [&str; 4] = ["role", "tcp_keepalives_", "tcp_user_timeout", "password_encryption"];

impl Config {
    /// Returns advice on how to change `key`, or `None` if it is not a config key of PgBouncer or leasepool.
    pub(crate) fn how_to_change(&self, key: &str) -> Option<String> {
        if OF_SESSIONS.iter().any(|start| key.starts_with(start)) {
            return None;
        }
        let in_file = |what: &str| format!("change {what} in the config file, and send RELOAD");
        let is_ours =
            |known: &str| known.strip_suffix(key).is_some_and(|table| table.is_empty() || table.ends_with('.'));
        match EQUIVALENTS.iter().find(|(keys, _)| keys.contains(&key)) {
            Some((_, ours)) => Some(in_file(ours)),
            None if self.describe().iter().any(|setting| is_ours(&setting.key)) => Some(in_file("it")),
            None => {
                (import::reasons::is_known(key) || OTHERS.contains(&key)).then(|| import::reasons::for_key(key).into())
            }
        }
    }
}
