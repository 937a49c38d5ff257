//! Reads an idempotency key from a JSON body.

use super::search::{find, text};
use crate::{fingerprint::Pointer, key::Problem};

/// The string or the integer at `pointer`. A `null` is no key.
pub(in crate::fingerprint) fn key(
    body: &[u8],
    pointer: &Pointer,
) -> Result<Option<String>, Problem> {
    let found = find(body, pointer);
    let Some(value) = found.value else { return Ok(None) };
    if found.is_repeated {
        return Err(Problem::Repeated);
    }
    match value {
        b"null" => Ok(None),
        [b'"', ..] => Ok(Some(text(value).ok_or(Problem::NotUtf8)?.into_owned())),
        _ if is_integer(value) => Ok(Some(value.iter().copied().map(char::from).collect())),
        _ => Err(Problem::NotAString),
    }
}

/// An id with a fraction or an exponent has been a float, which may have rounded it to another id.
fn is_integer(value: &[u8]) -> bool {
    match value {
        [b'1'..=b'9', rest @ ..] | [b'-', b'1'..=b'9', rest @ ..] => {
            rest.iter().all(u8::is_ascii_digit)
        }
        _ => value == b"0",
    }
}
