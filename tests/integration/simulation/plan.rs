//! What is fixed for one run: the settings, the keys, and how much goes wrong.

use std::time::Duration;

use fastrand::Rng;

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

/// An index into [`NAMES`].
pub(super) type Key = usize;

pub(super) fn key_of(scope: &str, key: &str) -> Key {
    NAMES.iter().position(|&name| name == (scope, key)).expect("a name that clients send")
}

pub(super) const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Plan {
    pub(super) nodes: usize,
    pub(super) keys: usize,
    /// The key, if any, that is delivered as a job and not as a request.
    pub(super) job: Option<Key>,
    /// The percentage of requests that are served in transactional mode, on the same keys.
    pub(super) transactions: u32,
    pub(super) settler: Settler,
    /// Whether a charge can be found only through its attempt's note, and not its derived key.
    pub(super) finds_by_note: bool,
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
    pub(super) breach: Option<Breach>,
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
    CommitDropsRecord,
    CommitDropsWrites,
    ReconcilerLies,
    ChargeOutlastsQuietPeriod,
    ClockRunsSlow,
}

impl Plan {
    pub(super) fn draw(rng: &mut Rng, breach: Option<Breach>) -> Self {
        let keys = pick(rng, [1, 1, 2, 2, 3]);
        Self {
            nodes: pick(rng, [2, 2, 3]),
            keys,
            job: (rng.u8(..3) == 0).then(|| rng.usize(..keys)),
            transactions: pick(rng, [0, 0, 0, 40, 60, 100]),
            settler: pick(
                rng,
                [Settler::Sweeps, Settler::Retries, Settler::Retries, Settler::Operator],
            ),
            finds_by_note: rng.u8(..4) == 0,
            retention: pick(rng, [None, None, None, Some(TOMBSTONE_LIFE + 10)]),
            reads_are_cheap: rng.u8(..3) == 0,
            waits: rng.u8(..3) == 0,
            has_low_limits: rng.u8(..6) == 0,
            store_faults: pick(rng, [0, 10, 25, 50]),
            mishaps: pick(rng, [0, 3, 8, 15]),
            breach,
        }
    }
}

/// One of `choices`. Repeat one to make it likelier.
pub(super) fn pick<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}
