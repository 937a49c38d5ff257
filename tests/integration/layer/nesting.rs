//! A claim covers exactly one operation: layers within layers, and handlers that call other services.

use std::sync::{Arc, Mutex};

use axum::{Extension, Router, extract::Request, response::IntoResponse};
use http::StatusCode;
use tower::ServiceExt;
use tower_idempotency::{
    Dialect, Effect, IdempotencyLayer, KeepRequests, KeySource, MemoryStore, Record, Resolution,
    Scope,
};

use crate::support::*;

type Layer = IdempotencyLayer<MemoryStore>;

#[tokio::test]
async fn layers_with_different_scopes_are_refused_on_one_store_or_two() {
    let store = MemoryStore::new();
    for inner_store in [store.clone(), MemoryStore::new()] {
        let logs = Logs::capture();
        let app = App::new(&IdempotencyLayer::new(inner_store, Scope::header("x-user")));
        let stack = app.router.clone().layer(layer(store.clone()));
        for user in ["alice", "bob"] {
            let answer = send(&stack, keyed("k").with("x-user", user)).await;
            assert_eq!(answer.gist(), "500 MISCONFIGURED");
            assert!(answer.message().contains("not at fault"));
        }
        assert_eq!((app.runs(), logs.lines_with(&["ERROR", "different scopes"]).len()), (0, 2));
    }
}

#[tokio::test]
async fn an_inner_layer_with_a_key_of_its_own_claims_that() {
    let outer = layer(MemoryStore::new());
    let app = App::new(&outer.clone().key_source(KeySource::json_pointer("/payment_id").unwrap()));
    let stack = app.router.clone().layer(outer);
    let pay = |key| send(&stack, keyed(key).carrying(r#"{"payment_id": "p1"}"#));
    assert_eq!([pay("a").await.gist(), pay("b").await.gist()], ["201 ran", "201 replay"]);
    assert_eq!(app.runs(), 1);
}

#[tokio::test]
async fn an_inner_layer_in_another_namespace_claims_its_own_record() {
    let outer = layer(MemoryStore::new());
    let inner = outer.clone().namespace("payments");
    let app = App::new(&inner);
    send(&app.router.clone().layer(outer), keyed("k")).await;
    assert_eq!(app.gist(keyed("k")).await, "201 replay");
}

#[tokio::test]
async fn a_routes_required_key_is_required_under_an_app_wide_layer() {
    let outer = layer(MemoryStore::new());
    let app = App::new(&outer.clone().require_key().key_source(KeySource::header("x-payment")));
    let stack = app.router.clone().layer(outer);
    assert_eq!(send(&stack, keyed("k")).await.gist(), "400 KEY_MISSING");
    assert_eq!(send(&stack, keyed("k").with("x-payment", "p")).await.gist(), "201 ran");
}

#[tokio::test]
async fn a_routes_safety_setting_is_never_silently_ignored() {
    type Pair = fn(Layer) -> (Layer, Layer);
    let cases: [(&str, Pair); 6] = [
        ("reconciler", |l| {
            (
                l.clone(),
                l.reconciler(
                    "r",
                    secs(1),
                    for_everything(async |_: Record| Ok(Resolution::StillUnknown)),
                ),
            )
        }),
        ("longer retention", |l| (l.clone(), l.retention(None))),
        ("content settings", |l| (l.clone(), l.fingerprint_header("x-user"))),
        ("outcome settings", |l| (l.clone(), l.classifier(|_, _| Some(Effect::Unknown)))),
        ("outcome settings", |l| (l.clone().classifier(|_, _| Some(Effect::None)), l)),
        ("outcome settings", |l| (l.clone().server_errors_have_no_effect(), l)),
    ];
    for (setting, pair) in cases {
        let (logs, (outer, inner)) = (Logs::capture(), pair(layer(MemoryStore::new())));
        let app = App::new(&inner);
        let answer = send(&app.router.clone().layer(outer), keyed("k")).await;
        assert_eq!((answer.gist().as_str(), app.runs()), ("500 MISCONFIGURED", 0), "{setting}");
        assert_eq!(logs.lines_with(&["ERROR", setting]).len(), 1, "{setting}");
        // Nothing ran, so the key is free once the mistake is corrected.
        assert_eq!(send(&app.router.layer(inner), keyed("k")).await.gist(), "201 ran", "{setting}");
    }
}

#[tokio::test]
async fn a_request_that_outlives_its_attempt_is_not_covered_by_it() {
    let (layer, kept) = (layer(MemoryStore::new()), Arc::new(Mutex::new(None)));
    let keeper = kept.clone();
    let app = App::with(&layer, move |run, request: Request| {
        *keeper.lock().unwrap() = Some(request.extensions().clone());
        async move { created(run) }
    });
    app.send(keyed("k")).await;
    let mut late = keyed("k");
    *late.extensions_mut() = kept.lock().unwrap().take().unwrap();
    assert_eq!((app.gist(late).await.as_str(), app.runs()), ("201 replay", 1));
}

/// Sends one key three times to a handler that charges and then answers as `downstream` does.
async fn charges_when_passing_on(outer: &Layer, downstream: Router) -> (usize, String) {
    let app = App::with(outer, move |_, _| {
        let response = downstream.clone().oneshot(keyed("downstream"));
        async { response.await.unwrap() }
    });
    app.send(keyed("k")).await;
    app.send(keyed("k")).await;
    let last = app.gist(keyed("k")).await;
    (app.runs(), last)
}

#[tokio::test]
async fn what_another_request_was_told_frees_no_key() {
    let down = Faulty::new(MemoryStore::new());
    down.always(Fault::Refuse);
    let no_effect = async |_, _| (StatusCode::SERVICE_UNAVAILABLE, Extension(Effect::None));
    let downstreams = [App::new(&layer(down)), App::with(&layer(MemoryStore::new()), no_effect)];
    for downstream in downstreams {
        let outer = || layer(MemoryStore::new());
        for outer in [
            outer(),
            outer().server_errors_have_no_effect(),
            outer().classifier(|_, _| Some(Effect::None)),
        ] {
            let seen = charges_when_passing_on(&outer, downstream.router.clone()).await;
            assert_eq!(seen, (1, "500 RECONCILE_REQUIRED".into()));
        }
    }
}

#[tokio::test]
async fn what_a_request_without_a_key_was_told_frees_no_key() {
    let no_effect = async |_, _| (StatusCode::SERVICE_UNAVAILABLE, Extension(Effect::None));
    for source in [KeySource::header("x-payment"), KeySource::json_pointer("/payment_id").unwrap()]
    {
        let app = App::with(&layer(MemoryStore::new()).key_source(source), no_effect);
        let seen = charges_when_passing_on(&layer(MemoryStore::new()), app.router.clone()).await;
        assert_eq!(seen, (1, "500 RECONCILE_REQUIRED".into()));

        // Under a layer, it is that layer's own request, and the effect counts.
        let stack = app.router.layer(layer(MemoryStore::new()));
        for _ in 0..2 {
            assert_eq!(send(&stack, keyed("k")).await.gist(), "503 ran");
        }
    }
}

#[tokio::test]
async fn a_downstream_brake_that_came_over_the_network_is_neither_a_refusal_nor_stored() {
    for dialect in [Dialect::Default, Dialect::Ietf] {
        let (busy, gate) = App::gated(&layer(MemoryStore::new()).dialect(dialect));
        let _first = tokio::spawn(busy.send(keyed("downstream")));
        gate.reached_by(1).await;
        let brake = busy.send(keyed("downstream")).await;
        let passed_on = (StatusCode::from_u16(brake.status).unwrap(), brake.headers, brake.body);
        let proxy = Router::new().fallback(async move || passed_on.into_response());
        let seen = charges_when_passing_on(&layer(MemoryStore::new()), proxy).await;
        assert_eq!(seen, (1, "500 RECONCILE_REQUIRED".into()), "{dialect:?}");
    }
}

#[tokio::test]
async fn a_stated_effect_speaks_for_every_layer_around_its_handler() {
    let no_effect = async |_, _| (StatusCode::SERVICE_UNAVAILABLE, Extension(Effect::None));
    let app = App::with(&layer(MemoryStore::new()), no_effect);
    let stack =
        app.router.clone().layer(layer(MemoryStore::new())).layer(layer(MemoryStore::new()));
    assert_eq!(
        [send(&stack, keyed("k")).await.gist(), send(&stack, keyed("k")).await.gist()],
        ["503 ran"; 2]
    );
}

#[cfg(feature = "postgres")]
#[tokio::test]
async fn a_layer_that_meets_the_lock_of_a_transaction_around_it_names_the_mistake() {
    let store = crate::servers::postgres_store().await;
    let separately_made = || layer(store.clone()).store_timeout(PATIENCE);
    let outer = separately_made().transactional();
    for (key, inner) in [("a", separately_made()), ("b", separately_made().transactional())] {
        let (logs, app) = (Logs::capture(), App::new(&inner));
        let answer = send(&app.router.clone().layer(outer.clone()), keyed(key)).await;
        assert_eq!((answer.gist().as_str(), app.runs()), ("500 MISCONFIGURED", 0));
        assert_eq!(logs.lines_with(&["ERROR", "a clone of that one"]).len(), 1);
    }
    let corrected = App::new(&outer.clone().require_key()).router.layer(outer.clone());
    assert_eq!(send(&corrected, keyed("a")).await.gist(), "201 ran");

    // On another store, a key that is in flight is no mistake.
    let (busy, gate) = App::gated(&layer(MemoryStore::new()));
    let _first = tokio::spawn(busy.send(keyed("c")));
    gate.reached_by(1).await;
    assert_eq!(send(&busy.router.layer(outer), keyed("c")).await.gist(), "429 IN_FLIGHT");
}

#[tokio::test]
async fn a_setting_that_only_one_of_two_layers_has_is_not_lost() {
    type Set = fn(Layer) -> Layer;
    let cases: [(&str, Set, Set); 8] = [
        ("keep_requests", Layer::resumable, |l| l.resumable().keep_requests(KeepRequests::new())),
        (
            "keep_requests",
            |l| l.resumable().keep_requests(KeepRequests::new()),
            |l| l.resumable().keep_requests(KeepRequests::new().caller(|_| Some(1), |_, _| {})),
        ),
        ("stream_uploads", |l| l, |l| l.stream_uploads(1 << 30)),
        ("stream_uploads", |l| l.stream_uploads(1 << 31), |l| l.stream_uploads(1 << 30)),
        ("record_streams", |l| l, Layer::record_streams),
        ("rewrite_replay", |l| l, |l| l.rewrite_replay(|_| {})),
        ("store_cookies", |l| l, Layer::store_cookies),
        ("store_cookies", Layer::store_cookies, |l| l),
    ];
    for (setting, set_outer, set_inner) in cases {
        let layer = layer(MemoryStore::new());
        let (outer, inner) = (set_outer(layer.clone()), set_inner(layer));
        let app = App::new(&inner);
        let answer = send(&app.router.clone().layer(outer), keyed("k")).await;
        assert_eq!((answer.gist().as_str(), app.runs()), ("500 MISCONFIGURED", 0), "{setting}");
        assert!(answer.message().contains(setting), "{}", answer.message());
        assert_eq!(send(&app.router.layer(inner), keyed("j")).await.gist(), "201 ran", "{setting}");
    }
}
