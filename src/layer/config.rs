//! What a layer and its services share.

use std::{collections::HashMap, fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderName, Method, Response, request::Parts};

use super::{
    Dialect, KeepRequests, KeySource, Scope,
    accept::RespondAsync,
    credentials::{Credentials, SlowHash},
    protocol::grpc::Streaming,
    request::{full_uri, key_at},
    response::{Classifier, Renderer},
};
use crate::{
    engine::{CallerDigest, Engine, Resumption},
    fingerprint::Fingerprinter,
    rejection::Rejection,
    store::RecordId,
};

type ReplayHook = dyn Fn(&mut Response<Bytes>) + Send + Sync;
type Predicate = dyn Fn(&Parts) -> bool + Send + Sync;

/// Which requests are only observed.
#[derive(Clone)]
pub(crate) enum Observed {
    None,
    All,
    If(Arc<Predicate>),
}

#[derive(Clone)]
pub(crate) struct Config {
    pub(crate) engine: Engine,
    pub(crate) scope: Scope,
    pub(crate) caller: Option<Scope>,
    pub(crate) slow_hash: SlowHash,
    pub(crate) request_id_header: Option<HeaderName>,
    pub(crate) key_source: KeySource,
    pub(crate) requires_key: bool,
    pub(crate) observed: Observed,
    pub(crate) fingerprinter: Fingerprinter,
    pub(crate) read_timeout: Duration,
    /// By `package.Service/Method`. These come before what descriptors say.
    pub(crate) streams: HashMap<String, Streaming>,
    pub(crate) records_streams: bool,
    /// `None` unless a body with a `Content-Digest` may stream to its handler.
    pub(crate) max_upload_size: Option<u64>,
    pub(crate) classifier: Classifier,
    pub(crate) stores_cookies: bool,
    pub(crate) replay_hook: Option<Arc<ReplayHook>>,
    pub(crate) renderer: Renderer,
    pub(crate) keep: Option<Arc<KeepRequests>>,
    pub(crate) respond_async: Option<RespondAsync>,
}

impl Config {
    pub(crate) fn new(engine: Engine, scope: Scope) -> Self {
        Self {
            engine,
            scope,
            caller: None,
            slow_hash: SlowHash::new(),
            request_id_header: None,
            key_source: KeySource::default(),
            requires_key: false,
            observed: Observed::None,
            fingerprinter: Fingerprinter::new(),
            read_timeout: Duration::from_secs(30),
            streams: HashMap::new(),
            records_streams: false,
            max_upload_size: None,
            classifier: Classifier::default(),
            stores_cookies: false,
            replay_hook: None,
            renderer: Renderer::default(),
            keep: None,
            respond_async: None,
        }
    }

    /// Nothing in a call says whether it streams: only the layer's list and descriptors do.
    pub(crate) fn streaming(&self, path: &str) -> Option<Streaming> {
        let (service_at, _) = path.rmatch_indices('/').nth(1)?;
        let declared = self.streams.get(&path[service_at + 1..]).copied();
        #[cfg(feature = "grpc")]
        let declared =
            declared.or_else(|| match self.fingerprinter.get_descriptors()?.streams(path)? {
                (true, _) => Some(Streaming::Requests),
                (false, streams_responses) => streams_responses.then_some(Streaming::Responses),
            });
        declared
    }

    pub(crate) fn requires_key_for(&self, method: &Method) -> bool {
        self.requires_key && matches!(*method, Method::POST | Method::PATCH)
    }

    /// The finisher's request stands for an operation that was enforced, and so is never only observed.
    #[inline]
    pub(crate) fn observes(&self, head: &Parts) -> bool {
        let is_from_a_client = || head.extensions.get::<Resumption>().is_none();
        match &self.observed {
            Observed::None => false,
            Observed::All => is_from_a_client(),
            Observed::If(is_observed) => is_from_a_client() && is_observed(head),
        }
    }

    /// Whether an observed request's key may have been enforced: by this layer, or by one whose
    /// operation the finisher would go on with beside the request.
    pub(crate) fn may_have_enforced(&self) -> bool {
        matches!(self.observed, Observed::If(_)) || self.engine.settings().is_resumable()
    }

    pub(crate) fn record_id(&self, head: &Parts, key: &str) -> Result<RecordId, Rejection> {
        self.record_id_at(head, full_uri(head).path(), key)
    }

    /// The record that `key` would name if `head` had been sent to `path`.
    pub(crate) fn record_id_at(
        &self,
        head: &Parts,
        path: &str,
        key: &str,
    ) -> Result<RecordId, Rejection> {
        let scope = self.scope.of(head)?;
        Ok(match self.renderer.dialect {
            Dialect::AgenticCommerce => self.engine.id(&scope, &key_at(path, key)?),
            _ => self.engine.id(&scope, key),
        }?)
    }

    /// Whether only a request's credentials say who has sent it.
    pub(crate) fn binds_credentials(&self) -> bool {
        self.caller.is_none() && self.scope.can_be_named_by_anyone()
    }

    /// `None` unless this layer [binds credentials](Self::binds_credentials).
    pub(crate) async fn credentials_of(
        &self,
        id: &RecordId,
        head: &Parts,
    ) -> Result<Option<CallerDigest>, Rejection> {
        if !self.binds_credentials() {
            return Ok(None);
        }
        // A key in `x-client-token` is no credential, and a request for its status lacks that header.
        let holds_the_key =
            |name: &HeaderName| self.key_source.headers().any(|it| it == Some(name));
        let is_exempt =
            |name: &HeaderName| holds_the_key(name) || self.scope.header_name() == Some(name);
        Credentials::of(head, is_exempt).digest(id, &self.slow_hash).await.map(Some)
    }

    /// `None` unless this layer binds keys to their callers.
    pub(crate) fn caller_of(
        &self,
        id: &RecordId,
        head: &Parts,
    ) -> Result<Option<CallerDigest>, Rejection> {
        self.caller
            .as_ref()
            .map(|caller| Ok(CallerDigest::new(id, &caller.as_caller_of(head)?)))
            .transpose()
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("scope", &self.scope)
            .field("key_source", &self.key_source)
            .field("requires_key", &self.requires_key)
            .field("dialect", &self.renderer.dialect)
            .field("engine", &self.engine)
            .finish_non_exhaustive()
    }
}
