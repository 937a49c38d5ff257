//! Waits, sleeps and signals.

use futures_util::FutureExt;
use tower_idempotency::{SignalError, job::Job};

use super::*;

on_every_store! {
    async fn a_signal_on_another_replica_finishes_a_waiting_payment(store) {
        let shop = Shop::new(resumable(store.clone()), payment).with_finisher();
        for _ in 0..8 {
            assert_eq!(shop.pay().await.gist(), "429 WAITING");
        }
        let record = shop.record().await;
        assert_eq!((record.state(), record.attempts(), record.failures()), (State::Waiting, 1, 0));

        let other = Shop::new(resumable(store), payment);
        assert_eq!([other.signal(true).await, other.signal(true).await], [Signalled::Accepted; 2]);
        shop.until(State::Committed).await;
        assert_eq!(shop.pay().await.gist(), "201 replay");
        assert_eq!(shop.world.effects(), "reserve charge ship receipt");

        assert_eq!([other.signal(true).await, other.signal(false).await], [Signalled::Accepted, Signalled::TooLate]);
        let operator = shop.layer.engine().operator();
        let late = operator.late_signals(10).await.unwrap();
        assert_eq!((late.len(), late[0].key(), late[0].wait()), (1, "k", "confirm"));
        operator.dismiss(&late[0]).await.unwrap();
        assert_eq!(shop.late_topics().await, [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_signal_may_come_before_its_request_and_only_reaches_its_own_scope() {
    let shop = shop();
    assert_eq!(
        [shop.signal(true).await, shop.signal(false).await],
        [Signalled::Accepted, Signalled::Behind]
    );
    assert_eq!(send(&shop.router, keyed("k").with(TENANT, "other")).await.gist(), "429 WAITING");
    assert_eq!(shop.pay().await.gist(), "201 ran");
    assert_eq!(shop.late_topics().await, ["k"]);
}

#[tokio::test(start_paused = true)]
async fn a_signal_that_comes_while_the_attempt_parks_stays_due_until_it_is_seen() {
    let shop = Arc::new(shop_with(async |steps, _| {
        let slow = steps.read("slow", async || sleep(secs(1)).map(Outcome::Ok).await);
        let (confirmed, _) =
            tokio::join!(steps.wait::<bool>("confirm", "k", HALF_AN_HOUR).into_future(), slow);
        Json(confirmed)
    }));
    let first = tokio::spawn(send(&shop.router, keyed("k")));
    sleep(millis(500)).await;
    shop.signal(true).await;
    assert_eq!(first.await.unwrap().gist(), "429 WAITING");
    sleep(INTERVAL * 3).await;
    assert_eq!(shop.pay().await.body, "true");
}

#[tokio::test(start_paused = true)]
async fn a_timeout_is_reported_only_after_the_provider_has_been_asked() {
    for (knows, gist) in [(Some(true), "201 replay"), (None, "402 replay")] {
        let shop = shop();
        shop.world.set(|it| it.down.push("ask"));
        shop.pay().await;
        sleep(HALF_AN_HOUR - secs(1)).await;
        assert_eq!(
            (shop.record().await.state(), shop.record().await.failures()),
            (State::Waiting, 0)
        );
        sleep(secs(2)).await;
        assert_eq!(
            shop.record().await.state(),
            State::Interrupted,
            "a failed look-up is no answer"
        );
        shop.world.set(|it| (it.down, it.confirmation) = (Vec::new(), knows));
        sleep(secs(60)).await;
        assert_eq!(shop.pay().await.gist(), gist);
        let signalled = if knows.is_some() { Signalled::Accepted } else { Signalled::TooLate };
        assert_eq!(shop.signal(true).await, signalled);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_signal_is_found_by_polling() {
    let shop = shop();
    shop.pay().await;
    shop.world.set(|it| it.confirmation = Some(true));
    sleep(secs(599)).await;
    assert_eq!(shop.record().await.attempts(), 1);
    sleep(secs(2)).await;
    assert_eq!(shop.pay().await.gist(), "201 replay");
}

#[tokio::test(start_paused = true)]
async fn requests_get_the_interim_response_until_a_value_ends_the_wait() {
    let shop = shop_with(async |steps, _| {
        let wait = steps.wait("confirm", "k", HALF_AN_HOUR).until(|it: &String| it != "processing");
        wait.meanwhile((StatusCode::ACCEPTED, "challenge")).await.ok_or(StatusCode::NOT_FOUND)
    });
    for _ in 0..2 {
        let answer = shop.pay().await;
        assert_eq!(
            (answer.gist(), answer.header("idempotency-state")),
            ("202 ran".into(), Some("waiting"))
        );
        assert_eq!(
            (answer.body, shop.signal("processing").await),
            ("challenge".into(), Signalled::Accepted)
        );
        sleep(secs(1)).await;
    }
    assert_eq!(shop.signal("paid").await, Signalled::Accepted);
    sleep(millis(10)).await;
    assert_eq!((shop.pay().await.body, shop.late_topics().await.len()), ("paid".into(), 0));

    send(&shop.router, keyed("k").with(TENANT, "other")).await;
    sleep(HALF_AN_HOUR * 2).await;
    let refusal = send(&shop.router, keyed("k").with(TENANT, "other")).await;
    assert_eq!(refusal.gist(), "404 replay", "whatever has waited ends with a stored answer");
}

#[tokio::test(start_paused = true)]
async fn a_wait_races_a_sleep_and_lets_the_branch_beside_it_go_on() {
    let shop = shop_with(async |steps, world| {
        let race = async {
            tokio::select! {
                biased;
                _ = steps.wait::<bool>("confirm", "k", HALF_AN_HOUR).into_future() => "confirmed",
                () = steps.sleep("patience", secs(60)) => "slept",
            }
        };
        let beside = async { world.step(&steps, "a").await.and(world.step(&steps, "b").await) };
        let (winner, beside) = tokio::join!(race, beside);
        beside.and(world.step(&steps, "c").await).map(|()| winner)
    });
    assert_eq!(
        (shop.pay().await.gist(), shop.world.effects()),
        ("429 WAITING".into(), "a b".into())
    );
    shop.world.set(|it| it.down.push("c"));
    sleep(secs(61)).await;
    shop.signal(true).await;
    shop.world.set(|it| it.down.clear());
    sleep(secs(60)).await;
    assert_eq!((shop.pay().await.body, shop.world.effects()), ("slept".into(), "a b c".into()));
}

#[tokio::test(start_paused = true)]
async fn a_step_can_say_not_before() {
    let shop = shop_with(async |steps, world| {
        world.step(&steps, "charge").await.inspect_err(|_| steps.not_before(secs(120)))
    });
    shop.world.set(|it| it.down.push("charge"));
    assert_eq!(shop.pay().await.gist(), "502 ran");
    shop.world.set(|it| it.down.clear());
    sleep(secs(100)).await;
    let answer = shop.pay().await;
    assert_eq!((answer.gist(), answer.header("retry-after")), ("429 WAITING".into(), Some("20")));
    sleep(secs(21)).await;
    assert_eq!(shop.pay().await.gist(), "200 replay");
}

#[tokio::test(start_paused = true)]
async fn a_job_waits_by_redelivery() {
    let engine = tower_idempotency::Engine::new(MemoryStore::new()).resumable();
    let deliver = || {
        engine.run(Job::bytes("acme", "k", "").name("pay"), async |attempt| {
            Ok::<_, ()>(
                attempt.steps().wait::<u8>("confirm", 17, HALF_AN_HOUR).across_scopes().await,
            )
        })
    };
    for _ in 0..8 {
        assert_eq!(
            deliver().await.unwrap_err().disposition(),
            tower_idempotency::job::Disposition::Redeliver
        );
    }
    engine.signal_across_scopes("confirm", 17, &5).await.unwrap();
    assert_eq!(deliver().await.unwrap().into_value(), Some(5));
}

#[tokio::test(start_paused = true)]
async fn bad_input_names_its_cause_and_loses_no_signal() {
    let waiting = |topic: &'static str, limit| {
        move |steps: Steps, _| async move { Json(steps.wait::<bool>("confirm", topic, limit).await) }
    };
    for (shop, cause) in [
        (shop_with(waiting("k", Duration::ZERO)), "deadline"),
        (shop_with(waiting("k", Duration::MAX)), "366 days"),
        (shop_with(waiting("", HALF_AN_HOUR)), "the topic is empty"),
        (
            Shop::new(layer(MemoryStore::new()).resumable(), waiting("k", HALF_AN_HOUR)),
            "keep_requests",
        ),
    ] {
        assert!(shop.pay().await.message().contains(cause), "{cause}");
    }

    let shop = shop_with(waiting("k", HALF_AN_HOUR));
    shop.signal("yes").await;
    assert!(shop.pay().await.message().contains("does not decode as `bool`"));
    assert!(send(&shop.router, keyed("second")).await.message().contains("another operation"));
    let too_large = shop.layer.engine().signal("acme", "confirm", "k", &" ".repeat(1 << 16)).await;
    assert!(matches!(too_large, Err(SignalError::TooLarge)));
    shop.signal(true).await;
    sleep(secs(1)).await;
    assert_eq!(
        (shop.pay().await.body, shop.late_topics().await),
        ("true".into(), vec!["k".into()])
    );
}

#[cfg(feature = "sealing")]
#[tokio::test(start_paused = true)]
async fn signals_are_sealed_resealed_and_erased_with_their_scope() {
    use tower_idempotency::{KeyRing, store::Query};

    let store = MemoryStore::new();
    let sealed = |keys: &[u8]| {
        resumable(store.clone()).seal(KeyRing::new(keys.iter().map(|&it| [it; 32])).unwrap())
    };
    let entries =
        async || store.list(&Query::new("", None, 9.try_into().unwrap()).unwrap()).await.unwrap();
    sealed(&[1]).engine().signal("acme", "confirm", "other", &"a secret").await.unwrap();
    sealed(&[1]).engine().signal("acme", "confirm", "k", &true).await.unwrap();
    let shows = |bytes: &[u8]| bytes.windows(6).any(|it| it == b"secret");
    assert!(!entries().await.entries().iter().any(|(_, entry)| shows(entry.bytes())));

    assert_eq!(sealed(&[2, 1]).engine().operator().reseal().await.unwrap().changed, 2);
    assert_eq!(Shop::new(sealed(&[2]), payment).pay().await.gist(), "201 ran");
    sealed(&[2]).engine().operator().erase_scope("acme").await.unwrap();
    assert!(entries().await.entries().iter().all(|(id, _)| id.attachment().is_none()));
}
