//! State that stored code makes follows its client or pins, as if the client had sent the SQL itself.

use std::time::{Duration, Instant};

use crate::support::{comparison::compare, pooler::Pooler, postgres::Postgres, wait_for, wire::*};

const TENANT: &str = "SELECT coalesce(current_setting('app.tenant', true), '')";
const ENTER: &str = "CREATE FUNCTION enter(t text) RETURNS text LANGUAGE sql \
    AS $$ SELECT set_config('app.tenant', t, false) $$";
const MARK: &str = "CREATE FUNCTION mark() RETURNS trigger LANGUAGE plpgsql \
    AS $$ BEGIN PERFORM enter(TG_NAME); RETURN NEW; END $$";

/// Each way to reach `enter`: the DDL, and the statement that reaches it.
const PATHS: &[(&str, &str)] = &[
    ("", "SELECT public.\"enter\" /**/ ('quoted')"),
    ("", "SELECT ('attribute'::text).enter"),
    ("", "SELECT U&\"\\0065nter\"('escaped')"),
    ("CREATE FUNCTION coded() RETURNS text LANGUAGE sql AS $$ SELECT U&\"\\0065nter\"('coded') $$", "SELECT coded()"),
    ("", "DO $$ BEGIN PERFORM enter('block'); END $$"),
    ("CREATE FUNCTION atomic() RETURNS text BEGIN ATOMIC SELECT enter('atomic'); END", "SELECT * FROM atomic()"),
    ("CREATE FUNCTION own() RETURNS text RETURN set_config('app.tenant', 'own', false)", "VALUES (own())"),
    ("CREATE PROCEDURE commits() LANGUAGE plpgsql AS 'BEGIN SET app.tenant = c; COMMIT; END'", "CALL commits()"),
    ("CREATE FUNCTION \"größe\"() RETURNS text LANGUAGE sql AS 'SELECT enter(''size'')'", "SELECT größe()"),
    (
        "CREATE FUNCTION run(sql text) RETURNS void LANGUAGE plpgsql AS 'BEGIN EXECUTE sql; END'",
        "SELECT run('SELECT ent' || 'er(''dynamic'')')",
    ),
    ("CREATE FUNCTION given(t text = enter('given')) RETURNS text RETURN t", "SELECT given()"),
    ("CREATE VIEW v1 AS SELECT enter('view'); CREATE VIEW v2 AS TABLE v1", "TABLE v2"),
    ("CREATE VIEW v3 AS SELECT set_config('app.tenant', 'built in', false)", "COPY (TABLE v3) TO STDOUT"),
    ("CREATE TABLE t1 (a text DEFAULT enter('default'))", "INSERT INTO t1 DEFAULT VALUES"),
    ("CREATE TABLE t2 (a text CHECK (enter(a) <> ''))", "INSERT INTO t2 VALUES ('check')"),
    (
        "CREATE TABLE t3 (a int); CREATE RULE r AS ON INSERT TO t3 DO ALSO INSERT INTO t2 VALUES ('rule')",
        "INSERT INTO t3 VALUES (1)",
    ),
    (
        "CREATE TABLE t4 AS SELECT 1; ALTER TABLE t4 ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY; \
         CREATE POLICY p ON t4 USING (enter('policy') <> '')",
        "TABLE t4",
    ),
    (
        "CREATE TABLE t5 (a int PRIMARY KEY); CREATE TABLE t6 (a int REFERENCES t5 ON DELETE CASCADE); \
         INSERT INTO t5 VALUES (1); INSERT INTO t6 VALUES (1); \
         CREATE TRIGGER cascaded AFTER DELETE ON t6 FOR EACH ROW EXECUTE FUNCTION mark()",
        "WITH gone AS (DELETE FROM t5) SELECT 1",
    ),
    ("CREATE TRIGGER emptied AFTER TRUNCATE ON t6 EXECUTE FUNCTION mark()", "TRUNCATE t5 CASCADE"),
    (
        "CREATE TABLE t7 (a int) PARTITION BY LIST (a); CREATE TABLE t8 PARTITION OF t7 DEFAULT; CREATE CONSTRAINT \
         TRIGGER deferred AFTER INSERT ON t8 INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION mark()",
        "BEGIN; INSERT INTO t7 VALUES (1); COMMIT",
    ),
    ("CREATE VIEW v4 AS TABLE t2; ALTER VIEW v4 RENAME TO renamed", "INSERT INTO renamed VALUES ('renamed')"),
    ("CREATE MATERIALIZED VIEW m AS SELECT enter('stored') WITH NO DATA", "CREATE TABLE t9 AS SELECT enter('ddl')"),
    (
        "CREATE FUNCTION step(text, text) RETURNS text RETURN enter($2); \
         CREATE AGGREGATE last(text) (sfunc = step, stype = text)",
        "SELECT last('aggregate')",
    ),
    ("CREATE SCHEMA x; CREATE VIEW x.v AS SELECT enter('xml')", "SELECT schema_to_xml('x', true, true, '') IS NULL"),
    (
        "CREATE FUNCTION liar(t text) RETURNS text IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN enter(t); END'; \
         CREATE TABLE t11 (a text) PARTITION BY LIST (liar(a)); CREATE TABLE t12 PARTITION OF t11 DEFAULT",
        "INSERT INTO t11 VALUES ('key')",
    ),
    (
        "",
        "CREATE FUNCTION once() RETURNS text RETURN set_config('app.tenant', '1', false); \
         SELECT once(); DROP FUNCTION once",
    ),
    ("CREATE DOMAIN d AS text DEFAULT enter('of domain'); CREATE TABLE t10 (a d)", "INSERT INTO t10 DEFAULT VALUES"),
    ("DROP DOMAIN d CASCADE; CREATE DOMAIN d AS text CHECK (enter(VALUE) <> '')", "SELECT 'domain'::d"),
    ("DROP DOMAIN d; CREATE OPERATOR @@@ (rightarg = text, function = enter)", "SELECT @@@ 'operator'"),
];

#[test]
fn a_setting_follows_its_client_whichever_way_a_statement_reaches_the_code() {
    compare(|harness| {
        let (mut migration, mut client) = (harness.connect(), harness.connect());
        migration.value(&format!("{ENTER}; {MARK}"));
        client.batch(&[&parse("early", "SELECT enter($1)")]);
        for (ddl, statement) in PATHS {
            migration.value(ddl);
            client.sql(statement);
            harness.take_last_backend(TENANT);
            assert_ne!(client.value(TENANT), "", "after {statement}");
            client.sql(TENANT);
            client.value("RESET app.tenant");
        }
        migration.value("DROP OPERATOR @@@ (NONE, text)");
        migration
            .value("CREATE OR REPLACE FUNCTION enter(t text) RETURNS text RETURN set_config('app.other', t, false)");
        client.batch(&[&call("early", &["prepared"])]);
        harness.take_last_backend("SELECT coalesce(current_setting('app.other', true), '')");
        client.sql("SHOW app.other");
        client.batch(&[&extended("SELECT run($1)", &["SET app.unheard_of = 'x'"])]);
        harness.take_last_backend("SELECT coalesce(current_setting('app.unheard_of', true), '')");
        client.sql("SHOW app.unheard_of");
        client.sql("SELECT run('SET app' || chr(46) || 'lost = 1')");
        harness.take_last_backend("SELECT coalesce(current_setting('app.lost', true), '')");
        [client]
    });
}

#[test]
fn what_cannot_move_pins_until_other_code_releases_it() {
    compare(|harness| {
        let mut client = harness.connect();
        let leftovers =
            "SELECT pg_try_advisory_xact_lock(7), to_regclass('scratch'), (SELECT count(*) FROM pg_cursors)";
        for (reason, take, release) in [
            ("advisory_lock", "PERFORM pg_try_advisory_lock(7)", "PERFORM pg_advisory_unlock(7)"),
            ("temp", "CREATE TEMP TABLE scratch ()", "DROP TABLE scratch"),
            ("cursor", "EXECUTE 'DECLARE c CURSOR WITH HOLD FOR SELECT 1'", "EXECUTE 'CLOSE c'"),
        ] {
            for (name, body) in [("take", take), ("release", release)] {
                client.value(&format!(
                    "CREATE OR REPLACE PROCEDURE {name}() LANGUAGE plpgsql AS $$ BEGIN {body}; END $$"
                ));
            }
            client.sql("CALL take()");
            harness.take_last_backend_with_pins(&[reason], leftovers);
            client.sql("CALL release()");
            harness.take_last_backend(leftovers);
        }
        client.sql(
            "CREATE FUNCTION locks(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN PERFORM \
             pg_advisory_lock(7); RETURN 1; END'; \
             CREATE TABLE indexed AS SELECT 1 n; CREATE INDEX by_lock ON indexed (locks(n)); \
             SELECT pg_advisory_unlock_all()",
        );
        client.sql("REINDEX INDEX by_lock");
        harness.take_last_backend_with_pins(&["advisory_lock"], leftovers);
        client.sql("DISCARD ALL");
        client.sql("CREATE FUNCTION login(k text) RETURNS text LANGUAGE sql AS $$ SELECT set_config(k, '1', false) $$");
        client.sql("CREATE TABLE public.login (login text); INSERT INTO login (login) SELECT l.login FROM login l");
        client.sql("CREATE VIEW knobs AS TABLE pg_settings");
        client.sql("UPDATE knobs SET setting = '9216' WHERE name = 'work_mem'");
        harness.take_last_backend("SHOW work_mem");
        client.sql(
            "CREATE FUNCTION brief() RETURNS bool RETURN pg_try_advisory_lock(7); SELECT brief(); DROP FUNCTION brief",
        );
        harness.take_last_backend_with_pins(&["advisory_lock"], leftovers);
        [client]
    });
}

#[test]
fn ddl_from_elsewhere_is_known_within_five_seconds_and_the_console_says_why() {
    let postgres = Postgres::start();
    let mut direct = postgres.superuser("shop");
    direct.value(&format!(
        "SET ROLE app; CREATE FUNCTION enter(t text) RETURNS text RETURN t; {MARK}; CREATE TABLE orders (n int); \
         CREATE TABLE notes (note text); \
         CREATE TRIGGER audit AFTER INSERT ON orders EXECUTE FUNCTION mark(); \
         RESET ROLE; CREATE EXTENSION citext; CREATE EXTENSION pgcrypto; \
         CREATE FUNCTION reads(text) RETURNS bool STABLE LANGUAGE plpgsql AS 'BEGIN EXECUTE $1; END'; \
         CREATE OPERATOR @@@ (rightarg = text, function = reads); ALTER EXTENSION citext ADD FUNCTION reads; \
         CREATE FUNCTION tidy() RETURNS text RETURN set_config('app.tenant', 'x', true); \
         CREATE FUNCTION vouched() RETURNS void LANGUAGE plpgsql AS 'BEGIN EXECUTE ''SELECT 1''; END'"
    ));
    let pooler = Pooler::with_admin(&postgres, "max_size = 1\nharmless_routines = ['vouched', 'misspelt']");
    let (mut client, mut stranger) = (pooler.connect("shop"), pooler.connect("shop"));
    client.batch(&[&parse("insert", "INSERT INTO orders VALUES (1)")]);
    assert_eq!(pooler.console().rows("SHOW ROUTINES"), []);

    direct.value(&ENTER.replace("CREATE", "CREATE OR REPLACE"));
    direct.value("ALTER TABLE notes ALTER note SET DEFAULT enter('note')");
    client.value("SELECT enter('within the window')");
    let changed_at = Instant::now();
    while changed_at.elapsed() < Duration::from_secs(5) {
        stranger.value("SELECT pg_sleep(0.1)");
    }
    assert_eq!(stranger.value(TENANT), "", "what leaked within the window has lasted");
    client.batch(&[&call("insert", &[])]);
    assert_eq!([stranger.value(TENANT), client.value(TENANT)], ["", "audit"]);
    let shown = pooler.console().rows("SHOW ROUTINES");
    assert_eq!(
        shown.iter().map(|row| format!("{} {}: {}", row["kind"], row["name"], row["reason"])).collect::<Vec<_>>(),
        [
            "default notes: reaches function enter",
            "function enter: sets app.tenant",
            "function mark: reaches function enter",
            "trigger audit on orders: reaches function mark"
        ]
    );

    assert_eq!(pooler.logged("harmless_routines has names that match no suspect")[0]["names"], r#"["misspelt"]"#);

    postgres.set("log_statement", "all");
    client.value("SELECT tidy(), vouched(), 'first' FROM orders");
    client.value("SELECT 'second'");
    let log = postgres.log();
    let between = log.rsplit("'first'").next().unwrap().split("'second'").next().unwrap();
    assert!(
        !between.contains("current_setting(pg_catalog"),
        "a statement that reaches no suspect was probed: {between}"
    );
}

#[test]
fn a_large_catalog_is_read_beside_the_queries_and_nothing_leaks_meanwhile() {
    let postgres = Postgres::start();
    let many = "DO $$ BEGIN FOR n IN 1..4000 LOOP \
        EXECUTE format('CREATE FUNCTION f%s() RETURNS text LANGUAGE sql AS ''SELECT f%s()''', n, n - 1); \
        END LOOP; END $$";
    postgres.superuser("shop").value(&format!("{ENTER}; CREATE FUNCTION f0() RETURNS text RETURN 'deep'; {many}"));
    let pooler = Pooler::with_admin(&postgres, "max_size = 1");
    let (mut client, mut stranger, mut console) = (pooler.connect("shop"), pooler.connect("shop"), pooler.console());
    let mut round = 0;
    wait_for("the catalog to be read", || {
        round += 1;
        client.value(&format!("SELECT enter('{round}')"));
        assert_eq!([stranger.value(TENANT), client.value(TENANT)], [String::new(), round.to_string()]);
        console.rows("SHOW ROUTINES").iter().map(|row| &row["name"]).eq(["enter"])
    });
    postgres.sql("ALTER ROLE app SUPERUSER");
    client.value("CREATE OR REPLACE FUNCTION f0() RETURNS text RETURN enter('deep')");
    client.value("SELECT f9()");
    assert_eq!([stranger.value(TENANT), client.value(TENANT)], ["", "deep"]);
    wait_for("every caller to be suspect", || console.rows("SHOW ROUTINES").len() == 4002);

    // With its only backend in a session, a pool must read the catalog on that.
    let pooler = Pooler::with_admin(&postgres, "max_size = 1\nmode = 'session'\nacquire_timeout = '200ms'");
    let (mut session, mut console) = (pooler.connect("shop"), pooler.console());
    wait_for("a full pool's read", || session.value("SELECT 1") == "1" && console.rows("SHOW ROUTINES").len() == 4002);
}

#[test]
fn a_built_in_function_is_noticed_under_an_escaped_name() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "max_size = 2");
    let [mut client, mut stranger] = [(); 2].map(|()| pooler.connect("shop"));
    client.value(r#"SELECT U&"set_c\006Fnfig"('app.tenant', 'mine', false)"#);
    assert_eq!([stranger.value(TENANT), client.value(TENANT)], ["", "mine"]);
    client.value(r#"SELECT U&"pg_advisory_l!006Fck" UESCAPE '!' (7)"#);
    assert_eq!(stranger.value("SELECT pg_try_advisory_lock(7)"), "f");
}
