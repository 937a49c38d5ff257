//! What goes to a statement and what comes back.
//!
//! Every answer is one `bytea`, so that a driver decodes nothing. Its numbers are big-endian.

use bytes::{Buf, Bytes};
use sha2::{Digest, Sha256};

use super::Argument;
use crate::store::{Entry, RecordId, StoreError, Version, Write, sql};

/// A write's *life* is its time to live in milliseconds, or one of these.
pub(super) const UNSETTLED: i64 = -2;
const FOR_EVER: i64 = -1;

/// The answer to a write is one of these, and then what was found in its way, if the statement looked.
pub(super) const APPLIED: u8 = b'a';
pub(super) const LOCKED: u8 = b'l';
pub(super) const MISSED: u8 = b'm';

/// The year 2000, from which PostgreSQL counts its microseconds.
const EPOCH: i64 = 946_684_800_000_000;

pub(super) fn life(write: &Write) -> i64 {
    if write.is_unsettled() { UNSETTLED } else { write.millis_to_live().unwrap_or(FOR_EVER) }
}

/// An id's share of its lock's key. Replicas of different releases must agree on it.
pub(super) fn lock_key(id: &RecordId) -> i64 {
    Sha256::digest(id.as_str()).as_slice().get_i64()
}

/// A write's id, version, life and record, and then `further` numbers.
pub(super) fn write_arguments<'a>(
    id: &'a RecordId,
    write: &'a Write,
    further: impl IntoIterator<Item = i64>,
) -> Vec<Argument<'a>> {
    let first = [
        Argument::Bytes(id.as_str().as_bytes()),
        Argument::Integer(sql::signed(write.version())),
        Argument::Integer(life(write)),
        Argument::Bytes(write.bytes()),
    ];
    first.into_iter().chain(further.into_iter().map(Argument::Integer)).collect()
}

/// What a statement saw under an id.
pub(super) enum Found {
    Nothing,
    Entry(Entry),
    /// A record that was too large for the answer to a batch.
    LeftOut,
}

impl Found {
    pub(super) fn decode(mut answer: Bytes) -> Result<Self, StoreError> {
        /// The version, the unsettled flag, three times and the record's length.
        const HEAD: usize = 8 + 1 + 3 * 8 + 4;
        match answer.len() {
            0 => return Ok(Self::Nothing),
            1..HEAD => return Err(malformed()),
            _ => {}
        }
        let (version, unsettled) = (Version::from_bits(answer.get_u64()), answer.get_u8() != 0);
        let [written_at, now, expires_at] = [(); 3].map(|()| answer.get_i64());
        if answer.get_u32() as usize != answer.len() {
            return Ok(Self::LeftOut);
        }
        let time = |micros: i64| sql::time(micros.saturating_add(EPOCH));
        let entry = Entry::new(answer, version, time(written_at)?, time(now)?);
        let expires_at = (expires_at != i64::MAX).then(|| time(expires_at)).transpose()?;
        Ok(Self::Entry(entry.with_unsettled(unsettled).with_expiry(expires_at)))
    }

    pub(super) fn entry(self) -> Option<Entry> {
        if let Self::Entry(entry) = self { Some(entry) } else { None }
    }
}

/// What a writing statement did and saw.
pub(super) struct Attempt {
    pub(super) is_applied: bool,
    /// Whether another transaction has the id's advisory lock.
    pub(super) is_locked: bool,
    /// The live row, as of the statement's start.
    pub(super) found: Found,
}

impl Attempt {
    pub(super) fn decode(rows: Vec<Vec<u8>>) -> Result<Self, StoreError> {
        let mut answer = first(rows);
        let verdict = answer.try_get_u8().map_err(|_| malformed())?;
        let found = Found::decode(answer)?;
        Ok(Self { is_applied: verdict == APPLIED, is_locked: verdict == LOCKED, found })
    }
}

/// The first row, or no bytes.
pub(super) fn first(rows: Vec<Vec<u8>>) -> Bytes {
    rows.into_iter().next().unwrap_or_default().into()
}

/// A row of a listing: the id's length, the id and the entry.
pub(super) fn listed(row: Vec<u8>) -> (Vec<u8>, Result<Entry, StoreError>) {
    let mut row = Bytes::from(row);
    let length = row.try_get_u32().unwrap_or_default() as usize;
    let id = row.split_to(length.min(row.len())).to_vec();
    (id, Found::decode(row).and_then(|found| found.entry().ok_or_else(malformed)))
}

pub(super) fn malformed() -> StoreError {
    StoreError::unavailable("the driver's answer does not fit the statement")
}
