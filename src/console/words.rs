//! What the console says about states, causes and actions.

use std::time::{Duration, SystemTime};

use super::{
    action::{Action, step_in_doubt},
    rows::Pile,
};
use crate::{
    Doubt, Record,
    model::{journal::Progress, request::Protocol, schedule},
    operator::{State, Step, StepState},
};

pub(super) const CHANGED: &str = "this has changed since you looked, so nothing was done to it";

pub(super) fn pile(pile: Pile) -> &'static str {
    match pile {
        Pile::Unknown => "Unknown",
        Pile::StuckUndo => "Stuck undo",
        Pile::Abandoned => "Abandoned",
        Pile::LateSignal => "Late signal",
        Pile::Unreadable => "Unreadable",
        Pile::Running => "Running",
        Pile::Waiting => "Waiting",
        Pile::Retrying => "Retrying",
        Pile::Finished => "Finished",
        Pile::Failed => "Failed",
        Pile::Cancelled => "Cancelled",
    }
}

pub(super) fn meaning(pile: Pile) -> &'static str {
    match pile {
        Pile::Unknown => "Nobody knows whether the effect happened. Retries are refused meanwhile.",
        Pile::StuckUndo => "The undo has not finished, so some effects may still stand.",
        Pile::Abandoned => "Stopped midway. Only its client or you will resume it.",
        Pile::LateSignal => "Money may have been taken for an order that was given up.",
        Pile::Unreadable => "The record cannot be opened. Requests with its key get 503.",
        Pile::Running => "An attempt is running now.",
        Pile::Waiting => "Waiting for a signal or a time.",
        Pile::Retrying => "Interrupted, and due to be tried again.",
        Pile::Finished => "It has ended, and retries get its stored answer.",
        Pile::Failed => "No attempt had an effect. The same request may run again.",
        Pile::Cancelled => "Nothing of it stands, and nothing will run under its key.",
    }
}

pub(super) fn doubt(doubt: Doubt) -> &'static str {
    match doubt {
        Doubt::LeaseLapsed => "Its process crashed, froze or lost the store.",
        Doubt::HandlerFailed => "The handler failed without saying what it had done.",
        Doubt::Panicked => "The handler panicked.",
        Doubt::TimedOut => "The handler timed out.",
        Doubt::ResponseBroken => "The response broke off.",
        Doubt::WorkHadBegun => "The handler refused after it had begun its work.",
        Doubt::StepInDoubt => "A step began, and its result was not stored.",
        Doubt::BodyUnverified => "The handler acted on an upload that was cut off or altered.",
        Doubt::PastReturn => "The handler decided to undo an effect that has no undo.",
        Doubt::Other => "A later release recorded a cause that this one does not know.",
    }
}

/// What the operation is waiting for.
pub(super) fn situation(record: &Record) -> String {
    let (pile, next_try) = (Pile::of(record), record.next_try_at());
    if let Some(step) = step_in_doubt(record) {
        return match step.state() {
            StepState::ValueLost => {
                format!("Waiting for you to give the lost value of “{}”.", step.name())
            }
            _ => format!("Waiting for you to say whether the step “{}” happened.", step.name()),
        };
    }
    match (record.state(), record.reconciler().zip(next_try)) {
        (State::Unconfirmed, Some((name, at))) => {
            format!("Waiting for the reconciler “{name}”, which is due to be asked {}.", when(at))
        }
        (State::Unconfirmed, None) => "Waiting for you to say whether it happened.".into(),
        _ if record.is_abandoned() && schedule::chore(record).is_some() => {
            "Waiting for you to fix the cause and try again. The finisher has given up.".into()
        }
        _ if record.is_abandoned() => {
            "Waiting for its client to retry. Its request was not kept for the finisher.".into()
        }
        (State::Waiting, _) => {
            let waits = record.steps().iter().filter_map(|step| wait(record, step));
            waits
                .reduce(|all, next| format!("{all} {next}"))
                .unwrap_or_else(|| meaning(pile).into())
        }
        (State::Interrupted, _) => match (next_try, record.protocol()) {
            (Some(at), _) => format!("Waiting for the finisher, which is due {}.", when(at)),
            (None, Protocol::Job) => "Waiting for its queue to deliver it again.".into(),
            (None, _) => "Waiting for its client to retry.".into(),
        },
        _ if record.is_redacted() => "It has ended, and its answer has been redacted.".into(),
        _ => meaning(pile).into(),
    }
}

fn wait(record: &Record, step: &Step) -> Option<String> {
    let waiting = step.wait.as_ref().filter(|_| step.state() == StepState::Waiting)?;
    let left = waiting.deadline.saturating_sub(record.data.journal.as_ref()?.clock?);
    let end = when(record.updated_at().checked_add(Duration::from_millis(left))?);
    Some(match step.topic() {
        Some(topic) => {
            format!("Waiting for the signal “{}” about {topic}. The wait ends {end}.", step.name())
        }
        None => format!("Sleeping at “{}”. It wakes {end}.", step.name()),
    })
}

pub(super) fn step(step: &Step, is_running: bool) -> &'static str {
    match step.state() {
        StepState::Begun | StepState::Unconfirmed if is_running => "Running",
        StepState::NotApplied => "Did not happen",
        StepState::Begun => "Not finished",
        StepState::Unconfirmed => "Unknown",
        StepState::Finished if step.progress == Progress::Finished(Default::default()) => {
            "Ended without a signal"
        }
        StepState::Finished => "Done",
        StepState::ValueLost => "Done, value lost",
        StepState::Waiting => "Waiting",
    }
}

pub(super) fn action(action: Action) -> &'static str {
    match action {
        Action::TryAgain => "Try again",
        Action::Happened => "It happened",
        Action::NotHappened => "It did not happen",
        Action::Cancel => "Cancel",
        Action::Redact => "Redact",
        Action::Dismiss => "Dismiss",
        Action::Free => "Free the key",
    }
}

/// What will follow from an action, which may be about one step.
pub(super) fn consequence(action: Action, is_about_step: bool) -> &'static str {
    match action {
        Action::TryAgain => {
            "Recovery tries now, with its tries counted afresh. Look-ups are asked first, and no \
             finished step runs again."
        }
        Action::Happened if is_about_step => {
            "The step never runs again. The operation goes on from it, with the value that you give."
        }
        Action::Happened => {
            "The operation ends and never runs again. Every retry gets the answer that you give."
        }
        Action::NotHappened if is_about_step => {
            "The step runs again. If it did happen, or a slow call still lands, its effect is doubled."
        }
        Action::NotHappened => {
            "The next retry runs. If it did happen, or a slow call still lands, its effect is doubled."
        }
        Action::Cancel => {
            "Its steps are undone, and retries are refused as cancelled. If a step that has no undo \
             has happened, it goes on instead."
        }
        Action::Redact => {
            "The stored response, the note and the steps are dropped for good. The key stays spent."
        }
        Action::Dismiss => "The signal leaves this list. Nothing is refunded, and nothing runs.",
        Action::Free => {
            "The record is deleted, and the next retry runs. If the operation had an effect, that is doubled."
        }
    }
}

pub(super) fn done(action: Action, count: usize) -> String {
    let operations = counted(count as u64, "operation");
    match action {
        Action::TryAgain => format!("Recovery will try {operations} again."),
        Action::Happened => format!("Recorded for {operations}: it happened."),
        Action::NotHappened => format!("Recorded for {operations}: it did not happen."),
        Action::Cancel => format!("Asked {operations} to cancel."),
        Action::Redact => format!("Redacted {operations}."),
        Action::Dismiss => format!("Dismissed {}.", counted(count as u64, "signal")),
        Action::Free => format!("Freed {}.", counted(count as u64, "key")),
    }
}

pub(super) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// An error's message, with a capital and a full stop.
pub(super) fn sentence(message: &str) -> String {
    let mut rest = message.trim_end_matches('.').chars();
    let first = rest.next().map(|first| first.to_ascii_uppercase());
    first.into_iter().chain(rest).chain(['.']).collect()
}

/// In the largest unit of which there are two.
pub(super) fn span(time: Duration) -> String {
    let units = [("days", 86_400_000), ("h", 3_600_000), ("min", 60_000), ("s", 1000)];
    let unit = units.into_iter().find(|(_, millis)| time.as_millis() >= 2 * millis);
    let (name, millis) = unit.unwrap_or(("ms", 1));
    format!("{} {name}", time.as_millis() / millis)
}

pub(super) fn ago(time: SystemTime) -> String {
    match time.elapsed() {
        Ok(age) if age.as_secs() >= 2 => format!("{} ago", span(age)),
        _ => "just now".into(),
    }
}

fn when(time: SystemTime) -> String {
    match time.duration_since(SystemTime::now()) {
        Ok(left) if left.as_secs() >= 2 => format!("in {}", span(left)),
        _ => "now".into(),
    }
}
