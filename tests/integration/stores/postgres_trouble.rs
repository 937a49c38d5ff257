//! PostgreSQL as it is really met: behind a pooler, full, with locked rows and large records.

use std::time::Duration;

use futures_util::future::join_all;
use sqlx::{AssertSqlSafe, Connection, PgConnection, PgPool};
use tokio::time::{Instant, timeout};
use tower_idempotency::{
    PostgresStore, Store,
    store::{HandlerWrites::Keep, TransactionClaim, TransactionError, TransactionalStore, Write},
};

use super::support::*;
use crate::{
    servers::{PgBouncer, PostgresServer, Proxy, postgres_store, postgres_store_at, postgres_url},
    support::{App, Logs, PATIENCE, keyed, layer},
};

async fn run(store: &PostgresStore, sql: &str) {
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(store.pool()).await.unwrap();
}

/// A transaction pooler with three sessions, which it hands out in turn, and its URL without a cache.
fn pooler(server: &PostgresServer) -> (PgBouncer, String) {
    let settings = [
        "pool_mode = transaction",
        "default_pool_size = 3",
        "server_round_robin = 1",
        "ignore_startup_parameters = extra_float_digits",
    ];
    let pooler = PgBouncer::before(server, &settings);
    let url = format!("{}&statement-cache-capacity=0", pooler.url());
    (pooler, url)
}

#[tokio::test(flavor = "multi_thread")]
async fn both_modes_work_behind_a_transaction_pooler_without_a_statement_cache() {
    let server = PostgresServer::start(&["fsync=off"]);
    let (_pooler, url) = pooler(&server);
    for replica in 0..3 {
        let store = postgres_store_at(&url).await;
        let leased = layer(if replica == 2 { store.transaction_pool(4) } else { store })
            .store_timeout(PATIENCE);
        let app = App::new(&if replica == 0 { leased } else { leased.transactional() });
        join_all((0..10).map(async |caller| {
            for n in 0..5 {
                let key = format!("{replica}-{caller}-{n}");
                assert_eq!(app.gist(keyed(&key)).await, "201 ran");
                assert_eq!(app.gist(keyed(&key)).await, "201 replay");
            }
        }))
        .await;
    }
}

#[tokio::test]
async fn own_connections_pass_a_pooler_that_the_application_has_filled() {
    let server = PostgresServer::start(&["fsync=off"]);
    let (_pooler, url) = pooler(&server);
    let pooled = postgres_store_at(&url).await;
    let direct = pooled.clone().own_connections(server.url().parse().unwrap());
    let taken = join_all((0..3).map(|_| pooled.pool().begin())).await;
    assert!(taken.iter().all(Result::is_ok));
    timeout(PATIENCE, claim_and_settle(&direct, &id("k"))).await.unwrap();
    timeout(Duration::from_millis(300), pooled.read(&id("k"))).await.unwrap_err();
    timeout(Duration::from_millis(300), direct.begin_transaction()).await.unwrap_err();
}

#[tokio::test]
async fn at_max_connections_the_log_has_the_cause() {
    let server = PostgresServer::start(&["max_connections=5", "fsync=off"]);
    let mut taken = Vec::new();
    while let Ok(connection) = PgConnection::connect(&server.url()).await {
        taken.push(connection);
    }
    for is_transactional in [false, true] {
        let logs = Logs::capture();
        let store = PostgresStore::new(PgPool::connect_lazy(&server.url()).unwrap());
        let leased = layer(store.clone()).store_timeout(Duration::from_secs(3));
        let app = App::new(&if is_transactional { leased.transactional() } else { leased });
        assert_eq!(app.gist(keyed("k")).await, "503 STORE_UNAVAILABLE");
        assert!(!logs.lines_with(&["WARN", "too many clients"]).is_empty());
        store.pool().close().await;
    }
}

#[tokio::test]
async fn writes_to_locked_rows_give_up_and_are_no_sign_of_an_outage() {
    let store = postgres_store().await;
    let versions = join_all((0..6).map(async |key| insert(&store, &id(key), claim()).await)).await;
    let lock = r"BEGIN; SELECT FROM idempotency_records FOR UPDATE;
        INSERT INTO idempotency_records VALUES ('\037acme\037unseen', 0, true, now(), NULL, '')";
    let other = store.pool().begin_with(lock).await.unwrap();

    let locked = join_all((0..8).map(async |key| {
        let new_claim = claim().with_send_by(Instant::now() + PATIENCE);
        let written = match key {
            0..3 => store.replace(&id(key), versions[key], &done(None)).await,
            3 => store.replace(&id(key), versions[key], &new_claim).await,
            4..6 => store.remove(&id(key), versions[key]).await,
            _ => store.insert(&id("unseen"), &new_claim).await,
        };
        let error = written.unwrap_err();
        assert!(!error.is_outage() && error.changed_nothing(), "{error:?}");
    }));
    let rest = join_all((10..98).map(async |key| claim_and_settle(&store, &id(key)).await));
    timeout(PATIENCE, async { tokio::join!(locked, rest) }).await.unwrap();
    other.rollback().await.unwrap();
    replace(&store, &id(0), versions[0], done(None)).await;
}

#[tokio::test]
async fn transactions_give_up_on_a_locked_row_and_leave_handlers_their_own_lock_timeout() {
    let shared =
        postgres_store_at(&format!("{}&options[lock_timeout]=1h", postgres_url().await)).await;
    let stored = insert(&shared, &id("k"), done(None)).await;
    let _other = shared
        .pool()
        .begin_with("BEGIN; SELECT FROM idempotency_records FOR UPDATE")
        .await
        .unwrap();
    for store in [shared.clone(), shared.clone().transaction_pool(1)] {
        let claimed = store.claim_in_transaction(&id("k"), Some(stored), &claim()).await;
        assert!(!claimed.unwrap_err().is_outage());
        let step = store.begin_transaction().await.unwrap().unwrap();
        let ended = step.commit(&id("k"), stored, &done(None), Keep).await;
        assert!(matches!(ended, Err(TransactionError::RolledBack(error)) if !error.is_outage()));

        let claimed = store.claim_in_transaction(&id("free"), None, &claim()).await.unwrap();
        let TransactionClaim::Held(mut open) = claimed else { panic!("{claimed:?}") };
        let connection: &mut PgConnection = open.connection().downcast_mut().unwrap();
        let shown = sqlx::query_scalar::<_, String>("SHOW lock_timeout").fetch_one(connection);
        assert_eq!(shown.await.unwrap(), "1h");
        open.rollback().await.unwrap();
    }
}

#[tokio::test]
async fn a_pool_for_transactions_passes_over_dead_connections_and_closes_with_the_first() {
    let url = postgres_url().await;
    let (proxy, observer) = (Proxy::to(&url).await, postgres_store_at(&url).await);
    let pool = PgPool::connect_lazy(&format!("{}&application_name=second", proxy.url())).unwrap();
    let store = PostgresStore::new(pool).own_connections(url.parse().unwrap()).transaction_pool(1);
    let app = App::new(&layer(store.clone()).store_timeout(PATIENCE).transactional());
    for key in ["a", "b", "c"] {
        proxy.cut();
        assert_eq!(app.gist(keyed(key)).await, "201 ran");
        // Until the pool has tested the connection that came back.
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    store.pool().close().await;
    let open = "SELECT FROM pg_stat_activity WHERE application_name = 'second'";
    let closed = async || sqlx::query(open).fetch_all(observer.pool()).await.unwrap().is_empty();
    eventually("its connections closed", closed).await;
}

#[tokio::test]
async fn small_writes_pass_large_ones_that_are_stuck() {
    let store = postgres_store().await;
    let versions = join_all((0..4).map(async |key| insert(&store, &id(key), claim()).await)).await;
    let brake = "CREATE TABLE gate (); CREATE FUNCTION brake() RETURNS trigger LANGUAGE plpgsql \
        SET lock_timeout = 0 AS 'BEGIN PERFORM FROM gate; RETURN NULL; END'; \
        CREATE TRIGGER brake AFTER UPDATE ON idempotency_records FOR EACH ROW \
        WHEN (length(new.record) > 1000) EXECUTE FUNCTION brake()";
    run(&store, brake).await;
    let gate = store.pool().begin_with("BEGIN; LOCK TABLE gate").await.unwrap();
    let large = join_all(versions.iter().enumerate().map(async |(key, &claimed)| {
        let write = Write::settled(vec![0; 4 << 20].into(), version(), None);
        replace(&store, &id(key), claimed, write).await;
    }));
    let small = async {
        let waiting = "SELECT FROM pg_locks WHERE relation = 'gate'::regclass AND NOT granted";
        let stuck = async || sqlx::query(waiting).fetch_all(store.pool()).await.unwrap().len() == 2;
        eventually("two were stuck", stuck).await;
        timeout(PATIENCE, claim_and_settle(&store, &id("small"))).await.unwrap();
        gate.rollback().await.unwrap();
    };
    tokio::join!(large, small);
}

#[tokio::test]
async fn a_record_that_can_never_be_written_is_refused() {
    let store = postgres_store().await;
    run(&store, "ALTER TABLE idempotency_records ADD CHECK (length(record) < 100)").await;
    let claimed = insert(&store, &id("k"), claim()).await;
    // The zeros are never touched, and so take no memory.
    for size in [100, 1 << 30] {
        let write = Write::settled(vec![0; size].into(), version(), None);
        assert!(store.replace(&id("k"), claimed, &write).await.unwrap_err().is_refused());
    }
    replace(&store, &id("k"), claimed, done(None)).await;
}
