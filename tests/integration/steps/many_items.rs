//! `each`: one step to the handler, and steps of their own to its items.

use std::{
    collections::HashSet,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use tokio::time::{sleep, timeout};
use tower_idempotency::{Cancellation, KeepRequests, Reply, Resolution};

use super::*;

pub(super) fn sellers(ids: impl IntoIterator<Item = u32>) -> Vec<(u32, ())> {
    ids.into_iter().map(|id| (id, ())).collect()
}

/// Pays in a step with a look-up. The payment is made, and then the step fails unless `is_heard`.
pub(super) async fn pay(steps: &Steps, calls: &Calls, seller: u32, is_heard: bool) -> Outcome<u32> {
    let pay = async |key: &str| calls.make(&format!("pay{seller}"), key).and(fail_if(!is_heard));
    let find = async |key: &str| calls.find(key).map(|found| found.map(drop));
    steps.once("transfer", pay).or_find(secs(0), find).await.map(|()| seller)
}

fn refund_on_undo(steps: &Steps, calls: &Calls, seller: u32) {
    let calls = calls.clone();
    steps.on_undo("transfer", async move |steps| {
        steps.once("refund", async |key| calls.make(&format!("refund{seller}"), key)).await
    });
}

/// Asserts that there have been `count` calls, no two of them alike.
#[track_caller]
pub(super) fn assert_each_once(calls: &Calls, count: usize) {
    let calls = calls.0.lock().unwrap();
    let (names, keys): (HashSet<_>, HashSet<_>) = calls.iter().cloned().unzip();
    assert_eq!((calls.len(), names.len(), keys.len()), (count, count, count));
}

#[tokio::test]
async fn an_error_lets_the_others_finish_and_a_retry_goes_through_the_first_list() {
    let calls = Calls::default();
    let app = app(&resumable(), &calls, async |run, steps, calls| {
        let list = sellers(if run == 1 { [3, 1, 2, 4] } else { [4, 5, 6, 1] });
        let paid = steps.each("pay", list, 1, async |steps, (seller, ())| {
            fail_if(run == 1 && seller == 1)?;
            pay(&steps, &calls, seller, run > 1 || seller != 2).await
        });
        let paid = paid.await?;
        once(&steps, &calls, "report").await.map(|_| format!("{paid:?}"))
    });
    assert_eq!((app.send(keyed("k")).await.status, calls.names()), (500, "pay3 pay2 pay4".into()));
    assert_eq!(app.send(keyed("k")).await.body, "[3, 1, 2, 4]");
    assert_eq!(calls.names(), "pay3 pay2 pay4 pay1 report");
}

#[tokio::test]
async fn an_items_key_comes_from_its_id_and_no_two_names_run_together() {
    let (layer, calls) = (resumable(), Calls::default());
    let app = app(&layer, &calls, async |_, steps, calls| {
        let list =
            [("a", "b]/c"), ("a]/b", "c")].map(|(id, step)| (id.to_owned(), step.to_owned()));
        steps
            .each("pay", list, 1, async |steps, (_, step)| once(&steps, &calls, &step).await)
            .await?;
        fail_if(true)
    });
    app.send(keyed("k")).await;
    let record = layer.engine().operator().record("acme", "k").await.unwrap().unwrap();
    let keys: Vec<_> = calls.0.lock().unwrap().iter().map(|call| call.1.clone()).collect();
    assert_eq!(keys, ["pay[a]/b]/c", "pay[a]]/b]/c"].map(|name| record.derived_key(name)));
}

#[tokio::test(start_paused = true)]
async fn no_more_items_run_at_once_than_it_says() {
    for (concurrency, expected) in [(0, 1), (7, 7), (500, 100)] {
        let app = app(&resumable(), &Calls::default(), move |_, steps, _| async move {
            let (running, most) = (AtomicUsize::new(0), AtomicUsize::new(0));
            let work = async |_: &str| {
                most.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
                sleep(millis(5)).await;
                Outcome::Ok(running.fetch_sub(1, SeqCst))
            };
            let item = async |steps: Steps, _| steps.repeatable("work", work).await;
            steps.each("all", sellers(0..100), concurrency, item).await?;
            Outcome::Ok(most.load(SeqCst).to_string())
        });
        assert_eq!(app.send(keyed("k")).await.body, expected.to_string());
    }
}

#[tokio::test]
async fn a_list_that_cannot_be_gone_through_runs_no_item() {
    let cases = [
        (sellers([1, 2, 1]), (100, 1000), r#"has the id "1" twice"#),
        (sellers(0..10), (10, 1000), "limit is 10 steps"),
        (sellers(0..10), (100, 120), "limit is 120 bytes"),
        (sellers(0..10), (100, 20), "limit is 20 bytes"),
    ];
    for (list, (steps, bytes), words) in cases {
        let (layer, calls) = (resumable().journal_limits(steps, bytes), Calls::default());
        let app = app(&layer, &calls, move |_, steps, calls| {
            let list = list.clone();
            async move {
                let item = async |steps, (seller, ())| pay(&steps, &calls, seller, true).await;
                steps.each("pay", list, 1, item).await.map(drop)
            }
        });
        assert_names(&app.send(keyed("k")).await, "500 INTERRUPTED", "pay", words);
        assert_eq!((calls.names().as_str(), state(&layer).await), ("", Some(State::Failed)));
    }
}

#[tokio::test]
async fn a_provider_that_is_down_leaves_only_so_many_in_doubt() {
    let calls = Calls::default();
    let app = app(&resumable(), &calls, async |run, steps, calls| {
        let item = async |steps, (seller, ())| pay(&steps, &calls, seller, run > 1).await;
        steps.each("pay", sellers(0..400), 1, item).await.map(drop)
    });
    assert_eq!(app.send(keyed("k")).await.status, 500);
    assert_each_once(&calls, 256);
    assert_eq!(app.send(keyed("k")).await.status, 200);
    assert_each_once(&calls, 400);
}

#[tokio::test(start_paused = true)]
async fn no_step_follows_a_list_that_has_failed_or_was_given_up() {
    for is_given_up in [false, true] {
        let calls = Calls::default();
        let app = app(&resumable(), &calls, move |_, steps, calls| async move {
            let each = steps.each("pay", sellers([1]), 1, async |steps, (seller, ())| {
                pay(&steps, &calls, seller, true).await?;
                sleep(secs(is_given_up.into()) * 2).await;
                fail_if(true)
            });
            let _ = timeout(secs(1), each).await;
            once(&steps, &calls, "pay-by-cheque").await.map(drop)
        });
        assert_names(&app.send(keyed("k")).await, "500 INTERRUPTED", "pay-by-cheque", "has failed");
        assert_eq!(calls.names(), "pay1");
    }
}

#[tokio::test(start_paused = true)]
async fn an_item_whose_effect_is_in_no_step_is_not_run_again() {
    let (layer, calls) = (resumable(), Calls::default());
    let app = app(&layer, &calls, async |_, steps, calls| {
        let careless = async |_, (seller, ()): (u32, ())| {
            let paid = calls.make(&format!("pay{seller}"), "");
            sleep(millis(seller.into())).await;
            paid
        };
        steps.each("pay", sellers(1..4), 2, careless).await.map(drop)
    });
    assert_names(
        &app.send(keyed("k")).await,
        "500 RECONCILE_REQUIRED",
        "pay[1]/",
        "outside any step",
    );
    let operator = layer.engine().operator();
    for item in ["pay[1]/", "pay[2]/"] {
        let version = operator.record("acme", "k").await.unwrap().unwrap().version();
        let applied = Resolution::Applied(Reply::value(&1).unwrap());
        operator.resolve_step("acme", "k", version, item, applied).await.unwrap();
        assert_eq!(app.gist(keyed("k")).await, "500 RECONCILE_REQUIRED");
    }
    assert_eq!(calls.names(), "pay1 pay2");
}

#[tokio::test]
async fn items_that_swallow_their_errors_are_stopped_too() {
    let calls = Calls::default();
    let app = app(&resumable(), &calls, async |_, steps, calls| {
        let item =
            async |steps, (seller, ())| Outcome::Ok(pay(&steps, &calls, seller, false).await.ok());
        steps.each("pay", sellers(0..400), 1, item).await.map(drop)
    });
    assert_names(&app.send(keyed("k")).await, "500 INTERRUPTED", "pay", "has failed");
    assert_each_once(&calls, 256);
}

#[tokio::test(start_paused = true)]
async fn an_undo_for_a_list_counts_only_once_all_its_items_have_finished() {
    for (refusing, gist, names) in [
        (9, "402 ran", "pay1 pay2 refund"),
        (2, "500 RECONCILE_REQUIRED", "pay1"),
        (1, "402 ran", ""),
    ] {
        let calls = Calls::default();
        let app = app(&resumable(), &calls, move |_, steps, calls| async move {
            let refusal = || Reply::json(StatusCode::PAYMENT_REQUIRED, &"broke").unwrap();
            let for_undo = calls.clone();
            steps.on_undo("pay", async move |steps| once(&steps, &for_undo, "refund").await);
            let item = async |steps: Steps, (seller, ())| match seller == refusing {
                true => steps.undo(refusal()).await,
                false => pay(&steps, &calls, seller, true).await,
            };
            steps.each("pay", sellers(1..3), 1, item).await?;
            steps.undo::<Outcome>(refusal()).await
        });
        assert_eq!((app.gist(keyed("k")).await.as_str(), calls.names().as_str()), (gist, names));
    }
}

#[tokio::test(start_paused = true)]
async fn an_undeclared_rename_of_the_list_or_of_an_items_step_pays_nobody_twice() {
    for (list, step, missed) in [("payout", "a", "payout"), ("pay", "b", "pay[1]/b")] {
        let calls = Calls::default();
        let app = app(&resumable(), &calls, move |run, steps, calls| async move {
            let (list, step) = if run == 1 { ("pay", "a") } else { (list, step) };
            if run == 3 {
                steps.renamed("pay", list);
            }
            let item = async |steps: Steps, _| {
                if run == 3 {
                    steps.renamed("a", step);
                }
                once(&steps, &calls, step).await
            };
            steps.each(list, sellers(1..3), 1, item).await.and(fail_if(run == 1))
        });
        app.send(keyed("k")).await;
        assert_names(&app.send(keyed("k")).await, "500 INTERRUPTED", missed, "is new");
        assert_eq!(
            (app.gist(keyed("k")).await.as_str(), calls.names().as_str()),
            ("200 ran", "a a")
        );
    }
}

#[tokio::test]
async fn dropping_a_list_drops_its_items() {
    let calls = Calls::default();
    let app = app(&resumable(), &calls, async |run, steps, calls| {
        if run == 1 {
            let item = async |steps, (seller, ())| pay(&steps, &calls, seller, true).await;
            return steps.each("pay", sellers(1..3), 1, item).await.and(fail_if(true));
        }
        once(steps.dropped("pay"), &calls, "report").await.map(drop)
    });
    app.send(keyed("k")).await;
    assert_eq!(
        (app.send(keyed("k")).await.status, calls.names()),
        (200, "pay1 pay2 report".into())
    );
}

#[tokio::test(start_paused = true)]
async fn an_item_can_undo_the_whole_operation() {
    let calls = Calls::default();
    let app = app(&resumable(), &calls, async |_, steps, calls| {
        let each = steps.each("pay", sellers(0..400), 1, async |steps, (seller, ())| {
            if seller == 300 {
                steps
                    .undo::<()>(Reply::json(StatusCode::PAYMENT_REQUIRED, &"broke").unwrap())
                    .await;
            }
            pay(&steps, &calls, seller, true).await?;
            refund_on_undo(&steps, &calls, seller);
            Outcome::Ok(())
        });
        each.await.map(drop)
    });
    assert_eq!(app.send(keyed("k")).await.status, 402);
    assert_each_once(&calls, 600);
    assert!(calls.names().contains("pay299 refund299 refund298"));
}

#[tokio::test(start_paused = true)]
async fn a_cancel_reaches_the_items_behind_those_that_have_had_no_effect() {
    let (layer, calls) = (resumable(), Calls::default());
    let app = app(&layer, &calls, async |_, steps, calls| {
        let each = steps.each("pay", sellers(0..6), 2, async |steps, (seller, ())| {
            let pay = async |key: &str| fail_if(seller < 3).and_then(|()| calls.make("pay", key));
            steps.once("transfer", pay).no_effect_if(|_| true).await?;
            refund_on_undo(&steps, &calls, seller);
            Outcome::Ok(())
        });
        each.await.map(drop)
    });
    app.send(keyed("k")).await;
    assert_eq!(layer.engine().cancel("acme", "k").await.unwrap(), Cancellation::Undoing);
    assert_eq!(app.gist(keyed("k")).await, "409 CANCELLED");
    let mut refunds: Vec<_> = calls.names().split(' ').skip(3).map(str::to_owned).collect();
    refunds.sort();
    assert_eq!(refunds, ["refund3", "refund4", "refund5"]);
}

#[tokio::test(start_paused = true)]
async fn an_items_wait_is_signalled_by_its_own_name() {
    let layer = resumable().keep_requests(KeepRequests::new());
    let app = app(&layer, &Calls::default(), async |_, steps, _| {
        let wait = async |steps: Steps, (seller, ()): (u32, ())| {
            Outcome::Ok(steps.wait::<u32>("landed", seller, secs(600)).await)
        };
        steps.each("pay", sellers(1..4), 2, wait).await.map(|landed| format!("{landed:?}"))
    });
    for seller in [2, 1, 3] {
        assert_eq!(app.gist(keyed("k")).await, "429 WAITING");
        layer.engine().signal("acme", "landed", seller, &(seller * 10)).await.unwrap();
    }
    assert_eq!(app.send(keyed("k")).await.body, "[Some(10), Some(20), Some(30)]");
}
