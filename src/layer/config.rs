//! What a layer and its services share.

use std::{collections::HashMap, fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderName, Response, request::Parts};

use super::{
    KeySource, Scope, classify::Classifier, kept::KeepRequests, protocol::grpc::Streaming,
    render::Renderer,
};
use crate::{engine::Engine, fingerprint::Fingerprinter};

type ReplayHook = dyn Fn(&mut Response<Bytes>) + Send + Sync;
type Predicate = dyn Fn(&Parts) -> bool + Send + Sync;

#[derive(Clone)]
pub(super) struct Config {
    pub(super) engine: Engine,
    pub(super) scope: Scope,
    pub(super) caller: Option<Scope>,
    pub(super) request_id_header: Option<HeaderName>,
    pub(super) key_source: KeySource,
    pub(super) requires_key: bool,
    pub(super) is_observed: Option<Arc<Predicate>>,
    pub(super) fingerprinter: Fingerprinter,
    pub(super) read_timeout: Duration,
    /// By `package.Service/Method`. These come before what descriptors say.
    pub(super) streams: HashMap<String, Streaming>,
    pub(super) records_streams: bool,
    /// `None` unless a body with a `Content-Digest` may stream to its handler.
    pub(super) max_upload_size: Option<u64>,
    pub(super) classifier: Classifier,
    pub(super) stores_cookies: bool,
    pub(super) replay_hook: Option<Arc<ReplayHook>>,
    pub(super) renderer: Renderer,
    pub(super) keep: Option<Arc<KeepRequests>>,
}

impl Config {
    pub(super) fn new(engine: Engine, scope: Scope) -> Self {
        Self {
            engine,
            scope,
            caller: None,
            request_id_header: None,
            key_source: KeySource::default(),
            requires_key: false,
            is_observed: None,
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
        }
    }

    /// Nothing in a call says whether it streams: only the layer's list and descriptors do.
    pub(super) fn streaming(&self, path: &str) -> Option<Streaming> {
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
