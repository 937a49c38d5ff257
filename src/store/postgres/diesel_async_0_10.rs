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

use super::{Argument, Connection, Driver, DriverError, Transaction};
use crate::BoxError;

const INVALID_TRANSACTION_STATE: &str = "25000";

#[async_trait]
impl Driver for deadpool::Pool<AsyncPgConnection> {
    async fn connect(&self) -> Result<Box<dyn Connection>, DriverError> {
        Ok(Session::own(self.manager().create().await.map_err(unreached)?))
    }

    async fn begin(&self) -> Result<Box<dyn Transaction>, DriverError> {
        let pooled = self.get().await.map_err(unreached)?;
        Session::begin(pooled, |pooled| drop(deadpool::Object::take(pooled))).await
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
        .await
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
}

impl<P> Drop for Session<P> {
    fn drop(&mut self) {
        self.connection.take().map(self.close);
    }
}

impl Session<Box<AsyncPgConnection>> {
    fn own(connection: AsyncPgConnection) -> Box<dyn Connection> {
        Box::new(Self { connection: Some(Box::new(connection)), close: drop })
    }
}

impl<P: DerefMut<Target = AsyncPgConnection> + Send + 'static> Session<P> {
    async fn begin(pooled: P, close: fn(P)) -> Result<Box<dyn Transaction>, DriverError> {
        let mut session = Self { connection: Some(pooled), close };
        let begun = Levels::begin_transaction(session.connection()).await;
        session.judge(begun).await?;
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

    /// Has diesel forget the nested transactions that were dropped, which it would end in place of
    /// the real one, and tells whether there were any.
    fn forget_nested(&mut self) -> Result<bool, DriverError> {
        let status = Levels::transaction_manager_status_mut(self.connection());
        let is_outermost = status.transaction_depth() == Ok(Some(NonZeroU32::MIN));
        *self.connection().transaction_state() = Levels::default();
        Levels::transaction_manager_status_mut(self.connection())
            .transaction_state()
            .and_then(|state| state.change_transaction_depth(TransactionDepthChange::IncreaseDepth))
            .map_err(unreached)?;
        Ok(!is_outermost)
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
        let rows = Statement { sql, arguments }.load(self.connection()).await;
        self.judge(rows).await
    }

    async fn run(&mut self, script: &str) -> Result<(), DriverError> {
        let ran = self.connection().batch_execute(script).await;
        self.judge(ran).await
    }
}

#[async_trait]
impl<P: DerefMut<Target = AsyncPgConnection> + Send + 'static> Transaction for Session<P> {
    fn lend(&mut self) -> &mut (dyn Any + Send) {
        self.connection()
    }

    async fn commit(mut self: Box<Self>) -> Result<(), DriverError> {
        if self.forget_nested()? {
            // Diesel does not roll back a nested transaction that is dropped, so half of it may stand.
            self.rollback().await?;
            let cause = "the handler left a nested transaction unfinished";
            return Err(DriverError::new(cause, Some(INVALID_TRANSACTION_STATE)));
        }
        let ended = Levels::commit_transaction(self.connection()).await;
        self.release(ended).await
    }

    async fn rollback(mut self: Box<Self>) -> Result<(), DriverError> {
        self.forget_nested()?;
        let ended = Levels::rollback_transaction(self.connection()).await;
        self.release(ended).await
    }
}

/// Unlike `sql_query`, it is prepared only once for each connection.
struct Statement<'a> {
    sql: &'a str,
    arguments: &'a [Argument<'a>],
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
