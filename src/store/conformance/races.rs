//! Many calls at once on one id.

use std::sync::Arc;

use tokio::{sync::Barrier, task::JoinSet};

use super::probe::{Probe, unsettled};
use crate::store::{RecordId, Version, Written};

const ROUNDS: usize = 24;
const RACERS: usize = 8;

pub(super) async fn inserts(probe: &Probe) {
    for round in 0..ROUNDS {
        race(probe, &probe.id("scope", round), None).await;
    }
}

pub(super) async fn replaces(probe: &Probe) {
    for round in 0..ROUNDS {
        let id = probe.id("scope", round);
        let first = probe.put(&id, None, unsettled()).await;
        race(probe, &id, Some(first.version())).await;
    }
}

/// Inserts race each other. At a version, replaces race each other and some removes.
async fn race(probe: &Probe, id: &RecordId, expected: Option<Version>) {
    let start = Arc::new(Barrier::new(RACERS));
    let racers = (0..RACERS).map(|racer| {
        let (store, id, start) = (probe.store.clone(), id.clone(), start.clone());
        async move {
            let write = unsettled();
            start.wait().await;
            match expected {
                None => (store.insert(&id, &write).await, Some(write)),
                Some(version) if racer % 4 == 0 => (store.remove(&id, version).await, None),
                Some(version) => (store.replace(&id, version, &write).await, Some(write)),
            }
        }
    });
    let (mut winners, mut shown) = (Vec::new(), Vec::new());
    for (written, write) in racers.collect::<JoinSet<_>>().join_all().await {
        match probe.ok(written) {
            Written::Applied => winners.push(write),
            // An insert that is shown nothing is tried again, which is allowed.
            Written::Mismatch(None) if expected.is_none() => {}
            Written::Mismatch(entry) => shown.push(entry),
            Written::Locked => probe.fail("a write got `Locked` with no transaction open"),
        }
    }
    let [winner] = &winners[..] else {
        probe.fail(format_args!("{} of {RACERS} applied", winners.len()));
    };
    probe.holds(id, winner.as_ref()).await;
    for entry in shown {
        probe.same(entry.as_ref(), winner.as_ref());
    }
}
