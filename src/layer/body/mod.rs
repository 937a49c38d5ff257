//! The bodies that the layer hands on: the original where it has not been read, and its bytes where
//! it has.

mod collect;
mod request;
mod response;
mod tee;

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Frame, SizeHint};

pub(super) use self::{
    collect::{Collector, Stop},
    response::{StreamSender, Tail},
    tee::{Copied, tee},
};
pub use self::{request::RequestBody, response::ResponseBody};
pub(super) use crate::BoxError;

/// A body that is in memory.
#[derive(Debug, Default)]
pub(crate) struct Buffered {
    pub(super) data: Bytes,
    /// Boxed because it is rare, and bodies are moved often.
    pub(super) trailers: Option<Box<HeaderMap>>,
}

impl Buffered {
    pub(super) fn next_frame(&mut self) -> Option<Frame<Bytes>> {
        if self.data.is_empty() {
            self.trailers.take().map(|trailers| Frame::trailers(*trailers))
        } else {
            Some(Frame::data(std::mem::take(&mut self.data)))
        }
    }

    pub(super) fn is_end_stream(&self) -> bool {
        self.data.is_empty() && self.trailers.is_none()
    }

    /// With an exact size hyper would send a `Content-Length`, and stop before any trailers.
    fn size_hint(&self) -> SizeHint {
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
