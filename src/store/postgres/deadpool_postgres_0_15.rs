//! deadpool-postgres 0.15, whose `Pool` is a [`Driver`].
//!
//! Handlers borrow an [`OwnedTransaction`]. The store's own connections come from the pool's manager,
//! and so do not pass through its `post_create` hooks.

use std::{any::Any, fmt};

use async_trait::async_trait;
use bytes::BytesMut;
use deadpool::managed::Manager as _;
use deadpool_postgres::{
    Client, ClientWrapper, Pool, StatementCache,
    tokio_postgres::{
        self, Error,
        error::Severity,
        types::{IsNull, ToSql, Type, to_sql_checked},
    },
};
use futures_util::{
    FutureExt,
    future::{BoxFuture, join, ready},
};
use self_cell::{MutBorrow, self_cell};

use super::driver::{Argument, Connection, Driver, DriverError, Rows, Transaction};
use crate::BoxError;

#[async_trait]
impl Driver for Pool {
    async fn connect(&self) -> Result<Box<dyn Connection>, DriverError> {
        let mut client = self.manager().create().await.map_err(failure)?;
        // The manager would keep a note of every connection that it has ever made.
        self.manager().detach(&mut client);
        Ok(Box::new(Own(client)))
    }

    async fn begin(&self) -> Result<Box<dyn Transaction>, DriverError> {
        let client = self.get().await.map_err(|error| DriverError::new(error, None))?;
        let cell = Cell::try_new(MutBorrow::new(Pooled(Some(client))), async |pooled| {
            let client = pooled.borrow_mut().0.as_mut().expect("it was just put there");
            client.transaction().await.map(Some)
        });
        let transaction = OwnedTransaction(cell.await.map_err(failure)?);
        Ok(Box::new(Lent { transaction, is_committed: false }))
    }

    fn is_closed(&self) -> bool {
        Pool::is_closed(self)
    }
}

/// A `deadpool_postgres::Transaction`, together with the client that it borrows.
pub struct OwnedTransaction(Cell);

impl OwnedTransaction {
    /// The transaction, which is a `GenericClient`.
    pub fn get(&self) -> &deadpool_postgres::Transaction<'_> {
        self.0.borrow_dependent().as_ref().expect(OPEN)
    }

    /// Begins a nested transaction, which is a savepoint. Commit it to keep its writes.
    ///
    /// # Errors
    ///
    /// After a failed statement, and if the connection is lost.
    pub fn transaction(
        &mut self,
    ) -> impl Future<Output = Result<deadpool_postgres::Transaction<'_>, Error>> + Send {
        self.0.with_dependent_mut(|_, open| open.as_mut().expect(OPEN).transaction().boxed())
    }
}

impl fmt::Debug for OwnedTransaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OwnedTransaction").finish_non_exhaustive()
    }
}

const OPEN: &str = "ending the transaction consumes it";

type Open<'a> = Option<deadpool_postgres::Transaction<'a>>;

self_cell!(
    struct Cell {
        owner: MutBorrow<Pooled>,
        #[covariant, async_builder]
        dependent: Open,
    }
);

/// Closes its connection unless that was taken out. By default the pool tests none that it hands out.
struct Pooled(Option<Client>);

impl Drop for Pooled {
    fn drop(&mut self) {
        drop(self.0.take().map(Client::take));
    }
}

struct Own(ClientWrapper);

#[async_trait]
impl Connection for Own {
    async fn query(&mut self, sql: &str, arguments: &[Argument<'_>]) -> Result<Rows, DriverError> {
        query(&self.0, &self.0.statement_cache, sql, arguments).await.map_err(failure)
    }

    async fn run(&mut self, script: &str) -> Result<(), DriverError> {
        self.0.batch_execute(script).await.map_err(failure)
    }
}

struct Lent {
    transaction: OwnedTransaction,
    is_committed: bool,
}

#[async_trait]
impl Connection for Lent {
    async fn query(&mut self, sql: &str, arguments: &[Argument<'_>]) -> Result<Rows, DriverError> {
        let open = self.transaction.get();
        query(open.client(), &open.statement_cache, sql, arguments).await.map_err(failure)
    }

    async fn run(&mut self, script: &str) -> Result<(), DriverError> {
        self.transaction.get().batch_execute(script).await.map_err(failure)
    }
}

#[async_trait]
impl Transaction for Lent {
    fn lend(&mut self) -> &mut (dyn Any + Send) {
        &mut self.transaction
    }

    fn nested(&self) -> Option<&'static [&'static str]> {
        Some(&[])
    }

    async fn query_after(
        &mut self,
        script: &str,
        sql: &str,
        arguments: &[Argument<'_>],
    ) -> Result<Rows, DriverError> {
        let open = self.transaction.get();
        let rows = query(open.client(), &open.statement_cache, sql, arguments);
        let (ran, rows) = join(open.batch_execute(script), rows).await;
        ran.and(rows).map_err(failure)
    }

    /// The driver must end a transaction itself, so it is left an empty one.
    async fn run_last(&mut self, script: &str) -> Result<(), DriverError> {
        self.run(&format!("{script}; COMMIT AND CHAIN")).await?;
        self.is_committed = true;
        Ok(())
    }

    async fn commit(self: Box<Self>) -> Result<(), DriverError> {
        if self.is_committed {
            // A drop sends `ROLLBACK`, and does not wait for the answer.
            return self
                .end(|open| {
                    drop(open);
                    ready(Ok(())).boxed()
                })
                .await;
        }
        self.end(|open| open.commit().boxed()).await
    }

    async fn rollback(self: Box<Self>) -> Result<(), DriverError> {
        self.end(|open| open.rollback().boxed()).await
    }
}

impl Lent {
    async fn end(
        self,
        end: fn(deadpool_postgres::Transaction<'_>) -> BoxFuture<'_, Result<(), Error>>,
    ) -> Result<(), DriverError> {
        let mut cell = self.transaction.0;
        let ended = cell.with_dependent_mut(|_, open| end(open.take().expect(OPEN))).await;
        let ended = ended.map_err(failure);
        // A commit that the server refuses has ended the transaction too.
        if ended.as_ref().err().is_none_or(DriverError::spares_connection) {
            drop(cell.into_owner().into_inner().0.take());
        }
        ended
    }
}

/// tokio-postgres logs each value's `Debug`, which for an [`Argument`] shows nothing.
#[derive(Debug)]
struct Unlogged<'a>(Argument<'a>);

impl ToSql for Unlogged<'_> {
    fn to_sql(&self, kind: &Type, out: &mut BytesMut) -> Result<IsNull, BoxError> {
        match self.0 {
            Argument::Bytes(value) => value.to_sql_checked(kind, out),
            Argument::Integer(value) => value.to_sql_checked(kind, out),
            Argument::BytesArray(values) => values.to_sql_checked(kind, out),
            Argument::IntegerArray(values) => values.to_sql_checked(kind, out),
        }
    }

    /// Each variant checks its own type.
    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

async fn query(
    client: &tokio_postgres::Client,
    cache: &StatementCache,
    sql: &str,
    arguments: &[Argument<'_>],
) -> Result<Rows, Error> {
    let values: Vec<_> = arguments.iter().copied().map(Unlogged).collect();
    let values: Vec<_> = values.iter().map(|value| value as &(dyn ToSql + Sync)).collect();
    let rows = client.query(&cache.prepare(client, sql).await?, &values).await?;
    rows.iter().map(|row| row.try_get(0)).collect()
}

fn failure(error: Error) -> DriverError {
    // The error's own text is only "db error".
    let Some(sent) = error.as_db_error() else { return DriverError::new(error, None) };
    let is_survived = sent.parsed_severity() == Some(Severity::Error);
    DriverError::new(sent.clone(), is_survived.then(|| sent.code().code()))
}
