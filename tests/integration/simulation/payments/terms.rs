//! What is fixed for a run's payments: the route, the bank, and the deploy that changes an undo.

use fastrand::Rng;

use crate::simulation::{
    plan::{CALM, MS, NAMES, Time, pick},
    steps::{Kind, Step},
};

pub(super) const RESERVE: Step = 0;
pub(super) const CHARGE: Step = 1;
pub(super) const SHIP: Step = 2;
pub(super) const RELEASE: Step = 3;
pub(super) const REFUND: Step = 4;

/// Longer than any run, in milliseconds. An operation that sleeps for this long is stranded.
const NEVER: u64 = 3_600_000;

/// Its durations are in milliseconds.
#[derive(Clone, Copy, Debug)]
pub(in super::super) struct Terms {
    /// That of the reservation and its release. Every other step is once, with a look-up.
    stock: Kind,
    pub(super) wait_limit: u64,
    /// How often the wait's look-up polls, if it has one.
    pub(super) poll: Option<u64>,
    pub(super) has_interim: bool,
    pub(super) deadline: Option<u64>,
    /// For each key, what the bank decides, if it ever does.
    pub(super) verdicts: [Option<Verdict>; NAMES.len()],
    /// The percentage of a node's moments at which it cancels a key.
    pub(super) cancels: u32,
    pub(super) deploy: Option<Deploy>,
    /// Whether the finisher gives up soon.
    pub(super) has_few_tries: bool,
    pub(in super::super) has_due_times: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Verdict {
    pub(super) is_paid: bool,
    pub(super) at: Time,
    /// Whether its webhook never comes.
    pub(super) is_lost: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Deploy {
    change: Change,
    /// When it reaches each node.
    reaches: [Time; 3],
}

/// What a deploy does to the charge's undo.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Change {
    /// If that is not declared, a second deploy declares it when the faults end.
    Rename {
        is_declared: bool,
    },
    Remove,
}

impl Terms {
    pub(in super::super) fn draw(rng: &mut Rng) -> Self {
        let verdicts = NAMES.map(|_| {
            let verdict = Verdict {
                is_paid: rng.u8(..3) > 0,
                at: pick(rng, [0, 1, 1, 1]) * rng.u64(..CALM + 200 * MS),
                is_lost: rng.u8(..4) == 0,
            };
            (rng.u8(..6) > 0).then_some(verdict)
        });
        let changes = [
            Change::Rename { is_declared: true },
            Change::Rename { is_declared: false },
            Change::Remove,
        ];
        let deploy =
            Deploy { change: pick(rng, changes), reaches: [(); 3].map(|()| rng.u64(..CALM)) };
        let mut terms = Self {
            stock: pick(rng, [Kind::Repeatable, Kind::Transaction]),
            wait_limit: pick(rng, [30, 150, 400, NEVER, NEVER]),
            poll: pick(rng, [None, Some(120), Some(300), Some(NEVER), Some(NEVER)]),
            has_interim: rng.bool(),
            deadline: pick(rng, [None, None, None, Some(15), Some(100), Some(400)]),
            verdicts,
            cancels: pick(rng, [0, 0, 5, 15]),
            deploy: (rng.u8(..3) == 0).then_some(deploy),
            has_few_tries: rng.u8(..6) == 0,
            has_due_times: rng.u8(..4) > 0,
        };
        // Such an operation ignores a cancel, or fails until it is abandoned.
        if terms.removes_undo() {
            (terms.wait_limit, terms.has_few_tries) = (terms.wait_limit.min(400), true);
        }
        terms
    }

    pub(super) fn kind(&self, step: Step) -> Kind {
        match step {
            RESERVE | RELEASE => self.stock,
            _ => Kind::Once { has_look_up: true },
        }
    }

    pub(super) fn change(&self, node: usize, now: Time) -> Option<Change> {
        self.deploy.filter(|deploy| deploy.reaches[node] <= now).map(|deploy| deploy.change)
    }

    pub(super) fn removes_undo(&self) -> bool {
        self.deploy.is_some_and(|deploy| deploy.change == Change::Remove)
    }

    /// Whether nothing but a cancel can end a wait with this verdict within a run.
    pub(super) fn is_endless(&self, verdict: Option<Verdict>) -> bool {
        let is_polled = self.poll.is_some_and(|every| every < NEVER);
        self.wait_limit == NEVER
            && self.deadline.is_none()
            && verdict.is_none_or(|verdict| verdict.is_lost && !is_polled)
    }
}
