//! Handlers that meet the rules from an unusual side: by a task, a timeout, a wait or an undo.

use tokio::time::timeout;
use tower_idempotency::KeepRequests;

use super::*;

#[tokio::test(start_paused = true)]
async fn a_refusal_that_the_store_has_not_taken_is_not_told_while_a_finisher_could_go_on() {
    for (status, answer) in [(402, "500 INTERRUPTED"), (422, "500 INTERRUPTED"), (200, "200 ran")] {
        let store = Faulty::new(MemoryStore::new());
        let layer = layer(store.clone()).resumable().keep_requests(KeepRequests::new());
        let app = App::with(&layer, move |_, request| async move {
            let steps = attempt_of(&request).steps();
            steps.read("balance", async || Outcome::Ok(0)).await?;
            Outcome::Ok(StatusCode::from_u16(status).unwrap())
        });
        app.send(keyed("first")).await;
        store.next(Call::Settle, Fault::Refuse);
        assert_eq!(app.gist(keyed("k")).await, answer);
        layer.drain().await;
        assert_eq!(app.send(keyed("k")).await.status, status);
    }
}

#[tokio::test(start_paused = true)]
async fn a_read_does_not_keep_the_failure_limit_away() {
    let layer = layer(MemoryStore::new()).resumable().failure_limit(2, secs(60));
    let app = App::with(&layer, async |_, request| {
        let steps = attempt_of(&request).steps();
        steps.read("price", async || Outcome::Ok(1)).await.and(Err::<(), _>(FAILED))
    });
    assert_eq!(gists(&app.router).await, ["502 ran", "502 ran", "429 LIMIT_REACHED"]);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_built_on_the_fallback_for_a_read_that_timed_out() {
    let (app, world, _) = resumable(async |run, steps, world| {
        let delay = secs(if run == 1 { 5 } else { 0 });
        let discount = steps.read("price", async || {
            sleep(delay).await;
            Outcome::Ok(())
        });
        let is_discounted = timeout(secs(2), discount).await.is_ok();
        let price = if is_discounted { "80" } else { "100" };
        let charge = async |_: &str| {
            world.call(price).await?;
            if run == 1 { Err(FAILED) } else { Ok(()) }
        };
        steps.repeatable("charge", charge).await.map(|()| price)
    });
    app.send(keyed("k")).await;
    assert_eq!(app.send(keyed("k")).await.body, "80");
    assert_eq!(world.effects(), "80");
}

#[tokio::test(start_paused = true)]
async fn reads_may_race() {
    let (app, ..) = resumable(async |run, steps, world| {
        let quote = |name: &'static str, delay| {
            steps.read(name, async move || {
                sleep(millis(delay)).await;
                Outcome::Ok(name.to_owned())
            })
        };
        let winner = tokio::select! {
            biased;
            quote = quote("a", if run == 1 { 20 } else { 1 }) => quote?,
            quote = quote("b", 10) => quote?,
        };
        flaky(&steps, &world, "book", run, 502).await.map(|()| winner)
    });
    assert_eq!(app.gist(keyed("k")).await, "502 ran");
    assert_eq!(app.send(keyed("k")).await.body, "b");
}

#[tokio::test(start_paused = true)]
async fn a_task_that_is_given_the_attempt_runs_its_steps_before_the_202_counts() {
    let world = World::default();
    let seen = world.clone();
    let app = App::with(&layer(MemoryStore::new()).resumable(), move |_, request| {
        let (attempt, world) = (attempt_of(&request), world.clone());
        tokio::spawn(async move {
            sleep(millis(5)).await;
            step(&attempt.steps(), &world, "send").await
        });
        async { StatusCode::ACCEPTED }
    });
    assert_eq!(gists(&app.router).await, ["202 ran", "202 replay"]);
    assert_eq!(seen.effects(), "send");
}

#[tokio::test(start_paused = true)]
async fn a_spawned_step_that_fails_before_the_handler_answers_is_not_lost() {
    let (app, world, _) = resumable(async |run, steps, world| {
        tokio::spawn(async move { flaky(&steps, &world, "send", run, 502).await });
        sleep(millis(50)).await;
        StatusCode::ACCEPTED
    });
    assert_eq!(gists(&app.router).await, ["500 INTERRUPTED", "202 ran"]);
    assert_eq!(world.effects(), "send");
}

#[tokio::test]
async fn an_effect_that_is_over_before_it_is_awaited_frees_nothing() {
    let world = World::default();
    let seen = world.clone();
    let app = App::with(&layer(MemoryStore::new()), move |_, _| {
        let world = world.clone();
        async move {
            let charge =
                tokio::task::spawn_blocking(move || world.0.lock().unwrap().push("charge"));
            // As when the system runs the woken thread first.
            while !charge.is_finished() {
                std::thread::yield_now();
            }
            charge.await.unwrap();
            StatusCode::NOT_FOUND
        }
    });
    assert_eq!(gists(&app.router).await, ["404 ran", "404 replay"]);
    assert_eq!(seen.effects(), "charge");
}

#[tokio::test]
async fn a_token_check_or_a_limiter_that_takes_a_lock_blocks_nothing() {
    for status in [401, 403, 429] {
        let app = App::with(&layer(MemoryStore::new()), move |_, _| async move {
            let status = tokio::sync::Mutex::new(StatusCode::from_u16(status).unwrap());
            *status.lock().await
        });
        assert_eq!(gists(&app.router).await, [0; 2].map(|_| format!("{status} ran")));
    }
}

/// As [`resumable`], on a layer that can wait. Only the client's retries resume it.
fn waiting<Fut>(
    handler: impl Fn(usize, Steps, World) -> Fut + Clone + Send + Sync + 'static,
) -> (App, World, IdempotencyLayer<MemoryStore>)
where
    Fut: Future<Output: IntoResponse> + Send + 'static,
{
    let layer = layer(MemoryStore::new()).resumable().keep_requests(KeepRequests::new());
    let world = World::default();
    let seen = world.clone();
    let app = App::with(&layer, move |run, request| {
        handler(run, attempt_of(&request).steps(), world.clone())
    });
    (app, seen, layer)
}

fn undo_by(steps: &Steps, world: &World, name: &str, undo: &'static str) {
    let world = world.clone();
    steps.on_undo(name, async move |steps| step(&steps, &world, undo).await);
}

#[cfg(feature = "axum")]
#[tokio::test(start_paused = true)]
async fn no_spawned_task_goes_forward_once_the_undos_run() {
    for delay in [0, 20] {
        let (app, world, _) = waiting(move |_, steps, world| async move {
            step(&steps, &world, "charge").await?;
            let bank = world.clone();
            steps.on_undo("charge", async move |steps| {
                sleep(millis(50)).await;
                step(&steps, &bank, "refund").await
            });
            let own = steps.clone();
            tokio::spawn(async move {
                sleep(millis(delay)).await;
                step(&own, &world, "ship").await
            });
            steps.undo::<Outcome>(StatusCode::PAYMENT_REQUIRED).await
        });
        assert_eq!(app.gist(keyed("k")).await, "402 ran");
        assert_eq!(world.effects(), "charge refund");
    }
}

#[tokio::test(start_paused = true)]
async fn a_payment_that_came_by_a_signal_is_not_overlooked() {
    for early in [StatusCode::CONFLICT, FAILED] {
        let (app, world, layer) = waiting(move |run, steps, world| async move {
            if run == 2 {
                return Err(early);
            }
            steps.wait::<bool>("payment", "order-17", secs(600)).await;
            undo_by(&steps, &world, "payment", "refund");
            steps.sleep("cooling off", secs(600)).await;
            step(&steps, &world, "ship").await
        });
        layer.engine().signal("acme", "payment", "order-17", &true).await.unwrap();
        assert_eq!(app.gist(keyed("k")).await, "429 WAITING");
        layer.engine().cancel("acme", "k").await.unwrap();
        assert!(app.send(keyed("k")).await.status >= 500);
        assert_eq!(app.gist(keyed("k")).await, "409 CANCELLED");
        assert_eq!(world.effects(), "refund");
    }
}

#[tokio::test(start_paused = true)]
async fn no_cancel_ends_without_the_last_look_up_of_an_open_wait() {
    let (app, world, layer) = waiting(async |run, steps, world| {
        if run == 2 {
            return Err(FAILED);
        }
        let ask = async || Outcome::Ok((run > 1).then_some(true));
        steps.wait("payment", "order-17", secs(600)).or_find(secs(60), ask).await?;
        undo_by(&steps, &world, "payment", "refund");
        step(&steps, &world, "ship").await
    });
    app.send(keyed("k")).await;
    layer.engine().cancel("acme", "k").await.unwrap();
    assert_eq!(gists(&app.router).await, ["502 ran", "409 CANCELLED"]);
    assert_eq!(world.effects(), "refund");
}

#[tokio::test(start_paused = true)]
async fn a_refusal_in_front_of_the_handler_does_not_drop_an_operation_that_waits() {
    let (app, _, first) = waiting(async |_, steps, _| steps.sleep("until monday", secs(60)).await);
    app.send(keyed("k")).await;
    sleep(secs(61)).await;
    let restarted = layer(first.store().clone()).resumable().keep_requests(KeepRequests::new());
    let token_check = App::with(&restarted, async |_, _| StatusCode::UNAUTHORIZED);
    assert_eq!(token_check.gist(keyed("k")).await, "500 INTERRUPTED");
    assert_eq!(app.gist(keyed("k")).await, "200 ran");
}

#[tokio::test(start_paused = true)]
async fn a_step_that_fails_beside_a_wait_is_tried_again_before_that_ends() {
    let (app, world, _) = waiting(async |run, steps, world| {
        let approval = steps.wait::<bool>("approval", "order-17", secs(86_400));
        tokio::join!(approval, flaky(&steps, &world, "mail", run, 502)).1
    });
    assert_eq!(gists(&app.router).await, ["500 INTERRUPTED", "429 WAITING"]);
    assert_eq!(world.effects(), "mail");
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_is_dropped_because_another_has_parked_has_not_failed() {
    let (app, ..) = waiting(async |_, steps, _| {
        tokio::join!(steps.sleep("short", millis(90)), steps.sleep("long", secs(600)));
    });
    assert_eq!(app.gist(keyed("k")).await, "429 WAITING");
}

#[cfg(feature = "axum")]
#[tokio::test(start_paused = true)]
async fn an_undo_that_takes_no_step_runs_once() {
    for (is_heard, retry) in [(true, "402 ran"), (false, "500 RECONCILE_REQUIRED")] {
        let (app, world, _) = waiting(move |run, steps, world| async move {
            step(&steps, &world, "reserve").await?;
            let stock = world.clone();
            steps.on_undo("reserve", async move |it| flaky(&it, &stock, "release", run, 502).await);
            step(&steps, &world, "charge").await?;
            steps.on_undo("charge", async move |_| {
                world.call("refund").await?;
                is_heard.then_some(()).ok_or(FAILED)
            });
            steps.undo::<Outcome>(StatusCode::PAYMENT_REQUIRED).await
        });
        assert_eq!(gists::<2>(&app.router).await[1], retry);
        assert_eq!(world.effects().matches("refund").count(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_cancel_that_only_a_spawned_task_hears_of_does_not_end_with_the_charge_standing() {
    let (app, world, layer) = waiting(async |_, steps, world| {
        step(&steps, &world, "charge").await?;
        undo_by(&steps, &world, "charge", "refund");
        tokio::spawn(async move {
            sleep(millis(100)).await;
            step(&steps, &world, "ship").await
        });
        Outcome::Ok(StatusCode::ACCEPTED)
    });
    let answer = tokio::spawn(app.send(keyed("k")));
    sleep(millis(50)).await;
    layer.engine().cancel("acme", "k").await.unwrap();
    assert_eq!(answer.await.unwrap().gist(), "202 ran");
    assert_eq!(world.effects(), "charge ship");
}
