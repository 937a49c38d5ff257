//! What a client can learn of its key, and its cancels.

use axum::body::Body;
use futures_util::future::join_all;
use http::Request;
use tokio::time::Instant;
use tower_idempotency::{Dialect, KeySource, Scope, job::Job};

use super::*;

fn get(key: &str) -> Request<Body> {
    post(&format!("/v1/keys/{key}"), "").by("GET")
}

fn delete(key: &str) -> Request<Body> {
    get(key).by("DELETE")
}

fn void(key: &str) -> Request<Body> {
    delete(key).with("if-none-match", "*")
}

/// The status with the key's state, or with the rejection's code.
async fn ask<S: Store>(layer: &IdempotencyLayer<S>, request: Request<Body>) -> String {
    let answer = send(&layer.key_status().cancelling(), request).await;
    match answer.json()["state"].as_str() {
        Some(state) => format!("{} {state}", answer.status),
        None => answer.gist(),
    }
}

on_every_store! {
    async fn a_client_cancels_a_waiting_payment(store) {
        let shop = Shop::new(resumable(store), payment);
        shop.pay().await;
        assert_eq!(ask(&shop.layer, void("k")).await, "412 waiting");
        assert_eq!(ask(&shop.layer, get("k")).await, "200 waiting");
        assert_eq!(ask(&shop.layer, delete("k")).await, "202 undoing");
        assert_eq!(ask(&shop.layer, get("k")).await, "200 undoing");
        let shop = shop.with_finisher();
        assert_eq!(ask(&shop.layer, get("k").with("prefer", "wait=30")).await, "200 cancelled");
        assert_eq!(ask(&shop.layer, delete("k")).await, "200 cancelled");
        assert_eq!(shop.world.effects(), "reserve charge refund release");
    }
}

#[tokio::test]
async fn a_cancel_is_answered_by_what_the_key_has() {
    let layer = layer(MemoryStore::new());
    let (app, gate) = App::gated(&layer);
    assert_eq!(send(&layer.key_status(), delete("k")).await.status, 405);
    let first = tokio::spawn(app.send(keyed("k")));
    gate.reached_by(1).await;
    assert_eq!(
        [ask(&layer, delete("k")).await, ask(&layer, void("k")).await],
        ["429 IN_FLIGHT", "412 in_flight"]
    );
    gate.open();
    first.await.unwrap();
    assert_eq!(
        [ask(&layer, delete("k")).await, ask(&layer, void("k")).await],
        ["409 committed", "412 committed"]
    );
    App::with(&layer, async |_, _| StatusCode::BAD_GATEWAY).send(keyed("unknown")).await;
    assert_eq!(ask(&layer, delete("unknown")).await, "409 unconfirmed");

    for (key, request) in [("a", delete("a")), ("b", void("b"))] {
        assert_eq!(
            [ask(&layer, request).await, app.gist(keyed(key)).await],
            ["200 cancelled", "409 CANCELLED"]
        );
    }
    let described = send(&layer.key_status(), get("a")).await.json();
    assert!(
        described["state"] == "cancelled"
            && described["method"].is_null()
            && described["path"].is_null()
    );
    assert_eq!(ask(&layer, delete("%00")).await, "400 KEY_INVALID");
}

#[tokio::test(start_paused = true)]
async fn another_caller_gets_what_get_gives_and_changes_nothing() {
    let bound = resumable(MemoryStore::new()).bind_caller(Scope::header("x-user"));
    for (layer, header, refusal) in [
        (resumable(MemoryStore::new()), "authorization", "500 CREDENTIALS_CHANGED"),
        (bound, "x-user", "409 KEY_REUSED"),
    ] {
        let shop = Shop::new(layer.clone(), payment);
        send(&shop.router, keyed("k").with(header, "ann")).await;
        for request in [get("k"), delete("k"), void("k")] {
            assert_eq!(ask(&layer, request.with(header, "bob")).await, refusal);
        }
        let in_another_scope = delete("k").with(header, "ann").with(TENANT, "globex");
        assert_eq!(ask(&layer, in_another_scope).await, "200 cancelled");
        assert_eq!(ask(&layer, get("k").with(header, "ann")).await, "200 waiting");
        assert_eq!(ask(&layer, delete("k").with(header, "ann")).await, "202 undoing");
    }
}

#[tokio::test]
async fn an_observed_request_that_has_run_is_not_called_cancelled() {
    for layer in
        [layer(MemoryStore::new()).observe(), layer(MemoryStore::new()).observe_if(|_| true)]
    {
        assert_eq!(App::new(&layer).gist(keyed("k")).await, "201 ran");
        assert_eq!(
            [ask(&layer, delete("k")).await, ask(&layer, void("k")).await],
            ["500 MISCONFIGURED"; 2]
        );
        let refused = layer.engine().cancel("acme", "k").await.unwrap_err();
        assert_eq!(refused.code(), tower_idempotency::Code::Misconfigured);
    }
}

#[tokio::test]
async fn a_client_cannot_cancel_a_job() {
    let layer = layer(MemoryStore::new());
    let job = Job::json("acme", "k", "{}").name("bill");
    let failing = async |attempt: tower_idempotency::Attempt| {
        attempt.mark(tower_idempotency::Effect::None);
        Err::<(), _>("down")
    };
    assert!(layer.engine().run(job, failing).await.is_err());
    assert_eq!(ask(&layer, delete("k")).await, "409 KEY_REUSED");
    let record = layer.engine().operator().record("acme", "k").await.unwrap().unwrap();
    assert_eq!(record.state(), State::Failed);
}

#[tokio::test]
async fn a_key_is_cancelled_in_every_spelling_that_a_late_request_could_have() {
    let lower = KeySource::default().normalize(str::to_lowercase);
    let layer = layer(MemoryStore::new()).key_source(lower.or(KeySource::header("x-id")));
    let app = App::new(&layer);
    for (cancelled, sent) in [("ABC", "ABC"), ("%22Q%22", r#""Q""#), ("j,%20j", "j, j")] {
        assert_eq!(ask(&layer, delete(cancelled)).await, "200 cancelled");
        assert_eq!(app.gist(keyed(sent)).await, "409 CANCELLED");
        assert_eq!(
            app.gist(keyed("").without("idempotency-key").with("x-id", sent)).await,
            "409 CANCELLED"
        );
    }
    assert_eq!(app.gist(keyed("abc")).await, "409 CANCELLED");
    app.send(keyed("Ran")).await;
    assert_eq!(
        [ask(&layer, delete("Ran")).await, app.gist(keyed("Ran")).await],
        ["409 committed", "201 replay"]
    );
}

#[tokio::test]
async fn where_keys_belong_to_one_path_a_cancel_names_it() {
    let layer = layer(MemoryStore::new()).dialect(Dialect::AgenticCommerce);
    for query in ["", "?path=", "?path=v1/charges"] {
        assert_eq!(ask(&layer, delete(&format!("k{query}"))).await, "400 KEY_INVALID");
    }
    assert_eq!(ask(&layer, delete("k?path=%2Fv1%2Fcharges")).await, "200 cancelled");
    let app = App::new(&layer);
    assert_eq!(
        [app.gist(keyed("k")).await, app.gist(keyed("k").at("/b")).await],
        ["409 CANCELLED", "201 ran"]
    );
}

#[tokio::test(start_paused = true)]
async fn a_layer_around_the_service_stores_nothing_of_a_cancel() {
    let shop = Shop::new(resumable(MemoryStore::new()), payment);
    let keys = Router::new()
        .fallback_service(shop.layer.key_status().cancelling())
        .layer(shop.layer.clone());
    shop.pay().await;
    let cancel = async || send(&keys, delete("k").with("idempotency-key", "its own")).await.gist();
    assert_eq!(cancel().await, "202 ran");
    shop.pay().await;
    assert_eq!(cancel().await, "200 ran");
}

#[tokio::test(start_paused = true)]
async fn held_polls_share_their_reads_and_are_limited() {
    let layer = resumable(Faulty::new(MemoryStore::new())).max_operations(100);
    let shop = Shop::new(layer.clone(), async |steps: Steps, _| {
        steps.wait::<bool>("confirm", "k", HALF_AN_HOUR).meanwhile("Open your app.").await;
    });
    shop.pay().await;
    let waiting = send(&layer.key_status(), get("k")).await.json();
    assert!(
        waiting["interim_response"]["body"] == "Open your app." && waiting["response"].is_null()
    );

    let poll = async || {
        let began = Instant::now();
        (ask(&layer, get("k").with("prefer", "wait=3600")).await, began.elapsed().as_secs())
    };
    layer.store().calls();
    let polls = join_all((0..150).map(|_| poll())).await;
    let held = polls.iter().filter(|it| **it == ("200 waiting".into(), 30)).count();
    let turned_back = polls.iter().filter(|it| **it == ("200 waiting".into(), 0)).count();
    assert!((50..=100).contains(&held) && held + turned_back == 150, "{polls:?}");
    // Each reads at its start and its end, and one of them four times a second.
    assert!(layer.store().calls().len() < 2 * 150 + 150);

    let shop = shop.with_finisher();
    let (answer, _) = tokio::join!(poll(), async {
        sleep(secs(7)).await;
        shop.signal(true).await
    });
    assert_eq!(answer, ("200 committed".into(), 7));
}
