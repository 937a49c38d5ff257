//! Futures that are dropped midway, as a timeout drops them.

use std::{future::poll_fn, panic::AssertUnwindSafe, pin::pin, task::Poll, time::Duration};

use futures_util::FutureExt;
use tokio::time::timeout;

use super::{
    Handler,
    shop::{SLOW, Shop},
};
use crate::store::{HandlerWrites::Keep, TransactionError};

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
pub(super) async fn nested(shop: &Shop<impl Handler>) {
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
pub(super) async fn nested_in_a_row(shop: &Shop<impl Handler>) {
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

pub(super) async fn calls(shop: &Shop<impl Handler>) {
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

pub(super) async fn statement(shop: &Shop<impl Handler>) {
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
