//! Running a script, on the application's connection or on the store's own.

use std::{error::Error, sync::Arc};

use redis::{Cmd, FromRedisValue, RedisError, RedisFuture, Value, aio::ConnectionLike};
use tokio::time::Instant;

use super::{
    failure::{Failure, says},
    keeper::Keeper,
    link::Lane,
    scripts::Script,
};
use crate::store::StoreError;

/// What a server answers to a call that it has not begun, or at a script's first write.
const REFUSALS: [&str; 6] = ["BUSY", "LOADING", "MASTERDOWN", "MISCONF", "NOREPLICAS", "READONLY"];

#[derive(Clone)]
pub(super) enum Connection {
    Lent(Arc<dyn Lent>),
    Own(Arc<Keeper>),
}

/// The application's connection, whatever its type.
pub(super) trait Lent: Send + Sync + 'static {
    fn send<'a>(&'a self, command: &'a Cmd) -> RedisFuture<'a, Value>;
}

impl<C: ConnectionLike + Clone + Send + Sync + 'static> Lent for C {
    fn send<'a>(&'a self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        Box::pin(async { self.clone().req_packed_command(command).await?.extract_error() })
    }
}

impl Connection {
    pub(super) async fn send(&self, lane: Lane, command: &Cmd) -> Result<Value, Failure> {
        if lane.send_by().is_some_and(|deadline| deadline <= Instant::now()) {
            return Err(Failure::too_late());
        }
        match self {
            Self::Lent(connection) => connection.send(command).await.map_err(Failure::Sent),
            Self::Own(keeper) => keeper.send(lane, command).await,
        }
    }

    pub(super) fn waits_for_replicas(&self) -> bool {
        matches!(self, Self::Own(keeper) if keeper.waits_for_replicas())
    }

    /// Runs a script. `arguments` adds the number of keys, the keys and the other arguments.
    pub(super) async fn run<T: FromRedisValue>(
        &self,
        lane: Lane,
        script: &Script,
        arguments: impl Fn(&mut Cmd),
    ) -> Result<T, StoreError> {
        let (mut name, mut text) = ("EVALSHA", script.hash.as_str());
        let (mut resent, mut may_have_landed) = (false, false);
        loop {
            let mut command = Cmd::with_capacity(12, 512);
            arguments(command.arg(name).arg(text));
            let error = match self.send(lane, &command).await {
                Ok(value) => return T::from_redis_value(value).map_err(StoreError::unavailable),
                Err(Failure::NotSent(why)) if may_have_landed => {
                    return Err(StoreError::unavailable(why));
                }
                Err(Failure::NotSent(why)) => return Err(StoreError::not_sent(why)),
                Err(Failure::Sent(error)) => error,
            };
            if says(&error, "NOSCRIPT") && name == "EVALSHA" {
                // Unlike SCRIPT LOAD, this needs only the node that has the keys.
                (name, text) = ("EVAL", script.source);
            } else if !resent && self.is_worth_resending(&error) {
                // If the first call did land, the second is a mismatch that carries the writer's
                // own version.
                (resent, may_have_landed) = (true, error.is_connection_dropped());
            } else if may_have_landed {
                return Err(StoreError::unavailable(error));
            } else {
                return Err(self.judge(error));
            }
        }
    }

    /// A connection that closed while idle, or whose server was demoted, shows only when it is used.
    fn is_worth_resending(&self, error: &RedisError) -> bool {
        error.is_connection_dropped() || matches!(self, Self::Own(_)) && says(error, "READONLY")
    }

    fn judge(&self, error: RedisError) -> StoreError {
        // A cluster's connection may have sent the command before, and lost the reply.
        let was_sent_once = matches!(self, Self::Own(_));
        if says(&error, "OOM") {
            StoreError::full(error)
        } else if was_sent_once && REFUSALS.iter().any(|code| says(&error, code)) {
            StoreError::not_sent(error)
        } else {
            StoreError::unavailable(error)
        }
    }
}

/// Whether a call failed because its key holds something other than a string.
pub(super) fn is_wrong_type(error: &StoreError) -> bool {
    error.source().and_then(|cause| cause.downcast_ref()).is_some_and(|e| says(e, "WRONGTYPE"))
}
