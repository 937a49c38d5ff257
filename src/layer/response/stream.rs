//! Which responses pass as they come, and how they do: all but their end, which waits for the outcome
//! to be recorded.

use std::{
    future::poll_fn,
    mem,
    pin::{Pin, pin},
    time::Duration,
};

use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use http::{HeaderMap, header::CONTENT_LENGTH, response::Parts};
use http_body::Frame;
use tokio::task::coop::consume_budget;

use super::body::{StreamSender, Tail};
use crate::{
    BoxError,
    engine::{Buffer, Mode, within},
    layer::{
        body::{Buffered, Collector, ReadEnd, Readable},
        config::Config,
        protocol::Call,
    },
};

/// A response extension that has the body passed on as it comes, whatever its content type.
///
/// The response is still stored, up to `max_response_size`, and runs to its end if its caller leaves.
/// With axum it is a response part. In transactional mode the response waits for its commit all the same.
///
/// ```
/// # #[cfg(feature = "axum")] {
/// use axum::{body::Body, response::IntoResponse};
/// use tower_idempotency::Streamed;
///
/// # fn rows() -> Body { Body::empty() }
/// async fn export() -> impl IntoResponse {
///     (Streamed, [("content-type", "text/csv")], rows())
/// }
/// # }
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Streamed;

/// How one response gets to its first caller.
#[derive(Clone, Copy)]
pub(crate) struct Passage {
    delay: Delay,
    /// What becomes of the response once it is no longer held.
    pub(crate) recording: Recording,
}

/// For how long a response within the limit is kept from its caller.
#[derive(Clone, Copy)]
enum Delay {
    None,
    /// Until it pauses after its first bytes, or has given none for this long.
    UntilItPauses(Duration),
    For(Duration),
    ToItsEnd,
}

/// Whether a stream within the limit is stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Recording {
    Never,
    /// Unless the process holds too many bytes. Event streams last long, so many can be open at once.
    IfThereIsRoom,
    /// It would be stored if it were held back, and passing it on must not make it less safe.
    Always,
}

impl Passage {
    pub(crate) fn of(config: &Config, call: Call, response: &Parts, mode: Mode) -> Self {
        // A head that went out before the commit could claim a success that is then rolled back.
        let waits_for_commit = mode == Mode::Transactional;
        let as_it_comes = if waits_for_commit { Delay::ToItsEnd } else { Delay::None };
        let is_streamed = response.extensions.get::<Streamed>().is_some();
        let sends_events = call.sends_events(response);
        let (delay, recording) = match call.response_patience(config.read_timeout) {
            _ if is_streamed || call.sends_items(response) => (as_it_comes, Recording::Always),
            _ if sends_events && config.records_streams => (as_it_comes, Recording::IfThereIsRoom),
            _ if sends_events => (Delay::None, Recording::Never),
            Some(patience) if waits_for_commit => (Delay::For(patience), Recording::Never),
            Some(patience) => (Delay::UntilItPauses(patience), Recording::Always),
            None => (Delay::ToItsEnd, Recording::Never),
        };
        Self { delay, recording }
    }

    /// Reads as much of `body` as is held back. Without a reason to stop, the rest is a stream.
    pub(crate) async fn hold_back(
        self,
        mut body: Pin<&mut impl Readable>,
        limit: usize,
    ) -> (Buffered, Option<ReadEnd>) {
        let mut collector = Collector::default();
        // A body that is all there already is no stream, and keeps its length.
        let may_be_ready = body.is_end_stream()
            || self.recording != Recording::Never && body.size_hint().exact().is_some();
        let stop = match self.delay {
            Delay::None if may_be_ready => collector.read(body, limit).now_or_never(),
            Delay::None => None,
            Delay::UntilItPauses(patience) => {
                let start = within(patience, pin!(collector.read(body.as_mut(), 0))).await;
                match start {
                    Some(ReadEnd::PastLimit) if collector.len() <= limit => {
                        collector.read(body, limit).now_or_never()
                    }
                    stop => stop,
                }
            }
            Delay::For(patience) => within(patience, pin!(collector.read(body, limit))).await,
            Delay::ToItsEnd => Some(collector.read(body, limit).await),
        };
        (collector.finish(), stop)
    }
}

/// A reader that lags behind a recording is sent copies of at most this size.
const LARGEST_COPY: usize = 64 << 10;

/// The layer's side of one streamed response.
pub(crate) struct Relay {
    sender: StreamSender,
    /// To a client that was told a length, the chunk that reaches it is the end.
    declared_length: Option<u64>,
    /// Whether a body that is not recorded is still read to its end once its caller has left.
    outlives_caller: bool,
    /// How many bytes the body has given.
    length: u64,
    /// While the tail holds the whole body, how many of its bytes the caller has been sent.
    sent_of_recording: Option<usize>,
}

enum Next {
    Chunk(Bytes),
    End(Option<Box<HeaderMap>>),
    Error(BoxError),
}

impl Relay {
    pub(crate) fn new(head: &Parts, sender: StreamSender, outlives_caller: bool) -> Self {
        let declared_length =
            head.headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
        Self { sender, declared_length, outlives_caller, length: 0, sent_of_recording: None }
    }

    /// Passes on the `start` already read, and then the body. A recording is counted in `buffer`, and
    /// given up past `limit`.
    pub(crate) async fn run(
        &mut self,
        start: Bytes,
        mut body: Pin<&mut impl Readable>,
        recording: Recording,
        mut buffer: Buffer,
        limit: usize,
    ) -> Tail {
        let mut fits = |size| match recording {
            _ if size > limit => false,
            Recording::Never => false,
            _ if !Buffer::is_needed_for(size) => true,
            Recording::IfThereIsRoom => buffer.grow_to(size).is_ok(),
            Recording::Always => {
                buffer.force_to(size);
                true
            }
        };
        let (mut recorded, mut sent, mut next) = (Vec::new(), 0, Next::Chunk(start));
        while let Next::Chunk(chunk) = &next
            && fits(recorded.len() + chunk.len())
        {
            recorded.extend_from_slice(chunk);
            self.length = recorded.len() as u64;
            next = self.next_ahead_of_reader(body.as_mut(), &recorded, &mut sent).await;
        }

        let data = buffer.hold(recorded.into());
        let (trailers, error) = match next {
            Next::End(trailers) => (trailers, None),
            Next::Error(error) => (None, Some(error)),
            Next::Chunk(chunk) => {
                self.length = sent as u64;
                let unsent = { data }.split_off(sent);
                return self.forward([unsent, chunk], body).await;
            }
        };
        self.sent_of_recording = Some(sent);
        Tail { rest: Buffered { data, trailers }, error }
    }

    /// Whether the tail that `run` gave holds all that the body has given.
    pub(crate) fn has_recorded(&self) -> bool {
        self.sent_of_recording.is_some()
    }

    pub(crate) fn has_bytes(&self) -> bool {
        self.length > 0
    }

    /// Gives the caller what it lacks of `tail`. A relay that is dropped instead breaks the stream.
    pub(crate) fn end(self, mut tail: Tail) {
        tail.rest.data.advance(self.sent_of_recording.unwrap_or(0));
        _ = self.sender.tail.send(tail);
    }

    /// Waits for the body, and meanwhile sends the reader as much of `recorded` as it will take.
    async fn next_ahead_of_reader(
        &self,
        mut body: Pin<&mut impl Readable>,
        recorded: &[u8],
        sent: &mut usize,
    ) -> Next {
        loop {
            let unsent = &recorded[*sent..];
            let may_send = !unsent.is_empty() && !self.has_declared_length();
            tokio::select! {
                biased;
                Ok(permit) = self.sender.chunks.reserve(), if may_send => {
                    let part = &unsent[..unsent.len().min(LARGEST_COPY)];
                    permit.send(Bytes::copy_from_slice(part));
                    *sent += part.len();
                }
                next = next_of(body.as_mut()) => return next,
            }
        }
    }

    /// Passes on what has been `read` and then the body, at the reader's pace.
    async fn forward(&mut self, read: [Bytes; 2], mut body: Pin<&mut impl Readable>) -> Tail {
        let broken = |error: BoxError| Tail { rest: Buffered::default(), error: Some(error) };
        let dropped = || broken("the caller dropped the response".into());
        let (mut read, mut last) = (read.into_iter(), Bytes::new());
        loop {
            let next = match read.next() {
                Some(chunk) => Next::Chunk(chunk),
                None => tokio::select! {
                    biased;
                    next = next_of(body.as_mut()) => next,
                    () = self.sender.chunks.closed(), if !self.outlives_caller => return dropped(),
                },
            };
            let chunk = match next {
                Next::Chunk(chunk) if chunk.is_empty() => continue,
                Next::Chunk(chunk) => chunk,
                Next::End(trailers) => {
                    return Tail { rest: Buffered { data: last, trailers }, error: None };
                }
                Next::Error(error) => return broken(error),
            };
            self.length += chunk.len() as u64;
            if self.has_declared_length() {
                if !mem::replace(&mut last, chunk).is_empty() {
                    return broken("the response body is longer than its Content-Length".into());
                }
            } else if self.sender.chunks.send(chunk).await.is_err() && !self.outlives_caller {
                return dropped();
            }
        }
    }

    fn has_declared_length(&self) -> bool {
        self.declared_length.is_some_and(|declared| self.length >= declared)
    }
}

/// Cancel safe: a frame is returned by the poll that takes it.
async fn next_of(mut body: Pin<&mut impl Readable>) -> Next {
    // With no reader to wait for, a body that is always ready would keep the lease from being renewed.
    consume_budget().await;
    let frame = poll_fn(|cx| body.as_mut().poll_frame(cx).map_err(Into::into)).await;
    match frame.map(|frame| frame.map(Frame::into_data)) {
        Some(Ok(Ok(chunk))) => Next::Chunk(chunk),
        Some(Ok(Err(frame))) => Next::End(frame.into_trailers().ok().map(Box::new)),
        Some(Err(error)) => Next::Error(error),
        None => Next::End(None),
    }
}
