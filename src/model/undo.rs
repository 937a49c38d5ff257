//! Whether an operation turns back.
//!
//! A cancel, a deadline or the handler only *asks* for an undo. The handler is then run up to its first new
//! step, so that every doubt is settled and every undo is registered, and [`turn`] decides.

use bytes::Bytes;

use super::{
    journal::{Journal, Step},
    plan::Visits,
    rejections::{Cause, Halt},
};

/// Which way an operation is going. A reply is the handler's, to be stored once all is undone. Without
/// one, the operation ends as cancelled.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) enum Course {
    #[default]
    Forward,
    /// An undo was asked for, and an effect that no undo names had happened.
    PastReturn,
    UndoAsked(Option<Bytes>),
    /// From here on no attempt goes forward.
    Undoing(Option<Bytes>),
}

impl Course {
    pub(crate) fn is_back(&self) -> bool {
        matches!(self, Self::UndoAsked(_) | Self::Undoing(_))
    }

    /// Whether the handler's own answer can still end the operation.
    pub(crate) fn allows_answer(&self) -> bool {
        !self.is_back() || *self == Self::UndoAsked(None)
    }
}

/// Leaves out the reply, which must not reach a log.
impl std::fmt::Debug for Course {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Forward => "Forward",
            Self::PastReturn => "PastReturn",
            Self::UndoAsked(_) => "UndoAsked",
            Self::Undoing(_) => "Undoing",
        })
    }
}

/// The answer to a cancel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cancellation {
    /// Nothing of the operation stands, and nothing of it will ever run. This is final.
    Cancelled,
    /// An undo has been asked for. It may yet turn out to be too late, so ask again.
    Undoing,
    /// The operation has ended or will go on, or nobody knows what it did.
    TooLate,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Turn {
    /// Nobody asks for an undo.
    GoOn,
    /// Store this course, and look again.
    Take(Course),
    /// A wait has yet to be closed, and its value may need an undo.
    NotYet,
    RunUndos,
    Halt(Halt),
}

/// Decides what becomes of a handler that has come to rest.
pub(crate) fn turn(journal: &Journal, visits: &Visits) -> Turn {
    let (Course::UndoAsked(reply) | Course::Undoing(reply)) = &journal.course else {
        return Turn::GoOn;
    };
    let halt = |step: &Step, cause| Turn::Halt(Halt::new(&step.name, cause));
    let forward = || journal.all_steps().filter(|step| !step.is_undo);
    if let Some(step) = visits.missed(journal) {
        return halt(step, Cause::NotReached);
    }
    // A wait is in doubt only if its last look-up has failed.
    let is_unsettled = |step: &&Step| {
        step.finished_at.is_none()
            && (step.may_have_effect()
                || step.wait.is_some() && visits.failures.iter().any(|it| **it == step.name))
    };
    if let Some(step) = forward().find(is_unsettled) {
        return halt(step, Cause::Unsettled);
    }
    let is_decided = matches!(journal.course, Course::Undoing(_));
    match forward().find(|step| step.may_have_effect() && !visits.can_undo(step)) {
        Some(step) if is_decided => halt(step, Cause::UndoRemoved),
        Some(step) if reply.is_some() => halt(step, Cause::NoReturn),
        Some(_) => Turn::Take(Course::PastReturn),
        None if !is_decided => Turn::Take(Course::Undoing(reply.clone())),
        None if forward().any(|step| step.wait.is_some() && visits.is_at(&step.name)) => {
            Turn::NotYet
        }
        None => Turn::RunUndos,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::journal::{Kind, Progress};

    #[test]
    fn only_a_known_and_named_effect_is_undone() {
        use Course::{PastReturn, UndoAsked, Undoing};
        let (reply, done) = (Some(Bytes::from("402")), Progress::Finished("1".into()));
        let begun = Progress::Begun { stopped_at: None };
        let halt = |cause| Turn::Halt(Halt::new("charge", cause));
        #[rustfmt::skip]
        let table = [
            // course, the charge, is reached, is named
            (Course::Forward,          &done,                 true,  true,  Turn::GoOn),
            (UndoAsked(None),          &done,                 true,  true,  Turn::Take(Undoing(None))),
            (UndoAsked(reply.clone()), &Progress::NotApplied, false, false, Turn::Take(Undoing(reply.clone()))),
            (UndoAsked(None),          &done,                 false, true,  halt(Cause::NotReached)),
            (UndoAsked(None),          &begun,                true,  true,  halt(Cause::Unsettled)),
            (UndoAsked(None),          &done,                 true,  false, Turn::Take(PastReturn)),
            (UndoAsked(reply.clone()), &done,                 true,  false, halt(Cause::NoReturn)),
            (Undoing(None),            &done,                 true,  false, halt(Cause::UndoRemoved)),
            (Undoing(None),            &done,                 true,  true,  Turn::RunUndos),
        ];
        for (course, progress, is_reached, is_named, expected) in table {
            let mut journal = Journal { course, ..Journal::default() };
            let step = journal.put("charge", Kind::Repeatable, progress.clone(), 0);
            step.finished_at = (*progress == done).then_some(1);
            let names = |has: bool| has.then(|| "charge".to_owned()).into_iter().collect();
            let visits = Visits {
                reached: names(is_reached),
                undoable: names(is_named),
                ..Visits::default()
            };
            assert_eq!(turn(&journal, &visits), expected, "{journal:?}");
        }
    }
}
