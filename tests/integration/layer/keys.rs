//! Where keys and scopes come from, and what they keep apart.

use axum::{extract::Request, middleware::map_request};
use http_body_util::BodyExt;
use tower_idempotency::{Attempt, IdempotencyLayer, KeySource, MemoryStore, Scope};

use crate::support::*;

fn in_body(body: &'static str) -> Request {
    post("/", body)
}

fn body_key_layer() -> IdempotencyLayer<MemoryStore> {
    let in_body = KeySource::json_pointer("/options/key").unwrap();
    layer(MemoryStore::new()).key_source(KeySource::default().or(in_body))
}

/// Answers with the scope, the key and the body that the handler saw.
fn mirror(layer: &IdempotencyLayer<MemoryStore>) -> App {
    App::with(layer, async |_, request: Request| {
        let names =
            request.extensions().get::<Attempt>().map(|a| format!("{}/{}", a.scope(), a.key()));
        let body = request.into_body().collect().await.unwrap().to_bytes();
        format!("{} {}", names.unwrap_or("unkeyed".into()), String::from_utf8_lossy(&body))
    })
}

on_every_store! {
    async fn no_scope_and_key_reach_anothers_record(store) {
        let app = App::new(&layer(store));
        let names = [
            ("a:b", "c"), ("a", "b:c"), ("a", "B:C"), ("A", "b:c"), ("a/b", "c"), ("a", "b/c"),
            ("{a}", "*"), ("a'; --", "%_\\"), ("é", "é"), ("e\u{301}", "é"),
        ];
        for is_replay in [false, true] {
            for (run, (scope, key)) in names.into_iter().enumerate() {
                let answer = app.send(keyed(key).with(TENANT, scope)).await;
                assert_eq!((answer.is_replay(), &answer.json()["run"]), (is_replay, &(run + 1).into()));
            }
        }
    }

    async fn namespaces_and_the_single_tenant_are_apart_from_every_scope(store) {
        let single = || IdempotencyLayer::new(store.clone(), Scope::single_tenant());
        let layers = [
            layer(store.clone()),
            layer(store.clone()).namespace("acme"),
            layer(store.clone()).namespace("staging"),
            single(),
            single().namespace("acme"),
        ];
        for expected in ["201 ran", "201 replay"] {
            for layer in &layers {
                assert_eq!(App::new(layer).gist(keyed("k")).await, expected);
            }
        }
    }

    async fn the_longest_names_work(store) {
        let long = |chars: u32| (0..chars).filter_map(|n| char::from_u32(0x20000 + n * 97)).collect::<String>();
        let app = App::new(&layer(store).namespace(long(64)));
        for expected in ["201 ran", "201 replay"] {
            assert_eq!(app.gist(keyed(&long(255)).with(TENANT, long(255))).await, expected);
        }
    }
}

#[tokio::test]
async fn spellings_of_a_header_key_are_one_key_and_are_echoed_as_sent() {
    let app = App::new(&layer(MemoryStore::new()));
    app.send(keyed("1abc")).await;
    let quoted = app.send(keyed("\"1abc\"")).await;
    assert_eq!((quoted.is_replay(), quoted.header("idempotency-key")), (true, Some("\"1abc\"")));
    assert!(app.send(keyed(" 1abc ").with(TENANT, " acme ")).await.is_replay());
    assert!(app.send(keyed("1abc").and("idempotency-key", "\"1abc\"")).await.is_replay());
}

#[tokio::test]
async fn safe_methods_and_requests_without_a_key_pass_through() {
    let store = Faulty::new(MemoryStore::new());
    let app = App::new(&layer(store.clone()).max_body_size(1));
    for method in ["GET", "HEAD", "OPTIONS", "TRACE"] {
        assert_eq!(app.gist(keyed("").by(method).without(TENANT)).await, "201 ran");
    }
    assert_eq!(app.gist(post("/", "long").without(TENANT)).await, "201 ran");
    assert_eq!((app.runs(), store.calls()), (5, vec![]));
}

#[tokio::test]
async fn every_other_method_is_protected() {
    let app = App::new(&layer(MemoryStore::new()));
    for method in ["POST", "PATCH", "PUT", "DELETE", "PURGE"] {
        assert_eq!(app.gist(keyed(method).by(method)).await, "201 ran");
        assert_eq!(app.gist(keyed(method).by(method)).await, "201 replay");
    }
}

#[tokio::test]
async fn a_required_key_is_required_of_post_and_patch() {
    for layer in [layer(MemoryStore::new()), body_key_layer()] {
        let app = App::new(&layer.require_key());
        for (method, expected) in [
            ("POST", "400 KEY_MISSING"),
            ("PATCH", "400 KEY_MISSING"),
            ("PUT", "201 ran"),
            ("GET", "201 ran"),
        ] {
            assert_eq!(app.gist(post("/", "{}").by(method)).await, expected);
        }
    }
    let message = App::new(&body_key_layer().require_key()).send(post("/", "{}")).await.message();
    assert!(
        message.contains("the idempotency-key header or the JSON member /options/key"),
        "{message}"
    );
}

#[tokio::test]
async fn a_key_comes_from_the_body_whatever_its_content_type() {
    let app = mirror(&body_key_layer());
    let body = r#"{"options": {"key": " é\"1"}}"#;
    let first = app.send(in_body(body)).await;
    assert_eq!(first.body, format!("acme/ é\"1 {body}"));
    assert_eq!(first.headers["idempotency-key"].as_bytes(), r#"" é\"1""#.as_bytes());
    assert_eq!(app.gist(in_body(r#"{"options":{"key":" \u00e9\"1"}}"#)).await, "200 replay");

    let untyped = || in_body(r#"{"options":{"key":"2"}}"#).without("content-type");
    assert_eq!([app.gist(untyped()).await, app.gist(untyped()).await], ["200 ran", "200 replay"]);
    assert_eq!(app.send(in_body("{\"a\":1}")).await.body, "unkeyed {\"a\":1}");
    assert_eq!(app.send(in_body("{oops")).await.body, "unkeyed {oops");
}

#[tokio::test]
async fn a_bad_body_key_is_refused_with_its_cause() {
    let app = App::new(&body_key_layer());
    for (request, cause) in [
        (in_body(r#"{"options":{"key":1.5}}"#), "is not a string"),
        (in_body(r#"{"options":{"key":true}}"#), "is not a string"),
        (in_body(r#"{"options":{"key":" "}}"#), "is blank"),
        (in_body(r#"{"options":{"key":""}}"#), "is empty"),
        (in_body(r#"{"options":{"key":"a\nb"}}"#), "control character"),
        (in_body(r#"{"options":{"key":"a","key":"a"}}"#), "more than once"),
        (in_body(r#"{"options":{"key":"a"}}"#).with("idempotency-key", "b"), "different values"),
    ] {
        let answer = app.send(request).await;
        assert_eq!(answer.gist(), "400 KEY_INVALID");
        assert!(answer.message().contains(cause), "{}", answer.message());
    }
    assert_eq!(app.runs(), 0);
    assert_eq!(
        app.gist(in_body(r#"{"options":{"key":"a"}}"#).with("idempotency-key", "a")).await,
        "201 ran"
    );
    assert!(KeySource::json_pointer("options/key").is_err());
}

#[tokio::test]
async fn a_compressed_body_that_may_hide_a_key_does_not_run_unprotected() {
    let app = App::new(&body_key_layer());
    let gzipped = || post("/", vec![0x1f, 0x8b, 8]).with("content-encoding", "gzip");
    let refused = app.send(gzipped()).await;
    assert_eq!(refused.gist(), "400 BODY_UNREADABLE");
    assert!(refused.message().contains("compressed"));
    assert_eq!(app.gist(gzipped().with("idempotency-key", "k")).await, "201 ran");
    let by_closure = layer(MemoryStore::new()).key_source(KeySource::from_body_fn(|_, _| None));
    assert_eq!(App::new(&by_closure).gist(gzipped()).await, "400 BODY_UNREADABLE");
    for (encoding, expected) in [("Identity", "201 ran"), ("UTF-8", "201 replay")] {
        let plain = in_body(r#"{"options":{"key":"a"}}"#).with("content-encoding", encoding);
        assert_eq!(app.gist(plain).await, expected);
    }
}

#[tokio::test]
async fn keys_come_from_other_headers_and_from_closures() {
    let source = KeySource::header("Webhook-ID")
        .or(KeySource::from_fn(|head| head.uri.query().map(str::to_owned)))
        .or(KeySource::from_body_fn(|_, body| {
            Some(str::from_utf8(body).ok()?.strip_prefix("id=")?.into())
        }));
    let app = mirror(&layer(MemoryStore::new()).key_source(source));
    assert_eq!(app.send(post("/", "").with("webhook-id", "a")).await.body, "acme/a ");
    assert_eq!(app.send(post("/?b", "")).await.body, "acme/b ");
    assert_eq!(app.send(post("/", "id=c")).await.body, "acme/c id=c");
    assert_eq!(app.send(post("/", "").with("idempotency-key", "d")).await.body, "unkeyed ");
}

#[tokio::test]
async fn a_scope_comes_from_an_extension_or_a_closure_and_is_never_assumed() {
    #[derive(Clone)]
    struct User(u32);

    let by_user = IdempotencyLayer::new(MemoryStore::new(), Scope::extension(|user: &User| user.0));
    let app = mirror(&by_user);
    assert_eq!(app.gist(keyed("k")).await, "400 SCOPE_INVALID");
    let signed_in = app.router.layer(map_request(async |mut request: Request| {
        request.extensions_mut().insert(User(7));
        request
    }));
    assert_eq!(send(&signed_in, keyed("k").carrying("")).await.body, "7/k ");

    let by_query = Scope::from_fn(|head| head.uri.query().map(str::to_owned));
    let app = mirror(&IdempotencyLayer::new(MemoryStore::new(), by_query));
    assert_eq!(app.send(keyed("k").at("/?eu").carrying("")).await.body, "eu/k ");
    assert_eq!(app.gist(keyed("k").at("/?")).await, "400 SCOPE_INVALID");
    assert_eq!(app.gist(keyed("k")).await, "400 SCOPE_INVALID");
}
