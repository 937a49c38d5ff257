//! What is fixed for one run: the settings, the keys, and how much goes wrong.

use std::time::Duration;

use fastrand::Rng;

use super::{parts::Bulk, payments::Terms, steps::Program};

/// Microseconds since the run began, by the store's clock.
pub(super) type Time = u64;

pub(super) const MS: Time = 1000;

// Times are short, so that a run passes through many leases in few steps. These are milliseconds.
pub(super) const LEASE: u64 = 90;
pub(super) const QUIET_PERIOD: u64 = 60;
pub(super) const STORE_TIMEOUT: u64 = 20;
pub(super) const RUN_TIMEOUT: u64 = 150;
pub(super) const RECONCILER_TIMEOUT: u64 = 120;
/// For how long a freed key keeps a late claim out.
pub(super) const TOMBSTONE_LIFE: u64 = 12 * STORE_TIMEOUT;

/// No fault begins after this.
pub(super) const CALM: Time = 500 * MS;
/// Every key must have settled by this.
pub(super) const END: Time = 20_000 * MS;

/// Scopes and keys. The first two are the same text when joined.
pub(super) const NAMES: [(&str, &str); 3] = [("a:b", "c"), ("a", "b:c"), ("a", "c")];

/// An index into [`NAMES`]. Larger numbers are the keys of an [outer layer](Nesting::OwnKey).
pub(super) type Key = usize;

pub(super) fn key_of(scope: &str, key: &str) -> Key {
    let named = NAMES.iter().position(|&name| name == (scope, key));
    named.or_else(|| key.parse().ok()).expect("a name that clients send")
}

pub(super) fn name_of(key: Key) -> (&'static str, String) {
    let (scope, name) = NAMES[inner_key(key)];
    (scope, if key < NAMES.len() { name.to_owned() } else { key.to_string() })
}

/// The `nth` outer key, from 1, under which clients send `key`.
pub(super) fn outer_key(key: Key, nth: usize) -> Key {
    key + nth * NAMES.len()
}

pub(super) fn inner_key(key: Key) -> Key {
    key % NAMES.len()
}

pub(super) const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// Each has seeds of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    Leases,
    /// Some requests or all are served in transactional mode.
    Transactions,
    Steps,
    /// Steps that wait, and that are undone.
    Payments,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Plan {
    pub(super) nodes: usize,
    pub(super) keys: usize,
    /// The key, if any, that is delivered as a job and not as a request.
    pub(super) job: Option<Key>,
    /// The percentage of requests that are served in transactional mode, on the same keys.
    pub(super) transactions: u32,
    /// The steps of the handler, if it is resumable.
    pub(super) program: Option<Program>,
    pub(super) payments: Option<Terms>,
    pub(super) bulk: Bulk,
    pub(super) nesting: Option<Nesting>,
    /// The key, if any, of a refund. The reconciler knows only of charges.
    pub(super) refund: Option<Key>,
    pub(super) settler: Settler,
    pub(super) reference: Reference,
    /// Whether the layer is resumable or transactional, and the handler is a plain one all the same.
    pub(super) ignores_mode: bool,
    /// Whether clients stop sending a key once it has been answered with a handler's 4xx.
    pub(super) believes_refusals: bool,
    /// In milliseconds; `None` is for ever.
    pub(super) retention: Option<u64>,
    pub(super) reads_are_cheap: bool,
    pub(super) waits: bool,
    /// Whether the failure limit, the budget and the cap on operations are low enough to be met.
    pub(super) has_low_limits: bool,
    /// The percentage of store calls that go wrong.
    pub(super) store_faults: u32,
    /// The percentage of store calls and handler steps at which a node crashes or pauses.
    pub(super) mishaps: u32,
    pub(super) outage: Option<Outage>,
    pub(super) breach: Option<Breach>,
}

/// How a plain handler's charge can be found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reference {
    DerivedKey,
    Note,
    /// The client's own key, so that the handler asks nothing of its attempt.
    Key,
}

/// What the inner of two layers around the handler does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Nesting {
    SameRecord,
    /// It has a key of its own, which clients send under several outer keys.
    OwnKey,
}

/// A time when no node reaches the store, longer than any lease and any tombstone.
#[derive(Clone, Copy, Debug)]
pub(super) struct Outage {
    pub(super) from: Time,
    pub(super) until: Time,
    pub(super) kind: OutageKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum OutageKind {
    /// Calls get no connection.
    Down,
    /// Calls vanish.
    Silent,
    /// Calls pile up, and the store serves them all when it wakes.
    Frozen,
}

impl Outage {
    fn draw(rng: &mut Rng) -> Self {
        let from = rng.u64(..CALM);
        let until = from + (TOMBSTONE_LIFE + pick(rng, [10, 200, 2000])) * MS;
        let kind = pick(rng, [OutageKind::Down, OutageKind::Silent, OutageKind::Frozen]);
        Self { from, until, kind }
    }
}

/// Who has to settle the unknown keys once the faults end. Until then an operator also tries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Settler {
    Sweeps,
    Retries,
    Operator,
}

/// An assumption of the promise, broken on purpose to show that the invariants notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Breach {
    StoreIgnoresVersions,
    StoreLosesResponses,
    StoreMergesScopes,
    StoreDropsTombstones,
    StoreHidesUnsettled,
    StoreDeniesSending,
    StoreLosesRenewals,
    StoreLosesSignals,
    StoreLosesParts,
    StoreKeepsParts,
    CommitIgnoresVersions,
    CommitDropsRecord,
    CommitDropsWrites,
    ReconcilerLies,
    ReconcilerIsUnbound,
    ChargeOutlastsQuietPeriod,
    ClockRunsSlow,
    FailedLookUpMeansAbsent,
    EveryErrorMeansNoEffect,
    OperatorForgetsSteps,
}

impl Plan {
    pub(super) fn draw(rng: &mut Rng, family: Family, seed: u64, breach: Option<Breach>) -> Self {
        use Reference::*;

        let keys = pick(rng, [1, 1, 2, 2, 3]);
        let nesting = [None, None, None, Some(Nesting::SameRecord), Some(Nesting::OwnKey)];
        let is_plain = matches!(family, Family::Leases | Family::Transactions);
        let mut plan = Self {
            nodes: pick(rng, [2, 2, 3]),
            keys,
            job: (rng.u8(..3) == 0).then(|| rng.usize(..keys)),
            transactions: if family == Family::Transactions { pick(rng, [40, 60, 100]) } else { 0 },
            program: (family == Family::Steps).then(|| Program::draw(rng)),
            payments: (family == Family::Payments).then(|| Terms::draw(rng)),
            bulk: if is_plain { Bulk::default() } else { Bulk::of(seed) },
            nesting: pick(rng, nesting).filter(|&it| is_plain || it == Nesting::SameRecord),
            refund: (rng.u8(..4) == 0).then(|| rng.usize(..keys)),
            settler: pick(
                rng,
                [Settler::Sweeps, Settler::Retries, Settler::Retries, Settler::Operator],
            ),
            reference: pick(rng, [DerivedKey, DerivedKey, Note, Key]),
            ignores_mode: is_plain && rng.u8(..6) == 0,
            believes_refusals: rng.u8(..3) == 0,
            retention: pick(rng, [None, None, None, Some(TOMBSTONE_LIFE + 10)]),
            reads_are_cheap: rng.u8(..3) == 0,
            waits: rng.u8(..3) == 0,
            has_low_limits: rng.u8(..6) == 0,
            store_faults: pick(rng, [0, 10, 25, 50]),
            mishaps: pick(rng, [0, 3, 8, 15]),
            outage: (rng.u8(..4) == 0).then(|| Outage::draw(rng)),
            breach,
        };
        // Such a claim is still in a transaction, so it does not survive a crash, and takes no note.
        if plan.ignores_mode && plan.transactions > 0 {
            (plan.store_faults, plan.mishaps, plan.outage) = (0, 0, None);
            plan.reference = pick(rng, [DerivedKey, Key]);
        }
        // A key that is used again would find the charge or the signal of its earlier operation.
        if plan.reference == Key || family == Family::Payments {
            plan.retention = None;
        }
        plan
    }

    pub(super) fn has_steps(&self) -> bool {
        self.program.is_some() || self.payments.is_some()
    }

    pub(super) fn is_resumable(&self) -> bool {
        self.has_steps() || self.ignores_mode && self.transactions == 0
    }

    /// Whether a background loop lists all that is unsettled in every pass. On a store with due times it
    /// does so once a minute, which is longer than a run.
    pub(super) fn has_loop_that_lists(&self) -> bool {
        match self.payments {
            Some(terms) => !terms.has_due_times,
            None => {
                self.settler == Settler::Sweeps || self.program.is_some_and(|it| it.has_finishers)
            }
        }
    }

    pub(super) fn is_refund(&self, key: Key) -> bool {
        self.refund == Some(inner_key(key))
    }

    /// What the key's effect is called, which is also its job's name.
    pub(super) fn kind_of(&self, key: Key) -> &'static str {
        if self.is_refund(key) { "refund" } else { "charge" }
    }

    /// When the last fault is over.
    pub(super) fn recovery(&self) -> Time {
        self.outage.map_or(CALM, |outage| outage.until.max(CALM))
    }
}

/// One of `choices`. Repeat one to make it likelier.
pub(super) fn pick<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}
