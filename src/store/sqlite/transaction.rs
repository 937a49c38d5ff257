//! A transaction that a handler borrows, and that commits with a record or not at all.
//!
//! While it is lent, a commit hook turns every commit on its connection into a rollback. So whatever
//! ends it early, be it the handler, sqlx or SQLite itself, no write outlives it.

use std::any::Any;

use async_trait::async_trait;
use sqlx::SqliteConnection;
use tokio::task::JoinHandle;

use super::{
    file::{File, Turn, failure, is_refusal},
    statements,
};
use crate::store::{
    HandlerWrites, OpenTransaction, RecordId, StoreError, TransactionError, Version, Write,
};

/// Dropping it rolls it back in the background.
pub(super) struct LentTransaction(Option<Hooked>);

/// A transaction whose connection may have the hook, and so must not go back to its pool as it is.
struct Hooked(Option<Turn>);

impl LentTransaction {
    pub(super) async fn begin(file: &File) -> Result<Self, StoreError> {
        let turn = file.lock().await.map_err(StoreError::not_sent)?;
        let mut lent = Self(Some(Hooked(Some(turn))));
        run(lent.turn(), "SAVEPOINT idempotency_step").await.map_err(failure)?;
        lent.turn().lock_handle().await.map_err(failure)?.set_commit_hook(|| false);
        Ok(lent)
    }

    fn turn(&mut self) -> &mut Turn {
        self.0.as_mut().expect("ending the transaction consumes it").turn()
    }

    async fn settle(
        &mut self,
        id: &RecordId,
        expected: Version,
        record: &Write,
        writes: HandlerWrites,
    ) -> Result<(), StoreError> {
        // Either fails if the transaction is no longer the one that was lent.
        let take_back = match writes {
            HandlerWrites::Keep => "RELEASE idempotency_step",
            HandlerWrites::Undo => "ROLLBACK TO idempotency_step",
        };
        run(self.turn(), take_back).await.map_err(failure)?;
        match statements::put(self.turn(), id, Some(expected), record).await.map_err(failure)? {
            true => self.turn().lock_handle().await.map_err(failure)?.remove_commit_hook(),
            false => return Err(StoreError::unavailable("the record has changed hands")),
        }
        Ok(())
    }

    /// In a task of its own, so that it finishes whoever stops waiting for it.
    fn start_rollback(&mut self) -> Option<JoinHandle<()>> {
        let hooked = self.0.take()?;
        Some(tokio::runtime::Handle::try_current().ok()?.spawn(hooked.roll_back()))
    }
}

#[async_trait]
impl OpenTransaction for LentTransaction {
    fn connection(&mut self) -> &mut (dyn Any + Send) {
        &mut **self.turn()
    }

    async fn commit(
        mut self: Box<Self>,
        id: &RecordId,
        expected: Version,
        record: &Write,
        writes: HandlerWrites,
    ) -> Result<(), TransactionError> {
        let error = match self.settle(id, expected, record, writes).await {
            Err(error) => TransactionError::RolledBack(error),
            Ok(()) => match self.turn().commit().await {
                Ok(()) => {
                    self.0.take().into_iter().for_each(Hooked::release);
                    return Ok(());
                }
                Err(error) if is_refusal(&error) => TransactionError::RolledBack(failure(error)),
                Err(error) => TransactionError::InDoubt(failure(error)),
            },
        };
        self.rollback().await?;
        Err(error)
    }

    async fn rollback(mut self: Box<Self>) -> Result<(), TransactionError> {
        if let Some(task) = self.start_rollback() {
            let _ = task.await;
        }
        Ok(())
    }
}

impl Drop for LentTransaction {
    fn drop(&mut self) {
        self.start_rollback();
    }
}

impl Hooked {
    fn turn(&mut self) -> &mut Turn {
        self.0.as_mut().expect("releasing the connection consumes it")
    }

    async fn roll_back(mut self) {
        // This fails where the transaction has already ended.
        let _ = run(self.turn(), "ROLLBACK").await;
        let unhooked = self.turn().lock_handle().await.map(|mut raw| raw.remove_commit_hook());
        if unhooked.is_ok() {
            self.release();
        }
    }

    fn release(mut self) {
        self.0 = None;
    }
}

impl Drop for Hooked {
    fn drop(&mut self) {
        if let Some(turn) = &mut self.0 {
            turn.connection.close_on_drop();
        }
    }
}

async fn run(connection: &mut SqliteConnection, sql: &'static str) -> sqlx::Result<()> {
    sqlx::query(sql).execute(connection).await.map(drop)
}
