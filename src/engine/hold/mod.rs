//! How an attempt holds its key: by a lease, or by an open transaction.
//!
//! Either way the hold is acquired, then supervises the handler, and is finished with an outcome.

mod lease;
mod transaction;
mod writer;

use std::{
    pin::Pin,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use futures_util::future::Either;

use self::{lease::Lease, transaction::Transaction, writer::Writer};
pub(super) use self::{
    transaction::{Shareable, TransactionSlot},
    writer::{Settled, WriteError},
};
use super::{
    context::Context,
    outcome::{Outcome, Stop},
    record::{Data, Request, Terms},
    records::Reading,
};
use crate::{
    rejection::Rejection,
    store::{Entry, RecordId, StoreError, Version, Write, Written},
};

pub(super) struct Hold {
    writer: Writer,
    kind: Kind,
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
    ) -> Self {
        let mut data = match reading.record() {
            Some(record) => record.data.clone(),
            None => {
                let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
                Data::unused(request.clone(), now.as_millis() as u64)
            }
        };
        let (settings, owner) = (&context.settings, Version::fresh());
        let reconciler = settings.reconciler_at(&data.request).map(|it| it.name.clone());
        let retention = context.records.retention;
        data.claim(Terms { owner, lease: settings.lease, reconciler, retention });
        let kind = match &context.transactions {
            Some(store) => Kind::Transaction(Transaction::new(store.clone())),
            None => Kind::Lease(Lease::default()),
        };
        Self { writer: Writer::new(context, id, owner, data, reading.version()), kind }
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
            Kind::Lease(_) => lease::finish(&self.writer, outcome, reply).await,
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

    /// The id is stored with the record's next write.
    pub(super) fn set_resource_id(&self, id: String) {
        self.writer.edit(|data| data.resource_id = Some(id));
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

    /// When a reconciler could know more, should this attempt's effect be unknown.
    pub(super) fn retry_after_unknown(&self) -> Option<Duration> {
        self.writer.retry_after_unknown()
    }

    /// The answer for a caller whose attempt has just become unknown.
    pub(super) fn reconcile_required(&self) -> Rejection {
        self.writer.reconcile_required()
    }
}
