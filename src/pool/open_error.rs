//! Why a connection could not be opened, and whose fault that is.

use super::{
    BorrowErrorKind, Connector,
    diagnosis::{Outage, OutageCause},
};
use crate::{
    credentials::{Credential, CredentialError, CredentialSource, Subscription},
    hosts::{ConnectError, ConnectErrorKind},
};

const LAG_HINT: &str = "; if this server is a standby, the likely cause is replication lag: Vault has made this user on \
    the primary, and it has not arrived yet";

pub enum OpenError {
    Credentials(CredentialError),
    Server(ConnectError),
}

/// Tells the broker whether the server accepted `credential`, and passes the result on.
pub fn report_login<T>(mut result: Result<T, ConnectError>, credential: &Credential) -> Result<T, OpenError> {
    match &mut result {
        Ok(_) => credential.report_accepted(),
        Err(error) if error.kind == ConnectErrorKind::Auth => {
            error.text.extend(may_be_lag(credential, &error.text).then_some(LAG_HINT));
            credential.report_refused(&error.text);
        }
        Err(_) => {}
    }
    result.map_err(OpenError::Server)
}

/// A server does not say what it is before the login, so only the URL can rule out a standby.
fn may_be_lag(credential: &Credential, error: &str) -> bool {
    let is_about_user = credential.conninfo().user().is_some_and(|user| error.contains(user));
    credential.lease_id.is_some() && is_about_user && !credential.conninfo().wants_primary()
}

impl OpenError {
    pub fn is(&self, kind: ConnectErrorKind) -> bool {
        matches!(self, Self::Server(error) if error.kind == kind)
    }

    /// Returns what to tell a client, if trying again would not help.
    pub fn as_refusal(&self, credentials: &Subscription) -> Option<BorrowErrorKind> {
        match self {
            Self::Credentials(CredentialError::Withdrawn(_)) if !credentials.broker.has_vault_login_trouble() => {
                Some(BorrowErrorKind::NoDatabase)
            }
            _ if self.is(ConnectErrorKind::NoDatabase) => Some(BorrowErrorKind::NoDatabase),
            // A user that Vault has just made may not have reached a replica yet.
            _ if self.is(ConnectErrorKind::Auth) && !credentials.broker.is_vault() => {
                Some(BorrowErrorKind::LoginRefused)
            }
            _ => None,
        }
    }

    pub async fn into_outage<C: Connector>(self, credentials: &Subscription) -> Outage {
        let is_vault = credentials.broker.is_vault();
        let is_command = matches!(credentials.broker.source(), CredentialSource::Command(..));
        let (cause, error) = match self {
            // Vault cannot create a user on a server that is down, and that is not Vault's fault.
            Self::Credentials(error @ CredentialError::Unavailable(_))
                if is_vault && C::is_unreachable(&credentials.url).await =>
            {
                (OutageCause::Server, format!("{} takes no connections, and {error}", C::PRODUCT.name))
            }
            Self::Credentials(error) if is_vault => (OutageCause::Vault, error.to_string()),
            Self::Credentials(error) if is_command => (OutageCause::Command, error.to_string()),
            Self::Credentials(error) => (OutageCause::File, error.to_string()),
            Self::Server(error) => (OutageCause::Server, error.text),
        };
        Outage { cause, error }
    }
}
