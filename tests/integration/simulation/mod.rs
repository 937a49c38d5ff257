//! A seeded simulation of the real engine, on virtual time.
//!
//! Two or three nodes share one store and a payment provider. For a while everything goes wrong: store
//! calls, nodes, handlers, clients and reconcilers. Then the faults end, and the run's history is
//! checked against the [invariants](invariants::Invariant).
//!
//! `cargo test` runs 2,000 seeds. This runs a million, on all cores, and prints what they reached:
//!
//! ```sh
//! SIMULATION_SEEDS=1000000 cargo test --release --test integration every_seed -- --nocapture
//! ```
//!
//! `SIMULATION_START` is the first seed. A failure prints its history and the command that replays it.

mod application;
mod client;
mod database;
mod downstream;
mod handler;
mod history;
mod invariants;
mod link;
mod node;
mod plan;
mod regressions;
mod settlers;
mod transaction;
mod world;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    env,
    fmt::Write,
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
};

use self::{
    invariants::{Invariant, check},
    node::run,
    plan::{Breach, MS},
};

const DEFAULT_SEEDS: u64 = 2000;

/// What the default number of seeds must reach, or they prove less than they seem to.
const EXPECTED: &[&str] = &[
    "effects: charges",
    "effects: rows",
    "jobs",
    "answer: fresh",
    "answer: replayed",
    "answer: the handler's failure",
    "answer: rolled back",
    "answer: the commit is in doubt",
    "IDEMPOTENCY_IN_FLIGHT",
    "IDEMPOTENCY_KEY_REUSED",
    "IDEMPOTENCY_LIMIT_REACHED",
    "IDEMPOTENCY_OVERLOADED",
    "IDEMPOTENCY_RECONCILE_REQUIRED",
    "IDEMPOTENCY_STORE_UNAVAILABLE",
    "client: hung up",
    "node: crashed",
    "node: paused",
    "store: slow",
    "store: cut off",
    "store: failed before applying",
    "store: failed after applying",
    "store: failed and arrived late",
    "store: arrived again later",
    "store: resent after applying",
    "store: a response's write failed",
    "store: not sent",
    "outage: no connection",
    "outage: a call vanished",
    "outage: a call was served afterwards",
    "nested: the same record",
    "nested: an inner key",
    "handler: passes on another layer's answer",
    "transaction: found its key locked",
    "transaction: lost its session",
    "commit: refused",
    "commit: lost on its way",
    "commit: its reply was lost",
    "commit: arrived late",
    "node: crashed in a transaction",
    "node: paused in a transaction",
    "handler: declines",
    "handler: refuses",
    "handler: fails with no effect",
    "handler: 500 before the effect",
    "handler: 500 after the effect",
    "handler: errors",
    "handler: saved a note",
    "handler: could not save its note",
    "handler: ran after an attempt with no effect",
    // The doubts that reconcilers were shown.
    "lease_lapsed",
    "handler_failed",
    "panicked",
    "timed_out",
    "work_had_begun",
    "reconciler: applied",
    "reconciler: not applied",
    "reconciler: not applied, within the quiet period",
    "reconciler: cannot tell",
    "reconciler: errs",
    "reconciler: hangs",
    "reconciler: panics",
    "sweeps settled what no retry came for",
    "operator: resolved",
    "operator: forgot",
    "operator: found the record changed",
];

#[test]
fn every_seed_keeps_the_invariants() {
    let (start, count) =
        (setting("SIMULATION_START", 0), setting("SIMULATION_SEEDS", DEFAULT_SEEDS));
    let totals = explore(start..start + count).unwrap_or_else(|seed| panic!("{}", report(seed)));
    println!("{count} seeds from {start} kept every invariant");
    for (label, total) in &totals {
        println!("{total:>12}  {label}");
    }
    if count >= DEFAULT_SEEDS {
        let missed: Vec<_> = EXPECTED.iter().filter(|&label| !totals.contains_key(label)).collect();
        assert!(missed.is_empty(), "no seed reached {missed:?}");
    }
}

#[test]
fn a_seed_always_gives_the_same_history() {
    for seed in 0..150 {
        let history = run(seed, None).1;
        assert_eq!(history, run(seed, None).1, "seed {seed}");
    }
    assert_ne!(run(0, None).1, run(1, None).1);
}

#[test]
fn a_store_that_ignores_versions_is_caught() {
    assert_caught(Breach::StoreIgnoresVersions, &[Invariant::ResponseKept, Invariant::OneEffect]);
}

#[test]
fn a_store_that_loses_acknowledged_writes_is_caught() {
    assert_caught(Breach::StoreLosesResponses, &[Invariant::StoredBeforeSeen]);
}

#[test]
fn a_store_that_merges_scopes_is_caught() {
    assert_caught(Breach::StoreMergesScopes, &[Invariant::NoCrossing, Invariant::NoFalseConflict]);
}

#[test]
fn a_store_that_drops_tombstones_is_caught() {
    assert_caught(Breach::StoreDropsTombstones, &[Invariant::NoClaimAfterRelease]);
}

#[test]
fn a_store_that_hides_records_from_sweeps_is_caught() {
    assert_caught(Breach::StoreHidesUnsettled, &[Invariant::EveryKeySettles]);
}

#[test]
fn a_commit_that_drops_the_record_but_keeps_the_writes_is_caught() {
    assert_caught(Breach::CommitDropsRecord, &[Invariant::OneEffect, Invariant::StoredBeforeSeen]);
}

#[test]
fn a_commit_that_drops_the_writes_but_keeps_the_record_is_caught() {
    assert_caught(Breach::CommitDropsWrites, &[Invariant::RowsMatchAnswer]);
}

#[test]
fn a_reconciler_that_lies_is_caught() {
    assert_caught(Breach::ReconcilerLies, &[Invariant::NoBlindRerun, Invariant::OneEffect]);
}

#[test]
fn a_reconciler_that_is_not_bound_to_its_routes_is_caught() {
    assert_caught(
        Breach::ReconcilerIsUnbound,
        &[Invariant::ReconcilerKeepsToItsRoutes, Invariant::OneEffect],
    );
}

#[test]
fn a_store_that_denies_having_sent_a_claim_is_caught() {
    assert_caught(Breach::StoreDeniesSending, &[Invariant::NothingKnownIsLost]);
}

#[test]
fn a_charge_that_outlasts_the_quiet_period_is_caught() {
    assert_caught(Breach::ChargeOutlastsQuietPeriod, &[Invariant::OneEffect]);
}

#[test]
fn a_clock_that_runs_far_too_slow_is_caught() {
    assert_caught(Breach::ClockRunsSlow, &[Invariant::OneEffect]);
}

fn assert_caught(breach: Breach, by: &[Invariant]) {
    let mut silent = by.to_vec();
    for seed in 0..10 * DEFAULT_SEEDS {
        let (plan, history) = run(seed, Some(breach));
        for (invariant, _) in check(&plan, &history) {
            silent.retain(|&other| other != invariant);
        }
        if silent.is_empty() {
            return println!("{breach:?} broke {by:?} by seed {seed}");
        }
    }
    panic!("{breach:?} never broke {silent:?}");
}

fn setting(name: &str, default: u64) -> u64 {
    let Some(text) = env::var_os(name) else { return default };
    let number = text.to_str().and_then(|text| text.parse().ok());
    number.unwrap_or_else(|| panic!("{name} must be a whole number, not {text:?}"))
}

/// Runs `seeds` on all cores. Gives the totals of what happened, or the first seed that fails.
fn explore(seeds: Range<u64>) -> Result<BTreeMap<&'static str, u64>, u64> {
    let (next, end) = (AtomicU64::new(seeds.start), AtomicU64::new(seeds.end));
    let work = || {
        let mut totals = HashMap::<_, u64>::new();
        loop {
            let seed = next.fetch_add(1, Relaxed);
            if seed >= end.load(Relaxed) {
                return totals;
            }
            let (plan, history) = run(seed, None);
            if !check(&plan, &history).is_empty() {
                end.fetch_min(seed, Relaxed);
            }
            for label in history.iter().filter_map(|(_, event)| event.label()) {
                *totals.entry(label).or_default() += 1;
            }
        }
    };
    let mut totals = BTreeMap::new();
    thread::scope(|scope| {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let workers: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        for (label, count) in workers.into_iter().flat_map(|worker| worker.join().unwrap()) {
            *totals.entry(label).or_default() += count;
        }
    });
    let end = end.into_inner();
    if end == seeds.end { Ok(totals) } else { Err(end) }
}

fn report(seed: u64) -> String {
    let (plan, history) = run(seed, None);
    let broken = check(&plan, &history);
    let mut text = format!("{plan:?}\n");
    for (index, (time, event)) in history.iter().enumerate() {
        write!(text, "{:>6}.{:03} ms  {event:?}", time / MS, time % MS).unwrap();
        for (invariant, _) in broken.iter().filter(|&&(_, at)| at == index) {
            write!(text, "  <-- breaks {invariant:?}").unwrap();
        }
        text.push('\n');
    }
    let broken: BTreeSet<_> = broken.iter().map(|(invariant, _)| invariant).collect();
    format!(
        "{text}Seed {seed} breaks {broken:?}. Replay it with:\n\
         SIMULATION_START={seed} SIMULATION_SEEDS=1 cargo test --test integration every_seed"
    )
}
