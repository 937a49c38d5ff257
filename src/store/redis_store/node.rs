//! The store's own connections to one primary, which are kept open and answering.

use std::{
    collections::HashMap,
    io,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use futures_util::future::try_join_all;
use redis::{
    Client, ConnectionAddr, ErrorKind, FromRedisValue, Pipeline, RedisError, RedisResult, Value,
    aio::MultiplexedConnection, sentinel::SentinelClient,
};
use tokio::{
    sync::{Mutex, Semaphore, watch},
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{
    connection::{Call, Failure, Lane, has_code},
    options::{Connector, connect},
    scripts::LARGE,
};
use crate::{
    store::reclaimer::Reclaimer,
    timing::{Backoff, jittered},
};

pub(super) const FIRST_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const HEALTH_CHECK_INTERVAL: Duration = Duration::from_millis(500);
const SENTINEL_INTERVAL: Duration = Duration::from_secs(1);

/// How long a call waits for a shard to connect. Calls that pile up for one would crowd out the others'.
const SHARD_PATIENCE: Duration = Duration::from_millis(500);

/// A link that leaves a health check unanswered for this long gets no more calls. Those that it has may
/// still finish, so a slow transfer is not cut off.
const SILENCE: Duration = Duration::from_secs(2);

/// How many claims may await their reply. The rest wait here, where they can still be given up.
const CLAIMS_AT_ONCE: usize = 512;

/// How many bytes of large records may be on their way at once. Small outcomes and renewals queue
/// behind no more than this.
const LARGE_WRITE_BYTES: usize = 8 << 20;

/// How many large values the server may hold in its output buffer for this process.
const LARGE_READS_AT_ONCE: usize = 2;

/// After this a large read is given up, so that a silent connection is closed at last.
const LARGE_READ_TIMEOUT: Duration = Duration::from_secs(120);

/// How long one `WAIT` may block its connection, which must not be taken for a silent one.
const REPLICA_WAIT_MILLIS: u64 = 1000;

/// How a primary is found.
pub(super) enum Primary {
    At(Client),
    NamedBy(Box<Mutex<SentinelClient>>),
    InCluster(Client),
}

impl Primary {
    /// A client for the server that is the primary now.
    async fn client(&self) -> RedisResult<Client> {
        match self {
            Self::At(client) | Self::InCluster(client) => Ok(client.clone()),
            Self::NamedBy(sentinel) => sentinel.lock().await.async_get_client().await,
        }
    }

    fn is_in_cluster(&self) -> bool {
        matches!(self, Self::InCluster(_))
    }
}

/// The link to use, or why there is none.
type State = RedisResult<Arc<Link>>;

pub(super) struct Node {
    primary: Arc<Primary>,
    connector: Connector,
    state: watch::Sender<State>,
    task: Reclaimer,
}

impl Node {
    pub(super) async fn connect(primary: Primary, connector: Connector) -> RedisResult<Arc<Self>> {
        let link = within(FIRST_CONNECT_TIMEOUT, Link::open(&primary, &connector)).await?;
        Ok(Self::new(primary, connector, Ok(link)))
    }

    /// A node that connects in the background.
    pub(super) fn connecting(primary: Primary, connector: Connector) -> Arc<Self> {
        Self::new(primary, connector, Err((ErrorKind::Client, "not yet connected").into()))
    }

    fn new(primary: Primary, connector: Connector, state: State) -> Arc<Self> {
        let (primary, state) = (Arc::new(primary), watch::Sender::new(state));
        let node = Arc::new(Self { primary, connector, state, task: Reclaimer::default() });
        node.keep();
        node
    }

    pub(super) fn waits_for_replicas(&self) -> bool {
        self.connector.replicas > 0
    }

    pub(super) fn link(&self) -> Option<Arc<Link>> {
        self.state.borrow().as_ref().ok().cloned()
    }

    pub(super) async fn send(self: &Arc<Self>, call: Call<'_>) -> Result<Value, Failure> {
        call.check_deadline()?;
        let link = match self.link() {
            Some(link) => link,
            None => {
                let patience =
                    self.primary.is_in_cluster().then(|| Instant::now() + SHARD_PATIENCE);
                let deadline = call.lane.send_by().into_iter().chain(patience).min();
                Box::pin(self.next_link(deadline)).await.map_err(Failure::not_sent)?
            }
        };
        let reply = link.send(call, self.connector.replicas).await;
        if let Err(Failure::Sent(error)) = &reply
            && (error.is_unrecoverable_error() || has_code(error, "READONLY"))
        {
            self.retire(&link, error.clone());
        }
        reply
    }

    /// Waits for the next attempt to connect, unless there is a link.
    pub(super) async fn next_link(self: &Arc<Self>, deadline: Option<Instant>) -> State {
        self.keep();
        let mut state = self.state.subscribe();
        if state.borrow_and_update().is_err() {
            match deadline {
                Some(deadline) => _ = timeout_at(deadline, state.changed()).await,
                None => _ = state.changed().await,
            }
        }
        state.borrow().clone()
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
            let (primary, connector) = (self.primary.clone(), self.connector.clone());
            keep(Arc::downgrade(self), primary, connector, self.state.subscribe())
        });
    }
}

/// Watches the link, and opens another when it is retired, until the node is dropped.
async fn keep(
    node: Weak<Node>,
    primary: Arc<Primary>,
    connector: Connector,
    mut state: watch::Receiver<State>,
) {
    // Calls wait for the next attempt, so the pauses stay short.
    let shortest = Backoff::new(Duration::from_millis(50), Duration::from_millis(300));
    let mut backoff = shortest;
    loop {
        let current = state.borrow_and_update().clone();
        if let Ok(link) = current {
            backoff = shortest;
            let error = tokio::select! {
                error = until_unhealthy(&link) => Some(error),
                error = until_moved(&link, &primary) => Some(error),
                _ = state.changed() => None,
            };
            let Some(node) = node.upgrade() else { return };
            if let Some(error) = error {
                node.retire(&link, error);
            }
        } else {
            let next = within(CONNECT_TIMEOUT, Link::open(&primary, &connector)).await;
            if let Ok(link) = &next {
                tracing::info!(address = %link.address, "connected to Redis");
            }
            let has_failed = next.is_err();
            match node.upgrade() {
                Some(node) => _ = node.state.send_replace(next),
                None => return,
            }
            if has_failed {
                sleep(jittered(backoff.next())).await;
            }
        }
    }
}

async fn until_unhealthy(link: &Link) -> RedisError {
    loop {
        sleep(HEALTH_CHECK_INTERVAL).await;
        if let Err(error) = within(SILENCE, link.check_health()).await {
            return error;
        }
    }
}

/// A Sentinel that does not answer is no reason to leave a primary that does.
async fn until_moved(link: &Link, primary: &Primary) -> RedisError {
    loop {
        sleep(SENTINEL_INTERVAL).await;
        if let Ok(client) = within(CONNECT_TIMEOUT, primary.client()).await
            && *client.get_connection_info().addr() != link.address
        {
            return (ErrorKind::Client, "Sentinel has named another primary").into();
        }
    }
}

pub(super) async fn within<T>(
    limit: Duration,
    call: impl Future<Output = RedisResult<T>>,
) -> RedisResult<T> {
    timeout(limit, call).await.unwrap_or_else(|_| Err(silence(limit)))
}

pub(super) fn silence(limit: Duration) -> RedisError {
    io::Error::new(io::ErrorKind::TimedOut, format!("Redis did not answer within {limit:?}")).into()
}

/// The connections are opened and replaced together, so that no outcome goes to another server than
/// a later claim. They close when the last call on them ends.
pub(super) struct Link {
    address: ConnectionAddr,
    is_in_cluster: bool,
    begun: WriteConnection,
    /// For claims too.
    small: WriteConnection,
    large: MultiplexedConnection,
    claims: Semaphore,
    large_writes: Semaphore,
    large_reads: Arc<Semaphore>,
}

/// A connection that writes.
struct WriteConnection {
    connection: MultiplexedConnection,
    /// How many writes have had to wait for replicas.
    written: AtomicU64,
    /// How many of those the last `WAIT` covered, and how many replicas had them.
    replicated: Mutex<(u64, usize)>,
}

impl Link {
    async fn open(primary: &Primary, connector: &Connector) -> State {
        let client = connector.log_in(primary.client().await?).await?;
        let (begun, small, large) =
            tokio::try_join!(connect(&client), connect(&client), connect(&client))?;
        let link = Self {
            address: client.get_connection_info().addr().clone(),
            is_in_cluster: primary.is_in_cluster(),
            begun: WriteConnection::new(begun),
            small: WriteConnection::new(small),
            large,
            claims: Semaphore::new(CLAIMS_AT_ONCE),
            large_writes: Semaphore::new(LARGE_WRITE_BYTES),
            large_reads: Arc::new(Semaphore::new(LARGE_READS_AT_ONCE)),
        };
        link.check_health().await?;
        Ok(Arc::new(link))
    }

    /// Checks that every connection answers, and leads to a primary of the expected kind.
    async fn check_health(&self) -> RedisResult<()> {
        let connections = [&self.begun.connection, &self.small.connection, &self.large];
        let checks = connections.map(|connection| check_health(connection, self.is_in_cluster));
        try_join_all(checks).await.map(drop)
    }

    /// Sends a command. If it writes an unsettled record, `replicas` must have that too.
    async fn send(&self, call: Call<'_>, replicas: usize) -> Result<Value, Failure> {
        let _room = match (call.lane, call.longest_argument()) {
            (Lane::Settle | Lane::Progress, bytes) if bytes > LARGE => {
                self.large_writes.acquire_many(bytes.min(LARGE_WRITE_BYTES) as u32).await.ok()
            }
            _ => None,
        };
        match call.lane {
            Lane::Settle => send(&self.begun.connection, call).await,
            Lane::Progress => self.begun.write(call, replicas).await,
            Lane::Small => send(&self.small.connection, call).await,
            Lane::Large => self.read_large(call).await,
            Lane::Claim(deadline) => {
                let _turn = match self.claims.try_acquire() {
                    Ok(turn) => turn,
                    Err(_) => match timeout_at(deadline, self.claims.acquire()).await {
                        Ok(Ok(turn)) if Instant::now() < deadline => turn,
                        _ => return Err(Failure::too_late()),
                    },
                };
                self.small.write(call, replicas).await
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
    async fn read_large(&self, call: Call<'_>) -> RedisResult<Value> {
        let turn = self.large_reads.clone().acquire_owned().await;
        let (connection, command) = (self.large.clone(), call.command.clone());
        let Call { lane, is_asking, .. } = call;
        let read = tokio::spawn(async move {
            let _turn = turn;
            let call = Call { lane, command: &command, is_asking };
            within(LARGE_READ_TIMEOUT, send(&connection, call)).await
        });
        read.await.map_err(io::Error::from)?
    }
}

impl WriteConnection {
    fn new(connection: MultiplexedConnection) -> Self {
        Self { connection, written: AtomicU64::new(0), replicated: Mutex::default() }
    }

    async fn write(&self, call: Call<'_>, replicas: usize) -> RedisResult<Value> {
        let reply = send(&self.connection, call).await?;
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
            let (mut connection, mut wait) = (self.connection.clone(), redis::cmd("WAIT"));
            let reply = wait.arg(replicas).arg(REPLICA_WAIT_MILLIS).query_async(&mut connection);
            *replicated = (covered, reply.await.map_err(after_a_write)?);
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

async fn send(connection: &MultiplexedConnection, call: Call<'_>) -> RedisResult<Value> {
    let mut connection = connection.clone();
    if !call.is_asking {
        return connection.send_packed_command(call.command).await?.extract_error();
    }
    let mut both = Pipeline::with_capacity(2);
    both.cmd("ASKING").add_command(call.command.clone());
    let mut replies = Box::pin(connection.send_packed_commands(&both, 0, 2)).await?;
    replies.pop().ok_or((ErrorKind::Client, "the pipeline has no reply"))?.extract_error()
}

/// `HELLO` is the one command that names the role and that no ACL can forbid.
async fn check_health(connection: &MultiplexedConnection, is_in_cluster: bool) -> RedisResult<()> {
    let reply = connection.clone().send_packed_command(&redis::cmd("HELLO")).await?;
    if let Value::ServerError(error) = reply {
        // A proxy may not know the command, and has answered all the same.
        return if error.code() == "NOAUTH" { Err(error.into()) } else { Ok(()) };
    }
    let facts = HashMap::<String, Value>::from_redis_value(reply)?;
    let fact = |name| facts.get(name).and_then(|value| String::from_redis_value_ref(value).ok());
    let problem = match (fact("mode").as_deref(), fact("role").as_deref()) {
        (Some("cluster"), _) if !is_in_cluster => {
            "the server is part of a cluster, which needs `RedisStore::connect_cluster`"
        }
        (Some("sentinel"), _) => "the server is a Sentinel, which needs `RedisOptions::sentinel`",
        (_, Some("replica")) => "the server is a read-only replica",
        _ => return Ok(()),
    };
    Err((ErrorKind::InvalidClientConfig, problem).into())
}
