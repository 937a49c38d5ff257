//! Finding out what became of an unknown attempt, on a retry and from the sweep.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::{BoxError, extract::Request, response::IntoResponse};
use futures_util::future::join_all;
use http::StatusCode;
use tokio::time::sleep;
use tower_idempotency::{
    Attempt, Doubt, IdempotencyLayer, MemoryStore, Reconciler, Record, Reply, Resolution, Store,
    operator::State,
    store::{RecordId, Version, Write},
};

use crate::support::*;

fn applied(body: impl Into<bytes::Bytes>) -> Resolution {
    let response = http::Response::builder().status(200).header("set-cookie", "s=1");
    Resolution::Applied(Reply::http(response.body(body.into()).unwrap()))
}

/// Gives one answer, and counts how often it is asked.
fn always(resolution: Resolution) -> (impl Reconciler, impl Fn() -> usize) {
    let asked = Arc::new(AtomicUsize::new(0));
    let counter = asked.clone();
    let reconciler = move |_: Record| {
        counter.fetch_add(1, SeqCst);
        std::future::ready(Ok(resolution.clone()))
    };
    (for_everything(reconciler), move || asked.load(SeqCst))
}

async fn leave_unknown<S: Store>(layer: &IdempotencyLayer<S>, key: &str) {
    assert_eq!(
        App::with(layer, async |_, _| StatusCode::BAD_GATEWAY).gist(keyed(key)).await,
        "502 ran"
    );
}

async fn state<S: Store>(layer: &IdempotencyLayer<S>, key: &str) -> State {
    layer.engine().operator().record("acme", key).await.unwrap().unwrap().state()
}

on_every_store! {
    async fn a_retry_gets_what_the_reconciler_finds_by_the_record(store) {
        let layer = layer(store).reconciler("r", secs(600), for_everything(async |record: Record| {
            let facts = (record.scope(), record.key(), record.method(), record.path(), record.doubt());
            assert_eq!(facts, ("acme", "k", "POST", "/v1/charges", Some(Doubt::TimedOut)));
            assert_eq!((record.note(), record.reconciler()), (Some(&*record.derived_key("pay")), Some("r")));
            Ok(applied("found"))
        }));
        let app = App::with(&layer, async |_, request: Request| {
            let attempt = request.extensions().get::<Attempt>().unwrap().clone();
            attempt.save_note(attempt.derived_key("pay")).await.unwrap();
            StatusCode::GATEWAY_TIMEOUT
        });
        assert_eq!(app.gist(keyed("k").at("/v1/charges?q=1")).await, "504 ran");
        assert_eq!(app.gist(keyed("k")).await, "409 KEY_REUSED");
        let retry = app.send(keyed("k").at("/v1/charges?q=1")).await;
        assert_eq!((retry.gist().as_str(), &retry.body[..]), ("200 replay", &b"found"[..]));
        assert_eq!((retry.header("set-cookie"), state(&layer, "k").await), (None, State::Committed));
    }

    async fn racing_retries_of_an_attempt_that_was_not_applied_run_once(store) {
        let layer = layer(store).wait(PATIENCE).reconciler("r", Duration::ZERO, always(Resolution::NotApplied).0);
        leave_unknown(&layer, "k").await;
        let app = App::new(&layer);
        let answers = join_all((0..16).map(|_| app.send(keyed("k")))).await;
        assert!(answers.iter().all(|answer| answer.status == 201));
        assert_eq!(app.runs(), 1);
    }

    async fn a_stale_reconciler_cannot_reopen_a_completed_record(store) {
        let gate = Gate::new();
        let held = gate.clone();
        let slow = layer(store.clone()).reconciler("r", Duration::ZERO, for_everything(move |_: Record| {
            let passed = held.pass();
            async {
                passed.await;
                Ok(Resolution::NotApplied)
            }
        }));
        leave_unknown(&slow, "k").await;
        let app = App::new(&slow);
        let stale = tokio::spawn(join_all([app.send(keyed("k")), app.send(keyed("k"))]));
        gate.reached_by(2).await;
        let quick = layer(store).reconciler("r", Duration::ZERO, always(applied("found")).0);
        assert_eq!(App::new(&quick).gist(keyed("k")).await, "200 replay");
        gate.open();
        assert!(stale.await.unwrap().iter().all(|answer| answer.body == "found"));
        assert_eq!(app.runs(), 0);
    }

    async fn sweeps_on_every_replica_settle_their_own_records_and_no_others(store) {
        let mine = layer(store.clone()).reconciler("mine", Duration::ZERO, always(applied("found")).0);
        let theirs = mine.clone().reconciler("theirs", Duration::ZERO, always(applied("wrong")).0);
        let (nobodys, elsewhere) = (layer(store.clone()), mine.clone().namespace("elsewhere"));
        let garbage = Write::unsettled("garbage".into(), Version::from_bits(1));
        let _applied = store.insert(&RecordId::new("", "acme", "0").unwrap(), &garbage).await.unwrap();
        for (layer, key) in [(&mine, "a"), (&theirs, "b"), (&nobodys, "c"), (&elsewhere, "d"), (&mine, "e")] {
            leave_unknown(layer, key).await;
        }
        let sweeps = [0; 3].map(|_| tokio::spawn(mine.engine().sweep(millis(20))));
        for key in ["a", "e"] {
            eventually("the sweep", async || (state(&mine, key).await == State::Committed).then_some(())).await;
        }
        sweeps.iter().for_each(tokio::task::JoinHandle::abort);
        for (layer, key) in [(&theirs, "b"), (&nobodys, "c"), (&elsewhere, "d")] {
            assert_eq!(state(layer, key).await, State::Unconfirmed);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_charge_that_lands_after_the_handler_timed_out_is_not_repeated() {
    let charges = Arc::new(AtomicUsize::new(0));
    let seen = charges.clone();
    let layer = layer(MemoryStore::new()).run_timeout(secs(5)).reconciler(
        "r",
        secs(20),
        for_everything(move |_: Record| {
            std::future::ready(Ok(if seen.load(SeqCst) > 0 {
                applied("charged")
            } else {
                Resolution::NotApplied
            }))
        }),
    );
    let provider = charges.clone();
    let app = App::with(&layer, move |run, _| {
        let provider = provider.clone();
        let call = tokio::spawn(async move {
            sleep(secs(15)).await;
            provider.fetch_add(1, SeqCst);
        });
        async move { call.await.map(|()| created(run)).unwrap() }
    });
    tokio::spawn(layer.engine().sweep(secs(1)));
    for retry_after in ["20", "16", "12"] {
        let answer = app.send(keyed("k")).await;
        assert_eq!(
            (answer.code(), answer.header("retry-after")),
            (Some("RECONCILE_REQUIRED"), Some(retry_after))
        );
        assert!(answer.message().contains("Retry with the same key"));
        sleep(secs(4)).await;
    }
    assert_eq!(app.send(keyed("k")).await.body, "charged");
    sleep(secs(100)).await;
    assert_eq!(charges.load(SeqCst), 1);
}

#[tokio::test(start_paused = true)]
async fn the_quiet_period_runs_from_the_lapse_and_ends_before_the_reconciler_looks() {
    let store = MemoryStore::new();
    let link = Faulty::new(store.clone());
    let (owner, gate) = App::gated(&layer(link.clone()));
    let _dead = tokio::spawn(owner.send(keyed("k")));
    gate.reached_by(1).await;
    link.always(Fault::Refuse);

    // The record names no reconciler, as after the deploy that first installs one.
    let slow = tower_idempotency::reconciler_fn(async |_: Record| {
        sleep(secs(10)).await;
        std::io::Result::Ok(Resolution::NotApplied)
    });
    let app =
        App::new(&layer(store).reconciler("r", secs(60), slow.everything().adopt_older_records()));
    sleep(secs(30 + 55)).await;
    assert_eq!(app.gist(keyed("k")).await, "500 RECONCILE_REQUIRED");
    assert_eq!(app.gist(keyed("k")).await, "201 ran");
}

#[tokio::test(start_paused = true)]
async fn a_reconciler_that_fails_in_any_way_leaves_the_record_unknown() {
    let logs = Logs::capture();
    let layer = layer(MemoryStore::new()).reconciler(
        "r",
        Duration::ZERO,
        for_everything(async |record: Record| match record.key() {
            "no idea" => Ok(Resolution::StillUnknown),
            "provider is down" => Err(BoxError::from("provider is down")),
            "needs an HTTP response" => Ok(Resolution::Applied(Reply::value(&1)?)),
            "timed out" => std::future::pending().await,
            _ => panic!("as it was asked to"),
        }),
    );
    let app = App::new(&layer);
    for key in ["no idea", "provider is down", "needs an HTTP response", "timed out", "panicked"] {
        leave_unknown(&layer, key).await;
        let answer = app.send(keyed(key)).await;
        assert_eq!(
            (answer.gist().as_str(), answer.header("retry-after")),
            ("500 RECONCILE_REQUIRED", Some("1"))
        );
        assert_eq!(state(&layer, key).await, State::Unconfirmed);
    }
    let failures = logs.lines_with(&["ERROR", "the reconciler failed"]);
    let causes = failures.iter().map(|line| line.split_once("cause=").unwrap().1);
    let expected = ["provider is down", "needs an HTTP response", "timed out", "panicked"];
    assert!(
        failures.len() == 4
            && causes.zip(expected).all(|(cause, expected)| cause.contains(expected))
    );
}

#[tokio::test]
async fn a_retry_does_not_ask_another_records_reconciler() {
    let store = MemoryStore::new();
    leave_unknown(
        &layer(store.clone()).reconciler("old", Duration::ZERO, always(applied("")).0),
        "k",
    )
    .await;
    let (reconciler, asked) = always(Resolution::NotApplied);
    let answer = App::new(&layer(store).reconciler("new", Duration::ZERO, reconciler))
        .send(keyed("k"))
        .await;
    assert_eq!(
        (answer.code(), answer.header("retry-after"), asked()),
        (Some("RECONCILE_REQUIRED"), None, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn attempts_that_were_not_applied_count_towards_the_failure_limit() {
    let layer = layer(MemoryStore::new()).failure_limit(2, secs(9));
    let layer = layer.reconciler("r", Duration::ZERO, always(Resolution::NotApplied).0);
    let app = App::with(&layer, async |_, _| StatusCode::BAD_GATEWAY.into_response());
    assert_eq!([app.gist(keyed("k")).await, app.gist(keyed("k")).await], ["502 ran"; 2]);
    let braked = app.send(keyed("k")).await;
    assert_eq!(
        (braked.gist().as_str(), braked.header("retry-after")),
        ("429 LIMIT_REACHED", Some("9"))
    );
}

#[tokio::test(start_paused = true)]
async fn a_resolution_that_cannot_be_written_runs_nothing() {
    let link = Faulty::new(MemoryStore::new());
    let layer =
        layer(link.clone()).reconciler("r", Duration::ZERO, always(Resolution::NotApplied).0);
    leave_unknown(&layer, "k").await;
    link.next(Call::Settle, Fault::Refuse);
    let app = App::new(&layer);
    assert_eq!(
        [app.gist(keyed("k")).await, app.gist(keyed("k")).await],
        ["503 STORE_UNAVAILABLE", "201 ran"]
    );
}

#[tokio::test(start_paused = true)]
async fn the_sweep_waits_out_the_quiet_period_and_then_backs_off() {
    let (reconciler, asked) = always(Resolution::StillUnknown);
    let layer = layer(MemoryStore::new()).reconciler("r", secs(10), reconciler);
    leave_unknown(&layer, "k").await;
    let (running, _gate) = App::gated(&layer);
    let _live = tokio::spawn(running.send(keyed("live")));
    tokio::spawn(layer.engine().sweep(secs(1)));
    sleep(millis(9500)).await;
    assert_eq!(asked(), 0);
    // At 10, 11, 13, 17, 25, 41, 73 and 137 s, and from then on every 64 s.
    sleep(secs(130)).await;
    assert_eq!(asked(), 8);
    sleep(secs(64 * 4)).await;
    assert_eq!(asked(), 12);
}

#[tokio::test(start_paused = true)]
async fn the_sweep_leaves_a_live_claim_alone_even_without_a_quiet_period() {
    let (reconciler, asked) = always(Resolution::NotApplied);
    let layer = layer(MemoryStore::new()).reconciler("r", Duration::ZERO, reconciler);
    let (app, gate) = App::gated(&layer);
    let _live = tokio::spawn(app.send(keyed("k")));
    gate.reached_by(1).await;
    tokio::spawn(layer.engine().sweep(secs(1)));
    sleep(secs(100)).await;
    assert_eq!((asked(), state(&layer, "k").await), (0, State::InFlight));
}

#[tokio::test(start_paused = true)]
async fn the_sweep_logs_an_unreadable_record_less_and_less_often() {
    let (logs, layer) = (Logs::capture(), layer(MemoryStore::new()));
    let garbage = Write::unsettled("garbage".into(), Version::from_bits(1));
    let id = RecordId::new("", "acme", "bad").unwrap();
    let _applied = layer.store().insert(&id, &garbage).await.unwrap();
    tokio::spawn(layer.engine().sweep(secs(1)));
    // At 0, 1, 3, 7, 15, 31 and 63 s.
    sleep(secs(100)).await;
    assert_eq!(logs.lines_with(&["ERROR", "bad"]).len(), 7);
}

#[tokio::test(start_paused = true)]
async fn the_sweep_is_bounded_reaches_every_page_and_rides_out_an_outage() {
    let (running, most) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let (link, peak) = (Faulty::new(MemoryStore::new()), most.clone());
    let layer = layer(link.clone()).reconciler(
        "r",
        Duration::ZERO,
        for_everything(move |_: Record| {
            let running = running.clone();
            peak.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
            async move {
                sleep(millis(10)).await;
                running.fetch_sub(1, SeqCst);
                Ok(Resolution::NotApplied)
            }
        }),
    );
    for key in 0..600 {
        leave_unknown(&layer, &key.to_string()).await;
    }
    link.calls();
    link.always(Fault::Refuse);
    tokio::spawn(layer.engine().sweep(secs(1)));
    sleep(secs(60)).await;
    assert_eq!(link.calls().len(), 6);
    link.always(None);
    sleep(secs(5)).await;
    for key in 0..600 {
        assert_eq!(state(&layer, &key.to_string()).await, State::Failed);
    }
    assert_eq!(most.load(SeqCst), 4);
}

#[tokio::test(start_paused = true)]
async fn a_bound_reconciler_frees_only_its_own_endpoints_and_jobs() {
    use tower_idempotency::{job::Job, reconciler_fn};

    // The closure borrows what it has captured, as one with a pool does.
    let provider = std::sync::Arc::new(Vec::<String>::new());
    let charges = reconciler_fn(async move |record: Record| {
        assert!(!provider.contains(&record.derived_key("charge")));
        std::io::Result::Ok(Resolution::NotApplied)
    });
    let charges =
        charges.endpoint("post /v1/charges").endpoint("POST /orders/{id}/pay").job("charge");
    let layer = layer(MemoryStore::new()).reconciler("charges", Duration::ZERO, charges);
    let _sweep = tokio::spawn(layer.engine().sweep(secs(1)));
    let app = App::with(&layer, async |_, _| http::StatusCode::BAD_GATEWAY);
    for (path, retry) in [
        ("/v1/charges", "502 ran"),
        ("/orders/7/pay", "502 ran"),
        ("/v1/refunds", "500 RECONCILE_REQUIRED"),
        ("/v1/charges/7", "500 RECONCILE_REQUIRED"),
        ("/orders//pay", "500 RECONCILE_REQUIRED"),
    ] {
        app.send(keyed(path).at(path)).await;
        sleep(secs(5)).await;
        assert_eq!(app.gist(keyed(path).at(path)).await, retry, "{path}");
    }
    for (name, runs_again) in [("charge", true), ("refund", false)] {
        let run = || {
            layer.engine().run(Job::bytes("acme", name, "").name(name), async |_| Err::<(), _>(()))
        };
        run().await.unwrap_err();
        let retry = run().await.unwrap_err();
        assert_eq!(
            matches!(retry, tower_idempotency::job::JobError::Failed { .. }),
            runs_again,
            "{name}"
        );
    }
}

#[tokio::test]
async fn a_stable_key_is_the_same_for_other_content_and_for_the_reconciler() {
    let layer = layer(MemoryStore::new());
    let app = App::with(&layer, async |run, request: axum::extract::Request| {
        let attempt = request.extensions().get::<tower_idempotency::Attempt>().unwrap();
        let status = http::StatusCode::from_u16(if run == 1 { 422 } else { 201 }).unwrap();
        (status, attempt.stable_key("charge"))
    });
    let keys = [app.send(keyed("k")).await.body, app.send(keyed("k").carrying("other")).await.body];
    let record = layer.engine().operator().record("acme", "k").await.unwrap().unwrap();
    assert_eq!(keys, ["99aa2c90-dd35-8bde-af4c-3a9f609742a1"; 2]);
    assert_eq!(record.stable_key("charge"), keys[0]);
}
