//! Clients behind a load balancer. The test with a real one needs `haproxy`, and `make test-identity` runs it.

use std::{
    fs,
    process::{Command, Stdio},
};

use rustix::process::Signal;

use crate::{
    support::{
        Process,
        audit::{AUDIT, fields},
        certificates::Authority,
        free_port,
        pooler::{PASSWORD, Pooler, check},
        postgres::Postgres,
        project_file,
        tokens::{Issuer, TEAM_CLAIMS},
        tool, wait_for,
        wire::{Client, packet, query},
    },
    tokens::{GRANTS, team_pools},
};

pub fn header_of(address: &str) -> Vec<u8> {
    format!("PROXY TCP4 {address} 10.0.0.1 4711 6432\r\n").into()
}

const HEALTH_CHECK: &[u8] = b"\r\n\r\n\0\r\nQUIT\n\x20\0\0\0";

#[test]
fn only_listed_peers_may_name_a_client_and_they_must() {
    let postgres = Postgres::start();
    let config = |balancers: &str| {
        format!(
            "[listen]\nproxy_protocol = ['{balancers}']\n{AUDIT}[pools.shop]\n{}\n\
             [users.app]\npassword = '{PASSWORD}'\npools = ['shop']\nadmin = true\nnetworks = ['192.0.2.0/24']\n",
            postgres.pool_url()
        )
    };
    let pooler = Pooler::start(&config("127.0.0.0/8"));
    let log_in = |header: &[u8], database| pooler.log_in_behind(header, "app", PASSWORD, database);
    for start in [&b""[..], HEALTH_CHECK, b"PROXY UNKNOWN\r\n", b"PROXY TC"] {
        Client::open(pooler.port).unwrap().send(&[start]);
    }
    let mut client = log_in(&header_of("192.0.2.7"), "shop").unwrap();
    let rows = log_in(&header_of("192.0.2.8"), "pgbouncer").unwrap().rows("SHOW CLIENTS");
    assert_eq!([&rows[0]["addr"], &rows[0]["port"]], ["192.0.2.7", "4711"]);

    assert_eq!(log_in(&header_of("198.51.100.1"), "shop").unwrap_err().field('C'), "28P01");
    log_in(b"", "shop").unwrap_err().assert_error("FATAL", "42501", "must send a PROXY header");
    log_in(&header_of("nonsense"), "shop").unwrap_err().assert_error("FATAL", "42501", "malformed");
    let twice = [header_of("198.51.100.1"), header_of("192.0.2.7")].concat();
    log_in(&twice, "shop").unwrap_err().assert_error("FATAL", "42501", "only once");
    let refusals = pooler.audited("refusal", 4);
    assert_eq!(fields(&refusals, "reason"), ["network", "proxy", "proxy", "proxy"]);
    assert_eq!(refusals[0]["address"], "198.51.100.1:4711");
    assert_eq!(pooler.logged("login failed")[0]["peer"], "198.51.100.1:4711");

    // The second is how another replica passes a cancel on.
    for (header, code) in [(header_of("198.51.100.1"), 80_877_102u32), (Vec::new(), 1234 << 16 | 0x4C50)] {
        client.send(&[&query("SELECT pg_sleep(60)")]);
        postgres.wait_until_running("SELECT pg_sleep(60)");
        let mut canceller = Client::open(pooler.port).unwrap();
        canceller.send(&[&header, &packet(&[&code.to_be_bytes(), &client.key])]);
        assert!(client.until(b'Z').iter().any(|reply| reply.field('C') == "57014"));
    }

    pooler.reload(&config("10.0.0.0/8"));
    log_in(&header_of("192.0.2.7"), "shop").unwrap_err().assert_error("FATAL", "42501", "only from the addresses");
    assert_eq!(client.value("SELECT 1"), "1");
}

#[test]
fn a_proxied_client_is_never_local() {
    let config =
        "[listen]\nproxy_protocol = '127.0.0.1'\n[pools.shop]\nurl = 'postgres://app@127.0.0.1:1'\nmin_size = 0";
    let error = String::from_utf8(check(config, &[]).stderr).unwrap();
    assert!(error.contains("listen.proxy_protocol: anyone who can reach the load balancer would get in"), "{error}");
    let pooler = Pooler::start(&config.replace("[listen]", "[listen]\ninsecure_allow_anyone = true"));
    for header in [&header_of("127.0.0.1")[..], HEALTH_CHECK, b"PROXY UNKNOWN\r\n"] {
        assert_eq!(pooler.log_in_behind(header, "any", "", "pgbouncer").unwrap_err().field('C'), "3D000");
    }
}

#[test]
#[ignore = "needs haproxy"]
fn a_token_reaches_only_its_own_teams_pool_through_haproxy() {
    let (postgres, authority, issuer) = (Postgres::start(), Authority::new(), Issuer::with_key_id("one"));
    let (cert, key) = authority.issue(authority.folder.path(), "server", "localhost");
    let user = issuer.user(GRANTS, TEAM_CLAIMS).replace("[users.pod]", "[users.pod]\nnetworks = '127.0.0.1'");
    let listen = format!("[listen]\nproxy_protocol = '127.0.0.9'\ntls = {{ cert = {cert:?}, key = {key:?} }}\n");
    let pooler = Pooler::start(&(listen + &team_pools(&postgres) + AUDIT + &user));

    let deployed = fs::read_to_string(project_file("deploy/haproxy/haproxy.cfg")).unwrap();
    let http_port = pooler.http.rsplit(':').next().unwrap();
    let with_tcp_checks = deployed.replace("option httpchk GET /readyz", "").replace("port 9432", "inter 50ms");
    for config in [deployed, with_tcp_checks.clone(), with_tcp_checks.replace("send-proxy-v2", "send-proxy")] {
        let (port, file) = (free_port(), authority.folder.path().join("haproxy.cfg"));
        let config = config.replace("bind :6432", &format!("bind 127.0.0.1:{port}")).replace("9432", http_port);
        let server = format!("127.0.0.1:{} source 127.0.0.9", pooler.port);
        fs::write(
            &file,
            config.replace("leasepool-1.example:6432", &server).replace("leasepool-2.example:6432", &server),
        )
        .unwrap();
        let _haproxy = Process::spawn(Command::new("haproxy").args(["-db", "-q", "-f"]).arg(file), Signal::KILL);
        wait_for("HAProxy to listen", || Client::open(port).is_ok());
        let psql = |token: &str, options: &str, sql: &str| {
            let mut psql = tool("psql");
            let conninfo = format!("host=127.0.0.1 port={port} user=pod sslmode=require dbname=team_shop {options}");
            psql.args(["-XAtw", "-c", sql, &conninfo]).env("PGPASSWORD", token).stderr(Stdio::piped());
            psql
        };
        let attempt = |token: &str, options: &str| {
            let output = psql(token, options, "SELECT 'got in'").output().unwrap();
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
        };
        let token = issuer.token("shop:web");
        assert_eq!([attempt(&token, ""), attempt(&token, "sslnegotiation=direct")], ["got in\n"; 2]);
        assert!(attempt(&token, "dbname=team_bank").contains("database \"team_bank\" does not exist"));
        assert!(attempt(&token, "sslmode=disable").contains("TLS is required"));
        for (token, cause) in issuer.bad_tokens("shop:web") {
            assert!(
                attempt(&token, "").ends_with("FATAL:  password authentication failed for user \"pod\"\n"),
                "{cause}"
            );
        }
        let mut sleeper = Process::spawn(&mut psql(&token, "", "SELECT pg_sleep(60)"), Signal::KILL);
        postgres.wait_until_running("SELECT pg_sleep(60)");
        sleeper.signal(Signal::INT);
        assert!(std::io::read_to_string(sleeper.child.stderr.take().unwrap()).unwrap().contains("canceling statement"));
    }
    // The health checks have left no line.
    let lines = [pooler.audited("refusal", 33), pooler.audited("login", 9)].concat();
    assert_eq!(lines.len(), 42);
    assert!(fields(&lines, "address").iter().all(|address| address.starts_with("127.0.0.1:")));
    assert_eq!(pooler.logged("login failed").iter().filter(|line| line["reason"] == "proxy").count(), 0);
}
