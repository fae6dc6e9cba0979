//! The ways of logging in, and the ordered rules that choose among them as pg_hba.conf does.

use std::collections::BTreeSet;

use ipnet::IpNet;

use super::{Challenge, Ldap, PasswordKind};
use crate::{net::Peer, text};

/// Stands for the client's user name in some of the config's values.
pub const USER: &str = "{user}";

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum AuthMethod {
    /// SCRAM, unless only an MD5 hash of the password is known.
    Password,
    #[serde(rename = "scram-sha-256")]
    Scram,
    /// MD5, unless only a SCRAM verifier is known.
    Md5,
    Ldap,
    /// A token in place of the password.
    Jwt,
    /// A token by OAUTHBEARER, in a protocol that has it.
    Oauth,
    Cert,
    Peer,
    Trust,
    Reject,
}

impl AuthMethod {
    pub fn takes_password(self) -> bool {
        matches!(self, Self::Password | Self::Scram | Self::Md5 | Self::Ldap) || self.takes_token()
    }

    pub fn takes_token(self) -> bool {
        matches!(self, Self::Jwt | Self::Oauth)
    }

    pub(super) fn challenge(self, known: PasswordKind) -> Challenge {
        match (self, known) {
            (Self::Ldap, _) => Challenge::Text,
            (Self::Jwt, _) => Challenge::Token,
            (Self::Oauth, _) => Challenge::Bearer,
            (Self::Password | Self::Md5, PasswordKind::Md5) | (Self::Md5, PasswordKind::Plain) => Challenge::Md5,
            _ => Challenge::Scram,
        }
    }
}

/// What is known of a client before it has proved anything.
pub struct Arrival<'a> {
    pub user: &'a str,
    pub database: &'a str,
    pub peer: Peer,
    pub has_tls: bool,
}

#[derive(Debug, Clone)]
pub struct Sources {
    pub unix: bool,
    pub networks: Vec<IpNet>,
}

/// A condition that is `None` holds for every client.
#[derive(Debug, Clone)]
pub struct AccessRule {
    pub users: Option<BTreeSet<String>>,
    /// Patterns, or [`USER`] for the database that is named after the user.
    pub databases: Option<Vec<String>>,
    pub from: Option<Sources>,
    pub tls: Option<bool>,
    /// `None` leaves it to the user.
    pub method: Option<AuthMethod>,
    /// The system users or common names that `peer` and `cert` accept, in place of the user's name.
    pub identities: Option<Vec<String>>,
    pub ldap: Option<Ldap>,
}

impl AccessRule {
    pub fn applies_to(&self, &Arrival { user, database, peer, has_tls }: &Arrival) -> bool {
        let is_database =
            |given: &String| if given == USER { database == user } else { text::matches(given, database) };
        let is_source =
            |from: &Sources| if let Peer::Unix { .. } = peer { from.unix } else { peer.is_within(&from.networks) };
        self.users.as_ref().is_none_or(|users| users.contains(user))
            && self.databases.as_ref().is_none_or(|databases| databases.iter().any(is_database))
            && self.from.as_ref().is_none_or(is_source)
            && self.tls.is_none_or(|wanted| wanted == has_tls)
    }
}
