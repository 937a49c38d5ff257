//! The `testing` feature passes sound handlers, and says where unsound ones go wrong.

#[cfg(feature = "axum")]
mod events;

use std::{collections::HashSet, panic::AssertUnwindSafe};

use futures_util::FutureExt;
use tower_idempotency::{
    Doubt, Engine, Resolution,
    job::Job,
    testing::{Run, TestStore, crash_at_every_point, unknown_record, with_attempt},
};

use super::*;

fn request(key: &str) -> Request<String> {
    keyed(key).map(|_| String::new())
}

async fn charge(steps: &Steps, calls: &Calls) -> Outcome<usize> {
    let charge = steps.once("charge", async |key| calls.make("charge", key));
    charge.or_find(secs(86_400), async |key| calls.find(key)).await
}

fn count(calls: &Calls, name: &str) -> usize {
    calls.names().split(' ').filter(|call| *call == name).count()
}

async fn panic_of(future: impl Future) -> String {
    let panic = AssertUnwindSafe(future).catch_unwind().await.err().expect("nothing was caught");
    panic.downcast().map_or_else(|it| it.downcast::<&str>().unwrap().to_string(), |it| *it)
}

/// What the harness says of a handler that should charge once.
async fn fault_of<Fut>(handler: fn(Run, Steps, Calls) -> Fut) -> String
where
    Fut: Future<Output = Outcome> + Send + 'static,
{
    panic_of(crash_at_every_point(async |run| {
        let (layer, calls) = (layer(run.store(MemoryStore::new())).resumable(), Calls::default());
        let lent = run.clone();
        let app = app(&layer, &calls, move |_, steps, calls| handler(lent.clone(), steps, calls));
        run.send(app.router, request("k")).await;
        assert!(count(&calls, "charge") == 1, "{} charges", count(&calls, "charge"));
    }))
    .await
}

on_every_store! {
    async fn a_sound_handler_passes_at_every_point(store) {
        let mut histories = Vec::new();
        let points = crash_at_every_point(async |run| {
            let (layer, calls) = (layer(run.store(store.clone())).resumable(), Calls::default());
            let app = app(&layer, &calls, async |_, steps, calls| {
                repeatable(&steps, &calls, "reserve").await?;
                charge(&steps, &calls).await?;
                repeatable(&steps, &calls, "receipt").await.map(|_| "done")
            });
            let response = run.send(app.router, request(&histories.len().to_string())).await;
            assert_eq!((response.status().as_u16(), &**response.body()), (200, &b"done"[..]));
            assert_eq!(count(&calls, "charge"), 1);
            assert_eq!(calls.0.lock().unwrap().iter().collect::<HashSet<_>>().len(), 3);
            histories.push(calls.names());
        })
        .await;
        assert_eq!(points, 10, "before and after the claim, three saves and the result");
        assert_eq!(histories[5], "reserve reserve charge receipt");
        assert_eq!(histories[9], "reserve charge receipt receipt");
    }
}

#[tokio::test]
async fn an_effect_outside_a_step_is_caught() {
    let fault = fault_of(|_, steps, calls| async move {
        calls.make("charge", "")?;
        repeatable(&steps, &calls, "receipt").await.map(drop)
    });
    assert_eq!(
        fault.await,
        "the test failed after a crash at point 3, just before the write that records the step \
         \"receipt\" as begun:\n2 charges"
    );
}

#[tokio::test]
async fn an_effect_that_is_not_repeatable_is_caught_in_a_repeatable_step() {
    let fault = fault_of(|_, steps, calls| async move {
        repeatable(&steps, &calls, "charge").await?;
        repeatable(&steps, &calls, "receipt").await.map(drop)
    });
    let fault = fault.await;
    let point = "records the step \"charge\" as finished and the step \"receipt\" as begun";
    assert!(fault.ends_with(&format!("{point}:\n2 charges")), "{fault}");
}

#[tokio::test]
async fn a_look_up_that_is_wrong_either_way_is_caught() {
    async fn finding(found: Option<usize>, steps: Steps, calls: Calls) -> Outcome {
        let charge = steps.once("charge", async |key| calls.make("charge", key));
        charge.or_find(secs(60), async |_| Ok(found)).await.map(drop)
    }
    let blind = fault_of(|_, steps, calls| finding(None, steps, calls)).await;
    assert!(blind.ends_with("before the write that stores the result:\n2 charges"), "{blind}");
    let eager = fault_of(|_, steps, calls| finding(Some(1), steps, calls)).await;
    assert!(
        eager.ends_with("after the write that records the step \"charge\" as begun:\n0 charges")
    );
}

#[tokio::test]
async fn a_point_of_the_tests_own_shows_a_step_with_two_effects() {
    let fault = fault_of(|run, steps, calls| async move {
        let both = async |key: &str| {
            calls.make("authorize", key)?;
            run.point("authorized");
            calls.make("charge", key)
        };
        steps.once("pay", both).or_find(secs(60), async |key| calls.find(key)).await.map(drop)
    });
    assert!(fault.await.ends_with("point 5, named \"authorized\":\n0 charges"));
}

#[tokio::test]
async fn an_operation_that_does_not_end_is_caught() {
    let blocked =
        fault_of(|_, steps, calls| async move { once(&steps, &calls, "charge").await.map(drop) });
    let blocked = blocked.await;
    assert!(blocked.contains("point 4") && blocked.contains("RECONCILE_REQUIRED"), "{blocked}");

    let refused = fault_of(|_, steps, calls| async move {
        charge(&steps, &calls).await.and(Err(StatusCode::UNPROCESSABLE_ENTITY))
    });
    let refused = refused.await;
    assert!(refused.contains("without any crash") && refused.contains("interrupted"), "{refused}");
}

#[cfg(feature = "sealing")]
#[tokio::test]
async fn sealed_records_hide_nothing_from_it_but_the_names_of_steps() {
    let check = |status| {
        crash_at_every_point(async move |run| {
            let keys = tower_idempotency::KeyRing::new([[7; 32]]).unwrap();
            let layer = layer(run.store(MemoryStore::new())).seal(keys).resumable();
            let calls = Calls::default();
            let app = app(&layer, &calls, move |_, steps, calls| async move {
                repeatable(&steps, &calls, "charge").await.map(|_| status)
            });
            run.send(app.router, request("k")).await;
            assert_eq!(calls.names(), "charge");
        })
    };
    assert!(panic_of(check(StatusCode::OK)).await.contains("that settles a sealed record"));
    assert!(panic_of(check(StatusCode::BAD_REQUEST)).await.contains("INTERRUPTED"));
}

#[tokio::test]
async fn a_test_that_cannot_crash_does_not_pass() {
    let fault = panic_of(crash_at_every_point(async |run| {
        run.send(App::new(&resumable()).router, request("k")).await;
    }));
    assert!(fault.await.starts_with("there was no point to crash at"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_job_is_retried_and_its_test_may_play_the_operator() {
    let mut settled = 0;
    crash_at_every_point(async |run| {
        let (engine, calls) =
            (Engine::new(run.store(MemoryStore::new())).resumable(), Calls::default());
        run.retry(async || {
            let operator = engine.operator();
            if let Some(record) =
                operator.record("acme", "k").await.unwrap().filter(|it| it.doubt().is_some())
            {
                let found = calls.find(&record.derived_key("charge")).unwrap();
                let reply = found.map(|it| tower_idempotency::Reply::value(&it).unwrap());
                let resolution = reply.map_or(Resolution::NotApplied, Resolution::Applied);
                operator.resolve("acme", "k", record.version(), resolution).await.unwrap();
                settled += 1;
            }
            let calls = calls.clone();
            let work = async move |attempt: Attempt| once(&attempt.steps(), &calls, "charge").await;
            engine.run(Job::bytes("acme", "k", "").name("pay"), work).await
        })
        .await;
        assert_eq!(calls.names(), "charge");
    })
    .await;
    assert_eq!(settled, 2);
}

#[cfg(feature = "sqlite")]
#[tokio::test]
async fn a_write_beside_a_transaction_step_is_caught_and_one_inside_it_passes() {
    use tower_idempotency::store::sqlx::{self, SqliteConnection};
    const INSERT: &str = "INSERT INTO orders DEFAULT VALUES";

    let check = |is_inside: bool| {
        crash_at_every_point(async move |run| {
            let store = crate::servers::sqlite_store().await;
            let pool = store.pool().clone();
            sqlx::raw_sql("CREATE TABLE orders (id integer)").execute(&pool).await.unwrap();
            let (layer, own) = (layer(run.store(store)).resumable(), pool.clone());
            let app = app(&layer, &Calls::default(), move |_, steps, _| {
                let pool = own.clone();
                async move {
                    if !is_inside {
                        sqlx::query(INSERT).execute(&pool).await.unwrap();
                    }
                    let order = async |tx: &mut SqliteConnection| {
                        if is_inside {
                            sqlx::query(INSERT).execute(tx).await.unwrap();
                        }
                        Outcome::Ok(())
                    };
                    steps.transaction("order", order).await
                }
            });
            run.send(app.router, request("k")).await;
            let orders = sqlx::query("SELECT * FROM orders").fetch_all(&pool).await.unwrap().len();
            assert!(orders == 1, "{orders} orders");
        })
    };
    assert_eq!(check(true).await, 6);
    assert!(panic_of(check(false)).await.ends_with("\"order\" as finished:\n2 orders"));
}

#[cfg(feature = "sea-orm-2")]
#[tokio::test]
async fn a_transaction_step_gets_what_its_own_driver_lends() {
    use sea_orm::{ConnectionTrait, DatabaseTransaction, SqlxPostgresConnector};
    use tower_idempotency::store::postgres::DriverStore;

    let pool = crate::servers::postgres_store().await.pool().clone();
    let database = SqlxPostgresConnector::from_sqlx_postgres_pool(pool);
    database.execute_unprepared("CREATE TABLE orders (id serial)").await.unwrap();
    let mut runs = 0;
    let points = crash_at_every_point(async |run| {
        runs += 1;
        let (layer, lent) = (layer(run.store(DriverStore::new(database.clone()))), run.clone());
        let app = app(&layer.resumable(), &Calls::default(), move |_, steps, _| {
            let run = lent.clone();
            let order = async move |tx: &mut DatabaseTransaction| {
                tx.execute_unprepared("INSERT INTO orders DEFAULT VALUES").await.unwrap();
                run.point("inserted");
                Outcome::Ok(())
            };
            async move { steps.transaction("order", order).await }
        });
        run.send(app.router, request(&runs.to_string())).await;
        let orders = database.execute_unprepared("DELETE FROM orders").await.unwrap();
        assert_eq!(orders.rows_affected(), 1);
    });
    assert_eq!(points.await, 7);
}

#[cfg(all(feature = "axum", feature = "postgres"))]
#[tokio::test]
async fn transactional_mode_keeps_one_row_and_repeats_a_call_outside_the_database() {
    use tower_idempotency::{Transaction, store::sqlx};

    let store = crate::servers::postgres_store().await;
    sqlx::raw_sql("CREATE TABLE orders (id serial)").execute(store.pool()).await.unwrap();
    let mut mails = Vec::new();
    crash_at_every_point(async |run| {
        let calls = Calls::default();
        let mailer = calls.clone();
        let order = async move |mut tx: Transaction| {
            sqlx::query("INSERT INTO orders DEFAULT VALUES").execute(&mut *tx).await.unwrap();
            mailer.make("mail", "").map(drop)
        };
        let layer = layer(run.store(store.clone())).transactional();
        let app = axum::Router::new().fallback(order).layer(layer);
        assert_eq!(run.send(app, request(&mails.len().to_string())).await.status(), 200);
        let orders = sqlx::query("DELETE FROM orders").execute(store.pool()).await.unwrap();
        assert_eq!(orders.rows_affected(), 1);
        mails.push(count(&calls, "mail"));
    })
    .await;
    assert_eq!(mails, [1, 1, 2, 1, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_test_store_goes_down_and_skips_time_on_command() {
    let (store, calls) = (TestStore::new(MemoryStore::new()), Calls::default());
    let app = app(&layer(store.clone()).resumable(), &calls, async |run, steps, _| {
        let charge = steps.once("charge", async |_| fail_if(run == 1));
        charge.or_find(secs(60), async |_| Ok(None)).await
    });
    store.set_down(true);
    assert_eq!(app.gist(keyed("k")).await, "503 STORE_UNAVAILABLE");
    store.set_down(false);
    store.skip(secs(1000));
    assert_eq!(app.gist(keyed("k")).await, "500 ran");
    store.skip(secs(45));
    assert_eq!(app.send(keyed("k")).await.header("retry-after"), Some("15"));
    store.skip(secs(15));
    assert_eq!(app.gist(keyed("k")).await, "200 ran");
}

#[tokio::test]
async fn a_lent_attempt_runs_steps_and_panics_where_a_client_would_be_refused() {
    let calls = Calls::default();
    assert_eq!(with_attempt(async |attempt| charge(&attempt.steps(), &calls).await).await, Ok(1));
    let twice = with_attempt(async |attempt| {
        charge(&attempt.steps(), &calls).await.and(charge(&attempt.steps(), &calls).await)
    });
    assert!(panic_of(twice).await.contains("\"charge\" was called twice"));
}

#[tokio::test]
async fn an_unknown_record_has_what_its_attempt_said() {
    let mut key = String::new();
    let record = unknown_record(async |attempt| {
        key = attempt.derived_key("charge");
        attempt.set_resource_id("ch_1");
    })
    .await;
    assert_eq!(
        (record.doubt(), record.resource_id(), record.derived_key("charge")),
        (Some(Doubt::HandlerFailed), Some("ch_1"), key)
    );
}
