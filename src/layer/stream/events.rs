//! Resumes a stored stream of server-sent events after the last one that its client has seen.

use bytes::Buf;
use http::{
    HeaderName, HeaderValue, Response,
    header::{CONTENT_ENCODING, CONTENT_LENGTH},
};

use crate::{fingerprint::is_event_stream, layer::body::Buffered};

pub(in crate::layer) const LAST_EVENT_ID: HeaderName = HeaderName::from_static("last-event-id");

/// Leaves out the events up to the one with `id`. If there is none, all are replayed: a client can pass
/// over an event that it has seen, but would never know of one that it has missed.
pub(in crate::layer) fn skip_seen_events(response: &mut Response<Buffered>, id: &HeaderValue) {
    let headers = response.headers();
    if is_event_stream(headers)
        && !headers.contains_key(CONTENT_ENCODING)
        && let Some(end) = end_of_event(&response.body().data, id.as_bytes().trim_ascii())
    {
        response.body_mut().data.advance(end);
        response.headers_mut().remove(CONTENT_LENGTH);
    }
}

/// Where the first event with `id` ends, by the HTML standard's rules for parsing an event stream.
fn end_of_event(stream: &[u8], id: &[u8]) -> Option<usize> {
    if id.is_empty() {
        return None;
    }
    let mut rest = stream.strip_prefix("\u{feff}".as_bytes()).unwrap_or(stream);
    let mut has_id = false;
    loop {
        let (line, ending) = rest.split_at(memchr::memchr2(b'\r', b'\n', rest)?);
        rest = ending.strip_prefix(b"\r\n").unwrap_or(&ending[1..]);
        match line {
            b"" if has_id => return Some(stream.len() - rest.len()),
            b"id" => has_id = false,
            // A header's value loses the spaces around it on its way.
            [b'i', b'd', b':', value @ ..] if !value.contains(&0) => {
                has_id = value.trim_ascii() == id
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::end_of_event;

    #[test]
    fn the_rest_begins_after_the_first_whole_event_with_the_id() {
        for (stream, id, rest) in [
            ("id: 1\ndata: a\n\nid: 2\ndata: b\n\n", "1", Some("id: 2\ndata: b\n\n")),
            ("data: a\r\nid:1\r\n\r\ndata: b\r\n\r\n", "1", Some("data: b\r\n\r\n")),
            ("\u{feff}id: 1\rdata: a\r\rrest", "1", Some("rest")),
            ("id: 11\n\nid: 1\n\nrest", "1", Some("rest")),
            ("id: 1\n\nid: 1\n\n", "1", Some("id: 1\n\n")),
            ("id: 1\nid: 2\n\nid: 1\n\n", "1", Some("")),
            ("id: 1\nid: \0\n\nrest", "1", Some("rest")),
            ("id: é \n\nrest", "é", Some("rest")),
            ("id: 1\nid\n\n", "1", None),
            ("data: id: 1\n\n: id: 1\n\nID: 1\n\n", "1", None),
            ("id: 1\ndata: unfinished\n", "1", None),
            ("id:\ndata: a\n\n", "", None),
        ] {
            let end = end_of_event(stream.as_bytes(), id.as_bytes());
            assert_eq!(end.map(|end| &stream[end..]), rest, "{stream:?}");
        }
    }
}
