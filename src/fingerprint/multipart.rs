//! The canonical form of multipart bodies: all that lies between the delimiters.
//!
//! The parts are hashed as they came. Parsers drop what they have no use for, such as a repeated header or
//! the start of a part with no headers, and what is dropped could not make two bodies differ.

use memchr::memmem;

use super::brackets;

/// Cuts `body` into its preamble, its parts and its epilogue. `None` if it is malformed.
pub(super) fn sections<'a>(body: &'a [u8], boundary: &str) -> Option<Vec<&'a [u8]>> {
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
pub(super) fn sort_fields(sections: &mut [&[u8]]) {
    let [_preamble, parts @ .., _epilogue] = sections else { return };
    let names: Option<Vec<_>> = parts.iter().map(|part| field_name(part)).collect();
    let Some(names) = names else { return };
    let mut sorted = Vec::with_capacity(parts.len());
    brackets::for_each_group(&names, |group| sorted.extend(group.iter().map(|&at| parts[at])));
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
