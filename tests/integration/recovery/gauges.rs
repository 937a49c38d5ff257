//! The series that alerts need exist from the start, and stay fresh.

use super::*;
use crate::series::Series;

fn gauges_in(series: &Series) -> [Option<f64>; 3] {
    ["unknown", "interrupted", "abandoned"]
        .map(|name| series.find(&format!("{name}_records namespace=")).map(f64::from_bits))
}

#[tokio::test(start_paused = true)]
async fn counters_exist_at_zero_without_any_loop_and_a_dropped_outcome_is_counted() {
    let series = Series::default();
    let _recording = metrics::set_default_local_recorder(&series);
    let store = MemoryStore::new();
    let owner = layer(Faulty::new(store.clone()));
    for name in
        ["lost_data_total what=record", "lost_data_total what=marker", "dropped_outcomes_total"]
    {
        assert_eq!(series.find(name), Some(0), "{name}");
    }
    cut_off(&owner, owner.store()).await;
    sleep(secs(40)).await;
    layer(store).engine().operator().erase_scope("acme").await.unwrap();
    owner.store().always(None);
    owner.drain().await;
    assert_eq!(series.find("dropped_outcomes_total"), Some(1));
}

#[tokio::test(start_paused = true)]
async fn a_finisher_sets_every_gauge_and_keeps_them_fresh_while_its_tries_hang() {
    let series = Series::default();
    let _recording = metrics::set_default_local_recorder(&series);
    let (store, bank) = (MemoryStore::new(), Bank::new(Mood::Fails));
    let orders = keeping(store.clone(), 24);
    tokio::spawn(orders.finisher(bank.routes(&orders), secs(1)));
    sleep(millis(1)).await;
    assert_eq!(gauges_in(&series), [Some(0.0); 3]);

    fail_many(&bank.routes(&orders), 100, |it| it).await;
    send(&bank.routes(&layer(store.clone()).resumable()), keyed("not kept")).await;
    bank.set(|_, _| Mood::Hangs);
    sleep(secs(10)).await;
    let link = Faulty::new(store);
    cut_off(&layer(link.clone()), &link).await;
    sleep(secs(33)).await;
    assert_eq!(gauges_in(&series), [1.0, 101.0 - 24.0, 1.0].map(Some));
}

on_every_store! {
    async fn the_gauges_start_at_zero_and_follow_the_store(store) {
        let series = Series::default();
        let _recording = metrics::set_default_local_recorder(&series);
        let (orders, bank) = (keeping(store.clone(), 1), Bank::new(Mood::Fails));
        tokio::spawn(orders.finisher(bank.routes(&orders), millis(50)));
        // After one slow count, as on a loaded machine, the next may be a minute away.
        let until = async |gauges: [f64; 3]| {
            let deadline = tokio::time::Instant::now() + secs(60) + crate::support::PATIENCE;
            while gauges_in(&series) != gauges.map(Some) {
                assert!(tokio::time::Instant::now() < deadline, "{:?}", gauges_in(&series));
                sleep(millis(10)).await;
            }
        };
        until([0.0; 3]).await;
        fail_many(&bank.routes(&orders), 3, |it| it).await;
        send(&in_doubt(&layer(store)), keyed("unknown")).await;
        until([1.0, 3.0, 3.0]).await;
    }
}
