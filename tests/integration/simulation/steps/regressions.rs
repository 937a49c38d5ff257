//! Faults in steps, each as its shortest story.

use std::sync::{Arc, Mutex};

use axum::{Extension, Router, routing::post};
use futures_util::FutureExt;
use http::StatusCode;
use tokio::time::{Instant, sleep};
use tower_idempotency::{
    Attempt, Code, Engine, KeepRequests, MemoryStore, Steps,
    job::{Job, JobError},
    operator::{State, StepState},
};

use crate::support::{Call, Edit, Fault, Faulty, keyed, layer, millis, secs, send};

/// The names of the steps that have had their effects.
#[derive(Clone, Default)]
struct Effects(Arc<Mutex<Vec<&'static str>>>);

impl Effects {
    async fn once(&self, steps: &Steps, name: &'static str) -> Result<(), ()> {
        let effect = async |_: &str| {
            self.0.lock().unwrap().push(name);
            Ok(())
        };
        steps.once(name, effect).await
    }

    fn names(&self) -> String {
        self.0.lock().unwrap().join(" ")
    }
}

/// A resumable engine, to which one job is delivered again and again.
struct Worker(Engine, Effects);

impl Worker {
    fn new() -> Self {
        Self(Engine::new(MemoryStore::new()).resumable(), Effects::default())
    }

    /// The error is the code of a rejection, or `None` for the handler's own.
    async fn run<F>(&self, work: fn(Steps, Effects) -> F) -> Result<(), Option<Code>>
    where
        F: Future<Output = Result<(), ()>> + Send + 'static,
    {
        let effects = self.1.clone();
        let work = move |attempt: Attempt| work(attempt.steps(), effects);
        match self.0.run(Job::bytes("acme", "k", "pay").name("pay"), work).await {
            Ok(_) => Ok(()),
            Err(JobError::Rejected(rejection)) => Err(Some(rejection.code())),
            Err(_) => Err(None),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_step_that_had_no_effect_does_not_run_after_its_other_name_has() {
    let worker = Worker::new();
    let refused = worker.run(|steps, _| async move {
        steps.once("pay", async |_| Err(())).no_effect_if(|()| true).await
    });
    assert_eq!(refused.await, Err(None));
    let old = worker
        .run(|steps, effects| async move { effects.once(&steps, "charge").await.and(Err(())) });
    assert_eq!(old.await, Err(None));

    let new = worker.run(|steps, effects| async move { effects.once(&steps, "pay").await });
    assert_eq!(new.await, Err(Some(Code::Interrupted)));
    assert_eq!(worker.1.names(), "charge");
}

#[tokio::test(start_paused = true)]
async fn a_rename_that_is_declared_late_finds_the_step_under_its_new_name() {
    let worker = Worker::new();
    let silent =
        worker.run(|steps, effects| async move { effects.once(&steps, "pay").await.and(Err(())) });
    assert_eq!(silent.await, Err(None));

    let declared = worker.run(|steps, effects| async move {
        effects.once(steps.renamed("charge", "pay"), "pay").await
    });
    assert_eq!(declared.await, Ok(()));
    assert_eq!(worker.1.names(), "pay");
}

#[tokio::test(start_paused = true)]
async fn a_branch_that_is_slow_to_reach_its_step_does_not_stop_its_operation_for_good() {
    let worker = Worker::new();
    let first =
        worker.run(|steps, effects| async move { effects.once(&steps, "slow").await.and(Err(())) });
    assert_eq!(first.await, Err(None));

    let both = |steps: Steps, effects: Effects| async move {
        let slow = async {
            sleep(secs(3)).await;
            effects.once(&steps, "slow").await
        };
        tokio::try_join!(effects.once(&steps, "quick"), slow).map(drop)
    };
    let stopped = Err(Some(Code::Interrupted));
    for expected in [stopped, stopped, Ok(())] {
        assert_eq!(worker.run(both).await, expected);
    }
    assert_eq!(worker.1.names(), "slow quick");
}

#[tokio::test(start_paused = true)]
async fn a_repeatable_step_that_is_running_is_not_stored_as_one_without_effect() {
    let worker = Worker::new();
    let running = worker.run(|steps, effects| async move {
        effects.once(&steps, "charge").await?;
        steps.repeatable("receipt", async |_| sleep(secs(2)).map(Ok).await).await
    });
    let stored = async {
        sleep(secs(1)).await;
        worker.0.operator().record("acme", "k").await.unwrap().unwrap().steps()[1].state()
    };
    assert_eq!(tokio::join!(running, stored), (Ok(()), StepState::Begun));
}

#[tokio::test(start_paused = true)]
async fn the_finisher_leaves_a_record_that_is_put_back_after_its_operation_has_expired() {
    let (memory, effects) = (MemoryStore::new(), Effects::default());
    let replica = |store: &Faulty, is_broken: bool| {
        let layer = layer(store.clone()).retention(Some(secs(100)));
        let layer = layer.resumable().keep_requests(KeepRequests::new());
        let (effects, store) = (effects.clone(), store.clone());
        let handler = async move |Extension(attempt): Extension<Attempt>| {
            let steps = attempt.steps();
            _ = steps.repeatable("reserve", async |_| Ok::<_, ()>(())).await;
            if is_broken {
                store.always(Fault::Refuse);
                return StatusCode::INTERNAL_SERVER_ERROR;
            }
            effects.once(&steps, "charge").await.unwrap();
            StatusCode::CREATED
        };
        (Router::new().fallback_service(post(handler)).layer(layer.clone()), layer)
    };
    let (cut_off, link) = (Faulty::new(memory.clone()), Faulty::new(memory));
    let ((stale, _), (router, layer)) = (replica(&cut_off, true), replica(&link, false));
    let _finisher = tokio::spawn(layer.finisher(router, secs(1)));

    assert_eq!(send(&stale, keyed("k")).await.status, 500);
    sleep(secs(200)).await;
    assert!(link.calls().contains(&Call::Settle));
    cut_off.always(None);
    sleep(secs(60)).await;

    let record = layer.engine().operator().record("acme", "k").await.unwrap().unwrap();
    assert_eq!((record.state(), &*effects.names()), (State::Interrupted, "charge"));
}

#[tokio::test(start_paused = true)]
async fn a_spawned_step_that_stops_its_attempt_is_answered_at_once() {
    let (worker, start) = (Worker::new(), Instant::now());
    let twice = worker.run(|steps, effects| async move {
        let twice = async move {
            effects.once(&steps, "charge").await?;
            sleep(millis(1)).await;
            effects.once(&steps, "charge").await
        };
        tokio::spawn(twice).await.unwrap()
    });
    assert_eq!(twice.await, Err(Some(Code::Interrupted)));
    assert_eq!(start.elapsed(), millis(1));
}

#[cfg(feature = "axum")]
#[tokio::test(start_paused = true)]
async fn a_refusal_that_is_not_recorded_is_withheld_because_its_operation_may_go_on() {
    for status in [StatusCode::NOT_FOUND, StatusCode::PAYMENT_REQUIRED] {
        let store = Faulty::new(MemoryStore::new());
        let layer = layer(store.clone()).resumable().keep_requests(KeepRequests::new());
        let router =
            Router::new().fallback_service(post(async move |_: Steps| status)).layer(layer);
        assert_eq!(send(&router, keyed("recorded")).await.status, status);

        // Were this process to die now, the finisher would find a claim to resume.
        store.next(Call::Settle, Fault::Refuse);
        assert_eq!(send(&router, keyed("k")).await.status, 500);
        sleep(secs(1)).await;
        assert_eq!(send(&router, keyed("k")).await.status, status);
    }
}

#[tokio::test(start_paused = true)]
async fn a_step_that_is_found_at_once_does_not_overtake_one_that_finished_before() {
    let worker = Worker::new();
    let race = |steps: Steps, effects: Effects| async move {
        let doubtful = async {
            let call = steps.once("doubtful", async |_| sleep(secs(1)).map(|()| Err(())).await);
            call.or_find(secs(1), async |_| Ok::<_, ()>(Some(()))).await?;
            effects.0.lock().unwrap().push("doubtful");
            Ok(())
        };
        let quick = async {
            steps.repeatable("quick", async |_| Ok::<_, ()>(())).await?;
            effects.0.lock().unwrap().push("quick");
            Ok(())
        };
        futures_util::future::try_join(doubtful, quick).await.and(Err(()))
    };
    for _ in 0..3 {
        assert_eq!(worker.run(race).await, Err(None));
    }
    assert_eq!(worker.1.names(), "quick quick doubtful quick doubtful");
}

#[cfg(feature = "sqlite")]
#[tokio::test]
async fn a_spawned_transaction_step_ends_with_its_attempt() {
    use tower_idempotency::store::sqlx::SqliteConnection;

    let engine = Engine::new(crate::servers::sqlite_store().await).resumable();
    let worker = Worker(engine, Effects::default());
    let failed = worker.run(|steps, _| async move {
        let (open, is_open) = tokio::sync::oneshot::channel();
        let endless = async |_: &mut SqliteConnection| {
            open.send(()).unwrap();
            std::future::pending::<Result<(), ()>>().await
        };
        tokio::spawn(async move { steps.transaction("order", endless).await });
        is_open.await.unwrap();
        Err(())
    });
    assert_eq!(tokio::time::timeout(crate::support::PATIENCE, failed).await, Ok(Err(None)));
    let record = worker.0.operator().record("acme", "k").await.unwrap().unwrap();
    assert_eq!(record.state(), State::Interrupted);
}

/// The part with a large request is written before its claim, and is an orphan until that lands.
#[tokio::test(start_paused = true)]
async fn an_operation_whose_claim_lands_long_after_its_part_is_finished() {
    for (delay, needs_its_client) in [(secs(45), false), (secs(600), true)] {
        let (memory, effects) = (MemoryStore::new(), Effects::default());
        let replica = |store: &Faulty| {
            let layer = layer(store.clone()).resumable().takes_steps("POST /v1/charges");
            let (layer, effects) = (layer.keep_requests(KeepRequests::new()), effects.clone());
            let handler = async move |Extension(attempt): Extension<Attempt>| {
                let is_first = effects.names().is_empty();
                effects.once(&attempt.steps(), "charge").await.unwrap();
                if is_first { StatusCode::INTERNAL_SERVER_ERROR } else { StatusCode::CREATED }
            };
            (Router::new().fallback_service(post(handler)).layer(layer.clone()), layer)
        };
        let cut_off = Faulty::new(memory.clone());
        let ((stale, _), (router, layer)) = (replica(&cut_off), replica(&Faulty::new(memory)));
        let _finisher = tokio::spawn(layer.finisher(router.clone(), secs(1)));
        let large = || keyed("k").with("x-memo", "x".repeat(40_000));
        cut_off.next(Call::Insert, Fault::Repeat);
        cut_off.next(Call::Insert, Fault::Delay);
        cut_off.always(Fault::Refuse);
        assert_eq!(send(&stale, large()).await.status, 503);
        sleep(delay).await;
        cut_off.deliver_late_writes().await;
        sleep(secs(100)).await;

        assert_eq!(effects.names().is_empty(), needs_its_client);
        if needs_its_client {
            assert_eq!(send(&router, large()).await.status, 500);
            sleep(secs(600)).await;
        }
        let record = layer.engine().operator().record("acme", "k").await.unwrap().unwrap();
        assert_eq!((record.state(), effects.names().as_str()), (State::Committed, "charge"));
    }
}
