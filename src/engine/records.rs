//! The engine's calls to its store: bounded in time, measured, and in terms of records.

use std::{num::NonZeroUsize, sync::Arc, time::Duration};

use futures_util::FutureExt;

use super::{
    health::Health,
    record::{Data, Record, Request, Retention, codec},
    rejections,
    telemetry::StoreTimer,
    timing::within,
};
use crate::{
    rejection::Rejection,
    sealing::Keys,
    store::{
        Entry, OpenTransaction, Page, Query, RecordId, Store, StoreError, TransactionError,
        Version, Write, Written,
    },
    wire::Malformed,
};

/// What was last read under an id.
#[derive(Clone)]
pub(crate) enum Reading {
    /// Nothing has been read. Most keys are new, so it is worth claiming without a look.
    NotRead,
    /// No record: nothing at all, or a tombstone of this version.
    Vacant(Option<Version>),
    Found(Box<Record>),
    /// Another attempt's transaction holds the id.
    Locked,
}

impl Reading {
    pub(super) fn record(&self) -> Option<&Record> {
        match self {
            Self::Found(record) => Some(record),
            _ => None,
        }
    }

    /// The request that the key is bound to.
    pub(crate) fn request(&self) -> Option<&Request> {
        self.record().map(|record| &record.data.request)
    }

    /// The version that a write must be conditional on.
    pub(super) fn version(&self) -> Option<Version> {
        match self {
            Self::Found(record) => Some(record.version()),
            Self::Vacant(version) => *version,
            Self::NotRead | Self::Locked => None,
        }
    }
}

/// One store, with the settings that say how records are kept in it.
#[derive(Clone)]
pub(super) struct Records {
    store: Arc<dyn Store>,
    /// How long one call may take.
    pub(super) timeout: Duration,
    pub(super) retention: Retention,
    pub(super) health: Arc<Health>,
    pub(super) keys: Keys,
}

impl Records {
    pub(super) fn new(store: Arc<dyn Store>) -> Self {
        Self {
            retention: store.default_retention(),
            timeout: Duration::from_secs(5),
            health: Arc::default(),
            keys: Keys::default(),
            store,
        }
    }

    pub(super) fn store(&self) -> &Arc<dyn Store> {
        &self.store
    }

    /// The same timeout on another store.
    pub(super) fn on(&self, store: Arc<dyn Store>) -> Self {
        Self { timeout: self.timeout, ..Self::new(store) }
    }

    /// Whether both were made from one store value. Two values may still reach one database.
    pub(super) fn shares_store_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.store, &other.store)
    }

    pub(super) fn reads_are_cheap(&self) -> bool {
        self.store.reads_are_cheap()
    }

    /// Makes one call, within the timeout. `name` labels it in metrics and logs.
    pub(super) fn call<T>(
        &self,
        name: &'static str,
        call: impl Future<Output = Result<T, StoreError>> + Unpin,
    ) -> impl Future<Output = Result<T, StoreError>> {
        let timer = StoreTimer::start(name);
        within(self.timeout, call).map(move |result| {
            timer.stop();
            let result = result.unwrap_or_else(|| Err(self.too_slow()));
            match &result {
                Err(error) if !error.is_invalid_cursor() => self.health.failed(name, error),
                _ => self.health.succeeded(),
            }
            result
        })
    }

    /// The same for a commit, which is in doubt if it takes too long.
    pub(super) async fn commit(
        &self,
        commit: impl Future<Output = Result<(), TransactionError>> + Unpin,
    ) -> Result<(), TransactionError> {
        let timer = StoreTimer::start("commit");
        let result = within(self.timeout, commit).await;
        timer.stop();
        let result = result.unwrap_or_else(|| Err(TransactionError::InDoubt(self.too_slow())));
        result
            .inspect(|()| self.health.succeeded())
            .inspect_err(|error| self.health.report("commit", error))
    }

    fn too_slow(&self) -> StoreError {
        StoreError::unavailable(format!("it did not answer within {:?}", self.timeout))
    }

    pub(super) async fn entry(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        let _pass = self.health.try_pass()?;
        self.call("read", self.store.read(id)).await
    }

    pub(super) async fn read(&self, id: &RecordId) -> Result<Reading, Rejection> {
        self.reading_of(id, self.entry(id).await.map_err(rejections::store_unavailable)?)
    }

    /// An unreadable record is an error, so that nothing runs under its key.
    pub(super) fn reading_of(
        &self,
        id: &RecordId,
        entry: Option<Entry>,
    ) -> Result<Reading, Rejection> {
        let Some(entry) = entry else { return Ok(Reading::Vacant(None)) };
        let version = entry.version();
        match self.decode(id, entry) {
            Ok(Some(record)) => Ok(Reading::Found(Box::new(record))),
            Ok(None) => Ok(Reading::Vacant(Some(version))),
            Err(cause) => Err(rejections::unreadable(id, cause)),
        }
    }

    /// What stood in the way of a write that was not applied.
    pub(super) fn reading_after(&self, id: &RecordId, lost: Written) -> Result<Reading, Rejection> {
        if let Written::Mismatch(entry) = lost {
            self.reading_of(id, entry)
        } else {
            Ok(Reading::Locked)
        }
    }

    /// Opens and reads an entry, or gives `None` for a tombstone.
    pub(super) fn decode(&self, id: &RecordId, entry: Entry) -> Result<Option<Record>, Malformed> {
        Record::decode(id, entry, &self.keys)
    }

    /// Writes over the `expected` version, or where there is no entry.
    pub(super) async fn put(
        &self,
        id: &RecordId,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        let (name, call) = match expected {
            None => ("insert", self.store.insert(id, write)),
            Some(expected) => ("replace", self.store.replace(id, expected, write)),
        };
        Ok(match self.call(name, call).await? {
            // An earlier sending of this very write landed, and its reply was lost.
            Written::Mismatch(Some(entry)) if entry.version() == write.version() => {
                Written::Applied
            }
            written => written,
        })
    }

    pub(super) async fn remove(
        &self,
        id: &RecordId,
        expected: Version,
    ) -> Result<Written, StoreError> {
        self.call("remove", self.store.remove(id, expected)).await
    }

    pub(super) async fn list(&self, query: &Query) -> Result<Page, StoreError> {
        self.call("list", self.store.list(query)).await
    }

    /// Goes through the records of `namespace` that are in flight, unknown or interrupted.
    pub(super) fn unsettled(&self, namespace: &str) -> Result<Pages<'_>, StoreError> {
        const PAGE: NonZeroUsize = NonZeroUsize::new(256).unwrap();
        let query = Query::new(namespace, None, PAGE).map_err(StoreError::unavailable)?;
        Ok(self.pages(query.with_unsettled_only(true)))
    }

    pub(super) fn pages(&self, query: Query) -> Pages<'_> {
        Pages { records: self, query: Some(query) }
    }

    pub(super) async fn begin(&self) -> Result<Option<Box<dyn OpenTransaction>>, StoreError> {
        // It comes from the application's pool, which says nothing about the store's health.
        let timer = StoreTimer::start("begin");
        let result = within(self.timeout, self.store.begin_transaction()).await;
        timer.stop();
        result
            .unwrap_or_else(|| Err(self.too_slow()))
            .inspect_err(|error| self.health.report("begin", error))
    }

    /// This alone has no time limit, because it visits every expired record.
    pub(super) async fn purge(&self) -> Result<u64, StoreError> {
        self.store.purge().await
    }

    /// Encodes and seals a record, with the life that its phase gives it.
    pub(super) fn encode(&self, id: &RecordId, data: &Data, version: Version) -> Write {
        if data.is_free() {
            return self.tombstone(version);
        }
        let bytes = self.keys.seal(id, codec::encode(data));
        if data.phase.is_unsettled() {
            Write::unsettled(bytes, version)
        } else {
            Write::settled(bytes, version, data.retention.unwrap_or(self.retention))
        }
    }

    /// What a freed key leaves behind. It outlasts the writes that its owner may still have on the
    /// way, so that a claim that arrives late finds something in its place.
    pub(super) fn tombstone(&self, version: Version) -> Write {
        Write::settled(codec::tombstone(), version, Some(self.timeout * 12))
    }
}

pub(super) struct Pages<'a> {
    records: &'a Records,
    /// `None` after the last page.
    query: Option<Query>,
}

impl Pages<'_> {
    pub(super) async fn next(&mut self) -> Result<Option<Vec<(RecordId, Entry)>>, StoreError> {
        let Some(query) = self.query.take() else { return Ok(None) };
        let page = self.records.list(&query).await?;
        self.query = page.next.map(|cursor| query.with_cursor(Some(cursor)));
        Ok(Some(page.entries))
    }
}
