//! Tells a client what became of its key, and lets it cancel.

mod describe;
mod inquiry;

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{
    Extensions, HeaderMap, HeaderValue, Method, Request, Response, StatusCode,
    header::{ALLOW, CACHE_CONTROL, IF_NONE_MATCH, RETRY_AFTER},
    request::Parts,
};
use percent_encoding::percent_decode_str;
use tower_service::Service;

use self::inquiry::Inquiry;
use super::{
    ResponseBody,
    config::Config,
    prefer::Preferences,
    protocol::Call,
    response::{Speaker, SpokeFor, json_response},
};
use crate::{
    decision::SOON,
    engine::{Attempt, Buffer, Cancellation, Effect, Record, cancel::Force},
    headers::IDEMPOTENCY_STATE,
    key::{Part, Problem},
    operator::State,
    rejection::{Code, Rejection},
};

/// A service that answers `GET …/{key}` with that key's state and its stored response, as JSON. With
/// `Prefer: wait=N` it first waits up to `N` seconds, and at most 30, for the operation to end.
///
/// It takes the scope, the caller and the credentials from each request as its layer does, so mount it
/// behind the same authentication. It asks for no content: whoever could get a replay can read that
/// response by its key alone.
///
/// ```
/// use axum::{Router, routing::post};
/// use tower_idempotency::{IdempotencyLayer, MemoryStore, Scope};
///
/// #[derive(Clone)]
/// struct User(u64);
///
/// let layer = IdempotencyLayer::new(MemoryStore::new(), Scope::extension(|user: &User| user.0));
/// let app: Router = Router::new()
///     .route("/charges", post(async || "charged").layer(layer.clone()))
///     .route_service("/keys/{key}", layer.key_status().cancelling());
/// ```
#[derive(Clone, Debug)]
pub struct KeyStatus {
    config: Arc<Config>,
    is_cancelling: bool,
}

impl KeyStatus {
    pub(crate) fn new(config: Arc<Config>) -> Self {
        Self { config, is_cancelling: false }
    }

    /// Also answers `DELETE …/{key}`, which [cancels](crate::manual::undoing#cancelling-by-key) for whoever
    /// could read the key's state.
    #[must_use]
    pub fn cancelling(self) -> Self {
        Self { is_cancelling: true, ..self }
    }

    /// Does what `DELETE` does, for the caller of a method of your own. With tonic, pass
    /// `request.metadata().as_ref()` and `request.extensions()`.
    ///
    /// # Errors
    ///
    /// If the key is another caller's, with `IN_FLIGHT` while a handler without steps is running, and if the
    /// store fails.
    pub async fn cancel(
        &self,
        key: &str,
        headers: &HeaderMap,
        extensions: &Extensions,
    ) -> Result<Cancellation, Rejection> {
        self.cancel_for(key, Force::Undo, head_of(headers, extensions)).await
    }

    /// Like [`cancel`](Self::cancel), but it never disturbs an operation. Unless the answer is `Cancelled`,
    /// the key has one, and a retry of its call gets the outcome.
    ///
    /// # Errors
    ///
    /// As [`cancel`](Self::cancel).
    pub async fn void(
        &self,
        key: &str,
        headers: &HeaderMap,
        extensions: &Extensions,
    ) -> Result<Cancellation, Rejection> {
        self.cancel_for(key, Force::Void, head_of(headers, extensions)).await
    }

    async fn cancel_for(
        &self,
        key: &str,
        force: Force,
        head: Parts,
    ) -> Result<Cancellation, Rejection> {
        Ok(Inquiry::new(&self.config, &head, key).await?.cancel(force).await?.0)
    }

    async fn answer(&self, head: &Parts) -> Result<Response<Bytes>, Rejection> {
        let segment = head.uri.path().rsplit('/').next().unwrap_or_default();
        let key = percent_decode_str(segment).decode_utf8();
        let key = key.map_err(|_| Part::Key.invalid(Problem::NotUtf8))?;
        let inquiry = Inquiry::new(&self.config, head, &key).await?;
        if head.method != Method::DELETE {
            let record = inquiry.record(Preferences::of(&head.headers).wait).await?;
            let status = if record.is_some() { StatusCode::OK } else { StatusCode::NOT_FOUND };
            return self.respond(status, &key, record.as_deref());
        }
        // No key has an entity tag, so any condition is taken for `*`: a misspelt one must not undo.
        let force =
            if head.headers.contains_key(IF_NONE_MATCH) { Force::Void } else { Force::Undo };
        let record = match inquiry.cancel(force).await {
            Ok((_, record)) => record,
            // The key is locked or contended, and may not be void in every spelling.
            Err(busy) if force == Force::Void && busy.code() == Code::InFlight => {
                inquiry.record(None).await?.filter(|it| it.state() != State::Cancelled)
            }
            Err(rejection) => return Err(rejection),
        };
        // The record has been read since the cancel, so its state may be the later one.
        let status = match record.as_deref() {
            Some(record) if record.state() == State::Cancelled => StatusCode::OK,
            _ if force == Force::Void => StatusCode::PRECONDITION_FAILED,
            Some(record) if record.is_undoing() => StatusCode::ACCEPTED,
            _ => StatusCode::CONFLICT,
        };
        self.respond(status, &key, record.as_deref())
    }

    fn respond(
        &self,
        status: StatusCode,
        key: &str,
        record: Option<&Record>,
    ) -> Result<Response<Bytes>, Rejection> {
        let Some(record) = record else {
            return Ok(json_response(status, &describe::not_recorded(key)));
        };
        let mut response = json_response(status, &describe::record(&self.config, key, record)?);
        if status == StatusCode::ACCEPTED {
            let headers = response.headers_mut();
            headers.insert(IDEMPOTENCY_STATE, HeaderValue::from_static("undoing"));
            headers.insert(RETRY_AFTER, SOON.as_secs().into());
        }
        // It holds the stored response, and so counts as a replay does.
        if !Buffer::is_needed_for(response.body().len()) {
            return Ok(response);
        }
        let mut buffer = self.config.engine.buffer(record.scope());
        buffer.grow_to(response.body().len())?;
        Ok(response.map(|body| buffer.hold(body)))
    }

    fn allows(&self, method: &Method) -> bool {
        matches!(*method, Method::GET | Method::HEAD)
            || self.is_cancelling && method == Method::DELETE
    }

    fn method_not_allowed(&self) -> Response<Bytes> {
        let allowed = if self.is_cancelling { "GET, HEAD, DELETE" } else { "GET, HEAD" };
        let mut response = Response::default();
        *response.status_mut() = StatusCode::METHOD_NOT_ALLOWED;
        response.headers_mut().insert(ALLOW, HeaderValue::from_static(allowed));
        response
    }
}

impl<B> Service<Request<B>> for KeyStatus {
    type Response = Response<ResponseBody<String>>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (this, (head, _)) = (self.clone(), request.into_parts());
        Box::pin(async move {
            let mut response = if this.allows(&head.method) {
                let reject = |it| this.config.renderer.reject(it, Call::Http, None, None);
                this.answer(&head).await.unwrap_or_else(reject)
            } else {
                this.method_not_allowed()
            };
            // The state changes, and a cache that goes by the URI would show it to other tenants.
            response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
            // A cancel is safe to repeat, so a layer around this service is to store nothing of it.
            if let Some(outer) = head.extensions.get().map(Attempt::attempt_id) {
                let (extensions, effect) = (response.extensions_mut(), Some(Effect::Refused));
                SpokeFor::label(extensions, Speaker::Handler, Some(outer), effect);
            }
            Ok(response.map(ResponseBody::buffered))
        })
    }
}

fn head_of(headers: &HeaderMap, extensions: &Extensions) -> Parts {
    let (mut head, ()) = Request::new(()).into_parts();
    (head.headers, head.extensions) = (headers.clone(), extensions.clone());
    head
}
