//! Failures stay local, and late owners are heard and do no harm.

use std::sync::atomic::Ordering::SeqCst;

use futures_util::future::join_all;

use super::*;

#[tokio::test(start_paused = true)]
async fn six_locked_rows_hurt_only_their_own_keys() {
    let store = Tapped::new(MemoryStore::new());
    let layer = layer(store.clone());
    let (app, gate) = App::gated(&layer);
    let locked = |n| app.send(keyed(&format!("locked {n}")));
    let first = tokio::spawn(join_all((0..6).map(locked)));
    gate.reached_by(6).await;
    store.has_locks.store(true, SeqCst);
    gate.open();
    first.await.unwrap();
    for round in 0..11 {
        sleep(secs(7)).await;
        let retries = tokio::spawn(join_all((0..6).map(locked)));
        sleep(millis(300)).await;
        let others = (0..8).map(|n| app.gist(keyed(&format!("{round} {n}"))));
        assert_eq!(join_all(others).await, ["201 ran"; 8]);
        retries.await.unwrap();
    }
    store.has_locks.store(false, SeqCst);
    layer.drain().await;
    assert_eq!(locked(0).await.gist(), "201 replay");
}

#[cfg(feature = "postgres")]
#[tokio::test]
async fn six_rows_that_another_session_has_locked_hurt_only_their_own_keys() {
    let store = crate::servers::postgres_store().await;
    let layer = layer(store.clone()).store_timeout(secs(2));
    let (app, gate) = App::gated(&layer);
    let first = tokio::spawn(join_all((0..6).map(|n| app.send(keyed(&format!("locked {n}"))))));
    gate.reached_by(6).await;
    let mut session = store.pool().begin().await.unwrap();
    let lock = sqlx::raw_sql("SELECT 1 FROM idempotency_records FOR UPDATE");
    lock.execute(&mut *session).await.unwrap();
    gate.open();
    first.await.unwrap();
    for round in 0..11 {
        sleep(millis(200)).await;
        assert_eq!(app.gist(keyed(&round.to_string())).await, "201 ran");
    }
    session.rollback().await.unwrap();
    layer.drain().await;
    assert_eq!(app.gist(keyed("locked 0")).await, "201 replay");
}

#[tokio::test(start_paused = true)]
async fn an_outcome_that_the_store_refuses_is_recorded_without_its_body() {
    let mut store = Tapped::new(MemoryStore::new());
    store.max_size = 1000;
    let layer = layer(store);
    let app = App::with(&layer, async |_, _| "x".repeat(2000));
    assert_eq!(app.send(keyed("k")).await.body.len(), 2000);
    layer.drain_within(secs(1)).await.unwrap();
    let retry = app.send(keyed("k")).await;
    assert_eq!((retry.code(), app.runs()), (Some("RESPONSE_NOT_STORED"), 1));
    assert_eq!(retry.json()["error"]["details"]["original_status"], 200);
}

/// An owner that is cut off, whose record an operator has settled.
async fn overtaken(
    resolution: Resolution,
) -> (IdempotencyLayer<Faulty>, IdempotencyLayer<MemoryStore>) {
    let store = MemoryStore::new();
    let (owner, other) = (layer(Faulty::new(store.clone())), layer(store));
    cut_off(&owner, owner.store()).await;
    sleep(secs(40)).await;
    let version = record(&other, "acme", "k").await.version();
    other.engine().operator().resolve("acme", "k", version, resolution).await.unwrap();
    (owner, other)
}

#[tokio::test(start_paused = true)]
async fn a_late_outcome_that_finds_its_record_taken_is_an_error() {
    let logs = Logs::capture();
    let (owner, _) = overtaken(Resolution::NotApplied).await;
    owner.store().always(None);
    owner.drain().await;
    assert_eq!(logs.lines_with(&["ERROR", "not recorded", "committed"]).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_record_that_is_settled_and_then_removed_stays_so_when_its_owner_returns() {
    for (resolution, is_forgotten) in
        [(applied(), false), (applied(), true), (Resolution::NotApplied, false)]
    {
        let (owner, other) = overtaken(resolution).await;
        App::new(&other).send(keyed("k")).await;
        let operator = other.engine().operator();
        if is_forgotten {
            operator
                .forget("acme", "k", record(&other, "acme", "k").await.version())
                .await
                .unwrap();
        } else {
            operator.erase_scope("acme").await.unwrap();
        }
        sleep(secs(3600)).await;
        owner.store().always(None);
        owner.drain().await;
        assert!(operator.record("acme", "k").await.unwrap().is_none());
    }
}

#[tokio::test(start_paused = true)]
async fn an_owner_that_never_heard_its_outcome_land_does_not_put_an_erased_response_back() {
    let store = MemoryStore::new();
    let (owner, other) = (layer(Faulty::new(store.clone())), layer(store));
    owner.store().next(Call::Settle, Fault::LoseReply);
    cut_off(&owner, owner.store()).await;
    other.engine().operator().erase_scope("acme").await.unwrap();
    owner.store().always(None);
    owner.drain().await;
    assert_eq!(App::new(&other).send(keyed("k")).await.code(), Some("RESPONSE_NOT_STORED"));
}
