//! The rules of [`TransactionalStore`] and [`OpenTransaction`](crate::store::OpenTransaction).

use std::{
    future::poll_fn, panic::AssertUnwindSafe, pin::pin, sync::Arc, task::Poll, time::Duration,
};

use futures_util::{FutureExt, future::join_all};
use tokio::time::timeout;

use super::{
    LONG, settled,
    shop::{FAILING, Handler, SLOW, Shop},
    unsettled,
};
use crate::store::{
    HandlerWrites::{Keep, Undo},
    RecordId, TransactionError, TransactionalStore, Version, Write, Written,
};

/// Checks a store on PostgreSQL against the rules of transactional mode and of transaction steps, in
/// some seconds of real time.
///
/// The store's pool must allow two connections, and the right to create a table. The suite removes
/// its tables and records again. It has some of its own sessions ended, which the server logs.
///
/// # Panics
///
/// At the first rule that the store breaks, or call that fails, with a message that names the rule.
pub async fn check_transactions(store: impl TransactionalStore, handler: impl Handler) {
    let (store, handler) = (Arc::new(store), Arc::new(handler));
    macro_rules! rule {
        ($rule:literal, $check:path) => {
            let shop = Shop::open(store.clone(), handler.clone(), $rule).await;
            $check(&shop).await;
            shop.close().await;
        };
    }
    rule!("an open claim is unseen, and locks its id", lock);
    rule!("a claim applies only at the expected version", versions);
    rule!("of racing claims exactly one applies", races);
    rule!("a step commits only at the expected version", steps);
    rule!("a rollback or a drop undoes everything", rollbacks);
    rule!("a record can commit without the handler's writes", undone_writes);
    rule!("a commit that cannot happen is reported as rolled back", refusals);
    rule!("a handler that ends the transaction is reported", escapes);
    rule!("a nested transaction is a savepoint", savepoints);
    rule!("a nested transaction that cannot begin commits nothing", failed_begins);
    rule!("a dropped nested transaction is not committed in part", nested);
    rule!("dropped nested transactions do not end the outer one", nested_in_a_row);
    rule!("a dropped call leaves all or nothing", calls);
    rule!("a dropped statement does not keep the id", statement);
}

async fn lock(shop: &Shop<impl Handler>) {
    let (open, id) = shop.ordered().await;
    let claimed = shop.try_claim(&id, None).await.err();
    let inserted = shop.ok(shop.store.insert(&id, &unsettled()).await);
    for written in [claimed, Some(inserted)] {
        let is_locked = matches!(written, Some(Written::Locked));
        shop.require(is_locked, "a second claim was not answered `Locked`");
    }
    shop.holds(&id, None).await;
    shop.has_orders(&id, 0).await;

    let record = shop.commits(open, Keep).await;
    shop.has_orders(&id, 1).await;
    loses(shop, &id, None, Some(&record)).await;
}

async fn versions(shop: &Shop<impl Handler>) {
    let (id, other) = (shop.fresh_id(), Some(Version::fresh()));
    loses(shop, &id, other, None).await;
    let first = shop.put(&id, None, settled(Some(LONG))).await;
    loses(shop, &id, other, Some(&first)).await;
    loses(shop, &id, None, Some(&first)).await;

    let Ok(open) = shop.try_claim(&id, Some(first.version())).await else {
        shop.fail("a claim at the entry's version was lost")
    };
    shop.holds(&id, Some(&first)).await;
    let second = shop.commits(open, Keep).await;
    loses(shop, &id, Some(first.version()), Some(&second)).await;
}

async fn loses(
    shop: &Shop<impl Handler>,
    id: &RecordId,
    expected: Option<Version>,
    current: Option<&Write>,
) {
    shop.refused(Ok(shop.try_claim(id, expected).await.err().unwrap_or(Written::Applied)), current);
}

async fn races(shop: &Shop<impl Handler>) {
    for _ in 0..10 {
        let id = &shop.fresh_id();
        let racers = (0..4).map(|racer| async move {
            loop {
                match shop.try_claim(id, None).await {
                    Ok(mut open) => {
                        shop.run(&mut open, &shop.order(id, racer)).await;
                        return drop(shop.commits(open, Keep).await);
                    }
                    Err(Written::Locked) => tokio::task::yield_now().await,
                    Err(_) => return,
                }
            }
        });
        join_all(racers).await;
        shop.has_orders(id, 1).await;
    }
}

async fn steps(shop: &Shop<impl Handler>) {
    let id = &shop.fresh_id();
    let ordered = |item, expected| async move {
        let mut open = shop.step(id, expected).await;
        shop.run(&mut open, &shop.order(id, item)).await;
        open
    };
    let claim = shop.put(id, None, unsettled()).await;
    let open = ordered(0, claim.version()).await;
    shop.has_orders(id, 0).await;
    let record = shop.commits(open, Keep).await;
    shop.has_orders(id, 1).await;

    shop.cannot_commit(ordered(1, claim.version()).await, "at an earlier version").await;
    shop.rolls_back(ordered(2, record.version()).await).await;
    shop.holds(id, Some(&record)).await;
    shop.applied(shop.store.remove(id, record.version()).await);
    shop.cannot_commit(ordered(3, record.version()).await, "over a removed entry").await;
    shop.holds(id, None).await;
    shop.has_orders(id, 1).await;
}

async fn rollbacks(shop: &Shop<impl Handler>) {
    for (is_spoiled, is_dropped) in [(false, false), (false, true), (true, false), (true, true)] {
        let (mut open, id) = shop.ordered().await;
        if is_spoiled {
            shop.spoil(&mut open).await;
        }
        if is_dropped {
            drop(open);
        } else {
            shop.rolls_back(open).await;
            // The id is free at once.
            shop.rolls_back(shop.claim(&id).await).await;
        }
        shop.has_nothing(&id).await;
    }
}

async fn undone_writes(shop: &Shop<impl Handler>) {
    for is_spoiled in [false, true] {
        let (mut open, id) = shop.ordered().await;
        if is_spoiled {
            shop.spoil(&mut open).await;
        }
        shop.commits(open, Undo).await;
        shop.has_orders(&id, 0).await;
    }
}

async fn refusals(shop: &Shop<impl Handler>) {
    let (mut open, id) = shop.ordered().await;
    shop.spoil(&mut open).await;
    shop.cannot_commit(open, "after a failed statement").await;
    shop.has_nothing(&id).await;

    let (mut open, id) = shop.ordered().await;
    shop.run(&mut open, &shop.order(&id, 0)).await;
    shop.cannot_commit(open, "against a deferred constraint").await;
    shop.has_nothing(&id).await;
}

async fn escapes(shop: &Shop<impl Handler>) {
    for statements in [&["ROLLBACK"][..], &["ROLLBACK", "BEGIN"]] {
        for writes in [Some(Keep), Some(Undo), None] {
            let (mut open, id) = shop.ordered().await;
            for sql in statements {
                shop.run(&mut open, sql).await;
            }
            let ended = match writes {
                Some(writes) => open.commit(writes).await.map(drop),
                None => open.transaction.rollback().await,
            };
            let is_reported = matches!(ended, Err(TransactionError::Escaped));
            shop.require(is_reported, format!("{statements:?} led to {ended:?}"));
            shop.has_nothing(&id).await;
        }
    }
}

async fn savepoints(shop: &Shop<impl Handler>) {
    for commits in [true, false] {
        let (mut open, id) = shop.ordered().await;
        let [first, undone, last] = [1, 2, 3].map(|item| shop.order(&id, item));
        for statements in [&[&*first][..], &[&undone, FAILING], &[&last]] {
            let nested = shop.nest(&mut open, statements).await;
            let is_right = nested.is_err() == statements.contains(&FAILING);
            shop.require(is_right, format!("{statements:?} gave {nested:?}"));
            shop.has_orders(&id, 0).await;
        }
        if commits {
            shop.commits(open, Keep).await;
            shop.has_orders(&id, 3).await;
        } else {
            shop.rolls_back(open).await;
            shop.has_nothing(&id).await;
        }
    }
}

/// A handler passes over a failed statement, and then writes each item in a nested transaction.
async fn failed_begins(shop: &Shop<impl Handler>) {
    let (mut open, id) = shop.ordered().await;
    shop.spoil(&mut open).await;
    for item in 1..6 {
        let _ = shop.nest(&mut open, &[&shop.order(&id, item)]).await;
        shop.has_orders(&id, 0).await;
    }
    shop.cannot_commit(open, "after a failed statement").await;
    shop.has_nothing(&id).await;
}

/// Drops `work` when it has had to wait so many times, and tells whether it had finished by then.
async fn finishes_within(mut waits: usize, work: impl Future) -> bool {
    let mut work = pin!(work);
    poll_fn(|context| {
        waits -= 1;
        match work.as_mut().poll(context) {
            Poll::Pending if waits > 0 => Poll::Pending,
            polled => Poll::Ready(polled.is_ready()),
        }
    })
    .await
}

/// The handler goes on after the drop, and succeeds. The store may refuse to commit that.
async fn nested(shop: &Shop<impl Handler>) {
    for waits in 1.. {
        let (mut open, id) = shop.ordered().await;
        let [first, second, after] = [1, 2, 3].map(|item| shop.order(&id, item));
        let is_finished = finishes_within(waits, shop.nest(&mut open, &[&first, &second])).await;
        let _ = shop.try_run(&mut open, &after).await;
        shop.has_orders(&id, 0).await;
        match open.commit(Keep).await {
            Ok(record) => {
                shop.holds(&id, Some(&record)).await;
                let orders = shop.orders(&id).await;
                let is_whole = orders == 4 || (orders == 2 && !is_finished);
                shop.require(is_whole, format!("{orders} of 4 writes are committed"));
            }
            Err(TransactionError::RolledBack(_)) if !is_finished => shop.has_nothing(&id).await,
            Err(error) => shop.fail(format_args!("the commit gave {error:?}")),
        }
        if is_finished {
            return;
        }
    }
}

/// As when the database pauses under a loop that gives each item a time limit.
async fn nested_in_a_row(shop: &Shop<impl Handler>) {
    for count in 2..5 {
        let (mut open, id) = shop.ordered().await;
        let [dropped, after] = [1, 2].map(|item| shop.order(&id, item));
        for _ in 0..count {
            // Diesel panics at the second in a debug build, which only ends a handler.
            let statements = [&*dropped];
            finishes_within(1, AssertUnwindSafe(shop.nest(&mut open, &statements)).catch_unwind())
                .await;
        }
        let _ = shop.try_run(&mut open, &after).await;
        shop.has_orders(&id, 0).await;
        shop.rolls_back(open).await;
        shop.has_nothing(&id).await;
    }
}

async fn calls(shop: &Shop<impl Handler>) {
    for waits in 1.. {
        let id = shop.fresh_id();
        let is_finished = finishes_within(waits, async {
            let mut open = shop.claim(&id).await;
            shop.run(&mut open, &shop.order(&id, 0)).await;
            open.commit(Keep).await
        })
        .await;
        // A connection that went back to the pool in its transaction would now commit it.
        shop.commits(shop.ordered().await.0, Keep).await;
        shop.until_unlocked(&id).await;
        let entry = shop.read(&id).await;
        let is_claim = entry.as_ref().is_some_and(|entry| entry.is_unsettled());
        shop.require(!is_claim, "a claim was committed without its record");
        shop.has_orders(&id, entry.is_some().into()).await;
        if is_finished {
            return shop.require(entry.is_some(), "a call that was not dropped committed nothing");
        }
    }
}

async fn statement(shop: &Shop<impl Handler>) {
    for is_dropped in [false, true] {
        let (mut open, id) = shop.ordered().await;
        let slow = timeout(Duration::from_millis(200), shop.try_run(&mut open, SLOW)).await;
        shop.require(slow.is_err(), format!("a slow statement gave {slow:?}"));
        if is_dropped {
            drop(open);
        } else {
            shop.rolls_back(open).await;
        }
        shop.has_nothing(&id).await;
    }
}
