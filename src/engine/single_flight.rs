//! Lets the requests for one key share their calls to the store.
//!
//! A store answers a retry with the whole stored response, so a burst of retries would otherwise fetch a
//! large one once each. And duplicates that wait for a result would each poll for it.

use std::{sync::Arc, time::Duration};

use dashmap::{DashMap, Entry};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep_until, timeout_at},
};

use super::records::Records;
use crate::{
    model::record::{Reading, Record, State},
    rejection::Rejection,
    store::RecordId,
    timing::Backoff,
};

/// What is polled for, and how often.
#[derive(Clone, Copy)]
struct Watch {
    goes_on: fn(&Record) -> bool,
    first_poll: Duration,
    slowest_poll: Duration,
}

const ATTEMPT: Watch = Watch {
    goes_on: |record| record.state() == State::InFlight,
    first_poll: Duration::from_millis(2),
    slowest_poll: Duration::from_millis(50),
};

/// An operation may wait for days, and its clients ask all the while.
const OPERATION: Watch = Watch {
    goes_on: Record::is_under_way,
    first_poll: Duration::from_millis(10),
    slowest_poll: Duration::from_millis(250),
};

type Shared = Result<Reading, Rejection>;

/// For each key that has a leader, the requests that wait to hear what it finds.
#[derive(Default)]
pub(super) struct SingleFlight(DashMap<RecordId, Vec<oneshot::Sender<Shared>>>);

pub(super) enum Role {
    Leader(Leader),
    /// The channel closes empty if the leader has found nothing that others can use.
    Follower(oneshot::Receiver<Shared>),
}

/// The request that makes the call. Dropping it sends its followers on to make their own.
pub(super) struct Leader(Option<(Arc<SingleFlight>, RecordId)>);

impl SingleFlight {
    pub(super) fn join(self: &Arc<Self>, id: &RecordId) -> Role {
        match self.0.entry(id.clone()) {
            Entry::Occupied(mut followers) => {
                let (sender, receiver) = oneshot::channel();
                followers.get_mut().push(sender);
                Role::Follower(receiver)
            }
            Entry::Vacant(vacant) => {
                vacant.insert(Vec::new());
                Role::Leader(Leader(Some((self.clone(), id.clone()))))
            }
        }
    }

    /// What is under `id` once the attempt in flight has ended, or `None` if `until` comes first. One
    /// of those who wait polls the store, and another takes over when it leaves.
    pub(super) async fn wait(
        self: &Arc<Self>,
        records: &Records,
        id: &RecordId,
        last: &Reading,
        until: Instant,
    ) -> Option<Reading> {
        if let Reading::Locked = last {
            // A transaction that rolls back leaves nothing to read, so only a claim can tell.
            sleep_until(until.min(Instant::now() + ATTEMPT.slowest_poll)).await;
            return Some(Reading::NotRead);
        }
        self.watch(records, id, ATTEMPT, until).await
    }

    /// The same for the whole operation, over all its attempts and waits.
    pub(super) async fn wait_for_end(
        self: &Arc<Self>,
        records: &Records,
        id: &RecordId,
        until: Instant,
    ) -> Option<Reading> {
        self.watch(records, id, OPERATION, until).await
    }

    async fn watch(
        self: &Arc<Self>,
        records: &Records,
        id: &RecordId,
        watch: Watch,
        until: Instant,
    ) -> Option<Reading> {
        let ended = async {
            loop {
                match self.join(id) {
                    Role::Leader(leader) => return leader.poll(records, id, watch).await,
                    Role::Follower(shared) => {
                        if let Ok(Ok(reading)) = shared.await {
                            return reading;
                        }
                    }
                }
            }
        };
        timeout_at(until, ended).await.ok()
    }
}

impl Leader {
    pub(super) const NOBODY: Self = Self(None);

    /// Passes on a stored response or a failure. Any other reading may have been out of date before a
    /// follower arrived.
    pub(super) fn share(&mut self, result: &Shared) {
        let is_committed = |it: &Reading| it.record().is_some_and(|it| it.reply().is_some());
        let followers = self.resign();
        if result.as_ref().map_or(true, is_committed) {
            followers.into_iter().for_each(|follower| _ = follower.send(result.clone()));
        }
    }

    async fn poll(mut self, records: &Records, id: &RecordId, watch: Watch) -> Reading {
        let mut backoff = Backoff::new(watch.first_poll, watch.slowest_poll);
        loop {
            backoff.pause().await;
            if let Ok(reading) = records.read(id).await
                && !reading.record().is_some_and(watch.goes_on)
            {
                self.resign().into_iter().for_each(|it| _ = it.send(Ok(reading.clone())));
                return reading;
            }
        }
    }

    pub(super) fn resign(&mut self) -> Vec<oneshot::Sender<Shared>> {
        let followers = self.0.take().and_then(|(calls, id)| calls.0.remove(&id));
        followers.map(|(_, followers)| followers).unwrap_or_default()
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        if self.0.is_some() {
            self.resign();
        }
    }
}
