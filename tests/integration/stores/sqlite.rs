//! The SQLite store.

use std::{env, path::Path, time::Duration};

use futures_util::future::join_all;
use sqlx::{
    SqlitePool,
    sqlite::{SqliteConnectOptions, SqlitePoolOptions},
};
use tokio::{process::Command, time::timeout};
use tower_idempotency::{SqliteStore, Store, store::Written};

use super::support::*;
use crate::servers::sqlite_path;

/// A store, and another way into its file.
async fn open() -> (SqliteStore, SqlitePool) {
    let path = sqlite_path();
    (SqliteStore::open(&path).await.unwrap(), pool(&path).await)
}

async fn pool(path: &Path) -> SqlitePool {
    SqlitePool::connect_with(SqliteConnectOptions::new().filename(path)).await.unwrap()
}

async fn rows(pool: &SqlitePool) -> i64 {
    sqlx::query_scalar("SELECT count(*) FROM idempotency_records").fetch_one(pool).await.unwrap()
}

#[tokio::test]
async fn a_row_in_the_documented_layout_is_read() {
    let (store, pool) = open().await;
    let plant =
        "INSERT INTO idempotency_records (id, version, unsettled, written_at, expires_at, record)
        VALUES (?, -2, 0, 1700000000123, 7000000000000, ?)";
    let plant = sqlx::query(plant).bind(&b"\x1facme\x1fplanted"[..]).bind(&b"\0\xffrecord"[..]);
    plant.execute(&pool).await.unwrap();
    assert_planted(&store).await;
    assert!(include_str!("../../../docs/formats.md").contains(&store.schema_sql()));
}

#[tokio::test]
async fn an_unreadable_row_fails_alone() {
    let (store, pool) = open().await;
    let plant =
        "INSERT INTO idempotency_records (id, version, unsettled, written_at, expires_at, record)
        VALUES (?, 0, 1, -1, NULL, x''), (?, 0, 1, 0, NULL, x'')";
    let plant = sqlx::query(plant).bind(&b"\x1facme\x1fbad"[..]).bind(&b"\x1facme\x1fb\xff"[..]);
    plant.execute(&pool).await.unwrap();
    claim_and_settle(&store, &id("good")).await;
    claim_and_settle(&store, &longest_id()).await;
    assert_unreadable(&store, &id("bad")).await;
    assert_eq!(keys(&store).await, ["good"]);
    assert_eq!(store.purge().await.unwrap(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn sixteen_instances_open_a_new_file_at_once() {
    let path = sqlite_path();
    join_all((0..16).map(async |key| {
        claim_and_settle(&SqliteStore::open(&path).await.unwrap(), &id(key)).await;
    }))
    .await;
    let pool = pool(&path).await;
    let mode: String = sqlx::query_scalar("PRAGMA journal_mode").fetch_one(&pool).await.unwrap();
    assert_eq!((mode.as_str(), rows(&pool).await), ("wal", 16));
}

/// Runs itself in two child processes, which are the writers.
#[tokio::test(flavor = "multi_thread")]
async fn two_processes_with_fifty_writers_each_see_no_lock_error() {
    const FILE: &str = "IDEMPOTENCY_TEST_SQLITE_FILE";
    if let Some(path) = env::var_os(FILE) {
        let store = SqliteStore::open(path).await.unwrap();
        join_all((0..50).map(async |writer| {
            for round in 0..5 {
                claim_and_settle(&store, &id(format!("{}-{writer}-{round}", std::process::id())))
                    .await;
            }
        }))
        .await;
        return;
    }
    let path = sqlite_path();
    let children = [(); 2].map(|()| {
        let mut child = Command::new(env::current_exe().unwrap());
        child
            .arg("two_processes_with_fifty_writers_each")
            .env(FILE, &path)
            .kill_on_drop(true)
            .output()
    });
    for output in join_all(children).await.into_iter().map(Result::unwrap) {
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    }
    assert_eq!(rows(&pool(&path).await).await, 500);
}

#[tokio::test]
async fn a_locked_file_delays_claims_and_not_replays() {
    let (store, pool) = open().await;
    claim_and_settle(&store, &id("old")).await;
    let lock = pool.begin_with("BEGIN IMMEDIATE").await.unwrap();
    let new = id("new");
    let mut blocked = std::pin::pin!(claim_and_settle(&store, &new));
    timeout(Duration::from_millis(200), &mut blocked).await.unwrap_err();
    assert!(matches!(
        store.insert(&id("old"), &claim()).await.unwrap(),
        Written::Mismatch(Some(_))
    ));
    lock.rollback().await.unwrap();
    blocked.await;
}

#[tokio::test]
async fn a_full_database_says_so_and_still_replays() {
    let options = SqliteConnectOptions::new().filename(sqlite_path()).create_if_missing(true);
    let pool = SqlitePoolOptions::new().connect_lazy_with(options.pragma("max_page_count", "8"));
    let store = SqliteStore::new(pool);
    store.create_schema().await.unwrap();
    let version = insert(&store, &id("old"), done(None)).await;
    let large = tower_idempotency::store::Write::unsettled(vec![0; 1 << 20].into(), version);
    assert!(store.insert(&id("new"), &large).await.unwrap_err().is_full());
    assert_eq!(keys(&store).await, ["old"]);
}

#[tokio::test]
async fn a_file_that_is_no_database_is_refused_and_left_alone() {
    let (path, text) = (sqlite_path(), "not a database\n".repeat(100));
    std::fs::write(&path, &text).unwrap();
    let error = SqliteStore::open(&path).await.unwrap_err();
    assert!(format!("{error:?}").contains("not a database"), "{error:?}");
    assert_eq!(std::fs::read_to_string(&path).unwrap(), text);
}

#[tokio::test]
async fn expired_rows_are_purged_in_batches_and_in_the_background() {
    let (store, pool) = open().await;
    let plant = "WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < 2500)
        INSERT INTO idempotency_records (id, version, unsettled, written_at, expires_at, record)
        SELECT CAST(n AS BLOB), n, 0, 0, 1, x'' FROM s";
    sqlx::raw_sql(plant).execute(&pool).await.unwrap();
    assert_eq!(store.purge().await.unwrap(), 2500);
    insert(&store, &id("k"), done(AT_ONCE)).await;
    eventually("the row was reclaimed", async || rows(&pool).await == 0).await;
}

#[tokio::test]
async fn a_path_that_names_no_file_is_refused_with_the_cause() {
    for path in [":memory:", "", "file::memory:", "file:records?mode=memory"] {
        let error = SqliteStore::open(path).await.expect_err(path);
        assert!(format!("{error:?}").contains("names no file"), "{error:?}");
    }
}
