//! What the PostgreSQL and SQLite stores share: batching and paging.

mod lane;

use std::time::{Duration, SystemTime};

pub(super) use self::lane::{Batch, Lane, Server};
pub(super) use super::witness::Witness;
use super::{DuePage, Entry, Group, Page, Query, RecordId, StoreError, Version, Write};

/// The most rows that one statement lists or purges, which keeps its locks and its reply small.
pub(super) const MAX_ROWS: usize = 1000;

pub(super) const PURGE_INTERVAL: Duration = Duration::from_secs(5);

/// A larger record is written on a lane of its own, so that small ones do not queue behind it.
pub(super) const LARGE_RECORD: usize = 128 << 10;

/// How many milliseconds after a write its entry expires or, if it is unsettled, is due.
pub(super) fn life(write: &Write) -> Option<i64> {
    let due_in = write.due_in().map(|time| time.as_nanos().div_ceil(1_000_000) as i64);
    write.millis_to_live().or(due_in)
}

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

/// The rows that a query asks for.
///
/// Listings go by id, and the cursor is the last id listed. Due ids go by due time and then by id, and
/// the cursor is both: the time as the table has it, in 8 big-endian bytes, and the id.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Range {
    pub(super) prefix: Vec<u8>,
    pub(super) after: Vec<u8>,
    pub(super) before: Vec<u8>,
    pub(super) due_from: i64,
    pub(super) limit: i64,
    pub(super) unsettled_only: bool,
    pub(super) group: Option<Group>,
}

impl Range {
    pub(super) fn to_list(query: &Query) -> Result<Self, StoreError> {
        Self::new(query, query.cursor(), MAX_ROWS)
    }

    pub(super) fn to_count(query: &Query) -> Result<Self, StoreError> {
        Self::new(query, None, isize::MAX as usize)
    }

    pub(super) fn of_due(query: &Query) -> Result<Self, StoreError> {
        let Some(cursor) = query.cursor() else { return Self::new(query, None, MAX_ROWS) };
        let (time, id) = cursor.split_first_chunk().ok_or_else(StoreError::invalid_cursor)?;
        Ok(Self { due_from: i64::from_be_bytes(*time), ..Self::new(query, Some(id), MAX_ROWS)? })
    }

    fn new(query: &Query, last_id: Option<&[u8]>, max_rows: usize) -> Result<Self, StoreError> {
        let (after, before) = query.id_range(last_id)?;
        Ok(Self {
            prefix: query.prefix().into(),
            after: after.to_vec(),
            before,
            due_from: i64::MIN,
            limit: query.limit().min(max_rows) as i64,
            unsettled_only: query.unsettled_only(),
            group: query.group(),
        })
    }

    /// Each row is a cursor. One whose id cannot be read is left out; listings report it.
    pub(super) fn due_page(&self, rows: &[Vec<u8>]) -> DuePage {
        let id = |row: &[u8]| str::from_utf8(row.get(8..)?).ok()?.parse::<RecordId>().ok();
        let ids = rows.iter().filter_map(|row| id(row)).collect();
        DuePage::new(ids, rows.get(self.limit as usize - 1).cloned())
    }

    pub(super) fn page(&self, rows: Vec<(Vec<u8>, Result<Entry, StoreError>)>) -> Page {
        let next = rows.get(self.limit as usize - 1).map(|(id, _)| id.clone());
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
