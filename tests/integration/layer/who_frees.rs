//! Only someone who knows may free a key, or shorten its life.

use axum::extract::Request;
use http::StatusCode;
use tokio::time::{sleep, timeout};
use tower_idempotency::{
    Attempt, Code, Effect, Engine, MemoryStore, Record, Reply, Resolution,
    fingerprint::Fingerprint,
    job::{Disposition, Job, JobError},
};

use crate::support::*;

fn applied() -> Resolution {
    Resolution::Applied(Reply::json(StatusCode::CREATED, &"found").unwrap())
}

#[tokio::test]
async fn a_reconciler_from_a_later_deploy_does_not_answer_for_older_records() {
    let before = layer(MemoryStore::new());
    App::with(&before, async |_, _| StatusCode::BAD_GATEWAY).send(keyed("k")).await;
    let after = App::new(&before.reconciler(
        "r",
        secs(0),
        for_everything(async |_: Record| Ok(Resolution::NotApplied)),
    ));
    let answer = after.send(keyed("k")).await;
    assert_eq!(
        (answer.gist().as_str(), answer.header("retry-after")),
        ("500 RECONCILE_REQUIRED", None)
    );
}

#[tokio::test]
async fn one_precomputed_fingerprint_under_another_name_is_a_conflict() {
    let engine = Engine::new(MemoryStore::new());
    let run = async |name| {
        let job = Job::precomputed("acme", "k", Fingerprint::from_bytes([1; 32])).name(name);
        engine.run(job, async |_| Ok::<_, ()>(())).await
    };
    assert!(!run("charge").await.unwrap().is_replay());
    assert!(
        matches!(run("refund").await, Err(JobError::Rejected(r)) if r.code() == Code::KeyReused)
    );
    assert!(run("charge").await.unwrap().is_replay());
}

#[tokio::test]
async fn a_job_that_marks_its_effect_unknown_is_not_acknowledged() {
    let plain = Engine::new(MemoryStore::new());
    let reconciled = Engine::new(MemoryStore::new()).reconciler(
        "r",
        secs(9),
        for_everything(async |_: Record| Ok(Resolution::StillUnknown)),
    );
    for (engine, disposition) in
        [(plain, Disposition::DeadLetter), (reconciled, Disposition::Redeliver)]
    {
        let unsure = async |attempt: Attempt| {
            attempt.mark(Effect::Unknown);
            Ok::<_, ()>(())
        };
        let error =
            engine.run(Job::bytes("acme", "k", "pay").name("pay"), unsure).await.unwrap_err();
        assert_eq!(error.disposition(), disposition);
    }
}

#[tokio::test]
async fn no_rule_about_statuses_covers_a_timeout_or_a_resource_that_exists() {
    for (status, names_resource) in [(504, false), (500, true), (422, true)] {
        let layer = || layer(MemoryStore::new());
        for layer in
            [layer().server_errors_have_no_effect(), layer().classifier(|_, _| Some(Effect::None))]
        {
            let app = App::with(&layer, move |_, request: Request| async move {
                if names_resource {
                    request.extensions().get::<Attempt>().unwrap().set_resource_id("ch_1");
                }
                StatusCode::from_u16(status).unwrap()
            });
            app.send(keyed("k")).await;
            assert_eq!(app.gist(keyed("k")).await, "500 RECONCILE_REQUIRED", "{status}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_record_keeps_its_routes_retention_whoever_settles_it() {
    let base = layer(MemoryStore::new());
    let brief = base.clone().retention(secs(1));
    for (key, route, later) in [("a", None, "201 replay"), ("b", Some(secs(60)), "502 ran")] {
        let app = App::with(&base.clone().retention(route), async |_, _| StatusCode::BAD_GATEWAY);
        app.send(keyed(key)).await;
        let operator = brief.engine().operator();
        let version = operator.record("acme", key).await.unwrap().unwrap().version();
        operator.resolve("acme", key, version, applied()).await.unwrap();
        sleep(secs(59)).await;
        assert_eq!(app.gist(keyed(key)).await, "201 replay");
        sleep(secs(2)).await;
        assert_eq!(app.gist(keyed(key)).await, later);
    }
}

#[tokio::test(start_paused = true)]
async fn an_owner_that_was_cut_off_does_not_bring_an_erased_response_back() {
    let store = MemoryStore::new();
    let link = Faulty::new(store.clone());
    let owner = layer(link.clone()).lease(secs(3));
    let (app, gate) = App::gated(&owner);
    let first = tokio::spawn(app.send(keyed("k")));
    gate.reached_by(1).await;
    link.always(Fault::Refuse);
    gate.open();
    assert_eq!(first.await.unwrap().gist(), "201 ran");

    sleep(secs(4)).await;
    let operator = layer(store).engine().operator();
    assert_eq!(operator.erase_scope("acme").await.unwrap().changed, 1);
    link.always(None);
    owner.drain().await;
    assert!(operator.record("acme", "k").await.unwrap().is_none());
}

#[test]
fn a_waiter_whose_runtime_shuts_down_leaves_later_waiters_their_result() {
    let runtime = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap()
    };
    let (lasting, brief) = (runtime(), runtime());
    let (app, gate) = App::gated(&layer(MemoryStore::new()).wait(secs(20)));
    let _first = lasting.spawn(app.send(keyed("k")));
    lasting.block_on(gate.reached_by(1));
    assert!(brief.block_on(async { timeout(secs(1), app.send(keyed("k"))).await }).is_err());
    drop(brief);
    lasting.block_on(async {
        let later = tokio::spawn(app.send(keyed("k")));
        sleep(secs(1)).await;
        gate.open();
        assert_eq!(later.await.unwrap().gist(), "201 replay");
    });
}

#[tokio::test(start_paused = true)]
async fn a_lease_of_a_millisecond_still_lets_a_slower_store_work() {
    let layer = layer(Faulty::new(MemoryStore::new())).lease(millis(1));
    let app = App::with(&layer, async |run, _| {
        // As a sync to disk or a busy thread would, this keeps the lease from being renewed.
        tokio::time::advance(millis(5)).await;
        created(run)
    });
    assert_eq!(app.gist(keyed("k")).await, "201 ran");
}

#[cfg(feature = "postgres")]
#[tokio::test]
async fn an_error_that_the_classifier_calls_committed_keeps_its_writes() {
    use tower_idempotency::store::sqlx;
    let store = crate::servers::postgres_store().await;
    sqlx::raw_sql("CREATE TABLE declines (n int)").execute(store.pool()).await.unwrap();
    let layer = layer(store.clone()).transactional().classifier(|_, _| Some(Effect::Committed));
    let app = App::with(&layer, async |_, request: Request| {
        let mut transaction = request.extensions().get::<Attempt>().unwrap().transaction().unwrap();
        sqlx::query("INSERT INTO declines VALUES (1)").execute(&mut *transaction).await.unwrap();
        StatusCode::PAYMENT_REQUIRED
    });
    assert_eq!(app.gist(keyed("k")).await, "402 ran");
    let rows =
        sqlx::query_scalar::<_, i64>("SELECT count(*) FROM declines").fetch_one(store.pool());
    assert_eq!(rows.await.unwrap(), 1);
}
