//! All that nodes share: the store, the payment provider, and what is on its way to either.

use std::collections::BTreeMap;

use fastrand::Rng;
use tokio::{runtime::Handle, task};
use tower_idempotency::store::Write;

use super::{
    database::{Call, Database, Role},
    history::{Event, History, Request},
    plan::{Key, Plan, Time},
    steps::{self, StepEvent},
};

pub(super) struct World {
    pub(super) plan: Plan,
    pub(super) rng: Rng,
    pub(super) history: History,
    /// What the provider has taken so far.
    pub(super) charges: Vec<Charge>,
    pub(super) calls: Vec<steps::Call>,
    /// The keys for which a client has got a handler's 4xx.
    pub(super) refused: Vec<Key>,
    /// The keys whose verdicts have been acknowledged to the bank's webhook.
    pub(super) signalled: Vec<Key>,
    /// How many nodes have no more clients and no more operations.
    pub(super) drained: usize,
    pub(super) database: Database,
    now: Time,
    /// By time of arrival, and then by order of sending.
    in_transit: BTreeMap<(Time, u32), Parcel>,
    /// The tasks that have sent a claim.
    owners: Vec<task::Id>,
    serial: u32,
}

pub(super) struct Charge {
    pub(super) request: Request,
    pub(super) reference: String,
}

pub(super) enum Parcel {
    Charge(Charge),
    Call(steps::Call),
    Store(Call),
}

impl World {
    pub(super) fn new(plan: Plan, rng: Rng, clock: Handle) -> Self {
        Self {
            plan,
            rng,
            history: Vec::with_capacity(256),
            charges: Vec::new(),
            calls: Vec::new(),
            refused: Vec::new(),
            signalled: Vec::new(),
            drained: 0,
            database: Database::new(clock, plan.breach),
            now: 0,
            in_transit: BTreeMap::new(),
            owners: Vec::new(),
            serial: 0,
        }
    }

    /// A number that this run has not used.
    pub(super) fn serial(&mut self) -> u32 {
        self.serial += 1;
        self.serial
    }

    pub(super) fn send(&mut self, arrival: Time, parcel: Parcel) {
        assert!(arrival >= self.now, "nothing arrives in the past");
        let serial = self.serial();
        self.in_transit.insert((arrival, serial), parcel);
    }

    pub(super) fn last_arrival(&self) -> Time {
        self.in_transit.last_key_value().map_or(self.now, |((arrival, _), _)| *arrival)
    }

    pub(super) fn owner(&self, task: task::Id) -> Option<usize> {
        self.owners.iter().position(|&owner| owner == task)
    }

    /// An attempt makes all its writes from one task, and the first of them is its claim. Finishers and
    /// operators write unsettled records too, but only a claim has a time to be sent by.
    pub(super) fn role_of(&mut self, task: task::Id, write: &Write) -> Role {
        match (self.owner(task), write.is_unsettled()) {
            (None, true) if write.send_by().is_some() => {
                self.owners.push(task);
                Role::Claim { owner: self.owners.len() - 1 }
            }
            (Some(owner), false) => Role::Release { owner },
            (Some(owner), true) => Role::Renewal { owner },
            (None, _) => Role::Other,
        }
    }

    /// Delivers all that arrives by `time`.
    pub(super) fn catch_up(&mut self, time: Time) {
        while let Some(next) = self.in_transit.first_entry().filter(|next| next.key().0 <= time) {
            let ((arrival, _), parcel) = next.remove_entry();
            self.now = arrival;
            match parcel {
                Parcel::Charge(charge) => {
                    self.history.push((arrival, Event::Charged(charge.request)));
                    self.charges.push(charge);
                }
                Parcel::Call(call) => {
                    self.history
                        .push((arrival, Event::Step(call.request, call.step, StepEvent::Applied)));
                    self.calls.push(call);
                }
                Parcel::Store(call) => self.database.serve(arrival, call, &mut self.history),
            }
        }
    }
}
