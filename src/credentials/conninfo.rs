//! The one normaliser: every source's answer becomes a [`Conninfo`] here.
//!
//! Errors never quote the input, since any part of a malformed string may be a password.

use std::{collections::BTreeMap, fmt, path::PathBuf, time::Duration};

use percent_encoding::percent_decode_str;
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Map, Value};

use super::unsupported;
use crate::text;

const DEFAULT_PORT: u16 = 5432;
const ENCODING_ADVICE: &str =
    "if a password or a name has `@`, `/` or `?`, percent-encode it: `@` is %40, `/` is %2F and `?` is %3F";
pub const LARGEST_POOL: usize = 10_000;

const KEYS: &[&str] = &[
    "host",
    "port",
    "dbname",
    "user",
    "password",
    "pool_size",
    "application_name",
    "options",
    "connect_timeout",
    "sslmode",
    "sslrootcert",
    "sslcert",
    "sslkey",
    "sslsni",
    "channel_binding",
    "target_session_attrs",
    "load_balance_hosts",
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "keepalives_count",
    "tcp_user_timeout",
];
const ALIASES: &[(&str, &str)] = &[("database", "dbname"), ("username", "user")];
/// Fields of a secret that hold a whole connection string.
const STRING_FIELDS: &[&str] = &["url", "dsn", "conninfo", "connection_string"];
pub const SSL_MODES: &[&str] = &["disable", "allow", "prefer", "require", "verify-ca", "verify-full"];
const CHOICES: &[(&str, &[&str])] = &[
    ("sslmode", SSL_MODES),
    ("channel_binding", &["disable", "prefer", "require"]),
    ("sslsni", &["0", "1"]),
    ("keepalives", &["0", "1"]),
    ("target_session_attrs", &["any", "read-write", "read-only", "primary", "standby", "prefer-standby"]),
    ("load_balance_hosts", &["disable", "random"]),
];
/// With the most that Linux takes.
const NUMBERS: &[(&str, u32, &str)] = &[
    ("connect_timeout", 65_535, "seconds"),
    ("keepalives_idle", 32_767, "seconds"),
    ("keepalives_interval", 32_767, "seconds"),
    ("keepalives_count", 127, "probes"),
    ("tcp_user_timeout", i32::MAX as u32, "milliseconds"),
];

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ConninfoError(String);

fn invalid<T>(why: impl Into<String>) -> Result<T, ConninfoError> {
    Err(ConninfoError(why.into()))
}

/// Where and how to log in, with libpq's keys and meanings.
#[derive(Clone, Default)]
pub struct Conninfo {
    fields: BTreeMap<&'static str, String>,
    password: Option<SecretString>,
    /// A secret that is laid over it gives only the user and the password.
    takes_only_login: bool,
}

impl Conninfo {
    /// Takes a URL, a `key=value` string or a JSON object.
    pub fn parse(text: &str) -> Result<Self, ConninfoError> {
        let text = text.trim();
        if text.starts_with('{') {
            return match serde_json::from_str(text) {
                Ok(fields) => Self::from_fields(&fields),
                Err(error) => invalid(format!("not a valid JSON object (line {})", error.line())),
            };
        }
        let mut info = Self::default();
        match text.strip_prefix("postgres://").or_else(|| text.strip_prefix("postgresql://")) {
            Some(rest) => info.read_url(rest)?,
            None => info.read_pairs(text)?,
        }
        Ok(info)
    }

    /// Takes a secret's fields. Unknown ones are ignored: secrets carry notes and rotation data too.
    pub fn from_fields(fields: &Map<String, Value>) -> Result<Self, ConninfoError> {
        let whole = STRING_FIELDS.iter().find_map(|name| fields.get(*name)?.as_str());
        let mut info = Self::default();
        for (name, value) in fields {
            let Some(key) = canonical(name) else { continue };
            let value = match value {
                Value::Null => continue,
                Value::String(text) => text.clone(),
                Value::Number(number) => number.to_string(),
                _ => return invalid(format!("`{key}` must be a string or a number")),
            };
            if info.get(key).is_some_and(|earlier| earlier != value) {
                return invalid(format!("`{key}` is given under two names, with different values"));
            }
            info.set(key, value)?;
        }
        Ok(whole.map(Self::parse).transpose()?.unwrap_or_default().overlaid_with(&info))
    }

    pub fn is_field(name: &str) -> bool {
        canonical(name).is_some() || STRING_FIELDS.contains(&name)
    }

    /// `secret` wins wherever it speaks. A user name and a password never come from different sides.
    pub fn overlaid_with(&self, secret: &Self) -> Self {
        let mut fields = self.fields.clone();
        fields.extend(secret.fields.clone().into_iter().filter(|(key, _)| *key == "user" || !self.takes_only_login));
        let same_user = secret.user().is_none_or(|user| self.user().is_none_or(|own| own == user));
        let password = secret.password.clone().or_else(|| self.password.clone().filter(|_| same_user));
        Self { fields, password, takes_only_login: false }
    }

    pub fn take_only_login(&mut self) {
        self.takes_only_login = true;
    }

    pub fn takes_only_login(&self) -> bool {
        self.takes_only_login
    }

    /// Those of the host, port and database that this gives and `merged` has otherwise.
    pub fn overridden_in(&self, merged: &Self) -> Vec<&'static str> {
        let differs = |key: &&str| self.get(key).is_some_and(|own| merged.get(key) != Some(own));
        ["host", "port", "dbname"].into_iter().filter(differs).collect()
    }

    /// Makes the paths of certificates and keys relative to `folder`.
    pub fn anchor_paths(&mut self, folder: &std::path::Path) {
        for key in ["sslrootcert", "sslcert", "sslkey"] {
            if let Some(path) = self.fields.get_mut(key).filter(|path| *path != "system") {
                *path = folder.join(&*path).to_string_lossy().into_owned();
            }
        }
    }

    /// Checks what only the whole can show, once nothing more will be overlaid.
    pub fn require_complete(&self) -> Result<(), ConninfoError> {
        if self.user().is_none() {
            return invalid("no user name is given");
        }
        let (hosts, ports) = (self.list("host").count(), self.list("port").count());
        if ports > 1 && ports != hosts {
            return invalid(format!("{ports} ports do not match {hosts} hosts"));
        }
        Ok(())
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.fields.get(key).map(String::as_str)
    }

    pub fn path(&self, key: &str) -> Option<PathBuf> {
        self.get(key).map(PathBuf::from)
    }

    pub fn user(&self) -> Option<&str> {
        self.get("user")
    }

    pub fn database(&self) -> Option<&str> {
        self.get("dbname")
    }

    pub fn password(&self) -> Option<&SecretString> {
        self.password.as_ref()
    }

    pub fn pool_size(&self) -> Option<usize> {
        self.get("pool_size")?.parse().ok()
    }

    pub fn number(&self, key: &str) -> Option<u32> {
        self.get(key)?.parse().ok()
    }

    pub fn connect_timeout(&self) -> Option<Duration> {
        self.number("connect_timeout").filter(|seconds| *seconds > 0).map(|seconds| Duration::from_secs(seconds.into()))
    }

    /// As `key=value` pairs, without the password or the `options`, in which a custom setting may hold a key.
    pub fn without_password(&self) -> String {
        let pair =
            |(key, value): (&&str, &String)| format!("{key}={}", if *key == "options" { "[redacted]" } else { value });
        self.fields.iter().map(pair).collect::<Vec<_>>().join(" ")
    }

    /// Hosts with their ports, in the order given. A host that starts with `/` is a socket directory.
    pub fn servers(&self) -> Vec<(&str, u16)> {
        let ports: Vec<u16> = self.list("port").map(|port| port.parse().unwrap_or(DEFAULT_PORT)).collect();
        let port = |index| ports.get(index).or(ports.first()).copied().unwrap_or(DEFAULT_PORT);
        self.list("host")
            .enumerate()
            .map(|(index, host)| (if host.is_empty() { "localhost" } else { host }, port(index)))
            .collect()
    }

    /// Whether connections opened with one are as good as those opened with the other.
    pub fn same_but_for_password(&self, other: &Self) -> bool {
        self.fields == other.fields
    }

    fn list(&self, key: &str) -> impl Iterator<Item = &str> {
        self.get(key).unwrap_or_default().split(',').map(str::trim)
    }

    fn set_named(&mut self, name: &str, value: String) -> Result<(), ConninfoError> {
        if let Some(verdict) = unsupported::judge(name, &value) {
            return verdict.or_else(invalid);
        }
        match (canonical(name), text::closest(name, KEYS.iter().copied())) {
            (Some(key), _) => self.set(key, value),
            (None, Some(key)) => invalid(format!("an option is unknown; did you mean `{key}`?")),
            (None, None) => invalid(format!("an option is unknown; the options are {}", KEYS.join(", "))),
        }
    }

    fn set(&mut self, key: &'static str, mut value: String) -> Result<(), ConninfoError> {
        if value.contains('\0') {
            return invalid(format!("`{key}` contains a NUL byte"));
        }
        if value.is_empty() {
            return Ok(());
        }
        if let Some((_, choices)) = CHOICES.iter().find(|(name, _)| *name == key)
            && !choices.contains(&value.as_str())
        {
            return invalid(format!("`{key}` must be one of {}", choices.join(", ")));
        }
        if let Some((_, most, unit)) = NUMBERS.iter().find(|(name, ..)| *name == key)
            && !value.parse::<u32>().is_ok_and(|number| number <= *most)
        {
            return invalid(format!("`{key}` must be a whole number of {unit}, up to {most}"));
        }
        match key {
            "password" => {
                self.password = Some(value.into());
                return Ok(());
            }
            "port" => value = normal_ports(&value)?,
            "pool_size" if !value.parse().is_ok_and(|size| (1..=LARGEST_POOL).contains(&size)) => {
                return invalid(format!("`pool_size` must be a whole number from 1 to {LARGEST_POOL}"));
            }
            _ => {}
        }
        self.fields.insert(key, value);
        Ok(())
    }

    /// `user:password@host:port,host:port/dbname?key=value`. No URL crate accepts the host list.
    fn read_url(&mut self, url: &str) -> Result<(), ConninfoError> {
        let authority = url.split('/').next().unwrap_or_default();
        let rest = match authority.rsplit_once('@') {
            Some((login, _)) => {
                let (user, password) = login.split_once(':').unwrap_or((login, ""));
                self.set("user", decode(user)?)?;
                self.set("password", decode(password)?)?;
                &url[login.len() + 1..]
            }
            None => url,
        };
        let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (servers, database) = place.split_once('/').unwrap_or((place, ""));
        if database.contains('@') {
            return invalid(format!("the URL has an `@` after a `/`; {ENCODING_ADVICE}"));
        }
        let (mut hosts, mut ports) = (Vec::new(), Vec::new());
        for server in servers.split(',') {
            let (host, port) = match server.strip_prefix('[').map(|inner| inner.split_once(']')) {
                Some(Some((host, port))) => (host, port.strip_prefix(':').unwrap_or(port)),
                Some(None) => return invalid("an IPv6 address lacks its closing `]`"),
                None => server.split_once(':').unwrap_or((server, "")),
            };
            hosts.push(decode(host)?);
            ports.push(port);
        }
        self.set("host", hosts.join(","))?;
        if ports.iter().any(|port| !port.is_empty()) {
            self.set("port", ports.join(",")).or_else(|error| invalid(format!("{error}; {ENCODING_ADVICE}")))?;
        }
        self.set("dbname", decode(database)?)?;
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let Some((name, value)) = pair.split_once('=') else {
                return invalid(format!("an option after `?` lacks its `=`; {ENCODING_ADVICE}"));
            };
            self.set_named(&decode(name)?, decode(value)?)?;
        }
        Ok(())
    }

    fn read_pairs(&mut self, mut rest: &str) -> Result<(), ConninfoError> {
        const FORMS: &str = "expected a postgres:// URL or key=value pairs (quote values with spaces: 'a b')";
        if rest.is_empty() {
            return invalid(format!("it is empty; {FORMS}"));
        }
        while !rest.is_empty() {
            let pair = rest.split_once('=').map(|(name, after)| (name.trim_end(), after.trim_start()));
            let Some((name, after)) = pair.filter(|(name, _)| !name.contains([' ', ':', '/'])) else {
                return invalid(FORMS);
            };
            let (value, after) = take_value(after)?;
            self.set_named(name, value)?;
            rest = after.trim_start();
        }
        Ok(())
    }
}

fn canonical(name: &str) -> Option<&'static str> {
    let alias = ALIASES.iter().find(|(alias, _)| *alias == name).map(|(_, key)| *key);
    alias.or_else(|| KEYS.iter().copied().find(|key| *key == name))
}

/// One port stands for all hosts, so equal ports collapse and every spelling compares equal.
fn normal_ports(list: &str) -> Result<String, ConninfoError> {
    let mut ports = Vec::new();
    for port in list.split(',').map(str::trim) {
        match port.parse::<u16>() {
            Ok(number) if number > 0 => ports.push(number.to_string()),
            _ if port.is_empty() => ports.push(DEFAULT_PORT.to_string()),
            _ => return invalid("`port` must be a number from 1 to 65535"),
        }
    }
    if ports.iter().all(|port| *port == ports[0]) {
        ports.truncate(1);
    }
    Ok(ports.join(","))
}

fn decode(part: &str) -> Result<String, ConninfoError> {
    let is_escape = |after: &str| after.get(..2).is_some_and(|hex| hex.bytes().all(|b| b.is_ascii_hexdigit()));
    match percent_decode_str(part).decode_utf8() {
        Ok(text) if part.split('%').skip(1).all(is_escape) => Ok(text.into_owned()),
        _ => invalid("the URL has a bad percent-escape; write a literal `%` as %25"),
    }
}

fn take_value(text: &str) -> Result<(String, &str), ConninfoError> {
    let quoted = text.strip_prefix('\'');
    let mut chars = quoted.unwrap_or(text).chars();
    let mut value = String::new();
    loop {
        match chars.next() {
            None if quoted.is_some() => return invalid("a quoted value lacks its closing quote"),
            None => break,
            Some('\\') => value.extend(chars.next()),
            Some('\'') if quoted.is_some() => break,
            Some(space) if space.is_whitespace() && quoted.is_none() => break,
            Some(other) => value.push(other),
        }
    }
    Ok((value, chars.as_str()))
}

impl PartialEq for Conninfo {
    fn eq(&self, other: &Self) -> bool {
        let [own, others] = [self, other].map(|info| info.password().map(ExposeSecret::expose_secret));
        self.same_but_for_password(other) && own == others && self.takes_only_login == other.takes_only_login
    }
}

impl fmt::Debug for Conninfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.without_password())
    }
}
