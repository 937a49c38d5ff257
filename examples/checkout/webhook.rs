//! Where the bank says what became of a charge. It may reach any replica, early, late or twice.

use axum::{
    Router,
    body::Bytes,
    extract::State,
    http::{HeaderMap, StatusCode},
    routing::post,
};
use hmac::Mac;
use tower_idempotency::Engine;

use crate::bank::{Event, SIGNATURE, Signer};

pub(crate) fn route(engine: Engine, signer: Signer) -> Router {
    Router::new().route("/webhooks/bank", post(receive)).with_state((engine, signer))
}

async fn receive(
    State((engine, signer)): State<(Engine, Signer)>,
    headers: HeaderMap,
    body: Bytes,
) -> Result<(), StatusCode> {
    // Without this, anyone could call their own charge paid. `verify_slice` takes constant time.
    let signature = headers.get(SIGNATURE).and_then(|text| hex::decode(text).ok());
    let signature = signature.ok_or(StatusCode::UNAUTHORIZED)?;
    signer.chain_update(&body).verify_slice(&signature).map_err(|_| StatusCode::UNAUTHORIZED)?;

    let event: Event = serde_json::from_slice(&body).map_err(|_| StatusCode::BAD_REQUEST)?;
    // A repeat does no harm, and a signal that is too late is kept for operators. An error asks for a retry.
    let signalled = engine.signal_across_scopes("confirm", event.charge, &event.status).await;
    signalled.map(drop).map_err(|_| StatusCode::SERVICE_UNAVAILABLE)
}
