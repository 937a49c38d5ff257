//! The crash run with orders, which must all finish without a person.

use std::sync::Arc;

use super::{Restart, Rig, Violation, Work, crash_run, rounds};
use crate::servers::{PostgresServer, RedisServer, sqlite_url};

async fn finish(store: &str, url: String, restart: Option<Restart>) {
    let (name, orders) = (format!("orders on {store}"), (Rig::new(url), Work::Orders));
    assert_eq!(crash_run(&name, orders, restart, [""; 2], rounds()).await, []);
}

#[tokio::test]
async fn sqlite_finishes_every_order() {
    finish("SQLite", sqlite_url().await, None).await;
}

#[tokio::test]
async fn redis_finishes_every_order() {
    let redis = RedisServer::start(&[]);
    finish("Redis", redis.url(), Some(Arc::new(move || redis.restart()))).await;
}

#[tokio::test]
async fn postgres_finishes_every_order() {
    let postgres = PostgresServer::start(&[]);
    finish("PostgreSQL", postgres.url(), Some(Arc::new(move || postgres.restart()))).await;
}

#[tokio::test]
async fn memory_stores_which_share_and_keep_nothing_are_caught() {
    let orders = (Rig::new("memory"), Work::Orders);
    let violations = crash_run("orders in memory (must fail)", orders, None, [""; 2], 1).await;
    assert!(violations.iter().any(|violation| matches!(violation, Violation::Doubled(_))));
    assert!(violations.iter().any(|violation| matches!(violation, Violation::HalfDone(_))));
}
