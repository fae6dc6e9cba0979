//! Checks the graph against a plain search, on random catalogs with cycles.

use std::{collections::BTreeSet, sync::Arc};

use super::{definition::Definition, graph::find_suspects};
use crate::postgres::sql::{Dialect, scan_with};

fn function(number: usize, body: &str) -> Vec<Definition> {
    let row = format!("{}\0function\0f{number}\0c\x000\0\0\0f\0plpgsql\0t\0BEGIN {body} END", 20_000 + number);
    Definition::parse(row.as_bytes(), false).unwrap()
}

#[test]
fn a_call_has_the_settings_of_exactly_the_functions_that_it_reaches() {
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let count = rng.usize(1..20);
        let calls: Vec<Vec<_>> =
            (0..count).map(|_| (0..rng.usize(..3)).map(|_| rng.usize(..count)).collect()).collect();
        let sets: Vec<_> = (0..count).map(|_| rng.u8(..4) == 0).collect();
        let definition = |number: usize| {
            let body: String = calls[number].iter().map(|callee| format!("PERFORM f{callee}();")).collect();
            function(number, &format!("{body} SET {} app.s{number} = 1;", if sets[number] { "" } else { "LOCAL" }))
        };
        let definitions: Vec<_> = (0..count).flat_map(definition).collect();
        let suspects = Arc::new(find_suspects(&definitions.iter().collect::<Vec<_>>()).suspects);
        assert_eq!(suspects.is_empty(), !sets.contains(&true), "seed {seed}");

        for start in 0..count {
            let (mut reached, mut unvisited) = (BTreeSet::new(), vec![start]);
            while let Some(next) = unvisited.pop() {
                unvisited.extend(reached.insert(next).then(|| &calls[next]).into_iter().flatten());
            }
            let expected = reached.iter().filter(|number| sets[**number]).map(|number| format!("app.s{number}"));
            let effects = scan_with(format!("SELECT f{start}()").as_bytes(), Dialect::default(), Some(&suspects));
            let found = effects.settings.iter().map(|name| name.escape_ascii().to_string());
            assert_eq!(found.collect::<BTreeSet<_>>(), expected.collect(), "seed {seed}, f{start}");
        }
    }
}
