//! Many requests at once, and routes of both modes on one table.

use futures_util::future::join_all;
use http::StatusCode;
use tower_idempotency::Effect;

use super::{LEVELS, Shop, gated, ordering};
use crate::support::{Answer, App, Edit, Gate, PATIENCE, created, eventually, keyed};

fn count(answers: &[Answer], gist: &str) -> usize {
    answers.iter().filter(|answer| answer.gist() == gist).count()
}

#[tokio::test]
async fn racing_duplicates_run_once_and_racing_replays_all_replay() {
    for level in LEVELS {
        let shop = Shop::at_level(level, 8).await;
        let app = ordering(&shop.layer(), async |run, _| created(run));
        for key in ["a", "b", "c", "d", "e"] {
            let race = || join_all((0..16).map(|_| app.send(keyed(key))));
            let answers = race().await;
            let others = count(&answers, "201 replay") + count(&answers, "429 IN_FLIGHT");
            assert_eq!((count(&answers, "201 ran"), others), (1, 15), "{level}: {answers:?}");
            assert_eq!(count(&race().await, "201 replay"), 16, "{level}");
        }
        assert_eq!((shop.rows().await, app.runs()), ((5, 5), 5));
    }
}

#[tokio::test]
async fn waiting_duplicates_get_the_result_or_take_over_after_a_rollback() {
    for (first, runs) in [(StatusCode::CREATED, 1), (StatusCode::BAD_GATEWAY, 2)] {
        let (shop, gate) = (Shop::open().await, Gate::new());
        let (layer, held) = (shop.layer().wait(PATIENCE), gate.clone());
        let app = ordering(&layer, move |run, _| {
            let passed = held.pass();
            async move {
                passed.await;
                if run == 1 { first } else { StatusCode::CREATED }
            }
        });
        let answers = tokio::spawn(join_all((0..9).map(|_| app.send(keyed("k")))));
        gate.reached_by(1).await;
        eventually("eight waiting", async || (layer.engine().operations() == 9).then_some(()))
            .await;
        gate.open();
        let answers = answers.await.unwrap();
        assert_eq!((count(&answers, "201 ran"), count(&answers, "201 replay")), (1, 9 - runs));
        assert_eq!((shop.rows().await, app.runs()), ((1, 1), runs));
    }
}

#[tokio::test]
async fn each_mode_brakes_for_the_other_and_replays_it() {
    for level in LEVELS {
        let shop = Shop::at_level(level, 8).await;
        let (leased, shared) = (App::gated(&shop.leased()), gated(&shop.layer()));
        for (key, (owner, gate), (other, _)) in [("a", &leased, &shared), ("b", &shared, &leased)] {
            let first = tokio::spawn(owner.send(keyed(key)));
            gate.reached_by(1).await;
            assert_eq!(other.gist(keyed(key)).await, "429 IN_FLIGHT");
            gate.open();
            assert_eq!(first.await.unwrap().gist(), "201 ran");
            assert_eq!(other.gist(keyed(key)).await, "201 replay");
            assert_eq!(other.gist(keyed(key).carrying("{}")).await, "409 KEY_REUSED");
        }
        assert_eq!((leased.0.runs(), shared.0.runs()), (1, 1));
    }
}

#[tokio::test]
async fn what_lease_mode_left_behind_is_honoured() {
    let shop = Shop::open().await;
    let shared = ordering(&shop.layer(), async |run, _| created(run));
    for (key, effect, other_content, same_content) in [
        ("unknown", Effect::Unknown, "409 KEY_REUSED", "500 RECONCILE_REQUIRED"),
        ("failed", Effect::None, "409 KEY_REUSED", "201 ran"),
        ("refused", Effect::Refused, "201 ran", "409 KEY_REUSED"),
    ] {
        let fail = move |_, _| async move { (StatusCode::BAD_GATEWAY, effect, "") };
        assert_eq!(App::with(&shop.leased(), fail).gist(keyed(key)).await, "502 ran");
        assert_eq!(shared.gist(keyed(key).carrying("{}")).await, other_content);
        assert_eq!(shared.gist(keyed(key)).await, same_content);
    }
    assert_eq!(shop.rows().await, (2, 3));
}

#[tokio::test]
async fn a_transaction_that_takes_a_failed_key_over_brakes_lease_mode() {
    let shop = Shop::open().await;
    let leased =
        App::with(&shop.leased(), async |_, _| (StatusCode::BAD_GATEWAY, Effect::None, ""));
    assert_eq!(leased.gist(keyed("k")).await, "502 ran");
    let (shared, gate) = gated(&shop.layer());
    let first = tokio::spawn(shared.send(keyed("k")));
    gate.reached_by(1).await;
    let duplicate = tokio::time::timeout(PATIENCE / 3, leased.gist(keyed("k"))).await;
    assert_eq!(duplicate.as_deref(), Ok("429 IN_FLIGHT"));
    gate.open();
    assert_eq!(first.await.unwrap().gist(), "201 ran");
    assert_eq!((&*leased.gist(keyed("k")).await, leased.runs()), ("201 replay", 1));
}

#[tokio::test]
async fn two_hundred_keys_share_a_pool_of_two_under_serializable_in_both_modes() {
    let shop = Shop::at_level("serializable", 2).await;
    let pool = shop.store.pool().clone();
    let leased = App::with(&shop.leased().lease(4 * PATIENCE), move |run, _| {
        let pool = pool.clone();
        async move {
            sqlx::query("INSERT INTO orders VALUES (NULL)").execute(&pool).await.unwrap();
            created(run)
        }
    });
    let shared = ordering(&shop.layer(), async |run, _| created(run));
    for (mode, app) in [("leased", leased), ("shared", shared)] {
        let answers = join_all((0..200).map(|n| app.send(keyed(&format!("{mode}{n}"))))).await;
        assert_eq!(count(&answers, "201 ran"), 200, "{mode}");
    }
    assert_eq!(shop.rows().await, (400, 400));
}
