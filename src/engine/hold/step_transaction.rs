//! The transaction of one step, whose writes commit together with its entry in the journal.

use std::any::Any;

use bytes::Bytes;
use tokio::sync::MutexGuard;

use super::{
    lease::Lease,
    writer::{Stored, UnconfirmedStep, Writer},
};
use crate::{
    engine::{
        record::Progress,
        timing::{unix_millis, within},
    },
    store::{HandlerWrites, OpenTransaction, TransactionError, Version},
};

/// While this is open, the owner makes no other write to its record, and so no renewal. Under a strict
/// isolation level such a write would fail the commit, and on SQLite the two would wait for each other.
pub(in crate::engine) struct StepTransaction<'a> {
    transaction: Box<dyn OpenTransaction>,
    stored: MutexGuard<'a, Stored>,
    lease: &'a Lease,
    writer: &'a Writer,
}

/// Why a step's transaction did not begin or commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::engine) enum StepTransactionError {
    NotOffered,
    /// The store failed. The journal will show whether the step committed.
    Store,
    /// The step ended its transaction itself. It is now recorded as one that may have happened.
    Escaped,
}

impl<'a> StepTransaction<'a> {
    pub(super) async fn begin(
        lease: &'a Lease,
        writer: &'a Writer,
    ) -> Result<Self, StepTransactionError> {
        let mut stored = writer.turn().await;
        // The commit is conditional on the version, which must therefore be known.
        if stored.may_be_stale || lease.is_due(writer) {
            lease.renew(writer, &mut stored).await.map_err(|_| StepTransactionError::Store)?;
        }
        let transaction =
            writer.context.records.begin().await.map_err(|_| StepTransactionError::Store)?;
        let transaction = transaction.ok_or(StepTransactionError::NotOffered)?;
        Ok(Self { transaction, stored, lease, writer })
    }

    pub(in crate::engine) fn connection<C: Any>(&mut self) -> Option<&mut C> {
        self.transaction.connection().downcast_mut()
    }

    /// Commits the step `name` with its value.
    pub(in crate::engine) async fn commit(
        self,
        name: &str,
        value: Bytes,
    ) -> Result<(), StepTransactionError> {
        let Self { transaction, mut stored, lease, writer } = self;
        let expected = stored.version.ok_or(StepTransactionError::Store)?;
        let (version, finished_at, renewal) =
            (Version::fresh(), unix_millis(), lease.begin_renewal());
        let mut data = writer.data().clone();
        data.finish_step(name, Some(value.clone()), finished_at);
        let (records, write) =
            (&writer.context.records, writer.context.records.encode(&writer.id, &data, version));

        // From here on the commit may land unseen, even if this future is dropped.
        stored.may_be_stale = true;
        stored.unconfirmed_step =
            Some(Box::new(UnconfirmedStep { version, name: name.to_owned(), value, finished_at }));
        match records
            .commit(transaction.commit(&writer.id, expected, &write, HandlerWrites::Keep))
            .await
        {
            Ok(()) => {
                writer.found_own(&mut stored, version);
                lease.end_renewal(renewal);
                Ok(())
            }
            Err(TransactionError::Escaped) => Err(escaped(writer, name)),
            Err(_) => {
                // A renewal finds the commit if it has landed, and otherwise keeps it from landing.
                let _ = lease.renew(writer, &mut stored).await;
                let is_finished =
                    writer.data().step(name).is_some_and(|step| step.finished_at.is_some());
                is_finished.then_some(()).ok_or(StepTransactionError::Store)
            }
        }
    }

    pub(in crate::engine) async fn rollback(self, name: &str) -> Result<(), StepTransactionError> {
        match within(self.writer.context.records.timeout, self.transaction.rollback()).await {
            Some(Err(_)) => Err(escaped(self.writer, name)),
            _ => Ok(()),
        }
    }
}

fn escaped(writer: &Writer, name: &str) -> StepTransactionError {
    writer.edit(|data| data.set_progress(name, Progress::Begun { stopped_at: None }));
    StepTransactionError::Escaped
}
