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
        let mut ended = match self.0.entry(id.clone()) {
            Entry::Occupied(polled) => polled.get().subscribe(),
            Entry::Vacant(vacant) => {
                let (sender, receiver) = watch::channel(None);
                vacant.insert(sender);
                tokio::spawn(self.clone().poll(records.clone(), id.clone()));
                receiver
            }
        };
        let ended = timeout_at(until, ended.wait_for(Option::is_some)).await;
        ended.ok().and_then(|reading| reading.ok()?.clone())
    }

    async fn poll(self: Arc<Self>, records: Records, id: RecordId) {
        let mut backoff = Backoff::new(FIRST_POLL, SLOWEST_POLL);
        loop {
            backoff.pause().await;
            if self.0.remove_if(&id, |_, sender| sender.is_closed()).is_some() {
                return;
            }
            if let Ok(reading) = records.read(&id).await
                && reading.record().is_none_or(|record| record.state() != State::InFlight)
            {
                if let Some((_, sender)) = self.0.remove(&id) {
                    sender.send_replace(Some(reading));
                }
                return;
            }
        }
    }
}
