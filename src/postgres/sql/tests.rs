use super::*;

/// Lists the flags other than PLANNABLE, and then each setting, parameter and statement.
fn summary(effects: &Effects) -> String {
    let flags = (effects.flags - Flags::PLANNABLE).iter_names().map(|(name, _)| name.to_owned());
    let settings = effects.settings.iter().map(|name| name.escape_ascii().to_string());
    let bound = effects
        .bound_settings
        .iter()
        .map(|(number, is_local)| format!("${number}{}", if *is_local { "-local" } else { "" }));
    let statements = effects.statements.iter().map(|(verb, name)| format!("{verb:?}:{}", name.escape_ascii()));
    flags.chain(settings).chain(bound).chain(statements).collect::<Vec<_>>().join(" ")
}

const CASES: &[(&str, &str)] = &[
    ("SELECT a FROM t WHERE b = 'x'; UPDATE t SET work_mem = 1; INSERT INTO t VALUES (1)", ""),
    ("select 'listen x; set a = 1', \"; load\", $q$ $$; listen y $q$ -- ; listen z", ""),
    ("select 1 /* /* */ ; listen x */, e'\\'; listen y', 'a'\n'; listen z'", ""),
    ("select e'a'\n'\\'; listen x'", ""),
    ("select '\\'; listen x", "LISTEN"),
    ("select a$b$; listen x; select $b$", "LISTEN"),
    ("select $a$ $ $a $$a$; listen x", "LISTEN"),
    ("select 1--\n;LISTEN x", "LISTEN"),
    ("select currval, pg_advisory_xact_lock(1), setseed from t", ""),
    ("select pg_catalog.\"pg_advisory_lock\" /**/ (1), LastVal()", "LOCK READS_SEQUENCE"),
    ("select 1 into t", "TEMP"),
    ("select 1 as merge into temp t", "TEMP"),
    ("select (1::bigint).pg_advisory_lock", "LOCK"),
    ("with v as (select 1) update pg_catalog.pg_settings set setting = 1", "SETS_ANY LITERALS"),
    ("declare c cursor with hold for select 1", "CURSOR"),
    ("declare c cursor without hold for select 1", ""),
    ("Start Transaction", "BEGINS"),
    ("set a.\"B\" to 1; set session c = 2; set local d = 3", "a.b c"),
    ("set local.a = 1; set session.b = 1", "local.a session.b"),
    (
        "set transaction read only; set constraints all deferred; set transaction_isolation = 'serializable'",
        "PRECEDES_SNAPSHOT",
    ),
    ("lock t; select 1", "PRECEDES_SNAPSHOT"),
    ("set local time zone 'UTC'", "LITERALS"),
    ("set time zone local", "RESETS LITERALS timezone"),
    ("set session session authorization x", "role session_authorization"),
    ("set local session authorization x; set local role y", ""),
    ("set U&\"a\\0062\" = 1", "LISTEN LOCK TEMP CURSOR PREPARED UNREADABLE RELEASES SETS_ANY LITERALS UNKNOWN_CODE"),
    ("select u.flags & \"Mask\", u & 1, U&'\\0061' from users u", ""),
    ("reset a; reset all", "RESETS RESETS_ALL LITERALS a"),
    (
        "select set_config('A', f(1, 2), false), set_config('b', 'x', true), set_config('c', array[1, 2]::text, 't')",
        "a",
    ),
    ("select set_config(cast('a' as text), '1', (true) and false), set_config(('b'), '1', 'true'::bool)", "a"),
    ("select set_config($1::text, $2, false), set_config($12, 'x', TRUE)", "$1 $12-local"),
    ("select set_config('a' || 'b', '1', false)", "UNREADABLE LITERALS"),
    ("select set_config(lower('a'), '1', true)", "LITERALS"),
    ("select set_config('a'\n'b', '1', false)", "UNREADABLE LITERALS"),
    ("prepare Q(int) as select 1; explain execute \"Q\"(1); prepare transaction 'x'", "PREPARED Prepare:q Execute:Q"),
    (
        "deallocate prepare a; deallocate prepare; deallocate prepare all",
        "RELEASES DEALLOCATES Deallocate:a Deallocate:prepare",
    ),
    ("create function f() returns void as 'set a.b = 1' language sql", "TEMP DDL a.b"),
];

#[test]
fn each_spelling_has_its_effects() {
    for (sql, expected) in CASES {
        assert_eq!(summary(&scan(sql.as_bytes(), Dialect::default())), *expected, "{sql}");
    }
}

#[test]
fn a_do_block_is_read_down_to_its_dynamic_sql() {
    let block = "do language plpgsql $a$ begin if x then set a.b = 1; end if; execute $b$reset c.d$b$; execute e'select 1;\\nset e.f = ''1'''; end $a$";
    let effects = scan(block.as_bytes(), Dialect::default());
    assert!(summary(&effects).ends_with("UNKNOWN_CODE a.b c.d e.f"));
    assert!(effects.flags.contains(Flags::SETS_ANY));
    for unreadable in [
        "execute 'set a.b_' || x || '= 1'",
        "execute 'select set_config($1, $2, false)' using x, y",
        "execute 'set a.' || x",
        "execute format('set %I = 1', x)",
        "perform set_config(x, '1', false)",
    ] {
        assert!(
            scan(format!("do $$ begin {unreadable}; end $$").as_bytes(), Dialect::default())
                .flags
                .contains(Flags::UNREADABLE)
        );
    }
}

#[test]
fn a_do_blocks_messages_are_not_code() {
    for harmless in ["raise notice 'Reset % rows', 1; execute 'select 1'", "if a = 'reset' then b := 'load %'; end if"]
    {
        let effects = scan(format!("do $$ begin {harmless}; end $$").as_bytes(), Dialect::default());
        assert!(!effects.flags.intersects(Flags::UNREADABLE | Flags::TAINT), "{harmless}");
    }
}

#[test]
fn the_dialect_decides_where_a_string_ends() {
    let listens = |sql: &[u8], dialect| scan(sql, dialect).flags.contains(Flags::LISTEN);
    let shift_jis = Dialect { has_trail_bytes: true, has_single_kana: true, ..Dialect::default() };
    assert!(!listens(b"select '\\'; listen x", Dialect { backslash_escapes: true, ..Dialect::default() }));
    assert!(listens(b"select e'\x95\\'; listen x", shift_jis));
    assert!(!listens(b"select e'\xb1\\'; listen x", shift_jis));
    assert!(!listens(b"select e'\x95\\'; listen x", Dialect::default()));
}

#[test]
fn chunking_changes_nothing() {
    let mut rng = fastrand::Rng::with_seed(1);
    let long = "x".repeat(300);
    let by_key = [(Key::of_name(b"f", Use::Call), Flags::LOCK), (Key::of_name(b"t", Use::Write), Flags::CURSOR)];
    let by_key = by_key.into_iter().map(|(key, flags)| (key, flags.into())).collect();
    let suspects = Arc::new(Suspects { by_key, ..Suspects::default() });
    let scraps = ["'", "$$", "$a$", "\\", "\"", "/*", "*/", "--", "\n", ";", "do ", " e'", "\0", &long];
    for _ in 0..5000 {
        let piece = |rng: &mut fastrand::Rng| {
            if rng.bool() { CASES[rng.usize(..CASES.len())].0 } else { scraps[rng.usize(..scraps.len())] }
        };
        let sql: String = (0..rng.usize(..10)).map(|_| piece(&mut rng)).collect();
        let [in_chunks, whole] = [rng.usize(1..20), usize::MAX].map(|size| {
            let mut scanner = Scanner::new(Dialect::default(), Some(&suspects));
            sql.as_bytes().chunks(size).for_each(|chunk| scanner.feed(chunk));
            scanner.finish()
        });
        assert_eq!(in_chunks, whole, "{sql}");
    }
}

#[test]
fn endless_names_pin_and_do_not_pile_up() {
    let sql: String = (0..5000)
        .map(|n| format!("set a.b{n} = 1; deallocate s{n}; select set_config(set_config(${n}, '', false);"))
        .collect();
    let effects = scan(sql.as_bytes(), Dialect::default());
    assert!(effects.flags.contains(Flags::UNREADABLE | Flags::TAINT));
    assert_eq!((effects.settings.len(), effects.bound_settings.len(), effects.statements.len()), (256, 256, 4096));
}

#[test]
fn a_plain_begin_keeps_its_modes() {
    for (given, sent) in [
        ("BEGIN;\n", "BEGIN"),
        ("/* app */ -- x\nbegin work", "BEGIN"),
        ("start  transaction read only,isolation level serializable", "BEGIN ISOLATION LEVEL SERIALIZABLE READ ONLY"),
        ("Begin Transaction not deferrable read write", "BEGIN READ WRITE NOT DEFERRABLE"),
    ] {
        let Some(Plain::Begin(begin)) = Plain::of(given.as_bytes()) else { panic!("{given} is not plain") };
        assert_eq!(begin.sql().concat(), sent.as_bytes());
    }
}

#[test]
fn only_sql_that_must_parse_is_plain() {
    for sql in [
        "begin; select 1",
        "begin read",
        "beginning",
        "begin, read only",
        "begin read only,",
        "begin read only read write",
        "begin work transaction",
        "start",
        "commit and chain",
        "rollback to s",
        "commit prepared 'x'",
        "/* /* */ begin",
        "/*/ begin",
        "/* open",
        "-- \u{e9}",
    ] {
        assert_eq!(Plain::of(sql.as_bytes()), None, "{sql}");
    }
    for sql in ["", ";", " \n", "-- ping", "/* ping */", "-- begin"] {
        assert_eq!(Plain::of(sql.as_bytes()), Some(Plain::Empty), "{sql}");
    }
    assert_eq!([Plain::of(b"end work;"), Plain::of(b"ABORT")], [Some(Plain::Commit), Some(Plain::Rollback)]);
}

/// The words come from the classifier's source, so that one which is added there cannot be forgotten in `is_notable`.
#[test]
fn the_quick_pass_clears_nothing_in_which_a_full_scan_finds_an_effect() {
    let words: Vec<_> =
        include_str!("classifier.rs").split("b\"").skip(1).filter_map(|rest| rest.split('"').next()).collect();
    let gaps = [" ", " ", " ", "(", "(1) ", ".", "\"", "'", "1", "$1", "$a$", "/**/", "--\n", "&", ";", "\\", "\u{e9}"];
    let (mut rng, mut cleared) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..100_000 {
        let mut sql = String::from(["select ", "INSERT INTO ", "update ", "delete ", "with "][rng.usize(..5)]);
        for _ in 0..rng.usize(1..4) {
            sql.extend([gaps[rng.usize(..gaps.len())], words[rng.usize(..words.len())], gaps[rng.usize(..gaps.len())]]);
        }
        let dialect = Dialect { backslash_escapes: rng.bool(), has_trail_bytes: rng.bool(), ..Dialect::default() };
        if is_ordinary_query(sql.as_bytes(), None) {
            cleared += 1;
            assert_eq!(scan_in_full(sql.as_bytes(), dialect, None), Flags::PLANNABLE.into(), "{sql}");
        }
    }
    assert!(cleared > 30_000, "{cleared}");
}
