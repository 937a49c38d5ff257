//! The store on an sqlx pool.

use std::fmt;

use async_trait::async_trait;
use sqlx::PgPool;

use super::{DriverStore, sqlx_driver::SqlxDriver};
use crate::store::{
    Entry, OpenTransaction, Page, Query, RecordId, Store, StoreError, TransactionClaim,
    TransactionalStore, Version, Write, Written,
};

/// A store in one table of a PostgreSQL database, version 12 or later, by the application's sqlx pool.
///
/// It is a [`DriverStore`], which lends handlers a `PgConnection` of the pool. Its own connections
/// are made with the pool's options and its `after_connect` hook. Clones share everything.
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
    store: DriverStore,
    pool: PgPool,
}

impl PostgresStore {
    /// A store in the table `idempotency_records`. Nothing is sent to the database yet.
    pub fn new(pool: PgPool) -> Self {
        Self { store: DriverStore::new(SqlxDriver(pool.clone())), pool }
    }

    /// Sets the table, as `table` or `schema.table`.
    ///
    /// # Panics
    ///
    /// On a name that [`DriverStore::table`] refuses.
    #[must_use]
    #[track_caller]
    pub fn table(self, name: &str) -> Self {
        Self { store: self.store.table(name), ..self }
    }

    /// The pool that the store was given.
    pub fn pool(&self) -> &PgPool {
        &self.pool
    }

    /// The statements that create the table and its indexes, for an application's own migrations.
    pub fn schema_sql(&self) -> String {
        self.store.schema_sql()
    }

    /// Creates the table and its indexes unless the table exists. Any number of replicas may call
    /// this at once.
    ///
    /// # Errors
    ///
    /// If the database cannot be reached, or the table's schema is missing or may not be written.
    pub async fn create_schema(&self) -> Result<(), StoreError> {
        self.store.create_schema().await
    }
}

#[async_trait]
impl Store for PostgresStore {
    async fn read(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        self.store.read(id).await
    }

    async fn insert(&self, id: &RecordId, write: &Write) -> Result<Written, StoreError> {
        self.store.insert(id, write).await
    }

    async fn replace(
        &self,
        id: &RecordId,
        expected: Version,
        write: &Write,
    ) -> Result<Written, StoreError> {
        self.store.replace(id, expected, write).await
    }

    async fn remove(&self, id: &RecordId, expected: Version) -> Result<Written, StoreError> {
        self.store.remove(id, expected).await
    }

    async fn list(&self, query: &Query) -> Result<Page, StoreError> {
        self.store.list(query).await
    }

    async fn purge(&self) -> Result<u64, StoreError> {
        self.store.purge().await
    }

    async fn begin_transaction(&self) -> Result<Option<Box<dyn OpenTransaction>>, StoreError> {
        self.store.begin_transaction().await
    }
}

#[async_trait]
impl TransactionalStore for PostgresStore {
    async fn claim_in_transaction(
        &self,
        id: &RecordId,
        expected: Option<Version>,
        claim: &Write,
    ) -> Result<TransactionClaim, StoreError> {
        self.store.claim_in_transaction(id, expected, claim).await
    }
}

impl fmt::Debug for PostgresStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let table = self.store.0.name.quoted();
        f.debug_struct("PostgresStore").field("table", &table).finish_non_exhaustive()
    }
}
