//! A pass reads what is due, replicas share it, and no rewrite disturbs a record.

use tower_idempotency::store::{Group, RecordId, Version, Write, Written};

use super::*;

fn large(request: Request) -> Request {
    request.carrying(format!("{:?}", "x".repeat(16_000)))
}

on_every_store! {
    async fn passes_read_nothing_of_parked_records(store) {
        let (store, bank) = (Tapped::new(store), Bank::new(Mood::Fails));
        let layer = keeping(store.clone(), 1);
        fail_many(&bank.routes(&layer), 20, large).await;
        fail_many(&in_doubt(&crate::support::layer(store.clone())), 20, |it| it.with(TENANT, "b")).await;
        let finisher = tokio::spawn(layer.finisher(bank.routes(&layer), millis(20)));
        until_counted(&layer, Filter::new().abandoned(), 20).await;
        sleep(millis(200)).await;
        store.bytes_read();
        sleep(millis(200)).await;
        assert_eq!(store.bytes_read(), 0);
        finisher.abort();
    }

    async fn four_replicas_ask_a_reconciler_about_each_record_once(store) {
        let bank = Bank::new(Mood::Works);
        let replica = || layer(store.clone()).reconciler("bank", Duration::ZERO, bank.reconciler());
        fail_many(&in_doubt(&replica()), 100, |it| it).await;
        let sweeps = [(); 4].map(|()| tokio::spawn(replica().engine().sweep(millis(20))));
        until_counted(&replica(), committed(), 100).await;
        sweeps.iter().for_each(tokio::task::JoinHandle::abort);
        assert_eq!(bank.books().calls.len(), 100);
    }
}

#[tokio::test(start_paused = true)]
async fn beside_large_parked_orders_an_idle_replica_reads_little() {
    let (store, bank) = (Tapped::new(MemoryStore::new()), Bank::new(Mood::Fails));
    let layer = keeping(store.clone(), 1);
    fail_many(&bank.routes(&layer), 200, large).await;
    tokio::spawn(layer.finisher(bank.routes(&layer), secs(1)));
    sleep(secs(70)).await;
    store.bytes_read();
    sleep(secs(100)).await;
    let in_a_second = store.bytes_read() / 100;
    assert!(in_a_second < 20_000, "{in_a_second} bytes");
}

#[tokio::test(start_paused = true)]
async fn an_index_that_is_out_of_step_either_way_is_repaired() {
    let (store, bank) = (Tapped::new(MemoryStore::new()), Bank::new(Mood::Works));
    let reconciled = layer(store.clone()).reconciler("bank", Duration::ZERO, bank.reconciler());
    send(&in_doubt(&reconciled), keyed("hidden")).await;
    send(&in_doubt(&layer(store.clone())), keyed("parked")).await;
    for (key, due_in) in [("hidden", None), ("parked", Some(Duration::ZERO))] {
        let id = RecordId::new("", "acme", key).unwrap();
        let entry = store.read(&id).await.unwrap().unwrap();
        let write =
            Write::scheduled(entry.bytes().clone(), entry.version(), Group::default(), due_in);
        assert!(matches!(store.replace(&id, entry.version(), &write).await, Ok(Written::Applied)));
    }
    tokio::spawn(reconciled.engine().sweep(secs(1)));
    sleep(secs(70)).await;
    assert_eq!(record(&reconciled, "acme", "hidden").await.state(), State::Committed);
    store.bytes_read();
    sleep(secs(30)).await;
    assert_eq!(store.bytes_read(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_schedule_that_an_earlier_release_has_carried_over_is_void() {
    let (store, bank) = (MemoryStore::new(), Bank::new(Mood::Fails));
    let layer = layer(store.clone()).reconciler("bank", Duration::ZERO, bank.reconciler());
    send(&in_doubt(&layer), keyed("k")).await;
    tokio::spawn(layer.engine().sweep(secs(1)));
    sleep(secs(70)).await;
    bank.set(|_, _| Mood::Works);

    let id = RecordId::new("", "acme", "k").unwrap();
    let entry = store.read(&id).await.unwrap().unwrap();
    let write = Write::unsettled(entry.bytes().clone(), Version::from_bits(1));
    assert!(matches!(store.replace(&id, entry.version(), &write).await, Ok(Written::Applied)));
    assert_eq!(record(&layer, "acme", "k").await.version(), write.version());
    sleep(secs(2)).await;
    assert_eq!(record(&layer, "acme", "k").await.state(), State::Committed);
}

#[tokio::test(start_paused = true)]
async fn a_lapsed_claim_keeps_its_times_its_version_and_its_owner_while_it_is_asked_about() {
    let (store, bank) = (MemoryStore::new(), Bank::new(Mood::Fails));
    let link = Faulty::new(store.clone());
    let owner = layer(link.clone()).reconciler("bank", secs(5), bank.reconciler());
    cut_off(&owner, &link).await;
    let other = layer(store).reconciler("bank", secs(5), bank.reconciler());
    let before = record(&other, "acme", "k").await;
    tokio::spawn(other.engine().sweep(secs(1)));
    sleep(secs(100)).await;

    let after = record(&other, "acme", "k").await;
    assert_eq!((after.version(), after.updated_at()), (before.version(), before.updated_at()));
    assert_eq!((after.state(), after.unknown_for()), (State::Unconfirmed, Some(secs(70))));
    assert_eq!((after.tries(), after.stopped_because()), (7, Some("the reconciler failed")));
    assert_eq!(after.next_try_at(), Some(after.updated_at() + secs(35 + 127)));

    link.always(None);
    owner.drain().await;
    assert_eq!(App::new(&other).send(keyed("k")).await.json()["run"], 1);
}

#[tokio::test(start_paused = true)]
async fn an_operators_version_outlasts_recoverys_writes() {
    let bank = Bank::new(Mood::Fails);
    let layer = layer(MemoryStore::new()).reconciler("bank", Duration::ZERO, bank.reconciler());
    fail_many(&in_doubt(&layer), 2, |it| it).await;
    let seen = [record(&layer, "acme", "0").await, record(&layer, "acme", "1").await];
    tokio::spawn(layer.engine().sweep(secs(1)));
    sleep(secs(10)).await;
    let operator = layer.engine().operator();
    operator.resolve("acme", "0", seen[0].version(), applied()).await.unwrap();
    operator.forget("acme", "1", seen[1].version()).await.unwrap();
    assert!(!bank.books().calls.is_empty());
}

#[cfg(feature = "sealing")]
#[tokio::test(start_paused = true)]
async fn resealing_leaves_a_lapsed_claim_lapsed() {
    let store = MemoryStore::new();
    let link = Faulty::new(store.clone());
    cut_off(&layer(link.clone()), &link).await;
    sleep(secs(40)).await;
    let sealed = layer(store).seal(tower_idempotency::KeyRing::new([[7; 32]]).unwrap());
    assert_eq!(sealed.engine().operator().reseal().await.unwrap().changed, 1);
    assert_eq!(record(&sealed, "acme", "k").await.unknown_for(), Some(secs(10)));
}

#[tokio::test(start_paused = true)]
async fn no_loop_puts_off_what_only_another_can_do() {
    let (store, bank) = (MemoryStore::new(), Bank::new(Mood::Fails));
    let named = |name| layer(store.clone()).reconciler(name, Duration::ZERO, bank.reconciler());
    let (first, second, orders) = (named("first"), named("second"), keeping(store.clone(), 24));
    send(&in_doubt(&second), keyed("unknown")).await;
    send(&bank.routes(&orders), keyed("interrupted")).await;
    bank.set(|_, _| Mood::Works);
    tokio::spawn(first.engine().sweep(secs(1)));
    sleep(secs(200)).await;
    assert_eq!(count(&first, committed()).await, 0);

    tokio::spawn(second.engine().sweep(secs(1)));
    tokio::spawn(orders.finisher(bank.routes(&orders), secs(1)));
    sleep(millis(100)).await;
    assert_eq!(count(&first, committed()).await, 2);
}

#[tokio::test(start_paused = true)]
async fn a_finisher_also_sweeps_for_each_of_its_reconcilers() {
    let answering = |endpoint: &str, body: &'static str| {
        let reply = async move |_| Reply::json(StatusCode::CREATED, &body).map(Resolution::Applied);
        reconciler_fn(reply).endpoint(endpoint)
    };
    let plain = layer(MemoryStore::new())
        .reconciler("charges", Duration::ZERO, answering("POST /charges", "charge"))
        .reconciler("refunds", Duration::ZERO, answering("POST /refunds", "refund"));
    let routes = in_doubt(&plain);
    for path in ["/charges", "/refunds", "/payouts"] {
        send(&routes, keyed(path).at(path)).await;
    }
    let orders = plain.clone().resumable().keep_requests(KeepRequests::new());
    tokio::spawn(orders.finisher(Router::new(), secs(1)));
    sleep(secs(1)).await;
    assert_eq!(count(&plain, committed()).await, 2);
    for (path, body) in [("/charges", "charge"), ("/refunds", "refund")] {
        assert_eq!(send(&routes, keyed(path).at(path)).await.json(), body);
    }
}
