use super::*;
use crate::mysql::state::Variables;

fn pins(sql: &str) -> Effects {
    scan(sql.as_bytes(), Dialect::default()).effects & Effects::PINS
}

const STATEFUL: &[(&str, Effects)] = &[
    ("select@a:=1", Effects::USER_VARIABLE),
    ("SELECT 2 INTO @`b`", Effects::USER_VARIABLE),
    ("set names utf8mb4, @x = 1", Effects::USER_VARIABLE),
    ("SET sql_mode = concat(@@sql_mode, ',X'), wait_timeout = 5", Effects::SETTING),
    ("set role other", Effects::SETTING),
    ("create /*!32302 TEMPORARY */ table t select 1", Effects::TEMP),
    ("CREATE OR REPLACE TEMPORARY TABLE t(n int)", Effects::TEMP),
    ("select 1--1, `Get_Lock` /* */ ('k', 0)", Effects::LOCK),
    ("do 'it''s \\'', get_lock('k', 0)", Effects::LOCK),
    ("select 1; -- note\n /*M!100100 lock tables t read */", Effects::LOCK),
    ("flush tables with read lock", Effects::LOCK.union(Effects::TAINT)),
    ("#\nprepare q from 'select 1'", Effects::PREPARED),
    ("commit and no chain release", Effects::OTHER.union(Effects::TAINT)),
    ("handler t open", Effects::HANDLER),
    ("xa start 'x'", Effects::XA.union(Effects::TAINT)),
    ("select next value for s", Effects::SEQUENCE),
    ("begin not atomic do 1; end", Effects::ROUTINE),
    ("call `a``b`()", Effects::ROUTINE),
    ("/*!999999 it's */ do 1", Effects::OTHER),
];

#[test]
fn each_kind_of_state_is_found() {
    STATEFUL.iter().for_each(|(sql, expected)| assert_eq!(pins(sql), *expected, "{sql}"));
}

#[test]
fn names_strings_and_comments_pin_nothing() {
    for sql in [
        "select 'create temporary table x', \"a@b\" /* lock tables */, @@version -- get_lock(",
        "select handler, prepare, xa, get_lock, t.kill, temporary from t lock in share mode",
        "update t set wait_timeout = 1, value = 2",
        "grant select on a.* to 'u'@'%'",
        "drop temporary table t",
        "flush tables; begin work; commit",
        "/*!40101 SET NAMES utf8 */; SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED, READ ONLY",
    ] {
        assert_eq!(pins(sql), Effects::empty(), "{sql}");
        assert!(!scan(sql.as_bytes(), Dialect::default()).effects.contains(Effects::KILL), "{sql}");
    }
}

#[test]
fn a_set_names_its_variables_in_every_spelling() {
    let found =
        scan(b"SET @@Session.time_zone = if(1, 2, 3), LOCAL `autocommit` = 0, NAMES latin1;", Dialect::default());
    let expected = Variables::named(b"time_zone") | Variables::named(b"autocommit") | Variables::OF_CHARACTER_SET;
    assert_eq!((found.variables, found.followed, found.effects & Effects::PINS), (expected, 1, Effects::empty()));
    assert!(!found.effects.contains(Effects::SEVERAL));
}

#[test]
fn the_dialect_decides_where_a_string_ends() {
    let plain = Dialect::default();
    for (sql, dialect) in [
        (&b"do '\\', @a := 1 -- '"[..], Dialect { no_backslash_escapes: true, ..plain }),
        (b"select 1 \"\\\", @a := 1 -- \"", Dialect { ansi_quotes: true, ..plain }),
        (b"do '\xBF\\', @a := 1 -- '", Dialect { double_byte: DoubleByte::Chinese, ..plain }),
        (b"do '\x95\\', @a := 1 -- '", Dialect { double_byte: DoubleByte::ShiftJis, ..plain }),
    ] {
        let has_variable = |dialect| scan(sql, dialect).effects.contains(Effects::USER_VARIABLE);
        assert!(has_variable(dialect) && !has_variable(plain), "{}", sql.escape_ascii());
    }
}

#[test]
fn only_the_first_statement_reads_leftovers() {
    let reads = |sql: &str| scan(sql.as_bytes(), Dialect::default()).effects & Effects::READS_LEFTOVERS;
    assert_eq!(reads("SHOW COUNT(*) WARNINGS"), Effects::READS_WARNINGS);
    assert_eq!(reads("select @@session.error_count, row_count ()"), Effects::READS_WARNINGS | Effects::READS_ROW_COUNT);
    assert_eq!(reads("insert into t values (1); select row_count(), found_rows()"), Effects::empty());
    assert_eq!(reads("select row_count, warning_count from t"), Effects::empty());
}

#[test]
fn the_size_of_the_pieces_changes_nothing() {
    for (sql, _) in STATEFUL {
        for size in 1..4 {
            let mut scanner = Scanner::new(Dialect::default());
            sql.as_bytes().chunks(size).for_each(|piece| scanner.feed(piece));
            assert_eq!(scanner.finish(), scan(sql.as_bytes(), Dialect::default()), "{sql}");
        }
    }
}

#[test]
fn calls_are_listed_without_their_databases() {
    let calls = scan(b"CALL app.`Pay`(1); call b", Dialect::default()).calls;
    assert_eq!(calls, [Box::from(&b"pay"[..]), Box::from(&b"b"[..])]);
    assert!(is_suspect_body(b"BEGIN SELECT 1 INTO @a; END") && is_suspect_body(b"DO Get_Lock('k', 0)"));
    assert!(is_suspect_body(b"SET\nTRANSACTION READ ONLY") && is_suspect_body(b"SET @@tx_isolation = 'SERIALIZABLE'"));
    assert!(!is_suspect_body(b"BEGIN START TRANSACTION; SELECT @@version, recall, tx_id FROM t; END"));
}

#[test]
fn only_a_kill_of_one_number_is_understood() {
    assert_eq!(Kill::parse(b"/* x */ KILL QUERY 7;"), Some(Kill { id: 7, is_of_query: true }));
    assert_eq!(Kill::parse(b"kill hard connection 8"), Some(Kill { id: 8, is_of_query: false }));
    for other in ["kill 1 + 1", "kill 1; kill 2", "kill user app", "kill query id 3", "kill '4'", "kill -5"] {
        assert_eq!(Kill::parse(other.as_bytes()), None, "{other}");
    }
}

#[test]
fn a_logged_statement_has_no_literals() {
    assert_eq!(
        without_literals(b"update t2 set a = 0x1F, b = 4.5, c = 'secret'"),
        "update t2 set a = ?, b = ?.?, c = ..."
    );
}
