//! The Agentic Commerce Protocol's rules, by the sections of its Agentic Checkout RFC.

use axum::body::Body;
use http::{Request, StatusCode};
use serde_json::json;
use tower_idempotency::{Dialect, IdempotencyLayer, MemoryStore, Store};

use crate::support::*;

fn checkout<S: Store>(store: S) -> IdempotencyLayer<S> {
    layer(store).dialect(Dialect::AgenticCommerce).require_key()
}

fn complete(session: &str, key: &str) -> Request<Body> {
    keyed(key).at(&format!("/checkout_sessions/{session}/complete"))
}

on_every_store! {
    // Section 6.1.
    async fn a_key_belongs_to_one_identity_and_one_path(store) {
        let app = App::new(&checkout(store));
        let (long_key, long_session) = ("é".repeat(255), "s".repeat(4000));
        let requests = || [
            complete("a", "k"),
            complete("b", "k"),
            complete("a", "k").with(TENANT, "globex"),
            complete("a", &long_key),
            complete("b", &long_key),
            complete(&long_session, "k"),
            complete(&long_session, "l"),
            keyed("k").at("/a%20b"),
            keyed("k").at("/a%2520b"),
            keyed("b k").at("/a"),
            keyed("k").at("/%00%ff"),
        ];
        for gist in ["201 ran", "201 replay"] {
            for (index, request) in requests().into_iter().enumerate() {
                let key = request.headers()["idempotency-key"].clone();
                let answer = app.send(request).await;
                assert_eq!((answer.gist(), answer.json()), (gist.into(), json!({"run": index + 1})));
                assert_eq!(answer.headers["idempotency-key"], key);
            }
        }
    }
}

#[tokio::test]
async fn a_path_that_is_escaped_differently_does_not_run_again() {
    let app = App::new(&checkout(MemoryStore::new()));
    for session in ["a:b", "a%3Ab", "%61%3ab"] {
        app.send(complete(session, "k")).await;
    }
    assert_eq!(app.runs(), 1);
}

#[cfg(feature = "axum")]
#[tokio::test]
async fn the_prefix_of_a_nested_router_is_part_of_the_path() {
    let app = App::new(&checkout(MemoryStore::new()));
    let nested = axum::Router::new().nest("/a", app.router.clone()).nest("/b", app.router.clone());
    for path in ["/a/complete", "/b/complete"] {
        assert_eq!(send(&nested, keyed("k").at(path)).await.gist(), "201 ran");
    }
}

#[tokio::test]
async fn a_record_keeps_its_scope_and_has_the_documented_key() {
    let app = App::with(&checkout(MemoryStore::new()), async |_, request| {
        let attempt = request.extensions().get::<tower_idempotency::Attempt>().unwrap();
        format!("{}|{}", attempt.scope(), attempt.key())
    });
    assert_eq!(app.send(complete("a", "k")).await.body, "acme|/checkout_sessions/a/complete k");
    let long = app.send(keyed(&"k".repeat(255)).at("/a")).await;
    assert_eq!(long.body, "acme|359190f97f434f528dd4768c715ff165ceb635305a25adbc3848f065ad3a97f9");
}

// Sections 6.2 and 6.3.
#[tokio::test]
async fn bodies_are_compared_by_meaning() {
    let app = App::new(&checkout(MemoryStore::new()));
    for (body, gist) in [
        (r#"{"items":[1,2],"total":1}"#, "201 ran"),
        (r#"{"total":1.0,"items":[1,2]}"#, "201 replay"),
        (r#"{"items":[2,1],"total":1}"#, "422 KEY_REUSED"),
        (r#"{"items":[1,2],"total":1,"buyer":null}"#, "422 KEY_REUSED"),
    ] {
        assert_eq!(app.gist(complete("a", "k").carrying(body)).await, gist, "{body}");
    }
}

// Section 6.4, and the `Error` schema, which allows no other members and no other types.
#[tokio::test]
async fn errors_are_flat_and_have_the_protocols_statuses_types_and_codes() {
    let layer = checkout(Faulty::new(MemoryStore::new()));
    let (app, gate) = App::gated(&layer);
    let _first = tokio::spawn(app.send(keyed("k")));
    gate.reached_by(1).await;
    App::with(&layer, async |_, _| StatusCode::BAD_GATEWAY).send(keyed("unknown")).await;

    let expect = async |request, status, kind, code| {
        let answer = app.send(request).await;
        let mut error = answer.json();
        assert!(error.as_object_mut().unwrap().remove("message").unwrap().is_string());
        assert_eq!((answer.status, error), (status, json!({"type": kind, "code": code})));
        assert_eq!(answer.header("content-type"), Some("application/json"));
        answer
    };
    expect(post("/v1/charges", "{}"), 400, "invalid_request", "idempotency_key_required").await;
    expect(keyed("k").carrying("{}"), 422, "invalid_request", "idempotency_conflict").await;
    let in_flight = expect(keyed("k"), 409, "invalid_request", "idempotency_in_flight").await;
    assert_eq!(in_flight.header("retry-after"), Some("1"));
    for key in [String::new(), "k".repeat(256)] {
        expect(keyed(&key), 400, "invalid_request", "idempotency_key_invalid").await;
    }
    expect(keyed("unknown"), 500, "processing_error", "idempotency_reconcile_required").await;
    layer.store().always(Fault::Refuse);
    expect(keyed("new"), 503, "service_unavailable", "idempotency_store_unavailable").await;
}
