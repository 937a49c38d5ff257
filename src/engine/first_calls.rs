//! Lets the requests that arrive together for one key share one call to the store.
//!
//! A store answers a retry with the whole stored response. Without this, a burst of retries would
//! fetch a large one once each.

use std::sync::Arc;

use dashmap::{DashMap, Entry};
use tokio::sync::oneshot;

use super::{record::Phase, records::Reading};
use crate::{rejection::Rejection, store::RecordId};

type Shared = Result<Reading, Rejection>;

/// For each key whose first call is under way, the requests that wait for it.
#[derive(Default)]
pub(super) struct FirstCalls(DashMap<RecordId, Vec<oneshot::Sender<Shared>>>);

pub(super) enum Role {
    Leader(Leader),
    /// The channel closes empty if the leader has found nothing that others can use.
    Follower(oneshot::Receiver<Shared>),
}

/// The request that makes the call. Dropping it sends its followers on to make their own.
pub(super) struct Leader(Option<(Arc<FirstCalls>, RecordId)>);

impl FirstCalls {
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
}

impl Leader {
    pub(super) const NOBODY: Self = Self(None);

    /// Passes on a stored response or a failure. Any other reading may have been out of date before a
    /// follower arrived.
    pub(super) fn share(&mut self, result: &Shared) {
        let is_committed = |reading: &Reading| {
            reading.record().is_some_and(|record| matches!(record.data.phase, Phase::Committed(_)))
        };
        let followers = self.resign();
        if result.as_ref().map_or(true, is_committed) {
            followers.into_iter().for_each(|follower| _ = follower.send(result.clone()));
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
