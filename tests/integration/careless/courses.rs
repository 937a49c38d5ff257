//! A resumed handler takes the same course or stops visibly, and its client is told what happens.

use futures_util::FutureExt;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::*;

#[tokio::test]
async fn no_answer_ends_an_operation_without_reaching_its_effects() {
    for early in [200, 402, 409, 422] {
        let (app, world, layer) = resumable(move |run, steps, world| async move {
            if run == 2 {
                return Ok((StatusCode::from_u16(early).unwrap(), Extension(Effect::Committed))
                    .into_response());
            }
            step(&steps, &world, "charge").await?;
            flaky(&steps, &world, "ticket", run, 502).await.map(|()| created(run))
        });
        assert_eq!(app.gist(keyed("k")).await, "502 ran");
        let answer = app.send(keyed("k")).await;
        assert_eq!(answer.gist(), "500 INTERRUPTED");
        assert_eq!(answer.json()["error"]["details"]["step"], "charge");
        assert_eq!(state(&layer).await, Some(State::Interrupted));
        assert_eq!(
            (app.gist(keyed("k")).await, world.effects()),
            ("201 ran".into(), "charge ticket".into())
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_first_step_that_was_cut_off_by_a_crash_is_not_overlooked() {
    let (store, gate) = (MemoryStore::new(), Gate::new());
    let (link, held) = (Faulty::new(store.clone()), gate.clone());
    let crashing = App::with(&layer(link.clone()).resumable(), move |_, request| {
        let (steps, passed) = (attempt_of(&request).steps(), held.pass());
        async move { steps.repeatable("charge", async |_| passed.map(Outcome::Ok).await).await }
    });
    let _dead = tokio::spawn(crashing.send(keyed("k")));
    gate.reached_by(1).await;
    link.always(Fault::Hang);
    sleep(secs(31)).await;
    let taken = App::with(&layer(store).resumable(), async |_, request| {
        let _steps = attempt_of(&request).steps();
        StatusCode::CONFLICT
    });
    assert_eq!(taken.gist(keyed("k")).await, "500 INTERRUPTED");
}

#[tokio::test]
async fn an_operation_that_will_go_on_is_never_answered_with_a_steps_4xx() {
    for status in [402, 404, 409, 422, 429] {
        let (app, world, _) = resumable(move |run, steps, world| async move {
            step(&steps, &world, "charge").await?;
            flaky(&steps, &world, "order", run, status).await
        });
        assert_eq!(gists(&app.router).await, ["500 INTERRUPTED", "200 ran"], "{status}");
        assert_eq!(world.effects(), "charge order");
    }
}

#[tokio::test]
async fn a_handler_can_state_that_a_failed_step_is_the_end() {
    let (app, ..) = resumable(async |run, steps, world| {
        step(&steps, &world, "charge").await.unwrap();
        (Extension(Effect::Committed), flaky(&steps, &world, "order", run, 409).await)
    });
    assert_eq!(gists(&app.router).await, ["409 ran", "409 replay"]);
}

#[tokio::test(start_paused = true)]
async fn no_second_provider_is_tried_after_the_first_has_failed_or_been_given_up() {
    for hangs in [false, true] {
        let (app, world, _) = resumable(move |run, steps, world| async move {
            let first = steps.repeatable("first", async |_| match run {
                1 if hangs => std::future::pending().await,
                1 => Err(FAILED),
                _ => world.call("first").await,
            });
            if timeout(secs(1), first).await != Ok(Ok(())) {
                step(&steps, &world, "second").await?;
            }
            flaky(&steps, &world, "ship", run, 502).await
        });
        let answer = app.send(keyed("k")).await;
        assert!(answer.message().contains("make the failure a value"), "{answer:?}");
        assert_eq!(
            (app.gist(keyed("k")).await, world.effects()),
            ("200 ran".into(), "first ship".into())
        );
    }
}

/// What the first and the second attempt get of a step's value.
async fn seen_twice<T>(value: T) -> Vec<T>
where
    T: Serialize + serde::de::DeserializeOwned + Clone + Send + Sync + 'static,
{
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let (app, ..) = resumable(move |_, steps, _| {
        let (value, log) = (value.clone(), log.clone());
        async move {
            let value = steps.repeatable("value", async |_| Outcome::Ok(value)).await.unwrap();
            log.lock().unwrap().push(value);
            FAILED
        }
    });
    gists::<2>(&app.router).await;
    seen.lock().unwrap().clone()
}

#[tokio::test]
async fn every_attempt_sees_the_same_value() {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Lossy {
        #[serde(skip_serializing_if = "Vec::is_empty")]
        lines: Vec<u8>,
    }
    assert_eq!(seen_twice(Some(())).await, [None, None]);
    assert_eq!(seen_twice(Lossy { lines: Vec::new() }).await, []);
    let prices: Vec<f64> = (1..=1000).map(|cents| f64::from(cents) * 1.19 / 97.0).collect();
    assert!(seen_twice(prices.clone()).await == [prices.clone(), prices]);
}

#[tokio::test(start_paused = true)]
async fn steps_that_race_have_the_same_winner_in_every_attempt() {
    let (app, ..) = resumable(async |run, steps, world| {
        let order = Mutex::new(Vec::new());
        let quote = async |name: &'static str, delay| {
            steps
                .repeatable(name, async |_| sleep(millis(delay)).map(Outcome::Ok).await)
                .await
                .unwrap();
            order.lock().unwrap().push(name);
        };
        tokio::join!(biased; quote("slow", 30), quote("medium", 20), quote("fast", 10));
        let order = order.lock().unwrap().join(" ");
        flaky(&steps, &world, "book", run, 502).await.map(|()| order)
    });
    app.send(keyed("k")).await;
    assert_eq!(app.send(keyed("k")).await.body, "fast medium slow");
}

#[tokio::test(start_paused = true)]
async fn a_spawned_step_runs_before_its_202_counts() {
    let (app, world, _) = resumable(async |run, steps, world| {
        tokio::spawn(async move { flaky(&steps, &world, "send", run, 502).await });
        StatusCode::ACCEPTED
    });
    let answer = app.send(keyed("k")).await;
    assert!(answer.message().contains("spawned task"), "{answer:?}");
    assert_eq!(gists(&app.router).await, ["202 ran", "202 replay"]);
    assert_eq!(world.effects(), "send");
}

#[tokio::test(start_paused = true)]
async fn a_task_that_sits_on_the_steps_gets_the_caller_an_error() {
    let (app, world, _) = resumable(async |_, steps, world| {
        tokio::spawn(async move {
            sleep(secs(60)).await;
            step(&steps, &world, "send").await
        });
        StatusCode::ACCEPTED
    });
    assert!(app.send(keyed("k")).await.message().contains("spawned task"));
    sleep(secs(61)).await;
    assert_eq!(world.effects(), "");
}

#[cfg(feature = "sqlite")]
#[tokio::test]
async fn a_note_inside_a_transaction_step_fails_at_once() {
    use tower_idempotency::NoteError;

    let layer = layer(crate::servers::sqlite_store().await).resumable().lease(secs(3));
    let app = App::with(&layer, async |_, request| {
        let attempt = attempt_of(&request);
        let write = async |_: &mut sqlx::SqliteConnection| {
            Outcome::Ok(matches!(attempt.save_note("x").await, Err(NoteError::InTransaction)))
        };
        attempt.steps().transaction("order", write).await.map(|is_refused| is_refused.to_string())
    });
    assert_eq!(app.send(keyed("k")).await.body, "true");
}
