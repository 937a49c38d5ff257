//! What the behaviour tests share.

// Which helpers are used depends on the features.
#![allow(dead_code, unused_imports, unused_macros)]

mod app;
mod faulty;
mod http;
mod logs;
mod streams;

use std::{sync::Arc, time::Duration};

use tower_idempotency::{
    IdempotencyLayer, Reconciler, Record, Resolution, Scope, Store, reconciler_fn,
};

pub(crate) use self::{
    app::{App, Gate, created},
    faulty::{Call, Fault, Faulty},
    http::{Answer, Client, Edit, chunked, grpc_call, keyed, post, send, serve},
    logs::Logs,
    streams::{content_digest, events, soon},
};

pub(crate) type AnyStore = Arc<dyn Store>;

pub(crate) const TENANT: &str = "x-tenant-id";

/// Long enough for a loaded machine. A test that waits this long has failed.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

/// Makes one test for each store out of `async fn name(store)`.
macro_rules! on_every_store {
    ($(async fn $name:ident($store:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            async fn run($store: crate::support::AnyStore) $body

            #[tokio::test]
            async fn memory() {
                run(std::sync::Arc::new(tower_idempotency::MemoryStore::new())).await;
            }

            #[cfg(feature = "redis")]
            #[tokio::test]
            async fn redis() {
                run(std::sync::Arc::new(crate::servers::redis_store().await)).await;
            }

            #[cfg(feature = "postgres")]
            #[tokio::test]
            async fn postgres() {
                run(std::sync::Arc::new(crate::servers::postgres_store().await)).await;
            }

            #[cfg(feature = "sqlite")]
            #[tokio::test]
            async fn sqlite() {
                run(std::sync::Arc::new(crate::servers::sqlite_store().await)).await;
            }
        }
    )*};
}
pub(crate) use on_every_store;

/// A layer whose scope is the tenant header.
pub(crate) fn layer<S: Store>(store: S) -> IdempotencyLayer<S> {
    IdempotencyLayer::new(store, Scope::header(TENANT))
}

/// A reconciler that answers for every route and job.
pub(crate) fn for_everything<F, Fut>(reconcile: F) -> impl Reconciler
where
    F: FnOnce(Record) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<Resolution, axum::BoxError>> + Send,
{
    reconciler_fn(reconcile).everything()
}

/// Asks until there is an answer.
pub(crate) async fn eventually<T>(what: &str, mut ask: impl AsyncFnMut() -> Option<T>) -> T {
    let asking = async {
        loop {
            match ask().await {
                Some(answer) => return answer,
                None => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    };
    tokio::time::timeout(PATIENCE, asking).await.unwrap_or_else(|_| panic!("never saw {what}"))
}

pub(crate) fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub(crate) fn millis(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}
