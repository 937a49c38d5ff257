//! Brings a handler to rest when an undo is asked for, and runs its undos.

use std::future::{pending, poll_fn};

use futures_util::future::BoxFuture;

use super::{
    Steps,
    run::{Defer, Patience, halt, until_quiet},
};
use crate::{
    engine::Attempt,
    model::{
        ending::{Ending, Exit},
        journal::{Kind, Name, Step},
        plan::enter,
        rejections::Cause,
        undo::{Course, Turn, turn},
    },
    timing::unix_millis,
};

/// An undo that a handler has registered.
pub(crate) struct Undo {
    /// The steps that it takes back.
    pub(super) names: Vec<String>,
    /// The item that has registered it, in which its own steps are too.
    pub(super) item: String,
    /// Gives whether it has succeeded.
    pub(super) run: Box<dyn FnOnce(Steps) -> BoxFuture<'static, bool> + Send>,
}

/// The steps that an undo takes back: a name, or an array or a vector of names.
pub trait StepNames {
    /// The names.
    fn into_names(self) -> Vec<String>;
}

impl StepNames for &str {
    fn into_names(self) -> Vec<String> {
        vec![self.to_owned()]
    }
}

impl StepNames for String {
    fn into_names(self) -> Vec<String> {
        vec![self]
    }
}

impl StepNames for &String {
    fn into_names(self) -> Vec<String> {
        vec![self.clone()]
    }
}

impl<Text: Into<String>> StepNames for Vec<Text> {
    fn into_names(self) -> Vec<String> {
        self.into_iter().map(Into::into).collect()
    }
}

impl<Text: Into<String>, const N: usize> StepNames for [Text; N] {
    fn into_names(self) -> Vec<String> {
        self.map(Into::into).into()
    }
}

/// Holds one branch of a handler where it would go forward. It returns when the course has changed, and
/// never if the handler is to be dropped.
pub(crate) async fn rest(attempt: &Attempt) {
    let (hold, course) = (attempt.hold(), attempt.course());
    let mut patience = Patience::new(attempt);
    attempt.visits().resting += 1;
    let _resting = Defer(Some(|| attempt.visits().resting -= 1));
    loop {
        until_quiet(attempt).await;
        if attempt.course() != course {
            return;
        }
        let woken = hold.until_woken();
        let turn = {
            let visits = attempt.visits();
            hold.inspect(|data| data.journal.as_ref().map(|journal| turn(journal, &visits)))
        };
        // Another branch may have taken this course, and no client may hear of it before the store has it.
        if turn == Some(Turn::RunUndos) {
            hold.until_saved().await;
        }
        match turn.unwrap_or(Turn::GoOn) {
            // This is a task that the handler has left behind.
            _ if attempt.visits().is_undoing => break,
            Turn::GoOn => return,
            Turn::Take(course) => {
                hold.edit_and_save(|data| data.set_course(course));
                return hold.until_saved().await;
            }
            Turn::NotYet => woken.await,
            // A slow branch may yet reach that step.
            Turn::Halt(it)
                if it.cause == Cause::NotReached && patience.lasts_until(woken).await => {}
            Turn::Halt(it) => break halt(attempt, &it.step, it.cause),
            Turn::RunUndos => break halt(attempt, "", Cause::TurningBack),
        }
    }
    pending().await
}

/// Runs the undos of a handler that has been dropped, the last one first, and says how that ended.
pub(crate) async fn run_undos(attempt: &Attempt) -> Ending {
    attempt.visits().begin_undoing();
    while let Some(undo) = attempt.pop_undo() {
        let is_needed = {
            let visits = attempt.visits();
            attempt.hold().inspect(|data| {
                undo.names
                    .iter()
                    .filter_map(|name| data.step(name))
                    .any(|it| visits.has_happened(it))
            })
        };
        if is_needed && !run_undo(attempt, undo).await {
            return Ending::without_status(Exit::Failure);
        }
    }
    Ending::without_status(Exit::Undone)
}

/// Gives whether `undo` has succeeded.
///
/// One that takes no step would have its effect again in every attempt. So until it reaches a step, it
/// counts as a `once` step itself.
async fn run_undo(attempt: &Attempt, undo: Undo) -> bool {
    let (hold, name) = (attempt.hold(), own_name(attempt, &undo));
    if hold.inspect(|data| data.step(&name).is_some_and(Step::has_value)) {
        return true;
    }
    let (reached, handles) = {
        let visits = attempt.visits();
        (visits.reached.len(), visits.handles)
    };
    let (mut run, mut is_entered) = ((undo.run)(Steps::of_item(attempt.clone(), undo.item)), false);
    let has_succeeded = poll_fn(|cx| {
        let polled = run.as_mut().poll(cx);
        let mut visits = attempt.visits();
        let is_stepless = visits.reached.len() == reached;
        if is_stepless != is_entered {
            is_entered = is_stepless;
            hold.edit_and_save(|data| {
                let journal = data.journal.get_or_insert_default();
                if is_stepless {
                    visits.pass(journal, "");
                    enter(
                        journal,
                        &visits,
                        &name,
                        Kind::Once { has_look_up: false },
                        unix_millis(),
                    );
                } else {
                    journal.steps.retain(|step| step.name != *name);
                }
            });
        }
        polled
    })
    .await;
    drop(run);
    // One that swallows its step's error, or leaves its steps to a task, has not undone anything.
    let visits = attempt.visits();
    let has_succeeded = has_succeeded && visits.failed().is_none() && visits.handles <= handles;
    if has_succeeded && is_entered {
        hold.edit_and_save(|data| data.finish_step(&name, Some("null".into()), unix_millis()));
    }
    has_succeeded
}

/// The name under which `undo` is recorded if it takes no step. Several undos may name the same steps.
fn own_name(attempt: &Attempt, undo: &Undo) -> Name {
    let mut visits = attempt.visits();
    let mut name = format!("undo of {}", undo.names.join(", "));
    while !visits.reached.insert(name.clone()) {
        name.push('+');
    }
    visits.left.insert(name.clone());
    Name::new("", &name)
}

/// The handler's own decision. An earlier one, or a cancel that is not too late, stands.
pub(super) async fn decide(attempt: &Attempt, reply: bytes::Bytes) -> std::convert::Infallible {
    loop {
        if !attempt.course().is_back() {
            let course = Course::UndoAsked(Some(reply.clone()));
            attempt.hold().edit(|data| data.set_course(course));
        }
        rest(attempt).await;
    }
}
