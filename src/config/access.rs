//! The `[[access]]` rules.

use serde::Deserialize;

use super::{
    Environment, KeyError, UserConfig,
    ldap::LdapTable,
    values::{Keyword, Strings, network},
};
use crate::frontend::{AccessRule, AuthMethod, Sources};

pub const NEEDS_CLIENT_CA: &str = "needs `client_ca` in [listen.tls], to say who signs clients' certificates";

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a table, written as [[access]]")]
pub struct AccessTable {
    users: Option<Strings>,
    databases: Option<Strings>,
    from: Option<Strings>,
    tls: Option<bool>,
    auth: Option<Keyword<AuthMethod>>,
    identities: Option<Strings>,
    ldap: Option<LdapTable>,
}

pub(super) fn resolve_all(
    tables: Vec<AccessTable>,
    users: &[UserConfig],
    has_client_ca: bool,
    environment: &Environment,
) -> Result<Vec<AccessRule>, KeyError> {
    if users.is_empty() && !tables.is_empty() {
        return Err(KeyError::here("rules apply to users, and there is none; add [users.NAME] or [users.\"*\"]"));
    }
    let resolve = |(place, table): (usize, AccessTable)| {
        table.resolve(has_client_ca, environment).map_err(KeyError::within(&place.to_string()))
    };
    (1..).zip(tables).map(resolve).collect()
}

impl AccessTable {
    fn resolve(self, has_client_ca: bool, environment: &Environment) -> Result<AccessRule, KeyError> {
        let method = self.auth.map(|word| word.0).or(self.ldap.as_ref().map(|_| AuthMethod::Ldap));
        let is = |wanted| method == Some(wanted);
        let has_star = self.users.iter().flat_map(|names| &names.0).any(|name| name.contains('*'));
        let problems = [
            (is(AuthMethod::Trust) && self.from.is_none(), "auth", "trust needs `from`, to say who is trusted"),
            (is(AuthMethod::Cert) && !has_client_ca, "auth", NEEDS_CLIENT_CA),
            (is(AuthMethod::Ldap) != self.ldap.is_some(), "auth", "auth = \"ldap\" and an `ldap` table go together"),
            (
                self.identities.is_some() && !is(AuthMethod::Peer) && !is(AuthMethod::Cert),
                "identities",
                "is only for peer and cert",
            ),
            (has_star, "users", "takes names and no patterns; leave it out for all users"),
        ];
        if let Some((_, key, problem)) = problems.into_iter().find(|(is_so, ..)| *is_so) {
            return Err(KeyError::at(key, problem));
        }
        Ok(AccessRule {
            users: self.users.map(|names| names.0.into_iter().collect()),
            databases: self.databases.map(|names| names.0),
            from: self.from.map(sources).transpose()?,
            tls: self.tls,
            method,
            identities: self.identities.map(|names| names.0),
            ldap: self
                .ldap
                .map(|table| table.resolve(environment.folder))
                .transpose()
                .map_err(KeyError::within("ldap"))?,
        })
    }
}

fn sources(given: Strings) -> Result<Sources, KeyError> {
    let (unix, networks): (Vec<_>, Vec<_>) = given.0.iter().partition(|text| text.trim().eq_ignore_ascii_case("unix"));
    let networks: Option<_> = networks.into_iter().map(|text| network(text)).collect();
    let expected = || KeyError::at("from", "expected \"unix\", addresses or networks, such as \"10.0.0.0/8\"");
    Ok(Sources { unix: !unix.is_empty(), networks: networks.ok_or_else(expected)? })
}
