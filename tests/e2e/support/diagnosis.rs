//! Keeps a pool busy, and reads its diagnosis from everywhere that it is shown. These use a pooler's first pool.

use std::{
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use serde_json::Value;

use super::{
    pooler::{PASSWORD, Pooler},
    run, tool, wait_for,
};

#[derive(Debug)]
pub struct Finding {
    pub state: String,
    pub evidence: String,
    pub advice: String,
}

impl Finding {
    /// Returns the last command that the advice quotes.
    pub fn command(&self) -> &str {
        self.advice.rsplit('`').nth(1).unwrap()
    }

    /// Gives that command to a shell, as an operator would.
    pub fn run_command(&self) {
        let psql = PathBuf::from(tool("psql").get_program());
        let programs = [&psql, Path::new(env!("CARGO_BIN_EXE_leasepool"))].map(|program| program.parent().unwrap());
        let mut shell = Command::new("/bin/sh");
        run(shell
            .env("PATH", std::env::join_paths(programs).unwrap())
            .env("PGPASSWORD", PASSWORD)
            .args(["-c", self.command()]));
    }
}

/// Returns the findings in `/status`, worst first.
pub fn findings(pooler: &Pooler) -> Vec<Finding> {
    let diagnosis = pooler.status()["pools"][0]["diagnosis"].take();
    let finding = |found: &Value| {
        let [state, evidence, advice] = ["state", "evidence", "advice"].map(|key| found[key].as_str().unwrap().into());
        Finding { state, evidence, advice }
    };
    std::iter::once(&diagnosis).chain(diagnosis["also"].as_array().unwrap()).map(finding).collect()
}

/// Waits until `/status`, the summary and the metrics all report just these troubles, in this order.
#[track_caller]
pub fn wait_for_findings<const N: usize>(pooler: &Pooler, states: [&str; N]) -> [Finding; N] {
    let mut found = Vec::new();
    wait_for(&format!("the findings to be {states:?}"), || {
        found = findings(pooler);
        found.iter().map(|finding| &finding.state).eq(states)
            && pooler.get_json("/status?view=summary")["counts"][states[0]] == 1
            && pooler.metric("pool_diagnosis", &[states[0]]) == 1.0
            && pooler.metric("pool_finding", &[]) == N as f64
            && states.iter().all(|state| pooler.metric("pool_finding", &[state]) == 1.0)
    });
    found.try_into().unwrap()
}

pub fn states_logged(pooler: &Pooler) -> Vec<String> {
    pooler.logged("diagnosis changed").iter().map(|line| line["state"].as_str().unwrap().to_owned()).collect()
}

/// Asserts that the state clears by itself, and that no other was ever reported.
#[track_caller]
pub fn assert_was_only(pooler: &Pooler, state: &str) {
    pooler.wait_for_diagnosis("healthy");
    assert_eq!(states_logged(pooler), [state, "healthy"]);
    assert_eq!([pooler.metric("pool_diagnosis", &["healthy"]), pooler.metric("pool_diagnosis", &[])], [1.0; 2]);
}

/// Waits until the pool has sampled this many more seconds.
pub fn wait_for_seconds(pooler: &Pooler, count: usize) {
    let sampled = || pooler.status()["pools"][0]["history"].as_array().unwrap().len();
    let end = sampled() + count;
    wait_for("more samples", || sampled() >= end);
}

/// Has the clients of `shop` repeat `sql` while `observe` runs. None of them may get an error.
pub fn under_load<T>(pooler: &Pooler, clients: usize, sql: &str, observe: impl FnOnce() -> T) -> T {
    let clients = (0..clients).map(|_| pooler.connect("shop")).collect();
    repeat_during(clients, |client| drop(client.value(sql)), observe)
}

/// Like [`under_load`], with clients that log in again after an error, as an app's would.
pub fn under_retries<T>(pooler: &Pooler, clients: usize, sql: &str, observe: impl FnOnce() -> T) -> T {
    let step = |client: &mut Option<super::wire::Client>| {
        *client = client.take().or_else(|| pooler.try_connect("shop", &[]).ok());
        if client.as_mut().is_none_or(|client| client.try_value(sql).is_err()) {
            *client = None;
            thread::sleep(Duration::from_millis(100));
        }
    };
    repeat_during((0..clients).map(|_| pooler.try_connect("shop", &[]).ok()).collect(), step, observe)
}

fn repeat_during<C: Send, T>(clients: Vec<C>, step: impl Fn(&mut C) + Sync, observe: impl FnOnce() -> T) -> T {
    struct StopOnDrop<'a>(&'a AtomicBool);
    impl Drop for StopOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let (is_over, step) = (&AtomicBool::new(false), &step);
    thread::scope(|scope| {
        let _stop_on_drop = StopOnDrop(is_over);
        for mut client in clients {
            scope.spawn(move || {
                while !is_over.load(Ordering::Relaxed) {
                    step(&mut client);
                }
            });
        }
        observe()
    })
}
