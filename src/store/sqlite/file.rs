//! Connections to the file, and its one write lock.

use std::{
    ops::{Deref, DerefMut},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use sqlx::{SqlSafeStr as _, Sqlite, SqliteConnection, SqlitePool, pool::PoolConnection};
use sqlx_core::transaction::TransactionManager as _;
use tokio::{
    sync::{Mutex, OnceCell, OwnedMutexGuard},
    time::{Instant, sleep},
};

use super::statements;
use crate::store::StoreError;

/// Counts a connection's nested transactions. Unlike `sqlx::Transaction`, it borrows nothing.
type Levels = <Sqlite as sqlx::Database>::TransactionManager;

/// How long a statement is tried again while another process has the file locked.
const LOCK_PATIENCE: Duration = Duration::from_secs(30);

/// How long the store waits for the application's pool before it turns to its reserve.
const POOL_PATIENCE: Duration = Duration::from_millis(50);

// Primary result codes.
const BUSY: i32 = 5;
const IO_ERROR: i32 = 10;
const FULL: i32 = 13;
const TOO_BIG: i32 = 18;
const CONSTRAINT: i32 = 19;

/// Awaits a statement, again and again while the file is locked.
macro_rules! patiently {
    ($statement:expr) => {{
        let started = tokio::time::Instant::now();
        loop {
            match $statement.await {
                Err(error) if $crate::store::sqlite::file::should_retry(&error, started) => {}
                result => break result,
            }
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        }
    }};
}
pub(super) use patiently;

pub(super) fn should_retry(error: &sqlx::Error, started: Instant) -> bool {
    is_busy(error) && started.elapsed() < LOCK_PATIENCE
}

pub(super) fn is_busy(error: &sqlx::Error) -> bool {
    primary_code(error) == Some(BUSY)
}

pub(super) fn failure(error: sqlx::Error) -> StoreError {
    match primary_code(&error) {
        Some(FULL) => StoreError::full(error),
        Some(TOO_BIG | CONSTRAINT) => StoreError::refused(error),
        _ => StoreError::unavailable(error),
    }
}

/// Whether SQLite turned the statement down. After a failed write to disk, a commit may still be there.
pub(super) fn is_refusal(error: &sqlx::Error) -> bool {
    primary_code(error).is_some_and(|code| code != IO_ERROR)
}

fn primary_code(error: &sqlx::Error) -> Option<i32> {
    Some(error.as_database_error()?.code()?.parse::<i32>().ok()? & 0xff)
}

/// Whether the connection's database is a file, which other connections can open too.
pub(super) async fn is_on_disk(pool: &SqlitePool) -> sqlx::Result<bool> {
    const HAS_FILE: &str = "SELECT file != '' FROM pragma_database_list WHERE name = 'main'";
    patiently!(sqlx::query_scalar(HAS_FILE).fetch_one(pool))
}

pub(super) struct File {
    pub(super) pool: SqlitePool,
    /// Connections like the pool's, for when the application has all of those. A database in memory
    /// can have none.
    reserve: OnceCell<Option<SqlitePool>>,
    /// SQLite has one writer at a time and no queue. This one is first come, first served.
    writer: Arc<Mutex<()>>,
    is_upgraded: AtomicBool,
}

impl File {
    pub(super) fn new(pool: SqlitePool) -> Self {
        Self {
            pool,
            reserve: OnceCell::new(),
            writer: Arc::default(),
            is_upgraded: AtomicBool::new(false),
        }
    }

    pub(super) async fn connection(&self) -> sqlx::Result<PoolConnection<Sqlite>> {
        let reserved = async {
            sleep(POOL_PATIENCE).await;
            let reserve = self.reserve.get_or_try_init(|| self.open_reserve()).await.ok()?;
            reserve.as_ref()?.acquire().await.ok()
        };
        tokio::select! {
            biased;
            connection = self.pool.acquire() => connection,
            Some(connection) = reserved => Ok(connection),
        }
    }

    /// A connection for statements that need due times. The first one upgrades an earlier table.
    pub(super) async fn upgraded(&self) -> sqlx::Result<PoolConnection<Sqlite>> {
        let mut connection = self.connection().await?;
        if !self.is_upgraded.load(Relaxed) && patiently!(statements::upgrade(&mut connection))? {
            self.is_upgraded.store(true, Relaxed);
        }
        Ok(connection)
    }

    async fn open_reserve(&self) -> sqlx::Result<Option<SqlitePool>> {
        // One for the writer, and one for each reader.
        let options = self.pool.options().clone().min_connections(0).max_connections(3);
        let reserve = options.connect_lazy_with((*self.pool.connect_options()).clone());
        Ok(is_on_disk(&reserve).await?.then_some(reserve))
    }

    /// Waits for this process's turn to write.
    pub(super) async fn turn(&self) -> sqlx::Result<Turn> {
        let guard = self.writer.clone().lock_owned().await;
        Ok(Turn { connection: self.upgraded().await?, may_be_open: false, _guard: guard })
    }

    /// Waits for other processes too, and begins a transaction that has the write lock.
    pub(super) async fn lock(&self) -> sqlx::Result<Turn> {
        let mut turn = self.turn().await?;
        patiently!(turn.begin())?;
        Ok(turn)
    }
}

/// The one connection of this process that may write. Dropping it rolls its transaction back.
pub(super) struct Turn {
    pub(super) connection: PoolConnection<Sqlite>,
    may_be_open: bool,
    _guard: OwnedMutexGuard<()>,
}

impl Turn {
    pub(super) async fn begin(&mut self) -> sqlx::Result<()> {
        self.may_be_open = true;
        Levels::begin(self, Some("BEGIN IMMEDIATE".into_sql_str())).await
    }

    pub(super) fn has_begun(&self) -> bool {
        Levels::get_transaction_depth(self) > 0
    }

    /// Without WAL, a commit waits for readers.
    pub(super) async fn commit(&mut self) -> sqlx::Result<()> {
        while self.has_begun() {
            patiently!(Levels::commit(self))?;
        }
        self.may_be_open = false;
        Ok(())
    }
}

impl Deref for Turn {
    type Target = SqliteConnection;

    fn deref(&self) -> &SqliteConnection {
        &self.connection
    }
}

impl DerefMut for Turn {
    fn deref_mut(&mut self) -> &mut SqliteConnection {
        &mut self.connection
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        // After a commit that was cancelled, sqlx ignores one rollback. It must be this one.
        if self.may_be_open {
            Levels::start_rollback(self);
        }
    }
}
