use super::*;
use crate::mysql::state::Database;

const MYSQL: Dialect = Dialect {
    no_backslash_escapes: false,
    ansi_quotes: false,
    encoding: Encoding::Utf8,
    is_mariadb: false,
    version: 80_402,
};
const MARIADB: Dialect = Dialect { is_mariadb: true, version: 101_119, ..MYSQL };

fn scan_in(dialect: Dialect, sql: impl AsRef<[u8]>) -> Scan {
    scan(sql.as_ref(), dialect, Origin::Query, &Suspects::default())
}

/// Lists the state in a scan. A hold that begins has a plus, and one that ends a minus.
fn summary(scan: &Scan) -> String {
    let traces = scan.traces.clone().unwrap_or_default();
    let table = |(database, name): &Table| match database {
        Some(Database::Other(database)) => format!("{}.{name}", database.escape_ascii()),
        _ => name.to_string(),
    };
    let hold =
        |hold: &Hold| if let Hold::Table(name) = hold { table(name) } else { format!("{hold:?}").replace('"', "") };
    let expression = |expression: &Expression| {
        expression.bind(|index| Some(format!("?{index}"))).unwrap().sql().unwrap().replace(' ', "")
    };
    let mut parts: Vec<_> = (scan.effects & Effects::PINS).iter_names().map(|(name, _)| name.to_owned()).collect();
    parts.extend(traces.variables.iter().map(ToString::to_string));
    parts.extend(traces.user_variables.iter().map(|name| format!("@{name}")));
    parts.extend(traces.opened.iter().map(|opened| format!("+{}", hold(opened))));
    parts.extend(traces.steps.iter().map(|step| format!("{}{}", if step.opens { '+' } else { '-' }, hold(&step.hold))));
    parts.extend(traces.renamed.iter().map(|name| format!("to:{}", table(name))));
    parts.extend(traces.locks.iter().map(|name| format!("lock:{}", expression(name))));
    parts.extend(traces.sources.iter().map(|text| format!("run:{}", expression(text))));
    parts.join(" ")
}

const STATEFUL: &[(&str, &str)] = &[
    ("select@a:=1, @b, @c.D := 2", "@a @c.d"),
    ("SELECT 2, 3 INTO @`b``c`, @'É' FROM t WHERE x = @read", "@b`c @é"),
    ("set @x := @y, names utf8mb4", "character_set_client character_set_results collation_connection @x"),
    ("SET sql_mode = concat(@@sql_mode, ',X'), @@Session.`wait_timeout` = 5, GLOBAL a = 1", "sql_mode wait_timeout"),
    ("set local tx_isolation = 1, max_join_size = 2", "max_join_size sql_big_selects transaction_isolation"),
    ("set insert_id = 5", "SETTING"),
    ("call p(@out); get diagnostics @n = number; load data infile 'f' into table t (@c)", "@c @n @out"),
    ("create /*!32302 TEMPORARY */ table `My T` select 1", "+My T"),
    ("USE b; CREATE OR REPLACE TEMPORARY TABLE IF NOT EXISTS a.T(n int); create temporary table u like t", "+a.T +b.u"),
    ("alter table t add n int, rename as a.u; rename table x to y, v to `w`", "to:w to:y to:a.u"),
    ("select 1--1, `Get_Lock` /* */ ('k', 0)", "lock:_utf8mb4x'6b'"),
    (
        "do ?, get_lock(concat(database(), _utf8'\\n''a', ?, @n), 0)",
        "lock:concat(database(),_utf8mb4x'0a2761',?1,@`n`)",
    ),
    ("select get_lock(name, 0) from t", "+UnnamedLock"),
    ("do get_lock(uuid(), 0); select release_all_locks()", "+UnnamedLock -UnnamedLock"),
    ("do get_lock(@n, 0); set @n = 1", "@n +UnnamedLock"),
    ("select 1; -- note\n /*M!100100 lock tables t read */; begin", "+Tables -Tables"),
    ("flush tables with read lock; unlock tables", "+Flush -Tables -Flush"),
    ("#\nprepare `Q` from @s; execute q using @p; drop prepare q", "@p +Prepared(q) -Prepared(q) run:@`s`"),
    ("prepare q from @s; set @s = null", "ROUTINE @s +Prepared(q)"),
    ("execute immediate f()", "ROUTINE"),
    ("commit and chain release", "OTHER TAINT"),
    (
        "handler a.t open; handler t open as h; handler h read first; handler h close",
        "+Handler(t) +Handler(h) -Handler(h)",
    ),
    ("xa start 'x'; xa end 'x'; xa commit 'x'", "+Xa -Xa"),
    ("begin not atomic if 1 then set @a = 1; else create temporary table t select 1; end if; end", "@a +t"),
    ("set statement max_statement_time = 1 for select @a := 1", "@a"),
    ("create procedure p() begin if 1 then do get_lock(x, 0); end if; end; set @after = 1", "@after"),
    ("execute immediate 'call ' 'p(?)' using @out", "@out run:_utf8mb4x'63616c6c2070283f29'"),
    ("create function f() returns int return @a := 1; select f()", "@a"),
    ("create procedure a.p() begin do 1; end; call p(); drop procedure p", ""),
    ("create trigger g after delete on a.`t` for each row do get_lock('k', 0); delete from t", "lock:_utf8mb4x'6b'"),
    ("set @n = get_lock(@n, 0)", "@n +UnnamedLock"),
    ("select release_all_locks(), get_lock(uuid(), 0)", "+UnnamedLock"),
    ("select 1. into @a", "@a"),
    ("set sql_mode = 'no_backslash_escapes'; do '\\', @a := 1 -- '", "sql_mode @a"),
    ("set sql_mode = ansi; create temporary table \"T\" (n int)", "sql_mode +T"),
    ("set names latin1; set @é = 1", "USER_VARIABLE character_set_client character_set_results collation_connection"),
    ("do 'it''s", "OTHER"),
];

#[test]
fn each_kind_of_state_is_found() {
    STATEFUL.iter().for_each(|(sql, expected)| assert_eq!(summary(&scan_in(MARIADB, sql)), *expected, "{sql}"));
}

#[test]
fn names_strings_and_comments_leave_nothing() {
    for sql in [
        "select 'create temporary table x', \"a@b\" /* lock tables */, @@version, @read -- get_lock(",
        "select handler, prepare, xa, get_lock, t.kill, temporary from t lock in share mode",
        "update t set wait_timeout = 1, value = 2",
        "grant select on a.* to 'u'@'%'",
        "drop temporary table t",
        "flush tables; begin work; commit no release",
        "set global profiling = 1; set password = 'x'",
        "select release_all_locks() from t",
        "create definer = a@b trigger g before insert on t for each row begin set @a = 1; kill 1; end",
    ] {
        let scan = scan_in(MYSQL, sql);
        assert_eq!((summary(&scan), scan.effects & (Effects::KILL | Effects::UNBALANCED)), Default::default(), "{sql}");
    }
}

#[test]
fn a_body_is_read_wherever_a_statement_can_start() {
    for (body, expected) in [
        ("CREATE TRIGGER g BEFORE UPDATE ON t FOR EACH ROW SET @a = 1", "@a"),
        (
            "CREATE PROCEDURE p(s CHAR CHARACTER SET utf8, k SET('a')) PREPARE q FROM 'do 1'",
            "+Prepared(q) run:_utf8mb4x'646f2031'",
        ),
        (
            "BEGIN DECLARE EXIT HANDLER FOR SQLEXCEPTION GET DIAGNOSTICS @n = NUMBER; UPDATE t SET time_zone = 1; END",
            "@n",
        ),
        ("IF EXISTS (SELECT 1 FROM t FOR UPDATE) THEN SET @a = CASE WHEN 1 THEN 2 END, @b = 3; END IF", "@a @b"),
        ("IF REPLACE(a, 'b', 'c') THEN CREATE TEMPORARY TABLE t SELECT 1; END IF", "+t"),
        (
            "BEGIN SET insert_id = 1, resource = 2; SET @s = 'x'; PREPARE q FROM @s; DEALLOCATE PREPARE q; END",
            "@s run:@`s`",
        ),
        ("BEGIN DECLARE backup, prepare INT; IF 5 > start THEN CREATE TEMPORARY TABLE t SELECT 1; END IF; END", "+t"),
        ("l: WHILE 1 DO SET @s = 'x'; EXECUTE IMMEDIATE @s; END WHILE", "ROUTINE @s"),
    ] {
        assert_eq!(summary(&scan_body(body.as_bytes(), MARIADB).0.into_code()), expected, "{body}");
    }
}

#[test]
fn only_an_end_that_is_sure_to_run_uses_up_a_set_transaction() {
    let waits = |rest: &str| {
        let (scan, _) = scan_body(format!("BEGIN SET TRANSACTION READ ONLY; {rest} END").as_bytes(), MYSQL);
        scan.into_code().effects.contains(Effects::NEXT_TRANSACTION)
    };
    assert!(
        waits("IF x THEN START TRANSACTION; COMMIT; END IF;") && !waits("START TRANSACTION; IF x THEN COMMIT; END IF;")
    );
}

#[test]
fn an_executable_comment_counts_only_on_a_server_that_runs_it() {
    let sql =
        "set /*!50000 @a = 1, */ /*!80000 @b = 1, */ /*M! @c = 1, */ /*!999999 it's */ /*!101100 @d = 1, */ @e = 1";
    assert_eq!([MYSQL, MARIADB].map(|dialect| summary(&scan_in(dialect, sql))), ["@a @b @e", "@a @c @d @e"]);
}

#[test]
fn the_dialect_decides_where_a_string_ends() {
    for (sql, dialect) in [
        (&b"do '\\', @a := 1 -- '"[..], Dialect { no_backslash_escapes: true, ..MYSQL }),
        (b"select 1 \"\\\", @a := 1 -- \"", Dialect { ansi_quotes: true, ..MYSQL }),
        (b"do '\xBF\\', @a := 1 -- '", Dialect { encoding: Encoding::Chinese, ..MYSQL }),
        (b"do '\x95\\', @a := 1 -- '", Dialect { encoding: Encoding::ShiftJis, ..MYSQL }),
    ] {
        assert_eq!(
            [dialect, MYSQL].map(|dialect| summary(&scan_in(dialect, sql))),
            ["@a", ""],
            "{}",
            sql.escape_ascii()
        );
    }
}

#[test]
fn only_the_first_statement_reads_leftovers() {
    let reads = |sql: &str| scan_in(MYSQL, sql).effects & Effects::READS_LEFTOVERS;
    assert_eq!(reads("SHOW COUNT(*) WARNINGS"), Effects::READS_WARNINGS);
    assert_eq!(reads("select @@session.error_count, row_count ()"), Effects::READS_WARNINGS | Effects::READS_ROW_COUNT);
    assert_eq!(reads("insert into t values (1); select row_count(), found_rows()"), Effects::empty());
    assert_eq!(reads("set @a = 1; select row_count(), found_rows()"), Effects::READS_FOUND_ROWS);
    assert_eq!(reads("get diagnostics @n = row_count"), Effects::READS_WARNINGS | Effects::READS_ROW_COUNT);
    let of_body = |body: &str| scan_body(body.as_bytes(), MYSQL).0.into_code().effects & Effects::READS_LEFTOVERS;
    assert_eq!(of_body("BEGIN DECLARE n INT; RETURN ROW_COUNT(); END"), Effects::READS_ROW_COUNT);
    assert_eq!(of_body("WHILE ROW_COUNT() <> 0 DO DELETE FROM t LIMIT 9; END WHILE"), Effects::empty());
    assert_eq!(reads("select row_count, warning_count from t"), Effects::empty());
}

#[test]
fn only_a_statement_that_does_nothing_but_ask_is_a_question() {
    let counts = Question::Counts([Some(Count::Rows), Some(Count::InsertId), None, None, None]);
    assert_eq!(scan_in(MYSQL, "SELECT ROW_COUNT() AS `n`, @@identity i FROM DUAL;").question, Some(counts));
    let some = Question::Conditions { only_errors: true, skipped: 2, most: 3 };
    assert_eq!(scan_in(MYSQL, "show errors limit 3 offset 2").question, Some(some));
    for other in
        ["select row_count() + 1", "select last_insert_id(5)", "select found_rows() into @n", "show warnings; do 1"]
    {
        assert_eq!(scan_in(MYSQL, other).question, None, "{other}");
    }
}

#[test]
fn the_size_of_the_pieces_changes_nothing() {
    for (sql, _) in STATEFUL {
        for size in 1..4 {
            let (mut scanner, none) = (Scanner::new(MARIADB, Origin::Query), Suspects::default());
            sql.as_bytes().chunks(size).for_each(|piece| scanner.feed(piece, &none));
            assert_eq!(scanner.finish(&none), scan_in(MARIADB, sql), "{sql}");
        }
    }
}

#[test]
fn too_many_names_become_a_pin() {
    let scan = scan_in(
        MYSQL,
        (0..3 * MAX_NAMES).fold("SET @a = 1".to_owned(), |sql, number| sql + &format!(", @v{number} = 1")),
    );
    assert_eq!(
        (scan.effects & Effects::PINS, scan.traces.unwrap().user_variables.len()),
        (Effects::USER_VARIABLE, MAX_NAMES)
    );
}

#[test]
fn only_a_kill_of_one_number_is_understood() {
    assert_eq!(Kill::parse(b"/* x */ KILL QUERY 7;", MYSQL), Some(Kill { id: 7, is_of_query: true }));
    assert_eq!(Kill::parse(b"kill hard connection 8", MYSQL), Some(Kill { id: 8, is_of_query: false }));
    for other in ["kill 1 + 1", "kill 1; kill 2", "kill user app", "kill query id 3", "kill '4'", "kill -5"] {
        assert_eq!(Kill::parse(other.as_bytes(), MYSQL), None, "{other}");
    }
}

#[test]
fn a_logged_statement_has_no_literals() {
    assert_eq!(
        without_literals(b"update t2 set a = 0x1F, b = 4.5, c = 'secret'"),
        "update t2 set a = ?, b = ?.?, c = ..."
    );
}
