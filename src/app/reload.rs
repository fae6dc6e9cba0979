//! Makes what is running match a config, at the start and at each reload.

use std::{collections::HashMap, io, sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::{descriptors, passwords::PasswordWatcher, protocols::pool_type, state::App, systemd};
use crate::{
    config::{Config, PoolConfig},
    frontend::{PoolEntry, Route, Users},
    pool::{Borrower, Signal},
    telemetry::{AuditFile, AuditSettings},
    text::FileVersion,
};

const AUTH_FILE_INTERVAL: Duration = Duration::from_millis(500);
const DEPARTURE_POLL: Duration = Duration::from_millis(50);

fn open_audit(config: &Config) -> io::Result<Option<(AuditFile, &AuditSettings)>> {
    config.audit.as_ref().map(|settings| Ok((AuditFile::open(settings.file.as_deref())?, settings))).transpose()
}

impl App {
    /// Call it on the control thread, so that two reloads never overlap. Returns the keys that need a restart,
    /// once each changed login has been tried. The reload goes on if the future is dropped.
    pub fn reload_file(self: &Arc<Self>) -> impl Future<Output = Result<Vec<&'static str>, String>> + use<> {
        let (app, applied) = (self.clone(), self.apply_file());
        let task = self.runtimes.control.spawn(async move {
            let outcome = match applied {
                Ok(_) if !app.pools.await_trials().await => return Err("a later reload or a stop came first".into()),
                Ok(keys) => app.pools.login_switch_error().map_or(Ok(keys), Err),
                refused => refused,
            };
            match &outcome {
                Ok(_) => info!("reloaded"),
                Err(error) => error!(error, "reload failed"),
            }
            outcome
        });
        async { task.await.unwrap_or_else(|ended| Err(ended.to_string())) }
    }

    fn apply_file(&self) -> Result<Vec<&'static str>, String> {
        if self.stopping.is_cancelled() {
            return Err("leasepool is stopping".to_owned());
        }
        self.for_process(systemd::tell_reloading);
        let reread =
            self.config().reread(self.mysql_listeners.endpoints.get().is_some()).map_err(|error| error.to_string());
        let outcome = reread
            .and_then(|(config, keys)| self.apply(Arc::new(config)).map(|()| keys).map_err(|error| error.to_string()));
        self.serve_mysql();
        // A mistake in the config must not leave the trail in a file that has been rotated away.
        if outcome.is_err()
            && let Err(error) = open_audit(&self.config()).and_then(|file| self.switch_audit(file))
        {
            error!(%error, "keeping the audit file that is open");
        }
        *self.file_error.lock() = outcome.as_ref().err().cloned();
        outcome.iter().flatten().for_each(|key| warn!(key, "a changed key needs a restart"));
        self.for_process(systemd::tell_ready);
        outcome
    }

    /// Changes nothing if it fails.
    pub fn apply(&self, config: Arc<Config>) -> io::Result<()> {
        let mysql_listeners = self.bind_mysql(&config)?;
        let vaults = self.vaults.prepare(&config, &self.frontend.audit)?;
        let audit_file = open_audit(&config)?;
        if let Some((acceptor, files)) = self.frontend.tls.as_ref().zip(config.listen.tls.as_ref()) {
            acceptor.switch_to(files)?;
        }
        self.switch_audit(audit_file)?;
        self.keep_mysql(mysql_listeners);
        self.vaults.switch_to(vaults, &self.runtimes.control, &self.supervisor);
        self.for_process(|| descriptors::raise_limit(&config));
        *self.config.lock() = config.clone();
        self.frontend.statement_texts.set_limit(config.listen.rules.max_statement_bytes);
        config.warnings().for_each(|warning| warn!(warning, "the config may let in too many"));
        config.notes.iter().for_each(|note| warn!(note, "not carried over from PgBouncer as it was"));
        let (directory, mut removed) = (self.frontend.directory(), self.reconfigure_on_demand(&config));
        // A pool whose database or protocol has changed is replaced, since its clients asked for the old one.
        let is_kept = |route: &Arc<Route>| {
            config.pool(route.pool.name()).is_some_and(|pool| {
                let has_protocol = self.pools.protocol_of(&pool.name) == Some(pool.protocol);
                has_protocol && !pool.settings.is_on_demand && pool.profile.database == route.database
            })
        };
        let running = directory.entries().filter_map(|entry| entry.route.clone());
        let (kept, dropped): (Vec<_>, Vec<_>) = running.partition(is_kept);
        dropped.iter().for_each(|route| self.pools.forget(route.pool.name()));
        removed.extend(dropped);
        let kept: HashMap<_, _> = kept.iter().map(|route| (route.pool.name(), route)).collect();
        let entries: Vec<_> =
            config.pools.iter().map(|pool| self.entry_for(pool, kept.get(&*pool.name).copied())).collect();
        let users =
            directory.users.successor(config.users.iter().map(|user| user.rules.clone()), &self.runtimes.control);
        self.watch_passwords(&config, &users);
        let dismissed = self.frontend.update(|directory| {
            directory.set_entries(entries);
            directory.access = config.access.as_slice().into();
            (directory.users, directory.rules) = (Arc::new(users), config.listen.rules.clone());
        });
        self.drain_and_stop(dismissed, removed, config.listen.drain_timeout);
        Ok(())
    }

    fn switch_audit(&self, opened: Option<(AuditFile, &AuditSettings)>) -> io::Result<()> {
        match opened {
            Some((file, settings)) => self.frontend.audit.switch_to(file, settings)?,
            None => self.frontend.audit.close(),
        }
        Ok(())
    }

    /// Starts or changes the pool, unless it is one that is made on demand.
    fn entry_for(&self, pool: &PoolConfig, running: Option<&Arc<Route>>) -> PoolEntry {
        let (database, vaults) = (pool.profile.database.clone(), &self.vaults.of_pool(pool));
        running.inspect(|route| self.pools.reconfigure(route, pool, vaults));
        let start =
            || (!pool.settings.is_on_demand).then(|| Route::new(&database, self.pools.start(pool, vaults, None)));
        let (route, protocol) = (running.cloned().or_else(start), pool_type(pool.protocol));
        PoolEntry { name: pool.name.clone(), database, protocol, route, rules: pool.entry.clone() }
    }

    /// PgBouncer needs no reload to see a change in its `auth_file`, so a user that is taken out must go here too.
    pub async fn watch_auth_file(self: Arc<Self>) {
        let read = || self.config().auth_file.as_deref().and_then(FileVersion::of);
        let (mut applied, mut seen) = (read(), None);
        while self.config().auth_file.is_some() {
            sleep(AUTH_FILE_INTERVAL).await;
            // The file is used only once it has stopped changing, since an editor may have written half of it. A
            // shell's `>` leaves it empty for as long as the command runs.
            let version = read().filter(|version| version.length > 0);
            if version.is_some() && version != applied && version == seen {
                applied = version;
                self.reload_file().await.ok();
            }
            seen = version;
        }
    }

    fn watch_passwords(&self, config: &Config, users: &Users) {
        let mut password_watchers = self.password_watchers.lock();
        let mut before = std::mem::take(&mut *password_watchers);
        for user in &config.users {
            let name = &user.rules.name;
            let Some((known, source)) = users.get(name.as_bytes()).zip(user.password.as_ref()) else { continue };
            let watcher = match before.remove(name) {
                Some(kept) if kept.is_for(source, user.overlap, self) => kept,
                old => PasswordWatcher::start(known.clone(), source.clone(), user.overlap, old.as_ref(), self),
            };
            password_watchers.insert(name.clone(), watcher);
        }
    }

    /// Gives clients `limit` to end their transactions, and then stops the pools that are no longer wanted.
    fn drain_and_stop(&self, clients: Vec<Arc<Borrower>>, routes: Vec<Arc<Route>>, limit: Duration) {
        let (clients, drained) = (clients.iter().map(Arc::downgrade).collect::<Vec<_>>(), self.drained.clone());
        self.runtimes.control.spawn(async move {
            let departure = async {
                while clients.iter().any(|client| client.strong_count() > 0) {
                    sleep(DEPARTURE_POLL).await;
                }
            };
            drained.run_until_cancelled(timeout(limit, departure)).await;
            let remaining = clients.iter().filter_map(|client| client.upgrade());
            remaining.for_each(|client| client.signals.send(Signal::DISMISS | Signal::KILL));
            routes.iter().for_each(|route| route.pool.stop());
        });
    }
}
