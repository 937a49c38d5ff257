//! Keys and scopes as clients and proxies really send them, with no setting to help.

use axum::extract::Request;
use tower_idempotency::{IdempotencyLayer, KeySource, MemoryStore, Scope};

use crate::support::*;

fn keys_at(pointer: &str) -> App {
    let source = KeySource::default().or(KeySource::json_pointer(pointer).unwrap());
    App::new(&layer(MemoryStore::new()).key_source(source))
}

/// What `second` gets once `first` has run, on a fresh app.
async fn after(first: Request, second: Request) -> String {
    let app = App::new(&layer(MemoryStore::new()));
    assert_eq!(app.gist(first).await, "201 ran");
    app.gist(second).await
}

#[tokio::test]
async fn header_lines_that_a_proxy_joined_are_one_key() {
    for (joined, key) in [
        ("k, k", "k"),
        ("k,k,k", "k"),
        (r#""k", "k""#, "k"),
        (r#"k, "k""#, "k"),
        ("a,b, a,b", "a,b"),
    ] {
        assert_eq!(after(keyed(joined), keyed(key)).await, "201 replay", "{joined}");
        assert_eq!(after(keyed(key), keyed(joined)).await, "201 replay", "{joined}");
    }
    for other in ["k, j", r#""k, k""#] {
        assert_eq!(after(keyed("k"), keyed(other)).await, "201 ran", "{other}");
    }
}

#[tokio::test]
async fn the_parameters_of_a_quoted_key_make_no_difference() {
    assert_eq!(after(keyed(r#""k";v=1"#), keyed("k")).await, "201 replay");
    assert_eq!(after(keyed(r#""k";v=1"#), keyed(r#""k"; v="2, 3""#)).await, "201 replay");
}

#[tokio::test]
async fn a_null_in_the_body_is_no_key() {
    let app = keys_at("/key");
    let request = || post("/", r#"{"key": null}"#);
    assert_eq!([app.gist(request()).await, app.gist(request()).await], ["201 ran", "201 ran"]);
    for expected in ["201 ran", "201 replay"] {
        assert_eq!(app.gist(request().with("idempotency-key", "k")).await, expected);
    }
}

#[tokio::test]
async fn an_integer_in_the_body_is_a_key() {
    let app = keys_at("/update_id");
    let update = |id: &str| post("/", format!(r#"{{"update_id": {id}}}"#));
    assert_eq!(app.send(update("10000")).await.header("idempotency-key"), Some("10000"));
    assert_eq!(app.gist(update("10000").with("idempotency-key", "10000")).await, "201 replay");
    // A float cannot tell these two apart.
    assert_eq!(app.gist(update("9007199254740992")).await, "201 ran");
    assert_eq!(app.gist(update("9007199254740993")).await, "201 ran");
    assert_eq!(app.gist(update("1e4")).await, "400 KEY_INVALID");
}

#[tokio::test]
async fn the_host_is_one_scope_over_both_versions_of_http() {
    let app = App::new(&IdempotencyLayer::new(MemoryStore::new(), Scope::header("host")));
    let [one, other] = [serve(app.router.clone()).await, serve(app.router.clone()).await];
    assert_eq!(Client::http2(one).send(keyed("k")).await.gist(), "201 ran");
    assert_eq!(Client::http1(one).send(keyed("k")).await.gist(), "201 replay");
    assert_eq!(Client::http2(other).send(keyed("k")).await.gist(), "201 ran");

    let at_odds = keyed("k").with("host", one.to_string());
    assert_eq!(Client::http2(other).send(at_odds).await.gist(), "400 SCOPE_INVALID");
}
