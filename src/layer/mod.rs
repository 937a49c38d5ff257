//! The tower layer, and the types that it wraps a service in.

mod answer;
mod body;
mod classify;
mod config;
mod content;
#[cfg(feature = "axum")]
mod extract;
mod finisher;
mod future;
mod handler;
mod identity;
mod import;
mod intake;
mod kept;
mod key_source;
mod key_status;
mod keyed;
mod nesting;
mod observing;
#[cfg(feature = "utoipa-6")]
mod openapi;
mod protocol;
mod render;
mod scope;
mod service;
mod setters;
mod stored;
mod stream;
mod upload;

use std::{fmt, sync::Arc, time::Duration};

use tower_layer::Layer;

use self::config::Config;
#[cfg(feature = "grpc")]
use self::content::content_of;
#[cfg(feature = "axum")]
pub use self::extract::ExtractError;
pub use self::{
    body::{RequestBody, ResponseBody},
    content::BodyDigest,
    finisher::KeptBody,
    future::ResponseFuture,
    kept::KeepRequests,
    key_source::KeySource,
    key_status::KeyStatus,
    render::Dialect,
    scope::Scope,
    service::Idempotency,
    stream::Streamed,
};
use crate::{
    engine::{Engine, NotDrained},
    store::Store,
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
/// let layer = IdempotencyLayer::new(MemoryStore::new(), Scope::header("x-tenant-id"));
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
    config: Arc<Config>,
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

    fn configure(mut self, change: impl FnOnce(&mut Config)) -> Self {
        change(Arc::make_mut(&mut self.config));
        self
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
