//! The crash run in transactional mode on each adapter, alone and beside another driver.

use std::sync::Arc;

use super::{Rig, Work, crash_run, rounds};
use crate::servers::PostgresServer;

const SQLX: &str = "--driver sqlx";
const DEADPOOL: &str = "--driver deadpool";
const DIESEL: &str = "--driver diesel";
const SEA_ORM: &str = "--driver sea-orm";

async fn keep_the_promise(drivers: [&'static str; 2]) {
    let postgres = PostgresServer::start(&[]);
    let (name, rig) = (drivers.join(" beside "), Rig::transactional(postgres.url()));
    let restart = Arc::new(move || postgres.restart());
    let charges = (rig, Work::TransactionalCharges);
    assert_eq!(crash_run(&name, charges, Some(restart), drivers, rounds()).await, []);
}

#[tokio::test]
#[ignore = "slow: .ci/extended runs it"]
async fn deadpool_keeps_the_promise() {
    keep_the_promise([DEADPOOL; 2]).await;
}

#[tokio::test]
#[ignore = "slow: .ci/extended runs it"]
async fn diesel_keeps_the_promise() {
    keep_the_promise([DIESEL; 2]).await;
}

#[tokio::test]
#[ignore = "slow: .ci/extended runs it"]
async fn sea_orm_keeps_the_promise() {
    keep_the_promise([SEA_ORM; 2]).await;
}

#[tokio::test]
#[ignore = "slow: .ci/extended runs it"]
async fn deadpool_beside_sqlx_keeps_the_promise() {
    keep_the_promise([DEADPOOL, SQLX]).await;
}

#[tokio::test]
#[ignore = "slow: .ci/extended runs it"]
async fn diesel_beside_sea_orm_keeps_the_promise() {
    keep_the_promise([DIESEL, SEA_ORM]).await;
}
