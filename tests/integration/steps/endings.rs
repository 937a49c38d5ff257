//! How a resumable attempt ends, before and after its first step.

use std::future::pending;

use axum::Extension;
use tokio::time::sleep;
use tower_idempotency::{Dialect, Effect, Record, Resolution};

use super::*;

#[tokio::test(start_paused = true)]
async fn only_a_response_that_is_stored_ends_an_operation_that_has_begun() {
    // A status of 0 is a panic, and of 1 an overrun.
    for (status, before, after) in [
        (422, None, State::Interrupted),
        (500, Some(State::Failed), State::Interrupted),
        (504, Some(State::Failed), State::Interrupted),
        (0, Some(State::Failed), State::Interrupted),
        (1, Some(State::Failed), State::Interrupted),
        (402, Some(State::Committed), State::Committed),
    ] {
        for (has_step, expected) in [(false, before), (true, Some(after))] {
            let layer = resumable();
            let app = app(&layer, &Calls::default(), move |_, steps, calls| async move {
                if has_step {
                    repeatable(&steps, &calls, "reserve").await.unwrap();
                }
                if status == 1 {
                    pending::<()>().await;
                }
                StatusCode::from_u16(status).unwrap()
            });
            let is_own = status > 1 && (status, has_step) != (422, true);
            let gist = if is_own { format!("{status} ran") } else { "500 INTERRUPTED".into() };
            assert_eq!(
                (app.gist(keyed("k")).await, state(&layer).await),
                (gist, expected),
                "{has_step}"
            );
        }
    }
}

#[tokio::test]
async fn a_refusal_that_is_marked_committed_ends_the_operation() {
    let app = app(&resumable(), &Calls::default(), async |_, steps, calls| {
        repeatable(&steps, &calls, "reserve").await.unwrap();
        (StatusCode::UNPROCESSABLE_ENTITY, Extension(Effect::Committed))
    });
    assert_eq!([app.gist(keyed("k")).await, app.gist(keyed("k")).await], ["422 ran", "422 replay"]);
}

#[tokio::test]
async fn no_answer_stands_while_a_once_step_is_in_doubt() {
    let layer = resumable();
    let app = app(&layer, &Calls::default(), async |_, steps, _| {
        let charge =
            steps.once("charge", async |_| fail_if(true)).or_find(secs(0), async |_| Ok(None));
        charge.await.map_err(|_| StatusCode::PAYMENT_REQUIRED)
    });
    for _ in 0..2 {
        assert_names(&app.send(keyed("k")).await, "500 RECONCILE_REQUIRED", "charge", "operator");
    }
    assert_eq!((state(&layer).await, app.runs()), (Some(State::Unconfirmed), 1));
}

#[tokio::test(start_paused = true)]
async fn a_crash_binds_the_key_even_if_no_step_was_recorded() {
    let store = MemoryStore::new();
    let link = Faulty::new(store.clone());
    let (crashing, gate) =
        App::gated(&layer(link.clone()).resumable().takes_steps("POST /v1/charges"));
    let _dead = tokio::spawn(crashing.send(keyed("k")));
    gate.reached_by(1).await;
    link.always(Fault::Hang);
    sleep(secs(31)).await;

    let layer = layer(store).resumable();
    let refusing = App::with(&layer, async |_, _| StatusCode::BAD_REQUEST);
    assert_eq!(
        (refusing.gist(keyed("k")).await.as_str(), state(&layer).await),
        ("400 ran", Some(State::Failed))
    );
    assert_eq!(refusing.gist(keyed("k").carrying("other")).await, "409 KEY_REUSED");
}

#[tokio::test(start_paused = true)]
async fn interruptions_count_towards_the_failure_limit_until_a_step_finishes() {
    let app = app(
        &resumable().failure_limit(2, secs(30)),
        &Calls::default(),
        async |run, steps, calls| {
            for name in ["a", "b", "c"].into_iter().take(run) {
                repeatable(&steps, &calls, name).await?;
            }
            fail_if(true)
        },
    );
    for _ in 0..4 {
        assert_eq!(app.gist(keyed("k")).await, "500 ran");
    }
    assert_eq!(app.gist(keyed("k")).await, "429 LIMIT_REACHED");
    sleep(secs(30)).await;
    assert_eq!(app.gist(keyed("k")).await, "500 ran");
}

#[tokio::test(start_paused = true)]
async fn only_a_resumable_claim_is_resumed_and_only_by_a_resumable_route() {
    let plain = layer(MemoryStore::new());
    let fail = async |_, steps: Steps, calls| {
        if steps.attempt().key() == "k" {
            repeatable(&steps, &calls, "a").await?;
        }
        fail_if(true)
    };
    let resumable = app(&plain.clone().resumable(), &Calls::default(), fail);
    app(&plain, &Calls::default(), fail).send(keyed("older")).await;
    assert_eq!(resumable.gist(keyed("older")).await, "500 RECONCILE_REQUIRED");

    resumable.send(keyed("k")).await;
    let frees_all = tower_idempotency::reconciler_fn(async |_: Record| {
        std::io::Result::Ok(Resolution::NotApplied)
    });
    let reconciled =
        App::new(&plain.reconciler("r", secs(0), frees_all.everything().adopt_older_records()));
    assert_eq!(
        (reconciled.gist(keyed("k")).await.as_str(), reconciled.runs()),
        ("500 RECONCILE_REQUIRED", 0)
    );
}

#[tokio::test]
async fn in_the_agentic_commerce_dialect_a_retry_after_a_5xx_runs_afresh() {
    let calls = Calls::default();
    let app =
        app(&resumable().dialect(Dialect::AgenticCommerce), &calls, async |run, steps, calls| {
            once(&steps, &calls, "charge").await.and(fail_if(run == 1))
        });
    assert_eq!([app.gist(keyed("k")).await, app.gist(keyed("k")).await], ["500 ran", "200 ran"]);
    assert_eq!(calls.names(), "charge");
}
