//! What an attempt does when its handler reaches a step.
//!
//! [`plan`] is the only place that decides whether a step may run. The items of a list do not depend on each
//! other, so a step's order and its failure matter only within its own item.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::Duration,
};

use bytes::Bytes;

use super::{
    journal::{Journal, Kind, Name, Progress, Step},
    rejections::{Cause, Halt},
};

/// The limits of one operation's journal.
#[derive(Clone, Copy, Debug)]
pub(crate) struct JournalLimits {
    pub(crate) steps: usize,
    pub(crate) bytes: usize,
}

/// What one attempt's handler has done with its steps. None of it is stored.
#[derive(Default)]
pub(crate) struct Visits {
    /// The names that the handler has reached.
    pub(crate) reached: HashSet<String>,
    pub(crate) dropped: HashSet<String>,
    pub(crate) inserted: HashSet<String>,
    /// From the names that the handler uses to those under which the steps are recorded.
    pub(crate) renamed: HashMap<String, String>,
    /// Those of them that have returned to it, or that it has dropped.
    pub(crate) left: HashSet<String>,
    /// Set once a step has waited in vain for its turn, as after a deploy that reorders the steps.
    pub(crate) is_out_of_order: bool,
    /// The steps and items that gave an error, or that the handler dropped before their end.
    pub(crate) failures: Vec<Name>,
    /// For each item, how many of its first steps in parts are [behind](Self::is_past) the handler. It only
    /// spares each step a look at all the others.
    pub(crate) passed: HashMap<String, usize>,
    /// How many [`Steps`](crate::Steps) exist, and whether any did once the handler had returned.
    pub(crate) handles: usize,
    pub(crate) has_outlived_handler: bool,
    /// Whether a step has failed in a spawned task, where the handler may never have heard of it.
    pub(crate) has_failed_in_a_task: bool,
    /// How many steps are between their start and their end, and how many wait for their turn to start.
    pub(crate) running: usize,
    pub(crate) held: usize,
    /// How many branches have come to rest for an undo.
    pub(crate) resting: usize,
    /// For each wait that has looked in vain, when to look again, and its interim response.
    pub(crate) wakes: BTreeMap<String, (u64, Option<Bytes>)>,
    /// The steps that an undo names.
    pub(crate) undoable: HashSet<String>,
    /// The lists whose items have all finished.
    pub(crate) whole_lists: HashSet<String>,
    /// Whether the handler has been dropped, and its undos are running.
    pub(crate) is_undoing: bool,
    pub(crate) halt: Option<Halt>,
}

impl Visits {
    /// Has the step `to` recorded as `from`, unless a handler that did not declare the rename has
    /// already recorded it as `to`.
    pub(crate) fn rename(&mut self, journal: Option<&Journal>, from: String, to: String) {
        let has = |name: &str| journal.is_some_and(|journal| journal.step(name).is_some());
        let is_anothers = self.dropped.contains(&to) || self.renamed.values().any(|it| *it == to);
        if has(&from) || !has(&to) || is_anothers {
            self.renamed.insert(to, from);
        }
    }

    /// Whether the handler has reached the step `name`, and is still waiting for it.
    pub(crate) fn is_at(&self, name: &str) -> bool {
        self.reached.contains(name) && !self.left.contains(name)
    }

    /// An undo may follow a step that has failed, and its steps have an order of their own.
    pub(crate) fn begin_undoing(&mut self) {
        (self.is_undoing, self.halt) = (true, None);
        (self.failures, self.passed) = Default::default();
        (self.is_out_of_order, self.has_outlived_handler) = (false, false);
    }

    /// The first failure of all.
    pub(crate) fn failed(&self) -> Option<&str> {
        self.failures.first().map(|name| &**name)
    }

    /// The first failure that the steps of `item` could depend on: any but one in another item.
    fn failed_for(&self, item: &str) -> Option<&Name> {
        self.failures.iter().find(|it| item.starts_with(it.item()) || it.item().starts_with(item))
    }

    /// Whether the handler has dropped a step that must not be repeated, after it had finished and before
    /// it had returned.
    pub(crate) fn has_overlooked_an_effect(&self, journal: &Journal) -> bool {
        let mut failed = self.failures.iter().filter_map(|name| journal.step(name));
        failed.any(|it| it.has_value() && matches!(it.kind, Kind::Once { .. } | Kind::Transaction))
    }

    /// A step that may have had an effect, and that the handler has not accounted for.
    pub(crate) fn missed<'a>(&self, journal: &'a Journal) -> Option<&'a Step> {
        journal.all_steps().find(|step| self.has_missed(step))
    }

    /// The same among the steps of `item`.
    pub(crate) fn missed_in<'a>(&self, journal: &'a Journal, item: &str) -> Option<&'a Step> {
        let inline = journal.steps.iter().filter(|step| step.item() == item);
        self.archived(journal, item).chain(inline).find(|step| self.has_missed(step))
    }

    /// A wait's signal may stand for money, and a list stands for its items.
    fn has_missed(&self, step: &Step) -> bool {
        let is_weighty = matches!(step.kind, Kind::Wait | Kind::List) && step.has_value();
        (step.may_have_effect() || is_weighty) && self.has_not_met(step)
    }

    /// Whether the handler, or its undos once they run, have neither reached nor dropped `step`.
    pub(crate) fn has_not_met(&self, step: &Step) -> bool {
        step.is_undo == self.is_undoing
            && !self.reached.contains(&step.name)
            && !self.has_dropped(step)
    }

    fn has_dropped(&self, step: &Step) -> bool {
        self.dropped.contains(&step.name) || step.lists().any(|list| self.dropped.contains(list))
    }

    /// Whether an undo names `step` or its list. One for a list cannot know how far that has got, and so
    /// counts only if all its items have finished.
    pub(crate) fn can_undo(&self, step: &Step) -> bool {
        let covers = |list| self.undoable.contains(list) && self.whole_lists.contains(list);
        self.undoable.contains(&step.name) || step.lists().any(covers)
    }

    /// Whether an undo that names `step` has something to take back.
    pub(crate) fn has_happened(&self, step: &Step) -> bool {
        step.has_value() && (step.kind != Kind::List || self.whole_lists.contains(&step.name))
    }

    /// Whether `step` has returned in this attempt, or never will.
    fn is_past(&self, step: &Step) -> bool {
        step.is_undo != self.is_undoing || self.left.contains(&step.name) || self.has_dropped(step)
    }

    /// Brings [`passed`](Self::passed) up to date for `item`.
    pub(crate) fn pass(&mut self, journal: &Journal, item: &str) {
        let more = self.archived(journal, item).take_while(|step| self.is_past(step)).count();
        if more > 0 {
            *self.passed.entry(item.to_owned()).or_default() += more;
        }
    }

    /// The steps of `item` in parts that may still matter, in the order in which they finished.
    fn archived<'a>(
        &self,
        journal: &'a Journal,
        item: &str,
    ) -> impl Iterator<Item = &'a Step> + use<'a> {
        journal.archive.steps_of(item, self.passed.get(item).copied().unwrap_or(0))
    }

    /// Whether the step `name`, which has just finished, would overtake one that finished before it.
    /// An inserted step comes before those by design.
    pub(crate) fn would_overtake(&self, journal: &Journal, name: &Name) -> bool {
        let finished_at = journal.step(name).and_then(|step| step.finished_at);
        !self.inserted.contains(&**name)
            && finished_at.is_some_and(|at| self.is_behind(journal, name.item(), at))
    }

    /// Whether a step of `item` that finished before `time` has yet to return in this attempt.
    ///
    /// Two quotes race, both finish, and the first is booked. If the next attempt got them in the order
    /// in which it polls them, it would name the other.
    fn is_behind(&self, journal: &Journal, item: &str, time: u64) -> bool {
        let is_earlier = |step: &&Step| step.finished_at.is_some_and(|at| at < time);
        let inline = journal.steps.iter().filter(is_earlier).filter(|step| step.item() == item);
        let mut earlier = self.archived(journal, item).take_while(is_earlier).chain(inline);
        !self.is_out_of_order && earlier.any(|step| !self.is_past(step))
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Plan {
    /// It has finished, and this is its value.
    Recall(Bytes),
    /// It may run only if its look-up says that it has not happened.
    LookUp,
    Run,
    /// It is new, and the handler has not reached the named step of an earlier attempt. Unless a
    /// concurrent branch of the handler gets there, a deploy has changed the steps.
    WaitFor(String),
    /// A step that finished before it must return first.
    WaitForTurn,
    /// It would go forward, and an undo has been asked for.
    Rest,
    Halt(Cause),
}

pub(crate) fn plan(
    journal: &Journal,
    visits: &Visits,
    limits: JournalLimits,
    name: &Name,
    kind: Kind,
) -> Plan {
    let (item, failed) = (name.item(), visits.failed_for(name.item()));
    let is_behind = |time| visits.is_behind(journal, item, time);
    let is_held_up = journal.course.is_back() && !visits.is_undoing && kind != Kind::Read;
    let start = || match failed {
        _ if is_held_up => Plan::Rest,
        Some(failed) => Plan::Halt(Cause::AfterFailure(failed.to_string())),
        None => Plan::Run,
    };
    let Some(step) = journal.step(name) else {
        // A step's entry is saved together with those of all steps that began before it. So a step
        // without one comes after every step that has one, unless the handler has changed.
        let is_in_place = failed.is_none() && !visits.inserted.contains(&**name);
        return match visits.missed_in(journal, item) {
            _ if is_held_up => Plan::Rest,
            // It may have lost a race in an earlier attempt, and must not win it now.
            _ if is_in_place && kind == Kind::Read && is_behind(u64::MAX) => Plan::WaitForTurn,
            Some(missed) if is_in_place && kind != Kind::Read => Plan::WaitFor(missed.name.clone()),
            // A full journal must not keep its effects from being taken back.
            _ if visits.is_undoing => start(),
            _ if journal.step_count() >= limits.steps => {
                Plan::Halt(Cause::JournalFull(limits.steps, "steps"))
            }
            _ if journal.size() + name.len() > limits.bytes => {
                Plan::Halt(Cause::JournalFull(limits.bytes, "bytes"))
            }
            _ => start(),
        };
    };
    match (&step.progress, step.kind, kind) {
        // Its value would stand for an effect that has not happened.
        (Progress::Finished(_), Kind::Read | Kind::Wait, is) if is != step.kind => {
            Plan::Halt(Cause::KindChanged)
        }
        (_, was, is) if (was == Kind::List) != (is == Kind::List) => Plan::Halt(Cause::KindChanged),
        (Progress::Finished(_), ..) if is_behind(step.finished_at.unwrap_or(0)) => {
            Plan::WaitForTurn
        }
        (Progress::Finished(value), ..) => Plan::Recall(value.clone()),
        (Progress::NotApplied, Kind::Read, Kind::Read)
        | (Progress::Begun { .. }, Kind::Wait, Kind::Wait)
            if is_behind(u64::MAX) =>
        {
            Plan::WaitForTurn
        }
        (Progress::NotApplied, ..) => start(),
        (Progress::Begun { .. }, Kind::Wait, Kind::Wait) => Plan::Run,
        (Progress::Begun { .. }, Kind::Repeatable, Kind::Repeatable | Kind::Read) => Plan::Run,
        (
            Progress::Begun { .. },
            Kind::Once { has_look_up: true },
            Kind::Once { has_look_up: true },
        ) => Plan::LookUp,
        _ if step.needs_operator() => Plan::Halt(Cause::InDoubt),
        _ => Plan::Halt(Cause::KindChanged),
    }
}

/// Refuses a list that could not be gone through, before any of its items runs. `size` is that of its JSON.
pub(crate) fn check_items(
    journal: &Journal,
    visits: &Visits,
    limits: JournalLimits,
    list: &Name,
    ids: &[String],
    size: usize,
) -> Result<(), Cause> {
    let mut seen = HashSet::new();
    if let Some(id) = ids.iter().find(|id| !seen.insert(*id)) {
        return Err(Cause::RepeatedItem(id.clone()));
    }
    // Each item has at least one step, whose name starts with the item's.
    let names: usize = ids.iter().map(|id| list.of_item(id).len()).sum();
    if visits.is_undoing {
        Ok(())
    } else if journal.step_count() + 1 + ids.len() > limits.steps {
        Err(Cause::JournalFull(limits.steps, "steps"))
    } else if journal.size() + list.len() + size + names > limits.bytes {
        Err(Cause::JournalFull(limits.bytes, "bytes"))
    } else {
        Ok(())
    }
}

/// Enters a step that is about to run. `now` is in milliseconds.
pub(crate) fn enter(journal: &mut Journal, visits: &Visits, name: &Name, kind: Kind, now: u64) {
    let progress = match kind {
        // It has no effect until it commits. Its entry is there for the steps after it.
        Kind::Transaction | Kind::Read | Kind::List => Progress::NotApplied,
        _ => Progress::Begun { stopped_at: None },
    };
    if kind != Kind::Read {
        forget_skipped(journal, visits, name);
        journal.has_begun = true;
    }
    journal.is_accepted |= kind == Kind::Wait;
    let step = journal.put(name, kind, progress, now);
    (step.is_undo, step.item_len) = (visits.is_undoing, name.item().len());
}

/// Before the step `name` is first entered, removes the entries without effect that it has passed by.
///
/// An entry lets its step run without waiting for any other. One that was passed by may be this very
/// step under another release's name, so it must count as new if it is ever reached again.
fn forget_skipped(journal: &mut Journal, visits: &Visits, name: &Name) {
    if journal.position(name).is_none() && visits.missed_in(journal, name.item()).is_none() {
        journal.steps.retain(|step| {
            step.progress != Progress::NotApplied
                || step.item() != name.item()
                || visits.reached.contains(&step.name)
        });
    }
}

/// For how long a step keeps waiting for others while no other step runs.
///
/// Only time tells a sequential handler from one whose other branch is slow. The wait doubles with each
/// attempt that gets nowhere, so that a slow branch does not stop its operation for good.
pub(crate) fn patience(lease: Duration, failures: u32) -> Duration {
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

    fn plan(
        journal: &Journal,
        visits: &Visits,
        limits: JournalLimits,
        name: &str,
        kind: Kind,
    ) -> Plan {
        super::plan(journal, visits, limits, &Name::new("", name), kind)
    }

    fn journal(steps: &[(&str, Kind, Progress)]) -> Journal {
        let mut journal = Journal::default();
        for (name, kind, progress) in steps {
            journal.put(name, *kind, progress.clone(), 0);
        }
        journal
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
            visits.rename(Some(&journal(&steps)), "old".into(), "new".into());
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
            forget_skipped(&mut journal, &Visits::default(), &Name::new("", "new"));
            journal.steps.len()
        };
        assert_eq!((left(BEGUN), left(Progress::NotApplied)), (2, 0));
    }

    #[test]
    fn no_step_starts_after_one_has_failed_unless_it_had_begun() {
        let visits = Visits { failures: vec![Name::new("", "first")], ..Visits::default() };
        let plan = |steps: &[_]| plan(&journal(steps), &visits, LIMITS, "a", Kind::Repeatable);
        let halt = Plan::Halt(Cause::AfterFailure("first".into()));
        assert_eq!(plan(&[]), halt);
        assert_eq!(plan(&[("a", Kind::Repeatable, Progress::NotApplied)]), halt);
        assert_eq!(plan(&[("a", Kind::Repeatable, BEGUN)]), Plan::Run);
    }

    #[test]
    fn a_failure_stops_every_new_step_but_those_of_other_items() {
        let visits = Visits { failures: vec![Name::new("a[1]/", "pay")], ..Visits::default() };
        let runs = |item| {
            let name = Name::new(item, "new");
            super::plan(&Journal::default(), &visits, LIMITS, &name, FINDABLE) == Plan::Run
        };
        let items = ["", "a[1]/", "a[1]/b[1]/", "a[12]/", "b[1]/"];
        assert_eq!(items.map(runs), [false, false, false, true, true]);
    }

    #[test]
    fn finished_steps_are_recalled_in_the_order_in_which_they_finished() {
        let done = Progress::Finished("1".into());
        let mut journal = journal(&[("a", Kind::Read, done.clone()), ("b", Kind::Read, done)]);
        (journal.steps[0].finished_at, journal.steps[1].finished_at) = (Some(2), Some(1));
        let limits = JournalLimits { steps: 3, ..LIMITS };
        let plans = |left: &[&str]| {
            let visits =
                Visits { left: left.iter().map(|&it| it.into()).collect(), ..Visits::default() };
            ["a", "b", "new"].map(|name| plan(&journal, &visits, limits, name, Kind::Read))
        };
        let recall = || Plan::Recall("1".into());
        assert_eq!(plans(&[]), [Plan::WaitForTurn, recall(), Plan::WaitForTurn]);
        assert_eq!(plans(&["b"]), [recall(), recall(), Plan::WaitForTurn]);
        assert_eq!(plans(&["a", "b"])[2], Plan::Run);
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
