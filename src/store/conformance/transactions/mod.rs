//! The rules of [`TransactionalStore`] and [`OpenTransaction`](crate::store::OpenTransaction).

mod cancellation;
mod claims;
mod endings;
mod nesting;
mod shop;

use std::{any::Any, error::Error, sync::Arc};

use async_trait::async_trait;

use self::shop::Shop;
use crate::store::TransactionalStore;

/// Does with a lent transaction what a handler would, in the driver's own way.
///
/// ```
/// # #[cfg(feature = "postgres")] mod example {
/// use sqlx::{AssertSqlSafe, Connection, PgConnection};
/// use tower_idempotency::{async_trait, store::conformance::Handler};
///
/// type Error = Box<dyn std::error::Error + Send + Sync>;
///
/// struct Sqlx;
///
/// #[async_trait]
/// impl Handler for Sqlx {
///     type Lent = PgConnection;
///
///     async fn execute(&self, lent: &mut PgConnection, sql: &str) -> Result<u64, Error> {
///         Ok(sqlx::query(AssertSqlSafe(sql)).execute(lent).await?.rows_affected())
///     }
///
///     async fn nest(&self, lent: &mut PgConnection, statements: &[&str]) -> Result<(), Error> {
///         let mut nested = lent.begin().await?;
///         for sql in statements {
///             self.execute(&mut nested, sql).await?;
///         }
///         Ok(nested.commit().await?)
///     }
/// }
/// # }
/// ```
#[async_trait]
pub trait Handler: Send + Sync + 'static {
    /// The type that the store lends.
    type Lent: Any + Send;

    /// Runs one statement without arguments, and returns how many rows it changed.
    async fn execute(
        &self,
        lent: &mut Self::Lent,
        sql: &str,
    ) -> Result<u64, Box<dyn Error + Send + Sync>>;

    /// Runs the statements in a nested transaction of the driver's, which it commits unless one of
    /// them fails. The suite also drops this future midway.
    async fn nest(
        &self,
        lent: &mut Self::Lent,
        statements: &[&str],
    ) -> Result<(), Box<dyn Error + Send + Sync>>;
}

/// Checks a store on PostgreSQL against the rules of transactional mode and of transaction steps, in
/// some seconds of real time.
///
/// The store's pool must allow two connections, and the right to create a table. The suite removes
/// its tables and records again. It has some of its own sessions ended, which the server logs.
///
/// # Panics
///
/// At the first rule that the store breaks, or call that fails, with a message that names the rule.
pub async fn check_transactions(store: impl TransactionalStore, handler: impl Handler) {
    let (store, handler) = (Arc::new(store), Arc::new(handler));
    macro_rules! rule {
        ($rule:literal, $check:path) => {
            let shop = Shop::open(store.clone(), handler.clone(), $rule).await;
            $check(&shop).await;
            shop.close().await;
        };
    }
    rule!("an open claim is unseen, and locks its id", claims::lock);
    rule!("a claim applies only at the expected version", claims::versions);
    rule!("of racing claims exactly one applies", claims::races);
    rule!("a step commits only at the expected version", endings::steps);
    rule!("a rollback or a drop undoes everything", endings::rollbacks);
    rule!("a record can commit without the handler's writes", endings::undone_writes);
    rule!("a commit that cannot happen is reported as rolled back", endings::refusals);
    rule!("a handler that ends the transaction is reported", endings::escapes);
    rule!("a nested transaction is a savepoint", nesting::savepoints);
    rule!("a nested transaction that cannot begin commits nothing", nesting::failed_begins);
    rule!("a dropped nested transaction is not committed in part", cancellation::nested);
    rule!("dropped nested transactions do not end the outer one", cancellation::nested_in_a_row);
    rule!("a dropped call leaves all or nothing", cancellation::calls);
    rule!("a dropped statement does not keep the id", cancellation::statement);
}
