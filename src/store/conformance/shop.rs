//! A store under test, beside a table of orders that a handler writes.

use std::{any::Any, error::Error, fmt::Display, ops::Deref, sync::Arc, time::Duration};

use async_trait::async_trait;
use tokio::time::{sleep, timeout};

use super::{LONG, Probe, settled, unsettled};
use crate::{
    BoxError,
    store::{
        HandlerWrites, OpenTransaction, RecordId, TransactionClaim, TransactionError,
        TransactionalStore, Version, Write, Written,
    },
};

/// Longer than any working store takes to end a transaction, and far shorter than [`SLOW`].
const PATIENCE: Duration = Duration::from_secs(60);

pub(super) const SLOW: &str = "DO 'BEGIN PERFORM pg_sleep(600); END'";
pub(super) const FAILING: &str = "DO 'BEGIN PERFORM 1 / 0; END'";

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

pub(super) struct Shop<H> {
    probe: Probe,
    claims: Arc<dyn TransactionalStore>,
    handler: Arc<H>,
    table: String,
}

/// An open transaction, and the entry that its commit replaces.
pub(super) struct Open {
    pub(super) transaction: Box<dyn OpenTransaction>,
    pub(super) id: RecordId,
    pub(super) expected: Version,
}

impl Open {
    /// Gives the record that it wrote.
    pub(super) async fn commit(self, writes: HandlerWrites) -> Result<Write, TransactionError> {
        let record = settled(Some(LONG));
        self.transaction.commit(&self.id, self.expected, &record, writes).await.map(|()| record)
    }
}

impl<H> Deref for Shop<H> {
    type Target = Probe;

    fn deref(&self) -> &Probe {
        &self.probe
    }
}

impl<H: Handler> Shop<H> {
    pub(super) async fn open(
        store: Arc<dyn TransactionalStore>,
        handler: Arc<H>,
        rule: &'static str,
    ) -> Self {
        let table = format!("conformance_{:x}", Version::fresh().to_bits());
        let shop = Self { probe: Probe::new(store.clone(), rule), claims: store, handler, table };
        let columns = "id bigint, item int, UNIQUE (id, item) DEFERRABLE INITIALLY DEFERRED";
        shop.apply(&format!("CREATE TABLE {} ({columns})", shop.table)).await;
        shop
    }

    pub(super) async fn close(self) {
        self.apply(&format!("DROP TABLE {}", self.table)).await;
        self.probe.clean_up().await;
    }

    async fn apply(&self, sql: &str) {
        let mut open = self.claim(&self.fresh_id()).await;
        self.run(&mut open, sql).await;
        self.commits(open, HandlerWrites::Keep).await;
    }

    pub(super) fn fresh_id(&self) -> RecordId {
        self.id("shop", Version::fresh().to_bits() >> 1)
    }

    /// The statement that orders an item under an id of [`Shop::fresh_id`].
    pub(super) fn order(&self, id: &RecordId, item: u8) -> String {
        format!("INSERT INTO {} VALUES ({}, {item})", self.table, id.key())
    }

    pub(super) async fn try_claim(
        &self,
        id: &RecordId,
        expected: Option<Version>,
    ) -> Result<Open, Written> {
        let claim = unsettled();
        match self.ok(self.claims.claim_in_transaction(id, expected, &claim).await) {
            TransactionClaim::Held(transaction) => {
                Ok(Open { transaction, id: id.clone(), expected: claim.version() })
            }
            TransactionClaim::Lost(written) => Err(written),
        }
    }

    pub(super) async fn claim(&self, id: &RecordId) -> Open {
        let claimed = self.try_claim(id, None).await;
        claimed.unwrap_or_else(|lost| self.fail(format_args!("a claim on a free id got {lost:?}")))
    }

    /// Claims a fresh id, and orders item 0 under it.
    pub(super) async fn ordered(&self) -> (Open, RecordId) {
        let id = self.fresh_id();
        let mut open = self.claim(&id).await;
        self.run(&mut open, &self.order(&id, 0)).await;
        (open, id)
    }

    pub(super) async fn step(&self, id: &RecordId, expected: Version) -> Open {
        let begun = self.ok(self.store.begin_transaction().await);
        let transaction = begun.unwrap_or_else(|| self.fail("it begins no transaction for a step"));
        Open { transaction, id: id.clone(), expected }
    }

    /// Waits until no transaction holds the id.
    pub(super) async fn until_unlocked(&self, id: &RecordId) {
        let unlocked = async {
            loop {
                match self.try_claim(id, None).await {
                    Ok(open) => return self.rolls_back(open).await,
                    Err(Written::Locked) => sleep(Duration::from_millis(10)).await,
                    Err(_) => return,
                }
            }
        };
        self.require(timeout(PATIENCE, unlocked).await.is_ok(), "an id stays locked");
    }

    fn lent<'a>(&self, open: &'a mut Open) -> &'a mut H::Lent {
        let lent = open.transaction.connection().downcast_mut();
        lent.unwrap_or_else(|| self.fail("it lends another type than the handler's"))
    }

    pub(super) async fn try_run(&self, open: &mut Open, sql: &str) -> Result<u64, BoxError> {
        self.handler.execute(self.lent(open), sql).await
    }

    pub(super) async fn run(&self, open: &mut Open, sql: &str) -> u64 {
        let ran = self.try_run(open, sql).await;
        ran.unwrap_or_else(|error| self.fail(format_args!("`{sql}` failed with {error:?}")))
    }

    pub(super) async fn spoil(&self, open: &mut Open) {
        self.require(self.try_run(open, FAILING).await.is_err(), "a division by zero succeeded");
    }

    pub(super) async fn nest(&self, open: &mut Open, statements: &[&str]) -> Result<(), BoxError> {
        self.handler.nest(self.lent(open), statements).await
    }

    pub(super) async fn commits(&self, open: Open, writes: HandlerWrites) -> Write {
        let id = open.id.clone();
        let record = self.ended(open.commit(writes).await);
        self.holds(&id, Some(&record)).await;
        record
    }

    pub(super) async fn rolls_back(&self, open: Open) {
        self.ended(open.transaction.rollback().await);
    }

    fn ended<T>(&self, result: Result<T, TransactionError>) -> T {
        result.unwrap_or_else(|error| self.fail(format_args!("a transaction ended in {error:?}")))
    }

    pub(super) async fn cannot_commit(&self, open: Open, when: impl Display) {
        let ended = open.commit(HandlerWrites::Keep).await.map(drop);
        let is_rolled_back = matches!(ended, Err(TransactionError::RolledBack(_)));
        self.require(is_rolled_back, format!("a commit {when} gave {ended:?}"));
    }

    /// Requires that this many of an id's orders are committed.
    pub(super) async fn has_orders(&self, id: &RecordId, expected: u64) {
        let found = self.orders(id).await;
        self.require(found == expected, format!("{found} writes are committed, not {expected}"));
    }

    pub(super) async fn orders(&self, id: &RecordId) -> u64 {
        let mut observer = self.step(id, Version::fresh()).await;
        let count = format!("DELETE FROM {} WHERE id = {}", self.table, id.key());
        let orders = self.run(&mut observer, &count).await;
        self.rolls_back(observer).await;
        orders
    }

    /// Requires that the id comes free, with neither a record nor an order.
    pub(super) async fn has_nothing(&self, id: &RecordId) {
        self.until_unlocked(id).await;
        self.holds(id, None).await;
        self.has_orders(id, 0).await;
    }
}
