//! The values that a server announces with ParameterStatus.

use std::{collections::BTreeMap, sync::Arc};

use super::fingerprint;
use crate::postgres::{
    sql::{Dialect, Name},
    wire::{Violation, write},
};

/// This limit guards against a faulty server. PostgreSQL announces about 15 parameters.
const MAX_PARAMETERS: usize = 256;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Parameters {
    values: BTreeMap<Name, Box<[u8]>>,
    pub fingerprint: u128,
    pub dialect: Dialect,
    pub is_standby: bool,
    pub is_read_only_by_default: bool,
}

impl Parameters {
    pub fn get(&self, name: &[u8]) -> Option<&[u8]> {
        self.values.get(name).map(|value| &**value)
    }

    pub fn set(&mut self, name: &[u8], value: &[u8]) -> Result<(), Violation> {
        if self.values.len() >= MAX_PARAMETERS {
            return Err(Violation("the server announced too many parameters"));
        }
        self.values.insert(name.into(), value.into());
        self.fingerprint = fingerprint(self.values.iter().flat_map(|(name, value)| [&**name, &**value]));
        self.is_standby = self.get(b"in_hot_standby") == Some(b"on");
        self.is_read_only_by_default = self.get(b"default_transaction_read_only") == Some(b"on");
        let encoding = self.get(b"client_encoding").unwrap_or_default();
        let has_single_kana = matches!(encoding, b"SJIS" | b"SHIFT_JIS_2004");
        self.dialect = Dialect {
            backslash_escapes: self.get(b"standard_conforming_strings") == Some(b"off"),
            has_trail_bytes: has_single_kana || matches!(encoding, b"BIG5" | b"GBK" | b"GB18030" | b"UHC" | b"JOHAB"),
            has_single_kana,
            is_transcoded: self.get(b"server_encoding") != Some(encoding),
        };
        Ok(())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.values.iter().map(|(name, value)| (&**name, &**value))
    }

    pub fn changed_since<'a>(&'a self, before: &'a Self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        self.iter().filter(|(name, value)| before.get(name) != Some(value))
    }

    /// Returns a ParameterStatus for each value.
    pub fn announcement(&self) -> Arc<[u8]> {
        let mut out = Vec::new();
        self.announce(&Self::default(), &mut out);
        out.into()
    }

    /// Writes a ParameterStatus for each value that differs from `before`.
    pub fn announce(&self, before: &Self, out: &mut Vec<u8>) {
        self.changed_since(before).for_each(|(name, value)| write::parameter_status(out, name, value));
    }
}
