//! Looking at records, and settling by hand those that no reconciler can.
//!
//! Nothing here shows a stored response or touches a live claim. A key is resolved or forgotten only
//! at the version that the operator saw.

mod error;
mod listing;

use std::{num::NonZeroUsize, sync::Arc, time::Duration};

pub use self::{
    error::OperatorError,
    listing::{Filter, Listing, Unreadable},
};
pub use super::record::{State, Step, StepState};
use super::{
    context::Context,
    reconciler::Resolution,
    reconciling,
    record::{Record, codec},
};
use crate::store::{Entry, Query, RecordId, StoreError, Version, Write, Written};

/// The most entries that one store call lists. Each comes with its stored response.
const STORE_PAGE: NonZeroUsize = NonZeroUsize::new(32).unwrap();

/// For how long an owner that was cut off is kept from putting back a record that an operator removed.
const LONGEST_ABSENCE: Duration = Duration::from_hours(7 * 24);

/// The operator API over one engine's store and namespace.
///
/// In a single-tenant application the scope is the empty string.
///
/// ```
/// use tower_idempotency::{
///     Engine, MemoryStore, Resolution,
///     operator::{Filter, State},
/// };
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tower_idempotency::operator::OperatorError> {
/// let operator = Engine::new(MemoryStore::new()).operator();
/// let unknown = operator.records(Filter::new().scope("acme").state(State::Unconfirmed)).await?;
/// for record in unknown.records() {
///     // Only once the provider has confirmed that it has no such charge:
///     operator.resolve("acme", record.key(), record.version(), Resolution::NotApplied).await?;
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Operator(Arc<Context>);

/// What [`Operator::erase_scope`] did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Erased {
    /// How many records were removed.
    pub removed: u64,
    /// How many were left, because they were in flight or changed meanwhile. Erase again for those.
    pub kept: u64,
}

impl Operator {
    pub(super) fn new(context: Arc<Context>) -> Self {
        Self(context)
    }

    /// The record of one key, if it has one.
    pub async fn record(&self, scope: &str, key: &str) -> Result<Option<Record>, OperatorError> {
        let id = self.0.id(scope, key)?;
        let Some(entry) = self.0.records.entry(&id).await? else { return Ok(None) };
        Ok(Unreadable::check(&id, entry)?)
    }

    /// Settles an unconfirmed record, if it is still at `version`.
    ///
    /// The quiet period does not apply: the operator vouches that no call can still land.
    pub async fn resolve(
        &self,
        scope: &str,
        key: &str,
        version: Version,
        resolution: Resolution,
    ) -> Result<(), OperatorError> {
        let record = self.record(scope, key).await?.ok_or(OperatorError::NotFound)?;
        if record.version() != version {
            return Err(OperatorError::Changed);
        }
        if !matches!(record.state(), State::Unconfirmed | State::Interrupted) {
            return Err(OperatorError::NotUnconfirmed);
        }
        let settled =
            resolution.settle(&record).map_err(|e| OperatorError::WrongReply(e.into()))?;
        let Some(data) = settled else { return Ok(()) };
        reconciling::write(&self.0.records, &record, &data)
            .await?
            .map_err(|_| OperatorError::Changed)?;
        Ok(())
    }

    /// Frees one key, if its record is still at `version`. **A retry then runs again.**
    ///
    /// This is also the way out of an unreadable record.
    pub async fn forget(
        &self,
        scope: &str,
        key: &str,
        version: Version,
    ) -> Result<(), OperatorError> {
        let id = self.0.id(scope, key)?;
        let entry = self.0.records.entry(&id).await?.ok_or(OperatorError::NotFound)?;
        match self.standing(&id, &entry) {
            Standing::Tombstone => return Err(OperatorError::NotFound),
            _ if entry.version() != version => return Err(OperatorError::Changed),
            Standing::Live => return Err(OperatorError::InFlight),
            Standing::Idle => {}
        }
        let tombstone = self.tombstone_for(&entry);
        let Written::Applied = self.0.records.put(&id, Some(version), &tombstone).await? else {
            return Err(OperatorError::Changed);
        };
        tracing::info!(?id, "an operator freed a key");
        Ok(())
    }

    /// Removes all of a scope's records but its live claims, as when a tenant is deleted. **Retries
    /// of those keys then run again**, the unconfirmed ones too.
    pub async fn erase_scope(&self, scope: &str) -> Result<Erased, OperatorError> {
        let mut query = Query::new(&self.0.settings.namespace, Some(scope), STORE_PAGE)?;
        let mut erased = Erased::default();
        loop {
            let page = self.0.records.list(&query).await?;
            for (id, entry) in page.entries {
                match self.standing(&id, &entry) {
                    // It holds only the key, expires by itself, and still fences a late claim.
                    Standing::Tombstone => {}
                    Standing::Live => erased.kept += 1,
                    Standing::Idle => match self.erase(&id, &entry).await? {
                        Written::Applied | Written::Mismatch(None) => erased.removed += 1,
                        _ => erased.kept += 1,
                    },
                }
            }
            let Some(cursor) = page.next else { break };
            query = query.with_cursor(Some(cursor));
        }
        tracing::info!(scope, erased.removed, erased.kept, "an operator erased a scope");
        Ok(erased)
    }

    /// Reclaims the space of expired records now, in every namespace, and returns how many went. It
    /// takes as long as it needs.
    pub async fn purge(&self) -> Result<u64, OperatorError> {
        Ok(self.0.records.purge().await?)
    }

    async fn erase(&self, id: &RecordId, entry: &Entry) -> Result<Written, StoreError> {
        if entry.is_unsettled() {
            self.0.records.put(id, Some(entry.version()), &self.tombstone_for(entry)).await
        } else {
            self.0.records.remove(id, entry.version()).await
        }
    }

    /// The owner of an unsettled record may only be paused or cut off. If it came back and found
    /// nothing, it would take the record for lost and put it back, with its response.
    fn tombstone_for(&self, entry: &Entry) -> Write {
        if entry.is_unsettled() {
            Write::settled(codec::tombstone(), Version::fresh(), Some(LONGEST_ABSENCE))
        } else {
            self.0.records.tombstone(Version::fresh())
        }
    }

    fn standing(&self, id: &RecordId, entry: &Entry) -> Standing {
        let is_live = match Record::decode(id, entry.clone()) {
            Ok(None) => return Standing::Tombstone,
            Ok(Some(record)) => record.state() == State::InFlight,
            // It may be the claim of a replica that writes a later format.
            Err(_) => entry.is_unsettled() && entry.age() < self.0.settings.lease,
        };
        if is_live { Standing::Live } else { Standing::Idle }
    }
}

/// Whether an entry is an operator's to remove.
enum Standing {
    Tombstone,
    Live,
    Idle,
}
