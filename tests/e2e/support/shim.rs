//! A TCP forwarder on loopback that can fall silent, or reset its connections.

use std::{
    net::TcpListener,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use socket2::SockRef;
use tokio::{io::copy_bidirectional, net::TcpStream, runtime::Runtime, sync::watch};

#[derive(Clone, Copy, Default)]
struct Orders {
    is_stalled: bool,
    resets: usize,
}

pub struct Shim {
    pub port: u16,
    orders: watch::Sender<Orders>,
    accepted: Arc<AtomicUsize>,
    _runtime: Runtime,
}

impl Shim {
    pub fn to(target: u16) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let (port, (orders, heard)) = (listener.local_addr().unwrap().port(), watch::channel(Orders::default()));
        let accepted = Arc::new(AtomicUsize::new(0));
        let count = accepted.clone();
        runtime.spawn(async move {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            while let Ok((near, _)) = listener.accept().await {
                count.fetch_add(1, Ordering::Relaxed);
                tokio::spawn(forward(near, target, heard.clone()));
            }
        });
        Self { port, orders, accepted, _runtime: runtime }
    }

    /// While it is stalled it accepts connections, and passes nothing on.
    pub fn set_stalled(&self, is_stalled: bool) {
        self.orders.send_modify(|orders| orders.is_stalled = is_stalled);
    }

    pub fn reset_connections(&self) {
        self.orders.send_modify(|orders| orders.resets += 1);
    }

    pub fn accepted(&self) -> usize {
        self.accepted.load(Ordering::Relaxed)
    }
}

async fn forward(mut near: TcpStream, target: u16, mut orders: watch::Receiver<Orders>) -> std::io::Result<()> {
    let mut far = TcpStream::connect(("127.0.0.1", target)).await?;
    near.set_nodelay(true).and(far.set_nodelay(true))?;
    let resets = orders.borrow().resets;
    {
        let mut copying = std::pin::pin!(copy_bidirectional(&mut near, &mut far));
        while orders.borrow_and_update().resets == resets {
            let is_stalled = orders.borrow().is_stalled;
            tokio::select! {
                biased;
                changed = orders.changed() => changed.map_err(std::io::Error::other)?,
                ended = &mut copying, if !is_stalled => return ended.map(drop),
            }
        }
    }
    SockRef::from(&near).set_linger(Some(Duration::ZERO))
}
