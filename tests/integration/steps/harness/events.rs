//! The crash harness delivers signals and cancels at every point, and audits undos.

use std::collections::BTreeSet;

use tower_idempotency::KeepRequests;

use super::*;

/// What is wrong with the shop under test.
#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    /// It takes a timeout for a yes.
    ShipsUnconfirmed,
    ForgetsTheRefund,
    /// Its refund is in a repeatable step, and the bank does not deduplicate.
    RepeatsTheRefund,
    /// Its webhook has an effect of its own.
    MailsFromTheWebhook,
    /// It says that its parcel needs no undo, though a step follows.
    DisownsTheParcel,
}

#[derive(Clone)]
struct Shop {
    flaw: Flaw,
    run: Run,
    calls: Calls,
}

impl Shop {
    async fn once(&self, steps: &Steps, name: &'static str) -> Outcome<usize> {
        let step = steps.once(name, async |key| self.call(name, key));
        step.or_find(secs(60), async |key| self.calls.find(key)).await
    }

    fn call(&self, name: &'static str, key: &str) -> Outcome<usize> {
        match name {
            "refund" => self.run.undid("charge"),
            _ => self.run.did(name),
        }
        self.calls.make(name, key)
    }

    async fn refund(self, steps: Steps) -> Outcome<usize> {
        match self.flaw {
            Flaw::ForgetsTheRefund => Ok(0),
            Flaw::RepeatsTheRefund => {
                steps.repeatable("refund", async |key| self.call("refund", key)).await
            }
            _ => self.once(&steps, "refund").await,
        }
    }

    async fn pay(self, steps: Steps) -> Outcome<StatusCode> {
        self.once(&steps, "charge").await?;
        let shop = self.clone();
        steps.on_undo("charge", move |steps| shop.refund(steps));
        let wait = steps.wait::<bool>("confirm", steps.attempt().key(), secs(366 * 86_400));
        let confirmed = wait.meanwhile(StatusCode::ACCEPTED).await;
        if !confirmed.unwrap_or(self.flaw == Flaw::ShipsUnconfirmed) {
            return steps.undo(StatusCode::PAYMENT_REQUIRED).await;
        }
        self.once(&steps, "ship").await?;
        if self.flaw == Flaw::DisownsTheParcel {
            steps.needs_no_undo("ship");
        }
        self.once(&steps, "receipt").await.map(|_| StatusCode::CREATED)
    }
}

/// Gives the status and the effects of each run.
async fn check(flaw: Flaw) -> Vec<String> {
    let mut ends = Vec::new();
    crash_at_every_point(async |run| {
        let calls = Calls::default();
        let layer =
            layer(run.store(MemoryStore::new())).resumable().keep_requests(KeepRequests::new());
        let shop = Shop { flaw, run: run.clone(), calls: calls.clone() };
        let app = app(&layer, &calls, move |_, steps, _| shop.clone().pay(steps));

        let is_confirmed = Arc::new(std::sync::OnceLock::new());
        let (engine, bank) = (layer.engine().clone(), is_confirmed.clone());
        run.signal(async move || {
            let is_first = bank.set(()).is_ok();
            engine.signal("acme", "confirm", "k", &true).await.unwrap();
            if flaw == Flaw::MailsFromTheWebhook {
                assert!(is_first, "the webhook mailed twice");
            }
        });
        let engine = layer.engine().clone();
        run.cancel(async move || _ = engine.cancel("acme", "k").await.unwrap());

        let status = run.send(app.router, request("k")).await.status();
        assert!(status != 201 || is_confirmed.get().is_some(), "it shipped unconfirmed");
        ends.push(format!("{} {}", status.as_u16(), calls.names()));
    })
    .await;
    ends
}

fn kinds(ends: &[String]) -> Vec<&str> {
    ends.iter().map(|end| end.trim_end()).collect::<BTreeSet<_>>().into_iter().collect()
}

async fn fault_of(flaw: Flaw) -> String {
    panic_of(check(flaw)).await
}

#[tokio::test(start_paused = true)]
async fn a_sound_payment_ends_whole_or_undone_whenever_it_is_signalled_or_cancelled() {
    let ends = check(Flaw::None).await;
    assert_eq!(
        kinds(&ends),
        ["201 charge ship receipt", "402 charge refund", "409", "409 charge refund"]
    );
    assert_eq!(ends[0], "201 charge ship receipt", "as usual, the signal comes during the wait");
}

#[cfg(feature = "sqlite")]
#[tokio::test]
async fn a_signal_waits_for_no_transaction_and_a_real_clock_for_no_deadline() {
    use tower_idempotency::store::sqlx::SqliteConnection;

    let (store, mut values) = (crate::servers::sqlite_store().await, Vec::new());
    crash_at_every_point(async |run| {
        let key = values.len().to_string();
        let engine = Engine::new(run.store(store.clone())).store_timeout(PATIENCE).resumable();
        let (sender, topic) = (engine.clone(), key.clone());
        run.signal(async move || _ = sender.signal("acme", "approve", topic, &7).await.unwrap());
        let work = async |attempt: Attempt| {
            let steps = attempt.steps();
            steps.transaction("order", async |_: &mut SqliteConnection| Outcome::Ok(())).await?;
            Outcome::Ok(steps.wait::<u8>("approve", attempt.key(), secs(86_400)).await)
        };
        let deliver = async || engine.run(Job::bytes("acme", &key, "").name("pay"), work).await;
        values.push(run.retry(deliver).await.into_value());
    })
    .await;
    assert_eq!(values.into_iter().collect::<BTreeSet<_>>(), [None, Some(7)].into());
}

#[tokio::test(start_paused = true)]
async fn a_signal_that_never_comes_shows_a_timeout_that_is_taken_for_a_yes() {
    assert_eq!(
        fault_of(Flaw::ShipsUnconfirmed).await,
        "the test failed without any crash, when signal 1 never came:\nit shipped unconfirmed"
    );
}

#[tokio::test(start_paused = true)]
async fn a_signal_that_comes_twice_shows_a_webhook_with_an_effect() {
    assert_eq!(
        fault_of(Flaw::MailsFromTheWebhook).await,
        "the test failed without any crash, when signal 1 came twice, first at point 1, just before \
         the write that claims the key:\nthe webhook mailed twice"
    );
}

#[tokio::test(start_paused = true)]
async fn an_effect_that_is_left_standing_is_reported() {
    let standing = "is left standing, though the operation was undone";
    let fault = fault_of(Flaw::ForgetsTheRefund).await;
    assert!(fault.ends_with(&format!("never came:\nthe effect \"charge\" {standing}")), "{fault}");

    let fault = fault_of(Flaw::DisownsTheParcel).await;
    assert!(fault.contains("when cancel 1 came at point"), "{fault}");
    assert!(fault.ends_with(&format!("the effect \"ship\" {standing}")), "{fault}");
}

#[tokio::test(start_paused = true)]
async fn a_crash_inside_an_undo_shows_a_refund_that_is_repeated() {
    let fault = fault_of(Flaw::RepeatsTheRefund).await;
    assert!(fault.starts_with("the test failed after a crash at point"), "{fault}");
    assert!(fault.ends_with("the effect \"charge\" was taken back 2 times"), "{fault}");
}
