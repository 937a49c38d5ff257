//! A record that commits together with its handler's writes.

use std::{any::Any, time::Duration};

use async_trait::async_trait;
use sqlx::{ConnectOptions, Connection, PgConnection, PgPool, Postgres, Transaction};
use tokio::{task::JoinHandle, time::timeout};

use super::{
    PostgresStore,
    claims::{Attempt, lock_key},
    pool::{failure, is_serialization_failure, rejection},
};
use crate::store::{
    Entry, HandlerWrites, OpenTransaction, RecordId, StoreError, TransactionClaim,
    TransactionError, TransactionalStore, Version, Write, Written,
    reclaimer::Reclaim,
    sql::{Argument, bind, write_arguments},
};

const SAVEPOINT: &str = "SAVEPOINT idempotency_claim";
const ROLL_BACK_HANDLER: &str = "ROLLBACK TO SAVEPOINT idempotency_claim";

/// How often a claim starts over because its row changed under it.
const MAX_ATTEMPTS: usize = 16;

/// How long a rollback may wait behind a statement that its handler left running.
const ROLLBACK_GRACE: Duration = Duration::from_millis(500);
const TERMINATE_TIMEOUT: Duration = Duration::from_secs(3);

#[async_trait]
impl TransactionalStore for PostgresStore {
    async fn claim_in_transaction(
        &self,
        id: &RecordId,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<TransactionClaim, StoreError> {
        self.table.keep_reclaiming();
        let arguments = write_arguments(id, write, &[lock_key(id), expected.into()]);
        let mut takes_over = expected.is_some();
        for _ in 0..MAX_ATTEMPTS {
            // Taking over locks the row even when it fails, which a replay must not do.
            let claim = match takes_over {
                true => bind(&self.claims.take_over, &arguments),
                false => bind(&self.claims.insert_new, &arguments[..arguments.len() - 1]),
            };
            // Wherever this future is dropped, sqlx queues a rollback on the connection.
            let mut transaction = self.pool().begin().await.map_err(failure)?;
            let attempt = match claim.fetch_all(&mut *transaction).await {
                Err(error) if is_serialization_failure(&error) => None,
                rows => Some(Attempt::decode(&rows.map_err(failure)?)?),
            };
            if let Some(Attempt { applied: Some(number), .. }) = attempt {
                sqlx::raw_sql(SAVEPOINT).execute(&mut *transaction).await.map_err(failure)?;
                return Ok(TransactionClaim::Held(Box::new(RecordTransaction {
                    transaction: Some(transaction),
                    number,
                    store: self.clone(),
                })));
            }
            // Awaited, so that the caller's next claim does not meet this one's lock.
            transaction.rollback().await.map_err(failure)?;
            let Some(Attempt { found, locked, .. }) = attempt else { continue };
            let differs = found.as_ref().map(Entry::version) != expected;
            if differs && (found.is_some() || !locked) {
                return Ok(TransactionClaim::Lost(Written::Mismatch(found)));
            } else if locked {
                return Ok(TransactionClaim::Lost(Written::Locked));
            }
            // The row in the way has expired, or was committed after the statement began.
            takes_over = true;
        }
        Err(StoreError::unavailable("the record kept changing while it was being claimed"))
    }
}

/// An open transaction that holds a claim. Dropping it rolls it back in the background.
struct RecordTransaction {
    /// Taken only as the transaction ends.
    transaction: Option<Transaction<'static, Postgres>>,
    /// What `txid_current()` gave.
    number: i64,
    store: PostgresStore,
}

#[async_trait]
impl OpenTransaction for RecordTransaction {
    fn connection(&mut self) -> &mut (dyn Any + Send) {
        &mut **self.transaction.as_mut().expect("ending the transaction consumes it")
    }

    async fn commit(
        mut self: Box<Self>,
        id: &RecordId,
        claim: Version,
        write: &Write,
        writes: HandlerWrites,
    ) -> Result<(), TransactionError> {
        // This also proves that the transaction is not aborted, where COMMIT would quietly roll back.
        if let Err(error) = self.settle(id, claim, write, writes).await {
            return Err(self.rollback().await.map_or(TransactionError::Escaped, |()| error));
        }
        let transaction = self.transaction.take().expect("ending the transaction consumes it");
        transaction.commit().await.map_err(|error| match rejection(&error) {
            Some(code) if !leaves_commit_in_doubt(code) => {
                TransactionError::RolledBack(failure(error))
            }
            _ => TransactionError::InDoubt(StoreError::unavailable(error)),
        })
    }

    async fn rollback(mut self: Box<Self>) -> Result<(), TransactionError> {
        let Some(task) = self.start_rollback() else { return Ok(()) };
        task.await.unwrap_or(Ok(()))
    }
}

impl RecordTransaction {
    async fn settle(
        &mut self,
        id: &RecordId,
        claim: Version,
        write: &Write,
        writes: HandlerWrites,
    ) -> Result<(), TransactionError> {
        let Self { transaction, number, store } = self;
        let connection: &mut PgConnection =
            transaction.as_mut().ok_or(TransactionError::Escaped)?;
        if writes == HandlerWrites::Undo {
            let undone = sqlx::raw_sql(ROLL_BACK_HANDLER).execute(&mut *connection).await;
            undone.map_err(|error| match lacks_savepoint(&error) {
                true => TransactionError::Escaped,
                false => TransactionError::RolledBack(failure(error)),
            })?;
        }
        let claim = Argument::from(claim);
        let arguments = write_arguments(id, write, &[Argument::Integer(Some(*number)), claim]);
        let settled = bind(&store.claims.settle, &arguments).execute(&mut *connection).await;
        if settled.map_err(|error| TransactionError::RolledBack(failure(error)))?.rows_affected()
            == 1
        {
            return Ok(());
        }
        // If the handler committed, its writes stand, and so does the claim, which can be settled.
        let arguments = write_arguments(id, write, &[claim]);
        match bind(&store.table.statements.replace, &arguments).execute(connection).await {
            Ok(replaced) if replaced.rows_affected() == 1 => Ok(()),
            _ => Err(TransactionError::Escaped),
        }
    }

    /// In a task of its own, so that it finishes whoever stops waiting for it.
    fn start_rollback(&mut self) -> Option<JoinHandle<Result<(), TransactionError>>> {
        let mut transaction = self.transaction.take()?;
        let (pool, number) = (self.store.pool().clone(), self.number);
        Some(tokio::runtime::Handle::try_current().ok()?.spawn(async move {
            let mut has_escaped = false;
            let rolled_back = timeout(ROLLBACK_GRACE, async {
                let undone = sqlx::raw_sql(ROLL_BACK_HANDLER).execute(&mut *transaction).await;
                has_escaped = undone.is_err_and(|error| lacks_savepoint(&error));
                transaction.rollback().await
            });
            if !matches!(rolled_back.await, Ok(Ok(()))) {
                let terminated = timeout(TERMINATE_TIMEOUT, terminate(&pool, number)).await;
                if let Err(error) = terminated.map_err(StoreError::unavailable).flatten() {
                    error
                        .warn("an abandoned transaction may hold its key until its statement ends");
                }
            }
            if has_escaped { Err(TransactionError::Escaped) } else { Ok(()) }
        }))
    }
}

impl Drop for RecordTransaction {
    fn drop(&mut self) {
        self.start_rollback();
    }
}

/// Ends the session that still runs a transaction, if one does: closing its socket would not stop
/// its statement. The connection is a new one, because the pool may have none to spare.
async fn terminate(pool: &PgPool, number: i64) -> Result<(), StoreError> {
    let mut connection = pool.connect_options().connect().await.map_err(failure)?;
    sqlx::query(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
         WHERE backend_xid::text = ($1 & 4294967295)::text",
    )
    .bind(number)
    .execute(&mut connection)
    .await
    .map_err(failure)?;
    connection.close().await.map_err(failure)
}

/// Whether there is no transaction, or another one than the claim's.
fn lacks_savepoint(error: &sqlx::Error) -> bool {
    matches!(rejection(error), Some("25P01" | "3B001"))
}

/// Whether an error in reply to COMMIT may come from a pooler that lost the server, or from a fault
/// after the commit: a connection, operator, system or internal error, or "completion unknown".
fn leaves_commit_in_doubt(code: &str) -> bool {
    ["08", "57", "58", "XX", "40003"].iter().any(|class| code.starts_with(class))
}
