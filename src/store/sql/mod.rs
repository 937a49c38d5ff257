//! What the PostgreSQL and SQLite stores share: batching, paging, and a watch for lost data.

mod lane;
mod witness;

use std::time::{Duration, SystemTime};

pub(super) use self::{
    lane::{Batch, Lane, Server},
    witness::Witness,
};
use super::{Entry, Page, Query, StoreError, Version};

/// The most rows that one statement lists or purges, which keeps its locks and its reply small.
pub(super) const MAX_ROWS: usize = 1000;

pub(super) const PURGE_INTERVAL: Duration = Duration::from_secs(5);

/// A version as the tables hold it.
pub(super) fn signed(version: Version) -> i64 {
    version.to_bits().cast_signed()
}

pub(super) fn time(micros_since_unix_epoch: i64) -> Result<SystemTime, StoreError> {
    match micros_since_unix_epoch {
        micros @ 0..1_000_000_000_000_000_000 => {
            Ok(SystemTime::UNIX_EPOCH + Duration::from_micros(micros.cast_unsigned()))
        }
        _ => Err(StoreError::unavailable("the row has a time that is out of range")),
    }
}

/// The ids that one page may have. Pages go by id, and the cursor is the last id listed.
#[derive(Clone)]
pub(super) struct Range {
    pub(super) after: Vec<u8>,
    pub(super) before: Vec<u8>,
    pub(super) limit: usize,
    pub(super) unsettled_only: bool,
}

impl Range {
    pub(super) fn of(query: &Query) -> Result<Self, StoreError> {
        let (after, before) = query.id_range(query.cursor())?;
        let (limit, unsettled_only) = (query.limit().min(MAX_ROWS), query.unsettled_only());
        Ok(Self { after: after.to_vec(), before, limit, unsettled_only })
    }

    pub(super) fn page(&self, rows: Vec<(Vec<u8>, Result<Entry, StoreError>)>) -> Page {
        let next = rows.get(self.limit - 1).map(|(id, _)| id.clone());
        let mut page = Page::new(Vec::with_capacity(rows.len()), next);
        for (id, entry) in rows {
            page.push_stored(&id, entry);
        }
        page
    }
}

/// Purges [`MAX_ROWS`] at a time until fewer are left, and gives the total.
pub(super) async fn purge_all<F>(purge_some: impl Fn() -> F) -> Result<u64, StoreError>
where
    F: Future<Output = Result<u64, StoreError>>,
{
    let mut total = 0;
    loop {
        let removed = purge_some().await?;
        total += removed;
        if removed < MAX_ROWS as u64 {
            return Ok(total);
        }
    }
}
