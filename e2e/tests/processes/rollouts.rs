//! Rolling deploys that turn on enforcing, sealing and new keys, while clients keep retrying.

use std::{
    collections::HashMap,
    process::Stdio,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use futures_util::future::{join_all, select};
use tokio::sync::RwLock;

use super::rig::{Rig, Sandbox, admin, id_in};
use crate::support::{Edit, eventually, keyed, post};

/// The flags for these keys of both kinds. Each key is one digit, 64 times.
fn keys(sealing: &str, fingerprints: &str) -> String {
    let flags = |flag: &str, digits: &str| -> String {
        digits.chars().map(|digit| format!(" {flag} {}", digit.to_string().repeat(64))).collect()
    };
    flags("--seal-key", sealing) + &flags("--fingerprint-key", fingerprints)
}

/// Two replicas behind a load balancer, which drains one before it is replaced.
struct Fleet<'a> {
    rig: &'a Rig,
    replicas: RwLock<[Sandbox; 2]>,
    served: AtomicUsize,
}

impl<'a> Fleet<'a> {
    async fn start(rig: &'a Rig, flags: &str) -> Self {
        let (first, second) = (rig.start(flags).await, rig.start(flags).await);
        Self { rig, replicas: RwLock::new([first, second]), served: 0.into() }
    }

    /// Replaces the replicas one at a time, and serves traffic in each state.
    async fn deploy(&self, flags: &str) {
        for place in 0..2 {
            let new = self.rig.start(flags).await;
            self.replicas.write().await[place] = new;
            let enough = self.served.load(SeqCst) + 24;
            eventually("traffic", async || (self.served.load(SeqCst) >= enough).then_some(()))
                .await;
        }
    }

    /// Has eight clients run `operation` on new keys for as long as `deploys` takes.
    async fn under_load(
        &self,
        operation: impl AsyncFn(&[Sandbox; 2], usize),
        deploys: impl Future<Output = ()>,
    ) {
        let next = AtomicUsize::new(0);
        let client = async |_| loop {
            operation(&*self.replicas.read().await, next.fetch_add(1, SeqCst)).await;
            self.served.fetch_add(1, SeqCst);
        };
        select(Box::pin(join_all((0..8).map(client))), Box::pin(deploys)).await;
    }
}

async fn effects_by_key(rig: &Rig) -> HashMap<String, usize> {
    let mut counts = HashMap::new();
    for effect in rig.effects().await {
        *counts.entry(effect.key.unwrap()).or_default() += 1;
    }
    counts
}

on_durable_stores! {
    async fn both_kinds_of_key_rotate_under_load_with_no_conflict_refusal_or_second_run(rig) {
        assert_eq!(rig.start("").await.gist(keyed("unsealed")).await, "201 ran");
        let fleet = Fleet::start(&rig, &keys("1", "a")).await;
        assert_eq!(fleet.replicas.read().await[0].gist(keyed("first")).await, "201 ran");
        let respelled = |key: &str| keyed(key).carrying(r#"{"currency":"eur","amount":1e2}"#);
        let operation = async |replicas: &[Sandbox; 2], n: usize| {
            let (key, this, other) = (n.to_string(), &replicas[n % 2], &replicas[(n + 1) % 2]);
            assert_eq!(this.gist(keyed(&key)).await, "201 ran");
            for key in [&*key, "first", "unsealed"] {
                assert_eq!(other.gist(respelled(key)).await, "201 replay", "{key}");
            }
        };
        fleet.under_load(operation, async {
            fleet.deploy(&keys("12", "ab")).await;
            fleet.deploy(&keys("21", "ba")).await;
            eventually("every record under the new key", async || {
                let answer = fleet.replicas.read().await[0].send(admin("reseal").by("POST")).await;
                (answer.json()["kept"] == 0).then_some(())
            })
            .await;
            fleet.deploy(&keys("2", "b")).await;
        })
        .await;

        let effects = effects_by_key(&rig).await;
        assert!(effects.len() > 100 && effects.values().all(|&count| count == 1), "{effects:?}");
        let last = rig.start(&keys("2", "b")).await;
        for n in 0..100 {
            assert_eq!(last.gist(keyed(&n.to_string())).await, "201 replay");
        }
        assert!(!rig.log().contains("11111111") && !rig.log().contains("aaaaaaaa"));
    }

    async fn going_from_observing_to_enforcing_under_load_blocks_no_key_and_repeats_no_enforced_one(rig) {
        let fleet = Fleet::start(&rig, "--observe").await;
        let observed = rig.start("--observe").await;
        for request in [keyed("reused"), keyed("reused").carrying("{}"), keyed("failed").with("x-sandbox", "status=500")] {
            assert!(observed.gist(request).await.ends_with("ran"));
        }
        // An enforcing replica echoes the key. Its client's retries stay with it, as the manual asks.
        let enforced = std::sync::Mutex::new(Vec::new());
        let operation = async |replicas: &[Sandbox; 2], n: usize| {
            let (key, replica) = (n.to_string(), &replicas[n % 2]);
            let (first, retry) = (replica.send(keyed(&key)).await, replica.send(keyed(&key)).await);
            let is_enforced = first.header("idempotency-key").is_some();
            assert_eq!([first.gist(), retry.gist()], ["201 ran", if is_enforced { "201 replay" } else { "201 ran" }]);
            enforced.lock().unwrap().extend(is_enforced.then(|| (key, id_in(&first))));
        };
        fleet.under_load(operation, fleet.deploy("")).await;

        let (last, enforced) = (rig.start("").await, enforced.into_inner().unwrap());
        let effects = effects_by_key(&rig).await;
        assert!(enforced.len() >= 24);
        for (key, id) in enforced {
            assert_eq!((id_in(&last.send(keyed(&key)).await), effects[&key]), (id, 1));
        }
        for key in ["reused", "failed"] {
            assert_eq!(last.gist(keyed(key)).await, "201 ran");
        }
        assert_eq!(last.send(admin("records?state=unconfirmed")).await.json()["items"], serde_json::json!([]));
    }
}

#[tokio::test]
async fn the_sandbox_tells_what_became_of_a_key_and_which_field_differs() {
    let rig = Rig::new("memory");
    let server = rig.start(&keys("1", "a")).await;
    let status = async || server.send(post("/v1/keys/k", "").by("GET")).await;
    assert_eq!(status().await.status, 404);
    server.send(keyed("k")).await;
    assert_eq!(status().await.json()["state"], "committed");
    let conflict =
        server.send(keyed("k").carrying(r#"{"amount":1,"currency":"eur"}"#)).await.json();
    assert_eq!(
        conflict["error"]["details"]["differs_in"],
        serde_json::json!(["content", "/amount"])
    );
}

#[tokio::test]
async fn a_key_of_the_wrong_length_stops_the_sandbox_and_is_not_shown() {
    for flag in ["--seal-key", "--fingerprint-key"] {
        let flags = format!("{} {flag} {}", keys("1", "a"), "c".repeat(62));
        let output =
            Rig::new("memory").command(&flags).stderr(Stdio::piped()).output().await.unwrap();
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(
            !output.status.success() && error.contains(&format!("{flag}: key 2 is 31 bytes")),
            "{error}"
        );
        assert!(!error.contains("cccc"));
    }
}
