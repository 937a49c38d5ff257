//! Owners that are killed or stopped, and the reconciler that finds out what they did.

use tokio::time::{sleep, timeout};

use super::rig::{Pending, Rig, SHORT_LEASE, Sandbox, id_in, race, runs_among, switched};
use crate::support::{eventually, keyed, secs};

async fn short_lived(rig: &Rig) -> Sandbox {
    rig.start(&format!("--reconcile {SHORT_LEASE}")).await
}

/// Kills an owner at `switch`, and gives how many of the 16 retries that follow ran the charge.
async fn reruns_after_a_kill(rig: &Rig, switch: &str) -> usize {
    let (first, second) = rig.pair("--reconcile", "--reconcile").await;
    let owner = short_lived(rig).await;
    owner.hold("k", switch).await;
    owner.process.kill().await;
    runs_among(&race([&first, &second], "k").await, rig, "k").await
}

/// Stops `owner` while it sleeps before an effect, and returns once that sleep is due to end.
///
/// The signal may come after the effect, or while the owner has an SQLite file locked. Then it is
/// tried again with another key.
async fn stop_before_the_effect(rig: &Rig, owner: &Sandbox, other: &Sandbox) -> (String, Pending) {
    for seconds in 2..8 {
        let key = format!("k{seconds}");
        let pending = tokio::spawn(owner.try_send(switched(&key, &format!("before={seconds}000"))));
        eventually("a record", async || other.record(&key).await.is_object().then_some(())).await;
        owner.process.signal("STOP");
        sleep(secs(seconds)).await;
        let probe = timeout(secs(5), other.send(keyed(&format!("probe{seconds}")))).await;
        if probe.is_ok() && !pending.is_finished() && rig.ids(&key).await.is_empty() {
            return (key, pending);
        }
        owner.process.signal("CONT");
    }
    panic!("the owner was never stopped before its effect");
}

on_durable_stores! {
    async fn an_owner_killed_after_its_effect_has_that_payment_replayed(rig) {
        assert_eq!(reruns_after_a_kill(&rig, "after=hold").await, 0);
    }

    async fn an_owner_killed_before_its_effect_leads_to_one_new_run(rig) {
        assert_eq!(reruns_after_a_kill(&rig, "before=hold").await, 1);
    }

    async fn a_stopped_owner_that_is_continued_does_nothing_more(rig) {
        let (owner, other) = tokio::join!(short_lived(&rig), rig.start("--reconcile"));
        let (key, pending) = stop_before_the_effect(&rig, &owner, &other).await;
        let rerun = other.insist(&key).await;
        assert_eq!(rerun.gist(), "201 ran");
        let record = other.record(&key).await;

        owner.process.signal("CONT");
        let late = pending.await.unwrap().unwrap();
        // The second is the answer if the signal came before the claim's reply was read.
        assert!(matches!(late.code(), Some("RECONCILE_REQUIRED" | "STORE_UNAVAILABLE")), "{late:?}");
        owner.reaches("operations", 0).await;
        assert_eq!(other.record(&key).await, record);
        assert_eq!(owner.send(keyed(&key)).await.body, rerun.body);
        assert_eq!(rig.ids(&key).await, [id_in(&rerun)]);
    }
}
