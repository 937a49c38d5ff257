//! A body in memory, and how one is read into it.

use std::{future::poll_fn, pin::Pin};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};

use crate::BoxError;

/// A body that the layer can read, and move to an attempt's task.
pub(crate) trait Readable:
    Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static
{
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static> Readable for B {}

/// A body that is in memory.
#[derive(Debug, Default)]
pub(crate) struct Buffered {
    pub(crate) data: Bytes,
    /// Boxed because it is rare, and bodies are moved often.
    pub(crate) trailers: Option<Box<HeaderMap>>,
}

impl Buffered {
    pub(crate) fn next_frame(&mut self) -> Option<Frame<Bytes>> {
        if self.data.is_empty() {
            self.trailers.take().map(|trailers| Frame::trailers(*trailers))
        } else {
            Some(Frame::data(std::mem::take(&mut self.data)))
        }
    }

    pub(crate) fn is_end_stream(&self) -> bool {
        self.data.is_empty() && self.trailers.is_none()
    }

    /// With an exact size hyper would send a `Content-Length`, and stop before any trailers.
    pub(crate) fn size_hint(&self) -> SizeHint {
        match self.trailers {
            None => SizeHint::with_exact(self.data.len() as u64),
            Some(_) => SizeHint::new(),
        }
    }
}

impl From<Bytes> for Buffered {
    fn from(data: Bytes) -> Self {
        Self { data, trailers: None }
    }
}

/// What has been read so far. It outlives a [`read`](Self::read) that is cut short.
#[derive(Default)]
pub(crate) struct Collector {
    /// Most bodies are one chunk, which is never copied.
    only_chunk: Bytes,
    joined: Vec<u8>,
    trailers: Option<Box<HeaderMap>>,
}

/// Why reading stopped.
pub(crate) enum ReadEnd {
    Complete,
    /// The chunk that passed the limit is kept too.
    PastLimit,
    Error(BoxError),
}

impl Collector {
    pub(crate) async fn read<B>(&mut self, mut body: Pin<&mut B>, limit: usize) -> ReadEnd
    where
        B: Body<Data = Bytes, Error: Into<BoxError>>,
    {
        while !body.is_end_stream() {
            if !self.joined.is_empty() {
                // A body that is always ready would otherwise keep timers from running.
                tokio::task::coop::consume_budget().await;
            }
            match poll_fn(|cx| body.as_mut().poll_frame(cx)).await.map(|f| f.map_err(Into::into)) {
                None => break,
                Some(Err(error)) => return ReadEnd::Error(error),
                Some(Ok(frame)) => match frame.into_data() {
                    Ok(chunk) => self.push(chunk),
                    Err(frame) => {
                        self.trailers = frame.into_trailers().ok().map(Box::new);
                        break;
                    }
                },
            }
            if self.len() > limit {
                return ReadEnd::PastLimit;
            }
        }
        ReadEnd::Complete
    }

    pub(crate) fn finish(self) -> Buffered {
        let data = if self.joined.is_empty() { self.only_chunk } else { self.joined.into() };
        Buffered { data, trailers: self.trailers }
    }

    pub(crate) fn len(&self) -> usize {
        self.only_chunk.len() + self.joined.len()
    }

    /// Memory grows with what has arrived, never with what a client has declared.
    fn push(&mut self, chunk: Bytes) {
        if self.len() == 0 {
            self.only_chunk = chunk;
        } else {
            self.joined.reserve(self.only_chunk.len() + chunk.len());
            self.joined.extend_from_slice(&std::mem::take(&mut self.only_chunk));
            self.joined.extend_from_slice(&chunk);
        }
    }
}
