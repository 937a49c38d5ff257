//! Holding a key by an open transaction, which the handler writes in too.

use std::{
    panic::AssertUnwindSafe,
    pin::Pin,
    sync::{Arc, PoisonError},
};

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::sync::Mutex;

use super::writer::{Settled, Writer};
use crate::{
    engine::{
        outcome::{Effect, Outcome, Rollback, Stop},
        record::{Change, Doubt},
        rejections,
        timing::within,
    },
    store::{
        HandlerWrites, OpenTransaction, StoreError, TransactionClaim, TransactionError,
        TransactionalStore, Written,
    },
};

/// Holds the transaction while the handler may borrow it.
pub(in crate::engine) type TransactionSlot = Arc<Mutex<Option<Shareable>>>;

/// Makes a transaction `Sync`, so that handlers can hold a reference to it across an await. The
/// mutex is never locked.
pub(in crate::engine) struct Shareable(std::sync::Mutex<Box<dyn OpenTransaction>>);

impl Shareable {
    pub(in crate::engine) fn get(&mut self) -> &mut dyn OpenTransaction {
        &mut **self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    fn into_inner(self) -> Box<dyn OpenTransaction> {
        self.0.into_inner().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) struct Transaction {
    store: Arc<dyn TransactionalStore>,
    slot: TransactionSlot,
}

impl Transaction {
    pub(super) fn new(store: Arc<dyn TransactionalStore>) -> Self {
        Self { store, slot: TransactionSlot::default() }
    }

    pub(super) fn slot(&self) -> TransactionSlot {
        self.slot.clone()
    }

    pub(super) async fn acquire(&self, writer: &Writer) -> Result<Written, StoreError> {
        let (expected, claim) = (writer.turn().await.version, writer.claim());
        let _pass = writer.context.records.health.try_pass()?;
        let claiming = self.store.claim_in_transaction(&writer.id, expected, &claim);
        Ok(match writer.context.records.call("begin", claiming).await? {
            TransactionClaim::Held(transaction) => {
                *self.slot.lock().await = Some(Shareable(transaction.into()));
                Written::Applied
            }
            TransactionClaim::Lost(written) => written,
        })
    }

    pub(super) async fn finish(&self, writer: &Writer, outcome: Outcome, reply: Bytes) -> Settled {
        let Some(transaction) = self.take_back(writer).await else {
            return Settled::new(
                Effect::None,
                Some(rejections::rolled_back(Rollback::TransactionKept)),
            );
        };
        let rejection = match outcome {
            Outcome::Committed(writes) => return commit(writer, transaction, reply, writes).await,
            Outcome::RolledBack(rollback) => Some(rejections::rolled_back(rollback)),
            _ => None,
        };
        // A rollback that takes longer goes on in the background, and nothing can commit meanwhile.
        match within(writer.context.records.timeout, transaction.rollback()).await {
            Some(Err(_)) => leave_unknown(writer).await,
            _ => Settled::new(outcome.effect(), rejection),
        }
    }

    /// The transaction, unless the handler has given it to a task that keeps it past the store timeout.
    async fn take_back(&self, writer: &Writer) -> Option<Box<dyn OpenTransaction>> {
        let slot = self.slot();
        let mut returned = Box::pin(async move { slot.lock().await.take() });
        let transaction = within(writer.context.records.timeout, &mut returned).await;
        if transaction.is_none() {
            // It rolls back once that task lets go, however long a clone of the attempt lives.
            tokio::spawn(returned.map(drop));
        }
        transaction.flatten().map(Shareable::into_inner)
    }
}

/// There is no lease to keep, so only the run timeout stops the handler.
pub(super) fn supervise<F: Future>(
    writer: &Writer,
    handler: Pin<&mut F>,
) -> impl Future<Output = Result<F::Output, Stop>> {
    let handler = AssertUnwindSafe(handler).catch_unwind();
    within(writer.context.settings.run_timeout, handler)
        .map(|result| result.ok_or(Stop::RanTooLong)?.map_err(|_| Stop::Panicked))
}

async fn commit(
    writer: &Writer,
    transaction: Box<dyn OpenTransaction>,
    reply: Bytes,
    writes: HandlerWrites,
) -> Settled {
    writer.data().apply(Change::Commit(reply));
    let record = writer.snapshot();
    let committing = transaction.commit(&writer.id, writer.owner, &record, writes);
    match writer.context.records.commit(committing).await {
        Ok(()) => Settled::new(Effect::Committed, None),
        Err(TransactionError::RolledBack(_)) => {
            Settled::new(Effect::None, Some(rejections::commit_failed()))
        }
        Err(TransactionError::InDoubt(_)) => {
            Settled::new(Effect::Unknown, Some(rejections::commit_in_doubt()))
        }
        Err(TransactionError::Escaped) => leave_unknown(writer).await,
    }
}

/// Once a handler has ended its transaction, nothing ties its writes to a record, so a retry must
/// not simply run.
async fn leave_unknown(writer: &Writer) -> Settled {
    tracing::warn!(id = ?writer.id, "a handler ended its own transaction, so its effect is unknown");
    let unwritten = writer.close(Change::Doubt(Doubt::HandlerFailed)).await.unwrap_or_default();
    Settled { unwritten, ..Settled::new(Effect::Unknown, Some(writer.unfinished())) }
}
