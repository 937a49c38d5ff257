//! Measures the layer against the crate `idempotent`, through an axum `Router`.
//!
//! Give the names of the parts to run, or none for all. `docs/performance.md` has the method.

mod distant;
mod durable;
mod group_commit;
mod in_memory;
mod listing;
mod load;
mod on_redis;
mod payouts;
mod recovery;
mod rounds;
mod scale;
mod sealing;
mod steps;
mod waiting;

#[path = "../../support/mod.rs"]
mod bodies;

#[allow(dead_code)]
#[path = "../../../tests/integration/servers"]
mod servers {
    pub(crate) mod postgres;
    pub(crate) mod redis;
    pub(crate) mod slow_link;
    mod supervisor;
}

const PARTS: [&str; 17] = [
    "latency",
    "throughput",
    "keyless",
    "scale",
    "redis",
    "postgres",
    "plain-postgres",
    "plain-sqlite",
    "distant",
    "listing",
    "recovery-redis",
    "recovery-postgres",
    "recovery-sqlite",
    "steps",
    "payouts",
    "waiting",
    "sealing",
];

fn main() {
    let mut parts: Vec<String> = std::env::args().skip(1).collect();
    if parts.is_empty() {
        parts = PARTS.map(String::from).into();
    }
    let workers = std::env::var("WORKERS").map_or(2, |text| text.parse().expect("WORKERS"));
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime = builder.worker_threads(workers).enable_all().build().unwrap();
    // On a worker, as a server's connections are.
    let all = runtime.spawn(async move {
        for part in parts {
            let started = std::time::Instant::now();
            match part.as_str() {
                "latency" => in_memory::latency().await,
                "throughput" => in_memory::throughput().await,
                "keyless" => in_memory::keyless().await,
                "scale" => scale::compare().await,
                "fill-ours" => scale::fill(load::ours_in_memory()).await,
                "fill-peer" => scale::fill(load::peer_in_memory()).await,
                "redis" => on_redis::compare().await,
                "postgres" => durable::postgres().await,
                "plain-postgres" => group_commit::postgres().await,
                "plain-sqlite" => group_commit::sqlite().await,
                "distant" => distant::compare().await,
                "listing" => listing::compare().await,
                "recovery-redis" => recovery::redis().await,
                "recovery-postgres" => recovery::postgres().await,
                "recovery-sqlite" => recovery::sqlite().await,
                "waiting" => waiting::compare().await,
                "steps" => steps::compare().await,
                "payouts" => payouts::compare().await,
                "sealing" => sealing::compare().await,
                other => panic!("{other:?} is none of {PARTS:?}"),
            }
            eprintln!("({part} took {:.0?})", started.elapsed());
        }
    });
    runtime.block_on(all).unwrap();
}
