//! Real drivers with their default settings, in transaction mode, through a Vault rotation.
//!
//! pgbench is in `leases`. The ignored tests need Java and Node.js, and `make test-drivers` runs them.

use std::process::Command;

use serde_json::json;

use crate::support::{
    folder,
    pooler::Pooler,
    postgres::{Postgres, server_tool},
    project_file, run, tool,
    vault::{Vault, dynamic_pool},
    wait_for,
};

fn with_rotating_pool(test: impl FnOnce(&str, &Pooler)) {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 8, 8);
    let pooler = Pooler::start(
        &(vault.table(json!({})) + &dynamic_pool(&postgres, "", "max_size = 3\nacquire_timeout = '30s'")),
    );
    test(&pooler.url("orders"), &pooler);
    assert!(pooler.metric("credential_rotations_total", &[]) >= 1.0);
    pooler.wait_for_metric("pool_connections", &["in_use"], 0);
    assert_eq!(pooler.metric("clients_ended_total", &[]), 0.0);
}

fn python(script: &str) {
    with_rotating_pool(|url, _| {
        drop(run(tool("python").arg("-B").arg(project_file("tests/drivers").join(script)).arg(url)))
    });
}

#[test]
fn psycopg() {
    python("with_psycopg.py");
}

#[test]
fn asyncpg() {
    python("with_asyncpg.py");
}

#[test]
fn django() {
    python("with_django.py");
}

#[test]
fn procrastinate() {
    python("with_procrastinate.py");
}

#[test]
#[ignore = "needs Java and pgjdbc"]
fn pgjdbc() {
    let jar = std::env::var("PGJDBC_JAR").unwrap();
    with_rotating_pool(|url, _| {
        drop(run(Command::new("java").args(["-cp", &jar]).arg(project_file("tests/drivers/WithJdbc.java")).arg(url)))
    });
}

#[test]
#[ignore = "needs Node.js and node-postgres"]
fn node_postgres() {
    with_rotating_pool(|url, _| {
        drop(run(Command::new("node").arg(project_file("tests/drivers/with_node.js")).arg(url)))
    });
}

#[test]
fn psql_pg_dump_and_pg_restore() {
    with_rotating_pool(|url, pooler| {
        let files = folder();
        let psql = |commands: &[&str]| {
            run(tool("psql")
                .args(["-XAtq", "-v", "ON_ERROR_STOP=1", url])
                .args(commands.iter().flat_map(|command| ["-c", command])))
        };
        psql(&[
            "CREATE TABLE items AS SELECT n, md5(n::text) FROM generate_series(1, 2000) n",
            "ALTER TABLE items ADD PRIMARY KEY (n); CREATE FUNCTION double(int) RETURNS int RETURN $1 * 2",
            "SELECT lo_from_bytea(777, 'large object')",
        ]);
        let contents = [
            "SELECT md5(string_agg(double(n) || md5, '' ORDER BY n)) FROM items",
            "SELECT lo_get(777)",
            r"\d items",
            "SHOW search_path",
        ];
        let before = psql(&contents);
        wait_for("two rotations", || {
            run(server_tool("pg_dump").args(["-Fc", url, "-f"]).arg(files.path().join("dump")));
            run(server_tool("pg_restore")
                .args(["--clean", "--exit-on-error", "-d", url])
                .arg(files.path().join("dump")));
            assert_eq!(psql(&contents), before);
            pooler.metric("credential_rotations_total", &[]) >= 2.0
        });
    });
}

#[test]
fn tokio_postgres() {
    with_rotating_pool(|url, pooler| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let (mut client, connection) = runtime.block_on(tokio_postgres::connect(url, tokio_postgres::NoTls)).unwrap();
        runtime.spawn(connection);
        runtime
            .block_on(client.batch_execute("CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE items (n int, mood mood)"))
            .unwrap();
        let insert = runtime.block_on(client.prepare("INSERT INTO items VALUES ($1, 'ok') RETURNING *")).unwrap();
        let mut rows = 0;
        wait_for("two rotations", || {
            runtime.block_on(async {
                let (one, two) = tokio::join!(client.query_one(&insert, &[&1]), client.query_one(&insert, &[&2]));
                assert_eq!([one, two].map(|row| row.unwrap().get::<_, i32>(0)), [1, 2]);
                rows += 2;
                let transaction = client.transaction().await.unwrap();
                transaction.execute(&insert, &[&3]).await.unwrap();
                transaction.rollback().await.unwrap();
                assert_eq!(client.query_one("SELECT count(*) FROM items", &[]).await.unwrap().get::<_, i64>(0), rows);
            });
            pooler.metric("credential_rotations_total", &[]) >= 2.0
        });
    });
}
