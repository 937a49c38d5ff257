//! An owner's writes to its record.

use std::{
    mem,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use bytes::Bytes;
use tokio::time::sleep;

use crate::{
    decision::SOON,
    engine::{
        context::Context,
        outcome::{Effect, Mode},
        record::{Change, Data, Phase, codec},
        rejections, telemetry,
        timing::{Backoff, jittered},
    },
    rejection::Rejection,
    store::{Entry, RecordId, StoreError, Version, Write, Written},
};

/// How often one write follows a record that is found at another version, but still its owner's.
const MAX_CATCH_UPS: usize = 4;

pub(super) struct Writer {
    pub(super) context: Arc<Context>,
    pub(super) id: RecordId,
    /// The version of the claiming write, which stays in the record as the owner's id.
    pub(super) owner: Version,
    /// The record as its owner wants it.
    data: Mutex<Data>,
    /// It is locked across each write, so that an owner's writes are made one at a time.
    stored: tokio::sync::Mutex<Stored>,
}

/// What the owner knows of the store's copy.
pub(super) struct Stored {
    /// The version at which the record was last seen, or `None` if there was no entry.
    pub(super) version: Option<Version>,
    /// Whether the store has acknowledged the claim, and has not been seen to lose it since.
    pub(super) has_claim: bool,
    /// Whether a write has gone unanswered since then.
    pub(super) may_be_stale: bool,
    pub(super) unconfirmed_step: Option<Box<UnconfirmedStep>>,
}

/// A transaction step whose commit has been sent, and is not in the owner's copy of the record yet.
pub(super) struct UnconfirmedStep {
    /// The version that the record has if the commit has landed.
    pub(super) version: Version,
    pub(super) name: String,
    pub(super) value: Bytes,
    pub(super) finished_at: u64,
}

pub(in crate::engine) enum WriteError {
    /// The attempt is over, or someone else has changed the record.
    Lost,
    Store(StoreError),
}

/// What became of an attempt's outcome.
pub(in crate::engine) struct Settled {
    /// How the attempt counts in metrics and budgets.
    pub(in crate::engine) effect: Effect,
    /// What the caller must get in place of the handler's answer.
    pub(in crate::engine) rejection: Option<Rejection>,
    /// Whether someone else had changed the record.
    pub(in crate::engine) is_lost: bool,
    /// The final write, if the store has not taken it yet.
    pub(in crate::engine) unwritten: Option<Box<Write>>,
}

impl Settled {
    pub(super) fn new(effect: Effect, rejection: Option<Rejection>) -> Self {
        Self { effect, rejection, is_lost: false, unwritten: None }
    }
}

impl Writer {
    pub(super) fn new(
        context: Arc<Context>,
        id: RecordId,
        owner: Version,
        data: Data,
        version: Option<Version>,
    ) -> Self {
        Self {
            context,
            id,
            owner,
            data: data.into(),
            stored: Stored {
                version,
                has_claim: false,
                may_be_stale: false,
                unconfirmed_step: None,
            }
            .into(),
        }
    }

    pub(super) fn data(&self) -> MutexGuard<'_, Data> {
        self.data.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the owner's copy of the record, unless the attempt has ended. Nothing is written.
    pub(super) fn edit<T>(&self, change: impl FnOnce(&mut Data) -> T) -> Option<T> {
        let mut data = self.data();
        matches!(data.phase, Phase::InFlight { .. }).then(|| change(&mut data))
    }

    /// Waits for the turn to write.
    pub(super) async fn turn(&self) -> tokio::sync::MutexGuard<'_, Stored> {
        self.stored.lock().await
    }

    /// The write that claims the record.
    pub(super) fn claim(&self) -> Write {
        self.context.records.encode(&self.id, &self.data(), self.owner)
    }

    /// The record as it stands, under a new version.
    pub(super) fn snapshot(&self) -> Write {
        self.context.records.encode(&self.id, &self.data(), Version::fresh())
    }

    pub(super) fn owns(&self, entry: &Entry) -> bool {
        let opened = self.context.records.keys.open(&self.id, entry.bytes());
        let data = opened.and_then(|bytes| codec::decode(&bytes));
        matches!(data, Ok(Some(Data { phase: Phase::InFlight { owner, .. }, .. })) if owner == self.owner)
    }

    /// Ends the attempt with `change`, and tries once to write that. Gives the write back if the
    /// store failed, and an error if the record is someone else's.
    pub(super) async fn close(&self, change: Change) -> Result<Option<Box<Write>>, WriteError> {
        let mut stored = self.turn().await;
        self.data().apply(change);
        let mut write = self.snapshot();
        match self.write(&mut stored, &mut write).await {
            Ok(()) => Ok(None),
            Err(WriteError::Store(_)) => Ok(Some(Box::new(write))),
            Err(lost) => Err(lost),
        }
    }

    /// Frees a claim whose handler never started, whether or not that claim has landed. If it has
    /// not, this write takes its place, so that it cannot land later.
    pub(super) async fn withdraw(&self) {
        if let Ok(Some(write)) = self.close(Change::Withdraw).await {
            self.keep_writing(*write).await;
        }
    }

    /// Retries a final write that failed, until the store answers.
    ///
    /// The attempt keeps its place among the operations meanwhile, and the write counts as buffered.
    /// So what waits here is bounded, and crowds out new work instead of being forgotten.
    pub(super) async fn keep_writing(&self, mut write: Write) {
        let Context { records, operations, .. } = &*self.context;
        let _listed =
            operations.list_unwritten(self.owner, self.id.clone(), self.data().phase.name());
        let _counted = self.context.count_as_buffered(self.id.scope(), write.bytes().clone());
        let mut backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(1));
        loop {
            sleep(jittered(backoff.next())).await;
            let _pass = records.health.pass().await;
            let written = self.write(&mut *self.turn().await, &mut write).await;
            if !matches!(written, Err(WriteError::Store(_))) {
                return;
            }
        }
    }

    /// Writes, if the record is still this owner's.
    ///
    /// # Lost replies
    ///
    /// A write that fails may still land, so the owner's idea of the version can be out of date:
    ///
    /// 1. The record is at version A. The owner sends a renewal, B over A, and the call times out.
    /// 2. The store applies it all the same.
    /// 3. The owner sends its outcome, C over A. That is a mismatch, and the store shows B.
    /// 4. B is in flight under this owner's id, so the owner sends C over B, which is applied.
    ///
    /// Had B arrived after C instead, it would have found C in place of A, and changed nothing.
    ///
    /// # Versions never come back
    ///
    /// If `write` may have landed and then been replaced or removed, it is given a new version. The old
    /// one, once back, would let in any late write that is conditional on it.
    pub(super) async fn write(
        &self,
        stored: &mut Stored,
        write: &mut Write,
    ) -> Result<(), WriteError> {
        for _ in 0..MAX_CATCH_UPS {
            stored.may_be_stale = true;
            let written = self.context.records.put(&self.id, stored.version, write).await;
            match written.map_err(WriteError::Store)? {
                Written::Applied => {
                    self.found_own(stored, write.version());
                    return Ok(());
                }
                Written::Mismatch(Some(entry)) if self.owns(&entry) => {
                    if self.found_own(stored, entry.version()) {
                        *write = self.snapshot();
                    }
                }
                Written::Mismatch(Some(entry)) if self.must_renew_tombstone(&entry) => {
                    (stored.version, *write) = (Some(entry.version()), self.snapshot());
                }
                Written::Mismatch(Some(_)) => return Err(WriteError::Lost),
                // The store has lost the record. Putting it back keeps a retry from running.
                Written::Mismatch(None) => {
                    if mem::take(&mut stored.has_claim) {
                        telemetry::record_vanished(&self.id);
                    }
                    self.data().note_vanishing();
                    (stored.version, *write) = (None, self.snapshot());
                }
                Written::Locked => break,
            }
        }
        Err(WriteError::Store(StoreError::unavailable("the record is locked or keeps changing")))
    }

    /// Notes that the store has this owner's write of `version`. If that is a step's commit, the step
    /// joins the owner's copy, or the next write would erase it. Gives whether it was one.
    pub(super) fn found_own(&self, stored: &mut Stored, version: Version) -> bool {
        (stored.version, stored.may_be_stale) = (Some(version), false);
        // Under any other version, that commit can no longer land.
        let step = stored.unconfirmed_step.take().filter(|step| step.version == version);
        step.map(|step| self.data().finish_step(&step.name, Some(step.value), step.finished_at))
            .is_some()
    }

    /// Whether this owner is freeing the key, and has found another's tombstone that is too old to
    /// rely on: once it expires, this owner's claim could still land.
    ///
    /// A recent tombstone is good enough. After an outage, many failed claims on one key are withdrawn
    /// at once, and they would otherwise keep replacing each other's.
    fn must_renew_tombstone(&self, entry: &Entry) -> bool {
        self.data().is_free()
            && entry.age() > self.context.records.timeout
            && matches!(codec::decode(entry.bytes()), Ok(None))
    }

    /// The answer for a caller whose attempt has left its operation unfinished.
    pub(super) fn unfinished(&self) -> Rejection {
        let (data, settings) = (self.data(), &self.context.settings);
        match (data.blocking_step(), settings.mode, &data.phase) {
            (Some(step), ..) => rejections::blocked_at(step),
            (None, Mode::Resumable, Phase::Unconfirmed(_)) => rejections::reconcile_required(None),
            (None, Mode::Resumable, _) => rejections::interrupted(),
            (None, ..) => {
                let reconciler = settings.reconciler_at(&data.request);
                rejections::reconcile_required(reconciler.map(|it| it.quiet_period.max(SOON)))
            }
        }
    }
}
