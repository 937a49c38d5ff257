//! Notices that a store has lost data, by an entry of the store's own that only moves forward.
//!
//! All processes share the one marker, which holds a random lineage and a count. A process that has
//! written since its last look adds one to the count. So a marker that is gone, or whose count has
//! fallen, shows a loss. Whoever sees that starts a new lineage, which tells the other processes.

use std::{
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use bytes::Buf;

use super::{
    Entry, RecordId, Store, StoreError, Version, Write, Written, durable::report_loss,
    reclaimer::Reclaimer,
};

const INTERVAL: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(5);

/// Every listing is of one namespace. This one starts with a noncharacter, which Unicode keeps out
/// of text.
static ID: LazyLock<RecordId> = LazyLock::new(|| {
    RecordId::new("\u{ffff}tower-idempotency", "", "marker").expect("the names are valid")
});

/// One process's watch over a store's marker.
#[derive(Debug, Default)]
pub(super) struct Marker {
    task: Reclaimer,
    /// Whether this process has written since it last moved the marker.
    is_behind: Arc<AtomicBool>,
}

impl Marker {
    /// Call this on every write. It keeps watch for as long as `shared` lives, through the store
    /// that `store` makes of it.
    pub(super) fn watch<T, S>(&self, shared: &Arc<T>, store: fn(Arc<T>) -> S)
    where
        T: Send + Sync + 'static,
        S: Store,
    {
        if !self.is_behind.load(Ordering::Relaxed) {
            self.is_behind.store(true, Ordering::Relaxed);
        }
        self.task.keep_running(|| {
            let shared = Arc::downgrade(shared);
            let mut watch = Watch { seen: None, is_behind: self.is_behind.clone() };
            async move {
                while let Some(store) = shared.upgrade().map(store) {
                    // An outage is reported by the calls that it fails.
                    let _ = tokio::time::timeout(TIMEOUT, watch.look(&store)).await;
                    drop(store);
                    tokio::time::sleep(INTERVAL).await;
                }
            }
        });
    }
}

/// What the marker holds, which is a stored format: two big-endian numbers.
#[derive(Clone, Copy)]
struct Mark {
    lineage: u64,
    count: u64,
}

impl Mark {
    fn first() -> Self {
        Self { lineage: Version::fresh().to_bits(), count: 0 }
    }

    fn next(self) -> Self {
        Self { count: self.count.saturating_add(1), ..self }
    }

    fn follows(self, earlier: Self) -> bool {
        self.lineage == earlier.lineage && self.count >= earlier.count
    }

    fn of(entry: &Entry) -> Option<Self> {
        let mut bytes = &entry.bytes()[..];
        Some(Self { lineage: bytes.try_get_u64().ok()?, count: bytes.try_get_u64().ok()? })
    }

    fn to_write(self) -> Write {
        let bytes = [self.lineage, self.count].map(u64::to_be_bytes).concat();
        Write::settled(bytes.into(), Version::fresh(), None)
    }
}

struct Watch {
    /// The last mark that the store acknowledged or showed, unless its loss has been reported.
    seen: Option<Mark>,
    is_behind: Arc<AtomicBool>,
}

impl Watch {
    async fn look(&mut self, store: &impl Store) -> Result<(), StoreError> {
        let entry = store.read(&ID).await?;
        let mut found = entry.as_ref().and_then(Mark::of);
        if let Some(seen) = self.seen
            && !found.is_some_and(|found| found.follows(seen))
        {
            report_loss("its marker has vanished or gone back");
            // A new lineage is kept: whoever started it has seen the same loss.
            found = found.filter(|found| found.lineage != seen.lineage);
        }
        self.seen = found;
        if found.is_some() && !self.is_behind.load(Ordering::Relaxed) {
            return Ok(());
        }

        let mark = found.map_or_else(Mark::first, Mark::next);
        let written = match entry {
            Some(entry) => store.replace(&ID, entry.version(), &mark.to_write()).await?,
            None => store.insert(&ID, &mark.to_write()).await?,
        };
        match written {
            Written::Applied => {
                self.seen = Some(mark);
                // Only now, because the marker's own write has set it.
                self.is_behind.store(false, Ordering::Relaxed);
            }
            Written::Mismatch(Some(entry)) if found.is_none() => self.seen = Mark::of(&entry),
            _ => {}
        }
        Ok(())
    }
}
