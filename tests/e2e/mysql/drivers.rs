//! Real clients with their default settings, in transaction mode, through a Vault rotation.
//!
//! The ignored tests need Java, Node.js and sysbench, and `make test-drivers` runs them.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    process::{Command, Stdio},
};

use mysql_async::{TxOpts, prelude::Queryable};
use serde_json::json;

use crate::support::{
    mysql::{Mysql, mysql_tool, own_tool},
    pooler::{PASSWORD, Pooler, users},
    project_file, run, tool,
    vault::Vault,
    wait_for,
};

/// With this, a pin would end its client.
const NO_PINS: &str = "max_pinned = 0";

/// `test` gets the pooler's port. The pool has four backends, and leases of `ttl` seconds.
fn with_rotating_pool(ttl: u32, keys: &str, test: impl FnOnce(u16, &Pooler, &Mysql)) {
    let server = Mysql::start();
    let vault = Vault::for_mysql(&server, ttl, ttl);
    let pool = server.dynamic_pool("", &format!("max_size = 4\nacquire_timeout = '30s'\n{keys}"));
    let mut pooler = Pooler::start(&(vault.table(json!({})) + &users(&["orders"]) + &pool));
    test(pooler.mysql_port(), &pooler, &server);
    assert!(pooler.metric("credential_rotations_total", &[]) >= 1.0);
    pooler.wait_for_metric("pool_connections", &["in_use"], 0);
    assert_eq!(pooler.metric("clients_ended_total", &[]), 0.0);
    assert!(pooler.stop().success());
    wait_for("the last user to go", || server.dynamic_users() == 0);
}

fn url(port: u16) -> String {
    format!("mysql://app:{PASSWORD}@127.0.0.1:{port}/orders")
}

fn script(interpreter: &mut Command, name: &str) {
    with_rotating_pool(8, NO_PINS, |port, _, _| {
        drop(run(interpreter.arg(project_file("tests/drivers").join(name)).arg(url(port))))
    });
}

#[test]
fn pymysql() {
    script(tool("python").arg("-B"), "with_pymysql.py");
}

#[test]
fn django() {
    script(tool("python").arg("-B"), "with_django_on_mysql.py");
}

#[test]
fn sqlalchemy_and_alembic() {
    script(tool("python").arg("-B"), "with_sqlalchemy.py");
}

#[test]
#[ignore = "needs Java and MariaDB's JDBC driver"]
fn jdbc() {
    script(Command::new("java").args(["-cp", &std::env::var("MARIADB_JAR").unwrap()]), "WithMariadbJdbc.java");
}

#[test]
#[ignore = "needs Node.js and mysql2"]
fn node_mysql2() {
    script(&mut Command::new("node"), "with_mysql2.js");
}

#[test]
fn mysql_async() {
    with_rotating_pool(8, NO_PINS, |port, _, _| {
        let work = async {
            let (pool, mut logins) = (mysql_async::Pool::from_url(url(port))?, Vec::new());
            pool.get_conn().await?.query_drop("CREATE TABLE t (id INT AUTO_INCREMENT PRIMARY KEY, login TEXT)").await?;
            let mut kept = pool.get_conn().await?;
            while logins.iter().filter(|login| Some(*login) != logins.first()).count() < 10 {
                assert!(logins.len() < 2000, "no rotation came");
                let mut transaction = pool.start_transaction(TxOpts::default()).await?;
                transaction.exec_drop("INSERT INTO t (login) VALUES (CONCAT(?, CURRENT_USER()))", ("as ",)).await?;
                let id = transaction.last_insert_id();
                transaction.commit().await?;
                logins.push(kept.exec_first::<String, _, _>("SELECT login FROM t WHERE id = ?", (id,)).await?.unwrap());
                tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            }
            drop(kept);
            pool.disconnect().await
        };
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work).unwrap();
    });
}

#[test]
fn the_command_line_clients_and_a_dump_with_its_restore() {
    with_rotating_pool(12, "", |port, _, server| {
        let connect = |mut program: Command| {
            program.args(["-h127.0.0.1", &format!("-P{port}"), "-uapp", "orders"]).env("MYSQL_PWD", PASSWORD);
            program
        };
        let start = |client| connect(client).arg("-nN").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut clients = [own_tool("mysql"), mysql_tool("mysql")].map(start);
        let mut logins = || {
            clients.each_mut().map(|client| {
                writeln!(client.stdin.as_ref().unwrap(), "SELECT CURRENT_USER();").unwrap();
                BufReader::new(client.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap()
            })
        };
        let (first, dump, checksum) = (logins(), server.file("dump.sql"), "CHECKSUM TABLE orders.t");
        server.sql(
            "USE orders; CREATE TABLE t (id INT PRIMARY KEY, text TEXT CHARSET utf8mb4, bytes BLOB); INSERT INTO t \
             WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 900) \
             SELECT i, REPEAT('it''s \\\\ é @a; KILL 1', 200), UNHEX(SHA2(i, 256)) FROM n",
        );
        let expected = server.sql(checksum);
        wait_for("a rotation", || {
            run(connect(own_tool("mysqldump"))
                .args(["--no-tablespaces", "--loose-set-gtid-purged=OFF"])
                .arg("-r")
                .arg(&dump));
            server.sql("DELETE FROM orders.t");
            run(connect(own_tool("mysql")).stdin(File::open(&dump).unwrap()));
            assert_eq!(server.sql(checksum), expected);
            std::thread::sleep(std::time::Duration::from_secs(1));
            logins().iter().zip(&first).all(|(now, first)| now != first)
        });
        assert!(fs::metadata(dump).unwrap().len() > 2 << 20);
        clients.into_iter().for_each(|client| assert!(client.wait_with_output().unwrap().status.success()));
    });
}

#[test]
#[ignore = "needs sysbench"]
fn sysbench() {
    with_rotating_pool(12, NO_PINS, |port, pooler, _| {
        let sysbench = |arguments: &[&str]| {
            let place = [format!("--mysql-port={port}"), format!("--mysql-password={PASSWORD}")];
            let options = [
                "oltp_read_write",
                "--mysql-host=127.0.0.1",
                "--mysql-user=app",
                "--mysql-db=orders",
                "--table-size=2000",
            ];
            run(Command::new("sysbench").args(options).args(place).args(arguments))
        };
        sysbench(&["prepare"]);
        // Two transactions may deadlock on a direct connection too, and sysbench then tries again.
        let load = ["run", "--threads=16", "--time=13", "--rate=60", "--mysql-ignore-errors=1213"];
        std::thread::scope(|scope| {
            for mode in ["--db-ps-mode=auto", "--db-ps-mode=disable"] {
                scope.spawn(move || assert!(sysbench(&[&load[..], &[mode]].concat()).contains("transactions:")));
            }
        });
        assert!(pooler.metric("credential_rotations_total", &[]) >= 2.0);
    });
}
