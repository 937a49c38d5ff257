//! Notices that a store has lost data, by looking for a record that it has acknowledged.
//!
//! So the store needs no lasting entry of its own. Only a process that removes records, as an erasure
//! does, leaves a short-lived notice for the others.

use std::{
    sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use bytes::Bytes;
use tokio::time::{Instant, sleep, timeout};

use super::{RecordId, Store, StoreError, Version, Write, Written, reclaimer::Reclaimer};

const INTERVAL: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(5);

/// A larger record is looked for less often, so that an idle process reads next to nothing.
const BYTES_PER_INTERVAL: usize = 32 << 10;

/// A record that is closer to its expiry proves nothing, since the store's clock may run ahead.
const MARGIN: Duration = Duration::from_secs(60);

/// Every listing is of one namespace. This one starts with a noncharacter, which Unicode keeps out
/// of text.
static NOTICE: LazyLock<RecordId> = LazyLock::new(|| {
    RecordId::new("\u{ffff}tower-idempotency", "", "removal").expect("the names are valid")
});
const NOTICE_LIFE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct Witness {
    task: Reclaimer,
    records: Arc<Mutex<Records>>,
}

#[derive(Default)]
struct Records {
    /// From before the last look, and so from before any loss that is still to be found.
    watched: Option<Kept>,
    latest: Option<Kept>,
    notice_given_at: Option<Instant>,
}

/// A settled record that the store has acknowledged.
#[derive(Clone)]
struct Kept {
    id: RecordId,
    version: Version,
    size: usize,
    until: Option<Instant>,
}

fn lock(records: &Mutex<Records>) -> MutexGuard<'_, Records> {
    records.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Witness {
    /// Keeps watch for as long as `shared` lives, through the store that `store` makes of it.
    pub(super) fn watch<T, S>(&self, shared: &Arc<T>, store: fn(Arc<T>) -> S)
    where
        T: Send + Sync + 'static,
        S: Store,
    {
        self.task.keep_running(|| {
            let (shared, records) = (Arc::downgrade(shared), self.records.clone());
            async move {
                loop {
                    let size = lock(&records).watched.as_ref().map_or(0, |kept| kept.size);
                    sleep(INTERVAL * (1 + size / BYTES_PER_INTERVAL) as u32).await;
                    let Some(shared) = shared.upgrade() else { return };
                    // An outage is reported by the calls that it fails.
                    let _ = timeout(TIMEOUT, look(&records, &store(shared))).await;
                }
            }
        });
    }

    /// Call this before anything that may change the record under `id`.
    pub(super) fn forget(&self, id: &RecordId) {
        let Records { watched, latest, .. } = &mut *lock(&self.records);
        for kept in [watched, latest] {
            kept.take_if(|kept| kept.id == *id);
        }
    }

    /// Call this before removing a record, so that no process takes its absence for a loss.
    ///
    /// A notice that cannot be written, as on a full disk, must not stop the removal.
    pub(super) async fn will_remove(&self, id: &RecordId, store: &impl Store) {
        self.forget(id);
        let given_at = lock(&self.records).notice_given_at;
        if id.attachment().is_some() || given_at.is_some_and(|at| at.elapsed() < NOTICE_LIFE / 10) {
            return;
        }
        let notice = Write::settled(Bytes::new(), Version::fresh(), Some(NOTICE_LIFE));
        let mut written = store.insert(&NOTICE, &notice).await;
        if let Ok(Written::Mismatch(Some(earlier))) = &written {
            // A mismatch here is another process's fresh notice.
            written = store.replace(&NOTICE, earlier.version(), &notice).await;
        }
        lock(&self.records).notice_given_at = written.ok().map(|_| Instant::now());
    }

    /// Call this with each write that was applied. Attached entries are never watched, so that their
    /// removal, which is routine, needs no notice.
    pub(super) fn note(&self, id: &RecordId, write: &Write) {
        let life = write.time_to_live();
        if write.is_unsettled()
            || id.attachment().is_some()
            || life.is_some_and(|life| life <= MARGIN)
        {
            return;
        }
        let until = life.and_then(|life| Instant::now().checked_add(life - MARGIN));
        let Records { watched, latest, .. } = &mut *lock(&self.records);
        let place = if watched.is_none() { watched } else { latest };
        *place = Some(Kept {
            id: id.clone(),
            version: write.version(),
            size: write.bytes().len(),
            until,
        });
    }
}

async fn look(records: &Mutex<Records>, store: &impl Store) -> Result<(), StoreError> {
    let watched = lock(records).watched.clone();
    let (found, is_unexplained) = match &watched {
        Some(kept) => match store.read(&kept.id).await? {
            Some(entry) => (Some(entry.version()), false),
            None => (None, store.read(&NOTICE).await?.is_none()),
        },
        None => (None, false),
    };
    let mut records = lock(records);
    match records.watched.take() {
        Some(kept) if watched.is_none_or(|read| read.version != kept.version) => {
            records.watched = Some(kept);
        }
        Some(kept) if is_unexplained && kept.until.is_none_or(|until| Instant::now() < until) => {
            // The latest may have gone in the same loss, which is reported once.
            records.latest = None;
            drop(records);
            tracing::error!(
                "the idempotency store has lost data: a record that it had acknowledged has \
                 vanished, as after a flush, a restart without persistence, a failover or a \
                 restored backup; the keys of the lost records will run again"
            );
            #[cfg(feature = "metrics")]
            metrics::counter!("idempotency_lost_data_total", "what" => "marker").increment(1);
        }
        kept => {
            let unchanged = kept.filter(|kept| found == Some(kept.version));
            records.watched = records.latest.take().or(unchanged);
        }
    }
    Ok(())
}
