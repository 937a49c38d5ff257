//! What an attempt does when its handler reaches a step.
//!
//! [`plan`] is the only place that decides whether a step may run.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;

use super::{
    halt::{Cause, Halt},
    record::{Journal, Kind, Progress},
};

/// The limits of one operation's journal.
#[derive(Clone, Copy, Debug)]
pub(super) struct JournalLimits {
    pub(super) steps: usize,
    pub(super) bytes: usize,
}

/// What one attempt's handler has done with its steps. None of it is stored.
#[derive(Default)]
pub(super) struct Visits {
    /// The names that the handler has reached, or has declared as dropped.
    pub(super) reached: HashSet<String>,
    pub(super) dropped: HashSet<String>,
    pub(super) inserted: HashSet<String>,
    /// From the names that the handler uses to those under which the steps are recorded.
    pub(super) renamed: HashMap<String, String>,
    /// How many steps are between their start and their end.
    pub(super) running: usize,
    pub(super) halt: Option<Halt>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Plan {
    /// It has finished, and this is its value.
    Recall(Bytes),
    /// It may run only if its look-up says that it has not happened. It is at this position.
    LookUp(usize),
    Run,
    /// It is new, and the handler has not reached the named step of an earlier attempt. Unless a
    /// concurrent branch of the handler gets there, a deploy has changed the steps.
    WaitFor(String),
    Halt(Cause),
}

pub(super) fn plan(
    journal: &Journal,
    visits: &Visits,
    limits: JournalLimits,
    name: &str,
    kind: Kind,
) -> Plan {
    let Some(position) = journal.position(name) else {
        // A step's entry is saved together with those of all steps that began before it. So a step
        // without one comes after every step that has one, unless the handler has changed.
        let missed = journal.steps.iter().find(|step| {
            step.progress != Progress::NotApplied
                && !visits.reached.contains(&step.name)
                && !visits.dropped.contains(&step.name)
        });
        return match missed {
            Some(missed) if !visits.inserted.contains(name) => Plan::WaitFor(missed.name.clone()),
            _ if journal.steps.len() >= limits.steps => {
                Plan::Halt(Cause::JournalFull(limits.steps, "steps"))
            }
            _ if journal.size() + name.len() > limits.bytes => {
                Plan::Halt(Cause::JournalFull(limits.bytes, "bytes"))
            }
            _ => Plan::Run,
        };
    };
    let step = &journal.steps[position];
    match (&step.progress, step.kind, kind) {
        (Progress::Finished(value), ..) => Plan::Recall(value.clone()),
        (Progress::NotApplied, ..)
        | (Progress::Begun { .. }, Kind::Repeatable, Kind::Repeatable) => Plan::Run,
        (
            Progress::Begun { .. },
            Kind::Once { has_look_up: true },
            Kind::Once { has_look_up: true },
        ) => Plan::LookUp(position),
        _ if step.needs_operator() => Plan::Halt(Cause::InDoubt),
        _ => Plan::Halt(Cause::KindChanged),
    }
}

#[cfg(test)]
mod tests {
    use super::{super::record::Step, *};

    const LIMITS: JournalLimits = JournalLimits { steps: 2, bytes: 16 };
    const BEGUN: Progress = Progress::Begun { stopped_at: None };
    const FINDABLE: Kind = Kind::Once { has_look_up: true };
    const KINDS: [Kind; 4] =
        [Kind::Repeatable, Kind::Once { has_look_up: false }, FINDABLE, Kind::Transaction];

    fn journal(steps: &[(&str, Kind, Progress)]) -> Journal {
        let step = |(name, kind, progress): &(&str, Kind, Progress)| Step {
            name: (*name).into(),
            kind: *kind,
            progress: progress.clone(),
            started_at: 0,
            finished_at: None,
        };
        Journal { steps: steps.iter().map(step).collect(), ..Journal::default() }
    }

    #[test]
    fn a_recorded_step_runs_again_only_if_it_is_repeatable_or_had_no_effect() {
        for (was, is) in KINDS.into_iter().flat_map(|was| KINDS.map(|is| (was, is))) {
            let plan = |progress| {
                plan(&journal(&[("a", was, progress)]), &Visits::default(), LIMITS, "a", is)
            };
            assert_eq!(plan(Progress::NotApplied), Plan::Run);
            assert_eq!(plan(Progress::Finished("1".into())), Plan::Recall("1".into()));
            assert_eq!(plan(Progress::ValueLost), Plan::Halt(Cause::InDoubt));
            let after_beginning = match (was, is) {
                (Kind::Repeatable, Kind::Repeatable) => Plan::Run,
                (FINDABLE, FINDABLE) => Plan::LookUp(0),
                (Kind::Repeatable | FINDABLE, _) => Plan::Halt(Cause::KindChanged),
                _ => Plan::Halt(Cause::InDoubt),
            };
            assert_eq!(plan(BEGUN), after_beginning, "{was:?} {is:?}");
        }
    }

    #[test]
    fn a_new_step_waits_for_every_earlier_one_that_may_have_had_an_effect() {
        let named = |name: &str| HashSet::from([name.to_owned()]);
        for progress in [BEGUN, Progress::Finished("1".into()), Progress::ValueLost] {
            let journal = journal(&[("old", Kind::Repeatable, progress)]);
            let plan = |visits| plan(&journal, &visits, LIMITS, "new", FINDABLE);
            assert_eq!(plan(Visits::default()), Plan::WaitFor("old".into()));
            assert_eq!(plan(Visits { reached: named("old"), ..Visits::default() }), Plan::Run);
            assert_eq!(plan(Visits { dropped: named("old"), ..Visits::default() }), Plan::Run);
            assert_eq!(plan(Visits { inserted: named("new"), ..Visits::default() }), Plan::Run);
        }
    }

    #[test]
    fn a_new_step_needs_room() {
        let idle = |name| (name, FINDABLE, Progress::NotApplied);
        let plan =
            |steps: &[_], name| plan(&journal(steps), &Visits::default(), LIMITS, name, FINDABLE);
        assert_eq!(plan(&[idle("a")], "fifteen letters"), Plan::Run);
        assert_eq!(
            plan(&[idle("ab")], "fifteen letters"),
            Plan::Halt(Cause::JournalFull(16, "bytes"))
        );
        assert_eq!(plan(&[idle("a"), idle("b")], "c"), Plan::Halt(Cause::JournalFull(2, "steps")));
    }
}
