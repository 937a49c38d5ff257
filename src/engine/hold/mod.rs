//! How an attempt holds its key: by a lease, or by an open transaction.
//!
//! Either way the hold is acquired, then supervises the handler, and is finished with an outcome.

mod lease;
mod saves;
mod step_transaction;
mod transaction;
mod writer;

use std::{pin::Pin, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::Either;
use tokio::time::Instant;

use self::{lease::Lease, transaction::Transaction, writer::Writer};
pub(super) use self::{
    step_transaction::{StepTransaction, StepTransactionError},
    transaction::{Shareable, TransactionSlot},
    writer::{Settled, WriteError},
};
use super::{
    context::Context,
    outcome::{Outcome, Stop},
    record::{Data, Request, Resumable, Terms},
    records::Reading,
    timing::unix_millis,
};
use crate::{
    rejection::Rejection,
    store::{Entry, RecordId, StoreError, Version, Write, Written},
};

pub(super) struct Hold {
    writer: Writer,
    kind: Kind,
    /// The store's clock when an earlier attempt's record was read, and this process's just after.
    read_at: Option<Box<(u64, Instant)>>,
}

/// The futures of a transaction are boxed, so that a lease does not pay for their size.
enum Kind {
    Lease(Lease),
    Transaction(Transaction),
}

impl Hold {
    /// Prepares a claim on the record that `reading` shows. Nothing is written yet.
    pub(super) fn new(
        context: Arc<Context>,
        id: RecordId,
        request: &Request,
        reading: &Reading,
        resumable: Resumable,
    ) -> Self {
        let mut data = match reading.record() {
            Some(record) => record.stopped_data(),
            None => Data::unused(request.clone(), unix_millis()),
        };
        data.request.adopt_caller(request);
        let (settings, owner) = (&context.settings, Version::fresh());
        let is_resumable = settings.is_resumable();
        data.claim(Terms {
            owner,
            lease: settings.lease,
            reconciler: settings.reconciler_at(&data.request).map(|it| it.name.clone()),
            retention: context.records.retention,
            resumable: is_resumable.then_some(resumable),
        });
        let kind = match &context.transactions {
            Some(store) => Kind::Transaction(Transaction::new(store.clone())),
            None => Kind::Lease(Lease::new(is_resumable)),
        };
        let read_at = reading.record().map(|record| Box::new((record.read_at(), Instant::now())));
        Self { writer: Writer::new(context, id, owner, data, reading.version()), kind, read_at }
    }

    /// Writes the claim. The handler may run only if it is applied.
    pub(super) async fn acquire(&self) -> Result<Written, StoreError> {
        match &self.kind {
            Kind::Lease(lease) => lease.acquire(&self.writer).await,
            Kind::Transaction(transaction) => Box::pin(transaction.acquire(&self.writer)).await,
        }
    }

    /// Frees a claim that failed and may still have landed. A transaction rolls back by itself.
    pub(super) async fn withdraw(&self) {
        if let Kind::Lease(_) = self.kind {
            self.writer.withdraw().await;
        }
    }

    /// Polls `handler` for as long as the key is held. When it may not go on, it is left where it
    /// stands, as in a crash.
    pub(super) fn supervise<F: Future>(
        &self,
        handler: Pin<&mut F>,
    ) -> impl Future<Output = Result<F::Output, Stop>> {
        match &self.kind {
            Kind::Lease(lease) => Either::Left(lease.supervise(&self.writer, handler)),
            Kind::Transaction(_) => Either::Right(transaction::supervise(&self.writer, handler)),
        }
    }

    /// Changes the record in flight, and waits until the change would survive a crash.
    pub(super) async fn checkpoint(
        &self,
        change: impl FnOnce(&mut Data),
    ) -> Result<(), WriteError> {
        match &self.kind {
            Kind::Lease(lease) => lease.checkpoint(&self.writer, change).await,
            Kind::Transaction(_) => Err(WriteError::Lost),
        }
    }

    /// Records `outcome`, with `reply` if it is committed.
    pub(super) async fn finish(&self, outcome: Outcome, reply: Bytes) -> Settled {
        match &self.kind {
            Kind::Lease(lease) => {
                lease.saves.iter().for_each(|saves| saves.close());
                lease::finish(&self.writer, outcome, reply).await
            }
            Kind::Transaction(transaction) => {
                Box::pin(transaction.finish(&self.writer, outcome, reply)).await
            }
        }
    }

    /// Retries the write that [`finish`](Self::finish) could not make.
    pub(super) async fn keep_writing(&self, write: Write) {
        self.writer.keep_writing(write).await;
    }

    pub(super) fn id(&self) -> &RecordId {
        &self.writer.id
    }

    pub(super) fn owner(&self) -> Version {
        self.writer.owner
    }

    pub(super) fn context(&self) -> &Context {
        &self.writer.context
    }

    /// Looks at the record as its owner has it.
    pub(super) fn inspect<T>(&self, look: impl FnOnce(&Data) -> T) -> T {
        look(&self.writer.data())
    }

    /// Whether `entry` is this attempt's, still in flight.
    pub(super) fn owns(&self, entry: &Entry) -> bool {
        self.writer.owns(entry)
    }

    pub(super) fn transaction_slot(&self) -> Option<TransactionSlot> {
        match &self.kind {
            Kind::Lease(_) => None,
            Kind::Transaction(transaction) => Some(transaction.slot()),
        }
    }

    /// The answer for a caller whose attempt has left its operation unfinished.
    pub(super) fn unfinished(&self) -> Rejection {
        self.writer.unfinished()
    }
}

/// What steps need. They run only under a lease.
impl Hold {
    /// Changes the owner's copy of the record, unless the attempt has ended. The next write takes it along.
    pub(super) fn edit<T>(&self, change: impl FnOnce(&mut Data) -> T) -> Option<T> {
        self.writer.edit(change)
    }

    /// The same, and has that write made as soon as the handler waits for anything.
    pub(super) fn edit_and_save(&self, change: impl FnOnce(&mut Data)) {
        if let (Some(()), Some(saves)) = (self.edit(change), self.saves()) {
            saves.ask();
        }
    }

    /// Waits for the saves that have been asked for. If the store stays away, the lease lapses first.
    pub(super) async fn until_saved(&self) {
        if let Some(saves) = self.saves() {
            saves.until_made().await;
        }
    }

    /// Waits until the attempt's outcome is about to be written.
    pub(super) async fn until_finishing(&self) {
        match self.saves() {
            Some(saves) => saves.until_closed().await,
            None => std::future::pending().await,
        }
    }

    /// Has the handler polled again, which a step in another task cannot otherwise cause.
    pub(super) fn wake(&self) {
        self.saves().into_iter().for_each(saves::Saves::wake_keeper);
    }

    pub(super) async fn begin_step(&self) -> Result<StepTransaction<'_>, StepTransactionError> {
        let lease = self.lease().ok_or(StepTransactionError::NotOffered)?;
        StepTransaction::begin(lease, &self.writer).await
    }

    pub(super) fn has_lapsed(&self) -> bool {
        self.lease().is_none_or(|lease| lease.has_lapsed(&self.writer))
    }

    /// What is left of the quiet period of the step `name`. As with the lease, a tenth of the
    /// time that this process has counted is not trusted.
    pub(super) fn quiet_left(&self, name: &str, quiet_period: Duration) -> Duration {
        let now = self
            .read_at
            .as_deref()
            .map_or(0, |(at, since)| at + (since.elapsed() / 10 * 9).as_micros() as u64);
        self.inspect(|data| {
            data.step(name).map_or(quiet_period, |step| step.quiet_left(quiet_period, now))
        })
    }

    fn lease(&self) -> Option<&Lease> {
        match &self.kind {
            Kind::Lease(lease) => Some(lease),
            Kind::Transaction(_) => None,
        }
    }

    fn saves(&self) -> Option<&saves::Saves> {
        self.lease()?.saves.as_deref()
    }
}
