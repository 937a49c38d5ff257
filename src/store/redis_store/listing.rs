//! Reading the indexes of every bucket: listing, finding what is due, and counting.

use std::{collections::BTreeSet, time::Duration};

use bytes::Buf;
use futures_util::{
    StreamExt,
    future::{join_all, try_join_all},
    stream,
};
use tokio::time::timeout;

use super::{
    Shared,
    connection::{Connection, Lane},
    layout::{Bucket, group_tag},
    scripts::{DUE, IDS, NOW},
};
use crate::store::{DuePage, Page, Query, StoreError};

/// The most ids that one script handles. The server does nothing else meanwhile.
pub(super) const BATCH: usize = 500;

/// How many records a listing reads at once.
const READ_WIDTH: usize = 64;

/// How long a listing spends on ids whose records are gone. While a cluster moves their slot, the
/// driver would try again for minutes.
const TIDY_TIMEOUT: Duration = Duration::from_millis(250);

/// A bucket's number, and something from its indexes.
type InBucket<T> = (u8, T);

/// The members of an index that are to be counted.
pub(super) enum Members<'a> {
    /// Those of `unsettled` between two bounds, as `ZLEXCOUNT` takes them.
    Unsettled(&'a [u8], &'a [u8]),
    /// Those whose due time has come, in the namespace of this prefix.
    Due(&'a str),
    Expired,
}

impl Members<'_> {
    fn key(&self, bucket: &Bucket) -> Vec<u8> {
        match self {
            Self::Unsettled(..) => bucket.unsettled.clone().into(),
            Self::Due(prefix) => bucket.due_key(prefix.as_bytes()),
            Self::Expired => bucket.expiring.clone().into(),
        }
    }

    /// `now` is in microseconds.
    fn count(&self, key: &[u8], now: u64) -> redis::Cmd {
        let mut command = redis::Cmd::new();
        match self {
            Self::Unsettled(from, to) => command.arg("ZLEXCOUNT").arg(key).arg(*from).arg(*to),
            Self::Due(_) => command.arg("ZCOUNT").arg(key).arg("-inf").arg(now),
            Self::Expired => command.arg("ZCOUNT").arg(key).arg("-inf").arg(now / 1000),
        };
        command
    }
}

pub(super) struct Tally {
    /// The buckets that have such members, in order and with how many.
    pub(super) counts: Vec<InBucket<u64>>,
    /// Why the buckets of some primary are missing.
    pub(super) failure: Option<StoreError>,
}

/// A place in one bucket's due times.
struct Due {
    /// When the paging reached this bucket. What falls due later is left out, so that paging ends.
    latest: u64,
    at: u64,
    id: Vec<u8>,
}

impl Due {
    fn cursor(&self, bucket: u8) -> Vec<u8> {
        [&[bucket][..], &self.latest.to_be_bytes(), &self.at.to_be_bytes(), &self.id].concat()
    }

    fn from_cursor(mut cursor: &[u8]) -> Option<InBucket<Self>> {
        let bucket = cursor.try_get_u8().ok()?;
        let (latest, at) = (cursor.try_get_u64().ok()?, cursor.try_get_u64().ok()?);
        cursor.contains(&0x1f).then(|| (bucket, Self { latest, at, id: cursor.to_vec() }))
    }
}

impl Shared {
    /// Lists by bucket and then by id. The cursor is the last of each.
    ///
    /// Each call names one key, so the listing is whole even while a cluster moves a slot.
    pub(super) async fn list(&self, query: &Query) -> Result<Page, StoreError> {
        let limit = query.limit().min(BATCH);
        let cursor = query.cursor().map(|c| c.split_first().ok_or_else(StoreError::invalid_cursor));
        let (first, last_id) = cursor.transpose()?.unzip();
        let first = first.copied().unwrap_or(0);
        let (after, before) = query.id_range(last_id)?;
        let ids = first_of((first..=u8::MAX).collect(), limit, |number, limit| {
            let after = if number == first { after } else { query.prefix().as_bytes() };
            self.ids_in(self.bucket(number), query, [after, &before], limit)
        });
        let ids = ids.await?;

        let next = ids.get(limit - 1).map(|(number, id)| [&[*number], &id[..]].concat());
        let (mut page, mut gone) = (Page::new(Vec::new(), next), Vec::new());
        let read = |(number, id): &InBucket<Vec<u8>>| {
            let bucket = self.bucket(*number);
            let key = bucket.key(id);
            async move { self.read(bucket, &key).await }
        };
        let reads: Vec<_> = ids.iter().map(read).collect();
        let reads: Vec<_> = stream::iter(reads).buffered(READ_WIDTH).collect().await;
        for (indexed, first_try) in ids.into_iter().zip(reads) {
            // The driver's cluster connection cannot follow several keys of a moving slot at once.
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
            self.tidy(self.bucket(gone[0].0), gone.iter().map(|(_, id)| id.clone()).collect())
        });
        // What is left costs the next listing one read each.
        let _ = timeout(TIDY_TIMEOUT, join_all(tidying)).await;
        Ok(page)
    }

    /// The order of the two calls matters: an id that leaves `unsettled` enters `settled`, and stays
    /// there for as long as its record lives.
    async fn ids_in(
        &self,
        bucket: &Bucket,
        query: &Query,
        bounds: [&[u8]; 2],
        limit: usize,
    ) -> Result<Vec<Vec<u8>>, StoreError> {
        let tag = tag_of(query);
        let bounds = bounds.map(|bound| [&tag[..], bound].concat());
        let indexes = [&bucket.unsettled, &bucket.settled];
        let mut ids = BTreeSet::new();
        for index in &indexes[..if query.unsettled_only() { 1 } else { 2 }] {
            let reply = self.connection.run(bucket.number, Lane::Small, &IDS, |command| {
                command.arg(1).arg(index).arg(&bounds[..]).arg(limit);
            });
            let members: Vec<Vec<u8>> = reply.await?;
            ids.extend(members.iter().filter_map(|member| member.get(tag.len()..)).map(Vec::from));
        }
        Ok(ids.into_iter().collect())
    }

    /// Pages by bucket and then by due time. The buckets of a shard that is down are left out.
    pub(super) async fn due(&self, query: &Query) -> Result<DuePage, StoreError> {
        let limit = query.limit().min(BATCH);
        let cursor =
            query.cursor().map(|c| Due::from_cursor(c).ok_or_else(StoreError::invalid_cursor));
        let cursor = cursor.transpose()?;
        let buckets = match &cursor {
            // Much is due, so counting first would only add to the cost of each page.
            Some((first, _)) => (*first..=u8::MAX).collect(),
            None => {
                let tally = self.tally(&Members::Due(query.prefix())).await?;
                tally.counts.into_iter().map(|(number, _)| number).collect()
            }
        };
        let found = first_of(buckets, limit, |number, limit| {
            let after = cursor.as_ref().filter(|(first, _)| *first == number).map(|(_, due)| due);
            self.due_in(self.bucket(number), query, after, limit)
        });
        let found = found.await?;
        let next = found.get(limit - 1).map(|(number, due)| due.cursor(*number));
        let ids = found.iter().filter_map(|(_, due)| str::from_utf8(&due.id).ok());
        let ids = ids.filter(|id| id.starts_with(query.prefix())).filter_map(|id| id.parse().ok());
        Ok(DuePage::new(ids.collect(), next))
    }

    async fn due_in(
        &self,
        bucket: &Bucket,
        query: &Query,
        after: Option<&Due>,
        limit: usize,
    ) -> Result<Vec<Due>, StoreError> {
        if self.connection.is_down_alone(bucket.number) {
            return Ok(Vec::new());
        }
        let reply = self.connection.run(bucket.number, Lane::Small, &DUE, |command| {
            command.arg(1).arg(bucket.due_key(query.prefix().as_bytes()));
            command.arg(after.map_or(0, |due| due.at)).arg(limit).arg(after.map(|due| due.latest));
        });
        let (latest, ids): (u64, Vec<(Vec<u8>, f64)>) = match reply.await {
            Ok(reply) => reply,
            Err(error) if error.is_outage() => return Err(error),
            Err(error) => {
                error.warn("some due idempotency records could not be listed");
                return Ok(Vec::new());
            }
        };
        let found = ids.into_iter().map(|(id, at)| Due { latest, at: at as u64, id });
        Ok(found
            .filter(|due| after.is_none_or(|last| (due.at, &due.id) > (last.at, &last.id)))
            .collect())
    }

    pub(super) async fn count(&self, query: &Query) -> Result<u64, StoreError> {
        let (after, before) = query.id_range(None)?;
        let [from, to] = [after, &before].map(|bound| [b"(", &tag_of(query)[..], bound].concat());
        let Tally { counts, failure } = self.tally(&Members::Unsettled(&from, &to)).await?;
        failure.map_or(Ok(counts.iter().map(|(_, count)| count).sum()), Err)
    }

    /// Counts in every bucket. It fails only if no primary answers.
    pub(super) async fn tally(&self, members: &Members<'_>) -> Result<Tally, StoreError> {
        let primaries = self.connection.buckets_by_primary().into_iter();
        let (mut counts, mut failure) = (Vec::new(), None);
        for reply in join_all(primaries.map(|buckets| self.tally_on(buckets, members))).await {
            match reply {
                Ok(some) => counts.push(some),
                Err(error) => failure = Some(error),
            }
        }
        if let Some(error) = failure.take_if(|_| counts.is_empty()) {
            return Err(error);
        }
        let mut counts = counts.concat();
        counts.retain(|&(_, count)| count > 0);
        counts.sort_unstable();
        Ok(Tally { counts, failure })
    }

    /// It counts with plain commands, which cost the server far less than scripts do.
    async fn tally_on(
        &self,
        buckets: Vec<u8>,
        members: &Members<'_>,
    ) -> Result<Vec<InBucket<u64>>, StoreError> {
        let keys: Vec<_> = buckets.iter().map(|&number| members.key(self.bucket(number))).collect();
        // One command settles it for an idle server. A proxy that shards may refuse keys of many slots.
        if !matches!(self.connection, Connection::Cluster(_))
            && let Ok(0_u64) =
                self.connection.query(buckets[0], redis::cmd("EXISTS").arg(&keys)).await
        {
            return Ok(Vec::new());
        }
        let now = self.connection.run(buckets[0], Lane::Small, &NOW, |command| {
            command.arg(1).arg(&keys[0]);
        });
        let now = now.await?;
        let count = |(number, key): (u8, Vec<u8>)| async move {
            Ok((number, self.connection.query(number, &members.count(&key, now)).await?))
        };
        try_join_all(buckets.into_iter().zip(keys).map(count)).await
    }
}

/// What precedes the ids that a query asks for, in their index.
fn tag_of(query: &Query) -> Vec<u8> {
    query.group().map(|group| group_tag(group).to_vec()).unwrap_or_default()
}

/// The first `limit` items of these buckets. `fetch` is told how many are still wanted.
///
/// Each round asks twice as many buckets: a dense listing fetches little that it does not return, and
/// a sparse one takes nine rounds.
async fn first_of<T, F>(
    buckets: Vec<u8>,
    limit: usize,
    fetch: impl Fn(u8, usize) -> F,
) -> Result<Vec<InBucket<T>>, StoreError>
where
    F: Future<Output = Result<Vec<T>, StoreError>>,
{
    let (mut buckets, mut items, mut width) = (buckets.into_iter(), Vec::new(), 1);
    while buckets.len() > 0 && items.len() < limit {
        let round: Vec<_> = buckets.by_ref().take(width).collect();
        let calls: Vec<_> =
            round.iter().map(|&number| fetch(number, limit - items.len())).collect();
        let replies = try_join_all(calls).await?;
        for (number, found) in round.into_iter().zip(replies) {
            items.extend(found.into_iter().map(|item| (number, item)));
        }
        width *= 2;
    }
    items.truncate(limit);
    Ok(items)
}
