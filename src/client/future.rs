//! The future of a call, over all its attempts.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use http::Response;

use super::{Error, operation::Operation};

/// The response future of [`Retry`](super::Retry). Dropping it stops the retries.
#[must_use = "futures do nothing unless they are polled"]
pub struct ResponseFuture<B> {
    /// `None` if the request was refused.
    pub(super) operation: Option<Arc<Operation>>,
    /// Boxed, which keeps tower's types out of the API.
    pub(super) attempts: BoxFuture<'static, Result<Response<B>, Error>>,
}

impl<B> ResponseFuture<B> {
    /// The key that every attempt has. Save a generated one before you await this future under a
    /// timeout of your own: a future that is dropped gives no [`Error`] to read it from.
    pub fn key(&self) -> Option<&str> {
        self.operation.as_ref()?.key()
    }
}

impl<B> Future for ResponseFuture<B> {
    type Output = Result<Response<B>, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.attempts.as_mut().poll(cx)
    }
}

impl<B> fmt::Debug for ResponseFuture<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").field("key", &self.key()).finish_non_exhaustive()
    }
}
