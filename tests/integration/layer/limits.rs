//! The bound on operations, and settings that make no sense.

use std::{panic::catch_unwind, time::Duration};

use tower_idempotency::{IdempotencyLayer, KeySource, MemoryStore, Record, Resolution, Scope};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn detached_and_waiting_work_is_bounded_while_replays_go_on() {
    let layer = layer(Faulty::new(MemoryStore::new())).max_operations(2).wait(secs(60));
    App::new(&layer).send(keyed("done")).await;
    let (app, gate) = App::gated(&layer);
    let gone = tokio::time::timeout(secs(1), app.send(keyed("slow"))).await;
    assert!(gone.is_err());
    let waiting = tokio::spawn(app.send(keyed("slow")));
    tokio::time::sleep(secs(1)).await;

    for key in ["new", "slow"] {
        let answer = app.send(keyed(key)).await;
        assert_eq!(
            (answer.gist().as_str(), answer.header("retry-after")),
            ("503 OVERLOADED", Some("1"))
        );
    }
    assert_eq!(app.gist(keyed("done")).await, "201 replay");
    gate.open();
    assert_eq!(waiting.await.unwrap().gist(), "201 replay");
    assert_eq!(app.gist(keyed("new")).await, "201 ran");
}

#[test]
fn a_setting_that_makes_no_sense_is_refused_when_it_is_set() {
    type Layer = IdempotencyLayer<MemoryStore>;
    type Setter = fn(Layer) -> Layer;
    const ZERO: Duration = Duration::ZERO;
    let settings: [(&str, Setter); 20] = [
        ("lease", |l| l.lease(ZERO)),
        ("retention", |l| l.retention(ZERO)),
        ("failure limit", |l| l.failure_limit(0, secs(1))),
        ("cool-down", |l| l.failure_limit(1, ZERO)),
        ("budget", |l| l.budget(0, secs(1))),
        ("window", |l| l.budget(1, ZERO)),
        ("run timeout", |l| l.run_timeout(ZERO)),
        ("store timeout", |l| l.store_timeout(ZERO)),
        ("read timeout", |l| l.read_timeout(ZERO)),
        ("reconciler timeout", |l| l.reconciler_timeout(ZERO)),
        ("operations", |l| l.max_operations(0)),
        ("size", |l| l.max_body_size(0)),
        ("depth", |l| l.max_depth(0)),
        ("namespace is empty", |l| l.namespace("")),
        ("control character", |l| l.namespace("a\u{1f}b")),
        ("name", |l| {
            l.reconciler(" ", ZERO, for_everything(async |_: Record| Ok(Resolution::StillUnknown)))
        }),
        ("header name", |l| l.key_source(KeySource::header("two words"))),
        ("header name", |_| IdempotencyLayer::new(MemoryStore::new(), Scope::header(""))),
        ("/package.Service/Method", |l| l.client_stream("Echo")),
        ("size", |_| layer(MemoryStore::with_max_bytes(0))),
    ];
    for (cause, set) in settings {
        let panic = catch_unwind(|| set(layer(MemoryStore::new()))).expect_err(cause);
        let message =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        assert!(message.unwrap().contains(cause), "{cause}: {message:?}");
    }
}

#[tokio::test]
async fn the_longest_times_overflow_no_clock() {
    const MAX: Duration = Duration::MAX;
    let layer = layer(MemoryStore::new())
        .lease(MAX)
        .wait(MAX)
        .run_timeout(MAX)
        .store_timeout(MAX)
        .read_timeout(MAX)
        .budget(1, MAX)
        .failure_limit(1, MAX)
        .reconciler("r", MAX, for_everything(async |_: Record| Ok(Resolution::NotApplied)))
        .reconciler_timeout(MAX);
    let sweep = tokio::spawn(layer.engine().sweep(MAX));
    let app = App::with(&layer, async |_, _| {
        tokio::time::sleep(millis(5)).await;
        http::StatusCode::BAD_GATEWAY
    });
    let (first, duplicate) = tokio::join!(app.gist(keyed("k")), app.gist(keyed("k")));
    assert_eq!([first, duplicate], ["502 ran", "500 RECONCILE_REQUIRED"]);
    assert_eq!(app.gist(keyed("j")).await, "429 LIMIT_REACHED");
    assert!(!sweep.is_finished(), "the sweep panicked");
}
