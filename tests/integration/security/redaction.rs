//! Dropping a response, and keeping its key spent.

use tower_idempotency::{
    Code,
    job::{Disposition, Job, JobError},
    operator::{OperatorError, State},
};

use super::*;
use crate::operators::populate;

on_every_store! {
    async fn a_redacted_key_is_spent_until_it_would_have_expired(store) {
        let kept = layer(store.clone()).retention(secs(600));
        let app = App::with(&kept, async |_, request| {
            attempt_of(&request).save_note("secret note").await.unwrap();
            ([("x-receipt", "secret header")], "secret body")
        });
        app.send(keyed("k")).await;
        assert!(holds(&stored(&store, "k").await, "secret"));
        let expiry = record(&kept, "k").await.expires_at().unwrap();

        let operator = layer(store.clone()).retention(millis(1)).engine().operator();
        operator.redact("acme", "k").await.unwrap();
        operator.redact("acme", "k").await.unwrap();
        assert!(!holds(&stored(&store, "k").await, "secret"));
        let retry = app.send(keyed("k")).await;
        assert_eq!(retry.gist(), "500 RESPONSE_NOT_STORED");
        assert!(retry.message().contains("erased"), "{}", retry.message());
        assert_eq!((app.gist(keyed("k").carrying("{}")).await.as_str(), app.runs()), ("409 KEY_REUSED", 1));

        let record = record(&kept, "k").await;
        assert_eq!((record.state(), record.is_redacted()), (State::Committed, true));
        let later = record.expires_at().unwrap();
        assert!(later > expiry - secs(1) && later < expiry + PATIENCE, "{later:?} for {expiry:?}");
    }

    async fn a_scope_is_redacted_but_for_its_operations_that_have_not_ended(store) {
        let layer = layer(store);
        let (live, _other) = (populate(&layer, "acme").await, populate(&layer, "other").await);
        let operator = layer.engine().operator();
        let tally = operator.redact_scope("acme").await.unwrap();
        assert_eq!((tally.changed, tally.kept), (2, 2));
        for key in ["in_flight", "unconfirmed"] {
            assert!(matches!(operator.redact("acme", key).await, Err(OperatorError::NotSettled)));
        }
        assert!(matches!(operator.redact("acme", "refused").await, Err(OperatorError::NotFound)));

        live.open();
        let app = App::new(&layer);
        eventually("the outcome", async || (app.gist(keyed("in_flight")).await == "201 replay").then_some(())).await;
        assert_eq!(app.gist(keyed("committed")).await, "500 RESPONSE_NOT_STORED");
        assert_eq!(app.gist(keyed("committed").with(TENANT, "other")).await, "201 replay");
        assert_eq!([app.gist(keyed("failed")).await, app.gist(keyed("failed")).await], ["201 ran", "201 replay"]);
    }
}

#[tokio::test]
async fn a_redacted_job_is_acknowledged_and_not_run() {
    let layer = layer(MemoryStore::new());
    let run = async || {
        layer
            .engine()
            .run(Job::json("acme", "k", "1"), async |_| Ok::<_, ()>("secret".to_owned()))
            .await
    };
    run().await.unwrap();
    layer.engine().operator().redact("acme", "k").await.unwrap();
    assert!(!holds(&stored(layer.store(), "k").await, "secret"));
    let error = run().await.unwrap_err();
    assert_eq!(error.disposition(), Disposition::Acknowledge);
    assert!(matches!(error, JobError::Rejected(it) if it.code() == Code::ResponseNotStored));
}
