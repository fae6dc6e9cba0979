//! `currval` and `lastval` give the client's own value or an error, and never another client's value.

use crate::support::{pooler::Pooler, postgres::Postgres, wire::*};

#[test]
fn currval_is_never_another_clients() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1");
    let mut other = pooler.connect("shop");
    other.value("CREATE SEQUENCE ids");
    let after_a_transaction = ["BEGIN", "COMMIT", "SELECT lastval()"].map(|sql| extended(sql, &[])).concat();
    let lastval_at_the_end = query(format!("SELECT length('{}'), lastval()", "x".repeat(500_000)));
    for read in [
        [&after_a_transaction, SYNC].concat(),
        lastval_at_the_end,
        query("SELECT lastval()"),
        [&extended("SELECT currval('ids')", &[]), SYNC].concat(),
    ] {
        let mut client = pooler.connect("shop");
        for _ in 0..2 {
            client.value("SELECT nextval('ids')");
            other.value("SELECT nextval('ids')");
            client.send(&[&read]);
            first_column(client.until(b'Z')).unwrap_err().assert_error("ERROR", "55000", "transaction pooling");
        }
        let own = client.value("SELECT nextval('ids')");
        assert_eq!(client.value("SELECT lastval()"), own);
    }
    let replies = pooler.connect("shop").sql("SELECT nextval('ids') = currval('ids')");
    assert_eq!(replies[replies.len() - 1].summary(), "Z I");
    assert_eq!(first_column(replies).unwrap(), "t");
    let mut client = pooler.connect("shop");
    let own = client.value("BEGIN; SELECT nextval('ids')");
    assert_eq!(client.value("SELECT lastval(); COMMIT"), own);
}

#[test]
fn currval_is_never_another_clients_at_the_end_of_long_sql() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1\nstatement_bytes_per_client = 1000000");
    let mut other = pooler.connect("shop");
    other.value("CREATE SEQUENCE mine MAXVALUE 1000; CREATE SEQUENCE theirs");
    // Each attempt has a new client, since one that has read a sequence is protected from then on.
    let mut attempt = |before: &str, request: &[u8]| {
        let mut client = pooler.connect("shop");
        other.value("SELECT nextval('theirs')");
        client.value(before);
        client.send(&[request]);
        let answer = first_column(client.until(b'Z'));
        client.value("ROLLBACK");
        answer
    };
    let draws = "BEGIN; SELECT setval('mine', 41); SELECT nextval('mine')";
    let (within_limit, beyond_limit) = (" ".repeat(500_000), " ".repeat(1_100_000));
    for padding in [&within_limit, &beyond_limit] {
        for (before, start, read) in [
            ("SELECT 1", "", "lastval()"),
            ("BEGIN", "", "lastval()"),
            ("BEGIN", "SET LOCAL work_mem = '8MB';", "lastval()"),
            (draws, "", "currval('theirs')"),
            (draws, "SELECT WHERE currval('mine') = 0;", "currval('theirs')"),
        ] {
            let sql = format!("{start} SELECT {padding} {read}");
            attempt(before, &query(&sql)).unwrap_err().assert_error("ERROR", "55000", "transaction pooling");
            if start.is_empty() {
                let request = [&extended(&sql, &[]), SYNC].concat();
                attempt(before, &request).unwrap_err().assert_error("ERROR", "55000", "transaction pooling");
            }
        }
        let drawn_here = format!("SELECT {padding} setval('mine', 7) + currval('mine')");
        assert_eq!(attempt("BEGIN", &query(drawn_here)).unwrap(), "14");
    }
    assert_eq!(attempt(draws, &query(format!("SELECT {within_limit} currval('mine')"))).unwrap(), "42");
    let isolated = format!("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; {within_limit} SHOW transaction_isolation");
    assert_eq!(attempt("BEGIN", &query(isolated)).unwrap(), "serializable");
}

#[test]
fn currval_is_never_another_clients_in_a_statement_that_is_not_remembered() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1\nstatement_bytes_per_client = 1024");
    let mut client = pooler.connect("shop");
    pooler.connect("shop").value("CREATE SEQUENCE ids; SELECT nextval('ids')");
    client.send(&[&extended(&format!("SELECT {} lastval()", " ".repeat(2000)), &[]), SYNC]);
    first_column(client.until(b'Z')).unwrap_err().assert_error("ERROR", "55000", "transaction pooling");
}

#[test]
fn a_sequences_value_is_the_clients_own_or_an_error() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1");
    let mut stranger = pooler.connect("shop");
    stranger.value("CREATE TABLE a (n serial); CREATE TABLE b (n serial)");
    let mut attempt = |requests: &[Vec<u8>]| {
        stranger.value("SELECT setval('a_n_seq', 100), setval('b_n_seq', 200), nextval('b_n_seq')");
        let mut client = pooler.connect("shop");
        client.value("BEGIN");
        let last = requests.iter().map(|request| client.batch(&[request])).last().unwrap();
        first_column(last).unwrap_or_else(|error| error.field('C'))
    };
    let (plain, insert) = (|sql| extended(sql, &[]), extended("INSERT INTO a DEFAULT VALUES", &[]));
    assert_eq!(attempt(&[plain("SELECT lastval()")]), "55000");
    assert_eq!(attempt(&[plain("SELECT setval('b_n_seq', 1, false)"), plain("SELECT currval('b_n_seq')")]), "55000");
    assert_eq!(attempt(&[plain("SELECT setval('b_n_seq', 7)"), plain("SELECT currval('b_n_seq')")]), "7");
    for (read, expected) in [
        (plain("SELECT lastval()"), "101"),
        (plain("SELECT currval('a_n_seq')"), "101"),
        (plain("SELECT currval(pg_get_serial_sequence('a', 'n'))"), "101"),
        (extended("SELECT currval($1)", &["a_n_seq"]), "101"),
        (plain("SELECT currval('b_n_seq')"), "55000"),
        (plain("SELECT currval('b_n' || '_seq')"), "55000"),
        (extended("SELECT currval($1)", &["b_n_seq"]), "55000"),
    ] {
        assert_eq!(attempt(&[insert.clone(), read.clone()]), expected, "{}", read.escape_ascii());
    }
    let run = "CREATE FUNCTION run(sql text, OUT n int8) LANGUAGE plpgsql AS 'BEGIN EXECUTE sql INTO n; END'";
    pooler.connect("shop").value(run);
    assert_eq!(attempt(&[extended("SELECT run($1)", &["SELECT lastval()"])]), "55000");
    pooler.connect("shop").value("CREATE FUNCTION last_b() RETURNS bigint RETURN currval('b_n_seq')");
    assert_eq!(attempt(&[insert, plain("SELECT last_b()")]), "55000");
    assert_eq!(attempt(&[plain("INSERT INTO b DEFAULT VALUES"), plain("SELECT last_b()")]), "202");
}

#[test]
fn dynamic_sql_that_never_spells_lastval_gets_no_other_clients_value() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1");
    let mut other = pooler.connect("shop");
    other.value(
        "CREATE SEQUENCE mine; CREATE SEQUENCE theirs; CREATE TABLE jobs (sql text); \
         CREATE FUNCTION run(job text, OUT n int8) LANGUAGE plpgsql \
         AS 'BEGIN EXECUTE (SELECT sql FROM jobs WHERE sql LIKE job) INTO n; END'",
    );
    other.value("INSERT INTO jobs VALUES ('SELECT lastval()'), ('SELECT currval(''theirs'')'), ('SELECT 5')");
    let mut attempt = |before: &str, sql: &str| {
        let mut client = pooler.connect("shop");
        // The second time, the values are discarded at the start of the loan.
        [(); 2].map(|()| {
            other.value("SELECT nextval('theirs')");
            client.sql(before);
            let answer = first_column(client.sql(sql)).unwrap_or_else(|error| error.field('C'));
            client.value("ROLLBACK");
            answer
        })
    };
    for before in ["SELECT 1", "BEGIN"] {
        for sql in [
            "SELECT run('%last%')",
            "SELECT run('%curr%')",
            "SELECT U&\"l\\0061stval\"()",
            "DO $$ BEGIN EXECUTE 'SELECT last' || 'val()'; END $$",
        ] {
            assert_eq!(attempt(before, sql), ["55000"; 2], "{before}; {sql}");
        }
    }
    assert_eq!(attempt("BEGIN; SELECT nextval('mine')", "SELECT run('%last%')"), ["1", "2"]);
    for (before, start) in [
        ("BEGIN", "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE"),
        ("BEGIN", "SET LOCAL transaction_isolation = 'serializable'"),
        ("BEGIN", "BEGIN ISOLATION LEVEL SERIALIZABLE"),
        ("BEGIN", "LOCK jobs; SET TRANSACTION ISOLATION LEVEL SERIALIZABLE"),
        ("BEGIN; SELECT 1 / 0", "ROLLBACK"),
    ] {
        assert_eq!(attempt(before, &format!("{start}; SELECT run('%5')")), ["5"; 2], "{start}");
    }
}
