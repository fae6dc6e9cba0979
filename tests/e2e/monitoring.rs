//! The page in a browser, and the metrics, alerts and dashboard in Prometheus.
//!
//! The ignored tests need Chromium, Prometheus and promtool, and `make test-monitoring` runs them.

use std::{
    fs::{self, File},
    process::Command,
};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{
    Process,
    audit::AUDIT,
    folder, free_port, http,
    load::Load,
    pooler::{Pooler, users},
    postgres::Postgres,
    project_file,
    replicas::{Cluster, Server, Session},
    run,
    tokens::Issuer,
    vault::{Vault, dynamic_pool},
    wait_for,
};

const MARKUP: &str = "<img src=x id=injected>";

#[test]
fn the_page_may_request_nothing_but_its_status() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "");
    let page = http::agent().get(format!("http://{}/", pooler.http)).call().unwrap();
    let policy = page.headers()["content-security-policy"].to_str().unwrap();
    assert!(policy.starts_with("default-src 'none'") && !policy.contains("http"), "{policy}");
    let mut client = pooler.connect_with("shop", &[("application_name", MARKUP)]);
    let pid = client.value("BEGIN; SELECT pg_backend_pid()");
    let connection = pooler.status()["pools"][0]["connections"][0].take();
    assert_eq!((connection["pid"].to_string(), &connection["client"]["application_name"]), (pid, &json!(MARKUP)));
}

/// Returns the page's document, once its script has drawn it.
fn in_browser(pooler: &Pooler, fragment: &str) -> String {
    let profile = folder();
    let mut browser = Command::new("chromium");
    browser.args(["--headless", "--no-sandbox", "--disable-gpu", "--no-first-run", "--no-proxy-server", "--dump-dom"]);
    browser.args(["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]);
    browser.arg("--virtual-time-budget=2000").arg(format!("--user-data-dir={}", profile.path().display()));
    run(browser.arg(format!("http://{}/{fragment}", pooler.http)))
}

#[test]
#[ignore = "needs Chromium"]
fn the_page_shows_a_leak_and_a_clients_markup_as_text() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 600, 600);
    let pooler = Pooler::start(&(vault.table(json!({})) + &dynamic_pool(&postgres, "", "leak_threshold = '200ms'")));
    let mut client = pooler.connect_with("orders", &[("application_name", MARKUP)]);
    let user = client.value(&format!("BEGIN; SELECT session_user AS \"{MARKUP}\""));
    pooler.wait_for_diagnosis("leak");
    let document = in_browser(&pooler, "");
    for shown in ["data-pool=\"orders\"", "data-diagnosis=\"leak\"", "<svg", &user, "&lt;img src=x id=injected&gt;"] {
        assert!(document.contains(shown), "the page lacks {shown}");
    }
    assert!(!document.contains("id=\"injected\""));
}

#[test]
#[ignore = "needs Chromium"]
fn with_many_pools_the_page_leads_with_trouble_and_opens_only_the_linked_pool() {
    let pool = |number| format!("[pools.p{number:03}]\nurl = 'postgres://app@127.0.0.1:1/shop'\nmin_size = 0\n");
    let pooler = Pooler::start(&(users(&["p000"]) + &(0..200).map(pool).collect::<String>()));
    pooler.console().value("PAUSE p150");
    let document = in_browser(&pooler, "#pool-p199");
    let listed: Vec<_> = document.split(" data-pool=\"").skip(1).map(|rest| &rest[..4]).collect();
    assert_eq!((listed.len(), listed[0], listed[50]), (51, "p150", "p199"));
    assert_eq!(document.matches("<section class=\"open\"").count(), 1);
    for shown in
        ["<title>✕ 1 Paused · leasepool</title>", "199 Not checked", "<code>RESUME p150</code>", "and 149 more"]
    {
        assert!(document.contains(shown), "the page lacks {shown}");
    }
}

#[test]
#[ignore = "needs Chromium"]
fn the_page_does_not_draw_an_expired_lease_as_draining() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 8, 600);
    let pooler = Pooler::start(&(vault.table(json!({})) + &dynamic_pool(&postgres, "", "")));
    let first_state = || pooler.status()["pools"][0]["credentials"][0]["state"].take();
    vault.seal();
    wait_for("the lease to expire", || first_state() != "current");
    vault.unseal();
    wait_for("the lease to be forgotten", || first_state() == "gone");
    let document = in_browser(&pooler, "");
    let first_row = document.split("data-key=\"1\"").nth(1).unwrap().split("</div>").next().unwrap();
    assert!(first_row.contains("segment current") && !first_row.contains("segment draining"), "{first_row}");
}

#[test]
#[ignore = "needs Chromium"]
fn the_page_shows_each_replica_and_why_reads_fell_back() {
    let cluster = Cluster::<Postgres>::start(2);
    let pooler = cluster.pooler("", "");
    cluster.replicas[1].promote();
    pooler.wait_for_replica(1, "promoted");
    pooler.connect("shop").read("SELECT 1");
    pooler.connect("shop").value("BEGIN ISOLATION LEVEL SERIALIZABLE READ ONLY; SELECT 1; COMMIT");
    let document = in_browser(&pooler, "#pool-shop");
    for shown in ["serving</span> · lag", "left out: promoted", "50% of reads", "statement 1"] {
        assert!(document.contains(shown), "the page lacks {shown}");
    }
}

#[test]
#[ignore = "needs promtool"]
fn the_alert_rules_pass_their_tests() {
    let output =
        run(Command::new("promtool").args(["test", "rules"]).arg(project_file("deploy/prometheus/alerts_test.yml")));
    assert!(output.contains("SUCCESS"), "{output}");
}

#[test]
fn each_alert_has_a_runbook_entry() {
    let [alerts, runbook] =
        ["deploy/prometheus/alerts.yml", "docs/runbook.md"].map(|path| fs::read_to_string(project_file(path)).unwrap());
    let names: Vec<_> = alerts.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")).collect();
    assert_eq!(names, runbook.lines().filter_map(|line| line.strip_prefix("## ")).collect::<Vec<_>>());
    assert!(names.len() >= 6);
}

fn queries_in(value: &Value) -> Vec<&str> {
    match value {
        Value::Array(items) => items.iter().flat_map(queries_in).collect(),
        Value::Object(fields) => fields.values().flat_map(queries_in).chain(value["expr"].as_str()).collect(),
        _ => Vec::new(),
    }
}

#[test]
#[ignore = "needs Prometheus and promtool"]
fn the_metrics_are_well_formed_and_every_dashboard_query_returns_data() {
    let (postgres, files, port) = (Postgres::start(), folder(), free_port());
    let vault = Vault::start(&postgres, 4, 8);
    // Only a pool with a budget and replicas has their series.
    let replica = postgres.replica();
    let replicas = format!("replicas = {{ url = 'postgres://127.0.0.1:{}' }}\n", replica.port);
    let pool = dynamic_pool(&postgres, "", &(replicas + "max_size = 4\nbudget = { name = 'all', connections = 9 }"));
    let issuer = Issuer::with_key_id("one");
    let trusted = "[users.app]\nauth = 'trust'\nnetworks = '127.0.0.1'\npools = 'orders'\n";
    let pooler = Pooler::start(&(vault.table(json!({})) + &pool + AUDIT + trusted + &issuer.user(&[], "")));
    let load = Load::light(&postgres, &pooler);
    let (metrics, config) = (files.path().join("metrics"), files.path().join("prometheus.yml"));
    fs::write(&metrics, pooler.get("/metrics").1).unwrap();
    run(Command::new("promtool").args(["check", "metrics"]).stdin(File::open(&metrics).unwrap()));
    let (exported, alerts) = (
        fs::read_to_string(metrics).unwrap(),
        fs::read_to_string(project_file("deploy/prometheus/alerts.yml")).unwrap(),
    );
    for name in
        alerts.split(|next: char| !next.is_alphanumeric() && next != '_').filter(|word| word.starts_with("leasepool_"))
    {
        assert!(exported.contains(&format!("# TYPE {name} ")), "an alert uses {name}, which is not exported");
    }

    let job = json!({ "job_name": "any", "scrape_interval": "1s", "static_configs": [{ "targets": [pooler.http] }] });
    fs::write(&config, json!({ "scrape_configs": [job] }).to_string()).unwrap();
    let mut command = Command::new("prometheus");
    command.current_dir(files.path()).args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--log.level=error",
    ]);
    let _prometheus = Process::spawn(command.arg(format!("--web.listen-address=127.0.0.1:{port}")), Signal::KILL);
    let dashboard =
        serde_json::from_reader(File::open(project_file("deploy/grafana/leasepool.json")).unwrap()).unwrap();
    let queries = queries_in(&dashboard);
    assert!(queries.len() > 30);
    for query in queries {
        let query =
            query.replace("$instance", &pooler.http).replace("$pool", "orders").replace("$__rate_interval", "1m");
        wait_for(&query, || {
            let reply =
                http::agent().get(format!("http://127.0.0.1:{port}/api/v1/query")).query("query", &query).call();
            let reply: Value = reply.and_then(|mut reply| reply.body_mut().read_json()).unwrap_or_default();
            reply["data"]["result"].as_array().is_some_and(|series| series.iter().any(|one| one["value"][1] != "NaN"))
        });
    }
    load.finish();
}

#[test]
fn the_status_is_not_served_under_a_name_that_was_pointed_at_loopback() {
    let pooler = Pooler::launch("[pools.shop]\nurl = 'postgres://app@127.0.0.1:1/shop'", |_| {});
    let status_as = |host| {
        let request = crate::support::http::agent().get(format!("http://{}/status", pooler.http));
        request.header("Host", host).call().unwrap().status().as_u16()
    };
    assert_eq!(["localhost:9432", "[::1]:9432", "rebound.example:9432"].map(status_as), [200, 200, 403]);
}
