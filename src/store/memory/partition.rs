//! The records whose ids hash to one part of the store.

use hashbrown::HashTable;

use super::slot::{Micros, NEVER, Slot};

pub(super) struct Partition {
    /// Kept apart, so that listing them never walks the settled ones.
    unsettled: HashTable<Slot>,
    settled: HashTable<Slot>,
    /// No record expires before this.
    next_expiry: Micros,
}

impl Default for Partition {
    fn default() -> Self {
        Self { unsettled: HashTable::new(), settled: HashTable::new(), next_expiry: NEVER }
    }
}

impl Partition {
    /// The record under `id`, unless it has expired.
    pub(super) fn get(&self, id: &[u8], hash: u32, now: Micros) -> Option<&Slot> {
        [&self.unsettled, &self.settled]
            .into_iter()
            .find_map(|table| table.find(widen(hash), |slot| slot.hash == hash && slot.id() == id))
            .filter(|slot| slot.expires_at() > now)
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
        let table = if slot.unsettled { &mut self.unsettled } else { &mut self.settled };
        table.insert_unique(widen(slot.hash), slot, |slot| widen(slot.hash));
        replaced
    }

    pub(super) fn live(&self, unsettled_only: bool, now: Micros) -> impl Iterator<Item = &Slot> {
        let settled = (!unsettled_only).then_some(&self.settled).into_iter().flatten();
        self.unsettled.iter().chain(settled.filter(move |slot| slot.expires_at() > now))
    }

    /// Drops the records that have expired, and the room that a burst has left in the tables.
    /// Gives how many records went.
    pub(super) fn purge(&mut self, now: Micros, release: impl Fn(&Slot)) -> u64 {
        let mut freed = 0;
        if self.next_expiry <= now {
            self.next_expiry = NEVER;
            self.settled.retain(|slot| {
                let live = slot.expires_at() > now;
                if live {
                    self.next_expiry = self.next_expiry.min(slot.expires_at());
                } else {
                    freed += 1;
                    release(slot);
                }
                live
            });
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
