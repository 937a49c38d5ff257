//! A seeded simulation of the real engine, on virtual time.
//!
//! Two or three nodes share one store and a payment provider. For a while everything goes wrong: store
//! calls, nodes, handlers, clients and reconcilers. Then the faults end, and the run's history is
//! checked against the [invariants](invariants::Invariant).
//!
//! `cargo test` runs 1,000 seeds each with leases, transactions, steps and payments. This runs a
//! million of each, on all cores, and prints what they reached:
//!
//! ```sh
//! SIMULATION_SEEDS=1000000 cargo test --release --test integration every_seed -- --nocapture
//! ```
//!
//! `SIMULATION_START` is the first seed, and `SIMULATION_THREADS` the number of threads for each of the
//! four tests. A failure prints its history and the command that replays it.

mod application;
mod breaches;
mod client;
mod coverage;
mod database;
mod downstream;
mod handler;
mod history;
mod invariants;
mod link;
mod node;
mod parts;
mod payments;
mod plan;
mod regressions;
mod settlers;
mod steps;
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
    invariants::check,
    node::run,
    plan::{Family, MS},
};

const DEFAULT_SEEDS: u64 = 1000;

#[test]
fn every_seed_with_leases_keeps_the_invariants() {
    assert_kept(Family::Leases);
}

#[test]
fn every_seed_with_transactions_keeps_the_invariants() {
    assert_kept(Family::Transactions);
}

#[test]
fn every_seed_with_steps_keeps_the_invariants() {
    assert_kept(Family::Steps);
}

#[test]
fn every_seed_with_payments_keeps_the_invariants() {
    assert_kept(Family::Payments);
}

/// Each broke an invariant in a long run, and is too rare for the first thousand.
#[test]
fn the_seeds_that_have_failed_keep_the_invariants() {
    use Family::*;
    let seeds = [
        (Leases, 15_366),
        (Transactions, 93_536),
        (Steps, 16_543),
        (Steps, 143_529),
        (Steps, 205_129),
        (Steps, 461_652),
        (Payments, 34_224),
        (Payments, 62_500),
        (Payments, 179_989),
    ];
    for (family, seed) in seeds {
        assert!(explore(family, seed..seed + 1).is_ok(), "{}", report(family, seed));
    }
}

#[test]
fn a_seed_always_gives_the_same_history() {
    for family in [Family::Leases, Family::Transactions, Family::Steps, Family::Payments] {
        let history = |seed| run(family, seed, None).1;
        for seed in 0..75 {
            assert_eq!(history(seed), history(seed), "{family:?}, seed {seed}");
        }
        assert_ne!(history(0), history(1));
    }
}

fn assert_kept(family: Family) {
    let (start, count) =
        (setting("SIMULATION_START", 0), setting("SIMULATION_SEEDS", DEFAULT_SEEDS));
    let totals = explore(family, start..start + count)
        .unwrap_or_else(|seed| panic!("{}", report(family, seed)));
    println!("{family:?}: {count} seeds from {start} kept every invariant");
    for (label, total) in &totals {
        println!("{total:>12}  {label}");
    }
    if count >= DEFAULT_SEEDS {
        let mut missed = coverage::expected(family);
        missed.retain(|label| !totals.contains_key(label));
        assert!(missed.is_empty(), "no seed reached {missed:?}");
    }
}

fn setting(name: &str, default: u64) -> u64 {
    let Some(text) = env::var_os(name) else { return default };
    let number = text.to_str().and_then(|text| text.parse().ok());
    number.unwrap_or_else(|| panic!("{name} must be a whole number, not {text:?}"))
}

/// Runs `seeds` on all cores. Gives the totals of what happened, or the first seed that fails.
fn explore(family: Family, seeds: Range<u64>) -> Result<BTreeMap<&'static str, u64>, u64> {
    let (next, end) = (AtomicU64::new(seeds.start), AtomicU64::new(seeds.end));
    let work = || {
        let mut totals = HashMap::<_, u64>::new();
        loop {
            let seed = next.fetch_add(1, Relaxed);
            if seed >= end.load(Relaxed) {
                return totals;
            }
            let (plan, history) = run(family, seed, None);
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
        let cores = thread::available_parallelism().map_or(1, |cores| cores.get() as u64);
        let threads = setting("SIMULATION_THREADS", cores).max(1);
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        for (label, count) in workers.into_iter().flat_map(|worker| worker.join().unwrap()) {
            *totals.entry(label).or_default() += count;
        }
    });
    let end = end.into_inner();
    if end == seeds.end { Ok(totals) } else { Err(end) }
}

fn report(family: Family, seed: u64) -> String {
    let (plan, history) = run(family, seed, None);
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
    let test = format!("every_seed_with_{family:?}").to_lowercase();
    format!(
        "{text}Seed {seed} breaks {broken:?}. Replay it with:\n\
         SIMULATION_START={seed} SIMULATION_SEEDS=1 cargo test --test integration {test}"
    )
}
