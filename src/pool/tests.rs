//! Runs real pools over a protocol that has no server, to test what no single protocol can show.

use std::{io, task::Waker};

use super::*;
use crate::{
    Config,
    budget::{Budget, Claim, ClaimLocks},
    clock::Timers,
    credentials::{Broker, Conninfo, CredentialSource},
    hosts::{ConnectError, Dialer, Search, ServerRole},
    net::{Endpoint, Peer},
};

pub struct FakeConnector;

/// Holds the user and the host that it was opened with.
pub struct FakeConnection(String);

impl Connector for FakeConnector {
    type Connection = FakeConnection;
    type Dialer = Self;
    const PRODUCT: Product =
        Product { name: "Fake", activity_view: "sessions", end_session: |pid| format!("KILL {pid}") };

    async fn connect(&self, conninfo: &Conninfo) -> Result<FakeConnection, ConnectError> {
        Ok(FakeConnection(format!("{}@{}", conninfo.user().unwrap(), conninfo.servers()[0].0)))
    }

    async fn connect_control(&self, conninfo: &Conninfo, _: &Budget) -> Result<FakeConnection, ConnectError> {
        self.connect(conninfo).await
    }

    async fn maintain(&self, _: &mut FakeConnection, _: Maintenance, _: &[String]) -> Result<Vec<String>, String> {
        Ok(Vec::new())
    }

    async fn lock_waits(&self, _: &mut FakeConnection, _: &[i32]) -> Result<LockWaits, String> {
        Ok(LockWaits::default())
    }

    async fn search(&self, _: &Conninfo) -> io::Result<Search<'_, Self>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    async fn is_unreachable(_: &Conninfo) -> bool {
        false
    }
}

impl Dialer for FakeConnector {
    type Session = ();
    const PRODUCT: &str = "Fake";

    async fn log_in(&self, _: &str, _: &Endpoint) -> Result<(), ConnectError> {
        Ok(())
    }

    fn server_role((): &()) -> Result<ServerRole, &'static str> {
        Err("it has no role")
    }

    async fn log_out((): ()) {}
}

impl ClaimLocks for FakeConnection {
    async fn publish(&mut self, _: &Budget, _: Option<Claim>, _: Claim) -> Result<Vec<Claim>, String> {
        Ok(Vec::new())
    }

    async fn until_closed(&mut self) {
        std::future::pending().await
    }
}

impl PooledConnection for FakeConnection {
    fn info(&self) -> ConnectionInfo {
        ConnectionInfo {
            login: self.0.clone(),
            pid: 1,
            variant: Default::default(),
            server: Endpoint::Unix("/nowhere".into()),
            local: None,
            tls: None,
            role_check_interval: None,
            may_rebalance: false,
            may_be_superseded: false,
        }
    }

    fn is_broken(&self) -> bool {
        false
    }

    fn is_on_wrong_server(&self) -> bool {
        false
    }

    fn is_outdated(&self) -> bool {
        false
    }

    fn watch(&self, _: &Waker) {}

    async fn close(&mut self) {}
}

pub fn config(url: &str) -> Config {
    Config::for_url(&format!("{url}?sslmode=disable&pool_size=1"), &Default::default()).unwrap()
}

/// Starts a pool of one connection, with a broker of its own unless one is given.
pub fn start(name: &str, url: &str, shared: Option<&Arc<Broker>>) -> Arc<Pool<FakeConnector>> {
    let config = config(url).pools.remove(0);
    let own =
        || Broker::new(name, config.url.clone(), CredentialSource::Fixed, config.credential_rules, Default::default());
    let credentials = Subscription::new(shared.cloned().unwrap_or_else(own), config.url);
    if shared.is_none() {
        tokio::spawn(credentials.broker.clone().run());
    }
    let pool = Pool::new(name, FakeConnector, credentials, config.settings, Default::default(), Default::default());
    tokio::spawn(housekeeper::run(pool.clone(), Timers(tokio::runtime::Handle::current())));
    pool
}

pub fn identity() -> ClientIdentity {
    let peer = Peer::Unix { is_own_user: false };
    ClientIdentity { peer, local: None, user: "app".into(), tls: None, is_replication: false, evidence: None }
}

#[tokio::test]
async fn one_client_borrows_from_two_pools_that_share_a_broker() {
    let primary = start("primary", "postgres://app@db1/shop", None);
    let replica = start("replica", "postgres://other@db2/shop", Some(&primary.credentials().broker));
    let [client, rival] = [1, 2].map(|id| Arc::new(Borrower::new(id, identity(), "")));

    let (write, read) = (primary.acquire(&client).await.unwrap(), replica.acquire(&client).await.unwrap());
    assert_eq!([&write.0, &read.0], ["app@db1", "app@db2"]);
    assert_eq!([&primary, &replica].map(|pool| pool.holders()[0].id), [1, 1]);

    // Each pool has a queue of its own.
    let [Borrow::Queued(mut for_primary), Borrow::Queued(mut for_replica)] =
        [&primary, &replica].map(|pool| pool.borrow(&rival, None, Instant::now()))
    else {
        panic!("a full pool has lent a connection")
    };
    read.release();
    assert!(for_primary.poll().is_pending());
    assert!(matches!(for_replica.poll(), std::task::Poll::Ready(Ok(_))));
}

#[tokio::test]
async fn a_pool_outlives_the_pool_whose_broker_it_shares() {
    let primary = start("primary", "postgres://app@db1/shop", None);
    let replica = start("replica", "postgres://other@db2/shop", Some(&primary.credentials().broker));
    primary.stop();
    primary.finished.cancelled().await;
    primary.credentials().close();

    let client = Arc::new(Borrower::new(1, identity(), ""));
    replica.acquire(&client).await.unwrap().discard(CloseReason::Broken);
    assert_eq!(replica.acquire(&client).await.unwrap().0, "app@db2");
    assert_eq!(primary.acquire(&client).await.err().unwrap().kind, BorrowErrorKind::Stopping);
}

#[tokio::test]
async fn a_diagnosis_that_changes_in_a_skipped_sample_is_reported() {
    let pool = start("shop", "postgres://app@db/shop", None);
    let [client, rival] = [1, 2].map(|id| Arc::new(Borrower::new(id, identity(), "")));
    let loan = pool.acquire(&client).await.unwrap();
    let tickets = [(); 3].map(|()| pool.borrow(&rival, None, Instant::now()));
    pool.sample(0);
    drop(tickets);
    loan.release();
    assert!(pool.sample(0));

    let before = pool.snapshot();
    pool.sample(3);
    let after = pool.snapshot();
    assert_eq!(
        [before.diagnosis.worst.condition, after.diagnosis.worst.condition],
        [Condition::Healthy, Condition::Burst]
    );
    assert!(after.found_at > before.found_at);
}
