//! The calls that visit every bucket: listing and purging.

use std::{collections::BTreeSet, time::Duration};

use futures_util::{
    StreamExt,
    future::{join_all, try_join_all},
    stream,
};
use tokio::time::timeout;

use super::{
    Shared,
    layout::Bucket,
    link::Lane,
    scripts::{DUE, IDS, TIDY},
};
use crate::store::{
    Page, Query, StoreError,
    reclaimer::{Reclaim, Reclaimer},
};

/// The most ids that one script lists or purges. The server does nothing else meanwhile.
const BATCH: usize = 500;

/// How many records a listing reads at once.
const READ_WIDTH: usize = 64;

/// How many buckets are purged at once.
const PURGE_WIDTH: usize = 16;

/// How long a listing spends on ids whose records are gone. While a cluster moves their slot, its
/// client would try again for minutes.
const TIDY_TIMEOUT: Duration = Duration::from_millis(250);

/// How long one call of a purge may take. Nobody else bounds the purge in the background.
const PURGE_TIMEOUT: Duration = Duration::from_secs(30);

/// A bucket's number, and an id from its indexes.
type Indexed = (usize, Vec<u8>);

impl Shared {
    /// Lists by bucket and then by id. The cursor is the last of each.
    ///
    /// Each call names one key, so the listing is whole even while a cluster moves a slot.
    pub(super) async fn list(&self, query: &Query) -> Result<Page, StoreError> {
        let limit = query.limit().min(BATCH);
        let ids = self.first_ids(query, limit).await?;
        let next = ids.get(limit - 1).map(|(number, id)| [&[*number as u8], &id[..]].concat());
        let (mut page, mut gone) = (Page::new(Vec::new(), next), Vec::new());
        let read = |(number, id): &Indexed| {
            let key = self.buckets[*number].key_of_stored(id);
            async move { self.read(&key).await }
        };
        let reads: Vec<_> = ids.iter().map(read).collect();
        let reads: Vec<_> = stream::iter(reads).buffered(READ_WIDTH).collect().await;
        for (indexed, first_try) in ids.into_iter().zip(reads) {
            // A cluster's client cannot follow several keys of a moving slot at once.
            let stored = match first_try {
                Ok(stored) => stored,
                Err(_) => read(&indexed).await?,
            };
            let (number, id) = indexed;
            match stored {
                None => gone.push((number, id)),
                // It was settled after the index was read.
                Some(Ok(entry)) if query.unsettled_only() && !entry.is_unsettled() => {}
                Some(stored) => page.push_stored(&id, stored),
            }
        }
        let tidying = gone.chunk_by(|a, b| a.0 == b.0).map(|gone| {
            self.tidy(&self.buckets[gone[0].0], gone.iter().map(|(_, id)| id.clone()).collect())
        });
        // What is left costs the next listing one read each.
        let _ = timeout(TIDY_TIMEOUT, join_all(tidying)).await;
        Ok(page)
    }

    /// The first `limit` ids that follow the query's cursor.
    async fn first_ids(&self, query: &Query, limit: usize) -> Result<Vec<Indexed>, StoreError> {
        let cursor = query.cursor().map(|c| c.split_first().ok_or_else(StoreError::invalid_cursor));
        let (first, last_id) = cursor.transpose()?.unzip();
        let first = first.map_or(0, |&number| usize::from(number));
        let (after, before) = query.id_range(last_id)?;

        let mut ids = Vec::new();
        // Each round asks twice as many buckets: a dense listing fetches little that it does not
        // return, and a sparse one takes nine rounds.
        let mut round = first..first + 1;
        while !round.is_empty() && ids.len() < limit {
            let replies = try_join_all(round.clone().map(|number| {
                let after = if number == first { after } else { query.prefix().as_bytes() };
                self.ids_in(&self.buckets[number], query, (after, &before), limit - ids.len())
            }));
            for (number, found) in round.clone().zip(replies.await?) {
                ids.extend(found.into_iter().map(|id| (number, id)));
            }
            round = round.end..self.buckets.len().min(round.end + 2 * round.len());
        }
        ids.truncate(limit);
        Ok(ids)
    }

    /// The order of the two calls matters: an id that leaves `unsettled` enters `settled`, and stays
    /// there for as long as its record lives.
    async fn ids_in(
        &self,
        bucket: &Bucket,
        query: &Query,
        bounds: (&[u8], &[u8]),
        limit: usize,
    ) -> Result<BTreeSet<Vec<u8>>, StoreError> {
        let indexes = [&bucket.unsettled, &bucket.settled];
        let mut ids = BTreeSet::new();
        for index in &indexes[..if query.unsettled_only() { 1 } else { 2 }] {
            let reply = self.connection.run::<Vec<Vec<u8>>>(Lane::Small, &IDS, |command| {
                command.arg(1).arg(index).arg(bounds).arg(limit);
            });
            ids.extend(reply.await?);
        }
        Ok(ids)
    }

    /// Redis drops expired records by itself. This drops their ids from the indexes.
    pub(super) async fn purge(&self) -> Result<u64, StoreError> {
        let mut total = 0;
        for buckets in self.buckets.chunks(PURGE_WIDTH) {
            let purges = buckets.iter().map(|bucket| self.purge_bucket(bucket));
            total += try_join_all(purges).await?.iter().sum::<u64>();
        }
        Ok(total)
    }

    async fn purge_bucket(&self, bucket: &Bucket) -> Result<u64, StoreError> {
        let mut total = 0;
        loop {
            let batch = timeout(PURGE_TIMEOUT, async {
                let due = self.connection.run(Lane::Small, &DUE, |command| {
                    command.arg((1, &bucket.expiring, BATCH));
                });
                self.tidy(bucket, due.await?).await
            });
            let (done, expired) = batch.await.map_err(StoreError::unavailable)??;
            total += expired;
            if done < BATCH {
                return Ok(total);
            }
        }
    }

    /// Runs [`TIDY`].
    async fn tidy(&self, bucket: &Bucket, ids: Vec<Vec<u8>>) -> Result<(usize, u64), StoreError> {
        if ids.is_empty() {
            return Ok((0, 0));
        }
        let records: Vec<_> = ids.iter().map(|id| bucket.key_of_stored(id)).collect();
        let reply = self.connection.run(Lane::Small, &TIDY, |command| {
            command.arg((3 + ids.len(), &bucket.unsettled, &bucket.settled, &bucket.expiring));
            command.arg(&records).arg(&ids);
        });
        reply.await
    }
}

impl Reclaim for Shared {
    fn reclaimer(&self) -> &Reclaimer {
        &self.reclaimer
    }

    fn pause(&self) -> Duration {
        Duration::from_secs(10)
    }

    async fn reclaim(&self) {
        // A server that never answers this was warned of at the start.
        let _ = self.risks.check(&self.connection).await;
        if let Err(error) = self.purge().await {
            error.warn("expired idempotency records could not be purged");
        }
    }
}
