//! Lets duplicates wait for an in-flight result, wherever its owner runs.

use std::{sync::Arc, time::Duration};

use dashmap::{DashMap, Entry};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout_at},
};

use super::{
    record::State,
    records::{Reading, Records},
    timing::Backoff,
};
use crate::store::RecordId;

const FIRST_POLL: Duration = Duration::from_millis(2);
const SLOWEST_POLL: Duration = Duration::from_millis(50);

/// However many duplicates wait on one key, one task polls the store for them all.
#[derive(Default)]
pub(super) struct Waiters(DashMap<RecordId, watch::Sender<Option<Reading>>>);

impl Waiters {
    /// What is under `id` once the attempt in flight has ended, or `None` if `until` comes first.
    pub(super) async fn wait(
        self: &Arc<Self>,
        records: &Records,
        id: &RecordId,
        last: &Reading,
        until: Instant,
    ) -> Option<Reading> {
        if let Reading::Locked = last {
            // A transaction that rolls back leaves nothing to read, so only a claim can tell.
            sleep_until(until.min(Instant::now() + SLOWEST_POLL)).await;
            return Some(Reading::NotRead);
        }
        let ended = async {
            // The polling task goes with its runtime, which may be another than this one.
            loop {
                if let Ok(reading) = self.subscribe(records, id).wait_for(Option::is_some).await {
                    return reading.clone();
                }
                tokio::task::yield_now().await;
            }
        };
        timeout_at(until, ended).await.ok().flatten()
    }

    fn subscribe(
        self: &Arc<Self>,
        records: &Records,
        id: &RecordId,
    ) -> watch::Receiver<Option<Reading>> {
        let (sender, receiver) = watch::channel(None);
        match self.0.entry(id.clone()) {
            Entry::Occupied(polled) => return polled.get().subscribe(),
            Entry::Vacant(vacant) => drop(vacant.insert(sender.clone())),
        }
        tokio::spawn(Poller { waiters: self.clone(), id: id.clone(), sender }.run(records.clone()));
        receiver
    }
}

/// The task that polls for one key. However it ends, later waiters start another.
struct Poller {
    waiters: Arc<Waiters>,
    id: RecordId,
    sender: watch::Sender<Option<Reading>>,
}

impl Poller {
    async fn run(self, records: Records) {
        let mut backoff = Backoff::new(FIRST_POLL, SLOWEST_POLL);
        let reading = loop {
            backoff.pause().await;
            if self.sender.is_closed() {
                return;
            }
            if let Ok(reading) = records.read(&self.id).await
                && reading.record().is_none_or(|record| record.state() != State::InFlight)
            {
                break reading;
            }
        };
        // The entry goes first, so that nobody who starts to wait from now on gets this reading.
        let sender = self.sender.clone();
        drop(self);
        sender.send_replace(Some(reading));
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        self.waiters.0.remove(&self.id);
    }
}
