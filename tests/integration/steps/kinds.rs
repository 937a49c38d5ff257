//! Repeatable and once steps, alone and side by side, and their bad input.

use std::{collections::HashMap, future::pending};

use futures_util::future::try_join_all;
use tokio::time::{sleep, timeout};
use tower_idempotency::{
    Code, Engine, Resolution,
    job::{Disposition, Job, JobError},
    operator::StepState,
};

use super::*;

on_every_store! {
    async fn finished_steps_return_their_values_and_an_unfinished_one_keeps_its_key(store) {
        let (layer, calls) = (layer(store).resumable(), Calls::default());
        let app = app(&layer, &calls, async |run, steps, calls| {
            let reserved = repeatable(&steps, &calls, "reserve").await?;
            let charged = once(&steps, &calls, "charge").await?;
            steps.repeatable("receipt", async |key| calls.make("receipt", key).and(fail_if(run == 1))).await?;
            Outcome::Ok(format!("{reserved} {charged}"))
        });
        assert_eq!((app.gist(keyed("k")).await.as_str(), state(&layer).await), ("500 ran", Some(State::Interrupted)));
        assert_eq!(app.gist(keyed("k").carrying("other")).await, "409 KEY_REUSED");
        assert_eq!(app.send(keyed("k")).await.body, "1 2");
        assert_eq!(app.gist(keyed("k")).await, "200 replay");

        assert_eq!(calls.names(), "reserve charge receipt receipt");
        let record = layer.engine().operator().record("acme", "k").await.unwrap().unwrap();
        assert!(calls.0.lock().unwrap().iter().all(|(name, key)| *key == record.derived_key(name)));
        assert!(record.steps().is_empty());
    }
}

#[tokio::test]
async fn one_steps_value_and_the_next_ones_intent_share_a_write() {
    let link = Faulty::new(MemoryStore::new());
    let app = app(&layer(link.clone()).resumable(), &Calls::default(), async |_, steps, calls| {
        once(&steps, &calls, "a").await?;
        once(&steps, &calls, "b").await?;
        try_join_all(["c", "d", "e"].map(|name| once(&steps, &calls, name))).await.map(drop)
    });
    assert_eq!(app.gist(keyed("k")).await, "200 ran");
    assert_eq!(link.calls(), [Call::Insert, Call::Renew, Call::Renew, Call::Renew, Call::Settle]);
}

#[tokio::test(start_paused = true)]
async fn a_once_step_waits_for_its_intent_and_never_runs_without_it() {
    let (link, calls) = (Faulty::new(MemoryStore::new()), Calls::default());
    let (layer, outage) = (layer(link.clone()).resumable(), link.clone());
    let app = app(&layer, &calls, move |run, steps, calls| {
        outage.always((run == 1).then_some(Fault::Refuse));
        async move { once(&steps, &calls, "charge").await.map(drop) }
    });
    assert_eq!(
        (app.gist(keyed("k")).await.as_str(), calls.names().as_str()),
        ("500 INTERRUPTED", "")
    );
    link.always(None);
    layer.drain().await;
    link.next(Call::Renew, Fault::Repeat);
    link.next(Call::Renew, Fault::LoseReply);
    assert_eq!(
        (app.gist(keyed("k")).await.as_str(), calls.names().as_str()),
        ("200 ran", "charge")
    );
}

/// The first attempt's charge fails, after it has or has not happened. The second one's look-up fails.
fn charging(layer: &IdempotencyLayer<MemoryStore>, calls: &Calls, happens: bool) -> App {
    app(layer, calls, move |run, steps, calls| async move {
        let charge = async |key: &str| match run {
            1 if happens => calls.make("charge", key).and(Err(FAILED)),
            1 => Err(FAILED),
            _ => calls.make("charge", key),
        };
        let find = async |key: &str| fail_if(run == 2).and_then(|()| calls.find(key));
        steps.once("charge", charge).or_find(secs(60), find).await.map(|number| number.to_string())
    })
}

#[tokio::test(start_paused = true)]
async fn a_look_up_that_finds_the_effect_gives_the_value_at_once() {
    let calls = Calls::default();
    let app = charging(&resumable(), &calls, true);
    assert_eq!([app.gist(keyed("k")).await, app.gist(keyed("k")).await], ["500 ran"; 2]);
    assert_eq!((app.send(keyed("k")).await.body, calls.names()), ("1".into(), "charge".into()));
}

#[tokio::test(start_paused = true)]
async fn an_absence_counts_only_after_the_quiet_period_which_retries_do_not_restart() {
    let calls = Calls::default();
    let app = charging(&resumable(), &calls, false);
    app.send(keyed("k")).await;
    sleep(secs(30)).await;
    app.send(keyed("k")).await;
    sleep(secs(20)).await;
    let early = app.send(keyed("k")).await;
    assert_names(&early, "500 RECONCILE_REQUIRED", "charge", "could still land");
    assert_eq!((early.header("retry-after"), calls.names().as_str()), (Some("10"), ""));
    sleep(secs(10)).await;
    assert_eq!(
        (app.gist(keyed("k")).await.as_str(), calls.names().as_str()),
        ("200 ran", "charge")
    );
}

#[tokio::test]
async fn without_a_look_up_a_failed_once_step_waits_for_an_operator_unless_nothing_was_sent() {
    let (layer, calls) = (resumable(), Calls::default());
    let app = app(&layer, &calls, async |run, steps, calls| {
        repeatable(&steps, &calls, "reserve").await?;
        let errors = [Err(StatusCode::SERVICE_UNAVAILABLE), Err(FAILED), Ok(())];
        steps.once("charge", async |_| errors[run - 1]).no_effect_if(|&error| error != FAILED).await
    });
    assert_eq!([app.gist(keyed("k")).await, app.gist(keyed("k")).await], ["503 ran", "500 ran"]);
    let blocked = app.send(keyed("k")).await;
    assert_names(&blocked, "500 RECONCILE_REQUIRED", "charge", "may have had its effect");
    assert_eq!((blocked.header("retry-after"), app.runs()), (None, 2));

    let operator = layer.engine().operator();
    let record = operator.record("acme", "k").await.unwrap().unwrap();
    let steps: Vec<_> = record.steps().iter().map(|step| (step.name(), step.state())).collect();
    assert_eq!(steps, [("reserve", StepState::Finished), ("charge", StepState::Unconfirmed)]);
    operator.resolve("acme", "k", record.version(), Resolution::NotApplied).await.unwrap();
    assert_eq!(
        (app.gist(keyed("k")).await.as_str(), calls.names().as_str()),
        ("200 ran", "reserve")
    );
}

#[tokio::test(start_paused = true)]
async fn a_step_that_is_dropped_midway_is_in_doubt() {
    let calls = Calls::default();
    let app = app(&resumable(), &calls, async |_, steps, calls| {
        let hang = async |key: &str| {
            calls.make("charge", key)?;
            pending().await
        };
        let charge = steps.once("charge", hang).or_find(secs(60), async |key| calls.find(key));
        timeout(secs(1), charge).await.map_err(|_| FAILED)?.map(drop)
    });
    assert_eq!([app.gist(keyed("k")).await, app.gist(keyed("k")).await], ["500 ran", "200 ran"]);
    assert_eq!(calls.names(), "charge");
}

#[tokio::test(start_paused = true)]
async fn branches_that_run_side_by_side_resume_in_any_order() {
    let calls = Calls::default();
    let app = app(&resumable(), &calls, async |run, steps, calls| {
        // The first attempt gets further on the right, and the second is quicker on the left.
        let left = async {
            let slow_failure = async |_: &str| {
                sleep(millis(if run == 1 { 400 } else { 0 })).await;
                fail_if(run == 1)
            };
            steps.repeatable("l1", slow_failure).await?;
            once(&steps, &calls, "l2").await
        };
        let right = async {
            sleep(millis(300)).await;
            once(&steps, &calls, "r1").await?;
            once(&steps, &calls, "r2").await
        };
        let (left, right) = tokio::join!(left, right);
        left.and(right).map(drop)
    });
    assert_eq!([app.gist(keyed("k")).await, app.gist(keyed("k")).await], ["500 ran", "200 ran"]);
    assert_eq!(calls.names(), "r1 r2 l2");
}

#[tokio::test(start_paused = true)]
async fn a_name_used_twice_stops_the_attempt_once_the_steps_beside_it_have_ended() {
    let (logs, layer, calls) = (Logs::capture(), resumable(), Calls::default());
    let app = app(&layer, &calls, async |_, steps, calls| {
        let slow = steps.once("slow", async |key| {
            sleep(secs(5)).await;
            calls.make("slow", key)
        });
        let twice = async {
            once(&steps, &calls, "item").await?;
            once(&steps, &calls, "item").await
        };
        tokio::try_join!(slow.into_future(), twice).map(drop)
    });
    for _ in 0..2 {
        assert_names(&app.send(keyed("k")).await, "500 INTERRUPTED", "item", "called twice");
    }
    assert_eq!(
        (calls.names().as_str(), state(&layer).await),
        ("item slow", Some(State::Interrupted))
    );
    assert_eq!(logs.lines_with(&["ERROR", "item", "called twice"]).len(), 2);
}

#[tokio::test]
async fn a_step_inside_a_step_is_refused() {
    let calls = Calls::default();
    let app = app(&resumable(), &calls, async |_, steps, calls| {
        steps.repeatable("outer", async |_| once(&steps, &calls, "inner").await).await.map(drop)
    });
    assert_names(&app.send(keyed("k")).await, "500 INTERRUPTED", "inner", "inside another step");
    assert_eq!(calls.names(), "");
}

#[tokio::test]
async fn a_full_journal_stops_the_next_step_before_it_runs() {
    let calls = Calls::default();
    let handler = async |_, steps, calls| {
        for name in ["a", "b", "c"] {
            once(&steps, &calls, name).await?;
        }
        Outcome::Ok(())
    };
    let small = resumable().journal_limits(2, 100);
    assert_names(
        &app(&small, &calls, handler).send(keyed("k")).await,
        "500 INTERRUPTED",
        "c",
        "2 steps",
    );
    assert_eq!(
        app(&small.journal_limits(3, 100), &calls, handler).gist(keyed("k")).await,
        "200 ran"
    );
    assert_eq!(calls.names(), "a b c");
}

#[tokio::test]
async fn a_step_whose_value_cannot_be_stored_has_still_happened() {
    for (is_large, cause) in [(true, "100 bytes"), (false, "no JSON form")] {
        let calls = Calls::default();
        let app =
            app(&resumable().journal_limits(9, 100), &calls, move |_, steps, calls| async move {
                let value = (
                    "x".repeat(200 * usize::from(is_large)),
                    HashMap::from_iter((!is_large).then_some(((1, 2), 3))),
                );
                steps
                    .repeatable("export", async |key| calls.make("export", key).map(|_| value))
                    .await
                    .map(|_: (String, HashMap<(u8, u8), u8>)| ())
            });
        assert_names(&app.send(keyed("k")).await, "500 RECONCILE_REQUIRED", "export", cause);
        assert_names(&app.send(keyed("k")).await, "500 RECONCILE_REQUIRED", "export", "");
        assert_eq!(calls.names(), "export");
    }
}

#[tokio::test]
async fn steps_do_not_run_on_a_route_that_is_not_resumable() {
    let (layer, calls) = (layer(MemoryStore::new()), Calls::default());
    let app =
        app(&layer, &calls, async |_, steps, calls| once(&steps, &calls, "charge").await.map(drop));
    assert_names(&app.send(keyed("k")).await, "500 RECONCILE_REQUIRED", "charge", "not resumable");
    assert_eq!(calls.names(), "");

    #[cfg(feature = "axum")]
    {
        let router = axum::Router::new().fallback(async |_: Steps| ());
        let answer = send(&router.clone().layer(layer.clone()), keyed("j")).await;
        assert!(answer.status == 500 && answer.body.starts_with(b"Nothing ran"), "{answer:?}");
        assert_eq!(send(&router.layer(layer.resumable()), keyed("j")).await.gist(), "200 ran");
    }
}

#[tokio::test]
async fn a_transaction_step_needs_a_store_that_has_transactions() {
    let app = app(&resumable(), &Calls::default(), async |_, steps, _| {
        steps.transaction("order", async |_: &mut ()| Outcome::Ok(())).await
    });
    assert_names(&app.send(keyed("k")).await, "500 INTERRUPTED", "order", "this store has none");
}

#[tokio::test]
async fn a_job_is_redelivered_until_its_steps_end_or_one_needs_a_person() {
    let (engine, calls) = (Engine::new(MemoryStore::new()).resumable(), Calls::default());
    let deliver = async |key: &'static str| {
        let calls = calls.clone();
        let work = async move |attempt: Attempt| {
            let steps = attempt.steps();
            steps.once("pay", async |k| calls.make(key, k).and(fail_if(key == "stuck"))).await?;
            fail_if(attempt.number() == 1)
        };
        engine.run(Job::bytes("acme", key, "").name("pay"), work).await
    };
    assert_eq!(deliver("fine").await.unwrap_err().disposition(), Disposition::Redeliver);
    assert!(!deliver("fine").await.unwrap().is_replay());
    assert_eq!(deliver("stuck").await.unwrap_err().disposition(), Disposition::DeadLetter);
    assert!(
        matches!(deliver("stuck").await, Err(JobError::Rejected(r)) if r.code() == Code::ReconcileRequired)
    );
    assert_eq!(calls.names(), "fine stuck");
}
