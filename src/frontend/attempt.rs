//! What is known of a connection that has not logged in yet, and how its refusal is reported.

use std::sync::OnceLock;

use tracing::{debug, warn};

use super::{Frontend, RegisteredClient};
use crate::{
    net::{Peer, tls::TlsInfo},
    pool::{Ending, Evidence},
    telemetry::AuditEvent,
};

/// A client may have put anything in a name, even its token. No real name is longer than this.
const MAX_NAME_BYTES: usize = 64;
/// A health check never gets as far as these.
const FAILED_PROOFS: [&str; 8] = ["user", "network", "access", "certificate", "peer", "lookup", "password", "token"];

/// A protocol fills in what the client has said so far.
pub struct Attempt<'a> {
    pub peer: Peer,
    pub tls: Option<&'a TlsInfo>,
    pub user: &'a [u8],
    pub database: &'a [u8],
    pub application_name: &'a str,
    pub is_health_check: bool,
    /// What the client's token and certificate have been found to say.
    pub evidence: OnceLock<Evidence>,
    /// What is wrong with its token. The client is not told.
    pub cause: OnceLock<String>,
}

impl Attempt<'_> {
    /// Returns the attempt of a connection that has named nothing.
    pub fn from(peer: Peer) -> Self {
        let (tls, user, database, application_name, is_health_check, evidence, cause) = Default::default();
        Self { peer, tls, user, database, application_name, is_health_check, evidence, cause }
    }
}

impl Frontend {
    /// Reports a client that has authenticated, and for which its pool could not complete the login.
    pub fn report_late_refusal(&self, client: &RegisteredClient, database: &[u8], is_health_check: bool, error: &str) {
        let (identity, application_name) =
            (&client.borrower.identity, &client.borrower.application_name.lock().clone());
        let evidence = identity.evidence.as_deref().cloned().map(OnceLock::from).unwrap_or_default();
        let (user, anonymous) = (identity.user.as_bytes(), Attempt::from(identity.peer));
        let attempt = Attempt { user, database, application_name, is_health_check, evidence, ..anonymous };
        client.borrower.ending.set(Ending::NoBackend).ok();
        self.report_refusal(&attempt, "backend", error);
    }

    /// Counts, logs and audits a login that failed. A health check is only counted, unless it tried a password.
    pub fn report_refusal(&self, attempt: &Attempt, reason: &'static str, error: &str) {
        self.rejections.lock().count(reason);
        let (peer, evidence) = (attempt.peer, attempt.evidence.get());
        let is_health_check = attempt.is_health_check && reason != "proxy" || matches!(peer, Peer::Balancer(_));
        if is_health_check && !FAILED_PROOFS.contains(&reason) {
            return debug!(%peer, reason, error, "turned a probe away");
        }
        let (subject, cause) = (evidence.and_then(|own| own.subject.as_deref()), attempt.cause.get());
        warn!(%peer, reason, cause, subject, error, "login failed");
        // The error is left out, since it may quote the client's settings.
        self.audit.record(AuditEvent::Refusal, |line| {
            let [user, database] = [attempt.user, attempt.database].map(|name| {
                (!name.is_empty()).then(|| String::from_utf8_lossy(&name[..name.len().min(MAX_NAME_BYTES)]))
            });
            let shown = || attempt.tls?.names.as_ref()?.all().next();
            let certificate = evidence.and_then(|own| own.certificate.as_deref()).or_else(shown);
            line.add("user", user).add("subject", subject).add("certificate", certificate).text("address", peer);
            line.add("application_name", attempt.application_name).add("database", database);
            line.add("reason", reason).add("cause", cause);
        });
    }
}
