//! Writes the evidence and the advice for each condition.

use std::time::Duration;

use super::{
    Condition, Diagnoser, Finding, Holders, LONG_WAIT, LockWait, NamedClient, OutageCause, Remedy, SECOND, load::WINDOW,
};
use crate::{
    credentials::{CredentialTrouble, FailingStep},
    text,
};

pub const RAISE_BUDGET: &str =
    "Raise the budget if the server has room, or run fewer instances. A larger max_size will not help.";
const RAISE_CAP: &str =
    "Raise that limit if the server has room for more connections. A larger max_size will not help.";
pub const RAISE_MAX_SIZE: &str =
    "Raise max_size if the server has room for more connections, or hold connections for less time.";
const RAISE_SERVER_LIMIT: &str =
    "Raise the server's limit on connections, or close those of other clients. A larger max_size will not help.";
const RAISE_REPLICA_SIZE: &str = "Raise max_size in the pool's `replicas` if the server has room, or add a replica.";
const NOTHING: &str = "Nothing to do.";
const TOO_EARLY: &str = "Look again in a few seconds.";
pub const CHECK: &str = "`leasepool check --connect`";

/// The evidence, the advice, and the command that the advice names.
type Words = (String, String, Option<Remedy>);

pub fn finding(facts: &Diagnoser, condition: Condition) -> Finding {
    let (evidence, advice, remedy) = match condition {
        _ if condition.is_trouble() && !facts.has_trouble(condition) => {
            words("The cause has just gone, but no client has been served since.", TOO_EARLY)
        }
        Condition::Unreachable => unreachable(facts),
        Condition::Paused => paused(facts),
        Condition::Disabled => disabled(facts),
        Condition::CredentialsFailing => credentials_failing(facts),
        Condition::SlowBackend => match &facts.latest.holders.lock_wait {
            Some(wait) => lock_wait(facts, wait),
            None => slow_backend(facts),
        },
        Condition::ClientsFailing => clients_failing(facts),
        Condition::Leak => leak(facts),
        Condition::Undersized => undersized(facts),
        Condition::Burst => {
            let times = facts.load.burst().unwrap_or(0);
            words(format!("Clients queued briefly, {times} times in all, and none was refused."), NOTHING)
        }
        Condition::Healthy => healthy(facts),
    };
    Finding { condition, evidence, advice, remedy }
}

fn words(evidence: impl Into<String>, advice: impl Into<String>) -> Words {
    (evidence.into(), advice.into(), None)
}

fn healthy(facts: &Diagnoser) -> Words {
    let (now, server) = (&facts.latest, facts.product.name);
    if now.is_unused {
        let advice = format!("To test it, connect a client or run {CHECK}.");
        words(format!("The pool is unused and has no backend, so {server} and its login are not checked."), advice)
    } else if let Some(outage) = &now.outage {
        words(format!("A backend could not be opened just now: {}.", outage.error), TOO_EARLY)
    } else if facts.server.is_in_doubt() {
        words(format!("{server} has not answered a check yet."), TOO_EARLY)
    } else if facts.load.is_queue_growing() {
        words("Clients have begun to queue, and it is too early to tell why.", TOO_EARLY)
    } else if let Some(failures) = facts.failures.fresh() {
        words(
            format!("A client has just failed, and it is too early to call that lasting: {}.", failures.last_error),
            TOO_EARLY,
        )
    } else if now.is_replica && now.holders.warned == 0 {
        words("No client is queueing for this replica.", "Run SHOW REPLICAS to see its lag, and whether it gets reads.")
    } else if now.holders.warned > 0 {
        let warned = clients_have(now.holders.warned);
        words(
            format!(
                "No client is queueing. {warned} work or state on a lease that is ending, and will be ended with it."
            ),
            "Search the log for \"a client cannot leave a lease that is draining\", and let that work finish first.",
        )
    } else if now.holders.longest_wait >= LONG_WAIT {
        let longest = display(now.holders.longest_wait);
        words(format!("No client is queueing. The longest query has been running for {longest}."), NOTHING)
    } else if let Some(recent) = facts.load.recent_query_time().filter(|recent| *recent > facts.slow()) {
        words(format!("No client is queueing. The latest queries took {}.", display(recent)), NOTHING)
    } else {
        words("No client is queueing.", NOTHING)
    }
}

fn unreachable(facts: &Diagnoser) -> Words {
    let (now, server) = (&facts.latest, facts.product.name);
    let Some(outage) = facts.server.outage() else {
        let evidence = match facts.server.is_silent() {
            true => format!("{server} has answered no query and no check for {}.", display(facts.server.quiet_for())),
            false => format!("{server} was silent, and has only just answered again."),
        };
        return words(
            evidence,
            format!("Check that the server is not frozen and the network to it works, with {CHECK}."),
        );
    };
    let (cause, advice) = match outage.cause {
        OutageCause::Vault => ("Vault", "Check that Vault is up and unsealed, and run"),
        OutageCause::Command => ("the credentials command", "Mend the command, and run"),
        OutageCause::File => ("the credentials file", "Restore the file, and run"),
        OutageCause::Server => (server, "Check that the server is up and takes this login, with"),
    };
    let rest = match facts.server.is_down() {
        _ if now.is_replica => " Its reads go elsewhere, and leasepool keeps trying.",
        _ if now.is_unused => " The pool is unused now, and tries again when a client comes.",
        true => "",
        false => " The backends that are open still serve.",
    };
    words(
        format!("No backend can be opened, and the cause is {cause}. The error is: {}.{rest}", outage.error),
        format!("{advice} {CHECK}."),
    )
}

fn paused(facts: &Diagnoser) -> Words {
    let waiting = match facts.latest.longest_wait {
        Duration::ZERO => String::new(),
        longest => format!(" The first in the queue has waited for {}.", display(longest)),
    };
    let effect = if facts.latest.is_replica {
        "Its reads go elsewhere."
    } else {
        "Requests wait, and fail after pause_timeout."
    };
    let command = format!("RESUME {}", text::quote_if_needed(&facts.pool, '"'));
    let signal = format!("resume every pool with `kill -USR2 {}` on leasepool's host", std::process::id());
    let remedy = Remedy { command, without_console: Some(signal) };
    (
        format!("The pool was paused by PAUSE, KILL or SIGUSR1. {effect}{waiting}"),
        format!("When the work that it was paused for is done, {}.", remedy.phrase()),
        Some(remedy),
    )
}

fn disabled(facts: &Diagnoser) -> Words {
    let command = format!("ENABLE {}", text::quote_if_needed(&facts.pool, '"'));
    let remedy = Remedy { command, without_console: None };
    (
        "The pool was disabled by DISABLE. It refuses new clients, and serves only those that it had.".to_owned(),
        format!("To take clients again, {}.", remedy.phrase()),
        Some(remedy),
    )
}

fn credentials_failing(facts: &Diagnoser) -> Words {
    let Some(CredentialTrouble { step, error, left, left_if_renewed }) = &facts.latest.credentials else {
        return Words::default();
    };
    let server = facts.product.name;
    let of_vault =
        format!("Fix what that error names. Vault must be up, unsealed and able to reach {server}. Then run {CHECK}.");
    let (cause, advice) = match step {
        FailingStep::VaultLogin => (
            format!("Logins to Vault keep failing: {error}"),
            "Check that Vault is up and unsealed, and that `auth` in [vault] is still valid.".to_owned(),
        ),
        FailingStep::Renewal => (format!("The lease cannot be renewed: {error}"), of_vault),
        FailingStep::VaultRead => (format!("Vault gives no new credentials: {error}"), of_vault),
        FailingStep::FileRead => {
            (format!("The credentials file cannot be used: {error}"), format!("Restore the file, and run {CHECK}."))
        }
        FailingStep::Command => {
            (format!("No credentials can be had: {error}"), format!("Mend the command, and run {CHECK}."))
        }
        FailingStep::DatabaseLogin => (
            format!("{server} refuses the new credentials: {error}"),
            format!("Check how the new user is created, and the server's rules for logins, with {CHECK}."),
        ),
        FailingStep::Expiry => (
            "The lease or its Vault token is near its end, and nothing has renewed or replaced it".to_owned(),
            format!("If you supplied the Vault token, replace it now. Otherwise run {CHECK}."),
        ),
    };
    let outlook = match (left.map(display), left_if_renewed.map(display)) {
        _ if *left == Some(Duration::ZERO) => " The credentials in use have expired.".to_owned(),
        (Some(left), None) => format!(" The credentials in use have {left} left, and then clients will fail."),
        (Some(left), Some(most)) => {
            format!(
                " The credentials in use have {left} left, or {most} if renewals still work. Then clients will fail."
            )
        }
        (None, _) => String::new(),
    };
    let caution = if left.is_some() { " Do not restart leasepool, which would give up the lease." } else { "" };
    words(format!("{cause}.{outlook}"), advice + caution)
}

fn slow_backend(facts: &Diagnoser) -> Words {
    let Holders { slow, longest_wait, .. } = facts.latest.holders;
    let recent = facts.load.recent_query_time().filter(|recent| *recent > facts.slow());
    let seen = match recent {
        Some(recent) => format!("Queries take {}", display(recent)),
        None if slow > 0 => format!("{} waited on the server for up to {}", clients_have(slow), display(longest_wait)),
        None => "Queries have just been slow".to_owned(),
    };
    let (in_use, size, view) = (facts.latest.in_use, facts.latest.max_size, facts.product.activity_view);
    let (usual, verdict) = match facts.usual() {
        Some(usual) => (format!("a query usually takes {}", display(usual)), "A bigger pool will not help. "),
        None => ("no usual time is known yet".to_owned(), ""),
    };
    let held = if in_use > 0 { format!(" Clients hold {in_use} of {size} connections.") } else { String::new() };
    words(
        format!("{seen}, and {usual}.{held}"),
        format!("{verdict}Look in {view} for lock waits, slow plans or an overloaded server."),
    )
}

fn lock_wait(facts: &Diagnoser, wait: &LockWait) -> Words {
    let waiting = format!("{} waited for a lock for up to {}", clients_have(wait.clients), display(wait.longest));
    let (view, useless) = (facts.product.activity_view, "A bigger pool will not help.");
    match (&wait.blocker, wait.blocker_pid) {
        (Some(client), _) => {
            let (remedy, name) = (kill_client(facts, client), &client.description);
            let advice = format!("{useless} If that client may be ended, {}.", remedy.phrase());
            (format!("{waiting}, behind {name}."), advice, Some(remedy))
        }
        (None, Some(pid)) => {
            let (end, server) = ((facts.product.end_session)(pid), facts.product.name);
            let advice =
                format!("{useless} Look that session up in {view}. If it may be ended, run `{end}` on {server}.");
            words(
                format!("{waiting}, behind the server's session {pid}, which is not one of this pool's clients."),
                advice,
            )
        }
        (None, None) => words(format!("{waiting}."), format!("{useless} Look in {view} for what holds the lock.")),
    }
}

fn clients_failing(facts: &Diagnoser) -> Words {
    let (count, error) = facts.failures.fresh().map_or((0, ""), |run| (run.count, &run.last_error));
    words(
        format!("Logins or requests keep failing, {count} so far. The last error was: {error}."),
        "Fix what that error names. If it names a limit, find out why the limit is reached before you raise it.",
    )
}

fn leak(facts: &Diagnoser) -> Words {
    let Holders { leaks, idlers, suspects, .. } = &facts.latest.holders;
    let cure = "Make the app commit or roll back, or set idle_in_transaction_timeout.";
    let Some(first) = suspects.first() else {
        return words("Connections have just been held by clients that did nothing in a transaction.", cure);
    };
    let (count, how) = if *leaks == 0 { (idlers, "while others queue") } else { (leaks, "past leak_threshold") };
    let more = match count.saturating_sub(suspects.len()) {
        0 => String::new(),
        more => format!(", and {more} more"),
    };
    let names = suspects.iter().map(|client| &*client.description).collect::<Vec<_>>().join(", ");
    let (size, remedy) = (facts.latest.max_size, kill_client(facts, first));
    (
        format!("Clients that do nothing in a transaction hold {count} of {size} connections {how}: {names}{more}."),
        format!("{cure} To end client {} now and roll it back, {}.", first.id, remedy.phrase()),
        Some(remedy),
    )
}

fn kill_client(facts: &Diagnoser, client: &NamedClient) -> Remedy {
    let (end, server) = ((facts.product.end_session)(client.backend_pid), facts.product.name);
    Remedy { command: format!("KILL_CLIENT {}", client.id), without_console: Some(format!("run `{end}` on {server}")) }
}

fn undersized(facts: &Diagnoser) -> Words {
    let (now, load) = (&facts.latest, &facts.load);
    let shared = now.cap.as_ref().map(ToString::to_string).or_else(|| now.budget.clone());
    let budget = shared.map(|limit| format!(" The {limit}.")).unwrap_or_default();
    let shared_limit = now.cap.as_ref().map_or(("the budget", RAISE_BUDGET), |cap| (cap.key, RAISE_CAP));
    if now.has_no_share {
        return words(format!("The pool may open no backend.{budget}"), shared_limit.1);
    }
    let usual = facts.usual().map(|usual| format!(" (usually {})", display(usual))).unwrap_or_default();
    let recent = load.recent_query_time().map(|recent| format!(", while queries take {}{usual}", display(recent)));
    let sessions = match now.holders.sessions {
        0 => String::new(),
        count => format!("; {count} are held between transactions, by sessions or pins"),
    };
    let refused = match load.refused() {
        0 => String::new(),
        count => format!(" Requests refused: {count}."),
    };
    let queue = format!("the queue for {} connections grew to {}", now.max_size, load.longest_queue().max(1));
    let mut evidence =
        format!("In the last {} s {queue}{}{sessions}.{refused}{budget}", WINDOW / SECOND, recent.unwrap_or_default());
    let (limit, raise) = match (&now.server_limit, &now.budget) {
        (Some(error), _) => {
            evidence += &format!(" The server takes no more connections: {error}.");
            ("the server's limit", RAISE_SERVER_LIMIT)
        }
        (None, None) if now.is_replica => ("max_size", RAISE_REPLICA_SIZE),
        (None, None) if now.cap.is_none() => ("max_size", RAISE_MAX_SIZE),
        (None, _) => shared_limit,
    };
    let Some(doubt) = doubt_about_growing(facts) else { return words(evidence, raise) };
    let view = facts.product.activity_view;
    let advice = format!(
        "Look in {view} for lock waits, slow plans or an overloaded server. Change {limit} only once you have ruled those out."
    );
    words(format!("{evidence} {doubt}, so the cause may be a slow server."), advice)
}

/// More connections make a slow server slower, so they are advised only if the server is known to keep its usual pace.
fn doubt_about_growing(facts: &Diagnoser) -> Option<&'static str> {
    let (baseline, holders, recent) = (&facts.baseline, &facts.latest.holders, facts.load.recent_query_time());
    if baseline.usual().is_none() {
        Some("No usual query time is known yet")
    } else if recent.is_some_and(|recent| baseline.is_raised(recent)) || holders.slow * 3 > holders.running {
        Some("Queries take longer than usual")
    } else if recent.is_none() && (holders.running > 0 || facts.latest.needs_connection) {
        Some("No query has just finished")
    } else {
        baseline.doubt()
    }
}

fn clients_have(count: usize) -> String {
    if count == 1 { "One client has".to_owned() } else { format!("{count} clients have") }
}

fn display(span: Duration) -> String {
    match span.as_secs_f64() {
        7200.0.. => format!("{} h {} min", span.as_secs() / 3600, span.as_secs() / 60 % 60),
        120.0.. => format!("{} min", span.as_secs() / 60),
        seconds @ 10.0.. => format!("{seconds:.0} s"),
        seconds @ 1.0.. => format!("{seconds:.1} s"),
        seconds @ 0.01.. => format!("{:.0} ms", seconds * 1e3),
        seconds => format!("{:.2} ms", seconds * 1e3),
    }
}
