//! libpq's keys that a connection string may not have, and what to do instead.

/// Each with the values that ask for nothing beyond what we do anyway.
const KEYS: &[(&[&str], &[&str], &str)] = &[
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

/// `None` if `name` is none of them. The error names a key from the list, and so quotes nothing of the input.
pub fn judge(name: &str, value: &str) -> Option<Result<(), String>> {
    let (_, harmless, advice) = KEYS.iter().find(|(names, ..)| names.contains(&name))?;
    Some(if harmless.contains(&value) { Ok(()) } else { Err(format!("libpq's `{name}` is not supported: {advice}")) })
}
