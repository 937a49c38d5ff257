//! Calls on many records. They write a batch at a time, and can stop and go on from a cursor.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::Instant;

use super::{
    Filter, Operator, OperatorError, Standing, State, check_is_stopped, lasting_tombstone,
    listing::Walk,
};
use crate::{
    engine::{parts, telemetry::audit::Impact},
    model::{
        parts::PartName, record::Record, resolution::Resolution, signal::Slot, undo::Cancellation,
    },
    store::{Entry, RecordId, Written},
};

/// What a call on many records did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tally {
    /// How many records were changed or removed.
    pub changed: u64,
    /// How many were left, as when they were running or changed meanwhile. Call again for those.
    pub kept: u64,
    /// How many could not be opened, and so were passed over. Another call will do no better.
    pub unreadable: u64,
    /// Where to [go on](Operator::continuing), if the call has reached its
    /// [time limit](Operator::for_at_most).
    pub next: Option<String>,
}

impl Tally {
    /// Counts the result of one record. Only an outage or a mistake of the caller ends the call.
    fn add(&mut self, is_changed: Result<bool, OperatorError>) -> Result<(), OperatorError> {
        match is_changed {
            Ok(is_changed) => self.changed += u64::from(is_changed),
            Err(OperatorError::Store(error)) if error.is_outage() => return Err(error.into()),
            Err(error @ OperatorError::WrongReply(_)) => return Err(error),
            Err(OperatorError::Unreadable(_)) => self.unreadable += 1,
            Err(_) => self.kept += 1,
        }
        Ok(())
    }
}

/// Calls on many records. After an error, what was changed stays so, and the call can be repeated.
impl Operator {
    /// The same API, whose calls on many records start no new batch after `limit`, and give
    /// [`Tally::next`] instead. Without this they run to their end.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_idempotency::operator::{Operator, OperatorError};
    ///
    /// async fn redact(operator: &Operator, scope: &str) -> Result<(), OperatorError> {
    ///     let mut operator = operator.for_at_most(Duration::from_secs(5));
    ///     while let Some(cursor) = operator.redact_scope(scope).await?.next {
    ///         operator = operator.continuing(cursor);
    ///     }
    ///     Ok(())
    /// }
    /// ```
    #[must_use]
    pub fn for_at_most(&self, limit: Duration) -> Self {
        Self { time_limit: Some(limit), ..self.clone() }
    }

    /// The same API, whose calls on many records go on from the [`Tally::next`] of the same call.
    #[must_use]
    pub fn continuing(&self, cursor: impl Into<String>) -> Self {
        Self { cursor: Some(cursor.into().into()), ..self.clone() }
    }

    /// Settles each unconfirmed record that matches `filter` as `resolution` says, on all its pages.
    /// Interrupted records are taken only if the filter asks for that state.
    ///
    /// ```
    /// use std::time::SystemTime;
    /// use tower_idempotency::{Resolution, operator::{Filter, Operator, OperatorError}};
    ///
    /// /// The provider has confirmed that it took no charge while it was down.
    /// async fn after_outage(operator: &Operator, from: SystemTime, until: SystemTime) -> Result<u64, OperatorError> {
    ///     let filter = Filter::new().path("/charges").recorded_from(from).updated_until(until);
    ///     let operator = operator.because("the provider was down");
    ///     Ok(operator.resolve_all(filter, |_| Resolution::NotApplied).await?.changed)
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// Also after the first batch with a reply that does not suit its record.
    pub async fn resolve_all(
        &self,
        filter: Filter,
        mut resolution: impl FnMut(&Record) -> Resolution,
    ) -> Result<Tally, OperatorError> {
        let state = filter.state.unwrap_or(State::Unconfirmed);
        let filter = filter.state(state);
        let walk = self.walk_stopped(&filter, state).await?;
        self.in_batches(walk, |id, entry| {
            let record = self.matching(&filter, &id, entry);
            let found = record.map(|record| record.map(|record| (resolution(&record), record)));
            async move {
                let Some((resolution, record)) = found? else { return Ok(false) };
                self.settle(&record, resolution).await
            }
        })
        .await
    }

    /// [Resumes](Self::resume) each interrupted record that matches `filter`. Unconfirmed records are
    /// taken only if the filter asks for that state. Those that nothing can try count as kept.
    pub async fn resume_all(&self, filter: Filter) -> Result<Tally, OperatorError> {
        let state = filter.state.unwrap_or(State::Interrupted);
        let filter = &filter.state(state);
        let walk = self.walk_stopped(filter, state).await?;
        self.in_batches(walk, |id, entry| async move {
            let Some(record) = self.matching(filter, &id, entry)? else { return Ok(false) };
            self.resume_record(&record).await.map(|()| true)
        })
        .await
    }

    /// [Cancels](Self::cancel) each interrupted record that matches `filter`, or each that is in the state
    /// that it asks for. Those for which it is too late count as kept.
    pub async fn cancel_all(&self, filter: Filter) -> Result<Tally, OperatorError> {
        let state = filter.state.unwrap_or(State::Interrupted);
        let filter = &filter.state(state);
        let walk = self.walk_stopped(filter, state).await?;
        self.in_batches(walk, |id, entry| async move {
            let Some(record) = self.matching(filter, &id, entry)? else { return Ok(false) };
            match self.cancel_record(record).await? {
                Cancellation::TooLate => Err(OperatorError::Changed),
                _ => Ok(true),
            }
        })
        .await
    }

    /// [Redacts](Self::redact) all of a scope's records. Call it again for those that it has kept, once
    /// their operations have ended.
    pub async fn redact_scope(&self, scope: &str) -> Result<Tally, OperatorError> {
        let walk = Walk::over_all(&self.engine, Some(scope), self.cursor.as_deref())?;
        self.in_batches(walk, |id, entry| async move {
            if Slot::is_at(&id) {
                return self.redact_slot(&id, &entry).await.map(|()| false);
            }
            if let Some(name) = PartName::at(&id) {
                return self.remove_spent_part(&id, name, &entry).await;
            }
            let Some(record) = self.decode(&id, entry)? else { return Ok(false) };
            self.redact_record(&record).await
        })
        .await
    }

    /// Seals under the first key every record of the namespace that is unsealed or under another key.
    /// Once it has kept none, and every replica seals under that key, the other keys can be retired.
    #[cfg(feature = "sealing")]
    pub async fn reseal(&self) -> Result<Tally, OperatorError> {
        let walk = Walk::over_all(&self.engine, None, self.cursor.as_deref())?;
        self.in_batches(walk, |id, entry| async move {
            let is_needed = self.engine.records().keys.would_reseal(entry.bytes());
            if is_needed && Slot::is_at(&id) {
                return self.change_slot(&id, &entry, |_| {}).await.map(|()| true);
            }
            if is_needed && PartName::at(&id).is_some() {
                return self.reseal_part(&id, &entry).await;
            }
            let Some(record) = self.decode(&id, entry)?.filter(|_| is_needed) else {
                return Ok(false);
            };
            if record.state() == State::InFlight {
                return Err(OperatorError::InFlight);
            }
            let schedule = super::Schedule::keeping(&record);
            self.rewrite("reseal", &record, &record.data_keeping_expiry(), schedule).await?;
            Ok(true)
        })
        .await
    }

    #[cfg(feature = "sealing")]
    async fn reseal_part(&self, id: &RecordId, entry: &Entry) -> Result<bool, OperatorError> {
        match parts::reseal(self.engine.records(), id, entry).await {
            Ok(Written::Applied) => Ok(true),
            Ok(Written::Mismatch(None)) => Ok(false),
            Ok(_) => Err(OperatorError::Changed),
            Err(parts::PartError::Store(error)) => Err(error.into()),
            Err(parts::PartError::Unreadable(cause)) => {
                Err(super::Unreadable::new(id, entry.version(), cause).into())
            }
        }
    }

    /// A part is not counted.
    async fn remove_spent_part(
        &self,
        id: &RecordId,
        name: PartName,
        entry: &Entry,
    ) -> Result<bool, OperatorError> {
        if !parts::is_young(&self.engine, entry) {
            parts::remove_if_spent(self.engine.records(), id, name).await?;
        }
        Ok(false)
    }

    /// Removes all of a scope's records but its live claims, as when a tenant is deleted. **Retries
    /// of those keys then run again**, the unconfirmed ones too. To keep the keys spent,
    /// [redact](Self::redact_scope) them instead.
    pub async fn erase_scope(&self, scope: &str) -> Result<Tally, OperatorError> {
        let walk = Walk::with_shadows(&self.engine, scope, self.cursor.as_deref())?;
        // One event stands for all the keys, which must not outlive their tenant in a log.
        let mut event = self.event("erase_scope", None);
        (event.scope, event.impact) = (Some(scope), Impact::Unconfirmed);
        let tally = self.in_batches(walk, |id, entry| self.erase(id, entry)).await?;
        event.impact = if tally.changed > 0 { Impact::Written } else { Impact::Unchanged };
        Ok(tally)
    }

    /// Gives whether a record has gone. Shadows and attached entries go too, and are not counted.
    async fn erase(&self, id: RecordId, entry: Entry) -> Result<bool, OperatorError> {
        let (records, version) = (self.engine.records(), entry.version());
        // A live claim stays, and so do its parts. Those of any other record go with it, below.
        if let Some(name) = PartName::at(&id) {
            return self.remove_spent_part(&id, name, &entry).await;
        }
        if id.attachment().is_some() || id.namespace() != self.engine.settings().namespace {
            return Ok(records.remove(&id, version).await.map(|_| false)?);
        }
        let written = match self.standing(&id, &entry) {
            // It holds only the key, expires by itself, and still fences a late claim.
            Standing::Tombstone => return Ok(false),
            Standing::Live => return Err(OperatorError::InFlight),
            Standing::Ended => records.remove(&id, version).await?,
            Standing::OwnerMayReturn => {
                records.put(&id, Some(version), &lasting_tombstone()).await?
            }
        };
        if !matches!(written, Written::Applied | Written::Mismatch(None)) {
            return Err(OperatorError::Changed);
        }
        let left = records.decode(&id, entry).ok().flatten().map(|it| it.data.into_parts());
        Ok(parts::remove(records, &id, left.unwrap_or_default()).await.map(|()| true)?)
    }

    async fn walk_stopped(&self, filter: &Filter, state: State) -> Result<Walk<'_>, OperatorError> {
        check_is_stopped(state)?;
        let cursor = self.cursor.as_deref().or(filter.cursor.as_deref());
        Walk::for_filter(&self.engine, filter, cursor).await
    }

    /// Acts on the entries of each page at once, so that a store can commit them together. `act` gives
    /// whether it has changed a record.
    async fn in_batches<F: Future<Output = Result<bool, OperatorError>>>(
        &self,
        mut walk: Walk<'_>,
        mut act: impl FnMut(RecordId, Entry) -> F,
    ) -> Result<Tally, OperatorError> {
        let (began, mut tally) = (Instant::now(), Tally::default());
        while let Some(page) = walk.next(usize::MAX).await? {
            let batch: Vec<_> = page.into_iter().map(|(id, entry)| act(id, entry)).collect();
            join_all(batch).await.into_iter().try_for_each(|result| tally.add(result))?;
            if self.time_limit.is_some_and(|limit| began.elapsed() >= limit) {
                break;
            }
        }
        Ok(Tally { next: walk.cursor(), ..tally })
    }
}
