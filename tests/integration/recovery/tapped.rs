//! A store that counts the bytes that it gives out, and has trouble with some writes.

use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use tower_idempotency::{
    Store, async_trait,
    store::{DuePage, Entry, Page, Query, RecordId, StoreError, Version, Write, Written},
};

#[derive(Clone)]
pub(super) struct Tapped {
    store: Arc<dyn Store>,
    bytes: Arc<AtomicUsize>,
    /// While this is set, writes hang for the keys that start with `locked`.
    pub(super) has_locks: Arc<AtomicBool>,
    pub(super) max_size: usize,
    pub(super) write_time: Duration,
}

impl Tapped {
    pub(super) fn new(store: impl Store) -> Self {
        let (bytes, has_locks) = Default::default();
        Self {
            store: Arc::new(store),
            bytes,
            has_locks,
            max_size: usize::MAX,
            write_time: Duration::ZERO,
        }
    }

    /// The bytes of ids and records since this was last asked.
    pub(super) fn bytes_read(&self) -> usize {
        self.bytes.swap(0, SeqCst)
    }

    fn give(&self, id: &RecordId, entry: Option<&Entry>) {
        self.bytes.fetch_add(id.as_str().len() + entry.map_or(0, |it| it.bytes().len()), SeqCst);
    }

    async fn admit(&self, id: &RecordId, write: &Write) -> Result<(), StoreError> {
        if self.has_locks.load(SeqCst) && id.key().starts_with("locked") {
            pending().await
        }
        if !self.write_time.is_zero() {
            tokio::time::sleep(self.write_time).await;
        }
        let fits = write.bytes().len() <= self.max_size;
        fits.then_some(()).ok_or_else(|| StoreError::refused("it is too large"))
    }
}

#[async_trait]
impl Store for Tapped {
    async fn read(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        self.store.read(id).await.inspect(|entry| self.give(id, entry.as_ref()))
    }

    async fn insert(&self, id: &RecordId, write: &Write) -> Result<Written, StoreError> {
        self.admit(id, write).await?;
        self.store.insert(id, write).await
    }

    async fn replace(
        &self,
        id: &RecordId,
        expected: Version,
        write: &Write,
    ) -> Result<Written, StoreError> {
        self.admit(id, write).await?;
        self.store.replace(id, expected, write).await
    }

    async fn remove(&self, id: &RecordId, expected: Version) -> Result<Written, StoreError> {
        self.store.remove(id, expected).await
    }

    async fn list(&self, query: &Query) -> Result<Page, StoreError> {
        let page = self.store.list(query).await?;
        page.entries().iter().for_each(|(id, entry)| self.give(id, Some(entry)));
        Ok(page)
    }

    async fn due(&self, query: &Query) -> Result<Option<DuePage>, StoreError> {
        let page = self.store.due(query).await?;
        page.iter().flat_map(DuePage::ids).for_each(|id| self.give(id, None));
        Ok(page)
    }

    async fn count(&self, query: &Query) -> Result<Option<u64>, StoreError> {
        self.store.count(query).await
    }

    async fn purge(&self) -> Result<u64, StoreError> {
        self.store.purge().await
    }
}
