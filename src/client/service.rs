//! The service that retries a call. The reqwest middleware shares its `Operation` and `Receipt`.

use std::{
    fmt,
    future::ready,
    mem,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderValue, Method, Request, Response, header::GetAll};
use tokio::time::timeout;
use tower_service::Service;
use uuid::Uuid;

use super::{
    Error, ErrorKind,
    layer::Config,
    policy::{self, Policy},
};
use crate::{
    BoxError,
    key::{InvalidName, Part, Problem, key_from_header},
};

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

/// How a response was obtained. It is in the extensions of every response that comes through a
/// [`RetryLayer`](super::RetryLayer).
///
/// ```
/// use http::{Request, Response};
/// use tower::{BoxError, Layer, ServiceExt, service_fn};
/// use tower_idempotency::client::{Receipt, RetryLayer};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), BoxError> {
/// let server = service_fn(async |_| Response::builder().status(201).body(()));
/// let request = Request::post("/v1/charges").header("idempotency-key", "order-17").body("")?;
/// let response = RetryLayer::new().layer(server).oneshot(request).await?;
///
/// let receipt = response.extensions().get::<Receipt>().unwrap();
/// assert_eq!(receipt.key(), Some("order-17"));
/// assert!(!receipt.is_replay());
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Receipt {
    key: Option<String>,
    attempts: u32,
    is_replay: bool,
    is_unfinished: bool,
    pub(super) is_redirected: bool,
}

impl Receipt {
    /// The key, as its header had it. `None` only for a safe method, such as GET, without one.
    pub fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// How many times the request was sent. If more than once, a refusal such as a 401 speaks for
    /// the last attempt alone: an earlier one may have had its effect.
    pub fn attempts(&self) -> u32 {
        self.attempts
    }

    /// Whether this response is from the server's record, because the operation had already run.
    pub fn is_replay(&self) -> bool {
        self.is_replay
    }

    /// Whether the operation is still under way, so that this is **not its result, even with a 2xx status**: an
    /// interim response, the layer's 202, `WAITING` or `IN_FLIGHT`. Send the request again with the same key.
    pub fn is_unfinished(&self) -> bool {
        self.is_unfinished
    }

    /// Whether reqwest has followed a redirect to another URL, so that this is another request's response.
    ///
    /// The operation may then have had its effect whatever the status is. reqwest does not show the
    /// redirect itself, so nothing says whether that was a replay.
    pub fn is_redirected(&self) -> bool {
        self.is_redirected
    }
}

/// What the attempts of one call share.
pub(super) struct Operation {
    /// In its header form, so that the caller can send it again as it is.
    key: Option<String>,
    attempts: AtomicU32,
    attempt_timeout: Option<Duration>,
}

impl Operation {
    /// Checks the request's key, or gives it one.
    pub(super) fn begin(
        method: &Method,
        headers: &mut HeaderMap,
        config: &Config,
    ) -> Result<Self, Error> {
        let mut key = given_key(headers.get_all(&config.key_header))
            .map_err(|cause| Error::unsent(ErrorKind::KeyInvalid, Some(cause.into())))?;
        if key.is_none() && !method.is_safe() {
            if config.requires_key {
                let cause = format!("it has no {} header", config.key_header);
                return Err(Error::unsent(ErrorKind::KeyMissing, Some(cause.into())));
            }
            let generated = key.insert(Uuid::new_v4().to_string());
            let value = HeaderValue::from_str(generated).expect("a UUID is visible ASCII");
            headers.insert(&config.key_header, value);
        }
        Ok(Self { key, attempts: AtomicU32::new(0), attempt_timeout: config.attempt_timeout })
    }

    fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    pub(super) fn attempts(&self) -> u32 {
        self.attempts.load(Relaxed)
    }

    /// Counts one attempt, and waits for its response within the time limit.
    pub(super) async fn attempt<R, E: Into<BoxError>>(
        &self,
        response: impl Future<Output = Result<R, E>>,
    ) -> Result<R, Error> {
        self.attempts.fetch_add(1, Relaxed);
        let timed_out = |_| self.error(ErrorKind::TimedOut, None);
        let result = match self.attempt_timeout {
            Some(limit) => timeout(limit, response).await.map_err(timed_out)?,
            None => response.await,
        };
        result.map_err(|cause| self.error(ErrorKind::Failed, Some(cause.into())))
    }

    pub(super) fn receipt(&self, response: &HeaderMap) -> Receipt {
        let is_replay = policy::is_replay(response);
        Receipt {
            key: self.key.clone(),
            attempts: self.attempts(),
            is_replay,
            is_unfinished: policy::is_unfinished(response),
            is_redirected: false,
        }
    }

    fn error(&self, kind: ErrorKind, source: Option<BoxError>) -> Error {
        Error { kind, key: self.key.clone(), attempts: self.attempts(), source }
    }
}

/// The caller's key, under the rules by which a server reads it.
fn given_key(values: GetAll<'_, HeaderValue>) -> Result<Option<String>, InvalidName> {
    let mut values = values.iter().map(HeaderValue::as_bytes);
    let Some(first) = values.next() else { return Ok(None) };
    let key = key_from_header(first)?;
    Part::Key.check(&key)?;
    for other in values {
        if key_from_header(other)? != key {
            return Err(Part::Key.invalid(Problem::Ambiguous));
        }
    }
    Ok(Some(String::from_utf8_lossy(first.trim_ascii()).into_owned()))
}
