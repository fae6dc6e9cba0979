//! Tests what a client could see only by timing it.

use std::io::Write;

use super::*;
use crate::{
    Config,
    credentials::{Broker, CredentialSource},
    net::{Peer, Stream},
    pool::{ClientIdentity, Pool},
    postgres::wire::write,
};

#[tokio::test]
async fn a_client_whose_socket_never_runs_dry_lets_others_have_a_turn() {
    let config = Config::for_url("postgres://app@127.0.0.1/shop", &Default::default()).unwrap().pools.remove(0);
    let broker =
        Broker::new("shop", config.url.clone(), CredentialSource::Fixed, config.credential_rules, Default::default());
    let broker = crate::credentials::Subscription::new(broker, config.url);
    let pool = Pool::new(
        "shop",
        PgConnector::new(config.profile),
        broker,
        config.settings,
        Default::default(),
        Default::default(),
    );
    let pool = PgPool::new(pool, config.rules, Default::default());
    let peer = Peer::Unix { is_own_user: false };
    let identity =
        ClientIdentity { peer, local: None, user: "app".into(), tls: None, is_replication: false, evidence: None };
    let borrower = Arc::new(Borrower::new(1, identity, ""));

    let (mut far, near) = std::os::unix::net::UnixStream::pair().unwrap();
    socket2::SockRef::from(&far).set_send_buffer_size(1 << 20).unwrap();
    [&far, &near].iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
    let sent = far.write(&write::FLUSH.repeat(1 << 16)).unwrap();
    let near = tokio::net::UnixStream::from_std(near).unwrap();
    near.readable().await.unwrap();

    let session = ClientSession::new(1, 0, Arc::default(), Arc::default(), Arc::default());
    let start = RelayStart { link: Link::new(Stream::Unix(near)), session, stall_timeout: Duration::MAX };
    let mut relay = Relay::new(&pool, &borrower, start);
    let outcome = poll_fn(|cx| std::task::Poll::Ready(relay.poll(cx))).await;
    assert!(matches!(outcome, std::task::Poll::Ready(None)), "{outcome:?}");
    assert!((1..sent).contains(&(relay.client.link.bytes_read as usize)));
}
