//! The names of the keys and the form of their values, which are a stored format.

use std::time::{Duration, SystemTime};

use bytes::{Buf, Bytes};
use sha2::{Digest, Sha256};

use crate::store::{Entry, Group, RecordId, StoreError, Version, Write};

/// What every value starts with.
const MAGIC: [u8; 4] = *b"idm1";

/// The magic, the version, the flag, the write time and the expiry.
const HEADER_BYTES: usize = 4 + 8 + 1 + 8 + 8;

/// One 256th of the records, with their indexes. All its keys have one hash tag, so that a script
/// can change them together in a cluster. The tag comes before anything that a client wrote.
pub(super) struct Bucket {
    pub(super) number: u8,
    /// A record's key is this and then its id.
    pub(super) records: String,
    /// The ids of the unsettled records in byte order, and each once more after its [`group_tag`].
    pub(super) unsettled: String,
    /// This and then a namespace is the key of that namespace's unsettled ids, by due time.
    pub(super) due: String,
    /// The ids of the records that are or have been settled, in byte order.
    pub(super) settled: String,
    /// Ids by when to look whether they have expired, so that `settled` can let go of them.
    pub(super) expiring: String,
}

impl Bucket {
    pub(super) fn all(prefix: &str) -> Vec<Self> {
        let bucket = |number| {
            let [records, unsettled, due, settled, expiring] =
                ["r:", "unsettled", "due:", "settled", "expiring"]
                    .map(|name| format!("{prefix}{}:{name}", Self::tag(number)));
            Self { number, records, unsettled, due, settled, expiring }
        };
        (0..=u8::MAX).map(bucket).collect()
    }

    pub(super) fn tag(number: u8) -> String {
        format!("{{{number:02x}}}")
    }

    pub(super) fn number_of(id: &RecordId) -> u8 {
        Sha256::digest(id.family())[0]
    }

    /// The key of a record. An id from an index need not be a valid one.
    pub(super) fn key(&self, id: &[u8]) -> Vec<u8> {
        [self.records.as_bytes(), id].concat()
    }

    /// A record's key and those of its indexes, in the order in which the scripts take them.
    pub(super) fn keys_of_write<'a>(&'a self, record: &'a [u8], due: &'a [u8]) -> [&'a [u8]; 5] {
        [record, self.unsettled.as_bytes(), due, self.settled.as_bytes(), self.expiring.as_bytes()]
    }

    /// The key of the due times in the namespace of an id, or of a query's prefix.
    pub(super) fn due_key(&self, id: &[u8]) -> Vec<u8> {
        let namespace = id.split(|&byte| byte == 0x1f).next().unwrap_or_default();
        [self.due.as_bytes(), namespace].concat()
    }
}

/// What a group's members in `unsettled` start with. No id does, since FF is not UTF-8. They share
/// that set so that a write needs no further command for them.
pub(super) fn group_tag(group: Group) -> [u8; 2] {
    [0xff, flag(Some(group))]
}

/// 0 for a settled record, and otherwise its group's digit. The flag 1 is that of an unsettled record
/// whose writer kept no groups and due times.
fn flag(group: Option<Group>) -> u8 {
    group.map_or(0, |group| b'0' + group.number())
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
    let mut head = [flag(write.group()); 13];
    head[..12].copy_from_slice(&stamp(write.version()));
    head
}

/// `now` is in microseconds since the Unix epoch.
pub(super) fn entry(value: Vec<u8>, now: u64) -> Result<Entry, StoreError> {
    let foreign = || StoreError::local("the key holds something other than a record");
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
