//! The value types that several config tables share.

use std::{
    fmt::{self, Display},
    marker::PhantomData,
    net::IpAddr,
    ops::RangeInclusive,
    time::Duration,
};

use ipnet::IpNet;
use serde::{
    Deserialize, Deserializer,
    de::{
        Error, IntoDeserializer, MapAccess, SeqAccess, Visitor,
        value::{MapAccessDeserializer, SeqAccessDeserializer},
    },
};
use toml::Value;

use super::KeyError;
use crate::postgres::MAX_NAME_BYTES;

const LONGEST_SPAN: Duration = Duration::from_secs(366 * 24 * 3600);

#[derive(Debug, Clone, Copy)]
pub struct TimeSpan(pub Duration);

impl TimeSpan {
    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }

    /// Returns `None` for zero. Use it for keys where zero turns a feature off.
    pub fn unless_zero(self) -> Option<Duration> {
        Some(self.0).filter(|span| !span.is_zero())
    }

    pub fn not_zero(self, key: &str) -> Result<Duration, KeyError> {
        self.unless_zero().ok_or_else(|| KeyError::at(key, "must be longer than zero"))
    }
}

impl<'de> Deserialize<'de> for TimeSpan {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let span = match Value::deserialize(from)? {
            Value::String(text) => humantime::parse_duration(text.trim()).ok(),
            Value::Integer(0) => Some(Duration::ZERO),
            _ => None,
        };
        let expected = "expected a duration of at most a year, with its unit and in quotes: \"500ms\", \"5s\", \"10m\"";
        span.filter(|span| *span <= LONGEST_SPAN).map(Self).ok_or_else(|| D::Error::custom(expected))
    }
}

/// One string, or a list of them.
#[derive(Debug, Clone)]
pub struct Strings(pub Vec<String>);

impl Strings {
    pub fn as_networks(&self, key: &str) -> Result<Vec<IpNet>, KeyError> {
        let networks: Option<_> = self.0.iter().map(|text| network(text)).collect();
        networks.ok_or_else(|| KeyError::at(key, "expected addresses or networks, such as \"10.0.0.0/8\""))
    }
}

impl<'de> Deserialize<'de> for Strings {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let strings = match Value::deserialize(from)? {
            Value::String(one) => Some(vec![one]),
            Value::Array(many) => many.iter().map(|one| one.as_str().map(str::to_owned)).collect(),
            _ => None,
        };
        strings.map(Self).ok_or_else(|| D::Error::custom("expected a string, or a list of strings"))
    }
}

/// One table, or a list of them.
pub struct Tables<T>(pub Vec<T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Tables<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Either<T>(PhantomData<T>);
        impl<'de, T: Deserialize<'de>> Visitor<'de> for Either<T> {
            type Value = Vec<T>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a table, or a list of tables")
            }

            fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Vec<T>, A::Error> {
                T::deserialize(MapAccessDeserializer::new(table)).map(|one| vec![one])
            }

            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Vec<T>, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(list))
            }
        }
        from.deserialize_any(Either(PhantomData)).map(Self)
    }
}

pub fn network(text: &str) -> Option<IpNet> {
    text.trim().parse().ok().or_else(|| text.trim().parse::<IpAddr>().ok().map(IpNet::from))
}

pub fn in_range<T: PartialOrd + Display>(key: &str, value: T, range: RangeInclusive<T>) -> Result<T, KeyError> {
    if !range.contains(&value) {
        return Err(KeyError::at(key, format!("must be from {} to {}", range.start(), range.end())));
    }
    Ok(value)
}

/// Checks a path in Vault's API, and strips the outer slashes and the `v1/` that people paste along with it.
pub fn vault_path(key: &str, path: &str) -> Result<String, KeyError> {
    let path = path.trim().trim_matches('/');
    let path = path.strip_prefix("v1/").unwrap_or(path);
    if path.split('/').any(|part| matches!(part, "" | "." | "..")) || path.contains(char::is_control) {
        return Err(KeyError::at(key, "expected a path in Vault, such as \"database/creds/orders\""));
    }
    Ok(path.to_owned())
}

pub fn sql(key: &str, text: &str) -> Result<String, KeyError> {
    if text.trim().is_empty() || text.contains('\0') {
        return Err(KeyError::at(key, "expected SQL, with no NUL character"));
    }
    Ok(text.to_owned())
}

pub fn identifier(key: &str, name: &str) -> Result<String, KeyError> {
    if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains('\0') {
        return Err(KeyError::at(key, format!("must be a name of 1 to {MAX_NAME_BYTES} bytes")));
    }
    Ok(name.to_owned())
}

/// An enum value that may be written in upper or lower case.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Keyword<T>(pub T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Keyword<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        T::deserialize(String::deserialize(from)?.trim().to_lowercase().into_deserializer()).map(Self)
    }
}
