//! Keeps the store's own connections open, answering, and on the primary.

use std::{
    io,
    sync::{Arc, Weak},
    time::Duration,
};

use redis::{Cmd, ErrorKind, RedisError, RedisResult, Value};
use tokio::{
    sync::watch,
    time::{sleep, timeout, timeout_at},
};

use super::{
    RedisOptions,
    failure::{Failure, says},
    link::{Lane, Link},
};
use crate::store::reclaimer::Reclaimer;

const FIRST_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const CONNECT_PAUSE: Duration = Duration::from_millis(200);
const PROBE_INTERVAL: Duration = Duration::from_millis(500);
const SENTINEL_INTERVAL: Duration = Duration::from_secs(1);

/// A link that leaves a probe unanswered for this long gets no more calls. Those that it has may
/// still finish, so a slow transfer is not cut off.
const SILENCE: Duration = Duration::from_secs(2);

/// The link to use, or why there is none.
type State = RedisResult<Arc<Link>>;

pub(super) struct Keeper {
    options: Arc<RedisOptions>,
    state: watch::Sender<State>,
    task: Reclaimer,
}

impl Keeper {
    pub(super) async fn connect(options: RedisOptions) -> RedisResult<Arc<Self>> {
        let state = watch::Sender::new(Ok(open(&options, FIRST_CONNECT_TIMEOUT).await?));
        let keeper = Arc::new(Self { options: options.into(), state, task: Reclaimer::default() });
        keeper.keep();
        Ok(keeper)
    }

    pub(super) fn waits_for_replicas(&self) -> bool {
        self.options.replicas > 0
    }

    pub(super) fn link(&self) -> Option<Arc<Link>> {
        self.state.borrow().as_ref().ok().cloned()
    }

    pub(super) async fn send(
        self: &Arc<Self>,
        lane: Lane,
        command: &Cmd,
    ) -> Result<Value, Failure> {
        let link = match self.link() {
            Some(link) => link,
            None => Box::pin(self.next_link(lane)).await?,
        };
        let reply = link.send(lane, command, self.options.replicas).await;
        if let Err(Failure::Sent(error)) = &reply
            && (error.is_unrecoverable_error() || says(error, "READONLY"))
        {
            self.retire(&link, error.clone());
        }
        reply
    }

    /// Waits for the next attempt to connect.
    async fn next_link(self: &Arc<Self>, lane: Lane) -> Result<Arc<Link>, Failure> {
        self.keep();
        let mut state = self.state.subscribe();
        if state.borrow_and_update().is_err() {
            match lane.send_by() {
                Some(deadline) => _ = timeout_at(deadline, state.changed()).await,
                None => _ = state.changed().await,
            }
        }
        state.borrow().clone().map_err(|error| Failure::NotSent(error.into()))
    }

    /// Has `link` replaced, unless that has happened.
    fn retire(&self, link: &Arc<Link>, error: RedisError) {
        let was_current = self.state.send_if_modified(|state| {
            let is_current = state.as_ref().is_ok_and(|current| Arc::ptr_eq(current, link));
            if is_current {
                *state = Err(error.clone());
            }
            is_current
        });
        if was_current {
            tracing::warn!(address = %link.address, %error, "replacing the connections to Redis");
        }
    }

    fn keep(self: &Arc<Self>) {
        self.task.keep_running(|| {
            let (options, state) = (self.options.clone(), self.state.subscribe());
            keep(Arc::downgrade(self), options, state)
        });
    }
}

/// Watches the link, and opens another when it is retired, until the keeper is dropped.
async fn keep(keeper: Weak<Keeper>, options: Arc<RedisOptions>, mut state: watch::Receiver<State>) {
    loop {
        let current = state.borrow_and_update().clone();
        if let Ok(link) = current {
            let error = tokio::select! {
                error = until_unfit(&link) => Some(error),
                error = until_moved(&link, &options) => Some(error),
                _ = state.changed() => None,
            };
            let Some(keeper) = keeper.upgrade() else { return };
            if let Some(error) = error {
                keeper.retire(&link, error);
            }
        } else {
            let next = open(&options, CONNECT_TIMEOUT).await;
            if let Ok(link) = &next {
                tracing::info!(address = %link.address, "connected to Redis again");
            }
            let has_failed = next.is_err();
            match keeper.upgrade() {
                Some(keeper) => _ = keeper.state.send_replace(next),
                None => return,
            }
            if has_failed {
                sleep(CONNECT_PAUSE).await;
            }
        }
    }
}

async fn open(options: &RedisOptions, limit: Duration) -> State {
    within(limit, async { Link::open(options.primary().await?).await }).await.map(Arc::new)
}

async fn until_unfit(link: &Link) -> RedisError {
    loop {
        sleep(PROBE_INTERVAL).await;
        if let Err(error) = within(SILENCE, link.probe()).await {
            return error;
        }
    }
}

/// A Sentinel that does not answer is no reason to leave a primary that does.
async fn until_moved(link: &Link, options: &RedisOptions) -> RedisError {
    loop {
        sleep(SENTINEL_INTERVAL).await;
        if let Ok(primary) = within(CONNECT_TIMEOUT, options.primary()).await
            && *primary.get_connection_info().addr() != link.address
        {
            return (ErrorKind::Client, "Sentinel has named another primary").into();
        }
    }
}

async fn within<T>(limit: Duration, call: impl Future<Output = RedisResult<T>>) -> RedisResult<T> {
    timeout(limit, call).await.unwrap_or_else(|_| {
        let message = format!("Redis did not answer within {limit:?}");
        Err(io::Error::new(io::ErrorKind::TimedOut, message).into())
    })
}
