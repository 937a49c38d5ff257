//! The layer and its setters.

use std::{fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, Request, Response, StatusCode, request::Parts, response};
use http_body::Body;
use tower_layer::Layer;
use tower_service::Service;

use super::{
    Dialect, Idempotency, KeepRequests, KeptBody, KeySource, KeyStatus, Scope,
    accept::RespondAsync,
    config::{Config, Observed},
    protocol::grpc::Streaming,
    request::Incoming,
};
use crate::{
    engine::{Effect, Engine, NotDrained, Reconciler, Reply},
    fingerprint::{Fingerprinter, Selection},
    rejection::{Code, Rejection},
    store::{Store, TransactionalStore},
    validate::{header_name, nonzero},
};

/// Makes the requests of a service safe to retry.
///
/// A keyed request runs once. Its retries get the stored response, a racing duplicate is braked, its
/// key is refused for other content, and if its outcome is unknown it is never blindly run again.
///
/// **A replay skips everything inside this layer**, so authenticate outside it. See [`Scope`].
///
/// ```
/// use axum::{Router, routing::post};
/// use std::time::Duration;
/// use tower_idempotency::{IdempotencyLayer, MemoryStore, Scope};
///
/// # #[derive(Clone)] struct User(u64);
/// let layer = IdempotencyLayer::new(MemoryStore::new(), Scope::extension(|user: &User| user.0));
///
/// // Clones share the store, and can differ in their settings.
/// let strict = layer.clone().require_key().wait(Duration::from_secs(2));
///
/// let app: Router = Router::new()
///     .route("/charges", post(async || "charged").layer(strict))
///     .route("/notes", post(async || "noted").layer(layer));
/// ```
#[must_use]
pub struct IdempotencyLayer<S: Store> {
    store: Arc<S>,
    pub(crate) config: Arc<Config>,
}

impl<S: Store> IdempotencyLayer<S> {
    /// A layer that keeps its records in `store`, apart for each `scope`.
    pub fn new(store: S, scope: Scope) -> Self {
        let store = Arc::new(store);
        Self { config: Arc::new(Config::new(Engine::on_shared(store.clone()), scope)), store }
    }

    /// The store.
    pub fn store(&self) -> &S {
        &self.store
    }

    /// The engine, with this layer's settings: for its [sweep](Engine::sweep), its
    /// [operator API](Engine::operator) and jobs.
    pub fn engine(&self) -> &Engine {
        &self.config.engine
    }

    /// Waits for the operations of this layer and its clones. See [`Engine::drain`].
    pub async fn drain(&self) {
        self.engine().drain().await;
    }

    /// The same, for at most `limit`.
    ///
    /// # Errors
    ///
    /// If operations are left. See [`Engine::drain_within`].
    pub async fn drain_within(&self, limit: Duration) -> Result<(), NotDrained> {
        self.engine().drain_within(limit).await
    }

    /// The service that tells this layer's clients what became of their keys.
    pub fn key_status(&self) -> KeyStatus {
        KeyStatus::new(self.config.clone())
    }

    /// Looks for interrupted operations every `interval`, for ever, and sends their kept requests to
    /// `app` again. Spawn it, on one replica or on all. It may be dropped at any point. It also
    /// does all that [`Engine::sweep`] does, and [`drain`](Self::drain) stops it.
    ///
    /// `app` is the router with this layer and its full paths, but without the authentication around it:
    /// the requests have no credentials, and get their identity from [`KeepRequests::caller`]. It gets
    /// every kept request of the layer's namespace, so services that share a store need a namespace each.
    /// Leave any other idempotency layer out of `app`, also one that only observes.
    ///
    /// ```
    /// use axum::{Router, routing::post};
    /// use std::time::Duration;
    /// use tower_idempotency::{IdempotencyLayer, KeepRequests, MemoryStore, Scope};
    ///
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// # async fn checkout() {}
    /// # #[derive(Clone)] struct User(u64);
    /// let layer = IdempotencyLayer::new(MemoryStore::new(), Scope::extension(|user: &User| user.0))
    ///     .resumable()
    ///     .keep_requests(KeepRequests::new().caller(
    ///         |request| request.extensions.get().map(|user: &User| user.0),
    ///         |id, request| _ = request.extensions.insert(User(id)),
    ///     ));
    /// let app: Router = Router::new().route("/orders", post(checkout).layer(layer.clone()));
    /// tokio::spawn(layer.finisher(app.clone(), Duration::from_secs(1)));
    /// # }
    /// ```
    ///
    /// # Panics
    ///
    /// If the layer is not [`resumable`](Self::resumable), does not [`keep_requests`](Self::keep_requests),
    /// if its scope is an [extension](Scope::extension) and no [caller](KeepRequests::caller) is kept, or
    /// if `interval` is zero.
    #[track_caller]
    pub fn finisher<App, B>(
        &self,
        app: App,
        interval: Duration,
    ) -> impl Future<Output = ()> + Send + use<S, App, B>
    where
        App: Service<Request<KeptBody>, Response = Response<B>, Future: Send>
            + Clone
            + Send
            + 'static,
        B: Body<Data: Send> + Send + 'static,
    {
        let keep = self.config.keep.clone().filter(|_| self.engine().settings().is_resumable());
        let keep =
            keep.expect("a finisher needs a layer with `resumable()` and `keep_requests(..)`");
        assert!(
            keep.keeps_caller() || !self.config.scope.is_extension(),
            "the finisher's requests would have no scope, which comes from an extension; save and \
             restore that with `KeepRequests::caller`"
        );
        self.engine().finisher(keep.finisher(app), interval)
    }

    /// Records a request that an earlier system has answered, so that its retries get `reply`. Gives
    /// `false`, and changes nothing, if the key already has a record.
    ///
    /// Build `request` as this layer would have got it: with its full path, its key, and whatever its
    /// scope and its caller come from. Without credentials, the record is bound to none. If its body was not kept, give `None`. Every request with that
    /// key, method and path then counts as its retry.
    ///
    /// ```
    /// use tower_idempotency::{IdempotencyLayer, MemoryStore, Reply, Scope};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # #[derive(Clone)] struct User(u64);
    /// let layer = IdempotencyLayer::new(MemoryStore::new(), Scope::extension(|user: &User| user.0));
    /// let request = http::Request::post("/charges")
    ///     .extension(User(7))
    ///     .header("idempotency-key", "order-17")
    ///     .header("content-type", "application/json")
    ///     .body(Some(r#"{"amount": 100}"#.into()))?;
    /// let reply = Reply::json(http::StatusCode::CREATED, &serde_json::json!({"id": "ch_1"}))?;
    /// assert!(layer.import(request, reply).await?);
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// If the layer would refuse the request, or if the store fails. The call can be repeated.
    pub async fn import(
        &self,
        request: Request<Option<Bytes>>,
        reply: Reply,
    ) -> Result<bool, Rejection> {
        Incoming::import(self.config.clone(), request, reply).await
    }

    fn configure(mut self, change: impl FnOnce(&mut Config)) -> Self {
        change(Arc::make_mut(&mut self.config));
        self
    }
}

/// Offers setters of the config's `$field` on the layer. Their checks and docs stay with `$owner`.
macro_rules! forward_setters {
    ($field:ident: $owner:ident; $($(#[$attr:meta])* fn $name:ident($($arg:ident: $type:ty),*);)*) => {$(
        $(#[$attr])*
        #[doc = concat!("See [`", stringify!($owner), "::", stringify!($name), "`].")]
        #[track_caller]
        pub fn $name(self, $($arg: $type),*) -> Self {
            let changed = $owner::$name(self.config.$field.clone(), $($arg),*);
            self.configure(|config| config.$field = changed)
        }
    )*};
}

/// Keys and callers. Every setter panics at once on a value that makes no sense.
impl<S: Store> IdempotencyLayer<S> {
    /// Where keys are found, instead of the `Idempotency-Key` header.
    pub fn key_source(self, source: KeySource) -> Self {
        self.configure(|config| config.key_source = source)
    }

    /// Refuses a POST or PATCH without a key. By default it passes through, unprotected.
    pub fn require_key(self) -> Self {
        self.configure(|config| config.requires_key = true)
    }

    /// Binds each key to the caller that first used it, such as one user of a tenant. Another caller in
    /// the same scope gets a conflict, and not the response.
    ///
    /// The caller is read as a scope is, and a keyed request without one is refused. Credentials then
    /// no longer count, so a retry may come with a new token. Records from before this was set are bound
    /// to no caller.
    ///
    /// ```
    /// use tower_idempotency::{IdempotencyLayer, MemoryStore, Scope};
    ///
    /// #[derive(Clone)]
    /// struct User {
    ///     id: u64,
    ///     account_id: u64,
    /// }
    ///
    /// let account = Scope::extension(|user: &User| user.account_id);
    /// let layer = IdempotencyLayer::new(MemoryStore::new(), account)
    ///     .bind_caller(Scope::extension(|user: &User| user.id));
    /// ```
    pub fn bind_caller(self, caller: Scope) -> Self {
        self.configure(|config| config.caller = Some(caller))
    }

    /// Has each record keep this header of its first request, such as `x-request-id` or `traceparent`, as
    /// its [`request_id`](crate::Record::request_id). It does not count as content.
    ///
    /// # Panics
    ///
    /// If `name` is not a valid header name.
    #[track_caller]
    pub fn request_id_header(self, name: impl AsRef<str>) -> Self {
        let name = header_name(name.as_ref());
        self.configure(|config| config.request_id_header = Some(name))
    }
}

/// What counts as a request's content.
impl<S: Store> IdempotencyLayer<S> {
    /// Makes one more header count as content, such as an API version. By default none does.
    ///
    /// With `host`, the authority of an HTTP/2 request counts too.
    #[track_caller]
    pub fn fingerprint_header(self, name: impl AsRef<str>) -> Self {
        let changed = self.config.fingerprinter.clone().header(header_name(name.as_ref()));
        self.configure(|config| config.fingerprinter = changed)
    }

    forward_setters! {
        fingerprinter: Fingerprinter;
        fn selection(selection: Selection);
        fn exclude_query_parameter(name: impl Into<String>);
        fn ignore_multipart_order();
        /// The largest body of a keyed request, in bytes. The default is 4 MiB.
        fn max_body_size(bytes: usize);
        fn max_depth(depth: usize);
        /// With the schema of the gRPC services inside, the order of fields and of map entries makes
        /// no difference, a message that does not decode is refused, and streaming methods are known.
        #[cfg(feature = "grpc")]
        fn descriptors(descriptors: crate::fingerprint::Descriptors);
    }
}

/// Leases, limits, reconciling and sealing.
impl<S: Store> IdempotencyLayer<S> {
    forward_setters! {
        engine: Engine;
        fn namespace(namespace: impl Into<String>);
        fn lease(lease: Duration);
        fn retention(retention: impl Into<Option<Duration>>);
        fn wait(wait: Duration);
        fn failure_limit(failures: u32, cool_down: Duration);
        fn budget(attempts: u32, window: Duration);
        fn run_timeout(timeout: Duration);
        fn store_timeout(timeout: Duration);
        fn max_operations(operations: usize);
        fn max_buffered_bytes(bytes: usize);
        fn max_response_size(bytes: usize);
        fn deadline(limit: Duration);
        fn takes_steps(endpoint: &str);
        fn journal_limits(steps: usize, bytes: usize);
        fn reconciler(name: impl Into<String>, quiet_period: Duration, reconciler: impl Reconciler);
        fn reconciler_timeout(timeout: Duration);
        fn recovery_concurrency(tries: usize);
        #[cfg(feature = "sealing")]
        fn seal(keys: crate::KeyRing);
        #[cfg(feature = "sealing")]
        fn keyed_fingerprints(keys: crate::KeyRing);
        #[cfg(feature = "sealing")]
        fn name_differing_fields(limit: usize);
    }
}

/// Modes.
impl<S: Store> IdempotencyLayer<S> {
    /// Lets the handlers inside take [`Steps`](crate::Steps), inside which they must then have every effect.
    /// One that takes none is treated as in plain mode.
    ///
    /// A crash, a panic, a timeout or a 5xx then leaves an operation interrupted, and not unknown: a
    /// retry enters the handler again, and finished steps do not run. An effect outside a step would be
    /// repeated.
    ///
    /// Steps need a key, so this also [requires](Self::require_key) one. It takes the place of
    /// transactional mode, if that was set.
    pub fn resumable(self) -> Self {
        self.configure(|config| config.engine = config.engine.clone().resumable()).require_key()
    }

    /// Keeps each request of a resumable layer until its operation ends, for the
    /// [`finisher`](Self::finisher).
    pub fn keep_requests(self, keep: KeepRequests) -> Self {
        self.configure(|config| config.keep = Some(Arc::new(keep)))
    }

    /// Answers 202 to a request with `Prefer: respond-async`, once it is stored and has begun its first effect.
    /// The handler goes on, and the [`finisher`](Self::finisher) sees it to a stored answer.
    ///
    /// `keys` is where [`key_status`](Self::key_status) is mounted, such as `/v1/keys`. With the key after it,
    /// that is the 202's `Location`. See the [guide](crate::manual::waiting#answering-202).
    ///
    /// # Panics
    ///
    /// Unless it comes after [`resumable`](Self::resumable) and [`keep_requests`](Self::keep_requests), and
    /// `keys` is a path or a URL without a query.
    #[track_caller]
    pub fn respond_async(self, keys: &str) -> Self {
        self.accept(RespondAsync::new(keys, false))
    }

    /// Like [`respond_async`](Self::respond_async), whatever the request prefers.
    #[track_caller]
    pub fn always_respond_async(self, keys: &str) -> Self {
        self.accept(RespondAsync::new(keys, true))
    }

    #[track_caller]
    fn accept(self, when: RespondAsync) -> Self {
        assert!(
            self.engine().settings().is_resumable() && self.config.keep.is_some(),
            "a 202 promises that the operation ends without its client, so call `resumable()` and \
             `keep_requests(..)` before `respond_async`"
        );
        self.configure(|config| config.respond_async = Some(when))
    }

    /// Lends each handler the [transaction](crate::SharedTransaction) that holds its record, so that both
    /// commit or neither does, and no crash leaves an outcome unknown.
    ///
    /// **This covers effects in that database only.** After a crash the request simply runs again.
    /// It takes the place of [`resumable`](Self::resumable) and of its 202s, if those were set.
    pub fn transactional(self) -> Self
    where
        S: TransactionalStore,
    {
        let engine = self.engine().clone().share_transactions(self.store.clone());
        self.configure(|config| (config.engine, config.respond_async) = (engine, None))
    }

    /// Logs and counts what the layer would do with each request, and does none of it. Every request
    /// reaches its handler, duplicates too, and also while the store is down.
    ///
    /// Nothing that it stores can block a key once the layer enforces. On a resumable route, a key
    /// that has been enforced stays so, as under [`observe_if`](Self::observe_if).
    pub fn observe(self) -> Self {
        self.observing(Observed::All)
    }

    /// [Observes](Self::observe) the requests for which `is_observed` holds, and enforces the others.
    ///
    /// A key that has been enforced stays so: an observed request waits for one read of the store, and
    /// if its key has a record, that decides. If the store does not answer, the request runs.
    pub fn observe_if(self, is_observed: impl Fn(&Parts) -> bool + Send + Sync + 'static) -> Self {
        self.observing(Observed::If(Arc::new(is_observed)))
    }

    fn observing(self, observed: Observed) -> Self {
        self.configure(|config| {
            config.engine = config.engine.clone().observing();
            config.observed = observed;
        })
    }
}

/// Streams and uploads.
impl<S: Store> IdempotencyLayer<S> {
    /// Stores server-sent events and gRPC server streams as they pass, and replays them like any
    /// response. A replay of events begins after the request's `Last-Event-ID`.
    ///
    /// A recorded stream **runs to its end when its caller leaves**, so use this for streams that end. One
    /// that passes `max_response_size`, or finds no room in `max_buffered_bytes`, goes on unrecorded.
    pub fn record_streams(self) -> Self {
        self.configure(|config| config.records_streams = true)
    }

    /// Limits bodies to `max_size` bytes and verifies their `Content-Digest`, with a key or without. A body
    /// that has a digest may pass `max_body_size`. It then streams to the handler, and its digest stands for it.
    ///
    /// If it does not match, the handler's read fails before the last chunk, and nothing is stored. The
    /// body's error type must be axum's or `Box<dyn Error + Send + Sync>`.
    ///
    /// # Panics
    ///
    /// If `max_size` is zero.
    #[track_caller]
    pub fn stream_uploads(self, max_size: u64) -> Self {
        assert!(max_size > 0, "the largest upload must not be zero");
        self.configure(|config| config.max_upload_size = Some(max_size))
    }

    /// A keyed request whose body brings less than 1 KiB a second over this time has stalled. It is also
    /// the longest that a gRPC response is held back before it counts as a stream. The default is 30 s.
    #[track_caller]
    pub fn read_timeout(self, timeout: Duration) -> Self {
        let timeout = nonzero(timeout, "read timeout");
        self.configure(|config| config.read_timeout = timeout)
    }

    /// Declares a client-streaming or bidirectional gRPC method, as `/package.Service/Method`. Calls
    /// with a key are refused at once, and the others pass through.
    #[track_caller]
    pub fn client_stream(self, method: &str) -> Self {
        self.stream(method, Streaming::Requests)
    }

    /// Declares a server-streaming gRPC method, as `/package.Service/Method`. A call with a key runs
    /// once, and its messages are passed on as they come.
    #[track_caller]
    pub fn server_stream(self, method: &str) -> Self {
        self.stream(method, Streaming::Responses)
    }

    #[track_caller]
    fn stream(self, method: &str, streaming: Streaming) -> Self {
        let name = method.trim_start_matches('/');
        assert!(
            name.split('/').map(str::is_empty).eq([false, false]),
            "{method:?} is not of the form /package.Service/Method"
        );
        self.configure(|config| _ = config.streams.insert(name.to_owned(), streaming))
    }
}

/// Outcomes and answers.
impl<S: Store> IdempotencyLayer<S> {
    /// Says that a 5xx response had no effect, so that its retry runs. Use it only if the handlers
    /// roll everything back on every error, and no layer inside turns a timeout or a panic into a 5xx.
    ///
    /// In gRPC it covers `UNKNOWN`, `INTERNAL`, `UNAVAILABLE` and `DATA_LOSS`.
    pub fn server_errors_have_no_effect(self) -> Self {
        self.configure(|config| config.classifier.server_errors_have_no_effect = true)
    }

    /// Reads the [`Effect`] from a response's head and trailers, in place of the built-in table
    /// wherever it gives `Some`. An effect that the handler states still wins.
    pub fn classifier(
        self,
        classify: impl Fn(&response::Parts, Option<&HeaderMap>) -> Option<Effect>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        self.configure(|config| config.classifier.custom = Some(Arc::new(classify)))
    }

    /// Stores and replays a response's credentials too: `Set-Cookie`, `Authorization`, API keys, and
    /// headers that are marked as sensitive. By default they are left out.
    pub fn store_cookies(self) -> Self {
        self.configure(|config| config.stores_cookies = true)
    }

    /// Changes each replay before it is sent, such as its 201 to a 200. The record stays as it is.
    ///
    /// The response's extensions hold the retry that it answers, as an `http::Request<Bytes>`, except
    /// in [`key_status`](Self::key_status). A body that streams to the handler is empty there.
    pub fn rewrite_replay(
        self,
        rewrite: impl Fn(&mut Response<Bytes>) + Send + Sync + 'static,
    ) -> Self {
        self.configure(|config| config.replay_hook = Some(Arc::new(rewrite)))
    }

    /// The statuses and bodies of rejections over HTTP. gRPC calls always get a gRPC status.
    pub fn dialect(self, dialect: Dialect) -> Self {
        self.configure(|config| config.renderer.dialect = dialect)
    }

    /// Answers one code with another HTTP status than the dialect's.
    pub fn status(self, code: Code, status: StatusCode) -> Self {
        self.configure(|config| _ = config.renderer.statuses.insert(code, status))
    }

    /// Changes or replaces each rejection's HTTP response, which comes as the dialect has rendered it.
    pub fn rewrite_rejection(
        self,
        rewrite: impl Fn(&Rejection, &mut Response<Bytes>) + Send + Sync + 'static,
    ) -> Self {
        self.configure(|config| config.renderer.hook = Some(Arc::new(rewrite)))
    }
}

impl<S: Store, Inner> Layer<Inner> for IdempotencyLayer<S> {
    type Service = Idempotency<Inner>;

    fn layer(&self, inner: Inner) -> Idempotency<Inner> {
        #[cfg(feature = "grpc")]
        self.config.key_source.assert_fields_exist(&self.config.fingerprinter);
        Idempotency::new(inner, self.config.clone())
    }
}

impl<S: Store> Clone for IdempotencyLayer<S> {
    fn clone(&self) -> Self {
        Self { store: self.store.clone(), config: self.config.clone() }
    }
}

impl<S: Store> fmt::Debug for IdempotencyLayer<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("IdempotencyLayer").field(&self.config).finish()
    }
}
