//! Why a connection could not be opened, and whose fault that is.

use super::{
    Connector,
    diagnosis::{Outage, OutageCause},
};
use crate::{
    credentials::{Credential, CredentialError, Subscription},
    hosts::{ConnectError, ConnectErrorKind},
};

pub enum OpenError {
    Credentials(CredentialError),
    Server(ConnectError),
}

/// Tells the broker whether the server accepted `credential`, and passes the result on.
pub fn report_login<T>(result: Result<T, ConnectError>, credential: &Credential) -> Result<T, OpenError> {
    match &result {
        Ok(_) => credential.report_accepted(),
        Err(error) if error.kind == ConnectErrorKind::Auth => credential.report_refused(&error.text),
        Err(_) => {}
    }
    result.map_err(OpenError::Server)
}

impl OpenError {
    pub fn is(&self, kind: ConnectErrorKind) -> bool {
        matches!(self, Self::Server(error) if error.kind == kind)
    }

    pub async fn into_outage<C: Connector>(self, credentials: &Subscription) -> Outage {
        let is_vault = credentials.broker.is_vault();
        let (cause, error) = match self {
            // Vault cannot create a user on a server that is down, and that is not Vault's fault.
            Self::Credentials(error @ CredentialError::Unavailable(_))
                if is_vault && C::is_unreachable(&credentials.url).await =>
            {
                (OutageCause::Server, format!("{} takes no connections, and {error}", C::PRODUCT.name))
            }
            Self::Credentials(error) if is_vault => (OutageCause::Vault, error.to_string()),
            Self::Credentials(error) => (OutageCause::File, error.to_string()),
            Self::Server(error) => (OutageCause::Server, error.text),
        };
        Outage { cause, error }
    }
}
