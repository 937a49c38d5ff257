//! Adapters with one fault each, which the suite for transactions must find.

use std::any::Any;

use tower_idempotency::{
    async_trait,
    store::{
        conformance::check_transactions,
        postgres::{Argument, Connection, Driver, DriverError, Transaction},
    },
};

use super::{
    adapters::{Adapter, Diesel, SeaOrm},
    store_on, url,
};

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    CommitsOnRollback,
    HidesRefusedCommits,
    LosesSqlstates,
    DoesNotNest,
    CommitsUnfinishedLevels,
}

struct Broken<T>(T, Fault);

#[async_trait]
impl<D: Driver> Driver for Broken<D> {
    async fn connect(&self) -> Result<Box<dyn Connection>, DriverError> {
        self.0.connect().await
    }

    async fn begin(&self) -> Result<Box<dyn Transaction>, DriverError> {
        Ok(Box::new(Broken(self.0.begin().await?, self.1)))
    }

    fn is_closed(&self) -> bool {
        self.0.is_closed()
    }
}

#[async_trait]
impl Connection for Broken<Box<dyn Transaction>> {
    async fn query(
        &mut self,
        sql: &str,
        with: &[Argument<'_>],
    ) -> Result<Vec<Vec<u8>>, DriverError> {
        self.0.query(sql, with).await
    }

    async fn run(&mut self, script: &str) -> Result<(), DriverError> {
        match self.0.run(script).await {
            Err(error) if self.1 == Fault::LosesSqlstates => Err(DriverError::new(error, None)),
            ran => ran,
        }
    }
}

#[async_trait]
impl Transaction for Broken<Box<dyn Transaction>> {
    fn lend(&mut self) -> &mut (dyn Any + Send) {
        self.0.lend()
    }

    async fn nest(&mut self) -> Result<&'static [&'static str], DriverError> {
        if self.1 == Fault::DoesNotNest { Ok(&[]) } else { self.0.nest().await }
    }

    async fn commit(mut self: Box<Self>) -> Result<(), DriverError> {
        match self.1 {
            Fault::HidesRefusedCommits => self.0.commit().await.or(Ok(())),
            Fault::CommitsUnfinishedLevels => self.0.run("COMMIT").await,
            _ => self.0.commit().await,
        }
    }

    async fn rollback(self: Box<Self>) -> Result<(), DriverError> {
        match self.1 {
            Fault::CommitsOnRollback => self.0.commit().await,
            _ => self.0.rollback().await,
        }
    }
}

async fn check(adapter: impl Adapter, fault: Fault) {
    let store = store_on(Broken(adapter.pool(&url().await, 4).await, fault)).await;
    check_transactions(store, adapter).await;
}

#[tokio::test]
#[should_panic(expected = "a claim applies only at the expected version")]
async fn a_rollback_that_commits_is_caught() {
    check(Diesel::<false>, Fault::CommitsOnRollback).await;
}

#[tokio::test]
#[should_panic(expected = "a commit against a deferred constraint gave Ok")]
async fn a_hidden_refusal_is_caught() {
    check(Diesel::<false>, Fault::HidesRefusedCommits).await;
}

#[tokio::test]
#[should_panic(expected = "a commit at an earlier version gave Err(InDoubt")]
async fn lost_error_codes_are_caught() {
    check(Diesel::<false>, Fault::LosesSqlstates).await;
}

#[tokio::test]
#[should_panic(expected = "a nested transaction that cannot begin commits nothing")]
async fn a_driver_that_rolls_back_a_level_too_many_is_caught() {
    check(SeaOrm, Fault::DoesNotNest).await;
}

#[tokio::test]
#[should_panic(expected = "a dropped nested transaction is not committed in part")]
async fn a_driver_that_leaves_a_dropped_level_open_is_caught() {
    check(Diesel::<false>, Fault::CommitsUnfinishedLevels).await;
}
