//! The PostgreSQL store.

use std::time::Duration;

use futures_util::future::join_all;
use sqlx::{PgPool, postgres::PgPoolOptions};
use tower_idempotency::{PostgresStore, Store, store::Written};

use super::support::*;
use crate::servers::{PostgresServer, Proxy, postgres_store, postgres_store_at, postgres_url};

async fn run(store: &PostgresStore, sql: &'static str) {
    sqlx::raw_sql(sql).execute(store.pool()).await.unwrap();
}

async fn count(store: &PostgresStore, sql: &'static str) -> i64 {
    sqlx::query_scalar(sql).fetch_one(store.pool()).await.unwrap()
}

async fn serializable_url() -> String {
    format!("{}&options[default_transaction_isolation]=serializable", postgres_url().await)
}

#[tokio::test]
async fn a_row_in_the_documented_layout_is_read() {
    let store = PostgresStore::new(PgPool::connect(&postgres_url().await).await.unwrap());
    sqlx::raw_sql(sqlx::AssertSqlSafe(store.schema_sql())).execute(store.pool()).await.unwrap();
    let plant = r"INSERT INTO idempotency_records (id, version, unsettled, written_at, expires_at, record)
        VALUES ('\037acme\037planted', -2, false, to_timestamp(1700000000.123), to_timestamp(7e9),
            '\000\377record')";
    run(&store, plant).await;
    assert_planted(&store).await;
    assert!(include_str!("../../../docs/formats.md").contains(&store.schema_sql()));
}

#[tokio::test]
async fn an_unreadable_row_fails_alone() {
    let store = postgres_store().await;
    let plant = r"INSERT INTO idempotency_records VALUES
        ('\037acme\037bad', 0, true, '-infinity', NULL, ''), ('\037acme\037b\377', 0, true, now(), NULL, '')";
    run(&store, plant).await;
    claim_and_settle(&store, &id("good")).await;
    assert_unreadable(&store, &id("bad")).await;
    assert_eq!(keys(&store).await, ["good"]);
    assert_eq!(store.purge().await.unwrap(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn sixteen_instances_create_the_schema_at_once() {
    let url = serializable_url().await;
    let pools = join_all((0..16).map(|_| PgPool::connect(&url))).await;
    join_all(pools.into_iter().enumerate().map(async |(key, pool)| {
        let store = PostgresStore::new(pool.unwrap());
        store.create_schema().await.unwrap();
        claim_and_settle(&store, &id(key)).await;
    }))
    .await;
}

#[tokio::test]
async fn a_new_instance_does_not_wait_for_open_transactions() {
    let url = format!("{}&options[lock_timeout]=20s", postgres_url().await);
    let store = postgres_store_at(&url).await;
    let mut writer = store.pool().begin().await.unwrap();
    sqlx::raw_sql("DELETE FROM idempotency_records").execute(&mut *writer).await.unwrap();
    store.create_schema().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn two_hundred_keys_share_a_pool_of_two_under_serializable() {
    let pool = PgPoolOptions::new().max_connections(2).connect(&serializable_url().await).await;
    let store = PostgresStore::new(pool.unwrap());
    store.create_schema().await.unwrap();
    join_all((0..200).map(async |key| {
        let version = insert(&store, &id(key), claim()).await;
        run(&store, "SELECT 'the handler'").await;
        replace(&store, &id(key), version, done(None)).await;
    }))
    .await;
    assert_eq!(
        count(&store, "SELECT count(*) FROM idempotency_records WHERE NOT unsettled").await,
        200
    );
}

#[tokio::test]
async fn a_replay_neither_writes_nor_locks_its_row() {
    let store = postgres_store().await;
    insert(&store, &id("k"), done(None)).await;
    let stamps = "SELECT xmin::text::bigint + xmax::text::bigint FROM idempotency_records";
    let before = count(&store, stamps).await;
    assert!(matches!(store.insert(&id("k"), &claim()).await.unwrap(), Written::Mismatch(Some(_))));
    assert_eq!(count(&store, stamps).await, before);
}

#[tokio::test]
async fn table_names_and_ids_stay_text() {
    let store = postgres_store().await;
    run(&store, r#"CREATE SCHEMA "Odd ""schema""""#).await;
    let longest = "é".repeat(26) + "x";
    for name in
        [r#"x"; DROP TABLE idempotency_records; --"#, r"it's \ $1", r#"Odd "schema".T"#, &longest]
    {
        let other = store.clone().table(name);
        other.create_schema().await.unwrap();
        for id in [id(r"'); DELETE FROM x; -- \x00 $2"), longest_id()] {
            claim_and_settle(&other, &id).await;
            assert!(store.read(&id).await.unwrap().is_none());
        }
    }
    assert_eq!(count(&store, "SELECT count(*) FROM pg_indexes WHERE tablename LIKE 'é%'").await, 5);
}

#[tokio::test]
async fn a_table_name_that_would_be_misread_is_refused() {
    let pool = PgPool::connect_lazy(&postgres_url().await).unwrap();
    for name in ["", ".t", "s.", "a.b.c", "a\0b", &"t".repeat(54), &("s".repeat(64) + ".t")] {
        let set = std::panic::AssertUnwindSafe(|| PostgresStore::new(pool.clone()).table(name));
        assert!(std::panic::catch_unwind(set).is_err(), "{name:?}");
    }
}

#[tokio::test]
async fn replicas_purge_in_batches_at_once_and_in_the_background() {
    let store = postgres_store().await;
    let plant = "INSERT INTO idempotency_records
        SELECT int4send(n), n, false, now(), now(), '' FROM generate_series(1, 4500) AS n";
    run(&store, plant).await;
    let purged = join_all((0..3).map(|_| store.purge())).await;
    assert_eq!(purged.into_iter().map(Result::unwrap).sum::<u64>(), 4500);

    insert(&store, &id("k"), done(AT_ONCE)).await;
    let rows = "SELECT count(*) FROM idempotency_records";
    eventually("the row was reclaimed", async || count(&store, rows).await == 0).await;
}

#[tokio::test]
async fn a_write_whose_reply_was_lost_shows_its_version() {
    let proxy = Proxy::to(&postgres_url().await).await;
    let (store, write) = (postgres_store_at(&proxy.url()).await, claim());
    proxy.drop_reply_to("lost-key");
    assert!(!store.insert(&id("lost-key"), &write).await.unwrap_err().is_full());
    let again = store.insert(&id("lost-key"), &write).await.unwrap();
    assert!(matches!(again, Written::Mismatch(Some(entry)) if entry.version() == write.version()));
}

#[tokio::test]
async fn a_claim_survives_a_crash_and_the_store_recovers() {
    let server = PostgresServer::start(&[]);
    postgres_store_at(&server.url()).await;
    let pool = PgPoolOptions::new().acquire_timeout(Duration::from_secs(3));
    let store = PostgresStore::new(pool.connect_lazy(&server.url()).unwrap());
    let version = insert(&store, &id("k"), claim()).await;
    server.kill();
    assert!(store.read(&id("k")).await.is_err());
    server.restart();
    eventually("the store recovered", async || store.read(&id("k")).await.is_ok()).await;
    replace(&store, &id("k"), version, done(None)).await;
}

#[tokio::test]
async fn a_purge_of_a_partitioned_table_removes_only_what_has_expired() {
    let store = PostgresStore::new(PgPool::connect(&postgres_url().await).await.unwrap());
    let mut schema = store.schema_sql().replacen("\n);", "\n) PARTITION BY HASH (id);", 1);
    for part in 0..4 {
        schema += &format!(
            "CREATE TABLE part_{part} PARTITION OF idempotency_records \
             FOR VALUES WITH (MODULUS 4, REMAINDER {part});"
        );
    }
    sqlx::raw_sql(sqlx::AssertSqlSafe(schema)).execute(store.pool()).await.unwrap();
    for key in 0..40 {
        insert(&store, &id(format!("brief{key}")), done(AT_ONCE)).await;
        claim_and_settle(&store, &id(key)).await;
    }
    let brief = "SELECT count(*) FROM idempotency_records WHERE expires_at IS NOT NULL";
    let purged = async || store.purge().await.is_ok() && count(&store, brief).await == 0;
    eventually("the expired rows were purged", purged).await;
    assert_eq!(keys(&store).await.len(), 40);
}
