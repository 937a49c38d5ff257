//! Safe retries for axum, tonic and any other tower service.
//!
//! A client names each operation with an idempotency key. With [`IdempotencyLayer`], a repeated
//! request gets the stored response, a racing duplicate is braked, and a key reused for other content
//! is refused. An effect whose outcome is unknown is **never run again unless someone who knows has
//! said that it did not happen**: the handler, a [`Reconciler`] or an [operator].
//!
//! ```
//! use axum::{Router, routing::post};
//! use tower_idempotency::{IdempotencyLayer, MemoryStore, Scope};
//!
//! #[derive(Clone)]
//! struct Account(u64);
//!
//! let scope = Scope::extension(|account: &Account| account.0);
//! let app: Router = Router::new()
//!     .route("/charges", post(async || "charged"))
//!     .layer(IdempotencyLayer::new(MemoryStore::new(), scope));
//! // Add the layer that authenticates, and inserts `Account`, after this one: that is, outside it.
//! ```
//!
//! **A replay skips everything inside the layer**, authenticating extractors and interceptors too.
//! Authenticate outside it, and take the [`Scope`] from the result.
//!
//! # Where to look
//!
//! | To | See |
//! |---|---|
//! | Protect routes or gRPC methods | [`IdempotencyLayer`], [`Scope`], [`KeySource`], [`Dialect`] |
//! | Share records between replicas, and keep them over restarts | [`store`] |
//! | Say what a handler did, or call a provider from it | [`Effect`], [`Attempt`] |
//! | Settle unknown outcomes | [`Reconciler`], [`Engine::sweep`], [`operator`] |
//! | Consume a queue | [`job`] |
//! | Choose what counts as the same request | [`fingerprint`] |
//! | Read the rules themselves | [`decision`] |
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `axum` (default) | The full path under `Router::nest`, extractors, and [`Effect`] as a response part |
//! | `redis`, `postgres`, `sqlite` | That store; `postgres` also brings the transactional mode |
//! | `deadpool-postgres-0-15`, `diesel-async-0-10`, `sea-orm-2` | The PostgreSQL store and its transactions on that driver; `postgres-core` is for another |
//! | `grpc` | Fingerprints, keys and streams from protobuf descriptors. Plain gRPC needs no feature |
//! | `sealing` | Encrypted records and keyed fingerprints |
//! | `admin` | The operator API as axum routes |
//! | `client` | A client layer that retries with one key |
//! | `reqwest-0-13` | That layer as a middleware for reqwest |
//! | `utoipa-6` | The layer's headers and rejections in an OpenAPI description |
//! | `metrics` | Counters, histograms and gauges through the `metrics` crate |
//! | `testing` | A harness that crashes your handler at every point, and fixtures for unit tests |
//! | `conformance` | The test suites for a store or a driver of your own |

#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(feature = "admin")]
pub mod admin;
#[cfg(feature = "client")]
pub mod client;
pub mod decision;
mod engine;
pub mod fingerprint;
pub mod headers;
mod key;
pub mod layer;
mod quota;
mod rejection;
mod sealing;
pub mod store;
#[cfg(feature = "testing")]
pub mod testing;
#[cfg(feature = "postgres")]
mod transactional;
mod validate;
mod wire;

/// For implementing [`Store`] and [`Reconciler`].
pub use async_trait::async_trait;

#[cfg(feature = "sealing")]
pub use self::sealing::{InvalidKeyRing, KeyRing};
#[cfg(feature = "postgres")]
pub use self::store::PostgresStore;
#[cfg(feature = "redis")]
pub use self::store::RedisStore;
#[cfg(feature = "sqlite")]
pub use self::store::SqliteStore;
#[cfg(feature = "postgres")]
pub use self::transactional::Transaction;
#[doc(inline)]
pub use self::{
    engine::{
        Attempt, Doubt, Effect, Engine, NotDrained, NoteError, OnceStep, Reconciler, ReconcilerFn,
        Record, Reply, Resolution, SharedTransaction, Steps, TransactionUnavailable, job, operator,
        reconciler_fn,
    },
    key::InvalidName,
    layer::{BodyDigest, Dialect, IdempotencyLayer, KeepRequests, KeySource, Scope, Streamed},
    rejection::{Code, Rejection},
    store::{MemoryStore, Store},
};

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Has the snippets of the README and the manual compiled as doctests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    mod readme {}
    #[cfg(feature = "client")]
    #[doc = include_str!("../docs/client.md")]
    mod client {}
    #[cfg(feature = "reqwest-0-13")]
    #[doc = include_str!("../docs/reqwest.md")]
    mod reqwest {}
    #[doc = include_str!("../docs/keys.md")]
    mod keys {}
    #[doc = include_str!("../docs/configuration.md")]
    mod configuration {}
    #[doc = include_str!("../docs/decisions.md")]
    mod decisions {}
    #[doc = include_str!("../docs/errors.md")]
    mod errors {}
    #[cfg(feature = "utoipa-6")]
    #[doc = include_str!("../docs/openapi.md")]
    mod openapi {}
    #[doc = include_str!("../docs/agentic-commerce.md")]
    mod agentic_commerce {}
    #[doc = include_str!("../docs/layer-order.md")]
    mod layer_order {}
    #[cfg(feature = "axum")]
    #[doc = include_str!("../docs/outcomes.md")]
    mod outcomes {}
    #[cfg(all(feature = "axum", feature = "sqlite"))]
    #[doc = include_str!("../docs/steps.md")]
    mod steps {}
    #[cfg(all(feature = "axum", feature = "testing"))]
    #[doc = include_str!("../docs/testing.md")]
    mod testing {}
    #[doc = include_str!("../docs/recipes.md")]
    mod recipes {}
    #[doc = include_str!("../docs/reconciling.md")]
    mod reconciling {}
    #[doc = include_str!("../docs/fingerprints.md")]
    mod fingerprints {}
    #[cfg(all(
        feature = "conformance",
        feature = "postgres",
        feature = "redis",
        feature = "sqlite"
    ))]
    #[doc = include_str!("../docs/stores.md")]
    mod stores {}
    #[cfg(feature = "redis")]
    #[doc = include_str!("../docs/redis.md")]
    mod redis {}
    #[cfg(all(feature = "conformance", feature = "postgres-core"))]
    #[doc = include_str!("../docs/drivers.md")]
    mod drivers {}
    #[cfg(all(feature = "axum", feature = "deadpool-postgres-0-15"))]
    #[doc = include_str!("../docs/deadpool-postgres.md")]
    mod deadpool_postgres {}
    #[cfg(all(feature = "axum", feature = "diesel-async-0-10"))]
    #[doc = include_str!("../docs/diesel-async.md")]
    mod diesel_async {}
    #[cfg(all(feature = "axum", feature = "_sea-orm-tests"))]
    #[doc = include_str!("../docs/sea-orm.md")]
    mod sea_orm {}
    #[cfg(feature = "grpc")]
    #[doc = include_str!("../docs/grpc.md")]
    mod grpc {}
    #[doc = include_str!("../docs/webhooks-and-queues.md")]
    mod webhooks_and_queues {}
    #[cfg(all(feature = "axum", feature = "postgres"))]
    #[doc = include_str!("../docs/transactions.md")]
    mod transactions {}
    #[cfg(feature = "sealing")]
    #[doc = include_str!("../docs/security.md")]
    mod security {}
    #[doc = include_str!("../docs/rollout.md")]
    mod rollout {}
}
