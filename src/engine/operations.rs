//! Counts operations, because detached work escapes a server's own limits and its shutdown.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering},
};

use tokio::sync::Notify;

#[derive(Default)]
pub(super) struct Operations {
    count: AtomicUsize,
    /// Set by the first drain. Until then an operation that ends has nobody to wake.
    draining: AtomicBool,
    idle: Notify,
}

/// One operation's place in the count.
pub(super) struct Permit(Arc<Operations>);

impl Operations {
    pub(super) fn admit(self: &Arc<Self>, limit: usize) -> Option<Permit> {
        let take = |count: usize| (count < limit).then_some(count + 1);
        self.count.fetch_update(Ordering::SeqCst, Ordering::SeqCst, take).ok()?;
        Some(Permit(self.clone()))
    }

    pub(super) fn count(&self) -> usize {
        self.count.load(Ordering::SeqCst)
    }

    pub(super) async fn idle(&self) {
        self.draining.store(true, Ordering::SeqCst);
        loop {
            let woken = self.idle.notified();
            if self.count() == 0 {
                return;
            }
            woken.await;
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let operations = &self.0;
        if operations.count.fetch_sub(1, Ordering::SeqCst) == 1
            && operations.draining.load(Ordering::SeqCst)
        {
            operations.idle.notify_waiters();
        }
    }
}
