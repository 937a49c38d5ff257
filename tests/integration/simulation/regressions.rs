//! Faults that the simulation found, each as its shortest story.

use tokio::time::sleep;
use tower_idempotency::{
    Attempt, Code, Effect, Engine, MemoryStore, Store,
    job::{Completed, Job, JobError},
    store::{RecordId, Version},
};

use crate::support::{Call, Fault, Faulty, secs};

#[tokio::test(start_paused = true)]
async fn a_withdrawn_claim_stays_out_when_an_earlier_tombstone_expires() {
    let store = Faulty::new(MemoryStore::new());
    let engine = Engine::new(store.clone());
    run(&engine, Effect::Refused).await.unwrap_err();

    // The refusal's tombstone has a second to live when this claim fails and is withdrawn.
    sleep(secs(59)).await;
    store.next(Call::Insert, Fault::Delay);
    let failed = run(&engine, Effect::Committed).await;
    assert!(matches!(failed, Err(JobError::Rejected(r)) if r.code() == Code::StoreUnavailable));
    sleep(secs(2)).await;
    assert_eq!(store.deliver_late_writes().await.len(), 1);

    assert!(!run(&engine, Effect::Committed).await.unwrap().is_replay());
}

#[tokio::test(start_paused = true)]
async fn a_retried_tombstone_that_was_replaced_comes_back_under_a_new_version() {
    let (memory, link, engine, first) = withdrawal_that_landed_unseen().await;
    run(&Engine::new(memory.clone()), Effect::Refused).await.unwrap_err();
    sleep(secs(6)).await;
    let second = version(&memory).await;

    link.always(None);
    engine.drain().await;
    assert!(![first, second].contains(&version(&memory).await));
}

#[tokio::test(start_paused = true)]
async fn a_retried_tombstone_that_is_gone_comes_back_under_a_new_version() {
    let (memory, link, engine, first) = withdrawal_that_landed_unseen().await;
    let _removed = memory.remove(&id(), first).await.unwrap();

    link.always(None);
    engine.drain().await;
    assert_ne!(version(&memory).await, first);
}

/// Leaves an engine cut off from its store, retrying a tombstone of the given version.
async fn withdrawal_that_landed_unseen() -> (MemoryStore, Faulty, Engine, Version) {
    let memory = MemoryStore::new();
    let link = Faulty::new(memory.clone());
    let engine = Engine::new(link.clone());
    link.next(Call::Insert, Fault::LoseReply);
    link.next(Call::Insert, Fault::Repeat);
    link.next(Call::Settle, Fault::LoseReply);
    link.always(Fault::Refuse);
    run(&engine, Effect::Committed).await.unwrap_err();
    assert!(link.has_struck());
    let tombstone = version(&memory).await;
    (memory, link, engine, tombstone)
}

async fn run(engine: &Engine, effect: Effect) -> Result<Completed<()>, JobError<()>> {
    let work = move |attempt: Attempt| async move {
        attempt.mark(effect);
        if effect == Effect::Committed { Ok(()) } else { Err(()) }
    };
    engine.run(Job::bytes("acme", "k", "pay").name("pay"), work).await
}

fn id() -> RecordId {
    RecordId::new("", "acme", "k").unwrap()
}

async fn version(store: &MemoryStore) -> Version {
    store.read(&id()).await.unwrap().expect("a tombstone").version()
}
