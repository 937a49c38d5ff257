//! Counts operations, because detached work escapes a server's own limits and its shutdown.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use dashmap::DashMap;
use tokio::{sync::Notify, time::timeout};

use crate::{
    quota::{Quota, Share},
    store::{RecordId, Version},
};

#[derive(Default)]
pub(super) struct Operations {
    quota: Quota,
    /// Set by the first drain. Until then an operation that ends has nobody to wake.
    draining: AtomicBool,
    idle: Notify,
    /// The attempts whose final write waits for the store, by owner, with the state that it has.
    unwritten: DashMap<Version, (RecordId, &'static str)>,
}

/// One operation's place in the count.
pub(super) struct Permit(Arc<Operations>, Share);

/// Lists a final write as unwritten for as long as it lives.
pub(super) struct Unwritten<'a>(&'a Operations, Version);

/// What was left when [`Engine::drain_within`](crate::Engine::drain_within) stopped waiting.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{operations} operations had not ended, and {} of them were waiting for the store", unwritten.len())]
pub struct NotDrained {
    operations: usize,
    unwritten: Vec<RecordId>,
}

impl NotDrained {
    /// How many operations were still running or waiting, the unwritten ones included.
    pub fn operations(&self) -> usize {
        self.operations
    }

    /// The keys whose outcome the process knew, and the store had not taken. If the process exits
    /// now, they may be left unknown.
    pub fn unwritten(&self) -> &[RecordId] {
        &self.unwritten
    }
}

impl Operations {
    pub(super) fn admit(self: &Arc<Self>, scope: &str, limit: usize) -> Option<Permit> {
        let share = Share::of(scope);
        if self.quota.try_take(share, 1, limit) {
            return Some(Permit(self.clone(), share));
        }
        // The refused operation was counted for a moment, and a drain may have seen that.
        self.wake_if_idle(self.count());
        None
    }

    pub(super) fn count(&self) -> usize {
        self.quota.used()
    }

    pub(super) fn list_unwritten(
        &self,
        owner: Version,
        id: RecordId,
        state: &'static str,
    ) -> Unwritten<'_> {
        self.unwritten.insert(owner, (id, state));
        Unwritten(self, owner)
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

    pub(super) async fn idle_within(&self, limit: Duration) -> Result<(), NotDrained> {
        timeout(limit, self.idle()).await.map_err(|_| {
            let mut unwritten: Vec<_> = self.unwritten.iter().map(|entry| entry.clone()).collect();
            unwritten.sort();
            for (id, state) in &unwritten {
                tracing::error!(
                    ?id,
                    state,
                    "an outcome was still not written when the drain ended"
                );
            }
            let unwritten = unwritten.into_iter().map(|(id, _)| id).collect();
            NotDrained { operations: self.count(), unwritten }
        })
    }

    fn wake_if_idle(&self, count: usize) {
        if count == 0 && self.draining.load(Ordering::SeqCst) {
            self.idle.notify_waiters();
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.wake_if_idle(self.0.quota.give_back(self.1, 1));
    }
}

impl Drop for Unwritten<'_> {
    fn drop(&mut self) {
        self.0.unwritten.remove(&self.1);
    }
}
