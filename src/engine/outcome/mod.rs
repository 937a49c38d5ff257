//! What the end of a handler means for its key.
//!
//! [`judge`] is the only place that decides whether a key may be freed. Protocols describe how the
//! handler ended, the handler adds its marks, and the hold carries out the result.

mod upload;

pub(super) use self::upload::Upload;
pub(crate) use self::upload::UploadEvent;
use super::record::{Change, Doubt};
use crate::store::HandlerWrites;

/// What an attempt did to the world.
///
/// It is normally read from the response's status. A handler that knows better puts one in the
/// response's extensions (with axum, by returning it as a response part) or calls
/// [`Attempt::mark`](crate::Attempt::mark).
///
/// ```
/// # #[cfg(feature = "axum")] {
/// use axum::{http::StatusCode, response::IntoResponse};
/// use tower_idempotency::Effect;
///
/// async fn charge() -> impl IntoResponse {
///     // The provider could not be reached, so nothing was sent, and a retry may simply run.
///     (StatusCode::SERVICE_UNAVAILABLE, Effect::None, "try again")
/// }
/// # }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Effect {
    /// The operation is over. Its response is stored and replayed.
    Committed,
    /// The request was turned away before any work. The key is free, also for a corrected request.
    Refused,
    /// The attempt failed and changed nothing. The same request may run again.
    None,
    /// The effect may have happened. Nothing runs again until someone finds out.
    Unknown,
}

/// How an attempt holds its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Lease,
    Transactional,
    /// By a lease, with every effect inside a step.
    Resumable,
}

/// How a handler ended, as its protocol sees it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ending {
    pub(crate) exit: Exit,
    /// The effect that the response itself states.
    pub(crate) stated: Option<Effect>,
    /// The effect that its status suggests.
    pub(crate) inferred: Effect,
    /// Whether it was the application's classifier that read the status so.
    pub(crate) is_classified: bool,
    /// Whether all of the response can be stored.
    pub(crate) is_whole: bool,
}

impl Ending {
    /// An ending with no status to go by.
    pub(crate) const fn without_status(exit: Exit) -> Self {
        Self { exit, stated: None, inferred: Effect::Unknown, is_classified: false, is_whole: true }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    Success,
    /// An error, or a status that is not a success.
    Failure,
    /// The status with which a timeout layer answers after it has dropped a handler.
    TimeoutStatus,
    /// The response's body failed, or its reader left.
    BrokenBody,
    /// The handler did not return.
    Stopped(Stop),
}

/// Why a handler did not return.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    Panicked,
    RanTooLong,
    LeaseLapsed,
    /// One of its steps could not go on.
    Halted,
}

/// What a handler has said through its attempt.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Marks {
    pub(super) effect: Option<Effect>,
    /// Once work has begun, a status alone can no longer say that there was no effect.
    pub(super) has_begun: bool,
    /// Whether a step that must not be repeated has begun and not finished.
    pub(super) has_step_in_doubt: bool,
    pub(super) finished_steps: u32,
    pub(super) upload: Upload,
}

impl Marks {
    /// Notes that work has begun, which outdates an earlier mark that nothing had happened.
    pub(super) fn begin_work(&mut self) {
        self.has_begun = true;
        self.effect.take_if(|mark| matches!(mark, Effect::None | Effect::Refused));
    }
}

/// What becomes of a key when its attempt ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    /// The reply is stored. Only a transaction can leave the handler's writes out.
    Committed(HandlerWrites),
    /// The key is freed.
    Refused,
    /// The same request may run again.
    NoEffect,
    Unknown(Doubt),
    /// The next attempt goes on from the journal.
    Interrupted,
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

impl Outcome {
    /// What this does to a record that is held by a lease. A rollback leaves no record to change.
    pub(super) fn change(self, reply: bytes::Bytes) -> Option<Change> {
        Some(match self {
            Self::Committed(_) => Change::Commit(reply),
            Self::Refused => Change::Refuse,
            Self::NoEffect => Change::Fail,
            Self::Unknown(doubt) => Change::Doubt(doubt),
            Self::Interrupted => Change::Interrupt,
            Self::RolledBack(_) => return None,
        })
    }

    pub(crate) fn effect(self) -> Effect {
        match self {
            Self::Committed(_) => Effect::Committed,
            Self::Refused => Effect::Refused,
            Self::NoEffect | Self::RolledBack(_) => Effect::None,
            Self::Unknown(_) | Self::Interrupted => Effect::Unknown,
        }
    }
}

/// Decides what becomes of a key.
pub(super) fn judge(mode: Mode, ending: Ending, marks: Marks) -> Outcome {
    let stated = ending.stated.or_else(|| standing_mark(marks.effect?, ending.exit));
    let inferred = match (ending.inferred, ending.exit) {
        // No rule about statuses can know how far a handler had got when a timeout layer dropped it.
        (Effect::Refused | Effect::None, Exit::TimeoutStatus) => Effect::Unknown,
        (inferred, _) => inferred,
    };
    let outcome = match stated.unwrap_or(inferred) {
        Effect::Refused | Effect::None if stated.is_none() && marks.has_begun => {
            Outcome::Unknown(Doubt::WorkHadBegun)
        }
        Effect::Refused => Outcome::Refused,
        Effect::None => Outcome::NoEffect,
        Effect::Unknown => Outcome::Unknown(doubt_after(ending.exit)),
        Effect::Committed => Outcome::Committed(HandlerWrites::Keep),
    };
    let outcome = match mode {
        Mode::Lease => outcome,
        Mode::Resumable => with_steps(outcome, ending.stated.or(marks.effect), marks),
        Mode::Transactional => {
            in_transaction(outcome, ending, stated.is_some() || ending.is_classified)
        }
    };
    upload::with_upload(mode, outcome, marks)
}

/// Whether the outcome is committed if the request's body turns out to be sound. Only then is the rest
/// of an upload worth waiting for.
pub(super) fn would_commit(mode: Mode, ending: Ending, marks: Marks) -> bool {
    matches!(judge(mode, ending, Marks { upload: Upload::Sound, ..marks }), Outcome::Committed(_))
}

/// What an earlier `mark` still says, now that the handler has ended.
fn standing_mark(mark: Effect, exit: Exit) -> Option<Effect> {
    match (mark, exit) {
        (_, Exit::Stopped(_)) => None,
        // A timeout layer inside may have dropped the handler long after its mark.
        (_, Exit::TimeoutStatus) => Some(Effect::Unknown),
        // The handler went on to answer, so it did not stop where it said that nothing had happened.
        (Effect::None | Effect::Refused, Exit::Success | Exit::BrokenBody) => None,
        _ => Some(mark),
    }
}

fn doubt_after(exit: Exit) -> Doubt {
    match exit {
        Exit::Success | Exit::Failure | Exit::Stopped(Stop::Halted) => Doubt::HandlerFailed,
        Exit::BrokenBody => Doubt::ResponseBroken,
        Exit::TimeoutStatus | Exit::Stopped(Stop::RanTooLong) => Doubt::TimedOut,
        Exit::Stopped(Stop::Panicked) => Doubt::Panicked,
        Exit::Stopped(Stop::LeaseLapsed) => Doubt::LeaseLapsed,
    }
}

/// With every effect inside a step, the journal knows what has happened, whatever the status says.
fn with_steps(outcome: Outcome, said: Option<Effect>, marks: Marks) -> Outcome {
    match outcome {
        // The handler has answered as if it knew, and another attempt might take another course.
        Outcome::Committed(_) if marks.has_step_in_doubt => Outcome::Unknown(Doubt::StepInDoubt),
        Outcome::Committed(_) => outcome,
        // The handler knows of an effect that is outside its steps.
        Outcome::Unknown(_) if said == Some(Effect::Unknown) => outcome,
        _ if marks.has_begun => Outcome::Interrupted,
        Outcome::Refused => outcome,
        _ => Outcome::NoEffect,
    }
}

/// A transaction can be rolled back, so it leaves no outcome unknown.
fn in_transaction(outcome: Outcome, ending: Ending, is_stated: bool) -> Outcome {
    match (outcome, ending.exit) {
        (_, Exit::Stopped(stop)) => Outcome::RolledBack(Rollback::Stopped(stop)),
        _ if !ending.is_whole => Outcome::RolledBack(Rollback::ResponseNotStorable),
        // The caller would take the response to mean something that the rollback makes untrue.
        (Outcome::Unknown(_), Exit::Success) | (Outcome::Unknown(Doubt::WorkHadBegun), _) => {
            Outcome::RolledBack(Rollback::Unsure)
        }
        (Outcome::Unknown(_), _) => Outcome::NoEffect,
        // An error that is stored, such as a declined card, keeps no half-made rows.
        (Outcome::Committed(_), exit) if exit != Exit::Success && !is_stated => {
            Outcome::Committed(HandlerWrites::Undo)
        }
        _ => outcome,
    }
}

#[cfg(test)]
mod tests;
