//! What a release has stored opens, whole, in every later one. Never edit the golden records.

use std::collections::BTreeMap;

use axum::extract::Request;
use tower_idempotency::{
    Doubt, IdempotencyLayer, MemoryStore, Record, Resolution, Scope, Store,
    fingerprint::Selection,
    job::Job,
    operator::{OperatorError, State, StepState},
    store::{RecordId, Version, Write},
};

use crate::support::*;

/// The records by their keys, each as the request `keyed(key)` left it unless a test says otherwise.
fn golden() -> BTreeMap<String, Vec<u8>> {
    let files = [include_str!("data/records-v1.json"), include_str!("data/records-v1-added.json")];
    let records = files.map(|json| serde_json::from_str::<BTreeMap<String, String>>(json).unwrap());
    records.into_iter().flatten().map(|(key, text)| (key, hex::decode(text).unwrap())).collect()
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

    async fn golden_callers_imports_and_redactions_keep_their_meaning(store) {
        let layer = planted(store).await;
        let app = App::new(&layer.clone().bind_caller(Scope::header("x-user")));
        for (key, user, gist) in [
            ("bound", "ann", "201 replay"),
            ("bound", "bob", "409 KEY_REUSED"),
            ("imported", "ann", "201 replay"),
            ("redacted", "ann", "500 RESPONSE_NOT_STORED"),
            #[cfg(feature = "axum")]
            ("interpreted", "ann", "409 KEY_REUSED"),
            ("sealed", "ann", "503 STORE_UNAVAILABLE"),
        ] {
            assert_eq!(app.gist(keyed(key).with("x-user", user)).await, gist, "{key}");
        }
        let bound = record(&layer, "bound").await;
        assert_eq!((bound.request_id(), bound.settled_by()), (Some("req_1"), Some("operator:on-call")));
        assert_eq!(bound.stable_key("charge"), "293e60c6-4f20-89da-80f8-9283c411698a");
        assert!(record(&layer, "redacted").await.is_redacted());
    }

    async fn a_golden_journal_is_finished_from_its_kept_request(store) {
        use StepState::*;
        let keep = tower_idempotency::KeepRequests::new()
            .caller(|_| None, |name: String, head| _ = head.extensions.insert(name));
        let layer = planted(store).await.retention(secs(60)).resumable().keep_requests(keep);
        let stuck = record(&layer, "in doubt").await;
        let steps: Vec<_> = stuck.steps().iter().map(|step| (step.name(), step.state())).collect();
        assert_eq!(steps, [("order", Finished), ("hold", NotApplied), ("charge", Unconfirmed), ("mail", ValueLost)]);
        assert_eq!((stuck.doubt(), stuck.reconciler()), (Some(Doubt::StepInDoubt), None));
        let found = Resolution::Applied(tower_idempotency::Reply::http(http::Response::new("")));
        layer.engine().operator().resolve("acme", "in doubt", stuck.version(), found).await.unwrap();
        let settled = record(&layer, "in doubt").await;
        let retention = settled.expires_at().unwrap().duration_since(settled.updated_at()).unwrap();
        assert!(retention.abs_diff(secs(3600)) < secs(2), "{retention:?}");

        let app = App::with(&layer, async |_, request: Request| {
            let (head, body) = request.into_parts();
            let steps = head.extensions.get::<tower_idempotency::Attempt>().unwrap().steps();
            let price = steps.repeatable("price", async |_| Err::<u8, _>("it ran")).await.unwrap();
            let charge = steps.once("charge", async |_| Err::<u8, _>("it ran"));
            let charge = charge.or_find(secs(0), async |_| Ok(Some(7))).await.unwrap();
            let (caller, body) = (head.extensions.get::<String>().unwrap(), axum::body::to_bytes(body, 99).await.unwrap());
            format!("{price} {charge} {caller} {} {body:?}", head.uri)
        });
        tokio::spawn(layer.finisher(app.router.clone(), millis(10)));
        let is_done = async || (record(&layer, "interrupted").await.state() == State::Committed).then_some(());
        eventually("the finished operation", is_done).await;
        assert_eq!(app.send(keyed("interrupted")).await.body, r#"42 7 ann /v1/charges?gift=1 b"kept body""#);
    }
}

#[cfg(all(feature = "axum", feature = "sealing"))]
on_every_store! {
    async fn the_golden_sealed_record_opens(store) {
        let layer = planted(store).await.keyed_fingerprints(crate::security::ring(&[7])).name_differing_fields(8);
        let app = App::new(&layer);
        assert_eq!(app.send(respelled("sealed")).await.body, "stored");
        let conflict = app.send(keyed("sealed").carrying(r#"{"amount":1,"currency":"eur"}"#)).await.json();
        assert_eq!(conflict["error"]["details"]["differs_in"], serde_json::json!(["content", "/amount"]));
        assert_eq!(
            record(&layer, "sealed").await.fingerprint().to_string(),
            "3fd78abd3535fcc4599b09f488f62f264fcac7f0ca1afa78129c2cf83661282e"
        );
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
    let [waits_without_journal, unknown_state] =
        [7, 99].map(|state| [whole, &[8, state][..]].concat());
    for bytes in (0..whole.len())
        .map(|length| &whole[..length])
        .chain([&waits_without_journal[..], &unknown_state])
    {
        let layer = layer(MemoryStore::new());
        plant(layer.store(), "k", bytes).await;
        let read = layer.engine().operator().record("acme", "k").await;
        assert!(matches!(read, Err(OperatorError::Unreadable(_))), "{} bytes", bytes.len());
    }
}
