//! Tells a client what became of its key, and lets it cancel.

use std::{
    convert::Infallible,
    future::ready,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{
    Extensions, HeaderMap, HeaderValue, Method, Request, Response, StatusCode,
    header::{ALLOW, CACHE_CONTROL, IF_NONE_MATCH, RETRY_AFTER},
    request::Parts,
};
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};
use tower_service::Service;

use super::{
    Dialect, ResponseBody,
    config::Config,
    prefer::Preferences,
    protocol::Call,
    response::{
        Speaker, SpokeFor, json_response, rewritten,
        stored::{Stored, decode},
    },
};
use crate::{
    decision::SOON,
    engine::{
        Attempt, Buffer, CallerDigest, Cancellation, Effect, Protocol, Record,
        bound_to_another_caller,
        cancel::{Force, cancel},
        rfc3339, unreadable,
    },
    headers::IDEMPOTENCY_STATE,
    key::{Part, Problem},
    model::rejections::credentials_changed,
    operator::State,
    rejection::{Code, Rejection},
    store::RecordId,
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
            return Ok(json_response(status, &not_recorded(key)));
        };
        let mut response = json_response(status, &describe(&self.config, key, record)?);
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

/// One client's question about one key.
struct Inquiry<'a> {
    config: &'a Config,
    spellings: Vec<Spelling>,
}

/// One id that the key's record may have, and who the client is to that record.
struct Spelling {
    id: RecordId,
    caller: Option<CallerDigest>,
    credentials: Option<CallerDigest>,
    /// Whether a request that is still on its way could make its record here.
    takes_new_records: bool,
}

impl Spelling {
    fn allow(&self, record: &Record) -> Result<(), Rejection> {
        if record.data.request.has_other_credentials(self.credentials) {
            Err(credentials_changed())
        } else if record.is_hidden_from(self.caller) {
            Err(bound_to_another_caller())
        } else {
            Ok(())
        }
    }

    /// A job's value was never meant for a client.
    fn show(&self, record: Option<Box<Record>>) -> Result<Option<Box<Record>>, Rejection> {
        record.iter().try_for_each(|record| self.allow(record))?;
        Ok(record.filter(|record| record.protocol() != Protocol::Job))
    }
}

impl<'a> Inquiry<'a> {
    async fn new(config: &'a Config, head: &Parts, key: &str) -> Result<Self, Rejection> {
        Part::Key.check(key)?;
        let path = path_of_key(config, head)?;
        let new_spellings = config.key_source.new_spellings(key);
        let mut spellings = Vec::new();
        for spelling in config.key_source.spellings(key) {
            let id = config.record_id_at(head, path, &spelling)?;
            spellings.push(Spelling {
                caller: config.caller_of(&id, head)?,
                credentials: config.credentials_of(&id, head).await?,
                takes_new_records: new_spellings.contains(&spelling),
                id,
            });
        }
        Ok(Self { config, spellings })
    }

    /// The key's record. If its operation is under way, its end is waited for until `limit` has passed.
    async fn record(&self, limit: Option<Duration>) -> Result<Option<Box<Record>>, Rejection> {
        match (self.find().await?, limit) {
            (Some((spelling, record)), Some(limit)) if record.is_under_way() => {
                drop(record);
                spelling.show(self.config.engine.read_at_end(&spelling.id, limit).await?)
            }
            (found, _) => Ok(found.map(|(_, record)| record)),
        }
    }

    /// Cancels the key's operation, or else makes the key void in every spelling that a late request could
    /// take. Gives the answer, and the record that it is about.
    async fn cancel(&self, force: Force) -> Result<(Cancellation, Option<Box<Record>>), Rejection> {
        let engine = &self.config.engine;
        let found = self.find().await?;
        let targets = match found.filter(|(_, record)| record.state() != State::Cancelled) {
            Some((spelling, _)) => vec![spelling],
            // The layer prefers the earlier ones, where a void key would hide a record at a later one.
            None => self.spellings.iter().rev().filter(|it| it.takes_new_records).collect(),
        };
        let mut answer = (Cancellation::TooLate, None);
        for spelling in targets {
            let allow = |record: Record| {
                ready(match record.protocol() {
                    Protocol::Job => Err(bound_to_another_caller()),
                    _ => spelling.allow(&record),
                })
            };
            let cancellation = cancel(engine, &spelling.id, force, allow).await?;
            answer = (cancellation, spelling.show(engine.read(&spelling.id).await?)?);
            if cancellation != Cancellation::Cancelled {
                break;
            }
        }
        Ok(answer)
    }

    async fn find(&self) -> Result<Option<(&Spelling, Box<Record>)>, Rejection> {
        for spelling in &self.spellings {
            if let Some(record) = spelling.show(self.config.engine.read(&spelling.id).await?)? {
                return Ok(Some((spelling, record)));
            }
        }
        Ok(None)
    }
}

/// Where keys belong to one path each, the query names it.
fn path_of_key<'a>(config: &Config, head: &'a Parts) -> Result<&'a str, Rejection> {
    if config.renderer.dialect != Dialect::AgenticCommerce {
        return Ok("");
    }
    let mut parameters = head.uri.query().unwrap_or_default().split('&');
    let path = parameters.find_map(|parameter| parameter.strip_prefix("path="));
    // Any other text would name a key that no request has, and a cancel of it would stop nothing.
    let is_path = |path: &&str| percent_decode_str(path).next() == Some(b'/');
    let cause = "a key belongs to one endpoint here, and the query has no `path` that names it";
    path.filter(is_path).ok_or_else(|| Rejection::bad_input(Code::KeyInvalid, cause))
}

fn not_recorded(key: &str) -> Value {
    let message = "There is no record of this key now. That does not mean that its request did not \
                   run or never will: it may be on its way or running, or its record may have \
                   expired. To get an outcome, send the request again with the same key.";
    json!({"key": key, "state": "not_recorded", "message": message})
}

fn describe(config: &Config, key: &str, record: &Record) -> Result<Value, Rejection> {
    // A void key has had no request.
    let has_endpoint = !record.method().is_empty();
    let rewrite = |response| match &config.replay_hook {
        Some(hook) => rewritten(response, &**hook),
        None => response,
    };
    let mut described = json!({
        "key": key,
        "state": if record.is_undoing() { json!("undoing") } else { json!(record.state()) },
        "message": advice(record),
        "method": has_endpoint.then(|| record.method()),
        "path": has_endpoint.then(|| record.path()),
        "recorded_at": rfc3339(record.recorded_at()),
        "expires_at": record.expires_at().map(rfc3339),
        "resource_id": record.resource_id(),
        "response": record.reply().map(|stored| describe_reply(record, stored, rewrite)).transpose()?,
    });
    if described["state"] == "waiting"
        && let Some(interim) = record.data.journal.as_ref().and_then(|it| it.interim.as_ref())
    {
        described["interim_response"] = describe_reply(record, interim, |response| response)?;
    }
    Ok(described)
}

/// The response as a retry would get it.
fn describe_reply(
    record: &Record,
    reply: &Bytes,
    rewrite: impl FnOnce(Response<Bytes>) -> Response<Bytes>,
) -> Result<Value, Rejection> {
    let mut response = match decode(reply).map_err(|cause| unreadable(record.id(), cause))? {
        Stored::Whole(response) => response,
        Stored::WithoutBody { status, .. } => return Ok(json!({"status": status.as_u16()})),
    };
    let trailers = response.body_mut().trailers.take();
    let response = rewrite(response.map(|body| body.data));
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

fn advice(record: &Record) -> &'static str {
    match record.state() {
        _ if record.is_undoing() => {
            "An undo has been asked for, and may yet be too late. Ask again later."
        }
        State::InFlight => "The request is running. Ask again later.",
        State::Committed => "The request has run, and will not run again.",
        State::Unconfirmed => "The request may have had its effect. A new key could repeat it.",
        State::Failed => {
            "The request had no effect so far. It runs if it is sent again with this key."
        }
        State::Waiting => "The request has begun, and is waiting. Ask again later.",
        State::Cancelled => "Nothing of the request stands, and it will never run.",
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
