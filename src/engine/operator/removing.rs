//! Removing records, which frees their keys.

use std::time::Duration;

use super::{Operator, OperatorError, State};
use crate::{
    engine::{audit::Impact, observing::shadow_namespace, record::codec},
    store::{Entry, RecordId, StoreError, Version, Write, Written},
};

/// For how long an owner that was cut off is kept from putting back a record that an operator removed.
const LONGEST_ABSENCE: Duration = Duration::from_hours(7 * 24);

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
    /// Frees one key, if its record is still at `version`. **A retry then runs again.**
    ///
    /// This is also the way out of an unreadable record.
    pub async fn forget(
        &self,
        scope: &str,
        key: &str,
        version: Version,
    ) -> Result<(), OperatorError> {
        let (records, id) = (&self.context.records, self.context.id(scope, key)?);
        let entry = records.entry(&id).await?.ok_or(OperatorError::NotFound)?;
        match self.standing(&id, &entry) {
            Standing::Tombstone => return Err(OperatorError::NotFound),
            _ if entry.version() != version => return Err(OperatorError::Changed),
            Standing::Live => return Err(OperatorError::InFlight),
            Standing::Idle => {}
        }
        let (tombstone, mut event) = (self.tombstone_for(&entry), self.event("forget", Some(&id)));
        match event.watch(records.put(&id, Some(version), &tombstone)).await? {
            Written::Applied => Ok(()),
            _ => Err(OperatorError::Changed),
        }
    }

    /// Removes all of a scope's records but its live claims, as when a tenant is deleted. **Retries
    /// of those keys then run again**, the unconfirmed ones too. To keep the keys spent,
    /// [redact](Self::redact_scope) them instead.
    pub async fn erase_scope(&self, scope: &str) -> Result<Erased, OperatorError> {
        let mut pages = self.pages(&self.context.settings.namespace, Some(scope))?;
        // One event stands for all the keys, which must not outlive their tenant in a log.
        let mut event = self.event("erase_scope", None);
        (event.scope, event.impact) = (Some(scope), Impact::Unconfirmed);
        let mut erased = Erased::default();
        while let Some(page) = pages.next().await? {
            for (id, entry) in page {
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
        }
        let mut shadows =
            self.pages(&shadow_namespace(&self.context.settings.namespace), Some(scope))?;
        while let Some(page) = shadows.next().await? {
            for (id, entry) in page {
                let _ = self.erase(&id, &entry).await?;
            }
        }
        event.impact = if erased.removed > 0 { Impact::Written } else { Impact::Unchanged };
        Ok(erased)
    }

    /// Reclaims the space of expired records now, in every namespace, and returns how many went. It
    /// takes as long as it needs.
    pub async fn purge(&self) -> Result<u64, OperatorError> {
        let mut event = self.event("purge", None);
        event.impact = Impact::Unconfirmed;
        let removed = self.context.records.purge().await?;
        event.impact = if removed > 0 { Impact::Written } else { Impact::Unchanged };
        Ok(removed)
    }

    async fn erase(&self, id: &RecordId, entry: &Entry) -> Result<Written, StoreError> {
        if entry.is_unsettled() {
            self.context.records.put(id, Some(entry.version()), &self.tombstone_for(entry)).await
        } else {
            self.context.records.remove(id, entry.version()).await
        }
    }

    /// The owner of an unsettled record may only be paused or cut off. If it came back and found
    /// nothing, it would take the record for lost and put it back, with its response.
    fn tombstone_for(&self, entry: &Entry) -> Write {
        if entry.is_unsettled() {
            Write::settled(codec::tombstone(), Version::fresh(), Some(LONGEST_ABSENCE))
        } else {
            self.context.records.tombstone(Version::fresh())
        }
    }

    fn standing(&self, id: &RecordId, entry: &Entry) -> Standing {
        let is_live = match self.context.records.decode(id, entry.clone()) {
            Ok(None) => return Standing::Tombstone,
            Ok(Some(record)) => record.state() == State::InFlight,
            // It may be the claim of a replica that writes a later format, or has another key.
            Err(_) => entry.is_unsettled() && entry.age() < self.context.settings.lease,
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
