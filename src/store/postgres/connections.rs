//! The store's own connections, which the application cannot exhaust.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::time::{Instant, sleep, timeout};

use super::{Connection, Driver};
use crate::BoxError;

/// A connection that has rested for longer is tested before a call is risked on it.
const TRUSTED_REST: Duration = Duration::from_millis(100);
const TEST_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_REST: Duration = Duration::from_secs(60);

/// The least time that the database gets to answer, even if nobody waits for the answer any more.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);

/// Runs `work` for at least `patience`, and after that for as long as it is awaited.
///
/// So the callers' own time limit says when a connection counts as silent, and yet callers that give
/// up quickly cost no connection.
pub(super) async fn while_awaited<T>(
    patience: Duration,
    is_awaited: impl Fn() -> bool,
    work: impl Future<Output = T>,
) -> Option<T> {
    let abandoned = async {
        sleep(patience).await;
        while is_awaited() {
            sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::select! {
        biased;
        output = work => Some(output),
        () = abandoned => None,
    }
}

pub(super) struct Connections {
    driver: Arc<dyn Driver>,
    idle: Mutex<Idle>,
}

#[derive(Default)]
struct Idle {
    /// The last one is the most recently used.
    connections: Vec<Own>,
    /// When a connection last went bad. Those that are older probably lead to the same place.
    last_fault: Option<Instant>,
}

pub(super) struct Own {
    pub(super) connection: Box<dyn Connection>,
    opened_at: Instant,
    used_at: Instant,
}

impl Connections {
    pub(super) fn new(driver: Arc<dyn Driver>) -> Self {
        Self { driver, idle: Mutex::default() }
    }

    fn idle(&self) -> MutexGuard<'_, Idle> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) async fn take(&self, is_awaited: impl Fn() -> bool) -> Result<Own, BoxError> {
        self.close_stale();
        if self.driver.is_closed() {
            return Err("the pool is closed".into());
        }
        let rested = self.idle().connections.pop();
        if let Some(mut own) = rested {
            if own.used_at.elapsed() < TRUSTED_REST {
                return Ok(own);
            }
            match timeout(TEST_TIMEOUT, own.connection.run("SELECT")).await {
                Ok(Ok(())) => return Ok(own),
                _ => self.condemn(own),
            }
        }
        let connecting = while_awaited(PATIENCE, is_awaited, self.driver.connect());
        let connected = connecting.await.ok_or("the database accepted no connection in time")?;
        let connection = connected.map_err(|error| error.cause)?;
        Ok(Own { connection, opened_at: Instant::now(), used_at: Instant::now() })
    }

    pub(super) fn put_back(&self, own: Own) {
        self.idle().connections.push(Own { used_at: Instant::now(), ..own });
    }

    /// Closes a connection that is broken, silent or read-only, and the others of its time.
    pub(super) fn condemn(&self, own: Own) {
        let mut idle = self.idle();
        if idle.last_fault.is_none_or(|fault| fault < own.opened_at) {
            idle.last_fault = Some(Instant::now());
        }
    }

    fn close_stale(&self) {
        let (is_closed, lifetime) = (self.driver.is_closed(), self.driver.max_lifetime());
        let now = Instant::now();
        let Idle { connections, last_fault } = &mut *self.idle();
        connections.retain(|own| {
            !is_closed
                && now - own.used_at < MAX_REST
                && lifetime.is_none_or(|lifetime| now - own.opened_at < lifetime)
                && last_fault.is_none_or(|fault| fault <= own.opened_at)
        });
    }
}
