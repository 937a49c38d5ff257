//! The driver for sqlx.

use std::{any::Any, time::Duration};

use async_trait::async_trait;
use sqlx::{
    AssertSqlSafe, PgConnection, PgPool, Postgres, Row as _, SqlStr,
    pool::PoolConnection,
    postgres::{PgDatabaseError, PgSeverity},
};
use sqlx_core::transaction::{TransactionManager as _, begin_ansi_transaction_sql};
use tokio::time::timeout;

use super::{Argument, Connection, Driver, DriverError, Transaction};

/// Counts a connection's nested transactions. Unlike `sqlx::Transaction`, it borrows nothing.
type Levels = <Postgres as sqlx::Database>::TransactionManager;

/// The pool tests a connection that comes back, and would wait for a silent one for ever.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct SqlxDriver(pub(super) PgPool);

#[async_trait]
impl Driver for SqlxDriver {
    async fn connect(&self) -> Result<Box<dyn Connection>, DriverError> {
        // Only a pool can run the hooks. This one lasts for one connection.
        let options = self.0.options().clone().min_connections(0).max_connections(1);
        let options = options.max_lifetime(None).idle_timeout(None);
        let pool = options.connect_lazy_with((*self.0.connect_options()).clone());
        Ok(Box::new(Own(pool.acquire().await.map_err(failure)?.detach())))
    }

    async fn begin(&self) -> Result<Box<dyn Transaction>, DriverError> {
        let mut pooled = Pooled(Some(self.0.acquire().await.map_err(failure)?));
        Levels::begin(pooled.connection(), None).await.map_err(failure)?;
        Ok(Box::new(pooled))
    }

    fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    fn max_lifetime(&self) -> Option<Duration> {
        self.0.options().get_max_lifetime()
    }
}

trait Session: Send + 'static {
    fn connection(&mut self) -> &mut PgConnection;
}

struct Own(PgConnection);

impl Session for Own {
    fn connection(&mut self) -> &mut PgConnection {
        &mut self.0
    }
}

/// `None` once the pool has the connection back.
struct Pooled(Option<PoolConnection<Postgres>>);

impl Session for Pooled {
    fn connection(&mut self) -> &mut PgConnection {
        self.0.as_mut().expect("ending the transaction consumes it")
    }
}

#[async_trait]
impl<S: Session> Connection for S {
    async fn query(
        &mut self,
        sql: &str,
        arguments: &[Argument<'_>],
    ) -> Result<Vec<Vec<u8>>, DriverError> {
        let query = sqlx::query(AssertSqlSafe(sql));
        let query = arguments.iter().fold(query, |query, argument| match *argument {
            Argument::Bytes(value) => query.bind(value),
            Argument::Integer(value) => query.bind(value),
            Argument::BytesArray(values) => query.bind(values),
            Argument::IntegerArray(values) => query.bind(values),
        });
        let rows = query.fetch_all(self.connection()).await.map_err(failure)?;
        rows.iter().map(|row| row.try_get(0).map_err(failure)).collect()
    }

    async fn run(&mut self, script: &str) -> Result<(), DriverError> {
        let script = sqlx::raw_sql(AssertSqlSafe(script));
        script.execute(self.connection()).await.map(drop).map_err(failure)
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
        Ok(&["_sqlx_savepoint_1", "_sqlx_savepoint_2", "_sqlx_savepoint_3", "_sqlx_savepoint_4"])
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
    /// Ends every level at once, where sqlx would take a round trip for each.
    async fn end(mut self, statement: &str) -> Result<(), DriverError> {
        let ended = self.run(statement).await;
        // A commit that the server refuses has ended the transaction too.
        if ended.as_ref().err().is_none_or(DriverError::spares_connection) {
            tokio::spawn(timeout(RELEASE_TIMEOUT, self.release()));
        }
        ended
    }

    /// If sqlx still counts levels, it gets an empty transaction with as many to roll back.
    async fn release(mut self) -> Result<(), DriverError> {
        let depth = Levels::get_transaction_depth(self.connection());
        if depth > 0 {
            let levels: Vec<_> = (0..depth).map(begin_ansi_transaction_sql).collect();
            self.run(&levels.iter().map(SqlStr::as_str).collect::<Vec<_>>().join("; ")).await?;
            // These are sent with the pool's test, which closes the connection if one fails.
            (0..depth).for_each(|_| Levels::start_rollback(self.connection()));
        }
        self.0.take().expect("only this takes it").return_to_pool().await;
        Ok(())
    }
}

impl Drop for Pooled {
    fn drop(&mut self) {
        drop(self.0.take().map(PoolConnection::detach));
    }
}

fn failure(error: sqlx::Error) -> DriverError {
    let sent =
        error.as_database_error().and_then(|sent| sent.try_downcast_ref::<PgDatabaseError>());
    let sent = sent.filter(|sent| sent.severity() == PgSeverity::Error);
    let sqlstate = sent.map(|sent| sent.code().to_owned());
    DriverError::new(error, sqlstate.as_deref())
}
