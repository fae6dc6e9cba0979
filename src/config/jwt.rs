//! The `jwt` table of a user.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use serde::Deserialize;
use toml::{Table, Value};
use url::Url;

use super::{
    KeyError,
    values::{Strings, TimeSpan},
};
use crate::{
    frontend::{
        Condition, Pattern,
        jwt::{JwtRules, KeyLocation, KeySource, is_safe_url},
    },
    net::tls::{self, Roots, Verify},
    text,
};

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a table, such as { issuer = \"https://login.example\", audience = \"leasepool\" }"
)]
pub struct JwtTable {
    issuer: String,
    audience: Strings,
    #[serde(default)]
    claims: Table,
    jwks_file: Option<PathBuf>,
    jwks_url: Option<String>,
    ca_file: Option<PathBuf>,
    bearer_file: Option<PathBuf>,
    refresh: Option<TimeSpan>,
    disconnect_on_expiry: Option<bool>,
    scope: Option<String>,
}

impl JwtTable {
    pub(super) fn resolve(self, folder: &Path) -> Result<JwtRules, KeyError> {
        let is_blank = |text: &String| text.is_empty() || text.trim() != text;
        for (key, values) in [("issuer", std::slice::from_ref(&self.issuer)), ("audience", &self.audience.0)] {
            if values.is_empty() || values.iter().any(is_blank) {
                return Err(KeyError::at(key, "must be exactly what the tokens have, with no spaces around it"));
            }
        }
        let (keys, mut conditions) = (self.key_source(folder)?, Vec::new());
        add_conditions("", &self.claims, &mut conditions).map_err(KeyError::within("claims"))?;
        let mut rules = JwtRules::new(self.issuer, self.audience.0, conditions, keys);
        rules.disconnect_on_expiry = self.disconnect_on_expiry.unwrap_or(false);
        rules.scope = self.scope.unwrap_or_default();
        Ok(rules)
    }

    fn key_source(&self, folder: &Path) -> Result<KeySource, KeyError> {
        let safe_url = |key, text: &str, hint: &str| {
            let expected = format!("expected an https:// URL with no user or password, or http:// on loopback{hint}");
            Url::parse(text.trim()).ok().filter(is_safe_url).ok_or_else(|| KeyError::at(key, expected))
        };
        let (location, default_refresh) = match (&self.jwks_file, &self.jwks_url) {
            (Some(_), Some(_)) => return Err(KeyError::here("give either jwks_file or jwks_url, not both")),
            (Some(_), None) if self.ca_file.is_some() || self.bearer_file.is_some() => {
                return Err(KeyError::at("jwks_file", "needs no ca_file or bearer_file; remove those"));
            }
            (Some(path), None) => (KeyLocation::File(folder.join(path)), 2),
            (None, Some(url)) => (KeyLocation::Url(safe_url("jwks_url", url, "")?), 300),
            (None, None) => {
                safe_url("issuer", &self.issuer, "; for another issuer, give jwks_file or jwks_url")?;
                (KeyLocation::Issuer(self.issuer.clone()), 300)
            }
        };
        let refresh = self.refresh.unwrap_or(TimeSpan::seconds(default_refresh)).0;
        if refresh < Duration::from_secs(1) {
            return Err(KeyError::at("refresh", "must be at least a second"));
        }
        let [ca_file, bearer_file] = [&self.ca_file, &self.bearer_file].map(|path| Some(folder.join(path.as_ref()?)));
        if let Some(path) = &ca_file {
            let verify = Verify::Chain(Roots::File(path.clone()));
            tls::client_config(&verify, None).map_err(|error| KeyError::at("ca_file", error))?;
        }
        // The path is not quoted, since it may be the token itself.
        let unreadable = |error: std::io::Error| format!("cannot read that file: {}", error.kind());
        bearer_file
            .as_deref()
            .map(text::read)
            .transpose()
            .map_err(|error| KeyError::at("bearer_file", unreadable(error)))?;
        let source = KeySource { location, ca_file, bearer_file, refresh };
        if self.jwks_file.is_some() && source.read_file().map_err(|error| KeyError::at("jwks_file", error))?.is_empty()
        {
            return Err(KeyError::at(
                "jwks_file",
                "has no public key for signatures: RSA of 2048 bits or more, P-256, P-384 or Ed25519",
            ));
        }
        Ok(source)
    }
}

/// A table within `claims` stands for an object within the token. `parent` is that object's JSON pointer.
fn add_conditions(parent: &str, claims: &Table, conditions: &mut Vec<Condition>) -> Result<(), KeyError> {
    let pattern = |value: &Value| match value {
        Value::String(text) => claim_pattern(text),
        Value::Integer(_) | Value::Boolean(_) => Ok(Pattern::literal(&value.to_string())),
        _ => Err("expected a pattern, a list of patterns, or a table of further claims"),
    };
    for (name, value) in claims {
        let key = format!("{parent}/{}", name.replace('~', "~0").replace('/', "~1"));
        let any_of = match value {
            Value::Table(inner) if !inner.is_empty() => {
                add_conditions(&key, inner, conditions).map_err(KeyError::within(name))?;
                continue;
            }
            Value::Array(values) if !values.is_empty() => values.iter().map(pattern).collect(),
            one => pattern(one).map(|pattern| vec![pattern]),
        };
        conditions.push(Condition { key, any_of: any_of.map_err(|problem| KeyError::at(name, problem))? });
    }
    Ok(())
}

pub(super) fn claim_pattern(text: &str) -> Result<Pattern, &'static str> {
    Some(Pattern::parse(text))
        .filter(|pattern| !pattern.is_ambiguous())
        .ok_or("nothing says where a capture ends; put some text between it and the next capture or `*`")
}
