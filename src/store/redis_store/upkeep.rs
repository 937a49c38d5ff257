//! The calls that visit every bucket: listing and purging.

use std::{collections::BTreeMap, time::Duration};

use futures_util::future::try_join_all;

use super::{
    Shared,
    layout::{Bucket, entry},
    scripts::{LIST, PURGE},
};
use crate::store::{
    Page, Query, StoreError,
    reclaimer::{Reclaim, Reclaimer},
};

/// The most ids that one script lists or purges. The server does nothing else meanwhile.
const BATCH: usize = 500;

/// How many buckets are purged at once.
const PURGE_WIDTH: usize = 16;

/// Ids in order, each with its value unless it is gone.
type Listed = BTreeMap<Vec<u8>, Option<Vec<u8>>>;

impl Shared {
    /// Lists by bucket and then by id. The cursor is the last of each.
    pub(super) async fn list(&self, query: &Query) -> Result<Page, StoreError> {
        let cursor = query.cursor().map(|c| c.split_first().ok_or_else(StoreError::invalid_cursor));
        let (first, last_id) = cursor.transpose()?.unzip();
        let first = first.map_or(0, |&number| usize::from(number));
        let (after, before) = query.id_range(last_id)?;

        let mut page = Page::new(Vec::new(), None);
        let mut room = query.limit().min(BATCH);
        // Each round asks twice as many buckets: a dense listing fetches little that it does not
        // return, and a sparse one takes nine rounds.
        let mut round = first..first + 1;
        while !round.is_empty() {
            let replies = try_join_all(round.clone().map(|number| {
                let after = if number == first { after } else { query.prefix().as_bytes() };
                self.list_bucket(&self.buckets[number], query, (after, &before), room)
            }));
            for (number, (now, listed)) in round.clone().zip(replies.await?) {
                for (id, value) in listed {
                    if let Some(value) = value {
                        page.push_stored(&id, entry(value, now));
                    }
                    room -= 1;
                    if room == 0 {
                        page.next = Some([&[number as u8], &id[..]].concat());
                        return Ok(page);
                    }
                }
            }
            round = round.end..self.buckets.len().min(round.end + 2 * round.len());
        }
        Ok(page)
    }

    async fn list_bucket(
        &self,
        bucket: &Bucket,
        query: &Query,
        bounds: (&[u8], &[u8]),
        limit: usize,
    ) -> Result<(u64, Listed), StoreError> {
        let indexes = [&bucket.unsettled, &bucket.settled];
        let indexes = &indexes[..if query.unsettled_only() { 1 } else { 2 }];
        let reply = self.connection.run(&LIST, |command| {
            command.arg(indexes.len()).arg(indexes).arg(&bucket.records).arg(bounds).arg(limit);
        });
        let (now, listed): (u64, Vec<(_, _)>) = reply.await?;
        Ok((now, Listed::from_iter(listed)))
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
            let reply = self.connection.run(&PURGE, |command| {
                command.arg((2, &bucket.expiring, &bucket.settled, &bucket.records, BATCH));
            });
            let (done, expired): (usize, u64) = reply.await?;
            total += expired;
            if done < BATCH {
                return Ok(total);
            }
        }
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
        if let Err(error) = self.purge().await {
            error.warn("expired idempotency records could not be purged");
        }
    }
}
