//! Ends a transaction that a handler has borrowed: with its record, or not at all.

use std::{any::Any, time::Duration};

use async_trait::async_trait;
use tokio::{task::JoinHandle, time::timeout};

use super::{
    DriverError, DriverStore, Transaction,
    driver::sqlstate,
    lending::{self, Tag},
    row::write_arguments,
};
use crate::store::{
    HandlerWrites, OpenTransaction, RecordId, StoreError, TransactionError, Version, Write,
    sql::signed,
};

/// How long a rollback may wait behind a statement that its handler left running.
const ROLLBACK_GRACE: Duration = Duration::from_millis(500);
const TERMINATE_TIMEOUT: Duration = Duration::from_secs(3);

/// How many errors of the handler's own statements may surface before the answer to ours.
const MAX_LATE_ERRORS: usize = 64;

/// What a transaction has written when it is lent.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Holds {
    Claim,
    Nothing,
}

/// Dropping it rolls it back in the background.
pub(super) struct LentTransaction(Option<Open>);

struct Open {
    transaction: Box<dyn Transaction>,
    store: DriverStore,
    tag: Tag,
    holds: Holds,
    /// Whether the handler's savepoint has been released, which proved that it was there.
    is_taken_back: bool,
}

/// Why the handler's savepoint could not be reached.
enum Breach {
    /// The session is in no transaction.
    Ended,
    /// It is in a transaction without the savepoint, which may or may not be the one that was lent.
    SavepointLost(DriverError),
    Other(DriverError),
}

impl Breach {
    fn of(error: DriverError) -> Self {
        if error.is(sqlstate::NO_TRANSACTION) {
            Self::Ended
        } else if error.is(sqlstate::NO_SUCH_SAVEPOINT)
            && error.to_string().contains(lending::SAVEPOINT)
        {
            Self::SavepointLost(error)
        } else {
            Self::Other(error)
        }
    }
}

impl LentTransaction {
    pub(super) async fn lend(
        store: DriverStore,
        mut transaction: Box<dyn Transaction>,
        holds: Holds,
    ) -> Result<Box<dyn OpenTransaction>, StoreError> {
        let tag = Tag::fresh();
        let spares = transaction.nest().await.map_err(DriverError::into_store_error)?;
        transaction
            .run(&lending::lend(tag, spares))
            .await
            .map_err(DriverError::into_store_error)?;
        Ok(Box::new(Self(Some(Open { transaction, store, tag, holds, is_taken_back: false }))))
    }

    fn open(&mut self) -> &mut Open {
        self.0.as_mut().expect("ending the transaction consumes it")
    }

    /// Closes the connection, which rolls back whatever is open.
    fn discard(mut self) {
        self.0 = None;
    }

    /// In a task of its own, so that it finishes whoever stops waiting for it.
    fn start_rollback(&mut self) -> Option<JoinHandle<Result<(), TransactionError>>> {
        let open = self.0.take()?;
        Some(tokio::runtime::Handle::try_current().ok()?.spawn(open.roll_back()))
    }
}

#[async_trait]
impl OpenTransaction for LentTransaction {
    fn connection(&mut self) -> &mut (dyn Any + Send) {
        self.open().transaction.lend()
    }

    async fn commit(
        mut self: Box<Self>,
        id: &RecordId,
        expected: Version,
        record: &Write,
        writes: HandlerWrites,
    ) -> Result<(), TransactionError> {
        let open = self.open();
        let settled = match open.take_back(writes).await {
            Ok(()) => open.settle(id, expected, record).await,
            Err(Breach::Ended) => {
                let is_settled = writes == HandlerWrites::Keep
                    && open.settle_committed(id, expected, record).await;
                self.discard();
                return if is_settled { Ok(()) } else { Err(TransactionError::Escaped) };
            }
            Err(Breach::SavepointLost(error) | Breach::Other(error)) => Err(error),
        };
        if let Err(error) = settled {
            self.rollback().await?;
            return Err(TransactionError::RolledBack(error.into_store_error()));
        }
        let open = self.0.take().expect("ending the transaction consumes it");
        open.transaction.commit().await.map_err(|error| match error.is_refusal() {
            true => TransactionError::RolledBack(error.into_store_error()),
            false => TransactionError::InDoubt(error.into_store_error()),
        })?;
        open.store.0.witness.note(id, record);
        Ok(())
    }

    async fn rollback(mut self: Box<Self>) -> Result<(), TransactionError> {
        let Some(task) = self.start_rollback() else { return Ok(()) };
        task.await.unwrap_or(Ok(()))
    }
}

impl Drop for LentTransaction {
    fn drop(&mut self) {
        self.start_rollback();
    }
}

impl Open {
    async fn take_back(&mut self, writes: HandlerWrites) -> Result<(), Breach> {
        match writes {
            HandlerWrites::Keep => {
                self.transaction.run(&lending::keep()).await.map_err(Breach::of)?;
            }
            HandlerWrites::Undo => self.undo().await?,
        }
        self.is_taken_back = true;
        Ok(())
    }

    /// A driver may first report the errors of statements that the handler dropped, one for each
    /// call, and send nothing meanwhile.
    async fn undo(&mut self) -> Result<(), Breach> {
        let mut late_errors = 0;
        loop {
            match self.transaction.run(&lending::undo()).await.map_err(Breach::of) {
                Err(Breach::Other(error))
                    if error.is_from_server() && late_errors < MAX_LATE_ERRORS =>
                {
                    late_errors += 1;
                }
                result => return result,
            }
        }
    }

    async fn settle(
        &mut self,
        id: &RecordId,
        expected: Version,
        record: &Write,
    ) -> Result<(), DriverError> {
        let arguments = write_arguments(id, record, [signed(expected)]);
        if self.transaction.query(&self.store.0.statements.settle, &arguments).await?.is_empty() {
            return Err(DriverError::new("the record has changed hands", None));
        }
        Ok(())
    }

    /// If the handler committed, its writes stand, and so does the claim, which can be settled.
    async fn settle_committed(&mut self, id: &RecordId, claim: Version, record: &Write) -> bool {
        let arguments = write_arguments(id, record, [signed(claim), self.tag.number()]);
        let sql = &self.store.0.statements.settle_committed;
        self.holds == Holds::Claim
            && self.transaction.query(sql, &arguments).await.is_ok_and(|rows| !rows.is_empty())
    }

    async fn roll_back(mut self) -> Result<(), TransactionError> {
        let (store, tag) = (self.store.clone(), self.tag);
        let undone = match self.is_taken_back {
            true => Ok(Ok(())),
            false => timeout(ROLLBACK_GRACE, self.undo()).await,
        };
        match undone {
            Ok(Ok(())) => {
                if let Ok(Ok(())) = timeout(ROLLBACK_GRACE, self.release()).await {
                    return Ok(());
                }
            }
            Ok(Err(Breach::Ended)) => return Err(TransactionError::Escaped),
            Ok(Err(Breach::SavepointLost(_))) => return self.judge_lost_savepoint().await,
            Ok(Err(Breach::Other(_))) | Err(_) => drop(self),
        }
        if let Err(error) = terminate(&store, tag).await {
            error.warn("an abandoned transaction may hold its key until its statement ends");
        }
        Ok(())
    }

    /// Rolls back, and gives the connection to the pool unless it leads to a demoted primary. A claim
    /// would have shown that.
    async fn release(mut self) -> Result<(), DriverError> {
        if self.holds == Holds::Nothing {
            let read_only = self.transaction.query(lending::IS_READ_ONLY, &[]).await;
            if read_only.is_ok_and(|rows| !rows.is_empty()) {
                return Ok(());
            }
        }
        self.transaction.rollback().await
    }

    /// The handler has escaped only if its session lives on without the transaction that was lent.
    async fn judge_lost_savepoint(mut self) -> Result<(), TransactionError> {
        if let Ok(true) = terminate(&self.store, self.tag).await {
            return Ok(());
        }
        match timeout(ROLLBACK_GRACE, self.undo()).await {
            Ok(Err(Breach::Other(_))) => Ok(()),
            _ => Err(TransactionError::Escaped),
        }
    }
}

async fn terminate(store: &DriverStore, tag: Tag) -> Result<bool, StoreError> {
    timeout(TERMINATE_TIMEOUT, store.terminate(tag)).await.map_err(StoreError::unavailable)?
}
