//! Completes a finding's advice with where to type its command, which depends on the config.

use super::PoolerHandle;
use crate::{
    frontend::ConsoleAccess,
    net::Endpoint,
    pool::{CHECK, Finding},
    text,
};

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
    /// The command that checks the config in force, in backticks.
    check: String,
}

impl<'p, P: PoolerHandle> Adviser<'p, P> {
    pub fn new(pooler: &'p P) -> Self {
        let check = match pooler.config_file() {
            Some(path) => {
                format!("`leasepool check --connect --config {}`", text::quote_for_shell(&path.to_string_lossy()))
            }
            None => format!("{CHECK}, given the URL or the variables that leasepool was started with"),
        };
        Self { pooler, login: console_login(pooler), check }
    }

    /// Returns the shell command that carries out the advice, if it has one and the console would take it.
    fn shell_command(&self, finding: &Finding) -> Option<String> {
        let words = self.pooler.console_client(self.login.as_ref()?, &finding.remedy.as_ref()?.command);
        Some(words.iter().map(|word| text::quote_for_shell(word)).collect::<Vec<_>>().join(" "))
    }

    /// Each command is in backticks.
    pub fn advice(&self, finding: &Finding) -> String {
        self.complete(finding, "`")
    }

    /// The shell command at the end has no backticks, so that it can be copied up to the end of the line.
    pub fn advice_for_terminal(&self, finding: &Finding) -> String {
        self.complete(finding, "")
    }

    fn complete(&self, finding: &Finding, quote: &str) -> String {
        let advice = &finding.advice;
        let Some(remedy) = &finding.remedy else { return advice.replace(CHECK, &self.check) };
        match (self.shell_command(finding), &remedy.without_console) {
            (Some(line), _) if self.login.as_ref().is_some_and(|login| login.user.is_none()) => {
                format!("{advice} In a shell on leasepool's host, as its system user: {quote}{line}{quote}")
            }
            (Some(line), _) => format!("{advice} In a shell on leasepool's host: {quote}{line}{quote}"),
            (None, Some(other_way)) => advice.replace(&remedy.phrase(), other_way),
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
