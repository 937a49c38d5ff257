//! Cancels by key, and deadlines.

use tower_idempotency::{Code, Effect};

use super::*;

on_every_store! {
    async fn a_key_without_a_record_is_made_void(store) {
        let shop = Shop::new(resumable(store), payment);
        assert_eq!([shop.cancel().await, shop.cancel().await], [Cancellation::Cancelled; 2]);
        assert_eq!((shop.pay().await.gist(), shop.world.effects()), ("409 CANCELLED".into(), String::new()));
    }

    async fn a_waiting_payment_is_undone(store) {
        let shop = Shop::new(resumable(store), payment).with_finisher();
        shop.pay().await;
        assert_eq!(shop.cancel().await, Cancellation::Undoing);
        shop.until(State::Cancelled).await;
        assert_eq!((shop.cancel().await, shop.signal(true).await), (Cancellation::Cancelled, Signalled::TooLate));
        assert_eq!(shop.pay().await.gist(), "409 CANCELLED");
        assert_eq!(shop.world.effects(), "reserve charge refund release");
    }
}

#[tokio::test(start_paused = true)]
async fn a_running_attempt_stops_before_its_next_effect() {
    let shop = shop_with(async |steps, world| {
        world.undoable(&steps, "charge", "refund").await?;
        sleep(secs(1)).await;
        world.step(&steps, "ship").await
    });
    let first = tokio::spawn(send(&shop.router, keyed("k")));
    sleep(millis(500)).await;
    assert_eq!(shop.cancel().await, Cancellation::Undoing);
    assert_eq!(first.await.unwrap().gist(), "409 CANCELLED");
    assert_eq!(shop.world.effects(), "charge refund");
}

#[tokio::test(start_paused = true)]
async fn past_the_point_of_no_return_a_cancel_is_too_late_and_the_operation_goes_on() {
    let shop = shop();
    shop.world.set(|it| (it.unheard, it.down) = (vec!["ship"], vec!["receipt"]));
    shop.signal(true).await;
    assert_eq!(shop.pay().await.gist(), "504 ran");
    assert_eq!(shop.cancel().await, Cancellation::Undoing);
    sleep(secs(1)).await;
    assert_eq!(shop.cancel().await, Cancellation::TooLate);
    shop.world.set(|it| it.down.clear());
    sleep(secs(60)).await;
    assert_eq!(
        (shop.pay().await.gist(), shop.cancel().await),
        ("201 replay".into(), Cancellation::TooLate)
    );
    assert_eq!(shop.world.effects(), "reserve charge ship receipt");
}

#[tokio::test(start_paused = true)]
async fn a_deadline_asks_for_the_undo() {
    let shop = Shop::new(resumable(MemoryStore::new()).deadline(secs(90)), payment).with_finisher();
    shop.pay().await;
    sleep(secs(89)).await;
    assert_eq!(shop.record().await.state(), State::Waiting);
    sleep(secs(2)).await;
    assert_eq!(shop.pay().await.gist(), "409 CANCELLED");
    assert_eq!(shop.world.effects(), "reserve charge refund release");
}

#[tokio::test]
async fn in_plain_mode_only_a_key_with_no_effect_is_called_cancelled() {
    use Cancellation::{Cancelled, TooLate};
    for (effect, expected) in [
        (Effect::None, Cancelled),
        (Effect::Refused, Cancelled),
        (Effect::Unknown, TooLate),
        (Effect::Committed, TooLate),
    ] {
        let layer = layer(MemoryStore::new());
        let app = App::with(&layer, move |_, _| async move {
            (StatusCode::NOT_FOUND, axum::Extension(effect))
        });
        app.send(keyed("k")).await;
        assert_eq!(layer.engine().cancel("acme", "k").await.unwrap(), expected, "{effect:?}");
        app.send(keyed("k")).await;
        assert_eq!(app.runs(), 1);
    }
    let layer = layer(MemoryStore::new());
    let (app, gate) = App::gated(&layer);
    let _running = tokio::spawn(app.send(keyed("k")));
    gate.reached_by(1).await;
    assert_eq!(layer.engine().cancel("acme", "k").await.unwrap_err().code(), Code::InFlight);
}

#[tokio::test]
async fn void_keys_count_against_the_budget() {
    let layer = layer(MemoryStore::new()).budget(2, secs(60));
    for key in ["a", "b"] {
        layer.engine().cancel("acme", key).await.unwrap();
    }
    assert_eq!(layer.engine().cancel("acme", "c").await.unwrap_err().code(), Code::LimitReached);
}

#[tokio::test(start_paused = true)]
async fn a_step_whose_key_was_made_void_runs_under_a_next_one() {
    let keys = Arc::new(Mutex::new(Vec::new()));
    let sent = keys.clone();
    let shop = shop_with(move |steps, _| {
        let sent = sent.clone();
        async move {
            let call = async |key: &str| {
                let mut sent = sent.lock().unwrap();
                sent.push(key.to_owned());
                if sent.len() < 5 { Err(StatusCode::BAD_GATEWAY) } else { Ok(()) }
            };
            let void = async |key: &str| {
                sent.lock().unwrap().push(key.to_owned());
                Ok(None)
            };
            steps.once("charge", call).or_void(void).await
        }
    });
    shop.pay().await;
    shop.until(State::Committed).await;
    let keys = keys.lock().unwrap();
    assert!(
        keys[0] == keys[1] && keys[2] == keys[3],
        "each look-up asks about the last call: {keys:?}"
    );
    assert!(keys[1] != keys[2] && keys[3] != keys[4] && keys[0] != keys[4], "{keys:?}");
}
