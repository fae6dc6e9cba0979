//! The command line.

use std::{
    io::{self, IsTerminal, Write},
    num::NonZeroUsize,
    path::PathBuf,
    process::ExitCode,
};

use clap::{Args, Parser, Subcommand};
use tracing::{error, level_filters::LevelFilter};

use crate::{
    app::{Pooler, check_connections},
    config::{Config, ConfigError, Overrides},
    telemetry::logs,
    text,
};

const BAD_USAGE: u8 = 2;
const MOST_WORKERS: usize = 256;

/// A PostgreSQL connection pooler whose backend credentials come from Vault.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve clients until SIGTERM or Ctrl-C. SIGHUP reloads the config.
    Run(Run),
    /// Check a config file without serving.
    Check(Check),
    /// Read a password from the terminal or standard input, and print a SCRAM verifier for [users.NAME].
    HashPassword,
}

#[derive(Args)]
struct Run {
    /// Serve one pool with no config file: postgres://USER:PASSWORD@HOST/DATABASE
    #[arg(required_unless_present = "config")]
    url: Option<String>,
    /// The config file.
    #[arg(long, short, env = "LEASEPOOL_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where clients connect: HOST:PORT, or a socket directory. May be repeated.
    #[arg(long, value_name = "ADDRESS")]
    listen: Vec<String>,
    /// Where metrics and health are served: HOST:PORT.
    #[arg(long, value_name = "ADDRESS")]
    http: Option<String>,
    /// Threads that relay queries: a number, or `auto` for one for each CPU of the cgroup's quota.
    #[arg(long, default_value = "1", env = "LEASEPOOL_WORKERS", value_name = "N", value_parser = parse_workers)]
    workers: NonZeroUsize,
    /// How log lines are written.
    #[arg(long, value_enum, default_value = "text", env = "LEASEPOOL_LOG_FORMAT")]
    log_format: logs::Format,
    /// error, warn, info, debug or trace.
    #[arg(long, default_value = "info", env = "LEASEPOOL_LOG", value_name = "LEVEL")]
    log_level: LevelFilter,
}

#[derive(Args)]
struct Check {
    /// The config file.
    #[arg(long, short, env = "LEASEPOOL_CONFIG", value_name = "FILE")]
    config: PathBuf,
    /// Also try Vault and each backend, and then revoke what that made.
    #[arg(long)]
    connect: bool,
}

fn parse_workers(text: &str) -> Result<NonZeroUsize, String> {
    if text.eq_ignore_ascii_case("auto") {
        return std::thread::available_parallelism().map_err(|error| format!("cannot count the CPUs: {error}"));
    }
    let count = text.parse().ok().filter(|count: &NonZeroUsize| count.get() <= MOST_WORKERS);
    count.ok_or(format!("expected `auto`, or a number from 1 to {MOST_WORKERS}"))
}

pub fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Run(run) => run.execute(),
        Command::Check(check) => check.execute(),
        Command::HashPassword => hash_password().map(|()| ExitCode::SUCCESS).map_err(ConfigError::new),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::from(BAD_USAGE)
    })
}

impl Run {
    fn execute(self) -> Result<ExitCode, ConfigError> {
        let overrides = Overrides { listen: self.listen, http: self.http };
        let is_from_environment = std::env::var_os("LEASEPOOL_CONFIG").map(PathBuf::from) == self.config;
        let config = match (self.url, self.config) {
            (Some(_), Some(_)) if !is_from_environment => {
                return Err(ConfigError::new("give a URL or --config, not both"));
            }
            (Some(url), _) => Config::for_url(&url, &overrides)?,
            (None, path) => Config::load(&path.unwrap_or_default(), &overrides)?,
        };
        logs::install(self.log_format, self.log_level);

        let outcome = Pooler::bind(config, self.workers).and_then(Pooler::run_until_signal);
        Ok(outcome.inspect_err(|cause| error!("{cause}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS))
    }
}

impl Check {
    fn execute(self) -> Result<ExitCode, ConfigError> {
        let config = Config::load(&self.config, &Overrides::default())?;
        let mut out = io::stdout();
        let names: Vec<_> = config.pools.iter().map(|pool| pool.name.as_str()).collect();
        let passed = writeln!(out, "ok    config: {} is valid; pools: {}", self.config.display(), names.join(", "))
            .and_then(|()| if self.connect { check_connections(&config, &mut out) } else { Ok(true) })
            .inspect_err(|error| eprintln!("error: {error}"));
        Ok(if passed.unwrap_or(false) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

fn hash_password() -> io::Result<()> {
    let typed = if io::stdin().is_terminal() {
        rpassword::prompt_password("Password: ")?
    } else {
        io::read_to_string(io::stdin())?
    };
    match text::unwrapped(&typed) {
        password if password.is_empty() || password.contains('\n') => {
            Err(io::Error::other("expected a password, on one line"))
        }
        password => writeln!(io::stdout(), "{}", postgres_protocol::password::scram_sha_256(password.as_bytes())),
    }
}
