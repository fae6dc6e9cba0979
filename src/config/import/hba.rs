//! Translates `auth_hba_file` and `auth_ident_file` into `[[access]]` rules.
//!
//! A line that PgBouncer skips is skipped here too. A line that leasepool cannot follow refuses the clients that it
//! applies to, so that no later line lets them in more easily.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    path::Path,
};

use ipnet::IpNet;
use toml::Table;

use super::{Import, Result, ini::IniKeys, ldap, put};
use crate::{frontend::USER, text};

/// One name in a field. A keyword in quotes is only a name.
#[derive(Default, Clone)]
pub struct Token {
    text: String,
    is_quoted: bool,
}

type Field = Vec<Token>;
/// For each map, the system users or common names of each user. `None` stands for all users.
type Maps = BTreeMap<String, BTreeMap<Option<String>, Vec<String>>>;

/// Why a line gives no rule.
enum Unusable {
    /// It can apply to no client.
    Never,
    /// PgBouncer does not know this either.
    Skipped(&'static str),
    /// It is not known which clients it applies to.
    Unreadable(String),
}

impl Token {
    fn is(&self, keyword: &str) -> bool {
        !self.is_quoted && self.text == keyword
    }
}

/// Splits a line at spaces, and each field at commas. Returns `None` if a quote is not closed.
pub fn split(line: &str) -> Option<Vec<Field>> {
    let (mut fields, mut token, mut is_in_list, mut is_in_quotes) = (Vec::<Field>::new(), None::<Token>, false, false);
    for each in line.chars().chain([' ']) {
        if each == '"' {
            is_in_quotes = !is_in_quotes;
            token.get_or_insert_default().is_quoted = true;
        } else if is_in_quotes || !(each.is_whitespace() || ",#".contains(each)) {
            token.get_or_insert_default().text.push(each);
        } else if let Some(token) = token.take() {
            match fields.last_mut().filter(|_| is_in_list) {
                Some(field) => field.push(token),
                None => fields.push(vec![token]),
            }
            is_in_list = false;
        }
        match each {
            ',' if !is_in_quotes => is_in_list = true,
            '#' if !is_in_quotes => break,
            _ => {}
        }
    }
    (!is_in_quotes).then_some(fields)
}

/// Reads fields of the form `name=value`.
pub fn options(fields: &[Field]) -> Option<ldap::Options> {
    let pair = |token: &Token| token.text.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned()));
    fields.iter().flatten().map(pair).collect()
}

/// Returns the fields of each line that has any, with its number.
fn read_lines(path: &Path) -> Result<Vec<(usize, Vec<Field>)>, String> {
    let (text, mut lines) = (text::read(path).map_err(|error| error.to_string())?, Vec::new());
    for (number, line) in (1..).zip(text.lines()) {
        let fields = split(line).ok_or(format!("{}:{number}: a quote is not closed", path.display()))?;
        lines.extend((!fields.is_empty()).then_some((number, fields)));
    }
    Ok(lines)
}

fn read_maps(path: &Path) -> Result<Maps, String> {
    let mut maps = Maps::new();
    for (number, fields) in read_lines(path)? {
        let [map, identity, user] = &fields.concat()[..] else {
            return Err(format!("{}:{number}: expected a map, a system user and a user", path.display()));
        };
        let user = Some(user.text.clone()).filter(|_| !user.is("all"));
        maps.entry(map.text.clone()).or_default().entry(user).or_default().push(identity.text.clone());
    }
    Ok(maps)
}

struct Translator<'a> {
    folder: &'a Path,
    maps: Maps,
    /// The users that exist, if none is looked up.
    only: Option<&'a BTreeSet<String>>,
    has_client_ca: bool,
    has_ldap: bool,
    rules: Vec<Table>,
}

/// There is always a rule, since with none every user would get in.
pub fn translate(
    settings: &mut IniKeys,
    only: Option<&BTreeSet<String>>,
    has_client_ca: bool,
    import: &mut Import,
) -> Result<Vec<Table>> {
    let maps = settings.entry("auth_ident_file").map(|entry| read_maps(&entry.path())).transpose();
    let maps = maps.inspect_err(|error| {
        import.note_unreadable(format!("auth_ident_file: {error}"), "lines with map= refuse their clients")
    });
    let path = settings.entry("auth_hba_file").map(|entry| entry.path());
    let lines = path.as_deref().ok_or("it is not set".to_owned()).and_then(read_lines);
    let lines = lines
        .inspect_err(|error| import.note_unreadable(format!("auth_hba_file: {error}"), "everyone is refused"))
        .unwrap_or_default();
    let has_ldap = lines.iter().any(|(_, fields)| fields.iter().skip(3).flatten().any(|token| token.is("ldap")));
    let (folder, maps) =
        (path.as_deref().and_then(Path::parent).unwrap_or(Path::new("")), maps.ok().flatten().unwrap_or_default());
    let mut translator = Translator { folder, maps, only, has_client_ca, has_ldap, rules: Vec::new() };
    for (number, fields) in lines {
        let prefix = format!("auth_hba_file, line {number}: ");
        match translator.add_line(&fields, &prefix, import) {
            Ok(()) | Err(Unusable::Never) => {}
            Err(Unusable::Skipped(what)) => {
                import.note(format!("{prefix}left out, since PgBouncer does not support {what} either"))
            }
            Err(Unusable::Unreadable(why)) => {
                import
                    .note(format!("{prefix}{why}; it and all later lines are left out, so their clients are refused"));
                break;
            }
        }
    }
    if translator.rules.is_empty() {
        translator.push(&Table::new(), None, "reject");
    }
    Ok(translator.rules)
}

impl Translator<'_> {
    fn add_line(&mut self, fields: &[Field], prefix: &str, import: &mut Import) -> Result<(), Unusable> {
        let malformed = || Unusable::Unreadable("it is not understood".into());
        let [kind, databases, users, rest @ ..] = fields else { return Err(malformed()) };
        if fields.concat().last().is_some_and(|last| !last.is_quoted && last.text.ends_with('\\')) {
            return Err(Unusable::Unreadable("it ends with a backslash, which does not join lines here".into()));
        }
        if kind[0].is_quoted {
            return Err(Unusable::Skipped("a type in quotes"));
        }
        let mut rule = Table::new();
        let rest = match &*kind[0].text {
            "local" => {
                put(&mut rule, "from", "unix");
                rest
            }
            kind @ ("host" | "hostssl" | "hostnossl") => {
                rule.extend((kind != "host").then(|| ("tls".to_owned(), (kind == "hostssl").into())));
                if rest.first().is_some_and(|address| address[0].is("all")) {
                    import
                        .note(format!("{prefix}the address `all` applies, although PgBouncer 1.18 skips such a line"));
                }
                let (networks, rest) = read_address(rest)?;
                put(&mut rule, "from", networks);
                rest
            }
            "hostgssenc" | "hostnogssenc" => return Err(Unusable::Skipped("GSSAPI")),
            _ => return Err(malformed()),
        };
        if let Some(databases) = self.names(databases)? {
            let listed = databases.iter().filter(|name| !name.is("replication"));
            let listed: Vec<_> = listed.map(|name| if name.is("sameuser") { USER } else { &name.text }).collect();
            put(&mut rule, "databases", Some(listed).filter(|listed| !listed.is_empty()).ok_or(Unusable::Never)?);
        }
        let users = self.names(users)?.map(|names| names.into_iter().map(|name| name.text).collect::<BTreeSet<_>>());
        let ([method], options) = (rest.first().map_or(&[][..], Vec::as_slice), rest.get(1..).and_then(options)) else {
            return Err(malformed());
        };
        if method.is_quoted {
            return Err(Unusable::Skipped("a method in quotes"));
        }
        if !self.add_method(&rule, users.as_ref(), &method.text, options.ok_or_else(malformed)?, import)? {
            import.note(format!("{prefix}its method or options cannot be carried over, so it refuses its clients"));
            self.push(&rule, users.as_ref(), "reject");
        }
        Ok(())
    }

    /// Returns `None` for `all`. `@file` stands for the names in that file.
    fn names(&self, field: &Field) -> Result<Option<Vec<Token>>, Unusable> {
        let mut names = Vec::new();
        for token in field {
            match token.text.strip_prefix('@').filter(|_| !token.is_quoted) {
                Some(file) => {
                    let lines = read_lines(&self.folder.join(file)).map_err(Unusable::Unreadable)?;
                    // PgBouncer reads one list from each line, and ignores what follows a space.
                    names.extend(lines.into_iter().flat_map(|(_, fields)| fields.into_iter().take(1)).flatten());
                }
                None => names.push(token.clone()),
            }
        }
        let is_group =
            |name: &Token| name.is("samerole") || name.is("samegroup") || !name.is_quoted && name.text.starts_with('+');
        if names.iter().any(is_group) {
            return Err(Unusable::Skipped("groups"));
        }
        if names
            .iter()
            .any(|name| name.text.contains('*') || name.text == USER || !name.is_quoted && name.text.starts_with('@'))
        {
            return Err(Unusable::Unreadable("a name has a `*`, or a file of names includes another".into()));
        }
        Ok((!names.iter().any(|name| name.is("all"))).then_some(names))
    }

    /// Returns false if the method cannot be carried over.
    fn add_method(
        &mut self,
        rule: &Table,
        users: Option<&BTreeSet<String>>,
        method: &str,
        mut options: ldap::Options,
        import: &mut Import,
    ) -> Result<bool, Unusable> {
        let map = options.remove("map");
        match method {
            "ident" | "gss" | "sspi" | "radius" | "bsd" => return Err(Unusable::Skipped("its method")),
            "ldap" => {
                let Some(ldap) = ldap::translate(options, import) else { return Ok(false) };
                self.push(&with(rule, "ldap", ldap), users, "ldap");
            }
            _ if !options.is_empty() || method == "cert" && !self.has_client_ca => return Ok(false),
            "peer" | "cert" if map.is_some() => {
                let mapped = map.and_then(|name| self.maps.get(&name)).cloned().unwrap_or_default();
                let of_all = mapped.get(&None).cloned().unwrap_or_default();
                for (user, own) in mapped.iter().filter_map(|(user, own)| Some((user.as_ref()?, own))) {
                    if users.is_none_or(|users| users.contains(user)) {
                        let identities = with(rule, "identities", [&own[..], &of_all].concat());
                        self.push_for_known(&identities, Some(&[user.clone()].into()), method);
                    }
                }
                self.push_for_known(&with(rule, "identities", of_all), users, method);
            }
            _ if map.is_some() => return Ok(false),
            "trust" | "peer" | "cert" => self.push_for_known(rule, users, method),
            "md5" | "password" => self.push(rule, users, "md5"),
            "scram-sha-256" | "reject" => self.push(rule, users, method),
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// A line for LDAP makes every name a user, and a method that takes no password must not let all those in.
    fn push_for_known(&mut self, rule: &Table, users: Option<&BTreeSet<String>>, method: &str) {
        let Some(only) = self.only.filter(|_| self.has_ldap) else { return self.push(rule, users, method) };
        self.push(rule, Some(&users.map_or_else(|| only.clone(), |users| users & only)), method);
        let mut rest = rule.clone();
        rest.remove("identities");
        self.push(&rest, users, "reject");
    }

    fn push(&mut self, rule: &Table, users: Option<&BTreeSet<String>>, method: &str) {
        let mut rule = with(rule, "auth", method);
        users.into_iter().for_each(|users| put(&mut rule, "users", Vec::from_iter(users.iter().cloned())));
        self.rules.push(rule);
    }
}

fn with(rule: &Table, key: &str, value: impl Into<toml::Value>) -> Table {
    let mut rule = rule.clone();
    put(&mut rule, key, value);
    rule
}

/// Reads `all`, a network, or an address and a mask. Returns the fields that follow too.
fn read_address(fields: &[Field]) -> Result<(Vec<String>, &[Field]), Unusable> {
    let text = |place: usize| fields.get(place).and_then(|field| field.first()).map_or("", |token| token.text.as_str());
    let with_mask = || IpNet::with_netmask(text(0).parse().ok()?, text(1).parse::<IpAddr>().ok()?).ok();
    match (text(0).parse::<IpNet>(), with_mask()) {
        _ if fields.first().is_some_and(|field| field[0].is_quoted) => Err(Unusable::Skipped("an address in quotes")),
        _ if text(0) == "all" => Ok((vec!["0.0.0.0/0".into(), "::/0".into()], &fields[1..])),
        (Ok(network), _) | (_, Some(network)) if network != network.trunc() => {
            Err(Unusable::Skipped("an address with bits beyond its mask"))
        }
        (Ok(network), _) => Ok((vec![network.to_string()], &fields[1..])),
        (_, Some(network)) => Ok((vec![network.to_string()], &fields[2..])),
        _ if !text(0).contains(['/', ':']) && text(0).contains(char::is_alphabetic) => {
            Err(Unusable::Skipped("host names"))
        }
        _ => Err(Unusable::Unreadable("its address is not understood".into())),
    }
}
