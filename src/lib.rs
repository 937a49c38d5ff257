//! Safe retries for axum, tonic and any other tower service.
//!
//! A client names each operation with an idempotency key. With [`IdempotencyLayer`], a retry gets the
//! stored response, a racing duplicate is told to wait, and a key that is reused for other content is
//! rejected. An effect whose outcome is unknown is **never run again unless someone who knows has
//! said that it did not happen**: the handler, a [`Reconciler`] or an [operator].
//!
//! ```
//! use axum::{Router, routing::post};
//! use tower_idempotency::{IdempotencyLayer, MemoryStore, Scope};
//!
//! #[derive(Clone)]
//! struct User(u64);
//!
//! let scope = Scope::extension(|user: &User| user.0);
//! let app: Router = Router::new()
//!     .route("/charges", post(async || "charged"))
//!     .layer(IdempotencyLayer::new(MemoryStore::new(), scope));
//! // Add the layer that authenticates, and inserts `User`, after this one: that is, outside it.
//! ```
//!
//! **A replay skips everything inside the layer**, authenticating extractors and interceptors too.
//! Authenticate outside it, and take the [`Scope`] from the result.
//!
//! # The manual
//!
//! Start with the [tutorial](manual::tutorial) and the [glossary](manual::glossary). The [`manual`] has
//! a guide for each task, and [configuration](manual::configuration) lists the cargo features.
//!
//! | The handler | Mode | After a crash or a 5xx |
//! |---|---|---|
//! | has one effect, or must stay as it is | [Plain](manual::outcomes), the default | The key is blocked until a [`Reconciler`] or an [operator] finds out what happened. |
//! | only writes to PostgreSQL | [Transactional](manual::transactions) | Its writes are rolled back, and the retry runs. |
//! | calls other services, or has several effects | [Resumable](manual::steps) | A retry or a background task goes on after the last finished step. |
//!
//! # Where to look
//!
//! | To | See |
//! |---|---|
//! | Protect routes or gRPC methods | [`IdempotencyLayer`], [`Scope`], [`KeySource`], [`Dialect`] |
//! | Share records between replicas, and keep them over restarts | [`store`] |
//! | Say what a handler did, or call a provider from it | [`Effect`], [`Attempt`] |
//! | Finish an interrupted handler | [`Steps`], [`IdempotencyLayer::finisher`] |
//! | Settle unknown outcomes | [`reconciler_fn`], [`Engine::sweep`], [`operator`] |
//! | Consume a queue | [`job`] |
//! | Choose what counts as the same request | [`fingerprint`] |
//! | Read the rules themselves | [`decision`] |

#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(feature = "admin")]
pub mod admin;
#[cfg(feature = "client")]
pub mod client;
#[cfg(feature = "console")]
pub mod console;
pub mod decision;
mod engine;
pub mod fingerprint;
pub mod headers;
mod key;
pub mod layer;
#[cfg(doc)]
pub mod manual;
mod model;
mod quota;
mod rejection;
mod sealing;
pub mod store;
#[cfg(feature = "testing")]
pub mod testing;
mod timing;
mod validate;
mod wire;

/// For implementing [`Store`] and [`Reconciler`].
pub use async_trait::async_trait;

#[cfg(feature = "postgres")]
pub use self::engine::Transaction;
#[cfg(feature = "sealing")]
pub use self::sealing::{InvalidKeyRing, KeyRing};
#[cfg(feature = "postgres")]
pub use self::store::PostgresStore;
#[cfg(feature = "redis")]
pub use self::store::RedisStore;
#[cfg(feature = "sqlite")]
pub use self::store::SqliteStore;
#[doc(inline)]
pub use self::{
    engine::{
        Attempt, Cancellation, Doubt, Effect, Engine, IntoReply, NotDrained, NoteError, OnceStep,
        Reconciler, ReconcilerFn, Record, Reply, Resolution, SharedTransaction, SignalError,
        Signalled, StepNames, Steps, TransactionUnavailable, Unbound, WaitStep, job, operator,
        reconciler_fn,
    },
    key::InvalidName,
    layer::{BodyDigest, Dialect, IdempotencyLayer, KeepRequests, KeySource, Scope, Streamed},
    rejection::{Code, Rejection},
    store::{MemoryStore, Store},
};

type BoxError = Box<dyn std::error::Error + Send + Sync>;
