//! A request that is wrong in itself is refused with its cause. Nothing runs, and no key is claimed.

use axum::body::Body;
use bytes::Bytes;
use futures_util::stream;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tower_idempotency::MemoryStore;

use crate::support::*;

const HEAD: &str =
    "POST /v1/charges HTTP/1.1\r\nhost: test\r\nx-tenant-id: acme\r\nidempotency-key: k\r\n";

/// Sends raw HTTP/1.1, stops writing, and gives the head of the response.
async fn raw(app: &App, request: &str) -> String {
    let mut socket = TcpStream::connect(serve(app.router.clone()).await).await.unwrap();
    socket.write_all(request.as_bytes()).await.unwrap();
    let mut response = Vec::new();
    while !response.ends_with(b"\r\n\r\n") {
        response.push(socket.read_u8().await.unwrap());
    }
    String::from_utf8(response).unwrap()
}

#[tokio::test(start_paused = true)]
async fn each_fault_gets_its_code_and_names_its_cause() {
    let store = Faulty::new(MemoryStore::new());
    let app = App::new(&layer(store.clone()));
    let cut_off = stream::iter([Ok(Bytes::from("{")), Err("connection reset")]);
    let too_long = "é".repeat(256);
    for (request, expected, cause) in [
        (keyed(""), "400 KEY_INVALID", "key is empty"),
        (keyed("\"\""), "400 KEY_INVALID", "key is empty"),
        (keyed("\"  \""), "400 KEY_INVALID", "key is blank"),
        (keyed(&too_long), "400 KEY_INVALID", "longer than 255"),
        (keyed("a\tb"), "400 KEY_INVALID", "control character"),
        (keyed("\"a"), "400 KEY_INVALID", "quote"),
        (keyed("").with("idempotency-key", b"\xff"), "400 KEY_INVALID", "UTF-8"),
        (keyed("a").and("idempotency-key", "b"), "400 KEY_INVALID", "different values"),
        (
            keyed("k").without(TENANT),
            "400 SCOPE_INVALID",
            "absent (it is read from the x-tenant-id",
        ),
        (keyed("k").with(TENANT, ""), "400 SCOPE_INVALID", "scope is empty"),
        (keyed("k").and(TENANT, "acme"), "400 SCOPE_INVALID", "more than once"),
        (keyed("k").with(TENANT, &too_long), "400 SCOPE_INVALID", "longer than 255"),
        (keyed("k").with(TENANT, b"\xff"), "400 SCOPE_INVALID", "UTF-8"),
        (keyed("k").carrying("[".repeat(129) + &"]".repeat(129)), "400 BODY_TOO_DEEP", "128"),
        (keyed("k").carrying(vec![0; (4 << 20) + 1]), "413 BODY_TOO_LARGE", "4194304 bytes"),
        (keyed("k").carrying(chunked(vec![vec![0; 1 << 20]; 5])), "413 BODY_TOO_LARGE", "4194304"),
        (
            keyed("k").carrying(Body::from_stream(cut_off)),
            "400 BODY_UNREADABLE",
            "connection reset",
        ),
    ] {
        let answer = app.send(request).await;
        let message = answer.message();
        assert_eq!(
            (answer.gist().as_str(), answer.header("retry-after")),
            (expected, None),
            "{message}"
        );
        assert!(message.starts_with("Nothing ran") && message.contains(cause), "{message}");
    }
    assert_eq!((app.runs(), store.calls()), (0, vec![]));
}

#[tokio::test]
async fn a_request_at_the_limits_runs() {
    let app = App::new(&layer(MemoryStore::new()).max_body_size(1000).max_depth(3));
    assert_eq!(app.gist(keyed("a").carrying(vec![0; 1000])).await, "201 ran");
    assert_eq!(app.gist(keyed("b").carrying(chunked(vec![vec![0; 500]; 2]))).await, "201 ran");
    assert_eq!(
        app.gist(keyed("c").carrying(chunked([vec![0; 1000], vec![0]]))).await,
        "413 BODY_TOO_LARGE"
    );
    assert_eq!(app.gist(keyed("d").carrying("[[[1]]]")).await, "201 ran");
    assert_eq!(app.gist(keyed("e").carrying("[[[[1]]]]")).await, "400 BODY_TOO_DEEP");
}

#[tokio::test]
async fn malformed_json_is_left_for_the_handler() {
    let app = App::new(&layer(MemoryStore::new()));
    assert_eq!(app.gist(keyed("k").carrying("{\"a\":")).await, "201 ran");
    assert_eq!(app.gist(keyed("k").carrying("{\"a\": ")).await, "409 KEY_REUSED");
}

#[tokio::test]
async fn a_declared_excess_is_refused_without_inviting_the_upload() {
    let app = App::new(&layer(MemoryStore::new()));
    let response =
        raw(&app, &format!("{HEAD}expect: 100-continue\r\ncontent-length: 5000000\r\n\r\n")).await;
    assert!(response.starts_with("HTTP/1.1 413"), "{response}");
    assert_eq!(app.gist(keyed("k")).await, "201 ran");
}

#[tokio::test]
async fn a_chunked_body_is_refused_once_it_passes_the_limit() {
    let app = App::new(&layer(MemoryStore::new()).max_body_size(4));
    let response =
        raw(&app, &format!("{HEAD}transfer-encoding: chunked\r\n\r\n5\r\n12345\r\n")).await;
    assert!(response.starts_with("HTTP/1.1 413"), "{response}");
    assert_eq!(app.gist(keyed("k").carrying("1")).await, "201 ran");
}

#[tokio::test]
async fn an_aborted_upload_claims_nothing() {
    let app = App::new(&layer(MemoryStore::new()));
    let (arrived, answered) = (Gate::new(), Gate::new());
    let gates = (arrived.clone(), answered.clone());
    // In a task, so that the layer's answer is seen although the server drops the request.
    let watch = axum::middleware::from_fn(move |request, next: axum::middleware::Next| {
        let (arrived, answered) = gates.clone();
        let served = tokio::spawn(async move {
            arrived.pass().await;
            let response = next.run(request).await;
            answered.pass().await;
            response
        });
        async { served.await.unwrap() }
    });
    arrived.open();
    answered.open();
    let address = serve(app.router.clone().layer(watch)).await;
    for (nth, key, client) in [(1, "1", Client::http1(address)), (3, "2", Client::http2(address))] {
        let arrived = arrived.clone();
        let abort = stream::once(async move {
            arrived.reached_by(nth).await;
            Err("abort")
        });
        let aborting = futures_util::StreamExt::chain(stream::iter([Ok("10")]), abort);
        assert!(client.try_send(keyed(key).carrying(Body::from_stream(aborting))).await.is_err());
        answered.reached_by(nth).await;
        assert_eq!(client.send(keyed(key).carrying("100")).await.gist(), "201 ran");
    }
    assert_eq!(app.runs(), 2);
}
