//! Who may log in: `auth_type` and `auth_file`.

use std::collections::BTreeMap;

use toml::Table;

use super::{
    ConfigError, Import,
    files::{self, Keys},
    listen::Listen,
    put,
};
use crate::text;

const AUTH_TYPES: [&str; 9] = ["md5", "scram-sha-256", "plain", "trust", "cert", "any", "hba", "pam", "ldap"];

/// The pools of each user.
pub type Grants = BTreeMap<String, Vec<String>>;

pub struct Users {
    passwords: BTreeMap<String, String>,
    /// Those who can log in, each with how.
    pub admitted: BTreeMap<String, Table>,
    /// Anyone could log in under any name.
    is_open: bool,
    /// There were rules that we cannot follow, so nobody is granted anything.
    is_locked: bool,
}

fn is_md5(password: &str) -> bool {
    password
        .strip_prefix("md5")
        .is_some_and(|hash| hash.len() == 32 && hash.bytes().all(|digit| digit.is_ascii_hexdigit()))
}

fn read_passwords(settings: &mut Keys, import: &mut Import) -> Result<BTreeMap<String, String>, ConfigError> {
    let Some(path) = settings.entry("auth_file").map(|entry| entry.path()) else { return Ok(BTreeMap::new()) };
    let text = text::read(&path)
        .inspect_err(|error| import.note(format!("auth_file: {error}; none of its users is carried over")));
    files::parse_auth_file(&path, &text.unwrap_or_default())
}

impl Users {
    pub fn read(settings: &mut Keys, listen: &mut Listen, import: &mut Import) -> Result<Self, ConfigError> {
        let (kind, passwords) =
            (settings.choice("auth_type", &AUTH_TYPES)?.unwrap_or("md5"), read_passwords(settings, import)?);
        let needs_certificate = listen.demands_certificates || kind == "cert";
        let is_open = kind == "any" && !needs_certificate;
        let lacks_authority = needs_certificate && !listen.has_client_ca;
        let notes = [
            (kind == "trust" || kind == "any" && !is_open, format!("auth_type = {kind}: leasepool has no such login, so each user must give its password from auth_file")),
            (kind == "hba", "auth_type = hba: auth_hba_file is not read, so no user is granted anything yet; give each its `pools`, `networks` and `admin`".into()),
            (matches!(kind, "pam" | "ldap"), format!("auth_type = {kind}: not supported, so no user is carried over; add [users.NAME] with a password or a certificate")),
            (is_open && !listen.is_local, "auth_type = any: anyone who reaches the port gets in, as before; add [users.NAME] and remove insecure_allow_anyone".into()),
            (lacks_authority, "client_tls_ca_file: clients need certificates and no authority is named, so no user is carried over; set it and import again".into()),
            (needs_certificate, "client certificates: each must bear its user's name, as its common name or a DNS or URI name".into()),
        ];
        notes.into_iter().filter(|(applies, _)| *applies).for_each(|(_, note)| import.note(note));
        if is_open && !listen.is_local {
            put(&mut listen.table, "insecure_allow_anyone", true);
        }
        let (mut admitted, most_clients) =
            (BTreeMap::new(), settings.number("max_user_client_connections")?.filter(|most| *most > 0));
        let carries_users = !(is_open || lacks_authority || matches!(kind, "pam" | "ldap"));
        for (name, password) in passwords.iter().filter(|_| carries_users) {
            let mut user = Table::new();
            match password {
                _ if kind == "cert" => {}
                _ if is_md5(password) || password.is_empty() => {
                    let what = if password.is_empty() { "an empty password" } else { "an MD5 hash" };
                    import.note(format!("user \"{name}\": {what} cannot be checked with SCRAM; add the user with its password, or a verifier from `leasepool hash-password`"));
                    continue;
                }
                _ => put(&mut user, "password", password.as_str()),
            }
            most_clients.into_iter().for_each(|most| put(&mut user, "max_clients", most));
            if needs_certificate {
                put(&mut user, "certificate", name.as_str());
            }
            admitted.insert(name.clone(), user);
        }
        let is_locked = kind == "hba";
        for (key, access) in [("stats_users", toml::Value::from("read-only")), ("admin_users", true.into())] {
            for name in settings.list(key) {
                match admitted.get_mut(&name).filter(|_| !is_locked) {
                    Some(user) => put(user, "admin", access.clone()),
                    None => import
                        .note(format!("{key}: \"{name}\" has no login yet; once it has, give it admin = {access}")),
                }
            }
        }
        Ok(Self { passwords, admitted, is_open, is_locked })
    }

    pub fn limit_clients(&mut self, name: &str, most: Option<u32>) {
        if let Some((user, most)) = self.admitted.get_mut(name).zip(most.filter(|most| *most > 0)) {
            put(user, "max_clients", most);
        }
    }

    /// What it can log in to PostgreSQL with, which a hash is no good for. The error says what it has instead.
    pub fn plain_password(&self, name: &str) -> Result<Option<&str>, &'static str> {
        match self.passwords.get(name).filter(|password| !password.is_empty()) {
            Some(password) if is_md5(password) => Err("an MD5 hash"),
            Some(password) if password.starts_with("SCRAM-SHA-256$") => Err("a SCRAM verifier"),
            password => Ok(password.map(String::as_str)),
        }
    }

    pub fn write(self, grants: &Grants, import: &mut Import) {
        let mut users = Table::new();
        for (name, mut user) in self.admitted {
            put(&mut user, "pools", grants.get(&name).filter(|_| !self.is_locked).cloned().unwrap_or_default());
            put(&mut users, &name, user);
        }
        if users.is_empty() && !self.is_open {
            import.note("users: there are none, which would let any local client in; [users.locked] prevents that, and can go once there is another");
            put(
                &mut users,
                "locked",
                Table::from_iter([
                    ("password".into(), "unused".into()),
                    ("networks".into(), toml::Value::Array(Vec::new())),
                ]),
            );
        }
        if !users.is_empty() {
            put(&mut import.config, "users", users);
        }
    }
}
