//! A multi-tenant API that records policy decisions, with the key in the body, a field selection,
//! a rewritten replay and a reconciler.
//!
//! ```sh
//! cargo run --features sqlite --example decisions -- --listen 127.0.0.1:3000 --db decisions.db
//! curl -i 127.0.0.1:3000/v1/decisions/record -H 'X-Tenant-Id: acme' --json \
//!   '{"context": {"decision_type": "refund", "fields": {"amount": 80}},
//!     "options": {"idempotency_key": "refund-17"}}'
//! ```
//!
//! The decisions go in `--db PATH` and the keys' records in `PATH.idempotency`; keep the two
//! together. Without the flag both are temporary. `X-Tenant-Id` is trusted, as it is behind a gateway
//! that sets it.

mod api;
mod idempotency;
mod journal;
mod policy;
#[path = "../support/mod.rs"]
mod support;

use std::{path::PathBuf, time::Duration};

use axum::{
    BoxError, Router,
    routing::{get, post},
};
use tower_idempotency::SqliteStore;

use crate::journal::Journal;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let scratch = tempfile::tempdir()?;
    let path = support::flag("--db").map_or(scratch.path().join("decisions.db"), PathBuf::from);
    let journal = Journal::open(&path).await?;
    // A file has one writer at a time. In a file of their own, leases are renewed and duplicates are
    // answered while a decision waits its turn.
    let store = SqliteStore::open(path.with_added_extension("idempotency")).await?;
    let layer = idempotency::layer(store, journal.clone())?;
    tokio::spawn(layer.engine().sweep(Duration::from_secs(60)));

    let app = Router::new()
        .route("/v1/decisions/record", post(api::record).route_layer(layer.clone()))
        .route("/v1/decisions/evaluate", post(api::evaluate))
        .route("/v1/decisions", get(api::list))
        .with_state(journal);

    let shutdown = support::shutdown_signal()?;
    axum::serve(support::listen().await?, app).with_graceful_shutdown(shutdown).await?;
    layer.drain().await;
    Ok(())
}
