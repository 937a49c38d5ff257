//! A layer that reports its verdicts and acts on none.

use std::convert::Infallible;

use axum::{body::Body, extract::Request};
use bytes::Bytes;
use http::StatusCode;
use http_body_util::BodyExt;
use tokio::sync::mpsc;
use tower::ServiceExt;
use tower_idempotency::{
    Attempt, IdempotencyLayer, KeySource, MemoryStore, Scope, Store, operator::Filter, store::Query,
};

use crate::support::*;

/// The reason or the code of each request that has been observed, in order.
fn observed(logs: &Logs) -> Vec<String> {
    let value = |line: &str| {
        let (_, rest) =
            line.rsplit_once("reason=\"").or(line.split_once("code=\"IDEMPOTENCY_")).unwrap();
        rest.split('"').next().unwrap().to_owned()
    };
    logs.lines_with(&["tower_idempotency::observed"]).iter().map(|line| value(line)).collect()
}

/// Answers with the status that the request asks for, and with the request's body.
fn echoing<S: Store>(layer: &IdempotencyLayer<S>) -> App {
    App::with(layer, async |_, request: Request| {
        let status = request.headers().get("x-status").map_or(&b"201"[..], |it| it.as_bytes());
        (
            StatusCode::from_bytes(status).unwrap(),
            request.into_body().collect().await.unwrap().to_bytes(),
        )
    })
}

on_every_store! {
    async fn every_verdict_is_reported_and_every_request_runs(store) {
        let (logs, enforcing) = (Logs::capture(), layer(store).store_timeout(PATIENCE).require_key());
        let layer = enforcing.clone().observe();
        let app = echoing(&layer);
        let cases = [
            (keyed("a"), "no_record"),
            (keyed("a").carrying(chunked([r#"{"currency":"eur","#, r#""amount":1e2}"#])), "committed"),
            (keyed("a").carrying("{}"), "key_reused"),
            (keyed("b").with("x-status", "502"), "no_record"),
            (keyed("b"), "effect_unconfirmed"),
            (keyed("c").with("x-status", "401"), "no_record"),
            (keyed("c").carrying("{}"), "no_record"),
            (keyed(""), "KEY_INVALID"),
            (keyed("d").without(TENANT), "SCOPE_INVALID"),
            (post("/", "{}"), "KEY_MISSING"),
            (keyed("e").carrying("[".repeat(200)), "BODY_TOO_DEEP"),
        ];
        let expected: Vec<_> = cases.iter().map(|case| case.1).collect();
        for (request, _) in cases {
            let answer = app.send(request).await;
            assert!(answer.gist().ends_with("ran") && answer.header("idempotency-key").is_none());
            layer.drain().await;
        }
        assert_eq!(observed(&logs), expected);

        let (held, gate) = App::gated(&layer);
        for arrived in 1..=2 {
            tokio::spawn(held.send(keyed("f")));
            gate.reached_by(arrived).await;
            eventually("its verdict", async || (observed(&logs).len() == expected.len() + arrived).then_some(())).await;
        }
        assert_eq!(observed(&logs)[expected.len()..], ["no_record", "in_flight"]);

        // None of that is an operator's concern, or in the way of an enforcing layer.
        assert_eq!(layer.engine().operator().records(Filter::new()).await.unwrap().records().len(), 0);
        for key in ["a", "b", "c", "f"] {
            assert_eq!(App::new(&enforcing).gist(keyed(key).carrying("7")).await, "201 ran");
        }
    }
}

#[tokio::test]
async fn an_enforced_record_is_read_and_never_changed() {
    let (logs, layer) = (Logs::capture(), layer(MemoryStore::new()));
    let (app, observing) = (App::new(&layer), App::new(&layer.clone().observe()));
    assert_eq!(app.send(keyed("k")).await.json()["run"], 1);
    for request in [keyed("k"), keyed("k").carrying("{}")] {
        assert_eq!(observing.gist(request).await, "201 ran");
        layer.drain().await;
    }
    assert_eq!(observed(&logs), ["committed", "key_reused"]);
    let retry = app.send(keyed("k")).await;
    assert_eq!((retry.gist().as_str(), &retry.json()["run"]), ("201 replay", &1.into()));
}

#[tokio::test(start_paused = true)]
async fn no_request_waits_for_a_store_that_is_down_or_a_server_that_is_full() {
    let (logs, link) = (Logs::capture(), Faulty::new(MemoryStore::new()));
    link.always(Fault::Hang);
    let layer = layer(link).max_operations(1).observe();
    let (app, start) = (echoing(&layer), tokio::time::Instant::now());
    assert_eq!([app.gist(keyed("a")).await, app.gist(keyed("b")).await], ["201 ran"; 2]);
    assert_eq!(start.elapsed(), secs(0));
    layer.drain().await;
    assert_eq!(observed(&logs), ["OVERLOADED", "STORE_UNAVAILABLE"]);
}

#[tokio::test]
async fn bodies_stream_both_ways_and_past_the_limit() {
    let (logs, layer) = (Logs::capture(), layer(MemoryStore::new()).max_body_size(4).observe());
    let app = App::with(&layer, async |_, request: Request| request.into_body());
    let (sender, mut receiver) = mpsc::channel::<Result<Bytes, Infallible>>(1);
    let body = Body::from_stream(futures_util::stream::poll_fn(move |cx| receiver.poll_recv(cx)));
    let mut echo = app.router.clone().oneshot(keyed("k").carrying(body)).await.unwrap().into_body();
    for chunk in ["one", "two", "three"] {
        sender.send(Ok(chunk.into())).await.unwrap();
        assert_eq!(echo.frame().await.unwrap().unwrap().into_data().unwrap(), chunk);
    }
    layer.drain().await;
    assert_eq!(observed(&logs), ["BODY_TOO_LARGE"]);
}

#[tokio::test]
async fn a_body_that_the_handler_ignores_and_a_grpc_call_are_judged_too() {
    let logs = Logs::capture();
    let layer = layer(MemoryStore::new())
        .key_source(KeySource::default().or(KeySource::json_pointer("/id").unwrap()))
        .observe();
    let app = App::with(&layer, async |_, _| [("content-type", "application/grpc")]);
    for _ in 0..2 {
        app.send(grpc_call("grpc")).await;
        layer.drain().await;
    }
    for body in [r#"{"id":"k"}"#, r#"{ "id": "k" }"#, r#"{"id":"k","n":1}"#, "{}"] {
        App::new(&layer).send(post("/", body)).await;
        layer.drain().await;
    }
    assert_eq!(observed(&logs), ["no_record", "committed", "no_record", "committed", "key_reused"]);
}

#[tokio::test]
async fn what_it_stores_has_no_response_expires_and_is_erased_with_its_scope() {
    use sha2::Digest;
    let layer = layer(MemoryStore::new()).retention(None).observe();
    let namespace = format!("observed {}", hex::encode(&sha2::Sha256::digest("")[..8]));
    let query = Query::new(&namespace, None, 10.try_into().unwrap()).unwrap();
    for (key, status) in [("a", "201"), ("b", "502")] {
        echoing(&layer).send(keyed(key).with("x-status", status).carrying("secret")).await;
    }
    layer.drain().await;
    let page = layer.store().list(&query).await.unwrap();
    assert_eq!(page.entries().len(), 2);
    for (_, entry) in page.entries() {
        assert!(entry.expires_at().is_some() && !entry.is_unsettled());
        assert!(!String::from_utf8_lossy(entry.bytes()).contains("secret"));
    }
    layer.engine().operator().erase_scope("acme").await.unwrap();
    assert_eq!(layer.store().list(&query).await.unwrap().entries().len(), 0);
}

#[tokio::test(start_paused = true)]
async fn handlers_that_take_an_attempt_or_steps_run_afresh_each_time() {
    for (layer, reason) in [
        (layer(MemoryStore::new()).observe(), "effect_unconfirmed"),
        (layer(MemoryStore::new()).resumable().observe(), "interrupted"),
    ] {
        let logs = Logs::capture();
        let app = App::with(&layer, move |_, request: Request| async move {
            let attempt = request.extensions().get::<Attempt>().unwrap().clone();
            assert_eq!((attempt.scope(), attempt.key(), attempt.number()), ("acme", "k", 1));
            tokio::time::sleep(secs(3600)).await;
            attempt.save_note("note").await.unwrap();
            let mut key = attempt.derived_key("charge");
            if reason == "interrupted" {
                key = attempt
                    .steps()
                    .once("charge", async |key| Ok::<_, ()>(key.to_owned()))
                    .await
                    .unwrap();
            }
            (StatusCode::BAD_GATEWAY, key)
        });
        let first = app.send(keyed("k")).await;
        layer.drain().await;
        let second = app.send(keyed("k")).await;
        layer.drain().await;
        assert_eq!([first.gist(), second.gist()], ["502 ran"; 2]);
        assert_ne!(first.body, second.body);
        assert_eq!(observed(&logs), ["no_record", reason]);
    }
}

#[tokio::test]
async fn an_observing_layer_changes_nothing_for_an_enforcing_one_around_it_or_inside() {
    let enforcing = layer(MemoryStore::new());
    let observing = enforcing.clone().observe();
    let unscoped = IdempotencyLayer::new(MemoryStore::new(), Scope::single_tenant()).observe();
    for (key, outer, inner) in
        [("a", &enforcing, &observing), ("b", &observing, &enforcing), ("c", &unscoped, &enforcing)]
    {
        let router = App::new(inner).router.layer(outer.clone());
        assert_eq!(send(&router, keyed(key)).await.gist(), "201 ran");
        assert_eq!(send(&router, keyed(key)).await.gist(), "201 replay");
    }
}

#[cfg(feature = "postgres")]
#[tokio::test]
async fn lent_transactions_are_real() {
    use sqlx::PgConnection;
    let store = crate::servers::postgres_store().await;
    sqlx::raw_sql("CREATE TABLE orders ()").execute(store.pool()).await.unwrap();
    let insert = async |tx: &mut PgConnection| {
        sqlx::query("INSERT INTO orders DEFAULT VALUES").execute(tx).await.map(drop)
    };
    let observing = layer(store.clone()).store_timeout(PATIENCE).observe();
    let transactional =
        App::with(&observing.clone().transactional(), move |run, request: Request| async move {
            let attempt = request.extensions().get::<Attempt>().unwrap().clone();
            insert(&mut attempt.transaction().unwrap()).await.unwrap();
            if run == 1 { StatusCode::BAD_GATEWAY } else { StatusCode::CREATED }
        });
    let resumable =
        App::with(&observing.clone().resumable(), move |_, request: Request| async move {
            let steps = request.extensions().get::<Attempt>().unwrap().steps();
            steps.transaction("order", insert).await.unwrap();
            StatusCode::CREATED
        });
    for (app, gist, orders) in [
        (&transactional, "502 ran", 0),
        (&transactional, "201 ran", 1),
        (&transactional, "201 ran", 2),
        (&resumable, "201 ran", 3),
        (&resumable, "201 ran", 4),
    ] {
        assert_eq!(app.gist(keyed("k")).await, gist);
        let count = sqlx::query_scalar::<_, i64>("SELECT count(*) FROM orders");
        assert_eq!(count.fetch_one(store.pool()).await.unwrap(), orders);
    }
    assert!(observing.engine().operator().record("acme", "k").await.unwrap().is_none());
}
