//! Response bodies that are made as they are sent.

use std::{convert::Infallible, iter, time::Duration};

use axum::{body::Body, response::Response};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::{HeaderValue, header};
use serde_json::json;

const PAUSE: Duration = Duration::from_millis(100);

/// A body up to this size is one chunk, as most handlers' bodies are.
const LARGEST_WHOLE: usize = 16 << 20;

#[derive(Clone, Copy)]
pub(crate) enum Items {
    Lines(u32),
    Events(u32),
}

impl Items {
    /// Gives `response` these items as its body. Each names the charge `id`, and is padded to `size`.
    pub(crate) fn in_place_of(
        self,
        mut response: Response<Vec<u8>>,
        id: String,
        size: Option<usize>,
    ) -> Response {
        let (count, content_type) = match self {
            Self::Lines(count) => (count, "application/x-ndjson"),
            Self::Events(count) => (count, "text/event-stream"),
        };
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
        let numbers = stream::iter(1..=count).then(async |n| {
            if n > 1 {
                tokio::time::sleep(PAUSE).await;
            }
            n
        });
        let chunks = numbers.flat_map(move |n| {
            let item = json!({"id": id, "n": n});
            let (text, end) = match self {
                Self::Lines(_) => (item.to_string(), "\n"),
                Self::Events(_) => (format!("id: {n}\ndata: {item}"), "\n\n"),
            };
            padded(text.into_bytes(), end, size.unwrap_or(0))
        });
        response.map(|_| Body::from_stream(chunks))
    }
}

/// The JSON comes first and is padded with spaces, so that it still tells executions apart.
pub(crate) fn resized(mut response: Response<Vec<u8>>, size: usize) -> Response {
    if size <= LARGEST_WHOLE {
        response.body_mut().resize(size, b' ');
        return response.map(Body::from);
    }
    response.headers_mut().insert(header::CONTENT_LENGTH, size.into());
    response.map(|json| Body::from_stream(padded(json, "", size)))
}

/// `text`, as many spaces as make `size` bytes in all, and `end`.
fn padded(
    mut text: Vec<u8>,
    end: &'static str,
    size: usize,
) -> impl Stream<Item = Result<Bytes, Infallible>> {
    const CHUNK: usize = 64 << 10;
    let spaces = size.saturating_sub(text.len() + end.len());
    text.resize(text.len() + spaces % CHUNK, b' ');
    // Each chunk is allocated anew, so that one that is kept shows in the process's memory.
    let rest = iter::repeat_with(|| vec![b' '; CHUNK]).take(spaces / CHUNK);
    stream::iter(iter::once(text).chain(rest).enumerate().map(move |(index, mut chunk)| {
        if index == spaces / CHUNK {
            chunk.extend_from_slice(end.as_bytes());
        }
        Ok(chunk.into())
    }))
}
