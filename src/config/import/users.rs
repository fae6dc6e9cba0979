//! Translates `auth_type`, `auth_file` and PgBouncer's `[users]` into `[users]`.

use std::collections::{BTreeMap, BTreeSet};

use toml::{Table, Value};

use super::{
    Import, Result, defaults, hba,
    ini::{self, IniKeys},
    ldap,
    listen::ImportedListener,
    lookups::ImportedLookups,
    put,
};
use crate::{
    frontend::{ANY_USER, Password},
    postgres::MAX_NAME_BYTES,
    text,
};

const AUTH_TYPES: [&str; 9] = ["md5", "scram-sha-256", "plain", "trust", "cert", "any", "hba", "pam", "ldap"];
const EVERYWHERE: [&str; 2] = ["0.0.0.0/0", "::/0"];

pub struct ImportedUsers {
    auth_type: &'static str,
    /// Every user in `auth_file`, with its password or hash.
    passwords: BTreeMap<String, String>,
    /// What `[users]` says about the pools that log in as each user.
    pub own_settings: BTreeMap<String, Table>,
    max_clients: BTreeMap<String, u32>,
    /// PgBouncer let anyone log in under any name.
    pub allows_anyone: bool,
    /// leasepool cannot check what PgBouncer did, so nobody may log in.
    is_locked: bool,
    has_client_ca: bool,
}

fn read_passwords(settings: &mut IniKeys, import: &mut Import) -> Result<BTreeMap<String, String>> {
    let Some(path) = settings.entry("auth_file").map(|entry| entry.path()) else { return Ok(BTreeMap::new()) };
    let text = text::read(&path).inspect_err(|error| {
        import.note_unreadable(format!("auth_file: {error}"), "none of its users is carried over")
    });
    let mut passwords = ini::parse_auth_file(import.auth_file.insert(path), &text.unwrap_or_default())?;
    let count = passwords.len();
    passwords.retain(|name, _| is_usable(name));
    if passwords.len() < count {
        import.note(format!("auth_file: users whose names are empty, `*` or over {MAX_NAME_BYTES} bytes are left out"));
    }
    Ok(passwords)
}

fn is_usable(name: &str) -> bool {
    name != ANY_USER && (1..=MAX_NAME_BYTES).contains(&name.len())
}

impl ImportedUsers {
    pub fn read(
        settings: &mut IniKeys,
        entries: IniKeys,
        listen: &mut ImportedListener,
        import: &mut Import,
    ) -> Result<Self> {
        let auth_type = settings.choice("auth_type", &AUTH_TYPES)?.unwrap_or("md5");
        let lacks_ca = (listen.requires_certificates || auth_type == "cert") && !listen.has_client_ca;
        let allows_anyone = auth_type == "any" && !lacks_ca;
        let notes = [
            (
                auth_type == "pam",
                "auth_type = pam: not supported, so no user is carried over; use LDAP, auth_query or passwords",
            ),
            (auth_type == "plain", "auth_type = plain: clients are asked for MD5 or SCRAM instead"),
            (
                allows_anyone && !listen.is_local,
                "auth_type = any: anyone who reaches the port gets in, as before; add [users.NAME] and remove insecure_allow_anyone",
            ),
            (
                lacks_ca,
                "client_tls_ca_file: clients need certificates and no authority is named, so no user is carried over; set it and import again",
            ),
        ];
        notes.into_iter().filter(|(applies, _)| *applies).for_each(|(_, note)| import.note(note));
        if allows_anyone && !listen.is_local {
            put(&mut listen.table, "insecure_allow_anyone", true);
        }
        let (mut own_settings, mut max_clients) = (BTreeMap::new(), BTreeMap::new());
        for (name, entry) in entries.0 {
            let mut keys = entry.pairs()?;
            let mut own = defaults::read_sizing(&mut keys, "pool_size")?;
            own.extend(defaults::read_user_limits(&mut keys)?);
            max_clients.extend(keys.number("max_user_client_connections")?.map(|most| (name.clone(), most)));
            import.note_unused(&format!("user \"{name}\": "), keys);
            own_settings.extend((!own.is_empty()).then_some((name, own)));
        }
        let (passwords, is_locked) = (read_passwords(settings, import)?, lacks_ca || auth_type == "pam");
        Ok(Self {
            auth_type,
            passwords,
            own_settings,
            max_clients,
            allows_anyone,
            is_locked,
            has_client_ca: listen.has_client_ca,
        })
    }

    /// Whether a user must be in `auth_file` or be found by `auth_query`.
    pub fn uses_auth_file(&self) -> bool {
        !(self.allows_anyone || self.is_locked || self.auth_type == "ldap")
    }

    /// Returns the password or MD5 hash with which PgBouncer logs in to the server as this user.
    pub fn password_for_server(&self, name: &str, prefix: &str, import: &mut Import) -> Option<String> {
        let password = self.passwords.get(name)?;
        if let Ok(Password::Stored(_)) = Password::parse(password) {
            import.note(format!("{prefix}the password of \"{name}\" is a SCRAM verifier, which cannot log in to PostgreSQL; if the server asks for one, add it to `url`, or use `credentials`"));
            return None;
        }
        Some(password.clone()).filter(|password| !password.is_empty())
    }

    /// Returns the keys that say how a user logs in. With no `password`, it is looked up or has none.
    fn method(&self, password: Option<&Password>, is_looked_up: bool) -> Table {
        let (mut user, is_known) = (Table::new(), password.is_some() || is_looked_up);
        let method = match self.auth_type {
            "trust" => {
                put(&mut user, "networks", EVERYWHERE.to_vec());
                "trust"
            }
            "cert" => "cert",
            _ if !is_known => "reject",
            "md5" | "plain" => "md5",
            "scram-sha-256" if is_looked_up || matches!(password, Some(Password::Md5(_))) => "scram-sha-256",
            _ => return user,
        };
        put(&mut user, "auth", method);
        user
    }

    fn listed_users(&self, import: &mut Import) -> BTreeMap<String, Table> {
        let mut users = BTreeMap::new();
        for (name, text) in self.passwords.iter().filter(|_| self.uses_auth_file()) {
            let password = Password::parse(text);
            let mut user = self.method(password.as_ref().ok(), false);
            match password {
                Ok(_) => put(&mut user, "password", text.as_str()),
                Err(problem) if !text.is_empty() => {
                    import.note(format!("user \"{name}\": its password is left out: {problem}"))
                }
                Err(_) => {}
            }
            put(&mut user, "pools", vec!["*"]);
            users.insert(name.clone(), user);
        }
        users
    }

    /// Returns the table for a user that is not in `auth_file`, if such a user can log in.
    fn unlisted_user(
        &self,
        lookups: &ImportedLookups,
        ldap: Option<&Table>,
        has_ldap_rule: bool,
        is_admin: bool,
    ) -> Option<Table> {
        let query = lookups.auth_query(is_admin);
        let mut user = match ldap {
            Some(ldap) => Table::from_iter([("ldap".to_owned(), ldap.clone().into())]),
            None => (query.is_some() || has_ldap_rule).then(|| self.method(None, query.is_some()))?,
        };
        put(&mut user, "pools", if query.is_some() { lookups.grants.clone() } else { vec!["*".to_owned()] });
        user.extend(query.map(|query| ("auth_query".to_owned(), query)));
        Some(user)
    }

    /// Adds `[users]` and `[[access]]` to the config.
    pub fn write(&self, settings: &mut IniKeys, lookups: &ImportedLookups, import: &mut Import) -> Result<()> {
        let mut users = self.listed_users(import);
        let ldap = (self.auth_type == "ldap" && !self.is_locked).then(|| ldap::of_settings(settings, import)).flatten();
        let mut rules = Vec::new();
        if self.auth_type == "hba" && !self.is_locked {
            // With nothing to look a name up in, only the listed users may get in without a password.
            let only: Option<BTreeSet<_>> =
                lookups.auth_query(false).is_none().then(|| users.keys().cloned().collect());
            rules = hba::translate(settings, only.as_ref(), self.has_client_ca, import)?;
        }
        let has_ldap_rule = rules.iter().any(|rule| rule.contains_key("ldap"));
        let unlisted = |is_admin| self.unlisted_user(lookups, ldap.as_ref(), has_ldap_rule, is_admin);
        for (key, access) in [("stats_users", Value::from("read-only")), ("admin_users", true.into())] {
            for name in settings.list(key).into_iter().filter(|name| is_usable(name)) {
                let may_be_unlisted = lookups.serves_console() || ldap.is_some() || has_ldap_rule;
                match users.remove(&name).or_else(|| unlisted(true).filter(|_| may_be_unlisted)) {
                    Some(mut user) => {
                        put(&mut user, "admin", access.clone());
                        users.insert(name, user);
                    }
                    None => import
                        .note(format!("{key}: \"{name}\" has no login yet; once it has, give it admin = {access}")),
                }
            }
        }
        for name in self.max_clients.keys().map(String::as_str).filter(|name| is_usable(name)).chain([ANY_USER]) {
            users.extend(
                (!users.contains_key(name)).then(|| unlisted(false)).flatten().map(|user| (name.to_owned(), user)),
            );
        }
        let max_clients = settings.number("max_user_client_connections")?;
        for (name, user) in &mut users {
            let limit = self.max_clients.get(name).copied().or(max_clients).filter(|most| *most > 0);
            limit.into_iter().for_each(|most| put(user, "max_clients", most));
            // PgBouncer long had no replication, and its HBA files grant that apart.
            put(user, "replication", false);
        }
        if users.is_empty() && !self.allows_anyone {
            import.note("users: there are none, which would let any local client in; [users.locked] prevents that, and can go once there is another");
            users.insert("locked".to_owned(), Table::from_iter([("auth".to_owned(), "reject".into())]));
        }
        import.config.extend((!users.is_empty()).then(|| ("users".to_owned(), users.into())));
        import.config.extend((!rules.is_empty()).then(|| ("access".to_owned(), rules.into())));
        Ok(())
    }
}
