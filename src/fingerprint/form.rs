//! The canonical form of queries and URL-encoded forms.

use percent_encoding::percent_decode;

use super::hasher::Hasher;

/// The decoded pairs of a form, in the order in which they were sent.
pub(super) struct Form {
    decoded: Vec<u8>,
    /// Where in `decoded` each pair starts, its name ends, and it ends.
    pairs: Vec<[usize; 3]>,
}

impl Form {
    /// Leaves out the pairs whose names are `excluded`.
    pub(super) fn parse(form: &[u8], excluded: &[String]) -> Self {
        let mut decoded = Vec::with_capacity(form.len());
        let mut pairs = Vec::new();
        for pair in form.split(|&byte| byte == b'&').filter(|pair| !pair.is_empty()) {
            // The value keeps its `=`, since some parsers tell `a` from `a=`.
            let (name, value) = pair.split_at(memchr::memchr(b'=', pair).unwrap_or(pair.len()));
            let (start, middle) = (decoded.len(), decode(name, &mut decoded));
            if !excluded.iter().any(|name| name.as_bytes() == &decoded[start..middle]) {
                pairs.push([start, middle, decode(value, &mut decoded)]);
            }
        }
        Self { decoded, pairs }
    }

    pub(super) fn names(&self) -> Vec<&[u8]> {
        self.pairs.iter().map(|&[start, middle, _]| &self.decoded[start..middle]).collect()
    }

    /// Writes the pairs in order of name. One name's values keep their order.
    pub(super) fn write(self, hasher: &mut Hasher) {
        let Self { decoded, mut pairs } = self;
        pairs.sort_unstable_by_key(|&[start, middle, _]| (&decoded[start..middle], start));

        hasher.varint(pairs.len() as u64);
        for [start, middle, end] in pairs {
            hasher.framed(&decoded[start..middle]);
            hasher.framed(&decoded[middle..end]);
        }
    }
}

/// Whether an opening bracket, plain or escaped, is anywhere in `form`.
pub(super) fn has_bracket(form: &[u8]) -> bool {
    memchr::memchr2_iter(b'[', b'%', form)
        .any(|at| matches!(form[at..], [b'[', ..] | [b'%', b'5', b'B' | b'b', ..]))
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
