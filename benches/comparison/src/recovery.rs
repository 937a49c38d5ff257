//! What recovery costs an idle replica, and how soon it takes a record, as parked ones pile up.
//!
//! `PARKED` gives the sizes, as in `100000,1000000`, and `PARKED_BYTES` that of each kept body.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use axum::{Extension, Router, routing::post};
use http::StatusCode;
use sqlx::PgPool;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy},
    net::{TcpListener, TcpStream},
    sync::mpsc,
    task::JoinSet,
    time::sleep,
};
use tower::ServiceExt;
use tower_idempotency::{
    Attempt, KeepRequests, MemoryStore, PostgresStore, Resolution, SqliteStore, Store,
    operator::Filter,
    reconciler_fn,
    store::{Group, RecordId, Write},
};

use crate::{
    bodies::payment_json,
    load::{Kind, PATH, fresh_keys, our_layer, request},
    servers::{
        postgres::PostgresServer,
        redis::{RedisServer, redis_store_at},
    },
};

const INTERVAL: Duration = Duration::from_secs(1);
const QUIET_PERIOD: Duration = Duration::from_secs(3);
const WINDOW: Duration = Duration::from_secs(20);

/// The scan that repairs the index has begun by then, so its cost is measured too.
const WARM_UP: Duration = Duration::from_secs(62);

pub(crate) async fn redis() {
    let server = RedisServer::start(&["--appendonly", "no"]);
    let (url, bytes) = relay(&server.url()).await;
    let (filler, replica) = (redis_store_at(&server.url()).await, redis_store_at(&url).await);
    measure("Redis", filler, replica, || bytes.load(Relaxed)).await;
}

pub(crate) async fn postgres() {
    let server = PostgresServer::start(&[]);
    let (url, bytes) = relay(&server.url()).await;
    let filler = PostgresStore::new(PgPool::connect(&server.url()).await.unwrap());
    filler.create_schema().await.unwrap();
    let replica = PostgresStore::new(PgPool::connect(&url).await.unwrap());
    measure("PostgreSQL", filler, replica, || bytes.load(Relaxed)).await;
}

pub(crate) async fn sqlite() {
    let folder = tempfile::tempdir().unwrap();
    let store = SqliteStore::open(folder.path().join("records.db")).await.unwrap();
    measure("SQLite, pages of its file", store.clone(), store, bytes_read_from_files).await;
}

async fn measure<S: Store + Clone>(name: &str, filler: S, replica: S, bytes: impl Fn() -> u64) {
    let (asked, mut questions) = mpsc::unbounded_channel();
    let reconciler =
        reconciler_fn(async move |_| asked.send(Instant::now()).map(|()| Resolution::NotApplied));
    let plain = our_layer(replica).reconciler("r", QUIET_PERIOD, reconciler.everything());
    let orders = plain.clone().resumable().keep_requests(KeepRequests::new());
    let in_doubt = Router::new().route(PATH, post(async || StatusCode::BAD_GATEWAY)).layer(plain);
    let (finisher, began) =
        (tokio::spawn(orders.finisher(Router::new(), INTERVAL)), Instant::now());

    let (parked, mut filled) = (abandoned_order().await, 0);
    for size in variable("PARKED", "100000,1000000").split(',') {
        let size = size.trim().parse().expect("PARKED");
        fill(&filler, &parked, filled..size).await;
        filled = size;
        sleep(WARM_UP.saturating_sub(began.elapsed()).max(INTERVAL)).await;

        let before = bytes();
        sleep(WINDOW).await;
        let in_a_second = (bytes() - before) / WINDOW.as_secs();

        let mut longest = Duration::ZERO;
        for number in fresh_keys(7) {
            sleep(INTERVAL.mul_f64(fastrand::f64())).await;
            let sent = Instant::now();
            let request = request(Kind::FirstRun, number, &payment_json(200));
            in_doubt.clone().oneshot(request).await.unwrap();
            let asked = questions.recv().await.unwrap();
            longest = longest.max(asked.duration_since(sent + QUIET_PERIOD));
        }
        println!(
            "{name}, {size} parked: {in_a_second} bytes read a second while idle; a due record is \
             taken within {:.2} intervals",
            longest.div_duration_f64(INTERVAL)
        );
    }
    finisher.abort();
}

/// The write of an order that the finisher has given up.
async fn abandoned_order() -> Write {
    let layer = our_layer(MemoryStore::new());
    let layer = layer.resumable().keep_requests(KeepRequests::new().max_tries(1));
    let order = async |Extension(attempt): Extension<Attempt>| {
        attempt.steps().repeatable("ship", async |_| Err::<(), _>(StatusCode::BAD_GATEWAY)).await
    };
    let app = Router::new().route(PATH, post(order)).layer(layer.clone());
    let body = payment_json(variable("PARKED_BYTES", "200").parse().expect("PARKED_BYTES"));
    app.clone().oneshot(request(Kind::FirstRun, fresh_keys(1).start, &body)).await.unwrap();
    let finisher = tokio::spawn(layer.finisher(app, Duration::from_millis(1)));
    sleep(Duration::from_millis(500)).await;
    finisher.abort();

    let listing = layer.engine().operator().records(Filter::new().abandoned()).await.unwrap();
    let record = &listing.records()[0];
    let id = RecordId::new("", record.scope(), record.key()).unwrap();
    let entry = layer.store().read(&id).await.unwrap().unwrap();
    let abandoned = Group::new(3).unwrap();
    Write::scheduled(entry.bytes().clone(), entry.version(), abandoned, None)
}

/// Copies one record under many ids, from enough tasks that the store commits them in batches.
async fn fill(store: &(impl Store + Clone), write: &Write, numbers: Range<u64>) {
    const TASKS: usize = 512;
    let task = |first| {
        let (store, write) = (store.clone(), write.clone());
        let numbers = numbers.clone().skip(first).step_by(TASKS);
        async move {
            for number in numbers {
                let id = RecordId::new("", "parked", &number.to_string()).unwrap();
                _ = store.insert(&id, &write).await.unwrap();
            }
        }
    };
    JoinSet::from_iter((0..TASKS).map(task)).join_all().await;
}

/// Gives a URL that leads to the loopback server at `url`, and counts the bytes that it answers with.
async fn relay(url: &str) -> (String, Arc<AtomicU64>) {
    let after_host = url.split_once("127.0.0.1:").unwrap().1;
    let port = after_host.split(|c: char| !c.is_ascii_digit()).next().unwrap();
    let (server, bytes) = (format!("127.0.0.1:{port}"), Arc::<AtomicU64>::default());
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = url.replace(&server, &listener.local_addr().unwrap().to_string());
    let counter = bytes.clone();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let Ok(server) = TcpStream::connect(&server).await else { return };
            client.set_nodelay(true).and(server.set_nodelay(true)).unwrap();
            let (mut from_client, mut to_client) = client.into_split();
            let (mut from_server, mut to_server) = server.into_split();
            tokio::spawn(async move { copy(&mut from_client, &mut to_server).await });
            let counter = counter.clone();
            tokio::spawn(async move {
                let mut buffer = vec![0; 1 << 16];
                while let Ok(length @ 1..) = from_server.read(&mut buffer).await {
                    counter.fetch_add(length as u64, Relaxed);
                    _ = to_client.write_all(&buffer[..length]).await;
                }
            });
        }
    });
    (url, bytes)
}

fn bytes_read_from_files() -> u64 {
    let counts = std::fs::read_to_string("/proc/self/io").expect("this part needs Linux");
    counts.lines().find_map(|line| line.strip_prefix("rchar: ")?.parse().ok()).unwrap()
}

fn variable(name: &str, default: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| default.to_owned())
}
