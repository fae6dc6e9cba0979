//! Completes a finding's advice with where to type its command, which depends on the config.

use super::PoolerHandle;
use crate::{frontend::ConsoleAccess, net::Endpoint, pool::Finding, text};

const NO_ADMIN: &str = "This config lets nobody give the console commands: that needs a user with `admin = true`, or a \
    socket directory in listen.address.";

/// The way in to the console for someone who may give it commands.
pub struct ConsoleLogin {
    pub endpoint: Endpoint,
    /// This is `None` on a Unix socket, where leasepool's own system user needs no login.
    pub user: Option<String>,
    pub database: &'static str,
}

pub struct Adviser<'p, P> {
    pooler: &'p P,
    login: Option<ConsoleLogin>,
}

impl<'p, P: PoolerHandle> Adviser<'p, P> {
    pub fn new(pooler: &'p P) -> Self {
        Self { pooler, login: console_login(pooler) }
    }

    /// Returns the shell command that carries out the advice, if it has one and the console would take it.
    fn shell_command(&self, finding: &Finding) -> Option<String> {
        let words = self.pooler.console_client(self.login.as_ref()?, &finding.remedy.as_ref()?.command);
        Some(words.iter().map(|word| text::quote_for_shell(word)).collect::<Vec<_>>().join(" "))
    }

    pub fn advice(&self, finding: &Finding) -> String {
        let Finding { advice, remedy: Some(remedy), .. } = finding else { return finding.advice.clone() };
        match (self.shell_command(finding), &remedy.without_console) {
            (Some(line), _) if self.login.as_ref().is_some_and(|login| login.user.is_none()) => {
                format!("{advice} In a shell on leasepool's host, as its system user: `{line}`")
            }
            (Some(line), _) => format!("{advice} In a shell on leasepool's host: `{line}`"),
            (None, Some(other_way)) => format!("{advice} {NO_ADMIN} {other_way}"),
            (None, None) => format!("{advice} {NO_ADMIN}"),
        }
    }
}

/// Prefers an admin, who need not be leasepool's system user.
fn console_login(pooler: &impl PoolerHandle) -> Option<ConsoleLogin> {
    let (directory, endpoints) = (pooler.frontend().directory(), pooler.endpoints());
    let database = directory.console_name()?;
    let socket = endpoints.iter().find(|endpoint| matches!(endpoint, Endpoint::Unix(_)));
    let admin = directory.users.all().into_iter().find(|user| user.admin == Some(ConsoleAccess::Full));
    let user = admin.map(|admin| admin.name.clone());
    let endpoint = if user.is_some() { endpoints.first() } else { socket };
    Some(ConsoleLogin { endpoint: endpoint?.clone(), user, database })
}
