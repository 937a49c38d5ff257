//! One set of connections to the primary, with one for each kind of work.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use futures_util::future::try_join_all;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ErrorKind, FromRedisValue, Pipeline,
    RedisError, RedisResult, Value, aio::MultiplexedConnection,
};
use tokio::{
    sync::{Mutex, Semaphore},
    time::{Instant, timeout_at},
};

use super::failure::Failure;

/// How many claims may await their reply. The rest wait here, where they can still be given up.
const CLAIMS_AT_ONCE: usize = 512;

/// How many large values the server may hold in its output buffer for this process.
const LARGE_READS_AT_ONCE: usize = 2;

/// After this a large read is given up, so that a silent connection is closed at last.
const LARGE_READ_TIMEOUT: Duration = Duration::from_secs(120);

/// How long one `WAIT` may block its connection, which must not be taken for a silent one.
const REPLICA_WAIT_MILLIS: u64 = 1000;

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

/// The connections are opened and replaced together, so that no outcome goes to another server than
/// a later claim. They close when the last call on them ends.
pub(super) struct Link {
    pub(super) address: ConnectionAddr,
    begun: Wire,
    /// For claims too.
    small: Wire,
    large: MultiplexedConnection,
    claims: Semaphore,
    large_reads: Arc<Semaphore>,
}

/// A connection that writes.
struct Wire {
    connection: MultiplexedConnection,
    /// How many writes have had to wait for replicas.
    written: AtomicU64,
    /// How many of those the last `WAIT` covered, and how many replicas had them.
    replicated: Mutex<(u64, usize)>,
}

impl Link {
    pub(super) async fn open(client: Client) -> RedisResult<Self> {
        // Each caller has a time limit of its own.
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let connect = || client.get_multiplexed_async_connection_with_config(&config);
        let (begun, small, large) = tokio::try_join!(connect(), connect(), connect())?;
        let link = Self {
            address: client.get_connection_info().addr().clone(),
            begun: Wire::new(begun),
            small: Wire::new(small),
            large,
            claims: Semaphore::new(CLAIMS_AT_ONCE),
            large_reads: Arc::new(Semaphore::new(LARGE_READS_AT_ONCE)),
        };
        link.probe().await?;
        Ok(link)
    }

    /// Checks that every connection answers, and leads to a primary that is not part of a cluster.
    pub(super) async fn probe(&self) -> RedisResult<()> {
        let connections = [&self.begun.connection, &self.small.connection, &self.large];
        try_join_all(connections.map(probe)).await.map(drop)
    }

    /// Sends a command. If it writes an unsettled record, `replicas` must have that too.
    pub(super) async fn send(
        &self,
        lane: Lane,
        command: &Cmd,
        replicas: usize,
    ) -> Result<Value, Failure> {
        match lane {
            Lane::Settle => send(&self.begun.connection, command).await,
            Lane::Progress => self.begun.write(command, replicas).await,
            Lane::Small => send(&self.small.connection, command).await,
            Lane::Large => self.read_large(command).await,
            Lane::Claim(deadline) => {
                let _turn = match self.claims.try_acquire() {
                    Ok(turn) => turn,
                    Err(_) => match timeout_at(deadline, self.claims.acquire()).await {
                        Ok(Ok(turn)) if Instant::now() < deadline => turn,
                        _ => return Err(Failure::too_late()),
                    },
                };
                self.small.write(command, replicas).await
            }
        }
        .map_err(Failure::Sent)
    }

    /// Sends commands that write nothing and have small replies.
    pub(super) async fn query<T: FromRedisValue>(&self, reads: &Pipeline) -> RedisResult<T> {
        reads.query_async(&mut self.small.connection.clone()).await
    }

    /// A task keeps the turn until the value has arrived, because the server sends it even to a
    /// caller that has gone.
    async fn read_large(&self, command: &Cmd) -> RedisResult<Value> {
        let turn = self.large_reads.clone().acquire_owned().await;
        let (connection, command) = (self.large.clone(), command.clone());
        let read = tokio::spawn(async move {
            let _turn = turn;
            tokio::time::timeout(LARGE_READ_TIMEOUT, send(&connection, &command)).await
        });
        read.await.map_err(std::io::Error::from)?.map_err(std::io::Error::from)?
    }
}

impl Wire {
    fn new(connection: MultiplexedConnection) -> Self {
        Self { connection, written: AtomicU64::new(0), replicated: Mutex::default() }
    }

    async fn write(&self, command: &Cmd, replicas: usize) -> RedisResult<Value> {
        let reply = send(&self.connection, command).await?;
        if replicas > 0 && reply == Value::Nil {
            self.replicate(replicas).await?;
        }
        Ok(reply)
    }

    /// Waits until replicas have what was just written. `WAIT` blocks its connection and covers all
    /// that was written on it, so the writes that wait together share one.
    async fn replicate(&self, replicas: usize) -> RedisResult<()> {
        let write = self.written.fetch_add(1, Ordering::SeqCst) + 1;
        let mut replicated = self.replicated.lock().await;
        if replicated.0 < write {
            let covered = self.written.load(Ordering::SeqCst);
            let mut wait = redis::cmd("WAIT");
            let reply = send(&self.connection, wait.arg(replicas).arg(REPLICA_WAIT_MILLIS)).await;
            *replicated = (covered, usize::from_redis_value(reply.map_err(after_a_write)?)?);
        }
        match replicated.1 {
            have if have >= replicas => Ok(()),
            have => Err(after_a_write(format!("{have} of {replicas} replicas answered in time"))),
        }
    }
}

/// An error that nobody can take for a refusal of the write, which the primary has.
fn after_a_write(cause: impl ToString) -> RedisError {
    (ErrorKind::Client, "the write has not reached the replicas", cause.to_string()).into()
}

async fn send(connection: &MultiplexedConnection, command: &Cmd) -> RedisResult<Value> {
    connection.clone().send_packed_command(command).await?.extract_error()
}

/// `HELLO` is the one command that names the role and that no ACL can forbid.
async fn probe(connection: &MultiplexedConnection) -> RedisResult<()> {
    let reply = connection.clone().send_packed_command(&redis::cmd("HELLO")).await?;
    if let Value::ServerError(error) = reply {
        // A proxy may not know the command, and has answered all the same.
        return if error.code() == "NOAUTH" { Err(error.into()) } else { Ok(()) };
    }
    let facts = HashMap::<String, Value>::from_redis_value(reply)?;
    let fact = |name| facts.get(name).and_then(|value| String::from_redis_value_ref(value).ok());
    let problem = match (fact("mode").as_deref(), fact("role").as_deref()) {
        (Some("cluster"), _) => "the server is part of a cluster, which needs `RedisStore::new`",
        (Some("sentinel"), _) => "the server is a Sentinel, which needs `RedisOptions::sentinel`",
        (_, Some("replica")) => "the server is a read-only replica",
        _ => return Ok(()),
    };
    Err((ErrorKind::InvalidClientConfig, problem).into())
}
