//! The set-up for a real service: a store that replicas share, authentication outside the layer,
//! tower-http's layers in the right order, and a shutdown that leaves no outcome unknown.
//!
//! ```sh
//! cargo run --features postgres --example production -- \
//!   --listen 127.0.0.1:3000 --database-url postgres://localhost/shop
//! curl -i 127.0.0.1:3000/v1/orders -H 'Authorization: Bearer alice' \
//!   -H 'Idempotency-Key: cart-1' --json '{"item": "kettle"}'
//! ```
//!
//! For Redis, give the layer a `RedisStore` and change nothing else. To settle what a crash leaves
//! unknown, add a reconciler as in `reconcile`, or share the transaction as in `transactional`.

#[path = "support/accounts.rs"]
mod accounts;
mod support;

use std::time::Duration;

use axum::{
    BoxError, Extension, Json, Router,
    extract::{DefaultBodyLimit, State},
    http::{StatusCode, header::AUTHORIZATION},
    middleware::map_request,
    routing::post,
};
use serde::Deserialize;
use serde_json::{Value, json};
use tower::ServiceBuilder;
use tower_http::{
    catch_panic::CatchPanicLayer,
    compression::CompressionLayer,
    request_id::{MakeRequestUuid, PropagateRequestIdLayer, SetRequestIdLayer},
    sensitive_headers::SetSensitiveRequestHeadersLayer,
    timeout::TimeoutLayer,
    trace::TraceLayer,
};
use tower_idempotency::{
    IdempotencyLayer, PostgresStore, Scope,
    store::sqlx::{self, PgPool},
};

use crate::accounts::{Account, authenticate};

const SCHEMA: &str =
    "CREATE TABLE IF NOT EXISTS orders (id bigserial PRIMARY KEY, account text, item text)";

const MAX_BODY_SIZE: usize = 64 << 10;

#[derive(Deserialize)]
struct Order {
    item: String,
}

async fn order(
    State(pool): State<PgPool>,
    Extension(Account(account)): Extension<Account>,
    Json(Order { item }): Json<Order>,
) -> Result<(StatusCode, Json<Value>), StatusCode> {
    // Refuse bad input before the work: a 422 frees the key, and a 500 would leave it unknown.
    if item.contains(char::is_control) {
        return Err(StatusCode::UNPROCESSABLE_ENTITY);
    }
    let insert =
        sqlx::query_scalar("INSERT INTO orders (account, item) VALUES ($1, $2) RETURNING id");
    let id: i64 = insert.bind(account).bind(&item).fetch_one(&pool).await.map_err(|error| {
        tracing::error!(%error, "an order failed");
        StatusCode::INTERNAL_SERVER_ERROR
    })?;
    Ok((StatusCode::CREATED, Json(json!({"id": id, "account": account, "item": item}))))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let url = support::flag("--database-url").or(std::env::var("DATABASE_URL").ok());
    let url =
        url.ok_or("this example needs PostgreSQL: pass --database-url or set DATABASE_URL")?;
    let pool = PgPool::connect(&url).await?;
    let store = PostgresStore::new(pool.clone());
    store.create_schema().await?;
    sqlx::raw_sql(SCHEMA).execute(&pool).await?;

    let idempotency = IdempotencyLayer::new(store, Scope::extension(|account: &Account| account.0))
        .require_key()
        .max_body_size(MAX_BODY_SIZE)
        // Longer than any client goes on retrying.
        .retention(Duration::from_hours(30 * 24))
        // This bounds the drain too. Keep it within the time that a deploy allows for stopping.
        .run_timeout(Duration::from_secs(60));

    // A request passes these from top to bottom. A replay passes all but the last.
    let layers = ServiceBuilder::new()
        // Before anything logs the headers.
        .layer(SetSensitiveRequestHeadersLayer::new([AUTHORIZATION]))
        // Outside, so that a replay has its own request id, and is traced.
        .layer(SetRequestIdLayer::x_request_id(MakeRequestUuid))
        .layer(PropagateRequestIdLayer::x_request_id())
        .layer(TraceLayer::new_for_http())
        // Outside, so that the plain response is stored, and each retry gets an encoding it accepts.
        .layer(CompressionLayer::new())
        // For authentication and unkeyed requests. A keyed handler's panic is caught further in.
        .layer(CatchPanicLayer::new())
        // Outside, it ends only the client's wait, and the retry gets the result. Inside, it would
        // stop the handler midway. Its status is a 5xx, because the order may yet be placed.
        .layer(TimeoutLayer::with_status_code(StatusCode::GATEWAY_TIMEOUT, Duration::from_secs(30)))
        // Outside, or a replay would skip it. It also gives the scope.
        .layer(map_request(authenticate))
        .layer(idempotency.clone())
        // This limit is the extractors', and applies after the layer has read the body under its own.
        .layer(DefaultBodyLimit::max(MAX_BODY_SIZE));
    let app = Router::new().route("/v1/orders", post(order)).route_layer(layers).with_state(pool);

    let shutdown = support::shutdown_signal()?;
    axum::serve(support::listen().await?, app).with_graceful_shutdown(shutdown).await?;
    // The server has waited for its connections. Handlers whose clients left are still running.
    idempotency.drain().await;
    Ok(())
}
