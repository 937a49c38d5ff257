//! Clients that arrive at a fixed rate whatever the server does, each with a new key.

use std::{collections::HashMap, time::Duration};

use futures_util::{StreamExt, stream};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, interval},
};

use super::rig::{Rig, Sandbox, id_in};
use crate::support::{Answer, Client, eventually, keyed, secs};

/// Enough for all the requests of one store timeout, at 200 on each.
const CONNECTIONS: usize = 16;

/// One request, and its answer.
pub(super) struct Sent {
    pub(super) key: String,
    pub(super) at: Instant,
    pub(super) answered_at: Instant,
    pub(super) answer: Answer,
}

pub(super) struct Traffic {
    /// In the order of the answers.
    sent: watch::Sender<Vec<Sent>>,
    stop: watch::Sender<bool>,
    task: JoinSet<()>,
}

impl Traffic {
    pub(super) fn start(server: &Sandbox, per_second: u32) -> Self {
        let clients = [(); CONNECTIONS].map(|()| Client::http2(server.process.address));
        let mut traffic =
            Self { sent: Default::default(), stop: Default::default(), task: JoinSet::new() };
        let (sent, stop) = (traffic.sent.clone(), traffic.stop.subscribe());
        traffic.task.spawn(async move {
            let (mut requests, mut ticks) = (JoinSet::new(), interval(secs(1) / per_second));
            while !*stop.borrow() {
                ticks.tick().await;
                let (key, at, sent) =
                    (format!("k{}", requests.len()), Instant::now(), sent.clone());
                let answer = clients[requests.len() % CONNECTIONS].send(keyed(&key));
                requests.spawn(async move {
                    let (answer, answered_at) = (answer.await, Instant::now());
                    sent.send_modify(|all| all.push(Sent { key, at, answered_at, answer }));
                });
            }
            requests.join_all().await;
        });
        traffic
    }

    /// Waits until 50 requests that are sent from now on have been served in a row.
    pub(super) async fn is_served(&self) {
        let now = Instant::now();
        eventually("whole service", async || {
            let sent = self.sent.borrow();
            let last = sent.last_chunk::<50>()?;
            last.iter().all(|sent| sent.at > now && sent.answer.status == 201).then_some(())
        })
        .await;
    }

    /// Sends no more, and waits for the answers.
    pub(super) async fn stop(self) -> Vec<Sent> {
        self.stop.send_replace(true);
        self.task.join_all().await;
        self.sent.send_replace(Vec::new())
    }
}

/// How long after `moment` the last request was refused, or was answered after over a second.
pub(super) fn troubled_until(sent: &[Sent], moment: Instant) -> Duration {
    let troubled = |sent: &&Sent| sent.answer.status != 201 || sent.answered_at > sent.at + secs(1);
    sent.iter().filter(troubled).map(|sent| sent.answered_at - moment).max().unwrap_or_default()
}

/// Retries every request until it is served. Each key must then have one effect, which is the one
/// that any first answer named.
pub(super) async fn audit(rig: &Rig, server: &Sandbox, sent: &[Sent]) {
    let retries = stream::iter(sent).map(async |sent| id_in(&server.insist(&sent.key).await));
    let ids: Vec<_> = retries.buffered(32).collect().await;
    let mut effects = HashMap::<_, Vec<_>>::new();
    for effect in rig.effects().await {
        effects.entry(effect.key.unwrap()).or_default().push(effect.id);
    }
    for (sent, id) in sent.iter().zip(ids) {
        assert!(sent.answer.status != 201 || id_in(&sent.answer) == id, "{} ran again", sent.key);
        assert_eq!(effects[&sent.key], [id], "the effects of {}", sent.key);
    }
}
