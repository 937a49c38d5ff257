//! Where the store's connections lead, and what the application accepts of the server.

use std::{fmt, io, sync::Arc};

use futures_util::future::BoxFuture;
use redis::{
    AsyncConnectionConfig, Client, RedisResult,
    aio::{ConnectionLike, MultiplexedConnection},
    sentinel::SentinelClient,
};
use tokio::sync::Mutex;

use super::{connection::Borrowed, node::Primary, settings::Accepted};
use crate::BoxError;

/// Which server [`RedisStore::connect_with`](super::RedisStore::connect_with) uses, and how.
///
/// ```no_run
/// use tower_idempotency::{
///     RedisStore,
///     store::{RedisOptions, redis::sentinel::{SentinelClient, SentinelServerType}},
/// };
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let sentinels = vec!["redis://one:26379", "redis://two:26379", "redis://three:26379"];
/// let client =
///     SentinelClient::build(sentinels, String::from("shop"), None, SentinelServerType::Master)?;
/// let store = RedisStore::connect_with(RedisOptions::sentinel(client).wait_for_replicas(1)).await?;
/// # Ok(()) }
/// ```
#[must_use]
pub struct RedisOptions {
    pub(super) server: Server,
    pub(super) connector: Connector,
    pub(super) accepted: Accepted,
}

pub(super) enum Server {
    Primary(Primary),
    Cluster(Vec<Client>),
    Borrowed(Arc<dyn Borrowed>),
}

/// What holds for every connection that the store opens itself.
#[derive(Clone, Default)]
pub(super) struct Connector {
    pub(super) replicas: usize,
    pub(super) credentials: Option<Arc<Credentials>>,
}

type Credentials = dyn Fn() -> BoxFuture<'static, Result<(String, String), BoxError>> + Send + Sync;

impl RedisOptions {
    /// The primary at the client's address. Its name is looked up for each new connection.
    pub fn new(client: Client) -> Self {
        Self::of(Server::Primary(Primary::At(client)))
    }

    /// The primary that Sentinel names. It is asked every second, so a failover is followed even
    /// while the old primary still answers.
    pub fn sentinel(client: SentinelClient) -> Self {
        Self::of(Server::Primary(Primary::NamedBy(Box::new(Mutex::new(client)))))
    }

    /// The cluster that these nodes belong to. Every node is reached with the first one's login and
    /// TLS settings.
    ///
    /// While a shard is down, only its own keys fail, with
    /// [`StoreError::local`](crate::store::StoreError::local) and within 3 s.
    pub fn cluster(nodes: impl IntoIterator<Item = Client>) -> Self {
        Self::of(Server::Cluster(nodes.into_iter().collect()))
    }

    /// The application's connection, as for [`RedisStore::new`](super::RedisStore::new).
    pub fn connection(connection: impl ConnectionLike + Clone + Send + Sync + 'static) -> Self {
        Self::of(Server::Borrowed(Arc::new(connection)))
    }

    fn of(server: Server) -> Self {
        Self { server, connector: Connector::default(), accepted: Accepted::default() }
    }

    /// Runs a handler only once this many replicas have its claim. If they do not have it within a
    /// second, the request is refused. The default is 0. In a cluster, it counts for each shard.
    ///
    /// Renewals, notes and the progress of steps wait in the same way. Outcomes do not.
    ///
    /// A failover keeps every claim only if it promotes a replica that was counted, so count all
    /// that can be promoted.
    pub fn wait_for_replicas(mut self, replicas: usize) -> Self {
        self.connector.replicas = replicas;
        self
    }

    /// Asks for the user name and the password whenever the store connects, so that they can rotate.
    /// The user of a server that has only a password is `default`.
    ///
    /// A [`SentinelClient`] checks the primary with a login of its own, which needs only `+role`.
    ///
    /// ```no_run
    /// # use tower_idempotency::store::{RedisOptions, redis::Client};
    /// # fn example(client: Client) -> RedisOptions {
    /// RedisOptions::new(client).credentials(|| async {
    ///     let password = tokio::fs::read_to_string("/run/secrets/redis").await?;
    ///     Ok((String::from("shop"), password.trim().to_owned()))
    /// })
    /// # }
    /// ```
    pub fn credentials<F>(mut self, supply: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(String, String), BoxError>> + Send + 'static,
    {
        self.connector.credentials = Some(Arc::new(move || Box::pin(supply())));
        self
    }

    /// Connects even if the server's `maxmemory-policy` lets it evict. The request of an evicted
    /// record runs again.
    pub fn accept_eviction(mut self) -> Self {
        self.accepted.eviction = true;
        self
    }

    /// Connects even if the server keeps no append-only file. The requests of the records that a
    /// restart loses run again.
    pub fn accept_loss_on_restart(mut self) -> Self {
        self.accepted.loss_on_restart = true;
        self
    }
}

impl fmt::Debug for RedisOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisOptions")
            .field("replicas", &self.connector.replicas)
            .field("accepted", &self.accepted)
            .finish_non_exhaustive()
    }
}

impl Connector {
    /// The same client, with the credentials that hold now.
    pub(super) async fn log_in(&self, client: Client) -> RedisResult<Client> {
        let Some(supply) = &self.credentials else { return Ok(client) };
        let (user, password) = supply().await.map_err(|error| {
            io::Error::other(format!("the credentials for Redis could not be had: {error}"))
        })?;
        let info = client.get_connection_info().clone();
        let login = info.redis_settings().clone().set_username(user).set_password(password);
        Client::open(info.set_redis_settings(login))
    }
}

/// Opens a connection without the driver's time limits, because each caller has its own.
pub(super) async fn connect(client: &Client) -> RedisResult<MultiplexedConnection> {
    let config =
        AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    client.get_multiplexed_async_connection_with_config(&config).await
}
