//! The canonical forms of named fields: queries, URL-encoded forms and multipart bodies.

use memchr::memmem;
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

/// Calls `visit` with each group of fields that keep their order, as rising indices into `names`.
/// The groups come in an order that does not depend on that of the fields.
///
/// Many parsers build nested values from names with brackets. `a[]` starts a new element or fills
/// the last one, and `a` overwrites `a[b]`, so such fields mean something else in another order.
/// `a[b]` and `a[c]` are independent.
pub(super) fn for_each_group(names: &[&[u8]], mut visit: impl FnMut(&[usize])) {
    let append = memmem::Finder::new("[]");
    let stems: Vec<_> =
        names.iter().map(|name| &name[..append.find(name).unwrap_or(name.len())]).collect();

    // Sorting step by step puts all that lies within a stem directly after it.
    let steps = |index: usize| stems[index].split(|&byte| byte == b'[');
    let mut order: Vec<_> = (0..names.len()).collect();
    order.sort_unstable_by(|&a, &b| steps(a).cmp(steps(b)));

    let mut rest = &mut order[..];
    while let Some(&outermost) = rest.first() {
        let is_within = |index: &&usize| {
            matches!(stems[**index].strip_prefix(stems[outermost]), Some([] | [b'[', ..]))
        };
        let group;
        (group, rest) = rest.split_at_mut(rest.iter().take_while(is_within).count());
        group.sort_unstable();
        visit(group);
    }
}

/// Cuts `body` into its preamble, its parts and its epilogue. `None` if it is malformed.
///
/// The parts are hashed as they came. Parsers drop what they have no use for, such as a repeated header or
/// the start of a part with no headers, and what is dropped could not make two bodies differ.
pub(super) fn multipart_sections<'a>(body: &'a [u8], boundary: &str) -> Option<Vec<&'a [u8]>> {
    let delimiter = format!("\r\n--{boundary}");
    let delimiter = memmem::Finder::new(&delimiter);
    let opening = &delimiter.needle()[2..];

    let (preamble, rest) = body.split_at(memmem::find(body, opening)?);
    if !preamble.is_empty() && !preamble.ends_with(b"\r\n") {
        return None;
    }
    let mut sections = vec![preamble];
    let mut rest = &rest[opening.len()..];
    loop {
        if let Some(epilogue) = rest.strip_prefix(b"--") {
            sections.push(epilogue.strip_prefix(b"\r\n").unwrap_or(epilogue));
            return Some(sections);
        }
        let padding = rest.iter().take_while(|byte| matches!(byte, b' ' | b'\t')).count();
        let part = rest[padding..].strip_prefix(b"\r\n")?;
        // Parsers disagree on whether a delimiter may share the line break of the one before.
        let end = delimiter.find(part).filter(|_| !part.starts_with(opening))?;
        sections.push(&part[..end]);
        rest = &part[end + delimiter.needle().len()..];
    }
}

/// Sorts the parts among `sections` by their fields' names, unless a name is in doubt.
pub(super) fn sort_parts(sections: &mut [&[u8]]) {
    let [_preamble, parts @ .., _epilogue] = sections else { return };
    let names: Option<Vec<_>> = parts.iter().map(|part| field_name(part)).collect();
    let Some(names) = names else { return };
    let mut sorted = Vec::with_capacity(parts.len());
    for_each_group(&names, |group| sorted.extend(group.iter().map(|&at| parts[at])));
    parts.copy_from_slice(&sorted);
}

/// `None` unless every parser would read the same name. Two spellings of one name must not be taken
/// for two names, which may change places.
fn field_name(part: &[u8]) -> Option<&[u8]> {
    let headers = part.split(|&byte| byte == b'\n').take_while(|line| *line != b"\r");
    let disposition = only(headers.filter_map(|line| after(line, "content-disposition:")))?;
    let parameters = disposition.split(|&byte| byte == b';').map(<[u8]>::trim_ascii);
    let name = only(parameters.filter_map(|parameter| after(parameter, "name")))?;
    let ([b'=', b'"', name @ .., b'"'] | [b'=', name @ ..]) = name else { return None };
    (!name.iter().any(|byte| matches!(byte, b'"' | b'\\' | b'%' | b'='))).then_some(name)
}

/// What follows `prefix`, which may be in any letter case.
fn after<'a>(text: &'a [u8], prefix: &str) -> Option<&'a [u8]> {
    let (start, rest) = text.split_at_checked(prefix.len())?;
    start.eq_ignore_ascii_case(prefix.as_bytes()).then_some(rest)
}

fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}
