//! The driver's own nested transactions.

use super::{
    Handler,
    shop::{FAILING, Shop},
};
use crate::store::HandlerWrites::Keep;

pub(super) async fn savepoints(shop: &Shop<impl Handler>) {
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
pub(super) async fn failed_begins(shop: &Shop<impl Handler>) {
    let (mut open, id) = shop.ordered().await;
    shop.spoil(&mut open).await;
    for item in 1..6 {
        let _ = shop.nest(&mut open, &[&shop.order(&id, item)]).await;
        shop.has_orders(&id, 0).await;
    }
    shop.cannot_commit(open, "after a failed statement").await;
    shop.has_nothing(&id).await;
}
