//! Calls that share a statement on PostgreSQL, and what one of them may do to the others.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, timeout};
use tower_idempotency::{
    PostgresStore, Store,
    store::{Version, Write, Written},
};

use super::support::*;
use crate::{
    servers::{Proxy, postgres_store, postgres_store_at, postgres_url},
    support::PATIENCE,
};

async fn run(store: &PostgresStore, sql: &'static str) {
    sqlx::raw_sql(sql).execute(store.pool()).await.unwrap();
}

#[tokio::test]
async fn writes_that_wait_together_share_a_commit() {
    let store = postgres_store().await;
    let commits = async || -> i64 {
        let sql = "SELECT count(DISTINCT xmin::text) FROM idempotency_records";
        sqlx::query_scalar(sql).fetch_one(store.pool()).await.unwrap()
    };
    let versions = join_all((0..20).map(async |key| insert(&store, &id(key), claim()).await)).await;
    assert_eq!(commits().await, 1);
    let settle = async |(key, version)| replace(&store, &id(key), version, done(None)).await;
    join_all(versions.into_iter().enumerate().map(settle)).await;
    assert_eq!(commits().await, 1);
}

#[tokio::test]
async fn a_write_that_the_database_refuses_fails_alone() {
    let store = postgres_store().await;
    run(&store, r"ALTER TABLE idempotency_records ADD CHECK (id != '\037acme\0377')").await;
    let written = join_all((0..20).map(async |key| store.insert(&id(key), &claim()).await)).await;
    for (key, written) in written.into_iter().enumerate() {
        match written {
            Err(error) => assert!(key == 7 && error.changed_nothing(), "{key}: {error:?}"),
            Ok(written) => assert!(key != 7 && matches!(written, Written::Applied)),
        }
    }
}

#[tokio::test]
async fn locked_rows_hold_up_only_their_own_writes() {
    let store = postgres_store().await;
    let version = insert(&store, &id("updated"), claim()).await;
    let mut other = store.pool().begin().await.unwrap();
    let lock = r"SELECT FROM idempotency_records FOR UPDATE;
        INSERT INTO idempotency_records VALUES ('\037acme\037inserted', 0, true, now(), NULL, '')";
    sqlx::raw_sql(lock).execute(&mut *other).await.unwrap();

    let blocked = async {
        let (updated, inserted) = (id("updated"), id("inserted"));
        tokio::join!(
            replace(&store, &updated, version, done(None)),
            insert(&store, &inserted, claim())
        )
    };
    let rest = async {
        join_all((0..20).map(async |key| claim_and_settle(&store, &id(key)).await)).await;
        other.rollback().await.unwrap();
    };
    timeout(PATIENCE, async { tokio::join!(blocked, rest) }).await.unwrap();
    assert_eq!(keys(&store).await.len(), 22);
}

#[tokio::test(flavor = "multi_thread")]
async fn replicas_that_write_the_same_ids_in_opposite_orders_apply_each_once() {
    let url = postgres_url().await;
    let replicas = [postgres_store_at(&url).await, postgres_store_at(&url).await];
    for round in 0..10 {
        let write = async |replica: usize, n: usize| {
            let key = format!("{round}-{}", if replica == 0 { n } else { 99 - n });
            match replicas[replica].insert(&id(key), &claim()).await.unwrap() {
                Written::Applied => 1,
                Written::Mismatch(Some(_)) => 0,
                other => panic!("{other:?}"),
            }
        };
        let applied = join_all((0..400).map(|n| write(n % 2, n / 2 % 100))).await;
        assert_eq!(applied.into_iter().sum::<usize>(), 100);
    }
}

#[tokio::test]
async fn large_and_small_records_come_back_whole() {
    let store = postgres_store().await;
    let sizes = [0, 1, 32 << 10, (32 << 10) + 1, 700 << 10, 700 << 10, 3 << 20];
    join_all(sizes.into_iter().zip(1..).map(async |(size, n)| {
        let bytes = bytes::Bytes::from(vec![n; size]);
        insert(&store, &id(n), Write::unsettled(bytes.clone(), Version::from_bits(n.into()))).await;
        assert!(store.read(&id(n)).await.unwrap().unwrap().bytes() == &bytes);
        let replay = store.insert(&id(n), &claim()).await.unwrap();
        assert!(matches!(replay, Written::Mismatch(Some(entry)) if entry.bytes() == &bytes));
    }))
    .await;
}

#[tokio::test]
async fn outcomes_pass_claims_that_are_stuck() {
    let store = postgres_store().await;
    let version = insert(&store, &id("begun"), claim()).await;
    let brake = "CREATE TABLE gate (); CREATE FUNCTION brake() RETURNS trigger LANGUAGE plpgsql \
        SET lock_timeout = 0 AS 'BEGIN PERFORM FROM gate; RETURN NULL; END'; \
        CREATE TRIGGER brake AFTER INSERT ON idempotency_records FOR EACH ROW EXECUTE FUNCTION brake()";
    run(&store, brake).await;
    let gate = store.pool().begin_with("BEGIN; LOCK TABLE gate").await.unwrap();

    let mut claims = tokio::task::JoinSet::new();
    let waiting = "SELECT FROM pg_locks WHERE relation = 'gate'::regclass AND NOT granted";
    for stuck in 1..=2 {
        let (new, claim) = (store.clone(), claim().with_send_by(Instant::now() + PATIENCE));
        claims.spawn(async move { insert(&new, &id(stuck), claim).await });
        let count = async || sqlx::query(waiting).fetch_all(store.pool()).await.unwrap().len();
        eventually("the claim was sent", async || count().await == stuck).await;
    }
    let late = claim().with_send_by(Instant::now() + Duration::from_millis(100));
    assert!(store.insert(&id("late"), &late).await.unwrap_err().changed_nothing());
    timeout(PATIENCE, replace(&store, &id("begun"), version, done(None))).await.unwrap();

    gate.rollback().await.unwrap();
    claims.join_all().await;
    assert_eq!(keys(&store).await, ["1", "2", "begun"]);
}

#[tokio::test]
async fn a_claim_that_gets_no_connection_is_never_sent() {
    let proxy = Proxy::to(&postgres_url().await).await;
    let store = postgres_store_at(&proxy.url()).await;
    proxy.stall();
    let claim = claim().with_send_by(Instant::now() + Duration::from_millis(100));
    assert!(store.insert(&id("unsent"), &claim).await.unwrap_err().changed_nothing());
    proxy.resume();
    claim_and_settle(&store, &id("later")).await;
    assert_eq!(keys(&store).await, ["later"]);
}

#[tokio::test]
async fn batches_use_the_index_of_a_table_that_was_empty_when_they_were_planned() {
    let store = postgres_store().await;
    for round in 0..10 {
        join_all((0..30).map(async |key| claim_and_settle(&store, &id(round * 30 + key)).await))
            .await;
    }
    let scans = "SELECT idx_scan, seq_tup_read FROM pg_stat_user_tables \
        WHERE relid = 'idempotency_records'::regclass";
    let scans =
        async || -> (i64, i64) { sqlx::query_as(scans).fetch_one(store.pool()).await.unwrap() };
    // An insert and a replace each look a row up, and then find it again as a conflict.
    eventually("the statistics arrived", async || scans().await.0 >= 600).await;
    assert_eq!(scans().await.1, 0);
}
