//! Logins that a real slapd checks. They need Debian's `slapd`, and `make test-pgbouncer` runs them.

use std::{fs, process::Command};

use rustix::process::Signal;

use crate::support::{
    Process,
    certificates::Authority,
    free_port,
    mysql::Mysql,
    mysql_wire::{self, Login},
    pooler::Pooler,
    postgres::{APP_PASSWORD, Postgres},
    run, wait_for,
    wire::Client,
};

const SEARCH: &str = "base = 'dc=example', bind_dn = 'cn=search,dc=example', bind_password = 'search-pw'";

/// A server that takes only TLS, and shows nothing to anonymous clients.
struct Slapd {
    process: Process,
    authority: Authority,
    /// One is for StartTLS, and one for LDAPS.
    ports: [u16; 2],
}

impl Slapd {
    fn start() -> Self {
        let (authority, ports) = (Authority::new(), [free_port(), free_port()]);
        let (folder, root) = (authority.folder.path(), std::env::var("SLAPD_ROOT").unwrap_or_default());
        let (cert, key) = authority.issue(folder, "server", "localhost");
        let config = format!(
            "include {root}/etc/ldap/schema/core.schema\nmodulepath {root}/usr/lib/ldap\nmoduleload back_mdb\n\
             TLSCertificateFile {cert:?}\nTLSCertificateKeyFile {key:?}\nsecurity tls=1\nallow bind_anon_dn\n\
             database mdb\nsuffix dc=example\ndirectory {folder:?}\ndbnosync\naccess to * by users read by anonymous auth\n"
        );
        let person = |(name, uid, password)| {
            format!(
                "dn: cn={name},dc=example\nobjectClass: person\nobjectClass: uidObject\nsn: x\nuid: {uid}\nuserPassword: {password}\n\n"
            )
        };
        let people = [
            ("search", "search", "search-pw"),
            ("app", "app", APP_PASSWORD),
            ("one", "twin", "pw"),
            ("two", "twin", "pw"),
        ];
        let entries = "dn: dc=example\nobjectClass: organization\nobjectClass: dcObject\no: x\n\n".to_owned()
            + &people.map(person).concat();
        fs::write(folder.join("slapd.conf"), config).unwrap();
        fs::write(folder.join("people.ldif"), entries).unwrap();
        let slapd = || {
            let mut command = Command::new(format!("{root}/usr/sbin/slapd"));
            // The package has a library of its own, which the loader does not find in an unpacked copy.
            command.env("LD_LIBRARY_PATH", format!("{root}/usr/lib/{}-linux-gnu", std::env::consts::ARCH));
            command
        };
        run(slapd().args(["-T", "add", "-f", "slapd.conf", "-l", "people.ldif"]).current_dir(folder));
        let addresses = format!("ldap://127.0.0.1:{} ldaps://127.0.0.1:{}", ports[0], ports[1]);
        let process = Process::spawn(
            slapd().args(["-d", "0", "-f", "slapd.conf", "-h", &addresses]).current_dir(folder),
            Signal::KILL,
        );
        wait_for("slapd to listen", || ports.iter().all(|port| Client::open(*port).is_ok()));
        Self { process, authority, ports }
    }

    fn user(&self, urls: &[&str], keys: &str) -> String {
        format!(
            "[users.'*']\npools = ['shop']\nldap = {{ url = {urls:?}, ca_file = {:?}, {keys} }}\n",
            self.authority.file
        )
    }

    fn urls(&self) -> [String; 2] {
        [format!("ldap://localhost:{}", self.ports[0]), format!("ldaps://localhost:{}", self.ports[1])]
    }
}

#[test]
#[ignore = "needs slapd"]
fn a_password_is_checked_over_tls_and_then_logs_in_to_the_server() {
    let (postgres, slapd) = (Postgres::start(), Slapd::start());
    let pool = format!("[pools.shop]\nurl = 'postgres://127.0.0.1:{}'\ncredentials.source = 'client'\n", postgres.port);
    let ([starttls, ldaps], down) = (slapd.urls(), format!("ldaps://localhost:{}", free_port()));
    let pooler = Pooler::start(&(pool.clone() + &slapd.user(&[&ldaps], SEARCH)));
    let outcome = |user, password| {
        pooler
            .log_in(user, password, "shop")
            .map_or_else(|error| error.field('C'), |mut client| client.value("SELECT session_user"))
    };
    for (urls, keys) in
        [(&[&*down, &ldaps][..], SEARCH), (&[&starttls], SEARCH), (&[&ldaps], "user_dn = 'cn={user},dc=example'")]
    {
        pooler.reload(&(pool.clone() + &slapd.user(urls, keys)));
        assert_eq!(outcome("app", APP_PASSWORD), "app");
        for (user, password) in [
            ("app", "wrong"),
            ("app", ""),
            ("absent", "pw"),
            ("twin", "pw"),
            ("ap*", APP_PASSWORD),
            ("app ", APP_PASSWORD),
            ("app)(sn=x", APP_PASSWORD),
        ] {
            assert_eq!(outcome(user, password), "28P01", "{user}");
        }
    }
    let (other_name, wrong_bind) = (ldaps.replace("localhost", "127.0.0.1"), SEARCH.replace("search-pw", "wrong"));
    let other_authority = Authority::new();
    let untrusted = slapd
        .user(&[&starttls], SEARCH)
        .replace(slapd.authority.file.to_str().unwrap(), other_authority.file.to_str().unwrap());
    for user in [slapd.user(&[&other_name], SEARCH), slapd.user(&[&ldaps], &wrong_bind), untrusted] {
        pooler.reload(&(pool.clone() + &user));
        assert_eq!(outcome("app", APP_PASSWORD), "57P03", "{user}");
    }
    pooler.reload(&(pool + &slapd.user(&[&ldaps], SEARCH)));
    slapd.process.signal(Signal::STOP);
    assert_eq!(outcome("app", APP_PASSWORD), "57P03");
    assert!(pooler.log().contains("has not answered") && !pooler.log().contains("-pw"));
}

#[test]
#[ignore = "needs slapd"]
fn a_client_of_mysql_is_checked_too() {
    let (server, slapd) = (Mysql::start(), Slapd::start());
    let socket = slapd.authority.folder.path().join("mysql.sock");
    let listen =
        format!("[listen]\naddress = '127.0.0.1:0'\nmysql_address = {socket:?}\n[http]\naddress = '127.0.0.1:0'\n");
    let _pooler =
        Pooler::launch_as_configured(&(listen + &server.pool() + &slapd.user(&[&slapd.urls()[1]], SEARCH)), |_| {});
    let log_in = |password| mysql_wire::Client::at_socket(&socket, Login { password, ..Login::APP });
    assert_eq!(log_in(APP_PASSWORD).unwrap().sql("SELECT 1"), "1");
    assert_eq!(log_in("wrong").err().unwrap().0, 1045);
}
