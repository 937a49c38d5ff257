//! Tells a client what became of its key.

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{
    HeaderMap, HeaderValue, Method, Request, Response, StatusCode,
    header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE},
    request::Parts,
};
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};
use tower_service::Service;

use super::{
    Dialect, IdempotencyLayer, ResponseBody,
    config::Config,
    protocol::Call,
    render::rewritten,
    stored::{Stored, decode},
};
use crate::{
    engine::{Buffer, Protocol, Record, bound_to_another_caller, rfc3339, unreadable},
    key::{Part, Problem},
    operator::State,
    rejection::{Code, Rejection},
    store::Store,
};

/// A service that answers `GET …/{key}` with that key's state and its stored response, as JSON.
///
/// It takes the scope and the caller from each request as its layer does, so mount it behind the same
/// authentication. It asks for no content: **whoever may use a scope can read its responses by their
/// keys alone**, unless the layer [binds keys to callers](IdempotencyLayer::bind_caller).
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
///     .route_service("/keys/{key}", layer.key_status());
/// ```
#[derive(Clone, Debug)]
pub struct KeyStatus(Arc<Config>);

impl<S: Store> IdempotencyLayer<S> {
    /// The service that tells this layer's clients what became of their keys.
    pub fn key_status(&self) -> KeyStatus {
        KeyStatus(self.config.clone())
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
        let (config, (head, _)) = (self.0.clone(), request.into_parts());
        Box::pin(async move {
            let mut response = match head.method {
                Method::GET | Method::HEAD => match config.status_of_key(&head).await {
                    Ok(response) => response,
                    Err(rejection) => config.reject(rejection, Call::Http, None, None),
                },
                _ => method_not_allowed(),
            };
            // The state changes, and a cache that goes by the URI would show it to other tenants.
            response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
            Ok(response.map(ResponseBody::buffered))
        })
    }
}

impl Config {
    async fn status_of_key(&self, head: &Parts) -> Result<Response<Bytes>, Rejection> {
        let segment = head.uri.path().rsplit('/').next().unwrap_or_default();
        let key = percent_decode_str(segment).decode_utf8();
        let key = key.map_err(|_| Part::Key.invalid(Problem::NotUtf8))?;
        Part::Key.check(&key)?;
        let path = self.path_of_key(head)?;
        for spelling in self.key_source.spellings(&key) {
            let id = self.record_id_at(head, &path, &spelling)?;
            let caller = self.caller_of(&id, head)?;
            match self.engine.read(&id).await? {
                Some(record) if record.is_hidden_from(caller) => {
                    return Err(bound_to_another_caller());
                }
                // A job's value was never meant for a client.
                Some(record) if record.protocol() != Protocol::Job => {
                    let described = json_response(StatusCode::OK, &self.describe(&key, &record)?);
                    // It holds the stored response, and so counts as a replay does.
                    if !Buffer::is_needed_for(described.body().len()) {
                        return Ok(described);
                    }
                    let mut buffer = self.engine.buffer(id.scope());
                    buffer.grow_to(described.body().len())?;
                    return Ok(described.map(|body| buffer.hold(body)));
                }
                _ => {}
            }
        }
        let message = "There is no record of this key now. That does not mean that its request did not \
                       run or never will: it may be on its way or running, or its record may have \
                       expired. To get an outcome, send the request again with the same key.";
        let answer = json!({"key": key, "state": "not_recorded", "message": message});
        Ok(json_response(StatusCode::NOT_FOUND, &answer))
    }

    /// Where keys belong to one path each, the query names it.
    fn path_of_key(&self, head: &Parts) -> Result<String, Rejection> {
        if self.renderer.dialect != Dialect::AgenticCommerce {
            return Ok(String::new());
        }
        let mut parameters = head.uri.query().unwrap_or_default().split('&');
        let path = parameters.find_map(|parameter| parameter.strip_prefix("path="));
        let cause = "a key belongs to one endpoint here, and the query has no `path` that names it";
        Ok(path.ok_or_else(|| Rejection::bad_input(Code::KeyInvalid, cause))?.to_owned())
    }

    fn describe(&self, key: &str, record: &Record) -> Result<Value, Rejection> {
        Ok(json!({
            "key": key,
            "state": record.state(),
            "message": advice(record.state()),
            "method": record.method(),
            "path": record.path(),
            "recorded_at": rfc3339(record.recorded_at()),
            "expires_at": record.expires_at().map(rfc3339),
            "resource_id": record.resource_id(),
            "response": record.reply().map(|reply| self.describe_reply(record, reply)).transpose()?,
        }))
    }

    /// The response as a retry would get it.
    fn describe_reply(&self, record: &Record, reply: &Bytes) -> Result<Value, Rejection> {
        let mut response = match decode(reply).map_err(|cause| unreadable(record.id(), cause))? {
            Stored::Whole(response) => response,
            Stored::WithoutBody { status, .. } => return Ok(json!({"status": status.as_u16()})),
        };
        let trailers = response.body_mut().trailers.take();
        let mut response = response.map(|body| body.data);
        if let Some(rewrite) = &self.replay_hook {
            response = rewritten(response, &**rewrite);
        }
        let mut described = json!({"status": response.status().as_u16(), "headers": describe_headers(response.headers())});
        match str::from_utf8(response.body()) {
            Ok(text) if record.protocol() == Protocol::Http => described["body"] = text.into(),
            _ => described["body_base64"] = BASE64_STANDARD.encode(response.body()).into(),
        }
        if let Some(trailers) = trailers {
            described["trailers"] = describe_headers(&trailers);
        }
        Ok(described)
    }
}

fn advice(state: State) -> &'static str {
    match state {
        State::InFlight => "The request is running. Ask again later.",
        State::Committed => "The request has run, and will not run again.",
        State::Unconfirmed => "The request may have had its effect. A new key could repeat it.",
        State::Failed => {
            "The request had no effect so far. It runs if it is sent again with this key."
        }
        State::Interrupted => {
            "The request is partly done. Send it again with this key to finish it."
        }
    }
}

/// The values of one name are joined, as HTTP allows.
fn describe_headers(headers: &HeaderMap) -> Value {
    let text = |value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
    let joined = |name| headers.get_all(name).iter().map(text).collect::<Vec<_>>().join(", ");
    headers.keys().map(|name| (name.to_string(), joined(name).into())).collect::<Map<_, _>>().into()
}

fn json_response(status: StatusCode, body: &Value) -> Response<Bytes> {
    let mut response = Response::new(body.to_string().into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

fn method_not_allowed() -> Response<Bytes> {
    let mut response = Response::default();
    *response.status_mut() = StatusCode::METHOD_NOT_ALLOWED;
    response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
    response
}
