//! Faults that no client or server can cause from outside.

use std::{
    io::{Read, Write},
    net::TcpStream,
    thread,
};

use super::*;
use crate::Overrides;

fn pooler() -> Pooler {
    let overrides =
        Overrides { mysql_listen: Vec::new(), listen: vec!["127.0.0.1:0".into()], http: Some("127.0.0.1:0".into()) };
    let config = Config::for_url("postgres://app@%2Fnowhere/shop", &overrides).unwrap();
    Pooler::bind(config, NonZeroUsize::MIN).unwrap()
}

fn health(address: SocketAddr) -> String {
    let (mut socket, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
    socket.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").unwrap();
    socket.read_to_string(&mut reply).unwrap();
    format!("{} {}", &reply[9..12], reply.lines().last().unwrap())
}

#[test]
fn the_health_check_fails_while_the_relay_is_stuck() {
    let pooler = pooler();
    let (address, (free, stuck), (stop, stops)) =
        (pooler.http_address().unwrap(), std::sync::mpsc::channel::<()>(), mpsc::channel(1));
    pooler.relay.spawn(async move { stuck.recv() });
    let running = thread::spawn(|| pooler.run(stops));
    assert_eq!(health(address), "503 the relay is stuck");
    drop(free);
    assert_eq!(health(address), "200 ok");
    stop.blocking_send(()).unwrap();
    running.join().unwrap().unwrap();
}

#[test]
fn a_task_that_dies_stops_the_pooler_with_an_error() {
    let (pooler, (_stop, stops)) = (pooler(), mpsc::channel(1));
    pooler.relay.spawn(pooler.app.supervisor.watch(async { panic!("a bug") }));
    assert_eq!(pooler.run(stops).unwrap_err().to_string(), "stopped because a task died");
}
