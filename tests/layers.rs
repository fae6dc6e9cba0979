//! Keeps the modules in the layers that docs/architecture.md shows.

use std::{collections::BTreeSet, fs, path::Path};

/// A module may use only those in later rows. Modules in the same row know nothing of each other. Wire
/// protocols go beside `admin`.
const LAYERS: &[&[&str]] = &[
    &["cli"],
    &["app"],
    &["config"],
    &["postgres", "mysql", "admin"],
    &["frontend"],
    &["replicas"],
    &["pool"],
    &["budget", "hosts"],
    &["credentials"],
    &["net", "telemetry", "supervisor"],
    &["clock", "text"],
];

/// Returns the first segment of each `crate::` path, also within `crate::{...}`.
fn imports(source: &str) -> BTreeSet<String> {
    let word = |text: &str| text.trim_start().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect();
    let mut found = BTreeSet::new();
    for path in source.split("crate::").skip(1) {
        found.insert(word(path));
        let mut depth = 0;
        for (at, next) in path.char_indices().take_while(|_| path.starts_with('{')) {
            depth += i32::from(next == '{') - i32::from(next == '}');
            match (depth, next) {
                (0, _) => break,
                (1, '{' | ',') => drop(found.insert(word(&path[at + 1..]))),
                _ => {}
            }
        }
    }
    found.remove("");
    found
}

/// Leaves out tests, which may use any module to set themselves up.
fn source_of(path: &Path) -> String {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| source_of(&entry.unwrap().path())).collect();
    }
    let is_test = path.to_str().unwrap().ends_with("tests.rs");
    let text = if is_test { String::new() } else { fs::read_to_string(path).unwrap() };
    text.split("#[cfg(test)]\nmod tests {").next().unwrap().to_owned()
}

#[test]
fn each_module_uses_only_the_layers_below_it() {
    let layer_of = |module: &str| LAYERS.iter().position(|layer| layer.contains(&module));
    let is_protocol = |module: &str| module != "admin" && layer_of(module) == layer_of("admin");
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap();
        if ["lib", "main"].contains(&module) {
            continue;
        }
        let layer = layer_of(module).unwrap_or_else(|| panic!("give {module} a layer"));
        for used in imports(&source_of(&path)).iter().filter(|used| *used != module) {
            assert!(layer_of(used) > Some(layer), "{module} must not use {used}");
            let may_choose_protocol = ["app", "config"].contains(&module);
            assert!(!is_protocol(used) || may_choose_protocol, "{module} must not know a protocol");
        }
    }
}

#[test]
fn nested_imports_are_found() {
    let found = imports("use crate::{\n    a::{x, y},\n    b::z,\n};\nfn f() { crate::c::g(d, e) }");
    assert_eq!(Vec::from_iter(found), ["a", "b", "c"]);
}
