//! How an attempt holds its key: its copy of the record, its one turn to write, and its lease.
//!
//! The hold is acquired, then supervises the handler, and is finished with an outcome. In transactional
//! mode an open transaction takes the place of the lease.

use std::{
    future::{pending, poll_fn},
    mem,
    panic::AssertUnwindSafe,
    pin::Pin,
    sync::{Mutex, MutexGuard, PoisonError},
    task::Poll,
    time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt, future::Either};
use tokio::{
    sync::watch,
    task::coop::unconstrained,
    time::{Instant, sleep, sleep_until},
};

use super::transaction::ClaimTransaction;
use crate::{
    decision::SOON,
    engine::{Engine, parts, telemetry},
    model::{
        data::{Data, Phase, Resumable, Terms},
        end::Outcome,
        ending::{Effect, Mode, Stop},
        journal::Journal,
        parts::Part,
        record::{Reading, Record},
        rejections,
        request::Request,
        undo::Course,
    },
    rejection::Rejection,
    store::{Entry, RecordId, StoreError, Version, Write, Written},
    timing::{Backoff, jittered, unix_millis, within},
};

/// How often one write follows a record that is found at another version, but still its owner's.
const MAX_CATCH_UPS: usize = 4;

/// A step may be waiting for the write that failed, so even a long lease retries soon.
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(2);

pub(crate) struct Hold {
    engine: Engine,
    id: RecordId,
    /// The version of the claiming write, which stays in the record as the owner's id.
    pub(super) owner: Version,
    /// The record as its owner wants it.
    data: Mutex<Data>,
    /// It is locked across each write, so that an owner's writes are made one at a time.
    stored: tokio::sync::Mutex<Stored>,
    /// When the last acknowledged write was sent. It is `None` without a lease: before the claim, in
    /// transactional mode, and once the record is someone else's.
    renewed_at: Mutex<Option<Instant>>,
    /// Only a resumable attempt has steps to save.
    saves: Option<watch::Sender<Saves>>,
    pub(super) transaction: Option<ClaimTransaction>,
    /// The store's clock when an earlier attempt's record was read, and this process's just after.
    read_at: Option<(u64, Instant)>,
    /// Where the operation's clock stood, and when. Only a resumable attempt has one.
    clock: Option<(u64, Instant)>,
}

/// What the owner knows of the store's copy.
#[derive(Default)]
pub(super) struct Stored {
    /// The version at which the record was last seen, or `None` if there was no entry.
    pub(super) version: Option<Version>,
    /// Whether the store has acknowledged the claim, and has not been seen to lose it since.
    pub(super) has_claim: bool,
    /// Whether a write has gone unanswered since then.
    pub(super) may_be_stale: bool,
    /// Whether a write that settles the record has gone unanswered.
    may_have_settled: bool,
    /// Whether the store has acknowledged the attempt's last write.
    has_end: bool,
    pub(super) unconfirmed_step: Option<Box<UnconfirmedStep>>,
    /// A part that has been sent, and may have landed. Nothing else can be sent under its name.
    unconfirmed_part: Option<Box<Part>>,
}

/// A transaction step whose commit has been sent, and is not in the owner's copy of the record yet.
pub(super) struct UnconfirmedStep {
    /// The version that the record has if the commit has landed.
    pub(super) version: Version,
    pub(super) name: String,
    pub(super) value: Bytes,
    pub(super) finished_at: u64,
}

pub(crate) enum WriteError {
    /// The attempt is over, or someone else has changed the record.
    Lost,
    Store(StoreError),
}

/// What became of an attempt's outcome.
pub(crate) struct Settled {
    /// How the attempt counts in metrics and budgets.
    pub(crate) effect: Effect,
    /// What the caller must get in place of the handler's answer.
    pub(crate) rejection: Option<Rejection>,
    /// Whether someone else had changed the record.
    pub(crate) is_lost: bool,
    /// The final write, if the store has not taken it yet.
    pub(crate) unwritten: Option<Box<Write>>,
}

impl Settled {
    pub(super) fn new(effect: Effect, rejection: Option<Rejection>) -> Self {
        Self { effect, rejection, is_lost: false, unwritten: None }
    }
}

/// Steps only change the owner's copy and ask for a save. The lease's keeper makes the write, once the
/// handler has nothing more to do. So one step's value and the next one's intent share a write, steps
/// that run side by side share theirs, and a step that is dropped cancels none.
#[derive(Clone, Copy, Default)]
struct Saves {
    /// How many saves have been asked for, and how many of those an acknowledged write covers.
    asked: u32,
    made: u32,
    /// Whether the keeper has gone, so that no more saves are made.
    is_closed: bool,
}

impl Saves {
    fn are_due(&self) -> bool {
        self.made < self.asked
    }
}

/// A write that restarts the lease if it is applied.
pub(super) struct Renewal {
    sent: Instant,
    /// How many saves had been asked for by then.
    covers: u32,
}

impl Hold {
    /// Prepares a claim on the record that `reading` shows. Nothing is written yet.
    pub(crate) fn new(
        engine: Engine,
        id: RecordId,
        request: &Request,
        reading: &Reading,
        resumable: Option<Resumable>,
    ) -> Self {
        let mut data = match reading.record() {
            Some(record) => record.stopped_data(),
            None => Data::unused(request.clone(), unix_millis()),
        };
        data.request.adopt_caller(request);
        let (settings, owner) = (&engine.settings(), Version::fresh());
        let is_resumable = settings.is_resumable();
        data.claim(Terms {
            owner,
            lease: settings.lease,
            reconciler: settings.reconciler_at(&data.request).map(|it| it.name.clone()),
            retention: engine.records().retention,
            resumable,
        });
        let clock = data.journal.as_ref().and_then(|journal| journal.clock).unwrap_or(0);
        Self {
            id,
            clock: is_resumable.then(|| (clock, Instant::now())),
            owner,
            data: data.into(),
            stored: Stored { version: reading.version(), ..Stored::default() }.into(),
            renewed_at: None.into(),
            saves: is_resumable.then(watch::Sender::default),
            transaction: engine.0.transactions.clone().map(ClaimTransaction::new),
            read_at: reading.record().map(|record| (record.read_at(), Instant::now())),
            engine,
        }
    }

    pub(crate) fn id(&self) -> &RecordId {
        &self.id
    }

    pub(crate) fn engine(&self) -> &Engine {
        &self.engine
    }

    /// Looks at the record as its owner has it.
    pub(crate) fn inspect<T>(&self, look: impl FnOnce(&Data) -> T) -> T {
        look(&self.data())
    }

    /// Writes the claim. The handler may run only if it is applied.
    pub(crate) async fn acquire(&self) -> Result<Written, StoreError> {
        match &self.transaction {
            // Boxed, here and below, so that a lease does not pay for the size of this future.
            Some(transaction) => Box::pin(transaction.acquire(self)).await,
            None => self.acquire_lease().await,
        }
    }

    /// Polls `handler` for as long as the key is held. When it may not go on, it is left where it
    /// stands, as in a crash.
    pub(crate) fn supervise<F: Future>(
        &self,
        handler: Pin<&mut F>,
    ) -> impl Future<Output = Result<F::Output, Stop>> {
        if self.transaction.is_none() {
            return Either::Left(self.supervise_under_lease(handler));
        }
        let handler = AssertUnwindSafe(handler).catch_unwind();
        let ended = within(self.engine.settings().run_timeout, handler);
        Either::Right(ended.map(|it| it.ok_or(Stop::RanTooLong)?.map_err(|_| Stop::Panicked)))
    }

    /// Records `outcome`, with `reply` if it is committed. The lease need not be live, because the write
    /// is conditional on the version.
    pub(crate) async fn finish(&self, outcome: Outcome, reply: Bytes) -> Settled {
        if let Some(transaction) = &self.transaction {
            return Box::pin(transaction.finish(self, outcome, reply)).await;
        }
        self.update_saves(|saves| saves.is_closed = true);
        match outcome {
            Outcome::Unknown(doubt) => {
                tracing::warn!(id = ?self.id, doubt = doubt.as_str(), "an attempt's effect is unknown");
            }
            Outcome::Interrupted => telemetry::interrupted(&self.id),
            _ => {}
        }
        let mut settled = match self.close(|data| data.end(outcome, reply)).await {
            Ok(unwritten) => {
                if self.inspect(|data| data.phase.is_unsettled() && data.course().is_back()) {
                    self.engine.wake(&self.id);
                }
                Settled { unwritten, ..Settled::new(outcome.effect(), None) }
            }
            Err(_) => {
                self.report_dropped_outcome();
                Settled { is_lost: true, ..Settled::new(outcome.effect(), Some(self.unfinished())) }
            }
        };
        // "Cancelled" is final and a wait may be answered 202, so neither is told unless the store has it.
        let is_promise =
            self.inspect(|data| matches!(data.phase, Phase::Cancelled | Phase::Waiting));
        if is_promise && (settled.is_lost || settled.unwritten.is_some()) {
            settled.rejection = Some(rejections::interrupted(None));
        }
        settled
    }
}

/// The owner's writes.
impl Hold {
    pub(super) fn data(&self) -> MutexGuard<'_, Data> {
        self.data.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The same, with its clock brought up to date for a write.
    pub(super) fn current_data(&self) -> MutexGuard<'_, Data> {
        let mut data = self.data();
        if let Some(clock) = data.journal.as_mut().and_then(|journal| journal.clock.as_mut()) {
            *clock = self.now();
        }
        data
    }

    /// Changes the owner's copy of the record, unless the attempt has ended. Nothing is written.
    pub(crate) fn edit<T>(&self, change: impl FnOnce(&mut Data) -> T) -> Option<T> {
        let mut data = self.data();
        matches!(data.phase, Phase::InFlight { .. }).then(|| change(&mut data))
    }

    /// Waits for the turn to write.
    pub(super) async fn turn(&self) -> tokio::sync::MutexGuard<'_, Stored> {
        self.stored.lock().await
    }

    /// The write that claims the record.
    pub(crate) fn claim(&self) -> Write {
        self.engine.records().encode(&self.id, &self.data(), self.owner)
    }

    /// The record as it stands, under a new version.
    pub(crate) fn snapshot(&self) -> Write {
        self.engine.records().encode(&self.id, &self.current_data(), Version::fresh())
    }

    pub(crate) fn owns(&self, entry: &Entry) -> bool {
        self.decode(entry).is_some_and(|record| self.is_owner_of(&record))
    }

    fn is_owner_of(&self, record: &Record) -> bool {
        matches!(record.data.phase, Phase::InFlight { owner, .. } if owner == self.owner)
    }

    fn decode(&self, entry: &Entry) -> Option<Record> {
        self.engine.records().decode(&self.id, entry.clone()).ok()?
    }

    /// Ends the attempt by `change`, and tries once to write that. Gives the write back if the
    /// store failed, and an error if the record is someone else's.
    pub(crate) async fn close(
        &self,
        change: impl FnOnce(&mut Data),
    ) -> Result<Option<Box<Write>>, WriteError> {
        let mut stored = self.turn().await;
        change(&mut self.data());
        if let Some(part) = stored.unconfirmed_part.take() {
            self.data().spent_parts.add(part.name);
        }
        let mut write = self.snapshot();
        match self.write(&mut stored, &mut write).await {
            Ok(()) => {
                stored.has_end = true;
                Ok(None)
            }
            Err(WriteError::Store(_)) => Ok(Some(Box::new(write))),
            Err(lost) => Err(lost),
        }
    }

    /// Frees a claim whose handler never started, whether or not that claim has landed. If it has
    /// not, this write takes its place, so that it cannot land later.
    pub(crate) async fn withdraw(&self) {
        // A transaction rolls back by itself.
        if self.transaction.is_none()
            && let Ok(Some(write)) = self.close(Data::withdraw).await
        {
            let _ = self.write_until_answered(*write).await;
        }
        self.remove_spent_parts().await;
    }

    /// Retries the write of an outcome, until the store has taken it or never will.
    pub(crate) async fn keep_writing(&self, write: Write) {
        if self.write_until_answered(write).await.is_err() {
            self.report_dropped_outcome();
        }
        self.remove_spent_parts().await;
    }

    /// Retries a final write that failed, until the store answers.
    ///
    /// The attempt keeps its place among the operations meanwhile, and the write counts as buffered.
    /// So what waits here is bounded, and crowds out new work instead of being forgotten.
    async fn write_until_answered(&self, mut write: Write) -> Result<(), WriteError> {
        let unwritten = &self.engine.0.operations.unwritten;
        unwritten.insert(self.owner, (self.id.clone(), self.data().phase.name()));
        let _counted = self.engine.count_as_buffered(self.id.scope(), write.bytes().clone());
        let mut backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(1));
        let written = loop {
            sleep(jittered(backoff.next())).await;
            let _pass = self.engine.records().breaker.pass().await;
            match self.write(&mut *self.turn().await, &mut write).await {
                Err(WriteError::Store(error)) if !error.is_refused() => {}
                written => break written,
            }
        };
        self.turn().await.has_end = written.is_ok();
        unwritten.remove(&self.owner);
        written
    }

    /// An attempt that had no effect cannot have doubled one.
    fn report_dropped_outcome(&self) {
        let data = self.data();
        if !matches!(data.phase, Phase::Failed | Phase::Released) {
            telemetry::outcome_dropped(&self.id, data.phase.name());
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
    async fn write(&self, stored: &mut Stored, write: &mut Write) -> Result<(), WriteError> {
        for _ in 0..MAX_CATCH_UPS {
            stored.may_be_stale = true;
            match self.engine.records().put(&self.id, stored.version, write).await {
                Ok(Written::Applied) => {
                    self.found_own(stored, write.version(), write.version());
                    return Ok(());
                }
                Ok(Written::Mismatch(Some(entry))) => {
                    if self.catch_up(stored, write, &entry)? {
                        return Ok(());
                    }
                }
                Ok(Written::Mismatch(None)) => {
                    Box::pin(self.put_back_parts()).await.map_err(WriteError::Store)?;
                    self.put_back(stored, write);
                }
                Ok(Written::Locked) => break,
                Err(error) => self.after_failure(stored, write, error)?,
            }
        }
        Err(WriteError::Store(StoreError::unavailable("the record is locked or keeps changing")))
    }

    /// Prepares to write over `entry`, which was found instead. Gives `true` if it is `write` itself,
    /// which has landed unheard and has been rewritten since.
    fn catch_up(
        &self,
        stored: &mut Stored,
        write: &mut Write,
        entry: &Entry,
    ) -> Result<bool, WriteError> {
        match self.decode(entry) {
            Some(record) if record.version() == write.version() || self.is_owner_of(&record) => {
                let has_landed = record.version() == write.version();
                // A cancel leaves its request in the record, and the claim as it was.
                let is_asked = record.data.course() == &Course::UndoAsked(None);
                let is_cancelled = is_asked && self.data().ask_to_cancel().1;
                if self.found_own(stored, entry.version(), record.version()) || is_cancelled {
                    *write = self.snapshot();
                }
                Ok(has_landed)
            }
            None if self.must_renew_tombstone(entry) => {
                (stored.version, *write) = (Some(entry.version()), self.snapshot());
                Ok(false)
            }
            _ => Err(WriteError::Lost),
        }
    }

    /// The store has lost the record. Putting it back keeps a retry from running.
    fn put_back(&self, stored: &mut Stored, write: &mut Write) {
        if mem::take(&mut stored.has_claim) {
            telemetry::record_vanished(&self.id);
        }
        self.data().note_vanishing();
        // The response may have landed unheard, and an operator may have erased it.
        if stored.may_have_settled && matches!(self.data().phase, Phase::Committed(_)) {
            self.data().redact();
        }
        (stored.version, *write) = (None, self.snapshot());
    }

    /// Prepares a smaller write if the store will never take this outcome, and otherwise fails.
    fn after_failure(
        &self,
        stored: &mut Stored,
        write: &mut Write,
        error: StoreError,
    ) -> Result<(), WriteError> {
        stored.may_have_settled |= !write.is_unsettled() && !error.changed_nothing();
        let has_ended = !matches!(self.data().phase, Phase::InFlight { .. });
        if !(error.is_refused() && has_ended && self.data().shed()) {
            return Err(WriteError::Store(error));
        }
        *write = self.snapshot();
        Ok(())
    }

    /// Notes that the store is at `version`, and that its last change is this owner's write of `written`.
    /// If that is a step's commit, the step joins the owner's copy, or the next write would erase it.
    /// Gives whether it was one.
    pub(super) fn found_own(
        &self,
        stored: &mut Stored,
        version: Version,
        written: Version,
    ) -> bool {
        (stored.version, stored.may_be_stale) = (Some(version), false);
        // Under any other version, that commit can no longer land.
        let step = stored.unconfirmed_step.take().filter(|step| step.version == written);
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
            && entry.age() > self.engine.records().timeout
            && matches!(self.engine.records().decode(&self.id, entry.clone()), Ok(None))
    }

    /// The answer for a caller whose attempt has left its operation unfinished.
    pub(crate) fn unfinished(&self) -> Rejection {
        let (data, settings) = (self.data(), &self.engine.settings());
        match (data.blocking_step(), settings.mode, &data.phase) {
            (Some(step), ..) => rejections::blocked_at(step),
            (None, _, Phase::Waiting) => {
                let left = data.journal.as_ref().map_or(SOON, |journal| journal.wakes_in());
                rejections::waiting(&data, Some(rejections::poll_after(&data.phase, left)))
            }
            (None, _, Phase::Cancelled) => rejections::cancelled(),
            (None, _, Phase::Unconfirmed(_)) if data.journal.is_some() => {
                rejections::reconcile_required(None)
            }
            (None, Mode::Resumable, phase) if data.journal.is_some() || !phase.is_unsettled() => {
                rejections::interrupted(None)
            }
            (None, ..) => {
                let reconciler = settings.reconciler_at(&data.request);
                rejections::reconcile_required(reconciler.map(|it| it.quiet_period.max(SOON)))
            }
        }
    }
}

/// The lease: a record in flight, which its owner keeps rewriting.
impl Hold {
    async fn acquire_lease(&self) -> Result<Written, StoreError> {
        let mut stored = self.turn().await;
        let (records, sent) = (self.engine.records(), Instant::now());
        let _pass = records.breaker.try_pass(&self.id).await?;
        if self.saves.is_some() {
            // Only a claim keeps its parts from being removed, so nothing that steps depend on moves before it.
            let request = self.inspect(|data| {
                data.journal.as_ref().filter(|it| it.step_count() == 0)?.request_part(self.owner)
            });
            stored.unconfirmed_part = request.map(Box::new);
            // Nothing is claimed if this fails, so there is nothing to withdraw.
            Box::pin(self.write_part(&mut stored)).await.map_err(StoreError::not_sent)?;
        }
        // The store gives up a little before the timeout does, so that it can say "not sent".
        let claim = self.claim().with_send_by(sent + records.timeout / 5 * 4);
        let written = records.put(&self.id, stored.version, &claim).await?;
        if let Written::Applied = written {
            (stored.version, stored.has_claim) = (Some(self.owner), true);
            *self.renewed_at() = Some(sent);
            if self.has_lapsed() {
                let error = StoreError::unavailable("the claim took longer than the lease");
                records.breaker.report("insert", &error);
                return Err(error);
            }
        }
        Ok(written)
    }

    /// Runs `handler` under a lease that was live a moment ago.
    fn supervise_under_lease<F: Future>(
        &self,
        handler: Pin<&mut F>,
    ) -> impl Future<Output = Result<F::Output, Stop>> {
        let mut handler = AssertUnwindSafe(handler).catch_unwind();
        // A handler that is ready at once needs no timers.
        let mut keeper = None;
        poll_fn(move |cx| {
            // This asks the clock and not a timer. After the process has been paused, the handler's
            // own timer may fire before the lease's.
            if keeper.is_some() && self.has_lapsed() {
                return Poll::Ready(Err(Stop::LeaseLapsed));
            }
            if let Poll::Ready(result) = handler.poll_unpin(cx) {
                return Poll::Ready(result.map_err(|_| Stop::Panicked));
            }
            // Unconstrained, so that a busy handler cannot use up the turn that renewal needs.
            let keeper = keeper.get_or_insert_with(|| Box::pin(unconstrained(self.keep())));
            keeper.as_mut().poll(cx).map(Err)
        })
    }

    /// Changes the record in flight, and waits until the change would survive a crash.
    pub(crate) async fn checkpoint(
        &self,
        change: impl FnOnce(&mut Data),
    ) -> Result<(), WriteError> {
        let mut stored = self.turn().await;
        if self.has_lapsed() {
            return Err(WriteError::Lost);
        }
        self.edit(change).ok_or(WriteError::Lost)?;
        self.renew(&mut stored).await
    }

    /// Keeps the lease, and ends with the reason to stop the handler.
    async fn keep(&self) -> Stop {
        tokio::select! {
            biased;
            () = sleep(self.engine.settings().run_timeout) => Stop::RanTooLong,
            () = self.renew_until_lost() => Stop::LeaseLapsed,
            () = self.lapse() => Stop::LeaseLapsed,
        }
    }

    async fn renew_until_lost(&self) {
        let lease = self.engine.settings().lease;
        loop {
            let Some(renewed_at) = *self.renewed_at() else { return };
            tokio::select! {
                biased;
                () = self.until_saves(Saves::are_due) => {}
                () = sleep_until(renewed_at + lease / 3) => {}
            }
            let mut stored = self.turn().await;
            // Whoever had the turn may have done the work.
            if self.is_due()
                && let Err(WriteError::Store(_)) = self.renew(&mut stored).await
            {
                drop(stored);
                sleep(jittered(lease / 20).min(LONGEST_RETRY_PAUSE)).await;
            }
        }
    }

    /// Whether the lease is a third gone, or a step waits for a save.
    pub(crate) fn is_due(&self) -> bool {
        self.saves().are_due()
            || self.renewed_at().is_none_or(|at| at.elapsed() >= self.engine.settings().lease / 3)
    }

    /// Rewrites the record, which restarts its lease.
    pub(super) async fn renew(&self, stored: &mut Stored) -> Result<(), WriteError> {
        self.write_parts(stored).await.map_err(WriteError::Store)?;
        let renewal = self.begin_renewal();
        let result = self.write(stored, &mut self.snapshot()).await;
        match result {
            Ok(()) => self.end_renewal(renewal),
            Err(WriteError::Lost) => *self.renewed_at() = None,
            Err(WriteError::Store(_)) => {}
        }
        result
    }

    /// Call this before the record is encoded.
    pub(super) fn begin_renewal(&self) -> Renewal {
        Renewal { sent: Instant::now(), covers: self.saves().asked }
    }

    pub(super) fn end_renewal(&self, Renewal { sent, covers }: Renewal) {
        *self.renewed_at() = Some(sent);
        self.update_saves(|saves| saves.made = saves.made.max(covers));
    }

    async fn lapse(&self) {
        while let Some(deadline) = self.deadline().filter(|&at| Instant::now() < at) {
            sleep_until(deadline).await;
        }
    }

    /// When the owner must stop. Others count the lease from when the store applied the write. The
    /// owner counts from when it sent it, and leaves a tenth for clocks that run at other rates.
    fn deadline(&self) -> Option<Instant> {
        Some((*self.renewed_at())? + self.engine.settings().lease / 10 * 9)
    }

    pub(crate) fn has_lapsed(&self) -> bool {
        self.deadline().is_none_or(|deadline| Instant::now() >= deadline)
    }

    fn renewed_at(&self) -> MutexGuard<'_, Option<Instant>> {
        self.renewed_at.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The parts of the journal.
impl Hold {
    /// Moves out of the record what has grown too large to be written again and again.
    pub(super) async fn write_parts(&self, stored: &mut Stored) -> Result<(), StoreError> {
        loop {
            if stored.unconfirmed_part.is_none() {
                stored.unconfirmed_part = self.data().next_part(self.owner).map(Box::new);
            }
            if stored.unconfirmed_part.is_none() || !Box::pin(self.write_part(stored)).await? {
                return Ok(());
            }
        }
    }

    /// Writes the unconfirmed part, and gives whether the journal now points to it.
    async fn write_part(&self, stored: &mut Stored) -> Result<bool, StoreError> {
        let Some(part) = &stored.unconfirmed_part else { return Ok(false) };
        match parts::write(self.engine.records(), &self.id, part).await {
            // A store that has no room for a new entry may still take a larger record.
            Err(error) if error.is_full() || error.is_refused() => return Ok(false),
            written => written?,
        }
        let mut data = self.data();
        let both = data.journal.as_mut().zip(stored.unconfirmed_part.take());
        Ok(both.map(|(journal, part)| journal.point_to(*part)).is_some())
    }

    async fn put_back_parts(&self) -> Result<(), StoreError> {
        let part = self.data().part_for_lost_ones(Version::fresh());
        if let Some(part) = &part {
            parts::write(self.engine.records(), &self.id, part).await?;
        }
        self.data().replace_parts(part.map(|part| part.name));
        Ok(())
    }

    pub(crate) fn has_spent_parts(&self) -> bool {
        !self.data().spent_parts.is_empty()
    }

    /// It does nothing before the store has the attempt's end. A part that cannot be removed is left to
    /// recovery, here and below.
    pub(crate) async fn remove_spent_parts(&self) {
        if self.turn().await.has_end {
            let spent = self.data().spent_parts.clone();
            let _ = parts::remove(self.engine.records(), &self.id, spent).await;
        }
    }

    /// Removes what was written for a claim that has not landed.
    pub(crate) async fn remove_own_parts(&self) {
        let own = self.inspect(|data| Some(data.journal.as_ref()?.parts.written_by(self.owner)));
        let _ = parts::remove(self.engine.records(), &self.id, own.unwrap_or_default()).await;
    }
}

/// What steps need.
impl Hold {
    /// [Edits](Self::edit) the record, and has it written as soon as the handler waits for anything.
    pub(crate) fn edit_and_save(&self, change: impl FnOnce(&mut Data)) {
        if self.edit(change).is_some() {
            self.update_saves(|saves| saves.asked += 1);
        }
    }

    /// Edits the journal, and starts the operation's clock.
    pub(crate) fn edit_journal(&self, change: impl FnOnce(&mut Journal)) {
        self.edit(|data| {
            let journal = data.journal.as_mut()?;
            journal.clock.get_or_insert(self.now());
            change(journal);
            Some(())
        });
    }

    /// The operation's clock, in milliseconds.
    pub(crate) fn now(&self) -> u64 {
        self.clock
            .map_or(0, |(then, since)| then.saturating_add(since.elapsed().as_millis() as u64))
    }

    /// Waits for the saves that have been asked for. If the store stays away, the lease lapses first.
    pub(crate) async fn until_saved(&self) {
        let asked = self.saves().asked;
        self.until_saves(|saves| saves.made >= asked).await;
    }

    /// Waits until the attempt's outcome is about to be written.
    pub(crate) async fn until_finishing(&self) {
        self.until_saves(|saves| saves.is_closed).await;
    }

    /// Has the handler polled again, which a step in another task cannot otherwise cause.
    pub(crate) fn wake(&self) {
        self.update_saves(|_| {});
    }

    /// Ends at the next [`wake`](Self::wake) or save after this call.
    pub(crate) fn until_woken(&self) -> impl Future<Output = ()> + use<> {
        let changes = self.saves.as_ref().map(watch::Sender::subscribe);
        async {
            match changes {
                Some(mut changes) => drop(changes.changed().await),
                None => pending().await,
            }
        }
    }

    /// What is left of the quiet period of the step `name`. As with the lease, a tenth of the
    /// time that this process has counted is not trusted.
    pub(crate) fn quiet_left(&self, name: &str, quiet_period: Duration) -> Duration {
        let now = self
            .read_at
            .map_or(0, |(at, since)| at + (since.elapsed() / 10 * 9).as_micros() as u64);
        self.inspect(|data| {
            data.step(name).map_or(quiet_period, |step| step.quiet_left(quiet_period, now))
        })
    }

    fn saves(&self) -> Saves {
        self.saves.as_ref().map_or_else(Saves::default, |saves| *saves.borrow())
    }

    fn update_saves(&self, change: impl FnOnce(&mut Saves)) {
        if let Some(saves) = &self.saves {
            saves.send_modify(change);
        }
    }

    async fn until_saves(&self, holds: impl FnMut(&Saves) -> bool) {
        match &self.saves {
            Some(saves) => drop(saves.subscribe().wait_for(holds).await),
            None => pending().await,
        }
    }
}
