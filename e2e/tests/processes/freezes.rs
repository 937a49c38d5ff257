//! A store that is frozen or down for longer than a lease, while new keys keep coming.
//!
//! The long freezes, with their figures:
//! `cargo test --all-features --test e2e freezes -- --ignored --nocapture --test-threads 1`.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::{
    rig::{Rig, Sandbox, admin},
    traffic::{Sent, Traffic, audit, troubled_until},
};
use crate::{
    servers::{PostgresServer, RedisServer},
    support::{eventually, secs},
};

#[derive(Clone, Copy)]
struct Freeze {
    length: Duration,
    keys_per_second: u32,
    flags: &'static str,
}

const SHORT: Freeze = Freeze {
    length: Duration::from_secs(10),
    keys_per_second: 30,
    flags: "--store-timeout-ms 1000 --lease-ms 6000",
};

/// The keys that are in flight or unknown.
async fn unsettled(server: &Sandbox) -> Vec<String> {
    let mut keys = Vec::new();
    for state in ["in_flight", "unconfirmed"] {
        let page = server.send(admin(&format!("records?state={state}&limit=1000"))).await;
        let Some(items) = page.json()["items"].as_array().cloned() else {
            return vec![format!("no listing: {page:?}")];
        };
        keys.extend(items.iter().map(|item| item["key"].as_str().unwrap().to_owned()));
    }
    keys
}

impl Freeze {
    fn long(seconds: u64) -> Self {
        Self { length: secs(seconds), keys_per_second: 300, flags: "--store-timeout-ms 5000" }
    }

    async fn redis(self) -> Duration {
        let redis = RedisServer::start(&[]);
        self.run("Redis frozen", Rig::new(redis.url()), || redis.freeze(), || redis.thaw()).await
    }

    async fn postgres(self) -> Duration {
        let postgres = PostgresServer::start(&[]);
        let rig = Rig::new(postgres.url());
        self.run("PostgreSQL frozen", rig, || postgres.freeze(), || postgres.thaw()).await
    }

    /// Checks that no key is left unknown or doubled, and gives how long service took to be whole.
    async fn run(self, name: &str, rig: Rig, freeze: impl Fn(), thaw: impl Fn()) -> Duration {
        let server = rig.start(self.flags).await;
        let traffic = Traffic::start(&server, self.keys_per_second);
        traffic.is_served().await;

        // These handlers are sure to return while the store is away.
        let mut held = Vec::new();
        for key in ["held-1", "held-2", "held-3"] {
            held.push((key, server.hold(key, "after=hold").await));
        }
        freeze();
        let at = Instant::now();
        server.release().await;
        let held = join_all(held.into_iter().map(async |(key, answer)| {
            let answer = answer.await.unwrap().unwrap();
            assert_eq!(answer.gist(), "201 ran");
            Sent { key: key.into(), at, answered_at: Instant::now(), answer }
        }));
        let (held, ()) = tokio::join!(held, sleep(self.length));
        thaw();
        let thawed = Instant::now();

        traffic.is_served().await;
        // A backlog could still bring the store down again.
        sleep(self.length.min(secs(30)) / 2).await;
        let mut sent = traffic.stop().await;
        sent.extend(held);
        let none_left = async || unsettled(&server).await.is_empty().then_some(());
        eventually("every key settled", none_left).await;
        let log_lines = rig.log().lines().count();
        audit(&rig, &server, &sent).await;

        let refused = sent.iter().filter(|sent| sent.answer.status != 201).count();
        assert!(refused > 0, "the freeze was not felt");
        let recovery = troubled_until(&sent, thawed);
        println!(
            "{name} for {:?}: {} keys, {refused} refused, whole after {recovery:.1?}, \
             {log_lines} log lines",
            self.length,
            sent.len(),
        );
        recovery
    }
}

#[tokio::test]
async fn frozen_redis_leaves_no_key_unknown() {
    SHORT.redis().await;
}

#[tokio::test]
async fn frozen_postgres_leaves_no_key_unknown() {
    SHORT.postgres().await;
}

#[tokio::test]
#[ignore = "takes minutes, and a machine that keeps up with 300 keys a second"]
async fn service_is_whole_within_5_s_of_a_long_freeze_of_redis() {
    for seconds in [20, 120] {
        assert!(Freeze::long(seconds).redis().await < secs(5));
    }
}

#[tokio::test]
#[ignore = "takes minutes, and a machine that keeps up with 300 keys a second"]
async fn service_is_whole_within_5_s_of_a_long_freeze_of_postgres() {
    for seconds in [20, 120] {
        assert!(Freeze::long(seconds).postgres().await < secs(5));
    }
}

#[tokio::test]
#[ignore = "takes over a minute, and a machine that keeps up with 300 keys a second"]
async fn service_is_whole_within_5_s_of_redis_being_down_for_40_s() {
    let redis = RedisServer::start(&[]);
    let rig = Rig::new(redis.url());
    let recovery = Freeze::long(40).run("Redis down", rig, || redis.kill(), || redis.restart());
    assert!(recovery.await < secs(5));
}
