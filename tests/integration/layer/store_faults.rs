//! Stores that are down, slow or full, lose replies, or hold what cannot be read.

use axum::extract::Request;
use tokio::time::timeout;
use tower_idempotency::{
    Attempt, Effect, IdempotencyLayer, MemoryStore, NoteError, Scope, Store,
    operator::State,
    store::{RecordId, Version, Write, Written},
};

use crate::support::*;

on_every_store! {
    async fn a_claim_whose_reply_is_lost_runs_nothing_and_is_soon_freed(store) {
        let link = Faulty::new(store);
        let layer = layer(link.clone()).lease(secs(600));
        let app = App::new(&layer);
        link.next(Call::Insert, Fault::LoseReply);
        let answer = app.send(keyed("k")).await;
        assert_eq!((answer.gist().as_str(), answer.header("retry-after")), ("503 STORE_UNAVAILABLE", Some("1")));
        layer.drain().await;
        assert_eq!((app.gist(keyed("k").carrying("corrected")).await.as_str(), app.runs()), ("201 ran", 1));
    }

    async fn a_claim_that_lands_after_its_release_changes_nothing(store) {
        let link = Faulty::new(store);
        let layer = layer(link.clone());
        let app = App::new(&layer);
        link.next(Call::Insert, Fault::Delay);
        assert_eq!(app.gist(keyed("k")).await, "503 STORE_UNAVAILABLE");
        layer.drain().await;
        assert!(matches!(link.deliver_late_writes().await[..], [Written::Mismatch(Some(_))]));
        assert_eq!(app.gist(keyed("k")).await, "201 ran");
    }

    async fn writes_that_a_driver_sends_twice_count_once(store) {
        let link = Faulty::new(store);
        let app = App::new(&layer(link.clone()));
        link.always(Fault::Repeat);
        assert_eq!([app.gist(keyed("k")).await, app.gist(keyed("k")).await], ["201 ran", "201 replay"]);
    }

    async fn an_owner_recognises_its_own_write_whose_reply_was_lost(store) {
        let link = Faulty::new(store);
        let app = App::with(&layer(link.clone()), async |run, request: Request| {
            let attempt = request.extensions().get::<Attempt>().unwrap().clone();
            assert!(matches!(attempt.save_note("begun").await, Err(NoteError::Store(_))));
            created(run)
        });
        link.next(Call::Renew, Fault::LoseReply);
        assert_eq!([app.gist(keyed("k")).await, app.gist(keyed("k")).await], ["201 ran", "201 replay"]);
    }

    async fn a_final_write_that_fails_is_retried_behind_the_real_response(store) {
        let link = Faulty::new(store);
        let layer = layer(link.clone());
        let app = App::new(&layer);
        for (key, fault) in [("a", Fault::Refuse), ("b", Fault::LoseReply), ("c", Fault::Delay)] {
            link.next(Call::Settle, fault);
            link.next(Call::Settle, Fault::Refuse);
            assert_eq!(app.gist(keyed(key)).await, "201 ran");
            layer.drain().await;
            link.deliver_late_writes().await;
            assert_eq!((app.gist(keyed(key)).await.as_str(), link.has_struck()), ("201 replay", true));
        }
    }

    async fn an_unreadable_record_fails_closed(store) {
        let (logs, app) = (Logs::capture(), App::new(&layer(store.clone())));
        let id = RecordId::new("", "acme", "k").unwrap();
        let from_the_future = Write::settled(vec![2, 8, 6].into(), Version::from_bits(1), None);
        let _applied = store.insert(&id, &from_the_future).await.unwrap();
        assert_eq!((app.gist(keyed("k")).await.as_str(), app.runs()), ("503 STORE_UNAVAILABLE", 0));
        assert_eq!(logs.lines_with(&["ERROR", "unreadable", "format version"]).len(), 1);
    }

    async fn an_owner_puts_back_a_record_that_the_store_has_lost(store) {
        let (app, gate) = App::gated(&layer(store.clone()).lease(secs(600)));
        let first = tokio::spawn(app.send(keyed("k")));
        gate.reached_by(1).await;
        let id = RecordId::new("", "acme", "k").unwrap();
        let _applied = store.remove(&id, store.read(&id).await.unwrap().unwrap().version()).await.unwrap();
        gate.open();
        assert_eq!([first.await.unwrap().gist(), app.gist(keyed("k")).await], ["201 ran", "201 replay"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_that_is_down_or_slow_gives_503_within_its_timeout_and_then_recovers() {
    for (fault, cause) in [(Fault::Refuse, "an injected fault"), (Fault::Hang, "within 5s")] {
        let (logs, link) = (Logs::capture(), Faulty::new(MemoryStore::new()));
        let app = App::new(&layer(link.clone()));
        link.always(fault);
        let answer = timeout(millis(5010), app.send(keyed("k"))).await.unwrap();
        assert_eq!((answer.gist().as_str(), app.runs()), ("503 STORE_UNAVAILABLE", 0));
        assert!(answer.message().contains("is unavailable") && !answer.message().contains(cause));
        assert!(!logs.lines_with(&["ERROR", cause]).is_empty());
        link.always(None);
        assert_eq!(app.gist(keyed("k")).await, "201 ran");
    }
}

#[tokio::test]
async fn a_request_that_loses_race_after_race_is_braked() {
    for (losses, gist) in [(15, "201 ran"), (16, "429 IN_FLIGHT")] {
        let link = Faulty::new(MemoryStore::new());
        (0..losses).for_each(|_| link.next(Call::Insert, Fault::Beaten));
        assert_eq!(App::new(&layer(link.clone())).gist(keyed("k")).await, gist);
        assert!(link.has_struck());
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_claim_on_a_failed_key_leaves_it_as_it_was() {
    let link = Faulty::new(MemoryStore::new());
    let layer = layer(link.clone());
    let app = App::with(&layer, async |_, _| axum::Extension(Effect::None));
    app.send(keyed("k")).await;
    link.next(Call::Renew, Fault::LoseReply);
    link.next(Call::Settle, Fault::Refuse);
    assert_eq!(app.gist(keyed("k")).await, "503 STORE_UNAVAILABLE");
    layer.drain().await;
    let record = layer.engine().operator().record("acme", "k").await.unwrap().unwrap();
    assert_eq!((record.state(), record.attempts(), record.failures()), (State::Failed, 1, 1));
}

#[tokio::test]
async fn a_full_memory_store_refuses_new_keys_and_evicts_nothing() {
    let logs = Logs::capture();
    let layer = IdempotencyLayer::new(MemoryStore::with_max_bytes(1200), Scope::single_tenant());
    let ((held, gate), app) = (App::gated(&layer), App::new(&layer));
    let first = tokio::spawn(held.send(keyed("held")));
    gate.reached_by(1).await;

    let mut answers = Vec::new();
    for key in 0..50 {
        answers.push(app.send(keyed(&key.to_string())).await);
    }
    assert_eq!(app.runs(), 3);
    assert!(answers[3..].iter().all(|a| a.status == 503 && a.message().contains("store is full")));
    assert_eq!(logs.lines_with(&["WARN", "80% full"]).len(), 1);
    assert_eq!(layer.engine().operations(), 1);

    assert_eq!(app.gist(keyed("held")).await, "429 IN_FLIGHT");
    gate.open();
    assert_eq!(first.await.unwrap().gist(), "201 ran");
    assert_eq!([app.gist(keyed("held")).await, app.gist(keyed("0")).await], ["201 replay"; 2]);
}
