//! What a handler knows of its attempt, and can say about it.

pub(super) mod hold;
pub(super) mod transaction;

use std::{
    any::Any,
    fmt,
    future::poll_fn,
    iter,
    pin::Pin,
    sync::atomic::{AtomicBool, Ordering},
    sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError},
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::task::AtomicWaker;
use tokio::task;

use self::{
    hold::{Hold, WriteError},
    transaction::{SharedTransaction, TransactionUnavailable},
};
use super::{
    Engine,
    routes::Habit,
    steps::{self, Steps, Undo},
    telemetry,
};
use crate::{
    fingerprint::Fingerprint,
    model::{
        data::{Data, Doubt, Resumable},
        end::{End, Outcome, end},
        ending::{Effect, Ending, Hint, Marks, Mode, Reach, Upload, UploadEvent},
        journal::Journal,
        plan::Visits,
        record::Reading,
        rejections::{self, Cause, Halt},
        request::{CallerDigest, Protocol, Request, derived_key, stable_key},
        resolution::Reply,
        undo::Course,
    },
    rejection::Rejection,
    store::{RecordId, StoreError, Version},
    timing::millis,
};

/// A note is rewritten with every renewal, so it stays small.
const MAX_NOTE_BYTES: usize = 4096;

const WITHOUT_MODE: &str = "this route is resumable or transactional, but its handler took neither \
                            Steps nor a transaction, so its outcome was judged as in plain mode";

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
    /// In the order in which they were registered.
    undos: Mutex<Vec<Undo>>,
    /// That of the handler, as of the last time that it waited.
    waker: AtomicWaker,
    /// For the journal, which a record gets only once its handler is known to take steps.
    kept_request: Option<Bytes>,
    has_ended: AtomicBool,
    origin: Origin,
    start: OnceLock<Start>,
}

/// How things stood before the handler began, which shows what it has given to other tasks.
struct Start {
    task: Option<task::Id>,
    clones: usize,
}

/// Where an attempt's request came from.
#[derive(Clone, Default)]
pub(crate) struct Origin {
    /// The attempt of a layer further out, which the request is already a part of.
    pub(crate) outer: Option<Attempt>,
    /// The settings of the layer that claims it, for the layers inside to compare with their own.
    pub(crate) layer: Option<Arc<dyn Any + Send + Sync>>,
    /// Stands for the handler, where the mode depends on it: a method and a pattern, or a job's name.
    pub(crate) route: Option<String>,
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
        self.reach(Reach::Anything);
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
        let mut marks = self.marks();
        marks.has_named_resource = true;
        marks.go_on();
    }

    /// Says what the effect is if the handler now returns, in place of what its status or error would
    /// mean. An [`Effect`] in the response's extensions still wins, and a panic or a stop is unknown.
    ///
    /// A mark that nothing happened is about the past. It lapses if the handler then waits for anything,
    /// saves a note or begins a successful response, so make it the last thing that the handler does. With a
    /// timeout's status (408, 499, 504, `CANCELLED`, `DEADLINE_EXCEEDED`), any mark counts as unknown.
    pub fn mark(&self, effect: Effect) {
        self.marks().mark(effect);
        // If this is a task that the handler waits for, that shows whether the task goes on.
        self.0.waker.wake();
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
        if self.mode() == Mode::Transactional || steps::is_inside_transaction(self) {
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

    /// Borrows the transaction that holds this attempt's record. Drop it before the handler returns.
    ///
    /// # Errors
    ///
    /// Outside transactional mode, while it is already borrowed, after the attempt, and if the store
    /// lends another type than `C`.
    pub fn shared_transaction<C: Any>(
        &self,
    ) -> Result<SharedTransaction<C>, TransactionUnavailable> {
        SharedTransaction::borrow(self.hold()).inspect(|_| self.use_mode(Habit::Asks))
    }

    /// The same, on a [`PostgresStore`](crate::PostgresStore).
    ///
    /// # Errors
    ///
    /// As [`shared_transaction`](Self::shared_transaction).
    #[cfg(feature = "postgres")]
    pub fn transaction(&self) -> Result<transaction::Transaction, TransactionUnavailable> {
        self.shared_transaction()
    }

    /// The steps of this attempt. They run only on a resumable layer or engine.
    pub fn steps(&self) -> Steps {
        if self.mode() == Mode::Resumable {
            self.use_mode(Habit::Asks);
        }
        Steps::new(self.clone())
    }
}

/// What the engine and the layer need.
impl Attempt {
    /// Prepares an attempt at the record that `reading` shows. Nothing is written yet.
    pub(crate) fn new(
        engine: &Engine,
        id: RecordId,
        request: &Request,
        reading: &Reading,
        resumable: Resumable,
        origin: Origin,
    ) -> Self {
        let settings = engine.settings();
        let habit = (settings.mode != Mode::Lease).then(|| {
            let (method, path) = request.method_and_path();
            let declared = settings.takes_steps.contain(method, path).then_some(Habit::Extracts);
            declared.or_else(|| engine.routes().habit(origin.route.as_deref()?))
        });
        let habit = habit.flatten();
        let is_resumed = reading.record().is_some_and(|record| record.is_resumable());
        // Only a claim with a journal is resumed after a crash. A handler without steps would run twice.
        let has_journal = settings.is_resumable()
            && (is_resumed || matches!(habit, Some(Habit::Asks | Habit::Extracts)));
        let uses_mode = habit == Some(Habit::Extracts) || is_resumed && habit == Some(Habit::Asks);

        let kept_request = resumable.kept_request.clone().filter(|_| !has_journal);
        let hold =
            Hold::new(engine.clone(), id, request, reading, has_journal.then_some(resumable));
        let (fingerprint, number) = hold.inspect(|data| (data.request.fingerprint, data.attempts));
        Self(Arc::new(Inner {
            hold,
            fingerprint,
            number,
            marks: Marks { uses_mode, ..Marks::default() }.into(),
            visits: OnceLock::new(),
            undos: Mutex::default(),
            waker: AtomicWaker::new(),
            kept_request,
            has_ended: false.into(),
            origin,
            start: OnceLock::new(),
        }))
    }

    pub(crate) fn hold(&self) -> &Hold {
        &self.0.hold
    }

    pub(crate) fn id(&self) -> &RecordId {
        self.0.hold.id()
    }

    pub(crate) fn attempt_id(&self) -> AttemptId {
        AttemptId(self.0.hold.owner)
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

    #[cfg(feature = "metrics")]
    pub(crate) fn route(&self) -> Option<&str> {
        self.0.origin.route.as_deref()
    }

    pub(crate) fn is_dry_run(&self) -> bool {
        self.0.origin.is_dry_run
    }

    /// A clone can outlive its handler, and then protects nothing.
    pub(crate) fn is_running(&self) -> bool {
        !self.0.has_ended.load(Ordering::Relaxed)
    }

    pub(crate) fn mode(&self) -> Mode {
        self.0.hold.engine().settings().mode
    }

    /// Whether this attempt's record is in the store of `engine`.
    pub(crate) async fn is_claimed_on(&self, engine: &Engine) -> Result<bool, Rejection> {
        if self.0.hold.engine().records().shares_store_with(engine.records()) {
            return Ok(true);
        }
        let entry =
            engine.records().entry(self.id()).await.map_err(rejections::store_unavailable)?;
        Ok(entry.is_some_and(|entry| self.0.hold.owns(&entry)))
    }

    /// The mode that covers what the handler has done so far.
    pub(crate) fn mode_in_use(&self) -> Mode {
        if self.marks().uses_mode { self.mode() } else { Mode::Lease }
    }

    /// Takes note that the handler has taken its steps or its transaction.
    pub(crate) fn use_mode(&self, habit: Habit) {
        self.marks().uses_mode = true;
        self.learn(habit);
        let hold = &self.0.hold;
        if self.mode() == Mode::Resumable && hold.inspect(|data| data.journal.is_none()) {
            let journal =
                Journal { kept_request: self.0.kept_request.clone(), ..Journal::default() };
            hold.edit_and_save(|data| _ = data.journal.get_or_insert(Box::new(journal)));
        }
    }

    fn learn(&self, habit: Habit) {
        if let Some(route) = &self.0.origin.route {
            self.0.hold.engine().routes().learn(route, habit);
        }
    }

    /// Polls the handler, and takes note if it waits.
    pub(crate) fn watch<F: Future>(
        &self,
        mut handler: Pin<&mut F>,
    ) -> impl Future<Output = F::Output> {
        poll_fn(move |cx| self.watch_poll(cx, |cx| handler.as_mut().poll(cx)))
    }

    /// The same for one poll, as of the response's body.
    pub(crate) fn watch_poll<T>(
        &self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        let polled = poll(cx);
        if polled.is_pending() {
            self.0.waker.register(cx.waker());
            let mut marks = self.marks();
            marks.reach(Reach::Anything);
            marks.go_on();
        }
        polled
    }

    pub(crate) fn reach(&self, reach: Reach) {
        self.marks().reach(reach);
    }

    pub(crate) fn note_response(&self) {
        self.marks().has_responded = true;
    }

    /// Takes note that a layer further in has the request, until the result is dropped.
    pub(crate) fn forward(&self) -> Forward {
        self.marks().forwards += 1;
        Forward(self.clone())
    }

    /// Does what must come before a handler's `ending` counts. If an undo takes the place of that ending,
    /// this never returns, and the handler is dropped.
    pub(crate) async fn conclude(&self, ending: Ending) {
        if self.0.visits.get().is_some() || self.is_with_a_task() {
            Box::pin(steps::conclude(self, ending)).await;
        }
    }

    /// Call this in the attempt's task, once the engine has all its clones and the handler has none.
    pub(crate) fn note_start(&self) {
        if self.mode() == Mode::Resumable {
            _ = self
                .0
                .start
                .set(Start { task: task::try_id(), clones: Arc::strong_count(&self.0) });
        }
    }

    /// Whether a handler that has returned has left a clone somewhere, which could yet take steps.
    pub(crate) fn is_with_a_task(&self) -> bool {
        // An upload has a clone until its end.
        self.0.start.get().is_some_and(|start| {
            Arc::strong_count(&self.0) > start.clones && self.marks().upload == Upload::Sound
        })
    }

    /// Whether this is called in a task that the handler has spawned.
    pub(crate) fn is_in_another_task(&self) -> bool {
        self.0.start.get().is_some_and(|start| start.task != task::try_id())
    }

    /// The way that the handler is to go. For the steps of an undo, that is forward.
    pub(crate) fn course(&self) -> Course {
        let hold = &self.0.hold;
        if let Some(limit) = hold.engine().settings().deadline {
            hold.edit_journal(|journal| journal.check_deadline(millis(limit), hold.now()));
        }
        let is_undoing = self.visits().is_undoing && !self.is_in_another_task();
        hold.inspect(|data| if is_undoing { Course::Forward } else { data.course().clone() })
    }

    /// The route's deadline on the operation's clock, while it can still ask for an undo.
    pub(crate) fn deadline(&self) -> Option<u64> {
        let has_deadline = self.0.hold.engine().settings().deadline.is_some();
        self.0.hold.inspect(|data| {
            let journal = data.journal.as_ref()?;
            journal.deadline.filter(|_| has_deadline && journal.course == Course::Forward)
        })
    }

    /// Whether a later attempt will come without the client: by the finisher, or by a job's queue.
    pub(crate) fn can_come_back(&self) -> bool {
        let is_kept = |data: &Data| data.journal.as_ref().is_some_and(|it| it.has_kept_request());
        !self.is_dry_run()
            && self.0.hold.inspect(|data| is_kept(data) || data.request.protocol == Protocol::Job)
    }

    /// The key of the step that is recorded as `name`.
    pub(crate) fn step_key(&self, name: &str) -> String {
        let label = self.0.hold.inspect(|data| data.step(name).map(|step| step.key_label()));
        self.derived_key(label.as_deref().unwrap_or(name))
    }

    pub(crate) fn undos(&self) -> MutexGuard<'_, Vec<Undo>> {
        self.0.undos.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn pop_undo(&self) -> Option<Undo> {
        self.undos().pop()
    }

    /// An undo may hold a clone of this attempt, or of its steps.
    pub(crate) fn drop_undos(&self) {
        while self.pop_undo().is_some() {}
    }

    /// Judges this attempt, now that its handler has ended.
    pub(crate) fn end(&self, ending: Ending) -> End {
        self.0.has_ended.store(true, Ordering::Relaxed);
        self.drop_undos();
        let marks = *self.marks();
        let mut end = self.judge(ending, marks);
        let is_without_mode = !marks.uses_mode && self.mode() != Mode::Lease;
        if is_without_mode || end.cause.is_some() {
            self.0.hold.edit(|data| {
                data.stopped_because = end.cause.take();
                // If an operator lets it go on, it is to go forward.
                if end.outcome == Outcome::Unknown(Doubt::PastReturn) {
                    data.set_course(Course::PastReturn);
                }
                if is_without_mode
                    && data.journal.as_ref().is_some_and(|it| it.first_work().is_none())
                {
                    data.drop_journal();
                }
            });
        }
        let has_worked = matches!(
            end.outcome,
            Outcome::Committed(_) | Outcome::Unknown(_) | Outcome::Interrupted
        );
        if is_without_mode
            && has_worked
            && let Some(route) = &self.0.origin.route
        {
            self.learn(Habit::GoesWithout);
            self.0.hold.engine().routes().warn_once(route, WITHOUT_MODE);
        }
        // The outer handler no longer has its own attempt, so it cannot say this itself.
        if let Some(outer) = self.outer().filter(|_| has_worked || end.outcome.stores_reply()) {
            // The outer layer judges a mere refusal by how far this handler got, and so stores it too.
            let is_refusal =
                ending.hint == Hint::Refusal && ending.stated.or(marks.effect).is_none();
            let mut outer = outer.marks();
            outer.reach = outer.reach.max(marks.reach);
            if !(is_refusal && end.outcome.stores_reply()) {
                outer.begin_work();
            }
        }
        end
    }

    /// Whether `ending` is stored, provided that the request's body is sound. Only then is the rest of an
    /// upload worth waiting for.
    pub(crate) fn would_commit(&self, ending: Ending) -> bool {
        let marks = Marks { upload: Upload::Sound, ..*self.marks() };
        self.judge(ending, marks).outcome.stores_reply()
    }

    /// Whether `ending` is stored only because nobody has said that its refusal was harmless.
    pub(crate) fn is_unstated_refusal(&self, ending: Ending, outcome: Outcome) -> bool {
        matches!(ending.hint, Hint::Refusal | Hint::ComeBack)
            && matches!(outcome, Outcome::Committed(_) | Outcome::Unknown(_))
            && ending.stated.or(self.marks().effect).is_none()
    }

    fn judge(&self, ending: Ending, marks: Marks) -> End {
        static NO_STEPS: LazyLock<(Journal, Visits)> = LazyLock::new(Default::default);
        let visits = self.0.visits.get().map(|_| self.visits());
        self.0.hold.inspect(|data| {
            let journal = data.journal.as_deref().unwrap_or(&NO_STEPS.0);
            end(self.mode(), ending, marks, journal, visits.as_deref().unwrap_or(&NO_STEPS.1))
        })
    }

    /// What to store for this attempt, which has committed, and whose handler gave `reply` for its retries.
    pub(crate) fn adopt(&self, reply: &Reply) -> Option<Bytes> {
        if let Some(id) = &reply.resource_id {
            self.set_resource_id(id);
        }
        let cause = if reply.protocol != self.0.hold.inspect(|data| data.request.protocol) {
            "it is of another protocol than the request"
        } else if reply.encoded.len() > self.0.hold.engine().settings().max_response_size {
            "it is larger than max_response_size"
        } else {
            return Some(reply.encoded.clone());
        };
        tracing::error!(id = ?self.id(), cause, "a handler's reply for its retries is not stored");
        None
    }

    pub(crate) fn note_upload(&self, event: UploadEvent) {
        let finished_steps =
            self.0.hold.inspect(|data| data.journal.as_ref().map_or(0, |it| it.finished_steps()));
        let mut marks = self.marks();
        marks.upload = marks.upload.after(event, finished_steps);
    }

    pub(crate) fn visits(&self) -> MutexGuard<'_, Visits> {
        self.0.visits.get_or_init(Box::default).lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lets no further step start. The handler is dropped once the steps that run have ended.
    pub(crate) fn halt(&self, halt: Halt) {
        if halt.needs_a_person() {
            telemetry::step_failed(self.id(), &halt.step, &halt.cause);
        } else if !matches!(halt.cause, Cause::Waiting | Cause::TurningBack) {
            tracing::info!(id = ?self.id(), step = halt.step, cause = %halt.cause, "a step must wait for a later attempt");
        }
        self.visits().halt.get_or_insert(halt);
    }

    pub(crate) fn halted_by(&self) -> Option<Halt> {
        self.0.visits.get().and_then(|_| self.visits().halt.clone())
    }

    pub(crate) fn must_stop(&self) -> bool {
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

/// A request's time in a layer further in.
pub(crate) struct Forward(Attempt);

impl Drop for Forward {
    fn drop(&mut self) {
        self.0.marks().forwards -= 1;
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
    /// In transactional mode or a transaction step, a crash rolls everything back, so no note could
    /// survive it.
    #[error("a note cannot be saved in transactional mode or inside a transaction step")]
    InTransaction,
    /// The store failed.
    #[error("the note may not have been stored")]
    Store(#[source] StoreError),
}
