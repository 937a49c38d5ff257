//! Queue jobs that share their record's transaction.

use tower_idempotency::{
    Code, Effect, Engine,
    job::{Completed, Disposition, Job, JobError},
};

use super::{Shop, order};
use crate::support::PATIENCE;

/// Delivers the one job, whose closure writes an order, may mark an effect, and gives `result`.
async fn deliver(
    shop: &Shop,
    effect: Option<Effect>,
    result: Result<&str, ()>,
) -> Result<Completed<String>, JobError<()>> {
    let engine = Engine::transactional(shop.store.clone());
    let (engine, result) = (engine.store_timeout(PATIENCE), result.map(str::to_owned));
    let work = async move |attempt| {
        order(&attempt).await;
        effect.inspect(|&effect| attempt.mark(effect));
        result
    };
    engine.max_response_size(10).run(Job::bytes("acme", "k", "payload").name("pay"), work).await
}

#[tokio::test]
async fn a_job_that_fails_had_no_effect_and_its_redelivery_commits_once() {
    let shop = Shop::open().await;
    let error = deliver(&shop, None, Err(())).await.unwrap_err();
    assert!(matches!(error, JobError::Failed { effect: Effect::None, .. }), "{error:?}");
    assert_eq!((error.disposition(), shop.rows().await), (Disposition::Redeliver, (0, 0)));

    assert!(!deliver(&shop, None, Ok("first")).await.unwrap().is_replay());
    assert_eq!(deliver(&shop, None, Ok("second")).await.unwrap().value(), "first");
    assert_eq!(shop.rows().await, (1, 1));
}

#[tokio::test]
async fn an_error_that_is_marked_committed_keeps_its_writes() {
    let shop = Shop::open().await;
    let error = deliver(&shop, Some(Effect::Committed), Err(())).await.unwrap_err();
    assert!(matches!(error, JobError::Failed { effect: Effect::Committed, .. }), "{error:?}");
    let again = deliver(&shop, None, Ok("again")).await.unwrap_err();
    assert_eq!((again.disposition(), shop.rows().await), (Disposition::Acknowledge, (1, 1)));
}

#[tokio::test]
async fn a_value_that_cannot_be_stored_is_rolled_back_and_needs_a_person() {
    let shop = Shop::open().await;
    let error = deliver(&shop, None, Ok("more than ten bytes")).await.unwrap_err();
    assert!(matches!(&error, JobError::Rejected(r) if r.code() == Code::RolledBack), "{error:?}");
    assert_eq!((error.disposition(), shop.rows().await), (Disposition::DeadLetter, (0, 0)));
}
