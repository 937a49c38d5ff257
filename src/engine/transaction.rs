//! Runs an attempt inside the PostgreSQL transaction that holds its record.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    panic::AssertUnwindSafe,
    sync::Arc,
};

use futures_util::FutureExt;
use sqlx::PgConnection;
use tokio::sync::{Mutex, OwnedMappedMutexGuard, OwnedMutexGuard};

use super::{
    Attempt, Delivery, Engine, Finished, Outcome, Work, answers, claim::Claim,
    execution::Execution, register::Sight, telemetry, timing::within,
};
use crate::{
    decision::SOON,
    rejection::{Code, Rejection},
    store::{
        PostgresStore, StoreError, Write, Written,
        postgres::transaction::{CommitError, RecordTransaction, TransactionClaim},
    },
};

/// The transaction while the handler may borrow it; `None` once the attempt is over.
pub(super) type Lent = Arc<Mutex<Option<RecordTransaction>>>;

/// The transaction that holds the attempt's record, in transactional mode.
///
/// What the handler writes through it commits together with the record, or not at all. **Effects
/// outside this database are not covered**: after a crash they would run again.
///
/// It dereferences to the connection. Do not commit or roll it back; the response decides. With axum
/// it is an extractor, and elsewhere it comes from [`Attempt::transaction`].
///
/// ```
/// use tower_idempotency::Transaction;
///
/// async fn pay(mut transaction: Transaction) -> Result<(), sqlx::Error> {
///     sqlx::query("INSERT INTO payments (amount) VALUES (100)").execute(&mut *transaction).await?;
///     Ok(())
/// }
/// ```
pub struct Transaction(OwnedMappedMutexGuard<Option<RecordTransaction>, PgConnection>);

impl Deref for Transaction {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        &self.0
    }
}

impl DerefMut for Transaction {
    fn deref_mut(&mut self) -> &mut PgConnection {
        &mut self.0
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").finish_non_exhaustive()
    }
}

/// Why [`Attempt::transaction`] has none to lend. The message names the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("there is no transaction to lend, because {0}")]
pub struct TransactionUnavailable(&'static str);

impl Attempt {
    /// Borrows the transaction that holds this attempt's record. Drop it before the handler returns.
    ///
    /// # Errors
    ///
    /// Outside transactional mode, while it is already borrowed, and after the attempt.
    pub fn transaction(&self) -> Result<Transaction, TransactionUnavailable> {
        let lent = self.0.transaction.clone();
        let lent = lent.ok_or(TransactionUnavailable("the key was claimed in lease mode"))?;
        let guard = lent.try_lock_owned().map_err(|_| TransactionUnavailable("it is borrowed"))?;
        OwnedMutexGuard::try_map(guard, |lent| lent.as_mut().map(RecordTransaction::connection))
            .map(Transaction)
            .map_err(|_| TransactionUnavailable("the attempt is over"))
    }
}

impl Engine {
    /// An engine whose jobs share their record's transaction. See [`Transaction`].
    pub fn transactional(store: PostgresStore) -> Self {
        Self::new(store.clone()).share_transactions(store)
    }

    /// `store` must be the engine's own.
    pub(crate) fn share_transactions(self, store: PostgresStore) -> Self {
        self.configure(|settings| settings.transactional = Some(store))
    }
}

impl<W: Work> Execution<W> {
    pub(super) async fn in_transaction(self, store: PostgresStore, work: W) {
        let Self { mut claim, mut caller, decision, span, permit } = self;
        let (expected, write) = claim.opening();
        let claiming = store.claim_in_transaction(&claim.id, expected, &write);
        let transaction = match claim.engine.call("begin", claiming).await {
            Ok(TransactionClaim::Claimed(transaction)) => transaction,
            Ok(TransactionClaim::Refused(written)) => {
                drop(permit);
                let sight = match written {
                    Written::Mismatch(entry) => Sight::of(&claim.id, entry),
                    _ => Ok(Sight::Locked),
                };
                return caller.give_back(work, sight);
            }
            Err(error) => return caller.reject(answers::store_unavailable(&error)),
        };
        telemetry::decided(&span, decision);

        let lent = Arc::new(Mutex::new(Some(transaction)));
        claim.transaction = Some(lent.clone());
        let claim = Arc::new(claim);
        let handler = AssertUnwindSafe(work.run(Attempt::new(claim.clone()), &mut caller));
        let finished =
            match within(claim.engine.settings().run_timeout, handler.catch_unwind()).await {
                Some(Ok(finished)) => Ok(finished),
                Some(Err(_)) => Err("the handler panicked"),
                None => Err("the handler ran for too long"),
            };
        match end(&claim, &lent, finished).await {
            Ok(delivery) => caller.deliver(delivery),
            Err(rejection) => caller.reject(rejection),
        }
    }
}

/// Commits or rolls back, and gives what the caller may then see.
async fn end<T>(
    claim: &Claim,
    lent: &Lent,
    finished: Result<Finished<T>, &'static str>,
) -> Result<Delivery<T>, Rejection> {
    let engine = &claim.engine;
    // If the handler gave the transaction away, it rolls back when that borrower drops it.
    let returned = within(engine.settings().store_timeout, lent.lock()).await;
    let transaction = returned.and_then(|mut lent| lent.take());
    let (outcome, answer) = match finished {
        _ if transaction.is_none() => {
            (Outcome::NoEffect, Err(rolled_back("the handler kept its transaction")))
        }
        Err(cause) => (Outcome::NoEffect, Err(rolled_back(cause).with_retry_after(Some(SOON)))),
        Ok(Finished { outcome: Outcome::Committed { is_whole: false, .. }, .. }) => {
            (Outcome::NoEffect, Err(rolled_back("its response is a stream or too large to store")))
        }
        Ok(Finished { outcome: Outcome::Unknown(_), delivery }) => {
            (Outcome::NoEffect, Ok(delivery))
        }
        Ok(Finished { outcome, delivery }) => (outcome, Ok(delivery)),
    };
    let commits = if let Outcome::Committed { keeps_writes, .. } = outcome {
        Some(keeps_writes)
    } else {
        None
    };
    let write = claim.close(&mut *claim.held.lock().await, outcome);
    match (transaction, commits) {
        (Some(transaction), Some(keeps_writes)) => {
            commit(engine, transaction, &write, keeps_writes).await?
        }
        (Some(transaction), None) => {
            // A rollback that fails has closed its connection, which rolls back too.
            within(engine.settings().store_timeout, transaction.rollback()).await;
        }
        (None, _) => {}
    }
    answer
}

async fn commit(
    engine: &Engine,
    transaction: RecordTransaction,
    write: &Write,
    keeps_writes: bool,
) -> Result<(), Rejection> {
    let mut is_rolled_back = false;
    let committing = transaction.commit(write, keeps_writes).map(|result| {
        result.map_err(|error| -> StoreError {
            is_rolled_back = matches!(error, CommitError::RolledBack(_));
            let (CommitError::RolledBack(error) | CommitError::InDoubt(error)) = error;
            error
        })
    });
    let Err(_) = engine.call("commit", committing).await else { return Ok(()) };
    let message = if is_rolled_back {
        "This request had no effect, because its transaction could not commit. Retry with the same key."
    } else {
        "This request may have run: the database did not confirm its commit. Retry with this key, \
         which replays it if it did and runs it if it did not."
    };
    Err(Rejection::new(Code::StoreUnavailable, message).with_retry_after(Some(SOON)))
}

fn rolled_back(cause: &str) -> Rejection {
    tracing::error!(cause, "an attempt was rolled back");
    let message = format!(
        "This request had no effect: it was rolled back, because {cause}. It runs anew if it is sent \
         again with the same key."
    );
    Rejection::new(Code::RolledBack, message)
}
