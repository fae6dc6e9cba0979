//! What is known of a connection that has not logged in yet, and how its refusal is reported.

use std::sync::{
    OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use tracing::{debug, warn};

use super::{Frontend, RegisteredClient};
use crate::{
    net::{Peer, tls::TlsInfo},
    pool::{Ending, Evidence},
    telemetry::AuditEvent,
};

/// A client may have put anything in a name, even its token, so the trail takes only this much of one.
const MAX_NAME_CHARS: usize = 64;

/// A protocol fills in what the client has said so far.
pub struct Attempt<'a> {
    pub peer: Peer,
    pub tls: Option<&'a TlsInfo>,
    pub user: &'a [u8],
    pub database: &'a [u8],
    pub application_name: &'a str,
    pub is_health_check: bool,
    pub progress: Progress,
}

/// What the frontend finds out during a login.
#[derive(Default)]
pub struct Progress {
    /// What the client's token and certificate say.
    pub(super) evidence: OnceLock<Evidence>,
    /// What is wrong with its token. The client is not told.
    pub(super) cause: OnceLock<String>,
    /// Why it will be refused whatever it sends.
    pub(super) verdict: OnceLock<&'static str>,
    /// It has tried to prove who it is, and so is no health check, whatever it calls itself.
    pub(super) has_tried: AtomicBool,
    client_id: Option<u64>,
}

impl Attempt<'_> {
    /// Returns the attempt of a connection that has named nothing.
    pub fn anonymous(peer: Peer) -> Self {
        let (tls, user, database, application_name, is_health_check, progress) = Default::default();
        Self { peer, tls, user, database, application_name, is_health_check, progress }
    }

    /// A balancer that names no client is most likely checking on us.
    fn is_only_probe(&self) -> bool {
        (self.is_health_check || matches!(self.peer, Peer::Balancer(_))) && !self.progress.has_tried.load(Relaxed)
    }
}

impl Frontend {
    /// Counts, logs and audits a login that failed. A health check is only counted.
    pub fn report_refusal(&self, attempt: &Attempt, reason: &'static str, error: &str) {
        self.rejections.lock().count(reason);
        let (peer, evidence, cause) = (attempt.peer, attempt.progress.evidence.get(), attempt.progress.cause.get());
        if attempt.is_only_probe() {
            return debug!(%peer, reason, error, "turned a probe away");
        }
        let subject = evidence.and_then(|own| own.subject.as_deref());
        warn!(%peer, reason, cause, subject, error, "login failed");
        // The error is left out, since it may quote the client's settings.
        self.audit.record(AuditEvent::Refusal, |line| {
            let [user, database] = [attempt.user, attempt.database].map(|name| {
                (!name.is_empty())
                    .then(|| String::from_utf8_lossy(name).chars().take(MAX_NAME_CHARS).collect::<String>())
            });
            let shown = || attempt.tls?.names.as_ref()?.all().next();
            let certificate = evidence.and_then(|own| own.certificate.as_deref()).or_else(shown);
            line.add("client_id", attempt.progress.client_id).add("user", user);
            line.add("subject", subject).add("certificate", certificate).text("address", peer);
            line.add("application_name", attempt.application_name).add("database", database);
            line.add("reason", reason).add("cause", cause);
        });
    }

    /// Reports a client that has left during its login, if it could not have got in.
    ///
    /// A client with the wrong certificate is asked for a password for show. It has none, and so hangs up. Many health
    /// checks do the same with a made-up user, so that is left out.
    pub fn report_departure(&self, attempt: &Attempt) {
        if let Some(reason) = attempt.progress.verdict.get().filter(|own| **own != "user" && !attempt.is_only_probe()) {
            self.report_refusal(attempt, reason, "the client left when it was asked for a password");
        }
    }

    /// Reports a client that has authenticated, and for which its pool could not complete the login.
    pub fn report_late_refusal(&self, client: &RegisteredClient, database: &[u8], is_health_check: bool, error: &str) {
        let (borrower, identity) = (&client.borrower, &client.borrower.identity);
        borrower.note_ending(Ending::NoBackend);
        let evidence = identity.evidence.as_deref().cloned().map(OnceLock::from).unwrap_or_default();
        let progress = Progress { evidence, client_id: Some(borrower.id), ..Progress::default() };
        let (user, application_name) = (identity.user.as_bytes(), &borrower.application_name.lock().clone());
        let attempt =
            Attempt { peer: identity.peer, tls: None, user, database, application_name, is_health_check, progress };
        self.report_refusal(&attempt, "backend", error);
    }
}
