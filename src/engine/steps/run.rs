//! Takes one step from its plan to its entry in the journal.

use std::{
    any::type_name,
    future::{pending, poll_fn},
    pin::Pin,
    time::Duration,
};

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::{Instant, sleep, timeout_at};
use tracing::Span;

use super::undo::rest;
use crate::{
    engine::{
        attempt::{Attempt, AttemptId, transaction::StepTransaction},
        telemetry::{Timer, spans},
    },
    model::{
        data::Data,
        ending::{Ending, Mode},
        journal::{Kind, Name, Progress, Step, StepState, Waiting},
        plan::{Plan, enter, patience, plan},
        rejections::{Cause, Halt, Unstorable},
    },
    timing::unix_millis,
};

const MOMENT: Duration = Duration::from_millis(1);

/// Reads cost no write until the record has this many steps.
const MANY_STEPS: usize = 512;

tokio::task_local! {
    /// The attempt and the kind of the step whose closure is being polled.
    static INSIDE: (AttemptId, Kind);
}

/// A step that its plan allows to start. The handler is not halted while one of these lives, so that a
/// fault in one step does not leave the steps beside it in doubt.
pub(super) struct Running<'a> {
    pub(super) attempt: &'a Attempt,
    name: &'a Name,
    kind: Kind,
    span: Span,
    timer: Timer,
}

pub(super) enum Start<'a> {
    Finished(Bytes),
    /// It is in doubt.
    LookUp(Running<'a>),
    Run(Running<'a>),
}

/// Runs `step`. If that meets a fault, the attempt is halted, and the handler never hears back.
///
/// This is why a step's error type is the handler's own, and why no handler can swallow such a fault.
pub(super) async fn visit<T, E>(
    attempt: &Attempt,
    name: &Name,
    kind: Kind,
    step: impl Future<Output = Result<Result<T, E>, Cause>>,
) -> Result<T, E> {
    let (left_before, is_spawned) = (attempt.visits().left.len(), attempt.is_in_another_task());
    let is_given_up = || {
        let visits = attempt.visits();
        // Only a read or a wait that has lost a race to another step is sure to lose it again.
        let has_lost_race = !kind.has_effect() && visits.left.len() > left_before;
        let goes_with_handler = visits.halt.is_some() || visits.is_undoing && is_spawned;
        !has_lost_race && !goes_with_handler
    };
    let leave = |has_failed: bool| {
        let mut visits = attempt.visits();
        visits.left.insert(name.to_string());
        if has_failed {
            visits.failures.push(name.clone());
            visits.has_failed_in_a_task |= is_spawned;
        }
        attempt.hold().wake();
    };
    // A handler that gives up on a charge and tries elsewhere is no safer than one that saw it fail.
    let give_up = || leave(is_given_up());
    tokio::select! {
        biased;
        // A spawned step can outlive its attempt, and its open transaction would block the last write.
        () = attempt.hold().until_finishing() => {}
        result = or_if_dropped(step, give_up) => match result {
            Ok(result) => {
                if result.is_ok() {
                    or_if_dropped(wait_for_turn(attempt, name), give_up).await;
                }
                leave(result.is_err());
                return result;
            }
            Err(cause) => halt(attempt, name, cause),
        },
    }
    pending().await
}

/// Lets the steps that finished before this one return first, as they will in every later attempt.
async fn wait_for_turn(attempt: &Attempt, name: &Name) {
    let (hold, mut waiting) = (attempt.hold(), Patience::new(attempt));
    loop {
        let woken = hold.until_woken();
        let would_overtake = {
            let visits = attempt.visits();
            hold.inspect(|data| {
                data.journal.as_ref().is_some_and(|it| visits.would_overtake(it, name))
            })
        };
        if !would_overtake {
            return;
        }
        if !waiting.holds_step_until(woken).await {
            attempt.visits().is_out_of_order = true;
        }
    }
}

pub(super) fn halt(attempt: &Attempt, name: &str, cause: Cause) {
    attempt.halt(Halt::new(name, cause));
    attempt.hold().wake();
}

pub(crate) fn is_inside_transaction(attempt: &Attempt) -> bool {
    INSIDE.try_get().is_ok_and(|inside| inside == (attempt.attempt_id(), Kind::Transaction))
}

pub(super) async fn start<'a>(
    attempt: &'a Attempt,
    name: &'a Name,
    kind: Kind,
) -> Result<Start<'a>, Cause> {
    if attempt.mode() != Mode::Resumable {
        return Err(Cause::NotResumable);
    }
    if !attempt.is_running() {
        return Err(Cause::TooLate);
    }
    if INSIDE.try_get().is_ok_and(|(inside, _)| inside == attempt.attempt_id()) {
        return Err(Cause::Nested);
    }
    if !attempt.visits().reached.insert(name.to_string()) {
        return Err(Cause::NameUsedTwice);
    }
    attempt.hold().wake();
    let mut waiting = Patience::new(attempt);
    loop {
        // The deadline may have passed.
        attempt.course();
        let woken = attempt.hold().until_woken();
        let Some(plan) = next_plan(attempt, name, kind) else { return pending().await };
        match plan {
            Plan::Recall(json) => return Ok(Start::Finished(json)),
            Plan::Rest => Box::pin(rest(attempt)).await,
            Plan::LookUp => return Ok(Start::LookUp(Running::new(attempt, name, kind))),
            Plan::Run => return Ok(Start::Run(Running::new(attempt, name, kind))),
            Plan::Halt(cause) => return Err(cause),
            _ if waiting.holds_step_until(woken).await => {}
            Plan::WaitFor(missed) => return Err(Cause::Missed(missed)),
            Plan::WaitForTurn => attempt.visits().is_out_of_order = true,
        }
    }
}

/// `None` if the attempt has been halted or has ended, and for a task that the handler has left behind.
fn next_plan(attempt: &Attempt, name: &Name, kind: Kind) -> Option<Plan> {
    let (mut visits, hold) = (attempt.visits(), attempt.hold());
    let is_left_behind = visits.is_undoing && attempt.is_in_another_task();
    if visits.halt.is_some() || !attempt.is_running() || is_left_behind {
        return None;
    }
    let limits = hold.engine().settings().journal_limits;
    hold.inspect(|data| {
        let journal = data.journal.as_ref()?;
        visits.pass(journal, name.item());
        Some(plan(journal, &visits, limits, name, kind))
    })
}

/// Lets an undo that has been asked for take the place of `ending`, or else waits until the tasks that
/// still have the attempt's steps let go of them or stop using them.
pub(crate) async fn conclude(attempt: &Attempt, ending: Ending) {
    // A cancel is too late for a handler that has come to its end.
    while attempt.course().is_back() && !attempt.would_commit(ending) && can_turn(attempt, ending) {
        rest(attempt).await;
    }
    // A task of the handler may yet hear of a cancel, which is too late once the undos are gone.
    attempt.visits().undoable.clear();
    attempt.drop_undos();
    if ending.is_inconclusive {
        return;
    }
    let mut waiting = Patience::new(attempt);
    loop {
        let woken = attempt.hold().until_woken();
        let lasts = if attempt.visits().handles > 0 {
            attempt.visits().has_outlived_handler = true;
            waiting.lasts_until(woken).await
        } else {
            // Nothing tells when a clone of the attempt is dropped.
            attempt.is_with_a_task() && waiting.lasts_until(sleep(MOMENT)).await
        };
        if !lasts {
            return;
        }
    }
}

/// Whether a handler that has returned got far enough for an undo to take its place. One that has failed
/// before an open wait has not asked that wait's look-up.
fn can_turn(attempt: &Attempt, ending: Ending) -> bool {
    let has_steps = attempt.mode_in_use() == Mode::Resumable;
    let visits = attempt.visits();
    let is_ahead = |step: &Step| step.wait.is_some() && visits.has_not_met(step);
    let has_wait_ahead =
        attempt.hold().inspect(|data| data.journal.iter().any(|it| it.all_steps().any(is_ahead)));
    has_steps && !(ending.is_inconclusive && has_wait_ahead)
}

/// Waits until no step has been running or starting for a moment, so that every branch of the handler has
/// gone as far as it can.
pub(super) async fn until_quiet(attempt: &Attempt) {
    let activity = || {
        let visits = attempt.visits();
        (visits.running + visits.held, visits.reached.len() + visits.left.len())
    };
    loop {
        let woken = attempt.hold().until_woken();
        match activity() {
            before @ (0, _) => {
                sleep(MOMENT).await;
                if activity() == before {
                    return;
                }
            }
            _ => woken.await,
        }
    }
}

/// Bounds a wait for other branches of the handler. It starts anew whenever a step runs or returns.
pub(super) struct Patience<'a> {
    attempt: &'a Attempt,
    /// When it runs out, and how many steps had returned when that was set.
    until: Option<(Instant, usize)>,
}

impl<'a> Patience<'a> {
    pub(super) fn new(attempt: &'a Attempt) -> Self {
        Self { attempt, until: None }
    }

    /// Waits for a step that has yet to start, and that keeps the handler from being quiet.
    async fn holds_step_until(&mut self, woken: impl Future<Output = ()>) -> bool {
        let attempt = self.attempt;
        attempt.visits().held += 1;
        let _held = Defer(Some(|| attempt.visits().held -= 1));
        self.lasts_until(woken).await
    }

    /// Awaits `woken`. Gives `false` if the patience runs out first.
    pub(super) async fn lasts_until(&mut self, woken: impl Future<Output = ()>) -> bool {
        let (hold, left) = (self.attempt.hold(), self.attempt.visits().left.len());
        self.until.take_if(|(_, before)| *before != left);
        let (until, _) = *self.until.get_or_insert_with(|| {
            let failures = hold.inspect(|data| data.failures);
            (Instant::now() + patience(hold.engine().settings().lease, failures), left)
        });
        if timeout_at(until, woken).await.is_ok() {
            return true;
        }
        self.until = None;
        self.attempt.visits().running > 0
    }
}

/// A stored value, as the step's type.
pub(super) fn recall<T: DeserializeOwned>(json: &[u8]) -> Result<T, Cause> {
    decode(json).map_err(|_| Cause::Undecodable(type_name::<T>()))
}

pub(super) fn decode<T: DeserializeOwned>(json: &[u8]) -> Result<T, Unstorable> {
    // serde's message would quote the value.
    serde_json::from_slice(json).map_err(|_| Unstorable::Undecodable(type_name::<T>()))
}

impl<'a> Running<'a> {
    fn new(attempt: &'a Attempt, name: &'a Name, kind: Kind) -> Self {
        attempt.visits().running += 1;
        Self { attempt, name, kind, span: spans::step(name, kind), timer: Timer::start() }
    }

    /// Enters the step in the journal, and returns when it may have its effect.
    ///
    /// By then the values of earlier steps are in the store, since this step may depend on them. So is its
    /// own intent, or an attempt after a crash could end the operation without knowing of the effect.
    pub(super) async fn enter(&self) {
        let was_begun = self
            .attempt
            .hold()
            .inspect(|data| data.step(self.name).is_some_and(Step::may_have_effect));
        let is_held_up = || self.kind.has_effect() && !was_begun && self.attempt.course().is_back();
        loop {
            if !is_held_up() {
                self.save_intent().await;
            }
            // The save is where a running attempt hears of a cancel.
            if !is_held_up() {
                return;
            }
            self.record(Progress::NotApplied);
            Box::pin(self.idle(rest(self.attempt))).await;
        }
    }

    /// Enters a wait as `new`, unless an earlier attempt has. Gives what is pinned.
    pub(super) async fn enter_wait(&self, new: Waiting) -> Waiting {
        let hold = self.attempt.hold();
        let pinned = |data: &Data| {
            data.step(self.name).filter(|it| it.progress != Progress::NotApplied)?.wait.clone()
        };
        if let Some(pinned) = hold.inspect(pinned) {
            return *pinned;
        }
        self.save_intent().await;
        self.update_wait(new.clone());
        new
    }

    pub(super) fn update_wait(&self, waiting: Waiting) {
        self.attempt.hold().edit_journal(|journal| {
            if let Some(position) = journal.position(self.name) {
                journal.steps[position].wait = Some(Box::new(waiting));
            }
        });
    }

    /// Awaits `future` as a step that is not running.
    pub(super) async fn idle<T>(&self, future: impl Future<Output = T>) -> T {
        self.attempt.visits().running -= 1;
        self.attempt.hold().wake();
        let _idle = Defer(Some(|| self.attempt.visits().running += 1));
        future.await
    }

    async fn save_intent(&self) {
        let hold = self.attempt.hold();
        let entered = {
            let (visits, now) = (self.attempt.visits(), unix_millis());
            hold.edit(|data| {
                enter(data.journal.get_or_insert_default(), &visits, self.name, self.kind, now)
            })
        };
        match (entered, self.kind) {
            (None, _) => pending().await,
            // Only a save moves steps to parts, and each step looks through those that are in the record.
            (_, Kind::Read) if hold.inspect(|data| data.steps().len() > MANY_STEPS) => {
                self.record(Progress::NotApplied);
                hold.until_saved().await;
            }
            // What a wait has pinned is saved when it parks or ends, and nothing depends on it before.
            (_, Kind::Read | Kind::Wait | Kind::List) => {}
            (_, Kind::Transaction) => hold.until_saved().await,
            (_, Kind::Repeatable) => {
                self.record(Progress::Begun { stopped_at: None });
                hold.until_saved().await;
            }
            (_, Kind::Once { .. }) => {
                self.record(Progress::Begun { stopped_at: None });
                // If it is dropped here, it has sent nothing.
                or_if_dropped(hold.until_saved(), || self.record(Progress::NotApplied)).await;
            }
        }
    }

    pub(super) fn record(&self, progress: Progress) {
        self.attempt.hold().edit_and_save(|data| data.set_progress(self.name, progress));
    }

    /// Commits a transaction step. A handler that gives up on it meanwhile is halted, or it would go on
    /// as if the writes had been undone.
    pub(super) async fn commit(
        &self,
        transaction: StepTransaction<'_>,
        value: Bytes,
    ) -> Result<(), Cause> {
        let give_up = || {
            if self.attempt.is_running() {
                halt(self.attempt, self.name, Cause::CommitDropped);
            }
        };
        or_if_dropped(transaction.commit(self.name, value), give_up).await
    }

    /// Polls the application's closure, while the attempt holds its key.
    ///
    /// The hold sees to that for the handler as a whole, but a handler may have spawned this step.
    /// The future is boxed, because each async function that passed it on would keep room for a copy.
    pub(super) async fn poll<T>(&self, mut future: Pin<Box<impl Future<Output = T>>>) -> T {
        poll_fn(|cx| {
            if !self.attempt.is_running() || self.attempt.hold().has_lapsed() {
                return std::task::Poll::Pending;
            }
            let _entered = self.span.enter();
            INSIDE.sync_scope((self.attempt.attempt_id(), self.kind), || future.as_mut().poll(cx))
        })
        .await
    }

    pub(super) fn encode(&self, value: &impl Serialize) -> Result<Bytes, Unstorable> {
        let hold = self.attempt.hold();
        let limit = hold.engine().settings().journal_limits.bytes;
        let json = serde_json::to_vec(value).map_err(|_| Unstorable::NotJson)?;
        let used = hold.inspect(|data| data.journal.as_ref().map_or(0, |journal| journal.size()));
        if used + json.len() > limit { Err(Unstorable::TooLarge(limit)) } else { Ok(json.into()) }
    }

    /// Ends a wait with `result`.
    pub(super) fn finish_with(&self, result: Bytes) -> Bytes {
        let value = Some(result.clone());
        self.attempt.hold().edit_and_save(|data| data.finish_step(self.name, value, unix_millis()));
        result
    }

    /// Records that the step has had its effect, even if its value cannot be stored. Gives the value as
    /// later attempts will get it.
    pub(super) fn finish<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<T, Cause> {
        let (hold, json) = (self.attempt.hold(), self.encode(value));
        let value = json.clone().and_then(|json| decode(&json));
        let finish = |data: &mut Data| data.finish_step(self.name, json.ok(), unix_millis());
        match (value, self.kind) {
            (Err(cause), Kind::Read) => Err(Cause::ValueRefused(cause)),
            // The next step's intent takes it along, and until then nothing depends on it.
            (Ok(value), Kind::Read) => {
                hold.edit(finish);
                Ok(value)
            }
            (value, _) => {
                hold.edit_and_save(finish);
                value.map_err(|cause| match cause {
                    Unstorable::Undecodable(expected) => Cause::Undecodable(expected),
                    cause => Cause::ValueLost(cause),
                })
            }
        }
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let state = self.attempt.hold().inspect(|data| data.step(self.name).map(Step::state));
        let state = state.unwrap_or(StepState::NotApplied);
        spans::step_ended(&self.span, state);
        self.timer.step_ended(self.attempt, self.name, state);
        self.attempt.visits().running -= 1;
        self.attempt.hold().wake();
    }
}

/// Calls its closure when it is dropped, unless that has been taken.
pub(super) struct Defer<F: FnOnce()>(pub(super) Option<F>);

impl<F: FnOnce()> Drop for Defer<F> {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|call| call());
    }
}

/// Awaits `future`, and calls `instead` if it is dropped midway.
pub(super) async fn or_if_dropped<T>(future: impl Future<Output = T>, instead: impl FnOnce()) -> T {
    let mut guard = Defer(Some(instead));
    let output = future.await;
    guard.0 = None;
    output
}
