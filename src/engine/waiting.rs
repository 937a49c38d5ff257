//! Lets duplicates wait for an in-flight result, wherever its owner runs.

use std::time::Duration;

use dashmap::{DashMap, Entry};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout_at},
};

use super::{Engine, admission::Operation, operator::State, register::Sight, timing::Backoff};
use crate::{rejection::Rejection, store::RecordId};

const FIRST_POLL: Duration = Duration::from_millis(2);
const SLOWEST_POLL: Duration = Duration::from_millis(50);

/// However many duplicates wait on one key, one task polls the store for them all.
#[derive(Default)]
pub(super) struct Waiters(DashMap<RecordId, watch::Sender<Option<Sight>>>);

impl Engine {
    /// What is under the id once the attempt in flight has ended, or `None` if `until` comes first.
    pub(super) async fn wait_for(
        &self,
        operation: &Operation<'_>,
        until: Instant,
    ) -> Result<Option<Sight>, Rejection> {
        let now = Instant::now();
        if now >= until {
            return Ok(None);
        }
        let _permit = self.permit()?;
        if let Sight::Locked = operation.sight {
            // A transaction that rolls back leaves nothing to read, so only a claim can tell.
            sleep_until(until.min(now + SLOWEST_POLL)).await;
            return Ok(Some(Sight::Unread));
        }
        let mut ended = match self.0.waiters.0.entry(operation.id.clone()) {
            Entry::Occupied(polled) => polled.get().subscribe(),
            Entry::Vacant(vacant) => {
                let (sender, receiver) = watch::channel(None);
                vacant.insert(sender);
                tokio::spawn(self.clone().poll(operation.id.clone()));
                receiver
            }
        };
        let ended = timeout_at(until, ended.wait_for(Option::is_some)).await;
        Ok(ended.ok().and_then(|sight| sight.ok()?.clone()))
    }

    async fn poll(self, id: RecordId) {
        let waiters = &self.0.waiters.0;
        let mut backoff = Backoff::new(FIRST_POLL, SLOWEST_POLL);
        loop {
            backoff.pause().await;
            if waiters.remove_if(&id, |_, sender| sender.is_closed()).is_some() {
                return;
            }
            if let Ok(sight) = self.look(&id).await
                && sight.record().is_none_or(|record| record.state() != State::InFlight)
            {
                if let Some((_, sender)) = waiters.remove(&id) {
                    sender.send_replace(Some(sight));
                }
                return;
            }
        }
    }
}
