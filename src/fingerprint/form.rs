//! The canonical form of queries and URL-encoded forms.

use percent_encoding::percent_decode;

use super::hasher::Hasher;

/// Writes the pairs in order of name. One name's values keep their order.
pub(super) fn write(hasher: &mut Hasher, form: &[u8]) {
    let mut decoded = Vec::with_capacity(form.len());
    // Where in `decoded` each pair starts, its name ends, and it ends.
    let mut pairs = Vec::new();
    for pair in form.split(|&byte| byte == b'&').filter(|pair| !pair.is_empty()) {
        // The value keeps its `=`, since some parsers tell `a` from `a=`.
        let (name, value) = pair.split_at(memchr::memchr(b'=', pair).unwrap_or(pair.len()));
        pairs.push([decoded.len(), decode(name, &mut decoded), decode(value, &mut decoded)]);
    }
    pairs.sort_unstable_by_key(|&[start, middle, _]| (&decoded[start..middle], start));

    hasher.varint(pairs.len() as u64);
    for [start, middle, end] in pairs {
        hasher.framed(&decoded[start..middle]);
        hasher.framed(&decoded[middle..end]);
    }
}

/// Appends to `decoded` and returns its new length. Decoding to text instead of bytes would turn
/// `%FF` and `%FE` into one character.
fn decode(text: &[u8], decoded: &mut Vec<u8>) -> usize {
    for word in text.split(|&byte| byte == b'+') {
        decoded.extend(percent_decode(word));
        decoded.push(b' ');
    }
    decoded.pop();
    decoded.len()
}
