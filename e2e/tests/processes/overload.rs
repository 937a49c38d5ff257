//! Storms against one server whose memory is capped.
//!
//! The full storm, with its memory figures:
//! `cargo test --all-features --test e2e overload -- --ignored --nocapture`. glibc keeps
//! freed memory resident. To see it returned, set `LD_PRELOAD=libjemalloc.so.2` and
//! `MALLOC_CONF=dirty_decay_ms:0,muzzy_decay_ms:0`.

use std::{fs, io, iter};

use axum::body::Body;
use bytes::Bytes;
use futures_util::{StreamExt, future::join_all, stream};
use http::Request;
use tokio::{process::Command, task::JoinSet, time::sleep};

use super::rig::{Rig, Sandbox, admin, runs_among, switched};
use crate::{
    example::Example,
    support::{Client, Edit, chunked, keyed, secs},
};

pub(super) const MIB: usize = 1 << 20;

/// How many requests hyper's server takes at once on one HTTP/2 connection.
const STREAMS: usize = 200;

/// A server that aborts if its heap and stacks pass `cap` MiB.
pub(super) async fn capped(rig: &Rig, cap: usize, flags: &str) -> Sandbox {
    let sandbox = rig.command(&format!("--lease-ms 3600000 {flags}")).into_std();
    let mut command = Command::new("sh");
    command
        .args(["-c", &format!(r#"ulimit -d {} && exec "$0" "$@""#, cap << 10)])
        .arg(sandbox.get_program())
        .args(sandbox.get_args())
        // Each worker has a stack and an arena, so their number must not depend on the machine.
        .env("TOKIO_WORKER_THREADS", "2");
    Sandbox::new(Example::run(&mut command).await)
}

/// A client with a connection of its own, already open.
pub(super) async fn connect(server: &Sandbox) -> Client {
    let client = Client::http2(server.process.address);
    assert_eq!(client.send(keyed("").by("GET").at("/status")).await.status, 200);
    client
}

/// Offers 64 MiB in each of `count` bodies, eight at a time. Half of them declare their length.
async fn bodies_past_the_limit(server: &Sandbox, count: usize) {
    let chunk = Bytes::from(vec![b' '; MIB / 16]);
    let upload = async |n: usize| {
        let mut request = keyed("large").carrying(chunked(iter::repeat_n(chunk.clone(), 1024)));
        if n.is_multiple_of(2) {
            request = request.with("content-length", (64 * MIB).to_string());
        }
        assert_eq!(connect(server).await.send(request).await.gist(), "413 BODY_TOO_LARGE");
    };
    stream::iter(0..count).for_each_concurrent(8, upload).await;
    assert!(server.record("large").await.is_null());
}

/// Each upload declares 4 MiB, sends 1 KiB and stalls.
async fn slow_uploads(server: &Sandbox, count: usize) {
    let upload = || -> Request<Body> {
        let start = stream::iter([io::Result::Ok(vec![b' '; 1024])]);
        let body = Body::from_stream(start.chain(stream::pending()));
        keyed("slow").with("content-length", (4 * MIB).to_string()).carrying(body)
    };
    let mut uploads = JoinSet::new();
    for _ in 0..count / STREAMS {
        let client = connect(server).await;
        uploads.extend((0..STREAMS).map(|_| client.send(upload())));
    }
    for answer in uploads.join_all().await {
        assert_eq!(answer.gist(), "408 BODY_STALLED");
    }
    assert!(server.record("slow").await.is_null());
}

async fn waiting_duplicates(rig: &Rig, server: &Sandbox, key: &str, count: usize) {
    let first = server.hold(key, "before=hold").await;
    let mut duplicates = JoinSet::new();
    for _ in 0..count / STREAMS {
        let client = connect(server).await;
        duplicates.extend((0..STREAMS).map(|_| client.send(keyed(key))));
        server.reaches("operations", 1 + duplicates.len()).await;
    }
    server.release().await;
    assert_eq!(first.await.unwrap().unwrap().gist(), "201 ran");
    assert_eq!(runs_among(&duplicates.join_all().await, rig, key).await, 0);
}

/// Clients hang up on held handlers until their scope has its share of `operations`.
async fn disconnects(rig: &Rig, server: &Sandbox, prefix: &str, operations: usize) {
    let limit = operations / 4 * 3;
    let (key, effects) = (|n: usize| format!("{prefix}-{n}"), rig.effects().await.len());
    assert_eq!(server.gist(keyed(prefix)).await, "201 ran");
    for start in (0..limit).step_by(STREAMS) {
        let (client, end) = (connect(server).await, limit.min(start + STREAMS));
        let _hung_up_when_dropped: JoinSet<_> =
            (start..end).map(|n| client.try_send(switched(&key(n), "before=hold"))).collect();
        server.reaches("held", end).await;
    }
    for refused in join_all((limit..limit + 8).map(|n| server.send(keyed(&key(n))))).await {
        assert_eq!(refused.gist(), "503 OVERLOADED");
        assert!(refused.header("retry-after").is_some());
    }
    assert_eq!(server.gist(keyed(prefix)).await, "201 replay");
    assert_eq!(server.count("operations").await, limit);

    server.release().await;
    server.reaches("operations", 0).await;
    assert_eq!(server.gist(keyed(&key(0))).await, "201 replay");
    assert_eq!(server.gist(keyed(&key(limit))).await, "201 ran");
    assert_eq!(rig.effects().await.len(), effects + limit + 2);
}

#[tokio::test]
async fn bodies_past_the_limit_are_refused_unread() {
    let rig = Rig::new("memory");
    bodies_past_the_limit(&capped(&rig, 128, "").await, 16).await;
    assert!(rig.effects().await.is_empty());
}

#[tokio::test]
async fn slow_uploads_hold_only_what_they_sent_and_time_out() {
    let rig = Rig::new("memory");
    slow_uploads(&capped(&rig, 128, "--read-timeout-ms 1000").await, 400).await;
    assert!(rig.effects().await.is_empty());
}

#[tokio::test]
async fn a_crowd_of_duplicates_waits_for_one_run() {
    let rig = Rig::new("memory");
    waiting_duplicates(&rig, &capped(&rig, 128, "--wait-ms 600000").await, "k", 1000).await;
}

#[tokio::test]
async fn handlers_whose_clients_have_gone_are_bounded_and_finish() {
    let rig = Rig::new("memory");
    disconnects(&rig, &capped(&rig, 128, "--max-operations 500").await, "k", 500).await;
}

/// A figure from `/proc/PID/status`, in MiB.
pub(super) fn memory(server: &Sandbox, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{}/status", server.process.pid())).unwrap();
    let (_, rest) = status.split_once(&format!("{field}:")).unwrap();
    rest.split_whitespace().next().unwrap().parse::<f64>().unwrap() / 1024.0
}

/// An allocator may keep what is freed, so the check is that further storms need no more memory.
#[tokio::test]
#[ignore = "takes minutes, and up to 1.5 GiB"]
async fn repeated_storms_at_the_default_limits_do_not_grow_memory() {
    let rig = Rig::new("memory");
    let server = capped(&rig, 1536, "--wait-ms 600000 --read-timeout-ms 10000").await;
    let report = |stage: &str| {
        let [now, peak] = ["VmRSS", "VmHWM"].map(|field| memory(&server, field));
        println!("{stage}: {now:.0} MiB resident, peak so far {peak:.0} MiB");
        now
    };
    assert_eq!(server.gist(keyed("warm-up")).await, "201 ran");
    report("baseline");
    let mut left = Vec::new();
    for storm in 1..=3 {
        bodies_past_the_limit(&server, 64).await;
        report("  after 64 bodies of 64 MiB");
        slow_uploads(&server, 2000).await;
        report("  after 2,000 slow uploads");
        waiting_duplicates(&rig, &server, &format!("crowd{storm}"), 10_000).await;
        report("  after 10,000 waiting duplicates");
        disconnects(&rig, &server, &format!("storm{storm}"), 65_536).await;
        report("  after 49,152 disconnects");

        // The records are meant to stay, so they are erased to see what else does.
        assert_eq!(server.send(admin("records?scope=acme").by("DELETE")).await.status, 200);
        // The store gives its tables back in the background.
        sleep(secs(5)).await;
        left.push(report(&format!("after storm {storm}, with its records erased")));
    }
    assert!(left[2] < left[0] * 1.1, "memory grew: {left:?}");
}
