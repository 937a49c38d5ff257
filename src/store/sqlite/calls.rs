//! Sends a batch of reads as one statement, and a batch of writes as one transaction.

use std::sync::Arc;

use sqlx::{Sqlite, SqliteConnection, pool::PoolConnection};

use super::{
    file::{File, Locked, failure, is_refusal, patiently},
    statements,
};
use crate::{
    BoxError,
    store::{
        Entry, RecordId, StoreError, Version, Write, Written,
        sql::{Batch, Server},
    },
};

pub(super) struct Reader(pub(super) Arc<File>);

impl Server for Reader {
    type Call = RecordId;
    type Answer = Option<Entry>;
    type Connection = PoolConnection<Sqlite>;

    const WORKERS: usize = 2;

    fn joins(_: &RecordId, _: &RecordId) -> bool {
        true
    }

    fn size(_: &RecordId) -> usize {
        0
    }

    async fn connect(&self, _: impl Fn() -> bool + Send) -> Result<Self::Connection, BoxError> {
        Ok(self.0.connection().await?)
    }

    async fn serve(&self, mut connection: Self::Connection, batch: Batch<Self>) {
        match patiently!(statements::read(&mut connection, &batch.calls())) {
            Ok(entries) => batch.answer(entries),
            Err(error) => batch.refuse(failure(error)),
        }
    }
}

/// A conditional write.
#[derive(Clone)]
pub(super) enum Change {
    Put(RecordId, Option<Version>, Write),
    Remove(RecordId, Version),
}

pub(super) struct Writer(pub(super) Arc<File>);

impl Server for Writer {
    type Call = Change;
    type Answer = Written;
    type Connection = Locked;

    const WORKERS: usize = 1;

    fn joins(_: &Change, _: &Change) -> bool {
        true
    }

    fn size(change: &Change) -> usize {
        if let Change::Put(.., write) = change { write.bytes().len() } else { 0 }
    }

    async fn connect(&self, _: impl Fn() -> bool + Send) -> Result<Locked, BoxError> {
        Ok(self.0.lock().await?)
    }

    async fn serve(&self, mut locked: Locked, batch: Batch<Self>) {
        let transaction = async {
            let mut answers = Vec::new();
            // After an error SQLite may have rolled back, and the next change would commit alone.
            for change in batch.calls() {
                answers.push(apply(&mut locked, change).await?);
            }
            locked.commit().await.map(|()| answers)
        };
        match transaction.await {
            Ok(answers) => batch.answer(answers),
            Err(error) if is_refusal(&error) => batch.refuse(failure(error)),
            Err(error) => batch.fail(StoreError::unavailable, error.into()),
        }
    }
}

/// The inner error is that of a row which cannot be read, and concerns no other change.
async fn apply(
    connection: &mut SqliteConnection,
    change: &Change,
) -> sqlx::Result<Result<Written, StoreError>> {
    let (id, is_applied) = match change {
        Change::Put(id, expected, write) => {
            (id, statements::put(connection, id, *expected, write).await?)
        }
        Change::Remove(id, expected) => (id, statements::remove(connection, id, *expected).await?),
    };
    if is_applied {
        return Ok(Ok(Written::Applied));
    }
    Ok(statements::read(connection, &[id]).await?.swap_remove(0).map(Written::Mismatch))
}
