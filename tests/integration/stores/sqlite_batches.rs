//! Writes that share a transaction on SQLite, and the connections that they use.

use std::time::Duration;

use futures_util::future::join_all;
use sqlx::sqlite::{SqliteConnectOptions, SqlitePoolOptions};
use tokio::time::{Instant, timeout};
use tower_idempotency::{
    SqliteStore, Store,
    store::{Version, Write, Written},
};

use super::support::*;
use crate::{
    servers::{sqlite_path, sqlite_store},
    support::PATIENCE,
};

async fn on_a_pool_of_one(options: SqliteConnectOptions) -> SqliteStore {
    let store =
        SqliteStore::new(SqlitePoolOptions::new().max_connections(1).connect_lazy_with(options));
    store.create_schema().await.unwrap();
    store
}

fn new_file() -> SqliteConnectOptions {
    SqliteConnectOptions::new().filename(sqlite_path()).create_if_missing(true)
}

#[tokio::test]
async fn every_commit_is_synced_in_full() {
    let store = sqlite_store().await;
    for (pragma, expected) in [("PRAGMA fullfsync", 1), ("PRAGMA synchronous", 2)] {
        let value: i64 = sqlx::query_scalar(pragma).fetch_one(store.pool()).await.unwrap();
        assert_eq!(value, expected, "{pragma}");
    }
}

#[tokio::test]
async fn writes_that_wait_together_share_a_commit() {
    let store = sqlite_store().await;
    let versions = join_all((0..50).map(async |key| insert(&store, &id(key), claim()).await)).await;
    let checkpoint = async |sql| -> (i64, i64, i64) {
        sqlx::query_as(sql).fetch_one(store.pool()).await.unwrap()
    };
    checkpoint("PRAGMA wal_checkpoint(TRUNCATE)").await;
    let settle = async |(key, version)| replace(&store, &id(key), version, done(None)).await;
    join_all(versions.into_iter().enumerate().map(settle)).await;
    // Each commit adds at least one page to the log.
    let (_, pages, _) = checkpoint("PRAGMA wal_checkpoint").await;
    assert!((1..10).contains(&pages), "{pages}");
}

#[tokio::test]
async fn each_write_of_a_batch_has_its_own_condition_and_keeps_every_bit() {
    let store = sqlite_store().await;
    let bytes: Vec<u8> = (0..=255).collect();
    let [one, top] = [1, 1 << 63].map(Version::from_bits);
    let write = |version| Write::settled(bytes.clone().into(), version, None);
    for key in ["matches", "differs", "twice"] {
        insert(&store, &id(key), write(top)).await;
    }
    let puts =
        [("matches", top), ("differs", one), ("absent", top), ("twice", top), ("twice", top)];
    let replace = async |bits: u64, key: &str, expected| {
        let write = write(Version::from_bits(!bits));
        match store.replace(&id(key), expected, &write).await.unwrap() {
            Written::Applied => Ok(()),
            Written::Mismatch(entry) => Err(entry.map(|entry| entry.version().to_bits())),
            other => panic!("{other:?}"),
        }
    };
    let written =
        join_all((0..).zip(puts).map(|(bits, (key, expected))| replace(bits, key, expected))).await;
    assert_eq!(written, [Ok(()), Err(Some(1 << 63)), Err(None), Ok(()), Err(Some(!3))]);
    let entry = store.read(&id("matches")).await.unwrap().unwrap();
    assert_eq!((entry.version().to_bits(), &entry.bytes()[..]), (u64::MAX, &bytes[..]));
    assert_eq!(keys(&store).await, ["differs", "matches", "twice"]);
}

#[tokio::test]
async fn a_write_that_rolls_its_batch_back_fails_alone() {
    let store = sqlite_store().await;
    let trigger = "CREATE TRIGGER refuse BEFORE INSERT ON idempotency_records \
        WHEN new.id = x'1f61636d651f37' BEGIN SELECT RAISE(ROLLBACK, 'not this one'); END";
    sqlx::raw_sql(trigger).execute(store.pool()).await.unwrap();
    let written = join_all((0..20).map(async |key| store.insert(&id(key), &claim()).await)).await;
    for (key, written) in written.iter().enumerate() {
        assert_eq!(matches!(written, Ok(Written::Applied)), key != 7, "{key}: {written:?}");
    }
    assert_eq!(keys(&store).await.len(), 19);
}

#[tokio::test]
async fn behind_a_lock_outcomes_go_first_and_a_late_claim_is_never_sent() {
    let store = sqlite_store().await;
    let version = insert(&store, &id("begun"), claim()).await;
    let released = insert(&store, &id("released"), done(None)).await;
    let log = "CREATE TABLE log (id); CREATE TRIGGER log AFTER UPDATE ON idempotency_records \
        BEGIN INSERT INTO log VALUES (substr(new.id, 7)); END";
    sqlx::raw_sql(log).execute(store.pool()).await.unwrap();
    let lock = store.pool().begin_with("BEGIN IMMEDIATE").await.unwrap();

    let new_claim = |patience| claim().with_send_by(Instant::now() + patience);
    tokio::join!(
        async { replace(&store, &id("released"), released, new_claim(PATIENCE)).await },
        async { replace(&store, &id("begun"), version, done(None)).await },
        async {
            let late = store.insert(&id("late"), &new_claim(Duration::from_millis(200))).await;
            assert!(late.unwrap_err().changed_nothing());
            lock.rollback().await.unwrap();
        },
    );
    let order = sqlx::query_scalar::<_, String>("SELECT CAST(id AS TEXT) FROM log ORDER BY rowid");
    assert_eq!(order.fetch_all(store.pool()).await.unwrap(), ["begun", "released"]);
    assert_eq!(keys(&store).await, ["begun", "released"]);
}

#[tokio::test]
async fn calls_go_on_while_the_application_has_the_whole_pool() {
    let store = on_a_pool_of_one(new_file()).await;
    let _taken = store.pool().acquire().await.unwrap();
    claim_and_settle(&store, &id("k")).await;
    assert_eq!(keys(&store).await, ["k"]);
}

#[tokio::test]
async fn a_database_in_memory_waits_for_its_only_connection() {
    let store = on_a_pool_of_one(SqliteConnectOptions::new().filename(":memory:")).await;
    let (taken, id) = (store.pool().acquire().await.unwrap(), id("k"));
    let mut waiting = std::pin::pin!(claim_and_settle(&store, &id));
    timeout(Duration::from_millis(300), &mut waiting).await.unwrap_err();
    drop(taken);
    waiting.await;
}

#[tokio::test]
async fn a_small_write_does_not_wait_for_every_large_one() {
    let store = sqlite_store().await;
    let keys = ["a", "b", "c", "d", "e", "f", "small"];
    let versions = join_all(keys.map(async |key| insert(&store, &id(key), claim()).await)).await;
    let order = std::sync::Mutex::new(Vec::new());
    join_all(keys.into_iter().zip(versions).map(async |(key, claimed)| {
        let size = if key == "small" { 10 } else { 2 << 20 };
        replace(&store, &id(key), claimed, Write::settled(vec![0; size].into(), version(), None))
            .await;
        order.lock().unwrap().push(key);
    }))
    .await;
    let order = order.into_inner().unwrap();
    assert!(order[..2].contains(&"small"), "{order:?}");
}

#[tokio::test]
async fn a_record_that_can_never_be_written_is_refused() {
    let store = sqlite_store().await;
    let trigger = "CREATE TRIGGER refuse BEFORE INSERT ON idempotency_records \
        WHEN length(new.record) = 100 BEGIN SELECT RAISE(ABORT, 'not this one'); END";
    sqlx::raw_sql(trigger).execute(store.pool()).await.unwrap();
    for size in [100, 1 << 30] {
        let write = Write::settled(vec![0; size].into(), version(), None);
        assert!(store.insert(&id("k"), &write).await.unwrap_err().is_refused());
    }
}
