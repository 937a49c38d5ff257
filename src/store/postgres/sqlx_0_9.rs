//! sqlx 0.9: the store on its pool, and the driver beneath that.

use std::{any::Any, fmt, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::FutureExt as _;
use sqlx::{
    AssertSqlSafe, ConnectOptions as _, Connection as _, Executor as _, PgConnection, PgPool,
    Postgres, SqlStr,
    pool::PoolConnection,
    postgres::{PgConnectOptions, PgDatabaseError, PgSeverity},
};
use sqlx_core::transaction::{TransactionManager as _, begin_ansi_transaction_sql};
use tokio::time::{sleep, timeout};

use super::{
    driver::{Argument, Connection, Driver, DriverError, Rows, Stage, Transaction},
    store::DriverStore,
};
use crate::store::{
    DuePage, Entry, OpenTransaction, Page, Query, RecordId, Store, StoreError, TransactionClaim,
    TransactionalStore, Version, Write, Written,
};

/// Counts a connection's nested transactions. Unlike `sqlx::Transaction`, it borrows nothing.
type Levels = <Postgres as sqlx::Database>::TransactionManager;

/// What sqlx calls the savepoints of its first levels.
pub(super) const SAVEPOINTS: &[&str] =
    &["_sqlx_savepoint_1", "_sqlx_savepoint_2", "_sqlx_savepoint_3", "_sqlx_savepoint_4"];

/// The pool tests a connection that comes back, and would wait for a silent one for ever.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(5);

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
    driver: SqlxDriver,
}

impl PostgresStore {
    /// A store in the table `idempotency_records`. Nothing is sent to the database yet.
    pub fn new(pool: PgPool) -> Self {
        let driver = SqlxDriver::new(pool);
        Self { store: DriverStore::new(driver.clone()), driver }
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

    /// Sets where the store's own connections lead, for the reason in [`DriverStore::own_connections`].
    /// They keep the pool's hooks.
    #[must_use]
    pub fn own_connections(self, options: PgConnectOptions) -> Self {
        let driver = SqlxDriver { own: Some(Arc::new(options)), ..self.driver };
        Self { store: self.store.with_driver(Arc::new(driver.clone())), driver }
    }

    /// Lends transactions from a second pool of this size, which has the options and hooks of the first, and
    /// closes with it.
    ///
    /// That saves each transaction four round trips. A connection that nothing else uses needs no test,
    /// and stays guarded against sqlx's extra rollback, where a shared one is set up anew each time.
    ///
    /// # Panics
    ///
    /// If `max_connections` is zero, and outside a Tokio runtime.
    #[must_use]
    #[track_caller]
    pub fn transaction_pool(self, max_connections: u32) -> Self {
        assert!(max_connections > 0, "the pool for transactions needs a connection");
        let options = self.pool().options().clone().min_connections(0).test_before_acquire(false);
        let target = (*self.pool().connect_options()).clone();
        let dedicated = options.max_connections(max_connections).connect_lazy_with(target);
        let (closed, follower) = (self.pool().close_event(), dedicated.clone());
        tokio::spawn(closed.then(async move |()| follower.close().await));
        let driver = SqlxDriver { dedicated: Some(dedicated), ..self.driver };
        Self { store: self.store.with_driver(Arc::new(driver.clone())), driver }
    }

    /// The pool that the store was given.
    pub fn pool(&self) -> &PgPool {
        &self.driver.pool
    }

    /// The statements that create the table and its indexes, for an application's own migrations.
    pub fn schema_sql(&self) -> String {
        self.store.schema_sql()
    }

    /// Creates the table and its indexes, or upgrades an earlier table, as
    /// [`DriverStore::create_schema`] does. Any number of replicas may call this at once.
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

    async fn due(&self, query: &Query) -> Result<Option<DuePage>, StoreError> {
        self.store.due(query).await
    }

    async fn count(&self, query: &Query) -> Result<Option<u64>, StoreError> {
        self.store.count(query).await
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
        f.debug_tuple("PostgresStore").field(&self.store).finish()
    }
}

#[derive(Clone)]
pub(super) struct SqlxDriver {
    pool: PgPool,
    /// Where the store's own connections lead, if not where the pool's do.
    own: Option<Arc<PgConnectOptions>>,
    /// A pool for transactions alone.
    dedicated: Option<PgPool>,
}

impl SqlxDriver {
    pub(super) fn new(pool: PgPool) -> Self {
        Self { pool, own: None, dedicated: None }
    }
}

#[async_trait]
impl Driver for SqlxDriver {
    async fn connect(&self) -> Result<Box<dyn Connection>, DriverError> {
        // Only a pool can run the hooks. This one lasts for one connection.
        let target = self.own.clone().unwrap_or_else(|| self.pool.connect_options());
        let options = self.pool.options().clone().min_connections(0).max_connections(1);
        let pool =
            options.max_lifetime(None).idle_timeout(None).connect_lazy_with((*target).clone());
        let mut acquiring = std::pin::pin!(pool.acquire());
        let acquired = tokio::select! {
            biased;
            acquired = &mut acquiring => acquired,
            () = log_refusal(&target) => acquiring.await,
        };
        let mut connection = acquired.map_err(failure)?.detach();
        connection.prepare(SqlStr::from_static("SELECT")).await.map_err(failure)?;
        let is_caching = connection.cached_statements_size() > 0;
        Ok(Box::new(Own { connection, is_caching }))
    }

    async fn begin(&self) -> Result<Box<dyn Transaction>, DriverError> {
        let pool = match &self.dedicated {
            Some(dedicated) => {
                // The application may have renewed its credentials.
                dedicated.set_connect_options((*self.pool.connect_options()).clone());
                dedicated
            }
            None => &self.pool,
        };
        let connection = Some(pool.acquire().await.map_err(failure)?);
        let is_dedicated = self.dedicated.is_some();
        let mut pooled = Pooled { connection, is_dedicated, stage: Stage::Unbegun };
        if !pooled.stays_nested() {
            Levels::begin(pooled.connection(), None).await.map_err(failure)?;
            pooled.stage = Stage::Open;
        }
        Ok(Box::new(pooled))
    }

    fn is_closed(&self) -> bool {
        self.pool.is_closed()
    }

    fn max_lifetime(&self) -> Option<Duration> {
        self.pool.options().get_max_lifetime()
    }
}

/// A pool keeps trying a server that is full, starting or down, and in the end says only that it timed
/// out. So a slow one is followed by a plain attempt, for the log.
async fn log_refusal(target: &PgConnectOptions) {
    sleep(Duration::from_millis(500)).await;
    match target.connect().await {
        Ok(connection) => drop(connection.close().await),
        Err(error) => tracing::warn!(%error, "the idempotency store cannot connect to PostgreSQL"),
    }
}

struct Own {
    connection: PgConnection,
    /// Whether sqlx keeps statements prepared, which `statement-cache-capacity=0` turns off.
    is_caching: bool,
}

#[async_trait]
impl Connection for Own {
    async fn query(&mut self, sql: &str, arguments: &[Argument<'_>]) -> Result<Rows, DriverError> {
        if self.is_caching {
            return query(&mut self.connection, sql, arguments).await;
        }
        // sqlx parses and binds in two round trips. Only a transaction keeps a pooler from sending them
        // to different sessions, where the values could meet another client's statement.
        self.run("BEGIN ISOLATION LEVEL READ COMMITTED").await?;
        let rows = query(&mut self.connection, sql, arguments).await;
        match &rows {
            Ok(_) => self.run("COMMIT").await?,
            Err(error) if error.is_from_server() => self.run("ROLLBACK").await?,
            Err(_) => {}
        }
        rows
    }

    async fn run(&mut self, script: &str) -> Result<(), DriverError> {
        run(&mut self.connection, script).await
    }
}

struct Pooled {
    /// `None` once the pool has it back.
    connection: Option<PoolConnection<Postgres>>,
    is_dedicated: bool,
    stage: Stage,
}

#[async_trait]
impl Connection for Pooled {
    async fn query(&mut self, sql: &str, arguments: &[Argument<'_>]) -> Result<Rows, DriverError> {
        if self.stage == Stage::Unbegun {
            self.run("").await?;
        }
        query(self.connection(), sql, arguments).await
    }

    async fn run(&mut self, script: &str) -> Result<(), DriverError> {
        let script = self.stage.begin_with(script);
        run(self.connection(), &script).await
    }
}

#[async_trait]
impl Transaction for Pooled {
    fn lend(&mut self) -> &mut (dyn Any + Send) {
        self.connection()
    }

    /// Each cancelled `begin` loses a level. With two to lose, the second loss ends the session.
    async fn nest(&mut self) -> Result<&'static [&'static str], DriverError> {
        for _ in 0..2 {
            Levels::begin(self.connection(), None).await.map_err(failure)?;
        }
        Ok(SAVEPOINTS)
    }

    fn nested(&self) -> Option<&'static [&'static str]> {
        (self.stage == Stage::Unbegun).then_some(SAVEPOINTS)
    }

    async fn run_last(&mut self, script: &str) -> Result<(), DriverError> {
        self.run(&format!("{script}; COMMIT")).await?;
        self.stage = Stage::Committed;
        Ok(())
    }

    async fn commit(self: Box<Self>) -> Result<(), DriverError> {
        self.end("COMMIT").await
    }

    async fn rollback(mut self: Box<Self>) -> Result<(), DriverError> {
        if Levels::get_transaction_depth(self.connection()) > 1 {
            return self.end("ROLLBACK").await;
        }
        // A replay comes this way.
        Levels::rollback(self.connection()).await.map_err(failure)?;
        tokio::spawn(timeout(RELEASE_TIMEOUT, self.release()));
        Ok(())
    }
}

impl Pooled {
    fn connection(&mut self) -> &mut PgConnection {
        self.connection.as_mut().expect("ending the transaction consumes it")
    }

    /// In a pool of the store's own, sqlx goes on counting the levels of [`Transaction::nest`] between
    /// transactions, because each would take a round trip to enter again.
    fn stays_nested(&mut self) -> bool {
        self.is_dedicated && Levels::get_transaction_depth(self.connection()) == 3
    }

    /// Ends every level at once, where sqlx would take a round trip for each.
    async fn end(mut self, statement: &str) -> Result<(), DriverError> {
        let ended = if self.stage == Stage::Open { self.run(statement).await } else { Ok(()) };
        // A commit that the server refuses has ended the transaction too.
        if ended.as_ref().err().is_none_or(DriverError::spares_connection) {
            tokio::spawn(timeout(RELEASE_TIMEOUT, self.release()));
        }
        ended
    }

    /// If sqlx still counts levels, it gets an empty transaction with as many to roll back.
    async fn release(mut self) {
        let depth = Levels::get_transaction_depth(self.connection());
        if depth > 0 && !self.stays_nested() {
            // None of this is awaited. It goes with the pool's test, which closes the connection if
            // anything has failed or was not sent.
            let levels: Vec<_> = (0..depth).map(begin_ansi_transaction_sql).collect();
            let script = levels.iter().map(SqlStr::as_str).collect::<Vec<_>>().join("; ");
            if let Some(Err(_)) = run(self.connection(), &script).now_or_never() {
                return;
            }
            (0..depth).for_each(|_| Levels::start_rollback(self.connection()));
        }
        self.connection.take().expect("only this takes it").return_to_pool().await;
    }
}

impl Drop for Pooled {
    fn drop(&mut self) {
        drop(self.connection.take().map(PoolConnection::detach));
    }
}

async fn query(
    connection: &mut PgConnection,
    sql: &str,
    arguments: &[Argument<'_>],
) -> Result<Rows, DriverError> {
    let query = sqlx::query_scalar(AssertSqlSafe(sql));
    let query = arguments.iter().fold(query, |query, argument| match *argument {
        Argument::Bytes(value) => query.bind(value),
        Argument::Integer(value) => query.bind(value),
        Argument::BytesArray(values) => query.bind(values),
        Argument::IntegerArray(values) => query.bind(values),
    });
    query.fetch_all(connection).await.map_err(failure)
}

async fn run(connection: &mut PgConnection, script: &str) -> Result<(), DriverError> {
    sqlx::raw_sql(AssertSqlSafe(script)).execute(connection).await.map(drop).map_err(failure)
}

fn failure(error: sqlx::Error) -> DriverError {
    let sqlstate = sqlstate(&error).map(str::to_owned);
    DriverError::new(error, sqlstate.as_deref())
}

/// The server's code for an error, unless that has ended the session.
pub(super) fn sqlstate(error: &sqlx::Error) -> Option<&str> {
    let sent = error.as_database_error()?.try_downcast_ref::<PgDatabaseError>()?;
    (sent.severity() == PgSeverity::Error).then(|| sent.code())
}
