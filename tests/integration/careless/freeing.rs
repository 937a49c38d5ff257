//! A key is freed only on evidence.

use std::convert::Infallible;

use axum::{Json, body::Body};
use tower::ServiceExt;
use tower_idempotency::job::JobError;

use super::*;

fn charging(answer: impl Fn() -> Response + Clone + Send + Sync + 'static) -> (App, World) {
    let world = World::default();
    let seen = world.clone();
    let app = App::with(&layer(MemoryStore::new()), move |_, _| {
        let (world, answer) = (world.clone(), answer.clone());
        async move { world.call("charge").await.map(|()| answer()) }
    });
    (app, seen)
}

#[tokio::test]
async fn a_refusal_after_a_charge_is_stored_or_unknown() {
    for status in [400, 401, 403, 404, 422, 307, 308, 421, 423, 425, 429] {
        let (app, world) = charging(move || StatusCode::from_u16(status).unwrap().into_response());
        let retry = match status {
            400..=404 | 422 => format!("{status} replay"),
            _ => "500 RECONCILE_REQUIRED".to_owned(),
        };
        assert_eq!(gists(&app.router).await, [format!("{status} ran"), retry.clone(), retry]);
        assert_eq!(app.gist(keyed("k").carrying("{}")).await, "409 KEY_REUSED");
        assert_eq!(world.effects(), "charge");
    }
}

#[tokio::test]
async fn a_grpc_refusal_after_a_charge_frees_nothing() {
    for code in ["3", "5", "7", "8", "10", "12", "16"] {
        let (app, world) = charging(move || {
            [("content-type", "application/grpc"), ("grpc-status", code)].into_response()
        });
        for _ in 0..3 {
            app.send(keyed("k").with("content-type", "application/grpc").carrying(vec![0; 5]))
                .await;
        }
        assert_eq!(world.effects(), "charge", "{code}");
    }
}

#[cfg(feature = "axum")]
#[tokio::test]
async fn the_log_says_once_for_a_route_how_to_state_a_harmless_refusal() {
    let look_up = async || {
        yield_now().await;
        StatusCode::NOT_FOUND
    };
    let stated = async move || (look_up().await, Extension(Effect::Refused));
    let app = Router::new()
        .route("/orders/{id}", routing::post(look_up))
        .route("/v1/charges", routing::post(stated))
        .layer(layer(MemoryStore::new()));
    let logs = Logs::capture();
    for path in ["/orders/1", "/orders/2"] {
        send(&app, keyed(path).at(path)).await;
    }
    assert_eq!(gists(&app).await, ["404 ran", "404 ran"]);
    assert_eq!(logs.lines_with(&["Effect::Refused"]).len(), 1);
    assert_eq!(logs.lines_with(&["Effect::Refused", "POST /orders/"]).len(), 1);
}

on_every_store! {
    async fn harmless_refusals_block_nothing(store) {
        #[derive(serde::Deserialize)]
        struct Charge {
            amount: u32,
        }
        let layer = layer(store);
        let lacking = Router::new().route("/other", routing::post(async || ())).layer(layer.clone());
        assert_eq!(gists(&lacking).await, ["404 ran", "404 ran"]);

        let charge = async |Json(charge): Json<Charge>| charge.amount.to_string();
        let app = Router::new().route("/v1/charges", routing::post(charge)).layer(layer);
        for (body, gist) in [
            (r#"{"amount":"x"}"#, "422 ran"),
            (r#"{"amount": "x"}"#, "422 replay"),
            ("{", "400 ran"),
            (r#"{"amount":1}"#, "200 ran"),
            (r#"{"amount":1}"#, "200 replay"),
            ("{", "409 KEY_REUSED"),
        ] {
            assert_eq!(send(&app, keyed("k").carrying(body)).await.gist(), gist, "{body}");
        }
    }
}

#[tokio::test]
async fn a_handler_that_has_made_a_key_for_a_call_may_have_made_the_call() {
    let app = App::with(&layer(MemoryStore::new()), async |_, request| {
        let _sent_without_waiting = attempt_of(&request).derived_key("charge");
        StatusCode::NOT_FOUND
    });
    assert_eq!(gists(&app.router).await, ["404 ran", "404 replay"]);
}

#[tokio::test]
async fn what_a_protected_service_says_of_a_forwarded_request_does_not_cover_an_earlier_charge() {
    let down = Faulty::new(MemoryStore::new());
    down.always(Fault::Refuse);
    let harmless = async |_, _| (StatusCode::SERVICE_UNAVAILABLE, Extension(Effect::None));
    for service in [
        App::new(&layer(down).namespace("b")),
        App::with(&layer(MemoryStore::new()).namespace("b"), harmless),
    ] {
        let world = World::default();
        let seen = world.clone();
        let app = App::with(&layer(MemoryStore::new()), move |_, request| {
            let (world, service) = (world.clone(), service.router.clone());
            async move {
                world.call("charge").await.unwrap();
                service.oneshot(request).await.unwrap()
            }
        });
        assert_eq!(gists::<2>(&app.router).await[1], "500 RECONCILE_REQUIRED");
        assert_eq!(seen.effects(), "charge");
    }
}

#[cfg(feature = "axum")]
#[tokio::test]
async fn an_import_whose_upload_is_cut_keeps_its_key() {
    let layer = layer(MemoryStore::new()).max_body_size(8).stream_uploads(1 << 20);
    let app = App::with(&layer, async |_, request| {
        axum::body::to_bytes(request.into_body(), usize::MAX)
            .await
            .map(drop)
            .or(Err(StatusCode::BAD_REQUEST))
    });
    let rows = "row,".repeat(16);
    let upload = |body| keyed("k").with("content-digest", content_digest([&rows])).carrying(body);
    let cut = [
        Ok(rows[..32].to_owned()),
        Ok(rows[32..40].to_owned()),
        Err(std::io::Error::other("reset")),
    ];
    let cut = upload(Body::from_stream(futures_util::stream::iter(cut)));
    assert_eq!(app.gist(cut).await, "400 ran");
    assert_eq!(app.gist(upload(rows.clone().into())).await, "500 RECONCILE_REQUIRED");
    assert_eq!(app.runs(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_mark_is_about_the_past() {
    for is_spawned in [false, true] {
        let (engine, world) =
            (tower_idempotency::Engine::new(MemoryStore::new()), World::default());
        for _ in 0..2 {
            let world = world.clone();
            let pay = async move |attempt: Attempt| {
                let work = async move {
                    sleep(millis(1)).await;
                    attempt.mark(Effect::None);
                    sleep(millis(1)).await;
                    world.call("pay").await.and(Err::<(), _>(StatusCode::GATEWAY_TIMEOUT))
                };
                if is_spawned { tokio::spawn(work).await.unwrap() } else { work.await }
            };
            let error = engine.run(Job::bytes("acme", "k", "").name("pay"), pay).await.unwrap_err();
            assert!(!matches!(error, JobError::Failed { effect: Effect::None, .. }));
        }
        assert_eq!(world.effects(), "pay");
    }
}

#[tokio::test]
async fn a_recorded_stream_that_marks_no_effect_last_runs_again() {
    let app = App::with(&layer(MemoryStore::new()).record_streams(), async |run, request| {
        let attempt = attempt_of(&request);
        let stream = futures_util::stream::unfold(0, move |sent| {
            let attempt = attempt.clone();
            async move {
                yield_now().await;
                if run == 1 && sent == 1 {
                    attempt.mark(Effect::None);
                    return None;
                }
                (sent < 2).then(|| (Ok::<_, Infallible>("data: x\n\n"), sent + 1))
            }
        });
        ([("content-type", "text/event-stream")], Body::from_stream(stream))
    });
    assert_eq!(gists(&app.router).await, ["200 ran", "200 ran", "200 replay"]);
}

async fn assert_is_plain<S: Store>(layer: IdempotencyLayer<S>) {
    let app = App::with(&layer, async |_, _| FAILED);
    let logs = Logs::capture();
    assert_eq!(gists(&app.router).await, ["502 ran", "500 RECONCILE_REQUIRED"]);
    assert_eq!(logs.lines_with(&["plain mode", "POST /v1/charges"]).len(), 1);
}

#[tokio::test]
async fn a_handler_that_takes_no_steps_is_in_plain_mode() {
    assert_is_plain(layer(MemoryStore::new()).resumable()).await;
}

#[cfg(feature = "postgres")]
#[tokio::test]
async fn a_handler_that_takes_no_transaction_is_in_plain_mode() {
    assert_is_plain(layer(crate::servers::postgres_store().await).transactional()).await;
}

#[tokio::test(start_paused = true)]
async fn after_a_crash_only_a_handler_that_takes_steps_is_resumed() {
    for (takes_steps, retry) in [(false, "500 RECONCILE_REQUIRED"), (true, "201 ran")] {
        let (store, gate) = (MemoryStore::new(), Gate::new());
        let (link, held) = (Faulty::new(store.clone()), gate.clone());
        let crashing = App::with(&layer(link.clone()).resumable(), move |_, request| {
            let (steps, passed) = (takes_steps.then(|| attempt_of(&request).steps()), held.pass());
            async move { (passed.await, drop(steps)).0 }
        });
        let _dead = tokio::spawn(crashing.send(keyed("k")));
        gate.reached_by(1).await;
        sleep(millis(1)).await;
        link.always(Fault::Hang);
        sleep(secs(31)).await;
        assert_eq!(App::new(&layer(store).resumable()).gist(keyed("k")).await, retry);
    }
}

#[tokio::test]
async fn a_record_of_a_job_without_a_name_replays_to_the_named_job_with_its_content() {
    let engine = tower_idempotency::Engine::new(MemoryStore::new());
    let run = async |name, payload, value| {
        let job = Job::json("acme", "k", payload).name(name);
        let done = engine.run(job, async move |_| Ok::<u8, ()>(value)).await;
        done.ok().map(|done| done.into_value())
    };
    assert_eq!(
        [run("", "[1]", 1).await, run("pay", "[ 1 ]", 2).await, run("pay", "[2]", 3).await],
        [Some(1), Some(1), None]
    );
}
