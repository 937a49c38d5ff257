//! The store in a PostgreSQL table.

mod claims;
mod pool;
mod schema;
#[cfg(test)]
mod tests;
mod transaction;

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use sqlx::{AssertSqlSafe, PgPool};

use self::{
    claims::{Attempt, Claims, lock_key},
    pool::{BEGIN_READ_COMMITTED, failure, fetch_all},
    schema::TableName,
};
use super::{
    Entry, Page, Query, RecordId, Store, StoreError, Version, Write, Written,
    reclaimer::Reclaim,
    sql::{DEFAULT_TABLE, Database, Dialect, Table, write_arguments},
};

/// The advisory lock under which tables are created: "idempote" in ASCII.
const SET_UP_LOCK: i64 = 0x6964_656d_706f_7465;

/// A store in one table of a PostgreSQL database, version 12 or later, on the application's pool.
///
/// Each call borrows a connection for one statement, at whatever isolation level is the default.
/// Expired rows are purged in the background. Clones share everything.
///
/// ```no_run
/// use tower_idempotency::{PostgresStore, store::sqlx::PgPool};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let pool = PgPool::connect("postgres://localhost/shop").await?;
/// let store = PostgresStore::new(pool);
/// store.create_schema().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct PostgresStore {
    table: Arc<Table<PgPool>>,
    claims: Arc<Claims>,
    name: Arc<TableName>,
}

impl PostgresStore {
    /// A store in the table `idempotency_records`. Nothing is sent to the database yet.
    pub fn new(pool: PgPool) -> Self {
        Self::in_table(pool, TableName::new(DEFAULT_TABLE))
    }

    /// Sets the table, as `table` or `schema.table`. Both names are taken as they are written,
    /// letter case included.
    ///
    /// # Panics
    ///
    /// If a name is empty or holds a NUL, if there is a second dot, or if the table's name is over
    /// 53 bytes or the schema's over 63.
    #[must_use]
    #[track_caller]
    pub fn table(self, name: &str) -> Self {
        Self::in_table(self.pool().clone(), TableName::new(name))
    }

    fn in_table(pool: PgPool, name: TableName) -> Self {
        let dialect = Dialect {
            table: name.quoted(),
            // `now()` would be the start of a handler's transaction.
            now: "statement_timestamp()",
            time_to_live: "$4 * interval '1 millisecond'",
            seconds: |time| format!("date_part('epoch', {time})"),
            address: "ctid",
            among: |rows| format!("= ANY (ARRAY({rows} FOR UPDATE SKIP LOCKED))"),
        };
        Self {
            table: Table::new(pool, &dialect),
            claims: Arc::new(Claims::new(&dialect, &name)),
            name: Arc::new(name),
        }
    }

    /// The pool that the store was given.
    pub fn pool(&self) -> &PgPool {
        &self.table.database
    }

    /// The statements that create the table and its indexes, for an application's own migrations.
    pub fn schema_sql(&self) -> String {
        self.name.definition()
    }

    /// Creates the table and its indexes unless the table exists. Any number of replicas may call
    /// this at once.
    ///
    /// # Errors
    ///
    /// If the database cannot be reached, or the table's schema is missing or may not be written.
    pub async fn create_schema(&self) -> Result<(), StoreError> {
        let create = async {
            let mut transaction = self.pool().begin_with(BEGIN_READ_COMMITTED).await?;
            let lock = sqlx::query("SELECT pg_advisory_xact_lock($1)").bind(SET_UP_LOCK);
            lock.execute(&mut *transaction).await?;
            // `CREATE INDEX IF NOT EXISTS` would stop all writes even where it has nothing to do.
            let missing = sqlx::query_scalar("SELECT to_regclass($1) IS NULL");
            if missing.bind(self.name.quoted()).fetch_one(&mut *transaction).await? {
                sqlx::raw_sql(AssertSqlSafe(self.schema_sql())).execute(&mut *transaction).await?;
            }
            transaction.commit().await
        };
        create.await.map_err(failure)
    }
}

#[async_trait]
impl Store for PostgresStore {
    async fn read(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        self.table.read(id).await
    }

    async fn insert(&self, id: &RecordId, write: &Write) -> Result<Written, StoreError> {
        self.table.keep_reclaiming();
        let arguments = write_arguments(id, write, &[lock_key(id)]);
        let rows = fetch_all(self.pool(), &self.claims.insert, &arguments).await?;
        Ok(match Attempt::decode(&rows)? {
            Attempt { applied: Some(_), .. } => Written::Applied,
            Attempt { found: found @ Some(_), .. } => Written::Mismatch(found),
            Attempt { locked: true, .. } => Written::Locked,
            // The row in the way was committed after the statement began.
            Attempt { .. } => Written::Mismatch(self.table.read(id).await?),
        })
    }

    async fn replace(
        &self,
        id: &RecordId,
        expected: Version,
        write: &Write,
    ) -> Result<Written, StoreError> {
        self.table.keep_reclaiming();
        let arguments = write_arguments(id, write, &[lock_key(id), expected.into()]);
        if self.pool().execute(&self.claims.replace, &arguments).await? == 1 {
            return Ok(Written::Applied);
        }
        // A version never comes back, so if it is there, it was the lock that stopped the write.
        Ok(match self.table.read(id).await? {
            Some(entry) if entry.version() == expected => Written::Locked,
            current => Written::Mismatch(current),
        })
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

impl fmt::Debug for PostgresStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresStore").field("table", &self.name.quoted()).finish_non_exhaustive()
    }
}
