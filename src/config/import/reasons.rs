//! Explains why a PgBouncer key has no equivalent, and what to do instead.

/// Each reason applies to the keys that start with one of its prefixes. The first match wins.
const REASONS: &[(&[&str], &str)] = &[
    (&["auth_hba_file", "auth_ident_file", "auth_ldap"], "unused with this auth_type"),
    (&["logfile", "syslog", "log_", "verbose"], "leasepool logs to standard error; see --log-level and --log-format"),
    (
        &["pidfile", "user", "service_name", "job_name", "conffile"],
        "left to the service manager, as leasepool runs in the foreground",
    ),
    (&["reserve_pool"], "there is no reserve; raise `max_size`, since spare backends close after `idle_timeout`"),
    (&["server_reset_query"], "a session's backend always gets DISCARD ALL"),
    (
        &["server_check_query", "server_login_retry", "server_fast_close"],
        "leasepool checks backends and retries in its own way",
    ),
    (&["ignore_startup_parameters", "track_extra_parameters"], "not needed: every setting follows its client"),
    (&["max_prepared_statements"], "prepared statements always work; `statements_per_backend` bounds them"),
    (&["server_round_robin"], "the newest idle backend is always lent first"),
    (&["application_name_add_host"], "SHOW CLIENTS leads from a backend's pid to its client"),
    (&["stats_period"], "averages are over a minute, and Prometheus has the totals"),
    (&["transaction_timeout"], "looser: not applied; put PostgreSQL's own transaction_timeout in `settings`"),
    (&["dns_", "resolv_conf"], "the system's resolver is asked for each new backend"),
    (&["unix_socket_group"], "the directory's permissions decide who may use the socket"),
    (
        &["client_tls_protocols", "server_tls_protocols", "client_tls_ciphers", "server_tls_ciphers"],
        "may be looser: TLS is always 1.2 or 1.3, with rustls's ciphers",
    ),
    (&["client_tls_c", "client_tls_k", "server_tls_ca_file"], "unused with this sslmode"),
    (&["client_tls", "server_tls"], "rustls chooses its own groups and ciphers"),
    (&["pkt_buf", "sbuf_loopcnt", "max_packet_size", "listen_backlog", "tcp_"], "buffers and sockets need no tuning"),
    (&["suspend_timeout"], "there is no SUSPEND; `reuse_port` lets a new process take over"),
    (&["disable_pqexec"], "looser: simple queries cannot be turned off"),
    (&["peer_id"], "see `peers` in [listen]"),
    (&["password"], "it is used only together with user="),
];

fn find(key: &str) -> Option<&'static str> {
    REASONS.iter().find(|(prefixes, _)| prefixes.iter().any(|each| key.starts_with(each))).map(|(_, reason)| *reason)
}

pub fn is_known(key: &str) -> bool {
    find(key).is_some()
}

pub fn for_key(key: &str) -> &'static str {
    find(key).unwrap_or("leasepool has no equivalent here, or does not know this key")
}

pub fn for_section(name: &str) -> &'static str {
    if name == "peers" {
        "give a name that lists the replicas as `peers` in [listen]"
    } else {
        "not a section of PgBouncer's"
    }
}
