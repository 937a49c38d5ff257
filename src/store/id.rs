//! The id under which an entry is stored.

use std::{fmt, str::FromStr, sync::Arc};

use crate::key::{InvalidName, Part, Problem};

/// Joins the parts of a [`RecordId`]. No part holds a control character, so none can spell it.
const SEPARATOR: char = '\u{1f}';

/// Joins an id and the name of an entry that is attached to it.
const ATTACHED: char = '\u{1e}';

/// The longest name of an attached entry, in bytes.
const MAX_ATTACHMENT: usize = 64;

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

    /// The id of an entry that belongs with this one. No request can spell it.
    ///
    /// # Errors
    ///
    /// Unless `name` is 1 to 64 visible ASCII characters.
    pub fn attached(&self, name: &str) -> Result<Self, InvalidName> {
        match name.len() {
            0 => Err(Part::Key.invalid(Problem::Empty)),
            length if length > MAX_ATTACHMENT => {
                Err(Part::Key.invalid(Problem::TooLong(MAX_ATTACHMENT)))
            }
            _ if name.bytes().all(|byte| byte.is_ascii_graphic()) => {
                Ok(Self(format!("{}{ATTACHED}{name}", self.family()).into()))
            }
            _ => Err(Part::Key.invalid(Problem::ControlCharacter)),
        }
    }

    /// The name that [`attached`](Self::attached) was given, if it made this id.
    pub fn attachment(&self) -> Option<&str> {
        self.0.split_once(ATTACHED).map(|(_, name)| name)
    }

    /// What an id has in common with those attached to it. A store that shards should go by this.
    pub fn family(&self) -> &str {
        self.0.split_once(ATTACHED).map_or(&self.0, |(family, _)| family)
    }

    /// The id that this one is attached to, or itself.
    pub(crate) fn unattached(&self) -> Self {
        Self(self.family().into())
    }

    /// The storage key: the three names joined by U+001F, and any attachment after U+001E. It has at
    /// most 2,363 bytes and never a NUL. [`str::parse`] reads it back.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn part(&self, index: usize) -> &str {
        self.0.split([SEPARATOR, ATTACHED]).nth(index).unwrap_or_default()
    }
}

impl FromStr for RecordId {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        if let Some((family, name)) = text.split_once(ATTACHED) {
            return family.parse::<Self>()?.attached(name);
        }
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

    #[test]
    fn no_names_spell_another_id() {
        assert_ne!(RecordId::new("", "a:b", "c"), RecordId::new("", "a", "b:c"));
        assert_ne!(RecordId::new("a", "", "c"), RecordId::new("", "a", "c"));
        assert!(RecordId::new("", "a\u{1f}b", "c").is_err());
        assert!("a\u{1f}b\u{1f}c\u{1f}d".parse::<RecordId>().is_err());
    }

    #[test]
    fn an_attached_id_keeps_its_names_and_no_key_spells_it() {
        let id = RecordId::new("n", "s", "k").unwrap();
        let part = id.attached("part-1").unwrap();
        assert_eq!(
            (part.key(), part.attachment(), part.family()),
            ("k", Some("part-1"), id.as_str())
        );
        assert_eq!(part.as_str().parse(), Ok(part.clone()));
        assert!(RecordId::new("n", "s", "k\u{1e}part-1").is_err());
        assert!(format!("{}\u{1e}more", part.as_str()).parse::<RecordId>().is_err());
    }

    #[test]
    fn the_longest_id_has_the_documented_size() {
        let [namespace, name] = [64, 255].map(|chars| "𝄞".repeat(chars));
        let longest = RecordId::new(&namespace, &name, &name).unwrap();
        assert_eq!(longest.attached(&"a".repeat(64)).unwrap().as_str().len(), 2363);
        assert!(RecordId::new(&"a".repeat(65), "s", "k").is_err());
    }
}
