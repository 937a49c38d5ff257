//! Sandbox servers that share a store and a ledger.

use std::{
    fs::{self, File},
    io::Write,
    ops::Deref,
    path::PathBuf,
};

use axum::{BoxError, body::Body};
use futures_util::future::join_all;
use http::Request;
use serde::Deserialize;
use serde_json::Value;
use sqlx::{Connection, PgConnection, SqliteConnection};
use tempfile::TempDir;
use tokio::{process::Command, task::JoinHandle};

use crate::{
    example::Example,
    support::{Answer, Client, Edit, eventually, keyed, post},
};

/// Short enough to wait for, and long enough to be renewed on a loaded machine.
pub(super) const SHORT_LEASE: &str = "--lease-ms 2000";

pub(super) struct Rig {
    pub(super) store: String,
    pub(super) is_transactional: bool,
    directory: TempDir,
}

/// One execution: a line of the ledger, or a row of `sandbox_payments`.
#[derive(Clone, Debug, Deserialize)]
pub(super) struct Effect {
    pub(super) id: String,
    pub(super) tenant: String,
    pub(super) key: Option<String>,
    /// The step of an order that it belongs to, and the step's key if it is a line.
    pub(super) step: Option<String>,
    pub(super) r#ref: Option<String>,
}

impl Rig {
    pub(super) fn new(store: impl Into<String>) -> Self {
        Self { store: store.into(), is_transactional: false, directory: TempDir::new().unwrap() }
    }

    pub(super) fn transactional(store: String) -> Self {
        Self { is_transactional: true, ..Self::new(store) }
    }

    /// A server's command. Its `flags` override the ones that every server here has.
    pub(super) fn command(&self, flags: &str) -> Command {
        let mut command = Example::command("sandbox");
        let log = File::options().create(true).append(true).open(self.directory.path().join("log"));
        command
            .args(["--store", &self.store, "--ledger"])
            .arg(self.ledger())
            .args(["--admin-token", "secret", "--store-timeout-ms", "60000"])
            .args(self.is_transactional.then_some("--transactional"))
            .args(flags.split_whitespace())
            .env("NO_COLOR", "1")
            .stderr(log.unwrap());
        command
    }

    pub(super) async fn start(&self, flags: &str) -> Sandbox {
        Sandbox::new(Example::run(&mut self.command(flags)).await)
    }

    /// Starts two servers at once.
    pub(super) async fn pair(&self, first: &str, second: &str) -> (Sandbox, Sandbox) {
        tokio::join!(self.start(first), self.start(second))
    }

    /// What all the servers have logged.
    pub(super) fn log(&self) -> String {
        fs::read_to_string(self.directory.path().join("log")).unwrap()
    }

    pub(super) fn append_to_ledger(&self, bytes: &[u8]) {
        let ledger = File::options().append(true).open(self.ledger());
        ledger.unwrap().write_all(bytes).unwrap();
    }

    pub(super) async fn effects(&self) -> Vec<Effect> {
        if self.is_transactional {
            return self.rows(None).await;
        }
        self.lines().into_iter().map(|(_, effect)| effect).collect()
    }

    /// Each line of the ledger, with the offset at which it ends.
    pub(super) fn lines(&self) -> Vec<(u64, Effect)> {
        let ledger = fs::read(self.ledger()).unwrap();
        let (mut end, mut lines) = (0, Vec::new());
        // A write that a kill cut short is no effect. It ends the file, or starts the next line.
        for line in ledger.split_inclusive(|&it| it == b'\n').filter(|it| it.ends_with(b"\n")) {
            end += line.len() as u64;
            let start = memchr::memmem::rfind(line, br#"{"id":"#).unwrap();
            lines.push((end, serde_json::from_slice(&line[start..]).unwrap()));
        }
        lines
    }

    pub(super) fn ledger(&self) -> PathBuf {
        self.directory.path().join("ledger")
    }

    /// The steps that an order has on this store.
    pub(super) fn steps(&self) -> &'static [&'static str] {
        match self.store.split(':').next() {
            Some("postgres" | "sqlite") => &["reserve", "charge", "order", "receipt"],
            _ => &["reserve", "charge", "receipt"],
        }
    }

    /// The ledger's lines, and then the rows that the step `order` has committed.
    pub(super) async fn effects_of_orders(&self) -> Vec<Effect> {
        let mut effects = self.effects().await;
        if self.steps().contains(&"order") {
            effects.extend(self.rows(Some("order")).await);
        }
        effects
    }

    async fn rows(&self, step: Option<&str>) -> Vec<Effect> {
        const ROWS: &str = "SELECT id, tenant, key FROM sandbox_payments";
        let rows = if self.store.starts_with("sqlite") {
            let mut database = SqliteConnection::connect(&self.store).await.unwrap();
            sqlx::query_as(ROWS).fetch_all(&mut database).await
        } else {
            let mut database = PgConnection::connect(&self.store).await.unwrap();
            sqlx::query_as(ROWS).fetch_all(&mut database).await
        };
        let effect =
            |(id, tenant, key)| Effect { id, tenant, key, step: step.map(Into::into), r#ref: None };
        rows.unwrap().into_iter().map(effect).collect()
    }

    /// The ids of one key's effects.
    pub(super) async fn ids(&self, key: &str) -> Vec<String> {
        let effects = self.effects().await.into_iter();
        effects
            .filter(|effect| effect.key.as_deref() == Some(key))
            .map(|effect| effect.id)
            .collect()
    }
}

/// One server, which is also its own client.
pub(super) struct Sandbox {
    pub(super) process: Example,
    client: Client,
}

impl Deref for Sandbox {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

pub(super) type Pending = JoinHandle<Result<Answer, BoxError>>;

impl Sandbox {
    pub(super) fn new(process: Example) -> Self {
        Self { client: process.client(), process }
    }

    pub(super) async fn gist(&self, request: Request<Body>) -> String {
        self.send(request).await.gist()
    }

    /// Starts a charge with the switch `before=hold` or `after=hold`, and waits until it is held.
    pub(super) async fn hold(&self, key: &str, switch: &str) -> Pending {
        self.hold_request(|| switched(key, switch)).await
    }

    /// The same for any request that has such a switch.
    pub(super) async fn hold_request(&self, request: impl Fn() -> Request<Body>) -> Pending {
        let send = || tokio::spawn(self.try_send(request()));
        let (held, mut pending) = (self.count("held").await, send());
        eventually("a held handler", async || {
            // On a loaded machine, a claim can take longer than a short lease.
            if pending.is_finished() {
                let answer = std::mem::replace(&mut pending, send()).await.unwrap().unwrap();
                assert_eq!(answer.gist(), "503 STORE_UNAVAILABLE");
            }
            (self.count("held").await > held).then_some(())
        })
        .await;
        pending
    }

    pub(super) async fn release(&self) {
        assert_eq!(self.send(post("/release", "")).await.status, 204);
    }

    /// How many handlers are `held`, or how many `operations` are running or waiting.
    pub(super) async fn count(&self, name: &str) -> usize {
        let status = self.send(post("/status", "").by("GET")).await.json();
        status[name].as_u64().unwrap() as usize
    }

    pub(super) async fn reaches(&self, name: &str, count: usize) {
        let what = format!("{count} {name}");
        eventually(&what, async || (self.count(name).await == count).then_some(())).await;
    }

    /// A key's record, or null.
    pub(super) async fn record(&self, key: &str) -> Value {
        let answer = self.send(admin(&format!("record?scope=acme&key={key}"))).await;
        assert!(matches!(answer.status, 200 | 404), "{answer:?}");
        if answer.status == 200 { answer.json() } else { Value::Null }
    }

    pub(super) async fn sees(&self, key: &str, state: &str) -> Value {
        let ask = async || Some(self.record(key).await).filter(|record| record["state"] == state);
        eventually(&format!("the state {state}"), ask).await
    }

    /// Retries a charge as a client would, until it is given.
    pub(super) async fn insist(&self, key: &str) -> Answer {
        eventually("a charge", async || {
            let answer = self.send(keyed(key)).await;
            assert!(answer.status == 201 || answer.header("retry-after").is_some(), "{answer:?}");
            (answer.status == 201).then_some(answer)
        })
        .await
    }
}

/// Sends a charge 16 times at once, to two servers.
pub(super) async fn race(servers: [&Sandbox; 2], key: &str) -> Vec<Answer> {
    join_all((0..16).map(|n| servers[n % 2].insist(key))).await
}

/// Checks that every answer is the key's only effect, and gives how many of them ran it.
pub(super) async fn runs_among(answers: &[Answer], rig: &Rig, key: &str) -> usize {
    let ids = rig.ids(key).await;
    for answer in answers {
        assert_eq!(ids, [id_in(answer)]);
    }
    answers.iter().filter(|answer| !answer.is_replay()).count()
}

pub(super) fn switched(key: &str, switches: &str) -> Request<Body> {
    keyed(key).with("x-sandbox", switches)
}

pub(super) fn order(key: &str, switches: &str) -> Request<Body> {
    switched(key, switches).at("/v1/orders")
}

pub(super) fn payment(key: &str, switches: &str) -> Request<Body> {
    switched(key, switches).at("/v1/payments")
}

/// `query` follows `key=`.
pub(super) fn confirmation(query: &str, ok: bool) -> Request<Body> {
    post(&format!("/v1/confirmations?key={query}"), format!(r#"{{"ok": {ok}}}"#))
}

/// A GET or a DELETE of a key.
pub(super) fn of_key(method: &str, key: &str) -> Request<Body> {
    post(&format!("/v1/keys/{key}"), "").by(method)
}

/// A GET of an operator route.
pub(super) fn admin(route: &str) -> Request<Body> {
    post(&format!("/admin/{route}"), "").by("GET").with("authorization", "Bearer secret")
}

pub(super) fn id_in(answer: &Answer) -> String {
    answer.json()["id"].as_str().unwrap_or_else(|| panic!("no id in {answer:?}")).to_owned()
}
