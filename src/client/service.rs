//! The service that retries, and the one inside it that makes each attempt.

use std::{
    fmt,
    future::ready,
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use http::{Request, Response};
use tower_service::Service;

use super::{Error, ErrorKind, layer::Config, operation::Operation, policy::Policy};
use crate::BoxError;

/// A client that retries with one key. See [`RetryLayer`](super::RetryLayer).
///
/// Each attempt gets a clone of the request, so its body must be `Clone`, as `Full<Bytes>` and
/// `String` are. A stream, which could not be sent twice, does not compile.
#[derive(Clone, Debug)]
pub struct Retry<S> {
    pub(super) inner: S,
    pub(super) config: Arc<Config>,
}

impl<S, B, ResB> Service<Request<B>> for Retry<S>
where
    S: Service<Request<B>, Response = Response<ResB>> + Clone + Send + 'static,
    S::Error: Into<BoxError>,
    S::Future: Send + 'static,
    B: Clone + Send + 'static,
    ResB: Send + 'static,
{
    type Response = Response<ResB>;
    type Error = Error;
    type Future = ResponseFuture<ResB>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let not_ready = |cause: S::Error| Error::unsent(ErrorKind::NotReady, Some(cause.into()));
        self.inner.poll_ready(cx).map_err(not_ready)
    }

    fn call(&mut self, request: Request<B>) -> ResponseFuture<ResB> {
        // The ready service is taken for a refused request too, to free what it has reserved.
        let unready = self.inner.clone();
        let inner = mem::replace(&mut self.inner, unready);
        let (mut head, body) = request.into_parts();
        let operation = match Operation::begin(&head.method, &mut head.headers, &self.config) {
            Ok(operation) => Arc::new(operation),
            Err(error) => {
                return ResponseFuture { operation: None, attempts: Box::pin(ready(Err(error))) };
            }
        };
        let policy = Policy::new(self.config.clone(), operation.clone());
        let sender = Sender { inner, operation: operation.clone() };
        let request = Request::from_parts(head, body);
        let attempts = Box::pin(tower::retry::Retry::new(policy, sender).call(request));
        ResponseFuture { operation: Some(operation), attempts }
    }
}

/// Makes the attempts of one operation. It sits under tower's loop, so that whatever comes out of
/// that has the key, even a `poll_ready` error, which the policy never sees.
#[derive(Clone)]
struct Sender<S> {
    inner: S,
    operation: Arc<Operation>,
}

impl<S, B, ResB> Service<Request<B>> for Sender<S>
where
    S: Service<Request<B>, Response = Response<ResB>>,
    S::Error: Into<BoxError>,
    S::Future: Send + 'static,
{
    type Response = Response<ResB>;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Response<ResB>, Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let readiness = self.inner.poll_ready(cx);
        readiness.map_err(|cause| self.operation.error(ErrorKind::NotReady, Some(cause.into())))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (operation, response) = (self.operation.clone(), self.inner.call(request));
        Box::pin(async move {
            let mut response = operation.attempt(response).await?;
            let receipt = operation.receipt(response.headers());
            response.extensions_mut().insert(receipt);
            Ok(response)
        })
    }
}

/// The response future of [`Retry`]. Dropping it stops the retries.
#[must_use = "futures do nothing unless they are polled"]
pub struct ResponseFuture<B> {
    /// `None` if the request was refused.
    operation: Option<Arc<Operation>>,
    /// Boxed, which keeps tower's types out of the API.
    attempts: BoxFuture<'static, Result<Response<B>, Error>>,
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
