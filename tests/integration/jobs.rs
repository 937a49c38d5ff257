//! `Engine::run`, as a queue consumer sees it.

use std::{collections::BTreeMap, error::Error};

use axum::BoxError;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tower_idempotency::{
    Code, Effect, Engine, MemoryStore, Record, Reply, Resolution,
    fingerprint::{Fingerprint, Fingerprinter, Selection},
    job::{
        Disposition::{self, Acknowledge, DeadLetter, Redeliver},
        Job, JobError,
    },
};

use crate::support::{Fault, Faulty, Gate, for_everything, on_every_store, secs};

type Failure = JobError<&'static str>;

#[derive(Debug, PartialEq, Deserialize, Serialize)]
struct Receipt {
    id: u64,
    lines: Vec<String>,
}

fn job(key: &str) -> Job {
    Job::json("acme", key, r#"{"amount": 100, "to": "ada"}"#).name("pay")
}

/// Delivers a job whose closure would return `value`. Gives the value, and whether it is a replay.
async fn deliver<T>(engine: &Engine, job: Job, value: T) -> Result<(T, bool), Failure>
where
    T: Serialize + DeserializeOwned + Send + 'static,
{
    let done = engine.run(job, |_| async { Ok(value) }).await?;
    let is_replay = done.is_replay();
    Ok((done.into_value(), is_replay))
}

/// Delivers a job that must be rejected without running.
async fn rejected(engine: &Engine, job: Job) -> (Code, Disposition) {
    match engine.run(job, |_| async { Err::<u32, _>("it ran") }).await {
        Err(ref error @ JobError::Rejected(ref rejection)) => {
            (rejection.code(), error.disposition())
        }
        other => panic!("not rejected: {other:?}"),
    }
}

/// Delivers a job whose closure fails, after making `mark`.
async fn fail(engine: &Engine, key: &str, mark: Option<Effect>) -> Failure {
    let result = engine.run(job(key), move |attempt| async move {
        mark.into_iter().for_each(|effect| attempt.mark(effect));
        Err::<u32, _>("no route to the bank")
    });
    result.await.unwrap_err()
}

fn effect_of(failure: &Failure) -> (Effect, Disposition) {
    let JobError::Failed { effect, .. } = failure else { panic!("did not run: {failure:?}") };
    (*effect, failure.disposition())
}

on_every_store! {
    async fn a_typed_value_is_returned_and_then_replayed(store) {
        let engine = Engine::new(store);
        let receipt = |id| Receipt { id, lines: vec!["café \"au\" lait\n".into()] };
        assert_eq!(deliver(&engine, job("k"), receipt(u64::MAX)).await.unwrap(), (receipt(u64::MAX), false));
        let respelled = Job::json("acme", "k", r#"{"to":"ada","amount":1e2}"#).name("pay");
        assert_eq!(deliver(&engine, respelled, receipt(2)).await.unwrap(), (receipt(u64::MAX), true));
        for is_replay in [false, true] {
            assert_eq!(deliver(&engine, job("unit"), ()).await.unwrap(), ((), is_replay));
        }
        let elsewhere = Job::json("globex", "k", r#"{"amount": 100, "to": "ada"}"#).name("pay");
        assert_eq!(deliver(&engine, elsewhere, receipt(3)).await.unwrap(), (receipt(3), false));
    }

    async fn other_content_or_another_name_is_dead_lettered(store) {
        let engine = Engine::new(store);
        deliver(&engine, job("k"), 1).await.unwrap();
        deliver(&engine, Job::bytes("acme", "raw", "{}").name("pay"), 1).await.unwrap();
        for other in [
            Job::json("acme", "k", r#"{"amount": 101, "to": "ada"}"#).name("pay"),
            job("k").name("refund"),
            Job::bytes("acme", "raw", "{ }").name("pay"),
        ] {
            assert_eq!(rejected(&engine, other).await, (Code::KeyReused, DeadLetter));
        }
    }

    async fn a_precomputed_fingerprint_stands_for_the_content(store) {
        let engine = Engine::new(store);
        let hashed = |byte| Job::precomputed("acme", "k", Fingerprint::from_bytes([byte; 32])).name("pay");
        assert_eq!(deliver(&engine, hashed(1), 1).await.unwrap(), (1, false));
        assert_eq!(deliver(&engine, hashed(1), 2).await.unwrap(), (1, true));
        assert_eq!(rejected(&engine, hashed(2)).await, (Code::KeyReused, DeadLetter));
    }

    async fn a_dropped_job_holds_its_key_and_still_completes_once(store) {
        let (engine, gate) = (Engine::new(store), Gate::new());
        let passed = gate.pass();
        let first = engine.run(job("k"), |_| async {
            passed.await;
            Ok::<_, &str>(1)
        });
        tokio::select! {
            result = first => panic!("it ended early: {result:?}"),
            () = gate.reached_by(1) => {}
        }
        assert_eq!(rejected(&engine, job("k")).await, (Code::InFlight, Redeliver));
        gate.open();
        engine.drain().await;
        assert_eq!(deliver(&engine, job("k"), 2).await.unwrap(), (1, true));
    }

    async fn an_error_or_a_panic_is_unknown_and_never_runs_again(store) {
        let engine = Engine::new(store);
        assert_eq!(effect_of(&fail(&engine, "error", None).await), (Effect::Unknown, DeadLetter));
        let panicked = engine.run::<_, _, u32, &str>(job("panic"), |attempt| async move {
            attempt.mark(Effect::None);
            panic!("midway")
        });
        assert_eq!(panicked.await.unwrap_err().disposition(), DeadLetter);
        for key in ["error", "panic"] {
            assert_eq!(rejected(&engine, job(key)).await, (Code::ReconcileRequired, DeadLetter));
        }
    }

    async fn a_mark_decides_what_becomes_of_a_failed_job(store) {
        let engine = Engine::new(store);
        let corrected = |key| Job::json("acme", key, "{}").name("pay");
        for (key, effect, disposition) in [
            ("none", Effect::None, Redeliver),
            ("refused", Effect::Refused, DeadLetter),
            ("committed", Effect::Committed, Acknowledge),
        ] {
            assert_eq!(effect_of(&fail(&engine, key, Some(effect)).await), (effect, disposition));
        }
        assert_eq!(rejected(&engine, corrected("none")).await, (Code::KeyReused, DeadLetter));
        assert_eq!(deliver(&engine, job("none"), 1).await.unwrap(), (1, false));
        assert_eq!(deliver(&engine, corrected("refused"), 1).await.unwrap(), (1, false));
        assert_eq!(rejected(&engine, job("committed")).await, (Code::ResponseNotStored, Acknowledge));
    }

    async fn a_reconciler_settles_a_redelivery_with_a_value_or_lets_it_run(store) {
        let engine = Engine::new(store).reconciler("bank", secs(0), for_everything(|record: Record| async move {
            Ok(match (record.path(), record.key()) {
                ("pay", "paid") => Resolution::Applied(Reply::value(&7)?),
                ("pay", "unpaid") => Resolution::NotApplied,
                _ => Resolution::Applied(Reply::http(http::Response::new("not for a job"))),
            })
        }));
        for key in ["paid", "unpaid", "wrong reply"] {
            assert_eq!(effect_of(&fail(&engine, key, None).await), (Effect::Unknown, Redeliver));
        }
        assert_eq!(deliver(&engine, job("paid"), 1).await.unwrap(), (7, true));
        assert_eq!(deliver(&engine, job("unpaid"), 1).await.unwrap(), (1, false));
        assert_eq!(rejected(&engine, job("wrong reply")).await, (Code::ReconcileRequired, Redeliver));
    }

    async fn a_value_that_cannot_be_replayed_is_acknowledged_and_not_run_again(store) {
        let engine = Engine::new(store).max_response_size(9);
        assert_eq!(deliver(&engine, job("at the limit"), 999_999_999).await.unwrap(), (999_999_999, false));
        assert_eq!(deliver(&engine, job("at the limit"), 0).await.unwrap(), (999_999_999, true));

        assert_eq!(deliver(&engine, job("large"), 1_000_000_000).await.unwrap(), (1_000_000_000, false));
        deliver(&engine, job("retyped"), String::from("text")).await.unwrap();
        deliver(&engine, job("not JSON"), BTreeMap::from([((1, 2), 3)])).await.unwrap();
        for key in ["large", "retyped", "not JSON"] {
            assert_eq!(rejected(&engine, job(key)).await, (Code::ResponseNotStored, Acknowledge));
        }
    }
}

#[tokio::test]
async fn a_bad_scope_key_or_payload_is_dead_lettered_without_a_store_call() {
    let store = Faulty::new(MemoryStore::new());
    let engine = Engine::new(store.clone());
    for bad in ["", " ", "a\nb", &"x".repeat(256)] {
        assert_eq!(rejected(&engine, job(bad)).await, (Code::KeyInvalid, DeadLetter));
        let scoped = Job::bytes(bad, "k", "").name("pay");
        assert_eq!(rejected(&engine, scoped).await, (Code::ScopeInvalid, DeadLetter));
    }
    let deep = Job::json("acme", "k", "[".repeat(200) + &"]".repeat(200)).name("pay");
    assert_eq!(rejected(&engine, deep).await, (Code::BodyTooDeep, DeadLetter));
    assert_eq!(store.calls(), []);
}

#[tokio::test]
async fn a_job_that_succeeds_after_marking_no_effect_does_not_run_again() {
    for mark in [Effect::None, Effect::Refused] {
        let engine = Engine::new(MemoryStore::new());
        let first = engine.run(job("k"), move |attempt| async move {
            attempt.mark(mark);
            Ok::<_, &str>(1)
        });
        first.await.unwrap();
        assert_eq!(deliver(&engine, job("k"), 2).await.unwrap(), (1, true));
    }
}

#[tokio::test]
async fn passing_obstacles_ask_for_a_redelivery() {
    let store = Faulty::new(MemoryStore::new());
    let engine = Engine::new(store.clone()).failure_limit(1, secs(3600));
    fail(&engine, "failing", Some(Effect::None)).await;
    assert_eq!(rejected(&engine, job("failing")).await, (Code::LimitReached, Redeliver));
    store.always(Fault::Refuse);
    assert_eq!(rejected(&engine, job("k")).await, (Code::StoreUnavailable, Redeliver));
}

#[tokio::test]
async fn an_unknown_failure_is_held_back_for_the_quiet_period() {
    let reconciler = for_everything(|_| async { Ok(Resolution::NotApplied) });
    let engine = Engine::new(MemoryStore::new()).reconciler("bank", secs(3600), reconciler);
    assert_eq!(fail(&engine, "k", None).await.retry_after(), Some(secs(3600)));
    assert_eq!(rejected(&engine, job("k")).await, (Code::ReconcileRequired, Redeliver));
}

#[tokio::test]
async fn a_selection_leaves_the_envelope_out() {
    let engine = Engine::new(MemoryStore::new());
    let selection = Selection::new().excludes(["/delivery"]).unwrap();
    let fingerprinter = Fingerprinter::new().selection(selection);
    for delivery in [1, 2] {
        let job = Job::json("acme", "k", format!(r#"{{"amount": 5, "delivery": {delivery}}}"#))
            .name("pay");
        let job = job.fingerprinter(fingerprinter.clone());
        assert_eq!(deliver(&engine, job, delivery).await.unwrap().0, 1);
    }
}

#[tokio::test]
async fn a_boxed_error_is_still_an_error_and_keeps_its_message() {
    let engine = Engine::new(MemoryStore::new());
    let result = engine.run(job("k"), |_| async { Err::<(), BoxError>("timed out".into()) }).await;
    let error: Box<dyn Error> = result.unwrap_err().into();
    assert_eq!(error.to_string(), "the job failed, and may have had its effect: timed out");
}

#[cfg(feature = "postgres")]
#[tokio::test]
async fn a_transactional_job_that_fails_had_no_effect_and_its_redelivery_commits() {
    let store = crate::servers::postgres_store().await;
    sqlx::raw_sql("CREATE TABLE payouts ()").execute(store.pool()).await.unwrap();
    let engine = Engine::transactional(store.clone()).max_response_size(3);
    let pay = |result: Result<u32, &'static str>| {
        engine.run(job("k"), move |attempt| async move {
            let mut transaction = attempt.transaction().unwrap();
            let insert = sqlx::query("INSERT INTO payouts DEFAULT VALUES");
            insert.execute(&mut *transaction).await.unwrap();
            result
        })
    };
    assert_eq!(effect_of(&pay(Err("midway")).await.unwrap_err()), (Effect::None, Redeliver));
    let too_large = pay(Ok(1000)).await.unwrap_err();
    assert!(matches!(too_large, JobError::Rejected(it) if it.code() == Code::RolledBack));
    assert_eq!(pay(Ok(1)).await.unwrap().into_value(), 1);
    assert_eq!(pay(Ok(2)).await.unwrap().into_value(), 1);
    let count = sqlx::query_scalar::<_, i64>("SELECT count(*) FROM payouts");
    assert_eq!(count.fetch_one(store.pool()).await.unwrap(), 1);
}
