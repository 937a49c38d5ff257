//! Where the store's own connections lead.

use std::fmt;

use redis::{Client, RedisResult, sentinel::SentinelClient};
use tokio::sync::Mutex;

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
    primary: Primary,
    pub(super) replicas: usize,
}

enum Primary {
    At(Client),
    NamedBy(Mutex<SentinelClient>),
}

impl RedisOptions {
    /// The primary at the client's address. Its name is looked up for each new connection.
    pub fn new(client: Client) -> Self {
        Self { primary: Primary::At(client), replicas: 0 }
    }

    /// The primary that Sentinel names. It is asked every second, so a failover is followed even
    /// while the old primary still answers.
    pub fn sentinel(client: SentinelClient) -> Self {
        Self { primary: Primary::NamedBy(Mutex::new(client)), replicas: 0 }
    }

    /// Runs a handler only once this many replicas have its claim. If they do not have it within a
    /// second, the request is refused. The default is 0.
    ///
    /// Renewals, notes and the progress of steps wait in the same way. Outcomes do not.
    ///
    /// A failover keeps every claim only if it promotes a replica that was counted, so count all
    /// that can be promoted.
    pub fn wait_for_replicas(mut self, replicas: usize) -> Self {
        self.replicas = replicas;
        self
    }

    /// A client for the server that is the primary now.
    pub(super) async fn primary(&self) -> RedisResult<Client> {
        match &self.primary {
            Primary::At(client) => Ok(client.clone()),
            Primary::NamedBy(sentinel) => sentinel.lock().await.async_get_client().await,
        }
    }
}

impl fmt::Debug for RedisOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisOptions").field("replicas", &self.replicas).finish_non_exhaustive()
    }
}
