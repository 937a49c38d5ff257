//! Reads a request, and finds its record, its content and its caller. Nothing is claimed here, so a
//! bad request leaves no trace.

mod body;
mod key;
mod read;
mod scope;
mod upload;

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Uri, request::Parts, uri::Authority};

pub use self::{body::RequestBody, key::KeySource, scope::Scope};
use self::{key::Key, read::BodyReader};
pub(crate) use self::{key::key_at, read::Fault, scope::UNKNOWN_SCOPE, upload::Upload};
use super::{accept::Acceptance, body::Readable, config::Config, nesting, protocol::Call};
use crate::{
    engine::{self, Attempt, CallerDigest, Reply, Resumption, limits},
    fingerprint::Content,
    key::InvalidName,
    model::trace::TraceParent,
    rejection::Rejection,
    store::RecordId,
};

/// A longer request id is cut to this many characters.
const MAX_REQUEST_ID_CHARS: usize = 255;

/// A request extension that stands for the body in the fingerprint, so that the body streams to the
/// handler unbuffered and without a size limit.
///
/// Insert it outside the layer. The layer trusts it: the handler should check it against the body.
///
/// ```
/// use tower_idempotency::BodyDigest;
///
/// # let (mut request, sha256_of_upload) = (http::Request::new(()), [0; 32]);
/// request.extensions_mut().insert(BodyDigest::from_bytes(sha256_of_upload));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BodyDigest([u8; 32]);

impl BodyDigest {
    /// Any 32 bytes that differ whenever the bodies do.
    pub const fn from_bytes(digest: [u8; 32]) -> Self {
        Self(digest)
    }
}

/// What the head says of a request that has a key, may have one in its body, needs one, or is an upload.
pub(crate) struct Intake {
    pub(crate) call: Call,
    pub(crate) key_in_head: Result<Option<Key>, InvalidName>,
    pub(crate) looks_in_body: bool,
}

impl Intake {
    /// `None` for a request that passes through untouched.
    #[inline]
    pub(crate) fn of(config: &Config, head: &Parts) -> Option<Self> {
        if matches!(head.method, Method::GET | Method::HEAD | Method::OPTIONS | Method::TRACE) {
            return None;
        }
        let key_in_head = config.key_source.find_in_head(head);
        // The finisher's request must never pass through, where nothing would keep it from running twice.
        let is_keyless =
            matches!(key_in_head, Ok(None)) && head.extensions.get::<Resumption>().is_none();
        let takes_uploads = config.max_upload_size.is_some();
        if is_keyless && !config.requires_key && !takes_uploads && config.key_source.is_in_head() {
            return None;
        }
        let call = Call::of(&head.headers, || config.streaming(head.uri.path()));
        let looks_in_body =
            config.key_source.reads_body(head, call.protocol(), &config.fingerprinter);
        let is_checked_upload = takes_uploads
            && matches!(call, Call::Http)
            && call.check_head(&head.headers).is_ok()
            && !config.observes(head);
        let is_of_no_concern =
            !looks_in_body && !is_checked_upload && !config.requires_key_for(&head.method);
        if is_keyless && (is_of_no_concern || call.streams_requests()) {
            return None;
        }
        Some(Self { call, key_in_head, looks_in_body })
    }
}

/// A request that is of concern to the layer, on its way to its handler.
pub(crate) struct Incoming<B> {
    pub(crate) config: Arc<Config>,
    pub(crate) head: Parts,
    pub(crate) body: RequestBody<B>,
    pub(crate) call: Call,
    /// The key as the response echoes it, once it is known to be valid.
    pub(crate) echo: Option<HeaderValue>,
    /// `None` unless the request may be answered 202.
    pub(crate) acceptance: Option<Arc<Acceptance>>,
}

/// Reading. The async methods take `&mut self`, so that a body need not be `Sync`.
impl<B: Readable> Incoming<B> {
    /// Reads the request and checks all that can be wrong with it. Gives no id for one that turns out
    /// to pass through.
    pub(crate) async fn prepare(&mut self, intake: Intake) -> Result<Option<RecordId>, Rejection> {
        let (mut key, looks_in_body) = (intake.key_in_head?, intake.looks_in_body);
        let mut id = self.record_id(key.as_ref())?;
        if looks_in_body {
            // An HTTP request whose body may hold no key is refused only once one is found there.
            if key.is_some() || !matches!(self.call, Call::Http) {
                self.call.check_head(&self.head.headers)?;
            }
            self.read_body(false).await?;
            self.find_key_in(self.body.bytes(), &mut key)?;
            id = self.record_id(key.as_ref())?;
        }
        if key.is_some() || !looks_in_body {
            self.call.check_head(&self.head.headers)?;
        }

        // Before the body is read, since an outer layer's limits are the ones that apply to it.
        if let (Some(id), Some(key)) = (&mut id, &key) {
            if key.may_be_respelled()
                && let Some(earlier) = Box::pin(self.earlier_record(key)).await?
            {
                *id = earlier;
            }
            let (config, head) = (&*self.config, &self.head);
            if let Some(outer) = head.extensions.get::<Attempt>()
                && Box::pin(nesting::is_claimed_outside(config, id, head, outer)).await?
            {
                return Ok(None);
            }
        }
        if self.head.extensions.get().is_some_and(|it: &Resumption| id.as_ref() != Some(&it.id)) {
            return Err(engine::misconfigured(
                "the finisher's request does not have the namespace, scope and key that it was \
                 recorded with; keep the headers and the caller that they come from",
            ));
        }
        if id.is_none() && self.config.requires_key_for(&self.head.method) {
            return Err(self.config.key_source.missing());
        }
        if id.is_some() && self.head.extensions.get::<BodyDigest>().is_none() {
            if !looks_in_body {
                self.read_body(true).await?;
            }
            self.call.check_body(self.body.bytes())?;
        }
        if id.is_none() && !looks_in_body {
            let reader = BodyReader::new(&self.config, &self.head, self.call);
            Box::pin(reader.check_keyless(&mut self.body)).await?;
        }
        Ok(id)
    }

    /// Whether the key, which may be in `body`, has a record that no layer further out has claimed.
    pub(crate) async fn has_record(
        &mut self,
        mut key: Option<Key>,
        body: Option<Bytes>,
    ) -> Result<bool, Rejection> {
        if let Some(body) = body {
            self.find_key_in(&body, &mut key)?;
        }
        let Some(key) = key else { return Ok(false) };
        let earlier = self.earlier_record(&key).await?;
        let id = earlier.map_or_else(|| self.config.record_id(&self.head, &key.text()?), Ok)?;
        if self.head.extensions.get().is_some_and(|outer| nesting::is_held_by(outer, &id)) {
            return Ok(false);
        }
        self.config.engine.has_record(&id).await
    }

    /// Lets a refusal reach a client that is still sending an upload.
    pub(crate) async fn drain_body(&mut self) {
        BodyReader::new(&self.config, &self.head, self.call).drain(self.body.take()).await;
    }

    async fn read_body(&mut self, may_stream: bool) -> Result<(), Rejection> {
        let reader = BodyReader::new(&self.config, &self.head, self.call);
        reader.read(&mut self.body, may_stream).await
    }

    /// The record that `key` has under one of its earlier spellings, if any.
    async fn earlier_record(&mut self, key: &Key) -> Result<Option<RecordId>, Rejection> {
        for spelling in key.earlier_spellings().collect::<Vec<_>>() {
            let id = self.config.record_id(&self.head, spelling)?;
            if self.config.engine.has_record(&id).await? {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }
}

impl<B> Incoming<B> {
    pub(crate) fn new(config: Arc<Config>, head: Parts, body: RequestBody<B>, call: Call) -> Self {
        Self { config, head, body, call, echo: None, acceptance: None }
    }

    pub(crate) fn into_request(self) -> Request<RequestBody<B>> {
        Request::from_parts(self.head, self.body)
    }

    /// A copy for an application's hook to look at.
    pub(crate) fn to_request(&self) -> Request<Bytes> {
        Request::from_parts(self.head.clone(), self.body.bytes().clone())
    }

    /// How many bytes its fingerprint may have to go through.
    pub(crate) fn weight(&self) -> usize {
        self.call.weight(&self.head.headers, self.body.bytes())
    }

    /// What the record keeps of this request. `recorded` is the request that the key already has.
    pub(crate) async fn describe(
        &mut self,
        id: &RecordId,
        recorded: Option<&engine::Request>,
    ) -> Result<engine::Request, Rejection> {
        let request = if limits::is_large(self.weight()) {
            let body = RequestBody::<()>::buffered(self.body.bytes().clone().into());
            let copy =
                Box::new(Incoming::new(self.config.clone(), self.head.clone(), body, self.call));
            let recorded = recorded.cloned().map(Box::new);
            Box::pin(limits::off_the_workers(move || copy.fingerprint(recorded.as_deref()))).await?
        } else {
            self.fingerprint(recorded)
        };
        self.identify(request?, id).await
    }

    /// What the finisher would need of this request, if the layer keeps requests.
    pub(crate) fn keep(&self, id: &RecordId) -> Option<Bytes> {
        let (config, head) = (&self.config, &self.head);
        let keep = config.keep.as_ref().filter(|_| config.engine.settings().is_resumable())?;
        let read_by_the_layer =
            config.key_source.headers().flatten().chain(config.scope.header_name());
        let read_by_the_layer = read_by_the_layer.chain(config.fingerprinter.get_headers());
        let kept = if self.body.loan().is_some() || head.extensions.get::<BodyDigest>().is_some() {
            Err("its body streams to the handler")
        } else {
            keep.encode(head, self.body.bytes(), read_by_the_layer)
        };
        let warn =
            |cause: &&str| tracing::warn!(?id, cause, "a request is not kept for the finisher");
        Some(config.engine.count_as_buffered(id.scope(), kept.inspect_err(warn).ok()?))
    }

    fn record_id(&mut self, key: Option<&Key>) -> Result<Option<RecordId>, Rejection> {
        let Some(key) = key else { return Ok(None) };
        let id = self.config.record_id(&self.head, &key.text()?)?;
        self.echo = Some(key.0.clone());
        Ok(Some(id))
    }

    fn find_key_in(&self, body: &Bytes, found: &mut Option<Key>) -> Result<(), Rejection> {
        let Config { key_source, fingerprinter, .. } = &*self.config;
        key_source.find_in_body(&self.head, body, self.call.protocol(), fingerprinter, found)
    }

    fn fingerprint(
        &self,
        recorded: Option<&engine::Request>,
    ) -> Result<engine::Request, Rejection> {
        // tonic answers `INTERNAL` to a message that it cannot decode, which would leave the key
        // unknown. The fingerprint's own pass over the message finds that out.
        let content = content_of(&self.head, self.body.bytes()).must_decode();
        let given = self.head.extensions.get().map(|BodyDigest(digest)| *digest);
        let digest = self.body.loan().and_then(|loan| loan.digest()).or(given);
        let content = digest.map_or(content, |digest| content.body_digest(digest));
        let (protocol, fingerprinter) = (self.call.protocol(), &self.config.fingerprinter);
        let needs_outline = self.config.engine.settings().needs_outlines();
        Ok(engine::Request::of(protocol, content, fingerprinter, recorded, needs_outline)?)
    }

    /// Adds to `request` its sender, its id and its trace, as far as the layer asks for them.
    async fn identify(
        &mut self,
        mut request: engine::Request,
        id: &RecordId,
    ) -> Result<engine::Request, Rejection> {
        let (config, head) = (&self.config, &self.head);
        // The finisher's request stands for the recorded one, whoever had sent that.
        if head.extensions.get::<Resumption>().is_none() {
            request.credentials = config.credentials_of(id, head).await?;
            if let Some(caller) = config.caller_of(id, head)? {
                request.extras_mut().caller = Some(caller);
            }
        }
        if let Some(value) =
            config.request_id_header.as_ref().and_then(|name| head.headers.get(name))
        {
            let text = String::from_utf8_lossy(value.as_bytes());
            request.extras_mut().request_id =
                Some(text.trim().chars().take(MAX_REQUEST_ID_CHARS).collect());
        }
        if config.engine.settings().is_resumable()
            && let Some(header) = head.headers.get("traceparent")
        {
            request.extras_mut().trace = TraceParent::parse(header.as_bytes());
        }
        Ok(request)
    }
}

impl Incoming<()> {
    /// Records `reply` as the result of a request that an earlier system has answered.
    pub(crate) async fn import(
        config: Arc<Config>,
        request: Request<Option<Bytes>>,
        reply: Reply,
    ) -> Result<bool, Rejection> {
        let (head, body) = request.into_parts();
        let (call, has_body) = (Call::of(&head.headers, || None), body.is_some());
        let body = RequestBody::buffered(body.unwrap_or_default().into());
        let mut this = Self::new(config.clone(), head, body, call);
        let mut key = config.key_source.find_in_head(&this.head)?;
        if has_body
            && config.key_source.reads_body(&this.head, call.protocol(), &config.fingerprinter)
        {
            this.find_key_in(this.body.bytes(), &mut key)?;
        }
        let id = this.record_id(key.as_ref())?.ok_or_else(|| config.key_source.missing())?;
        let mut request = if has_body {
            this.describe(&id, None).await?
        } else {
            this.identify(with_any_content(&this.head, call), &id).await?
        };
        // Few systems keep credentials. Without them the record is bound to none, or no retry would get it.
        request.credentials.take_if(|it| *it == CallerDigest::NO_CREDENTIALS);
        config.engine.import_request(&id, request, reply).await
    }
}

/// What a record keeps of a request whose body is not known.
pub(crate) fn with_any_content(head: &Parts, call: Call) -> engine::Request {
    engine::Request::with_any_content(call.protocol(), method_and_path(head))
}

/// The pattern that a request has matched, if a router has said.
pub(crate) struct Route {
    #[cfg(feature = "axum")]
    pattern: Option<axum::extract::MatchedPath>,
}

impl Route {
    #[cfg_attr(not(feature = "axum"), expect(unused_variables))]
    pub(crate) fn of(head: &Parts) -> Self {
        Self {
            #[cfg(feature = "axum")]
            pattern: head.extensions.get().cloned(),
        }
    }

    /// What stands for a request's handler: its method, and the pattern or else its path.
    pub(crate) fn name(&self, (method, path): (&str, &str)) -> String {
        // Behind a wildcard there may be many handlers.
        #[cfg(feature = "axum")]
        if let Some(pattern) = self.pattern.as_ref().filter(|it| !it.as_str().contains("{*")) {
            return format!("{method} {}", pattern.as_str());
        }
        format!("{method} {path}")
    }
}

pub(crate) fn method_and_path(head: &Parts) -> (&str, &str) {
    (head.method.as_str(), full_uri(head).path())
}

/// The URI as the client sent it. `Router::nest` strips a prefix that tells endpoints apart.
pub(crate) fn full_uri(head: &Parts) -> &Uri {
    #[cfg(feature = "axum")]
    if let Some(axum::extract::OriginalUri(uri)) = head.extensions.get() {
        return uri;
    }
    &head.uri
}

fn content_of<'a>(head: &'a Parts, body: &'a Bytes) -> Content<'a> {
    Content::new(head.method.as_str(), full_uri(head).path(), body)
        .query(head.uri.query().unwrap_or_default())
        .authority(head.uri.authority().map(Authority::as_str))
        .headers(&head.headers)
}
