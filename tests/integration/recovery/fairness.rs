//! Scopes and routes take turns, providers are spared, and a drain comes first.

use super::*;

/// How long an order at `path` waits behind `hung` orders that `edit` has made.
async fn wait_behind(
    store: impl Store,
    hung: usize,
    edit: fn(Request) -> Request,
    path: &str,
) -> Duration {
    let bank = Bank::new(Mood::Fails);
    let layer = keeping(store, 24);
    let routes = bank.routes(&layer);
    fail_many(&routes, hung, edit).await;
    bank.set(|_, _| Mood::Hangs);
    let finisher = tokio::spawn(layer.finisher(routes.clone(), secs(1)));
    sleep(secs(6)).await;
    assert!(bank.books().calls.len() >= 24, "the hung orders have taken their places");

    bank.set(|_, _| Mood::Fails);
    send(&routes, keyed("mine").with(TENANT, "b").at(path)).await;
    let own_path = path.to_owned();
    bank.set(
        move |scope, path| {
            if (scope, path) == ("b", &own_path) { Mood::Works } else { Mood::Hangs }
        },
    );
    let began = Instant::now();
    let is_finished = async || record(&layer, "b", "mine").await.state() == State::Committed;
    eventually("the order's end", async || is_finished().await.then_some(())).await;
    finisher.abort();
    began.elapsed()
}

#[tokio::test(start_paused = true)]
async fn hung_orders_of_one_scope_delay_anothers_by_seconds() {
    assert!(wait_behind(MemoryStore::new(), 200, |it| it, "/v1/charges").await < secs(4));
}

#[tokio::test(start_paused = true)]
async fn hung_orders_of_one_route_delay_anothers_by_seconds() {
    let in_one_scope = |request: Request| request.with(TENANT, "b");
    let in_many_scopes = |request: Request| {
        let number = request.headers()["idempotency-key"].to_str().unwrap().to_owned();
        request.at(&format!("/orders/{number}/pay")).with(TENANT, number)
    };
    for edit in [in_one_scope, in_many_scopes] {
        assert!(wait_behind(MemoryStore::new(), 200, edit, "/v1/refunds").await < secs(4));
    }
}

#[cfg(all(feature = "postgres", feature = "redis", feature = "sqlite"))]
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "it takes minutes; prints how long the other scope's order waited on each store"]
async fn behind_20_000_hung_orders_another_scopes_is_finished() {
    use crate::servers::{postgres_store, redis_store, sqlite_store};
    let stores: [(&str, AnyStore); 3] = [
        ("Redis", Arc::new(redis_store().await)),
        ("SQLite", Arc::new(sqlite_store().await)),
        ("PostgreSQL", Arc::new(postgres_store().await)),
    ];
    for (name, store) in stores {
        println!("{name}: {:?}", wait_behind(store, 20_000, |it| it, "/v1/charges").await);
    }
}

#[tokio::test(start_paused = true)]
async fn a_reconciler_that_hangs_for_one_scope_delays_anothers_by_seconds() {
    let bank = Bank::new(Mood::Hangs);
    bank.set(|scope, _| if scope == "b" { Mood::Works } else { Mood::Hangs });
    let layer = layer(MemoryStore::new()).reconciler("bank", Duration::ZERO, bank.reconciler());
    fail_many(&in_doubt(&layer), 200, |it| it).await;
    tokio::spawn(layer.engine().sweep(secs(1)));
    sleep(secs(5)).await;
    send(&in_doubt(&layer), keyed("mine").with(TENANT, "b")).await;
    sleep(secs(2)).await;
    assert_eq!(record(&layer, "b", "mine").await.state(), State::Committed);
}

#[tokio::test(start_paused = true)]
async fn concurrency_is_a_setting() {
    let bank = Bank::new(Mood::Fails);
    let layer = keeping(MemoryStore::new(), 24).recovery_concurrency(3);
    fail_many(&bank.routes(&layer), 20, |it| it).await;
    bank.set(|_, _| Mood::Hangs);
    tokio::spawn(layer.finisher(bank.routes(&layer), secs(1)));
    sleep(secs(60)).await;
    assert_eq!(bank.books().calls.len(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_provider_gets_a_trickle_while_it_is_down_and_more_as_it_copes() {
    let bank = Bank::new(Mood::Fails);
    let layer = keeping(MemoryStore::new(), 24);
    fail_many(&bank.routes(&layer), 500, |it| it).await;
    bank.set(|_, _| Mood::Fails);
    tokio::spawn(layer.finisher(bank.routes(&layer), secs(1)));
    sleep(millis(10_500)).await;
    assert_eq!(bank.books().calls.len(), 8 * 10);

    bank.set(|_, _| Mood::Works);
    sleep(secs(5)).await;
    let calls = bank.books().calls.clone();
    let waves: Vec<_> = calls.chunk_by(PartialEq::eq).map(<[_]>::len).collect();
    assert_eq!((&waves[..3], waves.iter().max()), (&[8, 16, 24][..], Some(&24)));
    assert_eq!(count(&layer, committed()).await, 500);
}

#[tokio::test(start_paused = true)]
async fn a_drain_stops_the_backlog_first_and_a_process_that_stays_goes_on() {
    let bank = Bank::new(Mood::Fails);
    let layer = keeping(MemoryStore::new(), 24);
    fail_many(&bank.routes(&layer), 500, |it| it).await;
    bank.set(|_, _| Mood::Works);
    tokio::spawn(layer.finisher(bank.routes(&layer), secs(1)));
    sleep(millis(1035)).await;

    let begun = bank.books().calls.len();
    layer.drain_within(millis(50)).await.unwrap();
    sleep(secs(25)).await;
    assert!((1..500).contains(&begun), "{begun}");
    assert_eq!(bank.books().calls.len(), begun);
    assert_eq!(bank.charges(), begun);
    assert_eq!(count(&layer, committed()).await, begun);

    sleep(secs(10)).await;
    assert_eq!(bank.charges(), 500);
}
