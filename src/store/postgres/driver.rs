//! What the store needs of a PostgreSQL driver.

use std::{any::Any, fmt, sync::Arc, time::Duration};

use async_trait::async_trait;

use crate::{BoxError, store::StoreError};

/// Leads a [`DriverStore`](super::DriverStore) to the database, usually by the application's pool.
///
/// Implement it, [`Connection`] and [`Transaction`] with [`async_trait`](crate::async_trait). The
/// store sets the time limits, and retries. It may drop any of their futures, and then drops the
/// connection too, unless that holds a transaction, which it first tries to roll back.
#[async_trait]
pub trait Driver: Send + Sync + 'static {
    /// Opens a connection for the store alone, with the options and hooks of the pool.
    ///
    /// It must not wait for a place in the pool, so that leases are renewed while the application
    /// has every connection. The store keeps it between calls, and drops it to close it.
    async fn connect(&self) -> Result<Box<dyn Connection>, DriverError>;

    /// Begins a transaction on a connection of the pool, at its default isolation level.
    async fn begin(&self) -> Result<Box<dyn Transaction>, DriverError>;

    /// Whether the application has closed the pool. The store then closes its own connections.
    fn is_closed(&self) -> bool;

    /// The age at which the store replaces a connection of its own. `None`, the default, is never.
    fn max_lifetime(&self) -> Option<Duration> {
        None
    }
}

/// Each row of an answer is one `bytea`.
pub(super) type Rows = Vec<Vec<u8>>;

/// How far a transaction is whose `BEGIN` and `COMMIT` go with other statements.
#[cfg(any(feature = "postgres", feature = "diesel-async-0-10"))]
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Unbegun,
    Open,
    Committed,
}

#[cfg(any(feature = "postgres", feature = "diesel-async-0-10"))]
impl Stage {
    /// What to send for `script`.
    pub(super) fn begin_with(&mut self, script: &str) -> String {
        if *self != Self::Unbegun {
            return script.to_owned();
        }
        *self = Self::Open;
        format!("BEGIN; {script}")
    }
}

/// Takes transactions from one driver, and the store's own connections from another.
pub(super) struct Split {
    pub(super) pool: Arc<dyn Driver>,
    pub(super) own: Box<dyn Driver>,
}

#[async_trait]
impl Driver for Split {
    async fn connect(&self) -> Result<Box<dyn Connection>, DriverError> {
        self.own.connect().await
    }

    async fn begin(&self) -> Result<Box<dyn Transaction>, DriverError> {
        self.pool.begin().await
    }

    fn is_closed(&self) -> bool {
        self.pool.is_closed() || self.own.is_closed()
    }

    fn max_lifetime(&self) -> Option<Duration> {
        self.own.max_lifetime()
    }
}

/// Runs the store's SQL.
#[async_trait]
pub trait Connection: Send + 'static {
    /// Runs one statement with `$1`, `$2` and so on, and returns its rows.
    ///
    /// Every row has one column, `answer`, which is a `bytea` and never null. A store has about two
    /// dozen statements, so prepare each once for each connection.
    async fn query(
        &mut self,
        sql: &str,
        arguments: &[Argument<'_>],
    ) -> Result<Vec<Vec<u8>>, DriverError>;

    /// Runs one or more statements without arguments or preparation, and ignores their rows.
    async fn run(&mut self, script: &str) -> Result<(), DriverError>;
}

/// A transaction of the driver's, on a connection of the pool.
///
/// Dropping it must roll it back. It should close the connection, which may be silent, read-only or
/// in the middle of a statement: the store ends every healthy transaction by one of the methods.
#[async_trait]
pub trait Transaction: Connection {
    /// What the handler runs its statements on: the driver's own connection or transaction. The
    /// driver must know that it is in a transaction, so that one nested in it is a savepoint.
    fn lend(&mut self) -> &mut (dyn Any + Send);

    /// Guards against a driver that rolls back one level too many, as sqlx does when a nested
    /// `begin` fails or is cancelled. Other drivers keep the default, which does nothing.
    ///
    /// It is called once, before [`Transaction::lend`]. Enter two nested transactions, for the
    /// driver to lose in place of the real one. Return the names of their savepoints, and then those
    /// that the driver would give to the next two levels. The store makes these anew, in reverse
    /// order. If the driver falls back to one of them, its next error or loss ends the session.
    async fn nest(&mut self) -> Result<&'static [&'static str], DriverError> {
        Ok(&[])
    }

    /// What [`Transaction::nest`] would return, if there is nothing for it to do. The store then does not
    /// call it, and sends its savepoints first, so that `BEGIN` can wait to go with them.
    fn nested(&self) -> Option<&'static [&'static str]> {
        None
    }

    /// Runs `script` and then the statement. A driver that can pipeline sends both at once.
    async fn query_after(
        &mut self,
        script: &str,
        sql: &str,
        arguments: &[Argument<'_>],
    ) -> Result<Vec<Vec<u8>>, DriverError> {
        self.run(script).await?;
        self.query(sql, arguments).await
    }

    /// Runs the last script before [`Transaction::commit`]. A driver may save a round trip by adding
    /// `COMMIT` to it. If it fails, [`Transaction::rollback`] may follow.
    async fn run_last(&mut self, script: &str) -> Result<(), DriverError> {
        self.run(script).await
    }

    /// Commits every level that is open, and gives the connection back to the pool.
    async fn commit(self: Box<Self>) -> Result<(), DriverError>;

    /// Rolls back every level that is open, and gives the connection back to the pool.
    async fn rollback(self: Box<Self>) -> Result<(), DriverError>;
}

/// A value for a statement's parameter. None is or holds a null.
///
/// The list is closed on purpose: a driver that binds these four can run every statement.
#[derive(Clone, Copy)]
pub enum Argument<'a> {
    /// A `bytea`.
    Bytes(&'a [u8]),
    /// A `bigint`.
    Integer(i64),
    /// A `bytea[]`.
    BytesArray(&'a [&'a [u8]]),
    /// A `bigint[]`.
    IntegerArray(&'a [i64]),
}

/// Records hold responses, and so must not reach a log.
impl fmt::Debug for Argument<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Argument").finish_non_exhaustive()
    }
}

/// A call to the driver that failed.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct DriverError {
    pub(super) cause: BoxError,
    sqlstate: Option<Box<str>>,
}

impl DriverError {
    /// Wraps the driver's error, whose text must include the server's message.
    ///
    /// `sqlstate` is the server's five-character code, if it sent one. Leave it out for an error that
    /// is known to have ended the session, whose severity is `FATAL` or `PANIC`.
    pub fn new(cause: impl Into<BoxError>, sqlstate: Option<&str>) -> Self {
        Self { cause: cause.into(), sqlstate: sqlstate.map(Box::from) }
    }

    pub(super) fn is(&self, sqlstate: &str) -> bool {
        self.sqlstate.as_deref() == Some(sqlstate)
    }

    pub(super) fn is_from_server(&self) -> bool {
        self.sqlstate.is_some()
    }

    /// Whether the server turned the statement down, so that it changed nothing.
    ///
    /// A connection, operator, system or internal error, or "completion unknown", may instead come
    /// from a pooler that lost the server, or from a fault after the commit.
    pub(super) fn is_refusal(&self) -> bool {
        const IN_DOUBT: [&str; 5] = ["08", "57", "58", "XX", "40003"];
        self.is_from_server() && !self.is_in(&IN_DOUBT)
    }

    fn is_in(&self, classes: &[&str]) -> bool {
        let sqlstate = self.sqlstate.as_deref();
        sqlstate.is_some_and(|code| classes.iter().any(|class| code.starts_with(class)))
    }

    /// Whether the connection is worth keeping. One to a primary that was demoted is not.
    pub(super) fn spares_connection(&self) -> bool {
        (self.is_refusal() && !self.is(sqlstate::READ_ONLY)) || self.is(sqlstate::CANCELLED)
    }

    pub(super) fn into_store_error(self) -> StoreError {
        /// A bad value, a broken constraint, or a limit of PostgreSQL's.
        const FOR_GOOD: [&str; 3] = ["22", "23", "54"];
        match self.is_refusal() {
            true if self.is(sqlstate::DISK_FULL) => StoreError::full(self.cause),
            true if self.is_in(&FOR_GOOD) => StoreError::refused(self.cause),
            true if self.is(sqlstate::LOCK_TIMEOUT) => {
                StoreError::not_sent(self.cause).into_local()
            }
            true => StoreError::not_sent(self.cause),
            false => StoreError::unavailable(self.cause),
        }
    }
}

pub(super) mod sqlstate {
    pub(crate) const READ_ONLY: &str = "25006";
    pub(crate) const NO_TRANSACTION: &str = "25P01";
    pub(crate) const NO_SUCH_SAVEPOINT: &str = "3B001";
    pub(crate) const SERIALIZATION_FAILURE: &str = "40001";
    pub(crate) const DEADLOCK: &str = "40P01";
    pub(crate) const NO_SUCH_COLUMN: &str = "42703";
    pub(crate) const DISK_FULL: &str = "53100";
    pub(crate) const LOCK_TIMEOUT: &str = "55P03";
    pub(crate) const CANCELLED: &str = "57014";
}
