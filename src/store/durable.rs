//! What the stores that outlive a process have in common.

use std::error::Error;

use super::{Entry, Page, Query, RecordId, StoreError, Write};

impl Write {
    /// The time to live in whole milliseconds, rounded up.
    pub(super) fn millis_to_live(&self) -> Option<i64> {
        self.time_to_live().map(|time| time.as_nanos().div_ceil(1_000_000) as i64)
    }
}

impl Query {
    /// The exclusive bounds, in byte order, of the matching ids that follow `last_listed`.
    pub(super) fn id_range<'a>(
        &'a self,
        last_listed: Option<&'a [u8]>,
    ) -> Result<(&'a [u8], Vec<u8>), StoreError> {
        let prefix = self.prefix().as_bytes();
        let after = last_listed.unwrap_or(prefix);
        if !after.starts_with(prefix) {
            return Err(StoreError::invalid_cursor());
        }
        let mut before = prefix.to_vec();
        *before.last_mut().expect("a prefix ends in the separator") += 1;
        Ok((after, before))
    }
}

impl Page {
    /// Adds what a store held, or reports that it cannot be read, so that the listing goes on.
    pub(super) fn push_stored(&mut self, id: &[u8], entry: Result<Entry, StoreError>) {
        let parse = || -> Result<RecordId, Box<dyn Error + Send + Sync>> {
            Ok(str::from_utf8(id)?.parse()?)
        };
        match parse().map_err(StoreError::unavailable).and_then(|id| Ok((id, entry?))) {
            Ok(listed) => self.entries.push(listed),
            Err(error) => tracing::warn!(
                id = %id.escape_ascii(),
                error = error.source(),
                "an unreadable idempotency record was left out of a listing"
            ),
        }
    }
}

impl StoreError {
    /// Logs a failure that has no caller to go to.
    pub(super) fn warn(&self, consequence: &str) {
        tracing::warn!(error = self.source(), "{consequence}");
    }
}
