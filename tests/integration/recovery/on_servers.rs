//! Short forms, in real time and on every store, of cases that the other files time exactly in memory.

use super::*;

const LEASE: Duration = Duration::from_millis(1500);

/// Leaves the key `k` with an owner who is cut off, and returns once its lease has lapsed.
async fn lapsed_owner(store: &AnyStore) -> IdempotencyLayer<Faulty> {
    let owner = layer(Faulty::new(store.clone())).lease(LEASE);
    cut_off(&owner, owner.store()).await;
    until_counted(&layer(store.clone()), Filter::new().state(State::Unconfirmed), 1).await;
    owner
}

on_every_store! {
    async fn a_refused_outcome_is_recorded_without_its_body(store) {
        let mut store = Tapped::new(store);
        store.max_size = 1000;
        let layer = layer(store);
        let app = App::with(&layer, async |_, _| "x".repeat(2000));
        assert_eq!(app.send(keyed("k")).await.body.len(), 2000);
        layer.drain_within(PATIENCE).await.unwrap();
        let retry = app.send(keyed("k")).await;
        assert_eq!((retry.code(), app.runs()), (Some("RESPONSE_NOT_STORED"), 1));
    }

    async fn a_late_outcome_that_finds_its_record_taken_is_an_error(store) {
        let logs = Logs::capture();
        let (owner, other) = (lapsed_owner(&store).await, layer(store));
        let version = record(&other, "acme", "k").await.version();
        let operator = other.engine().operator();
        operator.resolve("acme", "k", version, Resolution::NotApplied).await.unwrap();
        owner.store().always(None);
        owner.drain().await;
        assert_eq!(logs.lines_with(&["ERROR", "not recorded", "committed"]).len(), 1);
    }

    async fn a_drain_stops_the_backlog_first(store) {
        let (bank, layer) = (Bank::new(Mood::Fails), keeping(store, 24).recovery_concurrency(2));
        fail_many(&bank.routes(&layer), 200, |it| it).await;
        bank.set(|_, _| Mood::Works);
        tokio::spawn(layer.finisher(bank.routes(&layer), millis(50)));
        eventually("a charge", async || (bank.charges() > 0).then_some(())).await;

        layer.drain_within(PATIENCE).await.unwrap();
        let begun = bank.books().calls.len();
        sleep(millis(300)).await;
        assert!(begun < 200, "{begun}");
        assert_eq!([bank.charges(), count(&layer, committed()).await], [begun; 2]);
    }
}

#[cfg(feature = "sealing")]
on_every_store! {
    async fn resealing_leaves_a_lapsed_claim_lapsed(store) {
        let _owner = lapsed_owner(&store).await;
        let sealed = layer(store).seal(tower_idempotency::KeyRing::new([[7; 32]]).unwrap());
        let before = record(&sealed, "acme", "k").await.unknown_for().unwrap();
        assert_eq!(sealed.engine().operator().reseal().await.unwrap().changed, 1);
        assert!(record(&sealed, "acme", "k").await.unknown_for() >= Some(before));
    }
}
