//! How many round trips to the server a client waits for, and what must hold although some are saved.

use crate::support::{
    comparison::compare,
    pooler::Pooler,
    postgres::{Postgres, shop_url},
    slow_link::SlowLink,
    wait_for,
    wire::*,
};

const COUNTS: [(&[&str], usize); 12] = [
    (&["SELECT 1"], 1),
    (&["BEGIN", "SELECT 1", "COMMIT"], 2),
    (&["START TRANSACTION ISOLATION LEVEL SERIALIZABLE, READ WRITE", "SELECT 1", "END"], 2),
    (&["BEGIN", "ROLLBACK"], 0),
    (&["SET work_mem = '5MB'", "SELECT 1"], 2),
    (&["SET timezone = 'Asia/Tokyo'", "SELECT 1", "SET timezone = 'Europe/Oslo'", "SELECT 1"], 4),
    (&["BEGIN", "SET work_mem = '6MB'", "SELECT 1", "COMMIT"], 3),
    (&["SELECT pg_advisory_lock(1)", "SELECT pg_advisory_unlock(1)"], 2),
    (&["SELECT set_config('app.tenant', 'a', false)", "RESET app.tenant"], 2),
    (&[""], 0),
    (&[";"], 0),
    (&["-- ping"], 0),
];

fn start(postgres: &Postgres, keys: &str) -> (SlowLink, Pooler) {
    let link = SlowLink::to(postgres.port);
    let pooler = Pooler::start(&format!("[pools.shop]\n{}\nmax_size = 1\n{keys}", shop_url(&[link.port], "")));
    (link, pooler)
}

#[test]
fn a_client_waits_for_no_more_round_trips_than_it_would_directly() {
    let postgres = Postgres::start();
    let (link, pooler) = start(&postgres, "");
    let mut client = pooler.connect("shop");
    for (steps, expected) in COUNTS {
        link.assert_count(&format!("{steps:?}"), expected, || steps.iter().for_each(|sql| drop(client.value(sql))));
        let mut run = |messages: &[&[u8]]| drop(first_column(client.batch(messages)).unwrap());
        link.assert_count(&format!("extended {steps:?}"), expected, || {
            steps
                .iter()
                .for_each(|sql| run(&[&parse("", sql), &bind("", "", &[]), &describe('P', ""), &execute("", 0)]));
        });
        steps.iter().for_each(|sql| run(&[&close('S', &format!("s{sql}")), &parse(&format!("s{sql}"), sql)]));
        link.assert_count(&format!("prepared {steps:?}"), expected, || {
            steps.iter().for_each(|sql| run(&[&call(&format!("s{sql}"), &[])]));
        });
    }
    link.assert_count("a pipeline", 1, || {
        client.send(&[&query("BEGIN"), &query("SELECT 1"), &query("COMMIT")]);
        (0..3).for_each(|_| drop(client.until(b'Z')));
    });

    let (link, pooler) = start(&postgres, "defer_begin = false");
    let mut client = pooler.connect("shop");
    link.assert_count("no deferral", 3, || {
        ["BEGIN", "SELECT 1", "COMMIT"].iter().for_each(|sql| drop(client.value(sql)))
    });
}

#[test]
fn an_idle_backend_is_checked_before_a_client_needs_it() {
    let postgres = Postgres::start();
    let (link, pooler) = start(&postgres, "check_after = '1s'\nvalidation_interval = '1h'");
    let mut client = pooler.connect("shop");
    client.value("SELECT 1");
    // The checks go on until the last poll of stored code would be too old as well.
    let began = std::time::Instant::now();
    wait_for("checks", || began.elapsed().as_secs() >= 6);
    let counts = (0..3).map(|_| {
        let seen = link.round_trips();
        wait_for("two checks", || link.round_trips() >= seen + 2);
        std::thread::sleep(std::time::Duration::from_millis(200));
        let before = link.round_trips();
        client.value("SELECT 1");
        link.round_trips() - before
    });
    assert!(counts.into_iter().any(|count| count == 1));
}

#[test]
fn a_probe_that_is_sent_ahead_never_disturbs_the_request() {
    compare(|harness| {
        let mut client = harness.connect();
        client.value("CREATE TABLE items (n int)");
        client.send(&[&query("SET work_mem = '5MB'; COPY items FROM STDIN")]);
        client.until(b'G');
        client.send(&[&copy_data("1\n"), COPY_DONE]);
        client.until(b'Z');
        for sql in ["SET work_mem = '6MB'; BEGIN", "INSERT INTO items VALUES (2)", "COMMIT AND CHAIN", "SAVEPOINT a"] {
            client.sql(sql);
        }
        // The COMMIT fails before it runs, so the probe behind it meets a failed transaction.
        client.batch(&[&extended("SELECT 1 / 0", &[]), &extended("COMMIT", &[])]);
        for sql in ["ROLLBACK TO a", "INSERT INTO items VALUES (3)", "COMMIT"] {
            client.sql(sql);
        }
        // The server skips this Query, and must not be sent a probe in place of the client's Sync.
        client.send(&[&parse("", "not sql"), &query("SET work_mem = '7MB'")]);
        client.until(b'E');
        client.batch(&[]);
        // The server announces a change that the scan did not see, so the probe has to ask again.
        client.sql("SET work_mem = '8MB'; SELECT query_to_xml('SELECT set_config(''timezone'', ''Asia/Tokyo'', false)', true, true, '')");
        harness.take_last_backend("SELECT current_setting('work_mem'), current_setting('timezone')");
        client.sql("SELECT current_setting('work_mem'), current_setting('timezone'), sum(n) FROM items");
        [client]
    });
}

#[test]
fn a_ping_reaches_the_server_unless_the_pool_is_healthy() {
    let mut postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 1\nacquire_timeout = '200ms'");
    let (mut holder, mut client) = (pooler.connect("shop"), pooler.connect("shop"));
    holder.hold_backend();
    assert_eq!(format!("{:?}", client.sql("")), "[I , Z I]");
    postgres.crash();
    wait_for("a ping to fail", || client.try_value("").is_err());
    client.batch(&[&extended("", &[])])[0].assert_error("ERROR", "08006", "");
    postgres.resume();
    wait_for("a ping to pass", || client.try_value("").is_ok());
}
