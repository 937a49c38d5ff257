//! Routes each bucket to its primary in a Redis Cluster, and follows failovers and moving slots.
//!
//! The driver's cluster client will not do: it stays with a silent primary after a failover, sends a
//! write again unseen, and cannot send `WAIT` on the connection that wrote.

use std::{
    collections::HashMap,
    sync::{
        Arc, LazyLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::{join_all, select_ok};
use redis::{
    Client, ConnectionAddr, ErrorKind, FromRedisValue, RedisError, RedisResult, Value,
    cluster_routing::Slot,
};
use tokio::time::{sleep, timeout};

use super::{
    connection::{Call, Failure, has_code},
    layout::Bucket,
    node::{CONNECT_TIMEOUT, FIRST_CONNECT_TIMEOUT, Node, Primary, silence, within},
    options::{Connector, connect},
};
use crate::store::reclaimer::Reclaimer;

/// Less than the engine's store timeout, whose expiry would be taken for an outage of every shard.
const CALL_TIMEOUT: Duration = Duration::from_secs(3);

/// How often the map of slots is read while a primary is missing.
const REFRESH_INTERVAL: Duration = Duration::from_millis(500);

/// How many nodes are asked for it at once. The first answer counts.
const NODES_ASKED: usize = 3;

/// How often a call is redirected, or sent again while its keys are split between two nodes.
const MAX_REDIRECTS: usize = 20;
const MOVE_PAUSE: Duration = Duration::from_millis(50);

/// The slot of each bucket. The driver computes a slot, but does not show its number.
static SLOTS: LazyLock<Vec<u16>> = LazyLock::new(|| {
    let numbers: HashMap<_, _> = (0..).map_while(|n| Some((Slot::new(n)?, n))).collect();
    (0..=u8::MAX).map(|bucket| numbers[&Slot::for_key(Bucket::tag(bucket))]).collect()
});

/// A host and a port.
type Address = (String, u16);

pub(super) struct Cluster {
    seeds: Vec<Client>,
    connector: Connector,
    routes: RwLock<Routes>,
    /// Whether a node has said that the routes are wrong.
    is_stale: AtomicBool,
    task: Reclaimer,
}

#[derive(Default)]
struct Routes {
    /// The primary of each bucket.
    owners: Vec<Arc<Shard>>,
    /// Those, and any that a slot is moving to.
    shards: HashMap<Address, Arc<Shard>>,
    /// Every node, replicas too, since the seeds may be gone by now.
    members: Vec<Address>,
}

struct Shard {
    address: Address,
    node: Arc<Node>,
}

/// One node's answer to `CLUSTER SLOTS`.
struct Topology {
    owners: Vec<Address>,
    members: Vec<Address>,
}

impl Cluster {
    /// Needs only one primary to answer, so that a process can start during a failover.
    pub(super) async fn connect(
        seeds: Vec<Client>,
        connector: Connector,
    ) -> RedisResult<Arc<Self>> {
        if seeds.is_empty() {
            return Err((ErrorKind::InvalidClientConfig, "no node of the cluster was given").into());
        }
        let (routes, is_stale, task) = Default::default();
        let cluster = Arc::new(Self { seeds, connector, routes, is_stale, task });
        cluster.refresh(cluster.seeds.clone(), FIRST_CONNECT_TIMEOUT).await?;
        let shards: Vec<_> = cluster.routes().shards.values().cloned().collect();
        let links = join_all(shards.iter().map(|shard| shard.node.next_link(None))).await;
        links.into_iter().reduce(Result::or).transpose()?;
        Ok(cluster)
    }

    pub(super) fn waits_for_replicas(&self) -> bool {
        self.connector.replicas > 0
    }

    pub(super) fn has_a_primary(&self) -> bool {
        self.routes().shards.values().any(|shard| shard.node.link().is_some())
    }

    pub(super) fn is_down(&self, bucket: u8) -> bool {
        self.owner(bucket).node.link().is_none()
    }

    /// The buckets of each primary.
    pub(super) fn buckets_by_primary(&self) -> Vec<Vec<u8>> {
        let (routes, mut buckets) = (self.routes(), HashMap::<_, Vec<_>>::new());
        for (bucket, owner) in (0..=u8::MAX).zip(&routes.owners) {
            buckets.entry(&owner.address).or_default().push(bucket);
        }
        buckets.into_values().collect()
    }

    pub(super) async fn send(
        self: &Arc<Self>,
        bucket: u8,
        call: Call<'_>,
    ) -> Result<Value, Failure> {
        self.task.keep_running(|| refresh_while_in_doubt(Arc::downgrade(self)));
        let reply = timeout(CALL_TIMEOUT, self.follow_redirects(bucket, call)).await;
        reply.unwrap_or_else(|_| Err(Failure::Sent(silence(CALL_TIMEOUT))))
    }

    async fn follow_redirects(&self, bucket: u8, mut call: Call<'_>) -> Result<Value, Failure> {
        let mut importer = None;
        for _ in 0..MAX_REDIRECTS {
            call.is_asking = importer.is_some();
            let shard = importer.take().unwrap_or_else(|| self.owner(bucket));
            let error = match shard.node.send(call).await {
                Err(Failure::Sent(error)) => error,
                reply => return reply,
            };
            if let Some(address) = redirect(&error, &shard.address) {
                let mut routes = self.routes_mut();
                let target = self.shard(&mut routes, address).map_err(Failure::not_sent)?;
                if has_code(&error, "MOVED") {
                    routes.owners[usize::from(bucket)] = target;
                    self.is_stale.store(true, Relaxed);
                } else {
                    importer = Some(target);
                }
            } else if has_code(&error, "TRYAGAIN") {
                sleep(MOVE_PAUSE).await;
            } else {
                // A primary that is cut off from the others says so, and may have been replaced.
                self.is_stale.fetch_or(has_code(&error, "CLUSTERDOWN"), Relaxed);
                return Err(Failure::Sent(error));
            }
        }
        Err(Failure::not_sent("the key's slot is moving between two nodes of the cluster"))
    }

    /// Takes the routes from the first of these nodes to answer.
    async fn refresh(&self, nodes: Vec<Client>, limit: Duration) -> RedisResult<()> {
        let asking = nodes.into_iter().map(|node| Box::pin(Topology::ask(node, &self.connector)));
        let asking = select_ok(asking);
        let (topology, _) = within(limit, asking).await?;
        let mut routes = self.routes_mut();
        let owners = topology.owners.iter().map(|owner| self.shard(&mut routes, owner.clone()));
        routes.owners = owners.collect::<RedisResult<_>>()?;
        routes.shards.retain(|address, _| topology.owners.contains(address));
        routes.members = topology.members;
        Ok(())
    }

    /// A few nodes to ask for the routes, if those may be wrong.
    fn nodes_to_ask(&self) -> Option<Vec<Client>> {
        let routes = self.routes();
        let is_whole = routes.shards.values().all(|shard| shard.node.link().is_some());
        if !self.is_stale.swap(false, Relaxed) && is_whole {
            return None;
        }
        let members = routes.members.iter().filter_map(|member| self.client(member.clone()).ok());
        Some(fastrand::choose_multiple(members.chain(self.seeds.clone()), NODES_ASKED))
    }

    fn shard(&self, routes: &mut Routes, address: Address) -> RedisResult<Arc<Shard>> {
        if let Some(shard) = routes.shards.get(&address) {
            return Ok(shard.clone());
        }
        let primary = Primary::InCluster(self.client(address.clone())?);
        let node = Node::connecting(primary, self.connector.clone());
        let shard = Arc::new(Shard { address: address.clone(), node });
        routes.shards.insert(address, shard.clone());
        Ok(shard)
    }

    /// A client like the first seed, for another address.
    fn client(&self, address: Address) -> RedisResult<Client> {
        let info = self.seeds[0].get_connection_info().clone();
        let mut target = info.addr().clone();
        match &mut target {
            ConnectionAddr::TcpTls { host, port, .. } => (*host, *port) = address,
            other => *other = ConnectionAddr::Tcp(address.0, address.1),
        }
        Client::open(info.set_addr(target))
    }

    fn owner(&self, bucket: u8) -> Arc<Shard> {
        self.routes().owners[usize::from(bucket)].clone()
    }

    fn routes(&self) -> RwLockReadGuard<'_, Routes> {
        self.routes.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn routes_mut(&self) -> RwLockWriteGuard<'_, Routes> {
        self.routes.write().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn refresh_while_in_doubt(cluster: Weak<Cluster>) {
    loop {
        sleep(REFRESH_INTERVAL).await;
        let Some(cluster) = cluster.upgrade() else { return };
        if let Some(nodes) = cluster.nodes_to_ask()
            && let Err(error) = cluster.refresh(nodes, CONNECT_TIMEOUT).await
        {
            tracing::debug!(%error, "could not read the slots of the Redis cluster");
        }
    }
}

impl Topology {
    async fn ask(node: Client, connector: &Connector) -> RedisResult<Self> {
        let mut connection = connect(&connector.log_in(node.clone()).await?).await?;
        let ranges = redis::cmd("CLUSTER").arg("SLOTS").query_async(&mut connection).await?;
        let own_host = match node.get_connection_info().addr() {
            ConnectionAddr::Tcp(host, _) | ConnectionAddr::TcpTls { host, .. } => host.as_str(),
            _ => "localhost",
        };
        let unserved = (ErrorKind::InvalidClientConfig, "a slot of the cluster has no primary");
        Self::parse(ranges, own_host).ok_or_else(|| unserved.into())
    }

    /// Each range is its first slot, its last slot, its primary and then its replicas.
    fn parse(ranges: Vec<Vec<Value>>, own_host: &str) -> Option<Self> {
        let number = |value: &Value| u16::from_redis_value_ref(value).ok();
        let address = |node: &Value| {
            let [host, port, ..] = node.as_sequence()? else { return None };
            let host = String::from_redis_value_ref(host).unwrap_or_default();
            Some((host_or(&host, own_host), number(port)?))
        };
        let (mut owners, mut members) = (vec![None; SLOTS.len()], Vec::new());
        for range in &ranges {
            let [first, last, nodes @ ..] = &range[..] else { return None };
            let slots = number(first)?..=number(last)?;
            for (owner, slot) in owners.iter_mut().zip(SLOTS.iter()) {
                if slots.contains(slot) {
                    *owner = nodes.first().and_then(address);
                }
            }
            members.extend(nodes.iter().filter_map(address));
        }
        members.sort();
        members.dedup();
        Some(Self { owners: owners.into_iter().collect::<Option<_>>()?, members })
    }
}

/// Where `MOVED` or `ASK` points.
fn redirect(error: &RedisError, from: &Address) -> Option<Address> {
    let (host, port) = error.redirect_node()?.0.rsplit_once(':')?;
    Some((host_or(host.trim_matches(['[', ']']), &from.0), port.parse().ok()?))
}

/// A node leaves a host out to mean the one under which it was reached itself.
fn host_or(host: &str, own_host: &str) -> String {
    if host.is_empty() { own_host } else { host }.to_owned()
}
