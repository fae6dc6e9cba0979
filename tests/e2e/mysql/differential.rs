//! Random scripts of several clients must get the same packets directly and through the pooler.
//!
//! Set `DIFFERENTIAL_STEPS` for a longer run, and `DIFFERENTIAL_SEED` for a different one.

use std::collections::VecDeque;

use fastrand::Rng;

use crate::support::{
    mysql::{Mysql, is_mariadb},
    mysql_wire::{Command::*, *},
    pooler::Pooler,
    replicas::Cluster,
};

const CLIENTS: usize = 4;
const STEPS_A_ROUND: usize = 500;

/// `#` stands for the client's number, so that no client can block another. ` >> ` parts the steps of one client.
const SCRIPTS: &[&str] = &[
    "SELECT 1",
    "SELECT * FROM shop.t# ORDER BY id DESC LIMIT 3",
    "SELECT n FROM shop.t# WHERE n < 3 >> SELECT FOUND_ROWS()",
    "SELECT SQL_CALC_FOUND_ROWS n FROM shop.t# LIMIT 1 >> SHOW WARNINGS >> SELECT FOUND_ROWS() AS found",
    "SELECT * FROM absent",
    "not sql",
    "BEGIN",
    "START TRANSACTION READ ONLY",
    "BEGIN >> COMMIT",
    "COMMIT",
    "COMMIT",
    "ROLLBACK",
    "ROLLBACK",
    "SAVEPOINT s",
    "ROLLBACK TO s",
    "SET autocommit = 0",
    "SET autocommit = 1",
    "SET autocommit = 1",
    "SET TRANSACTION READ ONLY >> SELECT COUNT(*) FROM shop.t# >> INSERT INTO shop.t# (n) VALUES (4)",
    "SET TRANSACTION READ ONLY >> BEGIN >> INSERT INTO shop.t# (n) VALUES (5) >> COMMIT",
    "SET TRANSACTION READ ONLY >> SELECT * FROM shop.absent >> BEGIN >> DELETE FROM shop.own# >> COMMIT",
    "SET autocommit = 0 >> START TRANSACTION READ ONLY >> SET autocommit = 1 >> DELETE FROM shop.own#",
    "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",
    "INSERT INTO shop.t# (n) VALUES (1), (2) >> SELECT ROW_COUNT(), LAST_INSERT_ID()",
    "INSERT INTO shop.t# (n) VALUES (LAST_INSERT_ID())",
    "INSERT INTO shop.t# VALUES (1, 1) ON DUPLICATE KEY UPDATE n = n + 1 >> SELECT ROW_COUNT()",
    "INSERT IGNORE INTO shop.t# VALUES (NULL, 'x'), (1, 1) >> SHOW COUNT(*) WARNINGS >> SHOW WARNINGS LIMIT 1, 1",
    "INSERT INTO shop.t# VALUES (NULL, 7), (1, 1) >> SHOW ERRORS",
    "DELETE FROM shop.t# WHERE id > 1 >> SELECT ROW_COUNT()",
    "SELECT LAST_INSERT_ID()",
    "SELECT LAST_INSERT_ID() + 1, @@identity",
    "DO LAST_INSERT_ID(4#)",
    "SET last_insert_id = 0",
    "SELECT CAST('x#' AS SIGNED) >> SHOW WARNINGS >> SET @w = 1 >> SHOW WARNINGS",
    "SELECT * FROM shop.absent >> SELECT @@error_count >> SELECT @@warning_count",
    "SELECT * FROM shop.place >> SHOW WARNINGS",
    "SET sql_mode = 'ANSI_QUOTES,NO_BACKSLASH_ESCAPES'",
    "SET @@sql_mode = DEFAULT",
    "/*!40101 SET @old = @@time_zone, time_zone = '+0#:00' */",
    "SET LOCAL div_precision_increment = 1#, lc_time_names = 'de_DE'",
    "SET SESSION div_precision_increment = DEFAULT",
    "SET max_join_size = 99999999",
    "SET sql_big_selects = 1, sql_notes = 0",
    "SET long_query_time = 1.#, no_such_variable = 1",
    "SET long_query_time = 2.#",
    "SET timestamp = 100000000#.5 >> SELECT NOW(3) >> SET timestamp = DEFAULT >> SELECT YEAR(NOW()) > 2020",
    "SET wait_timeout = 60#",
    "SET session_track_state_change = OFF",
    "SET NAMES latin1",
    "SET NAMES utf8mb4 COLLATE utf8mb4_bin",
    "SET character_set_results = NULL",
    "SET character_set_server = latin2",
    "SELECT @@sql_mode, @@time_zone, @@div_precision_increment, @@lc_time_names, @@max_join_size, @@sql_big_selects",
    "SELECT @@long_query_time, @@wait_timeout, @@session_track_state_change, @@collation_connection, @@collation_server",
    "SHOW VARIABLES WHERE variable_name IN ('wait_timeout', 'autocommit', 'sql_notes')",
    "USE other",
    "USE shop",
    "USE absent",
    "SET ROLE extra",
    "SET ROLE NONE",
    "SELECT DATABASE(), CURRENT_ROLE() LIKE '%extra%'",
    "SELECT * FROM secret.s",
    "SET @a = #, @b := 1.50",
    "SET @A = 'text #' COLLATE utf8mb4_bin",
    "SET @`b` = 0.1e0 + 0.2e0, @c.d = x'00ff'",
    "SET @a = NULL",
    "SET @p = 2.#",
    "SET @p = '#'",
    "SET @b = CAST(# AS UNSIGNED) - 0",
    "SELECT @a := 1 / 3",
    "SELECT 5., 'é' INTO @b, @'c.d'",
    "SELECT @a, @b, @c.d, @old, @out, @seen",
    "SELECT @a, COLLATION(@a), @b + 0",
    "CALL shop.assigns(@out)",
    "CALL shop.fails()",
    "CALL shop.lists() >> SELECT FOUND_ROWS()",
    "CALL shop.scratch()",
    "CALL shop.dynamic(#)",
    "CALL shop.absent()",
    "SELECT shop.silent(#)",
    "SELECT * FROM shop.silent_view",
    "UPDATE shop.watched# SET n = n + 1",
    "CREATE TEMPORARY TABLE tmp SELECT # n",
    "CREATE TEMPORARY TABLE IF NOT EXISTS shop.`Tmp 2` (n INT)",
    "ALTER TABLE shop.tmp RENAME TO shop.moved",
    "SELECT * FROM shop.tmp",
    "SELECT * FROM shop.moved",
    "DROP TABLE shop.tmp",
    "DROP TEMPORARY TABLE IF EXISTS shop.tmp, other.tmp, shop.moved, shop.`Tmp 2`",
    "SELECT GET_LOCK('k#', 0)",
    "DO GET_LOCK(CONCAT('k', #), 0)",
    "SELECT GET_LOCK('taken', 0)",
    "SELECT RELEASE_LOCK('k#')",
    "SELECT RELEASE_ALL_LOCKS()",
    "SELECT IS_FREE_LOCK('k0'), IS_FREE_LOCK('k1')",
    "LOCK TABLES shop.own# WRITE >> SELECT COUNT(*) FROM shop.t# >> UNLOCK TABLES",
    "LOCK TABLES shop.own# READ >> SELECT COUNT(*) FROM shop.own# >> BEGIN >> COMMIT",
    "PREPARE q FROM 'SELECT @a := #'",
    "SET @sql = 'SELECT # INTO @seen'; PREPARE q FROM @sql; EXECUTE q; DEALLOCATE PREPARE q",
    "BEGIN >> CALL shop.dynamic(1) >> PREPARE own FROM 'SELECT 7' >> COMMIT >> EXECUTE own >> DROP PREPARE own",
    "SET CHARACTER SET latin1",
    "EXECUTE q",
    "DEALLOCATE PREPARE q",
    "DROP PREPARE q",
    "HANDLER shop.own# OPEN AS h >> HANDLER h READ FIRST >> HANDLER h CLOSE",
    "COMMIT >> XA START 'x#' >> INSERT INTO shop.t# (n) VALUES (9) >> XA END 'x#' >> XA COMMIT 'x#' ONE PHASE",
];

const READ_ONLY: &str = "COMMIT >> START TRANSACTION READ ONLY >> SELECT * FROM shop.t# ORDER BY id >> DELETE FROM shop.own# >> SELECT @a >> COMMIT";

const STATEMENTS: &[&str] = &[
    "SELECT ? / 7, \"n\" FROM shop.t# WHERE id = 1",
    "INSERT INTO shop.t# (n) VALUES (?)",
    "SET @b = ? + 0",
    "SELECT @p, ? + 0",
    "SET group_concat_max_len = ? + 100",
    "SELECT COUNT(*) FROM place WHERE ? > 0",
    "SELECT LAST_INSERT_ID(), ? + 0",
    "SELECT GET_LOCK(CONCAT('k#', ?), 0)",
];

/// After these, a client has nothing that cannot move.
const CLEAN_UP: &[&str] = &[
    "ROLLBACK",
    "DO RELEASE_ALL_LOCKS()",
    "DROP TEMPORARY TABLE IF EXISTS shop.tmp, other.tmp, shop.moved, shop.`Tmp 2`",
    "DEALLOCATE PREPARE q",
    "COMMIT",
];

#[derive(Debug, Clone)]
enum Step {
    Query(String),
    Prepare(usize),
    Execute(usize, i64),
    Reset,
    Ping,
}

fn set_up(server: &Mysql) {
    let mut root = server.root().unwrap();
    root.sql(
        "CREATE DATABASE secret; CREATE TABLE secret.s (n INT); CREATE ROLE extra; GRANT SELECT ON secret.* TO extra",
    );
    root.sql("ALTER DATABASE other COLLATE latin2_bin; GRANT extra TO app; CREATE TABLE shop.place (n INT) SELECT 1 n; CREATE TABLE other.place (n INT)");
    let mut app = server.direct(Login::APP);
    for sql in [
        "CREATE PROCEDURE assigns(OUT o INT) BEGIN SET time_zone = '+09:00', o = 9; SELECT 'it''s' INTO @a; END",
        "CREATE PROCEDURE fails() BEGIN SET @b = 'half', sql_notes = 1; SIGNAL SQLSTATE '45000'; END",
        "CREATE PROCEDURE scratch() BEGIN CREATE TEMPORARY TABLE own SELECT 1 n; DROP TEMPORARY TABLE own; END",
        "CREATE PROCEDURE dynamic(n INT) BEGIN SET @text = CONCAT('SELECT ', n, ' INTO @out'); PREPARE own FROM @text; \
         EXECUTE own; DEALLOCATE PREPARE own; END",
        "CREATE PROCEDURE lists() SELECT 1 UNION SELECT 2",
        "CREATE FUNCTION silent(n INT) RETURNS INT NO SQL RETURN @seen := n",
        "CREATE VIEW silent_view AS SELECT silent(77) n",
    ] {
        app.sql(sql);
    }
    for client in 0..CLIENTS {
        let sql = "CREATE TABLE t# (id INT AUTO_INCREMENT PRIMARY KEY, n INT); CREATE TABLE own# (n INT); \
            CREATE TABLE watched# SELECT 1 n; CREATE TRIGGER g# BEFORE UPDATE ON watched# FOR EACH ROW SELECT # INTO @seen";
        app.sql(&sql.replace('#', &client.to_string()));
    }
}

fn draw_script(rng: &mut Rng, scripts: &[&str]) -> Vec<(usize, Step)> {
    let (mut script, mut queues) = (Vec::new(), [(); CLIENTS].map(|()| VecDeque::new()));
    let queries = |sql: &str, client: usize| Step::Query(sql.replace('#', &client.to_string()));
    while script.len() < STEPS_A_ROUND {
        let client = rng.usize(..CLIENTS);
        match rng.u8(..100) {
            _ if !queues[client].is_empty() => {}
            // A server forgets the character set of the database at a reset, and leasepool does not.
            0 => queues[client].extend([Step::Reset, queries("USE shop", client)]),
            1 => queues[client].push_back(Step::Ping),
            2..6 => queues[client].push_back(Step::Prepare(rng.usize(..STATEMENTS.len()))),
            6..18 => queues[client].push_back(Step::Execute(rng.usize(..STATEMENTS.len()), rng.i64(1..4))),
            18..22 => queues[client].extend(CLEAN_UP.iter().map(|sql| queries(sql, client))),
            _ => queues[client].extend(rng.choice(scripts).unwrap().split(" >> ").map(|sql| queries(sql, client))),
        }
        script.extend(queues[client].pop_front().map(|step| (client, step)));
    }
    for (client, queue) in queues.into_iter().enumerate() {
        script.extend(
            queue.into_iter().chain(CLEAN_UP.iter().map(|sql| queries(sql, client))).map(|step| (client, step)),
        );
    }
    script
}

/// Hides two things that MariaDB does. A variable that has been cleared is one byte narrower than one that was never
/// set, and an EOF has the flag of a change even for a client that does not track its session.
fn show(mut packet: Vec<u8>) -> String {
    if let [0xFE, _, _, _, flags, ..] = &mut packet[..] {
        *flags &= !0x40;
    }
    packet.escape_ascii().to_string().replace(r"?\x00\x00\x00\x00\x01\xfb", r"?\x00\xff\xff\xff\x00\xfb")
}

/// Returns each reply, and the clients, which are still connected.
fn play(
    server: &Mysql,
    cluster: Option<&Cluster<Mysql>>,
    script: &[(usize, Step)],
    connect: impl Fn(Login) -> Client,
) -> (Vec<String>, [Client; CLIENTS]) {
    for client in 0..CLIENTS {
        server.sql(&format!("TRUNCATE shop.t{client}; INSERT INTO shop.t{client} VALUES (1, 1)"));
    }
    cluster.inspect(|cluster| cluster.wait_until_replayed());
    let flags = [Flags::empty(), Flags::CLIENT_DEPRECATE_EOF];
    let mut clients =
        std::array::from_fn(|index| connect(Login { flags: Login::APP.flags | flags[index % 2], ..Login::APP }));
    let mut prepared = [[None; STATEMENTS.len()]; CLIENTS];
    let run = |(index, step): &(usize, Step)| {
        let (client, ids): (&mut Client, _) = (&mut clients[*index], &mut prepared[*index]);
        // Without a pause, no replica would be known to have the client's last write.
        if cluster.is_some() && matches!(step, Step::Query(sql) if sql.contains("FROM shop.t") || sql.contains("@a, "))
        {
            std::thread::sleep(std::time::Duration::from_millis(25));
        }
        let reply = match *step {
            Step::Query(ref sql) => client.run(COM_QUERY, sql),
            Step::Execute(statement, value) if let Some(id) = ids[statement] => {
                client.run(COM_STMT_EXECUTE, execute(id, false, &numbers(&[value], true)))
            }
            Step::Prepare(statement) | Step::Execute(statement, _) => {
                // MySQL keeps the type that a variable has now.
                client.sql("SET @p = 1");
                let outcome = client.prepare(&STATEMENTS[statement].replace('#', &index.to_string()));
                ids[statement] = outcome.clone().ok();
                return format!("{:?}", outcome.map(drop));
            }
            Step::Reset => {
                *ids = Default::default();
                return format!("{:?}", client.run(COM_RESET_CONNECTION, "").error);
            }
            Step::Ping => return format!("{:?}", client.run(COM_PING, "").status & 3),
        };
        // leasepool writes the EOF before the rows, and cannot know the flags that the server would put there.
        let packets = reply.packets.iter().enumerate().filter(|(at, _)| !reply.early_eofs.contains(at));
        packets.map(|(_, packet)| show(packet.clone())).collect::<Vec<_>>().join("\n")
    };
    (script.iter().map(run).collect(), clients)
}

#[test]
fn random_scripts_get_the_replies_of_direct_connections() {
    compare(&Mysql::start_with(&["--skip-name-resolve"]), None);
}

#[test]
fn random_scripts_get_the_same_replies_with_a_replica() {
    let cluster = Cluster::<Mysql>::start(1);
    let reads = compare(&cluster.primary, Some(&cluster)).metric("replica_reads_total", &[]);
    assert!(reads > 10.0, "only {reads} reads were on the replica");
}

fn compare(server: &Mysql, cluster: Option<&Cluster<Mysql>>) -> Pooler {
    let number = |name, default: usize| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let first_seed = number("DIFFERENTIAL_SEED", 1);
    set_up(server);
    let keys = format!("max_size = {CLIENTS}\nmax_pinned = {CLIENTS}\nstatements_per_backend = 3");
    let pooler = cluster.map_or_else(|| server.pooler(&keys), |cluster| cluster.pooler(&keys, "reads = 'auto'"));
    let mut rival = server.root().unwrap();
    rival.sql("DO GET_LOCK('taken', 0)");
    // After a change of role, MySQL 8.0 can deny a direct connection the user's own rights.
    let has_roles = !rival.version.starts_with("8.0.");
    let mut scripts: Vec<_> = SCRIPTS.iter().copied().filter(|sql| has_roles || !sql.starts_with("SET ROLE")).collect();
    if cluster.is_some() {
        // Later statements of a transaction on a replica are refused if they need the primary.
        scripts.retain(|sql| !sql.contains("START TRANSACTION READ ONLY"));
        scripts.extend([READ_ONLY; 4]);
    }
    for seed in (first_seed..).take(number("DIFFERENTIAL_STEPS", 4000).div_ceil(STEPS_A_ROUND)) {
        let script = draw_script(&mut Rng::with_seed(seed as u64), &scripts);
        let (expected, _) = play(server, None, &script, |login| server.direct_by_tcp(login));
        let (actual, _idle_clients) = play(server, cluster, &script, |login| pooler.try_mysql(login).unwrap());
        if let Some(at) = expected.iter().zip(&actual).position(|(direct, pooled)| direct != pooled) {
            let own: Vec<_> = script[..=at].iter().filter(|(client, _)| *client == script[at].0).collect();
            let (steps, product) =
                (&own[own.len().saturating_sub(8)..], if is_mariadb() { "MariaDB" } else { "MySQL" });
            panic!("seed {seed} on {product}, after {steps:?}\ndirect:\n{}\npooled:\n{}", expected[at], actual[at]);
        }
        pooler.wait_until_released();
    }
    pooler
}
