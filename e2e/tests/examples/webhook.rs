use std::time::SystemTime;

use axum::body::Body;
use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use http::Request;
use serde_json::{Value, json};

use super::{Tour, stop_cleanly};
use crate::{
    example::Example,
    support::{Edit, post},
};

const SECRET: [u8; 32] = [7; 32];
const PAID: &str = r#"{"type":"payment.succeeded","data":{"order":"o","amount":100}}"#;
const REFUNDED: &str = r#"{"type":"payment.refunded","data":{"order":"o","amount":30}}"#;

async fn start() -> Example {
    let secret = format!("whsec_{}", BASE64_STANDARD.encode(SECRET));
    Example::start("webhook", &["--secret", &secret]).await
}

/// A delivery that was signed `age` seconds ago.
fn delivery(id: &str, age: u64, body: &'static str) -> Request<Body> {
    let sent = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() - age;
    let signer = Hmac::<sha2::Sha256>::new_from_slice(&SECRET).unwrap();
    let signature = signer.chain_update(format!("{id}.{sent}.{body}")).finalize().into_bytes();
    post("/webhooks", body)
        .with("webhook-id", id)
        .with("webhook-timestamp", sent.to_string())
        .with("webhook-signature", format!("v1,b2xk v1,{}", BASE64_STANDARD.encode(signature)))
}

async fn gist(server: &Example, request: Request<Body>) -> String {
    server.client().send(request).await.gist()
}

async fn balances(server: &Example) -> Value {
    server.client().send(post("/balances", "").by("GET")).await.json()
}

#[tokio::test]
async fn its_curl_lines_deliver_and_replay() {
    let mut tour = Tour::of("webhook");
    assert_eq!([tour.step().await.gist(), tour.step().await.gist()], ["204 ran", "204 replay"]);
}

#[tokio::test]
async fn a_redelivery_with_a_new_signature_is_absorbed_under_each_id_header() {
    let server = start().await;
    for name in ["Webhook-Id", "X-Webhook-Id", "X-GitHub-Delivery"] {
        let sent = |age| delivery(name, age, PAID).without("webhook-id").with(name, name);
        assert_eq!(gist(&server, sent(60)).await, "204 ran");
        assert_eq!(gist(&server, sent(0)).await, "204 replay");
    }
    assert_eq!(balances(&server).await, json!({"o": 300}));
    stop_cleanly(server).await;
}

#[tokio::test]
async fn a_delivery_that_failed_without_effect_runs_when_it_is_redelivered() {
    let server = start().await;
    assert_eq!(gist(&server, delivery("refund", 60, REFUNDED)).await, "503 ran");
    assert_eq!(gist(&server, delivery("payment", 0, PAID)).await, "204 ran");
    assert_eq!(gist(&server, delivery("refund", 30, REFUNDED)).await, "204 ran");
    assert_eq!(gist(&server, delivery("refund", 0, REFUNDED)).await, "204 replay");
    assert_eq!(balances(&server).await, json!({"o": 70}));
}

#[tokio::test]
async fn an_event_of_an_unknown_type_is_accepted_and_a_broken_known_one_is_not() {
    let server = start().await;
    for event in [r#"{"type":"payout.created","data":{"id":7}}"#, r#"{"type":"ping"}"#] {
        assert_eq!(gist(&server, delivery(event, 0, event)).await, "204 ran");
    }
    let broken = r#"{"type":"payment.succeeded","data":{"order":"o"}}"#;
    assert_eq!(gist(&server, delivery("m", 0, broken)).await, "422 ran");
    assert_eq!(balances(&server).await, json!({}));
}

#[tokio::test]
async fn a_badly_signed_delivery_neither_takes_an_id_nor_gets_a_replay() {
    let server = start().await;
    for genuine in ["204 ran", "204 replay"] {
        for bad in [
            delivery("m", 0, REFUNDED).carrying(PAID),
            delivery("other", 0, PAID).with("webhook-id", "m"),
            delivery("m", 3600, PAID),
            delivery("m", 0, PAID).with("webhook-signature", "v1,"),
            delivery("m", 0, PAID).without("webhook-signature"),
            delivery("m", 0, PAID).with("webhook-timestamp", "soon"),
            delivery("m", 0, PAID).without("webhook-id"),
        ] {
            assert_eq!(server.client().send(bad).await.status, 401);
        }
        assert_eq!(gist(&server, delivery("m", 0, PAID)).await, genuine);
    }
    let two_ids = delivery("m", 0, PAID).with("x-webhook-id", "unsigned");
    assert_eq!(gist(&server, two_ids).await, "400 KEY_INVALID");
    assert_eq!(balances(&server).await, json!({"o": 100}));
}

#[tokio::test]
async fn a_malformed_secret_is_refused_at_the_start() {
    let output = Example::command("webhook").args(["--secret", "whsec_"]).output().await.unwrap();
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("the secret must be"));
}
