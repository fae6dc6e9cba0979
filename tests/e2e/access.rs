//! Logins without a password, the rules that choose a method, and credentials from a command.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use crate::support::{
    folder, free_port,
    pooler::Pooler,
    postgres::{APP_PASSWORD, Postgres},
    run, tool, wait_for,
};

#[test]
fn trust_and_peer_hold_only_for_their_users_and_places() {
    let (postgres, sockets, port) = (Postgres::start(), folder(), free_port());
    let me = run(Command::new("id").arg("-un")).trim().to_owned();
    let config = |rules: &str| {
        format!(
            "[listen]\naddress = ['localhost:{port}', '127.0.0.1:{port}', {:?}]\n[http]\naddress = '127.0.0.1:0'\n[pools.shop]\n{}\n\
             [users.near]\nauth = 'trust'\nnetworks = '127.0.0.1'\npools = 'shop'\n\
             [users.far]\nauth = 'trust'\nnetworks = '10.0.0.0/8'\npools = 'shop'\n\
             [users.'{me}']\nauth = 'peer'\npools = 'shop'\n[users.other]\nauth = 'peer'\npools = 'shop'\n\
             [users.mapped]\nsystem_user = ['x', '{me}']\npools = 'shop'\n[users.web]\npassword = 'pw'\npools = 'shop'\n{rules}",
            sockets.path(),
            postgres.pool_url()
        )
    };
    let pooler = Pooler::launch_as_configured(&config(""), |_| {});
    let gets_in = |user: &str| {
        ["127.0.0.1".as_ref(), sockets.path()].map(|host: &std::path::Path| {
            let arguments = ["-Xw", "-U", user, "-d", "shop", "-p", &port.to_string(), "-c", "", "-h"];
            tool("psql").args(arguments).arg(host).output().unwrap().status.success()
        })
    };
    let everyone = || ["near", "far", &me, "other", "mapped", "web", "absent"].map(gets_in);
    let [both, neither, socket] = [[true; 2], [false; 2], [false, true]];
    assert_eq!(everyone(), [both, neither, socket, neither, socket, neither, neither]);

    let (mut near, mut web) = (pooler.log_in("near", "", "shop").unwrap(), pooler.log_in("web", "pw", "shop").unwrap());
    pooler.reload(&config(
        "[[access]]\nusers = 'near'\nauth = 'reject'\n[[access]]\nfrom = 'unix'\ndatabases = 'sh*'\nauth = 'trust'\n\
         [[access]]\nusers = 'web'\ntls = false",
    ));
    assert_eq!(everyone(), [neither, neither, socket, socket, socket, socket, neither]);
    near.receive().assert_error("FATAL", "57P01", "no longer lets it in");
    assert_eq!(web.value("SELECT 1"), "1");
    pooler.log_in("near", "", "shop").err().unwrap().assert_error("FATAL", "28P01", "password authentication failed");
    // psql has hung up in five of these, when it was asked for a password for show.
    pooler.wait_for_metric("login_failures_total", &["access"], 6);
}

#[test]
fn a_command_runs_for_each_new_backend_and_is_ended_at_its_timeout() {
    let (postgres, files) = (Postgres::start(), folder());
    let [program, runs, behaviour] = ["token", "runs", "behaviour"].map(|name| files.path().join(name));
    fs::write(&program, format!("#!/bin/sh\necho \"$1\" >> {runs:?}\n. {behaviour:?}\n")).unwrap();
    fs::set_permissions(&program, fs::Permissions::from_mode(0o700)).unwrap();
    let behave = |script: &str| fs::write(&behaviour, script).unwrap();
    let pooler = Pooler::start(&format!(
        "[pools.'*']\nurl = 'postgres://app@127.0.0.1:{}'\nacquire_timeout = '20s'\n\
         credentials = {{ source = 'command', command = [{program:?}, '$(id) {{database}}'], timeout = '4s' }}",
        postgres.port
    ));
    behave(&format!("sleep 2.2; printf '{APP_PASSWORD}\\r\\n'"));
    let mut holders = vec![pooler.connect("shop")];
    // The first has the form of a token for RDS.
    for (password, output) in [
        ("db:5432/?Action=connect&DBUser=app", "db:5432/?Action=connect&DBUser=app"),
        ("second", r#"{"username": "app", "password": "second", "expires": 1}"#),
        ("third", "user=app password=third"),
    ] {
        holders.last_mut().unwrap().hold_backend();
        postgres.sql(&format!("ALTER ROLE app PASSWORD '{password}'"));
        behave(&format!("echo '{output}'"));
        holders.push(pooler.connect("shop"));
        holders.last_mut().unwrap().value("SELECT 1");
    }
    assert_eq!(fs::read_to_string(&runs).unwrap(), "$(id) shop\n".repeat(postgres.backends("shop")));
    assert_eq!(pooler.metric("connect_failures_total", &[]), 0.0);

    behave("echo hunter2; echo hunter2 >&2; exit 3");
    pooler.try_connect("orders", &[]).err().unwrap().assert_error("FATAL", "08006", "exit status: 3");
    let child = files.path().join("child");
    behave(&format!("sleep 600 & echo $! >> {child:?}; wait"));
    pooler.try_connect("postgres", &[]).err().unwrap().assert_error("FATAL", "08006", "did not finish in 4s");
    let stat = format!("/proc/{}/stat", fs::read_to_string(child).unwrap().lines().next().unwrap());
    wait_for("its child to end", || fs::read_to_string(&stat).ok().is_none_or(|stat| stat.contains(") Z")));
    assert!(!["hunter2", "Action=", "third"].iter().any(|secret| pooler.log().contains(secret)));
    behave("exit 1");
}
