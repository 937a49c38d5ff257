//! Compares the effects, the records and what clients were told.

use std::{collections::BTreeMap, fmt};

use axum::body::Body;
use fastrand::Rng;
use futures_util::{StreamExt, stream};
use http::Request;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::clients::{Clients, Name, Told, Work};
use crate::{
    processes::rig::{Effect, Rig, admin, id_in},
    support::{Answer, PATIENCE, eventually, millis},
};

#[derive(Clone, Default)]
pub(super) struct Books {
    told: Vec<Told>,
    /// The steps that each operation must have run, if the operations are orders.
    steps: &'static [&'static str],
    /// The step and its key, for each call and each row of an order.
    calls: BTreeMap<Name, Vec<(String, Option<String>)>>,
    /// The ids of each operation's charges.
    effects: BTreeMap<Name, Vec<String>>,
    /// The state of each record.
    records: BTreeMap<Name, String>,
    /// How many operations took more than one attempt.
    pub(super) retried: usize,
    /// The id that each operation with an effect replays at the end, if it replays.
    replays: BTreeMap<Name, Option<String>>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Violation {
    /// There is more than one charge or order, or a step was repeated with another key.
    Doubled(Name),
    /// A client was told of an effect that is not there.
    Lost(Name),
    /// A retry does not get the effect's response.
    NotReplayed(Name),
    /// An effect has no committed record.
    Unrecorded(Name),
    /// A committed record has no effect.
    Invented(Name),
    /// An order has run some of its steps, and not all.
    HalfDone(Name),
    Unsettled(Name),
    WrongAnswer(Name, String),
}

impl Books {
    /// The records are read before any retry is sent, so only the sweep or the finisher can have
    /// settled them.
    pub(super) async fn read(rig: &Rig, clients: &Clients, told: Vec<Told>) -> Self {
        let (records, retried) = settled_records(clients).await;
        let mut books = Self { told, records, retried, ..Self::default() };
        let effects = if clients.work == Work::Orders {
            books.steps = rig.steps();
            rig.effects_of_orders().await
        } else {
            rig.effects().await
        };
        for Effect { id, tenant, key, step, r#ref } in effects {
            let name = (tenant, key.unwrap());
            if step.as_ref().is_none_or(|step| step == "charge") {
                books.effects.entry(name.clone()).or_default().push(id);
            }
            if let Some(step) = step {
                books.calls.entry(name).or_default().push((step, r#ref));
            }
        }
        let replay = async |(n, name): (usize, &Name)| {
            let request = || clients.work.request(name, &mut Rng::with_seed(0));
            let answer = ask(clients, n % 2, request).await;
            (name.clone(), (answer.gist() == "201 replay").then(|| id_in(&answer)))
        };
        let replays = stream::iter(books.effects.keys().enumerate()).map(replay);
        books.replays = replays.buffer_unordered(16).collect().await;
        books
    }

    pub(super) fn audit(&self) -> Vec<Violation> {
        use Violation::*;
        let mut found = Vec::new();
        let mut check = |holds: bool, violation: fn(Name) -> Violation, name: &Name| {
            found.extend((!holds).then(|| violation(name.clone())));
        };
        for (name, ids) in &self.effects {
            check(ids.len() == 1, Doubled, name);
            check(self.records.get(name).is_some_and(|s| s == "committed"), Unrecorded, name);
            check(self.replays[name].as_ref() == ids.first(), NotReplayed, name);
        }
        for (name, calls) in &self.calls {
            for &step in self.steps {
                let keys: Vec<_> = calls.iter().filter(|call| call.0 == step).collect();
                check(!keys.is_empty(), HalfDone, name);
                check(keys.iter().all(|key| *key == keys[0]), Doubled, name);
                check(step != "order" || keys.len() <= 1, Doubled, name);
            }
        }
        for (name, state) in &self.records {
            check(is_settled(state), Unsettled, name);
            check(state != "committed" || self.effects.contains_key(name), Invented, name);
        }
        for Told { name, ids, .. } in &self.told {
            let effects = self.effects.get(name).map_or(&[][..], Vec::as_slice);
            check(ids.iter().all(|id| effects.contains(id)), Lost, name);
        }
        for Told { name, wrongs, .. } in &self.told {
            found.extend(wrongs.iter().map(|answer| WrongAnswer(name.clone(), answer.clone())));
        }
        found
    }
}

impl fmt::Display for Books {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (all, effects) = (self.told.len(), self.effects.values().flatten().count());
        let acknowledged = self.told.iter().filter(|told| !told.ids.is_empty()).count();
        let cut_off: usize = self.told.iter().map(|told| told.cut_off).sum();
        write!(f, "{all} operations ({acknowledged} acknowledged), {effects} effects, ")?;
        write!(f, "{cut_off} requests cut off")?;
        for &step in self.steps {
            let calls = self.calls.values().flatten().filter(|call| call.0 == step).count();
            write!(f, ", {calls} of {step}")?;
        }
        Ok(())
    }
}

/// The state of each record, once all are settled or patience has run out, and how many were retried.
pub(super) async fn settled_records(clients: &Clients) -> (BTreeMap<Name, String>, usize) {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let (records, retried) = list(clients).await;
        if records.values().all(|state| is_settled(state)) || Instant::now() >= deadline {
            return (records, retried);
        }
        sleep(millis(200)).await;
    }
}

async fn list(clients: &Clients) -> (BTreeMap<Name, String>, usize) {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let (mut records, mut retried, mut cursor) = (BTreeMap::new(), 0, String::new());
    loop {
        let route = format!("records?limit=1000&cursor={cursor}");
        let page = ask(clients, 0, || admin(&route)).await.json();
        for item in page["items"].as_array().unwrap() {
            records.insert((text(&item["scope"]), text(&item["key"])), text(&item["state"]));
            retried += usize::from(item["attempts"].as_u64().unwrap() > 1);
        }
        match &page["next"] {
            Value::Null => return (records, retried),
            next => cursor = text(next),
        }
    }
}

pub(super) fn is_settled(state: &str) -> bool {
    matches!(state, "committed" | "failed" | "cancelled")
}

/// A loaded machine may make the store time out.
async fn ask(clients: &Clients, server: usize, request: impl Fn() -> Request<Body>) -> Answer {
    let ask = async || clients.send(server, request()).await.filter(|answer| answer.status != 503);
    eventually("an answer", ask).await
}

#[test]
fn each_kind_of_violation_is_found() {
    use Violation::*;
    let name = || ("acme".to_owned(), "k".to_owned());
    let call = |step: &str, key: &str| (step.to_owned(), Some(key.to_owned()));
    let sound = Books {
        told: vec![Told { name: name(), ids: vec!["1".into()], ..Told::default() }],
        steps: &["reserve", "order"],
        calls: [(name(), vec![call("reserve", "a"), call("reserve", "a"), call("order", "")])]
            .into(),
        effects: [(name(), vec!["1".into()])].into(),
        records: [(name(), "committed".into())].into(),
        retried: 0,
        replays: [(name(), Some("1".into()))].into(),
    };
    let audit_after = |damage: &dyn Fn(&mut Books)| {
        let mut books = sound.clone();
        damage(&mut books);
        books.audit()
    };
    assert_eq!(sound.audit(), []);
    let doubled = audit_after(&|books| books.effects.get_mut(&name()).unwrap().push("2".into()));
    assert_eq!(doubled, [Doubled(name())]);
    assert_eq!(audit_after(&|books| books.effects.clear()), [Invented(name()), Lost(name())]);
    assert_eq!(audit_after(&|books| books.told[0].ids.push("2".into())), [Lost(name())]);
    assert_eq!(audit_after(&|books| books.records.clear()), [Unrecorded(name())]);
    let other_replay = audit_after(&|books| _ = books.replays.insert(name(), Some("2".into())));
    assert_eq!(other_replay, [NotReplayed(name())]);
    let unknown = audit_after(&|books| _ = books.records.insert(name(), "unconfirmed".into()));
    assert_eq!(unknown, [Unrecorded(name()), Unsettled(name())]);
    for extra in [call("reserve", "b"), call("order", "")] {
        let again = audit_after(&|books| books.calls.get_mut(&name()).unwrap().push(extra.clone()));
        assert_eq!(again, [Doubled(name())]);
    }
    let half_done = audit_after(&|books| _ = books.calls.get_mut(&name()).unwrap().pop());
    assert_eq!(half_done, [HalfDone(name())]);
    let waiting = audit_after(&|books| _ = books.records.insert(name(), "interrupted".into()));
    assert_eq!(waiting, [Unrecorded(name()), Unsettled(name())]);
    let refused = audit_after(&|books| books.told[0].wrongs.push("409".into()));
    assert_eq!(refused, [WrongAnswer(name(), "409".into())]);
}
