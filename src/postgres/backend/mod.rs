//! A connection to PostgreSQL, and how the pool opens, tends and closes one.

mod auth;
mod chores;
mod dial;
mod probe;

use std::{
    io::ErrorKind,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    task::{Context, Waker},
    time::Duration,
};

pub use chores::Failure;
use dial::Dial;
pub use dial::tls_config;
use parking_lot::Mutex;
pub use probe::Inquiry;
use tokio::{io::AsyncWriteExt, time::timeout};

use super::{
    link::Link,
    state::Parameters,
    tracker::Server,
    wire::{Fields, write},
};
use crate::{
    credentials::Conninfo,
    pool::{self, Chore, ConnectError},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const CANCEL_TIMEOUT: Duration = Duration::from_secs(5);
const CANCEL_CODE: u32 = 80_877_102;
const FIRST_RECANCEL: Duration = Duration::from_millis(100);
const LONGEST_RECANCEL: Duration = Duration::from_secs(2);

pub struct Backend {
    pub link: Link,
    pub server: Server,
    /// What it announced at login.
    pub defaults: Arc<Parameters>,
    /// Arrived during a chore, and belong to the client that holds it.
    pub notifications: Vec<u8>,
    canceller: Canceller,
}

struct Canceller {
    dial: Dial,
    /// The body of its BackendKeyData.
    key: Vec<u8>,
}

/// Opens one pool's backends.
pub struct Connector {
    /// Sent in every startup packet, so that RESET and DISCARD ALL return to them.
    startup: Vec<(String, String)>,
    /// The database where neither the URL nor the secret names one.
    database: String,
    opened: AtomicU64,
    defaults: Mutex<Option<Arc<Parameters>>>,
}

impl Connector {
    pub fn new(database: &str, role: Option<&str>, settings: impl IntoIterator<Item = (String, String)>) -> Self {
        let role = role.map(|role| ("role".to_owned(), role.to_owned()));
        let startup = settings.into_iter().chain(role).collect();
        Self { startup, database: database.to_owned(), opened: AtomicU64::new(0), defaults: Mutex::new(None) }
    }

    /// What the newest backend announced at login.
    pub fn defaults(&self) -> Option<Arc<Parameters>> {
        self.defaults.lock().clone()
    }

    /// Tries each host in turn. `extra` goes into the startup packet.
    pub async fn open(&self, conninfo: &Conninfo, extra: &[(&[u8], &[u8])]) -> Result<Backend, ConnectError> {
        let given = [
            ("user", conninfo.user()),
            ("database", conninfo.database().or(Some(&self.database))),
            ("application_name", conninfo.get("application_name")),
            ("options", conninfo.get("options")),
        ];
        let given = given.into_iter().filter_map(|(name, value)| Some((name, value?)));
        let own = self.startup.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let all = given.chain(own).map(|(name, value)| (name.as_bytes(), value.as_bytes()));
        let packet = auth::startup_packet(all.chain(extra.iter().copied()));

        let limit = conninfo.connect_timeout().unwrap_or(CONNECT_TIMEOUT);
        let (dial, link, login) = dial::log_in_anywhere(conninfo, &packet, limit).await?;
        let defaults = Arc::new(login.parameters);
        let mut server = Server::new(self.opened.fetch_add(1, Ordering::Relaxed) + 1, defaults.clone());
        server.pid = Fields(&login.key).int().unwrap_or(0);
        Ok(Backend { link, server, defaults, notifications: Vec::new(), canceller: Canceller { dial, key: login.key } })
    }
}

impl pool::Connector for Connector {
    type Connection = Backend;

    async fn connect(&self, conninfo: &Conninfo) -> Result<Backend, ConnectError> {
        let backend = self.open(conninfo, &[]).await?;
        *self.defaults.lock() = Some(backend.defaults.clone());
        Ok(backend)
    }

    async fn tend(&self, backend: &mut Backend, chore: Chore, logins: &[String]) -> Result<Vec<String>, String> {
        let outcome = match chore {
            Chore::Check => backend.find_dropped(logins).await,
            Chore::Reset => backend.reset().await.map(|()| Vec::new()),
        };
        outcome.map_err(|failure| failure.to_string())
    }

    /// Never sends a Sync, which would commit a half-sent batch.
    async fn close(&self, backend: &mut Backend) {
        let Backend { link, server, canceller, .. } = backend;
        let is_busy = server.owes_replies();
        let is_at_boundary = !is_busy && !server.is_broken && link.outbox.is_empty();
        let ending = async {
            if is_at_boundary {
                link.outbox.extend_from_slice(write::TERMINATE);
                link.flush().await;
            }
            link.abandon_output();
            link.stream.shutdown().await.ok();
            link.drain().await;
        };
        // A cancel that arrives between two of the client's pipelined requests is lost, so it is repeated.
        let cancelling = async {
            let mut pause = if is_busy { Duration::ZERO } else { FIRST_RECANCEL };
            loop {
                tokio::time::sleep(pause).await;
                canceller.cancel().await;
                pause = (pause * 2).clamp(FIRST_RECANCEL, LONGEST_RECANCEL);
            }
        };
        tokio::select! {
            () = ending => {}
            _ = cancelling => {}
        }
    }

    fn login(backend: &Backend) -> String {
        String::from_utf8_lossy(backend.defaults.get(b"session_authorization").unwrap_or_default()).into_owned()
    }

    /// A server says nothing to an idle connection but goodbye.
    fn is_broken(backend: &Backend) -> bool {
        !backend.link.stream.try_read_raw(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    fn watch(backend: &Backend, waker: &Waker) {
        if backend.link.stream.poll_read_ready(&mut Context::from_waker(waker)).is_ready() {
            waker.wake_by_ref();
        }
    }
}

impl Backend {
    /// Returns whether the server has passed the signal on. If not, it could still hit a later query.
    pub async fn cancel(&mut self) -> bool {
        self.canceller.cancel().await
    }
}

impl Canceller {
    async fn cancel(&self) -> bool {
        let deliver = async {
            let Ok(stream) = self.dial.connect().await else { return };
            let mut link = Link::new(stream);
            link.outbox =
                [&(8 + self.key.len() as u32).to_be_bytes(), &CANCEL_CODE.to_be_bytes(), &self.key[..]].concat();
            link.drain().await;
        };
        timeout(CANCEL_TIMEOUT, deliver).await.is_ok()
    }
}
