//! The console's commands that change something.

use std::{sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use super::{
    PoolerHandle,
    command::{Command, CommandKind},
};
use crate::{
    frontend::{ClientError, ClientErrorKind, Frontend, Restriction, Route},
    pool::Signal,
};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
const ROTATION_TIMEOUT: Duration = Duration::from_secs(10);

/// Returns the command's warnings.
pub async fn execute(command: &Command, pooler: &Arc<impl PoolerHandle>) -> Result<Vec<String>, ClientError> {
    let (frontend, argument) = (pooler.frontend(), command.argument.as_deref());
    match command.kind {
        CommandKind::Reload => {
            let keys = pooler.reload().await.map_err(|error| ClientErrorKind::BadConfig.with(error))?;
            return Ok(keys.iter().map(|key| format!("{key} has changed, and needs a restart")).collect());
        }
        CommandKind::Shutdown(mode) => pooler.shut_down(mode),
        CommandKind::KillClient => kill_client(frontend, argument.unwrap_or_default())?,
        kind => act_on_pools(kind, frontend, &routes_for(kind, frontend, argument)?).await?,
    }
    Ok(Vec::new())
}

/// Returns the pools of the table with this name, or else those whose database has it. With no name, it returns all.
/// The command also holds for such pools that are made later.
fn routes_for(kind: CommandKind, frontend: &Frontend, name: Option<&str>) -> Result<Vec<Arc<Route>>, ClientError> {
    let directory = frontend.directory();
    let is_table = name.is_some_and(|name| directory.entry(name).is_some());
    let is_meant = |route: &Arc<Route>| match name {
        None => true,
        Some(name) if is_table && route.origin.is_none() => route.of_clients().pool.name() == name,
        Some(name) => route.answers_to(name),
    };
    if let Some(name) =
        name.filter(|name| !(is_table || directory.serves(name) || directory.all_routes().iter().any(is_meant)))
    {
        return Err(
            ClientErrorKind::UnknownDatabase.with(format!("no such database: {name}; SHOW DATABASES lists them"))
        );
    }
    match kind {
        CommandKind::Pause | CommandKind::Kill | CommandKind::Resume => {
            directory.on_demand.restrict(Restriction::Paused, name, kind != CommandKind::Resume);
        }
        CommandKind::Disable | CommandKind::Enable => {
            directory.on_demand.restrict(Restriction::Disabled, name, kind == CommandKind::Disable);
        }
        _ => {}
    }
    Ok(directory.all_routes().into_iter().filter(is_meant).collect())
}

async fn act_on_pools(kind: CommandKind, frontend: &Frontend, routes: &[Arc<Route>]) -> Result<(), ClientError> {
    for route in routes {
        let pool = &route.pool;
        match kind {
            CommandKind::Pause => pool.pause(),
            CommandKind::Resume => pool.resume(),
            CommandKind::Reconnect => pool.reconnect(),
            // Without leases, each new connection reads the secret anew.
            CommandKind::Rotate if !pool.credentials().broker.rotate() => pool.reconnect(),
            CommandKind::Rotate | CommandKind::WaitClose => {}
            CommandKind::Disable | CommandKind::Enable => pool.set_disabled(kind == CommandKind::Disable),
            CommandKind::Kill => {
                pool.pause();
                let clients = if route.primary.is_some() { pool.holders() } else { frontend.clients.of_route(route) };
                clients.iter().for_each(|borrower| borrower.signals.send(Signal::KILL));
            }
            // These do not act on pools. They are listed so that a new command cannot be forgotten here.
            CommandKind::Show(_) | CommandKind::Ignored => {}
            CommandKind::Reload | CommandKind::Shutdown(_) | CommandKind::KillClient => {}
        }
    }
    match kind {
        CommandKind::Pause | CommandKind::WaitClose => {
            let resumed = || routes.iter().find(|route| kind == CommandKind::Pause && !route.pool.is_paused());
            wait_while(|| resumed().is_none() && routes.iter().any(|route| route.pool.has_connections_to_close()))
                .await;
            if let Some(route) = resumed() {
                let text = format!("pool \"{}\" was resumed before the pause was complete", route.pool.name());
                return Err(ClientErrorKind::Incomplete.with(text));
            }
        }
        CommandKind::Rotate => {
            let blocker = || {
                routes
                    .iter()
                    .find_map(|route| Some((route.pool.name(), route.pool.credentials().broker.rotation_blocker()?)))
            };
            timeout(ROTATION_TIMEOUT, wait_while(|| blocker().is_some())).await.ok();
            if let Some((pool, why)) = blocker() {
                let text = format!("pool \"{pool}\" still has its old credentials, and keeps trying: {why}");
                return Err(ClientErrorKind::Incomplete.with(text));
            }
        }
        _ => {}
    }
    Ok(())
}

async fn wait_while(condition: impl Fn() -> bool) {
    while condition() {
        sleep(POLL_INTERVAL).await;
    }
}

fn kill_client(frontend: &Frontend, id: &str) -> Result<(), ClientError> {
    let found = frontend.clients.all().into_iter().find(|client| id.parse() == Ok(client.borrower.id));
    let unknown = || ClientErrorKind::UnknownClient.with(format!("no client has the id {id}; SHOW CLIENTS lists them"));
    found.map(|client| client.borrower.signals.send(Signal::KILL)).ok_or_else(unknown)
}
