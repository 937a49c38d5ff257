//! The operator routes.

use axum::{Router, extract::Request};
use serde_json::{Value, json};
use tower_idempotency::{IdempotencyLayer, MemoryStore, Scope, admin, job::Job};

use crate::{operators::populate, support::*};

async fn set_up() -> (IdempotencyLayer<MemoryStore>, Router, Gate) {
    let layer = layer(MemoryStore::new());
    let gate = populate(&layer, "acme").await;
    (layer.clone(), admin::router(layer.engine().operator()), gate)
}

fn get(path: &str) -> Request {
    post(path, "").by("GET")
}

/// A resolution as `curl -d` sends it.
async fn resolve(routes: &Router, key: &str, mut body: Value) -> Answer {
    let record = send(routes, get(&format!("/record?scope=acme&key={key}"))).await.json();
    if body["version"].is_null() {
        body["version"] = record["version"].clone();
    }
    let request = post(&format!("/resolve?scope=acme&key={key}"), body.to_string());
    send(routes, request.with("content-type", "application/x-www-form-urlencoded")).await
}

#[tokio::test]
async fn records_are_shown_without_their_responses() {
    let (_, routes, _live) = set_up().await;
    for state in ["in_flight", "committed", "unconfirmed", "failed"] {
        let record = send(&routes, get(&format!("/record?scope=acme&key={state}"))).await.json();
        assert_eq!((&record["state"], &record["attempts"]), (&json!(state), &json!(1)));
        assert!(
            record["version"].is_string() && record["fingerprint"].as_str().unwrap().len() == 64
        );
        humantime::parse_rfc3339(record["updated_at"].as_str().unwrap()).unwrap();
        let list =
            send(&routes, get(&format!("/records?state={}", state.to_uppercase()))).await.json();
        assert_eq!(
            (&list["items"][0]["key"], &list["items"][1], &list["next"]),
            (&json!(state), &json!(null), &json!(null))
        );
    }
    assert_eq!(send(&routes, get("/record?scope=acme&key=refused")).await.status, 404);

    let (mut cursor, mut seen) = (json!(""), 0);
    while let Some(at) = cursor.as_str() {
        let page = send(&routes, get(&format!("/records?scope=&state=&limit=1&cursor={at}"))).await;
        assert!(!String::from_utf8_lossy(&page.body).contains("a stored body"));
        seen += page.json()["items"].as_array().unwrap().len();
        cursor = page.json()["next"].take();
    }
    assert_eq!(seen, 4);
}

#[tokio::test]
async fn a_resolution_decides_what_the_retry_gets() {
    let (layer, routes, _live) = set_up().await;
    let found = json!({"effect": "applied", "status": 201, "body": "{\"id\":7}", "headers": {"Location": "/7"}});
    assert_eq!(resolve(&routes, "unconfirmed", found.clone()).await.json()["state"], "committed");
    let retry = App::new(&layer).send(keyed("unconfirmed")).await;
    assert_eq!((retry.gist().as_str(), retry.json()), ("201 replay", json!({"id": 7})));
    assert_eq!(
        (retry.header("location"), retry.header("content-type")),
        (Some("/7"), Some("application/json"))
    );
    for key in ["unconfirmed", "in_flight", "failed"] {
        assert_eq!(resolve(&routes, key, found.clone()).await.status, 409);
    }

    let (layer, routes, _live) = set_up().await;
    let stale = json!({"effect": "not_applied", "version": "0000000000000001"});
    assert_eq!(resolve(&routes, "unconfirmed", stale).await.status, 409);
    assert_eq!(resolve(&routes, "unconfirmed", json!({"effect": "not_applied"})).await.status, 200);
    assert_eq!(App::new(&layer).gist(keyed("unconfirmed")).await, "201 ran");
}

#[tokio::test]
async fn jobs_and_grpc_calls_are_resolved_in_their_own_terms() {
    let (layer, routes, _live) = set_up().await;
    let run = async || {
        let job = Job::json("acme", "job", "{}").name("pay");
        layer.engine().run(job, async |_| Err::<u128, _>("timed out")).await.ok()
    };
    run().await;
    assert_eq!(
        resolve(&routes, "job", json!({"effect": "applied", "status": 200})).await.status,
        400
    );
    assert_eq!(resolve(&routes, "job", json!({"effect": "applied", "value": 7})).await.status, 200);
    assert_eq!(run().await.unwrap().into_value(), 7);

    let app = App::with(&layer, async |_, _| [("grpc-status", "13")]);
    let call = || keyed("call").with("content-type", "application/grpc").carrying(vec![0; 5]);
    app.send(call()).await;
    assert_eq!(
        resolve(&routes, "call", json!({"effect": "applied", "grpc_message": "CAc="})).await.status,
        200
    );
    let retry = app.send(call()).await;
    assert_eq!(
        (&retry.body[..], &retry.trailers.unwrap()["grpc-status"]),
        (&[0, 0, 0, 0, 2, 8, 7][..], &0.into())
    );
}

#[tokio::test]
async fn bad_input_gets_a_400_that_names_the_cause_and_changes_nothing() {
    let (_, routes, _live) = set_up().await;
    let versions = async || {
        let list = send(&routes, get("/records")).await.json();
        list["items"]
            .as_array()
            .unwrap()
            .iter()
            .map(|item| item["version"].clone())
            .collect::<Vec<_>>()
    };
    let before = versions().await;
    let mut answers = Vec::new();
    for (request, cause) in [
        (get("/records?cursor=nonsense"), "cursor"),
        (get("/records?state=done"), "`unconfirmed`"),
        (get("/records?limit=0"), "limit"),
        (get("/records?limit=1001"), "limit"),
        (get("/records?limit=many"), "limit"),
        (get("/records?tenant=acme"), "tenant"),
        (get("/record?scope=acme"), "key"),
        (get("/record?scope=acme&key="), "key is empty"),
        (get("/record?scope=a%1Fb&key=k"), "scope holds a control character"),
        (get("/record?scope=acme&key=failed").by("DELETE"), "version"),
        (get("/records").by("DELETE"), "scope"),
        (get("/records?scope=").by("DELETE"), "scope"),
        (post("/resolve?scope=acme&key=unconfirmed", "{"), "malformed"),
        (post("/resolve?scope=acme&key=unconfirmed", r#"{"effect":"not_applied"}"#), "version"),
    ] {
        answers.push((send(&routes, request).await, cause));
    }
    for (body, cause) in [
        (json!({"effect": "maybe"}), "maybe"),
        (json!({"effect": "applied"}), "status"),
        (json!({"effect": "applied", "body": "x"}), "status"),
        (json!({"effect": "applied", "status": 100}), "status"),
        (json!({"effect": "applied", "status": 201, "value": 1}), "one of"),
        (
            json!({"effect": "applied", "status": 201, "headers": {"a": "b\r\nc: d"}}),
            "header \"a\"",
        ),
        (json!({"effect": "applied", "value": 1}), "needs an HTTP response"),
        (json!({"effect": "applied", "grpc_message": "!"}), "base64"),
        (json!({"effect": "not_applied", "status": 201}), "not_applied"),
        (json!({"effect": "not_applied", "version": "latest"}), "version"),
    ] {
        answers.push((resolve(&routes, "unconfirmed", body).await, cause));
    }
    for (answer, cause) in answers {
        assert!(answer.status == 400 && answer.message().contains(cause), "{cause}: {answer:?}");
    }
    assert_eq!(versions().await, before);
}

#[tokio::test]
async fn keys_are_forgotten_scopes_erased_and_the_store_purged() {
    let (_, routes, _live) = set_up().await;
    let forget = async |key: &str| {
        let path = format!("/record?scope=acme&key={key}");
        let version = send(&routes, get(&path)).await.json()["version"].take();
        send(&routes, get(&format!("{path}&version={}", version.as_str().unwrap())).by("DELETE"))
            .await
            .status
    };
    assert_eq!([forget("committed").await, forget("in_flight").await], [200, 409]);
    assert_eq!(
        send(&routes, get("/records?scope=acme").by("DELETE")).await.json(),
        json!({"removed": 2, "kept": 1})
    );
    assert_eq!(send(&routes, post("/purge", "")).await.json(), json!({"removed": 0}));
}

#[tokio::test]
async fn a_single_tenants_key_needs_no_scope_and_an_outage_is_a_503() {
    let layer = IdempotencyLayer::new(Faulty::new(MemoryStore::new()), Scope::single_tenant());
    App::new(&layer).send(keyed("a b&c")).await;
    let routes = admin::router(layer.engine().operator());
    assert_eq!(send(&routes, get("/record?key=a+b%26c")).await.json()["state"], "committed");
    layer.store().always(Fault::Refuse);
    assert_eq!(send(&routes, get("/records")).await.status, 503);
}
