//! Replicas as an operator meets them: credentials, reloads, the console, and servers that are not what they should be.

use serde_json::json;

use crate::support::{
    pooler::{Pooler, check, users},
    postgres::{Postgres, hosts},
    replicas::{Cluster, Server, Session},
    vault::{CREDS, Vault, deployed, dynamic_pool},
    wait_for,
};

const WHO: &str = "SELECT concat(pg_is_in_recovery(), ' ', current_user)";
const READER: &str = "database/creds/reader";

fn replicas_at(pool: &str, ports: &[u16], keys: &str) -> String {
    format!("[pools.{pool}.replicas]\nurl = 'postgres://{}'\n{keys}\n", hosts(ports))
}

#[test]
fn replicas_share_the_lease_and_are_left_out_until_they_have_a_new_user() {
    let cluster = Cluster::<Postgres>::start(1);
    let (vault, replica) = (Vault::start(&cluster.primary, 3600, 7200), &cluster.replicas[0]);
    let replicas = replicas_at("orders", &[replica.port], "max_lag = '1h'");
    let config = vault.table(json!({})) + &users(&["orders"]) + &dynamic_pool(&cluster.primary, "", "") + &replicas;
    let mut pooler = Pooler::start(&config);
    pooler.wait_for_replica(0, "serving");
    let mut client = pooler.connect("orders");
    assert_eq!((client.read(WHO), vault.leases().len()), ("t orders_owner".into(), 1));

    replica.set_replaying(false);
    pooler.console().value("ROTATE");
    pooler.console().value("RECONNECT");
    wait_for("a read on the primary", || client.read(WHO) == "f orders_owner");
    let detail = pooler.wait_for_replica(0, "login");
    assert!(detail.contains("password authentication failed") && detail.contains("replication lag"), "{detail}");
    (0..20).for_each(|_| assert_eq!(client.read(WHO), "f orders_owner"));

    replica.set_replaying(true);
    wait_for("a read on the replica", || client.read(WHO) == "t orders_owner");
    // The replica's refusals have not cost the pool its lease.
    assert_eq!(pooler.metric("credential_rotations_total", &[]), 1.0);
    drop(client);
    assert!(pooler.stop().success());
    assert_eq!(vault.leases().len(), 0);
}

#[test]
fn replicas_can_have_a_vault_role_of_their_own() {
    let cluster = Cluster::<Postgres>::start(2);
    let vault = Vault::start(&cluster.primary, 3600, 7200);
    cluster.primary.sql("CREATE ROLE orders_reader; GRANT orders_reader TO vault WITH ADMIN OPTION; GRANT CONNECT ON DATABASE orders TO orders_reader");
    let [creation, revocation] =
        ["creation.sql", "revocation.sql"].map(|name| deployed(name).replace("orders_owner", "orders_reader"));
    let role = json!({ "db_name": "orders", "creation_statements": [creation], "revocation_statements": [revocation] });
    vault.write("database/roles/reader", role);
    let policy = deployed("policy.hcl") + &deployed("policy.hcl").replace(CREDS, READER);
    vault.write("sys/policies/acl/orders", json!({ "policy": policy }));
    let pool = vault.table(json!({})) + &users(&["orders"]) + &dynamic_pool(&cluster.primary, "", "");
    let keys = format!("role = 'orders_reader'\ncredentials = {{ source = 'vault', path = '{READER}' }}");
    let config = pool.clone() + &replicas_at("orders", &[cluster.replicas[0].port, cluster.replicas[1].port], &keys);
    let pooler = Pooler::start(&config);
    pooler.wait_for_metric("replica_serving", &[], 2);
    let mut client = pooler.connect("orders");
    assert_eq!((client.read(WHO), client.value(WHO)), ("t orders_reader".into(), "f orders_owner".into()));
    assert_eq!((cluster.primary.dynamic_users().len(), pooler.metric("vault_leases", &[])), (2, 2.0));

    let user = client.read("SELECT session_user");
    pooler.console().value("ROTATE");
    wait_for("the new user on a replica", || {
        let now = client.read("SELECT concat(pg_is_in_recovery(), session_user)");
        now.starts_with('t') && !now.ends_with(&user)
    });
    // The replicas' login could not take the role that this client has set.
    client.value("SET ROLE NONE");
    assert!(client.read(WHO).starts_with("f v-"));

    let report = String::from_utf8(check(&config, &["--connect"]).stdout).unwrap();
    assert_eq!(report.matches("follows the primary").count(), 2, "{report}");
    pooler.reload(&config.replace("'orders_reader'", "'absent'"));
    let detail = pooler.wait_for_replica(0, "login");
    assert!(detail.contains("absent") && !detail.contains("lag"), "{detail}");
    pooler.reload(&pool);
    wait_for("the replicas' lease to be revoked", || cluster.primary.dynamic_users().len() == 1);
}

#[test]
fn a_standby_without_the_new_user_is_said_to_lag() {
    let cluster = Cluster::<Postgres>::start(1);
    let vault = Vault::start(&cluster.primary, 3600, 7200);
    cluster.replicas[0].set_replaying(false);
    let config = vault.table(json!({})) + &dynamic_pool(&cluster.replicas[0], "", "acquire_timeout = '1s'");
    let error = Pooler::launch(&config, |_| {}).try_connect("orders", &[]).err().unwrap();
    assert!(error.field('M').contains("the likely cause is replication lag"), "{error:?}");
}

#[test]
fn a_reload_adds_moves_and_removes_replicas_under_a_client() {
    let cluster = Cluster::<Postgres>::start(2);
    let (pool, [first, second]) = (cluster.pool(""), [0, 1].map(|index| cluster.replicas[index].port));
    let mut pooler = Pooler::start(&pool);
    let (mut client, port_of_read) = (pooler.connect("shop"), Cluster::<Postgres>::port_of_read);
    assert_eq!(port_of_read(&mut client), cluster.primary.port);
    for ports in [&[first][..], &[second], &[], &[first]] {
        client.value("BEGIN READ ONLY");
        let before = client.value("SELECT inet_server_port()");
        pooler.reload(&(pool.clone() + &if ports.is_empty() { String::new() } else { replicas_at("shop", ports, "") }));
        assert_eq!(client.value("SELECT inet_server_port(); COMMIT"), before);
        wait_for("reads to move", || port_of_read(&mut client) == *ports.first().unwrap_or(&cluster.primary.port));
        for replica in cluster.replicas.iter().filter(|replica| !ports.contains(&replica.port)) {
            wait_for("an old replica's backends to close", || replica.backends("shop") == 0);
        }
        assert_eq!(pooler.status()["pools"].as_array().unwrap().len(), 1 + ports.len());
    }
    drop(client);
    assert!(pooler.stop().success());
}

#[test]
fn a_pause_stays_with_its_server_when_the_list_changes() {
    let cluster = Cluster::<Postgres>::start(2);
    let (pool, [drained, other]) =
        (users(&["shop"]) + &cluster.pool(""), [0, 1].map(|index| cluster.replicas[index].port));
    let pooler = Pooler::start(&(pool.clone() + &replicas_at("shop", &[drained, other], "")));
    pooler.console().value("PAUSE shop@replica1");
    for ports in [&[other, drained][..], &[drained, other], &[other]] {
        pooler.reload(&(pool.clone() + &replicas_at("shop", ports, "")));
        for (index, port) in ports.iter().enumerate() {
            pooler.wait_for_replica(index, if *port == drained { "paused" } else { "serving" });
        }
    }
}

#[test]
fn the_console_shows_and_pauses_replicas() {
    let cluster = Cluster::<Postgres>::start(1);
    let pooler = Pooler::start(&(cluster.config("acquire_timeout = '1s'", "max_size = 1") + &users(&["shop"])));
    let (mut console, mut client, mut holder) = (pooler.console(), pooler.connect("shop"), pooler.connect("shop"));
    pooler.wait_for_replica(0, "serving");
    holder.value("BEGIN READ ONLY");
    assert_eq!(holder.value(WHO), "t app");
    assert_eq!(client.read(WHO), "f app");
    let rows = console.rows("SHOW REPLICAS");
    let cells =
        |row: usize| ["database", "server", "state", "reads", "percent", "detail"].map(|name| rows[row][name].clone());
    assert_eq!(cells(0), ["shop", &format!("127.0.0.1:{}", cluster.replicas[0].port), "serving", "1", "50", ""]);
    assert_eq!(cells(1), ["shop", "primary", "fallback", "1", "50", "full 1"]);
    assert!(
        console.rows("SHOW SERVERS").iter().any(|row| row["database"] == "shop@replica1" && row["state"] == "active")
    );
    assert_eq!(pooler.get_json("/status?pool=shop@replica1")["pools"][0]["replica_of"], "shop");
    console.value("KILL shop@replica1");
    assert!(holder.ask("COMMIT").is_err());
    console.value("RESUME shop@replica1");

    console.value("PAUSE shop@replica1");
    assert_eq!((client.read(WHO), pooler.fallbacks("paused")), ("f app".into(), 1));
    console.value("RESUME shop");
    cluster.wait_until_on_replica(&mut client);
    console.value("PAUSE shop");
    assert_eq!([&cluster.primary, &cluster.replicas[0]].map(|server| server.backends("shop")), [0, 0]);
    console.value("RESUME");
    cluster.wait_until_on_replica(&mut client);
}

#[test]
fn a_frozen_replica_and_one_of_another_cluster_get_no_reads() {
    let (cluster, other) = (Cluster::<Postgres>::start(1), Cluster::<Postgres>::start(1));
    // The two are copies of one cluster, as after a restore, so only their positions tell them apart.
    other.primary.sql("SELECT pg_switch_wal()");
    other.wait_until_replayed();
    let config = cluster.pool("") + &replicas_at("shop", &[cluster.replicas[0].port, other.replicas[0].port], "");
    let report = String::from_utf8(check(&config, &["--connect"]).stdout).unwrap();
    assert!(report.contains("ok    pool shop@replica1") && report.contains("FAIL  pool shop@replica2"), "{report}");
    assert!(report.contains("up to 20 connections (pool shop@replica1: 20)"), "{report}");
    let port = other.replicas[0].port;
    let elsewhere = Pooler::start(&config.replace(&format!(":{port}'"), &format!(":{port}/postgres'")));
    assert!(elsewhere.wait_for_replica(0, "mismatch").contains("another cluster or database"));
    let pooler = Pooler::start(&config);
    assert!(pooler.wait_for_replica(1, "mismatch").contains("ahead of the primary"));
    pooler.wait_for_replica(0, "serving");
    let mut client = pooler.connect("shop");
    cluster.replicas[0].while_frozen(|| {
        pooler.wait_for_replica(0, "unreachable");
        assert_eq!(Cluster::<Postgres>::port_of_read(&mut client), cluster.primary.port);
    });
    cluster.wait_until_on_replica(&mut client);
}

#[test]
fn pools_that_are_made_on_demand_have_replicas_too() {
    let cluster = Cluster::<Postgres>::start(1);
    let config =
        cluster.config("remove_after = '1s'", "").replace("pools.shop", "pools.'*'").replace("/shop", "/{database}");
    let pooler = Pooler::start(&config);
    cluster.wait_until_on_replica(&mut pooler.connect("shop"));
    wait_for("the pool to go", || cluster.primary.backends("shop") + cluster.replicas[0].backends("shop") == 0);
}

#[test]
fn mistakes_in_the_table_are_named() {
    for (keys, words) in [
        ("replicas = {}", "pools.shop.replicas.url: is required"),
        ("replicas = { url = 'mysql://db2' }", "start it with postgres://"),
        ("replicas = { url = 'postgres:///shop' }", "names no host"),
        ("replicas = { url = 'postgres://db2,db2' }", "lists a host twice"),
        ("replicas = { url = 'postgres://db2?target_session_attrs=read-write' }", "asks for a primary"),
        ("replicas = { url = 'postgres://db2', max_lag = '0s' }", "replicas.max_lag: must be at least 100ms"),
        ("replicas = { url = 'postgres://db2', max_size = 0 }", "replicas.max_size"),
        ("replicas = { url = 'postgres://db2', reads = 'all' }", "declared"),
        ("replicas = { url = 'postgres://db2', credentials = { source = 'client' } }", "remove this key"),
        (
            "replicas = { url = 'postgres://db2', reads = 'auto', consistency = 'user' }\nharmless_routines = ['*']",
            "which functions write",
        ),
        ("replicas = { url = 'postgres://db2' }\nmode = 'session'", "session mode"),
    ] {
        let output = check(&format!("[pools.shop]\nurl = 'postgres://app@db1/shop'\n{keys}"), &[]);
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && error.contains(words), "{keys}: {error}");
    }
}
