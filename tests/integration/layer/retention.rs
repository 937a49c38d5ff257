//! How long records last, and that nothing is left behind.

use std::convert::Infallible;

use axum::{body::Body, response::Response};
use tokio::time::sleep;
use tower::{Layer, ServiceExt, service_fn};
use tower_idempotency::{Effect, MemoryStore};

use crate::support::*;

on_every_store! {
    async fn an_expired_key_runs_anew_whatever_its_content(store) {
        let app = App::new(&layer(store).retention(millis(200)));
        app.send(keyed("k")).await;
        eventually("the key expire", async || {
            (app.gist(keyed("k").carrying("other")).await == "201 ran").then_some(())
        })
        .await;
    }

    async fn the_default_retention_is_a_day_in_memory_and_otherwise_for_ever(store) {
        let expected = store.reads_are_cheap().then_some(secs(24 * 60 * 60));
        let layer = layer(store);
        App::new(&layer).send(keyed("k")).await;
        let record = layer.engine().operator().record("acme", "k").await.unwrap().unwrap();
        assert_eq!(record.expires_at().map(|at| at.duration_since(record.updated_at()).unwrap()), expected);
    }

    async fn a_retention_of_any_length_works(store) {
        let app = App::new(&layer(store).retention(std::time::Duration::MAX));
        assert_eq!([app.gist(keyed("k")).await, app.gist(keyed("k")).await], ["201 ran", "201 replay"]);
    }
}

#[tokio::test(start_paused = true)]
async fn retention_starts_when_a_record_is_settled_and_replays_do_not_extend_it() {
    let (app, gate) = App::gated(&layer(MemoryStore::new()).retention(secs(10)));
    let first = tokio::spawn(app.send(keyed("k")));
    sleep(secs(100)).await;
    assert_eq!(app.gist(keyed("k")).await, "429 IN_FLIGHT");
    gate.open();
    first.await.unwrap();
    sleep(millis(9990)).await;
    assert_eq!(app.gist(keyed("k")).await, "201 replay");
    sleep(millis(20)).await;
    assert_eq!(app.gist(keyed("k")).await, "201 ran");
}

#[tokio::test(start_paused = true)]
async fn an_unknown_record_never_expires_and_a_tombstone_soon_does() {
    let store = MemoryStore::new();
    let answering = |status| {
        let status = http::StatusCode::from_u16(status).unwrap();
        App::with(&layer(store.clone()).retention(secs(1)), move |_, _| async move { status })
    };
    answering(400).send(keyed("k")).await;
    sleep(secs(58)).await;
    assert!(store.used_bytes() > 0);
    sleep(secs(4)).await;
    assert_eq!(store.used_bytes(), 0);

    answering(500).send(keyed("k")).await;
    sleep(secs(1000)).await;
    assert_eq!(answering(200).gist(keyed("k")).await, "500 RECONCILE_REQUIRED");
}

#[tokio::test(start_paused = true)]
async fn one_use_keys_leave_nothing_behind() {
    let store = MemoryStore::new();
    let layer = layer(store.clone()).retention(secs(1)).wait(secs(1)).budget(5, secs(1));
    let service = layer.layer(service_fn(async |request: http::Request<_>| {
        let mut response = Response::new(Body::empty());
        if request.uri() == "/fails" {
            sleep(millis(1)).await;
            response.extensions_mut().insert(Effect::None);
        }
        Ok::<_, Infallible>(response)
    }));
    let mut peak = 0;
    for key in (0..200_000).map(|key: u32| key.to_string()) {
        if key.ends_with("00") {
            let failing = || send(&service, keyed(&key).at("/fails").with(TENANT, &key));
            tokio::join!(failing(), failing());
            peak = peak.max(store.used_bytes());
        } else {
            let request =
                http::Request::post("/").header(TENANT, "a").header("idempotency-key", key);
            let response = service.clone().oneshot(request.body(Body::empty()).unwrap()).await;
            assert_eq!(response.unwrap().status(), 200);
        }
    }
    sleep(secs(10)).await;
    assert!(peak > 1 << 20);
    assert_eq!((store.used_bytes(), layer.engine().operations()), (0, 0));
    // Only the store's and the budgets' clean-ups are left, and they end with their subjects.
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    assert_eq!(tasks(), 2);
    drop((service, layer, store));
    sleep(secs(10)).await;
    assert_eq!(tasks(), 0);
}
