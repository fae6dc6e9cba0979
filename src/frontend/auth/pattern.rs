//! Patterns such as `system:serviceaccount:{team}:*`, which capture parts of a name and put them into a grant.

use std::{collections::BTreeMap, fmt};

/// The captured parts, by their names.
pub type Captures = BTreeMap<String, String>;

/// Literal text with holes in it. What fills a hole is always literal, even if it has a `*` or braces.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Pattern {
    start: String,
    /// Each hole and the text that follows it. A hole with no name is a `*`.
    holes: Vec<(Option<String>, String)>,
}

impl Pattern {
    pub fn literal(text: &str) -> Self {
        Self { start: text.to_owned(), holes: Vec::new() }
    }

    /// Only a word in braces is a name. Other braces are text, since some issuers put them around a UUID.
    pub fn parse(text: &str) -> Self {
        let is_word = |name: &str| {
            name.starts_with(|first: char| first.is_ascii_alphabetic())
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        };
        let (mut pattern, mut rest) = (Self::default(), text.chars());
        while let Some(next) = rest.next() {
            match (next, rest.as_str().split_once('}').filter(|(name, _)| is_word(name))) {
                ('*', _) => pattern.holes.push((None, String::new())),
                ('{', Some((name, after))) => {
                    pattern.holes.push((Some(name.to_owned()), String::new()));
                    rest = after.chars();
                }
                _ => pattern.end().push(next),
            }
        }
        pattern
    }

    fn end(&mut self) -> &mut String {
        self.holes.last_mut().map_or(&mut self.start, |(_, text)| text)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.holes.iter().filter_map(|(name, _)| name.as_deref())
    }

    /// Whether a capture touches another hole, so that nothing says where it ends.
    pub fn is_ambiguous(&self) -> bool {
        self.holes.windows(2).any(|pair| pair[0].1.is_empty() && pair.iter().any(|(name, _)| name.is_some()))
    }

    /// Makes each `*` stand for itself.
    pub fn with_literal_stars(&self) -> Self {
        self.fill(|name| name.is_none().then_some("*"))
    }

    fn fill<'v>(&self, value_of: impl Fn(Option<&str>) -> Option<&'v str>) -> Self {
        let mut filled = Self::literal(&self.start);
        for (name, text) in &self.holes {
            match value_of(name.as_deref()) {
                Some(value) => filled.end().extend([value, text]),
                None => filled.holes.push((name.clone(), text.clone())),
            }
        }
        filled
    }

    /// Matches all of `text`, and returns `known` with what has been captured.
    ///
    /// A name in `known` must have that value. Any other hole takes as little as it can, and a capture is never empty.
    pub fn capture(&self, text: &str, known: &Captures) -> Option<Captures> {
        let Self { start, holes } = self.fill(|name| known.get(name?).map(String::as_str));
        let (mut rest, mut captures) = (text.strip_prefix(&start)?, known.clone());
        for (place, (name, after)) in holes.iter().enumerate() {
            let part;
            (part, rest) =
                if place + 1 == holes.len() { (rest.strip_suffix(after)?, "") } else { rest.split_once(after)? };
            let mut conflicts =
                |name: &String| captures.insert(name.clone(), part.to_owned()).is_some_and(|old| old != part);
            if name.as_ref().is_some_and(|name| part.is_empty() || conflicts(name)) {
                return None;
            }
        }
        rest.is_empty().then_some(captures)
    }

    /// Whether `text` fits once `captures` are filled in. A name that was not captured fits nothing.
    pub fn matches(&self, text: &str, captures: &Captures) -> bool {
        self.names().all(|name| captures.contains_key(name)) && self.capture(text, captures).is_some()
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.start)?;
        self.holes.iter().try_for_each(|(name, text)| match name {
            Some(name) => write!(f, "{{{name}}}{text}"),
            None => write!(f, "*{text}"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text;

    fn captured(pattern: &str, text: &str) -> Option<String> {
        Some(Pattern::parse(pattern).capture(text, &Captures::new())?.into_values().collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn a_capture_takes_as_little_as_it_can_and_never_nothing() {
        for (pattern, text, expected) in [
            ("sa:{team}:*", "sa:shop:web", Some("shop")),
            ("sa:{team}:*", "sa:shop:web:admin", Some("shop")),
            ("sa:{team}:*", "sa::web", None),
            ("sa:{team}:*", "x:sa:shop:web", None),
            ("{a}/{b}.x", "1/2/3.x.x", Some("1 2/3.x")),
            ("{a}-{a}", "1-1", Some("1")),
            ("{a}-{a}", "1-2", None),
            ("{1f-2e}", "{1f-2e}", Some("")),
            ("{1f-2e}", "any", None),
        ] {
            assert_eq!(captured(pattern, text).as_deref(), expected, "{pattern} {text}");
        }
    }

    #[test]
    fn a_captured_value_is_only_ever_literal() {
        let (mut rng, grant) = (fastrand::Rng::with_seed(1), Pattern::parse("t_{team}"));
        let mut word = || (0..rng.usize(1..5)).map(|_| rng.choice(["a", "*", "{team}", "{b}", "_"]).unwrap()).collect();
        for _ in 0..5000 {
            let (team, other): (String, String) = (word(), word());
            let captures = Pattern::parse("sa:{team}:*").capture(&format!("sa:{team}:x"), &Captures::new()).unwrap();
            assert_eq!(grant.matches(&format!("t_{other}"), &captures), other == team, "{team} {other}");
            assert!(grant.matches(&format!("t_{team}"), &captures) && !grant.matches("t_a", &Captures::new()));
        }
    }

    #[test]
    fn stars_alone_mean_what_they_mean_in_any_grant() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..5000 {
            let [pattern, name] = ["ab*", "ab"].map(|letters| {
                (0..rng.usize(..6)).map(|_| char::from(rng.choice(letters.bytes()).unwrap())).collect::<String>()
            });
            assert_eq!(captured(&pattern, &name).is_some(), text::matches(&pattern, &name), "{pattern} {name}");
        }
    }
}
