//! What a key, a scope or a namespace may be, and how a key is spelled in a header.

use std::{borrow::Cow, fmt};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

/// The longest key or scope, in characters.
const MAX_CHARS: usize = 255;

/// The longest namespace, which keeps a whole record id within a PostgreSQL index entry.
const MAX_NAMESPACE_CHARS: usize = 64;

/// Which of an operation's names something is said about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Namespace,
    Scope,
    Caller,
    Key,
    Topic,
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
            Self::Scope | Self::Caller | Self::Key | Self::Topic => MAX_CHARS,
        }
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Namespace => "namespace",
            Self::Scope => "scope",
            Self::Caller => "caller",
            Self::Topic => "topic",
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

/// A longer value is not searched for repeats, since the search starts anew at each comma.
const MAX_JOINED_LEN: usize = 4096;

/// Reads a key from a header value.
///
/// `abc`, the structured-field forms `"abc"` and `"abc";v=1`, and `abc, abc`, which a proxy makes
/// of two header lines, are one key.
pub(crate) fn key_from_header(value: &[u8]) -> Result<Cow<'_, str>, InvalidName> {
    let invalid = |problem| Part::Key.invalid(problem);
    let text = str::from_utf8(value.trim_ascii()).map_err(|_| invalid(Problem::NotUtf8))?;
    if !text.starts_with('"') {
        return Ok(Cow::Borrowed(repeated_key(text).unwrap_or(text)));
    }
    let (key, rest) = item(text).ok_or(invalid(Problem::BadQuoting))?;
    if only_repeats(&key, rest) {
        Ok(Cow::Owned(key))
    } else if rest.trim_ascii_start().starts_with(',') {
        Err(invalid(Problem::Ambiguous))
    } else {
        Err(invalid(Problem::BadQuoting))
    }
}

/// Writes a key so that [`key_from_header`] reads it back.
pub(crate) fn key_to_header(key: &str) -> Cow<'_, str> {
    if key.starts_with(['"', ' ']) || key.ends_with(' ') || repeated_key(key).is_some() {
        Cow::Owned(format!("\"{}\"", key.replace('\\', r"\\").replace('"', r#"\""#)))
    } else {
        Cow::Borrowed(key)
    }
}

/// Writes a key as one segment of a URI's path.
pub(crate) fn key_to_segment(key: &str) -> impl fmt::Display {
    const RESERVED: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    utf8_percent_encode(key, RESERVED)
}

/// The bare key that `text` lists more than once. That key may hold commas itself.
fn repeated_key(text: &str) -> Option<&str> {
    if text.len() > MAX_JOINED_LEN {
        return None;
    }
    memchr::memchr_iter(b',', text.as_bytes()).find_map(|comma| {
        let key = text[..comma].trim_ascii_end();
        (!key.is_empty() && only_repeats(key, &text[comma..])).then_some(key)
    })
}

/// Whether `rest` holds nothing but copies of `key`, bare or quoted, each after a comma.
fn only_repeats(key: &str, mut rest: &str) -> bool {
    while let Some(copy) = rest.trim_ascii_start().strip_prefix(',').map(str::trim_ascii_start) {
        let after = if copy.starts_with('"') {
            item(copy).and_then(|(other, after)| (other == key).then_some(after))
        } else {
            copy.strip_prefix(key)
        };
        let Some(after) = after else { return false };
        rest = after;
    }
    rest.is_empty()
}

/// Splits off a quoted string, and passes over its parameters.
fn item(text: &str) -> Option<(String, &str)> {
    let (key, mut rest) = quoted(text)?;
    while let Some(parameter) = rest.trim_ascii_start().strip_prefix(';') {
        rest = after_word(parameter.trim_ascii_start(), &['=', ';', ',', '"', ' '])?;
        if let Some(value) = rest.strip_prefix('=') {
            rest = match quoted(value) {
                Some((_, after)) => after,
                None => after_word(value, &[';', ',', '"', ' '])?,
            };
        }
    }
    Some((key, rest))
}

/// What follows a word that stops at any of `ends`. `None` if the word is empty.
fn after_word<'a>(text: &'a str, ends: &[char]) -> Option<&'a str> {
    let len = text.find(ends).unwrap_or(text.len());
    (len > 0).then_some(&text[len..])
}

/// Splits off a quoted string. Unlike a strict structured-field parser this lets non-ASCII text
/// through, so that every key has a quoted form.
fn quoted(text: &str) -> Option<(String, &str)> {
    let mut chars = text.strip_prefix('"')?.chars();
    let mut content = String::with_capacity(text.len().min(64));
    loop {
        match chars.next()? {
            '"' => return Some((content, chars.as_str())),
            '\\' => content.push(chars.next().filter(|c| matches!(c, '"' | '\\'))?),
            other => content.push(other),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_keys(cases: &[(&str, &str)]) {
        for (value, key) in cases {
            assert_eq!(key_from_header(value.as_bytes()).unwrap(), *key, "{value}");
        }
    }

    fn problem(value: impl AsRef<[u8]>) -> Problem {
        key_from_header(value.as_ref()).unwrap_err().problem
    }

    #[test]
    fn the_quoted_and_the_bare_form_are_one_key() {
        assert_keys(&[
            ("abc", "abc"),
            (" \"abc\"\t", "abc"),
            ("123", "123"),
            ("\"clé\"", "clé"),
            (r#""a\"b\\c""#, r#"a"b\c"#),
            (r#"a"b"#, r#"a"b"#),
        ]);
        for value in [r#""abc"#, r#""a" "a""#, r#""a\n""#, r#""a"b"#] {
            assert_eq!(problem(value), Problem::BadQuoting);
        }
        assert_eq!(problem(b"\xff"), Problem::NotUtf8);
    }

    #[test]
    fn the_parameters_of_a_quoted_key_are_passed_over() {
        assert_keys(&[
            (r#""a";v=1"#, "a"),
            (r#""a"; flag;note="x;y, \"z\"";b=:YQ==:"#, "a"),
            ("a;v=1", "a;v=1"),
        ]);
        for value in [r#""a";"#, r#""a";v="#, r#""a";=1"#, r#""a";v="1"#, r#""a";v=1 b"#] {
            assert_eq!(problem(value), Problem::BadQuoting, "{value}");
        }
    }

    #[test]
    fn joined_lines_are_their_one_key() {
        assert_keys(&[
            ("a, a", "a"),
            ("a,a ,\ta", "a"),
            (r#"a, "a";v=1"#, "a"),
            (r#""a";v=1, a"#, "a"),
            ("a,b, a,b", "a,b"),
            (r#""a, a""#, "a, a"),
            ("a, b", "a, b"),
            ("a, ab", "a, ab"),
            ("a, a, b", "a, a, b"),
            ("a,", "a,"),
            (",", ","),
        ]);
        assert_eq!(problem(r#""a", "b""#), Problem::Ambiguous);
    }

    #[test]
    fn every_key_survives_a_header() {
        for key in ["abc", " a", "a ", r#""a""#, r#""\"#, "é", "a,b", "a, a", r#"a,"a""#] {
            assert_eq!(key_from_header(key_to_header(key).as_bytes()).unwrap(), key);
        }
    }

    fn name_problem(key: &str) -> Option<Problem> {
        Part::Key.check(key).err().map(|error| error.problem)
    }

    #[test]
    fn a_key_is_measured_in_characters() {
        assert_eq!(name_problem(&"é".repeat(255)), None);
        assert_eq!(name_problem(&"é".repeat(256)), Some(Problem::TooLong(255)));
        assert_eq!(name_problem(&"a".repeat(256)), Some(Problem::TooLong(255)));
    }

    #[test]
    fn empty_blank_and_control_keys_are_refused() {
        assert_eq!(name_problem(""), Some(Problem::Empty));
        assert_eq!(name_problem(" \u{a0}"), Some(Problem::Blank));
        assert_eq!(name_problem("a\tb"), Some(Problem::ControlCharacter));
        assert_eq!(name_problem("a\u{85}b"), Some(Problem::ControlCharacter));
    }
}
