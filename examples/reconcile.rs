//! A payment provider charges a card and then fails to answer in time. The retry, or else the
//! background sweep, finds that charge by its derived key, and the card is charged once.
//!
//! Run it, and try the curl lines that it prints.

#[path = "support/accounts.rs"]
mod accounts;
mod support;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    BoxError, Extension, Json, Router,
    extract::{Path, State},
    http::StatusCode,
    middleware::map_request,
    routing::{get, post},
};
use serde::{Deserialize, Serialize};
use tower_idempotency::{
    Attempt, IdempotencyLayer, MemoryStore, Record, Reply, Resolution, Scope,
    operator::{self, Operator},
    reconciler_fn,
};

use crate::accounts::{Account, authenticate};

const PROVIDER_TIMEOUT: Duration = Duration::from_millis(500);

/// Longer than a call that was given up on can take to show at the provider. For a real one, minutes.
const QUIET_PERIOD: Duration = Duration::from_secs(3);

#[derive(Deserialize)]
struct Order {
    amount: u64,
}

async fn charge(
    State(provider): State<Provider>,
    attempt: Attempt,
    Json(order): Json<Order>,
) -> Result<(StatusCode, Json<Charge>), (StatusCode, &'static str)> {
    let call = provider.charge(attempt.derived_key("charge"), order.amount);
    match tokio::time::timeout(PROVIDER_TIMEOUT, call).await {
        Ok(charge) => {
            attempt.set_resource_id(&charge.id);
            Ok((StatusCode::CREATED, Json(charge)))
        }
        // A 5xx leaves the effect unknown, so this handler does not run again until that is settled.
        Err(_) => Err((StatusCode::GATEWAY_TIMEOUT, "No answer yet. Retry with the same key.\n")),
    }
}

/// Looks and does not act. A look-up that fails must be an `Err`, never `NotApplied`.
async fn find_charge(provider: Provider, record: Record) -> Result<Resolution, BoxError> {
    let Some(charge) = provider.find(&record.derived_key("charge")).await else {
        return Ok(Resolution::NotApplied);
    };
    Ok(Resolution::Applied(Reply::json(StatusCode::CREATED, &charge)?.resource_id(charge.id)))
}

/// Where one of the caller's keys stands. Asking changes nothing, so this shows the sweep at work.
async fn state(
    State(operator): State<Operator>,
    Extension(account): Extension<Account>,
    Path(key): Path<String>,
) -> Result<Json<operator::State>, StatusCode> {
    match operator.record(account.0, &key).await {
        Ok(Some(record)) => Ok(Json(record.state())),
        Ok(None) => Err(StatusCode::NOT_FOUND),
        Err(operator::OperatorError::Store(_)) => Err(StatusCode::SERVICE_UNAVAILABLE),
        Err(_) => Err(StatusCode::BAD_REQUEST),
    }
}

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let provider = Provider::default();
    let bank = provider.clone();
    let reconciler =
        reconciler_fn(move |record| find_charge(bank, record)).endpoint("POST /v1/charges");
    let scope = Scope::extension(|account: &Account| account.0);
    let layer = IdempotencyLayer::new(MemoryStore::new(), scope).require_key().reconciler(
        "charges",
        QUIET_PERIOD,
        reconciler,
    );
    // Settles the charges whose clients never come back.
    tokio::spawn(layer.engine().sweep(Duration::from_secs(1)));
    let app = Router::new()
        .route("/v1/charges", post(charge).route_layer(layer.clone()).with_state(provider))
        .route("/v1/keys/{key}", get(state).with_state(layer.engine().operator()))
        .layer(map_request(authenticate));

    let shutdown = support::shutdown_signal()?;
    let listener = support::listen().await?;
    let (address, alice) = (listener.local_addr()?, "-H 'Authorization: Bearer alice'");
    for (step, key) in
        [("Charge: 504", "order-1"), ("Retry: found", "order-1"), ("Never retried", "order-2")]
    {
        println!(
            "\n# {step}\ncurl -i http://{address}/v1/charges {alice} -H 'Idempotency-Key: {key}' \
             -H 'Content-Type: application/json' -d '{{\"amount\": 5000}}'"
        );
    }
    println!("\n# Soon committed, by the sweep\ncurl -i http://{address}/v1/keys/order-2 {alice}");
    axum::serve(listener, app).with_graceful_shutdown(shutdown).await?;
    layer.drain().await;
    Ok(())
}

#[derive(Clone, Serialize)]
struct Charge {
    id: String,
    amount: u64,
    reference: String,
}

/// Stands in for a provider. Every call charges, and from 1,000 up its answer takes a minute.
#[derive(Clone, Default)]
struct Provider(Arc<Mutex<Vec<Charge>>>);

impl Provider {
    async fn charge(&self, reference: String, amount: u64) -> Charge {
        let charge = {
            let mut charges = self.0.lock().unwrap();
            let charge = Charge { id: format!("ch_{}", charges.len() + 1), amount, reference };
            charges.push(charge.clone());
            charge
        };
        if amount >= 1000 {
            tokio::time::sleep(Duration::from_mins(1)).await;
        }
        charge
    }

    async fn find(&self, reference: &str) -> Option<Charge> {
        self.0.lock().unwrap().iter().find(|charge| charge.reference == reference).cloned()
    }
}
