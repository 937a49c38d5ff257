//! A payment's client, its bank and whoever cancels it, each at times of their own.

use std::{
    fs,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::body::Body;
use fastrand::Rng;
use http::Request;
use tokio::time::{Instant, sleep};

use crate::{
    processes::{
        crash_run::clients::{Clients, Name},
        rig::{confirmation, id_in, of_key, payment},
    },
    support::{Answer, Edit, PATIENCE, TENANT, millis},
};

/// How long a payment waits for its confirmation.
pub(super) const DEADLINE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fate {
    Paid,
    /// The bank says no, or nothing.
    Refused,
    /// The bank says yes, and the client cancels.
    Cancelled,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum End {
    /// With the id of the charge.
    Shipped(String),
    Declined,
    Cancelled,
}

/// What the parties to one payment were told.
#[derive(Clone, Default)]
pub(super) struct Heard {
    /// The client's final answer, unless it gave up first.
    pub(super) end: Option<End>,
    /// Whether the client got a 202 or `WAITING`, after which the payment must end.
    pub(super) is_accepted: bool,
    pub(super) has_waited: bool,
    /// Whether a yes came in time, and nobody cancelled.
    pub(super) must_ship: bool,
    /// Whether no yes was sent, or it lost.
    pub(super) must_not_ship: bool,
    /// The length of the ledger just after a cancel was answered as final.
    pub(super) cancelled_at: Option<u64>,
    pub(super) is_cancel_too_late: bool,
    /// Answers that nobody should get, or the lack of one.
    pub(super) wrongs: Vec<String>,
    pub(super) cut_off: usize,
}

pub(super) struct Story {
    pub(super) clients: Arc<Clients>,
    pub(super) name: Name,
    pub(super) ledger: PathBuf,
}

impl Story {
    pub(super) async fn tell(self, fate: Fate, mut random: Rng) -> (Name, Heard) {
        let heard = Mutex::default();
        tokio::join!(
            self.pay(&heard, random.fork()),
            self.confirm(fate, &heard, random.fork()),
            self.cancel(fate, &heard, random.fork()),
        );
        (self.name, heard.into_inner().unwrap())
    }

    /// One client in five leaves after its first request, and one in three asks for a 202.
    async fn pay(&self, heard: &Mutex<Heard>, mut random: Rng) {
        let (leaves, prefers_async) = (random.u8(..5) == 0, random.u8(..3) == 0);
        sleep(millis(random.u64(..200))).await;
        let request = |random: &mut Rng| {
            let step = random.choice(["reserve", "charge", "ship", "refund", "release"]).unwrap();
            let switches = match random.u8(..32) {
                0 => format!("before:{step}=fail"),
                1 => format!("after:{step}=fail"),
                _ => format!("before:{step}={},after:{step}={}", random.u8(..40), random.u8(..40)),
            };
            let request = payment(&self.name.1, &switches);
            if prefers_async { request.with("prefer", "respond-async") } else { request }
        };
        self.repeat(heard, random, request, |answer, heard| {
            match (answer.status, answer.code()) {
                (201, None) => heard.end = Some(End::Shipped(id_in(answer))),
                (402, None) => heard.end = Some(End::Declined),
                (409, Some("CANCELLED")) => heard.end = Some(End::Cancelled),
                (202, _) => heard.is_accepted = true,
                (429, Some("WAITING")) => (heard.is_accepted, heard.has_waited) = (true, true),
                // The handler's own answer, when a step is told to fail.
                (500, None | Some("INTERRUPTED")) => {}
                _ => return None,
            }
            Some(leaves || heard.end.is_some())
        })
        .await;
    }

    /// One word in six goes only to the bank, where a look-up must find it.
    async fn confirm(&self, fate: Fate, heard: &Mutex<Heard>, mut random: Rng) {
        // The wait cannot have begun before this.
        let deadline = Instant::now() + DEADLINE;
        let (ok, is_silent) = (fate != Fate::Refused, random.u8(..6) == 0);
        heard.lock().unwrap().must_not_ship = !ok;
        if !ok && random.u8(..4) == 0 {
            return;
        }
        sleep(millis(random.u64(..2000))).await;
        let query = format!("{}&silent={is_silent}", self.name.1);
        let request = |_: &mut Rng| confirmation(&query, ok);
        self.repeat(heard, random, request, |answer, heard| {
            let is_in_time = !is_silent || Instant::now() < deadline;
            match answer.status {
                200 => heard.must_ship = fate == Fate::Paid && is_in_time,
                409 => heard.must_not_ship = true,
                503 => return Some(false),
                _ => return None,
            }
            Some(true)
        })
        .await;
    }

    async fn cancel(&self, fate: Fate, heard: &Mutex<Heard>, mut random: Rng) {
        if fate != Fate::Cancelled {
            return;
        }
        // Half of them race the first steps, and half the signal.
        let latest = if random.bool() { 400 } else { 2000 };
        sleep(millis(random.u64(..latest))).await;
        let request = |_: &mut Rng| of_key("DELETE", &self.name.1);
        self.repeat(heard, random, request, |answer, heard| {
            match answer.status {
                200 => heard.cancelled_at = Some(fs::metadata(&self.ledger).unwrap().len()),
                409 => heard.is_cancel_too_late = true,
                202 => return Some(false),
                _ => return None,
            }
            Some(true)
        })
        .await;
    }

    /// Sends to either server until `note` gives `true`. It gives `None` for an answer that is wrong.
    async fn repeat(
        &self,
        heard: &Mutex<Heard>,
        mut random: Rng,
        request: impl Fn(&mut Rng) -> Request<Body>,
        note: impl Fn(&Answer, &mut Heard) -> Option<bool>,
    ) {
        let (deadline, mut last) = (Instant::now() + 2 * PATIENCE, String::new());
        while Instant::now() < deadline {
            let request = request(&mut random).with(TENANT, &self.name.0);
            let what = format!("{} {}", request.method(), request.uri());
            match self.clients.send(random.usize(..2), request).await {
                None => heard.lock().unwrap().cut_off += 1,
                Some(answer) => {
                    last = format!("{what}: {}", answer.gist());
                    let heard = &mut *heard.lock().unwrap();
                    let is_busy = matches!(
                        answer.code(),
                        Some("IN_FLIGHT" | "STORE_UNAVAILABLE" | "LIMIT_REACHED")
                    );
                    match if is_busy { Some(false) } else { note(&answer, heard) } {
                        Some(true) => return,
                        Some(false) => {}
                        None => return heard.wrongs.push(format!("{last} {:?}", answer.body)),
                    }
                }
            }
            sleep(millis(random.u64(20..600))).await;
        }
        heard.lock().unwrap().wrongs.push(format!("no end in time, after {last}"));
    }
}
