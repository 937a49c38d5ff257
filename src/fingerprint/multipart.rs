//! The canonical form of multipart bodies: all that lies between the delimiters.
//!
//! The parts are not parsed. Parsers drop what they have no use for, such as a repeated header or
//! the start of a part with no headers, and what is dropped could not make two bodies differ.

use memchr::memmem;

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
