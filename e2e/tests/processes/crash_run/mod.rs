//! Two servers and their store are killed at random under load, and then the books are audited.
//!
//! The long run: `CRASH_ROUNDS=130 cargo test --all-features --test e2e crash_run -- --include-ignored --nocapture`.
//! With orders, `CRASH_ROUNDS=500` and the filter `crash_run::orders` make 20,000 of them and 500 kills.
//! The filter `crash_run::payments` does the same with payments, which wait, and are refused or cancelled.
//! `CRASH_SEED` repeats a run's choices, though not its timing.

mod audit;
mod clients;
mod drivers;
mod orders;
mod payments;

use std::{env, sync::Arc};

use fastrand::Rng;
use tokio::{
    task::{JoinHandle, spawn_blocking},
    time::{Instant, sleep},
};

use self::{
    audit::{Books, Violation},
    clients::{Clients, Work},
};
use super::rig::{Rig, Sandbox, order, switched};
use crate::{
    servers::{PostgresServer, RedisServer, sqlite_url},
    support::millis,
};

/// The store is killed as well, once in this many operations.
const OPERATIONS_PER_RESTART: usize = 800;

/// Kills the store's server, and starts it on the same data.
type Restart = Arc<dyn Fn() + Send + Sync>;

struct Cluster {
    rig: Rig,
    restart: Option<Restart>,
    /// Further flags for each server.
    flags: [&'static str; 2],
    servers: [Option<Sandbox>; 2],
    clients: Arc<Clients>,
    kills: usize,
    restarts: usize,
}

impl Cluster {
    async fn start(
        rig: Rig,
        work: Work,
        restart: Option<Restart>,
        flags: [&'static str; 2],
    ) -> Self {
        let (servers, clients) = ([None, None], Arc::new(Clients::new(work)));
        let mut cluster = Self { rig, restart, flags, servers, clients, kills: 0, restarts: 0 };
        cluster.strike(&[0, 1], false).await;
        cluster
    }

    /// Each round begins some operations, and kills one server among them. Gives what each has come to.
    async fn weather<T>(
        &mut self,
        rounds: usize,
        mut random: Rng,
        begin: impl AsyncFn(usize, Rng) -> JoinHandle<T>,
    ) -> Vec<T> {
        let work = self.clients.work;
        let per_round = if matches!(work, Work::Orders | Work::Payments) { 40 } else { 100 };
        let mut operations = Vec::new();
        for round in 0..rounds {
            let (victim, with_store) =
                ([random.usize(..2)], round % (OPERATIONS_PER_RESTART / per_round) == 1);
            let before = random.usize(..per_round);
            // Payments need time to reach their waits, and their signals to come.
            let pause = (work == Work::Payments).then(|| millis(random.u64(200..1000)));
            let mut load = async |count: usize| {
                for _ in 0..count {
                    operations.push(begin(operations.len(), random.fork()).await);
                }
            };
            load(before).await;
            if let Some(pause) = pause {
                sleep(pause).await;
            }
            tokio::join!(load(per_round - before), self.strike(&victim, with_store));
        }
        let mut ends = Vec::new();
        for operation in operations {
            ends.push(operation.await.unwrap());
        }
        ends
    }

    /// Kills the `victims`, and the store too if asked, and brings them all back.
    async fn strike(&mut self, victims: &[usize], with_store: bool) {
        for &victim in victims {
            self.clients.route(victim, None);
            if let Some(server) = self.servers[victim].take() {
                server.process.kill().await;
                self.kills += 1;
            }
        }
        if let Some(restart) = self.restart.clone().filter(|_| with_store) {
            spawn_blocking(move || restart()).await.unwrap();
            self.restarts += 1;
        }
        let flags = match self.clients.work {
            Work::Charges => "--reconcile --lease-ms 1000",
            Work::TransactionalCharges => "",
            Work::Orders | Work::Payments => "--reconcile --lease-ms 1000 --finish",
        };
        for &victim in victims {
            let own = self.flags[victim];
            let server = self.rig.start(&format!("--store-timeout-ms 5000 {flags} {own}")).await;
            self.clients.route(victim, Some(server.process.client()));
            self.servers[victim] = Some(server);
        }
    }
}

fn setting<T: std::str::FromStr>(name: &str) -> Option<T> {
    let text = env::var(name).ok()?;
    Some(text.trim().parse().unwrap_or_else(|_| panic!("{name} must be a number, not {text:?}")))
}

async fn crash_run(
    name: &str,
    (rig, work): (Rig, Work),
    restart: Option<Restart>,
    flags: [&'static str; 2],
    rounds: usize,
) -> Vec<Violation> {
    let (seed, start) = (setting("CRASH_SEED").unwrap_or(1), Instant::now());
    let mut cluster = Cluster::start(rig, work, restart, flags).await;
    let clients = cluster.clients.clone();

    // However the kills fall, two keys that no client comes back for lose their owner.
    for side in ["before", "after"] {
        let request = || match work {
            Work::Orders => order(side, &format!("{side}:charge=hold")),
            _ => switched(side, &format!("{side}=hold")),
        };
        cluster.servers[0].as_ref().unwrap().hold_request(request).await;
    }
    let begin = |number, random| clients.begin(number, random, Clients::retry);
    let told = cluster.weather(rounds, Rng::with_seed(seed), begin).await;
    let (kills, restarts) = (cluster.kills, cluster.restarts);

    // From here on nothing runs, and only what is on disk is known.
    cluster.strike(&[0, 1], true).await;
    let books = Books::read(&cluster.rig, &clients, told).await;
    let (violations, log) = (books.audit(), cluster.rig.log());
    let settled = |action: &str| {
        let action = format!("action={action:?}");
        log.lines().filter(|it| it.contains(&action) && it.contains("result=\"written\"")).count()
    };
    let recovery = match work {
        Work::Orders => format!("{} resumed", books.retried),
        _ => {
            format!(
                "reconciled {} as applied and {} as not applied",
                settled("applied"),
                settled("not_applied")
            )
        }
    };
    println!(
        "{name}, seed {seed}: {books}, {kills} server kills, {restarts} store restarts, {recovery}, \
         {} violations, {:.0?}",
        violations.len(),
        start.elapsed(),
    );
    violations
}

fn rounds() -> usize {
    setting("CRASH_ROUNDS").unwrap_or(3)
}

async fn keeps_the_promise(name: &str, rig: Rig, restart: Option<Restart>) {
    let work = if rig.is_transactional { Work::TransactionalCharges } else { Work::Charges };
    assert_eq!(crash_run(name, (rig, work), restart, [""; 2], rounds()).await, []);
}

#[tokio::test]
async fn sqlite_keeps_the_promise() {
    keeps_the_promise("SQLite", Rig::new(sqlite_url().await), None).await;
}

#[tokio::test]
async fn redis_keeps_the_promise() {
    let redis = RedisServer::start(&[]);
    keeps_the_promise("Redis", Rig::new(redis.url()), Some(Arc::new(move || redis.restart())))
        .await;
}

#[tokio::test]
async fn postgres_keeps_the_promise() {
    let postgres = PostgresServer::start(&[]);
    let rig = Rig::new(postgres.url());
    keeps_the_promise("PostgreSQL", rig, Some(Arc::new(move || postgres.restart()))).await;
}

#[tokio::test]
async fn transactional_mode_keeps_the_promise() {
    let postgres = PostgresServer::start(&[]);
    let rig = Rig::transactional(postgres.url());
    keeps_the_promise("transactional", rig, Some(Arc::new(move || postgres.restart()))).await;
}

#[tokio::test]
async fn memory_stores_which_share_and_keep_nothing_are_caught() {
    let charges = (Rig::new("memory"), Work::Charges);
    let violations = crash_run("memory (must fail)", charges, None, [""; 2], 1).await;
    assert!(violations.iter().any(|violation| matches!(violation, Violation::Doubled(_))));
    assert!(violations.iter().any(|violation| matches!(violation, Violation::Unrecorded(_))));
    assert!(violations.iter().any(|violation| matches!(violation, Violation::NotReplayed(_))));
}
