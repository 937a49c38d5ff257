//! Uploads under `stream_uploads`, whose `Content-Digest` the layer verifies.

use axum::{Extension, extract::Request};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::StatusCode;
use sha2::{Digest, Sha512};
use tokio::sync::watch;
use tower_idempotency::Effect;

use super::*;

/// The first chunk alone is past the limit of [`uploading`].
pub(super) const FILE: [&str; 3] = ["the first chunk, ", "the second, ", "and the last"];
pub(super) const CORRUPT: [&str; 3] = [FILE[0], FILE[1], "and the lost"];

pub(super) fn uploading<S: Store>(store: S) -> IdempotencyLayer<S> {
    layer(store).store_timeout(PATIENCE).max_body_size(10).stream_uploads(100)
}

/// A request with the key `k`, which claims to carry [`FILE`].
pub(super) fn upload(body: Body) -> Request {
    keyed("k").with("content-digest", content_digest(FILE)).carrying(body)
}

/// What a handler has read, and the error that it met.
type Read = watch::Sender<(String, Option<String>)>;

/// An app that reads each body as far as it can. If that is not to its end, it answers `on_error`, and
/// states that a refusal was harmless.
fn reading<S: Store>(layer: &IdempotencyLayer<S>, on_error: StatusCode) -> (App, Read) {
    let read = Read::default();
    let shared = read.clone();
    let app = App::with(layer, move |_, request: Request| {
        let (read, mut body) = (shared.clone(), request.into_body());
        read.send_replace(Default::default());
        async move {
            while let Some(frame) = body.frame().await {
                match frame.map(|frame| frame.into_data().unwrap()) {
                    Ok(chunk) => read.send_modify(|it| it.0 += str::from_utf8(&chunk).unwrap()),
                    Err(error) => {
                        read.send_modify(|it| it.1 = Some(error.to_string()));
                        let effect =
                            on_error.is_client_error().then_some(Extension(Effect::Refused));
                        return (on_error, effect, ());
                    }
                }
            }
            (StatusCode::CREATED, None, ())
        }
    });
    (app, read)
}

#[tokio::test]
async fn the_handler_reads_an_upload_while_it_is_still_being_sent() {
    for connect in [Client::http1, Client::http2] {
        for has_length in [true, false] {
            let (app, read) = reading(&uploading(MemoryStore::new()), StatusCode::BAD_REQUEST);
            let (client, (body, feed)) = (connect(serve(app.router.clone()).await), fed_body());
            let length = has_length.then(|| FILE.concat().len().to_string());
            let request = length.iter().fold(upload(body), |it, n| it.with("content-length", n));
            let first = tokio::spawn(client.send(request));
            FILE[..2].iter().for_each(|chunk| feed.send(Ok(chunk)).unwrap());
            soon(read.subscribe().wait_for(|read| read.0.starts_with(FILE[0]))).await.unwrap();
            feed.send(Ok(FILE[2])).unwrap();
            drop(feed);
            assert_eq!(first.await.unwrap().gist(), "201 ran");
            assert_eq!(*read.borrow(), (FILE.concat(), None));
            assert_eq!(client.send(upload(FILE.concat().into())).await.gist(), "201 replay");
        }
    }
}

on_every_store! {
    async fn a_mismatch_fails_the_read_before_the_last_chunk_and_binds_no_key(store) {
        let (app, read) = reading(&uploading(store), StatusCode::BAD_REQUEST);
        let with_length = upload(chunked(CORRUPT)).with("content-length", FILE.concat().len().to_string());
        for request in [upload(chunked(CORRUPT)), with_length] {
            assert_eq!(app.gist(request).await, "400 ran");
            let error = "the request body does not match its Content-Digest";
            assert_eq!(*read.borrow(), (FILE[..2].concat(), Some(error.to_owned())));
        }
        let corrected = || upload(chunked(CORRUPT)).with("content-digest", content_digest(CORRUPT));
        assert_eq!([app.gist(corrected()).await, app.gist(corrected()).await], ["201 ran", "201 replay"]);
        assert_eq!(app.gist(upload(chunked(FILE))).await, "409 KEY_REUSED");
    }
}

#[tokio::test]
async fn a_body_just_past_the_limit_is_kept_from_its_handler_until_it_has_matched() {
    let (app, read) = reading(&uploading(MemoryStore::new()), StatusCode::BAD_REQUEST);
    assert_eq!(app.gist(upload(chunked(["123456", "789012"]))).await, "400 ran");
    assert_eq!(read.borrow().0, "");
}

#[tokio::test]
async fn a_success_is_never_stored_or_shown_for_a_body_that_does_not_match() {
    let layers = [(); 2].map(|()| uploading(MemoryStore::new()));
    let (ignores_the_error, _) = reading(&layers[0], StatusCode::CREATED);
    let reads_nothing = App::new(&layers[1]);
    for (layer, app) in layers.iter().zip([ignores_the_error, reads_nothing]) {
        for body in [CORRUPT, FILE] {
            assert_eq!(app.gist(upload(chunked(body))).await, "500 RECONCILE_REQUIRED");
        }
        assert_eq!(state(layer).await, (State::Unconfirmed, Some(Doubt::BodyUnverified)));
        assert_eq!(app.runs(), 1);
    }
}

#[cfg(feature = "postgres")]
#[tokio::test]
async fn in_a_transaction_a_success_on_a_bad_body_is_rolled_back() {
    let store = crate::servers::postgres_store().await;
    let app = App::with(&uploading(store).transactional(), async |run, request: Request| {
        request.extensions().get::<tower_idempotency::Attempt>().unwrap().transaction().unwrap();
        created(run)
    });
    for (body, gist) in [(CORRUPT, "400 BODY_UNREADABLE"), (FILE, "201 ran"), (FILE, "201 replay")]
    {
        assert_eq!(app.gist(upload(chunked(body))).await, gist);
    }
}

#[tokio::test]
async fn a_digest_alone_gets_no_replay() {
    let app = App::new(&uploading(MemoryStore::new()));
    assert_eq!(app.gist(upload(chunked(FILE))).await, "201 ran");
    assert_eq!(app.gist(upload(chunked(CORRUPT))).await, "400 BODY_UNREADABLE");
    assert_eq!((&*app.gist(upload(chunked(FILE))).await, app.runs()), ("201 replay", 1));
}

#[tokio::test]
async fn a_small_body_is_verified_before_it_runs_and_is_the_same_without_its_digest() {
    let app = App::new(&uploading(MemoryStore::new()));
    assert_eq!((&*app.gist(upload("[1]".into())).await, app.runs()), ("400 BODY_UNREADABLE", 0));
    let request = upload("[1]".into()).with("content-digest", content_digest(["[1]"]));
    assert_eq!(app.gist(request).await, "201 ran");
    assert_eq!(app.gist(keyed("k").carrying("[ 1 ]")).await, "201 replay");
}

#[tokio::test]
async fn each_form_of_the_header_is_used_or_refused_with_its_cause() {
    let sha256 = content_digest(FILE);
    let sha512 = |body: [&str; 3]| {
        format!("sha-512=:{}:", BASE64_STANDARD.encode(Sha512::digest(body.concat())))
    };
    let malformed = Err(("400 BODY_UNREADABLE", "is not sha-256=:BASE64:"));
    let unusable = Err(("413 BODY_TOO_LARGE", "no Content-Digest of sha-256 or sha-512"));
    for (header, expected) in [
        (sha512(FILE), Ok("201 ran")),
        (sha512(CORRUPT), Ok("400 ran")),
        (format!("md5=:AAAA:, {sha256};note=1 ,crc32c=:AAAA:"), Ok("201 ran")),
        (format!("{}, {sha256}", content_digest(CORRUPT)), Ok("201 ran")),
        (sha256.replace("sha", "SHA").replace(':', ""), Ok("201 ran")),
        ("sha-256".into(), malformed),
        ("sha-256=:AAAA:".into(), malformed),
        ("sha-256=:é:".into(), malformed),
        (format!("sha-256=:{}:", "0f".repeat(32)), malformed),
        ("md5=:AAAAAAAAAAAAAAAAAAAAAA==:".into(), unusable),
        (String::new(), unusable),
    ] {
        let (app, _) = reading(&uploading(MemoryStore::new()), StatusCode::BAD_REQUEST);
        let answer = app.send(upload(chunked(FILE)).with("content-digest", &header)).await;
        assert_eq!(answer.gist(), expected.unwrap_or_else(|(gist, _)| gist), "{header}");
        if let Err((_, cause)) = expected {
            assert!(answer.message().contains(cause) && app.runs() == 0, "{header}: {answer:?}");
        }
    }
}

#[tokio::test]
async fn a_digest_lifts_the_limit_only_when_asked_and_only_so_far() {
    let plain = App::new(&layer(MemoryStore::new()).max_body_size(10));
    assert_eq!(plain.gist(upload(chunked(FILE))).await, "413 BODY_TOO_LARGE");

    let (app, read) = reading(&uploading(MemoryStore::new()), StatusCode::BAD_REQUEST);
    assert_eq!(app.gist(upload(vec![b' '; 101].into())).await, "413 BODY_TOO_LARGE");
    assert_eq!(app.gist(upload(chunked([FILE[0]; 6]))).await, "400 ran");
    assert_eq!(read.borrow().1.as_deref(), Some("the request body is larger than 100 bytes"));
}

#[tokio::test(start_paused = true)]
async fn a_stalled_upload_fails_its_read_and_leaves_the_key_free() {
    let (app, read) = reading(&uploading(MemoryStore::new()), StatusCode::BAD_REQUEST);
    let (body, feed) = fed_body();
    feed.send(Ok(FILE[0])).unwrap();
    assert_eq!(soon(app.gist(upload(body))).await, "400 ran");
    assert!(read.borrow().1.as_ref().unwrap().contains("stalled"));
    assert_eq!(app.gist(upload(chunked(FILE))).await, "201 ran");
}

#[tokio::test(start_paused = true)]
async fn a_trickling_body_is_refused_after_one_read_timeout() {
    let (app, (body, feed)) = (App::new(&uploading(MemoryStore::new())), fed_body());
    tokio::spawn(async move {
        while feed.send(Ok(" ")).is_ok() {
            tokio::time::sleep(secs(7)).await;
        }
    });
    let answer = tokio::time::timeout(secs(31), app.gist(upload(body))).await;
    assert_eq!(answer.unwrap(), "408 BODY_STALLED");
}

#[tokio::test]
async fn an_observer_judges_an_upload_of_unknown_length_by_its_digest() {
    let logs = Logs::capture();
    let layer = uploading(MemoryStore::new()).observe();
    let (app, read) = reading(&layer, StatusCode::BAD_REQUEST);
    for _ in 0..2 {
        assert_eq!(app.gist(upload(chunked(FILE))).await, "201 ran");
        assert_eq!(*read.borrow(), (FILE.concat(), None));
        layer.drain().await;
    }
    let lines = logs.lines_with(&["tower_idempotency::observed"]);
    let [first, retry] = &lines[..] else { panic!("{lines:?}") };
    assert!(first.contains("no_record") && retry.contains("committed"), "{lines:?}");
}
