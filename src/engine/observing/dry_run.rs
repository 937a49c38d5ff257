//! An attempt that holds no key, for an observed handler that takes an [`Attempt`], steps or a transaction.

use std::{
    any::Any,
    future::pending,
    pin::{Pin, pin},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use tokio::sync::oneshot;
use tracing::Instrument;

use crate::{
    engine::{
        Engine,
        attempt::{Attempt, Origin},
        execution::{Caller, Reported, Work, perform, until_halted},
    },
    model::{
        codec,
        data::Resumable,
        end::Outcome,
        ending::{Ending, Exit, Mode},
        record::Reading,
        rejections,
        request::Request,
    },
    rejection::Rejection,
    store::{
        Entry, HandlerWrites, OpenTransaction, Page, Query, RecordId, Store, StoreError,
        TransactionClaim, TransactionError, TransactionalStore, Version, Write, Written,
    },
    validate::CENTURY,
};

/// How long the entry that a lent transaction commits over is kept.
const MARKER_LIFE: Duration = Duration::from_hours(1);

pub(crate) struct DryRun(Attempt);

impl DryRun {
    /// `None` if the handler needs a transaction, and the database gives none.
    ///
    /// The namespace is random, so that each run has derived keys of its own, as it would have without a
    /// layer. So is the key, unless the request's head has a valid one.
    pub(crate) async fn begin(
        real: &Engine,
        scope: &str,
        key: Option<&str>,
        request: &Request,
    ) -> Option<Self> {
        let random = format!(
            "{:032x}",
            u128::from(Version::fresh().to_bits()) << 64 | u128::from(fastrand::u64(..))
        );
        let id = key.and_then(|key| RecordId::new(&random, scope, key).ok());
        let id = id.or_else(|| RecordId::new(&random, scope, &random).ok())?;

        let store = Arc::new(Forgetful {
            real: real.records().store().clone(),
            transactions: real.0.transactions.clone(),
        });
        let engine = real.clone().configure(|it| {
            it.transactions = it.transactions.as_ref().map(|_| store.clone() as _);
            it.records = it.records.on(store);
            (it.settings.lease, it.settings.budget) = (CENTURY, None);
            // A transaction is held by the layer, and shuts others out for as long as it is open.
            if it.settings.mode != Mode::Transactional {
                it.settings.run_timeout = CENTURY;
            }
        });

        let resumable = Resumable { kept_request: None, is_by_finisher: false };
        let origin = Origin { is_dry_run: true, ..Origin::default() };
        let attempt = Attempt::new(&engine, id, request, &Reading::NotRead, resumable, origin);
        matches!(attempt.hold().acquire().await, Ok(Written::Applied)).then_some(Self(attempt))
    }

    pub(crate) fn attempt(&self) -> &Attempt {
        &self.0
    }

    /// Polls a handler that needs nothing of the engine. A step would halt it, and never return.
    pub(crate) async fn watch<F: Future>(
        &self,
        handler: Pin<&mut F>,
    ) -> Result<F::Output, Rejection> {
        let output = until_halted(&self.0, pin!(self.0.watch(handler))).await;
        output.map_err(|_| rejections::unrecorded(self.0.halted_by()))
    }

    /// Runs work whose steps or transaction need the engine, and reports how it ended.
    ///
    /// If this is dropped, so is the work, as it would be without a layer. Nothing would keep its retry
    /// from running beside it.
    pub(crate) async fn run<W: Work>(
        self,
        work: W,
        report: oneshot::Sender<Outcome>,
    ) -> Result<W::Output, Rejection> {
        let ((caller, answer), (answered, is_answered)) = (Caller::new(), oneshot::channel());
        let task = async move {
            let attempt = &self.0;
            let abandoned = async {
                if is_answered.await.is_ok() || !attempt.is_running() {
                    pending::<()>().await;
                }
            };
            tokio::select! {
                biased;
                () = abandoned => {
                    attempt.end(Ending::without_status(Exit::Failure));
                    attempt.hold().finish(Outcome::NoEffect, Bytes::new()).await;
                }
                outcome = perform(attempt, work, caller) => {
                    let _ = report.send(outcome);
                }
            }
        };
        tokio::spawn(task.in_current_span());
        let answer = answer.await;
        let _ = answered.send(());
        match answer {
            Ok(Reported::Ran(output)) => Ok(output),
            Ok(Reported::Rejected(rejection)) => Err(rejection),
            _ => Err(rejections::unrecorded(None)),
        }
    }
}

/// Takes every write and keeps none. Only the transactions that it lends are real.
struct Forgetful {
    real: Arc<dyn Store>,
    transactions: Option<Arc<dyn TransactionalStore>>,
}

#[async_trait]
impl Store for Forgetful {
    async fn read(&self, _: &RecordId) -> Result<Option<Entry>, StoreError> {
        Ok(None)
    }

    async fn insert(&self, _: &RecordId, _: &Write) -> Result<Written, StoreError> {
        Ok(Written::Applied)
    }

    async fn replace(&self, _: &RecordId, _: Version, _: &Write) -> Result<Written, StoreError> {
        Ok(Written::Applied)
    }

    async fn remove(&self, _: &RecordId, _: Version) -> Result<Written, StoreError> {
        Ok(Written::Applied)
    }

    async fn list(&self, _: &Query) -> Result<Page, StoreError> {
        Ok(Page::new(Vec::new(), None))
    }

    async fn purge(&self) -> Result<u64, StoreError> {
        Ok(0)
    }

    async fn begin_transaction(&self) -> Result<Option<Box<dyn OpenTransaction>>, StoreError> {
        let marker = Marker::new()?;
        let _applied = self.real.insert(&marker.id, &marker.write).await?;
        Ok(self.real.begin_transaction().await?.map(|transaction| marker.lend(transaction)))
    }
}

#[async_trait]
impl TransactionalStore for Forgetful {
    async fn claim_in_transaction(
        &self,
        _: &RecordId,
        _: Option<Version>,
        _: &Write,
    ) -> Result<TransactionClaim, StoreError> {
        let store = self.transactions.as_ref();
        let store = store.ok_or_else(|| StoreError::unavailable("it has no transactions"))?;
        let marker = Marker::new()?;
        Ok(match store.claim_in_transaction(&marker.id, None, &marker.write).await? {
            TransactionClaim::Held(transaction) => TransactionClaim::Held(marker.lend(transaction)),
            lost => lost,
        })
    }
}

/// A store commits a transaction only together with an entry. This tombstone under a random key is that entry.
struct Marker {
    id: RecordId,
    write: Write,
}

impl Marker {
    fn new() -> Result<Self, StoreError> {
        let write = tombstone();
        let id = RecordId::new("observed", "", &write.version().to_string());
        Ok(Self { id: id.map_err(StoreError::unavailable)?, write })
    }

    fn lend(self, transaction: Box<dyn OpenTransaction>) -> Box<dyn OpenTransaction> {
        Box::new(Lent { transaction, marker: self })
    }
}

fn tombstone() -> Write {
    Write::settled(codec::tombstone(), Version::fresh(), Some(MARKER_LIFE))
}

struct Lent {
    transaction: Box<dyn OpenTransaction>,
    marker: Marker,
}

#[async_trait]
impl OpenTransaction for Lent {
    fn connection(&mut self) -> &mut (dyn Any + Send) {
        self.transaction.connection()
    }

    async fn commit(
        self: Box<Self>,
        _: &RecordId,
        _: Version,
        _: &Write,
        writes: HandlerWrites,
    ) -> Result<(), TransactionError> {
        let Marker { id, write } = &self.marker;
        self.transaction.commit(id, write.version(), &tombstone(), writes).await
    }

    async fn rollback(self: Box<Self>) -> Result<(), TransactionError> {
        self.transaction.rollback().await
    }
}
