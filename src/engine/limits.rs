//! What one process may take on: operations, buffered bytes, failures of a scope, and hashing.

use std::{
    collections::VecDeque,
    panic::resume_unwind,
    sync::{Arc, LazyLock},
    thread::available_parallelism,
    time::Duration,
};

use bytes::Bytes;
use dashmap::DashMap;
use tokio::{
    sync::{Semaphore, watch},
    task::spawn_blocking,
    time::Instant,
};

use crate::{
    decision::Evidence,
    model::rejections,
    quota::{Quota, Share},
    rejection::Rejection,
    store::{
        RecordId, Version,
        reclaimer::{Reclaim, Reclaimer},
    },
};

/// Counts operations, because detached work escapes a server's own limits and its shutdown.
#[derive(Default)]
pub(super) struct Operations {
    quota: Quota,
    /// Each permit holds a receiver, so the channel is closed whenever no operation is left.
    tracker: watch::Sender<()>,
    /// The attempts whose final write waits for the store, by owner, with the state that it has.
    pub(super) unwritten: DashMap<Version, (RecordId, &'static str)>,
}

/// One operation's place in the count.
pub(super) struct Permit {
    operations: Arc<Operations>,
    share: Share,
    _tracked: watch::Receiver<()>,
}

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
        let permit =
            || Permit { operations: self.clone(), share, _tracked: self.tracker.subscribe() };
        self.quota.try_take(share, 1, limit).then(permit)
    }

    pub(super) fn count(&self) -> usize {
        self.tracker.receiver_count()
    }

    pub(super) async fn idle(&self) {
        self.tracker.closed().await;
    }

    /// Logs and gives what a drain has stopped waiting for.
    pub(super) fn report_left(&self) -> NotDrained {
        let mut unwritten: Vec<_> = self.unwritten.iter().map(|entry| entry.clone()).collect();
        unwritten.sort();
        for (id, state) in &unwritten {
            tracing::error!(?id, state, "an outcome was still not written when the drain ended");
        }
        let unwritten = unwritten.into_iter().map(|(id, _)| id).collect();
        NotDrained { operations: self.count(), unwritten }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.operations.quota.give_back(self.share, 1);
    }
}

/// One body's part of the limit on buffered bytes, which is given back when this is dropped.
pub(crate) struct Buffer {
    quota: Arc<Quota>,
    share: Share,
    limit: usize,
    counted: usize,
}

impl Buffer {
    /// A body up to this size is not counted. Its connection already costs the server more.
    pub(crate) const SMALL: usize = 4096;

    pub(super) fn new(quota: Arc<Quota>, scope: &str, limit: usize) -> Self {
        Self { quota, share: Share::of(scope), limit, counted: 0 }
    }

    /// Whether a body of `size` bytes is counted at all.
    pub(crate) fn is_needed_for(size: usize) -> bool {
        size > Self::SMALL
    }

    pub(crate) fn grow_to(&mut self, size: usize) -> Result<(), Rejection> {
        if size > self.counted {
            if !self.quota.try_take(self.share, size - self.counted, self.limit) {
                return Err(rejections::too_much_buffered());
            }
            self.counted = size;
        }
        Ok(())
    }

    /// Grows even past the limit, for work that cannot be turned away any more.
    pub(crate) fn force_to(&mut self, size: usize) {
        if size > self.counted {
            self.quota.take(self.share, size - self.counted);
            self.counted = size;
        }
    }

    /// Counts `bytes`, even past the limit, until the last clone of the result is dropped.
    pub(crate) fn hold(mut self, bytes: Bytes) -> Bytes {
        self.force_to(bytes.len());
        Bytes::from_owner(Held { bytes, _buffer: self })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.quota.give_back(self.share, self.counted);
    }
}

struct Held {
    bytes: Bytes,
    _buffer: Buffer,
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Budget {
    pub(super) attempts: u32,
    pub(super) window: Duration,
}

/// Each scope's recent failed and unknown attempts.
#[derive(Default)]
pub(super) struct Budgets {
    /// When each spent attempt comes back, soonest first. Only the latest `attempts` are kept.
    refills: DashMap<Account, VecDeque<Instant>>,
    reclaimer: Reclaimer,
}

/// Routes with the same budget draw on one account for a scope.
#[derive(PartialEq, Eq, Hash)]
struct Account {
    budget: Budget,
    namespace: String,
    scope: String,
}

impl Account {
    fn new(budget: Budget, id: &RecordId) -> Self {
        Self { budget, namespace: id.namespace().to_owned(), scope: id.scope().to_owned() }
    }
}

impl Budgets {
    pub(super) fn spend(self: &Arc<Self>, budget: Budget, id: &RecordId) {
        let mut refills = self.refills.entry(Account::new(budget, id)).or_default();
        if refills.len() == budget.attempts as usize {
            refills.pop_front();
        }
        refills.push_back(Instant::now() + budget.window);
        drop(refills);
        self.keep_reclaiming();
    }

    /// Adds the state of the scope's budget to `evidence`.
    pub(super) fn add_to(&self, budget: Budget, id: &RecordId, evidence: Evidence) -> Evidence {
        let Some(refills) = self.refills.get(&Account::new(budget, id)) else { return evidence };
        let now = Instant::now();
        let refilled = refills.partition_point(|&at| at <= now);
        let refills_in = refills.get(refilled).map_or(Duration::ZERO, |&at| at - now);
        evidence.budget(budget.attempts, (refills.len() - refilled) as u32, refills_in)
    }
}

impl Reclaim for Budgets {
    fn reclaimer(&self) -> &Reclaimer {
        &self.reclaimer
    }

    fn pause(&self) -> Duration {
        Duration::from_secs(5)
    }

    async fn reclaim(&self) {
        let now = Instant::now();
        self.refills.retain(|_, refills| refills.back().is_some_and(|&at| at > now));
        self.refills.shrink_to_fit();
    }
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn accounts_are_bounded_and_go_once_they_have_refilled() {
        let budgets = Arc::<Budgets>::default();
        let budget = Budget { attempts: 2, window: Duration::from_secs(60) };
        for n in 0..3000 {
            budgets.spend(budget, &RecordId::new("", &(n % 1000).to_string(), "k").unwrap());
        }
        tokio::time::sleep(Duration::from_secs(59)).await;
        assert_eq!(budgets.refills.len(), 1000);
        assert!(budgets.refills.iter().all(|refills| refills.len() == 2));
        tokio::time::sleep(Duration::from_secs(7)).await;
        assert_eq!((budgets.refills.len(), budgets.refills.capacity()), (0, 0));
    }
}
