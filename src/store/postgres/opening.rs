//! Begins the transactions that handlers borrow, with a claim in them or without.

use std::sync::Arc;

use async_trait::async_trait;
use tokio::{
    sync::{Semaphore, oneshot},
    time::sleep_until,
};

use super::{
    DriverError, DriverStore, Transaction,
    connections::{PATIENCE, while_awaited},
    driver::sqlstate,
    row::{Attempt, lock_key, write_arguments},
    transaction::{Holds, LentTransaction},
};
use crate::store::{
    Entry, OpenTransaction, RecordId, StoreError, TransactionClaim, TransactionalStore, Version,
    Write, Written, sql::signed,
};

/// How often a claim starts over because its row changed under it.
const MAX_ATTEMPTS: usize = 16;

/// How many transactions may be beginning at once. Any number may be open.
const MAX_BEGINNING: usize = 32;

/// Keeps callers from waiting inside the application's pool.
///
/// A pool drops the connection that it is testing or opening for a waiter who gives up. Under
/// overload it would serve only waiters who are about to, and never get a connection up again. So
/// callers wait here, and the pool is asked by a few tasks that outlast them.
pub(super) struct Gate(Arc<Semaphore>);

impl Gate {
    pub(super) fn new() -> Self {
        Self(Arc::new(Semaphore::new(MAX_BEGINNING)))
    }

    /// Nothing that `opening` does can have committed when it fails, or when its output is dropped.
    async fn pass<T: Send + 'static>(
        &self,
        opening: impl Future<Output = Result<T, StoreError>> + Send + 'static,
    ) -> Result<T, StoreError> {
        let permit = self.0.clone().acquire_owned().await.map_err(StoreError::not_sent)?;
        let (caller, opened) = oneshot::channel();
        tokio::spawn(async move {
            let result = while_awaited(PATIENCE, || !caller.is_closed(), opening).await;
            drop(permit);
            result.map(|result| drop(caller.send(result)))
        });
        opened.await.map_err(|_| StoreError::not_sent("its task was stopped"))?
    }
}

#[async_trait]
impl TransactionalStore for DriverStore {
    async fn claim_in_transaction(
        &self,
        id: &RecordId,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<TransactionClaim, StoreError> {
        self.will_write(id);
        let claiming =
            self.0.claim_gate.pass(self.clone().claim(id.clone(), expected, write.clone()));
        let Some(send_by) = write.send_by() else { return claiming.await };
        tokio::select! {
            biased;
            claimed = claiming => claimed,
            () = sleep_until(send_by) => Err(StoreError::not_sent("no transaction began in time")),
        }
    }
}

impl DriverStore {
    pub(super) async fn begin_step(&self) -> Result<Box<dyn OpenTransaction>, StoreError> {
        let store = self.clone();
        let opening = async move {
            let transaction = store.begin().await?;
            LentTransaction::lend(store, transaction, Holds::Nothing).await
        };
        self.0.step_gate.pass(opening).await
    }

    async fn begin(&self) -> Result<Box<dyn Transaction>, StoreError> {
        self.0.driver.begin().await.map_err(|error| StoreError::not_sent(error.cause))
    }

    async fn claim(
        self,
        id: RecordId,
        expected: Option<Version>,
        write: Write,
    ) -> Result<TransactionClaim, StoreError> {
        let statements = self.0.statements.clone();
        let further = [lock_key(&id)].into_iter().chain(expected.map(signed));
        let arguments = write_arguments(&id, &write, further);
        // Taking over locks the row even when it fails, which a replay must not do.
        let (mut sql, take_over) = match expected {
            Some(_) => (&statements.claim_version, &statements.claim_version),
            None => (&statements.claim_new, &statements.claim_expired),
        };
        for _ in 0..MAX_ATTEMPTS {
            let mut transaction = self.begin().await?;
            let attempt = match transaction.query(sql, &arguments).await {
                Ok(rows) => Attempt::decode(rows).map(Some),
                Err(error) if error.is(sqlstate::SERIALIZATION_FAILURE) => Ok(None),
                Err(error) if error.spares_connection() => Err(error.into_store_error()),
                Err(error) => return Err(error.into_store_error()),
            };
            if let Ok(Some(Attempt { is_applied: true, .. })) = attempt {
                let lent = LentTransaction::lend(self, transaction, Holds::Claim).await;
                return lent.map(TransactionClaim::Held);
            }
            // Awaited, so that the caller's next claim does not meet this one's lock.
            transaction.rollback().await.map_err(DriverError::into_store_error)?;
            let Some(Attempt { found, is_locked, .. }) = attempt? else { continue };
            let found = found.entry();
            let differs = found.as_ref().map(Entry::version) != expected;
            if differs && (found.is_some() || !is_locked) {
                return Ok(TransactionClaim::Lost(Written::Mismatch(found)));
            } else if is_locked {
                return Ok(TransactionClaim::Lost(Written::Locked));
            }
            // The row in the way has expired, or was committed after the statement began.
            sql = take_over;
        }
        Err(StoreError::not_sent("the record kept changing while it was being claimed"))
    }
}
