//! The application's connection, whatever its type.

use std::time::Duration;

use redis::{
    Cmd, ErrorKind, FromRedisValue, RedisError, RedisFuture, RedisResult, ServerErrorKind, Value,
    aio::ConnectionLike,
};

use super::scripts::Script;
use crate::store::StoreError;

const START_UP_CHECK_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) trait Connection: Send + Sync + 'static {
    fn send<'a>(&'a self, command: &'a Cmd) -> RedisFuture<'a, Value>;
}

impl<C: ConnectionLike + Clone + Send + Sync + 'static> Connection for C {
    fn send<'a>(&'a self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        Box::pin(async { self.clone().req_packed_command(command).await?.extract_error() })
    }
}

impl dyn Connection {
    /// Runs a script. `arguments` adds the number of keys, the keys and the other arguments.
    pub(super) async fn run<T: FromRedisValue>(
        &self,
        script: &Script,
        arguments: impl Fn(&mut Cmd),
    ) -> Result<T, StoreError> {
        let (mut name, mut text) = ("EVALSHA", script.hash.as_str());
        let mut resent = false;
        loop {
            let mut command = Cmd::with_capacity(12, 512);
            arguments(command.arg(name).arg(text));
            match self.send(&command).await {
                Ok(value) => return T::from_redis_value(value).map_err(StoreError::unavailable),
                // Unlike SCRIPT LOAD, this needs only the node that has the keys.
                Err(error) if is_unknown_script(&error) && name == "EVALSHA" => {
                    (name, text) = ("EVAL", script.source);
                }
                // A connection that closed while idle shows only now. If the first call did land,
                // the second is a mismatch that carries the writer's own version.
                Err(error) if error.is_connection_dropped() && !resent => resent = true,
                Err(error) if error.code() == Some("OOM") && !resent => {
                    return Err(StoreError::full(error));
                }
                Err(error) => return Err(StoreError::unavailable(error)),
            }
        }
    }

    pub(super) async fn warn_about_eviction(&self) {
        let policies = tokio::time::timeout(START_UP_CHECK_TIMEOUT, self.eviction_policies()).await;
        let policies = policies.map_err(StoreError::unavailable);
        match policies.and_then(|policies| policies.map_err(StoreError::unavailable)) {
            Ok(policies) => {
                if let Some(policy) = policies.iter().find(|policy| *policy != "noeviction") {
                    tracing::warn!(
                        policy,
                        "Redis may evict idempotency records, and their requests would then run \
                         again; set maxmemory-policy to noeviction"
                    );
                }
            }
            Err(error) => error.warn("could not check that Redis's maxmemory-policy is noeviction"),
        }
    }

    /// Each node's policy. It is read from INFO, because hosted servers often disable CONFIG.
    async fn eviction_policies(&self) -> RedisResult<Vec<String>> {
        let nodes = match self.send(redis::cmd("INFO").arg("memory")).await? {
            Value::Map(nodes) => nodes.into_iter().map(|(_, info)| info).collect(),
            info => vec![info],
        };
        let policy = |info| {
            let policy = redis::InfoDict::from_redis_value(info)?.get("maxmemory_policy");
            Ok(policy.unwrap_or_else(|| "not reported".to_owned()))
        };
        nodes.into_iter().map(policy).collect()
    }
}

fn is_unknown_script(error: &RedisError) -> bool {
    error.kind() == ErrorKind::Server(ServerErrorKind::NoScript)
}
