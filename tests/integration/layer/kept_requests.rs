//! The finisher sends the request that the client sent, less its credentials.

use axum::{extract::Request, response::IntoResponse};
use http::StatusCode;
use tower_idempotency::{
    Attempt, IdempotencyLayer, KeepRequests, MemoryStore, Store, store::RecordId,
};

use crate::support::*;

fn keeping(keep: KeepRequests) -> IdempotencyLayer<MemoryStore> {
    layer(MemoryStore::new()).resumable().keep_requests(keep)
}

async fn begin(request: &mut Request) {
    let steps = request.extensions().get::<Attempt>().unwrap().steps();
    steps.repeatable("begin", async |_| Ok::<_, ()>(())).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn every_header_is_kept_but_credentials() {
    let layer = keeping(KeepRequests::new().header("x-page-token"));
    let app = App::with(&layer, async |run, mut request| {
        begin(&mut request).await;
        let headers = request.headers().iter().filter(|(name, _)| name.as_str().starts_with("x-"));
        let mut lines: Vec<_> = headers.map(|(name, value)| format!("{name}={value:?}")).collect();
        lines.sort();
        (if run == 1 { StatusCode::BAD_GATEWAY } else { StatusCode::OK }, lines.join(" "))
    });
    let request = || {
        let mut request = keyed("k").with("x-test-mode", "1").with("x-page-token", "2");
        request = request.with("x-author", "ann").and("x-author", "bob").with("x-pin", "hunter2");
        request.headers_mut().get_mut("x-pin").unwrap().set_sensitive(true);
        let credentials = "Authorization Cookie X-Auth-User X-Access-Token X-Client-Secret \
                           X-Session-Id X-Hub-Signature-256 X-Goog-Api-Key X_ApiKey X-CSRFToken";
        credentials.split(' ').fold(request, |request, name| request.with(name, "hunter2"))
    };
    app.send(request()).await;
    let stored = layer.store().read(&RecordId::new("", "acme", "k").unwrap()).await.unwrap();
    assert!(!String::from_utf8_lossy(stored.unwrap().bytes()).contains("hunter2"));

    tokio::spawn(layer.finisher(app.router.clone(), secs(1)));
    tokio::time::sleep(secs(10)).await;
    let finished = app.send(request()).await;
    assert_eq!(finished.gist(), "200 replay");
    assert_eq!(
        finished.body,
        r#"x-author="ann" x-author="bob" x-page-token="2" x-tenant-id="acme" x-test-mode="1""#
    );
}

#[tokio::test(start_paused = true)]
async fn a_client_never_gets_the_tail_of_another_attempts_events() {
    let layer = keeping(KeepRequests::new()).record_streams();
    let events = |run, ids: &[u8]| -> String {
        ids.iter().map(|id| format!("id: {id}\ndata: answer {run}\n\n")).collect()
    };
    let app = App::with(&layer, move |run, mut request| async move {
        begin(&mut request).await;
        let end = if run == 1 { Err("the source failed") } else { Ok(events(run, &[3])) };
        let body = futures_util::stream::iter([Ok(events(run, &[1, 2])), end]);
        let body = axum::body::Body::from_stream(body);
        ([("content-type", "text/event-stream")], body).into_response()
    });
    let broken = tower::ServiceExt::oneshot(app.router.clone(), keyed("k")).await.unwrap();
    assert!(Answer::read(broken).await.is_err());

    tokio::spawn(layer.finisher(app.router.clone(), secs(1)));
    tokio::time::sleep(secs(10)).await;
    let resumed = app.send(keyed("k").with("last-event-id", "2")).await;
    assert_eq!((resumed.gist(), resumed.body), ("200 replay".into(), events(2, &[1, 2, 3]).into()));
}
