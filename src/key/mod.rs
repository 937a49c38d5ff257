//! The names of an operation: its key, its scope and its namespace.

mod header;

use std::{fmt, str::FromStr, sync::Arc};

pub(crate) use self::header::{key_from_header, key_to_header};

/// The longest key or scope, in characters.
const MAX_CHARS: usize = 255;

/// The longest namespace, which keeps a whole [`RecordId`] within a PostgreSQL index entry.
const MAX_NAMESPACE_CHARS: usize = 64;

/// Joins the parts of a [`RecordId`]. No part holds a control character, so none can spell it.
const SEPARATOR: char = '\u{1f}';

/// Which of an operation's names something is said about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Namespace,
    Scope,
    Caller,
    Key,
}

impl Part {
    /// Checks `text` against the rules that all names share.
    pub(crate) fn check(self, text: &str) -> Result<(), InvalidName> {
        // Nearly every name is this plain, which can be checked many bytes at a time.
        let is_plain = text.bytes().fold(true, |plain, byte| plain & byte.is_ascii_graphic());
        let problem = if is_plain && (1..=self.max_chars()).contains(&text.len()) {
            return Ok(());
        } else if text.is_empty() {
            Problem::Empty
        } else if text.len() > self.max_chars() && text.chars().nth(self.max_chars()).is_some() {
            Problem::TooLong(self.max_chars())
        } else if text.trim_start().is_empty() {
            Problem::Blank
        } else if text.chars().any(char::is_control) {
            Problem::ControlCharacter
        } else {
            return Ok(());
        };
        Err(self.invalid(problem))
    }

    pub(crate) fn invalid(self, problem: Problem) -> InvalidName {
        InvalidName { part: self, problem }
    }

    fn max_chars(self) -> usize {
        match self {
            Self::Namespace => MAX_NAMESPACE_CHARS,
            Self::Scope | Self::Caller | Self::Key => MAX_CHARS,
        }
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Namespace => "namespace",
            Self::Scope => "scope",
            Self::Caller => "caller",
            Self::Key => "idempotency key",
        })
    }
}

/// A key, scope or namespace that cannot be used. The message names the cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the {part} {problem}")]
pub struct InvalidName {
    pub(crate) part: Part,
    problem: Problem,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Problem {
    #[error("is absent")]
    Absent,
    #[error("is empty")]
    Empty,
    #[error("is blank")]
    Blank,
    #[error("is longer than {0} characters")]
    TooLong(usize),
    #[error("holds a control character")]
    ControlCharacter,
    #[error("is not valid UTF-8")]
    NotUtf8,
    #[error("is not a string, nor an integer in plain digits")]
    NotAString,
    #[error("is given more than once")]
    Repeated,
    #[error("is given twice, with different values")]
    Ambiguous,
    #[error(r#"starts with a quote but is not one quoted string, with only \" and \\ escaped"#)]
    BadQuoting,
}

/// The name of one operation in a store: a namespace, a scope and a key.
///
/// The empty namespace is the default one, and the empty scope is that of a single-tenant
/// application. No request can spell either.
///
/// ```
/// use tower_idempotency::store::RecordId;
///
/// let id = RecordId::new("staging", "acme", "order-17")?;
/// assert_eq!(id.scope(), "acme");
/// assert_eq!(id.as_str().parse::<RecordId>()?, id);
/// # Ok::<(), tower_idempotency::InvalidName>(())
/// ```
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RecordId(Arc<str>);

impl RecordId {
    /// Checks and joins the three names.
    ///
    /// # Errors
    ///
    /// If the key is empty, or a name is blank, too long or holds a control character.
    pub fn new(namespace: &str, scope: &str, key: &str) -> Result<Self, InvalidName> {
        let mut text = Self::prefix(namespace, Some(scope), key.len())?;
        Part::Key.check(key)?;
        text.push_str(key);
        Ok(Self(text.into()))
    }

    /// What every id in a namespace, or in one of its scopes, starts with.
    pub(crate) fn prefix(
        namespace: &str,
        scope: Option<&str>,
        spare_capacity: usize,
    ) -> Result<String, InvalidName> {
        let mut text =
            String::with_capacity(namespace.len() + scope.map_or(0, str::len) + 2 + spare_capacity);
        for (part, name) in [(Part::Namespace, Some(namespace)), (Part::Scope, scope)] {
            let Some(name) = name else { break };
            if !name.is_empty() {
                part.check(name)?;
            }
            text.push_str(name);
            text.push(SEPARATOR);
        }
        Ok(text)
    }

    /// The namespace; empty unless one was set.
    pub fn namespace(&self) -> &str {
        self.part(0)
    }

    /// The scope; empty in a single-tenant application.
    pub fn scope(&self) -> &str {
        self.part(1)
    }

    /// The idempotency key.
    pub fn key(&self) -> &str {
        self.part(2)
    }

    /// The storage key: the three names joined by U+001F, at most 2,298 bytes and never with a NUL.
    /// [`str::parse`] reads it back.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn part(&self, index: usize) -> &str {
        self.0.split(SEPARATOR).nth(index).unwrap_or_default()
    }
}

impl FromStr for RecordId {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let mut parts = text.splitn(3, SEPARATOR);
        let mut next = || parts.next().unwrap_or_default();
        Self::new(next(), next(), next())
    }
}

impl fmt::Debug for RecordId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecordId")
            .field("namespace", &self.namespace())
            .field("scope", &self.scope())
            .field("key", &self.key())
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn problem(key: &str) -> Option<Problem> {
        Part::Key.check(key).err().map(|error| error.problem)
    }

    #[test]
    fn a_key_is_measured_in_characters() {
        assert_eq!(problem(&"é".repeat(255)), None);
        assert_eq!(problem(&"é".repeat(256)), Some(Problem::TooLong(255)));
        assert_eq!(problem(&"a".repeat(256)), Some(Problem::TooLong(255)));
    }

    #[test]
    fn empty_blank_and_control_keys_are_refused() {
        assert_eq!(problem(""), Some(Problem::Empty));
        assert_eq!(problem(" \u{a0}"), Some(Problem::Blank));
        assert_eq!(problem("a\tb"), Some(Problem::ControlCharacter));
        assert_eq!(problem("a\u{85}b"), Some(Problem::ControlCharacter));
    }

    #[test]
    fn no_names_spell_another_id() {
        assert_ne!(RecordId::new("", "a:b", "c"), RecordId::new("", "a", "b:c"));
        assert_ne!(RecordId::new("a", "", "c"), RecordId::new("", "a", "c"));
        assert!(RecordId::new("", "a\u{1f}b", "c").is_err());
        assert!("a\u{1f}b\u{1f}c\u{1f}d".parse::<RecordId>().is_err());
    }

    #[test]
    fn the_longest_id_has_the_documented_size() {
        let [namespace, name] = [64, 255].map(|chars| "𝄞".repeat(chars));
        assert_eq!(RecordId::new(&namespace, &name, &name).unwrap().as_str().len(), 2298);
        assert!(RecordId::new(&"a".repeat(65), "s", "k").is_err());
    }
}
