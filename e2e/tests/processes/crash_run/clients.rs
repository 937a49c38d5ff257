//! Clients that retry, race themselves or give up, and remember what they were told.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use axum::body::Body;
use fastrand::Rng;
use http::Request;
use tokio::{
    sync::Semaphore,
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};

use crate::{
    processes::rig::{id_in, order, switched},
    support::{Answer, Client, Edit, PATIENCE, TENANT, millis},
};

/// What the clients ask for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Work {
    Charges,
    TransactionalCharges,
    Orders,
    Payments,
}

/// A tenant and a key.
pub(super) type Name = (String, String);

/// What the clients of one operation saw.
#[derive(Clone, Default)]
pub(super) struct Told {
    pub(super) name: Name,
    /// The id in each success.
    pub(super) ids: Vec<String>,
    /// Answers that no client should get, or the lack of one.
    pub(super) wrongs: Vec<String>,
    /// How many requests broke off without an answer.
    pub(super) cut_off: usize,
}

pub(super) struct Clients {
    /// A server is taken out before it is killed, since its port may then become a stranger's.
    servers: Mutex<[Option<Client>; 2]>,
    operations: Arc<Semaphore>,
    requests: Semaphore,
    pub(super) work: Work,
}

impl Clients {
    pub(super) fn new(work: Work) -> Self {
        // Orders meet more kills, and those that wait for a lease to lapse must leave room for others.
        let room = if matches!(work, Work::Orders | Work::Payments) { 256 } else { 64 };
        let (operations, requests) = (Arc::new(Semaphore::new(room)), Semaphore::new(24));
        Self { servers: Mutex::default(), operations, requests, work }
    }

    pub(super) fn route(&self, server: usize, client: Option<Client>) {
        self.servers.lock().unwrap()[server] = client;
    }

    /// Starts an operation, once there is room for it. Three tenants use each key.
    pub(super) async fn begin<Story: Future<Output: Send> + Send + 'static>(
        self: &Arc<Self>,
        number: usize,
        random: Rng,
        story: impl FnOnce(Arc<Self>, Name, Rng) -> Story,
    ) -> JoinHandle<Story::Output> {
        let room = self.operations.clone().acquire_owned().await;
        let name = (format!("tenant-{}", number % 3), format!("key-{}", number / 3));
        let story = story(self.clone(), name, random);
        tokio::spawn(async move {
            let _room = room;
            story.await
        })
    }

    /// The story of a charge or an order.
    pub(super) async fn retry(self: Arc<Self>, name: Name, mut random: Rng) -> Told {
        match random.u8(..10) {
            0 | 1 => self.abandon(name, random).await,
            2 | 3 => {
                let twin = self.insist(name.clone(), 0, random.fork());
                let (twin, mut told) = tokio::join!(twin, self.insist(name, 1, random));
                told.ids.extend(twin.ids);
                told.wrongs.extend(twin.wrongs);
                told.cut_off += twin.cut_off;
                told
            }
            _ => self.insist(name, random.usize(..2), random).await,
        }
    }

    /// Sends a request to `server`, or to the other one if that is down. `None` if it breaks off.
    pub(super) async fn send(&self, server: usize, request: Request<Body>) -> Option<Answer> {
        let _turn = self.requests.acquire().await;
        self.send_now(server, request).await
    }

    async fn send_now(&self, server: usize, request: Request<Body>) -> Option<Answer> {
        let servers = self.servers.lock().unwrap().clone();
        let client = servers[server].as_ref().or(servers[1 - server].as_ref())?;
        client.try_send(request).await.ok()
    }

    /// Sends once, may hang up before the answer, and never comes back.
    async fn abandon(&self, name: Name, mut random: Rng) -> Told {
        let _turn = self.requests.acquire().await;
        let answer = self.send_now(random.usize(..2), self.work.request(&name, &mut random));
        let mut told = Told { name, ..Told::default() };
        if let Ok(answer) = timeout(millis(random.u64(1..150)), answer).await {
            self.note(answer, &mut told);
        }
        told
    }

    async fn insist(&self, name: Name, mut server: usize, mut random: Rng) -> Told {
        let (mut told, deadline) =
            (Told { name, ..Told::default() }, Instant::now() + 2 * PATIENCE);
        let mut heard = BTreeMap::<_, usize>::new();
        loop {
            let answer = self.send(server, self.work.request(&told.name, &mut random)).await;
            *heard.entry(answer.as_ref().map_or("cut off".into(), Answer::gist)).or_default() += 1;
            self.note(answer, &mut told);
            if Instant::now() > deadline {
                told.wrongs.push(format!("no success in time, after {heard:?}"));
            }
            if !told.ids.is_empty() || !told.wrongs.is_empty() {
                return told;
            }
            sleep(millis(random.u64(20..400))).await;
            server = random.usize(..2);
        }
    }

    fn note(&self, answer: Option<Answer>, told: &mut Told) {
        let Some(answer) = answer else { return told.cut_off += 1 };
        match (answer.status, answer.code()) {
            (201, None) => told.ids.push(id_in(&answer)),
            (_, Some("IN_FLIGHT" | "STORE_UNAVAILABLE" | "LIMIT_REACHED")) => {}
            (_, Some("RECONCILE_REQUIRED")) if self.work == Work::Charges => {}
            (_, Some("INTERRUPTED")) if self.work == Work::Orders => {}
            // The handler's own answer, when a step is told to fail or an INSERT meets a killed database.
            (500, None) if self.work != Work::Charges => {}
            _ => told.wrongs.push(answer.gist()),
        }
    }
}

impl Work {
    /// Pauses on both sides of an effect give a kill somewhere to land. One order in 16 meets an error.
    pub(super) fn request(self, (tenant, key): &Name, random: &mut Rng) -> Request<Body> {
        let (before, after) = (random.u8(..20), random.u8(..20));
        if self != Self::Orders {
            return switched(key, &format!("before={before},after={after}")).with(TENANT, tenant);
        }
        let step = random.choice(["reserve", "charge", "order", "receipt"]).unwrap();
        // On SQLite, every other write waits for a transaction's pauses.
        let [before, after] = [before, after].map(|ms| if step == "order" { ms / 8 } else { ms });
        let switches = match random.u8(..32) {
            0 => format!("before:{step}=fail"),
            1 => format!("after:{step}=fail"),
            _ => format!("before:{step}={before},after:{step}={after}"),
        };
        order(key, &switches).with(TENANT, tenant)
    }
}
