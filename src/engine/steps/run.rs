//! Takes one step from its plan to its entry in the journal.

use std::{
    any::type_name,
    cell::Cell,
    future::{pending, poll_fn},
    pin::Pin,
    time::Duration,
};

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::sleep;

use crate::engine::{
    attempt::{Attempt, AttemptId},
    halt::{Cause, Halt, Unstorable},
    hold::{StepTransaction, StepTransactionError},
    outcome::Mode,
    record::{Kind, Progress},
    step_plan::{Plan, enter, patience, plan},
    timing::unix_millis,
};

thread_local! {
    /// The attempt whose step's closure this thread is polling.
    static INSIDE: Cell<Option<AttemptId>> = const { Cell::new(None) };
}

/// A step that its plan allows to start. The handler is not halted while one of these lives, so that a
/// fault in one step does not leave the steps beside it in doubt.
pub(super) struct Running<'a> {
    pub(super) attempt: &'a Attempt,
    name: &'a str,
    kind: Kind,
}

pub(super) enum Start<'a, T> {
    Finished(T),
    /// It is in doubt.
    LookUp(Running<'a>),
    Run(Running<'a>),
}

/// Runs `step`. If that meets a fault, the attempt is halted, and the handler never hears back.
///
/// This is why a step's error type is the handler's own, and why no handler can swallow such a fault.
pub(super) async fn or_halt<T>(
    attempt: &Attempt,
    name: &str,
    step: impl Future<Output = Result<T, Cause>>,
) -> T {
    tokio::select! {
        biased;
        // A spawned step can outlive its attempt, and its open transaction would block the last write.
        () = attempt.hold().until_finishing() => {}
        result = step => match result {
            Ok(result) => return result,
            Err(cause) => halt(attempt, name, cause),
        },
    }
    pending().await
}

fn halt(attempt: &Attempt, name: &str, cause: Cause) {
    attempt.halt(Halt { step: name.to_owned(), cause });
    attempt.hold().wake();
}

pub(super) async fn start<'a, T: DeserializeOwned>(
    attempt: &'a Attempt,
    name: &'a str,
    kind: Kind,
) -> Result<Start<'a, T>, Cause> {
    if attempt.mode() != Mode::Resumable {
        return Err(Cause::NotResumable);
    }
    if INSIDE.get() == Some(attempt.attempt_id()) {
        return Err(Cause::Nested);
    }
    if !attempt.visits().reached.insert(name.to_owned()) {
        return Err(Cause::NameUsedTwice);
    }
    let hold = attempt.hold();
    let patience = patience(hold.context().settings.lease, hold.inspect(|data| data.failures));
    let (mut waited, mut is_held_back) = (Duration::ZERO, false);
    loop {
        let Some((plan, others_run)) = next_plan(attempt, name, kind) else {
            return pending().await;
        };
        match plan {
            Plan::Recall(value) => {
                let value = serde_json::from_slice(&value);
                return value
                    .map(Start::Finished)
                    .map_err(|_| Cause::Undecodable(type_name::<T>()));
            }
            Plan::LookUp => return Ok(Start::LookUp(Running::new(attempt, name, kind))),
            Plan::Run => return Ok(Start::Run(Running::new(attempt, name, kind))),
            Plan::Halt(cause) => return Err(cause),
            Plan::WaitFor(missed) if waited >= patience => return Err(Cause::Missed(missed)),
            Plan::WaitFor(_) => {
                if !is_held_back {
                    attempt.visits().held_back.push((name.to_owned(), kind));
                    is_held_back = true;
                }
                let pause = (waited / 2).max(Duration::from_millis(1));
                sleep(pause).await;
                waited = if others_run { Duration::ZERO } else { waited + pause };
            }
        }
    }
}

/// The plan, and whether other steps are running. `None` if the attempt has been halted or has ended.
fn next_plan(attempt: &Attempt, name: &str, kind: Kind) -> Option<(Plan, bool)> {
    let (visits, hold) = (attempt.visits(), attempt.hold());
    if visits.halt.is_some() || !attempt.is_running() {
        return None;
    }
    let limits = hold.context().settings.journal_limits;
    let plan = hold.inspect(|data| Some(plan(data.own_journal()?, &visits, limits, name, kind)))?;
    Some((plan, visits.running > 0))
}

impl<'a> Running<'a> {
    fn new(attempt: &'a Attempt, name: &'a str, kind: Kind) -> Self {
        attempt.visits().running += 1;
        Self { attempt, name, kind }
    }

    /// Enters the step in the journal, and returns when it may have its effect.
    ///
    /// By then the values of earlier steps are in the store, since this step may depend on them. So is
    /// the intent of a step that must not be repeated.
    pub(super) async fn enter(&self) {
        let hold = self.attempt.hold();
        let entered = {
            let (visits, now) = (self.attempt.visits(), unix_millis());
            let limits = hold.context().settings.journal_limits;
            hold.edit(|data| {
                let journal = data.journal.get_or_insert_default();
                enter(journal, &visits, limits, self.name, self.kind, now);
            })
        };
        if entered.is_none() {
            return pending().await;
        }
        if let Kind::Once { .. } = self.kind {
            self.record(Progress::Begun { stopped_at: None });
            // If it is dropped here, it has sent nothing.
            or_if_dropped(hold.until_saved(), || self.record(Progress::NotApplied)).await;
        } else {
            hold.until_saved().await;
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
    ) -> Result<(), StepTransactionError> {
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
        struct Restore(Option<AttemptId>);
        impl Drop for Restore {
            fn drop(&mut self) {
                INSIDE.set(self.0);
            }
        }

        poll_fn(|cx| {
            if !self.attempt.is_running() || self.attempt.hold().has_lapsed() {
                return std::task::Poll::Pending;
            }
            let _restore = Restore(INSIDE.replace(Some(self.attempt.attempt_id())));
            future.as_mut().poll(cx)
        })
        .await
    }

    pub(super) fn encode(&self, value: &impl Serialize) -> Result<Bytes, Unstorable> {
        let hold = self.attempt.hold();
        let limit = hold.context().settings.journal_limits.bytes;
        let json = serde_json::to_vec(value).map_err(|_| Unstorable::NotJson)?;
        let used = hold.inspect(|data| data.journal.as_ref().map_or(0, |journal| journal.size()));
        if used + json.len() > limit { Err(Unstorable::TooLarge(limit)) } else { Ok(json.into()) }
    }

    /// Records that the step has had its effect, even if its value cannot be stored.
    pub(super) fn finish<T: Serialize>(&self, value: T) -> Result<T, Cause> {
        let json = self.encode(&value);
        let stored = json.as_ref().ok().cloned();
        self.attempt
            .hold()
            .edit_and_save(|data| data.finish_step(self.name, stored, unix_millis()));
        json.map(|_| value).map_err(Cause::ValueLost)
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.attempt.visits().running -= 1;
        if self.attempt.must_stop() {
            self.attempt.hold().wake();
        }
    }
}

/// Awaits `future`, and calls `instead` if it is dropped midway.
async fn or_if_dropped<T>(future: impl Future<Output = T>, instead: impl FnOnce()) -> T {
    struct Guard<F: FnOnce()>(Option<F>);
    impl<F: FnOnce()> Drop for Guard<F> {
        fn drop(&mut self) {
            self.0.take().into_iter().for_each(|instead| instead());
        }
    }

    let mut guard = Guard(Some(instead));
    let output = future.await;
    guard.0 = None;
    output
}
