//! The primary is lost or demoted, or the connections to it go silent, while new keys keep coming.

use sqlx::{Connection, PgConnection};

use super::{
    rig::Rig,
    traffic::{Traffic, audit},
};
use crate::{
    servers::{
        PostgresServer, Proxy, RedisCluster, RedisSentinel, RedisServer, postgres_url, redis_url,
    },
    support::eventually,
};

/// Checks that the same process serves again after `fault`, and that no key has run twice.
async fn rides_out(rig: Rig, flags: &str, fault: impl AsyncFnOnce()) {
    let server = rig.start(&format!("--store-timeout-ms 3000 {flags}")).await;
    let traffic = Traffic::start(&server, 50);
    traffic.is_served().await;
    fault().await;
    traffic.is_served().await;
    audit(&rig, &server, &traffic.stop().await).await;
}

async fn set(server: &PostgresServer, setting: &'static str) {
    let mut connection = PgConnection::connect(&server.url()).await.unwrap();
    for statement in [setting, "SELECT pg_reload_conf()"] {
        sqlx::raw_sql(statement).execute(&mut connection).await.unwrap();
    }
}

/// A primary, its synchronous standby, and an address that leads to the primary.
async fn postgres_pair() -> (PostgresServer, PostgresServer, Proxy) {
    let primary = PostgresServer::start(&["fsync=off"]);
    let standby = primary.standby(&["fsync=off"]);
    set(&primary, "ALTER SYSTEM SET synchronous_standby_names = 'standby'").await;
    let mut connection = PgConnection::connect(&primary.url()).await.unwrap();
    eventually("a synchronous standby", async || {
        let select = sqlx::query("SELECT FROM pg_stat_replication WHERE sync_state = 'sync'");
        select.fetch_optional(&mut connection).await.unwrap()
    })
    .await;
    let address = Proxy::to(&primary.url()).await;
    (primary, standby, address)
}

#[tokio::test]
async fn postgres_fails_over_to_its_synchronous_standby() {
    for rig in [Rig::new, Rig::transactional] {
        let (primary, standby, address) = postgres_pair().await;
        rides_out(rig(address.url()), "", async || {
            primary.kill();
            address.lead_to(&standby.url());
            standby.promote();
        })
        .await;
    }
}

/// The old primary keeps its sessions, and refuses their writes.
#[tokio::test]
async fn postgres_that_is_demoted_is_left_for_the_new_primary() {
    let (primary, standby, address) = postgres_pair().await;
    rides_out(Rig::new(address.url()), "", async || {
        set(&primary, "ALTER SYSTEM SET default_transaction_read_only = on").await;
        address.lead_to(&standby.url());
        standby.promote();
    })
    .await;
}

/// Outcomes do not wait for a replica, so a few may be lost. The reconciler settles those.
#[tokio::test]
async fn redis_fails_over_under_sentinel() {
    let primary = RedisServer::start(&[]);
    let url = primary.url();
    let _replicas = [RedisServer::replica_of(&url).await, RedisServer::replica_of(&url).await];
    let sentinel = RedisSentinel::watching(&primary).await;
    let flags = "--redis-sentinel main --redis-replicas 1 --reconcile --lease-ms 10000";
    rides_out(Rig::new(sentinel.url()), flags, async || primary.kill()).await;
}

#[tokio::test]
async fn redis_fails_over_in_a_cluster() {
    let timeout = ["--cluster-node-timeout", "3000"];
    let cluster = RedisCluster::start(&timeout).await;
    let _replicas = cluster.add_replicas(&[0, 0, 1, 2], &timeout).await;
    let flags = "--redis-cluster --redis-replicas 1 --reconcile --lease-ms 10000";
    rides_out(Rig::new(cluster.nodes[0].url()), flags, async || cluster.nodes[0].kill()).await;
}

#[tokio::test]
async fn silent_connections_to_redis_are_replaced() {
    let proxy = Proxy::to(&redis_url().await).await;
    rides_out(Rig::new(proxy.url()), "", async || proxy.silence()).await;
}

#[tokio::test]
async fn silent_connections_to_postgres_are_replaced() {
    let proxy = Proxy::to(&postgres_url().await).await;
    rides_out(Rig::new(proxy.url()), "", async || proxy.silence()).await;
}
