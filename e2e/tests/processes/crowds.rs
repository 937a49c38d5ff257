//! Clients that would take a server's memory, operations or workers from everyone else.
//!
//! The full crowds, with their figures:
//! `cargo test --all-features --test e2e crowds -- --ignored --nocapture --test-threads 1`.

use std::{cell::Cell, time::Duration};

use futures_util::future::join_all;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
    time::{Instant, sleep},
};

use super::{
    overload::{MIB, capped, connect, memory},
    rig::{Rig, Sandbox, switched},
};
use crate::{
    servers::{RedisServer, postgres_url, redis_call, redis_url},
    support::{Edit, TENANT, eventually, keyed, millis},
};

/// The body of [`keyed`].
const CHARGE: &[u8] = br#"{"amount":100,"currency":"eur"}"#;

/// Opens a connection that takes little without being read, and sends a request's head on it.
async fn begin(server: &Sandbox, key: &str, length: usize) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    let mut socket = socket.connect(server.process.address).await.unwrap();
    let head = format!(
        "POST /v1/charges HTTP/1.1\r\nhost: sandbox\r\n{TENANT}: acme\r\nidempotency-key: {key}\r\n\
         content-type: application/json\r\ncontent-length: {length}\r\n\r\n"
    );
    socket.write_all(head.as_bytes()).await.unwrap();
    socket
}

/// Stores a response of 4 MiB, and sends `count` retries of it, whose answers nobody has read.
async fn retries_of_a_large_response(server: &Sandbox, count: usize) -> Vec<TcpStream> {
    assert_eq!(server.gist(switched("large", &format!("bytes={}", 4 * MIB))).await, "201 ran");
    let mut sockets = Vec::new();
    for _ in 0..count {
        let mut socket = begin(server, "large", CHARGE.len()).await;
        socket.write_all(CHARGE).await.unwrap();
        sockets.push(socket);
    }
    sockets
}

/// Has another tenant run a small charge, and gives how long that took.
async fn bystander(server: &Sandbox) -> Duration {
    let (request, start) = (keyed(&fastrand::u64(..).to_string()), Instant::now());
    assert_eq!(server.gist(request.with(TENANT, "bystander")).await, "201 ran");
    start.elapsed()
}

async fn replays_the_large_response(server: &Sandbox) {
    assert_eq!(server.insist("large").await.body.len(), 4 * MIB);
}

/// Gives the longest that a bystander waited.
async fn abandoned_retries(server: &Sandbox, count: usize) -> Duration {
    let sockets = retries_of_a_large_response(server, count).await;
    let mut longest = bystander(server).await;
    drop(sockets);
    for _ in 0..100 {
        longest = longest.max(bystander(server).await);
        sleep(millis(20)).await;
    }
    replays_the_large_response(server).await;
    longest
}

/// Gives how many were refused.
async fn slow_readers(server: &Sandbox, count: usize) -> usize {
    let (mut sockets, mut refused) = (retries_of_a_large_response(server, count).await, 0);
    for socket in &mut sockets {
        let mut start = [0; "HTTP/1.1 201".len()];
        socket.read_exact(&mut start).await.unwrap();
        assert!(matches!(&start, b"HTTP/1.1 201" | b"HTTP/1.1 503"), "{}", start.escape_ascii());
        refused += usize::from(start.ends_with(b"503"));
    }
    bystander(server).await;
    drop(sockets);
    replays_the_large_response(server).await;
    refused
}

/// Each upload sends all but the last byte of 4 MiB.
async fn stalled_uploads(server: &Sandbox, count: usize) {
    let (most, mut sockets) = (vec![b' '; 4 * MIB - 1], Vec::new());
    for n in 0..count {
        let mut socket = begin(server, &format!("upload-{n}"), 4 * MIB).await;
        // The server closes the connection of an upload that it refuses.
        let _ = socket.write_all(&most).await;
        sockets.push(socket);
    }
    bystander(server).await;
    drop(sockets);
    eventually("room for a large upload", async || {
        let answer = server.try_send(keyed("whole").carrying(most.clone())).await.ok()?;
        (answer.status == 201).then_some(())
    })
    .await;
}

const DEFAULTS: &str = "--store-timeout-ms 5000";

/// 32 MiB, so that a crowd of 100 is far past both this and the cap on memory.
const SMALL: &str = "--max-buffered-bytes 33554432";

#[tokio::test]
async fn abandoned_retries_of_a_large_response_leave_others_served() {
    for url in [redis_url().await, postgres_url().await] {
        abandoned_retries(&capped(&Rig::new(url), 256, SMALL).await, 100).await;
    }
}

#[tokio::test]
async fn slow_readers_of_a_large_response_are_bounded() {
    slow_readers(&capped(&Rig::new(redis_url().await), 256, SMALL).await, 100).await;
}

#[tokio::test]
async fn stalled_uploads_are_bounded() {
    stalled_uploads(&capped(&Rig::new("memory"), 256, SMALL).await, 100).await;
}

#[tokio::test]
#[ignore = "takes a minute, and up to 3 GiB"]
async fn large_crowds_at_the_default_limits_leave_others_served() {
    let redis = RedisServer::start(&[]);
    for url in [redis.url(), postgres_url().await] {
        let rig = Rig::new(url);
        let server = capped(&rig, 3072, DEFAULTS).await;
        let (longest, peak) = (abandoned_retries(&server, 600).await, memory(&server, "VmHWM"));
        println!(
            "600 abandoned retries, {}: others waited {longest:.1?}, {peak:.0} MiB",
            rig.store
        );
    }
    let info: redis::InfoDict = redis_call(&redis.url(), ("INFO", "memory")).await;
    let peak = info.get::<usize>("used_memory_peak").unwrap() / MIB;
    println!("Redis took {peak} MiB");
    assert!(peak < 100);

    let rig = Rig::new(redis_url().await);
    let server = capped(&rig, 3072, DEFAULTS).await;
    let refused = slow_readers(&server, 700).await;
    println!("700 slow readers: {refused} refused, {:.0} MiB", memory(&server, "VmHWM"));
    let server = capped(&rig, 3072, DEFAULTS).await;
    stalled_uploads(&server, 381).await;
    println!("381 stalled uploads: {:.0} MiB", memory(&server, "VmHWM"));
}

#[tokio::test]
async fn a_scope_that_takes_all_the_operations_it_can_leaves_some_for_others() {
    let rig = Rig::new("memory");
    let server = capped(&rig, 128, "--max-operations 100").await;
    let (client, refused) = (connect(&server).await, Cell::new(0));
    let greedy = join_all((0..150).map(async |n| {
        let gist = client.send(switched(&format!("k{n}"), "before=hold")).await.gist();
        assert!(gist == "201 ran" || gist == "503 OVERLOADED", "{gist}");
        refused.set(refused.get() + usize::from(gist != "201 ran"));
    }));
    let other = async {
        let all_in = async || (server.count("held").await + refused.get() == 150).then_some(());
        eventually("every request held or refused", all_in).await;
        bystander(&server).await;
        server.release().await;
    };
    tokio::join!(greedy, other);
    assert_eq!(refused.get(), 150 - 75);
}

/// On the workers, a small request would wait about as long as a wide one.
#[tokio::test]
#[ignore = "compares times, so it needs the machine to itself"]
async fn senders_of_wide_json_do_not_hold_up_small_requests() {
    let rig = Rig::new("memory");
    let server = capped(&rig, 3072, DEFAULTS).await;
    let members = (0..330_000_u32).map(|n| format!(r#""{:08x}":1"#, n.wrapping_mul(0x9e37_79b9)));
    let members: Vec<_> = members.take((4 * MIB - 2) / 13).collect();
    let wide = bytes::Bytes::from(format!("{{{}}}", members.join(",")));
    let percentile = |mut times: Vec<Duration>, percent: usize| {
        times.sort();
        times[(times.len() - 1) * percent / 100]
    };
    let small_until = async |end: Instant| {
        let mut times = Vec::new();
        while Instant::now() < end {
            times.push(bystander(&server).await);
            sleep(millis(10)).await;
        }
        percentile(times, 99)
    };
    let alone = small_until(Instant::now() + millis(3000)).await;

    let end = Instant::now() + millis(15_000);
    let senders = join_all((0..16).map(async |sender| {
        let mut times = Vec::new();
        while Instant::now() < end {
            let (key, start) = (format!("wide-{sender}-{}", times.len()), Instant::now());
            assert_eq!(server.gist(keyed(&key).carrying(wide.clone())).await, "201 ran");
            times.push(start.elapsed());
        }
        times
    }));
    let (wide, beside) = tokio::join!(senders, small_until(end));
    let wide = percentile(wide.concat(), 50);
    println!(
        "small p99: {alone:.1?} alone, {beside:.1?} beside wide requests that take {wide:.1?}"
    );
    assert!(beside < wide / 16);
}
