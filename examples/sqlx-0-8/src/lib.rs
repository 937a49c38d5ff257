//! An adapter for a driver that the crate does not ship: sqlx 0.8. See `docs/drivers.md`.
//!
//! `DriverStore::new(Sqlx08(pool))` is the store, and handlers take a `SharedTransaction<PgConnection>`.

use std::{any::Any, ops::DerefMut, time::Duration};

use sqlx::{
    Connection as _, Executor, PgConnection, PgPool, Postgres, TransactionManager,
    pool::PoolConnection,
    postgres::{PgDatabaseError, PgSeverity, PgTransactionManager as Levels},
};
use tower_idempotency::{
    async_trait,
    store::postgres::{Argument, Connection, Driver, DriverError, Transaction},
};

type Result<T> = std::result::Result<T, DriverError>;

/// The store has replaced the savepoints of the two nested levels, which sqlx expects to find in order.
const RENEW_SAVEPOINTS: &str = "SAVEPOINT _sqlx_savepoint_1; SAVEPOINT _sqlx_savepoint_2";

/// Leads the store to the database by the application's pool.
pub struct Sqlx08(pub PgPool);

#[async_trait]
impl Driver for Sqlx08 {
    async fn connect(&self) -> Result<Box<dyn Connection>> {
        // A second pool runs the application's hooks, and has a free place when the first has none.
        let spare =
            self.0.options().clone().min_connections(0).max_lifetime(None).idle_timeout(None);
        let spare = spare.connect_lazy_with((*self.0.connect_options()).clone());
        let own = spare.acquire().await.map_err(failure)?.detach();
        Ok(Box::new(Session { connection: Some(Box::new(own)), close: drop }))
    }

    async fn begin(&self) -> Result<Box<dyn Transaction>> {
        // Wrapped first, because sqlx 0.8 leaves a cancelled `BEGIN` open on its connection.
        let connection = Some(self.0.acquire().await.map_err(failure)?);
        let mut session = Session { connection, close: |pooled| drop(pooled.detach()) };
        Levels::begin(session.get(), None).await.map_err(failure)?;
        Ok(Box::new(session))
    }

    fn is_closed(&self) -> bool {
        self.0.is_closed()
    }
}

/// Closes its connection when it is dropped, unless the pool has that back.
struct Session<C> {
    connection: Option<C>,
    close: fn(C),
}

impl<C> Drop for Session<C> {
    fn drop(&mut self) {
        self.connection.take().map(self.close);
    }
}

impl<C: DerefMut<Target = PgConnection>> Session<C> {
    fn get(&mut self) -> &mut PgConnection {
        self.connection.as_mut().expect("ending the transaction consumes it")
    }
}

#[async_trait]
impl<C: DerefMut<Target = PgConnection> + Send + 'static> Connection for Session<C> {
    async fn query(&mut self, sql: &str, arguments: &[Argument<'_>]) -> Result<Vec<Vec<u8>>> {
        let mut query = sqlx::query_scalar(sql);
        for &argument in arguments {
            query = match argument {
                Argument::Bytes(one) => query.bind(one),
                Argument::Integer(one) => query.bind(one),
                Argument::BytesArray(all) => query.bind(all),
                Argument::IntegerArray(all) => query.bind(all),
            };
        }
        query.fetch_all(self.get()).await.map_err(failure)
    }

    async fn run(&mut self, script: &str) -> Result<()> {
        self.get().execute(script).await.map(drop).map_err(failure)
    }
}

#[async_trait]
impl Transaction for Session<PoolConnection<Postgres>> {
    fn lend(&mut self) -> &mut (dyn Any + Send) {
        self.get()
    }

    /// Each nested `begin` that fails or is cancelled rolls back the level outside it.
    async fn nest(&mut self) -> Result<&'static [&'static str]> {
        Levels::begin(self.get(), None).await.map_err(failure)?;
        Levels::begin(self.get(), None).await.map_err(failure)?;
        Ok(&["_sqlx_savepoint_1", "_sqlx_savepoint_2", "_sqlx_savepoint_3", "_sqlx_savepoint_4"])
    }

    async fn commit(mut self: Box<Self>) -> Result<()> {
        self.run(RENEW_SAVEPOINTS).await?;
        while self.get().is_in_transaction() {
            Levels::commit(self.get()).await.map_err(failure)?;
        }
        self.give_back();
        Ok(())
    }

    async fn rollback(mut self: Box<Self>) -> Result<()> {
        self.run(&format!("ROLLBACK; BEGIN; {RENEW_SAVEPOINTS}")).await?;
        while self.get().is_in_transaction() {
            Levels::rollback(self.get()).await.map_err(failure)?;
        }
        self.give_back();
        Ok(())
    }
}

impl Session<PoolConnection<Postgres>> {
    /// The pool tests the connection, and would wait for a silent one for ever.
    fn give_back(mut self) {
        if let Some(mut pooled) = self.connection.take() {
            tokio::spawn(tokio::time::timeout(Duration::from_secs(5), pooled.return_to_pool()));
        }
    }
}

fn failure(error: sqlx::Error) -> DriverError {
    let sqlstate = match error.as_database_error().and_then(|sent| sent.try_downcast_ref()) {
        Some(sent) if PgDatabaseError::severity(sent) == PgSeverity::Error => {
            Some(sent.code().to_owned())
        }
        _ => None,
    };
    DriverError::new(error, sqlstate.as_deref())
}
