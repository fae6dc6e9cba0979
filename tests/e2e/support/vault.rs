//! A Vault dev server, set up from the files in `deploy/vault`.

use std::{
    fs::{self, File},
    path::Path,
};

use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    Process, folder, free_port, http, merged,
    mysql::Mysql,
    postgres::{Postgres, hosts},
    project_file, tool, wait_for,
};

pub const ROOT_TOKEN: &str = "root-t0ken";
pub const CREDS: &str = "database/creds/orders";

pub struct Vault {
    pub process: Process,
    pub address: String,
    pub folder: TempDir,
}

pub fn deployed(name: &str) -> String {
    fs::read_to_string(project_file(&format!("deploy/vault/{name}"))).unwrap()
}

impl Vault {
    /// The dynamic role `orders` has these TTLs, in seconds.
    pub fn start(postgres: &Postgres, ttl: u32, max_ttl: u32) -> Self {
        Self::start_with(postgres, ttl, max_ttl, "")
    }

    /// `config` is HCL, such as a second listener.
    pub fn start_with(postgres: &Postgres, ttl: u32, max_ttl: u32, config: &str) -> Self {
        let vault = Self::empty(config);
        vault.manage(&[postgres.port]);
        vault.set_role(json!({ "default_ttl": ttl, "max_ttl": max_ttl }));
        vault
    }

    /// Like [`start`](Self::start), with Vault's mysql plugin.
    pub fn for_mysql(server: &Mysql, ttl: u32, max_ttl: u32) -> Self {
        let (vault, url) =
            (Self::empty(""), format!("{{{{username}}}}:{{{{password}}}}@tcp(127.0.0.1:{})/", server.port));
        let connection = json!({ "plugin_name": "mysql-database-plugin", "allowed_roles": "*", "connection_url": url,
            "username": "vault", "password": "vault-pw" });
        vault.write("database/config/orders", connection);
        vault.set_role(
            json!({ "default_ttl": ttl, "max_ttl": max_ttl, "creation_statements": [deployed("mysql/creation.sql")],
            "revocation_statements": [deployed("mysql/revocation.sql")] }),
        );
        vault
    }

    fn empty(config: &str) -> Self {
        let (folder, port) = (folder(), free_port());
        fs::write(folder.path().join("extra.hcl"), config).unwrap();
        let log = File::create(folder.path().join("log")).unwrap();
        let mut command = tool("vault");
        command.args(["server", "-dev", "-dev-no-store-token", &format!("-dev-root-token-id={ROOT_TOKEN}")]);
        command
            .arg(format!("-dev-listen-address=127.0.0.1:{port}"))
            .arg("-config")
            .arg(folder.path().join("extra.hcl"));
        let process = Process::spawn(
            command.env("HOME", folder.path()).stdout(log.try_clone().unwrap()).stderr(log),
            Signal::KILL,
        );
        let vault = Self { process, address: format!("http://127.0.0.1:{port}"), folder };
        wait_for("Vault to start", || vault.log().contains("Root Token"));

        vault.write("sys/mounts/database", json!({ "type": "database" }));
        vault.write("sys/policies/acl/orders", json!({ "policy": deployed("policy.hcl") }));
        vault.write("sys/auth/approle", json!({ "type": "approle" }));
        vault
    }

    /// Makes Vault create users on whichever of these servers takes writes.
    pub fn manage(&self, ports: &[u16]) {
        let url = format!(
            "postgres://{{{{username}}}}:{{{{password}}}}@{}/orders?sslmode=disable&target_session_attrs=read-write",
            hosts(ports)
        );
        let connection = json!({ "plugin_name": "postgresql-database-plugin", "allowed_roles": "*", "connection_url": url,
            "username": "vault", "password": "vault-pw" });
        self.write("database/config/orders", connection);
    }

    fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }

    /// Writes the role `orders`: the deployed statements, and then `changes`.
    pub fn set_role(&self, changes: Value) {
        let role = json!({ "db_name": "orders", "creation_statements": [deployed("creation.sql")],
            "revocation_statements": [deployed("revocation.sql")] });
        self.write("database/roles/orders", merged(role, changes));
    }

    /// Makes revocation drop the role and leave its connections open, as Vault's default statements do.
    pub fn revoke_without_ending_backends(&self) {
        self.set_role(json!({ "revocation_statements": [r#"DROP ROLE IF EXISTS "{{name}}""#] }));
    }

    pub fn call(&self, method: &str, path: &str, token: &str, headers: &[(&str, &str)], body: Value) -> (u16, Value) {
        let mut request = ureq::http::Request::builder().method(method).uri(format!("{}/v1/{path}", self.address));
        for (name, value) in headers.iter().chain(&[("X-Vault-Token", token)]) {
            request = request.header(*name, *value);
        }
        let mut reply = http::agent().run(request.body(body.to_string()).unwrap()).unwrap();
        (reply.status().as_u16(), reply.body_mut().read_json().unwrap_or_default())
    }

    #[track_caller]
    pub fn as_root(&self, method: &str, path: &str, body: Value) -> Value {
        let (status, reply) = self.call(method, path, ROOT_TOKEN, &[], body);
        assert!(status < 300, "{method} {path}: {status} {reply}");
        reply
    }

    #[track_caller]
    pub fn write(&self, path: &str, body: Value) -> Value {
        self.as_root("POST", path, body)
    }

    /// Lets tokens with the `orders` policy read `paths` too.
    pub fn allow(&self, paths: &[&str]) {
        let extra: String =
            paths.iter().map(|path| format!("path \"{path}\" {{ capabilities = [\"read\"] }}\n")).collect();
        self.write("sys/policies/acl/orders", json!({ "policy": deployed("policy.hcl") + &extra }));
    }

    pub fn token(&self, options: Value) -> String {
        let reply = self.write("auth/token/create-orphan", merged(json!({ "policies": ["orders"] }), options));
        reply["auth"]["client_token"].as_str().unwrap().to_owned()
    }

    /// Creates the AppRole `orders`, and returns its role-id and a secret-id.
    pub fn app_role(&self, options: Value) -> (String, String) {
        self.write("auth/approle/role/orders", merged(json!({ "token_policies": "orders" }), options));
        let role_id = self.as_root("GET", "auth/approle/role/orders/role-id", json!({}));
        let secret_id = self.write("auth/approle/role/orders/secret-id", json!({}));
        (
            role_id["data"]["role_id"].as_str().unwrap().to_owned(),
            secret_id["data"]["secret_id"].as_str().unwrap().to_owned(),
        )
    }

    /// A `[vault]` table that logs in with an AppRole.
    pub fn table(&self, role_options: Value) -> String {
        let (role_id, secret_id) = self.app_role(role_options);
        self.table_with(&format!("method = 'approle', role_id = '{role_id}', secret_id = '{secret_id}'"))
    }

    pub fn table_with(&self, auth: &str) -> String {
        format!("[vault]\naddress = '{}'\nauth = {{ {auth} }}\n", self.address)
    }

    pub fn file(&self, name: &str) -> std::path::PathBuf {
        Path::join(self.folder.path(), name)
    }

    fn list(&self, path: &str) -> Vec<String> {
        let (_, reply) = self.call("GET", &format!("{path}?list=true"), ROOT_TOKEN, &[], json!({}));
        serde_json::from_value(reply["data"]["keys"].clone()).unwrap_or_default()
    }

    pub fn leases(&self) -> Vec<String> {
        self.list(&format!("sys/leases/lookup/{CREDS}"))
    }

    /// Counts the tokens other than the root token.
    pub fn token_count(&self) -> usize {
        self.list("auth/token/accessors").len() - 1
    }

    pub fn revoke_leases(&self) {
        self.write(&format!("sys/leases/revoke-prefix/{CREDS}"), json!({}));
    }

    pub fn seal(&self) {
        self.write("sys/seal", json!({}));
    }

    pub fn unseal(&self) {
        let log = self.log();
        self.write(
            "sys/unseal",
            json!({ "key": log.lines().find_map(|line| line.strip_prefix("Unseal Key: ")).unwrap() }),
        );
    }
}

/// A pool named `orders` on the dynamic role. `credentials` and `rest` add keys.
pub fn dynamic_pool(postgres: &Postgres, credentials: &str, rest: &str) -> String {
    format!(
        "[pools.orders]\nurl = 'postgres://127.0.0.1:{}/orders'\nrole = 'orders_owner'\n{rest}\n\
         [pools.orders.credentials]\nsource = 'vault'\npath = '{CREDS}'\n{credentials}\n",
        postgres.port
    )
}
