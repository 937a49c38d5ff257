//! Sends a batch of reads as one statement, and a batch of writes as one transaction.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use sqlx::{Sqlite, SqliteConnection, pool::PoolConnection};

use super::{
    file::{File, Turn, failure, is_busy, is_refusal, patiently},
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

impl Change {
    fn id(&self) -> &RecordId {
        let (Self::Put(id, ..) | Self::Remove(id, _)) = self;
        id
    }

    /// Tells whether the condition held.
    async fn apply(&self, connection: &mut SqliteConnection) -> sqlx::Result<bool> {
        match self {
            Self::Put(id, expected, write) => {
                statements::put(connection, id, *expected, write).await
            }
            Self::Remove(id, expected) => statements::remove(connection, id, *expected).await,
        }
    }
}

pub(super) struct Writer {
    file: Arc<File>,
    /// Whether the last batch found the file locked. The next one then leaves the queue only once it
    /// has the lock, so that a claim can still be turned away unsent.
    was_locked_out: AtomicBool,
}

impl Writer {
    pub(super) fn new(file: Arc<File>) -> Self {
        Self { file, was_locked_out: AtomicBool::new(false) }
    }
}

impl Server for Writer {
    type Call = Change;
    type Answer = Written;
    type Connection = Turn;

    const WORKERS: usize = 1;

    fn joins(_: &Change, _: &Change) -> bool {
        true
    }

    fn size(change: &Change) -> usize {
        if let Change::Put(.., write) = change { write.bytes().len() } else { 0 }
    }

    async fn connect(&self, _: impl Fn() -> bool + Send) -> Result<Turn, BoxError> {
        Ok(match self.was_locked_out.swap(false, Relaxed) {
            true => self.file.lock().await?,
            false => self.file.turn().await?,
        })
    }

    async fn serve(&self, mut turn: Turn, batch: Batch<Self>) {
        match write(&mut turn, &batch.calls()).await {
            Ok(answers) => batch.answer(answers),
            Err(error) if is_busy(&error) && !turn.has_begun() => {
                self.was_locked_out.store(true, Relaxed);
                batch.send_back(false);
            }
            Err(error) if is_refusal(&error) => batch.refuse(failure(error)),
            Err(error) => batch.fail(StoreError::unavailable, error.into()),
        }
    }
}

/// An inner error is that of a row which cannot be read, and concerns no other change.
async fn write(
    turn: &mut Turn,
    changes: &[&Change],
) -> sqlx::Result<Vec<Result<Written, StoreError>>> {
    if !turn.has_begun() {
        // One change needs no transaction, unless what is in its way has to be read with it.
        if let [change] = changes
            && change.apply(turn).await?
        {
            return Ok(vec![Ok(Written::Applied)]);
        }
        turn.begin().await?;
    }
    // The first error ends the batch: SQLite may have rolled back, and the rest would commit alone.
    let are_applied = put_together(turn, changes).await?;
    let mut answers = Vec::new();
    for (change, is_applied) in changes.iter().zip(are_applied) {
        // Any other is tried by itself, so that no later change comes between its try and its read.
        answers.push(match is_applied || change.apply(turn).await? {
            true => Ok(Written::Applied),
            false => {
                statements::read(turn, &[change.id()]).await?.swap_remove(0).map(Written::Mismatch)
            }
        });
    }
    turn.commit().await.map(|()| answers)
}

/// Sends the first change of each id, if it is a put, in one statement. Tells which changes were applied.
async fn put_together(turn: &mut Turn, changes: &[&Change]) -> sqlx::Result<Vec<bool>> {
    let mut are_applied = vec![false; changes.len()];
    if changes.len() > 1 {
        let (mut position_of, mut puts) = (HashMap::new(), Vec::new());
        for (position, change) in changes.iter().enumerate() {
            let first = *position_of.entry(change.id().as_str().as_bytes()).or_insert(position);
            if let (true, Change::Put(id, expected, write)) = (first == position, change) {
                puts.push((id, *expected, write));
            }
        }
        for id in statements::put_all(turn, &puts).await? {
            are_applied[position_of[&id[..]]] = true;
        }
    }
    Ok(are_applied)
}
