//! The crash run with payments. A third are refused and a third are cancelled, and the books must balance.

mod audit;
mod story;

use std::{collections::BTreeMap, sync::Arc};

use fastrand::Rng;
use tokio::time::Instant;

use self::{
    audit::{Account, Violation},
    story::{Fate, Story},
};
use super::{Cluster, Restart, Rig, Work, audit::settled_records, clients::Name, rounds, setting};
use crate::{
    processes::rig::{confirmation, payment},
    servers::{PostgresServer, RedisServer, sqlite_url},
    support::eventually,
};

/// This is [`story::DEADLINE`].
const FLAGS: &str = "--confirm-ms 5000";

async fn crash_run(
    store: &str,
    url: String,
    restart: Option<Restart>,
    rounds: usize,
) -> Vec<(Name, Violation)> {
    let (seed, start) = (setting("CRASH_SEED").unwrap_or(1), Instant::now());
    let mut cluster = Cluster::start(Rig::new(url), Work::Payments, restart, [FLAGS; 2]).await;
    let (clients, ledger) = (cluster.clients.clone(), cluster.rig.ledger());

    // However the kills fall, one payment loses its owner inside each of these steps.
    let server = cluster.servers[0].as_ref().unwrap();
    for (step, ok) in [("charge", true), ("ship", true), ("refund", false)] {
        let confirm =
            async || (server.send(confirmation(step, ok)).await.status == 200).then_some(());
        eventually("a confirmation", confirm).await;
        server.hold_request(|| payment(step, &format!("after:{step}=hold"))).await;
    }
    let begin = |number: usize, random| {
        // Each tenant meets each fate.
        let fate = [Fate::Paid, Fate::Refused, Fate::Cancelled][(number + number / 3) % 3];
        let ledger = ledger.clone();
        let story = move |clients, name, random| Story { clients, name, ledger }.tell(fate, random);
        clients.begin(number, random, story)
    };
    let heard = cluster.weather(rounds, Rng::with_seed(seed), begin).await;
    let (kills, restarts) = (cluster.kills, cluster.restarts);

    // From here on no client sends anything, and only what is on disk is known.
    cluster.strike(&[0, 1], true).await;
    let mut accounts = BTreeMap::<Name, Account>::new();
    for (name, heard) in heard {
        accounts.entry(name).or_default().heard = heard;
    }
    for (name, state) in settled_records(&clients).await.0 {
        accounts.entry(name).or_default().state = Some(state);
    }
    for (end, line) in cluster.rig.lines() {
        let name = (line.tenant.clone(), line.key.clone().unwrap());
        accounts.entry(name).or_default().lines.push((end, line));
    }
    let violations: Vec<_> = accounts
        .iter()
        .flat_map(|(name, account)| account.audit().into_iter().map(|it| (name.clone(), it)))
        .collect();

    let sum = |count: &dyn Fn(&Account) -> usize| accounts.values().map(count).sum::<usize>();
    let [charges, shipments, refunds] =
        ["charge", "ship", "refund"].map(|step| sum(&|it| it.calls(step).len()));
    let cancelled = sum(&|it| usize::from(it.heard.cancelled_at.is_some()));
    let waited = sum(&|it| usize::from(it.heard.has_waited));
    println!(
        "payments on {store}, seed {seed}: {} operations ({waited} seen waiting, {cancelled} cancelled), \
         {charges} charges, {shipments} shipments, {refunds} refunds, {} requests cut off, {kills} server \
         kills, {restarts} store restarts, {} violations, {:.0?}",
        accounts.len(),
        sum(&|it| it.heard.cut_off),
        violations.len(),
        start.elapsed(),
    );
    assert!(waited > 0 && cancelled > 0, "the run has not tested what it is for");
    violations
}

#[tokio::test]
async fn sqlite_balances() {
    assert_eq!(crash_run("SQLite", sqlite_url().await, None, rounds()).await, []);
}

#[tokio::test]
async fn redis_balances() {
    let redis = RedisServer::start(&[]);
    let url = redis.url();
    assert_eq!(
        crash_run("Redis", url, Some(Arc::new(move || redis.restart())), rounds()).await,
        []
    );
}

#[tokio::test]
async fn postgres_balances() {
    let postgres = PostgresServer::start(&[]);
    let (url, restart) = (postgres.url(), Arc::new(move || postgres.restart()));
    assert_eq!(crash_run("PostgreSQL", url, Some(restart), rounds()).await, []);
}

#[tokio::test]
async fn memory_stores_which_share_and_keep_nothing_are_caught() {
    let violations = crash_run("memory (must fail)", "memory".into(), None, 1).await;
    for expected in [Violation::Doubled, Violation::Unbalanced] {
        assert!(violations.iter().any(|(_, it)| *it == expected), "{expected:?}");
    }
}
