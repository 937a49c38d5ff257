//! A store that fails on command, and whose clock can be moved.

use std::{
    any::Any,
    collections::HashMap,
    panic::{AssertUnwindSafe, resume_unwind},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use async_trait::async_trait;
use futures_util::{FutureExt, future::BoxFuture};

use super::{
    effects::Effects,
    events::Events,
    points::{Crash, Points},
};
use crate::store::{
    DuePage, Entry, HandlerWrites, OpenTransaction, Page, Query, RecordId, Store, StoreError,
    TransactionClaim, TransactionError, TransactionalStore, Version, Write, Written,
};

/// Wraps any store, so that a test can take it down or move its clock. Clones share both.
///
/// It has the transactions of the store inside, on the same driver.
#[derive(Debug)]
pub struct TestStore<S> {
    inner: Arc<S>,
    controls: Arc<Controls>,
}

#[derive(Debug, Default)]
pub(super) struct Controls {
    pub(super) clock: Clock,
    pub(super) points: Points,
    pub(super) events: Events,
    pub(super) effects: Effects,
    pub(super) is_down: AtomicBool,
    /// Inside an attempt, the engine would take an event's panic for the handler's.
    pub(super) events_panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl<S: Store> TestStore<S> {
    /// A store that passes every call on to `inner`.
    pub fn new(inner: S) -> Self {
        Self::under(Arc::default(), inner)
    }

    pub(super) fn under(controls: Arc<Controls>, inner: S) -> Self {
        Self { inner: Arc::new(inner), controls }
    }

    /// While the store is down, every call fails and changes nothing.
    pub fn set_down(&self, is_down: bool) {
        self.controls.is_down.store(is_down, SeqCst);
    }

    /// Makes every record older by `time`, so that leases, quiet periods and cool-downs pass. No record
    /// expires by it, and a handler that is still running is not stopped.
    pub fn skip(&self, time: Duration) {
        self.controls.clock.skip(time);
    }

    /// The store inside, if it is up.
    fn reach(&self) -> Result<&S, StoreError> {
        self.controls.check_up().map(|()| &*self.inner)
    }

    async fn put(
        &self,
        id: &RecordId,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        self.controls.before(id, write).unwrap_or_else(|crash| crash.unwind());
        self.controls.deliver_within_try().await;
        let written = match expected {
            None => self.reach()?.insert(id, write).await?,
            Some(expected) => self.reach()?.replace(id, expected, write).await?,
        };
        if let Written::Applied = written {
            self.controls.after(id, write);
            self.controls.deliver_within_try().await;
        }
        Ok(self.controls.clock.shift_mismatch(written))
    }

    fn watch(&self, inner: Box<dyn OpenTransaction>) -> Box<dyn OpenTransaction> {
        Box::new(Watched { inner, controls: self.controls.clone() })
    }
}

impl Controls {
    fn check_up(&self) -> Result<(), StoreError> {
        match self.is_down.load(SeqCst) {
            true => Err(StoreError::not_sent("the test has taken the store down")),
            false => Ok(()),
        }
    }

    fn before(&self, id: &RecordId, write: &Write) -> Result<(), Crash> {
        self.clock.stamp(write.version());
        self.points.pass_write("before", id, write)
    }

    fn after(&self, id: &RecordId, write: &Write) {
        let passed = self.points.pass_write("after", id, write);
        self.points.stored(id, Some(write));
        passed.unwrap_or_else(|crash| crash.unwind());
    }

    /// Call it only outside a transaction, whose locks the event might wait for.
    async fn deliver_within_try(self: &Arc<Self>) {
        if self.points.is_trying() {
            self.deliver_due().await;
        }
    }

    /// Gives whether an event was due.
    pub(super) async fn deliver_due(self: &Arc<Self>) -> bool {
        let Some(event) = self.events.due(self.points.passed()) else { return false };
        self.deliver(event).await;
        true
    }

    /// The event has a task of its own, so that it ends even if the write that waits for it is dropped.
    pub(super) async fn deliver(self: &Arc<Self>, event: BoxFuture<'static, ()>) {
        self.points.set_outside(true);
        let this = self.clone();
        let _ = tokio::spawn(async move {
            if let Err(panic) = AssertUnwindSafe(event).catch_unwind().await {
                *this.events_panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
            }
            this.points.set_outside(false);
        })
        .await;
    }

    pub(super) fn raise_events_panic(&self) {
        let panic = self.events_panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }
}

impl<S> Clone for TestStore<S> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), controls: self.controls.clone() }
    }
}

#[async_trait]
#[deny(clippy::missing_trait_methods)]
impl<S: Store> Store for TestStore<S> {
    async fn read(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        Ok(self.reach()?.read(id).await?.map(|entry| self.controls.clock.shift(entry)))
    }

    async fn insert(&self, id: &RecordId, write: &Write) -> Result<Written, StoreError> {
        self.put(id, None, write).await
    }

    async fn replace(
        &self,
        id: &RecordId,
        expected: Version,
        write: &Write,
    ) -> Result<Written, StoreError> {
        self.put(id, Some(expected), write).await
    }

    async fn remove(&self, id: &RecordId, expected: Version) -> Result<Written, StoreError> {
        let written = self.reach()?.remove(id, expected).await?;
        if let Written::Applied = written {
            self.controls.points.stored(id, None);
        }
        Ok(self.controls.clock.shift_mismatch(written))
    }

    async fn list(&self, query: &Query) -> Result<Page, StoreError> {
        let mut page = self.reach()?.list(query).await?;
        for (_, entry) in &mut page.entries {
            *entry = self.controls.clock.shift(entry.clone());
        }
        Ok(page)
    }

    /// The index of the store inside knows nothing of a clock that has been moved.
    async fn due(&self, _: &Query) -> Result<Option<DuePage>, StoreError> {
        self.reach().map(|_| None)
    }

    async fn count(&self, query: &Query) -> Result<Option<u64>, StoreError> {
        self.reach()?.count(query).await
    }

    async fn purge(&self) -> Result<u64, StoreError> {
        self.reach()?.purge().await
    }

    async fn begin_transaction(&self) -> Result<Option<Box<dyn OpenTransaction>>, StoreError> {
        Ok(self.reach()?.begin_transaction().await?.map(|inner| self.watch(inner)))
    }

    fn default_retention(&self) -> Option<Duration> {
        self.inner.default_retention()
    }

    fn reads_are_cheap(&self) -> bool {
        self.inner.reads_are_cheap()
    }
}

#[async_trait]
impl<S: TransactionalStore> TransactionalStore for TestStore<S> {
    // A crash before or after this claim leaves the same: nothing.
    async fn claim_in_transaction(
        &self,
        id: &RecordId,
        expected: Option<Version>,
        claim: &Write,
    ) -> Result<TransactionClaim, StoreError> {
        self.controls.before(id, claim).unwrap_or_else(|crash| crash.unwind());
        self.controls.deliver_within_try().await;
        Ok(match self.reach()?.claim_in_transaction(id, expected, claim).await? {
            TransactionClaim::Held(inner) => TransactionClaim::Held(self.watch(inner)),
            TransactionClaim::Lost(written) => {
                TransactionClaim::Lost(self.controls.clock.shift_mismatch(written))
            }
        })
    }
}

struct Watched {
    inner: Box<dyn OpenTransaction>,
    controls: Arc<Controls>,
}

#[async_trait]
impl OpenTransaction for Watched {
    fn connection(&mut self) -> &mut (dyn Any + Send) {
        self.inner.connection()
    }

    async fn commit(
        self: Box<Self>,
        id: &RecordId,
        expected: Version,
        record: &Write,
        writes: HandlerWrites,
    ) -> Result<(), TransactionError> {
        let Self { inner, controls } = *self;
        // Dropping it would roll back in the background, and the retry could find the key still locked.
        if let Err(crash) = controls.before(id, record) {
            let _ = inner.rollback().await;
            crash.unwind();
        }
        if let Err(error) = controls.check_up() {
            inner.rollback().await?;
            return Err(TransactionError::RolledBack(error));
        }
        inner.commit(id, expected, record, writes).await?;
        controls.after(id, record);
        controls.deliver_within_try().await;
        Ok(())
    }

    async fn rollback(self: Box<Self>) -> Result<(), TransactionError> {
        self.inner.rollback().await
    }
}

/// Moves a store's clock forward, as its readers see it.
#[derive(Debug, Default)]
pub(super) struct Clock(Mutex<Skipped>);

#[derive(Debug, Default)]
struct Skipped {
    so_far: Duration,
    before_write: HashMap<Version, Duration>,
}

impl Clock {
    pub(super) fn skip(&self, time: Duration) {
        self.skipped().so_far += time;
    }

    /// Notes that the write of `version` is made now.
    fn stamp(&self, version: Version) {
        let skipped = &mut *self.skipped();
        skipped.before_write.entry(version).or_insert(skipped.so_far);
    }

    fn shift(&self, entry: Entry) -> Entry {
        let skipped = self.skipped();
        let then = skipped.before_write.get(&entry.version()).copied().unwrap_or_default();
        let (written_at, now) = (entry.written_at() + then, entry.now() + skipped.so_far);
        Entry::new(entry.bytes().clone(), entry.version(), written_at, now)
            .with_unsettled(entry.is_unsettled())
            .with_expiry(entry.expires_at().map(|at| at + skipped.so_far))
    }

    fn shift_mismatch(&self, written: Written) -> Written {
        match written {
            Written::Mismatch(entry) => Written::Mismatch(entry.map(|entry| self.shift(entry))),
            other => other,
        }
    }

    fn skipped(&self) -> MutexGuard<'_, Skipped> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
