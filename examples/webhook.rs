//! Receives a payment provider's webhooks, and applies each delivery once.
//!
//! Deliveries are signed as in Standard Webhooks, with the `whsec_…` secret in `--secret` or
//! `WEBHOOK_SECRET`. Without one it makes one up. Try the curl lines that it prints.

mod support;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use axum::{
    BoxError, Json, Router,
    body::Bytes,
    extract::{Request, State},
    http::{HeaderMap, StatusCode, request::Parts},
    middleware::map_request_with_state,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use hmac::{Hmac, KeyInit, Mac};
use serde::Deserialize;
use tower_idempotency::{Effect, IdempotencyLayer, KeySource, MemoryStore, Scope};

type Signer = Hmac<sha2::Sha256>;

/// What senders call the delivery id. Keep the one that yours uses, and its signature scheme.
const ID_HEADERS: [&str; 3] = ["webhook-id", "x-webhook-id", "x-github-delivery"];

const TOLERANCE: Duration = Duration::from_mins(5);

/// Whose signature a delivery bears.
#[derive(Clone)]
struct Sender(&'static str);

#[derive(Deserialize)]
#[serde(tag = "type")]
enum Event {
    #[serde(rename = "payment.succeeded")]
    Paid { data: Payment },
    #[serde(rename = "payment.refunded")]
    Refunded { data: Payment },
    /// Senders add types without notice, and turn off an endpoint that keeps refusing them.
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
struct Payment {
    order: String,
    amount: u32,
}

type Balances = Arc<Mutex<BTreeMap<String, i64>>>;

async fn receive(State(balances): State<Balances>, Json(event): Json<Event>) -> Response {
    let mut balances = balances.lock().unwrap();
    match event {
        Event::Paid { data } => *balances.entry(data.order).or_default() += i64::from(data.amount),
        Event::Refunded { data } => match balances.get_mut(&data.order) {
            Some(balance) => *balance -= i64::from(data.amount),
            // Events come in any order. The 503 asks for a redelivery, and the effect lets it run.
            None => {
                let message = "the payment has not arrived yet";
                return (StatusCode::SERVICE_UNAVAILABLE, Effect::None, message).into_response();
            }
        },
        Event::Other => {}
    }
    StatusCode::NO_CONTENT.into_response()
}

async fn verify(
    State(signer): State<Signer>,
    mut head: Parts,
    body: Bytes,
) -> Result<Request, (StatusCode, &'static str)> {
    check(signer, &head.headers, &body).map_err(|cause| (StatusCode::UNAUTHORIZED, cause))?;
    head.extensions.insert(Sender("payments"));
    Ok(Request::from_parts(head, body.into()))
}

fn check(signer: Signer, headers: &HeaderMap, body: &[u8]) -> Result<(), &'static str> {
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let id = ID_HEADERS.into_iter().find_map(header).ok_or("there is no delivery id")?;
    let sent = header("webhook-timestamp").and_then(|seconds| seconds.parse::<u64>().ok());
    let sent = sent.ok_or("there is no webhook-timestamp in seconds")?;
    if now().abs_diff(sent) > TOLERANCE.as_secs() {
        return Err("the webhook-timestamp is too far from now");
    }
    let expected = sign(signer, id, sent, body);
    // There are several while a secret is being rotated. `verify_slice` takes constant time.
    let is_signed = (header("webhook-signature").unwrap_or_default().split(' '))
        .filter_map(|signature| BASE64_STANDARD.decode(signature.strip_prefix("v1,")?).ok())
        .any(|signature| expected.clone().verify_slice(&signature).is_ok());
    is_signed.then_some(()).ok_or("no webhook-signature matches")
}

fn sign(signer: Signer, id: &str, sent: u64, body: &[u8]) -> Signer {
    signer.chain_update(format!("{id}.{sent}.")).chain_update(body)
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn secret() -> Result<Vec<u8>, BoxError> {
    let Some(text) = support::flag("--secret").or(std::env::var("WEBHOOK_SECRET").ok()) else {
        let mut random = vec![0; 32];
        getrandom::fill(&mut random)?;
        return Ok(random);
    };
    let secret = text.strip_prefix("whsec_").and_then(|text| BASE64_STANDARD.decode(text).ok());
    let secret = secret.filter(|secret| secret.len() >= 24);
    Ok(secret.ok_or("the secret must be whsec_ and then 24 or more bytes in base64")?)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let signer = Signer::new_from_slice(&secret()?)?;
    let [first, second, third] = ID_HEADERS.map(KeySource::header);
    // Like the balances, these records end with the process. Durable effects need a durable store.
    let layer = IdempotencyLayer::new(MemoryStore::new(), Scope::extension(|from: &Sender| from.0))
        .key_source(first.or(second).or(third))
        .require_key()
        // Senders redeliver for days, and memory keeps a record for only one unless it is told.
        .retention(Duration::from_hours(7 * 24));
    let balances = async |State(balances): State<Balances>| Json(balances.lock().unwrap().clone());
    let app = Router::new()
        .route("/webhooks", post(receive))
        .route_layer(layer.clone())
        // Outside the layer, so that a forgery can neither take an id nor get a replay.
        .route_layer(map_request_with_state(signer.clone(), verify))
        .route("/balances", get(balances))
        .with_state(Balances::default());

    let shutdown = support::shutdown_signal()?;
    let listener = support::listen().await?;
    let address = listener.local_addr()?;
    let body = r#"{"type": "payment.succeeded", "data": {"order": "o-1", "amount": 100}}"#;
    for (step, sent) in [("Deliver", now()), ("Redeliver, signed anew: a replay", now() + 1)] {
        let signature = sign(signer.clone(), "msg_1", sent, body.as_bytes()).finalize();
        println!(
            "\n# {step}\ncurl -i http://{address}/webhooks -H 'Webhook-Id: msg_1' \
             -H 'Webhook-Timestamp: {sent}' -H 'Webhook-Signature: v1,{}' \
             -H 'Content-Type: application/json' -d '{body}'",
            BASE64_STANDARD.encode(signature.into_bytes())
        );
    }
    axum::serve(listener, app).with_graceful_shutdown(shutdown).await?;
    layer.drain().await;
    Ok(())
}
