//! The ways in which a transaction ends.

use super::{Handler, shop::Shop};
use crate::store::{
    HandlerWrites::{Keep, Undo},
    TransactionError,
    conformance::probe::unsettled,
};

pub(super) async fn steps(shop: &Shop<impl Handler>) {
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

pub(super) async fn rollbacks(shop: &Shop<impl Handler>) {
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

pub(super) async fn undone_writes(shop: &Shop<impl Handler>) {
    for is_spoiled in [false, true] {
        let (mut open, id) = shop.ordered().await;
        if is_spoiled {
            shop.spoil(&mut open).await;
        }
        shop.commits(open, Undo).await;
        shop.has_orders(&id, 0).await;
    }
}

pub(super) async fn refusals(shop: &Shop<impl Handler>) {
    let (mut open, id) = shop.ordered().await;
    shop.spoil(&mut open).await;
    shop.cannot_commit(open, "after a failed statement").await;
    shop.has_nothing(&id).await;

    let (mut open, id) = shop.ordered().await;
    shop.run(&mut open, &shop.order(&id, 0)).await;
    shop.cannot_commit(open, "against a deferred constraint").await;
    shop.has_nothing(&id).await;
}

pub(super) async fn escapes(shop: &Shop<impl Handler>) {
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
