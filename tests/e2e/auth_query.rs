//! Passwords that are read from the database, and backends that log in as their client did.

use std::thread;

use crate::support::{
    pooler::{Pooler, check},
    postgres::Postgres,
    wait_for,
    wire::{Client, query, startup},
};

/// `ann` has a SCRAM verifier and `bob` an MD5 hash. The function `counted` counts its calls in the sequence `calls`.
fn with_people() -> Postgres {
    let postgres = Postgres::start();
    postgres.sql(
        "CREATE ROLE ann LOGIN PASSWORD 'ann-pw'; CREATE ROLE old LOGIN PASSWORD 'old-pw' VALID UNTIL '2001-01-01';
         CREATE ROLE none_set LOGIN; SET password_encryption = md5; CREATE ROLE bob LOGIN PASSWORD 'bob-pw';
         CREATE SEQUENCE calls; SELECT nextval('calls');
         CREATE FUNCTION counted(text, OUT name, OUT text) LANGUAGE sql AS
             $$ SELECT nextval('calls'); SELECT usename, passwd FROM pg_shadow WHERE usename = $1 $$",
    );
    postgres.set_hba("host all all 127.0.0.1/32 md5");
    postgres
}

fn config(postgres: &Postgres, query: &str) -> String {
    let port = postgres.port;
    format!(
        "[pools.lookup]\nurl = 'postgres://postgres@127.0.0.1:{port}/postgres'\n\
         [pools.'*']\nurl = 'postgres://127.0.0.1:{port}/{{database}}'\ncredentials = {{ source = 'client' }}\n\
         [users.'*']\npools = ['*']\nauth_query = {{ pool = 'lookup'{query} }}\n"
    )
}

const COUNTED: &str = ", sql = 'SELECT * FROM counted($1);', cache = '1h'";

fn calls(postgres: &Postgres) -> usize {
    postgres.sql("SELECT last_value - 1 FROM calls").parse().unwrap()
}

fn user_of(pooler: &Pooler, user: &str, password: &str) -> String {
    pooler
        .log_in(user, password, "shop")
        .map_or_else(|error| error.field('C'), |mut client| client.value("SELECT session_user"))
}

#[test]
fn each_user_reaches_the_server_as_itself_with_only_a_hash() {
    let postgres = with_people();
    let pooler = Pooler::start(&config(&postgres, ""));
    for (user, password, outcome) in [
        ("ann", "ann-pw", "ann"),
        ("bob", "bob-pw", "bob"),
        ("ann", "bob-pw", "28P01"),
        ("bob", "ann-pw", "28P01"),
        ("old", "old-pw", "28P01"),
        ("none_set", "", "28P01"),
        ("visitor", "", "28P01"),
        ("x' OR rolname = 'ann", "ann-pw", "28P01"),
    ] {
        assert_eq!(user_of(&pooler, user, password), outcome, "{user}");
    }
    // The grant of `*` must not lead to the superuser's pool.
    pooler.log_in("ann", "ann-pw", "lookup").err().unwrap().assert_error("FATAL", "3D000", "does not exist");
    assert_eq!(pooler.metric("pool_connections", &["shop/ann"]), 1.0);

    let mut stays = pooler.log_in("ann", "ann-pw", "shop").unwrap();
    postgres.end_backends();
    crate::support::wait_for("the loss", || pooler.metric("pool_connections", &["shop/ann"]) == 0.0);
    assert_eq!(stays.value("SELECT session_user"), "ann");
    postgres.sql("REVOKE CONNECT ON DATABASE orders FROM PUBLIC");
    pooler.log_in("ann", "ann-pw", "orders").err().unwrap().assert_error(
        "FATAL",
        "28000",
        "permission denied for database",
    );
    assert!(!pooler.log().contains("-pw") && !pooler.log().contains("SCRAM-SHA-256$"));
}

#[test]
fn a_changed_password_works_at_once_and_a_busy_user_is_cached() {
    let postgres = with_people();
    let pooler = Pooler::start(&config(&postgres, COUNTED));
    assert_eq!(user_of(&pooler, "ann", "ann-pw"), "ann");
    postgres.sql("ALTER ROLE ann PASSWORD 'second'");
    postgres.end_backends();
    assert_eq!(user_of(&pooler, "ann", "second"), "ann");
    (0..20).for_each(|_| {
        assert_eq!([("ann", "second"), ("bob", "bob-pw")].map(|(user, pw)| user_of(&pooler, user, pw)), ["ann", "bob"])
    });
    assert_eq!(calls(&postgres), 4);

    // With a stale salt, SCRAM has to fail once. MD5 is checked again within the same login.
    postgres.sql("ALTER ROLE ann PASSWORD 'third'; SET password_encryption = md5; ALTER ROLE bob PASSWORD 'third'");
    assert_eq!(
        ["third", "third", "second"].map(|password| user_of(&pooler, "ann", password)),
        ["28P01", "ann", "28P01"]
    );
    assert_eq!(["third", "bob-pw"].map(|password| user_of(&pooler, "bob", password)), ["bob", "28P01"]);
}

#[test]
fn unknown_users_look_like_known_ones_and_cannot_flood_the_database() {
    let postgres = with_people();
    let pooler = Pooler::start(&config(&postgres, COUNTED));
    let challenge = |user| {
        let mut client = Client::open(pooler.port).unwrap();
        client.send(&[&startup(0, &[("user", user), ("database", "shop")])]);
        client.receive().body[..4].to_vec()
    };
    for (user, password) in [("bob", "bob-pw"), ("ann", "ann-pw")] {
        assert_eq!(user_of(&pooler, user, password), user);
        assert_eq!(challenge("nobody"), challenge(user));
    }
    let (before, began) = (calls(&postgres), std::time::Instant::now());
    thread::scope(|scope| {
        for number in 0..200 {
            let pooler = &pooler;
            scope.spawn(move || assert_eq!(user_of(pooler, &format!("stranger{number}"), "any"), "28P01"));
        }
        assert_eq!(user_of(&pooler, "ann", "ann-pw"), "ann");
    });
    assert!(calls(&postgres) - before <= 20 * (began.elapsed().as_secs() as usize + 1));
}

#[test]
fn a_drop_behind_a_slow_statement_does_not_starve_the_lookups() {
    let postgres = with_people();
    let slow_login = "[pools.lookup]\nconnect_query = 'SELECT pg_sleep(0.2)'\n";
    let pooler = Pooler::start(&config(&postgres, "").replace("[pools.lookup]\n", slow_login));
    let mut ann = pooler.log_in("ann", "ann-pw", "shop").unwrap();
    ann.send(&[&query("SELECT pg_sleep(60); DROP DATABASE postgres")]);
    wait_for("the idle backends to go", || pooler.metric("pool_connections", &["lookup", "idle"]) == 0.0);
    assert_eq!(user_of(&pooler, "bob", "bob-pw"), "bob");
}

#[test]
fn a_broken_query_is_reported_and_is_not_taken_for_a_wrong_password() {
    let postgres = with_people();
    let config = config(&postgres, ", sql = 'SELECT * FROM absent($1)'");
    let pooler = Pooler::start(&config);
    let refusal = pooler.log_in("ann", "ann-pw", "shop").err().unwrap();
    refusal.assert_error("FATAL", "57P03", "auth_query has failed");
    assert!(!refusal.field('M').contains("absent") && pooler.log().contains("function absent"));
    assert!(String::from_utf8(check(&config, &["--connect"]).stdout).unwrap().contains("auth_query: function absent"));
}

#[test]
fn listed_users_pass_on_a_password_a_hash_or_a_verifier() {
    let postgres = with_people();
    let user = |name: &str, password: &str| format!("[users.{name}]\npassword = '{password}'\npools = ['shop']\n");
    let stored = |name| user(name, &postgres.sql(&format!("SELECT passwd FROM pg_shadow WHERE usename = '{name}'")));
    let pool = format!("[pools.shop]\nurl = 'postgres://127.0.0.1:{}'\ncredentials.source = 'client'\n", postgres.port);
    let pooler = Pooler::start(
        &[pool.clone(), user("ann", "ann-pw"), user("bob", "bob-pw"), user("app", "not-the-servers")].concat(),
    );
    let both = || [("ann", "ann-pw"), ("bob", "bob-pw")].map(|(user, password)| user_of(&pooler, user, password));
    assert_eq!(both(), ["ann", "bob"]);
    assert_eq!(user_of(&pooler, "app", "not-the-servers"), "28000");
    pooler.reload(&[pool, stored("ann"), stored("bob")].concat());
    assert_eq!(both(), ["ann", "bob"]);
    postgres.end_backends();
    assert_eq!(both(), ["ann", "bob"]);

    // A hash is never sent where the server asks for the password itself.
    postgres.set_hba("host all all 127.0.0.1/32 password");
    postgres.end_backends();
    crate::support::wait_for("the loss", || pooler.metric("pool_connections", &[]) == 0.0);
    pooler.log_in("bob", "bob-pw", "shop").err().unwrap().assert_error("FATAL", "28000", "only an MD5 hash is known");
}
