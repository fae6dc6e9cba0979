//! One pool's use of a broker. Several pools may share a broker, and so its leases.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use super::{Broker, Conninfo, Credential, CredentialError};

/// Gives one pool its credentials. The broker revokes its leases and stops once its last subscription is closed.
pub struct Subscription {
    pub broker: Arc<Broker>,
    /// The pool's `url`.
    pub url: Conninfo,
    is_for_replica: bool,
    is_closed: AtomicBool,
}

impl Subscription {
    pub fn new(broker: Arc<Broker>, url: Conninfo) -> Arc<Self> {
        Self::with(broker, url, false)
    }

    /// A replica that lags or fails says nothing about a lease, so the broker is not told of either.
    pub fn for_replica(broker: Arc<Broker>, url: Conninfo) -> Arc<Self> {
        Self::with(broker, url, true)
    }

    fn with(broker: Arc<Broker>, url: Conninfo, is_for_replica: bool) -> Arc<Self> {
        broker.add_subscriber();
        Arc::new(Self { broker, url, is_for_replica, is_closed: AtomicBool::new(false) })
    }

    /// Returns the credential for one new connection.
    ///
    /// A secret's host belongs with the URL that the broker was made for. So a pool with another URL, such as a
    /// replica's, takes only the user and the password.
    pub async fn issue(&self) -> Result<Credential, CredentialError> {
        let mut credential = self.broker.issue().await?;
        credential.is_for_replica = self.is_for_replica;
        Ok(if self.url == self.broker.url { credential } else { credential.for_url(self.url.clone()) })
    }

    /// A replica that shares its primary's login has that user only in the primary's URL.
    pub fn user_in_url(&self) -> Option<&str> {
        self.url.user().or(self.broker.url.user().filter(|_| self.is_for_replica))
    }

    /// Says that the pool will ask for no more. Credentials that it holds stay good until they are dropped.
    pub fn close(&self) {
        if !self.is_closed.swap(true, Ordering::Relaxed) {
            self.broker.remove_subscriber();
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.close();
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, time::Duration};

    use secrecy::ExposeSecret;
    use tempfile::NamedTempFile;
    use tokio::{sync::Notify, task::JoinHandle, time::timeout};

    use super::*;
    use crate::{
        credentials::{CredentialSource, LeaseRules, Syntax},
        supervisor::Supervisor,
    };

    const TIMEOUT: Duration = Duration::from_secs(10);

    /// A running broker that reads a file. It was made for the primary's pool, and also serves a replica's.
    struct TwoPools {
        secret: NamedTempFile,
        primary: Arc<Subscription>,
        replica: Arc<Subscription>,
        broker_task: JoinHandle<()>,
    }

    impl TwoPools {
        fn start(secret_text: &str) -> Self {
            let secret = NamedTempFile::new().unwrap();
            fs::write(&secret, secret_text).unwrap();
            let url = |text| Conninfo::parse(Syntax::PLAIN, text).unwrap();
            let (primary, replica) = (url("db://primary/shop"), url("db://replica:7/reports"));
            let source = CredentialSource::File(secret.path().into());
            let broker = Broker::new("shop", primary.clone(), source, LeaseRules::default(), Supervisor::default());
            let [primary, replica] = [primary, replica].map(|url| Subscription::new(broker.clone(), url));
            Self { secret, primary, replica, broker_task: tokio::spawn(broker.run()) }
        }
    }

    #[tokio::test]
    async fn two_pools_share_one_login_and_keep_their_own_servers() {
        let pools = TwoPools::start("host=moved user=app password=first");
        let credentials = [pools.primary.issue().await.unwrap(), pools.replica.issue().await.unwrap()];

        let [primary, replica] = credentials.each_ref().map(Credential::conninfo);
        assert_eq!(primary.redacted(), "dbname=shop host=moved user=app");
        assert_eq!(replica.redacted(), "dbname=reports host=replica port=7 user=app");
        assert_eq!([primary, replica].map(|each| each.password().unwrap().expose_secret()), ["first"; 2]);
        let connections: Vec<_> = pools.primary.broker.history().iter().map(|record| record.connections).collect();
        assert_eq!(connections, [2]);
    }

    #[tokio::test]
    async fn a_login_by_one_pool_retires_the_old_credential_in_both() {
        let pools = TwoPools::start("user=old");
        let old = [pools.primary.issue().await.unwrap(), pools.replica.issue().await.unwrap()];
        old[0].report_accepted();
        let is_retiring = || old.each_ref().map(|credential| credential.validity().retire_by.is_some());

        fs::write(&pools.secret, "user=new").unwrap();
        let new = pools.replica.issue().await.unwrap();
        assert_eq!((new.conninfo().user(), is_retiring()), (Some("new"), [false; 2]));

        let listeners = [Arc::new(Notify::new()), Arc::new(Notify::new())];
        listeners.iter().for_each(|listener| pools.primary.broker.notify_on_change(listener));
        new.report_accepted();
        for listener in listeners {
            timeout(TIMEOUT, listener.notified()).await.unwrap();
        }
        assert_eq!(is_retiring(), [true; 2]);
        assert_eq!(pools.primary.issue().await.unwrap().conninfo().user(), Some("new"));
    }

    #[tokio::test]
    async fn the_broker_stops_only_after_the_last_pool_and_its_last_connection() {
        let TwoPools { secret: _secret, primary, replica, mut broker_task } = TwoPools::start("user=app");
        // Closing and then dropping one subscription must count as one departure.
        primary.close();
        drop(primary);
        let credential = replica.issue().await.unwrap();

        replica.close();
        assert_eq!(replica.issue().await.err(), Some(CredentialError::stopping()));
        assert!(timeout(Duration::from_millis(50), &mut broker_task).await.is_err());
        assert_eq!(credential.validity().ends_at, None);

        drop(credential);
        timeout(TIMEOUT, broker_task).await.unwrap().unwrap();
    }
}
