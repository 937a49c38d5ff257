//! "What became of my key?"

use tower_idempotency::{Dialect, KeySource, job::Job};

use super::*;
use crate::operators::populate;

fn get(key: &str) -> Request {
    post(&format!("/v1/keys/{key}"), "").by("GET")
}

on_every_store! {
    async fn a_client_sees_the_state_and_the_response_of_its_own_keys(store) {
        let layer = layer(store);
        let (_live, status) = (populate(&layer, "acme").await, layer.key_status());
        for state in ["in_flight", "committed", "unconfirmed", "failed"] {
            let answer = send(&status, get(state)).await;
            assert_eq!((answer.status, &answer.json()["state"]), (200, &json!(state)));
            assert_eq!(answer.json()["response"].is_object(), state == "committed");
            assert_eq!(answer.header("cache-control"), Some("no-store"));
        }
        let response = send(&status, get("committed")).await.json()["response"].take();
        assert_eq!((&response["status"], &response["body"]), (&json!(201), &json!("a stored body")));
        assert_eq!(response["headers"]["content-type"], "text/plain; charset=utf-8");

        layer.engine().run(Job::json("acme", "job", "1").name("pay"), async |_| Ok::<_, ()>(1)).await.unwrap();
        for request in [get("committed").with(TENANT, "rival"), get("refused"), get("job")] {
            let answer = send(&status, request).await;
            assert_eq!((answer.status, &answer.json()["state"]), (404, &json!("not_recorded")));
            assert!(answer.json()["message"].as_str().unwrap().contains("does not mean"));
        }

        layer.engine().operator().redact("acme", "committed").await.unwrap();
        assert_eq!(send(&status, get("committed")).await.json()["response"], json!({"status": 201}));
    }
}

#[tokio::test]
async fn a_bound_key_is_shown_to_its_caller_alone() {
    let plain = layer(MemoryStore::new());
    let layer = bound(plain.clone());
    App::new(&layer).send(by("ann", "k")).await;
    assert_eq!(send(&layer.key_status(), get("k").with("x-user", "ann")).await.status, 200);
    assert_eq!(
        send(&layer.key_status(), get("k").with("x-user", "bob")).await.gist(),
        "409 KEY_REUSED"
    );
    assert_eq!(send(&layer.key_status(), get("k")).await.gist(), "400 SCOPE_INVALID");
    assert_eq!(
        send(&plain.key_status(), get("k").with("x-user", "bob")).await.gist(),
        "500 CREDENTIALS_CHANGED"
    );
}

#[tokio::test]
async fn a_key_is_found_as_the_layer_would_find_it() {
    let plain = layer(MemoryStore::new());
    let lowering =
        plain.clone().key_source(KeySource::default().normalize(str::to_ascii_lowercase));
    App::new(&plain).send(keyed("EARLIER")).await;
    App::new(&lowering).send(keyed("A/b c+é")).await;
    let nested = axum::Router::new()
        .nest("/v1", axum::Router::new().route_service("/keys/{key}", lowering.key_status()));
    for key in ["EARLIER", "A%2Fb%20c+%C3%A9", "a%2fb%20c%2B%c3%a9?x=1"] {
        assert_eq!(send(&nested, get(key)).await.status, 200, "{key}");
    }

    let by_path = plain.dialect(Dialect::AgenticCommerce);
    App::new(&by_path).send(keyed("k")).await;
    for (uri, status) in [
        ("k?path=%2Fv1%2Fcharges", 200),
        ("k?path=/v1/charges", 200),
        ("k?path=/other", 404),
        ("k", 400),
    ] {
        assert_eq!(send(&by_path.key_status(), get(uri)).await.status, status, "{uri}");
    }
}

#[tokio::test]
async fn the_response_is_the_one_that_a_retry_would_get() {
    let layer = layer(MemoryStore::new())
        .rewrite_replay(|response| _ = response.headers_mut().remove("x-secret"));
    App::with(&layer, async |_, _| ([("x-secret", "once")], vec![0xff, 0])).send(keyed("k")).await;
    let answer = send(&layer.key_status(), get("k")).await;
    assert_eq!(answer.json()["response"]["body_base64"], "/wA=");
    assert!(!holds(&answer.body, "x-secret"));
}

#[tokio::test]
async fn bad_input_and_an_outage_are_never_a_404() {
    let link = Faulty::new(MemoryStore::new());
    let status = layer(link.clone()).key_status();
    for key in ["", "%FF", "a%00", "%20", &"k".repeat(256)] {
        assert_eq!(send(&status, get(key)).await.gist(), "400 KEY_INVALID", "{key}");
    }
    assert_eq!(send(&status, get("k").without(TENANT)).await.gist(), "400 SCOPE_INVALID");
    assert_eq!(send(&status, get("k").by("DELETE")).await.status, 405);
    link.always(Fault::Refuse);
    assert_eq!(send(&status, get("k")).await.gist(), "503 STORE_UNAVAILABLE");
}

#[tokio::test]
async fn answers_count_against_the_limit_on_buffered_bytes_until_they_are_read() {
    use tower::ServiceExt;
    let layer = layer(MemoryStore::new()).max_buffered_bytes(2 << 20);
    App::with(&layer, async |_, _| "x".repeat(1 << 20)).send(keyed("k")).await;
    let (status, ask) = (layer.key_status(), || post("/keys/k", "").by("GET"));
    let unread = status.clone().oneshot(ask()).await.unwrap();
    assert_eq!(unread.status(), 200);
    assert_eq!(send(&status, ask()).await.gist(), "503 OVERLOADED");
    drop(unread);
    assert_eq!(send(&status, ask()).await.status, 200);
}
