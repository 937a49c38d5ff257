//! One record in memory, packed into one allocation.

use std::{
    iter,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::{BufMut, Bytes};

use crate::{
    quota::Share,
    store::{Entry, RecordId, Version, Write},
};

/// Microseconds since the Unix epoch.
pub(super) type Micros = u64;

pub(super) const NEVER: Micros = Micros::MAX;

// Where each part starts. The record's bytes follow the id.
const VERSION: usize = 0;
const WRITTEN_AT: usize = 8;
const EXPIRES_AT: usize = 16;
const ID: usize = 24;

/// What the allocator, the reference counts and the table add to a record.
const OVERHEAD: usize = 80;

pub(super) struct Slot {
    packed: Arc<[u8]>,
    /// Kept so that growing a table reads no record.
    pub(super) hash: u32,
    id_len: u16,
    pub(super) unsettled: bool,
}

impl Slot {
    pub(super) fn new(id: &RecordId, hash: u32, write: &Write, now: Micros) -> Self {
        let id = id.as_str().as_bytes();
        let expires_at = write.time_to_live().map_or(NEVER, |time| now + micros(time).max(1));
        let header = [write.version().to_bits(), now, expires_at].map(u64::to_ne_bytes);
        // Filled in place, as a `Vec` would be copied once more into its `Arc`.
        let mut packed: Arc<[u8]> =
            iter::repeat_n(0, ID + id.len() + write.bytes().len()).collect();
        let mut rest = Arc::make_mut(&mut packed);
        for part in [header.as_flattened(), id, write.bytes()] {
            rest.put_slice(part);
        }
        Self {
            packed,
            hash,
            id_len: id.len().try_into().expect("ids are at most 2,298 bytes"),
            unsettled: write.is_unsettled(),
        }
    }

    pub(super) fn id(&self) -> &[u8] {
        &self.packed[ID..][..usize::from(self.id_len)]
    }

    pub(super) fn share(&self) -> Share {
        Share::of(self.id().split(|&byte| byte == 0x1f).nth(1).unwrap_or_default())
    }

    pub(super) fn version(&self) -> Version {
        Version::from_bits(self.word(VERSION))
    }

    pub(super) fn expires_at(&self) -> Micros {
        self.word(EXPIRES_AT)
    }

    /// What this record counts against the store's capacity.
    pub(super) fn size(&self) -> usize {
        self.packed.len() + OVERHEAD
    }

    pub(super) fn entry(&self, now: Micros) -> Entry {
        let bytes = Bytes::from_owner(self.packed.clone()).slice(ID + usize::from(self.id_len)..);
        let expires_at = Some(self.expires_at()).filter(|&at| at != NEVER);
        Entry::new(bytes, self.version(), time(self.word(WRITTEN_AT)), time(now))
            .with_unsettled(self.unsettled)
            .with_expiry(expires_at.map(time))
    }

    fn word(&self, at: usize) -> u64 {
        u64::from_ne_bytes(*self.packed[at..].first_chunk().expect("every slot has a header"))
    }
}

pub(super) fn micros(time: Duration) -> Micros {
    time.as_secs() * 1_000_000 + u64::from(time.subsec_micros())
}

fn time(micros: Micros) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_micros(micros)
}
