//! Checks the docs against the binary, so that the two cannot drift apart.

use std::{collections::BTreeSet, fs};

use serde_json::json;

use crate::support::{
    audit::AUDIT,
    certificates::Authority,
    folder,
    pooler::{Pooler, binary, check},
    postgres::Postgres,
    project_file, run,
    tokens::Issuer,
    vault::{Vault, dynamic_pool},
};

fn read(page: &str) -> String {
    fs::read_to_string(project_file(page)).unwrap()
}

fn pages() -> Vec<String> {
    let names =
        fs::read_dir(project_file("docs")).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let pages = names.filter(|name| name.ends_with(".md")).map(|name| format!("docs/{name}"));
    pages.chain(["README.md".into(), "CONTRIBUTING.md".into()]).collect()
}

fn code_in(text: &str) -> impl Iterator<Item = &str> {
    text.split('`').skip(1).step_by(2)
}

/// The first cell of each row, in the tables whose first column has this heading.
fn first_cells(page: &str, heading: &str) -> Vec<String> {
    let text = read(page);
    let tables = text.split("\n\n").filter(|block| block.starts_with(&format!("| {heading} |")));
    tables.flat_map(|table| table.lines().skip(2).map(|row| row.split('|').nth(1).unwrap().to_owned())).collect()
}

/// Returns a table's keys, as the error for an unknown key lists them.
fn keys_of(table: &str) -> BTreeSet<String> {
    let error = String::from_utf8(check(&format!("[{table}]\nzzz = 0"), &[]).stderr).unwrap();
    code_in(error.split_once("unknown key; expected").unwrap().1).map(str::to_owned).collect()
}

#[test]
fn the_configuration_reference_has_every_key_and_no_other() {
    for (page, tables) in [
        ("docs/configuration.md", &["listen", "listen.tls", "http", "pools.a", "pools.a.budget"][..]),
        ("docs/security.md", &["users.a", "users.a.password_vault"]),
        ("docs/logins.md", &["users.a.auth_query", "users.a.ldap", "[access]"]),
        ("docs/tokens.md", &["users.a.jwt"]),
        ("docs/audit.md", &["audit"]),
        ("docs/replicas.md", &["pools.a.replicas"]),
        ("docs/vault.md", &["vault", "vault.auth", "pools.a.credentials"]),
    ] {
        let (keys, text) = (tables.iter().flat_map(|table| keys_of(table)).collect::<BTreeSet<_>>(), read(page));
        let words = code_in(&text).flat_map(|code| code.split(|each: char| each != '_' && !each.is_alphanumeric()));
        let words: BTreeSet<_> = words.map(str::to_owned).collect();
        assert_eq!(keys.difference(&words).collect::<Vec<_>>(), [""; 0], "{page} lacks these");
        let cells = first_cells(page, "Key");
        assert!(!cells.is_empty(), "{page} has no table of keys");
        for row in &cells {
            let key = code_in(row).next().unwrap().rsplit('.').next().unwrap();
            assert!(keys.contains(key), "{page} has {key}, which is no key");
        }
    }
}

#[test]
fn the_metrics_reference_has_every_metric_and_no_other() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 60, 60);
    let keys = "budget = { name = 'all', connections = 9 }\nreplicas = { url = 'postgres://127.0.0.1:1' }";
    let pool = dynamic_pool(&postgres, "", keys);
    let issuer = Issuer::with_key_id("one");
    let metrics = Pooler::start(&(vault.table(json!({})) + &pool + AUDIT + &issuer.user(&[], ""))).get("/metrics").1;
    let served = metrics.lines().filter_map(|line| line.strip_prefix("# HELP leasepool_")?.split(' ').next());
    let cells = first_cells("docs/monitoring.md", "Metric");
    let listed = cells.iter().flat_map(|cell| code_in(cell)).map(|code| code.split('{').next().unwrap());
    assert_eq!(served.collect::<BTreeSet<_>>(), listed.collect());

    let page = read("docs/monitoring.md");
    for (name, labels) in metrics.lines().filter_map(|line| line.strip_prefix("leasepool_")?.split_once("{")) {
        for reason in labels.split("reason=\"").skip(1).filter(|_| name != "pinned_connections") {
            let (reason, row) =
                (reason.split('"').next().unwrap(), page.lines().find(|row| row.contains(&format!("`{name}{{"))));
            assert!(code_in(row.unwrap()).any(|code| code == reason), "{name} has the reason {reason}");
        }
    }
}

#[test]
fn every_config_in_the_docs_is_valid() {
    let (folder, mut count) = (folder(), 0);
    let authority = Authority::new();
    fs::copy(&authority.file, folder.path().join("clients.crt")).unwrap();
    authority.issue(folder.path(), "server", "localhost");
    fs::write(folder.path().join("keys.json"), Issuer::with_key_id("one").keys()).unwrap();
    ["web.password", "ldap.password"].iter().for_each(|name| fs::write(folder.path().join(name), "any").unwrap());
    for page in pages() {
        for block in read(&page).split("```toml\n").skip(1).map(|rest| rest.split("```").next().unwrap()) {
            // A partial config is either a pool's keys, or tables that need a pool added.
            let pool =
                if block.contains("[pools.") { "" } else { "[pools.orders]\nurl = 'postgres://app@db/orders'\n" };
            let path = folder.path().join(page.replace('/', "-") + ".toml");
            fs::write(&path, format!("{pool}{block}")).unwrap();
            run(binary().env("VAULT_TOKEN", "any").args(["check", "--config"]).arg(path));
            count += 1;
        }
    }
    assert!(count > 4);
}

#[test]
fn every_link_in_the_docs_resolves() {
    let anchor = |heading: &str| {
        heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-").replace(['`', '[', ']', '.', ','], "")
    };
    for page in pages() {
        let prose: String = read(&page).split("```").step_by(2).collect();
        for link in prose.split("](").skip(1).map(|rest| rest.split(')').next().unwrap()) {
            let (file, fragment) = link.split_once('#').unwrap_or((link, ""));
            let target =
                if file.is_empty() { project_file(&page) } else { project_file(&page).with_file_name("").join(file) };
            let has_fragment = || {
                fs::read_to_string(&target)
                    .unwrap()
                    .lines()
                    .any(|line| line.starts_with('#') && anchor(line) == fragment)
            };
            assert!(
                link.starts_with("https://") || target.exists() && (fragment.is_empty() || has_fragment()),
                "{page}: {link}"
            );
        }
    }
}
