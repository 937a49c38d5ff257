//! What a handler knows of its attempt, and can say about it.

use std::{
    any::Any,
    fmt, iter,
    sync::atomic::{AtomicBool, Ordering},
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
};

use bytes::Bytes;

use super::{
    context::Context,
    halt::{Cause, Halt},
    hold::{Hold, WriteError},
    outcome::{Effect, Ending, Exit, Marks, Mode, Outcome, Stop, UploadEvent, judge, would_commit},
    record::{CallerDigest, Step, derived_key, stable_key},
    rejections,
    reply::Reply,
    step_plan::Visits,
    telemetry,
};
use crate::{
    fingerprint::Fingerprint,
    rejection::Rejection,
    store::{RecordId, StoreError, Version},
};

/// A note is rewritten with every renewal, so it stays small.
const MAX_NOTE_BYTES: usize = 4096;

/// One run of a keyed operation.
///
/// The layer puts it in the extensions of each request that it has claimed, and a job's closure
/// gets it as its argument. With axum it is an extractor; take `Option<Attempt>` unless the route
/// [requires a key](crate::IdempotencyLayer::require_key).
///
/// ```
/// use tower_idempotency::{Attempt, NoteError};
///
/// async fn charge(attempt: Attempt) -> Result<String, NoteError> {
///     let provider_key = attempt.derived_key("charge");
///     attempt.save_note("provider=eu-1").await?;
///     // Call the provider with `provider_key` here.
///     attempt.set_resource_id("ch_1");
///     Ok(provider_key)
/// }
/// ```
#[derive(Clone)]
pub struct Attempt(Arc<Inner>);

struct Inner {
    hold: Hold,
    fingerprint: Fingerprint,
    number: u32,
    marks: Mutex<Marks>,
    /// It is made by the first step, so that other handlers do not pay for it.
    visits: OnceLock<Box<Mutex<Visits>>>,
    has_ended: AtomicBool,
    origin: Origin,
}

/// Where an attempt's request came from.
#[derive(Clone, Default)]
pub(crate) struct Origin {
    /// The attempt of a layer further out, which the request is already a part of.
    pub(crate) outer: Option<Attempt>,
    /// The settings of the layer that claims it, for the layers inside to compare with their own.
    pub(crate) layer: Option<Arc<dyn Any + Send + Sync>>,
    /// The request is only observed, so its attempt holds no key.
    pub(crate) is_dry_run: bool,
}

/// Tells one attempt from every other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AttemptId(Version);

impl Attempt {
    /// The idempotency key.
    pub fn key(&self) -> &str {
        self.id().key()
    }

    /// The scope; empty in a single-tenant application.
    pub fn scope(&self) -> &str {
        self.id().scope()
    }

    /// Which attempt this is, from 1. Every earlier one is confirmed to have had no effect outside
    /// its steps.
    pub fn number(&self) -> u32 {
        self.0.number
    }

    /// An idempotency key for the downstream call named `label`, in the form of a UUID.
    ///
    /// Every attempt at this operation gets the same one, and so does the reconciler, from
    /// [`Record::derived_key`](crate::Record::derived_key).
    pub fn derived_key(&self, label: &str) -> String {
        derived_key(self.id(), self.0.fingerprint, label)
    }

    /// Like [`derived_key`](Self::derived_key), but the same whatever the request's content.
    ///
    /// Use it in transactional mode. A crash there leaves no record, so nothing stops a retry with
    /// other content, or after a deploy that changed what counts as content.
    pub fn stable_key(&self, label: &str) -> String {
        stable_key(self.id(), label)
    }

    /// Names the resource that this attempt created, for conflicts and operators to point to. It is
    /// stored with the record's next write.
    ///
    /// As after a note, no status can then say that the attempt had no effect.
    pub fn set_resource_id(&self, id: impl Into<String>) {
        let id = id.into();
        self.0.hold.edit(|data| data.resource_id = Some(id));
        // A rollback undoes the resource too.
        if self.mode() != Mode::Transactional {
            self.marks().begin_work();
        }
    }

    /// Says what the effect is if the handler now returns, in place of what its status or error would
    /// mean. An [`Effect`] in the response's extensions still wins, and a panic or a stop is unknown.
    ///
    /// Mark just before returning. A mark that nothing happened lapses if the handler goes on to save
    /// a note or to succeed, but nothing can tell that it tried again and failed. With a timeout's
    /// status (408, 499, 504, `CANCELLED`, `DEADLINE_EXCEEDED`), any mark counts as unknown.
    pub fn mark(&self, effect: Effect) {
        self.marks().effect = Some(effect);
    }

    /// Stores a note of up to 4 KiB for the reconciler, in place of any earlier one. Once this
    /// returns `Ok`, the note survives a crash.
    ///
    /// A note means that work has begun. From then on no status can say that the attempt had no
    /// effect; only an explicit [`Effect`] can.
    ///
    /// # Errors
    ///
    /// If the note may not be stored. Do not go on to an effect that could only be found through it.
    pub async fn save_note(&self, note: impl Into<String>) -> Result<(), NoteError> {
        let note = note.into();
        if note.len() > MAX_NOTE_BYTES {
            return Err(NoteError::TooLong);
        }
        if self.mode() == Mode::Transactional {
            return Err(NoteError::InTransaction);
        }
        let checkpoint = self.0.hold.checkpoint(|data| {
            data.note = Some(note);
            self.marks().begin_work();
        });
        checkpoint.await.map_err(|error| match error {
            WriteError::Lost => NoteError::AttemptOver,
            WriteError::Store(error) => NoteError::Store(error),
        })
    }
}

impl Attempt {
    pub(super) fn new(hold: Hold, origin: Origin) -> Self {
        let (fingerprint, number) = hold.inspect(|data| (data.request.fingerprint, data.attempts));
        Self(Arc::new(Inner {
            hold,
            fingerprint,
            number,
            marks: Mutex::default(),
            visits: OnceLock::new(),
            has_ended: false.into(),
            origin,
        }))
    }

    pub(super) fn hold(&self) -> &Hold {
        &self.0.hold
    }

    pub(crate) fn id(&self) -> &RecordId {
        self.0.hold.id()
    }

    pub(crate) fn attempt_id(&self) -> AttemptId {
        AttemptId(self.0.hold.owner())
    }

    pub(crate) fn outer(&self) -> Option<&Self> {
        self.0.origin.outer.as_ref()
    }

    /// This attempt, and then those further out.
    pub(crate) fn with_outer_ones(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), |attempt| attempt.outer())
    }

    /// The caller that the key is bound to, if any.
    pub(crate) fn caller(&self) -> Option<CallerDigest> {
        self.0.hold.inspect(|data| data.request.extras().caller)
    }

    pub(crate) fn layer<T: Any>(&self) -> Option<&T> {
        self.0.origin.layer.as_ref()?.downcast_ref()
    }

    pub(crate) fn is_dry_run(&self) -> bool {
        self.0.origin.is_dry_run
    }

    /// A clone can outlive its handler, and then protects nothing.
    pub(crate) fn is_running(&self) -> bool {
        !self.0.has_ended.load(Ordering::Relaxed)
    }

    pub(crate) fn mode(&self) -> Mode {
        self.0.hold.context().settings.mode
    }

    /// Whether this attempt's record is in the store of `context`.
    pub(super) async fn is_claimed_on(&self, context: &Context) -> Result<bool, Rejection> {
        if self.0.hold.context().records.shares_store_with(&context.records) {
            return Ok(true);
        }
        let entry =
            context.records.entry(self.id()).await.map_err(rejections::store_unavailable)?;
        Ok(entry.is_some_and(|entry| self.0.hold.owns(&entry)))
    }

    /// The outcome of this attempt, now that its handler has ended.
    pub(crate) fn end(&self, ending: Ending) -> Outcome {
        self.0.has_ended.store(true, Ordering::Relaxed);
        let marks = self.marks_with_journal();
        // A handler can return after a halt, if it gives up waiting for the step that halted it.
        let halted = Ending::without_status(Exit::Stopped(Stop::Halted));
        let outcome =
            judge(self.mode(), if self.halted_by().is_some() { halted } else { ending }, marks);
        // The outer handler no longer has its own attempt, so it cannot say this itself.
        if let (Some(outer), Effect::Committed | Effect::Unknown) = (self.outer(), outcome.effect())
        {
            outer.marks().begin_work();
        }
        outcome
    }

    /// Whether `ending` commits, provided that the request's body is sound.
    pub(crate) fn would_commit(&self, ending: Ending) -> bool {
        would_commit(self.mode(), ending, self.marks_with_journal())
    }

    /// What to store for this attempt, which has committed, and whose handler gave `reply` for its retries.
    pub(crate) fn adopt(&self, reply: &Reply) -> Option<Bytes> {
        if let Some(id) = &reply.resource_id {
            self.set_resource_id(id);
        }
        let cause = if reply.protocol != self.0.hold.inspect(|data| data.request.protocol) {
            "it is of another protocol than the request"
        } else if reply.encoded.len() > self.0.hold.context().settings.max_response_size {
            "it is larger than max_response_size"
        } else {
            return Some(reply.encoded.clone());
        };
        tracing::error!(id = ?self.id(), cause, "a handler's reply for its retries is not stored");
        None
    }

    pub(crate) fn note_upload(&self, event: UploadEvent) {
        let finished_steps = self.marks_with_journal().finished_steps;
        let mut marks = self.marks();
        marks.upload = marks.upload.after(event, finished_steps);
    }

    fn marks_with_journal(&self) -> Marks {
        let mut marks = *self.marks();
        self.0.hold.inspect(|data| {
            marks.has_begun |= data.has_begun_steps();
            marks.has_step_in_doubt = data.steps().iter().any(Step::is_in_doubt);
            let finished = data.steps().iter().filter(|step| step.finished_at.is_some());
            marks.finished_steps = finished.count() as u32;
        });
        marks
    }

    pub(super) fn visits(&self) -> MutexGuard<'_, Visits> {
        self.0.visits.get_or_init(Box::default).lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lets no further step start. The handler is dropped once the steps that run have ended.
    pub(super) fn halt(&self, halt: Halt) {
        if halt.needs_a_person() {
            telemetry::step_failed(self.id(), &halt.step, &halt.cause);
        } else {
            tracing::info!(id = ?self.id(), step = halt.step, cause = %halt.cause, "a step must wait for a later attempt");
        }
        self.visits().halt.get_or_insert(halt);
    }

    pub(super) fn halted_by(&self) -> Option<Halt> {
        self.0.visits.get().and_then(|_| self.visits().halt.clone())
    }

    pub(super) fn must_stop(&self) -> bool {
        self.0.visits.get().is_some_and(|_| {
            let visits = self.visits();
            // The step around a nested one waits for it, and would never end.
            visits
                .halt
                .as_ref()
                .is_some_and(|halt| visits.running == 0 || halt.cause == Cause::Nested)
        })
    }

    fn marks(&self) -> MutexGuard<'_, Marks> {
        self.0.marks.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attempt").field("id", self.id()).field("number", &self.0.number).finish()
    }
}

/// Why [`Attempt::save_note`] failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum NoteError {
    /// The note is longer than 4 KiB.
    #[error("the note is longer than {MAX_NOTE_BYTES} bytes")]
    TooLong,
    /// The attempt has ended, or has lost its lease.
    #[error("the attempt has ended or has lost its lease")]
    AttemptOver,
    /// In transactional mode a crash rolls everything back, so no note could survive it.
    #[error("a note cannot be saved in transactional mode")]
    InTransaction,
    /// The store failed.
    #[error("the note may not have been stored")]
    Store(#[source] StoreError),
}
