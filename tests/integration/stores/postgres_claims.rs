//! Claims in a transaction, on PostgreSQL.

use std::time::Duration;

use futures_util::future::join_all;
use sqlx::{Connection, PgPool, postgres::PgPoolOptions};
use tokio::{sync::Barrier, time::timeout};
use tower_idempotency::{
    PostgresStore,
    store::{
        HandlerWrites::{self, Keep, Undo},
        OpenTransaction, RecordId, Store, TransactionClaim, TransactionError, TransactionalStore,
        Version, Write, Written,
    },
};

use super::support::{claim, done, id, version};
use crate::servers::{Proxy, postgres_url};

/// An open transaction, with the claim that it holds.
struct Claimed(Box<dyn OpenTransaction>, RecordId, Version);

impl Claimed {
    fn connection(&mut self) -> &mut sqlx::PgConnection {
        self.0.connection().downcast_mut().unwrap()
    }

    async fn commit(self, record: &Write, writes: HandlerWrites) -> Result<(), TransactionError> {
        self.0.commit(&self.1, self.2, record, writes).await
    }

    async fn rollback(self) -> Result<(), TransactionError> {
        self.0.rollback().await
    }
}

async fn try_begin(
    store: &PostgresStore,
    id: &RecordId,
    over: Option<Version>,
) -> Result<Claimed, Written> {
    let claim = claim();
    match store.claim_in_transaction(id, over, &claim).await.unwrap() {
        TransactionClaim::Held(transaction) => {
            Ok(Claimed(transaction, id.clone(), claim.version()))
        }
        TransactionClaim::Lost(written) => Err(written),
        other => panic!("{other:?}"),
    }
}

const LEVELS: [&str; 3] = [r"read\ committed", r"repeatable\ read", "serializable"];

async fn store_at(url: &str, connections: u32) -> PostgresStore {
    let pool = PgPoolOptions::new().max_connections(connections).connect(url).await.unwrap();
    let store = PostgresStore::new(pool);
    store.create_schema().await.unwrap();
    let orders = "CREATE TABLE IF NOT EXISTS orders (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)";
    sqlx::raw_sql(orders).execute(store.pool()).await.unwrap();
    store
}

async fn store(level: &str, connections: u32) -> PostgresStore {
    let url = format!("{}&options=-c default_transaction_isolation={level}", postgres_url().await);
    store_at(&url, connections).await
}

async fn begin(store: &PostgresStore, id: &RecordId, over: Option<Version>) -> Claimed {
    match try_begin(store, id, over).await {
        Ok(transaction) => transaction,
        Err(written) => panic!("refused with {written:?}"),
    }
}

async fn refusal(store: &PostgresStore, id: &RecordId, over: Option<Version>) -> Written {
    match try_begin(store, id, over).await {
        Ok(_) => panic!("claimed"),
        Err(written) => written,
    }
}

async fn run(transaction: &mut Claimed, sql: &'static str) -> sqlx::Result<()> {
    sqlx::raw_sql(sql).execute(transaction.connection()).await.map(drop)
}

async fn ordered(store: &PostgresStore) -> Claimed {
    let mut transaction = begin(store, &id("k"), None).await;
    run(&mut transaction, "INSERT INTO orders VALUES (1)").await.unwrap();
    transaction
}

/// The number of orders, and whether the key `k` has a settled record.
async fn state(store: &PostgresStore) -> (i64, bool) {
    let orders = sqlx::query_scalar("SELECT count(*) FROM orders").fetch_one(store.pool());
    let entry = store.read(&id("k")).await.unwrap();
    (orders.await.unwrap(), entry.is_some_and(|entry| !entry.is_unsettled()))
}

async fn until_free(store: &PostgresStore, id: &RecordId) {
    let free = async {
        loop {
            match try_begin(store, id, None).await {
                Ok(transaction) => {
                    return transaction.rollback().await.unwrap();
                }
                Err(_) => tokio::time::sleep(Duration::from_millis(5)).await,
            }
        }
    };
    timeout(Duration::from_secs(60), free).await.expect("the id stayed locked");
}

#[tokio::test]
async fn an_open_claim_locks_out_both_modes_and_then_replays() {
    for level in LEVELS {
        let (store, id) = (store(level, 4).await, id("k"));
        let transaction = ordered(&store).await;
        assert!(matches!(refusal(&store, &id, None).await, Written::Locked));
        assert!(matches!(store.insert(&id, &claim()).await.unwrap(), Written::Locked));
        assert_eq!(state(&store).await, (0, false));
        transaction.commit(&done(None), Keep).await.unwrap();
        assert_eq!(state(&store).await, (1, true));
        for replay in join_all((0..16).map(|_| refusal(&store, &id, None))).await {
            assert!(matches!(replay, Written::Mismatch(Some(entry)) if entry.bytes() == "done"));
        }
    }
}

#[tokio::test]
async fn a_claim_takes_over_only_the_expected_version_or_an_expired_row() {
    for level in LEVELS {
        let (store, id, first, other) = (store(level, 4).await, id("k"), done(None), version());
        assert!(matches!(refusal(&store, &id, Some(other)).await, Written::Mismatch(None)));
        assert!(matches!(store.insert(&id, &first).await.unwrap(), Written::Applied));
        assert!(matches!(refusal(&store, &id, Some(other)).await, Written::Mismatch(Some(_))));

        let transaction = begin(&store, &id, Some(first.version())).await;
        assert!(matches!(refusal(&store, &id, Some(first.version())).await, Written::Locked));
        assert!(matches!(refusal(&store, &id, None).await, Written::Mismatch(Some(_))));
        let brief = Write::settled("".into(), other, Some(Duration::from_millis(1)));
        transaction.commit(&brief, Keep).await.unwrap();

        tokio::time::sleep(Duration::from_millis(5)).await;
        assert!(matches!(refusal(&store, &id, Some(other)).await, Written::Mismatch(None)));
        ordered(&store).await.commit(&done(None), Keep).await.unwrap();
        assert_eq!(state(&store).await, (1, true));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_claims_of_both_modes_win_once() {
    for level in LEVELS {
        let store = store(level, 8).await;
        for id in (0..30).map(id) {
            let racers = (0..8).map(async |racer| {
                loop {
                    let written = if racer == 7 {
                        store.insert(&id, &done(None)).await.unwrap()
                    } else {
                        match try_begin(&store, &id, None).await {
                            Err(written) => written,
                            Ok(transaction) => {
                                transaction.commit(&done(None), Keep).await.unwrap();
                                Written::Applied
                            }
                        }
                    };
                    if !matches!(written, Written::Locked) {
                        return matches!(written, Written::Applied);
                    }
                }
            });
            assert_eq!(join_all(racers).await.into_iter().filter(|&won| won).count(), 1);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn different_keys_do_not_abort_each_other_under_serializable() {
    let store = store("serializable", 20).await;
    // A table known to be small is scanned whole, which would lock it whole.
    sqlx::raw_sql("ANALYZE idempotency_records").execute(store.pool()).await.unwrap();
    for wave in 0..10 {
        let all_open = Barrier::new(20);
        join_all((wave * 20..wave * 20 + 20).map(async |key| {
            let (id, earlier) = (id(key), done(None));
            let expired = Write::settled("".into(), version(), Some(Duration::ZERO));
            if key % 3 > 0 {
                let planted = store.insert(&id, if key % 3 == 1 { &earlier } else { &expired });
                assert!(matches!(planted.await.unwrap(), Written::Applied));
            }
            let mut transaction =
                begin(&store, &id, (key % 3 == 1).then(|| earlier.version())).await;
            let locks = "SELECT count(*) FROM pg_locks WHERE mode = 'SIReadLock' \
                AND virtualtransaction = (SELECT virtualxid FROM pg_locks \
                WHERE pid = pg_backend_pid() AND locktype = 'virtualxid')";
            let locks = sqlx::query_scalar::<_, i64>(locks).fetch_one(transaction.connection());
            assert_eq!(locks.await.unwrap(), 0);
            all_open.wait().await;
            transaction.commit(&done(None), Keep).await.unwrap();
        }))
        .await;
    }
}

#[tokio::test]
async fn a_transaction_can_run_in_a_spawned_task() {
    let store = store(LEVELS[0], 1).await;
    let task = tokio::spawn(async move {
        let transaction = begin(&store, &id("k"), None).await;
        transaction.commit(&done(None), Undo).await.unwrap();
        state(&store).await
    });
    assert_eq!(task.await.unwrap(), (0, true));
}

#[tokio::test]
async fn a_failed_statement_can_be_recorded_but_not_kept() {
    let store = store(LEVELS[0], 1).await;
    let mut transaction = ordered(&store).await;
    run(&mut transaction, "SELECT 1 / 0").await.unwrap_err();
    assert!(matches!(
        transaction.commit(&done(None), Keep).await,
        Err(TransactionError::RolledBack(_))
    ));
    assert_eq!(state(&store).await, (0, false));

    let mut transaction = ordered(&store).await;
    run(&mut transaction, "SELECT 1 / 0").await.unwrap_err();
    transaction.commit(&done(None), Undo).await.unwrap();
    assert_eq!(state(&store).await, (0, true));
}

#[tokio::test]
async fn a_commit_that_the_server_rejects_is_rolled_back() {
    let store = store(LEVELS[0], 1).await;
    let mut transaction = ordered(&store).await;
    run(&mut transaction, "INSERT INTO orders VALUES (1)").await.unwrap();
    assert!(matches!(
        transaction.commit(&done(None), Keep).await,
        Err(TransactionError::RolledBack(_))
    ));
    assert_eq!(state(&store).await, (0, false));
}

#[tokio::test]
async fn a_lost_reply_to_commit_is_in_doubt() {
    let proxy = Proxy::to(&postgres_url().await).await;
    let store = store_at(&proxy.url(), 1).await;
    let transaction = ordered(&store).await;
    proxy.drop_reply_to("COMMIT");
    assert!(matches!(
        transaction.commit(&done(None), Keep).await,
        Err(TransactionError::InDoubt(_))
    ));
    assert_eq!(state(&store).await, (1, true));
}

#[tokio::test]
async fn a_handler_that_ends_the_transaction_never_gets_a_record_without_its_writes() {
    let store = store(LEVELS[0], 1).await;
    for (sql, keep) in [("ROLLBACK", Keep), ("ROLLBACK; BEGIN", Keep), ("ROLLBACK", Undo)] {
        let mut transaction = ordered(&store).await;
        run(&mut transaction, sql).await.unwrap();
        assert!(matches!(
            transaction.commit(&done(None), keep).await,
            Err(TransactionError::Escaped)
        ));
        assert_eq!(state(&store).await, (0, false));
    }
    let mut transaction = ordered(&store).await;
    run(&mut transaction, "COMMIT").await.unwrap();
    transaction.commit(&done(None), Keep).await.unwrap();
    assert_eq!(state(&store).await, (1, true));
}

#[tokio::test]
async fn a_nested_transaction_commits_nothing_by_itself() {
    let store = store(LEVELS[0], 1).await;
    let mut transaction = ordered(&store).await;
    transaction.connection().begin().await.unwrap().commit().await.unwrap();
    transaction.rollback().await.unwrap();
    assert_eq!(state(&store).await, (0, false));
}

#[tokio::test]
async fn an_abandoned_slow_statement_does_not_keep_the_id_or_the_connection() {
    let store = store(LEVELS[0], 1).await;
    for awaited in [true, false] {
        let mut transaction = ordered(&store).await;
        let slow = run(&mut transaction, "SELECT pg_sleep(600)");
        timeout(Duration::from_millis(100), slow).await.unwrap_err();
        match awaited {
            true => transaction.rollback().await.unwrap(),
            false => drop(transaction),
        }
        until_free(&store, &id("k")).await;
        assert_eq!(state(&store).await, (0, false));
    }
}

#[tokio::test]
async fn no_dropped_future_leaves_a_transaction_open_in_the_pool() {
    async fn in_transaction(pool: &PgPool) -> bool {
        sqlx::raw_sql("SAVEPOINT probe").execute(pool).await.is_ok()
    }

    let store = store(LEVELS[0], 1).await;
    for polls in 1.. {
        let finished = {
            let mut whole = std::pin::pin!(async {
                begin(&store, &id(polls), None).await.commit(&done(None), Undo).await.unwrap();
            });
            let mut left = polls;
            std::future::poll_fn(|context| {
                left -= 1;
                match whole.as_mut().poll(context) {
                    std::task::Poll::Pending if left > 0 => std::task::Poll::Pending,
                    poll => std::task::Poll::Ready(poll.is_ready()),
                }
            })
            .await
        };
        assert!(!in_transaction(store.pool()).await, "after {polls} polls");
        assert!(store.read(&id(polls)).await.unwrap().is_none_or(|entry| !entry.is_unsettled()));
        if finished {
            break;
        }
    }
}
