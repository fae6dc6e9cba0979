//! The `ldap` table of a user or an access rule.

use std::path::{Path, PathBuf};

use ldap3::Scope;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use url::Url;

use super::{
    KeyError,
    values::{Keyword, Strings},
};
use crate::{
    frontend::{Ldap, LdapLogin, USER},
    net::tls::{self, Roots, Verify},
    text,
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, such as { url = \"ldaps://ldap.example\", base = \"dc=example\" }")]
pub struct LdapTable {
    url: Strings,
    base: Option<String>,
    filter: Option<String>,
    scope: Option<Keyword<SearchScope>>,
    bind_dn: Option<String>,
    bind_password: Option<SecretString>,
    bind_password_file: Option<PathBuf>,
    user_dn: Option<String>,
    ca_file: Option<PathBuf>,
    starttls: Option<bool>,
}

#[derive(Deserialize, Clone, Copy)]
#[serde(rename_all = "lowercase")]
enum SearchScope {
    Base,
    One,
    Sub,
}

impl LdapTable {
    pub(super) fn resolve(&self, folder: &Path) -> Result<Ldap, KeyError> {
        let is_server = |url: &Url| {
            let is_bare =
                url.path().len() <= 1 && url.query().is_none() && url.username().is_empty() && url.password().is_none();
            matches!(url.scheme(), "ldap" | "ldaps") && url.has_host() && is_bare
        };
        let servers: Option<Vec<_>> = self.url.0.iter().map(|text| Url::parse(text).ok().filter(is_server)).collect();
        let expected =
            || KeyError::at("url", "expected ldaps://HOST or ldap://HOST, with a port or without, and no more");
        let servers = servers.filter(|servers| !servers.is_empty()).ok_or_else(expected)?;
        let roots = self.ca_file.as_ref().map_or(Roots::System, |path| Roots::File(folder.join(path)));
        let verify = Verify::ChainAndName(roots, None);
        if self.ca_file.is_some() {
            tls::client_config(&verify, None).map_err(|error| KeyError::at("ca_file", error))?;
        }
        Ok(Ldap::new(servers, self.starttls.unwrap_or(true), verify, self.login(folder)?))
    }

    fn login(&self, folder: &Path) -> Result<LdapLogin, KeyError> {
        let with_user = |key, text: &str| match text.contains(USER) {
            true => Ok(text.to_owned()),
            false => Err(KeyError::at(key, format!("must have {USER} where the user's name goes"))),
        };
        let base = match (&self.base, &self.user_dn) {
            (Some(base), None) => base.clone(),
            (None, Some(name)) if self.filter.is_none() && self.bind_dn.is_none() => {
                return with_user("user_dn", name).map(LdapLogin::Direct);
            }
            _ => {
                return Err(KeyError::here(
                    "give `base` to search for the user, or only `user_dn` to bind without a search",
                ));
            }
        };
        let filter = with_user("filter", self.filter.as_deref().unwrap_or("(uid={user})"))?;
        if ldap3::parse_filter(filter.replace(USER, "x")).is_err() {
            return Err(KeyError::at("filter", "expected an LDAP filter, such as \"(uid={user})\""));
        }
        let read =
            |path| text::read(&folder.join(path)).map_err(|error| KeyError::at("bind_password_file", error.kind()));
        let in_file = self.bind_password_file.as_ref().map(read).transpose()?.map(SecretString::from);
        let bind = match (&self.bind_dn, &self.bind_password, &in_file) {
            (None, None, None) => None,
            (Some(name), Some(password), None) | (Some(name), None, Some(password))
                if !password.expose_secret().is_empty() =>
            {
                Some((name.clone(), password.clone()))
            }
            _ => {
                return Err(KeyError::at(
                    "bind_dn",
                    "goes with one of bind_password and bind_password_file, which must not be empty",
                ));
            }
        };
        let scope =
            self.scope.map_or(Scope::Subtree, |given| [Scope::Base, Scope::OneLevel, Scope::Subtree][given.0 as usize]);
        Ok(LdapLogin::Search { base, scope, filter, bind })
    }
}
