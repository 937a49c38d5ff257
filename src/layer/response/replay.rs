//! Answers a retry from its record.

use bytes::{Buf, Bytes};
use http::{
    HeaderName, HeaderValue, Request, Response,
    header::{CONTENT_ENCODING, CONTENT_LENGTH, RETRY_AFTER},
};

use super::{
    Speaker, SpokeFor, rewritten,
    stored::{Stored, decode},
};
use crate::{
    engine::{AttemptId, Record, not_stored, unreadable},
    fingerprint::is_event_stream,
    headers::{IDEMPOTENCY_STATE, IDEMPOTENT_REPLAYED},
    layer::{body::Buffered, config::Config, protocol::Call, request::Incoming},
    rejection::Rejection,
};

const LAST_EVENT_ID: HeaderName = HeaderName::from_static("last-event-id");

/// What a replay needs of its request, which has gone to the engine by then.
pub(crate) struct Retry {
    call: Call,
    last_event: Option<HeaderValue>,
    /// Only for a layer that rewrites replays.
    request: Option<Box<Request<Bytes>>>,
}

impl Retry {
    pub(crate) fn of<B>(request: &Incoming<B>) -> Self {
        Self {
            call: request.call,
            last_event: request.head.headers.get(LAST_EVENT_ID).cloned(),
            request: request.config.replay_hook.is_some().then(|| Box::new(request.to_request())),
        }
    }

    pub(crate) fn replay(
        self,
        config: &Config,
        record: &Record,
        reply: &Bytes,
    ) -> Result<Response<Buffered>, Rejection> {
        let mut response = match decode(reply).map_err(|cause| unreadable(record.id(), cause))? {
            Stored::Whole(response) => response,
            Stored::WithoutBody { status, grpc_status } => {
                let rejection = not_stored(record, "it was a stream or too large to store")
                    .with_detail("original_status", status.as_u16());
                return Err(match grpc_status {
                    Some(status) => rejection.with_detail("original_grpc_status", status),
                    None => rejection,
                });
            }
        };
        self.call.adapt_replay(&mut response).map_err(|cause| unreadable(record.id(), cause))?;
        // The client may have seen the start of an answer that broke. Its ids say nothing about this one.
        let is_the_only_answer = record.attempts() == 1 && record.settled_by().is_none();
        if let Some(id) = self.last_event.filter(|_| is_the_only_answer) {
            skip_seen_events(&mut response, &id);
        }
        if let Some((rewrite, request)) = config.replay_hook.as_ref().zip(self.request) {
            response.extensions_mut().insert(*request);
            let trailers = response.body_mut().trailers.take();
            let plain = rewritten(response.map(|body| body.data), &**rewrite);
            response = plain.map(|data| Buffered { data, trailers });
            response.extensions_mut().remove::<Request<Bytes>>();
        }
        let _ = response
            .headers_mut()
            .try_insert(IDEMPOTENT_REPLAYED, HeaderValue::from_static("true"));
        Ok(response)
    }
}

/// A reply that its handler has given ahead of its end: an interim response, or that of an undo.
pub(crate) fn given_ahead(call: Call, reply: &Bytes) -> Option<Response<Buffered>> {
    let Ok(Stored::Whole(mut response)) = decode(reply) else { return None };
    call.adapt_replay(&mut response).ok().map(|()| response)
}

/// The interim response of the waiting operation that `rejection` is about, if it has one.
pub(crate) fn interim(
    rejection: &Rejection,
    call: Call,
    outer: Option<AttemptId>,
) -> Option<Response<Buffered>> {
    let mut response = given_ahead(call, &rejection.interim()?.encoded)?;
    let headers = response.headers_mut();
    headers.try_insert(IDEMPOTENCY_STATE, HeaderValue::from_static("waiting")).ok()?;
    headers.try_insert(RETRY_AFTER, rejection.retry_after()?.as_secs().into()).ok()?;
    SpokeFor::label(response.extensions_mut(), Speaker::Layer, outer, None);
    response.extensions_mut().insert(rejection.clone());
    Some(response)
}

/// Leaves out the events up to the one with `id`. If there is none, all are replayed: a client can pass
/// over an event that it has seen, but would never know of one that it has missed.
fn skip_seen_events(response: &mut Response<Buffered>, id: &HeaderValue) {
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
