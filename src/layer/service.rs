//! The service: sorts requests into those that pass through and those that are keyed.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Request, Response};
use http_body::Body;
use pin_project_lite::pin_project;
use tower_service::Service;

use super::{
    RequestBody, ResponseBody,
    config::Config,
    keyed, observe,
    request::{Incoming, Intake},
    response::{Handler, SpokeFor},
};
use crate::{
    BoxError,
    engine::{Attempt, AttemptId},
};

/// A service that is safe to retry, made by [`IdempotencyLayer`](crate::IdempotencyLayer).
///
/// Rejections are responses, and the inner service's errors pass through unchanged. It must be called
/// within a tokio runtime that has its timers enabled.
#[derive(Clone, Debug)]
pub struct Idempotency<Inner> {
    inner: Inner,
    config: Arc<Config>,
}

impl<Inner> Idempotency<Inner> {
    pub(crate) fn new(inner: Inner, config: Arc<Config>) -> Self {
        Self { inner, config }
    }

    /// The inner service.
    pub fn get_ref(&self) -> &Inner {
        &self.inner
    }

    /// The inner service.
    pub fn get_mut(&mut self) -> &mut Inner {
        &mut self.inner
    }

    /// Takes the inner service.
    pub fn into_inner(self) -> Inner {
        self.inner
    }
}

impl<Inner, ReqBody, ResBody> Service<Request<ReqBody>> for Idempotency<Inner>
where
    Inner: Service<Request<RequestBody<ReqBody>>, Response = Response<ResBody>>,
    Inner: Clone + Send + 'static,
    Inner::Future: Send,
    Inner::Error: Send + 'static,
    ReqBody: Body<Data = Bytes> + Send + 'static,
    ReqBody::Error: Into<BoxError>,
    ResBody: Body<Data = Bytes> + Send + 'static,
    ResBody::Error: Into<BoxError>,
{
    type Response = Response<ResponseBody<ResBody>>;
    type Error = Inner::Error;
    type Future = ResponseFuture<Inner::Future, ResBody, Inner::Error>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<ReqBody>) -> Self::Future {
        let (head, body) = request.into_parts();
        let body = RequestBody::unread(body);
        let Some(intake) = Intake::of(&self.config, &head) else {
            return ResponseFuture::passing(&mut self.inner, Request::from_parts(head, body));
        };
        // The instance that was polled ready goes with the request. If that is never run, dropping
        // the instance frees whatever it had reserved.
        let clone = self.inner.clone();
        let inner = std::mem::replace(&mut self.inner, clone);
        let request = Incoming::new(self.config.clone(), head, body, intake.call);
        let handler = Box::new(Handler { inner, request });
        let future: BoxFuture<'static, _> = if self.config.observes(&handler.request.head) {
            Box::pin(observe::serve(handler, intake))
        } else {
            Box::pin(keyed::serve(handler, intake))
        };
        ResponseFuture { kind: Kind::Keyed { future } }
    }
}

pub(crate) type Output<B, E> = Result<Response<ResponseBody<B>>, E>;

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
    /// Calls `inner` with a request that this layer does not claim.
    pub(crate) fn passing<R>(
        inner: &mut impl Service<Request<R>, Future = F>,
        request: Request<R>,
    ) -> Self {
        let outer = request.extensions().get().map(Attempt::attempt_id);
        Self { kind: Kind::Passing { future: inner.call(request), outer } }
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
