//! The subcommands and their flags. The doc comments here are the text of `--help`.

use std::{num::NonZeroUsize, path::PathBuf};

use clap::{
    Arg, Args, CommandFactory, FromArgMatches, Parser, Subcommand,
    error::{ContextKind, ContextValue},
    parser::ValueSource,
};
use tracing::level_filters::LevelFilter;

use crate::{config::DEFAULT_HTTP, telemetry::logs, text};

const MAX_WORKERS: usize = 256;
const EXAMPLES: &str = "\
Examples:
  leasepool run postgres://app:secret@db.example/orders
  leasepool check --config leasepool.toml --connect
  leasepool run --config leasepool.toml --workers auto
  leasepool import /etc/pgbouncer/pgbouncer.ini > leasepool.toml
  leasepool completions bash > /etc/bash_completion.d/leasepool

The exit status is 0 on success, 2 for bad usage or config, and 1 otherwise.";
const RUN_EXAMPLES: &str = "\
With no file and no URL, each key of the config is a variable: LEASEPOOL__, and then its path in upper case.

Examples:
  leasepool run postgres://app:secret@db.example/orders --listen 127.0.0.1:5432
  leasepool run --config leasepool.toml --log-format json
  LEASEPOOL__POOLS__ORDERS__URL=postgres://app:secret@db.example LEASEPOOL__POOLS__ORDERS__MAX_SIZE=5 leasepool run";

/// A connection pooler for PostgreSQL, MariaDB and MySQL whose backend credentials come from Vault.
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Serve clients until SIGTERM or Ctrl-C. SIGHUP reloads the config, SIGUSR1 pauses and SIGUSR2 resumes.
    #[command(after_help = RUN_EXAMPLES)]
    Run(Run),
    /// Check a config without serving.
    Check {
        #[command(flatten)]
        source: ConfigSource,
        /// Also try Vault and each backend, and then revoke what that made.
        #[arg(long)]
        connect: bool,
        /// The name with which --connect tries the pools that are patterns.
        #[arg(long, requires = "connect", value_name = "NAME")]
        database: Option<String>,
    },
    /// Print the config that does what a pgbouncer.ini does, with comments on what is not carried over.
    Import {
        /// PgBouncer's config file.
        file: PathBuf,
    },
    /// Ask a running leasepool whether it is ready, for a container's health check.
    Health {
        /// Where it serves HTTP.
        #[arg(long, default_value = DEFAULT_HTTP, env = "LEASEPOOL_HTTP", value_name = "ADDRESS")]
        http: String,
        /// Only ask whether it runs.
        #[arg(long)]
        live: bool,
    },
    /// Read a password from the terminal or standard input, and print a SCRAM verifier for [users.NAME].
    HashPassword,
    /// Print a shell's completion script.
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder, such as /usr/local/share/man/man1.
    Man { folder: PathBuf },
}

/// One of these, or else `LEASEPOOL__*` variables.
#[derive(Args)]
pub struct ConfigSource {
    /// One pool with no config file: postgres://USER:PASSWORD@HOST/DATABASE, or the same with mysql://
    #[arg(env = "LEASEPOOL_URL", hide_env_values = true)]
    pub url: Option<String>,
    /// The config file, or a pgbouncer.ini.
    #[arg(long, short, env = "LEASEPOOL_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Where PostgreSQL clients connect: HOST:PORT, or a socket directory. Several may be given.
    #[arg(long, env = "LEASEPOOL_LISTEN", value_name = "ADDRESS", value_delimiter = ',')]
    pub listen: Vec<String>,
    /// Where MariaDB and MySQL clients connect: HOST:PORT, or a socket's path. Several may be given.
    #[arg(long, env = "LEASEPOOL_MYSQL_LISTEN", value_name = "ADDRESS", value_delimiter = ',')]
    pub mysql_listen: Vec<String>,
    /// Where metrics and health are served: HOST:PORT.
    #[arg(long, env = "LEASEPOOL_HTTP", value_name = "ADDRESS")]
    pub http: Option<String>,
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub source: ConfigSource,
    /// Threads that relay queries: a number, or `auto` for one for each CPU of the cgroup's quota.
    #[arg(long, default_value = "1", env = "LEASEPOOL_WORKERS", value_name = "N", value_parser = parse_workers)]
    pub workers: NonZeroUsize,
    /// How log lines are written.
    #[arg(long, value_enum, ignore_case = true, default_value = "text", env = "LEASEPOOL_LOG_FORMAT")]
    pub log_format: logs::LogFormat,
    /// error, warn, info, debug or trace.
    #[arg(long, default_value = "info", env = "LEASEPOOL_LOG", value_name = "LEVEL")]
    pub log_level: LevelFilter,
}

impl Cli {
    /// Exits on bad usage. An empty variable is unset, and what is typed wins over `LEASEPOOL_CONFIG` and `LEASEPOOL_URL`.
    pub fn read() -> Self {
        let unless_empty = |option: Arg| match option.get_env().and_then(std::env::var_os) {
            Some(value) if value.is_empty() => option.env(None),
            _ => option,
        };
        let matches = Self::command()
            .mut_subcommands(|command| command.mut_args(unless_empty))
            .try_get_matches()
            .unwrap_or_else(|mut error| {
                for kind in [ContextKind::InvalidArg, ContextKind::InvalidSubcommand, ContextKind::InvalidValue] {
                    if error.get(kind).is_some_and(|value| text::looks_like_secret(&value.to_string())) {
                        error.insert(kind, ContextValue::String("[may hold a password]".into()));
                    }
                }
                error.exit()
            });
        let mut cli = Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        if let (Command::Run(Run { source, .. }) | Command::Check { source, .. }, Some((_, given))) =
            (&mut cli.command, matches.subcommand())
        {
            match ["url", "config"].map(|id| given.value_source(id) == Some(ValueSource::CommandLine)) {
                [true, false] => source.config = None,
                [false, true] => source.url = None,
                _ => {}
            }
        }
        cli
    }
}

fn parse_workers(text: &str) -> Result<NonZeroUsize, String> {
    if text.eq_ignore_ascii_case("auto") {
        return std::thread::available_parallelism().map_err(|error| format!("cannot count the CPUs: {error}"));
    }
    let count = text.parse().ok().filter(|count: &NonZeroUsize| count.get() <= MAX_WORKERS);
    count.ok_or(format!("expected `auto`, or a number from 1 to {MAX_WORKERS}"))
}
