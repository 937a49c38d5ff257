//! What each way of ending means for the key.

use std::convert::Infallible;

use axum::{Extension, body::Body, extract::Request, response::Response};
use http::StatusCode;
use tower::{Layer, ServiceExt, service_fn};
use tower_idempotency::{Attempt, Doubt, Effect, IdempotencyLayer, MemoryStore, NoteError, Store};

use crate::support::*;

/// Does what the `x-do` header lists, and answers with the status in it.
fn obedient<S: Store>(layer: &IdempotencyLayer<S>) -> App {
    App::with(layer, async |_, request: Request| {
        let attempt = request.extensions().get::<Attempt>().unwrap().clone();
        let orders =
            request.headers().get("x-do").map_or("201", |v| v.to_str().unwrap()).to_owned();
        let mut response = Response::new(Body::from("from the handler"));
        for order in orders.split(' ') {
            match order {
                "note" => attempt.save_note("begun").await.unwrap(),
                "panic" => panic!("as ordered"),
                "mark-none" => attempt.mark(Effect::None),
                "mark-refused" => attempt.mark(Effect::Refused),
                "mark-committed" => attempt.mark(Effect::Committed),
                "mark-unknown" => attempt.mark(Effect::Unknown),
                "none" => _ = response.extensions_mut().insert(Effect::None),
                "refused" => _ = response.extensions_mut().insert(Effect::Refused),
                "committed" => _ = response.extensions_mut().insert(Effect::Committed),
                "unknown" => _ = response.extensions_mut().insert(Effect::Unknown),
                status => *response.status_mut() = status.parse().unwrap(),
            }
        }
        response
    })
}

fn told(key: &str, orders: &str) -> Request {
    keyed(key).with("x-do", orders)
}

/// Carries out `orders` under a new key, and tells the effect from what later requests get.
async fn effect_of(app: &App, orders: &str) -> Effect {
    assert_eq!(app.send(told(orders, orders)).await.body, "from the handler");
    if app.send(told(orders, "400").carrying("other")).await.code().is_none() {
        return Effect::Refused;
    }
    let retry = app.send(keyed(orders)).await;
    match (retry.code(), retry.is_replay()) {
        (None, true) => Effect::Committed,
        (None, false) => Effect::None,
        (Some("RECONCILE_REQUIRED"), _) => Effect::Unknown,
        _ => panic!("{retry:?}"),
    }
}

async fn doubt<S: Store>(layer: &IdempotencyLayer<S>, key: &str) -> Option<Doubt> {
    layer.engine().operator().record("acme", key).await.unwrap().unwrap().doubt()
}

on_every_store! {
    async fn each_effect_has_its_consequence(store) {
        let app = obedient(&layer(store));
        for (orders, effect) in [
            ("402", Effect::Committed),
            ("422", Effect::Refused),
            ("503 none", Effect::None),
            ("500", Effect::Unknown),
        ] {
            assert_eq!(effect_of(&app, orders).await, effect, "{orders}");
        }
    }

    async fn a_refusal_after_a_failure_keeps_the_key_bound(store) {
        let app = obedient(&layer(store));
        app.send(told("k", "503 none")).await;
        assert_eq!(app.gist(told("k", "401")).await, "401 ran");
        assert_eq!(app.gist(keyed("k").carrying("other")).await, "409 KEY_REUSED");
        assert_eq!(app.gist(keyed("k")).await, "201 ran");
    }

    async fn a_panic_is_unknown_at_once(store) {
        let layer = layer(store).lease(secs(600));
        let app = obedient(&layer);
        for request in [told("k", "mark-none panic"), keyed("k")] {
            let answer = app.send(request).await;
            assert_eq!((answer.gist().as_str(), answer.header("retry-after")), ("500 RECONCILE_REQUIRED", None));
        }
        assert_eq!((app.runs(), doubt(&layer, "k").await), (1, Some(Doubt::Panicked)));
    }

    async fn a_body_that_breaks_halfway_is_unknown_at_once(store) {
        let layer = layer(store).lease(secs(600));
        let app = App::with(&layer, async |_, request: Request| {
            request.extensions().get::<Attempt>().unwrap().mark(Effect::None);
            Body::from_stream(futures_util::stream::iter([Ok("half"), Err("the disk failed")]))
        });
        let first = app.router.clone().oneshot(keyed("k")).await.unwrap();
        assert!(Answer::read(first).await.unwrap_err().to_string().contains("the disk failed"));
        assert_eq!(app.gist(keyed("k")).await, "500 RECONCILE_REQUIRED");
        assert_eq!(doubt(&layer, "k").await, Some(Doubt::ResponseBroken));
    }

    async fn a_note_is_stored_by_the_time_it_is_saved(store) {
        let layer = layer(store);
        let operator = layer.engine().operator();
        let app = App::with(&layer, move |_, request: Request| {
            let (attempt, operator) = (request.extensions().get::<Attempt>().unwrap().clone(), operator.clone());
            async move {
                attempt.save_note("ref='é'").await.unwrap();
                operator.record("acme", "k").await.unwrap().unwrap().note().unwrap().to_owned()
            }
        });
        assert_eq!(app.send(keyed("k")).await.body, "ref='é'");
    }
}

#[tokio::test]
async fn every_status_has_the_documented_effect() {
    let refused = [
        307, 308, 400, 401, 403, 404, 405, 406, 407, 411, 413, 414, 415, 421, 422, 423, 425, 426,
        428, 429, 431,
    ];
    let app = obedient(&layer(MemoryStore::new()));
    for status in 200..=600 {
        let expected = match status {
            408 | 499.. => Effect::Unknown,
            _ if refused.contains(&status) => Effect::Refused,
            _ => Effect::Committed,
        };
        assert_eq!(effect_of(&app, &status.to_string()).await, expected, "{status}");
    }
}

#[tokio::test]
async fn what_the_handler_states_beats_its_status() {
    let app = obedient(&layer(MemoryStore::new()));
    for (orders, effect) in [
        ("500 committed", Effect::Committed),
        ("200 refused", Effect::Refused),
        ("400 unknown", Effect::Unknown),
        ("500 mark-none", Effect::None),
        ("mark-none 201", Effect::Committed),
        ("mark-none note 502", Effect::Unknown),
        ("mark-refused 408", Effect::Unknown),
        ("note mark-none 502", Effect::None),
        ("mark-committed note 502", Effect::Committed),
        ("mark-none 504", Effect::Unknown),
        ("mark-committed 408", Effect::Unknown),
        ("504 none", Effect::None),
        ("mark-refused 201", Effect::Committed),
        ("mark-unknown 201", Effect::Unknown),
        ("500 mark-none committed", Effect::Committed),
    ] {
        assert_eq!(effect_of(&app, orders).await, effect, "{orders}");
    }
}

#[tokio::test]
async fn an_undeclared_grpc_stream_that_has_sent_a_message_is_never_a_refusal() {
    use http_body_util::{BodyExt, Full};
    let app = App::with(&layer(MemoryStore::new()), async |_, _| {
        let exhausted = http::HeaderMap::from_iter([("grpc-status".parse().unwrap(), 8.into())]);
        Body::new(
            Full::new(bytes::Bytes::from(vec![0; 5])).with_trailers(async { Some(Ok(exhausted)) }),
        )
    });
    let call = || grpc_call("k");
    assert_eq!(
        [app.gist(call()).await, app.gist(call()).await],
        ["200 ran", "200 RECONCILE_REQUIRED"]
    );
}

#[tokio::test]
async fn a_mark_does_not_outlast_a_grpc_timeout() {
    for (status, runs) in [("1", 1), ("4", 1), ("14", 2)] {
        let app = App::with(&layer(MemoryStore::new()), move |_, request: Request| async move {
            request.extensions().get::<Attempt>().unwrap().mark(Effect::None);
            [("grpc-status", status)]
        });
        for _ in 0..2 {
            app.send(grpc_call("k")).await;
        }
        assert_eq!(app.runs(), runs, "{status}");
    }
}

#[tokio::test]
async fn a_plain_success_ends_a_mark_even_if_the_request_says_that_it_is_grpc() {
    let app = obedient(&layer(MemoryStore::new()));
    let call = || grpc_call("k").with("x-do", "mark-none 201");
    let gists = [app.gist(call()).await, app.gist(call()).await];
    assert_eq!(gists, ["201 ran", "200 RECONCILE_REQUIRED"]);
}

#[tokio::test]
async fn an_outer_layer_on_another_store_never_frees_what_the_inner_one_keeps() {
    let outer = layer(MemoryStore::new()).server_errors_have_no_effect();
    for (orders, runs_again) in [
        ("note 404", false),
        ("mark-unknown 404", false),
        ("mark-committed 404", false),
        ("500", false),
        ("404", true),
        ("note mark-none 404", true),
    ] {
        let replicas = [(); 2].map(|()| obedient(&layer(MemoryStore::new())));
        for replica in &replicas {
            send(&replica.router.clone().layer(outer.clone()), told(orders, orders)).await;
        }
        assert_eq!(replicas[1].runs(), usize::from(runs_again), "{orders}");
    }
}

#[tokio::test]
async fn an_inner_layers_rejection_is_a_refusal_only_until_work_has_begun() {
    let outer = layer(MemoryStore::new());
    let inner = App::new(&layer(MemoryStore::new()).max_body_size(1));
    let noting = axum::middleware::map_request(async |request: Request| {
        if request.headers()["idempotency-key"] == "begun" {
            request.extensions().get::<Attempt>().unwrap().save_note("").await.unwrap();
        }
        request
    });
    let app = inner.router.layer(noting).layer(outer);
    for (key, retry) in [("fresh", "413 BODY_TOO_LARGE"), ("begun", "500 RECONCILE_REQUIRED")] {
        assert_eq!(send(&app, keyed(key).carrying("12")).await.gist(), "413 BODY_TOO_LARGE");
        assert_eq!(send(&app, keyed(key).carrying("12")).await.gist(), retry);
    }
}

#[tokio::test]
async fn a_layer_can_read_statuses_its_own_way() {
    let layer = layer(MemoryStore::new())
        .server_errors_have_no_effect()
        .classifier(|head, _| (head.status == StatusCode::CONFLICT).then_some(Effect::Refused));
    let app = obedient(&layer);
    for (orders, effect) in [
        ("500", Effect::None),
        ("599", Effect::None),
        ("mark-committed 504", Effect::Unknown),
        ("408", Effect::Unknown),
        ("409", Effect::Refused),
        ("409 committed", Effect::Committed),
        ("402", Effect::Committed),
    ] {
        assert_eq!(effect_of(&app, orders).await, effect, "{orders}");
    }
}

#[tokio::test]
async fn after_a_note_only_the_handler_can_say_that_nothing_happened() {
    let layer = layer(MemoryStore::new()).server_errors_have_no_effect();
    let app = obedient(&layer);
    for (orders, effect) in [
        ("note 400", Effect::Unknown),
        ("note 500", Effect::Unknown),
        ("note 400 refused", Effect::Refused),
        ("note 500 none", Effect::None),
        ("note 201", Effect::Committed),
    ] {
        assert_eq!(effect_of(&app, orders).await, effect, "{orders}");
    }
    assert_eq!(doubt(&layer, "note 400").await, Some(Doubt::WorkHadBegun));
    let rerun = layer.engine().operator().record("acme", "note 500 none").await.unwrap().unwrap();
    assert_eq!((rerun.attempts(), rerun.failures(), rerun.note()), (2, 1, None));
}

#[tokio::test]
async fn a_note_that_is_too_long_or_too_late_is_an_error() {
    let app = App::with(&layer(MemoryStore::new()), async |_, request: Request| {
        let attempt = request.extensions().get::<Attempt>().unwrap().clone();
        attempt.save_note("x".repeat(4096)).await.unwrap();
        assert!(matches!(attempt.save_note("x".repeat(4097)).await, Err(NoteError::TooLong)));
        Extension(attempt)
    });
    let response = app.router.clone().oneshot(keyed("k")).await.unwrap();
    let late = response.extensions().get::<Attempt>().unwrap().save_note("late").await;
    assert!(matches!(late, Err(NoteError::AttemptOver)));
    assert_eq!(app.gist(keyed("k")).await, "200 replay");
}

#[tokio::test]
async fn the_inner_error_reaches_the_first_caller_and_is_unknown() {
    let layer = layer(MemoryStore::new());
    let service = layer.layer(service_fn(async |_| Err::<Response, _>("the provider hung up")));
    assert_eq!(service.clone().oneshot(keyed("k")).await.unwrap_err(), "the provider hung up");
    assert_eq!(send(&service, keyed("k")).await.gist(), "500 RECONCILE_REQUIRED");
    assert_eq!(doubt(&layer, "k").await, Some(Doubt::HandlerFailed));
}

#[tokio::test]
async fn a_panic_in_call_itself_is_caught() {
    let panicking =
        service_fn(|_| -> std::future::Ready<Result<Response, Infallible>> { panic!("at once") });
    let service = layer(MemoryStore::new()).layer(panicking);
    assert_eq!(send(&service, keyed("k")).await.gist(), "500 RECONCILE_REQUIRED");
}

#[tokio::test(start_paused = true)]
async fn a_key_that_keeps_failing_cools_down() {
    let app = obedient(&layer(MemoryStore::new()));
    for _ in 0..5 {
        assert_eq!(app.gist(told("k", "503 none")).await, "503 ran");
    }
    for _ in 0..2 {
        tokio::time::sleep(millis(10_500)).await;
        let braked = app.send(keyed("k")).await;
        assert_eq!(
            (braked.gist().as_str(), braked.header("retry-after")),
            ("429 LIMIT_REACHED", Some("20"))
        );
        assert!(braked.message().contains("cooling down"));
        tokio::time::sleep(millis(19_500)).await;
        // A refusal is no failure, and starts no cool-down.
        assert_eq!(app.gist(told("k", "401")).await, "401 ran");
        assert_eq!(app.gist(told("k", "503 none")).await, "503 ran");
    }
    assert_eq!(app.gist(keyed("other")).await, "201 ran");
}

#[tokio::test(start_paused = true)]
async fn a_scope_that_has_spent_its_budget_starts_nothing_and_still_replays() {
    // Through `Faulty` the engine claims without reading first, as it does on a remote store.
    let app = obedient(&layer(Faulty::new(MemoryStore::new())).budget(2, secs(60)));
    app.send(keyed("done")).await;
    app.send(told("refused", "400")).await;
    app.send(told("failed", "503 none")).await;
    tokio::time::sleep(secs(20)).await;
    assert_eq!(app.gist(told("unknown", "500")).await, "500 ran");

    for key in ["new", "failed"] {
        let braked = app.send(keyed(key)).await;
        assert_eq!(
            (braked.gist().as_str(), braked.header("retry-after")),
            ("429 LIMIT_REACHED", Some("40"))
        );
        assert!(braked.message().contains("in its scope"));
    }
    assert_eq!(app.gist(keyed("done")).await, "201 replay");
    assert_eq!(app.gist(keyed("unknown")).await, "500 RECONCILE_REQUIRED");
    assert_eq!(app.gist(keyed("new").with(TENANT, "other")).await, "201 ran");
    tokio::time::sleep(secs(40)).await;
    assert_eq!(app.gist(told("new", "500")).await, "500 ran");
    assert_eq!(app.send(keyed("newer")).await.header("retry-after"), Some("20"));
}

#[cfg(feature = "axum")]
#[tokio::test]
async fn with_axum_the_attempt_is_an_extractor_and_the_effect_a_response_part() {
    use axum::response::IntoResponse;
    use axum::routing::post as on_post;
    let app = axum::Router::new()
        .route(
            "/needs",
            on_post(async |a: Attempt| (Effect::None, a.number().to_string()).into_response()),
        )
        .route("/may", on_post(async |a: Option<Attempt>| a.is_some().to_string()))
        .layer(layer(MemoryStore::new()));
    assert_eq!(send(&app, keyed("k").at("/needs")).await.body, "1");
    assert_eq!(send(&app, keyed("k").at("/needs")).await.body, "2");
    assert_eq!(send(&app, post("/needs", "")).await.status, 500);
    assert_eq!(send(&app, keyed("j").at("/may")).await.body, "true");
    assert_eq!(send(&app, post("/may", "")).await.body, "false");
}
