//! Memory per record, and time per request as the store grows.

use std::{env, fs, process::Command};

use axum::Router;

use crate::{
    bodies::payment_json,
    load::{Kind, drive, fresh_keys, ours_in_memory},
    rounds::{Times, interleaved, report},
};

const RECORDS: u64 = 1_000_000;

pub(crate) async fn compare() {
    // Each in a new process, whose allocator has no freed memory to hand out again.
    for side in ["ours", "peer"] {
        let output =
            Command::new(env::current_exe().unwrap()).arg(format!("fill-{side}")).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        print!("{:<34} {side} {}", "memory per record", String::from_utf8_lossy(&output.stdout));
    }

    let body = payment_json(200);
    let mut stores = Vec::new();
    for records in [RECORDS, RECORDS / 10] {
        let (app, keys) = (ours_in_memory(), fresh_keys(records));
        drive(&app, Kind::FirstRun, keys.clone(), &body, 1).await;
        stores.push((app, keys));
    }
    let [mut first, mut retry] = <[[Times; 2]; 2]>::default();
    for side in interleaved(11, 2) {
        let (app, stored) = &mut stores[side];
        first[side].push(drive(app, Kind::FirstRun, fresh_keys(2_000), &body, 1).await);
        retry[side]
            .push(drive(app, Kind::Retry, stored.start..stored.start + 2_000, &body, 1).await);
        stored.start += 2_000;
    }
    for (work, [large, small]) in [("growth, first run", first), ("growth, identical retry", retry)]
    {
        report(work, ("1,000,000", &large), ("100,000", &small));
    }
}

/// Prints how much the resident size grows for each of a million records.
pub(crate) async fn fill(app: Router) {
    let before = resident_bytes();
    drive(&app, Kind::FirstRun, fresh_keys(RECORDS), &payment_json(200), 1).await;
    println!("{} B", (resident_bytes() - before) / RECORDS);
}

pub(crate) fn resident_bytes() -> u64 {
    let status = fs::read_to_string("/proc/self/status").expect("this part needs Linux");
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    kibibytes.trim().trim_end_matches(" kB").parse::<u64>().unwrap() * 1024
}
