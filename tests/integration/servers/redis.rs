//! Redis servers.

use std::{
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering},
    },
    time::{Duration, Instant},
};

use redis::{
    FromRedisValue, ToRedisArgs,
    aio::{ConnectionManager, ConnectionManagerConfig},
    cluster::ClusterClient,
    cluster_async::ClusterConnection,
    sentinel::{SentinelClient, SentinelServerType},
};
use tower_idempotency::{RedisStore, store::RedisOptions};

use super::supervisor::{Supervisor, find_program, free_port};

/// The driver's own timeouts are too short for a loaded machine.
const PATIENCE: Duration = Duration::from_secs(30);

/// An empty store on the shared server.
pub(crate) async fn redis_store() -> RedisStore {
    redis_store_at(&redis_url().await).await
}

/// A store with a connection of its own.
pub(crate) async fn redis_store_at(url: &str) -> RedisStore {
    let options = RedisOptions::connection(redis_connection(url).await);
    RedisStore::connect_with(options.accept_loss_on_restart()).await.unwrap()
}

pub(crate) async fn redis_connection(url: &str) -> ConnectionManager {
    let config = ConnectionManagerConfig::new()
        .set_connection_timeout(Some(PATIENCE))
        .set_response_timeout(Some(PATIENCE))
        .set_max_delay(Duration::from_millis(200));
    ConnectionManager::new_with_config(redis::Client::open(url).unwrap(), config).await.unwrap()
}

/// Sends one command on a connection of its own.
pub(crate) async fn redis_call<T: FromRedisValue>(url: &str, command: impl ToRedisArgs) -> T {
    redis::Cmd::new().arg(command).query_async(&mut redis_connection(url).await).await.unwrap()
}

async fn until_reply_has(url: &str, command: impl ToRedisArgs, text: &str) {
    let deadline = Instant::now() + 2 * PATIENCE;
    loop {
        let reply = format!("{:?}", redis_call::<redis::Value>(url, &command).await);
        if reply.contains(text) {
            return;
        }
        assert!(Instant::now() < deadline, "{url} never said {text}:\n{reply}");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

/// An empty database of the shared server.
pub(crate) async fn redis_url() -> String {
    static SHARED: LazyLock<RedisServer> =
        LazyLock::new(|| RedisServer::start(&["--appendfsync", "no", "--databases", "2048"]));
    static NEXT: AtomicU32 = AtomicU32::new(0);

    format!("{}/{}", SHARED.url(), NEXT.fetch_add(1, Ordering::Relaxed))
}

/// A server of one test's own, which syncs every write to its append-only file.
pub(crate) struct RedisServer {
    supervisor: Supervisor,
    port: u16,
    arguments: Vec<String>,
}

impl RedisServer {
    /// The arguments are those of `redis-server`, such as `["--maxmemory", "2mb"]`.
    pub(crate) fn start(arguments: &[&str]) -> Self {
        let supervisor = Supervisor::new("KILL", true);
        let arguments: Vec<_> = arguments.iter().map(|&argument| argument.to_owned()).collect();
        let port = supervisor.start(|port| command_line(port, &arguments));
        Self { supervisor, port, arguments }
    }

    /// A server that follows the one at `url`, once it has caught up.
    pub(crate) async fn replica_of(url: &str) -> Self {
        let port = url.rsplit(':').next().unwrap();
        redis_call::<()>(url, ("CONFIG", "SET", "repl-diskless-sync-delay", 0)).await;
        let replica = Self::start(&["--replicaof", "127.0.0.1", port]);
        until_reply_has(&replica.url(), ("INFO", "replication"), "master_link_status:up").await;
        until_reply_has(url, ("INFO", "replication"), "state=online").await;
        replica
    }

    pub(crate) fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Where the server keeps its files.
    pub(crate) fn directory(&self) -> &std::path::Path {
        self.supervisor.directory()
    }

    pub(crate) fn kill(&self) {
        self.supervisor.kill();
    }

    /// SIGSTOP, until [`Self::thaw`].
    pub(crate) fn freeze(&self) {
        self.supervisor.freeze();
    }

    pub(crate) fn thaw(&self) {
        self.supervisor.thaw();
    }

    /// Kills the server if it runs, and starts it on the same port and data.
    pub(crate) fn restart(&self) {
        let started = self.supervisor.try_start(&command_line(self.port, &self.arguments));
        assert!(started, "another process took port {}", self.port);
    }
}

fn program() -> String {
    find_program("redis-server", Vec::new(), "redis-server").display().to_string()
}

fn command_line(port: u16, arguments: &[String]) -> Vec<String> {
    let mut line = vec![program(), "--port".into(), port.to_string()];
    line.extend(["--bind", "127.0.0.1", "--save", ""].map(String::from));
    line.extend(["--appendonly", "yes", "--appendfsync", "always"].map(String::from));
    line.extend_from_slice(arguments);
    line
}

/// One Sentinel, which alone decides on a failover of the primary named `main`.
pub(crate) struct RedisSentinel {
    _supervisor: Supervisor,
    url: String,
}

impl RedisSentinel {
    /// Returns once it knows the primary's replica.
    pub(crate) async fn watching(primary: &RedisServer) -> Self {
        let supervisor = Supervisor::new("KILL", true);
        let settings = format!(
            "sentinel monitor main 127.0.0.1 {} 1\n\
             sentinel down-after-milliseconds main 3000\n\
             sentinel failover-timeout main 5000\n",
            primary.port
        );
        std::fs::write(supervisor.directory().join("sentinel.conf"), settings).unwrap();
        let port = supervisor.start(|port| {
            let line = format!("sentinel.conf --sentinel --bind 127.0.0.1 --port {port}");
            [program()].into_iter().chain(line.split(' ').map(String::from)).collect()
        });
        let url = format!("redis://127.0.0.1:{port}");
        until_reply_has(&url, ("SENTINEL", "REPLICAS", "main"), r#""ok""#).await;
        Self { _supervisor: supervisor, url }
    }

    pub(crate) fn url(&self) -> String {
        self.url.clone()
    }

    pub(crate) fn client(&self) -> SentinelClient {
        let name = String::from("main");
        SentinelClient::build(vec![self.url()], name, None, SentinelServerType::Master).unwrap()
    }
}

/// Three primaries, each with a third of the slots.
pub(crate) struct RedisCluster {
    pub(crate) nodes: Vec<RedisServer>,
    bus_ports: Vec<String>,
}

impl RedisCluster {
    pub(crate) async fn start(arguments: &[&str]) -> Self {
        let mut cluster = Self { nodes: Vec::new(), bus_ports: Vec::new() };
        for slots in [(0, 5460), (5461, 10922), (10923, 16383)] {
            let (node, bus_port) = cluster.join(arguments).await;
            redis_call::<()>(&node.url(), ("CLUSTER", "ADDSLOTSRANGE", slots)).await;
            cluster.nodes.push(node);
            cluster.bus_ports.push(bus_port);
        }
        for url in cluster.urls() {
            until_reply_has(&url, ("CLUSTER", "INFO"), "cluster_state:ok").await;
        }
        cluster
    }

    /// Starts a replica for each of these primaries, and returns once any could be promoted.
    pub(crate) async fn add_replicas(
        &self,
        primaries: &[usize],
        arguments: &[&str],
    ) -> Vec<RedisServer> {
        let mut replicas = Vec::new();
        for _ in primaries {
            replicas.push(self.join(arguments).await.0);
        }
        for (replica, &primary) in replicas.iter().zip(primaries) {
            let id: String = redis_call(&self.nodes[primary].url(), ("CLUSTER", "MYID")).await;
            until_reply_has(&replica.url(), ("CLUSTER", "SLOTS"), &id).await;
            redis_call::<()>(&replica.url(), ("CLUSTER", "REPLICATE", id)).await;
        }
        for replica in &replicas {
            until_reply_has(&replica.url(), ("INFO", "replication"), "master_link_status:up").await;
            let id: String = redis_call(&replica.url(), ("CLUSTER", "MYID")).await;
            for node in self.nodes.iter().chain(&replicas) {
                until_reply_has(&node.url(), ("CLUSTER", "NODES"), &id).await;
            }
        }
        replicas
    }

    /// Starts a node that meets the primaries, and gives its port for the cluster's bus too.
    async fn join(&self, arguments: &[&str]) -> (RedisServer, String) {
        let bus_port = free_port().to_string();
        let cluster = ["--cluster-enabled", "yes", "--cluster-port", &bus_port];
        let quick = ["--appendfsync", "no", "--repl-diskless-sync-delay", "0"];
        let node = RedisServer::start(&[&cluster, &quick, arguments].concat());
        for (other, bus_port) in self.nodes.iter().zip(&self.bus_ports) {
            let meet = ("CLUSTER", "MEET", "127.0.0.1", other.port, bus_port);
            redis_call::<()>(&node.url(), meet).await;
        }
        (node, bus_port)
    }

    /// Those of the primaries.
    pub(crate) fn urls(&self) -> Vec<String> {
        self.nodes.iter().map(RedisServer::url).collect()
    }

    pub(crate) async fn connection(&self) -> ClusterConnection {
        let client = ClusterClient::builder(self.urls());
        client.connection_timeout(PATIENCE).build().unwrap().get_async_connection().await.unwrap()
    }
}
