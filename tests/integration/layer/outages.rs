//! A store's bad day ends when the store is back.

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use tower_idempotency::{MemoryStore, Store, store::RecordId};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn outcomes_and_withdrawals_wait_for_as_long_as_the_store_is_away() {
    for fault in [Fault::Refuse, Fault::Hang] {
        let link = Faulty::new(MemoryStore::new());
        let layer = layer(link.clone());
        let (app, gate) = App::gated(&layer);
        let answers: Vec<_> =
            (0..50).map(|n| tokio::spawn(app.send(keyed(&n.to_string())))).collect();
        gate.reached_by(50).await;
        link.next(Call::Insert, Fault::LoseReply);
        link.always(fault);
        assert_eq!(app.gist(keyed("never ran")).await, "503 STORE_UNAVAILABLE");
        gate.open();
        assert!(
            join_all(answers).await.iter().all(|answer| answer.as_ref().unwrap().status == 201)
        );

        sleep(secs(3600)).await;
        link.always(None);
        // A call that hangs here never returns, so the probe under way has to time out first.
        timeout(secs(7), layer.drain()).await.unwrap();
        assert_eq!(app.gist(keyed("never ran")).await, "201 ran");
        for n in 0..50 {
            assert_eq!(app.gist(keyed(&n.to_string())).await, "201 replay");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn while_the_store_is_down_new_keys_cost_few_calls_no_wait_and_few_log_lines() {
    let (logs, link) = (Logs::capture(), Faulty::new(MemoryStore::new()));
    let layer = layer(link.clone());
    let app = App::new(&layer);
    link.always(Fault::Hang);
    join_all((0..20).map(|n| app.send(keyed(&format!("early {n}"))))).await;
    sleep(secs(6)).await;
    link.calls();

    let mut waits = Vec::new();
    for n in 0..500 {
        let (sent, answer) = (Instant::now(), app.send(keyed(&n.to_string())));
        waits.push(tokio::spawn(async move {
            assert_eq!(answer.await.gist(), "503 STORE_UNAVAILABLE");
            sent.elapsed()
        }));
        sleep(millis(101)).await;
    }
    // In each store timeout, one new key probes the store and is withdrawn, and one write is retried.
    assert_eq!((link.calls().len(), layer.engine().operations()), (30, 20 + 10));
    let waits: Vec<_> = join_all(waits).await.into_iter().map(Result::unwrap).collect();
    let longer_than = |limit| waits.iter().filter(|&&wait| wait > limit).count();
    assert_eq!((longer_than(millis(250)), longer_than(secs(0))), (10, 30));
    assert!(logs.lines_with(&["ERROR"]).len() <= 16, "{:#?}", logs.lines_with(&["ERROR"]));
}

#[tokio::test(start_paused = true)]
async fn a_drain_with_a_deadline_reports_what_it_could_not_write() {
    let (logs, link) = (Logs::capture(), Faulty::new(MemoryStore::new()));
    let layer = layer(link.clone());
    let ((ending, gate), (running, held)) = (App::gated(&layer), App::gated(&layer));
    let (first, _second) =
        (tokio::spawn(ending.send(keyed("k"))), tokio::spawn(running.send(keyed("j"))));
    tokio::join!(gate.reached_by(1), held.reached_by(1));
    link.always(Fault::Refuse);
    gate.open();
    first.await.unwrap();

    let left = layer.drain_within(secs(3)).await.unwrap_err();
    assert_eq!(
        (left.operations(), left.unwritten()),
        (2, &[RecordId::new("", "acme", "k").unwrap()][..])
    );
    assert_eq!(logs.lines_with(&["ERROR", "not written", "committed"]).len(), 1);
    link.always(None);
    held.open();
    layer.drain_within(secs(3)).await.unwrap();
}

#[tokio::test]
async fn a_record_that_vanishes_under_its_owner_is_an_error_in_the_log() {
    let (logs, store) = (Logs::capture(), MemoryStore::new());
    let (app, gate) = App::gated(&layer(store.clone()));
    let first = tokio::spawn(app.send(keyed("k")));
    gate.reached_by(1).await;
    let id = RecordId::new("", "acme", "k").unwrap();
    let _removed =
        store.remove(&id, store.read(&id).await.unwrap().unwrap().version()).await.unwrap();
    gate.open();
    first.await.unwrap();
    assert_eq!(logs.lines_with(&["ERROR", "lost a record"]).len(), 1);
}

#[tokio::test]
async fn retries_that_arrive_together_share_one_call() {
    let link = Faulty::new(MemoryStore::new());
    let app = App::new(&layer(link.clone()));
    app.send(keyed("k")).await;
    link.calls();
    let retries =
        (0..100).map(|n| app.gist(if n == 50 { keyed("k").carrying("other") } else { keyed("k") }));
    let mut gists = join_all(retries).await;
    assert_eq!(gists.remove(50), "409 KEY_REUSED");
    assert!(gists.iter().all(|gist| gist == "201 replay"));
    assert_eq!(link.calls(), [Call::Insert]);
}
