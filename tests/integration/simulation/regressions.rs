//! Faults that the simulation found, each as its shortest story.

use tokio::time::sleep;
use tower_idempotency::{
    Code, Effect, Engine, MemoryStore,
    job::{Job, JobError},
};

use crate::support::{Call, Fault, Faulty, secs};

#[tokio::test(start_paused = true)]
async fn a_withdrawn_claim_stays_out_when_an_earlier_tombstone_expires() {
    let store = Faulty::new(MemoryStore::new());
    let engine = Engine::new(store.clone());
    let run = |effect| {
        engine.run(Job::bytes("acme", "k", "pay"), move |attempt| async move {
            attempt.mark(effect);
            Ok::<_, ()>(())
        })
    };
    run(Effect::Refused).await.unwrap();

    // The refusal's tombstone has a second to live when this claim fails and is withdrawn.
    sleep(secs(59)).await;
    store.next(Call::Insert, Fault::Delay);
    let failed = run(Effect::Committed).await;
    assert!(matches!(failed, Err(JobError::Rejected(r)) if r.code() == Code::StoreUnavailable));
    sleep(secs(2)).await;
    assert_eq!(store.deliver_late_writes().await.len(), 1);

    assert!(!run(Effect::Committed).await.unwrap().is_replay());
}
