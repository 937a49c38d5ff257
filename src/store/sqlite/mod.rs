//! The store in an SQLite file.

mod calls;
mod file;
mod statements;
mod transaction;

use std::{fmt, path::Path, sync::Arc, time::Duration};

use async_trait::async_trait;
use sqlx::{
    SqlitePool,
    sqlite::{SqliteConnectOptions, SqlitePoolOptions, SqliteSynchronous},
};

use self::{
    calls::{Change, Reader, Writer},
    file::{File, failure, is_on_disk, patiently},
    statements::SCHEMA,
    transaction::LentTransaction,
};
use super::{
    DuePage, Entry, OpenTransaction, Page, Query, RecordId, Store, StoreError, Version, Write,
    Written,
    reclaimer::{Reclaim, Reclaimer},
    sql::{LARGE_RECORD, Lane, PURGE_INTERVAL, Range, Witness, purge_all},
};

/// SQLite's own wait backs off to one try in 100 ms, and so loses to a process that keeps writing.
/// It is kept short and started again instead.
const BUSY_TIMEOUT: Duration = Duration::from_millis(3);

/// A durable store that needs no server. Several processes on one machine may share its file.
///
/// Expired rows are purged in the background. Clones share everything, and writes that wait at the same
/// time share a commit.
///
/// ```
/// use tower_idempotency::SqliteStore;
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let directory = tempfile::tempdir()?;
/// # let path = directory.path().join("idempotency.db");
/// let store = SqliteStore::open(path).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct SqliteStore(Arc<Shared>);

struct Shared {
    file: Arc<File>,
    reads: Lane<Reader>,
    writes: Lane<Writer>,
    /// The two lanes take turns, so a small write waits for one large one at most.
    large_writes: Lane<Writer>,
    witness: Witness,
    reclaimer: Reclaimer,
}

impl SqliteStore {
    /// Opens or creates the file and its table, in WAL mode and with every write synced to disk.
    /// Any number of processes may call this at once.
    ///
    /// # Errors
    ///
    /// If the file cannot be opened or written, or is not a database, and if the path names no file,
    /// as `:memory:` does.
    pub async fn open(path: impl AsRef<Path>) -> Result<Self, StoreError> {
        let options = SqliteConnectOptions::new()
            .filename(&path)
            .create_if_missing(true)
            .synchronous(SqliteSynchronous::Full)
            // On macOS, a plain sync leaves the data in the drive's cache.
            .pragma("fullfsync", "ON")
            .busy_timeout(BUSY_TIMEOUT);
        // A connection to a file does not break while it is idle.
        let pool = SqlitePoolOptions::new().test_before_acquire(false).connect_lazy_with(options);
        if !is_on_disk(&pool).await.map_err(failure)? {
            return Err(StoreError::not_sent(format!(
                "the path {:?} names no file, and its database would not outlast one connection; \
                 use `MemoryStore` to keep records in memory",
                path.as_ref(),
            )));
        }
        // The mode stays with the file. Switching to it can fail as busy without waiting.
        patiently!(sqlx::raw_sql("PRAGMA journal_mode = WAL").execute(&pool)).map_err(failure)?;
        let store = Self::new(pool);
        store.create_schema().await?;
        Ok(store)
    }

    /// A store in the table `idempotency_records` of the application's database, with the pool's
    /// own journal mode and durability.
    pub fn new(pool: SqlitePool) -> Self {
        let file = Arc::new(File::new(pool));
        Self(Arc::new(Shared {
            reads: Lane::new(Reader(file.clone())),
            writes: Lane::new(Writer::new(file.clone())),
            large_writes: Lane::new(Writer::new(file.clone())),
            file,
            witness: Witness::default(),
            reclaimer: Reclaimer::default(),
        }))
    }

    /// The pool that the store opened or was given, for the application's own tables.
    pub fn pool(&self) -> &SqlitePool {
        &self.0.file.pool
    }

    /// The statements that create the table and its indexes, for an application's own migrations.
    pub fn schema_sql(&self) -> String {
        SCHEMA.to_owned()
    }

    /// Creates the table and its indexes unless they exist. Any number of processes may call this
    /// at once. An earlier table is upgraded here, or else by the first call that needs it.
    ///
    /// # Errors
    ///
    /// If the file cannot be written.
    pub async fn create_schema(&self) -> Result<(), StoreError> {
        let mut connection = self.0.file.upgraded().await.map_err(failure)?;
        patiently!(sqlx::raw_sql(SCHEMA).execute(&mut *connection)).map(drop).map_err(failure)
    }

    async fn put(
        &self,
        id: &RecordId,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        self.0.keep_reclaiming();
        self.0.witness.watch(&self.0, Self);
        self.0.witness.forget(id);
        let put = Change::Put(id.clone(), expected, write.clone());
        let is_large = write.bytes().len() >= LARGE_RECORD;
        let lane = if is_large { &self.0.large_writes } else { &self.0.writes };
        let written = lane.call(put, write.send_by()).await?;
        if let Written::Applied = written {
            self.0.witness.note(id, write);
        }
        Ok(written)
    }
}

#[async_trait]
impl Store for SqliteStore {
    async fn read(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        self.0.reads.call(id.clone(), None).await
    }

    async fn insert(&self, id: &RecordId, write: &Write) -> Result<Written, StoreError> {
        // Reading first keeps replays out of the writers' queue.
        match self.0.reads.call(id.clone(), write.send_by()).await? {
            None => self.put(id, None, write).await,
            found => Ok(Written::Mismatch(found)),
        }
    }

    async fn replace(
        &self,
        id: &RecordId,
        expected: Version,
        write: &Write,
    ) -> Result<Written, StoreError> {
        self.put(id, Some(expected), write).await
    }

    async fn remove(&self, id: &RecordId, expected: Version) -> Result<Written, StoreError> {
        self.0.witness.will_remove(id, self).await;
        self.0.writes.call(Change::Remove(id.clone(), expected), None).await
    }

    async fn list(&self, query: &Query) -> Result<Page, StoreError> {
        let range = Range::to_list(query)?;
        let mut connection = self.0.file.upgraded().await.map_err(failure)?;
        Ok(range.page(patiently!(statements::list(&mut connection, &range)).map_err(failure)?))
    }

    async fn due(&self, query: &Query) -> Result<Option<DuePage>, StoreError> {
        let range = Range::of_due(query)?;
        let mut connection = self.0.file.upgraded().await.map_err(failure)?;
        let rows = patiently!(statements::due(&mut connection, &range)).map_err(failure)?;
        Ok(Some(range.due_page(&rows)))
    }

    async fn count(&self, query: &Query) -> Result<Option<u64>, StoreError> {
        let range = Range::to_count(query)?;
        let mut connection = self.0.file.upgraded().await.map_err(failure)?;
        patiently!(statements::count(&mut connection, &range)).map(Some).map_err(failure)
    }

    async fn purge(&self) -> Result<u64, StoreError> {
        purge_all(|| self.0.purge_some()).await
    }

    async fn begin_transaction(&self) -> Result<Option<Box<dyn OpenTransaction>>, StoreError> {
        Ok(Some(Box::new(LentTransaction::begin(&self.0.file).await?)))
    }
}

impl Shared {
    async fn purge_some(&self) -> Result<u64, StoreError> {
        let mut locked = self.file.lock().await.map_err(failure)?;
        let removed = statements::purge(&mut locked).await.map_err(failure)?;
        locked.commit().await.map(|()| removed).map_err(failure)
    }
}

impl Reclaim for Shared {
    fn reclaimer(&self) -> &Reclaimer {
        &self.reclaimer
    }

    fn pause(&self) -> Duration {
        PURGE_INTERVAL
    }

    async fn reclaim(&self) {
        if let Err(error) = purge_all(|| self.purge_some()).await
            && !self.file.pool.is_closed()
        {
            error.warn("expired idempotency records could not be purged");
        }
    }
}

impl fmt::Debug for SqliteStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let options = self.pool().connect_options();
        f.debug_struct("SqliteStore").field("path", &options.get_filename()).finish_non_exhaustive()
    }
}
