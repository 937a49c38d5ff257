//! The store in an SQLite file.

use std::{fmt, path::Path, sync::Arc, time::Duration};

use async_trait::async_trait;
use sqlx::{
    FromRow, SqlStr, SqlitePool,
    sqlite::{SqliteConnectOptions, SqlitePoolOptions, SqliteSynchronous},
};
use tokio::{sync::Mutex, time::Instant};

use super::{
    Entry, Page, Query, RecordId, Store, StoreError, Version, Write, Written,
    reclaimer::Reclaim,
    sql::{
        Argument, DEFAULT_TABLE, Database, Dialect, Row, Table, bind, statement, write_arguments,
    },
};

const SCHEMA: &str = "CREATE TABLE IF NOT EXISTS idempotency_records (
    id         BLOB PRIMARY KEY,
    version    INTEGER NOT NULL,
    unsettled  INTEGER NOT NULL,
    written_at INTEGER NOT NULL,
    expires_at INTEGER,
    record     BLOB NOT NULL
) STRICT;
CREATE INDEX IF NOT EXISTS idempotency_records_unsettled ON idempotency_records (id) WHERE unsettled;
CREATE INDEX IF NOT EXISTS idempotency_records_expiry ON idempotency_records (expires_at) WHERE expires_at IS NOT NULL;
";

/// SQLite's own wait backs off to one try in 100 ms, and so loses to a process that keeps writing.
/// It is kept short and started again instead.
const BUSY_TIMEOUT: Duration = Duration::from_millis(3);

/// How long a statement is tried again while another process has the file locked.
const LOCK_PATIENCE: Duration = Duration::from_secs(30);

// Primary result codes.
const BUSY: i32 = 5;
const FULL: i32 = 13;

/// A durable store that needs no server. Several processes on one machine may share its file.
///
/// Expired rows are purged in the background. Clones share everything, and queue their writes.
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
pub struct SqliteStore {
    table: Arc<Table<File>>,
    insert: SqlStr,
}

impl SqliteStore {
    /// Opens or creates the file and its table, in WAL mode and with every write synced to disk.
    /// Any number of processes may call this at once.
    ///
    /// # Errors
    ///
    /// If the file cannot be opened or written, or is not a database.
    pub async fn open(path: impl AsRef<Path>) -> Result<Self, StoreError> {
        let options = SqliteConnectOptions::new()
            .filename(path)
            .create_if_missing(true)
            .synchronous(SqliteSynchronous::Full)
            .busy_timeout(BUSY_TIMEOUT);
        // A connection to a file does not break while it is idle.
        let pool = SqlitePoolOptions::new().test_before_acquire(false).connect_lazy_with(options);
        // The mode stays with the file. Switching to it can fail as busy without waiting.
        patiently(|| sqlx::raw_sql("PRAGMA journal_mode = WAL").execute(&pool)).await?;
        let store = Self::new(pool);
        store.create_schema().await?;
        Ok(store)
    }

    /// A store in the table `idempotency_records` of the application's database, with the pool's
    /// own journal mode and durability.
    pub fn new(pool: SqlitePool) -> Self {
        let dialect = Dialect {
            table: DEFAULT_TABLE.to_owned(),
            now: "CAST(round(unixepoch('subsec') * 1000) AS INTEGER)",
            time_to_live: "$4",
            seconds: |time| format!("{time} / 1000.0"),
            address: "rowid",
            among: |rows| format!("IN ({rows})"),
        };
        Self {
            table: Table::new(File { pool, writer: Mutex::new(()) }, &dialect),
            insert: statement(dialect.insert_if_absent("true")),
        }
    }

    /// The statements that create the table and its indexes, for an application's own migrations.
    pub fn schema_sql(&self) -> String {
        SCHEMA.to_owned()
    }

    /// Creates the table and its indexes unless they exist. Any number of processes may call this
    /// at once.
    ///
    /// # Errors
    ///
    /// If the file cannot be written.
    pub async fn create_schema(&self) -> Result<(), StoreError> {
        patiently(|| sqlx::raw_sql(SCHEMA).execute(&self.table.database.pool)).await.map(drop)
    }
}

#[async_trait]
impl Store for SqliteStore {
    async fn read(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        self.table.read(id).await
    }

    async fn insert(&self, id: &RecordId, write: &Write) -> Result<Written, StoreError> {
        self.table.keep_reclaiming();
        // Reading first keeps replays out of the writers' queue.
        if let found @ Some(_) = self.table.read(id).await? {
            return Ok(Written::Mismatch(found));
        }
        self.table.write_if(id, None, &self.insert, &write_arguments(id, write, &[])).await
    }

    async fn replace(
        &self,
        id: &RecordId,
        expected: Version,
        write: &Write,
    ) -> Result<Written, StoreError> {
        self.table.replace(id, expected, write).await
    }

    async fn remove(&self, id: &RecordId, expected: Version) -> Result<Written, StoreError> {
        self.table.remove(id, expected).await
    }

    async fn list(&self, query: &Query) -> Result<Page, StoreError> {
        self.table.list(query).await
    }

    async fn purge(&self) -> Result<u64, StoreError> {
        self.table.purge().await
    }
}

impl fmt::Debug for SqliteStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let options = self.table.database.pool.connect_options();
        f.debug_struct("SqliteStore").field("path", &options.get_filename()).finish_non_exhaustive()
    }
}

struct File {
    pool: SqlitePool,
    /// SQLite has one writer at a time and no queue. This one is first come, first served.
    writer: Mutex<()>,
}

impl Database for File {
    async fn fetch(
        &self,
        sql: &SqlStr,
        arguments: &[Argument<'_>],
    ) -> Result<Vec<Row>, StoreError> {
        let rows = patiently(|| bind(sql, arguments).fetch_all(&self.pool)).await?;
        rows.iter().map(|row| Row::from_row(row).map_err(StoreError::unavailable)).collect()
    }

    async fn execute(&self, sql: &SqlStr, arguments: &[Argument<'_>]) -> Result<u64, StoreError> {
        let _turn = self.writer.lock().await;
        Ok(patiently(|| bind(sql, arguments).execute(&self.pool)).await?.rows_affected())
    }

    fn is_closed(&self) -> bool {
        self.pool.is_closed()
    }
}

/// Runs a statement, again and again while the file is locked.
async fn patiently<T, F>(run: impl Fn() -> F) -> Result<T, StoreError>
where
    F: Future<Output = sqlx::Result<T>>,
{
    let deadline = Instant::now() + LOCK_PATIENCE;
    loop {
        let error = match run().await {
            Ok(output) => return Ok(output),
            Err(error) => error,
        };
        match primary_code(&error) {
            Some(BUSY) if Instant::now() < deadline => {}
            Some(FULL) => return Err(StoreError::full(error)),
            _ => return Err(StoreError::unavailable(error)),
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

fn primary_code(error: &sqlx::Error) -> Option<i32> {
    Some(error.as_database_error()?.code()?.parse::<i32>().ok()? & 0xff)
}
