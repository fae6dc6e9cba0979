//! Arguments, exit statuses and the shipped configs.

use std::{fs, net::TcpListener};

use crate::support::{
    pooler::{Pooler, binary, check},
    postgres::{APP_PASSWORD, Postgres},
    project_file, run,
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
        (&["run", url, "--workers", "0"], 2, "`auto`, or a number from 1"),
        (&["run", url, "--listen", &taken], 1, "cannot listen on"),
    ] {
        let (found, said) = failure(arguments);
        assert!(found == status && said.contains(cause) && !said.contains("hunter2"), "{arguments:?}: {found} {said}");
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
    for example in examples {
        assert!(run(binary().args(["check", "--config"]).arg(example)).contains("is valid"));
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
