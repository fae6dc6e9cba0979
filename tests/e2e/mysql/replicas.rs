//! Reads on the replicas of MariaDB and MySQL.

use crate::{
    replicas::{killed_replica, lag_and_promotion, never_stale, share_of_reads, writes_of_a_user},
    support::{
        mysql::Mysql,
        mysql_wire::{Command, Login, execute, numbers},
        pooler::Pooler,
        replicas::{Cluster, Server, Session},
        wait_for,
    },
};

const WHERE: &str = "SELECT @@read_only + 0";
const REPLICA: &str = "1";
const PRIMARY: &str = "0";

/// Runs each statement on a new client, and returns what the last one gives.
fn last_of(pooler: &Pooler, statements: &[&str]) -> String {
    let mut client = pooler.mysql();
    statements.iter().map(|sql| client.sql(sql)).last().unwrap()
}

#[test]
fn no_read_is_stale_while_replay_pauses_at_random() {
    never_stale::<Mysql>();
}

#[test]
fn replicas_serve_clients_that_do_not_write() {
    share_of_reads::<Mysql>();
}

#[test]
fn a_killed_replica_fails_only_its_own_transactions() {
    killed_replica::<Mysql>();
}

#[test]
fn a_replica_that_lags_or_is_promoted_is_left_out() {
    lag_and_promotion::<Mysql>();
}

#[test]
fn all_clients_of_a_user_can_read_its_writes() {
    writes_of_a_user::<Mysql>();
}

#[test]
fn only_transactions_that_are_declared_read_only_go_to_a_replica() {
    let (cluster, read_only) = (Cluster::<Mysql>::start(1), "SET SESSION TRANSACTION READ ONLY");
    let (begin, rows) = ("START TRANSACTION READ ONLY", "SELECT count(*) FROM counters");
    for keys in ["", "defer_begin = false"] {
        let pooler = cluster.pooler(keys, "");
        for (statements, expected) in [
            (&[WHERE][..], PRIMARY),
            (&["BEGIN", WHERE], PRIMARY),
            (&[begin, WHERE], REPLICA),
            (&["SELECT 1", "SET @x = 1", "SET NAMES latin1", "ROLLBACK", begin, "SELECT @@read_only * @x"], REPLICA),
            (&[read_only, WHERE], REPLICA),
            (&[read_only, "BEGIN", WHERE], REPLICA),
            // This is what Connector/J sends.
            (&[read_only, "SET autocommit = 0", rows, WHERE], REPLICA),
            (
                &[read_only, "SET autocommit = 0", rows, "COMMIT", "SET SESSION TRANSACTION READ WRITE", rows, WHERE],
                PRIMARY,
            ),
            (&[read_only, "START TRANSACTION READ WRITE", WHERE], PRIMARY),
            (&["SET SESSION TRANSACTION ISOLATION LEVEL SERIALIZABLE", begin, WHERE], PRIMARY),
            (&["DO GET_LOCK('mine', 0)", begin, WHERE], PRIMARY),
            (&["CREATE TEMPORARY TABLE mine (n int)", begin, WHERE], PRIMARY),
        ] {
            assert_eq!(last_of(&pooler, statements), expected, "{statements:?} with {keys:?}");
        }
    }
    let pooler = cluster.pooler("", "");
    for sql in ["DO GET_LOCK('one', 0)", "COMMIT; UPDATE counters SET n = 1"] {
        let mut client = pooler.mysql();
        client.sql(begin);
        assert_eq!(client.sql(WHERE), REPLICA);
        let (mut direct, write) = (cluster.primary.direct(Login::APP), "UPDATE counters SET n = 1");
        direct.sql(begin);
        assert_eq!(client.error(write), direct.error(write));
        assert!(client.error(sql).1.contains("needs the primary"));
        client.sql("ROLLBACK");
        assert_eq!(Session::read(&mut client, WHERE), PRIMARY);
    }

    // A cursor that outlives its transaction would keep the client on the replica.
    let mut client = pooler.mysql();
    let id = client.prepare("SELECT id + ? FROM counters").unwrap();
    client.sql(begin);
    assert_eq!(client.sql(WHERE), REPLICA);
    assert_eq!(client.run(Command::COM_STMT_EXECUTE, execute(id, true, &numbers(&[1], true))).error, None);
    ["SET @x = 1", "COMMIT"].iter().for_each(|sql| drop(client.sql(sql)));
    assert!(client.error("SELECT @x").1.contains("on a replica"));
}

#[test]
fn auto_sends_a_select_that_only_reads_and_takes_back_one_that_is_refused() {
    let cluster = Cluster::<Mysql>::start(1);
    cluster
        .primary
        .run("CREATE FUNCTION bump() RETURNS int BEGIN UPDATE counters SET n = n + 1 WHERE id = 3; RETURN 0; END");
    let pooler = cluster.pooler("", "reads = 'auto'");
    for (rest, expected) in [
        ("", REPLICA),
        ("FROM counters WHERE 'for update' <> '' LIMIT 1", REPLICA),
        ("FROM counters LIMIT 1 FOR UPDATE", PRIMARY),
        ("FROM counters LIMIT 1 LOCK IN SHARE MODE", PRIMARY),
        ("+ bump()", PRIMARY),
        ("* IS_FREE_LOCK('mine')", PRIMARY),
        ("+ LAST_INSERT_ID()", PRIMARY),
        ("FROM information_schema.processlist LIMIT 1", PRIMARY),
    ] {
        assert_eq!(last_of(&pooler, &[&format!("{WHERE} {rest}")]), expected, "{rest}");
    }
    assert_eq!(last_of(&pooler, &["SET autocommit = 0", WHERE]), PRIMARY);

    // The warnings are on the replica, and the write that follows them must not be.
    let (mut client, reads) = (pooler.mysql(), pooler.metric("replica_reads_total", &[]));
    let id = client.prepare("SELECT CAST('x' AS SIGNED) + ?").unwrap();
    assert_eq!(client.run(Command::COM_STMT_EXECUTE, execute(id, false, &numbers(&[1], true))).error, None);
    assert!(client.sql("SHOW WARNINGS").contains("1292"));
    client.sql("SELECT CAST('x' AS SIGNED)");
    client.sql("UPDATE counters SET n = 0");
    assert_eq!(pooler.metric("replica_reads_total", &[]), reads + 2.0);

    // leasepool does not know this function now, so only the replica can say that it writes.
    let pooler = cluster.pooler("harmless_routines = ['*']", "reads = 'auto'");
    let mut client = pooler.mysql();
    assert_eq!([&format!("{WHERE} + bump()"), "SHOW WARNINGS"].map(|sql| client.sql(sql)), [PRIMARY, ""]);
    let mut client = pooler.mysql();
    let id = client.prepare("SELECT bump() + ?").unwrap();
    assert_eq!(client.run(Command::COM_STMT_EXECUTE, execute(id, false, &numbers(&[1], true))).rows.len(), 1);
    assert_eq!((client.sql("SELECT n FROM counters WHERE id = 3"), pooler.fallbacks("refused")), ("2".into(), 2));
}

#[test]
fn a_backend_of_the_primary_is_not_taken_for_one_of_a_replica() {
    let cluster = Cluster::<Mysql>::start(1);
    let pooler = cluster.pooler("max_size = 1", "reads = 'auto'");
    let mut client = pooler.mysql();
    wait_for("reads on the replica", || {
        client.error("DO absent");
        client.sql("SELECT n FROM counters LIMIT 1");
        assert_eq!(client.sql("SHOW WARNINGS"), "");
        pooler.metric("replica_reads_total", &[]) >= 20.0
    });
}

#[test]
fn a_primary_without_gtids_is_named_as_the_cause() {
    let server = Mysql::start();
    let pooler = server.pooler(&format!("replicas = {{ url = 'mysql://127.0.0.1:{}' }}", server.port));
    assert_eq!(Session::read(&mut pooler.mysql(), "SELECT 1"), "1");
    wait_for("the cause", || pooler.wait_for_replica(0, "unchecked").contains("log_bin"));
}
