//! Duplicates that race, and callers that go away.

use axum::Router;
use futures_util::{FutureExt, StreamExt, future::join_all, stream::FuturesUnordered};
use http::StatusCode;
use tokio::{io::AsyncWriteExt, net::TcpStream, time::sleep};
use tower_http::timeout::TimeoutLayer;
use tower_idempotency::{Effect, MemoryStore};

use crate::support::*;

/// Tells when the server drops a request's future.
fn watched(router: Router) -> (Router, tokio::sync::mpsc::UnboundedReceiver<()>) {
    struct OnDrop(tokio::sync::mpsc::UnboundedSender<()>);
    impl Drop for OnDrop {
        fn drop(&mut self) {
            let _ = self.0.send(());
        }
    }
    let (sender, dropped) = tokio::sync::mpsc::unbounded_channel();
    let watch = move |request, next: axum::middleware::Next| {
        let on_drop = OnDrop(sender.clone());
        next.run(request).inspect(move |_| drop(on_drop))
    };
    (router.layer(axum::middleware::from_fn(watch)), dropped)
}

on_every_store! {
    async fn racing_duplicates_run_once(store) {
        let (app, gate) = App::gated(&layer(store).store_timeout(PATIENCE).lease(secs(600)));
        let client = Client::http1(serve(app.router.clone()).await);
        let mut racing: FuturesUnordered<_> = (0..64).map(|_| client.send(keyed("k"))).collect();
        for _ in 0..63 {
            let braked = racing.next().await.unwrap();
            assert_eq!((braked.gist().as_str(), braked.header("retry-after")), ("429 IN_FLIGHT", Some("1")));
        }
        gate.open();
        assert_eq!((racing.next().await.unwrap().gist().as_str(), app.runs()), ("201 ran", 1));
    }

    async fn a_client_that_disconnects_gets_the_real_response_on_retry(store) {
        let layer = layer(store);
        let (app, gate) = App::gated(&layer);
        let (router, mut dropped) = watched(app.router.clone());
        let address = serve(router).await;

        let mut socket = TcpStream::connect(address).await.unwrap();
        let request = "POST / HTTP/1.1\r\nhost: test\r\nx-tenant-id: acme\r\nidempotency-key: closed\r\n\r\n";
        socket.write_all(request.as_bytes()).await.unwrap();
        gate.reached_by(1).await;
        drop(socket);
        dropped.recv().await;

        let bare = |key| keyed(key).at("/").without("content-type").carrying("");
        let http2 = Client::http2(address);
        tokio::select! {
            answer = http2.send(bare("reset")) => panic!("{answer:?}"),
            () = gate.reached_by(2) => dropped.recv(),
        }
        .await;

        gate.open();
        layer.drain().await;
        for (run, key) in [(1, "closed"), (2, "reset")] {
            let retry = http2.send(bare(key)).await;
            assert_eq!((retry.gist().as_str(), &retry.json()["run"]), ("201 replay", &run.into()));
        }
        assert_eq!(gate.passed(), 2);
    }

    async fn duplicates_wait_for_another_replicas_result(store) {
        let (owner, gate) = App::gated(&layer(store.clone()));
        let replica = layer(store).wait(PATIENCE);
        let app = App::new(&replica);
        let first = tokio::spawn(owner.send(keyed("k")));
        gate.reached_by(1).await;
        let waiting = tokio::spawn(join_all((0..8).map(|_| app.send(keyed("k")))));
        eventually("the duplicates wait", async || (replica.engine().operations() == 8).then_some(())).await;
        assert_eq!(app.gist(keyed("k").carrying("other")).await, "409 KEY_REUSED");
        gate.open();
        let first = first.await.unwrap();
        for answer in waiting.await.unwrap() {
            assert_eq!((answer.gist().as_str(), &answer.body), ("201 replay", &first.body));
        }
    }

    async fn duplicates_that_race_for_a_failed_key_run_it_once(store) {
        let app = App::with(&layer(store).wait(PATIENCE), async |run, _| {
            let mut response = created(run);
            response.extensions_mut().insert(if run < 3 { Effect::None } else { Effect::Committed });
            response
        });
        let answers = join_all((0..16).map(|_| app.send(keyed("k")))).await;
        let of_third_run = answers.iter().filter(|answer| answer.json()["run"] == 3).count();
        assert_eq!((app.runs(), of_third_run), (3, 14));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn threads_that_race_run_each_key_once() {
    let app = App::new(&layer(MemoryStore::new()));
    let racers = (0..8).map(|_| {
        let app = app.clone();
        tokio::spawn(async move {
            for key in 0..300 {
                app.send(keyed(&key.to_string())).await;
            }
        })
    });
    futures_util::future::try_join_all(racers).await.unwrap();
    assert_eq!(app.runs(), 300);
}

#[tokio::test(start_paused = true)]
async fn an_outer_timeout_does_not_cut_the_handler_short_and_drain_waits_for_it() {
    let layer = layer(MemoryStore::new());
    let (app, gate) = App::gated(&layer);
    let timed = app
        .router
        .clone()
        .layer(TimeoutLayer::with_status_code(StatusCode::REQUEST_TIMEOUT, secs(1)));
    assert_eq!(send(&timed, keyed("k")).await.status, 408);

    let clone = layer.clone().require_key();
    let draining = tokio::spawn(async move { clone.drain().await });
    sleep(secs(100)).await;
    assert!(!draining.is_finished());
    gate.open();
    tokio::time::timeout(secs(1), draining).await.unwrap().unwrap();
    assert_eq!(app.gist(keyed("k")).await, "201 replay");
}

#[tokio::test(start_paused = true)]
async fn a_wait_is_bounded_and_many_waiters_poll_as_one() {
    let store = Faulty::new(MemoryStore::new());
    let layer = layer(store.clone()).wait(secs(5));
    let (app, gate) = App::gated(&layer);
    let _first = tokio::spawn(app.send(keyed("k")));
    gate.reached_by(1).await;

    let waiting = tokio::spawn(join_all((0..1000).map(|_| app.send(keyed("k")))));
    sleep(millis(4900)).await;
    assert_eq!(layer.engine().operations(), 1001);
    sleep(millis(200)).await;
    assert_eq!(layer.engine().operations(), 1);
    assert!(waiting.await.unwrap().iter().all(|answer| answer.gist() == "429 IN_FLIGHT"));
    let reads = store.calls().into_iter().filter(|&call| call == Call::Read).count();
    assert!((50..150).contains(&reads), "{reads}");

    sleep(secs(2)).await;
    assert!(!store.calls().contains(&Call::Read), "polling goes on with nobody waiting");
}

#[tokio::test(start_paused = true)]
async fn a_duplicate_that_does_not_wait_is_braked_at_once() {
    let layer = layer(MemoryStore::new()).max_operations(1);
    let (app, gate) = App::gated(&layer);
    let _first = tokio::spawn(app.send(keyed("k")));
    gate.reached_by(1).await;
    assert_eq!(app.send(keyed("k")).now_or_never().unwrap().gist(), "429 IN_FLIGHT");
}
