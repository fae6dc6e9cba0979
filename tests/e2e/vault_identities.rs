//! A login to Vault for each team.

use serde_json::json;

use crate::support::{
    audit::{AUDIT, fields},
    gateway::Gateway,
    pooler::{Pooler, check},
    postgres::Postgres,
    vault::{Vault, deployed, dynamic_pool},
    wait_for,
};

/// Gives the team a dynamic role, and an AppRole that may read only that. Returns the `auth` of its login.
fn add_team(vault: &Vault, team: &str) -> String {
    let role = json!({ "db_name": "orders", "creation_statements": [deployed("creation.sql")],
        "revocation_statements": [deployed("revocation.sql")] });
    vault.write(&format!("database/roles/{team}"), role);
    vault.write(
        &format!("sys/policies/acl/{team}"),
        json!({ "policy": deployed("policy.hcl").replace("orders", team) }),
    );
    let path = format!("auth/approle/role/{team}");
    vault.write(&path, json!({ "token_policies": team }));
    vault.write(&format!("{path}/role-id"), json!({ "role_id": team }));
    let secret = &vault.write(&format!("{path}/secret-id"), json!({}))["data"]["secret_id"];
    format!("auth = {{ method = 'approle', role_id = '{team}', secret_id = {secret} }}\n")
}

#[test]
fn each_team_reads_with_its_own_login_and_a_reload_replaces_one() {
    let postgres = Postgres::start();
    let vault = Vault::start(&postgres, 600, 600);
    let (gateway, [shop, bank]) = (Gateway::to(&vault), ["shop", "bank"].map(|team| add_team(&vault, team)));
    // [vault] has no login, and only says where the server is.
    let config = |vaults: &str| {
        format!(
            "{}{vaults}{AUDIT}[pools.'*']\nurl = 'postgres://127.0.0.1:{}/orders'\nrole = 'orders_owner'\n\
             credentials = {{ source = 'vault', path = 'database/creds/{{database}}', vault = '{{database}}' }}\n",
            gateway.route(&format!("[vault]\naddress = '{}'\n", vault.address)),
            postgres.port
        )
    };
    let first =
        config(&format!("[vaults.shop]\nnamespace = 'retail'\n{shop}[vaults.bank]\n{bank}[vaults.orders]\n{shop}"));
    let mut pooler = Pooler::start(&(vault.table(json!({})) + &dynamic_pool(&postgres, "", "")));
    pooler.reload(&first);
    let [mut of_shop, mut of_bank] = ["shop", "bank"].map(|team| pooler.connect(team));
    let users = [of_shop.value("SELECT session_user"), of_bank.value("SELECT session_user")];
    assert!(users[0].starts_with("v-approle-shop") && users[1].starts_with("v-approle-bank"), "{users:?}");
    assert!(pooler.try_connect("orders", &[]).unwrap_err().field('M').contains("permission denied"));
    assert_eq!(pooler.try_connect("nobody", &[]).unwrap_err().field('C'), "3D000");
    let namespace = |team: &str| {
        gateway.requests(&format!("database/creds/{team}"))[0].header("x-vault-namespace").map(str::to_owned)
    };
    assert_eq!([namespace("shop"), namespace("bank")], [Some("retail".to_owned()), None]);
    assert_eq!(fields(&pooler.audited("lease_issued", 2), "pool vault"), ["shop shop", "bank bank"]);
    assert_eq!(pooler.metric("vault_requests_total", &["bank", "read", "ok"]), 1.0);
    let report = String::from_utf8(check(&first, &["--connect", "--database", "bank"]).stdout).unwrap();
    assert!(report.contains("ok    Vault login shop") && report.contains("user v-approle-bank"), "{report}");

    // A login that does not work leaves the pool on its old one.
    pooler.reload(&first.replace("role_id = 'bank'", "role_id = 'wrong'"));
    assert_eq!((pooler.logged("reload failed").len(), &of_bank.value("SELECT session_user")), (1, &users[1]));
    pooler.reload(&config(&format!(
        "[vaults.shop]\nnamespace = 'retail'\n{shop}[vaults.bank]\n{}",
        add_team(&vault, "bank")
    )));
    wait_for("a lease of the new login", || of_bank.value("SELECT session_user") != users[1]);
    assert_eq!(of_shop.value("SELECT session_user"), users[0]);
    wait_for("the tokens that are no longer needed to be revoked", || vault.token_count() == 2);

    drop((of_shop, of_bank));
    assert!(pooler.stop().success());
    assert_eq!((vault.token_count(), postgres.dynamic_users().len()), (0, 0));
}

#[test]
fn a_named_login_never_falls_back_on_the_processs_token() {
    let pool =
        "[pools.a]\nurl = 'postgres://db/a'\ncredentials = { source = 'vault', path = 'a/b', vault = 'billing' }\n";
    for (vaults, words) in [
        ("[vault]\nauth.token = 'main'\n[vaults.billing]\n", "vaults.billing.auth: needs a login of its own"),
        (
            "[vaults.biling]\nauth.token = 'own'\n",
            "pools.a.credentials.vault: names no [vaults.NAME] table; did you mean `biling`?",
        ),
    ] {
        let error = String::from_utf8(check(&format!("{pool}{vaults}"), &[]).stderr).unwrap();
        assert!(error.contains(words), "{error}");
    }
}
