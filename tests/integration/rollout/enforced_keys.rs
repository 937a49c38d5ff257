//! A key that has been enforced stays so when its retry is observed.

use axum::{body::to_bytes, extract::Request};
use tower_idempotency::{
    IdempotencyLayer, KeySource, MemoryStore, Store,
    store::{RecordId, Version, Write},
};

use crate::support::*;

fn echoing<S: Store>(layer: &IdempotencyLayer<S>) -> App {
    App::with(layer, async |_, request: Request| {
        to_bytes(request.into_body(), usize::MAX).await.unwrap()
    })
}

#[tokio::test]
async fn an_observed_retry_gets_the_verdict_of_its_enforced_record() {
    let (plain, resumable) = (layer(MemoryStore::new()), layer(MemoryStore::new()).resumable());
    for (enforcing, observing) in
        [(plain.clone(), plain.observe_if(|_| true)), (resumable.clone(), resumable.observe())]
    {
        assert_eq!(App::new(&enforcing).gist(keyed("k")).await, "201 ran");
        let app = App::new(&observing);
        assert_eq!(app.gist(keyed("k")).await, "201 replay");
        assert_eq!(app.gist(keyed("k, k")).await, "201 replay");
        assert_eq!(app.gist(keyed("k").carrying("{}")).await, "409 KEY_REUSED");
        assert_eq!([app.gist(keyed("j")).await, app.gist(keyed("j")).await], ["201 ran"; 2]);
        assert_eq!(app.gist(keyed(" ")).await, "201 ran");
    }
}

#[tokio::test]
async fn a_key_in_the_body_is_found_and_the_body_still_reaches_its_handler() {
    let source = KeySource::json_pointer("/id").unwrap();
    let layer = layer(MemoryStore::new()).key_source(source).max_body_size(20);
    let sent = |id: &str| post("/", chunked([r#"{"id":"#.to_owned(), format!("{id:?}}}")]));
    echoing(&layer).send(sent("a")).await;
    let app = echoing(&layer.observe_if(|_| true));
    for (id, gist) in [("a", "200 replay"), ("b", "200 ran"), (&"c".repeat(30), "200 ran")] {
        let answer = app.send(sent(id)).await;
        assert_eq!((answer.gist().as_str(), &answer.json()["id"]), (gist, &id.into()));
    }
}

#[tokio::test(start_paused = true)]
async fn an_observed_request_runs_if_the_store_does_not_answer() {
    let link = Faulty::new(MemoryStore::new());
    link.always(Fault::Hang);
    assert_eq!(App::new(&layer(link).observe_if(|_| true)).gist(keyed("k")).await, "201 ran");
}

#[tokio::test]
async fn an_unreadable_record_still_holds_its_key() {
    let (store, id) = (MemoryStore::new(), RecordId::new("", "acme", "k").unwrap());
    let of_a_later_release = Write::settled(vec![99].into(), Version::from_bits(1), None);
    let _applied = store.insert(&id, &of_a_later_release).await.unwrap();
    let app = App::new(&layer(store).observe_if(|_| true));
    assert_eq!(app.gist(keyed("k")).await, "503 STORE_UNAVAILABLE");
}
