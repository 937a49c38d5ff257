//! Counts the points at which a process could crash, and crashes it at one of them.
//!
//! A crash unwinds the attempt's task, so its handler stops where it stands. The engine catches a panic
//! inside the handler, but the write with which it would record that unwinds too.

use std::{
    collections::BTreeMap,
    panic::resume_unwind,
    sync::{Mutex, MutexGuard, PoisonError},
    time::SystemTime,
};

use crate::{
    Record,
    model::{schedule::Group, signal::Slot, undo::Course},
    operator::{State, Step, StepState},
    sealing::Keys,
    store::{Entry, RecordId, Write},
    wire::Malformed,
};

#[derive(Debug, Default)]
pub(super) struct Points(Mutex<History>);

#[derive(Debug, Default)]
struct History {
    /// The number of the point to crash at, from 1.
    target: Option<usize>,
    /// Where each point was that has been passed.
    places: Vec<String>,
    process: Process,
    /// Whether a signal or a cancel is being delivered. Its writes are another process's, and no points.
    is_outside: bool,
    unsettled: BTreeMap<RecordId, Unsettled>,
    /// Whether the store has had the decision to undo, or a cancelled key.
    is_undone: bool,
    has_sealed: bool,
}

#[derive(Debug)]
struct Unsettled {
    /// `None` if it is sealed.
    record: Option<Record>,
    is_waiting: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
enum Process {
    /// The test is setting up or checking, and nothing crashes.
    #[default]
    Idle,
    Trying,
    Crashed,
}

/// What a crash unwinds with.
pub(super) struct Crash;

impl Crash {
    /// Unlike a panic, this prints nothing.
    pub(super) fn unwind(self) -> ! {
        resume_unwind(Box::new(self))
    }
}

impl Points {
    pub(super) fn crashing_at(target: Option<usize>) -> Self {
        Self(History { target, ..History::default() }.into())
    }

    pub(super) fn begin_try(&self) {
        self.history().process = Process::Trying;
    }

    /// Gives whether the process lived through the try.
    pub(super) fn end_try(&self) -> bool {
        std::mem::take(&mut self.history().process) == Process::Trying
    }

    pub(super) fn set_outside(&self, is_outside: bool) {
        self.history().is_outside = is_outside;
    }

    /// Whether a write now is one of a live attempt.
    pub(super) fn is_trying(&self) -> bool {
        let history = self.history();
        history.process == Process::Trying && !history.is_outside
    }

    pub(super) fn pass(&self, place: String) -> Result<(), Crash> {
        let mut history = self.history();
        if history.process == Process::Trying && !history.is_outside {
            history.places.push(place);
            if history.target == Some(history.places.len()) {
                history.process = Process::Crashed;
            }
        }
        if history.process == Process::Crashed { Err(Crash) } else { Ok(()) }
    }

    /// Passes the point `when` ("before" or "after") a write.
    pub(super) fn pass_write(&self, when: &str, id: &RecordId, write: &Write) -> Result<(), Crash> {
        let change = match decode(id, write) {
            _ if Slot::is_at(id) => "opens or closes a wait".into(),
            _ if id.attachment().is_some() => "saves a part of the record".into(),
            Ok(Some(record)) => describe(
                self.history().unsettled.get(id).and_then(|it| it.record.as_ref()),
                &record,
            ),
            Ok(None) => "frees the key".into(),
            Err(_) if write.is_unsettled() => "saves a sealed record".into(),
            Err(_) => "settles a sealed record".into(),
        };
        self.pass(format!("just {when} the write that {change}"))
    }

    /// Notes what the store now has under `id`.
    pub(super) fn stored(&self, id: &RecordId, write: Option<&Write>) {
        let mut history = self.history();
        history.unsettled.remove(id);
        // A late signal stays unsettled, and keeps no operation from ending.
        let Some(write) = write.filter(|_| id.attachment().is_none()) else { return };
        let record = decode(id, write).inspect_err(|_| history.has_sealed = true).ok().flatten();
        history.is_undone |=
            record.as_ref().is_some_and(|it| it.state() == State::Cancelled || is_decided(it));
        if write.is_unsettled() {
            let is_waiting = write.group() == Some(Group::Waiting.into());
            history.unsettled.insert(id.clone(), Unsettled { record, is_waiting });
        }
    }

    pub(super) fn passed(&self) -> usize {
        self.history().places.len()
    }

    /// The point with this number, if it has been passed.
    pub(super) fn describe(&self, point: usize) -> Option<String> {
        self.history().places.get(point - 1).map(|place| format!("point {point}, {place}"))
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.history().unsettled.values().any(|it| it.is_waiting)
    }

    /// Whether the operation has turned back or was cancelled. A sealed record does not say.
    pub(super) fn is_undone(&self) -> Option<bool> {
        let history = self.history();
        (!history.has_sealed).then_some(history.is_undone)
    }

    pub(super) fn an_unsettled_id(&self) -> Option<RecordId> {
        self.history().unsettled.keys().next().cloned()
    }

    fn history(&self) -> MutexGuard<'_, History> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn decode(id: &RecordId, write: &Write) -> Result<Option<Record>, Malformed> {
    let time = SystemTime::UNIX_EPOCH;
    Record::decode(
        id,
        Entry::new(write.bytes().clone(), write.version(), time, time),
        &Keys::default(),
    )
}

fn is_decided(record: &Record) -> bool {
    matches!(record.data.course(), Course::Undoing(_))
}

/// What a write changes, in words that follow "the write that".
fn describe(earlier: Option<&Record>, record: &Record) -> String {
    match (record.state(), earlier.filter(|earlier| earlier.attempts() == record.attempts())) {
        (State::Committed, _) => "stores the result".into(),
        (State::Cancelled, _) => "ends the operation as cancelled".into(),
        (State::Waiting, _) => "leaves the operation waiting".into(),
        (State::InFlight, None) => "claims the key".into(),
        (State::InFlight, Some(earlier)) if is_decided(record) && !is_decided(earlier) => {
            "stores the decision to undo".into()
        }
        (State::InFlight, Some(earlier)) => {
            let news: Vec<_> = record.steps().iter().filter_map(|it| news(it, earlier)).collect();
            match news.is_empty() {
                true => "renews the lease or saves a note".into(),
                false => format!("records {}", news.join(" and ")),
            }
        }
        _ => "records that the attempt failed".into(),
    }
}

fn news(step: &Step, earlier: &Record) -> Option<String> {
    let before = earlier.steps().iter().find(|it| it.name() == step.name());
    let state = match step.state() {
        state if state == before.map_or(StepState::NotApplied, Step::state) => return None,
        StepState::NotApplied => "not applied",
        StepState::Waiting | StepState::Begun | StepState::Unconfirmed => "begun",
        StepState::Finished | StepState::ValueLost => "finished",
    };
    Some(format!("the step {:?} as {state}", step.name()))
}
