//! Running single statements at any default isolation level.

use sqlx::{
    Connection, FromRow, PgConnection, PgPool, SqlStr,
    postgres::{PgDatabaseError, PgSeverity},
};

use crate::store::{
    StoreError,
    sql::{Argument, Database, Row, bind},
};

pub(super) const BEGIN_READ_COMMITTED: &str = "BEGIN ISOLATION LEVEL READ COMMITTED";

/// Runs one statement. If a stricter default isolation level makes it fail, it runs again under
/// READ COMMITTED, which is all that it needs and where it cannot fail so.
macro_rules! run {
    ($pool:expr, $sql:expr, $arguments:expr, $method:ident) => {
        async {
            let connection: &mut PgConnection = &mut *$pool.acquire().await?;
            match bind($sql, $arguments).$method(&mut *connection).await {
                Err(error) if is_serialization_failure(&error) => {
                    let mut transaction = connection.begin_with(BEGIN_READ_COMMITTED).await?;
                    let output = bind($sql, $arguments).$method(&mut *transaction).await?;
                    transaction.commit().await.map(|()| output)
                }
                result => result,
            }
        }
        .await
        .map_err(failure)
    };
}

pub(super) async fn fetch_all(
    pool: &PgPool,
    sql: &SqlStr,
    arguments: &[Argument<'_>],
) -> Result<Vec<sqlx::postgres::PgRow>, StoreError> {
    run!(pool, sql, arguments, fetch_all)
}

impl Database for PgPool {
    async fn fetch(
        &self,
        sql: &SqlStr,
        arguments: &[Argument<'_>],
    ) -> Result<Vec<Row>, StoreError> {
        let rows = fetch_all(self, sql, arguments).await?;
        rows.iter().map(|row| Row::from_row(row).map_err(failure)).collect()
    }

    async fn execute(&self, sql: &SqlStr, arguments: &[Argument<'_>]) -> Result<u64, StoreError> {
        Ok(run!(self, sql, arguments, execute)?.rows_affected())
    }

    fn is_closed(&self) -> bool {
        PgPool::is_closed(self)
    }
}

/// The SQLSTATE of an error that ended a statement and not the connection.
pub(super) fn rejection(error: &sqlx::Error) -> Option<&str> {
    let error = error.as_database_error()?.try_downcast_ref::<PgDatabaseError>()?;
    (error.severity() == PgSeverity::Error).then(|| error.code())
}

pub(super) fn is_serialization_failure(error: &sqlx::Error) -> bool {
    rejection(error) == Some("40001")
}

pub(super) fn failure(error: sqlx::Error) -> StoreError {
    const DISK_FULL: &str = "53100";
    match rejection(&error) {
        Some(DISK_FULL) => StoreError::full(error),
        _ => StoreError::unavailable(error),
    }
}
