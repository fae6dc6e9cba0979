//! Runs the same pgbouncer.ini under PgBouncer and under leasepool, and PgBouncer's exporters against the console.
//!
//! The ignored tests need Debian's `pgbouncer` and `prometheus-pgbouncer-exporter`, and `make test-pgbouncer` runs them.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    process::Command,
};

use rustix::process::{Signal, geteuid};
use tempfile::TempDir;

use crate::support::{
    Process,
    certificates::Authority,
    folder, free_port, http,
    pooler::{Pooler, binary},
    postgres::{NOBODY, Postgres},
    replace_file, run, tool, wait_for,
    wire::Client,
};

/// Each one's password is its name and `-pw`. The first three are in `userlist.txt`, each in the form that it is named
/// after. The server has an MD5 hash for the next two, and a verifier for the two after those.
const USERS: [&str; 8] = ["plain", "md5", "scram", "lookup", "old_md5", "new_scram", "expired", "absent"];

struct Site {
    postgres: Postgres,
    files: TempDir,
}

impl Site {
    fn new() -> Self {
        let (postgres, files, authority) = (Postgres::start(), folder(), Authority::new());
        for user in &USERS[..7] {
            let kind = if user.contains("md5") || *user == "lookup" { "md5" } else { "scram-sha-256" };
            postgres.sql(&format!("SET password_encryption = '{kind}'; CREATE ROLE {user} LOGIN PASSWORD '{user}-pw'"));
        }
        postgres.sql("ALTER ROLE lookup SUPERUSER; ALTER ROLE expired VALID UNTIL '2001-01-01'");
        postgres.sql("CREATE DATABASE alias");
        postgres.set_hba("host all all 127.0.0.1/32 md5");
        let stored = |user| {
            format!(
                "\"{user}\" \"{}\"\n",
                postgres.sql(&format!("SELECT passwd FROM pg_shadow WHERE usename = '{user}'"))
            )
        };
        let list = "\"plain\" \"plain-pw\"\n".to_owned() + &["md5", "scram", "lookup"].map(stored).concat();
        fs::write(files.path().join("userlist.txt"), list).unwrap();
        fs::copy(&authority.file, files.path().join("ca.crt")).unwrap();
        authority.issue(files.path(), "plain", "plain");
        let (_, key) = authority.issue(files.path(), "server", "localhost");
        fs::set_permissions(key, fs::Permissions::from_mode(0o644)).unwrap();
        Self { postgres, files }
    }

    /// In `databases`, `HOST` stands for the server.
    fn write_ini(&self, databases: &str, settings: &str, hba: &str) -> u16 {
        let (port, folder) = (free_port(), self.files.path().display());
        let databases = databases.replace("HOST", &format!("host=127.0.0.1 port={}", self.postgres.port));
        let ini = format!(
            "[databases]\n{databases}\n[pgbouncer]\nlisten_addr = localhost\nlisten_port = {port}\nunix_socket_dir = {folder}\n\
             auth_file = userlist.txt\nadmin_users = plain\nserver_login_retry = 0\nquery_wait_timeout = 5\n{settings}\n"
        );
        fs::write(self.files.path().join("pgbouncer.ini"), ini).unwrap();
        fs::write(self.files.path().join("hba.conf"), hba).unwrap();
        port
    }

    fn leasepool(&self) -> Pooler {
        let ini = self.files.path().join("pgbouncer.ini");
        Pooler::launch_as_configured("", |command| _ = command.args(["--http", "127.0.0.1:0", "--config"]).arg(ini))
    }

    fn pgbouncer(&self, port: u16) -> Process {
        let mut command = Command::new("pgbouncer");
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        let log = File::create(self.files.path().join("pgbouncer.log")).unwrap();
        let process =
            Process::spawn(command.arg("pgbouncer.ini").current_dir(self.files.path()).stderr(log), Signal::KILL);
        wait_for("PgBouncer to listen", || {
            Client::open(port).is_ok() && self.files.path().join(format!(".s.PGSQL.{port}")).exists()
        });
        process
    }

    /// Returns each login that gets in, with the user and the database that it reaches on the server.
    fn who_gets_in(&self, port: u16, ways: &[&str]) -> BTreeSet<String> {
        let mut logins = tool("python");
        logins.arg("-B").arg(crate::support::project_file("tests/drivers/logins.py")).current_dir(self.files.path());
        run(logins.args([port.to_string(), USERS.join(","), ways.join(",")])).lines().map(str::to_owned).collect()
    }
}

const TLS: &str = "client_tls_cert_file = server.crt\nclient_tls_key_file = server.key\nclient_tls_ca_file = ca.crt\nclient_tls_sslmode";
const HBA: &str = "auth_type = hba\nauth_hba_file = hba.conf";
const QUERY: &str = "auth_user = lookup\nauth_query = SELECT usename, passwd FROM pg_shadow WHERE usename = $1";
/// This is the default of current releases. Older ones do not look at VALID UNTIL.
const WITH_EXPIRY: &str = "auth_query = SELECT usename, CASE WHEN valuntil < now() THEN NULL ELSE passwd END FROM pg_shadow WHERE usename = $1";

#[track_caller]
fn compare(site: &Site, databases: &str, settings: &str, hba: &str, ways: &[&str]) {
    let port = site.write_ini(databases, settings, hba);
    let theirs = {
        let _running = site.pgbouncer(port);
        site.who_gets_in(port, ways)
    };
    let port = site.write_ini(databases, settings, hba);
    let _running = site.leasepool();
    let ours = site.who_gets_in(port, ways);
    let [extra, missing] = [&ours - &theirs, &theirs - &ours];
    assert!(
        extra.is_empty() && missing.is_empty(),
        "{databases}\n{settings}\nonly ours: {extra:#?}\nonly theirs: {missing:#?}"
    );
    assert!(!ours.is_empty(), "nobody got in with {settings}");
}

#[test]
#[ignore = "needs PgBouncer"]
fn the_same_passwords_get_in_as_with_pgbouncer() {
    let site = Site::new();
    for (databases, settings) in [
        ("* = HOST", format!("auth_type = md5\n{QUERY}")),
        ("* = HOST", format!("auth_type = scram-sha-256\nauth_user = lookup\n{WITH_EXPIRY}\npool_mode = statement")),
        ("shop = HOST\nalias = HOST dbname=postgres user=plain", "auth_type = scram-sha-256".into()),
        ("shop = HOST user=md5\nalias = HOST dbname=shop connect_query='SELECT now()'", String::new()),
        ("* = HOST auth_user=lookup\nshop = HOST", format!("auth_type = md5\n{WITH_EXPIRY}\nmax_db_connections = 2")),
    ] {
        compare(&site, databases, &settings, "", &["tcp"]);
    }
}

#[test]
#[ignore = "needs PgBouncer"]
fn the_same_clients_are_trusted_as_with_pgbouncer() {
    let site = Site::new();
    for (databases, settings, ways) in [
        ("* = HOST", "auth_type = trust".to_owned(), &["tcp"][..]),
        ("shop = HOST user=plain", format!("auth_type = cert\n{TLS} = verify-full"), &["tcp", "tls", "cert"]),
        ("shop = HOST user=plain", format!("auth_type = md5\n{TLS} = verify-ca"), &["tcp", "tls", "cert"]),
    ] {
        compare(&site, databases, &settings, "", ways);
    }
}

#[test]
#[ignore = "needs PgBouncer"]
fn an_hba_file_decides_as_it_does_in_pgbouncer() {
    let site = Site::new();
    fs::write(site.files.path().join("names"), "md5\nscram plain").unwrap();
    let hba = "host all scram db.example trust\nhost all +md5 127.0.0.0/8 trust\nhost all all 127.0.0.0/8 ident\n\
        host all all 127.0.0.5/8 trust\nhost all md5,+ops 127.0.0.0/8 trust\nhost shop,samerole all 127.0.0.0/8 trust\n\
        host all all 127.0.0.0/8 \"trust\"\nhost all all 10.0.0.0/8 trust # x \\\nhostnossl shop @names 127.0.0.1 255.255.255.255 reject\n\
        hostssl alias,postgres all 127.0.0.0/8 trust\nhost sameuser all 127.0.0.0/8 trust\n\
        host shop,pgbouncer all 127.0.0.1/32 md5\nlocal shop md5 peer\nlocal shop all scram-sha-256";
    compare(&site, "* = HOST user=plain", &format!("{HBA}\n{TLS} = allow"), hba, &["tcp", "tls", "socket"]);
}

#[test]
fn the_usual_file_is_imported_or_run_as_it_is() {
    let site = Site::new();
    site.write_ini("* = HOST", &format!("auth_type = md5\n{QUERY}"), "");
    let imported = run(binary().arg("import").arg(site.files.path().join("pgbouncer.ini")));
    for start in [&(|| Pooler::start(&imported)) as &dyn Fn() -> Pooler, &|| site.leasepool()] {
        let pooler = start();
        for user in &USERS[..6] {
            assert_eq!(pooler.log_in(user, &format!("{user}-pw"), "shop").unwrap().value("SELECT session_user"), *user);
        }
        pooler.log_in("md5", "md5-pw", "absent").err().unwrap().assert_error("FATAL", "3D000", "does not exist");
        pooler.log_in("old_md5", "old_md5-pw", "absent").err().unwrap().assert_error(
            "FATAL",
            "3D000",
            "does not exist",
        );
    }
    site.write_ini("shop = HOST", "", "");
    let pooler = site.leasepool();
    assert_eq!(pooler.logged("not carried over from PgBouncer as it was").len(), 1);
    pooler.log_in("md5", "md5-pw", "shop").unwrap();
    replace_file(&site.files.path().join("userlist.txt"), "\"plain\" \"plain-pw\"");
    wait_for("the user to be gone", || pooler.log_in("md5", "md5-pw", "shop").is_err());
}

#[test]
fn a_user_list_that_is_missing_or_being_rewritten_drops_nobody() {
    let site = Site::new();
    site.write_ini("shop = HOST", "", "");
    let (pooler, list) = (site.leasepool(), site.files.path().join("userlist.txt"));
    let (mut client, users) = (pooler.log_in("md5", "md5-pw", "shop").unwrap(), fs::read_to_string(&list).unwrap());
    fs::remove_file(&list).unwrap();
    pooler.process.signal(Signal::HUP);
    wait_for("the refusal", || !pooler.logged("reload failed").is_empty());
    assert!(pooler.logged("reload failed")[0]["error"].as_str().unwrap().contains("auth_file: cannot read"));
    fs::write(&list, "").unwrap();
    // The watcher would have acted by then.
    std::thread::sleep(std::time::Duration::from_secs(3));
    replace_file(&list, &format!("{users}\n\"new\" \"new-pw\""));
    wait_for("the reload", || !pooler.logged("reloaded").is_empty());
    assert_eq!(client.value("SELECT 1"), "1");
}

fn with_two_users() -> (Site, Pooler) {
    let site = Site::new();
    site.write_ini("* = HOST", "max_db_connections = 7", "");
    let pooler = site.leasepool();
    for user in ["plain", "md5"] {
        pooler.log_in(user, &format!("{user}-pw"), "shop").unwrap().value("SELECT 1");
    }
    (site, pooler)
}

/// The exporter of prometheus-community fails a scrape if two rows have the same labels, or a figure is no number.
#[test]
fn the_console_has_the_columns_that_exporters_read() {
    let (_site, pooler) = with_two_users();
    let mut console = pooler.log_in("plain", "plain-pw", "pgbouncer").unwrap();
    for (table, count, labels, figures) in [
        (
            "databases",
            1,
            "name host port database force_user pool_mode",
            "pool_size reserve_pool max_connections current_connections paused disabled",
        ),
        (
            "stats_totals",
            1,
            "database",
            "query_count query_time bytes_received bytes_sent wait_time xact_count xact_time",
        ),
        ("stats", 1, "database", "total_query_count total_requests total_wait_time avg_query_time"),
        (
            "pools",
            2,
            "database user",
            "cl_active cl_active_cancel_req cl_waiting cl_waiting_cancel_req sv_active sv_active_cancel sv_being_canceled sv_idle sv_used sv_tested sv_login maxwait",
        ),
        ("lists", 12, "list", "items"),
        ("totals", 14, "name", "value"),
    ] {
        let rows = console.rows(&format!("SHOW {table};"));
        let keys: BTreeSet<Vec<_>> =
            rows.iter().map(|row| labels.split(' ').map(|label| &row[label]).collect()).collect();
        assert_eq!((rows.len(), keys.len()), (count, count), "{table}");
        assert!(rows.iter().all(|row| figures.split(' ').all(|figure| row[figure].parse::<f64>().is_ok())), "{table}");
    }
    let database = &console.rows("SHOW DATABASES")[0];
    assert_eq!(["name", "max_connections", "current_connections"].map(|column| &*database[column]), ["shop", "7", "2"]);
    wait_for("the queries of both users", || console.rows("SHOW STATS")[0]["total_requests"] == "2");
    let config = console.rows("SHOW CONFIG;");
    for key in ["max_client_conn", "max_user_connections"] {
        assert!(
            config.iter().any(|row| row.len() == 4 && row["key"] == key && row["value"].parse::<f64>().is_ok()),
            "{key}"
        );
    }
    assert!(console.rows("SHOW SOCKETS").len() >= 3);
    for table in ["ACTIVE_SOCKETS", "MEM", "DNS_HOSTS", "DNS_ZONES", "PEERS", "PEER_POOLS"] {
        assert_eq!(console.rows(&format!("SHOW {table}")).len(), 0, "{table}");
    }
}

#[test]
#[ignore = "needs Debian's exporter"]
fn debians_exporter_works_unchanged() {
    let ((_site, pooler), port) = (with_two_users(), free_port());
    let mut exporter = Command::new("/usr/bin/python3");
    exporter.args(["-B", "-m", "prometheus_pgbouncer_exporter", "--host", "127.0.0.1", "--port", &port.to_string()]);
    exporter.args([
        "--pgbouncer-host",
        "127.0.0.1",
        "--pgbouncer-user",
        "plain",
        "--pgbouncer-port",
        &pooler.port.to_string(),
    ]);
    let _running = Process::spawn(exporter.env("PGPASSWORD", "plain-pw"), Signal::KILL);
    wait_for("the exporter", || Client::open(port).is_ok());
    let metrics = http::agent()
        .get(format!("http://127.0.0.1:{port}/metrics"))
        .call()
        .unwrap()
        .body_mut()
        .read_to_string()
        .unwrap();
    for series in
        ["requests_total{database=\"shop\"} 2", "{database=\"shop\",user=\"md5\"}", "pool_size{database=\"shop\"} 20"]
    {
        assert!(metrics.contains(series), "{series}\n{metrics}");
    }
}
