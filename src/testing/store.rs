//! A store that fails on command.

use std::{
    any::Any,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use async_trait::async_trait;

use super::{
    clock::Clock,
    points::{Crash, Points},
};
use crate::store::{
    Entry, HandlerWrites, OpenTransaction, Page, Query, RecordId, Store, StoreError,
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
    pub(super) is_down: AtomicBool,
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
        let written = match expected {
            None => self.reach()?.insert(id, write).await?,
            Some(expected) => self.reach()?.replace(id, expected, write).await?,
        };
        if let Written::Applied = written {
            self.controls.after(id, write);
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
        Ok(())
    }

    async fn rollback(self: Box<Self>) -> Result<(), TransactionError> {
        self.inner.rollback().await
    }
}
