//! Redis servers.

use std::{
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering},
    },
    time::{Duration, Instant},
};

use redis::{
    aio::{ConnectionManager, ConnectionManagerConfig},
    cluster::ClusterClient,
    cluster_async::ClusterConnection,
};
use tower_idempotency::RedisStore;

use super::supervisor::{Supervisor, find_program, free_port};

/// The driver's own timeouts are too short for a loaded machine.
const PATIENCE: Duration = Duration::from_secs(30);

/// An empty store on the shared server.
pub(crate) async fn redis_store() -> RedisStore {
    redis_store_at(&redis_url().await).await
}

/// A store with a connection of its own.
pub(crate) async fn redis_store_at(url: &str) -> RedisStore {
    RedisStore::new(redis_connection(url).await).await
}

pub(crate) async fn redis_connection(url: &str) -> ConnectionManager {
    let config = ConnectionManagerConfig::new()
        .set_connection_timeout(Some(PATIENCE))
        .set_response_timeout(Some(PATIENCE))
        .set_max_delay(Duration::from_millis(200));
    ConnectionManager::new_with_config(redis::Client::open(url).unwrap(), config).await.unwrap()
}

/// An empty database of the shared server.
pub(crate) async fn redis_url() -> String {
    static SHARED: LazyLock<RedisServer> =
        LazyLock::new(|| RedisServer::start(&["--appendonly", "no", "--databases", "2048"]));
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

    pub(crate) fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub(crate) fn kill(&self) {
        self.supervisor.kill();
    }

    /// Kills the server if it runs, and starts it on the same port and data.
    pub(crate) fn restart(&self) {
        let started = self.supervisor.try_start(&command_line(self.port, &self.arguments));
        assert!(started, "another process took port {}", self.port);
    }
}

fn command_line(port: u16, arguments: &[String]) -> Vec<String> {
    let program = find_program("redis-server", Vec::new(), "redis-server");
    let mut line = vec![program.display().to_string(), "--port".into(), port.to_string()];
    line.extend(["--bind", "127.0.0.1", "--save", ""].map(String::from));
    line.extend(["--appendonly", "yes", "--appendfsync", "always"].map(String::from));
    line.extend_from_slice(arguments);
    line
}

/// Three primaries, each with a third of the slots.
pub(crate) struct RedisCluster {
    pub(crate) nodes: Vec<RedisServer>,
}

impl RedisCluster {
    pub(crate) async fn start(arguments: &[&str]) -> Self {
        let mut nodes: Vec<RedisServer> = Vec::new();
        let mut connections = Vec::new();
        let bus_ports = [(); 3].map(|()| free_port().to_string());
        for (bus_port, slots) in bus_ports.iter().zip([(0, 5460), (5461, 10922), (10923, 16383)]) {
            let cluster = ["--cluster-enabled", "yes", "--cluster-port", bus_port];
            let node =
                RedisServer::start(&[&cluster, &["--appendonly", "no"][..], arguments].concat());
            let mut connection = redis_connection(&node.url()).await;
            let mut setup = redis::pipe();
            setup.cmd("CLUSTER").arg("ADDSLOTSRANGE").arg(slots);
            for (other, bus_port) in nodes.iter().zip(&bus_ports) {
                setup.cmd("CLUSTER").arg(("MEET", "127.0.0.1", other.port, bus_port));
            }
            setup.exec_async(&mut connection).await.unwrap();
            nodes.push(node);
            connections.push(connection);
        }
        let deadline = Instant::now() + 2 * PATIENCE;
        for connection in &mut connections {
            loop {
                let info: String =
                    redis::cmd("CLUSTER").arg("INFO").query_async(connection).await.unwrap();
                if info.contains("cluster_state:ok") {
                    break;
                }
                assert!(Instant::now() < deadline, "the cluster did not form:\n{info}");
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
        Self { nodes }
    }

    pub(crate) async fn connection(&self) -> ClusterConnection {
        let client = ClusterClient::builder(self.nodes.iter().map(RedisServer::url));
        client.connection_timeout(PATIENCE).build().unwrap().get_async_connection().await.unwrap()
    }
}
