//! The audit trail. The test of the documented commands needs `jq`, and `make test-identity` runs it.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{
    audit::{AUDIT, fields},
    pooler::{PASSWORD, Pooler, check, users},
    postgres::Postgres,
    project_file, run,
    vault::{CREDS, Vault, dynamic_pool},
    wait_for,
    wire::query,
};

const NOW: &str = r#"to_char(clock_timestamp() AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US')"#;

fn on_vault(postgres: &Postgres, vault: &Vault, audit: &str) -> Pooler {
    let pool = dynamic_pool(postgres, "check_interval = '1s'", "max_size = 1");
    Pooler::start(&format!("{}{}{pool}{AUDIT}{audit}", vault.table(json!({})), users(&["orders"])))
}

#[test]
fn the_trail_follows_a_client_across_leases_and_holds_no_secret() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 600, 600);
    let mut pooler = on_vault(&postgres, &vault, "");
    let (mut client, mut console) = (pooler.connect_with("orders", &[("application_name", "a\"b")]), pooler.console());
    let mut leases = Vec::new();
    for round in 0..3 {
        let backend =
            [(); 5].map(|()| client.value("SELECT session_user || ' ' || pg_backend_pid() -- HUSH"))[4].clone();
        wait_for("one lease", || vault.leases().len() == 1);
        let id = format!("{CREDS}/{}", vault.leases()[0]);
        assert_eq!(console.rows("SHOW SERVERS")[0]["lease_id"], id);
        assert_eq!(console.rows("SHOW CREDENTIALS").last().unwrap()["lease_id"], id);
        leases.push(format!("orders {id} {backend}"));
        match round {
            0 => drop(console.value("ROTATE orders")),
            1 => vault.revoke_leases(),
            _ => break,
        }
        pooler.audited("lease_revoked", round + 1);
    }
    pooler.log_in("app", "wrong-HUSH", "orders").unwrap_err();
    pooler.try_connect("orders", &[("options", "HUSH")]).unwrap_err();
    let address = client.socket.get_ref().local_addr().unwrap();
    client.quit();
    drop(console);
    pooler.audited("logout", 2);
    assert!(pooler.stop().success());

    let (used, of_backend) = (pooler.trail("lease_used"), "pool lease_id database_user backend_pid");
    assert_eq!(fields(&used, of_backend), leases);
    assert_eq!(fields(&used, "client_id user address application_name"), vec![format!("1 app {address} a\"b"); 3]);
    assert_eq!(fields(&pooler.trail("backend_opened"), of_backend), leases);
    assert_eq!(fields(&pooler.trail("backend_closed"), of_backend), leases);
    let of_lease = "pool lease_id database_user";
    assert_eq!(fields(&pooler.trail("lease_issued"), of_lease), fields(&used, of_lease));
    assert_eq!(fields(&pooler.trail("lease_revoked"), of_lease), fields(&used, of_lease));
    assert_eq!(fields(&pooler.trail("lease_revoked"), "by")[..1], ["leasepool"]);
    assert_eq!(
        fields(&pooler.trail("login"), "client_id user pool method"),
        ["1 app orders password", "2 ops null password"]
    );
    assert_eq!(fields(&pooler.trail("logout"), "reason"), ["left"; 2]);
    assert_eq!(fields(&pooler.trail("console"), "user command allowed"), ["ops ROTATE orders true"]);
    assert_eq!(fields(&pooler.trail("refusal"), "user database reason"), ["app orders password", "null null protocol"]);
    let text = fs::read_to_string(pooler.audit_file()).unwrap();
    assert!(!text.contains("HUSH") && !text.contains(PASSWORD) && !text.contains("\"transaction\""), "{text}");
}

#[test]
fn a_lease_that_outlives_the_process_is_recorded() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 600, 600);
    let mut pooler = on_vault(&postgres, &vault, "");
    vault.seal();
    pooler.stop();
    let [issued, abandoned] = ["lease_issued", "lease_abandoned"].map(|event| fields(&pooler.trail(event), "lease_id"));
    assert_eq!((abandoned.len(), &abandoned), (1, &issued));
}

#[test]
fn each_transaction_has_a_line_that_encloses_its_time_on_the_server() {
    let postgres = Postgres::start();
    for mode in ["transaction", "session"] {
        let pooler = Pooler::for_shop(&postgres, &format!("mode = '{mode}'\n{AUDIT}transactions = true"));
        let (mut client, probe) = (pooler.connect("shop"), format!("SELECT pg_backend_pid() || ' ' || {NOW}"));
        let mut seen = vec![client.value(&probe)];
        client.value("BEGIN");
        seen.push(client.value(&probe));
        client.value("COMMIT");
        client.send(&[&query("SELECT 1").repeat(3)]);
        (0..3).for_each(|_| drop(client.until(b'Z')));
        client.value("BEGIN");
        seen.push(client.value(&probe));
        drop(client);

        pooler.audited("logout", 1);
        let lines = pooler.trail("transaction");
        assert_eq!(fields(&lines, "finished"), ["true", "true", "true", "true", "true", "false"], "{mode}");
        for (line, seen) in [0, 1, 5].map(|place| &lines[place..=place]).into_iter().zip(seen) {
            let [began, ended] = ["began", "ended"].map(|key| fields(line, &format!("backend_pid {key}")).remove(0));
            assert!(began <= seen && seen <= ended, "{mode}: {seen} is not within {began} and {ended}");
        }
    }
}

#[test]
fn a_client_that_takes_its_lock_to_another_backend_is_followed_there() {
    let postgres = Postgres::start();
    let pooler = Pooler::with_admin(&postgres, &format!("{AUDIT}transactions = true"));
    let mut client = pooler.connect("shop");
    let mut pids = vec![client.value("SELECT pg_backend_pid(), pg_advisory_lock(1)")];
    pooler.console().value("RECONNECT");
    wait_for("the move", || {
        pids.push(client.value("SELECT pg_backend_pid()"));
        pids.last() != pids.first()
    });
    assert_eq!(fields(&pooler.audited("transaction", pids.len()), "backend_pid"), pids);
}

#[test]
fn a_reload_turns_the_trail_on_and_sighup_reopens_it_even_with_a_bad_config() {
    let postgres = Postgres::start();
    let plain = format!("[pools.shop]\n{}\nmode = 'session'\n", postgres.pool_url());
    let pooler = Pooler::start(&plain);
    let mut holder = pooler.connect("shop");
    holder.value("SELECT 1");
    assert!(!pooler.get("/metrics").1.contains("audit_lines"));
    pooler.reload(&(plain.clone() + AUDIT));
    assert_eq!(fields(&pooler.audited("lease_used", 1), "client_id database_user lease_id"), ["1 app null"]);

    for (round, config) in [plain.clone() + AUDIT, "nonsense".to_owned()].iter().enumerate() {
        fs::rename(pooler.audit_file(), pooler.audit_file().with_extension("old")).unwrap();
        pooler.reload(config);
        let _client = pooler.connect("shop");
        assert_eq!(pooler.audited("login", 1)[0]["client_id"], round + 2);
    }
    let error = String::from_utf8(check(&(plain + "[audit]\nfile = 'none/audit.jsonl'"), &[]).stderr).unwrap();
    assert!(error.contains("audit.file: its folder does not exist"), "{error}");
}

#[test]
fn an_output_that_nobody_reads_never_holds_up_a_query() {
    let postgres = Postgres::start();
    for when_full in ["drop", "refuse"] {
        let audit = format!("[audit]\nfile = '-'\ntransactions = true\nqueue_bytes = 4096\nwhen_full = '{when_full}'");
        let config = format!("{}[pools.shop]\n{}\n{audit}", users(&["shop"]), postgres.pool_url());
        let mut pooler = Pooler::launch(&config, |command| _ = command.stdout(Stdio::piped()));
        pooler.wait_until_ready();
        let mut client = pooler.connect("shop");
        (0..1000).for_each(|_| assert_eq!(client.value("SELECT 1"), "1"));
        let dropped = pooler.metric("audit_lines_dropped_total", &[]);
        assert!(dropped > 0.0 && pooler.metric("audit_queue_bytes", &[]) < 20_000.0);
        match pooler.try_connect("shop", &[]) {
            Ok(_) => assert_eq!(when_full, "drop"),
            Err(error) => error.assert_error("FATAL", "57P03", "audit trail cannot be written"),
        }
        assert_eq!(pooler.get("/readyz").0, if when_full == "drop" { 200 } else { 503 });
        assert_eq!(pooler.metric("login_failures_total", &["audit"]), f64::from(when_full == "refuse"));
        pooler.console().quit();

        let output = BufReader::new(pooler.process.child.stdout.take().unwrap());
        let reader =
            std::thread::spawn(|| output.lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect());
        pooler.wait_for_metric("audit_queue_bytes", &[], 0);
        pooler.connect("shop").quit();
        pooler.process.signal(Signal::TERM);
        let lines: Vec<Value> = reader.join().unwrap();
        assert!(lines.iter().filter_map(|line| line["count"].as_f64()).sum::<f64>() >= dropped);
        assert_eq!(lines.last().unwrap()["event"], "backend_closed");
    }
}

/// Runs one of the commands in the docs, with other values for its two arguments. Returns the applications it names.
fn documented_jq(pooler: &Pooler, place: usize, values: [&str; 2]) -> Vec<String> {
    let page = fs::read_to_string(project_file("docs/audit.md")).unwrap();
    let command = page.split("```sh\n").nth(place + 1).unwrap().split("```").next().unwrap();
    let examples =
        [["v-kubernet-team_sho-Qx81-1798725727", "2026-12-31 14:05:00"], ["4711", "2026-12-31 14:05:00.123 UTC"]];
    let command = command.replace(examples[place][0], values[0]).replace(examples[place][1], values[1]);
    let output = run(Command::new("sh").args(["-c", &command]).current_dir(pooler.folder.path()));
    output.lines().map(|line| line.split('\t').nth(2).unwrap().to_owned()).collect()
}

#[test]
#[ignore = "needs jq"]
fn the_documented_commands_name_the_clients() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 600, 600);
    let mut pooler = on_vault(&postgres, &vault, "transactions = true");
    let use_as = |name| {
        let mut client = pooler.connect_with("orders", &[("application_name", name)]);
        (client.value(&format!("SELECT pg_backend_pid() || ' ' || {NOW}")), client)
    };
    let [(_, gone), (statement, _first), (_, second)] = ["gone", "first", "second"].map(use_as);
    gone.quit();
    pooler.audited("logout", 1);
    let activity =
        "SELECT usename || '|' || (now() AT TIME ZONE 'UTC') || '+00' FROM pg_stat_activity WHERE usename ^@ 'v-'";
    let seen = postgres.sql(activity);
    second.quit();
    let _late = use_as("late");
    fs::rename(pooler.audit_file(), pooler.audit_file().with_extension("jsonl.1")).unwrap();
    pooler.console().value("RELOAD; ROTATE orders");
    let _rotated = use_as("rotated");
    pooler.stop();
    run(Command::new("gzip").arg(pooler.audit_file().with_extension("jsonl.1")));
    fs::write(pooler.audit_file().with_extension("jsonl.2"), "{\"time\":\"20\n").unwrap();

    assert_eq!(documented_jq(&pooler, 0, seen.split_once('|').unwrap().into()), ["first", "second"]);
    let (pid, at) = statement.split_once(' ').unwrap();
    for at in [at.to_owned(), at.replace('T', " ") + " UTC"] {
        assert_eq!(documented_jq(&pooler, 1, [pid, &at]), ["first"]);
    }
}
