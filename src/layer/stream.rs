//! Passes on a response that is not stored.

use std::{future::poll_fn, pin::Pin};

use bytes::Bytes;
use http::{header::CONTENT_LENGTH, response::Parts};
use http_body::{Body, Frame};

use super::body::{BoxError, Buffered, StreamSender, Tail};

/// Passes on the `chunk` already read and then the body as it comes, all but its end, which is returned.
///
/// To a client that was told a length, the chunk that reaches it is the end. `sent` counts the bytes.
pub(super) async fn forward<B>(
    head: &Parts,
    mut chunk: Bytes,
    mut body: Pin<&mut B>,
    sender: &StreamSender,
    sent: &mut u64,
) -> Tail
where
    B: Body<Data = Bytes, Error: Into<BoxError>>,
{
    let broken = |error: BoxError| Tail { rest: Buffered::default(), error: Some(error) };
    let dropped = || broken("the caller dropped the response".into());
    let (length, mut rest) = (declared_length(head), Buffered::default());
    loop {
        if !chunk.is_empty() {
            *sent += chunk.len() as u64;
            if length.is_some_and(|length| *sent >= length) {
                if !rest.data.is_empty() {
                    return broken("the response body is longer than its Content-Length".into());
                }
                rest.data = chunk;
            } else if sender.chunks.send(chunk).await.is_err() {
                return dropped();
            }
        }
        let frame = tokio::select! {
            biased;
            frame = poll_fn(|cx| body.as_mut().poll_frame(cx).map_err(Into::into)) => frame,
            () = sender.chunks.closed() => return dropped(),
        };
        chunk = match frame.map(|frame| frame.map(Frame::into_data)) {
            None => break,
            Some(Err(error)) => return broken(error),
            Some(Ok(Ok(chunk))) => chunk,
            Some(Ok(Err(frame))) => {
                rest.trailers = frame.into_trailers().ok().map(Box::new);
                break;
            }
        };
    }
    Tail { rest, error: None }
}

fn declared_length(head: &Parts) -> Option<u64> {
    head.headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}
