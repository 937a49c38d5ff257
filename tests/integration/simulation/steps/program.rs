//! The steps of a run's handler, and the deploy that changes them.

use fastrand::Rng;

use crate::simulation::plan::{CALM, Time, pick};

/// Which effect a step has, whatever a release calls it.
pub(in super::super) type Step = usize;

/// The step that a deploy adds.
const ADDED: Step = 4;

/// The step that a handler tries in place of one that has failed.
pub(super) const FALLBACK: Step = 5;

/// Stands for a race among a step's inputs. Its value is the winner.
pub(super) const RACE: Step = 6;

pub(super) const STEP_NAMES: [&str; 6] = ["a", "b", "c", "d", "added", "fallback"];
pub(super) const NEW_NAME: &str = "renamed";

#[derive(Clone, Copy, Debug)]
pub(in super::super) struct Program {
    pub(super) kinds: [Kind; STEP_NAMES.len()],
    length: usize,
    /// The handler goes on if this step fails.
    pub(super) optional: Option<Step>,
    /// Whether it then tries the [fallback](FALLBACK) first.
    pub(super) has_fallback: bool,
    pub(super) fork: Option<Fork>,
    deploy: Option<Deploy>,
    /// Whether finishers run. Once the faults end, no client then comes back for what has begun.
    pub(in super::super) has_finishers: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in super::super) enum Kind {
    /// It has another value each time that it runs, as a time or a random number does.
    Read,
    /// So has this.
    Repeatable,
    Once {
        has_look_up: bool,
    },
    Transaction,
}

/// The steps `from..split` run beside the steps `split..to`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fork {
    pub(super) from: usize,
    pub(super) split: usize,
    pub(super) to: usize,
    /// For how many milliseconds the second branch works outside its steps first.
    pub(super) lag: u64,
    pub(super) style: Style,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Style {
    Join,
    /// An error in one branch drops the other.
    TryJoin,
    /// Two steps both run to their ends, and the handler goes by the first.
    Race,
    /// Two reads run until one of them ends.
    Select,
}

#[derive(Clone, Copy, Debug)]
struct Deploy {
    change: Change,
    /// If not, a second deploy declares it when the faults end.
    is_declared: bool,
    /// When it reaches each node. Until the last, retries go back and forth between releases.
    reaches: [Time; 3],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Change {
    Rename(Step),
    Drop(Step),
    InsertBefore(Step),
    Append,
}

/// The handler as one node has it at one time.
pub(super) struct Release {
    pub(super) steps: Vec<(Step, &'static str)>,
    pub(super) change: Option<Change>,
    pub(super) is_declared: bool,
}

impl Program {
    pub(in super::super) fn draw(rng: &mut Rng) -> Self {
        use {Change::*, Kind::*};

        let (findable, blind) = (Once { has_look_up: true }, Once { has_look_up: false });
        let mut kinds = STEP_NAMES.map(|_| match rng.u8(..10) {
            0 | 1 => Read,
            2 | 3 => Repeatable,
            4 | 5 => Transaction,
            6 => blind,
            _ => findable,
        });
        kinds[FALLBACK] = findable;
        let length = rng.usize(2..=ADDED);
        let fork = rng.bool().then(|| Fork::draw(rng, length));
        if let Some(Fork { from, to, style: Style::Select, .. }) = fork {
            kinds[from..to].fill(Read);
        }
        let step = rng.usize(..length);
        let (change, is_declared) = match fork {
            // Only a sequential handler is promised that a change is noticed.
            Some(_) => (pick(rng, [Rename(step), Append]), true),
            None => (
                pick(rng, [Rename(step), Rename(step), Drop(step), InsertBefore(step), Append]),
                rng.bool(),
            ),
        };
        // Nothing tells a read that is renamed from a new one, which simply runs.
        let is_declared = is_declared || change == Rename(step) && kinds[step] == Read;
        let deploy = Deploy { change, is_declared, reaches: [(); 3].map(|()| rng.u64(..CALM)) };
        let is_race = fork.is_some_and(|fork| fork.style.is_race());
        let optional = (!is_race && rng.u8(..3) == 0).then(|| rng.usize(..length));
        Self {
            kinds,
            length,
            optional,
            has_fallback: optional.is_some_and(|step| kinds[step] != Read) && rng.bool(),
            fork,
            deploy: rng.bool().then_some(deploy),
            has_finishers: rng.bool(),
        }
    }

    pub(super) fn release(&self, node: usize, now: Time) -> Release {
        let mut steps: Vec<_> = STEP_NAMES.into_iter().enumerate().take(self.length).collect();
        let Some(deploy) = self.deploy.filter(|deploy| deploy.reaches[node] <= now) else {
            return Release { steps, change: None, is_declared: false };
        };
        match deploy.change {
            Change::Rename(step) => steps[step].1 = NEW_NAME,
            Change::Drop(step) => _ = steps.remove(step),
            Change::InsertBefore(step) => steps.insert(step, (ADDED, STEP_NAMES[ADDED])),
            Change::Append => steps.push((ADDED, STEP_NAMES[ADDED])),
        }
        Release {
            steps,
            change: Some(deploy.change),
            is_declared: deploy.is_declared || now >= CALM,
        }
    }

    /// The step that some release calls `name`, in an item or outside one.
    pub(super) fn step_named(&self, name: &str) -> Step {
        let name = name.rsplit_once("]/").map_or(name, |(_item, name)| name);
        match self.deploy.map(|deploy| deploy.change) {
            Some(Change::Rename(step)) if name == NEW_NAME => step,
            _ => STEP_NAMES.iter().position(|&known| known == name).expect("a step's name"),
        }
    }

    /// Whether a deploy gives `step` another name without saying so.
    pub(super) fn is_renamed_silently(&self, step: Step) -> bool {
        self.deploy.is_some_and(|it| it.change == Change::Rename(step) && !it.is_declared)
    }
}

impl Fork {
    fn draw(rng: &mut Rng, length: usize) -> Self {
        use Style::*;

        let split = rng.usize(1..length);
        let style = pick(rng, [Join, Join, TryJoin, TryJoin, Race, Race, Select]);
        if style.is_race() {
            return Self { from: split - 1, split, to: split + 1, lag: 0, style };
        }
        Self {
            from: rng.usize(..split),
            split,
            to: rng.usize(split + 1..=length),
            lag: pick(rng, [0, 0, 2, 10]),
            style,
        }
    }
}

impl Style {
    fn is_race(self) -> bool {
        matches!(self, Self::Race | Self::Select)
    }
}
