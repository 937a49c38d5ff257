//! The records whose ids hash to one part of the store.

use std::{
    iter,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::{BufMut, Bytes};
use hashbrown::HashTable;

use crate::store::{Entry, Group, Query, RecordId, Version, Write};

/// Microseconds since the Unix epoch.
pub(super) type Micros = u64;

const NEVER: Micros = Micros::MAX;

// Where each part starts. The record's bytes follow the id.
const VERSION: usize = 0;
const WRITTEN_AT: usize = 8;
/// When a settled record expires, or an unsettled one is due.
const DEADLINE: usize = 16;
const ID: usize = 24;

/// What the allocator, the reference counts and the table add to a record.
const OVERHEAD: usize = 80;

pub(super) struct Partition {
    /// Kept apart, so that listing them never walks the settled ones.
    unsettled: HashTable<Slot>,
    settled: HashTable<Slot>,
    /// No record expires before this.
    next_expiry: Micros,
    /// No record is due before this.
    next_due: Micros,
}

impl Default for Partition {
    fn default() -> Self {
        Self {
            unsettled: HashTable::new(),
            settled: HashTable::new(),
            next_expiry: NEVER,
            next_due: NEVER,
        }
    }
}

impl Partition {
    /// The record under `id`, expired or not.
    pub(super) fn get(&self, id: &[u8], hash: u32) -> Option<&Slot> {
        [&self.unsettled, &self.settled]
            .into_iter()
            .find_map(|table| table.find(widen(hash), |slot| slot.hash == hash && slot.id() == id))
    }

    /// Removes the record under `id`, expired or not.
    pub(super) fn take(&mut self, id: &[u8], hash: u32) -> Option<Slot> {
        [&mut self.unsettled, &mut self.settled].into_iter().find_map(|table| {
            let found = table.find_entry(widen(hash), |slot| slot.hash == hash && slot.id() == id);
            found.ok().map(|entry| entry.remove().0)
        })
    }

    /// Adds a record, and returns the one that it replaces.
    pub(super) fn put(&mut self, slot: Slot) -> Option<Slot> {
        let replaced = self.take(slot.id(), slot.hash);
        self.next_expiry = self.next_expiry.min(slot.expires_at());
        self.next_due = self.next_due.min(slot.due_at());
        let table = if slot.group.is_some() { &mut self.unsettled } else { &mut self.settled };
        table.insert_unique(widen(slot.hash), slot, |slot| widen(slot.hash));
        replaced
    }

    /// The live records that `query` asks for, in no order.
    pub(super) fn matching<'a>(
        &'a self,
        query: &Query,
        now: Micros,
    ) -> impl Iterator<Item = &'a Slot> {
        let settled = (!query.unsettled_only()).then_some(&self.settled).into_iter().flatten();
        let live = self.unsettled.iter().chain(settled.filter(move |slot| slot.is_live(now)));
        live.filter(|slot| slot.matches(query))
    }

    pub(super) fn due<'a>(&'a self, query: &Query, now: Micros) -> impl Iterator<Item = &'a Slot> {
        let unsettled = (self.next_due <= now).then_some(&self.unsettled).into_iter().flatten();
        unsettled.filter(move |slot| slot.due_at() <= now && slot.matches(query))
    }

    pub(super) fn takes_memory(&self) -> bool {
        self.unsettled.allocation_size() + self.settled.allocation_size() > 0
    }

    /// Drops the records that have expired, and the room that a burst has left in the tables.
    /// Gives how many records went.
    pub(super) fn purge(&mut self, now: Micros, release: impl Fn(&Slot)) -> u64 {
        let mut freed = 0;
        if self.next_expiry <= now {
            self.next_expiry = NEVER;
            self.settled.retain(|slot| {
                let live = slot.is_live(now);
                if live {
                    self.next_expiry = self.next_expiry.min(slot.expires_at());
                } else {
                    freed += 1;
                    release(slot);
                }
                live
            });
        }
        if self.next_due <= now {
            self.next_due = self.unsettled.iter().map(Slot::due_at).min().unwrap_or(NEVER);
        }
        for table in [&mut self.unsettled, &mut self.settled] {
            table.shrink_to(table.len() * 2, |slot| widen(slot.hash));
        }
        freed
    }
}

/// The table looks at both ends of a 64-bit hash.
fn widen(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

/// One record, packed into one allocation.
pub(super) struct Slot {
    packed: Arc<[u8]>,
    /// Kept so that growing a table reads no record.
    hash: u32,
    id_len: u16,
    /// Only an unsettled record has one.
    group: Option<Group>,
}

impl Slot {
    pub(super) fn new(id: &RecordId, hash: u32, write: &Write, now: Micros) -> Self {
        let id = id.as_str().as_bytes();
        let life = write.time_to_live().map(|time| micros(time).max(1));
        let deadline = life.or(write.due_in().map(micros)).map_or(NEVER, |time| now + time);
        let header = [write.version().to_bits(), now, deadline].map(u64::to_ne_bytes);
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
            group: write.group(),
        }
    }

    pub(super) fn id(&self) -> &[u8] {
        &self.packed[ID..][..usize::from(self.id_len)]
    }

    pub(super) fn version(&self) -> Version {
        Version::from_bits(self.word(VERSION))
    }

    pub(super) fn is_live(&self, now: Micros) -> bool {
        self.expires_at() > now
    }

    fn expires_at(&self) -> Micros {
        if self.group.is_none() { self.word(DEADLINE) } else { NEVER }
    }

    fn due_at(&self) -> Micros {
        if self.group.is_some() { self.word(DEADLINE) } else { NEVER }
    }

    fn matches(&self, query: &Query) -> bool {
        query.group().is_none_or(|group| self.group == Some(group))
            && self.id().starts_with(query.prefix().as_bytes())
    }

    /// What this record counts against the store's capacity.
    pub(super) fn size(&self) -> usize {
        self.packed.len() + OVERHEAD
    }

    pub(super) fn entry(&self, now: Micros) -> Entry {
        let bytes = Bytes::from_owner(self.packed.clone()).slice(ID + usize::from(self.id_len)..);
        let expires_at = Some(self.expires_at()).filter(|&at| at != NEVER);
        Entry::new(bytes, self.version(), time(self.word(WRITTEN_AT)), time(now))
            .with_unsettled(self.group.is_some())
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
