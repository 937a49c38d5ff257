//! The canonical form of queries and URL-encoded forms.

use std::borrow::Cow;

use percent_encoding::percent_decode;

use super::hasher::Hasher;

/// Writes the pairs in order of name. One name's values keep their order.
pub(super) fn write(hasher: &mut Hasher, form: &[u8]) {
    let mut pairs: Vec<_> = form
        .split(|&byte| byte == b'&')
        .filter(|pair| !pair.is_empty())
        .map(|pair| {
            let (name, rest) = pair.split_at(memchr::memchr(b'=', pair).unwrap_or(pair.len()));
            (decode(name), rest)
        })
        .collect();
    pairs.sort_by(|(a, _), (b, _)| a.cmp(b));

    hasher.varint(pairs.len() as u64);
    for (name, rest) in pairs {
        hasher.framed(name);
        // With its `=`, since some parsers tell `a` from `a=`.
        hasher.framed(decode(rest));
    }
}

/// Decodes to bytes: going through text would turn `%FF` and `%FE` into one character.
fn decode(text: &[u8]) -> Cow<'_, [u8]> {
    if !text.contains(&b'+') {
        return percent_decode(text).into();
    }
    let spaced: Vec<u8> = text.iter().map(|&byte| if byte == b'+' { b' ' } else { byte }).collect();
    percent_decode(&spaced).collect()
}
