//! Statements that need a database to themselves, while leasepool has idle backends in it.

use crate::support::{
    pooler::Pooler,
    postgres::{APP_PASSWORD, Postgres},
    project_file, run, tool, wait_for,
    wire::{extended, first_column, query},
};

fn start(name: &str, keys: &str) -> (Postgres, Pooler) {
    let postgres = Postgres::start();
    postgres.sql("ALTER ROLE app CREATEDB");
    let url = format!("url = 'postgres://app:{APP_PASSWORD}@127.0.0.1:{}'", postgres.port);
    let pooler = Pooler::start(&format!("[defaults]\n{url}\n[pools.postgres]\n[pools.'{name}']\n{keys}"));
    (postgres, pooler)
}

#[test]
fn idle_backends_make_way_for_a_copy_a_rename_and_a_drop() {
    let (_postgres, pooler) = start("*", "");
    let mut admin = pooler.connect("postgres");
    let visit = |database| drop(pooler.connect(database).value("CREATE TABLE IF NOT EXISTS t ()"));
    pooler.connect("template1").value("SELECT 1");
    admin.value("CREATE DATABASE plain");
    visit("shop");
    admin.value("CREATE DATABASE copy TEMPLATE shop");
    assert_eq!(pooler.connect("copy").value("SELECT count(*) FROM t"), "0");
    first_column(admin.batch(&[&extended("ALTER DATABASE copy RENAME TO \"New one\"", &[])])).unwrap();
    pooler.try_connect("copy", &[]).err().unwrap().assert_error("FATAL", "3D000", "does not exist");
    visit("New one");
    admin.value("DROP DATABASE IF EXISTS \"New one\"");
    pooler.try_connect("New one", &[]).err().unwrap().assert_error("FATAL", "3D000", "does not exist");
    assert!(!pooler.get("/metrics").1.contains("New one"));

    // The client's own pool has other backends.
    let [mut own, mut other] = [0; 2].map(|_| pooler.connect("shop"));
    other.hold_backend();
    own.value("SELECT 1");
    other.value("COMMIT");
    other.quit();
    own.value("CREATE DATABASE \"New one\" TEMPLATE shop");
    visit("New one");
}

#[test]
fn a_pool_that_keeps_backends_warm_makes_way_and_serves_the_new_database_at_once() {
    let (postgres, pooler) = start("shop", "min_size = 2");
    let mut admin = pooler.connect("postgres");
    wait_for("two backends", || postgres.backends("shop") == 2);
    admin.value("DROP DATABASE shop");
    wait_for("the pool to give up", || pooler.metric("pool_diagnosis", &["shop", "unreachable"]) == 1.0);
    admin.value("CREATE DATABASE shop");
    assert_eq!(pooler.connect("shop").value("SELECT 1"), "1");
}

#[test]
fn a_client_stands_in_the_way_until_it_leaves() {
    let (postgres, pooler) = start("*", "");
    let ([mut admin, mut client], pid) =
        (["postgres", "shop"].map(|database| pooler.connect(database)), "SELECT pg_backend_pid()");
    let backend = client.value(pid);
    admin.error("DROP DATABASE shop").assert_error("ERROR", "55006", "being accessed by other users");
    assert_eq!(client.value(pid), backend);
    admin.send(&[&query("DROP DATABASE shop")]);
    postgres.wait_until_running("DROP DATABASE shop");
    client.quit();
    first_column(admin.until(b'Z')).unwrap();
}

#[test]
fn djangos_test_runner_passes_twice_in_a_row() {
    let (postgres, pooler) = start("*", "");
    for _ in 0..2 {
        let mut manage = tool("python");
        manage.arg("-B").arg(project_file("tests/drivers/manage.py")).args([
            "test",
            "manage",
            "--noinput",
            "--parallel=2",
        ]);
        run(manage.current_dir(project_file("tests/drivers")).env("PORT", pooler.port.to_string()));
        assert_eq!(postgres.sql("SELECT count(*) FROM pg_database WHERE datname LIKE 'test%'"), "0");
    }
}
