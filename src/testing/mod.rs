//! Tests for your own handlers, jobs and reconcilers.
//!
//! | To | See |
//! |---|---|
//! | Show that an operation finishes, with each effect once, wherever it crashes | [`crash_at_every_point`] |
//! | The same for one that waits, is undone or is cancelled | [`Run::signal`], [`Run::cancel`], [`Run::did`] |
//! | Call a function that takes an [`Attempt`] or [`Steps`](crate::Steps) | [`with_attempt`] |
//! | Give a reconciler a [`Record`] | [`unknown_record`] |
//! | Take the store down, or let a lease lapse | [`TestStore`] |

mod crashes;
mod effects;
mod events;
mod points;
mod store;

use std::{future::poll_fn, pin::pin};

use tokio::sync::{mpsc, oneshot};

pub use self::{
    crashes::{Run, crash_at_every_point},
    store::TestStore,
};
use crate::{
    Attempt, Engine, MemoryStore, Record,
    job::{Job, JobError},
};

const SCOPE: &str = "test";
const KEY: &str = "test";

/// Calls `test` with the first attempt of a resumable job, whose scope and key are `test`.
///
/// ```
/// use tower_idempotency::{Steps, testing::with_attempt};
///
/// async fn quote(steps: &Steps) -> std::io::Result<u32> {
///     steps.repeatable("price", async |_| Ok(250)).await
/// }
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// assert_eq!(with_attempt(async |attempt| quote(&attempt.steps()).await).await.unwrap(), 250);
/// # }
/// ```
///
/// # Panics
///
/// If a step stops the attempt, with the message that a client would get. The store is in memory, so a
/// transaction step does.
pub async fn with_attempt<T>(test: impl AsyncFnOnce(Attempt) -> T) -> T {
    lend_attempt(&Engine::new(MemoryStore::new()).resumable(), test).await
}

/// The record of a job that did `work` and then failed with an unknown outcome, as a reconciler gets it.
///
/// ```
/// use tower_idempotency::testing::unknown_record;
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let record = unknown_record(async |attempt| attempt.save_note("eu-1").await.unwrap()).await;
/// assert_eq!(record.note(), Some("eu-1"));
/// # }
/// ```
///
/// # Panics
///
/// If `work` runs a step, or marks its attempt as refused.
pub async fn unknown_record(work: impl AsyncFnOnce(Attempt)) -> Record {
    let engine = Engine::new(MemoryStore::new());
    lend_attempt(&engine, work).await;
    let record = engine.operator().record(SCOPE, KEY).await;
    record.expect("the store is in memory").expect("the attempt has freed its key")
}

/// Runs `test` in the caller's task, where it may borrow, while a job holds the key. The job then fails.
async fn lend_attempt<T>(engine: &Engine, test: impl AsyncFnOnce(Attempt) -> T) -> T {
    let (lend, lent) = oneshot::channel();
    let (nudge, mut nudges) = mpsc::channel(1);
    let job = engine.run(Job::bytes(SCOPE, KEY, "").name("test"), async move |attempt| {
        let _ = lend.send(attempt);
        while nudges.recv().await.is_some() {}
        Err::<(), ()>(())
    });
    let job = async {
        if let Err(JobError::Rejected(rejection)) = job.await {
            panic!("{rejection}");
        }
    };
    let test = async move {
        let mut test = pin!(test(lent.await.expect("a new key is claimed")));
        poll_fn(|cx| {
            let poll = test.as_mut().poll(cx);
            // The job's task sees that a step has stopped the attempt only when it is polled.
            let _ = nudge.try_send(());
            poll
        })
        .await
    };
    tokio::join!(job, test).1
}
