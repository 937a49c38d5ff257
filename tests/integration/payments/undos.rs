//! Undos that a handler decides on.

use tower_idempotency::Doubt;

use super::*;

on_every_store! {
    async fn a_declined_payment_is_undone_in_reverse_order(store) {
        let shop = Shop::new(resumable(store), payment);
        shop.signal(false).await;
        let answer = shop.pay().await;
        assert_eq!((answer.gist(), answer.body), ("402 ran".into(), "declined".into()));
        assert_eq!(shop.pay().await.gist(), "402 replay");
        assert_eq!(shop.world.effects(), "reserve charge refund release");
    }
}

#[tokio::test(start_paused = true)]
async fn an_undo_that_fails_is_never_reported_as_done_and_has_each_effect_once() {
    let layer = resumable(MemoryStore::new()).keep_requests(KeepRequests::new().max_tries(3));
    let shop = Shop::new(layer, payment).with_finisher();
    shop.world.set(|it| (it.unheard, it.down) = (vec!["refund"], vec!["release"]));
    shop.signal(false).await;
    assert_eq!(shop.pay().await.gist(), "500 INTERRUPTED");
    sleep(secs(60)).await;
    let record = shop.record().await;
    assert!(record.is_abandoned() && record.is_undoing(), "{record:?}");
    assert_eq!(record.stopped_because(), Some(r#"its step "release" failed"#));

    shop.world.set(|it| it.down.clear());
    assert_eq!(shop.pay().await.gist(), "402 ran");
    assert_eq!(shop.world.effects(), "reserve charge refund release");
}

/// Gives up as soon as a step fails.
async fn impatient(steps: Steps, world: World) -> Outcome {
    world.undoable(&steps, "reserve", "release").await?;
    if world.undoable(&steps, "charge", "refund").await.is_err()
        || world.step(&steps, "ship").await.is_err()
    {
        return steps.undo(StatusCode::CONFLICT).await;
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_step_in_doubt_is_settled_first_and_undone_only_if_it_happened() {
    for (has_happened, effects) in
        [(true, "reserve charge refund release"), (false, "reserve release")]
    {
        let shop = shop_with(impatient);
        shop.world.set(|it| {
            if has_happened { it.unheard.push("charge") } else { it.down.push("charge") }
        });
        shop.world.set(|it| it.down.push("find"));
        assert_eq!(shop.pay().await.gist(), "500 INTERRUPTED");
        sleep(secs(5)).await;
        assert!(
            !shop.world.effects().contains("release"),
            "nothing is undone while there is a doubt"
        );
        shop.world.set(|it| it.down.clear());
        sleep(secs(60)).await;
        assert_eq!(
            (shop.pay().await.gist(), shop.world.effects()),
            ("409 replay".into(), effects.into())
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_decision_past_the_point_of_no_return_is_left_to_a_person() {
    let shop = shop_with(impatient);
    shop.world.set(|it| it.unheard.push("ship"));
    shop.pay().await;
    sleep(secs(60)).await;
    assert_eq!(shop.record().await.doubt(), Some(Doubt::PastReturn));
    assert_eq!(shop.pay().await.gist(), "500 RECONCILE_REQUIRED");
    assert_eq!(shop.world.effects(), "reserve charge ship");
}

#[tokio::test(start_paused = true)]
async fn an_undo_that_a_deploy_has_removed_renamed_or_hollowed_out_ends_nothing() {
    for (deploy, cause) in
        [("removed", "no longer has an undo"), ("renamed", "refund"), ("swallows", "interrupted")]
    {
        let store = MemoryStore::new();
        let before = Shop::new(resumable(store.clone()), async |steps, world| {
            world.undoable(&steps, "charge", "refund").await?;
            steps.undo::<Outcome>(StatusCode::CONFLICT).await
        });
        before.world.set(|it| it.down.push("refund"));
        before.pay().await;

        let after = Shop::new(resumable(store), move |steps, world| async move {
            world.step(&steps, "charge").await?;
            match deploy {
                "renamed" => {
                    steps.on_undo("charge", async move |steps| world.step(&steps, "credit").await)
                }
                "swallows" => steps.on_undo("charge", async move |steps| {
                    Outcome::Ok(world.step(&steps, "refund").await.is_ok())
                }),
                _ => {}
            }
            Outcome::Ok(())
        });
        after.world.set(|it| it.down.push("refund"));
        let answer = after.pay().await;
        assert!(
            answer.gist() == "500 INTERRUPTED" && answer.message().contains(cause),
            "{answer:?}"
        );
        assert_eq!(after.world.effects(), "");
    }
}

#[tokio::test(start_paused = true)]
async fn an_undo_can_wait() {
    let shop = shop_with(async |steps, world| {
        world.step(&steps, "charge").await?;
        steps.on_undo("charge", async move |steps| {
            world.step(&steps, "refund").await?;
            steps
                .wait::<bool>("confirm", "k", HALF_AN_HOUR)
                .await
                .ok_or(StatusCode::GATEWAY_TIMEOUT)
        });
        steps.undo::<Outcome>(StatusCode::CONFLICT).await
    });
    assert_eq!(shop.pay().await.gist(), "429 WAITING");
    sleep(secs(5)).await;
    assert_eq!(shop.record().await.attempts(), 1);
    shop.signal(true).await;
    sleep(secs(1)).await;
    assert_eq!(
        (shop.pay().await.gist(), shop.world.effects()),
        ("409 replay".into(), "charge refund".into())
    );
}
