//! The service's future.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use http::Response;
use pin_project_lite::pin_project;

use super::{ResponseBody, classify::SpokeFor};
use crate::engine::AttemptId;

type Output<B, E> = Result<Response<ResponseBody<B>>, E>;

pin_project! {
    /// The response future of [`Idempotency`](crate::layer::Idempotency).
    #[must_use = "futures do nothing unless they are polled"]
    pub struct ResponseFuture<F, B, E> {
        #[pin]
        kind: Kind<F, B, E>,
    }
}

pin_project! {
    #[project = KindProjection]
    enum Kind<F, B, E> {
        Passing { #[pin] future: F, outer: Option<AttemptId> },
        Keyed { future: BoxFuture<'static, Output<B, E>> },
    }
}

impl<F, B, E> ResponseFuture<F, B, E> {
    /// `outer` is the attempt that the request is a part of.
    pub(super) fn passing(future: F, outer: Option<AttemptId>) -> Self {
        Self { kind: Kind::Passing { future, outer } }
    }

    pub(super) fn keyed(future: BoxFuture<'static, Output<B, E>>) -> Self {
        Self { kind: Kind::Keyed { future } }
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B, E> Future for ResponseFuture<F, B, E> {
    type Output = Output<B, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().kind.project() {
            KindProjection::Passing { future, outer } => future.poll(cx).map_ok(|mut response| {
                SpokeFor::label_passing(response.extensions_mut(), *outer);
                response.map(ResponseBody::unread)
            }),
            KindProjection::Keyed { future } => future.as_mut().poll(cx),
        }
    }
}

impl<F, B, E> fmt::Debug for ResponseFuture<F, B, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
