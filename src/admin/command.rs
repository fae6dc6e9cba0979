//! Parses the console's commands.
//!
//! To add a command, give it a row in [`GRAMMAR`]. Then answer it in `show`, or run it in `actions`.

use std::fmt;

use super::StopMode;
use crate::{
    frontend::{ClientError, ClientErrorKind},
    text,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ShowTopic {
    Pools,
    Clients,
    Servers,
    Stats,
    StatsTotals,
    StatsAverages,
    Databases,
    Lists,
    Users,
    Config,
    State,
    Version,
    Help,
    Leaks,
    Credentials,
    Diagnosis,
    Budgets,
    Replicas,
    Routines,
    Totals,
    Sockets,
    ActiveSockets,
    /// A table of PgBouncer's about something that leasepool does not have. It has these columns, and no rows.
    Empty(&'static [&'static str]),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CommandKind {
    Show(ShowTopic),
    Pause,
    Resume,
    Reconnect,
    Reload,
    Kill,
    KillClient,
    Disable,
    Enable,
    WaitClose,
    Shutdown(StopMode),
    Rotate,
    /// Drivers send these unasked, so they succeed and do nothing. The argument of a SET or RESET is the name of its
    /// setting.
    Ignored,
}

const FOR_TOOLS: &str = "always empty; for tools that ask PgBouncer";

const fn empty(columns: &'static [&'static str]) -> CommandKind {
    CommandKind::Show(ShowTopic::Empty(columns))
}

/// Each row has a command's words, its argument, its kind and its help. An argument in brackets is optional.
pub const GRAMMAR: &[(&str, &str, CommandKind, &str)] = &[
    ("SHOW DIAGNOSIS", "", CommandKind::Show(ShowTopic::Diagnosis), "what is wrong with each pool, and what to do"),
    ("SHOW POOLS", "", CommandKind::Show(ShowTopic::Pools), "clients and backends of each pool, by state"),
    ("SHOW CLIENTS", "", CommandKind::Show(ShowTopic::Clients), "each client, and the backend that it holds"),
    ("SHOW SERVERS", "", CommandKind::Show(ShowTopic::Servers), "each backend, and the client that holds it"),
    ("SHOW LEAKS", "", CommandKind::Show(ShowTopic::Leaks), "clients idle in a transaction past leak_threshold"),
    ("SHOW CREDENTIALS", "", CommandKind::Show(ShowTopic::Credentials), "generations of credentials, without secrets"),
    ("SHOW BUDGETS", "", CommandKind::Show(ShowTopic::Budgets), "each pool's share of its budget, and its demand"),
    (
        "SHOW REPLICAS",
        "",
        CommandKind::Show(ShowTopic::Replicas),
        "each replica's lag and reads, and why reads fell back",
    ),
    ("SHOW ROUTINES", "", CommandKind::Show(ShowTopic::Routines), "stored code that may leave session state, and why"),
    ("SHOW STATS", "", CommandKind::Show(ShowTopic::Stats), "totals since the start, and averages over a minute"),
    ("SHOW STATS_TOTALS", "", CommandKind::Show(ShowTopic::StatsTotals), "the totals alone"),
    ("SHOW STATS_AVERAGES", "", CommandKind::Show(ShowTopic::StatsAverages), "the averages alone"),
    ("SHOW TOTALS", "", CommandKind::Show(ShowTopic::Totals), "the figures of SHOW STATS, over all pools"),
    ("SHOW DATABASES", "", CommandKind::Show(ShowTopic::Databases), "where each pool connects, and its limits"),
    ("SHOW LISTS", "", CommandKind::Show(ShowTopic::Lists), "how many there are of each thing"),
    ("SHOW USERS", "", CommandKind::Show(ShowTopic::Users), "configured users"),
    ("SHOW CONFIG", "", CommandKind::Show(ShowTopic::Config), "the config in force, without secrets"),
    ("SHOW STATE", "", CommandKind::Show(ShowTopic::State), "whether all pools are paused"),
    ("SHOW VERSION", "", CommandKind::Show(ShowTopic::Version), "leasepool's version"),
    ("SHOW SOCKETS", "", CommandKind::Show(ShowTopic::Sockets), "clients and backends in one list"),
    ("SHOW ACTIVE_SOCKETS", "", CommandKind::Show(ShowTopic::ActiveSockets), "the same, without those that are idle"),
    ("SHOW MEM", "", empty(&["name", "size", "used", "free", "memtotal"]), FOR_TOOLS),
    ("SHOW DNS_HOSTS", "", empty(&["hostname", "ttl", "addrs"]), FOR_TOOLS),
    ("SHOW DNS_ZONES", "", empty(&["zonename", "serial", "count"]), FOR_TOOLS),
    ("SHOW PEERS", "", empty(&["peer_id", "host", "port", "pool_size"]), FOR_TOOLS),
    (
        "SHOW PEER_POOLS",
        "",
        empty(&["peer_id", "cl_active_cancel_req", "cl_waiting_cancel_req", "sv_active_cancel", "sv_login"]),
        FOR_TOOLS,
    ),
    ("SHOW HELP", "", CommandKind::Show(ShowTopic::Help), "this list"),
    ("PAUSE", "[pool]", CommandKind::Pause, "queue new requests, and wait until every backend has closed"),
    ("RESUME", "[pool]", CommandKind::Resume, "serve again after PAUSE or KILL"),
    ("RECONNECT", "[pool]", CommandKind::Reconnect, "replace each backend when its transaction ends"),
    ("WAIT_CLOSE", "[pool]", CommandKind::WaitClose, "wait until the backends that are to be replaced have closed"),
    ("ROTATE", "[pool]", CommandKind::Rotate, "get new credentials now, and move to them"),
    ("DISABLE", "pool", CommandKind::Disable, "refuse new clients"),
    ("ENABLE", "pool", CommandKind::Enable, "take new clients again"),
    ("KILL", "pool", CommandKind::Kill, "end every client now, and pause"),
    ("KILL_CLIENT", "id", CommandKind::KillClient, "end one client now"),
    ("RELOAD", "", CommandKind::Reload, "read the config file again"),
    (
        "SHUTDOWN WAIT_FOR_CLIENTS",
        "",
        CommandKind::Shutdown(StopMode::WaitForClients),
        "stop once all clients have left",
    ),
    ("SHUTDOWN WAIT_FOR_SERVERS", "", CommandKind::Shutdown(StopMode::WaitForServers), "stop once no backend is held"),
    ("SHUTDOWN", "", CommandKind::Shutdown(StopMode::Drain), "stop once open transactions have ended"),
];
const IGNORED: [&str; 7] = ["SET", "RESET", "BEGIN", "COMMIT", "ROLLBACK", "DISCARD", "DEALLOCATE"];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Command {
    pub kind: CommandKind,
    /// Its first word, which is also its tag.
    pub name: &'static str,
    pub argument: Option<String>,
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)?;
        self.argument.iter().try_for_each(|argument| write!(f, " {argument}"))
    }
}

fn invalid(why: impl fmt::Display) -> ClientError {
    ClientErrorKind::Syntax.with(format!("invalid command: {why}"))
}

pub fn parse(text: &str) -> Result<Vec<Command>, ClientError> {
    split(text)?.iter().filter(|words| !words.is_empty()).map(|words| parse_command(words)).collect()
}

/// Returns the words of each command, without quotes and comments.
fn split(mut rest: &str) -> Result<Vec<Vec<String>>, ClientError> {
    let (mut commands, mut words) = (Vec::new(), Vec::new());
    loop {
        rest = rest.trim_start_matches(|next: char| next.is_whitespace() || next == '\u{feff}');
        let after = |end: &str| rest[2..].split_once(end).map_or("", |(_, after)| after);
        rest = match rest.chars().next() {
            None => break,
            Some(_) if rest.starts_with("--") => after("\n"),
            Some(_) if rest.starts_with("/*") => after("*/"),
            Some(';') => {
                commands.push(std::mem::take(&mut words));
                &rest[1..]
            }
            Some(quote @ ('"' | '\'')) => {
                let (word, after) = text::unquote(rest, quote).ok_or_else(|| invalid("a quote is not closed"))?;
                words.push(word);
                after
            }
            Some(_) => {
                let (word, after) = rest.split_at(
                    rest.find(|next: char| next.is_whitespace() || ";\"'".contains(next)).unwrap_or(rest.len()),
                );
                words.push(word.to_owned());
                after
            }
        };
    }
    commands.push(words);
    Ok(commands)
}

fn parse_command(words: &[String]) -> Result<Command, ClientError> {
    let arguments_after = |phrase: &str| {
        let (given, arguments) = words.split_at_checked(phrase.split(' ').count())?;
        given.join(" ").eq_ignore_ascii_case(phrase).then_some(arguments)
    };
    if let Some(name) = IGNORED.into_iter().find(|name| arguments_after(name).is_some()) {
        let setting = words.get(1).filter(|_| matches!(name, "SET" | "RESET"));
        let argument = setting.and_then(|word| word.split('=').next()).map(str::to_lowercase);
        return Ok(Command { kind: CommandKind::Ignored, name, argument });
    }
    let Some((&(phrase, wanted, kind, _), arguments)) =
        GRAMMAR.iter().find_map(|rule| Some((rule, arguments_after(rule.0)?)))
    else {
        let phrases: Vec<_> = GRAMMAR.iter().map(|(phrase, ..)| phrase.to_lowercase()).collect();
        let meant = text::closest(&words[..words.len().min(2)].join(" "), phrases.iter().map(String::as_str));
        let guess = meant.map(|meant| format!("did you mean {}? ", meant.to_uppercase())).unwrap_or_default();
        return Err(invalid(format!("{guess}SHOW HELP lists the commands")));
    };
    match arguments {
        [] if wanted.is_empty() || wanted.starts_with('[') => {}
        [_] if !wanted.is_empty() => {}
        _ => return Err(invalid(format!("write {}", [phrase, wanted].join(" ").trim_end()))),
    }
    Ok(Command { kind, name: phrase.split(' ').next().unwrap_or(phrase), argument: arguments.first().cloned() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_are_read_as_people_and_drivers_write_them() {
        let text = " show\n Pools ;; /* ; */ pause \"a \"\"b\"\";c\"; -- x; y\nKILL_CLIENT '7';SET a='b;c'; shutdown wait_for_servers; RESUME my-db";
        let read: Vec<_> = parse(text).unwrap().iter().map(Command::to_string).collect();
        assert_eq!(read, ["SHOW", "PAUSE a \"b\";c", "KILL_CLIENT 7", "SET a", "SHUTDOWN", "RESUME my-db"]);
    }

    #[test]
    fn a_mistake_is_named_and_nothing_before_it_runs() {
        for (text, words) in [
            ("PAUSE; SHOW POOL", "did you mean SHOW POOLS?"),
            ("KILL", "write KILL pool"),
            ("PAUSE a b", "write PAUSE [pool]"),
            ("SHUTDOWN now", "write SHUTDOWN"),
            ("PAUSE \"é", "a quote is not closed"),
            ("é", "SHOW HELP"),
        ] {
            assert!(parse(text).unwrap_err().text.contains(words), "{text}: {:?}", parse(text));
        }
    }
}
