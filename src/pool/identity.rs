//! Who a client is, and where it came from.

use std::{net::SocketAddr, time::SystemTime};

use crate::net::Peer;

#[derive(Debug)]
pub struct ClientIdentity {
    pub peer: Peer,
    pub local: Option<SocketAddr>,
    pub user: Box<str>,
    pub tls: Option<Box<str>>,
    pub is_replication: bool,
    /// This is `None` unless the client has shown a token or a certificate.
    pub evidence: Option<Box<Evidence>>,
}

/// What a client's token and certificate say about it. It never holds the token itself.
#[derive(Debug, Clone, Default)]
pub struct Evidence {
    pub subject: Option<Box<str>>,
    /// The name that its user's `certificate` has matched, or else the certificate's first.
    pub certificate: Option<Box<str>>,
    pub expires_at: Option<SystemTime>,
    /// Each is a key and its values. They are kept so that a reload can judge the client by new patterns.
    pub facts: Vec<(Box<str>, Vec<Box<str>>)>,
    /// Tells apart the workloads that log in under one user's name. It is zero if that name says it all.
    pub workload: u64,
}

impl Evidence {
    pub fn values_of(&self, key: &str) -> &[Box<str>] {
        self.facts.iter().find(|(own, _)| **own == *key).map_or(&[], |(_, values)| values)
    }
}

impl ClientIdentity {
    pub fn workload(&self) -> u64 {
        self.evidence.as_ref().map_or(0, |evidence| evidence.workload)
    }

    pub fn subject(&self) -> Option<&str> {
        self.evidence.as_ref()?.subject.as_deref()
    }

    pub fn certificate(&self) -> Option<&str> {
        self.evidence.as_ref()?.certificate.as_deref()
    }

    /// Returns a name that two clients share only if one may end the other's work. It is the same in every process.
    pub fn owner(&self) -> String {
        match self.workload() {
            0 => self.user.to_string(),
            workload => format!("{}\0{workload}", self.user),
        }
    }
}
