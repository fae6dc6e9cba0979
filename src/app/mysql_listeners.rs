//! The listeners for MariaDB's and MySQL's clients. They open with the first pool that needs them, even at a reload.

use std::{io, sync::OnceLock};

use parking_lot::Mutex;
use tracing::info;

use super::state::App;
use crate::{
    config::Config,
    frontend,
    mysql::{self, DEFAULT_LISTEN_PORT},
    net::{Endpoint, Listener},
};

#[derive(Default)]
pub struct MysqlListeners {
    /// It is set once they are bound.
    pub endpoints: OnceLock<Vec<Endpoint>>,
    unserved: Mutex<Vec<Listener>>,
}

impl App {
    /// Returns the listeners that `config` needs and that are not open yet.
    pub fn bind_mysql(&self, config: &Config) -> io::Result<Vec<Listener>> {
        if !config.has_mysql_pool() || self.mysql_listeners.endpoints.get().is_some() {
            return Ok(Vec::new());
        }
        let (_context, listen) = (self.runtimes.relay.enter(), &config.listen);
        Listener::bind_all(
            &listen.mysql_addresses,
            listen.reuse_port.then_some(&*self.frontend.siblings),
            mysql::socket_path,
            DEFAULT_LISTEN_PORT,
        )
    }

    pub fn keep_mysql(&self, listeners: Vec<Listener>) {
        if !listeners.is_empty() {
            self.mysql_listeners.endpoints.get_or_init(|| listeners.iter().flat_map(Listener::endpoint).collect());
            *self.mysql_listeners.unserved.lock() = listeners;
        }
    }

    pub fn serve_mysql(&self) {
        for listener in self.mysql_listeners.unserved.lock().drain(..) {
            listener.endpoint().iter().for_each(|endpoint| info!(address = %endpoint, "accepting MySQL clients"));
            let server = self.mysql.clone();
            let spawn_client = move |stream, peer| server.spawn_client(stream, peer);
            let closing = self.closing_of(&listener);
            self.runtimes.relay.spawn(self.supervisor.watch(frontend::accept(listener, closing, spawn_client)));
        }
    }
}
