//! The engine's calls to its store: bounded in time, measured, and in terms of records.

use futures_util::FutureExt;

use super::{
    Engine, Record, answers,
    record::{Data, Phase, codec},
    telemetry::{self, StoreTimer},
    timing::within,
};
use crate::{
    rejection::Rejection,
    store::{Entry, RecordId, StoreError, Version, Write, Written},
};

/// What was last seen under an id.
#[derive(Clone)]
pub(super) enum Sight {
    /// Nothing has been read. Most keys are new, so it is worth claiming without a look.
    Unread,
    /// No record: nothing at all, or a tombstone of this version.
    Vacant(Option<Version>),
    Found(Box<Record>),
    /// Another attempt's transaction holds the id.
    Locked,
}

impl Sight {
    /// An unreadable record fails closed.
    pub(super) fn of(id: &RecordId, entry: Option<Entry>) -> Result<Self, Rejection> {
        let Some(entry) = entry else { return Ok(Self::Vacant(None)) };
        let version = entry.version();
        match Record::decode(id, entry) {
            Ok(Some(record)) => Ok(Self::Found(Box::new(record))),
            Ok(None) => Ok(Self::Vacant(Some(version))),
            Err(cause) => Err(answers::unreadable(id, cause)),
        }
    }

    /// What stood in the way of a claim that was not applied.
    pub(super) fn after(id: &RecordId, lost: Written) -> Result<Self, Rejection> {
        if let Written::Mismatch(entry) = lost { Self::of(id, entry) } else { Ok(Self::Locked) }
    }

    pub(super) fn record(&self) -> Option<&Record> {
        match self {
            Self::Found(record) => Some(record),
            _ => None,
        }
    }

    /// What a write must be conditional on.
    pub(super) fn version(&self) -> Option<Version> {
        match self {
            Self::Found(record) => Some(record.version()),
            Self::Vacant(version) => *version,
            Self::Unread | Self::Locked => None,
        }
    }
}

impl Engine {
    /// Makes one store call, within the store timeout.
    pub(super) fn call<T>(
        &self,
        operation: &'static str,
        call: impl Future<Output = Result<T, StoreError>> + Unpin,
    ) -> impl Future<Output = Result<T, StoreError>> {
        let (timer, timeout) = (StoreTimer::start(operation), self.settings().store_timeout);
        within(timeout, call).map(move |result| {
            timer.stop();
            let too_slow =
                || StoreError::unavailable(format!("it did not answer within {timeout:?}"));
            result.unwrap_or_else(|| Err(too_slow())).inspect_err(|error| {
                if !error.is_invalid_cursor() {
                    telemetry::store_failed(operation, error);
                }
            })
        })
    }

    pub(super) async fn read(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        self.call("read", self.0.store.read(id)).await
    }

    pub(super) async fn look(&self, id: &RecordId) -> Result<Sight, Rejection> {
        Sight::of(id, self.read(id).await.map_err(|error| answers::store_unavailable(&error))?)
    }

    /// Writes over the `expected` version, or over nothing.
    pub(super) async fn put(
        &self,
        id: &RecordId,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        let (operation, call) = match expected {
            None => ("insert", self.0.store.insert(id, write)),
            Some(expected) => ("replace", self.0.store.replace(id, expected, write)),
        };
        Ok(match self.call(operation, call).await? {
            // An earlier sending of this very write landed, and its reply was lost.
            Written::Mismatch(Some(entry)) if entry.version() == write.version() => {
                Written::Applied
            }
            written => written,
        })
    }

    /// Encodes a record, with the life that its phase gives it.
    pub(super) fn encode(&self, data: &Data, version: Version) -> Write {
        match data.phase {
            _ if data.is_free() => self.tombstone(version),
            Phase::InFlight { .. } | Phase::Unconfirmed(_) => {
                Write::unsettled(codec::encode(data), version)
            }
            Phase::Committed(_) | Phase::Failed | Phase::Released => {
                Write::settled(codec::encode(data), version, self.settings().retention)
            }
        }
    }

    pub(super) fn tombstone(&self, version: Version) -> Write {
        Write::settled(codec::tombstone(), version, Some(self.settings().tombstone_life()))
    }
}
