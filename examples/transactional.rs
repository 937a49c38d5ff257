//! Payments from a wallet, which commit in one PostgreSQL transaction with their key's record. A
//! crash leaves both or neither, so no outcome is ever unknown.
//!
//! **This covers effects in that database only.** For a call to a provider, see `reconcile`.
//!
//! ```sh
//! cargo run --features postgres --example transactional -- \
//!   --listen 127.0.0.1:3000 --database-url postgres://localhost/shop
//! curl -i 127.0.0.1:3000/v1/payments -H 'Authorization: Bearer alice' \
//!   -H 'Idempotency-Key: order-1' --json '{"amount": 100}'
//! ```

#[path = "support/accounts.rs"]
mod accounts;
mod support;

use std::num::NonZeroU32;

use axum::{
    BoxError, Extension, Json, Router, http::StatusCode, middleware::map_request, routing::post,
};
use serde::Deserialize;
use serde_json::{Value, json};
use tower_idempotency::{
    IdempotencyLayer, PostgresStore, Scope, Transaction,
    store::sqlx::{self, PgPool},
};

use crate::accounts::{Account, authenticate};

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS wallets (account text PRIMARY KEY, balance bigint NOT NULL);
    CREATE TABLE IF NOT EXISTS payments (id bigserial PRIMARY KEY, account text, amount bigint);
    INSERT INTO wallets VALUES ('alice', 1000), ('bob', 1000) ON CONFLICT DO NOTHING;";

#[derive(Deserialize)]
struct Payment {
    amount: NonZeroU32,
}

async fn pay(
    Extension(Account(account)): Extension<Account>,
    mut transaction: Transaction,
    Json(payment): Json<Payment>,
) -> Result<(StatusCode, Json<Value>), StatusCode> {
    let amount = i64::from(payment.amount.get());
    let insert = "INSERT INTO payments (account, amount) VALUES ($1, $2) RETURNING id";
    let insert = sqlx::query_scalar(insert).bind(account).bind(amount);
    let id: i64 = insert.fetch_one(&mut *transaction).await.map_err(failed)?;

    let debit = "UPDATE wallets SET balance = balance - $2 WHERE account = $1 RETURNING balance";
    let debit = sqlx::query_scalar(debit).bind(account).bind(amount);
    let balance: i64 = debit.fetch_one(&mut *transaction).await.map_err(failed)?;

    // The response decides. A 402 rolls both writes back, and is itself stored and replayed.
    Ok(match balance {
        0.. => (StatusCode::CREATED, Json(json!({"id": id, "balance": balance}))),
        _ => (StatusCode::PAYMENT_REQUIRED, Json(json!({"error": "insufficient funds"}))),
    })
}

/// A 500 rolls everything back, the record too, so its retry simply runs.
fn failed(error: sqlx::Error) -> StatusCode {
    tracing::error!(%error, "a payment failed");
    StatusCode::INTERNAL_SERVER_ERROR
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let url = support::flag("--database-url").or(std::env::var("DATABASE_URL").ok());
    let url =
        url.ok_or("this example needs PostgreSQL: pass --database-url or set DATABASE_URL")?;
    // Each running payment holds one of the pool's connections.
    let store = PostgresStore::new(PgPool::connect(&url).await?);
    store.create_schema().await?;
    sqlx::raw_sql(SCHEMA).execute(store.pool()).await?;

    let scope = Scope::extension(|account: &Account| account.0);
    // Without a key there would be no transaction to lend.
    let layer = IdempotencyLayer::new(store, scope).transactional().require_key();
    let app = Router::new()
        .route("/v1/payments", post(pay).route_layer(layer.clone()))
        .layer(map_request(authenticate));

    let shutdown = support::shutdown_signal()?;
    axum::serve(support::listen().await?, app).with_graceful_shutdown(shutdown).await?;
    layer.drain().await;
    Ok(())
}
