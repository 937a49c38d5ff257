//! What the end of an attempt does to its record, and what its caller is told.
//!
//! [`end`] is the only place that decides whether a key may be freed or an operation is over. A key is
//! freed only on evidence, and a caller is told only what will happen.

use super::{
    data::Doubt,
    ending::{Effect, Ending, Exit, Hint, Marks, Mode, Reach, Stop, Upload},
    journal::{Journal, Step},
    plan::Visits,
    rejections::{self, Cause, Halt},
    undo::Course,
};
use crate::{rejection::Rejection, store::HandlerWrites};

/// The judgement on an attempt.
#[derive(Clone, Debug)]
pub(crate) struct End {
    pub(crate) outcome: Outcome,
    pub(crate) answer: Answer,
    /// Why the operation is left unfinished, for operators. It holds no body and no value.
    pub(crate) cause: Option<Box<str>>,
}

/// What becomes of a key when its attempt ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    /// The reply is stored. Only a transaction can leave the handler's writes out.
    Committed(HandlerWrites),
    /// The reply is a refusal. It is replayed to the same request, and a corrected one runs.
    Correctable,
    /// The key is freed.
    Refused,
    /// The same request may run again.
    NoEffect,
    Unknown(Doubt),
    /// The next attempt goes on from the journal.
    Interrupted,
    /// The same once it is woken, and nothing has failed.
    Waiting,
    /// Everything has been undone, and nothing runs under the key.
    Cancelled,
    /// The transaction is undone, and the caller must not see what the handler answered.
    RolledBack(Rollback),
}

/// Why a handler's answer cannot stand in transactional mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rollback {
    Stopped(Stop),
    ResponseNotStorable,
    Unsure,
    /// The handler gave its transaction to a task that has not given it back.
    TransactionKept,
}

/// What the attempt's caller is told.
#[derive(Clone, Debug)]
pub(crate) enum Answer {
    /// What the handler answered, if it did.
    Own,
    /// The same, but only if the store takes the outcome now. Otherwise the finisher might yet go on.
    OwnIfRecorded,
    /// That the operation has not ended, and what the record says of its next attempt.
    Unfinished,
    Instead(Rejection),
}

impl Outcome {
    pub(crate) const COMMITTED: Self = Self::Committed(HandlerWrites::Keep);

    pub(crate) fn stores_reply(self) -> bool {
        matches!(self, Self::Committed(_) | Self::Correctable)
    }

    pub(crate) fn effect(self) -> Effect {
        match self {
            Self::Committed(_) => Effect::Committed,
            Self::Correctable | Self::Refused | Self::Cancelled => Effect::Refused,
            Self::NoEffect | Self::RolledBack(_) => Effect::None,
            Self::Unknown(_) | Self::Interrupted | Self::Waiting => Effect::Unknown,
        }
    }
}

impl End {
    fn own(outcome: Outcome) -> Self {
        Self { outcome, answer: Answer::Own, cause: None }
    }

    fn halted(outcome: Outcome, halt: &Halt) -> Self {
        let cause = Some(halt.to_string().into());
        Self { outcome, answer: Answer::Instead(halt.rejection()), cause }
    }
}

/// Judges an attempt. `journal` and `visits` are empty where there are no steps.
pub(crate) fn end(
    mode: Mode,
    ending: Ending,
    marks: Marks,
    journal: &Journal,
    visits: &Visits,
) -> End {
    // A handler can return after a halt, if it gives up waiting for the step that halted it.
    let halted = Ending::without_status(Exit::Stopped(Stop::Halted));
    let ending = if visits.halt.is_some() { halted } else { ending };
    let mode = if marks.uses_mode { mode } else { Mode::Lease };
    let mut end = match mode {
        Mode::Lease => without_steps(by_the_answer(mode, ending, marks), journal),
        Mode::Transactional => in_transaction(ending, marks),
        Mode::Resumable => with_steps(ending, marks, journal, visits),
    };
    if let Some(outcome) = overruled_by_upload(mode, end.outcome, marks, journal) {
        end.outcome = outcome;
    }
    match (&visits.halt, end.outcome) {
        (Some(Halt { cause: Cause::Waiting, .. }), Outcome::Interrupted)
            if visits.failed().is_none() =>
        {
            return End { outcome: Outcome::Waiting, answer: Answer::Unfinished, cause: None };
        }
        (Some(halt @ Halt { cause: Cause::NoReturn, .. }), _) => {
            return End::halted(Outcome::Unknown(Doubt::PastReturn), halt);
        }
        (Some(halt), outcome) => return End::halted(outcome, halt),
        (None, _) => {}
    }
    let is_a_no = ending.exit != Exit::Success && !ending.is_inconclusive;
    if is_a_no
        && journal.has_kept_request()
        && end.outcome != Outcome::Interrupted
        && let Answer::Own = end.answer
    {
        end.answer = Answer::OwnIfRecorded;
    }
    if let (Outcome::Interrupted, Answer::Own) = (end.outcome, &end.answer) {
        // A client that is told 422 pays another way, and then the finisher pays too.
        if !ending.is_inconclusive {
            end.answer = Answer::Instead(rejections::interrupted(visits.failed()));
        }
        end.cause = Some(match visits.failed() {
            Some(step) => format!("its step {step:?} failed").into(),
            None => doubt_after(ending.exit).as_str().into(),
        });
    }
    end
}

/// The outcome by what the handler has said, or else by its status and how far it got.
fn by_the_answer(mode: Mode, ending: Ending, marks: Marks) -> Outcome {
    let has_begun = marks.has_begun || marks.has_named_resource && mode != Mode::Transactional;
    // A journal or a rollback shows what has happened, however far the handler got.
    let reach = if mode == Mode::Lease { marks.reach } else { Reach::Head };
    let effect = match (stated(ending, marks), ending.hint) {
        (Some(Effect::Refused | Effect::None), _) if ending.is_relayed && reach != Reach::Head => {
            return Outcome::Unknown(Doubt::WorkHadBegun);
        }
        (Some(effect), _) => effect,
        (None, Hint::Status(effect) | Hint::Known(effect))
            if matches!(effect, Effect::Committed | Effect::Unknown) =>
        {
            effect
        }
        // No rule about statuses can know how far a handler had got when a timeout layer dropped it.
        (None, _) if ending.exit == Exit::TimeoutStatus => Effect::Unknown,
        (None, _) if has_begun => return Outcome::Unknown(Doubt::WorkHadBegun),
        (None, Hint::Status(effect) | Hint::Known(effect)) => effect,
        (None, _) if reach == Reach::Head => Effect::Refused,
        (None, Hint::ComeBack) => Effect::Unknown,
        (None, Hint::Refusal) if reach == Reach::Body => return Outcome::Correctable,
        (None, Hint::Refusal) => Effect::Committed,
    };
    match effect {
        Effect::Committed => Outcome::COMMITTED,
        Effect::Refused => Outcome::Refused,
        Effect::None => Outcome::NoEffect,
        Effect::Unknown => Outcome::Unknown(doubt_after(ending.exit)),
    }
}

/// What the response states, or else what a mark still says now that the handler has ended.
fn stated(ending: Ending, marks: Marks) -> Option<Effect> {
    ending.stated.or_else(|| match (marks.effect?, ending.exit) {
        (_, Exit::Stopped(_)) => None,
        // A timeout layer inside may have dropped the handler long after its mark.
        (_, Exit::TimeoutStatus) => Some(Effect::Unknown),
        // The handler went on to answer, so it did not stop where it said that nothing had happened.
        (Effect::None | Effect::Refused, Exit::Success | Exit::BrokenBody)
            if !marks.is_marked_in_body =>
        {
            None
        }
        (mark, _) => Some(mark),
    })
}

fn doubt_after(exit: Exit) -> Doubt {
    match exit {
        Exit::Success | Exit::Failure | Exit::Undone | Exit::Stopped(Stop::Halted) => {
            Doubt::HandlerFailed
        }
        Exit::BrokenBody => Doubt::ResponseBroken,
        Exit::TimeoutStatus | Exit::Stopped(Stop::RanTooLong) => Doubt::TimedOut,
        Exit::Stopped(Stop::Panicked) => Doubt::Panicked,
        Exit::Stopped(Stop::LeaseLapsed) => Doubt::LeaseLapsed,
    }
}

/// A handler without steps may have been given an operation that another began with them.
fn without_steps(outcome: Outcome, journal: &Journal) -> End {
    match (outcome, journal.first_work()) {
        (_, None) | (Outcome::Unknown(_), _) => End::own(outcome),
        (Outcome::Committed(_), Some(step)) => End::halted(
            Outcome::Unknown(Doubt::WorkHadBegun),
            &Halt::new(&step.name, Cause::Bypassed),
        ),
        _ => End::own(Outcome::Interrupted),
    }
}

/// With every effect inside a step, the journal knows what has happened, whatever the status says.
fn with_steps(ending: Ending, marks: Marks, journal: &Journal, visits: &Visits) -> End {
    if ending.exit == Exit::Undone || !journal.course.allows_answer() {
        return going_back(ending, marks, journal, visits);
    }
    let has_begun = marks.has_begun || marks.has_named_resource || journal.has_begun;
    let unfinished = if has_begun { Outcome::Interrupted } else { Outcome::NoEffect };
    let outcome = by_the_answer(Mode::Resumable, ending, marks);
    let is_turned_down =
        outcome == Outcome::Refused && journal.first_effect_step().is_none() && !marks.has_begun;
    if visits.has_outlived_handler && (visits.handles > 0 || visits.failed().is_some())
        || visits.has_failed_in_a_task && ending.exit == Exit::Success
    {
        let rejection = rejections::detached();
        let cause = Some("a spawned task did not finish its steps".into());
        return End { outcome: unfinished, answer: Answer::Instead(rejection), cause };
    }
    let says_unknown = ending.stated.or(marks.effect) == Some(Effect::Unknown);
    // A check before the steps may pass in one attempt, and refuse in the next, after the charge.
    if let Some(step) = visits.missed(journal)
        && (outcome.stores_reply()
            || !says_unknown && !ending.is_inconclusive && visits.failed().is_none())
    {
        return End::halted(Outcome::Interrupted, &Halt::new(&step.name, Cause::NotReached));
    }
    End::own(match outcome {
        // The handler knows of an effect that is outside its steps.
        Outcome::Unknown(_) if says_unknown => outcome,
        // The handler has answered as if it knew, and another attempt might take another course.
        Outcome::Committed(_) if journal.steps.iter().any(Step::is_in_doubt) => {
            let outcome = Outcome::Unknown(Doubt::StepInDoubt);
            return End { outcome, answer: Answer::Unfinished, cause: None };
        }
        // The handler gave up on a step just as it finished. The next attempt is given its value.
        Outcome::Committed(_) if visits.has_overlooked_an_effect(journal) => Outcome::Interrupted,
        // After the charge, `?` turns a step's unique violation into a 409. That is no decision to stop.
        Outcome::Committed(_)
            if ending.exit != Exit::Success
                && visits.failed().is_some()
                && stated(ending, marks).is_none()
                && journal.all_steps().any(Step::may_have_effect) =>
        {
            Outcome::Interrupted
        }
        Outcome::Committed(_) => outcome,
        // Reads begin no work, so a refusal after them stands.
        _ if is_turned_down && !journal.is_accepted => outcome,
        // A client that was told to come back must find it.
        _ if is_turned_down && ending.hint != Hint::ComeBack && !ending.is_inconclusive => {
            Outcome::COMMITTED
        }
        _ => unfinished,
    })
}

/// Once an operation turns back, only its undos can end it.
fn going_back(ending: Ending, marks: Marks, journal: &Journal, visits: &Visits) -> End {
    match (ending.exit, &journal.course, visits.missed(journal)) {
        // The handler knows of an effect that no undo can.
        _ if ending.stated.or(marks.effect) == Some(Effect::Unknown) => {
            End { answer: Answer::Unfinished, ..End::own(Outcome::Unknown(Doubt::HandlerFailed)) }
        }
        (Exit::Undone, _, Some(step)) => {
            End::halted(Outcome::Interrupted, &Halt::new(&step.name, Cause::NotReached))
        }
        (Exit::Undone, Course::Undoing(Some(_)), None) => End::own(Outcome::COMMITTED),
        (Exit::Undone, Course::Undoing(None), None) => {
            End { answer: Answer::Instead(rejections::cancelled()), ..End::own(Outcome::Cancelled) }
        }
        _ => End::own(Outcome::Interrupted),
    }
}

/// A transaction can be rolled back, so it leaves no outcome unknown.
fn in_transaction(ending: Ending, marks: Marks) -> End {
    let is_stated = stated(ending, marks).is_some() || matches!(ending.hint, Hint::Known(_));
    let rollback = match (by_the_answer(Mode::Transactional, ending, marks), ending.exit) {
        (_, Exit::Stopped(stop)) => Rollback::Stopped(stop),
        _ if !ending.is_whole => Rollback::ResponseNotStorable,
        // The caller would take the response to mean something that the rollback makes untrue.
        (Outcome::Unknown(_), Exit::Success) | (Outcome::Unknown(Doubt::WorkHadBegun), _) => {
            Rollback::Unsure
        }
        (Outcome::Unknown(_), _) => return End::own(Outcome::NoEffect),
        // An error that is stored, such as a declined card, keeps no half-made rows.
        (Outcome::Committed(_), exit) if exit != Exit::Success && !is_stated => {
            return End::own(Outcome::Committed(HandlerWrites::Undo));
        }
        (outcome, _) => return End::own(outcome),
    };
    let answer = Answer::Instead(rejections::rolled_back(rollback));
    End { outcome: Outcome::RolledBack(rollback), answer, cause: None }
}

/// What takes the place of an `outcome` that would vouch for a body that has not matched its digest, or
/// bind the key to it.
fn overruled_by_upload(
    mode: Mode,
    outcome: Outcome,
    marks: Marks,
    journal: &Journal,
) -> Option<Outcome> {
    let unknown = Outcome::Unknown(Doubt::BodyUnverified);
    Some(match (marks.upload, outcome, mode) {
        (Upload::Sound, ..) => return None,
        // The next attempt would recall that step, and commit its value under a body that matches.
        (Upload::Failed { sound_steps }, _, Mode::Resumable)
            if journal.finished_steps() > sound_steps =>
        {
            unknown
        }
        (_, Outcome::Committed(_) | Outcome::Correctable, Mode::Lease) => unknown,
        (_, Outcome::Committed(_), Mode::Resumable) if marks.has_begun || journal.has_begun => {
            Outcome::Interrupted
        }
        (_, Outcome::Committed(_), _) => Outcome::Refused,
        // It may be the digest that was wrong, and the corrected request has another.
        (Upload::Failed { .. }, Outcome::NoEffect, _) => Outcome::Refused,
        // Whoever settles it must know that what they find may be of other content.
        (Upload::Failed { .. }, Outcome::Unknown(_), Mode::Lease) => unknown,
        _ => return None,
    })
}

#[cfg(test)]
mod tests;
