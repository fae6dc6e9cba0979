//! The admin console: who gets in, what it shows, and what its commands do.

use serde_json::json;

use crate::support::{
    folder,
    pooler::{PASSWORD, Pooler, users},
    postgres::{APP_PASSWORD, Postgres},
    run, tool,
    vault::{Vault, dynamic_pool},
    wait_for,
    wire::*,
};

/// The columns as PgBouncer 1.18 describes them. `#` marks an integer, and `%` a numeric.
const SOCKETS: &str = "type user database state addr #port local_addr #local_port connect_time request_time #wait #wait_us \
    #close_needed ptr link #remote_pid tls application_name";
const SHAPES: [(&str, &str); 10] = [
    (
        "POOLS",
        "database user #cl_active #cl_waiting #cl_active_cancel_req #cl_waiting_cancel_req #sv_active #sv_active_cancel \
         #sv_being_canceled #sv_idle #sv_used #sv_tested #sv_login #maxwait #maxwait_us pool_mode",
    ),
    ("CLIENTS", SOCKETS),
    ("SERVERS", SOCKETS),
    (
        "STATS",
        "database %total_xact_count %total_query_count %total_received %total_sent %total_xact_time %total_query_time \
         %total_wait_time %avg_xact_count %avg_query_count %avg_recv %avg_sent %avg_xact_time %avg_query_time %avg_wait_time",
    ),
    (
        "DATABASES",
        "name host #port database force_user #pool_size #min_pool_size #reserve_pool pool_mode #max_connections \
         #current_connections #paused #disabled",
    ),
    ("LISTS", "list #items"),
    ("USERS", "name pool_mode"),
    ("CONFIG", "key value default changeable"),
    ("STATE", "key value"),
    ("VERSION", "version"),
];

#[test]
fn tables_have_pgbouncers_columns_and_no_secret() {
    let postgres = Postgres::start();
    let pooler = Pooler::with_admin(&postgres, "max_size = 7\nsettings = { app.key = 'k3y' }");
    let mut console = pooler.console();
    for (subject, shape) in SHAPES {
        let replies = console.sql(format!("show {subject};"));
        let marked = replies[0].columns().into_iter().map(|(name, oid)| match oid {
            23 => format!("#{name}"),
            1700 => format!("%{name}"),
            25 => name,
            _ => panic!("{name} has the type {oid}"),
        });
        let columns = marked.collect::<Vec<_>>().join(" ");
        assert!(columns.starts_with(shape) && replies[1].tag == b'D', "{subject}: {columns}");
    }
    let config = console.rows("SHOW CONFIG");
    let setting = |key| {
        config.iter().find(|row| row["key"] == key).map(|row| [&row["value"], &row["default"], &row["changeable"]])
    };
    assert_eq!(setting("pools.shop.max_size").unwrap(), ["7", "20", "yes"]);
    assert_eq!(setting("http.address").unwrap()[2], "no");
    for row in console.rows("SHOW HELP").iter().filter(|row| row["command"].starts_with("SHOW")) {
        let shown = format!("{:?}{}", console.rows(&row["command"]), pooler.status());
        assert!(![APP_PASSWORD, PASSWORD, "k3y"].iter().any(|secret| shown.contains(secret)), "{shown}");
    }
}

#[test]
fn a_backends_pid_leads_to_its_client_and_the_counts_are_true() {
    let postgres = Postgres::start();
    let pooler = Pooler::with_admin(&postgres, "max_size = 1\nacquire_timeout = '30s'");
    let (mut holder, mut waiter, mut console) = (pooler.connect("shop"), pooler.connect("shop"), pooler.console());
    holder.value("SET application_name = 'renamed'");
    holder.hold_backend();
    let pid = holder.value("SELECT pg_backend_pid(), pg_sleep(1)");
    waiter.send(&[&query("SELECT 1")]);
    wait_for("the waiter", || console.rows("SHOW CLIENTS")[1]["state"] == "waiting");
    let (server, client) = (console.rows("SHOW SERVERS").remove(0), console.rows("SHOW CLIENTS").remove(0));
    assert_eq!([&server["remote_pid"], &client["backend_pid"]], [&pid; 2]);
    assert_eq!(
        [&server["link"], &server["ptr"], &server["client_id"]],
        [&client["ptr"], &client["link"], &client["id"]]
    );
    assert_eq!(client["port"], holder.socket.get_ref().local_addr().unwrap().port().to_string());
    assert_eq!([&client["application_name"], &client["doing"]], ["renamed", "idle in transaction"]);
    let pool = console.rows("SHOW POOLS").remove(0);
    assert_eq!(["cl_active", "cl_waiting", "sv_active", "sv_idle"].map(|name| &*pool[name]), ["1", "1", "1", "0"]);

    console.value(&format!("KILL_CLIENT {}", client["id"]));
    holder.receive().assert_error("FATAL", "57P01", "administrator command");
    assert_eq!(first_column(waiter.until(b'Z')).unwrap(), "1");
    console.error("KILL_CLIENT 999").assert_error("ERROR", "42704", "SHOW CLIENTS");
    pooler.wait_for_metric("queries_total", &[], 4);
    let stats = console.rows("SHOW STATS").remove(0);
    assert_eq!([&stats["total_xact_count"], &stats["total_query_count"]], ["2", "4"]);
    // A query is timed from just after it is sent, so on a busy machine it can seem shorter than it was.
    assert!(stats["total_query_time"].parse::<u64>().unwrap() >= 500_000, "{stats:?}");
    assert_eq!(stats["total_sent"], pooler.metric("sent_bytes_total", &[]).to_string());
    assert_eq!(pooler.metric("logins_total", &[]), 3.0);
}

#[test]
fn only_admins_log_in_and_read_only_admins_change_nothing() {
    let (postgres, sockets) = (Postgres::start(), folder());
    let pool = format!("[listen]\nmax_clients = 1\n[pools.shop]\n{}\n", postgres.pool_url());
    let open = Pooler::start(&pool);
    let mut local = open.connect("leasepool");
    assert_eq!(local.value("SHOW POOLS"), "shop");
    local.error("PAUSE").assert_error("ERROR", "42501", "admin access needed");

    let config = format!("{pool}{}[users.viewer]\npassword = 'pw'\nadmin = 'read-only'", users(&["shop"]));
    let pooler = Pooler::launch(&config, |command| _ = command.arg("--listen").arg(sockets.path()));
    let _fills_the_pooler = pooler.connect("shop");
    pooler.try_connect("pgbouncer", &[]).unwrap_err().assert_error("FATAL", "3D000", "pgbouncer");
    pooler.log_in("ops", "wrong", "pgbouncer").unwrap_err().assert_error("FATAL", "28P01", "");
    let mut viewer = pooler.log_in("viewer", "pw", "leasepool").unwrap();
    for command in ["PAUSE", "RELOAD", "SHUTDOWN", "KILL shop", "KILL_CLIENT 1", "ROTATE", "DISABLE shop"] {
        viewer.error(command).assert_error("ERROR", "42501", "admin access needed");
    }
    let own_uid = ["-XAtw", "-U", "anyone", "-d", "pgbouncer", "-p", &pooler.port.to_string(), "-c", "PAUSE", "-h"];
    assert_eq!(run(tool("psql").args(own_uid).arg(sockets.path())), "PAUSE\n");
    assert_eq!(viewer.rows("SHOW DATABASES")[0]["paused"], "1");
    pooler.reload(&config.replace("'read-only'", "false"));
    viewer.receive().assert_error("FATAL", "57P01", "no longer lets it in");
}

#[test]
fn drivers_can_use_the_console_in_the_extended_protocol() {
    const SCRIPT: &str = "import asyncio, asyncpg, psycopg, sys
async def main():
    console = await asyncpg.connect(sys.argv[1])
    stats, pools = await console.fetchrow('SHOW STATS'), await console.fetchrow('SHOW POOLS')
    print(stats['total_query_count'], stats['total_sent'] // 1000, pools['cl_active'], await console.execute('RECONNECT'))
asyncio.run(main())
with psycopg.connect(sys.argv[1]) as console:
    print(*(console.execute('SHOW STATS', binary=True).fetchone()[2] for _ in range(7)))";
    let postgres = Postgres::start();
    let pooler = Pooler::with_admin(&postgres, "");
    let mut client = pooler.connect("shop");
    client.value("SELECT repeat('x', 120000)");
    pooler.wait_for_metric("queries_total", &[], 1);
    let url = format!("postgres://ops:{PASSWORD}@127.0.0.1:{}/pgbouncer", pooler.port);
    assert_eq!(run(tool("python").args(["-c", SCRIPT, &url])), "1 120 1 RECONNECT\n1 1 1 1 1 1 1\n");

    let mut console = pooler.console();
    let tags = |replies: Vec<Reply>| replies.iter().map(|reply| char::from(reply.tag)).collect::<String>();
    assert_eq!(
        tags(console.batch(&[&parse("", "SHOW STATE"), &bind("p", "", &[]), &execute("p", 2), &execute("p", 2)])),
        "12DDsDCZ"
    );
    assert_eq!(tags(console.batch(&[&parse("", "SELECT 1"), &extended("PAUSE", &[])])), "EZ");
    assert_eq!(tags(console.batch(&[&parse("", "PAUSE"), &describe('S', "")])), "1tnZ");
    assert_eq!(tags(console.sql(" ; ")), "IZ");
    assert_eq!(client.value("SELECT 'not paused'"), "not paused");
    console.sql("x".repeat(20_000))[0].assert_error("FATAL", "08P01", "length");
}

#[test]
fn pause_waits_for_transactions_and_holds_requests_until_resume() {
    let mut postgres = Postgres::start();
    let pooler = Pooler::with_admin(&postgres, "acquire_timeout = '40s'");
    let (mut open, mut later, mut console) = (pooler.connect("shop"), pooler.connect("shop"), pooler.console());
    open.hold_backend();
    console.send(&[&query("PAUSE shop")]);
    pooler.wait_for_metric("pool_paused", &[], 1);
    console.cancel();
    console.until(b'Z')[0].assert_error("ERROR", "57014", "stays in force");
    console.send(&[&query("PAUSE")]);
    later.send(&[&query("SELECT 'served'")]);
    pooler.wait_for_metric("pool_waiting_clients", &[], 1);
    open.value("COMMIT");
    assert_eq!(console.until(b'Z')[0].body, b"PAUSE\0");
    assert_eq!(postgres.backends("shop"), 0);
    postgres.crash();
    postgres.resume();
    console.value("RESUME shop");
    assert_eq!(first_column(later.until(b'Z')).unwrap(), "served");
    console.error("PAUSE nothing").assert_error("ERROR", "3D000", "nothing");
}

#[test]
fn reconnect_disable_kill_and_shutdown() {
    let postgres = Postgres::start();
    let mut pooler = Pooler::with_admin(&postgres, "max_size = 1");
    let (mut client, mut console) = (pooler.connect("shop"), pooler.console());
    let pid = client.value("BEGIN; SELECT pg_backend_pid()");
    console.value("RECONNECT");
    assert_eq!(console.rows("SHOW SERVERS")[0]["close_needed"], "1");
    console.send(&[&query("WAIT_CLOSE shop")]);
    assert_eq!(client.value("SELECT pg_backend_pid(); COMMIT"), pid);
    assert_eq!(console.until(b'Z')[0].body, b"WAIT_CLOSE\0");
    assert_eq!(postgres.sql(&format!("SELECT count(*) FROM pg_stat_activity WHERE pid = {pid}")), "0");

    console.value("DISABLE shop");
    pooler.try_connect("shop", &[]).unwrap_err().assert_error("FATAL", "57P03", "disabled");
    client.send(&[&query("SELECT pg_sleep(60)")]);
    postgres.wait_until_running("SELECT pg_sleep(60)");
    console.value("ENABLE shop; KILL shop; WAIT_CLOSE");
    client.receive().assert_error("FATAL", "57P01", "administrator command");
    assert_eq!(postgres.backends("shop"), 0);
    console.value("RESUME");
    assert_eq!(pooler.connect("shop").value("SELECT 1"), "1");

    console.value("SHUTDOWN");
    console.receive().assert_error("FATAL", "57P01", "");
    drop(console);
    assert!(pooler.exit_status().success());
}

#[test]
fn rotate_moves_to_a_new_lease_and_revokes_the_old() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 600, 600);
    for lease in ["lease = 'shared'", "lease = 'per-connection'"] {
        let mut pooler = Pooler::start(
            &(vault.table(json!({})) + &users(&["orders"]) + &dynamic_pool(&postgres, lease, "max_size = 1")),
        );
        let (mut client, mut console) = (pooler.connect("orders"), pooler.console());
        let old = client.value("SELECT session_user");
        let shown = console.rows("SHOW CREDENTIALS").remove(0);
        assert_eq!([&shown["user"], &shown["state"], &shown["connections"]], [&old, "current", "1"]);
        console.value("ROTATE orders; WAIT_CLOSE");
        assert_ne!(client.value("SELECT session_user"), old);
        wait_for("the revocation", || !postgres.dynamic_users().contains(&old));
        assert_eq!(pooler.metric("credential_rotations_total", &["manual"]), 1.0);
        drop(console);
        pooler.stop();
    }
}

#[test]
fn read_only_admins_cannot_lock_out_a_full_admin() {
    let postgres = Postgres::start();
    let viewer = "[users.viewer]\npassword = 'looks'\nadmin = 'read-only'\n";
    let pooler = Pooler::with_admin(&postgres, viewer);
    let _crowd: Vec<_> = (0..16).map(|_| pooler.log_in("viewer", "looks", "leasepool").unwrap()).collect();
    pooler.log_in("viewer", "looks", "leasepool").unwrap_err().assert_error("FATAL", "53300", "console");
    assert_eq!(pooler.console().rows("SHOW CLIENTS").len(), 17);
}
