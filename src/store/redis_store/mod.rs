//! The store in Redis or Valkey.

mod cluster;
mod connection;
mod layout;
mod listing;
mod node;
mod options;
mod scripts;
mod settings;
mod upkeep;

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
};

use async_trait::async_trait;
use redis::{Client, IntoConnectionInfo, RedisResult, aio::ConnectionLike};
use tokio::time::timeout_at;

pub use self::options::RedisOptions;
use self::{
    connection::{Connection, Lane, is_wrong_type},
    layout::{Bucket, entry, head, stamp},
    scripts::{Found, LARGE, READ, READ_WHOLE, REMOVE, WRITE},
    settings::Settings,
    upkeep::Upkeep,
};
use super::{
    DuePage, Entry, Page, Query, RecordId, Store, StoreError, Version, Write, Written,
    reclaimer::Reclaim, witness::Witness,
};

/// A store in Redis 6.2 or later, or Valkey, standalone or as a cluster.
///
/// It is as durable as the server is set up to be. A record that the server evicts, or loses in a
/// restart or a failover, lets its request run again. So connecting fails if the server says that it
/// may evict or keeps no append-only file, unless [`RedisOptions`] accept that. Clones share everything.
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let store = tower_idempotency::RedisStore::connect("redis://localhost").await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct RedisStore(Arc<Shared>);

struct Shared {
    connection: Connection,
    settings: Arc<Settings>,
    prefix: String,
    buckets: Vec<Bucket>,
    upkeep: Upkeep,
    witness: Witness,
    hit_rate: HitRate,
}

/// A key's value, or why it is not a record.
type Stored = Result<Entry, StoreError>;

impl RedisStore {
    /// A store with connections of its own to the primary at a URL.
    ///
    /// It replaces connections that close, go silent or turn read-only, and keeps renewals and
    /// outcomes apart from new claims and large reads.
    ///
    /// # Errors
    ///
    /// If the URL does not lead to a primary within 10 s, or that is known to lose records.
    pub async fn connect(url: impl IntoConnectionInfo) -> RedisResult<Self> {
        Self::connect_with(RedisOptions::new(Client::open(url)?)).await
    }

    /// As [`RedisStore::connect`], for the [cluster](RedisOptions::cluster) of the nodes at these URLs.
    ///
    /// # Errors
    ///
    /// If no URL leads to a cluster within 10 s, or a primary is known to lose records.
    pub async fn connect_cluster(
        urls: impl IntoIterator<Item: IntoConnectionInfo>,
    ) -> RedisResult<Self> {
        let nodes = urls.into_iter().map(Client::open).collect::<RedisResult<Vec<_>>>()?;
        Self::connect_with(RedisOptions::cluster(nodes)).await
    }

    /// A store that can follow Sentinel, wait for replicas, renew its credentials or accept losses.
    ///
    /// # Errors
    ///
    /// If the options do not lead to a primary within 10 s, or that is known to lose records in a way
    /// that they do not accept.
    pub async fn connect_with(options: RedisOptions) -> RedisResult<Self> {
        let connection = Connection::open(options.server, options.connector).await?;
        let settings = Settings::check(&connection, options.accepted).await?;
        Ok(Self::with_prefix(connection, Arc::new(settings), "idempotency:"))
    }

    /// A store on the application's connection, which must reconnect by itself: a
    /// [`ConnectionManager`](redis::aio::ConnectionManager) or a
    /// [`ClusterConnection`](redis::cluster_async::ClusterConnection).
    ///
    /// Prefer the store's own connections, because both of those stay with a silent server for ever.
    ///
    /// # Errors
    ///
    /// If the server is known to lose records. [`RedisOptions::connection`] can accept that.
    pub async fn new(
        connection: impl ConnectionLike + Clone + Send + Sync + 'static,
    ) -> RedisResult<Self> {
        Self::connect_with(RedisOptions::connection(connection)).await
    }

    /// Sets what every key starts with. The default is `idempotency:`.
    ///
    /// # Panics
    ///
    /// If the prefix holds a brace, which would decide where a cluster keeps the records.
    #[must_use]
    #[track_caller]
    pub fn prefix(self, prefix: &str) -> Self {
        assert!(!prefix.contains(['{', '}']), "the Redis key prefix {prefix:?} must hold no brace");
        Self::with_prefix(self.0.connection.clone(), self.0.settings.clone(), prefix)
    }

    fn with_prefix(connection: Connection, settings: Arc<Settings>, prefix: &str) -> Self {
        Self(Arc::new(Shared {
            connection,
            settings,
            prefix: prefix.to_owned(),
            buckets: Bucket::all(prefix),
            upkeep: Upkeep::new(),
            witness: Witness::default(),
            hit_rate: HitRate::default(),
        }))
    }

    /// A record's bucket and key.
    fn locate(&self, id: &RecordId) -> (&Bucket, Vec<u8>) {
        let bucket = self.0.bucket(Bucket::number_of(id));
        (bucket, bucket.key(id.as_str().as_bytes()))
    }

    /// The settled record under `id`, if it is small. Anything else, a failure too, is for a script.
    async fn read_settled(&self, id: &RecordId) -> Option<Entry> {
        // The driver's cluster connection would ask another node for the time, and a shard's
        // failure must not take a claim's whole time.
        let Connection::Node(node) = &self.0.connection else { return None };
        let mut read = redis::Pipeline::with_capacity(2);
        read.cmd("TIME").cmd("GETRANGE").arg((self.locate(id).1, 0, LARGE));
        let ((seconds, micros), value): ((u64, u64), Vec<u8>) =
            node.link()?.query(&read).await.ok()?;
        if value.len() > LARGE {
            return None;
        }
        // The record may have been written between the two commands.
        let entry = entry(value, seconds * 1_000_000 + micros).ok()?;
        (!entry.is_unsettled() && entry.written_at() <= entry.now()).then_some(entry)
    }

    async fn write(
        &self,
        id: &RecordId,
        expected: &[u8],
        write: &Write,
    ) -> Result<Written, StoreError> {
        let (size, limit) = (write.bytes().len(), self.0.settings.max_value());
        if size > limit {
            return Err(StoreError::refused(format!("Redis takes {limit} bytes, and not {size}")));
        }
        self.0.keep_reclaiming();
        self.0.witness.watch(&self.0, Self);
        self.0.witness.forget(id);
        let (bucket, key) = self.locate(id);
        let due = bucket.due_key(id.as_str().as_bytes());
        let keys = bucket.keys_of_write(&key, &due);
        let (keys, time) = match (write.is_unsettled(), write.millis_to_live()) {
            (true, _) => {
                (&keys[..3], write.due_in().map(|due| due.as_nanos().div_ceil(1000) as i64))
            }
            (false, None) => (&keys[..4], None),
            (false, millis_to_live) => (&keys[..], millis_to_live),
        };
        let lane = match write.send_by() {
            Some(deadline) => Lane::Claim(deadline),
            None if write.is_unsettled() => Lane::Progress,
            None => Lane::Settle,
        };
        let reply = self.0.connection.run(bucket.number, lane, &WRITE, |command| {
            command.arg(keys.len()).arg(keys).arg(id.as_str()).arg(expected);
            command.arg(&head(write)[..]).arg(&write.bytes()[..]).arg(time);
        });
        match self.0.written(bucket, &key, reply.await?).await? {
            Written::Applied => {
                self.0.witness.note(id, write);
                Ok(Written::Applied)
            }
            // An earlier sending landed, perhaps on another connection, and `WAIT` covers only what
            // its own has written. So the record is written again, over itself.
            Written::Mismatch(Some(entry))
                if entry.version() == write.version()
                    && write.is_unsettled()
                    && self.0.connection.waits_for_replicas() =>
            {
                let again = Box::pin(self.write(id, &stamp(write.version()), write)).await;
                again.map_err(in_doubt)
            }
            written => Ok(written),
        }
    }
}

impl Shared {
    fn bucket(&self, number: u8) -> &Bucket {
        &self.buckets[usize::from(number)]
    }

    async fn read(&self, bucket: &Bucket, key: &[u8]) -> Result<Option<Stored>, StoreError> {
        let reply = self.connection.run(bucket.number, Lane::Small, &READ, |command| {
            command.arg(1).arg(key);
        });
        match reply.await {
            Ok(found) => self.fetch(bucket, key, found).await,
            Err(error) if is_wrong_type(&error) => Ok(Some(Err(error))),
            Err(error) => Err(error),
        }
    }

    /// What a script found, for which a large value is read again.
    async fn fetch(
        &self,
        bucket: &Bucket,
        key: &[u8],
        mut found: Found,
    ) -> Result<Option<Stored>, StoreError> {
        if let Found::Large = found {
            let reply = self.connection.run(bucket.number, Lane::Large, &READ_WHOLE, |command| {
                command.arg(1).arg(key);
            });
            // The call that found it may have been a write's second sending.
            found = Box::pin(reply).await.map_err(in_doubt)?;
        }
        Ok(if let Found::Value(value, now) = found { Some(entry(value, now)) } else { None })
    }

    async fn written(
        &self,
        bucket: &Bucket,
        key: &[u8],
        mismatch: Option<Found>,
    ) -> Result<Written, StoreError> {
        let Some(found) = mismatch else { return Ok(Written::Applied) };
        self.fetch(bucket, key, found).await?.transpose().map(Written::Mismatch)
    }
}

/// The failure of a call that followed a write, which may have landed whatever this one did.
fn in_doubt(error: StoreError) -> StoreError {
    if error.is_outage() { StoreError::unavailable(error) } else { StoreError::local(error) }
}

#[async_trait]
impl Store for RedisStore {
    async fn read(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        let (bucket, key) = self.locate(id);
        self.0.read(bucket, &key).await?.transpose()
    }

    async fn insert(&self, id: &RecordId, write: &Write) -> Result<Written, StoreError> {
        // It gives up in time, so that the claim is then known not to have been sent.
        if self.0.hit_rate.is_high()
            && let Some(entry) = match write.send_by() {
                Some(deadline) => timeout_at(deadline, self.read_settled(id)).await.ok().flatten(),
                None => self.read_settled(id).await,
            }
        {
            self.0.hit_rate.count(true);
            return Ok(Written::Mismatch(Some(entry)));
        }
        let written = self.write(id, b"", write).await?;
        let is_retry = matches!(&written, Written::Mismatch(Some(entry)) if !entry.is_unsettled());
        self.0.hit_rate.count(is_retry);
        Ok(written)
    }

    async fn replace(
        &self,
        id: &RecordId,
        expected: Version,
        write: &Write,
    ) -> Result<Written, StoreError> {
        self.write(id, &stamp(expected), write).await
    }

    async fn remove(&self, id: &RecordId, expected: Version) -> Result<Written, StoreError> {
        self.0.witness.will_remove(id, self).await;
        let (bucket, key) = self.locate(id);
        let due = bucket.due_key(id.as_str().as_bytes());
        let keys = bucket.keys_of_write(&key, &due);
        let reply = self.0.connection.run(bucket.number, Lane::Settle, &REMOVE, |command| {
            command.arg(keys.len()).arg(&keys[..]).arg(id.as_str()).arg(&stamp(expected)[..]);
        });
        self.0.written(bucket, &key, reply.await?).await
    }

    async fn list(&self, query: &Query) -> Result<Page, StoreError> {
        if query.group().is_some() {
            self.0.migrate().await;
        }
        self.0.list(query).await
    }

    async fn due(&self, query: &Query) -> Result<Option<DuePage>, StoreError> {
        self.0.migrate().await;
        self.0.due(query).await.map(Some)
    }

    async fn count(&self, query: &Query) -> Result<Option<u64>, StoreError> {
        self.0.migrate().await;
        self.0.count(query).await.map(Some)
    }

    async fn purge(&self) -> Result<u64, StoreError> {
        self.0.purge().await
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore").field("prefix", &self.0.prefix).finish_non_exhaustive()
    }
}

/// A running score of how many claims meet a settled record, as in a storm of retries after an outage.
///
/// A script costs the server several times what a plain read does, so while the score is high a claim
/// reads first. Either way gives the same answer, so an update may be lost.
#[derive(Default)]
struct HitRate(AtomicU8);

impl HitRate {
    const MAX: u8 = 32;

    /// A miss weighs three hits, so the score is high while more than three claims in four hit.
    fn count(&self, is_hit: bool) {
        let old = self.0.load(Relaxed);
        let new = if is_hit { Self::MAX.min(old + 1) } else { old.saturating_sub(3) };
        if new != old {
            self.0.store(new, Relaxed);
        }
    }

    fn is_high(&self) -> bool {
        self.0.load(Relaxed) > Self::MAX / 2
    }
}
