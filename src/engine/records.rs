//! The engine's calls to its store: bounded in time, measured, and in terms of records.

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;

use super::{
    breaker::CircuitBreaker,
    telemetry::{self, Timer},
};
use crate::{
    model::{
        codec,
        data::{Data, Retention},
        record::{Reading, Record},
        rejections,
        schedule::Schedule,
    },
    rejection::Rejection,
    sealing::Keys,
    store::{
        DuePage, Entry, OpenTransaction, Page, Query, RecordId, Store, StoreError,
        TransactionError, Version, Write, Written,
    },
    timing::within,
    wire::Malformed,
};

/// One store, with the settings that say how records are kept in it.
#[derive(Clone)]
pub(super) struct Records {
    store: Arc<dyn Store>,
    /// How long one call may take.
    pub(super) timeout: Duration,
    pub(super) retention: Retention,
    pub(super) breaker: Arc<CircuitBreaker>,
    pub(super) keys: Keys,
}

impl Records {
    pub(super) fn new(store: Arc<dyn Store>) -> Self {
        Self {
            retention: store.default_retention(),
            timeout: Duration::from_secs(5),
            breaker: Arc::default(),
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

    /// Makes one call about `id`, within the timeout. `name` labels it in metrics and logs.
    pub(super) fn call<T>(
        &self,
        name: &'static str,
        id: &RecordId,
        call: impl Future<Output = Result<T, StoreError>> + Unpin,
    ) -> impl Future<Output = Result<T, StoreError>> {
        let (timer, start) = (Timer::start(), self.breaker.start());
        within(self.timeout, call).map(move |result| {
            timer.stop(name);
            let result = result.unwrap_or_else(|| Err(self.too_slow()));
            match &result {
                Ok(_) => self.breaker.succeeded(),
                Err(error) => self.breaker.failed(name, id, start, error),
            }
            result
        })
    }

    /// The same for a call that can be slow while single records are not, and so says nothing of an outage.
    async fn side_call<T>(
        &self,
        name: &'static str,
        call: impl Future<Output = Result<T, StoreError>> + Unpin,
    ) -> Result<T, StoreError> {
        let timer = Timer::start();
        let result = within(self.timeout, call).await;
        timer.stop(name);
        result.unwrap_or_else(|| Err(self.too_slow())).inspect_err(|error| {
            if !error.is_invalid_cursor() {
                self.breaker.report(name, error);
            }
        })
    }

    /// The same for a commit, which is in doubt if it takes too long.
    pub(super) async fn commit(
        &self,
        commit: impl Future<Output = Result<(), TransactionError>> + Unpin,
    ) -> Result<(), TransactionError> {
        let timer = Timer::start();
        let result = within(self.timeout, commit).await;
        timer.stop("commit");
        let result = result.unwrap_or_else(|| Err(TransactionError::InDoubt(self.too_slow())));
        result
            .inspect(|()| self.breaker.succeeded())
            .inspect_err(|error| self.breaker.report("commit", error))
    }

    fn too_slow(&self) -> StoreError {
        StoreError::unavailable(format!("it did not answer within {:?}", self.timeout))
    }

    pub(super) async fn entry(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        let _pass = self.breaker.try_pass(id).await?;
        self.call("read", id, self.store.read(id)).await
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
            Err(cause) => Err(telemetry::unreadable(id, cause)),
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
        Ok(match self.call(name, id, call).await? {
            // An earlier sending of this very write landed, and its reply was lost.
            Written::Mismatch(Some(entry)) if entry.version() == write.version() => {
                Written::Applied
            }
            written => written,
        })
    }

    /// Writes a change to `examined`, unless another change has come first. Rewrites are passed over.
    pub(super) async fn change(
        &self,
        examined: &Record,
        write: &Write,
    ) -> Result<Written, StoreError> {
        let (id, mut expected) = (examined.id(), examined.entry.version());
        loop {
            let written = self.put(id, Some(expected), write).await?;
            let Written::Mismatch(Some(entry)) = &written else { return Ok(written) };
            match self.decode(id, entry.clone()) {
                Ok(Some(found)) if found.version() == write.version() => {
                    return Ok(Written::Applied);
                }
                Ok(Some(found))
                    if found.version() == examined.version() && entry.version() != expected =>
                {
                    expected = entry.version();
                }
                _ => return Ok(written),
            }
        }
    }

    /// Rewrites `record` as `data`, which has the same outcome. Gives `None` if it has been written since.
    pub(super) async fn rewrite(
        &self,
        record: &Record,
        data: &Data,
        schedule: Schedule,
    ) -> Result<Option<Record>, StoreError> {
        let write = self.encode_with(record.id(), data, schedule, Version::fresh());
        let written = self.put(record.id(), Some(record.entry.version()), &write).await?;
        Ok(matches!(written, Written::Applied).then(|| Record {
            id: record.id.clone(),
            entry: record.entry_after(&write),
            data: data.clone(),
            schedule: Some(schedule),
            keys: self.keys.clone(),
            merged_steps: Default::default(),
        }))
    }

    pub(super) async fn remove(
        &self,
        id: &RecordId,
        expected: Version,
    ) -> Result<Written, StoreError> {
        self.call("remove", id, self.store.remove(id, expected)).await
    }

    pub(super) async fn list(&self, query: &Query) -> Result<Page, StoreError> {
        self.side_call("list", self.store.list(query)).await
    }

    pub(super) async fn due(&self, query: &Query) -> Result<Option<DuePage>, StoreError> {
        self.side_call("due", self.store.due(query)).await
    }

    pub(super) async fn count(&self, query: &Query) -> Result<Option<u64>, StoreError> {
        self.side_call("count", self.store.count(query)).await
    }

    /// It comes from the application's pool, which can run dry while the store is well.
    pub(super) async fn begin(&self) -> Result<Option<Box<dyn OpenTransaction>>, StoreError> {
        self.side_call("begin", self.store.begin_transaction()).await
    }

    /// This alone has no time limit, because it visits every expired record.
    pub(super) async fn purge(&self) -> Result<u64, StoreError> {
        self.store.purge().await
    }

    /// Encodes and seals a change to a record, with the life that its phase gives it.
    pub(super) fn encode(&self, id: &RecordId, data: &Data, version: Version) -> Write {
        if data.is_free() {
            return self.tombstone(version);
        }
        self.encode_with(id, data, Schedule::of(data), version)
    }

    pub(super) fn encode_with(
        &self,
        id: &RecordId,
        data: &Data,
        schedule: Schedule,
        version: Version,
    ) -> Write {
        let bytes = self.keys.seal(id, codec::encode(data, &schedule, version));
        if data.phase.is_unsettled() {
            Write::scheduled(bytes, version, schedule.group.into(), schedule.due_in)
        } else {
            Write::settled(bytes, version, data.retention.unwrap_or(self.retention))
        }
    }

    /// For how long a write that has failed may still be on its way.
    pub(super) fn lateness(&self) -> Duration {
        self.timeout * 12
    }

    /// What a freed key leaves behind, so that a claim that arrives late finds something in its place.
    pub(super) fn tombstone(&self, version: Version) -> Write {
        Write::settled(codec::tombstone(), version, Some(self.lateness()))
    }
}
