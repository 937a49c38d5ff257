//! A retry gets what the first caller got.

use axum::{body::Body, response::Response};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode};
use http_body_util::{BodyExt, Full};
use tower_idempotency::{MemoryStore, Store, store::RecordId};

use crate::support::*;

fn lines(answer: &Answer, name: &str) -> Vec<Vec<u8>> {
    answer.headers.get_all(name).iter().map(|value| value.as_bytes().to_vec()).collect()
}

fn with_cookie(_: usize, _: axum::extract::Request) -> std::future::Ready<Response> {
    std::future::ready(
        Response::builder().header("set-cookie", "s=secret").body("ok".into()).unwrap(),
    )
}

on_every_store! {
    async fn a_retry_gets_the_stored_response(store) {
        let app = App::new(&layer(store));
        let (first, retry) = (app.send(keyed("k")).await, app.send(keyed("k")).await);
        assert_eq!([first.gist(), retry.gist()], ["201 ran", "201 replay"]);
        assert_eq!(retry.body, first.body);
        assert_eq!([first.header("idempotency-key"), retry.header("idempotency-key")], [Some("k"); 2]);
        assert_eq!(app.runs(), 1);
    }

    async fn a_replay_is_byte_for_byte(store) {
        let every_byte: Bytes = (0..=255).collect();
        let body = every_byte.clone();
        let app = App::with(&layer(store), move |_, _| {
            let trailers = HeaderMap::from_iter([("x-sum".parse().unwrap(), 7.into())]);
            let body = Full::new(body.clone()).with_trailers(async { Some(Ok(trailers)) });
            let response = Response::builder()
                .status(299)
                .header("link", "</a>; rel=\"next\"")
                .header("link", "</b>")
                .header("x-list", "a, b: c")
                .header("x-empty", "")
                .header("x-latin", HeaderValue::from_bytes(b"caf\xe9").unwrap());
            std::future::ready(response.body(Body::new(body)).unwrap())
        });
        let (first, mut retry) = (app.send(keyed("k")).await, app.send(keyed("k")).await);
        assert_eq!(retry.gist(), "299 replay");
        assert_eq!(lines(&retry, "link"), [&b"</a>; rel=\"next\""[..], b"</b>"]);
        assert_eq!(lines(&retry, "x-latin"), [b"caf\xe9"]);
        assert_eq!(retry.trailers.as_ref().unwrap()["x-sum"], "7");
        retry.headers.remove("idempotent-replayed");
        assert_eq!(first.body, every_byte);
        assert_eq!((retry.headers, retry.body, retry.trailers), (first.headers, first.body, first.trailers));
    }

    async fn an_empty_response_is_replayed(store) {
        let app = App::with(&layer(store), async |_, _| StatusCode::NO_CONTENT);
        let client = Client::http1(serve(app.router.clone()).await);
        assert_eq!(client.send(keyed("k")).await.gist(), "204 ran");
        let retry = client.send(keyed("k")).await;
        assert_eq!((retry.gist().as_str(), retry.body.len()), ("204 replay", 0));
    }

    async fn neither_a_cookie_nor_the_request_is_stored(store) {
        let app = App::with(&layer(store.clone()), with_cookie);
        let request = || {
            keyed("k").at("/pay?card=secret").with("authorization", "secret").carrying("\"secret\"")
        };
        assert_eq!(app.send(request()).await.header("set-cookie"), Some("s=secret"));
        let retry = app.send(request()).await;
        assert_eq!((retry.is_replay(), retry.header("set-cookie")), (true, None));
        let entry = store.read(&RecordId::new("", "acme", "k").unwrap()).await.unwrap().unwrap();
        assert!(!format!("{entry:?}").contains("/pay"), "a record must not reach a log");
        let stored = String::from_utf8_lossy(entry.bytes());
        assert!(stored.contains("/pay") && !stored.contains("secret"), "{stored:?}");
    }

    async fn no_header_steers_the_layer(store) {
        let app = App::with(&layer(store), async |run, _| {
            let headers = [("cache-control", "no-store"), ("grpc-status", "3"), ("x-should-retry", "true")];
            (headers, created(run))
        });
        assert_eq!(app.gist(keyed("k")).await, "201 ran");
        assert_eq!(app.gist(keyed("k").with("cache-control", "no-cache")).await, "201 replay");
    }

    async fn a_first_run_costs_two_store_calls_and_anything_else_one(store) {
        let store = Faulty::new(store);
        let (app, gate) = App::gated(&layer(store.clone()).lease(secs(600)));
        let first = tokio::spawn(app.send(keyed("k")));
        gate.reached_by(1).await;
        assert_eq!(store.calls(), [Call::Insert]);
        assert_eq!(app.gist(keyed("k")).await, "429 IN_FLIGHT");
        assert_eq!(store.calls(), [Call::Insert]);
        gate.open();
        first.await.unwrap();
        assert_eq!(store.calls(), [Call::Settle]);
        assert_eq!(app.gist(keyed("k")).await, "201 replay");
        assert_eq!(app.gist(keyed("k").carrying("1")).await, "409 KEY_REUSED");
        assert_eq!(store.calls(), [Call::Insert; 2]);
    }
}

#[tokio::test]
async fn cookies_are_replayed_where_asked() {
    let app = App::with(&layer(MemoryStore::new()).store_cookies(), with_cookie);
    app.send(keyed("k")).await;
    assert_eq!(app.send(keyed("k")).await.header("set-cookie"), Some("s=secret"));
}

#[tokio::test]
async fn hop_by_hop_headers_and_the_date_are_not_replayed() {
    let dropped = ["connection", "x-hop", "keep-alive", "date", "upgrade", "proxy-authenticate"];
    let app = App::with(&layer(MemoryStore::new()), move |_, _| {
        let response =
            dropped.iter().fold(Response::builder(), |r, name| r.header(*name, "a, X-Hop"));
        std::future::ready(response.header("x-kept", "1").body(Body::empty()).unwrap())
    });
    let (first, retry) = (app.send(keyed("k")).await, app.send(keyed("k")).await);
    for name in dropped {
        assert!(first.header(name).is_some() && retry.header(name).is_none(), "{name}");
    }
    assert_eq!(retry.header("x-kept"), Some("1"));
}

#[tokio::test]
async fn trailers_are_replayed_over_http2() {
    let app = App::with(&layer(MemoryStore::new()), async |_, _| {
        let trailers = HeaderMap::from_iter([("x-sum".parse().unwrap(), 7.into())]);
        Body::new(Full::new(Bytes::from("abc")).with_trailers(async { Some(Ok(trailers)) }))
    });
    let client = Client::http2(serve(app.router).await);
    for expected in ["200 ran", "200 replay"] {
        let answer = client.send(keyed("k")).await;
        assert_eq!((answer.gist().as_str(), &answer.body[..]), (expected, &b"abc"[..]));
        assert_eq!(answer.trailers.unwrap()["x-sum"], "7");
    }
}

#[tokio::test]
async fn a_hook_rewrites_each_replay_and_never_the_record() {
    let layer = layer(MemoryStore::new()).rewrite_replay(|response| {
        *response.status_mut() = StatusCode::OK;
        *response.body_mut() = [response.body(), &b" again"[..]].concat().into();
    });
    let app =
        App::with(&layer, async |_, _| (StatusCode::CREATED, [("content-length", "4")], "made"));
    let client = Client::http1(serve(app.router).await);
    assert_eq!(client.send(keyed("k")).await.body, "made");
    for _ in 0..2 {
        let retry = client.send(keyed("k")).await;
        assert_eq!((retry.gist().as_str(), &retry.body[..]), ("200 replay", &b"made again"[..]));
    }
}
