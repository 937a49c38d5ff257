//! What a resumable operation has done so far.

use std::{
    fmt,
    time::{Duration, SystemTime},
};

use bytes::Bytes;

use super::dates::time_of;

/// The part of a record that lets another attempt go on where one stopped.
#[derive(Clone, Debug, Default)]
pub(crate) struct Journal {
    /// The number of the last attempt that was claimed as resumable. A release that knows nothing of
    /// journals keeps this one when it claims the record, but the numbers then differ.
    pub(crate) attempt: u32,
    /// Whether a step has begun, or may have. From then on the key is bound to its content.
    pub(crate) has_begun: bool,
    /// In the order in which they first began. Only one that has had no effect is ever removed.
    pub(crate) steps: Vec<Step>,
    /// What the finisher needs to send the request again. Only the layer can read it.
    pub(crate) kept_request: Option<Bytes>,
    /// How often the finisher has tried since a step last finished.
    pub(crate) finisher_tries: u32,
}

/// One step of a resumable operation, as an operator sees it. It gives no access to the step's value.
#[derive(Clone)]
pub struct Step {
    pub(crate) name: String,
    pub(crate) kind: Kind,
    pub(crate) progress: Progress,
    /// In milliseconds since the Unix epoch, by the clock of the process that ran the step.
    pub(crate) started_at: u64,
    pub(crate) finished_at: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Repeatable,
    /// A step that had no look-up when it ran may have left nothing for a later one to find.
    Once {
        has_look_up: bool,
    },
    Transaction,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    /// It is known to have had no effect so far.
    NotApplied,
    /// It may have had its effect. `stopped_at` is when its attempt stopped, in microseconds since the
    /// Unix epoch by the store's clock. Whoever next rewrites the record fills that in.
    Begun { stopped_at: Option<u64> },
    /// Holds its value, as JSON.
    Finished(Bytes),
    /// It has had its effect, and its value could not be stored.
    ValueLost,
}

/// Where a [`Step`] stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StepState {
    /// It has had no effect, and runs when the handler reaches it.
    NotApplied,
    /// It has begun and not finished, and the next attempt can deal with that: by running a repeatable
    /// step again, or by a once step's look-up.
    Begun,
    /// It has begun and not finished, and has no look-up. Unless it is running now, an operator must
    /// say whether it happened.
    Unconfirmed,
    /// It has had its effect, and its value is stored.
    Finished,
    /// It has had its effect, and its value could not be stored. An operator must give one.
    ValueLost,
}

impl Step {
    /// The name under which the step is recorded. [`Record::derived_key`](crate::Record::derived_key)
    /// gives its key.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where it stands.
    pub fn state(&self) -> StepState {
        match (&self.progress, self.kind) {
            (Progress::NotApplied, _) => StepState::NotApplied,
            (Progress::Begun { .. }, Kind::Repeatable | Kind::Once { has_look_up: true }) => {
                StepState::Begun
            }
            // A transaction step is only ever begun if it ended its own transaction.
            (Progress::Begun { .. }, _) => StepState::Unconfirmed,
            (Progress::Finished(_), _) => StepState::Finished,
            (Progress::ValueLost, _) => StepState::ValueLost,
        }
    }

    /// When it last began, by the clock of the process that ran it.
    pub fn started_at(&self) -> SystemTime {
        time_of(self.started_at)
    }

    /// When it finished, or was found or settled as applied.
    pub fn finished_at(&self) -> Option<SystemTime> {
        self.finished_at.map(time_of)
    }

    /// Whether it must not be repeated, and nobody knows if it happened.
    pub(crate) fn is_in_doubt(&self) -> bool {
        matches!(self.progress, Progress::Begun { .. }) && self.kind != Kind::Repeatable
    }

    /// Whether no attempt can get past it.
    pub(crate) fn needs_operator(&self) -> bool {
        matches!(self.state(), StepState::Unconfirmed | StepState::ValueLost)
    }

    /// What is left of a quiet period at `now`, which is on the same clock as `stopped_at`.
    pub(crate) fn quiet_left(&self, quiet_period: Duration, now: u64) -> Duration {
        match self.progress {
            Progress::Begun { stopped_at: Some(at) } => {
                quiet_period.saturating_sub(Duration::from_micros(now.saturating_sub(at)))
            }
            _ => quiet_period,
        }
    }
}

/// Leaves out the value, which must not reach a log.
impl fmt::Debug for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Step")
            .field("name", &self.name)
            .field("state", &self.state())
            .finish_non_exhaustive()
    }
}

impl Journal {
    pub(crate) fn position(&self, name: &str) -> Option<usize> {
        self.steps.iter().position(|step| step.name == name)
    }

    /// Gives a step an entry, in place of any that it has. `now` is in milliseconds.
    pub(crate) fn put(&mut self, name: &str, kind: Kind, progress: Progress, now: u64) {
        let step =
            Step { name: name.to_owned(), kind, progress, started_at: now, finished_at: None };
        match self.position(name) {
            Some(position) => self.steps[position] = step,
            None => self.steps.push(step),
        }
    }

    /// What counts against the limit in bytes: the names and the values.
    pub(crate) fn size(&self) -> usize {
        let size = |step: &Step| match &step.progress {
            Progress::Finished(value) => step.name.len() + value.len(),
            _ => step.name.len(),
        };
        self.steps.iter().map(size).sum()
    }
}
