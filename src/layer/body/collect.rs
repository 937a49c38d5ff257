//! Reads a body into memory, up to a limit.

use std::{future::poll_fn, pin::Pin};

use bytes::Bytes;
use http::HeaderMap;
use http_body::Body;

use super::{BoxError, Buffered};

/// What has been read so far. It outlives a [`read`](Self::read) that is cut short.
#[derive(Default)]
pub(crate) struct Collector {
    /// Most bodies are one chunk, which is never copied.
    only_chunk: Bytes,
    joined: Vec<u8>,
    trailers: Option<Box<HeaderMap>>,
}

/// Why reading stopped.
pub(crate) enum Stop {
    End,
    /// The chunk that passed the limit is kept too.
    PastLimit,
    Error(BoxError),
}

impl Collector {
    pub(crate) async fn read<B>(&mut self, mut body: Pin<&mut B>, limit: usize) -> Stop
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
                Some(Err(error)) => return Stop::Error(error),
                Some(Ok(frame)) => match frame.into_data() {
                    Ok(chunk) => self.push(chunk),
                    Err(frame) => {
                        self.trailers = frame.into_trailers().ok().map(Box::new);
                        break;
                    }
                },
            }
            if self.len() > limit {
                return Stop::PastLimit;
            }
        }
        Stop::End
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
