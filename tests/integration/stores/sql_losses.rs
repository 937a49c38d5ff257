//! The SQL stores notice that they have lost data, and take nothing else for a loss.

use std::time::Duration;

use tower_idempotency::{Store, store::Written};

use super::support::*;
use crate::{servers, support::Logs};

/// Longer than two looks. A machine that is too slow for them can only hide a false alarm.
const LOOKS: Duration = Duration::from_millis(4500);

/// Two processes use one table, to which `run` does what no store would.
async fn both_notice(stores: [impl Store; 2], run: impl AsyncFn(&'static str)) {
    let logs = Logs::capture();
    let losses = || logs.lines_with(&["ERROR", "has lost data"]).len();
    let work = async |name: &str| {
        for (n, store) in stores.iter().enumerate() {
            claim_and_settle(store, &id(format!("{name}{n}"))).await;
            insert(store, &id(format!("brief-{name}{n}")), done(AT_ONCE)).await;
        }
    };
    run("CREATE TABLE backup AS SELECT * FROM idempotency_records").await;
    work("erased").await;
    let version = stores[1].read(&id("erased0")).await.unwrap().unwrap().version();
    assert!(matches!(stores[1].remove(&id("erased0"), version).await.unwrap(), Written::Applied));
    tokio::time::sleep(LOOKS).await;
    assert_eq!((losses(), keys(&stores[0]).await), (0, vec!["erased1".to_owned()]));

    work("lost").await;
    run("DELETE FROM idempotency_records; INSERT INTO idempotency_records SELECT * FROM backup")
        .await;
    eventually("both saw the backup", async || losses() >= 2).await;
    work("later").await;
    tokio::time::sleep(LOOKS).await;
    assert_eq!(losses(), 2);
}

#[cfg(feature = "postgres")]
#[tokio::test]
async fn postgres_notices_a_restored_backup_and_not_an_erasure() {
    let url = servers::postgres_url().await;
    let stores = [servers::postgres_store_at(&url).await, servers::postgres_store_at(&url).await];
    let pool = stores[0].pool().clone();
    both_notice(stores, async |sql| _ = sqlx::raw_sql(sql).execute(&pool).await.unwrap()).await;
}

#[cfg(feature = "sqlite")]
#[tokio::test]
async fn sqlite_notices_a_restored_backup_and_not_an_erasure() {
    let path = servers::sqlite_path();
    let open = async || tower_idempotency::SqliteStore::open(&path).await.unwrap();
    let stores = [open().await, open().await];
    let options = sqlx::sqlite::SqliteConnectOptions::new().filename(&path);
    let pool = sqlx::SqlitePool::connect_with(options).await.unwrap();
    both_notice(stores, async |sql| _ = sqlx::raw_sql(sql).execute(&pool).await.unwrap()).await;
}
