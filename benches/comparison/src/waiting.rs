//! Waits and signals on PostgreSQL: against `recv` and `send` of the crate `dbos`, and by the million.
//!
//! `WAITING` gives how many operations are left waiting.

use std::{
    collections::HashMap,
    convert::Infallible,
    env,
    ops::Range,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use axum::{Router, extract::Request, response::Response, routing::post};
use dbos::{Config, DBOS, StartOptions};
use http::StatusCode;
use sqlx::postgres::PgPoolOptions;
use tokio::{sync::oneshot, task::JoinSet, time::sleep};
use tower::{ServiceExt, service_fn};
use tower_idempotency::{Engine, IdempotencyLayer, KeepRequests, PostgresStore, Steps};

use crate::{
    bodies::payment_json,
    load::{Kind, PATH, application, created, drive, fresh_keys, our_layer, request},
    rounds::{Times, interleaved, report},
    scale::resident_bytes,
    servers::postgres::PostgresServer,
};

const POOL_SIZE: u32 = 16;
const INTERVAL: Duration = Duration::from_secs(1);
const DEADLINE: Duration = Duration::from_secs(86_400);

/// Tells the caller of each payment when its next step began, once its outcome is stored.
type Listeners = Arc<Mutex<HashMap<String, oneshot::Sender<Instant>>>>;

#[derive(Clone)]
struct NextStep {
    key: String,
    began: Instant,
}

async fn pay(steps: Steps) -> Result<Response, Infallible> {
    let key = steps.attempt().key().to_owned();
    assert_eq!(steps.wait("confirm", &key, DEADLINE).await, Some(true));
    let began =
        steps.read("next", async || Ok::<_, Infallible>(())).await.map(|()| Instant::now())?;
    let mut response = created();
    response.extensions_mut().insert(NextStep { key, began });
    Ok(response)
}

/// One replica, with its finisher.
#[derive(Clone)]
struct Payments {
    app: Router,
    engine: Engine,
    listeners: Listeners,
}

impl Payments {
    fn start(layer: IdempotencyLayer<PostgresStore>) -> Self {
        let layer = layer.resumable().keep_requests(KeepRequests::new());
        let app = Router::new().route(PATH, post(pay)).layer(layer.clone()).with_state(());
        let payments =
            Self { app, engine: layer.engine().clone(), listeners: Listeners::default() };
        let Self { app, listeners, .. } = payments.clone();
        let watched = service_fn(move |request: Request<_>| {
            let (response, listeners) = (app.clone().oneshot(request), listeners.clone());
            async move {
                let mut response = response.await?;
                if let Some(NextStep { key, began }) = response.extensions_mut().remove() {
                    listeners.lock().unwrap().remove(&key).unwrap().send(began).unwrap();
                }
                Ok::<_, Infallible>(response)
            }
        });
        tokio::spawn(layer.finisher(watched, INTERVAL));
        payments
    }

    /// Gives the key of a payment that now waits.
    async fn begin(&self, number: u64) -> String {
        let request = request(Kind::FirstRun, number, &payment_json(200));
        let key = request.headers()["idempotency-key"].to_str().unwrap().to_owned();
        let response = self.app.clone().oneshot(request).await.unwrap();
        assert_eq!(response.status(), StatusCode::TOO_MANY_REQUESTS);
        key
    }

    /// Takes a payment to its end. Gives the time from its signal, which `sender` sends, to its next step.
    async fn complete(&self, number: u64, sender: &Engine) -> Duration {
        let (key, (listener, next_step)) = (self.begin(number).await, oneshot::channel());
        self.listeners.lock().unwrap().insert(key.clone(), listener);
        let sent = Instant::now();
        sender.signal("acct_1042", "confirm", &key, &true).await.unwrap();
        next_step.await.unwrap() - sent
    }
}

pub(crate) async fn compare() {
    let server = PostgresServer::start(&[]);
    let layer = replica(&server.url()).await;
    let payments = Payments::start(layer.clone());
    memory(&payments).await;
    latency(&payments, layer, replica(&server.url()).await.engine()).await;
    throughput(&payments, &server.url()).await;
}

async fn replica(url: &str) -> IdempotencyLayer<PostgresStore> {
    let pool = PgPoolOptions::new().max_connections(POOL_SIZE);
    let store = PostgresStore::new(pool.connect(url).await.unwrap());
    store.create_schema().await.unwrap();
    our_layer(store)
}

async fn memory(payments: &Payments) {
    let count = env::var("WAITING").map_or(1_000_000, |text| text.parse().expect("WAITING"));
    let payments = payments.clone();
    let begin = move |number| {
        let payments = payments.clone();
        async move { drop(payments.begin(number).await) }
    };
    // The first ones grow the pools and the allocator's arenas.
    in_parallel(fresh_keys(10_000), 256, begin.clone()).await;
    let before = resident_bytes();
    in_parallel(fresh_keys(count), 256, begin).await;
    sleep(INTERVAL * 3).await;
    let [before, after] = [before, resident_bytes()].map(|bytes| bytes as f64 / 1e6);
    println!("{count} more waiting: {before:.1} MB resident before, {after:.1} MB after");
}

async fn latency(payments: &Payments, plain: IdempotencyLayer<PostgresStore>, other: &Engine) {
    let (plain, body) = (application().layer(plain), payment_json(200));
    let [mut signals, mut requests] = <[Times; 2]>::default();
    for number in fresh_keys(201) {
        signals.push(payments.complete(number, &payments.engine).await.as_nanos() as f64);
        requests.push(drive(&plain, Kind::FirstRun, fresh_keys(1), &body, 1).await);
    }
    report("one replica", ("signal to next step", &signals), ("plain request", &requests));

    let mut longest = Duration::ZERO;
    for number in fresh_keys(7) {
        sleep(INTERVAL.mul_f64(fastrand::f64() / 4.0)).await;
        longest = longest.max(payments.complete(number, other).await);
    }
    println!(
        "signal on another replica: within {:.2} intervals",
        longest.div_duration_f64(INTERVAL)
    );
}

async fn throughput(payments: &Payments, url: &str) {
    let dbos = DBOS::new(Config {
        app_version: Some("1".to_owned()),
        max_connections: POOL_SIZE,
        ..Config::new("comparison", url)
    });
    let workflow = dbos.register_workflow("payment", workflow).unwrap();
    dbos.launch().await.unwrap();
    let dbos = Arc::new(dbos);

    let (sender, workflow) = (dbos.clone(), Arc::new(workflow));
    let theirs = move |number: u64| {
        let (sender, workflow) = (sender.clone(), workflow.clone());
        async move {
            let (id, body) = (number.to_string(), String::from_utf8(payment_json(200).into()));
            let options = StartOptions { workflow_id: Some(&id), ..StartOptions::default() };
            let handle = workflow.start_with(body.unwrap(), options).await.unwrap();
            sender.send(&id, &true).await.unwrap();
            assert!(handle.result().await.unwrap());
        }
    };
    let payments = payments.clone();
    let ours = move |number| {
        let payments = payments.clone();
        async move { _ = payments.complete(number, &payments.engine).await }
    };
    let mut times = <[Times; 2]>::default();
    for side in interleaved(7, 2) {
        times[side].push(match side {
            0 => in_parallel(fresh_keys(640), 64, theirs.clone()).await,
            _ => in_parallel(fresh_keys(640), 64, ours.clone()).await,
        });
    }
    report("wait and signal, 64 at once", ("dbos", &times[0]), ("ours", &times[1]));
    dbos.shutdown().await;
}

async fn workflow(_request: String) -> dbos::Result<bool> {
    Ok(dbos::recv(None, DEADLINE).await?.unwrap_or(false))
}

/// Does `work` for each number from `callers` tasks, and gives the nanoseconds for each.
async fn in_parallel<F: Future<Output = ()> + Send>(
    numbers: Range<u64>,
    callers: usize,
    work: impl Fn(u64) -> F + Clone + Send + 'static,
) -> f64 {
    let started = Instant::now();
    let caller = |first| {
        let (work, numbers) = (work.clone(), numbers.clone().skip(first).step_by(callers));
        async move {
            for number in numbers {
                work(number).await;
            }
        }
    };
    JoinSet::from_iter((0..callers).map(caller)).join_all().await;
    started.elapsed().as_nanos() as f64 / (numbers.end - numbers.start) as f64
}
