//! The recipes of `docs/recipes.md`.

use std::collections::BTreeMap;

use axum::{
    Extension, Json,
    extract::Request,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use http::{StatusCode, header::WWW_AUTHENTICATE};
use http_body_util::BodyExt;
use serde_json::{Value, json, value::RawValue};
use tower_idempotency::{
    Effect, IdempotencyLayer, KeySource, MemoryStore, Scope,
    fingerprint::{InvalidPointer, Selection},
};

use crate::support::*;

type Layer = IdempotencyLayer<MemoryStore>;

fn with_challenges(layer: Layer) -> Layer {
    layer.classifier(|head, _trailers| {
        let is_challenge = head.status == 402 && head.headers.contains_key(WWW_AUTHENTICATE);
        (is_challenge || head.status == 412).then_some(Effect::Refused)
    })
}

fn for_listed_attempts(layer: Layer) -> Result<Layer, InvalidPointer> {
    Ok(layer
        .key_source(KeySource::json_pointer("/id")?)
        .selection(Selection::new().excludes(["/attempts"])?)
        .require_key())
}

/// Inserted by the layer that verifies the signature: the app whose secret matched.
#[derive(Clone)]
struct GitHubApp(&'static str);

fn for_github(store: MemoryStore) -> Layer {
    IdempotencyLayer::new(store, Scope::extension(|app: &GitHubApp| app.0))
        .key_source(KeySource::header("x-github-delivery"))
        .require_key()
}

fn for_slack(layer: Layer) -> Result<Layer, InvalidPointer> {
    Ok(layer.key_source(KeySource::json_pointer("/event_id")?))
}

fn graphql_response(result: Value) -> Response {
    let has_errors = result["errors"].as_array().is_some_and(|errors| !errors.is_empty());
    let effect = match (has_errors, result.get("data")) {
        (false, _) => Effect::Committed,
        (true, None) => Effect::Refused,
        (true, Some(_)) => Effect::Unknown,
    };
    (Extension(effect), Json(result)).into_response()
}

fn for_json_rpc(layer: Layer) -> Result<Layer, InvalidPointer> {
    type Members<'a> = BTreeMap<String, &'a RawValue>;
    let with_id_of = |request: &[u8], response: &[u8]| {
        let id = *serde_json::from_slice::<Members>(request).ok()?.get("id")?;
        let mut members: Members = serde_json::from_slice(response).ok()?;
        *members.get_mut("id")? = id;
        serde_json::to_vec(&members).ok()
    };
    let selection = Selection::new().excludes(["/id", "/params/_meta/progressToken"])?;
    Ok(layer.selection(selection).rewrite_replay(move |response| {
        let retry = response.extensions().get::<http::Request<Bytes>>();
        if let Some(body) = retry.and_then(|retry| with_id_of(retry.body(), response.body())) {
            *response.body_mut() = body.into();
        }
    }))
}

async fn json_of(request: Request) -> Value {
    serde_json::from_slice(&request.into_body().collect().await.unwrap().to_bytes()).unwrap()
}

#[test]
fn the_manual_shows_the_code_that_is_tested_here() {
    let snippets: Vec<_> = include_str!("../../docs/recipes.md").split("```rust\n").collect();
    assert_eq!(snippets.len(), 1 + 6);
    for snippet in &snippets[1..] {
        let (snippet, _) = snippet.split_once("```").unwrap();
        let (_imports, code) = snippet.split_once("\n\n").unwrap();
        assert!(include_str!("recipes.rs").contains(code), "{code}");
    }
}

#[tokio::test]
async fn a_challenge_or_a_precondition_can_be_satisfied_under_its_key() {
    let layer = with_challenges(layer(MemoryStore::new()));
    let app = App::with(&layer, async |run, request: Request| {
        let header = |name| request.headers().get(name).map(|value| value.to_str().unwrap());
        match (header("authorization"), header("if-match")) {
            (None, _) => {
                (StatusCode::PAYMENT_REQUIRED, [(WWW_AUTHENTICATE, "Payment")]).into_response()
            }
            (Some("Payment declined"), _) => StatusCode::PAYMENT_REQUIRED.into_response(),
            (_, Some("stale")) => StatusCode::PRECONDITION_FAILED.into_response(),
            _ => created(run),
        }
    });
    let paying = |key, with| keyed(key).with("authorization", with);
    for (request, expected) in [
        (keyed("k"), "402 ran"),
        (paying("k", "Payment good").with("if-match", "stale"), "412 ran"),
        (paying("k", "Payment good").with("if-match", "fresh"), "201 ran"),
        (paying("k", "Payment good").with("if-match", "fresh"), "201 replay"),
        (paying("j", "Payment declined"), "402 ran"),
        (paying("j", "Payment declined"), "402 replay"),
    ] {
        assert_eq!(app.gist(request).await, expected);
    }
}

#[tokio::test]
async fn a_redelivery_that_lists_its_earlier_attempts_is_replayed() {
    let app = App::new(&for_listed_attempts(layer(MemoryStore::new())).unwrap());
    for (event, expected) in [
        (json!({"id": 7, "amount": 5}), "201 ran"),
        (json!({"id": 7, "amount": 5, "attempts": [{"status": 504}]}), "201 replay"),
        (json!({"id": 7, "amount": 6, "attempts": []}), "409 KEY_REUSED"),
    ] {
        assert_eq!(app.gist(post("/", event.to_string())).await, expected);
    }
}

#[tokio::test]
async fn two_github_apps_each_handle_a_delivery_id_that_they_share() {
    let app = App::new(&for_github(MemoryStore::new()));
    for expected in ["201 ran", "201 replay"] {
        for name in ["ci", "deploy"] {
            let mut delivery = post("/", r#"{"ref":"main"}"#).with("x-github-delivery", "d");
            delivery.extensions_mut().insert(GitHubApp(name));
            assert_eq!(app.gist(delivery).await, expected);
        }
    }
}

#[tokio::test]
async fn slacks_handshake_is_answered_afresh_and_its_events_run_once() {
    let layer = for_slack(layer(MemoryStore::new())).unwrap();
    let app = App::with(&layer, async |_, request| {
        json_of(request).await["challenge"].as_str().unwrap_or_default().to_owned()
    });
    for challenge in ["a", "b"] {
        let handshake = json!({"type": "url_verification", "challenge": challenge});
        assert_eq!(app.send(post("/", handshake.to_string())).await.body, challenge);
    }
    let event = || post("/", r#"{"type":"event_callback","event_id":"Ev1"}"#);
    assert_eq!(app.gist(event()).await, "200 ran");
    assert_eq!(app.gist(event().with("x-slack-retry-num", "1")).await, "200 replay");
}

#[tokio::test]
async fn a_graphql_result_is_judged_by_its_errors() {
    // The request's body is the result that the executor is to give.
    let app = App::with(&layer(MemoryStore::new()), async |_, request| {
        graphql_response(json_of(request).await)
    });
    let invalid = r#"{"errors":[{"message":"no such field"}]}"#;
    let paid = r#"{"data":{"pay":{"id":1}}}"#;
    let broke_midway = r#"{"data":null,"errors":[{"message":"timed out"}]}"#;
    for (key, result, expected) in [
        ("a", invalid, "200 ran"),
        ("a", paid, "200 ran"),
        ("a", paid, "200 replay"),
        ("b", broke_midway, "200 ran"),
        ("b", broke_midway, "500 RECONCILE_REQUIRED"),
    ] {
        assert_eq!(app.gist(keyed(key).carrying(result)).await, expected);
    }
}

#[tokio::test]
async fn a_json_rpc_call_is_replayed_under_the_id_of_its_retry() {
    let result = r#""jsonrpc":"2.0","result":{"total":12345678901234567890.10}"#;
    let layer = for_json_rpc(layer(MemoryStore::new())).unwrap();
    let app = App::with(&layer, move |_, request| async move {
        format!(r#"{{"id":{},{result}}}"#, json_of(request).await["id"])
    });
    let call = |id: &str, amount| {
        let params = format!(r#"{{"amount":{amount},"_meta":{{"progressToken":{id}}}}}"#);
        keyed("k").carrying(format!(r#"{{"id":{id},"method":"pay","params":{params}}}"#))
    };
    for (id, gist) in [("1", "200 ran"), ("2", "200 replay"), (r#""a\"b""#, "200 replay")] {
        let answer = app.send(call(id, 100)).await;
        assert_eq!(answer.gist(), gist);
        assert_eq!(answer.body, format!(r#"{{"id":{id},{result}}}"#));
    }
    assert_eq!(app.gist(call("3", 200)).await, "409 KEY_REUSED");
}
