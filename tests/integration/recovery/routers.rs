//! A finisher whose router cannot finish an operation does no harm, and says why.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tower_idempotency::{Cancellation, Scope};

use super::*;

/// Interrupts the order `0`, and runs finishers on two replicas with `router` for five minutes.
async fn finish_with(router: Router, edit: fn(Request) -> Request) -> Record {
    let store = MemoryStore::new();
    let layer = keeping(store.clone(), 4);
    fail_many(&Bank::new(Mood::Fails).routes(&layer), 1, edit).await;
    for _ in 0..2 {
        tokio::spawn(
            keeping(store.clone(), 4).run_timeout(secs(200)).finisher(router.clone(), secs(5)),
        );
    }
    sleep(secs(300)).await;
    record(&layer, "acme", "0").await
}

#[tokio::test(start_paused = true)]
async fn a_handler_or_a_proxy_without_the_layer_is_sent_the_request_once() {
    for (status, takes) in [(200, 0), (500, 0), (404, 1), (503, 1), (200, 100), (200, 9999)] {
        let runs = Arc::new(AtomicUsize::new(0));
        let counter = runs.clone();
        let unprotected = Router::new().fallback(async move || {
            counter.fetch_add(1, SeqCst);
            if takes > 0 {
                sleep(secs(takes)).await;
            }
            StatusCode::from_u16(status).unwrap()
        });
        let record = finish_with(unprotected, |it| it).await;
        assert_eq!(runs.load(SeqCst), 1, "{status} after {takes} s");
        assert!(record.is_abandoned());
        assert!(record.stopped_because().unwrap().contains("met no idempotency layer"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_clients_cancel_does_not_send_that_request_again() {
    let layer = keeping(MemoryStore::new(), 4);
    fail_many(&Bank::new(Mood::Fails).routes(&layer), 1, |it| it).await;
    let runs = Arc::new(AtomicUsize::new(0));
    let counter = runs.clone();
    let unprotected = Router::new().fallback(async move || _ = counter.fetch_add(1, SeqCst));
    tokio::spawn(layer.finisher(unprotected, secs(5)));
    sleep(secs(60)).await;
    assert_eq!(layer.engine().cancel("acme", "0").await.unwrap(), Cancellation::Undoing);
    sleep(secs(300)).await;
    assert_eq!(runs.load(SeqCst), 1);
    assert!(record(&layer, "acme", "0").await.is_abandoned());
}

#[tokio::test(start_paused = true)]
async fn a_router_without_the_route_is_tried_again_and_then_named_as_the_cause() {
    let record = finish_with(Router::new(), |it| it).await;
    assert_eq!((record.is_abandoned(), record.tries(), record.next_try_at()), (true, 4, None));
    assert!(record.stopped_because().unwrap().contains("full paths"));
}

#[tokio::test(start_paused = true)]
async fn an_order_whose_request_was_too_large_to_keep_is_listed_as_abandoned() {
    let keep = KeepRequests::new().max_size(64 << 10);
    let (layer, bank) =
        (keeping(MemoryStore::new(), 4).keep_requests(keep), Bank::new(Mood::Fails));
    let large = |request: Request| request.carrying(format!("{:?}", "x".repeat(65 << 10)));
    fail_many(&bank.routes(&layer), 1, large).await;
    assert_eq!(count(&layer, Filter::new().abandoned()).await, 1);
    let refusal = layer.engine().operator().resume("acme", "0").await.unwrap_err();
    assert!(refusal.to_string().contains("no kept request"));
}

#[test]
#[should_panic = "KeepRequests::caller"]
fn a_finisher_that_could_not_tell_the_scope_is_refused_at_once() {
    let layer = IdempotencyLayer::new(MemoryStore::new(), Scope::extension(String::clone));
    drop(layer.resumable().keep_requests(KeepRequests::new()).finisher(Router::new(), secs(1)));
}
