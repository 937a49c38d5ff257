//! The names of the keys and the form of their values, which are a stored format.

use std::time::{Duration, SystemTime};

use bytes::{Buf, Bytes};
use sha2::{Digest, Sha256};

use crate::store::{Entry, RecordId, StoreError, Version, Write};

/// What every value starts with.
const MAGIC: [u8; 4] = *b"idm1";

/// The magic, the version, the unsettled flag, the write time and the expiry.
const HEADER_BYTES: usize = 4 + 8 + 1 + 8 + 8;

/// One 256th of the records, with their indexes. All its keys have one hash tag, so that a script
/// can change them together in a cluster. The tag comes before anything that a client wrote.
pub(super) struct Bucket {
    /// A record's key is this and then its id.
    records: String,
    /// The ids of the unsettled records, in byte order.
    pub(super) unsettled: String,
    /// The ids of the records that are or have been settled, in byte order.
    pub(super) settled: String,
    /// Ids by when to look whether they have expired, so that `settled` can let go of them.
    pub(super) expiring: String,
}

impl Bucket {
    pub(super) fn all(prefix: &str) -> [Self; 256] {
        std::array::from_fn(|number| {
            let [records, unsettled, settled, expiring] =
                ["r:", "unsettled", "settled", "expiring"]
                    .map(|name| format!("{prefix}{{{number:02x}}}:{name}"));
            Self { records, unsettled, settled, expiring }
        })
    }

    pub(super) fn number_of(id: &RecordId) -> usize {
        Sha256::digest(id.as_str())[0].into()
    }

    pub(super) fn key(&self, id: &RecordId) -> String {
        [&self.records, id.as_str()].concat()
    }

    /// The key of an id from an index, which need not be a valid one.
    pub(super) fn key_of_stored(&self, id: &[u8]) -> Vec<u8> {
        [self.records.as_bytes(), id].concat()
    }
}

/// How the value of a version starts.
pub(super) fn stamp(version: Version) -> [u8; 12] {
    let mut stamp = [0; 12];
    stamp[..4].copy_from_slice(&MAGIC);
    stamp[4..].copy_from_slice(&version.to_bits().to_be_bytes());
    stamp
}

/// The part of the header that does not need the server's clock.
pub(super) fn head(write: &Write) -> [u8; 13] {
    let mut head = [write.is_unsettled().into(); 13];
    head[..12].copy_from_slice(&stamp(write.version()));
    head
}

/// `now` is in microseconds since the Unix epoch.
pub(super) fn entry(value: Vec<u8>, now: u64) -> Result<Entry, StoreError> {
    let foreign = || StoreError::unavailable("the key holds something other than a record");
    let time = |since_epoch| SystemTime::UNIX_EPOCH.checked_add(since_epoch).ok_or_else(foreign);
    if value.len() < HEADER_BYTES || !value.starts_with(&MAGIC) {
        return Err(foreign());
    }
    let mut value = Bytes::from(value).slice(MAGIC.len()..);
    let version = Version::from_bits(value.get_u64());
    let unsettled = value.get_u8() != 0;
    let written_at = time(Duration::from_micros(value.get_u64()))?;
    let expires_at = Some(value.get_u64()).filter(|&at| at != 0).map(Duration::from_millis);
    Ok(Entry::new(value, version, written_at, time(Duration::from_micros(now))?)
        .with_unsettled(unsettled)
        .with_expiry(expires_at.map(time).transpose()?))
}
