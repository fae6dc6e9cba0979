//! Arguments, exit statuses and the shipped configs.

use std::{fs, net::TcpListener, process::Command};

use crate::support::{
    folder,
    pooler::{Pooler, binary, check},
    postgres::{APP_PASSWORD, Postgres},
    project_file, run, wait_for,
};

#[test]
fn a_url_alone_serves_one_pool_named_after_its_database() {
    let postgres = Postgres::start();
    let url = format!("postgres://app:{APP_PASSWORD}@127.0.0.1:{}/shop?pool_size=3", postgres.port);
    let mut pooler = Pooler::launch("", |command| _ = command.arg(url).args(["--workers", "2"]));
    assert_eq!(pooler.connect("shop").value("SELECT current_user"), "app");
    assert_eq!(pooler.metric("pool_max_connections", &["shop"]), 3.0);
    assert!(pooler.stop().success());
}

#[test]
fn bad_usage_and_config_exit_with_2_and_other_failures_with_1() {
    let failure = |arguments: &[&str]| {
        let output = binary().args(arguments).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stderr).unwrap())
    };
    let url = "postgres://app:hunter2@127.0.0.1:1/shop";
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap().to_string();
    for (arguments, status, cause) in [
        (&["run"][..], 2, "required"),
        (&["run", "--config", "/nonexistent.toml"], 2, "cannot read /nonexistent.toml"),
        (&["run", "postgres://app:hunter2@host:port/shop"], 2, "`port`"),
        (&["run", url, "--listen", "0.0.0.0:6432"], 2, "without a password"),
        (&["check", "first", url], 2, "unexpected argument"),
        (&[url], 2, "unrecognized subcommand"),
        (&["run", url, "--workers", "0"], 2, "`auto`, or a number from 1"),
        (&["run", url, "--listen", &taken], 1, "cannot listen on"),
    ] {
        let (found, printed) = failure(arguments);
        assert!(
            found == status && printed.contains(cause) && !printed.contains("hunter2"),
            "{arguments:?}: {found} {printed}"
        );
    }
    let output = check(&format!("[pools.shop]\nurl = '{url}'\nmax_sise = 3"), &[]);
    assert_eq!(output.status.code(), Some(2));
    assert_eq!(
        String::from_utf8(output.stderr).unwrap(),
        "error: leasepool.toml:3: pools.shop.max_sise: unknown key; did you mean `max_size`?\n"
    );
}

#[test]
fn the_example_configs_are_valid() {
    let examples: Vec<_> = fs::read_dir(project_file("config")).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!examples.is_empty());
    let folder = tempfile::tempdir().unwrap();
    crate::support::certificates::Authority::new().issue(folder.path(), "server", "localhost");
    for example in examples {
        let copy = folder.path().join("leasepool.toml");
        fs::copy(example, &copy).unwrap();
        assert!(run(binary().args(["check", "--config"]).arg(copy)).contains("is valid"));
    }
}

#[test]
fn workers_are_as_many_as_asked_for_or_as_there_are_cpus() {
    let url = "postgres://app@127.0.0.1:1/shop";
    for (given, workers) in [("1", 1), ("3", 3), ("auto", std::thread::available_parallelism().unwrap().get())] {
        let pooler = Pooler::launch("", |command| _ = command.args([url, "--workers", given]));
        assert_eq!(pooler.logged("relaying")[0]["workers"], workers);
    }
}

#[test]
fn environment_variables_alone_configure_the_pooler_and_the_health_command() {
    let mut postgres = Postgres::start();
    let url = format!("postgres://app:{APP_PASSWORD}@127.0.0.1:{}", postgres.port);
    let variables = [("LEASEPOOL__POOLS__SHOP__URL", &*url), ("LEASEPOOL__POOLS__SHOP__MAX_SIZE", "3")];
    let pooler =
        Pooler::launch("", |command| _ = command.env("LEASEPOOL_CONFIG", "").env("LEASEPOOL_URL", "").envs(variables));
    assert_eq!(pooler.connect("shop").value("SELECT current_user"), "app");
    assert_eq!(pooler.metric("pool_max_connections", &["shop"]), 3.0);
    let health = |arguments: &[&str]| {
        binary().arg("health").env("LEASEPOOL_HTTP", &pooler.http).args(arguments).output().unwrap()
    };
    assert!(health(&[]).status.success());
    postgres.crash();
    wait_for("it to be unready", || health(&[]).status.code() == Some(1));
    assert_eq!(health(&[]).stderr, b"error: no pool can open a backend\n");
    assert!(health(&["--live"]).status.success());
    assert_eq!(health(&["--live", "--http", "127.0.0.1:1"]).status.code(), Some(1));

    let both = binary().args(["check", "--config", "any.toml"]).envs(variables).output().unwrap();
    assert!(String::from_utf8(both.stderr).unwrap().contains("do not go with a URL or --config"));
    assert!(run(binary().arg("check").env("LEASEPOOL_URL", &url)).contains("the URL is valid; pools: app"));
    assert!(!run(binary().args(["run", "--help"]).env("LEASEPOOL_URL", &url)).contains(APP_PASSWORD));
}

#[test]
fn completions_and_man_pages_cover_every_option() {
    let folder = folder();
    let script = folder.path().join("completions");
    fs::write(&script, run(binary().args(["completions", "bash"]))).unwrap();
    let complete = "source \"$0\"; COMP_WORDS=(leasepool run --wor); COMP_CWORD=2; _leasepool leasepool --wor run; echo $COMPREPLY";
    assert_eq!(run(Command::new("bash").args(["-c", complete]).arg(script)), "--workers\n");
    run(binary().arg("man").arg(folder.path().join("man1")));
    let page =
        |name: &str| fs::read_to_string(folder.path().join(format!("man1/{name}.1"))).unwrap().replace("\\-", "-");
    let help = run(binary().arg("--help"));
    let listed = help.split_once("Commands:\n").unwrap().1.lines().map_while(|line| line.split_whitespace().next());
    let mut options = 0;
    for command in listed.filter(|command| *command != "help") {
        assert!(page("leasepool").contains(&format!("leasepool-{command}(1)")), "{command}");
        let (help, page) = (run(binary().args([command, "-h"])), page(&format!("leasepool-{command}")));
        let described = page.split_once(".SH OPTIONS").unwrap().1;
        for line in help.lines().filter(|line| line.trim_start().starts_with('-')) {
            let option = line.split_whitespace().find(|word| word.starts_with("--")).unwrap();
            assert!(described.contains(&format!("\\fB{option}\\fR")), "the page of {command} lacks {option}");
            options += 1;
        }
    }
    assert!(options > 15 && page("leasepool").contains("leasepool run --config leasepool.toml"));
}

#[test]
fn an_imported_pgbouncer_config_serves_the_same_users_and_no_others() {
    let (postgres, folder) = (Postgres::start(), folder());
    postgres.sql(r"CREATE ROLE ann LOGIN PASSWORD 'it''s a \ pw'");
    let ini = format!(
        "[databases]\nshop = host=127.0.0.1 port={0}\nforced = host=127.0.0.1 port={0} dbname=shop user=app\n\
         [pgbouncer]\nauth_file = userlist.txt\nlisten_addr = localhost\nunix_socket_dir =\nstats_users = ann",
        postgres.port
    );
    fs::write(folder.path().join("pgbouncer.ini"), ini).unwrap();
    fs::write(folder.path().join("userlist.txt"), format!("\"app\" \"{APP_PASSWORD}\"\n\"ann\" \"it's a \\ pw\""))
        .unwrap();
    let pooler = Pooler::start(&run(binary().arg("import").arg(folder.path().join("pgbouncer.ini"))));
    let as_ann = |database| pooler.log_in("ann", r"it's a \ pw", database).unwrap();
    assert_eq!(["shop", "forced"].map(|database| as_ann(database).value("SELECT current_user")), ["ann", "app"]);
    as_ann("pgbouncer").error("PAUSE").assert_error("ERROR", "42501", "admin");
    pooler.log_in("ann", APP_PASSWORD, "shop").unwrap_err().assert_error("FATAL", "28P01", "ann");

    fs::write(folder.path().join("userlist.txt"), "").unwrap();
    let pooler = Pooler::launch(&run(binary().arg("import").arg(folder.path().join("pgbouncer.ini"))), |_| {});
    for user in ["app", "locked"] {
        pooler.log_in(user, "unused", "forced").unwrap_err().assert_error("FATAL", "28P01", user);
    }
}
