//! What an attempt does when its handler reaches a step.
//!
//! [`plan`] is the only place that decides whether a step may run.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use bytes::Bytes;

use super::{
    halt::{Cause, Halt},
    record::{Journal, Kind, Progress, Step},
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
    /// The names that the handler has reached.
    pub(super) reached: HashSet<String>,
    pub(super) dropped: HashSet<String>,
    pub(super) inserted: HashSet<String>,
    /// From the names that the handler uses to those under which the steps are recorded.
    pub(super) renamed: HashMap<String, String>,
    /// The steps that have had to wait. The handler may have given up on them since.
    pub(super) held_back: Vec<(String, Kind)>,
    /// How many steps are between their start and their end.
    pub(super) running: usize,
    pub(super) halt: Option<Halt>,
}

impl Visits {
    /// Has the step `to` recorded as `from`, unless a handler that did not declare the rename has
    /// already recorded it as `to`.
    pub(super) fn rename(&mut self, steps: &[Step], from: String, to: String) {
        let has = |name: &str| steps.iter().any(|step| step.name == name);
        let is_anothers = self.dropped.contains(&to) || self.renamed.values().any(|it| *it == to);
        if has(&from) || !has(&to) || is_anothers {
            self.renamed.insert(to, from);
        }
    }

    /// A step that may have had an effect, and that the handler has not accounted for.
    fn missed<'a>(&self, journal: &'a Journal) -> Option<&'a Step> {
        journal.steps.iter().find(|step| {
            step.progress != Progress::NotApplied
                && !self.reached.contains(&step.name)
                && !self.dropped.contains(&step.name)
        })
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Plan {
    /// It has finished, and this is its value.
    Recall(Bytes),
    /// It may run only if its look-up says that it has not happened.
    LookUp,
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
        return match visits.missed(journal) {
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
        ) => Plan::LookUp,
        _ if step.needs_operator() => Plan::Halt(Cause::InDoubt),
        _ => Plan::Halt(Cause::KindChanged),
    }
}

/// Enters a step that is about to run. `now` is in milliseconds.
pub(super) fn enter(
    journal: &mut Journal,
    visits: &Visits,
    limits: JournalLimits,
    name: &str,
    kind: Kind,
    now: u64,
) {
    let progress = match kind {
        // It has no effect until it commits. Its entry is there for the steps after it.
        Kind::Transaction => Progress::NotApplied,
        _ => Progress::Begun { stopped_at: None },
    };
    forget_skipped(journal, visits, name);
    journal.has_begun = true;
    journal.put(name, kind, progress, now);
    enter_held_back(journal, visits, limits, now);
}

/// Before the step `name` is first entered, removes the entries without effect that it has passed by.
///
/// An entry lets its step run without waiting for any other. One that was passed by may be this very
/// step under another release's name, so it must count as new if it is ever reached again.
fn forget_skipped(journal: &mut Journal, visits: &Visits, name: &str) {
    if journal.position(name).is_none() && visits.missed(journal).is_none() {
        journal.steps.retain(|step| {
            step.progress != Progress::NotApplied || visits.reached.contains(&step.name)
        });
    }
}

/// Gives an entry without effect to each step that was held back, and would now be allowed to run.
///
/// A handler may drop a step while it waits, and go on. Without an entry, that step would wait in every
/// later attempt for the steps that come after it.
fn enter_held_back(journal: &mut Journal, visits: &Visits, limits: JournalLimits, now: u64) {
    for (name, kind) in &visits.held_back {
        if journal.position(name).is_none()
            && plan(journal, visits, limits, name, *kind) == Plan::Run
        {
            forget_skipped(journal, visits, name);
            journal.put(name, *kind, Progress::NotApplied, now);
        }
    }
}

/// For how long a step keeps to [`Plan::WaitFor`] while no other step runs.
///
/// Only time tells a sequential handler from one whose other branch is slow. The wait doubles with each
/// attempt that gets nowhere, so that a slow branch does not stop its operation for good.
pub(super) fn patience(lease: Duration, failures: u32) -> Duration {
    lease / 32 * (1 << (failures.clamp(1, 6) - 1))
}

#[cfg(test)]
mod tests {
    use super::*;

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
                (FINDABLE, FINDABLE) => Plan::LookUp,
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
    fn a_rename_keeps_the_new_name_only_where_that_entry_is_the_steps_own() {
        let is_mapped = |names: &[&str], mut visits: Visits| {
            let steps: Vec<_> = names.iter().map(|&name| (name, FINDABLE, BEGUN)).collect();
            visits.rename(&journal(&steps).steps, "old".into(), "new".into());
            visits.renamed.contains_key("new")
        };
        for names in [&[][..], &["old"], &["old", "new"]] {
            assert!(is_mapped(names, Visits::default()), "{names:?}");
        }
        assert!(!is_mapped(&["new"], Visits::default()));
        assert!(is_mapped(
            &["new"],
            Visits { dropped: ["new".into()].into(), ..Visits::default() }
        ));
        let renamed = [("newer".into(), "new".into())].into();
        assert!(is_mapped(&["new"], Visits { renamed, ..Visits::default() }));
    }

    #[test]
    fn an_inserted_step_leaves_the_entries_that_are_still_ahead() {
        let left = |last| {
            let mut journal =
                journal(&[("a", FINDABLE, Progress::NotApplied), ("b", FINDABLE, last)]);
            forget_skipped(&mut journal, &Visits::default(), "new");
            journal.steps.len()
        };
        assert_eq!((left(BEGUN), left(Progress::NotApplied)), (2, 0));
    }

    #[test]
    fn a_step_that_was_held_back_is_entered_only_once_it_could_run() {
        let names_after = |reached: &[&str], limits| {
            let mut journal =
                journal(&[("a", FINDABLE, Progress::NotApplied), ("b", FINDABLE, BEGUN)]);
            let reached = reached.iter().map(|&name| name.into()).collect();
            let held_back = vec![("x".into(), FINDABLE)];
            enter_held_back(
                &mut journal,
                &Visits { reached, held_back, ..Visits::default() },
                limits,
                0,
            );
            journal.steps.into_iter().map(|step| step.name).collect::<String>()
        };
        let roomy = JournalLimits { steps: 3, ..LIMITS };
        assert_eq!(names_after(&["x"], roomy), "ab");
        assert_eq!(names_after(&["x", "b"], LIMITS), "ab");
        // `a` may be `x` under its old name.
        assert_eq!(names_after(&["x", "b"], roomy), "bx");
    }

    #[test]
    fn patience_doubles_up_to_a_lease() {
        let seconds = |failures| patience(Duration::from_secs(32), failures).as_secs();
        assert_eq!([0, 1, 2, 3, 6, u32::MAX].map(seconds), [1, 1, 2, 4, 32, 32]);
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
