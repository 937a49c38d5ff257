//! Servers that lose records, limit their size, or change their passwords.

use std::sync::{Arc, Mutex};

use redis::Client;
use tower_idempotency::{
    RedisStore, Store,
    store::{RedisOptions, Write},
};

use super::{call, connections::serves_again, open};
use crate::{
    servers::{RedisCluster, RedisServer, redis_call, redis_connection, redis_url},
    stores::support::*,
    support::Logs,
};

fn options(url: &str) -> RedisOptions {
    RedisOptions::new(Client::open(url).unwrap())
}

#[tokio::test]
async fn a_server_that_loses_records_is_refused_unless_that_loss_is_accepted() {
    type Accept = fn(RedisOptions) -> RedisOptions;
    let (eviction, restart): (Accept, Accept) =
        (RedisOptions::accept_eviction, RedisOptions::accept_loss_on_restart);
    for (setting, cause, option, accept, other) in [
        (
            ["--appendonly", "no"],
            "set appendonly to yes",
            "accept_loss_on_restart",
            restart,
            eviction,
        ),
        (
            ["--maxmemory-policy", "volatile-lru"],
            "volatile-lru",
            "accept_eviction",
            eviction,
            restart,
        ),
    ] {
        let server =
            RedisServer::start(&[&setting[..], &["--rename-command", "CONFIG", ""]].concat());
        let (url, logs) = (server.url(), Logs::capture());
        for refused in [
            RedisStore::connect(&*url).await,
            RedisStore::new(redis_connection(&url).await).await,
            RedisStore::connect_with(other(options(&url))).await,
        ] {
            let error = refused.unwrap_err().to_string();
            assert!(error.contains(cause) && error.contains(option), "{error}");
        }
        let store = RedisStore::connect_with(accept(options(&url))).await.unwrap();
        claim_and_settle(&store, &id("k")).await;
        assert_eq!(logs.lines_with(&["WARN", cause]).len(), 1);
    }
}

#[tokio::test]
async fn one_primary_that_evicts_has_a_cluster_refused() {
    let cluster = RedisCluster::start(&[]).await;
    let evict = ("CONFIG", "SET", "maxmemory-policy", "allkeys-lru");
    let () = redis_call(&cluster.nodes[2].url(), evict).await;
    for refused in [
        RedisStore::connect_cluster([cluster.nodes[0].url()]).await,
        RedisStore::new(cluster.connection().await).await,
    ] {
        assert!(refused.unwrap_err().to_string().contains("allkeys-lru"));
    }
}

#[tokio::test]
async fn a_server_that_hides_its_settings_is_only_warned_of() {
    let logs = Logs::capture();
    RedisStore::connect(redis_url().await).await.unwrap();
    assert_eq!(logs.lines_with(&["WARN"]), [""; 0]);
    let server = RedisServer::start(&["--appendonly", "no", "--rename-command", "INFO", ""]);
    claim_and_settle(&RedisStore::connect(server.url()).await.unwrap(), &id("k")).await;
    assert_eq!(logs.lines_with(&["WARN", "could not check"]).len(), 1);
}

#[tokio::test]
async fn eviction_that_is_turned_on_later_is_warned_of() {
    let (server, logs) = (RedisServer::start(&["--appendonly", "no"]), Logs::capture());
    let (store, raw) = open(&server.url()).await;
    claim_and_settle(&store, &id("k")).await;
    let () = call(&raw, ("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")).await;
    eventually("it warned", async || logs.lines_with(&["WARN", "allkeys-lru"]).len() == 1).await;
    assert_eq!(logs.lines_with(&["appendonly"]).len(), 1, "an old warning was repeated");
}

#[tokio::test]
async fn a_value_that_the_server_cannot_take_is_refused_and_closes_nothing() {
    for limit in ["--proto-max-bulk-len", "--client-query-buffer-limit"] {
        let (server, logs) = (RedisServer::start(&[limit, "1mb"]), Logs::capture());
        let store = RedisStore::connect(server.url()).await.unwrap();
        let version = insert(&store, &id("k"), claim()).await;
        let sized = |bytes| Write::settled(vec![7; bytes].into(), claim().version(), None);
        assert!(store.replace(&id("k"), version, &sized(2 << 20)).await.unwrap_err().is_refused());
        replace(&store, &id("k"), version, sized(900_000)).await;
        assert_eq!(logs.lines_with(&["replacing"]), [""; 0]);
    }
}

#[tokio::test]
async fn a_password_that_rotates_is_asked_for_anew() {
    let (server, cluster) = (RedisServer::start(&[]), RedisCluster::start(&[]).await);
    let seed = Client::open(cluster.nodes[0].url()).unwrap();
    for (options, urls) in [
        (options(&server.url()), vec![server.url()]),
        (RedisOptions::cluster([seed]), cluster.urls()),
    ] {
        let password = Arc::new(Mutex::new(String::new()));
        let rotate = async |to: &str| {
            *password.lock().unwrap() = to.to_owned();
            for url in &urls {
                let rules = ["on", "resetpass", &format!(">{to}"), "~*", "+@all"];
                let () = redis_call(url, ("ACL", "SETUSER", "shop", &rules[..])).await;
                let _: u64 = redis_call(url, ("CLIENT", "KILL", "USER", "shop")).await;
                let () = redis_call(url, ("ACL", "SETUSER", "default", "-@scripting")).await;
            }
        };
        rotate("first").await;
        let current = password.clone();
        let options = options.credentials(move || {
            std::future::ready(Ok((String::from("shop"), current.lock().unwrap().clone())))
        });
        let store = RedisStore::connect_with(options).await.unwrap();
        claim_and_settle(&store, &id("k")).await;
        rotate("second").await;
        serves_again(&store).await;
    }
}

#[tokio::test]
async fn options_that_cannot_work_are_refused_with_the_cause() {
    let url = redis_url().await;
    let borrowed = RedisOptions::connection(redis_connection(&url).await);
    for (options, cause) in [
        (borrowed.wait_for_replicas(1), "own connections"),
        (
            options(&url).credentials(|| async { Err("the vault is sealed".into()) }),
            "vault is sealed",
        ),
        (RedisOptions::cluster([]), "no node"),
        (RedisOptions::cluster([Client::open(&*url).unwrap()]), "cluster support disabled"),
    ] {
        let error = RedisStore::connect_with(options).await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
