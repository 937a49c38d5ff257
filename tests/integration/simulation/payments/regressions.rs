//! Faults in waits and undos, each as its shortest story.

use tokio::time::sleep;
use tower_idempotency::{
    Attempt, Cancellation, Code, Engine, MemoryStore,
    job::{Job, JobError},
};

use crate::support::{Call, Fault, Faulty, secs};

#[tokio::test(start_paused = true)]
async fn a_caller_hears_cancelled_only_once_that_is_stored() {
    let store = Faulty::new(MemoryStore::new());
    let engine = Engine::new(store.clone()).resumable();
    assert_eq!(deliver(&engine).await, Code::Waiting);
    assert_eq!(engine.cancel("acme", "k").await.unwrap(), Cancellation::Undoing);

    // Were this process to die now, the next attempt would run the release again.
    store.next(Call::Settle, Fault::Refuse);
    assert_eq!(deliver(&engine).await, Code::Interrupted);
    sleep(secs(1)).await;
    assert_eq!(deliver(&engine).await, Code::Cancelled);
}

#[tokio::test(start_paused = true)]
async fn a_caller_hears_of_a_wait_only_once_that_is_stored() {
    let store = Faulty::new(MemoryStore::new());
    let engine = Engine::new(store.clone()).resumable();
    assert_eq!(deliver(&engine).await, Code::Waiting);

    store.next(Call::Renew, Fault::Repeat);
    store.next(Call::Renew, Fault::Refuse);
    assert_eq!(deliver(&engine).await, Code::Interrupted);
    sleep(secs(1)).await;
    assert_eq!(deliver(&engine).await, Code::Waiting);
}

/// Delivers a job that reserves, and then waits for an hour.
async fn deliver(engine: &Engine) -> Code {
    let work = async |attempt: Attempt| {
        let steps = attempt.steps();
        steps.repeatable("reserve", async |_| Ok::<_, ()>(())).await?;
        steps.on_undo("reserve", async |steps| {
            steps.repeatable("release", async |_| Ok::<_, ()>(())).await
        });
        steps.sleep("pause", secs(3600)).await;
        Ok::<_, ()>(())
    };
    match engine.run(Job::bytes("acme", "k", "pay").name("pay"), work).await {
        Err(JobError::Rejected(rejection)) => rejection.code(),
        other => panic!("the job was not rejected: {other:?}"),
    }
}
