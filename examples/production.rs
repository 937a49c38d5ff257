//! The set-up for a real service: a store that replicas share, authentication outside the layer,
//! tower-http's layers in the right order, a way out for every key, metrics and operator routes.
//!
//! ```sh
//! ADMIN_TOKEN=change-me cargo run --features console,metrics,postgres --example production -- \
//!   --listen 127.0.0.1:3000 --database-url postgres://localhost/shop
//! curl -i 127.0.0.1:3000/v1/orders -H 'Authorization: Bearer alice' \
//!   -H 'Idempotency-Key: cart-1' --json '{"item": "kettle"}'
//! curl 127.0.0.1:3000/admin/records -H 'Authorization: Bearer change-me'
//! curl 127.0.0.1:3000/admin/metrics -H 'Authorization: Bearer change-me'
//! ```
//!
//! The console is at `/admin/console`. A browser asks for the token, as the password of any name.
//!
//! An order that fails, times out or crashes is unknown until the reconciler has looked for its row.
//! That works for any effect that can be looked up, and with any store: for Redis, give the layer
//! `RedisStore::connect(url).await?` and change nothing else. Where every effect is in the store's
//! own database, `transactional` is simpler.

#[path = "support/accounts.rs"]
mod accounts;
#[path = "support/operators.rs"]
mod operators;
mod support;

use std::time::Duration;

use axum::{
    BoxError, Extension, Json, Router,
    extract::{DefaultBodyLimit, State},
    http::{StatusCode, header::AUTHORIZATION},
    middleware::{map_request, map_request_with_state},
    routing::{get, post},
};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use serde::{Deserialize, Serialize};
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
    Attempt, Effect, IdempotencyLayer, PostgresStore, Record, Reply, Resolution, Scope, admin,
    console, reconciler_fn,
    store::sqlx::{self, PgPool},
};

use crate::{
    accounts::{Account, authenticate},
    operators::operators_only,
};

/// Stands in for the application's migrations. The lock lets several replicas start at once.
const SCHEMA: &str = "
    SELECT pg_advisory_xact_lock(1);
    CREATE TABLE IF NOT EXISTS orders (id bigserial PRIMARY KEY, account text, item text);
    ALTER TABLE orders ADD COLUMN IF NOT EXISTS reference text UNIQUE;";

const MAX_BODY_SIZE: usize = 64 << 10;

/// How long a failed order is given to show in the table. It can be this short only because the
/// reference is unique, so that an insert that lands even later is not doubled by the retry.
const QUIET_PERIOD: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
struct NewOrder {
    item: String,
}

#[derive(Serialize)]
struct Order {
    id: i64,
    account: String,
    item: String,
}

async fn order(
    State(pool): State<PgPool>,
    Extension(Account(account)): Extension<Account>,
    attempt: Attempt,
    Json(NewOrder { item }): Json<NewOrder>,
) -> Result<(StatusCode, Json<Order>), StatusCode> {
    // Refuse bad input before the work, and say so, which frees the key at once.
    if item.contains(char::is_control) {
        attempt.mark(Effect::Refused);
        return Err(StatusCode::UNPROCESSABLE_ENTITY);
    }
    // The update changes nothing. It makes an earlier attempt's row give its id.
    let insert = "INSERT INTO orders (account, item, reference) VALUES ($1, $2, $3) \
        ON CONFLICT (reference) DO UPDATE SET reference = excluded.reference RETURNING id";
    let insert = sqlx::query_scalar(insert).bind(account).bind(&item);
    match insert.bind(attempt.derived_key("order")).fetch_one(&pool).await {
        Ok(id) => Ok((StatusCode::CREATED, Json(Order { id, account: account.into(), item }))),
        // The row may be there all the same. A 5xx leaves that for `find_order` to say.
        Err(error) => {
            tracing::error!(%error, "an order failed");
            Err(StatusCode::INTERNAL_SERVER_ERROR)
        }
    }
}

/// Says whether an unknown order was placed. A look-up that fails is an error, never `NotApplied`.
async fn find_order(pool: PgPool, record: Record) -> Result<Resolution, BoxError> {
    let select = sqlx::query_as("SELECT id, account, item FROM orders WHERE reference = $1");
    Ok(match select.bind(record.derived_key("order")).fetch_optional(&pool).await? {
        Some((id, account, item)) => {
            Resolution::Applied(Reply::json(StatusCode::CREATED, &Order { id, account, item })?)
        }
        None => Resolution::NotApplied,
    })
}

/// Collects the metrics for Prometheus. `docs/runbook.md` says which to alert on.
fn record_metrics() -> Result<PrometheusHandle, BoxError> {
    let metrics = PrometheusBuilder::new().install_recorder()?;
    let upkeep = metrics.clone();
    // Without this, samples pile up for as long as nobody scrapes.
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });
    Ok(metrics)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let url = support::flag("--database-url").or(std::env::var("DATABASE_URL").ok());
    let url =
        url.ok_or("this example needs PostgreSQL: pass --database-url or set DATABASE_URL")?;
    let admin_token = std::env::var("ADMIN_TOKEN").ok().filter(|token| !token.trim().is_empty());
    if admin_token.is_none() {
        tracing::warn!(
            "ADMIN_TOKEN is not set, so the operator routes and metrics refuse everyone"
        );
    }
    let metrics = record_metrics()?;

    let pool = PgPool::connect(&url).await?;
    let store = PostgresStore::new(pool.clone());
    store.create_schema().await?;
    sqlx::raw_sql(SCHEMA).execute(&pool).await?;

    let orders = pool.clone();
    // Bound to its endpoint, because of any other it would say that nothing happened.
    let orders = reconciler_fn(|record| find_order(orders, record)).endpoint("POST /v1/orders");
    let idempotency = IdempotencyLayer::new(store, Scope::extension(|account: &Account| account.0))
        .require_key()
        .max_body_size(MAX_BODY_SIZE)
        // Longer than any client goes on retrying.
        .retention(Duration::from_hours(30 * 24))
        .run_timeout(Duration::from_secs(60))
        .reconciler("orders", QUIET_PERIOD, orders);
    // Settles the orders whose clients never come back, and reports how many are unknown.
    tokio::spawn(idempotency.engine().sweep(Duration::from_secs(5)));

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
    let operator = idempotency.engine().operator();
    let operations = admin::router(operator.clone())
        .nest_service("/console", console::router(operator, |it| it.extensions.get().cloned()))
        .route("/metrics", get(async move || metrics.render()))
        .layer(map_request_with_state(admin_token, operators_only));
    let app = Router::new()
        .route("/v1/orders", post(order).route_layer(layers))
        .nest("/admin", operations)
        .with_state(pool);

    let shutdown = support::shutdown_signal()?;
    axum::serve(support::listen().await?, app).with_graceful_shutdown(shutdown).await?;
    // The server has waited for its connections. Handlers whose clients left are still running.
    // Keep this within the time that a deploy allows. What it cuts off is left to the reconciler.
    idempotency.drain_within(Duration::from_secs(20)).await?;
    Ok(())
}
