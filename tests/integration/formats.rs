//! What a release has stored opens, whole, in every later one. Never edit the golden records.

use std::collections::BTreeMap;

use axum::extract::Request;
use tower_idempotency::{
    Doubt, IdempotencyLayer, MemoryStore, Record, Resolution, Store,
    fingerprint::Selection,
    job::Job,
    operator::{OperatorError, State},
    store::{RecordId, Version, Write},
};

use crate::support::*;

/// The records by their keys, each as the request `keyed(key)` left it unless a test says otherwise.
fn golden() -> BTreeMap<String, Vec<u8>> {
    let records: BTreeMap<String, String> =
        serde_json::from_str(include_str!("data/records-v1.json")).unwrap();
    records.into_iter().map(|(key, text)| (key, hex::decode(text).unwrap())).collect()
}

fn id(key: &str) -> RecordId {
    RecordId::new("", "acme", key).unwrap()
}

async fn plant(store: &impl Store, key: &str, bytes: &[u8]) {
    let write = Write::unsettled(bytes.to_vec().into(), Version::from_bits(1));
    let _applied = store.insert(&id(key), &write).await.unwrap();
}

async fn planted<S: Store>(store: S) -> IdempotencyLayer<S> {
    for (key, bytes) in golden() {
        plant(&store, &key, &bytes).await;
    }
    layer(store)
}

async fn record<S: Store>(layer: &IdempotencyLayer<S>, key: &str) -> Record {
    layer.engine().operator().record("acme", key).await.unwrap().unwrap()
}

fn grpc_call(key: &str) -> Request {
    keyed(key)
        .at("/shop.Shop/Pay")
        .with("content-type", "application/grpc")
        .carrying(&b"\0\0\0\0\x02\x08\x07"[..])
}

fn respelled(key: &str) -> Request {
    keyed(key).carrying(r#"{ "currency": "eur", "amount": 1e2 }"#)
}

on_every_store! {
    async fn golden_responses_are_replayed(store) {
        let layer = planted(store).await;
        let app = App::new(&layer);
        let http = app.send(respelled("committed")).await;
        assert_eq!((http.gist().as_str(), &http.body[..]), ("201 replay", &b"\0caf\xc3\xa9\xff"[..]));
        assert_eq!(http.headers.get_all("link").iter().collect::<Vec<_>>(), ["</a>", "</b>"]);
        assert_eq!(http.trailers.unwrap()["x-sum"], "7");
        // Not FINGERPRINT_CHANGED: the default settings still have their digest.
        #[cfg(feature = "axum")]
        assert_eq!(app.gist(keyed("committed").carrying("1")).await, "409 KEY_REUSED");

        // Only its raw digest can match a request under other settings.
        let deployed = App::new(&layer.clone().fingerprint_header("x-version"));
        assert_eq!(deployed.gist(keyed("selected").with("x-version", "1")).await, "201 replay");
        assert_eq!(deployed.gist(keyed("selected").with("x-version", "2")).await, "500 FINGERPRINT_CHANGED");
        let selection = Selection::new().excludes(["/currency"]).unwrap();
        let as_then = App::new(&layer.clone().selection(selection).fingerprint_header("x-version"));
        assert_eq!(as_then.gist(respelled("selected").with("x-version", "1")).await, "201 replay");

        let too_large = app.send(keyed("not stored")).await;
        assert_eq!(too_large.json()["error"]["details"]["original_status"], 201);
        let grpc = app.send(grpc_call("grpc")).await;
        assert_eq!((&grpc.body[..], &grpc.trailers.unwrap()["grpc-status"]), (&b"\0\0\0\0\x01\x2a"[..], &0.into()));
        let job = Job::json("acme", "job", "[1.0]").name("send");
        let done = layer.engine().run(job, async |_| Err::<(String, u8), _>("it ran")).await.unwrap();
        assert_eq!(done.into_value(), ("sent".to_owned(), 7));
        assert_eq!(app.runs(), 0);
    }

    async fn golden_states_keep_their_meaning(store) {
        let layer = planted(store).await;
        let claim = record(&layer, "in flight").await;
        assert_eq!((claim.state(), claim.method(), claim.path()), (State::InFlight, "POST", "/v1/charges"));
        assert_eq!((claim.note(), claim.resource_id(), claim.reconciler()), (Some("ref=é"), Some("ch_1"), Some("charges")));
        assert_eq!(humantime::format_rfc3339_millis(claim.recorded_at()).to_string(), "2026-12-25T17:56:26.567Z");
        assert_eq!(claim.derived_key("charge"), "31534e42-2c2c-85fb-8ebd-c1d40e415c04");
        for doubt in [
            Doubt::LeaseLapsed,
            Doubt::HandlerFailed,
            Doubt::Panicked,
            Doubt::TimedOut,
            Doubt::ResponseBroken,
            Doubt::WorkHadBegun,
        ] {
            assert_eq!(record(&layer, doubt.as_str()).await.doubt(), Some(doubt));
        }
        for (key, attempts) in [("failed", 5), ("refused after failing", 6)] {
            let record = record(&layer, key).await;
            assert_eq!((record.state(), record.attempts(), record.failures()), (State::Failed, attempts, 5));
        }
        let app = App::new(&layer.failure_limit(5, secs(3600)));
        assert_eq!(app.gist(keyed("failed")).await, "429 LIMIT_REACHED");
        assert_eq!(app.gist(keyed("refused after failing")).await, "201 ran");
        assert_eq!(app.gist(keyed("tombstone").carrying("anything")).await, "201 ran");
    }
}

#[tokio::test]
async fn fields_of_a_later_release_survive_every_rewrite() {
    const LATER: &[u8] = b"\x9a\x06\x05later\xa0\x06\x81\x01";
    let store = MemoryStore::new();
    plant(&store, "k", &[&golden()["panicked"], LATER].concat()).await;
    let layer = layer(store.clone());
    layer
        .engine()
        .operator()
        .resolve("acme", "k", Version::from_bits(1), Resolution::NotApplied)
        .await
        .unwrap();
    assert_eq!(App::new(&layer).gist(keyed("k")).await, "201 ran");
    let entry = store.read(&id("k")).await.unwrap().unwrap();
    assert_eq!(entry.bytes().windows(LATER.len()).filter(|&window| window == LATER).count(), 1);
}

#[tokio::test]
async fn a_record_that_is_cut_short_or_of_an_unknown_state_is_unreadable() {
    let whole = &golden()["committed"];
    let unknown_state = [whole, &b"\x08\x07"[..]].concat();
    for bytes in (0..whole.len()).map(|length| &whole[..length]).chain([&unknown_state[..]]) {
        let layer = layer(MemoryStore::new());
        plant(layer.store(), "k", bytes).await;
        let read = layer.engine().operator().record("acme", "k").await;
        assert!(matches!(read, Err(OperatorError::Unreadable(_))), "{} bytes", bytes.len());
    }
}
