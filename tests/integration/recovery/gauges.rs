//! The series that alerts need exist from the start, and stay fresh.

use std::sync::atomic::Ordering::SeqCst;

use metrics::{
    Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit,
    atomics::AtomicU64,
};

use super::*;

/// The counters and gauges by name, with the values of their labels.
#[derive(Default)]
struct Series(Mutex<HashMap<String, Arc<AtomicU64>>>);

impl Series {
    fn cell(&self, key: &Key) -> Arc<AtomicU64> {
        let name = key.labels().fold(key.name().to_owned(), |name, it| name + " " + it.value());
        self.0.lock().unwrap().entry(name.trim().to_owned()).or_default().clone()
    }

    fn counter(&self, name: &str) -> Option<u64> {
        Some(self.0.lock().unwrap().get(&format!("idempotency_{name}"))?.load(SeqCst))
    }

    fn gauges(&self) -> [Option<f64>; 3] {
        ["unknown", "interrupted", "abandoned"]
            .map(|name| self.counter(&format!("{name}_records")).map(f64::from_bits))
    }
}

impl Recorder for Series {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.cell(key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.cell(key))
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

#[tokio::test(start_paused = true)]
async fn counters_exist_at_zero_without_any_loop_and_a_dropped_outcome_is_counted() {
    let series = Series::default();
    let _recording = metrics::set_default_local_recorder(&series);
    let store = MemoryStore::new();
    let owner = layer(Faulty::new(store.clone()));
    for name in ["lost_data_total record", "lost_data_total marker", "dropped_outcomes_total"] {
        assert_eq!(series.counter(name), Some(0), "{name}");
    }
    cut_off(&owner, owner.store()).await;
    sleep(secs(40)).await;
    layer(store).engine().operator().erase_scope("acme").await.unwrap();
    owner.store().always(None);
    owner.drain().await;
    assert_eq!(series.counter("dropped_outcomes_total"), Some(1));
}

#[tokio::test(start_paused = true)]
async fn a_finisher_sets_every_gauge_and_keeps_them_fresh_while_its_tries_hang() {
    let series = Series::default();
    let _recording = metrics::set_default_local_recorder(&series);
    let (store, bank) = (MemoryStore::new(), Bank::new(Mood::Fails));
    let orders = keeping(store.clone(), 24);
    tokio::spawn(orders.finisher(bank.routes(&orders), secs(1)));
    sleep(millis(1)).await;
    assert_eq!(series.gauges(), [Some(0.0); 3]);

    fail_many(&bank.routes(&orders), 100, |it| it).await;
    send(&bank.routes(&layer(store.clone()).resumable()), keyed("not kept")).await;
    bank.set(|_, _| Mood::Hangs);
    sleep(secs(10)).await;
    let link = Faulty::new(store);
    cut_off(&layer(link.clone()), &link).await;
    sleep(secs(33)).await;
    assert_eq!(series.gauges(), [1.0, 101.0 - 24.0, 1.0].map(Some));
}

on_every_store! {
    async fn the_gauges_start_at_zero_and_follow_the_store(store) {
        let series = Series::default();
        let _recording = metrics::set_default_local_recorder(&series);
        let (orders, bank) = (keeping(store.clone(), 1), Bank::new(Mood::Fails));
        tokio::spawn(orders.finisher(bank.routes(&orders), millis(50)));
        let until = async |gauges: [f64; 3]| {
            eventually("the gauges", async || (series.gauges() == gauges.map(Some)).then_some(())).await;
        };
        until([0.0; 3]).await;
        fail_many(&bank.routes(&orders), 3, |it| it).await;
        send(&in_doubt(&layer(store)), keyed("unknown")).await;
        until([1.0, 3.0, 3.0]).await;
    }
}
