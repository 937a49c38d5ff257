//! The key of one request.

use std::borrow::Cow;

use http::HeaderValue;

use crate::key::{InvalidName, Part, Problem, key_from_header, key_to_header};

pub(super) type Normalizer = dyn Fn(&str) -> String + Send + Sync;

/// A request's key in the form of a header value, which is how the response echoes it.
pub(in crate::layer) struct Key(pub(in crate::layer) HeaderValue, Option<Box<Normalized>>);

/// A key that its source's normalizer has changed.
struct Normalized {
    before: String,
    after: String,
}

impl Key {
    pub(super) fn from_header(value: HeaderValue) -> Self {
        Self(value, None)
    }

    pub(super) fn from_text(text: &str) -> Result<Self, InvalidName> {
        Part::Key.check(text)?;
        let value = HeaderValue::from_bytes(key_to_header(text).as_bytes());
        value.map(Self::from_header).map_err(|_| Part::Key.invalid(Problem::ControlCharacter))
    }

    pub(super) fn normalized(self, normalize: &Normalizer) -> Result<Self, InvalidName> {
        let before = self.text()?.into_owned();
        Part::Key.check(&before)?;
        let after = normalize(&before);
        Ok(Self(self.0, (after != before).then(|| Box::new(Normalized { before, after }))))
    }

    pub(in crate::layer) fn text(&self) -> Result<Cow<'_, str>, InvalidName> {
        match &self.1 {
            Some(normalized) => Ok(Cow::Borrowed(&normalized.after)),
            None => key_from_header(self.0.as_bytes()),
        }
    }

    /// The other valid keys under which this request may already have a record, the oldest first.
    ///
    /// Version 0.1.0 took joined header lines, such as `abc, abc`, for one long key. And a key was
    /// recorded as it came until its source was given a normalizer.
    pub(in crate::layer) fn earlier_spellings(&self) -> impl Iterator<Item = &str> {
        let joined = self.joined();
        let as_it_came = self.1.as_ref().map(|normalized| &*normalized.before);
        [joined, as_it_came.filter(|&it| Some(it) != joined)].into_iter().flatten().filter(
            |&earlier| {
                self.text().is_ok_and(|key| key != earlier) && Part::Key.check(earlier).is_ok()
            },
        )
    }

    /// Whether there can be [earlier spellings](Self::earlier_spellings).
    pub(in crate::layer) fn may_be_respelled(&self) -> bool {
        self.1.is_some() || memchr::memchr(b',', self.0.as_bytes()).is_some()
    }

    /// The header's value, if it may be several lines that a proxy has joined.
    pub(in crate::layer) fn joined(&self) -> Option<&str> {
        let sent = self.0.as_bytes().trim_ascii();
        let may_be_joined = sent.contains(&b',') && !sent.starts_with(b"\"");
        may_be_joined.then(|| str::from_utf8(sent).ok()).flatten()
    }

    /// Becomes the key that was `found`, unless there is one already. Then the two must be equal.
    pub(super) fn agree_with(self, found: &mut Option<Self>) -> Result<(), InvalidName> {
        match found {
            Some(first) if first.text()? != self.text()? => {
                return Err(Part::Key.invalid(Problem::Ambiguous));
            }
            Some(_) => {}
            None => *found = Some(self),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(value: &str) -> Key {
        Key::from_header(value.parse().unwrap())
    }

    #[test]
    fn only_a_key_that_once_named_another_record_has_an_earlier_spelling() {
        let earlier = |key: Key| key.earlier_spellings().collect::<Vec<_>>().join(" | ");
        assert_eq!(earlier(key(" a, a ")), "a, a");
        assert_eq!(earlier(key(r#"a, "a""#)), r#"a, "a""#);
        let too_long_when_joined = vec!["a".repeat(200); 2].join(", ");
        for value in ["a", "a, b", r#""a", "a""#, r#""a";v=1"#, &too_long_when_joined] {
            assert_eq!(earlier(key(value)), "", "{value}");
        }
        assert_eq!(earlier(Key::from_text("a, a").unwrap()), "");

        let lowered = |value| key(value).normalized(&str::to_lowercase).unwrap();
        for (value, expected) in [(r#""A""#, "A"), ("a", ""), ("A, A", "A, A | A"), ("A,B", "A,B")]
        {
            assert_eq!(earlier(lowered(value)), expected, "{value}");
        }
    }
}
