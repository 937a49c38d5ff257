//! Fingerprints from which nothing can be guessed, and the fields that a conflict may then name.

use http::StatusCode;
use tower_idempotency::{
    fingerprint::{Content, Fingerprinter, Selection},
    job::{Job, JobError},
};

use super::*;

const CARD: &str = r#"{"card":"4242424242424242","cvc":"123"}"#;

fn naming(limit: usize) -> IdempotencyLayer<MemoryStore> {
    layer(MemoryStore::new()).keyed_fingerprints(ring(&[1])).name_differing_fields(limit)
}

async fn differs_in(layer: &IdempotencyLayer<MemoryStore>, first: &str, second: &str) -> Value {
    let (app, key) = (App::new(layer), fastrand::u64(..).to_string());
    assert_eq!(app.gist(keyed(&key).carrying(first.to_owned())).await, "201 ran");
    details(&app.send(keyed(&key).carrying(second.to_owned())).await)["differs_in"].take()
}

#[tokio::test]
async fn nothing_stored_or_answered_has_the_fingerprint_that_anyone_can_compute() {
    let body = Bytes::from(CARD);
    let guess = Fingerprinter::new()
        .fingerprint(Content::new("POST", "/v1/charges", &body).json())
        .unwrap();
    let plain = layer(MemoryStore::new());
    for (layer, key, is_shown) in
        [(plain.clone(), "plain", true), (plain.keyed_fingerprints(ring(&[1])), "keyed", false)]
    {
        let app = App::new(&layer);
        app.send(keyed(key).carrying(CARD)).await;
        let as_recorded = app.send(keyed(key)).await;
        app.send(keyed(&format!("{key} 2"))).await;
        let as_submitted = app.send(keyed(&format!("{key} 2")).carrying(CARD)).await;
        let found = [
            holds(&stored(layer.store(), key).await, guess.as_bytes()),
            holds(&as_recorded.body, guess.to_string()),
            holds(&as_submitted.body, guess.to_string()),
            record(&layer, key).await.fingerprint() == guess,
        ];
        assert_eq!(found, [is_shown; 4]);
        // What a client learns under one key does not identify the same content under another.
        let (recorded, submitted) = (details(&as_recorded), details(&as_submitted));
        let shown = &recorded["recorded_request_fingerprint"];
        assert_eq!(*shown == submitted["submitted_request_fingerprint"], is_shown);
        assert_eq!(*shown, json!(record(&layer, key).await.fingerprint()));
    }
}

#[tokio::test]
async fn turning_them_on_and_rotating_them_changes_no_match_and_no_derived_key() {
    let plain = layer(MemoryStore::new()).resumable();
    let (mut keys, mut last) = (Vec::new(), String::new());
    for (deploy, ring_of) in [&[][..], &[1], &[1, 2], &[2, 1], &[2]].into_iter().enumerate() {
        let layer = if deploy == 0 {
            plain.clone()
        } else {
            plain.clone().keyed_fingerprints(ring(ring_of))
        };
        let respelled = format!(r#"{{"currency":"eur",{}"amount":100}}"#, " ".repeat(deploy));
        let app = App::with(&layer, async |_, request| {
            let attempt = attempt_of(&request);
            attempt.steps().repeatable("begin", async |_| Ok::<_, ()>(())).await.unwrap();
            (StatusCode::BAD_GATEWAY, attempt.derived_key("charge"))
        });
        let answer = app.send(keyed("k").carrying(respelled)).await;
        assert_eq!(answer.gist(), "502 ran");
        keys.push(String::from_utf8(answer.body.to_vec()).unwrap());
        last = record(&layer, "k").await.derived_key("charge");
    }
    assert_eq!(keys, vec![last; 5]);
}

#[tokio::test]
async fn a_conflict_names_the_deepest_fields_that_differ() {
    let layer = naming(8);
    for (first, second, fields) in [
        (r#"{"a":1,"b":2}"#, r#"{ "b":2.0, "a":3 }"#, &["/a"][..]),
        (r#"{"a":1}"#, r#"{"a":1,"b":null}"#, &["/b"]),
        (r#"{"a":1,"b":{"c":1}}"#, r#"{"a":1}"#, &["/b"]),
        (r#"{"a":{"b":[1,{"c":2}]}}"#, r#"{"a":{"b":[1,{"c":3},4]}}"#, &["/a/b/1/c", "/a/b/2"]),
        (r#"{"a":{"b":1}}"#, r#"{"a":"b"}"#, &["/a"]),
        (r#"{"a":[],"b":[[]]}"#, r#"{"a":{},"b":[[],""]}"#, &["/a", "/b/1"]),
        (
            r#"{"a/b":1,"~":1,"":1,"é":1}"#,
            r#"{"a/b":2,"~":2,"":2,"\u00e9":2}"#,
            &["/", "/a~1b", "/~0", "/é"],
        ),
        // No pointer names one of two members with one name, or a member whose name is not text.
        (r#"{"x":{"a":1,"a":2}}"#, r#"{"x":{"a":1,"a":3}}"#, &["/x"]),
        (r#"{"x":{"\ud800":1}}"#, r#"{"x":{"\ud800":2}}"#, &["/x"]),
        ("1", "2", &[]),
        (r#"{"a":1}"#, r#"{"a":"#, &[]),
    ] {
        let expected = [&["content"], fields].concat();
        assert_eq!(differs_in(&layer, first, second).await, json!(expected), "{first} {second}");
    }
}

#[tokio::test]
async fn the_fields_are_limited_follow_the_selection_and_come_without_values() {
    let (first, second) =
        (r#"{"a":"one","b":"one","c":"one"}"#, r#"{"a":"two","b":"two","c":"two"}"#);
    assert_eq!(differs_in(&naming(2), first, second).await, json!(["content", "/a", "/b"]));
    assert_eq!(differs_in(&naming(0), first, second).await, json!(["content"]));
    let selected = naming(8).selection(Selection::new().excludes(["/b"]).unwrap());
    assert_eq!(differs_in(&selected, first, second).await, json!(["content", "/a", "/c"]));

    let layer = naming(8);
    let app = App::new(&layer);
    app.send(keyed("k").carrying(CARD)).await;
    let conflict =
        app.send(keyed("k").carrying(CARD.replace("4242424242424242", "5555555555554444"))).await;
    assert!(!holds(&conflict.body, "4242424242") && !holds(&conflict.body, "5555555555"));
    assert_eq!(
        details(&app.send(keyed("k").at("/other")).await)["differs_in"],
        json!(["endpoint"])
    );

    let run = async |payload| {
        layer
            .engine()
            .run(Job::json("acme", "job", payload).name("pay"), async |_| Ok::<_, ()>(()))
            .await
    };
    run(first).await.unwrap();
    let Err(JobError::Rejected(conflict)) = run(second).await else { panic!("no conflict") };
    assert_eq!(conflict.details()["differs_in"], json!(["content", "/a", "/b", "/c"]));
}

#[tokio::test]
async fn a_large_body_makes_no_large_record() {
    let layer = naming(8);
    let body = |last| {
        json!({"id": last, "items": (0..20_000).chain([last]).collect::<Vec<_>>()}).to_string()
    };
    assert_eq!(differs_in(&layer, &body(1), &body(2)).await, json!(["content", "/id", "/items"]));
    let long_names: serde_json::Map<_, _> =
        (0..200).map(|n| (format!("{n:0500}"), json!(n))).collect();
    let deep = "[".repeat(100) + &"]".repeat(100);
    for (key, body) in [("wide", body(1)), ("long", json!(long_names).to_string()), ("deep", deep)]
    {
        assert_eq!(App::new(&layer).gist(keyed(key).carrying(body)).await, "201 ran");
        assert!(stored(layer.store(), key).await.len() < 1000, "{key}");
    }
}

#[test]
#[should_panic(expected = "needs keyed_fingerprints")]
fn fields_are_named_only_with_keyed_fingerprints() {
    let _ = layer(MemoryStore::new()).name_differing_fields(8);
}
