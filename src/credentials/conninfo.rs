//! Connection strings. A URL, `key=value` pairs and a secret's fields all become a [`Conninfo`] here.
//!
//! The keys `host`, `port`, `dbname`, `user`, `password` and `pool_size` mean the same for every database. Each
//! protocol lists its other keys in a [`Syntax`].
//!
//! Errors never quote the input, since any part of a malformed string may be a password.

use std::{
    collections::BTreeMap,
    fmt,
    path::{Path, PathBuf},
};

use percent_encoding::percent_decode_str;
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Map, Value};

use super::{ClientSecret, ScramKeys};
use crate::text;

pub const MAX_POOL_SIZE: usize = 10_000;
const ENCODING_ADVICE: &str =
    "if a password or a name has `@`, `/` or `?`, percent-encode it: `@` is %40, `/` is %2F and `?` is %3F";
const COMMON_KEYS: [&str; 6] = ["host", "port", "dbname", "user", "password", "pool_size"];
/// These keys choose among several hosts.
const OF_SEARCH: [&str; 2] = ["target_session_attrs", "load_balance_hosts"];
const ALIASES: &[(&str, &str)] = &[("database", "dbname"), ("username", "user")];
/// Fields of a secret that hold a whole connection string.
const STRING_FIELDS: &[&str] = &["url", "dsn", "conninfo", "connection_string"];

/// How the connection strings of one protocol are spelled.
pub struct Syntax {
    /// What a URL may start with, such as `mysql://`. Errors name the first.
    pub schemes: &'static [&'static str],
    pub default_port: u16,
    /// The protocol's keys, besides the common ones.
    pub options: &'static [(&'static str, OptionKind)],
    /// Decides about a key and value that the database's own client takes and leasepool does not. It returns `Ok`
    /// to ignore the key, an error to refuse it, and `None` for any other key.
    pub unsupported: fn(&str, &str) -> Option<Result<(), String>>,
}

/// The values that an option takes.
#[derive(Clone, Copy)]
pub enum OptionKind {
    Text,
    /// Text that may hold a secret, and so is never shown.
    Sensitive,
    /// A path, or else one of these words.
    Path(&'static [&'static str]),
    Choice(&'static [&'static str]),
    /// One of these upper-case words, in either case.
    Keyword(&'static [&'static str]),
    /// A whole number up to this maximum, in this unit.
    Number(u32, &'static str),
}

impl Syntax {
    /// The common keys alone, for tests that need no protocol.
    #[cfg(test)]
    pub const PLAIN: &Self = &Self { schemes: &["db://"], default_port: 1, options: &[], unsupported: |_, _| None };

    pub fn has_scheme_of(&self, url: &str) -> bool {
        self.schemes.iter().any(|scheme| url.trim_start().starts_with(scheme))
    }

    /// Whether a secret's field of this name is read.
    pub fn has_field(&self, name: &str) -> bool {
        self.canonical(name).is_some() || STRING_FIELDS.contains(&name)
    }

    fn keys(&self) -> impl Iterator<Item = &'static str> {
        COMMON_KEYS.into_iter().chain(self.options.iter().map(|(key, _)| *key))
    }

    fn canonical(&self, name: &str) -> Option<&'static str> {
        let alias = ALIASES.iter().find(|(alias, _)| *alias == name).map(|(_, key)| *key);
        alias.or_else(|| self.keys().find(|key| *key == name || key.replace('-', "_") == name))
    }

    fn kind_of(&self, key: &str) -> OptionKind {
        self.options.iter().find(|(name, _)| *name == key).map_or(OptionKind::Text, |(_, kind)| *kind)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ConninfoError(String);

fn invalid<T>(why: impl Into<String>) -> Result<T, ConninfoError> {
    Err(ConninfoError(why.into()))
}

/// Where and how to log in to a database server.
#[derive(Clone)]
pub struct Conninfo {
    syntax: &'static Syntax,
    fields: BTreeMap<&'static str, String>,
    password: Option<SecretString>,
    scram_keys: Option<Box<ScramKeys>>,
    /// Whether a secret supplies only the user and the password, and not the host or any other key.
    takes_only_login: bool,
}

impl Conninfo {
    pub fn empty(syntax: &'static Syntax) -> Self {
        Self { syntax, fields: BTreeMap::new(), password: None, scram_keys: None, takes_only_login: false }
    }

    pub(super) fn of_login(syntax: &'static Syntax, user: Option<&str>, secret: Option<ClientSecret>) -> Self {
        let mut info = Self::empty(syntax);
        info.fields.extend(user.map(|user| ("user", user.to_owned())));
        match secret {
            Some(ClientSecret::Password(password)) => info.password = Some(password),
            Some(ClientSecret::Scram(keys)) => info.scram_keys = Some(Box::new(keys)),
            None => {}
        }
        info
    }

    /// Reads what a command has printed: a connection string, or else one line that is the password.
    pub(super) fn from_output(syntax: &'static Syntax, output: &str) -> Result<Self, ConninfoError> {
        let text = text::trim_file_text(output).trim();
        let starts_with_key = text.split_once('=').is_some_and(|(name, _)| syntax.canonical(name.trim_end()).is_some());
        if text.is_empty() || text.starts_with('{') || syntax.has_scheme_of(text) || starts_with_key {
            return Self::parse(syntax, text);
        }
        if text.contains(char::is_control) {
            return invalid("expected a password on one line, or a connection string");
        }
        Ok(Self::of_login(syntax, None, Some(ClientSecret::Password(text.into()))))
    }

    /// Reads a URL, a `key=value` string or a JSON object.
    pub fn parse(syntax: &'static Syntax, text: &str) -> Result<Self, ConninfoError> {
        let text = text.trim();
        if text.starts_with('{') {
            return match serde_json::from_str(text) {
                Ok(fields) => Self::from_fields(syntax, &fields),
                Err(error) => invalid(format!("not a valid JSON object (line {})", error.line())),
            };
        }
        let mut info = Self::empty(syntax);
        match syntax.schemes.iter().find_map(|scheme| text.strip_prefix(scheme)) {
            Some(rest) => info.read_url(rest)?,
            None => info.read_pairs(text)?,
        }
        Ok(info)
    }

    /// Takes a secret's fields. Unknown ones are ignored: secrets carry notes and rotation data too.
    pub fn from_fields(syntax: &'static Syntax, fields: &Map<String, Value>) -> Result<Self, ConninfoError> {
        let whole = STRING_FIELDS.iter().find_map(|name| fields.get(*name)?.as_str());
        let mut info = Self::empty(syntax);
        for (name, value) in fields {
            let Some(key) = syntax.canonical(name) else { continue };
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
        Ok(whole.map_or(Ok(Self::empty(syntax)), |text| Self::parse(syntax, text))?.overlaid_with(&info))
    }

    pub fn syntax(&self) -> &'static Syntax {
        self.syntax
    }

    /// Merges in a secret, whose keys win. One side's user is never paired with the other side's password.
    pub fn overlaid_with(&self, secret: &Self) -> Self {
        let mut fields = self.fields.clone();
        fields.extend(secret.fields.clone().into_iter().filter(|(key, _)| *key == "user" || !self.takes_only_login));
        let same_user = secret.user().is_none_or(|user| self.user().is_none_or(|own| own == user));
        let password = secret.password.clone().or_else(|| self.password.clone().filter(|_| same_user));
        Self { syntax: self.syntax, fields, password, scram_keys: secret.scram_keys.clone(), takes_only_login: false }
    }

    /// Makes [`overlaid_with`](Self::overlaid_with) take only the user and the password from a secret.
    pub fn take_only_login(&mut self) {
        self.takes_only_login = true;
    }

    pub fn takes_only_login(&self) -> bool {
        self.takes_only_login
    }

    /// Whether it accepts only a server that takes writes.
    pub fn wants_primary(&self) -> bool {
        matches!(self.get("target_session_attrs"), Some("read-write" | "primary"))
    }

    /// Takes the keys that it lacks from `base`, other than those that choose a server or a login.
    pub fn inherit_from(&mut self, base: &Self) {
        let is_own = |key| ["host", "port", "socket", "user", "pool_size"].contains(key) || OF_SEARCH.contains(key);
        for (key, value) in base.fields.iter().filter(|(key, _)| !is_own(key)) {
            self.fields.entry(key).or_insert_with(|| value.clone());
        }
    }

    /// Returns a copy for each of its hosts, which names no other.
    pub fn for_each_server(&self) -> Vec<Self> {
        let only = |(host, port): (&str, u16)| {
            let mut info = self.clone();
            info.fields.retain(|key, _| !OF_SEARCH.contains(key));
            info.fields.extend([("host", host.to_owned()), ("port", port.to_string())]);
            info
        };
        self.servers().into_iter().map(only).collect()
    }

    /// Returns which of this URL's host, port and database have another value in `merged`.
    pub fn overridden_in(&self, merged: &Self) -> Vec<&'static str> {
        let differs = |key: &&str| self.get(key).is_some_and(|own| merged.get(key) != Some(own));
        ["host", "port", "dbname"].into_iter().filter(differs).collect()
    }

    /// Makes relative paths, such as those of certificates, start at `folder`.
    pub fn anchor_paths(&mut self, folder: &Path) {
        for (key, value) in &mut self.fields {
            if matches!(self.syntax.kind_of(key), OptionKind::Path(words) if !words.contains(&value.as_str())) {
                *value = folder.join(&*value).to_string_lossy().into_owned();
            }
        }
    }

    /// Lists each key but the password, with its value to change.
    pub fn values_mut(&mut self) -> impl Iterator<Item = (&'static str, &mut String)> {
        self.fields.iter_mut().map(|(key, value)| (*key, value))
    }

    /// Checks that nothing is missing. Call it after the secret has been merged in.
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

    pub fn scram_keys(&self) -> Option<ScramKeys> {
        self.scram_keys.as_deref().copied()
    }

    pub fn pool_size(&self) -> Option<usize> {
        self.get("pool_size")?.parse().ok()
    }

    pub fn number(&self, key: &str) -> Option<u32> {
        self.get(key)?.parse().ok()
    }

    /// Returns the `key=value` pairs, without the password or any other value that may hold a secret.
    pub fn redacted(&self) -> String {
        let pair = |(key, value): (&&str, &String)| match self.syntax.kind_of(key) {
            OptionKind::Sensitive => format!("{key}=[redacted]"),
            _ => format!("{key}={value}"),
        };
        self.fields.iter().map(pair).collect::<Vec<_>>().join(" ")
    }

    /// Returns the hosts with their ports, in the order given. A host that starts with `/` is a socket directory.
    pub fn servers(&self) -> Vec<(&str, u16)> {
        let default_port = self.syntax.default_port;
        let ports: Vec<u16> = self.list("port").map(|port| port.parse().unwrap_or(default_port)).collect();
        let port = |index| ports.get(index).or(ports.first()).copied().unwrap_or(default_port);
        self.list("host")
            .enumerate()
            .map(|(index, host)| (if host.is_empty() { "localhost" } else { host }, port(index)))
            .collect()
    }

    /// Whether only the password differs, in which case open connections need not be replaced.
    pub fn same_but_for_password(&self, other: &Self) -> bool {
        self.fields == other.fields
    }

    fn list(&self, key: &str) -> impl Iterator<Item = &str> {
        self.get(key).unwrap_or_default().split(',').map(str::trim)
    }

    fn set_named(&mut self, name: &str, value: String) -> Result<(), ConninfoError> {
        let syntax = self.syntax;
        if let Some(decision) = (syntax.unsupported)(name, &value) {
            return decision.or_else(invalid);
        }
        match (syntax.canonical(name), text::closest(name, syntax.keys())) {
            (Some(key), _) => self.set(key, value),
            (None, Some(key)) => invalid(format!("an option is unknown; did you mean `{key}`?")),
            (None, None) => invalid(format!(
                "an option is unknown; the options are {}",
                syntax.keys().collect::<Vec<_>>().join(", ")
            )),
        }
    }

    fn set(&mut self, key: &'static str, value: String) -> Result<(), ConninfoError> {
        if value.contains('\0') {
            return invalid(format!("`{key}` contains a NUL byte"));
        }
        if value.is_empty() {
            return Ok(());
        }
        let kind = self.syntax.kind_of(key);
        let value = if matches!(kind, OptionKind::Keyword(_)) { value.to_ascii_uppercase() } else { value };
        match kind {
            OptionKind::Choice(choices) | OptionKind::Keyword(choices) if !choices.contains(&value.as_str()) => {
                return invalid(format!("`{key}` must be one of {}", choices.join(", ")));
            }
            OptionKind::Number(max, unit) if !value.parse::<u32>().is_ok_and(|number| number <= max) => {
                return invalid(format!("`{key}` must be a whole number of {unit}, up to {max}"));
            }
            _ if key == "pool_size" && !value.parse().is_ok_and(|size| (1..=MAX_POOL_SIZE).contains(&size)) => {
                return invalid(format!("`pool_size` must be a whole number from 1 to {MAX_POOL_SIZE}"));
            }
            _ if key == "password" => self.password = Some(value.into()),
            _ if key == "port" => drop(self.fields.insert(key, normalise_ports(&value, self.syntax.default_port)?)),
            _ => drop(self.fields.insert(key, value)),
        }
        Ok(())
    }

    /// Reads `user:password@host:port,host:port/dbname?key=value`. No URL crate accepts the host list.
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
        let (location, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (servers, database) = location.split_once('/').unwrap_or((location, ""));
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
        let scheme = self.syntax.schemes.first().unwrap_or(&"");
        let forms = format!("expected a {scheme} URL or key=value pairs (quote values with spaces: 'a b')");
        if rest.is_empty() {
            return invalid(format!("it is empty; {forms}"));
        }
        while !rest.is_empty() {
            let pair = rest.split_once('=').map(|(name, after)| (name.trim_end(), after.trim_start()));
            let Some((name, after)) = pair.filter(|(name, _)| !name.contains([' ', ':', '/'])) else {
                return invalid(forms);
            };
            let (value, after) = take_value(after)?;
            self.set_named(name, value)?;
            rest = after.trim_start();
        }
        Ok(())
    }
}

/// Normalises a list of ports, so that every spelling compares equal. Equal ports collapse into one, which stands
/// for all hosts.
fn normalise_ports(list: &str, default_port: u16) -> Result<String, ConninfoError> {
    let mut ports = Vec::new();
    for port in list.split(',').map(str::trim) {
        match port.parse::<u16>() {
            Ok(number) if number > 0 => ports.push(number.to_string()),
            _ if port.is_empty() => ports.push(default_port.to_string()),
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

/// Splits off one value, which may be quoted and may have backslash escapes. Returns it with the rest of the text.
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
        self.same_but_for_password(other)
            && own == others
            && (self.scram_keys(), self.takes_only_login) == (other.scram_keys(), other.takes_only_login)
    }
}

impl fmt::Debug for Conninfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.redacted())
    }
}
