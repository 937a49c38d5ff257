//! What a resumable operation has done so far.

use std::{
    fmt,
    ops::Deref,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;

use super::{
    parts::{Archive, Parts},
    undo::Course,
};
use crate::timing::time_of;

/// The part of a record that lets another attempt go on where one stopped.
#[derive(Clone, Debug, Default)]
pub(crate) struct Journal {
    /// Whether a step has begun, or may have. From then on the key is bound to its content.
    pub(crate) has_begun: bool,
    /// Those that are in the record, in the order in which they first began. Every unfinished step is here.
    pub(crate) steps: Vec<Step>,
    /// What the finisher needs to send the request again, unless that is in a part. Only the layer can read it.
    pub(crate) kept_request: Option<Bytes>,
    pub(crate) parts: Parts,
    /// The steps in those parts, once they have been read. An attempt always has them.
    pub(crate) archive: Arc<Archive>,
    /// How often the finisher has tried since a step last finished.
    pub(crate) finisher_tries: u32,
    /// Whether a client has been told that the operation is under way, so that it must end with a stored answer.
    pub(crate) is_accepted: bool,
    pub(crate) course: Course,
    /// The operation's own clock as of the record's last change, in milliseconds. It starts when it is first
    /// needed, and runs by the store's. Every time below is on it, so replicas need not agree on the date.
    pub(crate) clock: Option<u64>,
    /// When an undo is asked for.
    pub(crate) deadline: Option<u64>,
    /// No attempt starts before this, unless the operation is woken.
    pub(crate) wakes_at: Option<u64>,
    /// What requests get while the operation waits.
    pub(crate) interim: Option<Bytes>,
}

/// One step of a resumable operation, as an operator sees it. It gives no access to the step's value.
#[derive(Clone)]
pub struct Step {
    pub(crate) name: String,
    /// As in [`Name`].
    pub(crate) item_len: usize,
    pub(crate) kind: Kind,
    pub(crate) progress: Progress,
    /// In milliseconds since the Unix epoch, by the clock of the process that ran the step.
    pub(crate) started_at: u64,
    /// It rises from step to step, and so gives the order in which they finished.
    pub(crate) finished_at: Option<u64>,
    /// Whether it is a step of an undo.
    pub(crate) is_undo: bool,
    /// How many of its keys its receiver has made void.
    pub(crate) spent_keys: u32,
    pub(crate) wait: Option<Box<Waiting>>,
}

/// The name under which a step is recorded. In an item of a list it starts with that item's, as in
/// `pay[seller-17]/transfer`. Names are a stored format, since keys are derived from them.
#[derive(Clone, Debug)]
pub(crate) struct Name {
    text: String,
    item_len: usize,
}

impl Name {
    /// `item` is empty for a step of the handler itself.
    pub(crate) fn new(item: &str, own: &str) -> Self {
        Self { text: [item, own].concat(), item_len: item.len() }
    }

    pub(crate) fn item(&self) -> &str {
        &self.text[..self.item_len]
    }

    /// What the handler calls it.
    pub(crate) fn own(&self) -> &str {
        &self.text[self.item_len..]
    }

    /// The name of an item of this list. A bracket in its id is doubled, so that no two names run together.
    pub(crate) fn of_item(&self, id: &str) -> String {
        format!("{}[{}]/", self.text, id.replace(']', "]]"))
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.text
    }
}

/// What a wait pins when it is first reached. Its times are on the operation's clock.
#[derive(Clone, Debug, Default)]
pub(crate) struct Waiting {
    /// `None` for a sleep.
    pub(crate) topic: Option<String>,
    pub(crate) is_across_scopes: bool,
    pub(crate) deadline: u64,
    pub(crate) next_poll: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Repeatable,
    /// A step that had no look-up when it ran may have left nothing for a later one to find.
    Once {
        has_look_up: bool,
    },
    Transaction,
    /// It pins a value and has no effect.
    Read,
    /// A wait or a sleep. Its value is empty if no signal has ended it.
    Wait,
    /// It pins a list, and stands for the steps of its items.
    List,
}

impl Kind {
    pub(crate) fn has_effect(self) -> bool {
        !matches!(self, Self::Read | Self::Wait | Self::List)
    }

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Repeatable => "repeatable",
            Self::Once { .. } => "once",
            Self::Transaction => "transaction",
            Self::Read => "read",
            Self::Wait => "wait",
            Self::List => "each",
        }
    }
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
    /// It is a wait or a sleep that has not ended.
    Waiting,
}

impl StepState {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::NotApplied => "not_applied",
            Self::Begun => "begun",
            Self::Unconfirmed => "unconfirmed",
            Self::Finished => "finished",
            Self::ValueLost => "value_lost",
            Self::Waiting => "waiting",
        }
    }
}

impl Step {
    /// The name under which the step is recorded. [`Record::step_key`](crate::Record::step_key)
    /// gives its key.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where it stands.
    pub fn state(&self) -> StepState {
        match (&self.progress, self.kind) {
            (Progress::NotApplied, _) => StepState::NotApplied,
            (Progress::Begun { .. }, Kind::Wait) => StepState::Waiting,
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

    /// Whether it is a step of an undo.
    pub fn is_undo(&self) -> bool {
        self.is_undo
    }

    /// The topic that it waits or has waited for, if it is a wait.
    pub fn topic(&self) -> Option<&str> {
        self.wait.as_ref()?.topic.as_deref()
    }

    pub(crate) fn item(&self) -> &str {
        &self.name[..self.item_len]
    }

    /// The names of the lists that it is in. A bracket in a name or an id adds one that no list has.
    pub(crate) fn lists(&self) -> impl Iterator<Item = &str> {
        self.item().match_indices('[').map(|(at, _)| &self.name[..at])
    }

    /// What counts against the limit in bytes: its name and its value.
    pub(crate) fn size(&self) -> usize {
        match &self.progress {
            Progress::Finished(value) => self.name.len() + value.len(),
            _ => self.name.len(),
        }
    }

    /// The label of its derived key.
    pub(crate) fn key_label(&self) -> String {
        match self.spent_keys {
            0 => self.name.clone(),
            spent => format!("{}\0{spent}", self.name),
        }
    }

    pub(crate) fn may_have_effect(&self) -> bool {
        self.kind.has_effect() && self.progress != Progress::NotApplied
    }

    /// Whether it has finished, and is not a wait that has timed out.
    pub(crate) fn has_value(&self) -> bool {
        matches!(&self.progress, Progress::Finished(value) if !value.is_empty())
    }

    /// Whether it must not be repeated, and nobody knows if it happened.
    pub(crate) fn is_in_doubt(&self) -> bool {
        matches!(self.progress, Progress::Begun { .. })
            && !matches!(self.kind, Kind::Repeatable | Kind::Wait)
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

    pub(crate) fn step(&self, name: &str) -> Option<&Step> {
        self.steps.iter().find(|step| step.name == name).or_else(|| self.archive.step(name))
    }

    /// Those in parts, and then those in the record.
    pub(crate) fn all_steps(&self) -> impl DoubleEndedIterator<Item = &Step> + Clone {
        self.archive.steps().iter().chain(&self.steps)
    }

    pub(crate) fn step_count(&self) -> usize {
        self.archive.steps().len() + self.steps.len()
    }

    pub(crate) fn has_item(&self, item: &str) -> bool {
        // The entry under the item's own name only says that it has taken no step.
        let is_its_step = |step: &Step| step.item() == item && step.name != item;
        self.archive.steps_of(item, 0).chain(&self.steps).any(is_its_step)
    }

    /// The first step of a kind that has an effect.
    pub(crate) fn first_effect_step(&self) -> Option<&Step> {
        self.all_steps().find(|step| step.kind.has_effect())
    }

    /// The first step that is not a read. A handler without steps cannot end an operation that has one.
    pub(crate) fn first_work(&self) -> Option<&Step> {
        self.all_steps().find(|step| step.kind != Kind::Read)
    }

    pub(crate) fn finished_steps(&self) -> u32 {
        let unfinished = self.steps.iter().filter(|step| step.finished_at.is_none()).count();
        (self.step_count() - unfinished) as u32
    }

    /// Begins a step's entry anew. `now` is in milliseconds.
    pub(crate) fn put(
        &mut self,
        name: &str,
        kind: Kind,
        progress: Progress,
        now: u64,
    ) -> &mut Step {
        let position = self.position(name);
        let spent_keys = position.map_or(0, |position| self.steps[position].spent_keys);
        let (name, started_at) = (name.to_owned(), now);
        let step = Step {
            name,
            item_len: 0,
            kind,
            progress,
            started_at,
            finished_at: None,
            is_undo: false,
            spent_keys,
            wait: None,
        };
        match position {
            Some(position) => {
                self.steps[position] = step;
                &mut self.steps[position]
            }
            None => self.steps.push_mut(step),
        }
    }

    /// How long after the record's last change its next attempt may start.
    pub(crate) fn wakes_in(&self) -> Duration {
        Duration::from_millis(self.wakes_at.unwrap_or(0).saturating_sub(self.clock.unwrap_or(0)))
    }

    /// Pins the route's deadline, and asks for an undo once it has passed.
    pub(crate) fn check_deadline(&mut self, limit: u64, now: u64) {
        self.clock.get_or_insert(now);
        let deadline = *self.deadline.get_or_insert(now.saturating_add(limit));
        if now >= deadline && self.course == Course::Forward {
            (self.course, self.has_begun) = (Course::UndoAsked(None), true);
        }
    }

    pub(crate) fn size(&self) -> usize {
        self.archive.size() + self.steps.iter().map(Step::size).sum::<usize>()
    }
}
