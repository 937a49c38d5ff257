//! Observed handlers that take steps or a transaction, of which no record is kept.

use axum::extract::Request;
use http::StatusCode;
use tokio::time::{sleep, timeout};
use tower_idempotency::{Attempt, IdempotencyLayer, MemoryStore, Steps};

use crate::support::*;

fn observing() -> IdempotencyLayer<MemoryStore> {
    layer(MemoryStore::new()).resumable().observe()
}

fn steps_of(request: &Request) -> Steps {
    request.extensions().get::<Attempt>().unwrap().steps()
}

async fn charge(steps: Steps) {
    steps.once("charge", async |_| Ok::<_, ()>(())).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_request_that_stops_midway_is_not_told_that_a_retry_is_safe() {
    let panics = App::with(&observing(), async |run, request| {
        charge(steps_of(&request)).await;
        assert_eq!(run, 0, "it panics after its charge");
    });
    let twice = async |_, request: Request| {
        charge(steps_of(&request)).await;
        charge(steps_of(&request)).await;
    };
    for (app, cause) in [
        (panics, "was not seen to finish."),
        (App::with(&observing(), twice), r#"step "charge" was called twice"#),
        (App::with(&layer(MemoryStore::new()).observe(), twice), "not resumable"),
    ] {
        let answer = timeout(secs(60), app.send(keyed("k"))).await.unwrap();
        assert_eq!(answer.gist(), "500 RECONCILE_REQUIRED");
        assert_eq!(answer.header("retry-after"), None);
        let message = answer.message();
        assert!(message.contains(cause) && message.contains("a retry could repeat"), "{message}");
    }
}

#[tokio::test]
async fn a_response_reaches_its_caller_although_a_step_is_in_doubt() {
    let app = App::with(&observing(), async |_, request| {
        let steps = steps_of(&request);
        steps.once("notify", async |_| Err::<(), _>("it timed out")).await.unwrap_err();
        StatusCode::CREATED
    });
    assert_eq!(app.gist(keyed("k")).await, "201 ran");
}

#[tokio::test(start_paused = true)]
async fn a_handler_is_dropped_with_its_request_and_a_stream_is_not() {
    let gate = Gate::new();
    let held = gate.clone();
    let app = App::with(&observing(), move |_, _| held.pass());
    timeout(secs(1), app.send(keyed("k"))).await.unwrap_err();
    sleep(secs(1)).await;
    gate.open();
    sleep(secs(1)).await;
    assert_eq!((app.runs(), gate.passed()), (1, 0));

    let app = App::with(&observing(), async |_, _| {
        let event = async {
            sleep(secs(60)).await;
            Ok::<_, std::io::Error>("data: 1\n\n")
        };
        let body = axum::body::Body::from_stream(futures_util::stream::once(event));
        ([("content-type", "text/event-stream")], body)
    });
    assert_eq!(app.send(keyed("k")).await.body, "data: 1\n\n");
}

#[tokio::test]
async fn a_route_has_its_steps_inside_another_layer_that_observes() {
    let app = App::with(&observing(), async |_, request| charge(steps_of(&request)).await);
    let router = app.router.layer(layer(MemoryStore::new()).observe());
    assert_eq!(send(&router, keyed("k")).await.gist(), "200 ran");
}

#[cfg(feature = "postgres")]
mod transactions {
    use std::convert::Infallible;

    use axum::body::{Body, to_bytes};
    use futures_util::{StreamExt, stream};
    use http_body::Body as _;

    use super::*;

    #[tokio::test]
    async fn a_slow_client_holds_no_transaction() {
        let store = crate::servers::postgres_store().await;
        let layer = layer(store.clone()).store_timeout(PATIENCE).transactional().observe();
        let app = App::with(&layer, async |_, request: Request| {
            to_bytes(request.into_body(), 100).await.unwrap()
        });
        let gate = Gate::new();
        let passed = gate.pass();
        let rest = stream::once(async { (passed.await, "two").1 });
        let body = Body::from_stream(stream::iter(["one "]).chain(rest).map(Ok::<_, Infallible>));
        let slow = tokio::spawn(app.send(keyed("slow").carrying(body)));
        gate.reached_by(1).await;
        let is_idle =
            async || (store.pool().num_idle() == store.pool().size() as usize).then_some(());
        eventually("an idle pool", is_idle).await;
        assert_eq!(app.runs(), 0);
        gate.open();
        assert_eq!(slow.await.unwrap().body, "one two");
    }

    #[tokio::test]
    async fn a_body_that_is_read_ahead_reaches_its_handler_and_its_observer_whole() {
        let (logs, store) = (Logs::capture(), crate::servers::postgres_store().await);
        let layer = layer(store).store_timeout(PATIENCE).transactional().max_body_size(4).observe();
        let app = App::with(&layer, async |_, request: Request| {
            let size = request.body().size_hint().exact();
            format!("{size:?} {:?}", to_bytes(request.into_body(), 100).await.unwrap())
        });
        for (key, body, seen) in [
            ("a", Body::empty(), r#"Some(0) b"""#),
            ("b", Body::from("123"), r#"Some(3) b"123""#),
            ("c", Body::from("12345"), r#"Some(5) b"12345""#),
            ("d", chunked(["123", "45", "6"]), r#"None b"123456""#),
        ] {
            assert_eq!(app.send(keyed(key).carrying(body)).await.body, seen);
            layer.drain().await;
        }
        let count = |word| logs.lines_with(&["tower_idempotency::observed", word]).len();
        assert_eq!((count("no_record"), count("BODY_TOO_LARGE")), (2, 2));

        let cut = Body::from_stream(stream::iter([Err::<&str, _>(std::io::Error::other("reset"))]));
        assert_eq!(app.gist(keyed("e").carrying(cut)).await, "400 BODY_UNREADABLE");
    }

    #[tokio::test]
    async fn a_transaction_ends_with_its_request_or_at_the_run_timeout() {
        let store = crate::servers::postgres_store().await;
        sqlx::raw_sql("CREATE TABLE orders (id int PRIMARY KEY)")
            .execute(store.pool())
            .await
            .unwrap();
        const INSERT: &str = "INSERT INTO orders VALUES (1)";
        let layer = layer(store.clone()).store_timeout(PATIENCE).transactional().observe();
        let gate = Gate::new();
        let held = gate.clone();
        let app = App::with(&layer, move |_, request: Request| {
            let (attempt, passed) =
                (request.extensions().get::<Attempt>().unwrap().clone(), held.pass());
            async move {
                let mut transaction = attempt.transaction().unwrap();
                sqlx::query(INSERT).execute(&mut *transaction).await.unwrap();
                passed.await;
            }
        });
        let request = tokio::spawn(app.send(keyed("k")));
        gate.reached_by(1).await;
        request.abort();
        // This waits for the other insert, and succeeds only if that is rolled back.
        timeout(PATIENCE, sqlx::query(INSERT).execute(store.pool())).await.unwrap().unwrap();

        let app = App::with(&layer.run_timeout(millis(50)), async |_, request: Request| {
            let _transaction = request.extensions().get::<Attempt>().unwrap().transaction();
            std::future::pending::<()>().await;
        });
        let answer = timeout(PATIENCE, app.send(keyed("k"))).await.unwrap();
        assert_eq!(answer.code(), Some("ROLLED_BACK"));
    }
}
