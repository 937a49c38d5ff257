//! The store in Redis or Valkey.

mod connection;
mod layout;
mod scripts;
mod upkeep;

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use redis::aio::ConnectionLike;

use self::{
    connection::Connection,
    layout::{Bucket, entry, head, stamp},
    scripts::{READ, REMOVE, WRITE},
};
use super::{
    Entry, Page, Query, RecordId, Store, StoreError, Version, Write, Written,
    marker::Marker,
    reclaimer::{Reclaim, Reclaimer},
};

/// A store in Redis 6.2 or later, or Valkey, standalone or as a cluster.
///
/// It is as durable as the server is set up to be. A record that the server evicts, or loses in a
/// restart or a failover, lets its request run again. Clones share everything.
///
/// ```no_run
/// use tower_idempotency::{RedisStore, store::redis};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let client = redis::Client::open("redis://localhost")?;
/// let store = RedisStore::new(client.get_connection_manager().await?).await;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct RedisStore(Arc<Shared>);

struct Shared {
    connection: Arc<dyn Connection>,
    prefix: String,
    buckets: [Bucket; 256],
    reclaimer: Reclaimer,
    marker: Marker,
}

/// The server's time, and the value of a record's key.
type Found = (u64, Option<Vec<u8>>);

impl RedisStore {
    /// A store on a connection that reconnects by itself: a
    /// [`ConnectionManager`](redis::aio::ConnectionManager) or a
    /// [`ClusterConnection`](redis::cluster_async::ClusterConnection).
    ///
    /// Logs a warning unless the server's eviction policy is `noeviction`.
    pub async fn new(connection: impl ConnectionLike + Clone + Send + Sync + 'static) -> Self {
        let connection: Arc<dyn Connection> = Arc::new(connection);
        connection.warn_about_eviction().await;
        Self::with_prefix(connection, "idempotency:")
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
        Self::with_prefix(self.0.connection.clone(), prefix)
    }

    fn with_prefix(connection: Arc<dyn Connection>, prefix: &str) -> Self {
        Self(Arc::new(Shared {
            connection,
            prefix: prefix.to_owned(),
            buckets: Bucket::all(prefix),
            reclaimer: Reclaimer::default(),
            marker: Marker::default(),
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
        let reply = self.0.connection.run(&WRITE, |command| {
            command.arg(keys.len()).arg(keys).arg(id.as_str()).arg(expected);
            command.arg(&head(write)[..]).arg(&write.bytes()[..]).arg(millis_to_live);
        });
        written(reply.await?)
    }
}

fn found((now, value): Found) -> Result<Option<Entry>, StoreError> {
    value.map(|value| entry(value, now)).transpose()
}

fn written(mismatch: Option<Found>) -> Result<Written, StoreError> {
    mismatch.map_or(Ok(Written::Applied), |mismatch| found(mismatch).map(Written::Mismatch))
}

#[async_trait]
impl Store for RedisStore {
    async fn read(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        let (_, key) = self.locate(id);
        let reply = self.0.connection.run(&READ, |command| {
            command.arg(1).arg(&key);
        });
        found(reply.await?)
    }

    async fn insert(&self, id: &RecordId, write: &Write) -> Result<Written, StoreError> {
        self.write(id, b"", write).await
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
        let reply = self.0.connection.run(&REMOVE, |command| {
            command.arg((4, &key, &bucket.unsettled, &bucket.settled, &bucket.expiring));
            command.arg(id.as_str()).arg(&stamp(expected)[..]);
        });
        written(reply.await?)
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
