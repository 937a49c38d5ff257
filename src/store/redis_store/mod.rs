//! The store in Redis or Valkey.

mod connection;
mod failure;
mod keeper;
mod layout;
mod link;
mod options;
mod retries;
mod scripts;
mod settings;
mod upkeep;

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use redis::{Client, IntoConnectionInfo, RedisResult, aio::ConnectionLike};

pub use self::options::RedisOptions;
use self::{
    connection::{Connection, is_wrong_type},
    keeper::Keeper,
    layout::{Bucket, entry, head, stamp},
    link::Lane,
    retries::Retries,
    scripts::{Found, READ, READ_WHOLE, REMOVE, WRITE},
    settings::Risks,
};
use super::{
    Entry, Page, Query, RecordId, Store, StoreError, Version, Write, Written,
    marker::Marker,
    reclaimer::{Reclaim, Reclaimer},
};

/// A store in Redis 6.2 or later, or Valkey, standalone or as a cluster.
///
/// It is as durable as the server is set up to be. A record that the server evicts, or loses in a
/// restart or a failover, lets its request run again. The store logs a warning while the server may
/// evict or keeps no append-only file, and an error when it has lost data. Clones share everything.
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
    risks: Arc<Risks>,
    prefix: String,
    buckets: [Bucket; 256],
    reclaimer: Reclaimer,
    marker: Marker,
    retries: Retries,
}

/// A key's value, or why it is not a record.
type Stored = Result<Entry, StoreError>;

impl RedisStore {
    /// A store with connections of its own to the primary at a URL.
    ///
    /// It replaces connections that close, go silent or turn read-only, and keeps renewals and
    /// outcomes apart from new claims and large reads. For a cluster, use [`RedisStore::new`].
    ///
    /// # Errors
    ///
    /// If the URL is invalid, or does not lead to a primary within 10 s.
    pub async fn connect(url: impl IntoConnectionInfo) -> RedisResult<Self> {
        Self::connect_with(RedisOptions::new(Client::open(url)?)).await
    }

    /// As [`RedisStore::connect`], but it can follow Sentinel and wait for replicas.
    ///
    /// # Errors
    ///
    /// If the options do not lead to a primary within 10 s.
    pub async fn connect_with(options: RedisOptions) -> RedisResult<Self> {
        Ok(Self::on(Connection::Own(Keeper::connect(options).await?)).await)
    }

    /// A store on the application's connection, which must reconnect by itself: a
    /// [`ClusterConnection`](redis::cluster_async::ClusterConnection) or a
    /// [`ConnectionManager`](redis::aio::ConnectionManager).
    ///
    /// Outside a cluster, prefer [`RedisStore::connect`]: a manager keeps a silent or read-only
    /// connection for ever.
    pub async fn new(connection: impl ConnectionLike + Clone + Send + Sync + 'static) -> Self {
        Self::on(Connection::Lent(Arc::new(connection))).await
    }

    async fn on(connection: Connection) -> Self {
        let risks = Arc::<Risks>::default();
        if let Err(error) = risks.check(&connection).await {
            error.warn(
                "could not check that Redis's maxmemory-policy is noeviction and appendonly is yes",
            );
        }
        Self::with_prefix(connection, risks, "idempotency:")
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
        Self::with_prefix(self.0.connection.clone(), self.0.risks.clone(), prefix)
    }

    fn with_prefix(connection: Connection, risks: Arc<Risks>, prefix: &str) -> Self {
        Self(Arc::new(Shared {
            connection,
            risks,
            prefix: prefix.to_owned(),
            buckets: Bucket::all(prefix),
            reclaimer: Reclaimer::default(),
            marker: Marker::default(),
            retries: Retries::default(),
        }))
    }

    /// A record's bucket and key.
    fn locate(&self, id: &RecordId) -> (&Bucket, String) {
        let bucket = &self.0.buckets[Bucket::number_of(id)];
        (bucket, bucket.key(id))
    }

    async fn write(
        &self,
        id: &RecordId,
        expected: &[u8],
        write: &Write,
    ) -> Result<Written, StoreError> {
        self.0.keep_reclaiming();
        self.0.marker.watch(&self.0, Self);
        let (bucket, key) = self.locate(id);
        let keys = [&key, &bucket.unsettled, &bucket.settled, &bucket.expiring];
        let millis_to_live = write.millis_to_live();
        let keys = match (write.is_unsettled(), millis_to_live) {
            (true, _) => &keys[..2],
            (false, None) => &keys[..3],
            (false, Some(_)) => &keys[..],
        };
        let lane = match write.send_by() {
            Some(deadline) => Lane::Claim(deadline),
            None if write.is_unsettled() => Lane::Progress,
            None => Lane::Settle,
        };
        let reply = self.0.connection.run(lane, &WRITE, |command| {
            command.arg(keys.len()).arg(keys).arg(id.as_str()).arg(expected);
            command.arg(&head(write)[..]).arg(&write.bytes()[..]).arg(millis_to_live);
        });
        let written = self.0.written(&key, reply.await?).await?;
        match written {
            // An earlier sending landed, perhaps on another connection, and `WAIT` covers only what
            // its own has written. So the record is written again, over itself.
            Written::Mismatch(Some(entry))
                if entry.version() == write.version()
                    && write.is_unsettled()
                    && self.0.connection.waits_for_replicas() =>
            {
                let again = Box::pin(self.write(id, &stamp(write.version()), write)).await;
                again.map_err(StoreError::unavailable)
            }
            written => Ok(written),
        }
    }
}

impl Shared {
    async fn read(&self, key: &[u8]) -> Result<Option<Stored>, StoreError> {
        let reply = self.connection.run(Lane::Small, &READ, |command| {
            command.arg(1).arg(key);
        });
        match reply.await {
            Ok(found) => self.fetch(key, found).await,
            Err(error) if is_wrong_type(&error) => Ok(Some(Err(error))),
            Err(error) => Err(error),
        }
    }

    /// What a script found, for which a large value is read again.
    async fn fetch(&self, key: &[u8], mut found: Found) -> Result<Option<Stored>, StoreError> {
        if let Found::Large = found {
            let reply = self.connection.run(Lane::Large, &READ_WHOLE, |command| {
                command.arg(1).arg(key);
            });
            // The call that found it may have been a write's second sending, so nothing is certain.
            found = Box::pin(reply).await.map_err(StoreError::unavailable)?;
        }
        Ok(if let Found::Value(value, now) = found { Some(entry(value, now)) } else { None })
    }

    async fn written(&self, key: &str, mismatch: Option<Found>) -> Result<Written, StoreError> {
        let Some(found) = mismatch else { return Ok(Written::Applied) };
        self.fetch(key.as_bytes(), found).await?.transpose().map(Written::Mismatch)
    }
}

#[async_trait]
impl Store for RedisStore {
    async fn read(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        let (_, key) = self.locate(id);
        self.0.read(key.as_bytes()).await?.transpose()
    }

    async fn insert(&self, id: &RecordId, write: &Write) -> Result<Written, StoreError> {
        if self.0.retries.prevail()
            && let Some(entry) =
                retries::look(&self.0.connection, &self.locate(id).1, write.send_by()).await
        {
            self.0.retries.count(true);
            return Ok(Written::Mismatch(Some(entry)));
        }
        let written = self.write(id, b"", write).await?;
        let is_retry = matches!(&written, Written::Mismatch(Some(entry)) if !entry.is_unsettled());
        self.0.retries.count(is_retry);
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
        let (bucket, key) = self.locate(id);
        let reply = self.0.connection.run(Lane::Settle, &REMOVE, |command| {
            command.arg((4, &key, &bucket.unsettled, &bucket.settled, &bucket.expiring));
            command.arg(id.as_str()).arg(&stamp(expected)[..]);
        });
        self.0.written(&key, reply.await?).await
    }

    async fn list(&self, query: &Query) -> Result<Page, StoreError> {
        self.0.list(query).await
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
