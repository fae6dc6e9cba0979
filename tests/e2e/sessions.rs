//! Session mode, and what a rotation does to sessions and pinned clients.

use serde_json::json;

use crate::support::{
    pooler::Pooler,
    postgres::Postgres,
    vault::{Vault, dynamic_pool},
    wait_for,
    wire::*,
};

const PID: &str = "SELECT pg_backend_pid()";

#[test]
fn a_session_keeps_its_backend_which_is_reset_for_the_next() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "mode = 'session'\nmax_size = 1\nmax_pinned = 0\nacquire_timeout = '30s'");
    let (mut first, mut second) = (pooler.connect_with("shop", &[("lock_timeout", "3s")]), pooler.connect("shop"));
    let pid = first.value(PID);
    first.value("CREATE FUNCTION hide() RETURNS text RETURN set_config('work_mem', '9MB', false); SELECT hide()");
    first.value("CREATE TEMP TABLE scratch (); PREPARE q AS SELECT 1; RESET ALL; SELECT hide()");
    assert_eq!(first.value("SHOW lock_timeout"), "3s");
    second.send(&[&query("SELECT concat_ws(' ', pg_backend_pid(), current_setting('work_mem'), to_regclass('scratch')); PREPARE q AS SELECT 2")]);
    pooler.wait_for_metric("pool_waiting_clients", &[], 1);
    first.value("BEGIN");
    first.quit();
    assert_eq!(first_column(second.until(b'Z')).unwrap(), format!("{pid} 4MB"));
}

#[test]
fn max_lifetime_moves_neither_a_session_nor_a_pinned_client() {
    let postgres = Postgres::start();
    for (mode, sql) in [("session", "SELECT 1"), ("transaction", "SELECT pg_advisory_lock_shared(1)")] {
        let pooler = Pooler::for_shop(&postgres, &format!("mode = '{mode}'\nmin_size = 2\nmax_lifetime = '200ms'"));
        let mut client = pooler.connect("shop");
        let pid = client.value(&format!("{sql}; {PID}"));
        let closed = pooler.metric("connections_closed_total", &["lifetime"]);
        wait_for("several lifetimes", || pooler.metric("connections_closed_total", &["lifetime"]) > closed + 3.0);
        assert_eq!(client.value(&format!("{sql}; {PID}")), pid);
    }
}

#[test]
fn a_rotation_moves_sessions_unless_their_state_cannot_move() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 6, 6);
    vault.revoke_without_ending_backends();
    let pooler = Pooler::start(
        &(vault.table(json!({}))
            + &dynamic_pool(&postgres, "", "mode = 'session'\nmax_size = 3\nacquire_timeout = '60s'")),
    );
    let [mut busy, mut idle, mut keeper, mut waiter] = [(); 4].map(|()| pooler.connect("orders"));
    busy.value("CREATE FUNCTION hide() RETURNS text RETURN set_config('work_mem', '9MB', false)");
    busy.value("CREATE PROCEDURE keep() LANGUAGE sql AS 'CREATE TEMP TABLE scratch ()'");
    let state = "SELECT current_setting('work_mem') || current_setting('app.tenant')";
    for client in [&mut busy, &mut idle] {
        client.value("SET app.tenant = 'a'; SELECT hide()");
        client.batch(&[&parse("state", state)]);
    }
    let old = keeper.value("CALL keep(); SELECT session_user");
    waiter.send(&[&query("SELECT 1")]);
    wait_for("the first user to go", || {
        assert_eq!(first_column(busy.batch(&[&call("state", &[])])).unwrap(), "9MBa");
        !postgres.dynamic_users().contains(&old)
    });
    keeper.until(b'E').pop().unwrap().assert_error("FATAL", "57P01", "its state (temp) cannot move");
    assert_eq!(first_column(idle.batch(&[&call("state", &[])])).unwrap(), "9MBa");
    assert_eq!(first_column(waiter.until(b'Z')).unwrap(), "1");
    assert!(
        pooler.metric("sessions_moved_total", &[]) >= 2.0
            && pooler.logged("moving a session to another backend").len() >= 2
    );
}

#[test]
fn move_sessions_can_be_turned_off() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 4, 4);
    vault.revoke_without_ending_backends();
    let pooler = Pooler::start(
        &(vault.table(json!({})) + &dynamic_pool(&postgres, "", "mode = 'session'\nmove_sessions = false")),
    );
    let mut client = pooler.connect("orders");
    client.value("SELECT 1");
    assert!(client.receive().field('M').contains("move_sessions = false"));
    client.receive().assert_error("FATAL", "57P01", "the Vault lease of its backend");
    assert_eq!(pooler.metric("sessions_moved_total", &[]), 0.0);
}

#[test]
fn an_idle_session_outlives_its_backend() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "mode = 'session'");
    let (mut movable, mut listener) = (pooler.connect("shop"), pooler.connect("shop"));
    movable.value("SET work_mem = '9MB'");
    listener.value("LISTEN jobs");
    postgres.end_backends();
    listener.receive().assert_error("FATAL", "57P01", "administrator command");
    pooler.wait_for_metric("sessions_moved_total", &[], 1);
    assert_eq!(movable.value("SHOW work_mem"), "9MB");
}
