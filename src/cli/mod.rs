//! The command line. [`main`] parses the `arguments`, loads a [`Config`], and runs the subcommand. `run` hands over to
//! [`Pooler`].

mod arguments;

use std::{
    io::{self, IsTerminal, Write},
    path::Path,
    process::ExitCode,
    time::Duration,
};

use arguments::{Cli, Command, ConfigSource, Run};
use clap::CommandFactory;
use tracing::error;

use crate::{
    app::{Pooler, check_connections},
    config::{Config, ConfigError, Overrides, Variable, import},
    net::tls,
    telemetry::logs,
    text,
};

const BAD_USAGE: u8 = 2;
const HEALTH_TIMEOUT: Duration = Duration::from_secs(3);

pub fn main() -> ExitCode {
    let outcome = match Cli::read().command {
        Command::Run(run) => serve(run),
        Command::Check { source, connect, database } => check(source, connect, database.as_deref()),
        Command::Import { file } => print_import(&file),
        Command::Health { http, live } => Ok(status_of(ask_health(&http, if live { "healthz" } else { "readyz" }))),
        Command::HashPassword => hash_password().map(|()| ExitCode::SUCCESS).map_err(ConfigError::new),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "leasepool", &mut script);
            Ok(status_of(io::stdout().write_all(&script)))
        }
        Command::Man { folder } => {
            let written =
                std::fs::create_dir_all(&folder).and_then(|()| clap_mangen::generate_to(Cli::command(), &folder));
            Ok(status_of(written.map_err(|error| format!("cannot write into {}: {error}", folder.display()))))
        }
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::from(BAD_USAGE)
    })
}

fn status_of(outcome: Result<(), impl std::fmt::Display>) -> ExitCode {
    outcome.inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Also returns where the config came from, for messages.
fn load(
    ConfigSource { url, config, listen, mysql_listen, http }: ConfigSource,
) -> Result<(Config, String), ConfigError> {
    let (overrides, variables) = (Overrides { listen, mysql_listen, http }, Variable::all()?);
    match (url, config, variables.first()) {
        (Some(url), None, None) => Ok((Config::for_url(&url, &overrides)?, "the URL".into())),
        (None, Some(path), None) => Ok((Config::load(&path, &overrides)?, path.display().to_string())),
        (None, None, Some(_)) => Ok((Config::from_variables(variables, &overrides)?, "the environment".into())),
        (None, None, None) => {
            Err(ConfigError::new("a URL, --config or LEASEPOOL__* variables are required; see --help"))
        }
        (.., None) => Err(ConfigError::new("give a URL or --config, not both")),
        (.., Some(one)) => {
            Err(ConfigError::new(format!("{} is set, and such variables do not go with a URL or --config", one.name())))
        }
    }
}

fn serve(run: Run) -> Result<ExitCode, ConfigError> {
    let (config, _) = load(run.source)?;
    let log = logs::install(run.log_format, run.log_level);
    let outcome =
        Pooler::bind(config, run.workers).and_then(|pooler| pooler.reporting(log.dropped.clone()).run_until_signal());
    Ok(outcome.inspect_err(|cause| error!("{cause}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS))
}

fn check(source: ConfigSource, connect: bool, database: Option<&str>) -> Result<ExitCode, ConfigError> {
    let ((config, origin), mut out) = (load(source)?, io::stdout());
    let names: Vec<_> = config.pools.iter().map(|pool| pool.name.as_str()).collect();
    let passed = writeln!(out, "ok    config: {origin} is valid; pools: {}", names.join(", "))
        .and_then(|()| config.notes.iter().try_for_each(|note| writeln!(out, "note  {note}")))
        .and_then(|()| config.warnings().try_for_each(|warning| writeln!(out, "warn  {warning}")))
        .and_then(|()| if connect { check_connections(&config, database, &mut out) } else { Ok(true) })
        .inspect_err(|error| eprintln!("error: {error}"));
    Ok(if passed.unwrap_or(false) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn print_import(file: &Path) -> Result<ExitCode, ConfigError> {
    let imported = import::from_pgbouncer(file)?;
    let status = status_of(io::stdout().write_all(imported.to_string().as_bytes()));
    let count = imported.notes.len();
    eprintln!("Comments at the top of the output list what is not carried over as it was: {count} in all.");
    Ok(status)
}

fn ask_health(address: &str, route: &str) -> Result<(), Box<dyn std::error::Error>> {
    let unused_tls = tls::client_config(&tls::Verify::Nothing, None)?;
    let client =
        reqwest::Client::builder().tls_backend_preconfigured(unused_tls).no_proxy().timeout(HEALTH_TIMEOUT).build()?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let reply = client.get(format!("http://{address}/{route}")).send().await;
        let reply = reply.map_err(|_| format!("no answer from leasepool at {address}"))?;
        if reply.status().is_success() { Ok(()) } else { Err(reply.text().await?.trim().into()) }
    })
}

fn hash_password() -> io::Result<()> {
    let typed = if io::stdin().is_terminal() {
        rpassword::prompt_password("Password: ")?
    } else {
        io::read_to_string(io::stdin())?
    };
    match text::trim_file_text(&typed) {
        password if password.is_empty() || password.contains('\n') => {
            Err(io::Error::other("expected a password, on one line"))
        }
        password => writeln!(io::stdout(), "{}", postgres_protocol::password::scram_sha_256(password.as_bytes())),
    }
}
