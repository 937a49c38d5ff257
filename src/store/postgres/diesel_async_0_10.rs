//! diesel-async 0.10, whose deadpool and bb8 pools are [`Driver`]s that lend an `AsyncPgConnection`.

use std::{any::Any, num::NonZeroU32, ops::DerefMut};

use ::deadpool::managed::Manager as _;
use async_trait::async_trait;
use diesel::{
    QueryResult,
    connection::TransactionDepthChange,
    pg::Pg,
    query_builder::{AstPass, Query, QueryFragment, QueryId},
    query_dsl::RunQueryDslSupport,
    result::Error,
    sql_types::{Array, BigInt, Binary},
};
use diesel_async::{
    AnsiTransactionManager as Levels, AsyncConnection, AsyncPgConnection, RunQueryDsl,
    SimpleAsyncConnection, TransactionManager,
    pooled_connection::{bb8, deadpool},
};
use futures_util::future::join;
use tracing::{instrument::WithSubscriber as _, subscriber::NoSubscriber};

use super::driver::{Argument, Connection, Driver, DriverError, Stage, Transaction};
use crate::BoxError;

const INVALID_TRANSACTION_STATE: &str = "25000";

#[async_trait]
impl Driver for deadpool::Pool<AsyncPgConnection> {
    async fn connect(&self) -> Result<Box<dyn Connection>, DriverError> {
        Ok(Session::own(self.manager().create().await.map_err(unreached)?))
    }

    async fn begin(&self) -> Result<Box<dyn Transaction>, DriverError> {
        let pooled = self.get().await.map_err(unreached)?;
        Session::begin(pooled, |pooled| drop(deadpool::Object::take(pooled)))
    }

    fn is_closed(&self) -> bool {
        deadpool::Pool::is_closed(self)
    }
}

#[async_trait]
impl Driver for bb8::Pool<AsyncPgConnection> {
    async fn connect(&self) -> Result<Box<dyn Connection>, DriverError> {
        Ok(Session::own(self.dedicated_connection().await.map_err(unreached)?))
    }

    async fn begin(&self) -> Result<Box<dyn Transaction>, DriverError> {
        let pooled = self.get_owned().await.map_err(unreached)?;
        // bb8 closes a connection that comes back broken.
        Session::begin(pooled, |mut pooled| {
            Levels::transaction_manager_status_mut(&mut *pooled).set_in_error();
        })
    }

    fn is_closed(&self) -> bool {
        false
    }

    fn max_lifetime(&self) -> Option<std::time::Duration> {
        self.config().max_lifetime
    }
}

struct Session<P> {
    /// `None` once the pool has it back.
    connection: Option<P>,
    close: fn(P),
    stage: Stage,
}

impl<P> Drop for Session<P> {
    fn drop(&mut self) {
        self.connection.take().map(self.close);
    }
}

impl Session<Box<AsyncPgConnection>> {
    fn own(connection: AsyncPgConnection) -> Box<dyn Connection> {
        Box::new(Self { connection: Some(Box::new(connection)), close: drop, stage: Stage::Open })
    }
}

impl<P: DerefMut<Target = AsyncPgConnection> + Send + 'static> Session<P> {
    fn begin(pooled: P, close: fn(P)) -> Result<Box<dyn Transaction>, DriverError> {
        let mut session = Self { connection: Some(pooled), close, stage: Stage::Unbegun };
        if Levels::transaction_manager_status_mut(session.connection()).transaction_depth()
            != Ok(None)
        {
            return Err(unreached("the pool's connection is in a transaction, as for a test"));
        }
        session.count_one_level()?;
        Ok(Box::new(session))
    }

    fn connection(&mut self) -> &mut AsyncPgConnection {
        self.connection.as_mut().expect("ending the transaction consumes it")
    }

    /// Diesel leaves out an error's severity, so the session is asked whether it has survived.
    async fn judge<T>(&mut self, result: QueryResult<T>) -> Result<T, DriverError> {
        let error = match result {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        let sqlstate = match &error {
            Error::DatabaseError(_, sent) => sent.sqlstate(),
            _ => None,
        };
        let is_survived = sqlstate.is_some() && self.connection().batch_execute("").await.is_ok();
        let sqlstate = sqlstate.filter(|_| is_survived).map(|code| code.to_string());
        Err(DriverError::new(error, sqlstate.as_deref()))
    }

    /// Whether diesel counts one transaction, and none that is nested in it.
    fn is_outermost(&mut self) -> bool {
        let status = Levels::transaction_manager_status_mut(self.connection());
        status.transaction_depth() == Ok(Some(NonZeroU32::MIN))
    }

    /// Has diesel count exactly one transaction. It would end nested ones that were dropped in place of
    /// the real one.
    fn count_one_level(&mut self) -> Result<(), DriverError> {
        *self.connection().transaction_state() = Levels::default();
        Levels::transaction_manager_status_mut(self.connection())
            .transaction_state()
            .and_then(|state| state.change_transaction_depth(TransactionDepthChange::IncreaseDepth))
            .map_err(unreached)
    }

    async fn release(mut self, ended: QueryResult<()>) -> Result<(), DriverError> {
        let ended = self.judge(ended).await;
        // A commit that the server refuses has ended the transaction too.
        if ended.as_ref().err().is_none_or(DriverError::spares_connection) {
            self.connection = None;
        }
        ended
    }
}

#[async_trait]
impl<P: DerefMut<Target = AsyncPgConnection> + Send + 'static> Connection for Session<P> {
    async fn query(
        &mut self,
        sql: &str,
        arguments: &[Argument<'_>],
    ) -> Result<Vec<Vec<u8>>, DriverError> {
        if self.stage == Stage::Unbegun {
            self.run("").await?;
        }
        let rows = Statement { sql, arguments }.rows(self.connection()).await;
        self.judge(rows).await
    }

    async fn run(&mut self, script: &str) -> Result<(), DriverError> {
        let script = self.stage.begin_with(script);
        let ran = self.connection().batch_execute(&script).await;
        self.judge(ran).await
    }
}

#[async_trait]
impl<P: DerefMut<Target = AsyncPgConnection> + Send + 'static> Transaction for Session<P> {
    fn lend(&mut self) -> &mut (dyn Any + Send) {
        self.connection()
    }

    fn nested(&self) -> Option<&'static [&'static str]> {
        Some(&[])
    }

    async fn query_after(
        &mut self,
        script: &str,
        sql: &str,
        arguments: &[Argument<'_>],
    ) -> Result<Vec<Vec<u8>>, DriverError> {
        let script = self.stage.begin_with(script);
        let mut connection = &*self.connection();
        let rows = Statement { sql, arguments }.rows(connection);
        let (ran, rows) = join(connection.batch_execute(&script), rows).await;
        self.judge(ran.and(rows)).await
    }

    async fn run_last(&mut self, script: &str) -> Result<(), DriverError> {
        if !self.is_outermost() {
            return self.run(script).await;
        }
        self.run(&format!("{script}; COMMIT")).await?;
        self.stage = Stage::Committed;
        Ok(())
    }

    async fn commit(mut self: Box<Self>) -> Result<(), DriverError> {
        if self.stage == Stage::Committed {
            *self.connection().transaction_state() = Levels::default();
            return self.release(Ok(())).await;
        }
        if !self.is_outermost() {
            // Diesel does not roll back a nested transaction that is dropped, so half of it may stand.
            self.rollback().await?;
            let cause = "the handler left a nested transaction unfinished";
            return Err(DriverError::new(cause, Some(INVALID_TRANSACTION_STATE)));
        }
        self.count_one_level()?;
        let ended = Levels::commit_transaction(self.connection()).await;
        self.release(ended).await
    }

    async fn rollback(mut self: Box<Self>) -> Result<(), DriverError> {
        self.count_one_level()?;
        let ended = Levels::rollback_transaction(self.connection()).await;
        self.release(ended).await
    }
}

/// Unlike `sql_query`, it is prepared only once for each connection.
struct Statement<'a> {
    sql: &'a str,
    arguments: &'a [Argument<'a>],
}

impl Statement<'_> {
    async fn rows(self, mut connection: &AsyncPgConnection) -> QueryResult<Vec<Vec<u8>>> {
        // tokio-postgres logs the values at DEBUG, and diesel gives no way to mask them.
        self.load(&mut connection).with_subscriber(NoSubscriber::new()).await
    }
}

impl Query for Statement<'_> {
    type SqlType = Binary;
}

impl RunQueryDslSupport for Statement<'_> {}

impl QueryId for Statement<'_> {
    type QueryId = ();
    const HAS_STATIC_QUERY_ID: bool = false;
}

impl QueryFragment<Pg> for Statement<'_> {
    fn walk_ast<'b>(&'b self, mut out: AstPass<'_, 'b, Pg>) -> QueryResult<()> {
        out.push_sql(self.sql);
        self.arguments.iter().try_for_each(|argument| match argument {
            Argument::Bytes(value) => out.push_bind_param_value_only::<Binary, _>(value),
            Argument::Integer(value) => out.push_bind_param_value_only::<BigInt, _>(value),
            Argument::BytesArray(all) => out.push_bind_param_value_only::<Array<Binary>, _>(all),
            Argument::IntegerArray(all) => out.push_bind_param_value_only::<Array<BigInt>, _>(all),
        })
    }
}

fn unreached(error: impl Into<BoxError>) -> DriverError {
    DriverError::new(error, None)
}
