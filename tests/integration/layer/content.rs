//! Which requests are the same one.

use axum::extract::Request;
use http_body_util::BodyExt;
use serde_json::json;
use tower_idempotency::{Attempt, BodyDigest, Effect, MemoryStore, fingerprint::Selection};

use crate::support::*;

fn excluding(pointer: &str) -> Selection {
    Selection::new().excludes([pointer]).unwrap()
}

on_every_store! {
    async fn a_respelled_request_is_replayed(store) {
        let app = App::new(&layer(store));
        app.send(keyed("k").at("/pay?a=1&b=x+y")).await;
        let retry = keyed("k")
            .at("/pay?b=x%20y&a=%31")
            .with("content-type", "Application/JSON; charset=UTF-8")
            .carrying("\u{feff}{ \"currency\": \"\\u0065ur\",\r\n \"amount\": 1.0e2 }");
        assert_eq!(app.gist(retry).await, "201 replay");
    }

    async fn any_other_content_conflicts_in_flight_and_after(store) {
        let (app, gate) = App::gated(&layer(store));
        let original = || keyed("k").at("/pay?dry=1").carrying("9007199254740992");
        let first = tokio::spawn(app.send(original()));
        gate.reached_by(1).await;
        let all_conflict = async || {
            for other in [
                original().at("/pay"),
                original().at("/refund?dry=1"),
                original().by("PUT"),
                original().carrying("9007199254740993"),
                original().with("content-type", "text/plain"),
            ] {
                assert_eq!(app.gist(other).await, "409 KEY_REUSED");
            }
        };
        all_conflict().await;
        gate.open();
        first.await.unwrap();
        all_conflict().await;
        assert_eq!((app.gist(original()).await.as_str(), app.runs()), ("201 replay", 1));
    }

    async fn a_body_is_the_same_however_it_travels(store) {
        let app = App::new(&layer(store));
        let address = serve(app.router.clone()).await;
        let body = serde_json::to_vec(&vec!["é\"x"; 25_000]).unwrap();
        let odd_chunks = || chunked(body.chunks(977).map(<[u8]>::to_vec).collect::<Vec<_>>());
        assert_eq!(Client::http1(address).send(keyed("k").carrying(body.clone())).await.gist(), "201 ran");
        for client in [Client::http1(address), Client::http2(address)] {
            assert_eq!(client.send(keyed("k").carrying(odd_chunks())).await.gist(), "201 replay");
        }
    }

    async fn a_deploy_does_not_turn_a_retry_into_a_conflict(store) {
        let before = App::new(&layer(store.clone()).selection(excluding("/currency")));
        let after = App::new(&layer(store).selection(excluding("/amount")).fingerprint_header("x-version"));
        before.send(keyed("k").with("x-version", "1")).await;
        assert_eq!(after.gist(keyed("k").with("x-version", "1")).await, "201 replay");

        let respelled = after.send(keyed("k").carrying(r#"{"currency":"eur","amount":100}"#)).await;
        assert_eq!((respelled.gist().as_str(), respelled.header("retry-after")), ("500 FINGERPRINT_CHANGED", None));
        // Routes may differ in their settings, and on another route the key is plainly reused.
        assert_eq!(after.gist(keyed("k").at("/v1/refunds")).await, "409 KEY_REUSED");
        assert_eq!(after.gist(keyed("k").by("PUT")).await, "409 KEY_REUSED");
        assert_eq!(after.runs(), 0);
    }
}

#[cfg(feature = "axum")]
#[tokio::test]
async fn the_prefix_of_a_nested_router_counts() {
    use axum::{Router, routing::post as route_post};

    let layer = layer(MemoryStore::new());
    let version = || Router::new().route("/x", route_post(async || "done")).layer(layer.clone());
    let app = Router::new().nest("/v1", version()).nest("/v2", version());
    assert_eq!(send(&app, keyed("k").at("/v1/x")).await.gist(), "200 ran");
    assert_eq!(send(&app, keyed("k").at("/v2/x")).await.gist(), "409 KEY_REUSED");
}

#[tokio::test]
async fn a_deploy_that_changes_how_much_of_the_path_is_seen_is_no_plain_conflict() {
    for (before, after) in [("/v1/x", "/x"), ("/x", "/v1/x")] {
        let layer = layer(MemoryStore::new());
        App::new(&layer).send(keyed("k").at(before)).await;
        let deployed = App::new(&layer.selection(excluding("/trace")));
        assert_eq!(deployed.gist(keyed("k").at(after)).await, "500 FINGERPRINT_CHANGED");
    }
}

#[tokio::test]
async fn headers_count_only_where_they_are_listed() {
    let app = App::new(&layer(MemoryStore::new()).fingerprint_header("X-Version"));
    app.send(keyed("k").with("x-version", "1").with("x-trace", "a")).await;
    assert_eq!(
        app.gist(keyed("k").with("x-version", "1").with("x-trace", "b")).await,
        "201 replay"
    );
    assert_eq!(app.gist(keyed("k").with("x-version", "2")).await, "409 KEY_REUSED");
    assert_eq!(app.gist(keyed("k")).await, "409 KEY_REUSED");
}

#[tokio::test]
async fn a_conflict_explains_itself_without_the_stored_response() {
    let selection =
        excluding("/order/trace_*").covers(["/order"]).unwrap().ignores(["/hint"]).unwrap();
    let app =
        App::with(&layer(MemoryStore::new()).selection(selection), async |_, request: Request| {
            request.extensions().get::<Attempt>().unwrap().set_resource_id("ch_1");
            "for the first caller only"
        });
    let order = |order: serde_json::Value| keyed("k").carrying(order.to_string());
    app.send(order(json!({"order": {"amount": 1, "trace_id": 1}, "hint": 1}))).await;
    assert!(app.send(order(json!({"order": {"amount": 1, "trace_id": 2}}))).await.is_replay());

    let conflict = app.send(order(json!({"order": {"amount": 2}}))).await;
    assert!(!String::from_utf8_lossy(&conflict.body).contains("first caller"));
    let details = &conflict.json()["error"]["details"];
    assert_eq!(details["existing_resource_id"], "ch_1");
    assert_eq!(details["fingerprint_covers"], json!(["/order"]));
    assert_eq!(details["fingerprint_excludes"], json!(["/order/trace_*"]));
    assert_eq!(details["fingerprint_ignores"], json!(["/hint"]));
    let text = |value: &serde_json::Value| value.as_str().unwrap().to_owned();
    let [submitted, recorded] =
        ["submitted", "recorded"].map(|side| text(&details[format!("{side}_request_fingerprint")]));
    assert!(submitted.len() == 64 && recorded.len() == 64 && submitted != recorded);
    let recorded_at = humantime::parse_rfc3339(&text(&details["existing_recorded_at"])).unwrap();
    assert!(recorded_at.elapsed().unwrap() < secs(3600));
    assert!(text(&details["remedy"]["to_record_this_request"]).contains("new key"));
    assert!(text(&details["remedy"]["to_replay_the_recorded_response"]).contains("original"));
}

#[tokio::test]
async fn a_supplied_digest_stands_for_a_body_that_streams_through() {
    let app =
        App::with(&layer(MemoryStore::new()).max_body_size(10), async |_, request: Request| {
            request.into_body().collect().await.unwrap().to_bytes().len().to_string()
        });
    let upload = |digest: u8| {
        let mut request = keyed("k").carrying(chunked(vec![vec![0; 1000]; 5]));
        request.extensions_mut().insert(BodyDigest::from_bytes([digest; 32]));
        request
    };
    assert_eq!(app.send(upload(1)).await.body, "5000");
    assert_eq!(app.gist(upload(1)).await, "200 replay");
    assert_eq!(app.gist(upload(2)).await, "409 KEY_REUSED");
    assert_eq!(app.gist(upload(1).at("/other")).await, "409 KEY_REUSED");
}

#[tokio::test]
async fn derived_keys_outlast_attempts_and_deploys_and_differ_in_all_else() {
    let base = layer(MemoryStore::new());
    let derive = async |layer: &_, request| {
        let app = App::with(layer, async |_, request: Request| {
            let attempt = request.extensions().get::<Attempt>().unwrap();
            let keys = (attempt.number(), attempt.derived_key("a"), attempt.derived_key("b"));
            (axum::Extension(Effect::None), axum::Json(keys))
        });
        serde_json::from_slice::<(u32, String, String)>(&app.send(request).await.body).unwrap()
    };
    let (number, key, other_label) = derive(&base, keyed("k")).await;
    let after_deploy = derive(&base.clone().selection(excluding("/amount")), keyed("k")).await;
    assert_eq!((number, after_deploy), (1, (2, key.clone(), other_label.clone())));

    let others = [
        other_label,
        derive(&base, keyed("j")).await.1,
        derive(&base, keyed("k").with(TENANT, "other")).await.1,
        derive(&base.clone().namespace("staging"), keyed("k")).await.1,
        derive(&layer(MemoryStore::new()), keyed("k").carrying("2")).await.1,
    ];
    assert!(!others.contains(&key));
}
