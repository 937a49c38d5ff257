//! Sending a command or a script, on the application's connection or on the store's own.

use std::{error::Error, sync::Arc, time::Duration};

use futures_util::future::join_all;
use redis::{
    Arg, Cmd, ErrorKind, FromRedisValue, RedisError, RedisFuture, RedisResult, Value,
    aio::ConnectionLike,
};
use tokio::time::{Instant, timeout};

use super::{
    cluster::Cluster,
    node::Node,
    options::{Connector, Server},
    scripts::Script,
};
use crate::{BoxError, store::StoreError};

/// What a server answers to a call that it has not begun, or at a script's first write.
const REFUSALS: [&str; 7] =
    ["BUSY", "CLUSTERDOWN", "LOADING", "MASTERDOWN", "MISCONF", "NOREPLICAS", "READONLY"];

/// The kind of a call, which decides what it may queue behind.
#[derive(Clone, Copy)]
pub(super) enum Lane {
    /// A write that settles or removes a record.
    Settle,
    /// Any other write for work that has begun, such as a renewal or a step's intent. Its script
    /// returns nil if it wrote.
    Progress,
    /// A new claim, which must be sent by this time. Its script returns nil if it wrote.
    Claim(Instant),
    /// Anything else with a small reply.
    Small,
    /// The read of a large value.
    Large,
}

impl Lane {
    pub(super) fn send_by(self) -> Option<Instant> {
        if let Self::Claim(deadline) = self { Some(deadline) } else { None }
    }
}

/// One sending of a command.
#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pub(super) lane: Lane,
    pub(super) command: &'a Cmd,
    /// Whether `ASKING` goes first, as a node demands for a slot that it is importing.
    pub(super) is_asking: bool,
}

impl Call<'_> {
    pub(super) fn longest_argument(self) -> usize {
        let length =
            |argument: Arg<&[u8]>| if let Arg::Simple(bytes) = argument { bytes.len() } else { 0 };
        self.command.args_iter().map(length).max().unwrap_or(0)
    }

    pub(super) fn check_deadline(self) -> Result<(), Failure> {
        match self.lane.send_by() {
            Some(deadline) if deadline <= Instant::now() => Err(Failure::too_late()),
            _ => Ok(()),
        }
    }
}

/// Why one sending of a command failed.
pub(super) enum Failure {
    NotSent(BoxError),
    Sent(RedisError),
}

impl Failure {
    pub(super) fn not_sent(why: impl Into<BoxError>) -> Self {
        Self::NotSent(why.into())
    }

    pub(super) fn too_late() -> Self {
        Self::not_sent("the claim's time ran out before it could be sent to Redis")
    }
}

#[derive(Clone)]
pub(super) enum Connection {
    Borrowed(Arc<dyn Borrowed>),
    Node(Arc<Node>),
    Cluster(Arc<Cluster>),
}

/// The application's connection, whatever its type.
pub(super) trait Borrowed: Send + Sync + 'static {
    fn send<'a>(&'a self, command: &'a Cmd) -> RedisFuture<'a, Value>;
}

impl<C: ConnectionLike + Clone + Send + Sync + 'static> Borrowed for C {
    fn send<'a>(&'a self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        Box::pin(async { self.clone().req_packed_command(command).await?.extract_error() })
    }
}

impl Connection {
    pub(super) async fn open(server: Server, connector: Connector) -> RedisResult<Self> {
        match server {
            Server::Primary(primary) => Node::connect(primary, connector).await.map(Self::Node),
            Server::Cluster(seeds) => Cluster::connect(seeds, connector).await.map(Self::Cluster),
            Server::Borrowed(_) if connector.replicas > 0 || connector.credentials.is_some() => {
                let problem =
                    "`wait_for_replicas` and `credentials` need the store's own connections";
                Err((ErrorKind::InvalidClientConfig, problem).into())
            }
            Server::Borrowed(connection) => Ok(Self::Borrowed(connection)),
        }
    }

    pub(super) fn waits_for_replicas(&self) -> bool {
        match self {
            Self::Borrowed(_) => false,
            Self::Node(node) => node.waits_for_replicas(),
            Self::Cluster(cluster) => cluster.waits_for_replicas(),
        }
    }

    /// The buckets of each primary, as far as the store knows its primaries.
    pub(super) fn buckets_by_primary(&self) -> Vec<Vec<u8>> {
        match self {
            Self::Cluster(cluster) => cluster.buckets_by_primary(),
            _ => vec![(0..=u8::MAX).collect()],
        }
    }

    /// Whether a bucket's shard is known to be down while another answers.
    pub(super) fn is_down_alone(&self, bucket: u8) -> bool {
        matches!(self, Self::Cluster(cluster) if cluster.is_down(bucket) && cluster.has_a_primary())
    }

    /// Each primary's reply to a command without keys, or `None` where that failed.
    pub(super) async fn ask_each_primary(
        &self,
        command: &Cmd,
        limit: Duration,
    ) -> Vec<Option<Value>> {
        let ask = |buckets: Vec<u8>| async move {
            timeout(limit, self.query(buckets[0], command)).await.ok()?.ok()
        };
        join_all(self.buckets_by_primary().into_iter().map(ask)).await
    }

    /// Sends a bucket's primary a command that writes nothing and has a small reply.
    pub(super) async fn query<T: FromRedisValue>(
        &self,
        bucket: u8,
        command: &Cmd,
    ) -> Result<T, StoreError> {
        self.call(bucket, Lane::Small, |_| command.clone()).await
    }

    /// Runs a script on a bucket's keys. `arguments` adds their number, the keys and the rest.
    pub(super) async fn run<T: FromRedisValue>(
        &self,
        bucket: u8,
        lane: Lane,
        script: &Script,
        arguments: impl Fn(&mut Cmd),
    ) -> Result<T, StoreError> {
        let command = |is_unknown| {
            let mut command = Cmd::with_capacity(13, 512);
            arguments(match is_unknown {
                false => command.arg("EVALSHA").arg(&script.hash),
                // Unlike SCRIPT LOAD, this needs only the node that has the keys.
                true => command.arg("EVAL").arg(script.source),
            });
            command
        };
        self.call(bucket, lane, command).await
    }

    /// `command` is told whether the server has said that it lacks the script.
    async fn call<T: FromRedisValue>(
        &self,
        bucket: u8,
        lane: Lane,
        command: impl Fn(bool) -> Cmd,
    ) -> Result<T, StoreError> {
        let (mut lacks_script, mut resent, mut may_have_landed) = (false, false, false);
        let error = loop {
            let call = Call { lane, command: &command(lacks_script), is_asking: false };
            match self.send(bucket, call).await {
                Ok(value) => return T::from_redis_value(value).map_err(StoreError::unavailable),
                Err(Failure::Sent(error)) if has_code(&error, "NOSCRIPT") && !lacks_script => {
                    lacks_script = true;
                }
                // If the first call did land, the second is a mismatch that carries the writer's
                // own version.
                Err(Failure::Sent(error)) if !resent && self.is_worth_resending(&error) => {
                    (resent, may_have_landed) = (true, error.is_connection_dropped());
                }
                Err(Failure::Sent(error)) if may_have_landed => {
                    break StoreError::unavailable(error);
                }
                Err(Failure::NotSent(why)) if may_have_landed => {
                    break StoreError::unavailable(why);
                }
                Err(Failure::Sent(error)) => break self.classify(error),
                Err(Failure::NotSent(why)) => break StoreError::not_sent(why),
            }
        };
        Err(self.confine(error))
    }

    async fn send(&self, bucket: u8, call: Call<'_>) -> Result<Value, Failure> {
        match self {
            Self::Borrowed(connection) => {
                call.check_deadline()?;
                connection.send(call.command).await.map_err(Failure::Sent)
            }
            Self::Node(node) => node.send(call).await,
            Self::Cluster(cluster) => Box::pin(cluster.send(bucket, call)).await,
        }
    }

    /// A connection that closed while idle, or whose server was demoted, shows only when it is used.
    fn is_worth_resending(&self, error: &RedisError) -> bool {
        error.is_connection_dropped() || self.is_owned() && has_code(error, "READONLY")
    }

    fn classify(&self, error: RedisError) -> StoreError {
        // The driver's cluster connection may have sent the command before, and lost the reply.
        let was_sent_once = self.is_owned();
        if has_code(&error, "OOM") {
            StoreError::full(error)
        } else if error.detail() == Some("Protocol error: invalid bulk length") {
            StoreError::refused(error)
        } else if has_code(&error, "WRONGTYPE") {
            StoreError::local(error)
        } else if was_sent_once && REFUSALS.iter().any(|code| has_code(&error, code)) {
            StoreError::not_sent(error)
        } else {
            StoreError::unavailable(error)
        }
    }

    /// A failure is no outage while another shard answers.
    fn confine(&self, error: StoreError) -> StoreError {
        match self {
            Self::Cluster(cluster) if cluster.has_a_primary() => error.into_local(),
            _ => error,
        }
    }

    fn is_owned(&self) -> bool {
        !matches!(self, Self::Borrowed(_))
    }
}

/// Whether a call failed because its key holds something other than a string.
pub(super) fn is_wrong_type(error: &StoreError) -> bool {
    error.source().and_then(|cause| cause.downcast_ref()).is_some_and(|e| has_code(e, "WRONGTYPE"))
}

/// Whether the server's error has this code. Redis 6.2 wraps an error inside a script in an `ERR`,
/// where most codes follow a hyphen.
pub(super) fn has_code(error: &RedisError, code: &str) -> bool {
    let wraps = |detail: &str| {
        detail.starts_with("Error running script")
            && detail.split(' ').any(|word| word.trim_start_matches('-') == code)
    };
    error.code() == Some(code) || error.detail().is_some_and(wraps)
}
