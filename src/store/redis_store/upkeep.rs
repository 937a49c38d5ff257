//! Keeps the indexes in step with the records, in the background.
//!
//! Redis drops an expired record without its ids, and a writer that knows no groups and due times
//! leaves those as they were. Migrating what such a writer stored is the same repair.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{StreamExt, stream};
use tokio::{sync::OnceCell, time::timeout};

use super::{
    Shared,
    connection::Lane,
    layout::Bucket,
    listing::{BATCH, Members, Tally},
    scripts::{AUDIT, EXPIRED, REINDEX, TIDY},
};
use crate::store::{
    StoreError,
    reclaimer::{Reclaim, Reclaimer},
};

const INTERVAL: Duration = Duration::from_secs(10);

/// How many buckets are purged at once.
const PURGE_WIDTH: usize = 16;

/// How many buckets are repaired at once. New claims queue behind that many scripts.
const REPAIR_WIDTH: usize = 2;

/// After how many members a round stops auditing buckets that show no sign of a fault.
const AUDITED_PER_ROUND: u64 = 5000;

/// How long the first query of groups or due times waits for the repair. The rounds do the rest.
const MIGRATION_WAIT: Duration = Duration::from_millis(1500);

/// How long one step may take. Nobody else bounds a call in the background.
const TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Upkeep {
    task: Reclaimer,
    migrated: OnceCell<()>,
    /// The bucket whose turn it is to be audited. Each process starts elsewhere, so they share the work.
    next_audit: AtomicU8,
}

impl Upkeep {
    pub(super) fn new() -> Self {
        let next_audit = fastrand::u8(..).into();
        Self { task: Reclaimer::default(), migrated: OnceCell::new(), next_audit }
    }
}

impl Shared {
    /// Call this before reading groups or due times.
    pub(super) async fn migrate(self: &Arc<Self>) {
        self.keep_reclaiming();
        let repair = || async { _ = timeout(MIGRATION_WAIT, Box::pin(self.repair())).await };
        self.upkeep.migrated.get_or_init(repair).await;
    }

    /// Audits every bucket whose ids and members of groups differ in number, and a few others in turn.
    async fn repair(&self) -> Result<(), StoreError> {
        let all = Members::Unsettled(b"-", b"+");
        let Tally { mut counts, failure } = bounded(self.tally(&all)).await?;
        let first = self.upkeep.next_audit.load(Relaxed);
        counts.sort_by_key(|(number, _)| number.wrapping_sub(first));
        let (mut audits, mut audited) = (Vec::new(), 0);
        for (number, size) in counts {
            let has_its_turn = audited < AUDITED_PER_ROUND;
            if has_its_turn {
                audited += size;
                self.upkeep.next_audit.store(number.wrapping_add(1), Relaxed);
            }
            audits.push(self.repair_bucket(self.bucket(number), has_its_turn));
        }
        let results: Vec<_> = stream::iter(audits).buffer_unordered(REPAIR_WIDTH).collect().await;
        results.into_iter().chain(failure.map(Err)).collect()
    }

    async fn repair_bucket(&self, bucket: &Bucket, has_its_turn: bool) -> Result<(), StoreError> {
        let mut after = Vec::<u8>::new();
        while !self.connection.is_down_alone(bucket.number) {
            let audit = self.connection.run(bucket.number, Lane::Small, &AUDIT, |command| {
                command.arg((1, &bucket.unsettled, &bucket.records, &bucket.due));
                command.arg(&after).arg(BATCH).arg(has_its_turn);
            });
            let (next, suspects): (Vec<u8>, _) = bounded(audit).await?;
            bounded(self.reindex(bucket, suspects)).await?;
            if next.is_empty() {
                break;
            }
            after = next;
        }
        Ok(())
    }

    async fn reindex(&self, bucket: &Bucket, ids: Vec<Vec<u8>>) -> Result<(), StoreError> {
        if ids.is_empty() {
            return Ok(());
        }
        let keys: Vec<_> = ids.iter().flat_map(|id| [bucket.key(id), bucket.due_key(id)]).collect();
        let reply = self.connection.run(bucket.number, Lane::Small, &REINDEX, |command| {
            command.arg(1 + keys.len()).arg(&bucket.unsettled).arg(&keys).arg(&ids);
        });
        reply.await
    }

    /// Drops the ids of expired records from the indexes, on every primary that answers.
    pub(super) async fn purge(&self) -> Result<u64, StoreError> {
        let Tally { counts, failure } = bounded(self.tally(&Members::Expired)).await?;
        let purges: Vec<_> =
            counts.into_iter().map(|(number, _)| self.purge_bucket(self.bucket(number))).collect();
        let results: Vec<_> = stream::iter(purges).buffer_unordered(PURGE_WIDTH).collect().await;
        results.into_iter().chain(failure.map(Err)).sum()
    }

    async fn purge_bucket(&self, bucket: &Bucket) -> Result<u64, StoreError> {
        let mut total = 0;
        loop {
            let ids = self.connection.run(bucket.number, Lane::Small, &EXPIRED, |command| {
                command.arg((1, &bucket.expiring, BATCH));
            });
            let ids = bounded(ids).await?;
            let (done, expired) = bounded(self.tidy(bucket, ids)).await?;
            total += expired;
            if done < BATCH {
                return Ok(total);
            }
        }
    }

    /// Runs [`TIDY`].
    pub(super) async fn tidy(
        &self,
        bucket: &Bucket,
        ids: Vec<Vec<u8>>,
    ) -> Result<(usize, u64), StoreError> {
        if ids.is_empty() {
            return Ok((0, 0));
        }
        let records: Vec<_> = ids.iter().map(|id| bucket.key(id)).collect();
        let reply = self.connection.run(bucket.number, Lane::Small, &TIDY, |command| {
            command.arg((3 + ids.len(), &bucket.unsettled, &bucket.settled, &bucket.expiring));
            command.arg(&records).arg(&ids);
        });
        reply.await
    }
}

async fn bounded<T>(step: impl Future<Output = Result<T, StoreError>>) -> Result<T, StoreError> {
    timeout(TIMEOUT, step).await.map_err(StoreError::unavailable)?
}

impl Reclaim for Shared {
    fn reclaimer(&self) -> &Reclaimer {
        &self.upkeep.task
    }

    fn pause(&self) -> Duration {
        INTERVAL
    }

    async fn reclaim(&self) {
        self.settings.check_again(&self.connection).await;
        if let Err(error) = self.purge().await {
            error.warn("expired idempotency records could not be purged");
        }
        if let Err(error) = self.repair().await {
            error.warn("the indexes of idempotency records could not be checked");
        }
    }
}
