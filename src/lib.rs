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
//! # In production
//!
//! This service has a shared store, sealed records, a finisher, the console and a clean shutdown. It
//! needs the features `postgres`, `sealing` and `console`.
//!
//! ```no_run
//! # #[cfg(all(feature = "console", feature = "postgres", feature = "sealing"))]
//! # async fn serve() -> Result<(), axum::BoxError> {
//! # use axum::{extract::Request, http::StatusCode};
//! # #[derive(Clone)] struct User(u64);
//! # async fn checkout(_: tower_idempotency::Steps) {}
//! # async fn authenticate(_: Request) -> Result<Request, StatusCode> { Err(StatusCode::UNAUTHORIZED) }
//! # let (authenticate_staff, shutdown_signal) = (authenticate, std::future::pending::<()>);
//! use axum::{Router, middleware::map_request, routing::post};
//! use std::{env, time::Duration};
//! use tower_idempotency::{IdempotencyLayer, KeepRequests, PostgresStore, Scope, console, store::sqlx};
//!
//! let store = PostgresStore::new(sqlx::PgPool::connect(&env::var("DATABASE_URL")?).await?);
//! store.create_schema().await?;
//! let layer = IdempotencyLayer::new(store, Scope::extension(|user: &User| user.0))
//!     .seal(env::var("SEAL_KEYS")?.parse()?)
//!     .resumable()
//!     .keep_requests(KeepRequests::new().caller(
//!         |request| request.extensions.get().map(|user: &User| user.0),
//!         |id, request| _ = request.extensions.insert(User(id)),
//!     ));
//! let routes = Router::new().route("/checkout", post(checkout).route_layer(layer.clone()));
//! tokio::spawn(layer.finisher(routes.clone(), Duration::from_secs(1)));
//!
//! let console = console::router(layer.engine().operator(), |it| it.extensions.get().cloned());
//! let app = routes
//!     .layer(map_request(authenticate))
//!     .nest_service("/admin/console", console.layer(map_request(authenticate_staff)));
//! let listener = tokio::net::TcpListener::bind("0.0.0.0:3000").await?;
//! axum::serve(listener, app).with_graceful_shutdown(shutdown_signal()).await?;
//! layer.drain_within(Duration::from_secs(20)).await?;
//! # Ok(()) }
//! ```
//!
//! You write the handler, the signal and both checks. `authenticate` inserts the `User`, and
//! `authenticate_staff` an `admin::Actor`, without which the console answers 403.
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
