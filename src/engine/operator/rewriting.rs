//! Changing what records hold, and nothing about what may run.

use super::{Operator, OperatorError, Tally};
use crate::engine::record::{Record, State};

impl Operator {
    /// Drops one key's stored response and its note, and keeps the key spent. A retry is told that the
    /// operation ran and that its response is gone.
    ///
    /// # Errors
    ///
    /// With [`OperatorError::NotSettled`] if the operation has not ended. It needs what its record holds.
    pub async fn redact(&self, scope: &str, key: &str) -> Result<(), OperatorError> {
        let record = self.whole_record(scope, key).await?.ok_or(OperatorError::NotFound)?;
        self.redact_record(&record).await.map(drop)
    }

    /// [Redacts](Self::redact) all of a scope's records. Call it again for those that it has kept, once
    /// their operations have ended.
    pub async fn redact_scope(&self, scope: &str) -> Result<Tally, OperatorError> {
        self.rewrite_all(Some(scope), Rewrite::Redact).await
    }

    /// Seals under the first key every record of the namespace that is unsealed or under another key.
    /// Once it has kept none, and every replica seals under that key, the other keys can be retired.
    #[cfg(feature = "sealing")]
    pub async fn reseal(&self) -> Result<Tally, OperatorError> {
        self.rewrite_all(None, Rewrite::Reseal).await
    }

    async fn rewrite_all(&self, scope: Option<&str>, how: Rewrite) -> Result<Tally, OperatorError> {
        let mut pages = self.pages(&self.context.settings.namespace, scope)?;
        let mut tally = Tally::default();
        while let Some(page) = pages.next().await? {
            for (id, entry) in page {
                tally.add(match (self.decode(&id, entry), how) {
                    (Ok(Some(record)), Rewrite::Redact) => self.redact_record(&record).await,
                    (Ok(Some(record)), Rewrite::Reseal) => self.reseal_record(&record).await,
                    (Ok(None), _) => Ok(false),
                    (Err(unreadable), _) => Err(unreadable.into()),
                })?;
            }
        }
        Ok(tally)
    }

    async fn redact_record(&self, record: &Record) -> Result<bool, OperatorError> {
        // A release that knows nothing of steps may have settled it as failed. Its next attempt still
        // needs the journal, or would repeat the finished steps.
        let has_steps_left = record.data.has_begun_steps() && record.state() != State::Committed;
        if record.data.phase.is_unsettled() || has_steps_left {
            return Err(OperatorError::NotSettled);
        }
        if record.is_redacted() {
            return Ok(false);
        }
        let mut data = record.data_keeping_expiry();
        data.redact();
        self.rewrite(self.event("redact", Some(record.id())), record, &data).await.map(|()| true)
    }

    async fn reseal_record(&self, record: &Record) -> Result<bool, OperatorError> {
        if !self.context.records.keys.would_reseal(record.entry.bytes()) {
            return Ok(false);
        }
        if record.state() == State::InFlight {
            return Err(OperatorError::InFlight);
        }
        let event = self.event("reseal", Some(record.id()));
        self.rewrite(event, record, &record.data_keeping_expiry()).await.map(|()| true)
    }
}

#[derive(Clone, Copy)]
enum Rewrite {
    Redact,
    #[cfg_attr(not(feature = "sealing"), expect(dead_code))]
    Reseal,
}
