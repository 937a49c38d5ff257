//! All that nodes share: the store, the payment provider, and what is on its way to either.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;
use futures_util::FutureExt;
use tokio::{runtime::Handle, sync::oneshot, task};
use tower_idempotency::{
    MemoryStore, Store,
    store::{Entry, Page, RecordId, StoreError, Version, Write, Written},
};

use super::{
    history::{Event, History, Receipt, Request},
    plan::{Breach, Plan, TOMBSTONE_LIFE, Time, key_of, ms},
};

pub(super) struct World {
    pub(super) plan: Plan,
    pub(super) rng: Rng,
    pub(super) history: History,
    /// What the provider has taken so far.
    pub(super) charges: Vec<Charge>,
    /// How many nodes have no more clients and no more operations.
    pub(super) drained: usize,
    store: MemoryStore,
    /// A runtime that never runs. The store reads its clock, which stands at `now`.
    clock: Handle,
    now: Time,
    /// Every id that was written, in a seeded order. The store's own listing has a random one.
    ids: Vec<RecordId>,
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
    Read(RecordId, oneshot::Sender<Option<Entry>>),
    ListUnsettled(oneshot::Sender<Page>),
    Put(Put, oneshot::Sender<Written>),
}

#[derive(Clone)]
pub(super) struct Put {
    pub(super) id: RecordId,
    pub(super) expected: Option<Version>,
    pub(super) write: Write,
    pub(super) role: Role,
    pub(super) sent_at: Time,
}

/// What a write is to the task that sends it.
#[derive(Clone, Copy)]
pub(super) enum Role {
    Claim { owner: usize },
    Release { owner: usize },
    Other,
}

impl World {
    pub(super) fn new(plan: Plan, rng: Rng, clock: Handle) -> Self {
        let store = {
            let _clock = clock.enter();
            MemoryStore::new()
        };
        Self {
            plan,
            rng,
            history: Vec::with_capacity(256),
            charges: Vec::new(),
            drained: 0,
            store,
            clock,
            now: 0,
            ids: Vec::new(),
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

    /// An attempt makes all its writes from one task, and the first of them is its claim.
    pub(super) fn role_of(&mut self, task: task::Id, write: &Write) -> Role {
        match (self.owners.iter().position(|&owner| owner == task), write.is_unsettled()) {
            (None, true) => {
                self.owners.push(task);
                Role::Claim { owner: self.owners.len() - 1 }
            }
            (Some(owner), false) => Role::Release { owner },
            _ => Role::Other,
        }
    }

    /// Delivers all that arrives by `time`.
    pub(super) fn catch_up(&mut self, time: Time) {
        let clock = self.clock.clone();
        let _clock = clock.enter();
        while let Some(next) = self.in_transit.first_entry().filter(|next| next.key().0 <= time) {
            let ((arrival, _), parcel) = next.remove_entry();
            self.set_clock(arrival);
            // A sender that has timed out or crashed is no longer listening.
            match parcel {
                Parcel::Charge(charge) => {
                    self.history.push((arrival, Event::Charged(charge.request)));
                    self.charges.push(charge);
                }
                Parcel::Read(id, reply) => _ = reply.send(self.read(&id)),
                Parcel::ListUnsettled(reply) => {
                    let is_hidden = self.plan.breach == Some(Breach::StoreHidesUnsettled);
                    let entries = if is_hidden { Vec::new() } else { self.unsettled() };
                    _ = reply.send(Page::new(entries, None));
                }
                Parcel::Put(put, reply) => _ = reply.send(self.put(put)),
            }
        }
    }

    pub(super) fn unsettled(&self) -> Vec<(RecordId, Entry)> {
        let _clock = self.clock.enter();
        let entry = |id: &RecordId| Some((id.clone(), self.read(id).filter(Entry::is_unsettled)?));
        self.ids.iter().filter_map(entry).collect()
    }

    fn set_clock(&mut self, time: Time) {
        if time > self.now {
            // The clock moves on the first poll.
            tokio::time::advance(Duration::from_micros(time - self.now)).now_or_never();
            self.now = time;
        }
    }

    fn place_of<'a>(&'a self, id: &'a RecordId) -> &'a RecordId {
        match self.plan.breach {
            Some(Breach::StoreMergesScopes) => self.ids.first().unwrap_or(id),
            _ => id,
        }
    }

    fn read(&self, id: &RecordId) -> Option<Entry> {
        at_once(self.store.read(self.place_of(id)))
    }

    fn put(&mut self, Put { id, mut expected, mut write, role, sent_at }: Put) -> Written {
        if !self.ids.contains(&id) {
            self.ids.push(id.clone());
        }
        let receipt = Receipt::within(write.bytes());
        match self.plan.breach {
            Some(Breach::StoreIgnoresVersions) if expected.is_some() => {
                expected = self.read(&id).map(|entry| entry.version());
            }
            Some(Breach::StoreLosesResponses) if receipt.is_some() && self.rng.bool() => {
                return Written::Applied;
            }
            Some(Breach::StoreDropsTombstones)
                if write.time_to_live() == Some(ms(TOMBSTONE_LIFE)) =>
            {
                write = Write::settled(write.bytes().clone(), write.version(), Some(ms(1)));
            }
            _ => {}
        }
        let written = at_once(match expected {
            None => self.store.insert(self.place_of(&id), &write),
            Some(expected) => self.store.replace(self.place_of(&id), expected, &write),
        });

        if let Written::Applied = written {
            self.history.push((self.now, Event::Stored(key_of(id.scope(), id.key()), receipt)));
            if let Role::Claim { owner } = role {
                self.history.push((self.now, Event::Claimed { owner, delay: self.now - sent_at }));
            }
        }
        written
    }
}

fn at_once<T>(call: impl Future<Output = Result<T, StoreError>>) -> T {
    call.now_or_never().expect("the memory store never waits").expect("the memory store has room")
}
