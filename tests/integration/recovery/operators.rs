//! Operators see what was abandoned and restart it, many records at a time.

use tower_idempotency::{
    operator::OperatorError,
    store::{RecordId, Version, Write},
};

use super::*;

on_every_store! {
    async fn abandoned_orders_are_listed_with_why_and_go_on_through_their_look_ups(store) {
        let (layer, bank) = (keeping(store, 2), Bank::new(Mood::FailsAfterCharging));
        fail_many(&bank.routes(&layer), 40, |it| it).await;
        let finisher = tokio::spawn(layer.finisher(bank.routes(&layer), millis(20)));
        until_counted(&layer, Filter::new().abandoned(), 40).await;
        assert_eq!(count(&layer, Filter::new().state(State::Interrupted)).await, 40);
        let abandoned = record(&layer, "acme", "0").await;
        assert_eq!((abandoned.tries(), abandoned.next_try_at()), (2, None));
        assert!(abandoned.stopped_because().unwrap().contains("charge"));

        bank.set(|_, _| Mood::Works);
        let operator = layer.engine().operator();
        operator.resume("acme", "0").await.unwrap();
        until_counted(&layer, committed(), 1).await;
        assert!(matches!(operator.resume("acme", "0").await, Err(OperatorError::NothingToResume)));
        assert_eq!(operator.resume_all(Filter::new().abandoned()).await.unwrap().changed, 39);
        until_counted(&layer, committed(), 40).await;
        assert_eq!(bank.charges(), 40);
        finisher.abort();
    }

    async fn a_bulk_call_goes_on_from_its_cursor_and_past_what_it_cannot_open(store) {
        let layer = layer(store);
        let app = App::new(&layer);
        for key in 0..70 {
            app.send(keyed(&key.to_string())).await;
        }
        let id = RecordId::new("", "acme", "1").unwrap();
        let garbage = Write::settled("garbage".into(), Version::from_bits(1), None);
        for id in [RecordId::new("", "acme", "bad").unwrap(), id.attached("part").unwrap()] {
            let _applied = layer.store().insert(&id, &garbage).await.unwrap();
        }
        let listing = layer.engine().operator().records(Filter::new()).await.unwrap();
        assert_eq!((listing.records().len(), listing.unreadable().len()), (70, 1));

        for (erases, expected) in [(false, (70, 0, 1)), (true, (71, 0, 0))] {
            let mut operator = layer.engine().operator().for_at_most(Duration::ZERO);
            let (mut sums, mut calls) = ((0, 0, 0), 0);
            loop {
                let tally = match erases {
                    true => operator.erase_scope("acme").await.unwrap(),
                    false => operator.redact_scope("acme").await.unwrap(),
                };
                sums = (sums.0 + tally.changed, sums.1 + tally.kept, sums.2 + tally.unreadable);
                calls += 1;
                let Some(cursor) = tally.next else { break };
                operator = operator.continuing(cursor);
                let misplaced = operator.redact_scope("other").await;
                assert!(matches!(misplaced, Err(OperatorError::InvalidCursor)));
            }
            assert_eq!((sums, calls >= 3), (expected, true));
        }
        assert!(layer.store().read(&id.attached("part").unwrap()).await.unwrap().is_none());
    }
}

#[tokio::test(start_paused = true)]
async fn resuming_does_not_wait_for_a_pass_and_keeps_to_the_quiet_period() {
    let bank = Bank::new(Mood::Fails);
    let plain = layer(MemoryStore::new()).reconciler("bank", secs(100), bank.reconciler());
    let orders = plain.clone().resumable().keep_requests(KeepRequests::new());
    tokio::spawn(orders.finisher(bank.routes(&orders), secs(3600)));
    sleep(secs(1)).await;
    send(&in_doubt(&plain), keyed("unknown")).await;
    send(&bank.routes(&orders), keyed("order").at("/orders")).await;
    bank.set(|_, _| Mood::Works);

    let operator = plain.engine().operator();
    let both = async || {
        let _ = operator.resume("acme", "order").await;
        operator.resume("acme", "unknown").await.unwrap();
        sleep(secs(1)).await;
        count(&plain, committed()).await
    };
    assert_eq!(both().await, 1);
    sleep(secs(100)).await;
    assert_eq!(both().await, 2);
}

#[cfg(feature = "admin")]
#[tokio::test(start_paused = true)]
async fn the_routes_list_and_restart_abandoned_orders() {
    use serde_json::json;

    let (layer, bank) = (keeping(MemoryStore::new(), 1), Bank::new(Mood::Fails));
    let admin = tower_idempotency::admin::router(layer.engine().operator());
    fail_many(&bank.routes(&layer), 3, |it| it).await;
    tokio::spawn(layer.finisher(bank.routes(&layer), secs(1)));
    sleep(secs(5)).await;
    let listed = send(&admin, post("/records?state=Abandoned", "").by("GET")).await.json();
    let first = &listed["items"][0];
    assert_eq!(
        json!([first["state"], first["abandoned"], first["tries"], first["next_try_at"]]),
        json!(["interrupted", true, 1, null])
    );
    assert!(first["stopped_because"].is_string());

    bank.set(|_, _| Mood::Works);
    for (path, status) in [
        ("/resume?scope=acme&key=none", 404),
        ("/resume-all?scope=", 400),
        ("/resume-all?cursor=mangled", 400),
        ("/resume-all?state=committed", 409),
        ("/resume?scope=acme&key=0", 200),
    ] {
        assert_eq!(send(&admin, post(path, "")).await.status, status, "{path}");
    }
    let all = send(&admin, post("/resume-all?state=abandoned", "")).await;
    assert_eq!(all.json(), json!({"changed": 2, "kept": 0}));
    sleep(secs(1)).await;
    assert_eq!(count(&layer, committed()).await, 3);
}

#[cfg(all(feature = "admin", feature = "sealing"))]
#[tokio::test(start_paused = true)]
async fn a_long_reseal_answers_within_seconds_and_goes_on_from_its_cursor() {
    let mut store = Tapped::new(MemoryStore::new());
    fail_many(&in_doubt(&layer(store.clone())), 1000, |it| it).await;
    store.write_time = secs(2);
    let sealed = layer(store).seal(tower_idempotency::KeyRing::new([[7; 32]]).unwrap());
    let admin = tower_idempotency::admin::router(sealed.engine().operator());

    let began = Instant::now();
    let first = send(&admin, post("/reseal", "")).await;
    assert_eq!((first.status, began.elapsed()), (202, secs(6)));
    let cursor = first.json()["next"].as_str().unwrap().to_owned();
    let second = send(&admin, post(&format!("/reseal?cursor={cursor}"), "")).await;
    assert_eq!((second.status, &second.json()["next"]), (200, &serde_json::Value::Null));
    let changed = |answer: &Answer| answer.json()["changed"].as_u64().unwrap();
    assert_eq!(changed(&first) + changed(&second), 1000);
}
