//! Three steps on PostgreSQL, against a workflow of the crate `dbos`.
//!
//! Both sides keep the request, so that they can finish without the client. The steps do no work.

use std::{
    convert::Infallible,
    sync::atomic::{AtomicU64, Ordering},
};

use axum::{Router, response::Response, routing::post};
use dbos::{Config, DBOS, RunOptions};
use http::HeaderMap;
use sqlx::postgres::PgPoolOptions;
use tower_idempotency::{KeepRequests, PostgresStore, Steps};

use crate::{
    bodies::payment_json,
    load::{Kind, PATH, created, drive, fresh_keys, our_layer},
    rounds::{Times, interleaved, report},
    servers::postgres::PostgresServer,
};

const ROUNDS: usize = 9;
const POOL_SIZE: u32 = 16;
const STEPS: [&str; 3] = ["reserve", "charge", "receipt"];

/// How many steps have run.
static CALLS: AtomicU64 = AtomicU64::new(0);

async fn effect<E>() -> Result<String, E> {
    Ok(format!("ch_{:024}", CALLS.fetch_add(1, Ordering::Relaxed)))
}

pub(crate) async fn compare() {
    let server = PostgresServer::start(&[]);
    let pool = PgPoolOptions::new().max_connections(POOL_SIZE);
    let store = PostgresStore::new(pool.connect(&server.url()).await.unwrap());
    store.create_schema().await.unwrap();
    let layer = our_layer(store).resumable().keep_requests(KeepRequests::new());
    let (dbos, on_dbos) = launch_dbos(&server.url()).await;
    let routes = [on_dbos, post(checkout).layer(layer.clone()), post(all_once).layer(layer)];
    let apps = routes.map(|route| Router::new().route(PATH, route).with_state(()));

    let body = payment_json(200);
    for (callers, keys) in [(64, 1_280), (1, 100)] {
        let mut times = <[Times; 3]>::default();
        for side in interleaved(ROUNDS, apps.len()) {
            let time = drive(&apps[side], Kind::FirstRun, fresh_keys(keys), &body, callers).await;
            assert_eq!(CALLS.swap(0, Ordering::Relaxed), keys * STEPS.len() as u64);
            times[side].push(time);
        }
        for (kinds, ours) in [("one `once`", &times[1]), ("all `once`", &times[2])] {
            let work = format!("3 steps, {kinds}, {callers} at once");
            report(&work, ("dbos", &times[0]), ("ours", ours));
        }
    }
    dbos.shutdown().await;
}

async fn checkout(steps: Steps) -> Result<Response, Infallible> {
    steps.repeatable(STEPS[0], async |_| effect::<Infallible>().await).await?;
    steps.once(STEPS[1], async |_| effect::<Infallible>().await).await?;
    steps.repeatable(STEPS[2], async |_| effect::<Infallible>().await).await?;
    Ok(created())
}

/// The kind of step that costs most, since its intent is stored before it runs.
async fn all_once(steps: Steps) -> Result<Response, Infallible> {
    for name in STEPS {
        steps.once(name, async |_| effect::<Infallible>().await).await?;
    }
    Ok(created())
}

async fn launch_dbos(url: &str) -> (DBOS, axum::routing::MethodRouter) {
    let dbos = DBOS::new(Config {
        app_version: Some("1".to_owned()),
        max_connections: POOL_SIZE,
        // Its listener would keep one of the pool's connections, for messages that nothing here sends.
        use_listen_notify: false,
        ..Config::new("comparison", url)
    });
    let workflow = dbos.register_workflow("checkout", workflow).unwrap();
    dbos.launch().await.unwrap();
    let handler = async move |headers: HeaderMap, body: String| {
        let id = ["x-tenant-id", "idempotency-key"].map(|name| headers[name].to_str().unwrap());
        let id = id.join(":");
        let options = RunOptions { workflow_id: Some(&id), ..RunOptions::default() };
        workflow.run_with(body, options).await.unwrap();
        created()
    };
    (dbos, post(handler))
}

async fn workflow(_request: String) -> dbos::Result<String> {
    let mut last = String::new();
    for name in STEPS {
        last = dbos::step(name, effect).await?;
    }
    Ok(last)
}
