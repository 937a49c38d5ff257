//! Runs a clean-up in the background for as long as its subject lives.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

/// Something that holds state which expires.
pub(crate) trait Reclaim: Send + Sync + Sized + 'static {
    fn reclaimer(&self) -> &Reclaimer;

    /// How long to wait before the next [`Reclaim::reclaim`].
    fn pause(&self) -> Duration;

    fn reclaim(&self) -> impl Future<Output = ()> + Send;

    /// Starts the background task unless it runs. It starts on use, because a constructor may be
    /// called outside a runtime, and again after its runtime has shut down.
    fn keep_reclaiming(self: &Arc<Self>) {
        let running = &self.reclaimer().running;
        if running.load(Ordering::Relaxed) {
            return;
        }
        if let Ok(runtime) = tokio::runtime::Handle::try_current()
            && !running.swap(true, Ordering::Relaxed)
        {
            runtime.spawn(Task(Arc::downgrade(self)).run());
        }
    }
}

/// Remembers whether a subject's task runs.
#[derive(Debug, Default)]
pub(crate) struct Reclaimer {
    running: AtomicBool,
}

struct Task<T: Reclaim>(Weak<T>);

impl<T: Reclaim> Task<T> {
    async fn run(self) {
        while let Some(pause) = self.0.upgrade().map(|subject| subject.pause()) {
            tokio::time::sleep(pause).await;
            if let Some(subject) = self.0.upgrade() {
                subject.reclaim().await;
            }
        }
    }
}

impl<T: Reclaim> Drop for Task<T> {
    fn drop(&mut self) {
        if let Some(subject) = self.0.upgrade() {
            subject.reclaimer().running.store(false, Ordering::Relaxed);
        }
    }
}
