//! The store that lives in one process.

mod partition;

use std::{
    fmt,
    hash::{BuildHasher, Hasher, RandomState},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use tokio::time::Instant;

use self::partition::{Micros, Partition, Slot, micros};
use super::{
    DuePage, Entry, Page, Query, RecordId, Store, StoreError, Version, Write, Written,
    reclaimer::{Reclaim, Reclaimer},
};
use crate::quota::{Quota, Share};

/// Partitions give listings an order to page through, and keep each resize and purge short.
const PARTITIONS: usize = 256;

type Entries = Vec<(RecordId, Entry)>;

/// A store in this process's memory, bounded in bytes.
///
/// Its records end with the process, and no other process sees them: it suits tests, and a single
/// replica whose clients do not retry across a restart. Clones share their records.
///
/// It never evicts. When full it refuses new keys, and still replays and settles those it has. Its
/// last quarter is kept for scopes that hold little, so that no scope can shut the others out.
///
/// ```
/// use tower_idempotency::MemoryStore;
///
/// let store = MemoryStore::with_max_bytes(64 << 20);
/// assert_eq!(store.used_bytes(), 0);
/// ```
#[derive(Clone)]
pub struct MemoryStore(Arc<Shared>);

struct Shared {
    partitions: Box<[Mutex<Partition>]>,
    /// Keyed at random, because clients choose the ids.
    hasher: RandomState,
    max_bytes: usize,
    bytes: Quota,
    warned: AtomicBool,
    /// One reading of both clocks. Time goes on from the monotonic one, which cannot step.
    origin: (Instant, Micros),
    reclaimer: Reclaimer,
}

impl MemoryStore {
    /// An empty store of at most 1 GiB.
    pub fn new() -> Self {
        Self::with_max_bytes(1 << 30)
    }

    /// An empty store that refuses new keys past `max_bytes`, and logs a warning from 80% of that.
    ///
    /// # Panics
    ///
    /// If `max_bytes` is zero.
    #[track_caller]
    pub fn with_max_bytes(max_bytes: usize) -> Self {
        assert!(max_bytes > 0, "the memory store's size must not be zero");
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self(Arc::new(Shared {
            partitions: (0..PARTITIONS).map(|_| Mutex::default()).collect(),
            hasher: RandomState::new(),
            max_bytes,
            bytes: Quota::default(),
            warned: AtomicBool::new(false),
            origin: (Instant::now(), micros(since_epoch)),
            reclaimer: Reclaimer::default(),
        }))
    }

    /// The memory that the records take, with those that have expired and are not yet reclaimed.
    pub fn used_bytes(&self) -> usize {
        self.0.bytes.used()
    }

    fn write(
        &self,
        id: &RecordId,
        expected: Option<Version>,
        write: Option<&Write>,
    ) -> Result<Written, StoreError> {
        let shared = &self.0;
        let (index, hash) = shared.locate(id);
        let mut partition = shared.partition(index);
        let now = shared.now();
        let current = partition.get(id.as_str().as_bytes(), hash).filter(|slot| slot.is_live(now));
        if current.map(Slot::version) != expected {
            return Ok(Written::Mismatch(current.map(|slot| slot.entry(now))));
        }
        let share = share_of(id.as_str().as_bytes());
        let replaced = match write {
            Some(write) => {
                let slot = Slot::new(id, hash, write, now);
                shared.reserve(share, slot.size(), expected.is_none())?;
                partition.put(slot)
            }
            None => partition.take(id.as_str().as_bytes(), hash),
        };
        drop(partition);
        if let Some(slot) = replaced {
            shared.bytes.give_back(share, slot.size());
        }
        shared.keep_reclaiming();
        Ok(Written::Applied)
    }
}

impl Shared {
    fn now(&self) -> Micros {
        self.origin.1 + micros(self.origin.0.elapsed())
    }

    fn partition(&self, index: usize) -> MutexGuard<'_, Partition> {
        self.partitions[index].lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// An id's partition, and its hash within it.
    fn locate(&self, id: &RecordId) -> (usize, u32) {
        let mut hasher = self.hasher.build_hasher();
        hasher.write(id.as_str().as_bytes());
        let hash = hasher.finish();
        ((hash >> 32) as usize % PARTITIONS, hash as u32)
    }

    /// Only a new key is refused: a claim that could not be settled would become unknown.
    fn reserve(&self, share: Share, size: usize, is_new_key: bool) -> Result<(), StoreError> {
        if !is_new_key {
            self.bytes.take(share, size);
        } else if !self.bytes.try_take(share, size, self.max_bytes) {
            let limit = self.max_bytes;
            return Err(StoreError::full(format!(
                "its limit of {limit} bytes, or this scope's share of it, is reached"
            )));
        }
        let used = self.bytes.used();
        if used >= self.warning_level() && !self.warned.swap(true, Relaxed) {
            tracing::warn!(
                used_bytes = used,
                max_bytes = self.max_bytes,
                "the idempotency memory store is 80% full; when full it refuses new keys"
            );
        }
        Ok(())
    }

    /// A page of what `select` finds, by partition and then by id. The cursor is the last id listed.
    fn page(
        &self,
        query: &Query,
        select: impl Fn(&Partition, Micros) -> Vec<&Slot>,
    ) -> Result<(Entries, Option<Vec<u8>>), StoreError> {
        let after = query.cursor().map(|id| parse_id(id).ok_or_else(StoreError::invalid_cursor));
        let after = after.transpose()?.map(|id| (self.locate(&id).0, id));
        let after = after.as_ref().map(|(index, id)| (*index, id.as_str().as_bytes()));
        let mut entries = Entries::new();
        for index in after.map_or(0, |(index, _)| index)..PARTITIONS {
            let partition = self.partition(index);
            let now = self.now();
            let mut slots = select(&partition, now);
            slots.retain(|slot| Some((index, slot.id())) > after);
            // One more than fits tells whether this page is the last.
            let wanted = (query.limit() - entries.len()).saturating_add(1);
            if slots.len() > wanted {
                slots.select_nth_unstable_by_key(wanted, |slot| slot.id());
                slots.truncate(wanted);
            }
            slots.sort_unstable_by_key(|slot| slot.id());
            for slot in slots {
                if entries.len() == query.limit() {
                    let next = entries.last().map(|(id, _)| id.as_str().into());
                    return Ok((entries, next));
                }
                entries.extend(parse_id(slot.id()).map(|id| (id, slot.entry(now))));
            }
        }
        Ok((entries, None))
    }

    fn warning_level(&self) -> usize {
        self.max_bytes / 5 * 4
    }

    async fn purge(&self) -> u64 {
        let release = |slot: &Slot| _ = self.bytes.give_back(share_of(slot.id()), slot.size());
        let mut records = 0;
        for index in (0..PARTITIONS).filter(|&index| self.partition(index).takes_memory()) {
            records += self.partition(index).purge(self.now(), release);
            tokio::task::coop::consume_budget().await;
        }
        if self.bytes.used() < self.warning_level() {
            self.warned.store(false, Relaxed);
        }
        records
    }
}

impl Reclaim for Shared {
    fn reclaimer(&self) -> &Reclaimer {
        &self.reclaimer
    }

    /// A pass may read every record, so a larger store passes less often.
    fn pause(&self) -> Duration {
        Duration::from_secs(1 + (self.bytes.used() >> 26) as u64)
    }

    async fn reclaim(&self) {
        self.purge().await;
    }
}

#[async_trait]
impl Store for MemoryStore {
    async fn read(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        let (index, hash) = self.0.locate(id);
        Ok(self.0.partition(index).get(id.as_str().as_bytes(), hash).and_then(|slot| {
            let now = self.0.now();
            slot.is_live(now).then(|| slot.entry(now))
        }))
    }

    async fn insert(&self, id: &RecordId, write: &Write) -> Result<Written, StoreError> {
        self.write(id, None, Some(write))
    }

    async fn replace(
        &self,
        id: &RecordId,
        expected: Version,
        write: &Write,
    ) -> Result<Written, StoreError> {
        self.write(id, Some(expected), Some(write))
    }

    async fn remove(&self, id: &RecordId, expected: Version) -> Result<Written, StoreError> {
        self.write(id, Some(expected), None)
    }

    async fn list(&self, query: &Query) -> Result<Page, StoreError> {
        let (entries, next) =
            self.0.page(query, |partition, now| partition.matching(query, now).collect())?;
        Ok(Page::new(entries, next))
    }

    async fn due(&self, query: &Query) -> Result<Option<DuePage>, StoreError> {
        let (entries, next) =
            self.0.page(query, |partition, now| partition.due(query, now).collect())?;
        Ok(Some(DuePage::new(entries.into_iter().map(|(id, _)| id).collect(), next)))
    }

    async fn count(&self, query: &Query) -> Result<Option<u64>, StoreError> {
        let (query, now) = (query.clone().with_unsettled_only(true), self.0.now());
        let count = |index| self.0.partition(index).matching(&query, now).count() as u64;
        Ok(Some((0..PARTITIONS).map(count).sum()))
    }

    async fn purge(&self) -> Result<u64, StoreError> {
        Ok(self.0.purge().await)
    }

    fn default_retention(&self) -> Option<Duration> {
        Some(Duration::from_hours(24))
    }

    fn reads_are_cheap(&self) -> bool {
        true
    }
}

/// The share of the id's scope.
fn share_of(id: &[u8]) -> Share {
    Share::of(id.split(|&byte| byte == 0x1f).nth(1).unwrap_or_default())
}

fn parse_id(bytes: &[u8]) -> Option<RecordId> {
    str::from_utf8(bytes).ok()?.parse().ok()
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore")
            .field("used_bytes", &self.used_bytes())
            .field("max_bytes", &self.0.max_bytes)
            .finish_non_exhaustive()
    }
}
