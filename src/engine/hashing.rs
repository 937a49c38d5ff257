//! Keeps the fingerprints of large bodies off the runtime's workers.

use std::{panic::resume_unwind, sync::LazyLock, thread::available_parallelism};

use tokio::{sync::Semaphore, task::spawn_blocking};

use super::rejections;
use crate::rejection::Rejection;

/// A body of this size can take about a millisecond, which is as long as a task should hold a worker.
const LARGE: usize = 128 << 10;

/// Half of the cores at most, or the workers would wait for the processor instead.
static THREADS: LazyLock<Semaphore> = LazyLock::new(|| {
    Semaphore::new(available_parallelism().map_or(1, |cores| cores.get().div_ceil(2)))
});

pub(crate) fn is_large(size: usize) -> bool {
    size > LARGE
}

/// Runs `hash` on a thread for blocking work, when one of those that hashing may use is free.
pub(crate) async fn off_the_workers<T: Send + 'static>(
    hash: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Rejection> {
    let thread = THREADS.acquire().await;
    let hashed = spawn_blocking(move || {
        let _thread = thread;
        hash()
    });
    hashed.await.map_err(|error| match error.try_into_panic() {
        Ok(panic) => resume_unwind(panic),
        // The runtime is shutting down.
        Err(_) => rejections::overloaded(),
    })
}
