//! Transactions that hold no record until they commit, as a transaction step's does.

use tower_idempotency::{
    Store,
    store::{
        HandlerWrites::{self, Keep, Undo},
        OpenTransaction, RecordId, TransactionError, Version, Write, Written,
    },
};

/// A store with a table of orders beside it, and a claim on one key.
struct Shop<S> {
    store: S,
    run: Run,
    count: Box<dyn Fn() -> futures_util::future::BoxFuture<'static, i64>>,
}

type Run = for<'a> fn(
    &'a mut dyn OpenTransaction,
    &'static str,
) -> futures_util::future::BoxFuture<'a, sqlx::Result<()>>;

const CLAIM: Version = Version::from_bits(1);
const ORDER: &str = "INSERT INTO orders VALUES (1)";

fn id() -> RecordId {
    RecordId::new("", "acme", "k").unwrap()
}

macro_rules! shop {
    ($store:expr, $connection:ty) => {{
        let store = $store;
        let pool = store.pool().clone();
        sqlx::raw_sql("CREATE TABLE orders (n int)").execute(&pool).await.unwrap();
        let claim = Write::unsettled("claim".into(), CLAIM);
        assert!(matches!(store.insert(&id(), &claim).await.unwrap(), Written::Applied));
        Shop {
            store,
            run: |transaction, sql| {
                let connection: &mut $connection = transaction.connection().downcast_mut().unwrap();
                Box::pin(async move { sqlx::raw_sql(sql).execute(connection).await.map(drop) })
            },
            count: Box::new(move || {
                let (pool, count) = (pool.clone(), "SELECT count(*) FROM orders");
                Box::pin(async move { sqlx::query_scalar(count).fetch_one(&pool).await.unwrap() })
            }),
        }
    }};
}

impl<S: Store> Shop<S> {
    async fn ordered(&self) -> Box<dyn OpenTransaction> {
        let mut transaction = self.store.begin_transaction().await.unwrap().unwrap();
        (self.run)(&mut *transaction, ORDER).await.unwrap();
        transaction
    }

    /// The number of orders, and the record's version.
    async fn state(&self) -> (i64, Option<u64>) {
        let entry = self.store.read(&id()).await.unwrap();
        ((self.count)().await, entry.map(|entry| entry.version().to_bits()))
    }

    async fn commits_only_over_the_expected_version(&self) {
        let transaction = self.ordered().await;
        assert_eq!(self.state().await, (0, Some(1)));
        commit(transaction, 1, Keep).await.unwrap();
        assert_eq!(self.state().await, (1, Some(2)));

        let stale = commit(self.ordered().await, 1, Keep).await;
        assert!(matches!(stale, Err(TransactionError::RolledBack(_))), "{stale:?}");
        self.ordered().await.rollback().await.unwrap();
        drop(self.ordered().await);
        assert_eq!(self.state().await, (1, Some(2)));

        let mut transaction = self.ordered().await;
        (self.run)(&mut *transaction, "SELECT * FROM nothing_at_all").await.unwrap_err();
        commit(transaction, 2, Undo).await.unwrap();
        assert_eq!(self.state().await, (1, Some(3)));

        let removed = self.store.remove(&id(), Version::from_bits(3)).await.unwrap();
        assert!(matches!(removed, Written::Applied));
        let gone = commit(self.ordered().await, 3, Keep).await;
        assert!(matches!(gone, Err(TransactionError::RolledBack(_))), "{gone:?}");
        assert_eq!(self.state().await, (1, None));
    }
}

async fn commit(
    transaction: Box<dyn OpenTransaction>,
    expected: u64,
    writes: HandlerWrites,
) -> Result<(), TransactionError> {
    let record = Write::unsettled("journal".into(), Version::from_bits(expected + 1));
    transaction.commit(&id(), Version::from_bits(expected), &record, writes).await
}

#[tokio::test]
async fn on_postgres_writes_commit_only_over_the_expected_version() {
    for level in super::LEVELS {
        let url = crate::servers::postgres_url().await;
        let url = format!("{url}&options[default_transaction_isolation]={level}");
        let shop = shop!(crate::servers::postgres_store_at(&url).await, sqlx::PgConnection);
        shop.commits_only_over_the_expected_version().await;
    }
}

#[tokio::test]
async fn on_postgres_a_handler_that_ends_the_transaction_is_reported() {
    let shop = shop!(crate::servers::postgres_store().await, sqlx::PgConnection);
    for sql in ["COMMIT", "ROLLBACK", "COMMIT; BEGIN", "ROLLBACK; BEGIN; SELECT 1 / 0"] {
        for writes in [Some(Keep), Some(Undo), None] {
            let mut transaction = shop.ordered().await;
            let _ = (shop.run)(&mut *transaction, sql).await;
            let ended = match writes {
                Some(writes) => commit(transaction, 1, writes).await,
                None => transaction.rollback().await,
            };
            assert!(matches!(ended, Err(TransactionError::Escaped)), "{sql} {writes:?} {ended:?}");
            assert_eq!(shop.state().await.1, Some(1));
        }
    }
}

#[cfg(feature = "sqlite")]
#[tokio::test]
async fn on_sqlite_writes_commit_only_over_the_expected_version() {
    let shop = shop!(crate::servers::sqlite_store().await, sqlx::SqliteConnection);
    shop.commits_only_over_the_expected_version().await;
}

#[cfg(feature = "sqlite")]
#[tokio::test]
async fn on_sqlite_no_write_outlives_a_transaction_that_the_handler_ends() {
    let options = sqlx::sqlite::SqliteConnectOptions::new().filename(":memory:");
    let pool = sqlx::sqlite::SqlitePoolOptions::new().max_connections(1).connect_lazy_with(options);
    let store = tower_idempotency::SqliteStore::new(pool);
    store.create_schema().await.unwrap();
    let shop = shop!(store, sqlx::SqliteConnection);
    for sql in ["COMMIT", "ROLLBACK", "ROLLBACK; BEGIN", "ROLLBACK; SAVEPOINT mine"] {
        for writes in [Keep, Undo] {
            let mut transaction = shop.ordered().await;
            for sql in [sql, ORDER] {
                let _ = (shop.run)(&mut *transaction, sql).await;
            }
            let ended = commit(transaction, 1, writes).await;
            assert!(matches!(ended, Err(TransactionError::RolledBack(_))), "{sql} {ended:?}");
            assert_eq!(shop.state().await, (0, Some(1)), "{sql}");
        }
    }
    commit(shop.ordered().await, 1, Keep).await.unwrap();
    assert_eq!(shop.state().await, (1, Some(2)));
}
