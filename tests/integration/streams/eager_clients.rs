//! Clients that send a whole upload before they read, as Python's `http.client` does.

use std::net::SocketAddr;

use axum::extract::Request;
use http::StatusCode;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::*;

/// More than the sockets' buffers take, so the write fails unless the server reads.
const SIZE: usize = 32 << 20;

/// Writes the head of an upload and then `body`, and only then reads the answer.
async fn exchange(address: SocketAddr, headers: &str, body: &[u8]) -> String {
    let head = format!(
        "POST /files HTTP/1.1\r\nhost: test\r\nconnection: close\r\ncontent-length: {SIZE}\r\n\
         {TENANT}: acme\r\n{headers}\r\n"
    );
    let (mut socket, mut answer) = (TcpStream::connect(address).await.unwrap(), String::new());
    socket.write_all(head.as_bytes()).await.unwrap();
    soon(socket.write_all(body)).await.unwrap_or_else(|error| panic!("{headers}: {error}"));
    soon(socket.read_to_string(&mut answer)).await.unwrap();
    answer
}

#[tokio::test]
async fn every_replay_and_refusal_reaches_a_client_that_sends_everything_first() {
    let gate = Gate::new();
    let held = gate.clone();
    // No handler reads its body.
    let layer = layer(MemoryStore::new()).stream_uploads(SIZE as u64).require_key();
    let app = App::with(&layer, move |_, request: Request| {
        let gate = held.clone();
        async move {
            match request.headers()["idempotency-key"].as_bytes() {
                b"forbidden" => return StatusCode::FORBIDDEN,
                b"panics" => panic!("as asked"),
                b"held" => gate.pass().await,
                _ => {}
            }
            StatusCode::CREATED
        }
    });
    let (address, body) = (serve(app.router.clone()).await, vec![7; SIZE]);
    let (digest, other) = (content_digest([&body]), content_digest(["other"]));
    let headers = |key, digest| format!("idempotency-key: {key}\r\ncontent-digest: {digest}\r\n");
    let held = keyed("held").at("/files").without("content-type").with("content-digest", &digest);
    tokio::spawn(app.send(held.carrying(body.clone())));
    gate.reached_by(1).await;

    for (headers, expected) in [
        (headers("k", &*digest), "201 Created"),
        (headers("k", &digest), "idempotent-replayed: true"),
        (headers("k", &other), "KEY_REUSED"),
        (headers("held", &digest), "IN_FLIGHT"),
        (headers("forbidden", &digest), "403 Forbidden"),
        (headers("panics", &digest), "RECONCILE_REQUIRED"),
        (headers("", &digest), "KEY_INVALID"),
        (headers("new", "sha-256=?"), "BODY_UNREADABLE"),
        (headers("new", "md5=:AAAA:"), "BODY_TOO_LARGE"),
        (String::new(), "KEY_MISSING"),
    ] {
        let answer = exchange(address, &headers, &body).await;
        assert!(answer.contains(expected), "{headers}: {answer}");
    }
    assert_eq!(app.runs(), 4);
}

#[tokio::test]
async fn a_client_that_asks_first_is_refused_without_its_upload() {
    let app = App::new(&layer(MemoryStore::new()).stream_uploads(SIZE as u64));
    assert_eq!(app.gist(keyed("k")).await, "201 ran");
    let digest = content_digest(["any"]);
    let headers =
        format!("expect: 100-continue\r\nidempotency-key: k\r\ncontent-digest: {digest}\r\n");
    let answer = exchange(serve(app.router).await, &headers, b"").await;
    assert!(answer.starts_with("HTTP/1.1 409"), "{answer}");
}
