//! Runs an attempt inside the transaction that holds its record.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::{FutureExt, TryFutureExt};
use tokio::sync::Mutex;

use super::{
    Attempt, Delivery, Doubt, Effect, Engine, Finished, Outcome, Work, answers,
    claim::{Claim, WriteError},
    execution::Execution,
    register::Sight,
    telemetry,
    timing::within,
};
use crate::{
    decision::SOON,
    rejection::{Code, Rejection},
    store::{
        HandlerWrites, OpenTransaction, StoreError, TransactionClaim, TransactionError,
        TransactionalStore, Write,
    },
};

/// The transaction while the handler may borrow it; `None` once the attempt is over.
pub(super) type Lent = Arc<Mutex<Option<Box<dyn OpenTransaction>>>>;

impl Engine {
    /// An engine whose jobs share their record's transaction.
    pub fn transactional(store: impl TransactionalStore) -> Self {
        let store = Arc::new(store);
        Self::on_shared(store.clone()).share_transactions(store)
    }

    /// `store` must be the engine's own.
    pub(crate) fn share_transactions(self, store: Arc<dyn TransactionalStore>) -> Self {
        self.configure(|settings| settings.transactional = Some(store))
    }
}

impl<W: Work> Execution<W> {
    pub(super) async fn in_transaction(self, store: Arc<dyn TransactionalStore>, work: W) {
        let Self { claim, mut caller, decision, span, permit } = self;
        let (expected, write) = claim.opening().await;
        let claiming = Box::pin(store.claim_in_transaction(&claim.id, expected, &write));
        let transaction = match claim.engine.call("begin", claiming).await {
            Ok(TransactionClaim::Held(transaction)) => transaction,
            Ok(TransactionClaim::Lost(written)) => {
                drop(permit);
                return caller.give_back(work, Sight::after(&claim.id, written));
            }
            Err(error) => return caller.reject(answers::store_unavailable(&error)),
        };
        telemetry::decided(&span, decision);

        let lent =
            claim.transaction.get_or_init(|| Arc::new(Mutex::new(Some(transaction)))).clone();
        let handler =
            AssertUnwindSafe(Box::pin(work.run(Attempt::new(claim.clone()), &mut caller)));
        let finished =
            match within(claim.engine.settings().run_timeout, handler.catch_unwind()).await {
                Some(Ok(finished)) => Ok(finished),
                Some(Err(_)) => Err("the handler panicked"),
                None => Err("the handler ran for too long"),
            };
        let (effect, answer) = end(&claim, lent, finished).await;
        claim.count(effect);
        match answer {
            Ok(delivery) => caller.deliver(delivery),
            Err(rejection) => caller.reject(rejection),
        }
    }
}

/// Commits or rolls back, and gives the attempt's effect and what the caller may then see.
async fn end<T>(
    claim: &Claim,
    lent: Lent,
    finished: Result<Finished<T>, &'static str>,
) -> (Effect, Result<Delivery<T>, Rejection>) {
    let timeout = claim.engine.settings().store_timeout;
    let Some(transaction) = take_back(lent, timeout).await else {
        return (Effect::None, Err(rolled_back("the handler kept its transaction")));
    };
    let ending = match finished {
        Err(cause) => (Effect::None, Err(rolled_back(cause).with_retry_after(Some(SOON)))),
        Ok(Finished { outcome, delivery }) => match outcome {
            Outcome::Committed { is_whole: true, keeps_writes, .. } => {
                let (write, _) = claim.final_write(&mut *claim.held.lock().await, outcome);
                return match commit(claim, transaction, &write, keeps_writes).await {
                    Ok(()) => (Effect::Committed, Ok(delivery)),
                    Err((effect, rejection)) => (effect, Err(rejection)),
                };
            }
            Outcome::Committed { .. } => {
                (Effect::None, Err(rolled_back("its response is a stream, broken or too large")))
            }
            Outcome::Unknown(_) => {
                (Effect::None, Err(rolled_back("the handler could not tell whether it succeeded")))
            }
            Outcome::Refused => (Effect::Refused, Ok(delivery)),
            Outcome::NoEffect => (Effect::None, Ok(delivery)),
        },
    };
    // One that takes longer goes on in the background, and nothing can commit meanwhile.
    match within(timeout, Box::pin(transaction.rollback())).await {
        Some(Err(_)) => (Effect::Unknown, Err(leave_unknown(claim).await)),
        _ => ending,
    }
}

/// Once a handler has ended its transaction, nothing ties its writes to a record, so a retry must
/// not simply run.
async fn leave_unknown(claim: &Claim) -> Rejection {
    let mut held = claim.held.lock().await;
    let (mut write, _) = claim.final_write(&mut held, Outcome::Unknown(Doubt::HandlerFailed));
    if let Err(WriteError::Store(_)) = claim.write(&mut held, &mut write).await {
        claim.keep_writing(&mut held, &mut write).await;
    }
    claim.engine.reconcile_required(None)
}

/// The transaction, unless the handler has given it to a borrower that keeps it past `timeout`.
async fn take_back(lent: Lent, timeout: Duration) -> Option<Box<dyn OpenTransaction>> {
    let mut returned = Box::pin(async move { lent.lock().await.take() });
    let transaction = within(timeout, &mut returned).await;
    if transaction.is_none() {
        // It rolls back once the borrower lets go, however long a clone of the attempt lives.
        tokio::spawn(returned.map(drop));
    }
    transaction.flatten()
}

/// Fails with what is known of the effect, and what the caller is told.
async fn commit(
    claim: &Claim,
    transaction: Box<dyn OpenTransaction>,
    write: &Write,
    keeps_writes: bool,
) -> Result<(), (Effect, Rejection)> {
    let writes = if keeps_writes { HandlerWrites::Keep } else { HandlerWrites::Undo };
    let mut failure = Failure::InDoubt;
    let committing = transaction.commit(&claim.id, claim.owner, write, writes).map_err(|error| {
        let cause;
        (failure, cause) = match error {
            TransactionError::InDoubt(cause) => (Failure::InDoubt, cause),
            TransactionError::RolledBack(cause) => (Failure::RolledBack, cause),
            TransactionError::Escaped => (
                Failure::Escaped,
                StoreError::unavailable("the handler ended the transaction itself"),
            ),
        };
        cause
    });
    if claim.engine.call("commit", Box::pin(committing)).await.is_ok() {
        return Ok(());
    }
    let (effect, message) = match failure {
        Failure::RolledBack => (
            Effect::None,
            "This request had no effect, because its transaction could not commit. Retry with the \
             same key.",
        ),
        Failure::InDoubt => (
            Effect::Unknown,
            "This request may have run: the database did not confirm its commit. Retry with this \
             key, which replays it if it did and runs it if it did not.",
        ),
        Failure::Escaped => return Err((Effect::Unknown, leave_unknown(claim).await)),
    };
    Err((effect, Rejection::new(Code::StoreUnavailable, message).with_retry_after(Some(SOON))))
}

/// A [`TransactionError`] whose cause has gone to the log. A commit that times out is in doubt.
enum Failure {
    RolledBack,
    InDoubt,
    Escaped,
}

fn rolled_back(cause: &str) -> Rejection {
    tracing::error!(cause, "an attempt was rolled back");
    let message = format!(
        "This request had no effect: it was rolled back, because {cause}. It runs anew if it is sent \
         again with the same key."
    );
    Rejection::new(Code::RolledBack, message)
}
