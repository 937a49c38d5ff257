//! A payments route that is safe to retry. Run it, and try the curl lines that it prints.

mod support;

use std::sync::atomic::{AtomicU64, Ordering};

use axum::{
    Json, Router, extract::Request, http::StatusCode, middleware::map_request, routing::post,
};
use serde_json::{Value, json};
use tower_idempotency::{IdempotencyLayer, MemoryStore, Scope};

#[derive(Clone)]
struct Account(&'static str);

async fn authenticate(mut request: Request) -> Result<Request, StatusCode> {
    let account = match request.headers().get("authorization").map(|value| value.as_bytes()) {
        Some(b"Bearer alice") => Account("alice"),
        Some(b"Bearer bob") => Account("bob"),
        _ => return Err(StatusCode::UNAUTHORIZED),
    };
    request.extensions_mut().insert(account);
    Ok(request)
}

async fn charge(Json(order): Json<Value>) -> (StatusCode, Json<Value>) {
    static NEXT_ID: AtomicU64 = AtomicU64::new(1);
    let id = format!("ch_{}", NEXT_ID.fetch_add(1, Ordering::Relaxed));
    (StatusCode::CREATED, Json(json!({"id": id, "amount": order["amount"]})))
}

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let scope = Scope::extension(|account: &Account| account.0);
    let idempotency = IdempotencyLayer::new(MemoryStore::new(), scope);
    let app = Router::new()
        .route("/v1/charges", post(charge))
        .layer(idempotency.clone())
        // Added last, so it runs first: a replay skips whatever is inside the idempotency layer.
        .layer(map_request(authenticate));

    let shutdown = support::shutdown_signal()?;
    let listener = support::listen().await?;
    let address = listener.local_addr()?;
    for (step, amount) in [("Charge", 100), ("Retry: a replay", 100), ("Reuse the key: 409", 999)] {
        println!(
            "\n# {step}\ncurl -i http://{address}/v1/charges -H 'Authorization: Bearer alice' \
             -H 'Idempotency-Key: order-1' -H 'Content-Type: application/json' -d '{{\"amount\": {amount}}}'"
        );
    }
    axum::serve(listener, app).with_graceful_shutdown(shutdown).await?;
    // A handler goes on when its client disconnects, so wait for those too.
    idempotency.drain().await;
    Ok(())
}
