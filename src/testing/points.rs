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
    operator::{State, Step, StepState},
    sealing::Keys,
    store::{Entry, RecordId, Write},
    wire::Malformed,
};

#[derive(Debug, Default)]
pub(super) struct Points(Mutex<Course>);

#[derive(Debug, Default)]
struct Course {
    /// The number of the point to crash at, from 1.
    target: Option<usize>,
    passed: usize,
    process: Process,
    crash: Option<String>,
    /// The records that the store has as unsettled, with `None` for one that is sealed.
    unsettled: BTreeMap<RecordId, Option<Record>>,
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
        Self(Course { target, ..Course::default() }.into())
    }

    pub(super) fn begin_try(&self) {
        self.course().process = Process::Trying;
    }

    /// Gives whether the process lived through the try.
    pub(super) fn end_try(&self) -> bool {
        std::mem::take(&mut self.course().process) == Process::Trying
    }

    pub(super) fn pass(&self, place: String) -> Result<(), Crash> {
        let mut course = self.course();
        if course.process == Process::Trying {
            course.passed += 1;
            if course.target == Some(course.passed) {
                (course.process, course.crash) = (Process::Crashed, Some(place));
            }
        }
        if course.process == Process::Crashed { Err(Crash) } else { Ok(()) }
    }

    /// Passes the point `when` ("before" or "after") a write.
    pub(super) fn pass_write(&self, when: &str, id: &RecordId, write: &Write) -> Result<(), Crash> {
        let change = match decode(id, write) {
            Ok(Some(record)) => {
                describe(self.course().unsettled.get(id).and_then(Option::as_ref), &record)
            }
            Ok(None) => "frees the key".into(),
            Err(_) if write.is_unsettled() => "saves a sealed record".into(),
            Err(_) => "settles a sealed record".into(),
        };
        self.pass(format!("just {when} the write that {change}"))
    }

    /// Notes what the store now has under `id`.
    pub(super) fn stored(&self, id: &RecordId, write: Option<&Write>) {
        match write.filter(|write| write.is_unsettled()) {
            Some(write) => {
                self.course().unsettled.insert(id.clone(), decode(id, write).ok().flatten())
            }
            None => self.course().unsettled.remove(id),
        };
    }

    pub(super) fn passed(&self) -> usize {
        self.course().passed
    }

    /// Where the crash was, once there has been one.
    pub(super) fn crash(&self) -> Option<String> {
        self.course().crash.clone()
    }

    pub(super) fn an_unsettled_id(&self) -> Option<RecordId> {
        self.course().unsettled.keys().next().cloned()
    }

    fn course(&self) -> MutexGuard<'_, Course> {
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

/// What a write changes, in words that follow "the write that".
fn describe(earlier: Option<&Record>, record: &Record) -> String {
    match (record.state(), earlier.filter(|earlier| earlier.attempts() == record.attempts())) {
        (State::Committed, _) => "stores the result".into(),
        (State::InFlight, None) => "claims the key".into(),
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
        StepState::Begun | StepState::Unconfirmed => "begun",
        StepState::Finished | StepState::ValueLost => "finished",
    };
    Some(format!("the step {:?} as {state}", step.name()))
}
