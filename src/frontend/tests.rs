//! Logs clients in through two made-up protocols, while pools come and go.

use super::*;
use crate::pool::{PoolHandle, tests as fake};

/// Each `N` stands for another wire protocol.
struct Protocol<const N: u8>(Arc<dyn PoolHandle>);

impl<const N: u8> ProtocolPool for Protocol<N> {
    fn handle(&self) -> Arc<dyn PoolHandle> {
        self.0.clone()
    }

    fn mode(&self) -> Mode {
        Mode::Transaction
    }

    fn role(&self) -> Option<String> {
        None
    }

    fn set_rules(&self, _: SessionRules, _: &[String]) {}

    fn set_profile(&self, _: BackendProfile) {}

    fn listening_clients(&self) -> usize {
        0
    }

    fn suspect_routines(&self) -> Vec<SuspectRoutine> {
        Vec::new()
    }

    fn report(&self, _: &mut Scrape, _: &[Arc<Borrower>]) {}
}

const URL: &str = "postgres://app@db/shop";

fn frontend() -> Arc<Frontend> {
    let directory = Directory::new(Users::none().unwrap(), fake::config(URL).listen.rules);
    Frontend::new(directory, None, Timers(Handle::current()), Handle::current(), Arc::new(Siblings::new(&[])))
}

/// Returns the clients that are dismissed.
fn serve(frontend: &Frontend, routes: &[&Arc<Route>]) -> Vec<Arc<Borrower>> {
    let entry = |route: &&Arc<Route>| PoolEntry {
        name: route.pool.name().to_owned(),
        database: route.database.clone(),
        protocol: std::any::TypeId::of::<Protocol<1>>(),
        route: Some(Arc::clone(route)),
        rules: EntryRules::default(),
    };
    frontend.update(|directory| directory.set_entries(routes.iter().map(entry)))
}

fn route(pool: &str, database: &str) -> Arc<Route> {
    Route::new(database, Arc::new(Protocol::<1>(fake::start(pool, URL, None))))
}

fn log_in<const N: u8>(frontend: &Frontend, database: &str) -> Result<Registration, ClientErrorKind> {
    let attempt = Attempt { user: b"app", database: database.as_bytes(), ..Attempt::anonymous(fake::identity().peer) };
    let login = Login::start::<Protocol<N>>(frontend, &attempt).unwrap();
    let client = NewClient {
        local: None,
        tls: None,
        is_replication: false,
        cancel_secret: b"key",
        draw_pid: &|_| fastrand::i32(..),
    };
    login.admit::<Protocol<N>>(None, client).map(|(registration, _)| registration).map_err(|refused| refused.error.kind)
}

#[tokio::test]
async fn a_pool_is_added_and_removed_while_others_keep_their_clients() {
    let (frontend, orders) = (frontend(), route("orders", "orders"));
    serve(&frontend, &[&orders]);
    let stays = log_in::<1>(&frontend, "orders").unwrap();
    assert_eq!(log_in::<1>(&frontend, "shop").err(), Some(ClientErrorKind::UnknownDatabase));

    assert!(serve(&frontend, &[&orders, &route("a_shop", "shop")]).is_empty());
    let leaves = log_in::<1>(&frontend, "shop").unwrap();

    let dismissed = serve(&frontend, &[&orders]);
    assert_eq!(dismissed.iter().map(|client| client.id).collect::<Vec<_>>(), [leaves.borrower.id]);
    let signals = [&stays, &leaves].map(|client| client.borrower.signals.take(Signal::all()));
    assert_eq!(signals, [Signal::empty(), Signal::DISMISS]);
    assert_eq!(log_in::<1>(&frontend, "shop").err(), Some(ClientErrorKind::UnknownDatabase));
    let removed = leaves.route.clone().unwrap();
    drop(leaves);
    assert!(frontend.clients.of_route(&removed).is_empty());
    assert_eq!(frontend.clients.count_of_pools(), 1);
}

#[tokio::test]
async fn a_new_pool_of_the_same_name_does_not_inherit_clients() {
    let (frontend, old, new) = (frontend(), route("shop", "shop"), route("shop", "shop"));
    serve(&frontend, &[&old]);
    let _client = log_in::<1>(&frontend, "shop").unwrap();
    assert_eq!(serve(&frontend, &[&new]).len(), 1);
    assert_eq!([&old, &new].map(|route| frontend.clients.count_of_route(route)), [1, 0]);
}

#[tokio::test]
async fn a_pool_of_another_protocol_looks_like_none() {
    let frontend = frontend();
    serve(&frontend, &[&route("shop", "shop")]);
    assert_eq!(log_in::<2>(&frontend, "shop").err(), Some(ClientErrorKind::UnknownDatabase));
    assert_eq!(frontend.clients.connections(), 0);
}
