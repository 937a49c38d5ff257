//! Who gets an id.

use futures_util::future::join_all;

use super::{Handler, shop::Shop};
use crate::store::{
    HandlerWrites::Keep,
    RecordId, Version, Write, Written,
    conformance::probe::{LONG, settled, unsettled},
};

pub(super) async fn lock(shop: &Shop<impl Handler>) {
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

pub(super) async fn versions(shop: &Shop<impl Handler>) {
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

pub(super) async fn races(shop: &Shop<impl Handler>) {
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
