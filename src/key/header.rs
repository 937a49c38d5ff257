//! A key as the value of a header.

use std::borrow::Cow;

use super::{InvalidName, Part, Problem};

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
}
