//! Lists the config in force for SHOW CONFIG, without any secret.

use std::time::Duration;

use super::{Config, CredentialsConfig, Overrides, PoolConfig, ReplicasConfig, reload::RESTART_KEYS};
use crate::{
    admin::ConfigEntry,
    frontend::Isolation,
    net::ListenAddress,
    telemetry::{AuditSettings, WhenFull},
};

type Pairs = Vec<(&'static str, String)>;

fn span(span: impl Into<Option<Duration>>) -> String {
    humantime::format_duration(span.into().unwrap_or_default()).to_string()
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}

fn audit_pairs(audit: &AuditSettings) -> Pairs {
    vec![
        ("file", audit.file.as_ref().map_or("-".into(), |path| path.display().to_string())),
        ("transactions", audit.transactions.to_string()),
        ("when_full", if audit.when_full == WhenFull::Refuse { "refuse" } else { "drop" }.to_owned()),
        ("queue_bytes", audit.queue_bytes.to_string()),
    ]
}

impl Config {
    pub(crate) fn describe(&self) -> Vec<ConfigEntry> {
        let plain = Self::for_url("user=any sslmode=disable", &Overrides::default()).ok();
        let mut settings = Vec::new();
        let mut add = |prefix: &str, pairs: Pairs, defaults: Option<Pairs>| {
            let defaults = defaults.unwrap_or_default();
            settings.extend(pairs.into_iter().map(|(key, value)| ConfigEntry {
                key: format!("{prefix}{key}"),
                value,
                default: defaults.iter().find(|(known, _)| *known == key).map(|(_, default)| default.clone()),
                needs_restart: prefix.is_empty() && RESTART_KEYS.iter().any(|fixed| key.starts_with(fixed)),
            }));
        };
        add("", self.pairs(), plain.as_ref().map(Self::pairs));
        add("", self.vault.iter().map(|vault| ("vault.address", vault.address.to_string())).collect(), None);
        for vault in &self.vaults {
            let (prefix, namespace) =
                (format!("vaults.{}.", vault.name.clone().unwrap_or_default()), vault.namespace.clone());
            add(
                &prefix,
                vec![("address", vault.address.to_string()), ("namespace", namespace.unwrap_or_default())],
                None,
            );
        }
        add("audit.", self.audit.iter().flat_map(audit_pairs).collect(), None);
        for pool in &self.pools {
            let prefix = format!("pools.{}.", pool.name);
            add(&prefix, vec![("database", pool.profile.database.clone()), ("url", pool.url.redacted())], None);
            add(&prefix, pool.pairs(), plain.as_ref().and_then(|plain| plain.pools.first()).map(PoolConfig::pairs));
            add(&prefix, pool.replicas.iter().flat_map(|replicas| replicas.pairs()).collect(), None);
        }
        settings
    }

    fn pairs(&self) -> Pairs {
        let (listen, rules) = (&self.listen, &self.listen.rules);
        let address = |address: &ListenAddress| match address {
            ListenAddress::Tcp(address) | ListenAddress::AlsoTcp(address) => address.to_string(),
            ListenAddress::Socket(directory) => directory.display().to_string(),
        };
        vec![
            ("listen.address", list(listen.addresses.iter().map(address))),
            ("listen.mysql_address", list(listen.mysql_addresses.iter().map(address))),
            ("listen.reuse_port", listen.reuse_port.to_string()),
            ("listen.peers", list(rules.peers.iter().cloned())),
            ("listen.proxy_protocol", list(rules.proxy_protocol.iter().map(ToString::to_string))),
            ("listen.tls", listen.tls.is_some().to_string()),
            ("listen.max_clients", rules.max_clients.to_string()),
            // Metrics exporters look for these two of PgBouncer's keys.
            ("max_client_conn", rules.max_clients.to_string()),
            (
                "max_user_connections",
                self.pools.iter().map(|pool| pool.caps.user.unwrap_or(0)).min().unwrap_or(0).to_string(),
            ),
            ("listen.max_pending_logins", rules.max_pending_logins.to_string()),
            ("listen.max_statement_bytes", rules.max_statement_bytes.to_string()),
            ("listen.login_timeout", span(rules.login_timeout)),
            ("listen.stall_timeout", span(rules.stall_timeout)),
            ("listen.drain_delay", span(listen.drain_delay)),
            ("listen.drain_timeout", span(listen.drain_timeout)),
            ("listen.on_sigterm", listen.on_sigterm.label().to_owned()),
            ("listen.insecure_allow_anyone", listen.allows_anyone.to_string()),
            ("http.address", self.http.address.to_string()),
            ("http.networks", list(self.http.networks.iter().map(ToString::to_string))),
        ]
    }
}

impl CredentialsConfig {
    fn describe(&self) -> String {
        match self {
            Self::InUrl => String::new(),
            Self::File(path) => format!("file {}", path.display()),
            Self::Vault { path, .. } => format!("vault {path}"),
            Self::Command(command) => format!("command {}", command.program.display()),
            Self::Client => "client".to_owned(),
        }
    }
}

impl ReplicasConfig {
    fn pairs(&self) -> Pairs {
        let Self { rules, shares_credentials, pool } = self;
        vec![
            ("replicas.url", pool.url.redacted()),
            ("replicas.max_lag", span(rules.max_lag)),
            ("replicas.reads", rules.reads.label().to_owned()),
            ("replicas.consistency", rules.consistency.label().to_owned()),
            ("replicas.credentials", if *shares_credentials { String::new() } else { pool.credentials.describe() }),
            ("replicas.role", pool.profile.role.clone().unwrap_or_default()),
            ("replicas.max_size", pool.settings.limits.max_size.to_string()),
        ]
    }
}

impl PoolConfig {
    fn pairs(&self) -> Pairs {
        let (limits, timeouts, rules) = (&self.settings.limits, &self.settings.timeouts, &self.rules);
        let budget = self.settings.budget.as_ref();
        let limit = |most: Option<usize>| most.unwrap_or(0).to_string();
        vec![
            ("credentials", self.credentials.describe()),
            ("credentials.vault", self.credentials.vault().cloned().flatten().unwrap_or_default()),
            ("credentials.login_only", self.url.takes_only_login().to_string()),
            ("credentials.rotate_before", self.credential_rules.rotate_before.map(span).unwrap_or_default()),
            ("role", self.profile.role.clone().unwrap_or_default()),
            // A custom setting may hold a secret, so only the names are shown.
            ("settings", list(self.profile.settings.iter().map(|(name, _)| name.clone()))),
            ("connect_query", self.profile.connect_query.as_ref().map(|_| "[redacted]".to_owned()).unwrap_or_default()),
            ("mode", rules.mode.label().to_owned()),
            ("min_size", limits.min_size.to_string()),
            ("max_size", limits.max_size.to_string()),
            ("max_waiters", limits.max_waiters.to_string()),
            ("max_pinned", limits.max_pinned.map(|most| most.to_string()).unwrap_or_default()),
            ("acquire_timeout", span(limits.acquire_timeout)),
            ("pause_timeout", span(limits.pause_timeout)),
            ("idle_timeout", span(limits.idle_timeout)),
            ("max_lifetime", span(limits.max_lifetime)),
            ("check_after", span(limits.check_after)),
            ("validation_interval", span(limits.validation_interval)),
            ("leak_threshold", span(timeouts.leak_threshold)),
            ("idle_in_transaction_timeout", span(timeouts.idle_in_transaction_timeout)),
            ("query_timeout", span(timeouts.query_timeout)),
            ("client_idle_timeout", span(timeouts.client_idle_timeout)),
            ("isolation", if rules.isolation == Isolation::Strict { "strict" } else { "user" }.to_owned()),
            ("budget.name", budget.map(|budget| budget.name.clone()).unwrap_or_default()),
            ("budget.connections", budget.map(|budget| budget.connections.to_string()).unwrap_or_default()),
            ("budget.database", budget.and_then(|budget| budget.database.clone()).unwrap_or_default()),
            ("move_sessions", rules.move_sessions.to_string()),
            ("defer_begin", rules.defer_begin.to_string()),
            ("statements_per_backend", rules.statements_per_backend.to_string()),
            ("statement_bytes_per_client", rules.statement_bytes_per_client.to_string()),
            ("harmless_routines", list(self.harmless_routines.iter().cloned())),
            ("max_pools", self.entry.max_pools.to_string()),
            ("remove_after", span(self.entry.remove_after)),
            ("max_total_connections", limit(self.caps.total)),
            ("max_db_connections", limit(self.caps.database)),
            ("max_user_connections", limit(self.caps.user)),
            ("max_db_clients", limit(self.entry.max_db_clients)),
            ("users", list(self.users.keys().cloned())),
        ]
    }
}
