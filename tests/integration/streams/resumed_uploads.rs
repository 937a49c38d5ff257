//! Uploads on a resumable route.

use axum::extract::Request;
use http::StatusCode;
use tower_idempotency::Attempt;

use super::{
    digests::{CORRUPT, FILE, upload, uploading},
    *,
};

type Calls = Arc<Mutex<Vec<&'static str>>>;

/// Reserves once, stores the upload in a repeatable step, and answers with what it stored. With the
/// header `x-fail`, it fails after both.
fn archive<S: Store>(layer: &IdempotencyLayer<S>) -> (App, Calls) {
    let calls = Calls::default();
    let shared = calls.clone();
    let app = App::with(layer, move |_, request: Request| {
        let (calls, (head, body)) = (shared.clone(), request.into_parts());
        let call = move |name| {
            calls.lock().unwrap().push(name);
            Ok::<_, StatusCode>(())
        };
        async move {
            let steps = head.extensions.get::<Attempt>().unwrap().steps();
            steps.once("reserve", async |_| call("reserve")).await?;
            let store = async |_: &str| {
                call("store")?;
                let bytes = body.collect().await.map_err(|_| StatusCode::BAD_REQUEST)?.to_bytes();
                Ok::<_, StatusCode>(String::from_utf8(bytes.to_vec()).unwrap())
            };
            let stored = steps.repeatable("store", store).await?;
            if head.headers.contains_key("x-fail") {
                Err(StatusCode::BAD_GATEWAY)
            } else {
                Ok(stored)
            }
        }
    });
    (app, calls)
}

on_every_store! {
    async fn a_cut_upload_runs_again_on_another_replica(store) {
        for (key, connect) in [("http1", Client::http1 as fn(_) -> _), ("http2", Client::http2)] {
            let upload = |body| upload(body).with("idempotency-key", key);
            let layer = uploading(store.clone()).resumable();
            let ((app, calls), (body, feed)) = (archive(&layer), fed_body());
            let client = connect(serve(app.router).await);
            let cut = tokio::spawn(client.try_send(upload(body)));
            feed.send(Ok(FILE[0])).unwrap();
            eventually("the step", async || calls.lock().unwrap().contains(&"store").then_some(())).await;
            feed.send(Err("the network went away")).unwrap();
            assert!(cut.await.unwrap().is_err());
            soon(layer.drain()).await;

            let (other, later_calls) = archive(&uploading(store.clone()).resumable());
            for gist in ["200 ran", "200 replay"] {
                let answer = other.send(upload(chunked(FILE))).await;
                assert_eq!((&*answer.gist(), answer.body), (gist, FILE.concat().into()));
            }
            assert_eq!(*calls.lock().unwrap(), ["reserve", "store"]);
            assert_eq!(*later_calls.lock().unwrap(), ["store"]);
        }
    }
}

#[tokio::test]
async fn a_corrupted_upload_runs_again() {
    let (app, calls) = archive(&uploading(MemoryStore::new()).resumable());
    assert_eq!(app.gist(upload(chunked(CORRUPT))).await, "500 INTERRUPTED");
    assert_eq!(app.send(upload(chunked(FILE))).await.body, FILE.concat());
    assert_eq!(*calls.lock().unwrap(), ["reserve", "store", "store"]);
}

#[tokio::test]
async fn a_retry_whose_steps_are_all_recalled_must_still_have_the_body() {
    let (app, calls) = archive(&uploading(MemoryStore::new()).resumable());
    assert_eq!(app.gist(upload(chunked(FILE)).with("x-fail", "1")).await, "502 ran");
    let corrupt = app.send(upload(chunked(CORRUPT))).await;
    assert!(corrupt.code().is_some() && corrupt.header("retry-after").is_some(), "{corrupt:?}");
    assert_eq!(app.send(upload(chunked(FILE))).await.body, FILE.concat());
    assert_eq!(*calls.lock().unwrap(), ["reserve", "store"]);
}

#[tokio::test]
async fn a_step_that_finished_on_a_corrupted_upload_is_never_recalled() {
    let layer = uploading(MemoryStore::new()).resumable();
    let app = App::with(&layer, async |_, request: Request| {
        let steps = request.extensions().get::<Attempt>().unwrap().steps();
        let mut body = request.into_body();
        let peek = async |_: &str| Ok::<_, StatusCode>(next_chunk(&mut body).await.unwrap().len());
        steps.repeatable("peek", peek).await.map(|length| length.to_string())
    });
    for body in [CORRUPT, FILE] {
        assert_eq!(app.gist(upload(chunked(body))).await, "500 RECONCILE_REQUIRED");
    }
    assert_eq!(state(&layer).await, (State::Unconfirmed, Some(Doubt::BodyUnverified)));
}
