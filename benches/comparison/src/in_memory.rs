//! Both layers on their memory stores.

use std::{hint::black_box, time::Instant};

use sha2::{Digest, Sha256};
use tower::layer::util::Identity;

use crate::{
    bodies::{SIZES, payment_json},
    load::{Kind, application, drive, fresh_keys, ours_in_memory, peer_in_memory},
    rounds::{Times, interleaved, report},
};

const ROUNDS: usize = 21;
const SIDES: [fn() -> axum::Router; 2] = [ours_in_memory, peer_in_memory];

pub(crate) async fn latency() {
    for (label, size) in SIZES {
        let (body, count) = (payment_json(size), if size > 1024 { 1_000 } else { 20_000 });
        let ([mut first, mut retry], mut hash) = (<[[Times; 2]; 2]>::default(), Times::default());
        for side in interleaved(ROUNDS, 3) {
            let Some(make) = SIDES.get(side) else {
                let started = Instant::now();
                (0..count).for_each(|_| _ = black_box(Sha256::digest(black_box(&body))));
                hash.push(started.elapsed().as_nanos() as f64 / count as f64);
                continue;
            };
            let (app, keys) = (make(), fresh_keys(count));
            first[side].push(drive(&app, Kind::FirstRun, keys.clone(), &body, 1).await);
            retry[side].push(drive(&app, Kind::Retry, keys, &body, 1).await);
            retire(app).await;
        }
        for (work, [ours, peer]) in [("first run", first), ("identical retry", retry)] {
            let work = format!("{label}, {work}");
            report(&work, ("ours", &ours), ("peer", &peer));
            if size > 1024 {
                report(&work, ("ours", &ours), ("SHA-256", &hash));
            }
        }
    }
}

pub(crate) async fn throughput() {
    let (body, mut times) = (payment_json(200), <[Times; 2]>::default());
    for side in interleaved(ROUNDS, 2) {
        let app = SIDES[side]();
        times[side].push(drive(&app, Kind::FirstRun, fresh_keys(64_000), &body, 64).await);
        retire(app).await;
    }
    report("64 tasks, 200 B, throughput", ("peer", &times[1]), ("ours", &times[0]));
}

/// axum boxes a route again for any layer, so the baseline is a layer that does nothing.
pub(crate) async fn keyless() {
    let no_op = application().layer(Identity::new()).with_state(());
    let apps = [ours_in_memory(), no_op, application().with_state(()), peer_in_memory()];
    let (body, mut times) = (payment_json(200), <[Times; 4]>::default());
    for side in interleaved(5 * ROUNDS, apps.len()) {
        times[side].push(drive(&apps[side], Kind::Keyless, 0..20_000, &body, 1).await);
    }
    for (side, name) in [(1, "empty layer"), (2, "no layer"), (3, "peer")] {
        report("no key", ("ours", &times[0]), (name, &times[side]));
    }
}

/// The peer frees its records in a task, which must not run into the next side's time.
async fn retire(app: axum::Router) {
    drop(app);
    tokio::time::sleep(std::time::Duration::from_millis(60)).await;
}
