//! SeaORM 2, whose `DatabaseConnection` is a [`Driver`] that lends a `DatabaseTransaction`.

use std::{
    any::Any,
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use async_trait::async_trait;
use sea_orm::{
    ConnectionTrait, DatabaseConnection, DatabaseConnectionType, DatabaseTransaction, DbBackend,
    DbErr, RuntimeErr, Statement, TransactionTrait, Value,
};
use tokio::{runtime::Handle, time::timeout};
use tracing::{instrument::WithSubscriber as _, subscriber::NoSubscriber};

use super::{
    driver::{Argument, Connection, Driver, DriverError, Transaction},
    sqlx_0_9::{SAVEPOINTS, SqlxDriver, sqlstate},
};

/// SeaORM has no way to close a transaction's connection, so the session is asked to end itself.
const CLOSE: &str = "ROLLBACK; SET LOCAL exit_on_error = on; \
    DO $$ BEGIN RAISE 'the idempotency store closes this connection'; END $$";
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// The last spare savepoint is the outermost.
const RELEASE_SPARES: &str = "RELEASE _sqlx_savepoint_4";

#[async_trait]
impl Driver for DatabaseConnection {
    async fn connect(&self) -> Result<Box<dyn Connection>, DriverError> {
        beneath(self)?.connect().await
    }

    async fn begin(&self) -> Result<Box<dyn Transaction>, DriverError> {
        beneath(self)?;
        Ok(Box::new(Levels {
            open: vec![TransactionTrait::begin(self).await.map_err(failure)?],
            is_renewed: false,
        }))
    }

    fn is_closed(&self) -> bool {
        beneath(self).is_ok_and(|sqlx| sqlx.is_closed())
    }

    fn max_lifetime(&self) -> Option<Duration> {
        beneath(self).ok()?.max_lifetime()
    }
}

fn beneath(database: &DatabaseConnection) -> Result<SqlxDriver, DriverError> {
    match database.inner {
        DatabaseConnectionType::SqlxPostgresPoolConnection(_) => {
            Ok(SqlxDriver::new(database.get_postgres_connection_pool().clone()))
        }
        _ => Err(DriverError::new("the SeaORM connection does not lead to PostgreSQL", None)),
    }
}

struct Levels {
    /// The transaction, and then those that are nested in it.
    open: Vec<DatabaseTransaction>,
    /// Whether the savepoints are ready for the commit.
    is_renewed: bool,
}

impl Levels {
    fn innermost(&mut self) -> &mut DatabaseTransaction {
        self.open.last_mut().expect("ending the transaction consumes it")
    }

    /// Leaves exactly the savepoints of these levels. If the handler has kept a level of its own open,
    /// sqlx would count one more and send no `COMMIT`; now it fails to find that level's savepoint.
    async fn renew_savepoints(&mut self, clear: &str) -> Result<(), DriverError> {
        if self.open.len() == 1 {
            return Ok(());
        }
        self.run(&format!("{clear}; SAVEPOINT _sqlx_savepoint_1; SAVEPOINT _sqlx_savepoint_2"))
            .await
    }
}

#[async_trait]
impl Connection for Levels {
    async fn query(
        &mut self,
        sql: &str,
        arguments: &[Argument<'_>],
    ) -> Result<Vec<Vec<u8>>, DriverError> {
        let values = arguments.iter().map(|argument| match *argument {
            Argument::Bytes(value) => Value::from(value),
            Argument::Integer(value) => Value::from(value),
            Argument::BytesArray(all) => {
                all.iter().map(|one| one.to_vec()).collect::<Vec<_>>().into()
            }
            Argument::IntegerArray(all) => all.to_vec().into(),
        });
        let statement = Statement::from_sql_and_values(DbBackend::Postgres, sql, values);
        // SeaORM puts the values into a span.
        let rows = self.innermost().query_all_raw(statement).with_subscriber(NoSubscriber::new());
        let rows = rows.await.map_err(failure)?;
        rows.iter().map(|row| row.try_get_by_index(0).map_err(failure)).collect()
    }

    async fn run(&mut self, script: &str) -> Result<(), DriverError> {
        self.innermost().execute_unprepared(script).await.map(drop).map_err(failure)
    }
}

#[async_trait]
impl Transaction for Levels {
    fn lend(&mut self) -> &mut (dyn Any + Send) {
        self.innermost()
    }

    /// Each cancelled `begin` loses a level. With two to lose, the second loss ends the session.
    async fn nest(&mut self) -> Result<&'static [&'static str], DriverError> {
        for _ in 0..2 {
            let nested = self.innermost().begin().await.map_err(failure)?;
            self.open.push(nested);
        }
        Ok(SAVEPOINTS)
    }

    async fn run_last(&mut self, script: &str) -> Result<(), DriverError> {
        if self.open.len() == 1 {
            return self.run(script).await;
        }
        self.renew_savepoints(&format!("{script}; {RELEASE_SPARES}")).await?;
        self.is_renewed = true;
        Ok(())
    }

    async fn commit(mut self: Box<Self>) -> Result<(), DriverError> {
        if !self.is_renewed {
            self.renew_savepoints(RELEASE_SPARES).await?;
        }
        while let Some(level) = self.open.pop() {
            level.commit().await.map_err(failure)?;
        }
        Ok(())
    }

    async fn rollback(mut self: Box<Self>) -> Result<(), DriverError> {
        self.renew_savepoints("ROLLBACK; BEGIN").await?;
        while let Some(level) = self.open.pop() {
            level.rollback().await.map_err(failure)?;
        }
        Ok(())
    }
}

impl Drop for Levels {
    fn drop(&mut self) {
        let (false, Ok(runtime)) = (self.open.is_empty(), Handle::try_current()) else { return };
        let levels = mem::take(&mut self.open);
        runtime.spawn(async move {
            // sqlx first reports the errors of earlier statements, and sends nothing meanwhile.
            let is_late = |error| failure(error).is_from_server();
            let close =
                async { while levels[0].execute_unprepared(CLOSE).await.is_err_and(is_late) {} };
            let _ = timeout(CLOSE_TIMEOUT, close).await;
            // A level panics if it is dropped while one that the handler has kept runs a statement,
            // and two panics at once would abort the process.
            for level in levels {
                let _ = catch_unwind(AssertUnwindSafe(|| drop(level)));
            }
        });
    }
}

fn failure(error: DbErr) -> DriverError {
    let (DbErr::Exec(RuntimeErr::SqlxError(cause)) | DbErr::Query(RuntimeErr::SqlxError(cause))) =
        &error
    else {
        return DriverError::new(error, None);
    };
    DriverError::new(cause.clone(), sqlstate(cause))
}
