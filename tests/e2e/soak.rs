//! Runs money transfers while everything around the pooler breaks. `SOAK_SECONDS` and `SOAK_SEED` vary the run.

use std::{
    fs,
    thread::sleep,
    time::{Duration, Instant},
};

use fastrand::Rng;
use rustix::process::Signal;
use serde_json::json;

use crate::support::{
    database::Database,
    mysql::Mysql,
    pooler::{Pooler, users},
    postgres::Postgres,
    transfers::Transfers,
    vault::{CREDS, ROOT_TOKEN, Vault},
    wait_for, wait_within,
};

const SIZE: usize = 4;
const MAX_VAULT_CONNECTIONS: usize = 16;
const MAX_GROWTH_KIB: usize = 2048;
/// Vault retries a revocation that met a restart only after a long pause.
const REVOCATION_TIMEOUT: Duration = Duration::from_secs(180);

#[derive(Debug, Clone, Copy)]
enum Fault {
    BackendKilled,
    ClientKilled,
    Restart,
    VaultHangs,
    LeasesRevoked,
    Reload,
}

struct Deployment<D> {
    database: D,
    vault: Vault,
    pooler: Pooler,
    tables: String,
    vault_resumes_at: Option<Instant>,
}

fn config(tables: &str, database: &impl Database, size: usize, lease: &str) -> String {
    format!(
        "{tables}{}",
        database.dynamic_pool(&format!("lease = '{lease}'"), &format!("min_size = {size}\nmax_size = {size}"))
    )
}

impl<D: Database> Deployment<D> {
    fn inject(&mut self, fault: Fault, rng: &mut Rng) {
        match fault {
            Fault::BackendKilled => self.database.end_a_backend(),
            Fault::ClientKilled => {
                let mut console = self.pooler.console();
                let clients = console.rows("SHOW CLIENTS");
                console.sql(format!("KILL_CLIENT {}", clients[rng.usize(..clients.len())]["id"]));
            }
            Fault::Restart => self.database.restart_after(|| sleep(Duration::from_millis(rng.u64(..4000)))),
            Fault::VaultHangs => {
                self.vault.process.signal(Signal::STOP);
                self.vault_resumes_at.get_or_insert(Instant::now() + Duration::from_millis(rng.u64(..8000)));
            }
            Fault::LeasesRevoked => {
                self.resume_vault();
                self.vault.call("POST", &format!("sys/leases/revoke-prefix/{CREDS}"), ROOT_TOKEN, &[], json!({}));
            }
            Fault::Reload if rng.u8(..5) == 0 => self.pooler.reload("[pools"),
            Fault::Reload => {
                let lease = if rng.u8(..3) == 0 { "per-connection" } else { "shared" };
                self.pooler.reload(&config(&self.tables, &self.database, rng.usize(1..8), lease));
            }
        }
    }

    fn resume_vault(&mut self) {
        self.vault_resumes_at = None;
        self.vault.process.signal(Signal::CONT);
    }

    fn is_idle(&self) -> bool {
        let connections = [&["idle"][..], &[]].map(|state| self.pooler.metric("pool_connections", state) as usize);
        connections == [SIZE; 2] && self.database.backends() == SIZE && self.pooler.metric("clients", &[]) == 0.0
    }

    /// Counts the pooler's file descriptors, other than the connections to Vault that are kept for reuse.
    fn descriptors(&self) -> usize {
        let port = format!(":{:04X}", self.vault.address.rsplit(':').next().unwrap().parse::<u16>().unwrap());
        let table = fs::read_to_string("/proc/net/tcp").unwrap();
        let sockets = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let to_vault: Vec<_> =
            sockets.filter(|row| row[2].ends_with(&port)).map(|row| format!("socket:[{}]", row[9])).collect();
        let open = fs::read_dir(format!("/proc/{}/fd", self.pooler.process.child.id())).unwrap();
        let open: Vec<_> = open.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok()).collect();
        let kept = open.iter().filter(|target| to_vault.iter().any(|socket| target.as_os_str() == &**socket)).count();
        open.len() - kept.min(MAX_VAULT_CONNECTIONS)
    }
}

#[test]
fn every_commit_is_there_once_and_nothing_leaks() {
    soak::<Postgres>();
}

/// The name has it run with the other tests of MariaDB and MySQL.
mod mysql {
    #[test]
    fn every_commit_is_there_once_and_nothing_leaks() {
        super::soak::<super::Mysql>();
    }
}

fn soak<D: Database>() {
    use Fault::*;
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (length, seed) = (Duration::from_secs(number("SOAK_SECONDS", 30)), number("SOAK_SEED", 1));
    let (database, vault) = D::start_with_vault(10, 20);
    let tables = vault.table(json!({})) + &users(&["orders"]);
    let base_config = config(&tables, &database, SIZE, "shared");
    let mut deployment =
        Deployment { pooler: Pooler::start(&base_config), database, vault, tables, vault_resumes_at: None };
    wait_for("a warm pool", || deployment.is_idle());
    let descriptors = deployment.descriptors();

    let (transfers, began, mut rng) =
        (Transfers::start(&deployment.database, &deployment.pooler, seed), Instant::now(), Rng::with_seed(seed));
    let (mut memory, mut faults, mut restarts) = (Vec::new(), 0, 0);
    while began.elapsed() < length {
        let mut round = [BackendKilled, ClientKilled, Restart, VaultHangs, LeasesRevoked, Reload];
        rng.shuffle(&mut round);
        for fault in round {
            sleep(Duration::from_millis(rng.u64(..2000)));
            if deployment.vault_resumes_at.is_some_and(|at| at <= Instant::now()) {
                deployment.resume_vault();
            }
            deployment.inject(fault, &mut rng);
            memory.push(deployment.pooler.kilobytes("RssAnon:"));
            faults += 1;
            restarts += usize::from(matches!(fault, Restart));
        }
    }
    deployment.resume_vault();
    deployment.pooler.reload(&base_config);
    transfers.wait_for_commits(100);
    let commits = transfers.finish(&deployment.database);

    wait_for("every slot to come back", || deployment.is_idle());
    wait_for("descriptors to close", || deployment.descriptors() <= descriptors);
    let [early, late] = [&memory[..memory.len() / 2], &memory].map(|samples| *samples.iter().max().unwrap());
    println!(
        "{commits} commits, {faults} mishaps, descriptors {descriptors} then {}, KiB {early} then {late}",
        deployment.descriptors()
    );
    assert!(late <= early + MAX_GROWTH_KIB, "{memory:?}");
    wait_within(REVOCATION_TIMEOUT, "old leases to go", || deployment.vault.leases().len() == 1);
    assert!(deployment.pooler.stop().success());
    wait_for("the last lease to go", || deployment.vault.leases().is_empty());
    // If the server dies while Vault is making a user, the user may exist with no lease, and nobody learns its name.
    assert!(deployment.database.dynamic_users() <= restarts);
}
