use std::sync::Arc;

use fastrand::Rng;

use super::definition::{Body, Findings, Kind, Object, describe, find_suspects};
use crate::mysql::{
    sql::{self, Dialect, Origin},
    state::Database,
};

fn object(kind: Kind, name: &str, body: Option<&str>) -> Object {
    let body =
        body.map(|text| Arc::new(Body::read(kind, text.as_bytes(), Dialect::default(), &["time_zone".into()].into())));
    Object { kind, database: Database::OfPool, name: name.into(), table: "T".into(), body }
}

fn effects_of(sql: &str, findings: &Findings) -> String {
    describe(&sql::scan(sql.as_bytes(), Dialect::default(), Origin::Query, &findings.suspects)).unwrap_or_default()
}

#[test]
fn a_statement_has_the_effects_of_all_that_it_reaches() {
    let objects = [
        object(Kind::Function, "Mark", Some("RETURN @marked := 1")),
        object(Kind::Function, "hidden", None),
        object(Kind::Function, "trusted", None),
        object(Kind::View, "closed", None),
        object(Kind::View, "vouched", None),
        object(Kind::Procedure, "zone", Some("BEGIN SET own = 1, time_zone = '+01:00'; END")),
        object(Kind::Procedure, "beyond", Some("CALL invisible()")),
        object(Kind::Trigger, "audit", Some("CALL zone()")),
        object(Kind::View, "v", Some("select `shop`.`mark`() AS `n` from `shop`.`t`")),
    ];
    let findings = find_suspects(&objects, &["TRUSTED".into(), "vouched".into(), "absent".into()]);
    for (sql, expected) in [
        ("select mark, zone(), trusted() from t, vouched", ""),
        ("table closed", "sets @marked, runs code that cannot be read"),
        ("select shop.MARK ()", "sets @marked"),
        ("select * from v", "sets @marked"),
        ("update v set n = 1", "sets time_zone, sets @marked"),
        ("with a as (select 1) delete from `t`", "sets time_zone"),
        ("insert into other select * from t", ""),
        ("create view w as select hidden(); drop function hidden; show create view v", ""),
        ("do hidden()", "runs code that cannot be read"),
        ("call beyond", "runs code that cannot be read"),
    ] {
        assert_eq!(effects_of(sql, &findings), expected, "{sql}");
    }
    let audit = findings.report.iter().find(|suspect| suspect.name == "audit on T").unwrap();
    assert_eq!(audit.reason, "reaches procedure zone");
    assert_eq!([findings.unreadable.join(" "), findings.unmatched.join(" ")], ["closed hidden", "absent"]);
}

#[test]
fn effects_spread_along_any_graph_of_calls() {
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let calls: Vec<_> = (0..9).map(|_| [rng.usize(..12), rng.usize(..12)]).collect();
        let define = |(own, [a, b]): (usize, &[usize; 2])| {
            object(Kind::Function, &format!("f{own}"), Some(&format!("RETURN @v{own} := f{a}() + f{b}()")))
        };
        let findings = find_suspects(&calls.iter().enumerate().map(define).collect::<Vec<_>>(), &[]);
        let mut reached = std::collections::BTreeSet::from([0]);
        for _ in &calls {
            reached.extend(
                reached.clone().into_iter().flat_map(|caller| calls[caller]).filter(|called| *called < calls.len()),
            );
        }
        let expected: Vec<_> = reached.iter().map(|own| format!("sets @v{own}")).collect();
        assert_eq!(effects_of("do f0()", &findings), expected.join(", "), "seed {seed}");
    }
}
