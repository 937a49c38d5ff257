//! The service: sorts requests into those that pass through and those that are keyed.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use tower_service::Service;

use super::{
    RequestBody, ResponseBody, ResponseFuture, body::BoxError, config::Config, handler::Handler,
    keyed, observing,
};
use crate::engine::Attempt;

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
    pub(super) fn new(inner: Inner, config: Arc<Config>) -> Self {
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
        let Some(intake) = self.config.intake(&head) else {
            let outer = head.extensions.get().map(Attempt::attempt_id);
            let request = Request::from_parts(head, RequestBody::unread(body));
            return ResponseFuture::passing(self.inner.call(request), outer);
        };
        // The instance that was polled ready goes with the request. If that is never run, dropping
        // the instance frees whatever it had reserved.
        let clone = self.inner.clone();
        let handler = Box::new(Handler {
            config: self.config.clone(),
            inner: std::mem::replace(&mut self.inner, clone),
            head,
            body: RequestBody::unread(body),
            call: intake.call,
        });
        let config = self.config.clone();
        ResponseFuture::keyed(if config.observes(&handler.head) {
            Box::pin(observing::serve(config, handler, intake))
        } else {
            Box::pin(keyed::serve(config, handler, intake))
        })
    }
}
