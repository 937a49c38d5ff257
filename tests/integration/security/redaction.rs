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
            .run(Job::json("acme", "k", "1").name("pay"), async |_| {
                Ok::<_, ()>("secret".to_owned())
            })
            .await
    };
    run().await.unwrap();
    layer.engine().operator().redact("acme", "k").await.unwrap();
    assert!(!holds(&stored(layer.store(), "k").await, "secret"));
    let error = run().await.unwrap_err();
    assert_eq!(error.disposition(), Disposition::Acknowledge);
    assert!(matches!(error, JobError::Rejected(it) if it.code() == Code::ResponseNotStored));
}

/// Rewrites the record of `k` as version 0.1.0 would, which keeps the fields that it does not know.
/// Of a field that comes twice, the last counts.
async fn rewrite_as_released(store: &MemoryStore, fields: &[u8]) {
    use tower_idempotency::store::{Version, Write, Written};
    let entry = store.read(&id("k")).await.unwrap().unwrap();
    let write =
        Write::settled([entry.bytes(), fields].concat().into(), Version::from_bits(1), None);
    let written = store.replace(&id("k"), entry.version(), &write).await.unwrap();
    assert!(matches!(written, Written::Applied));
}

/// The reply `201 secret`, and the state `committed`.
const COMMITTED: &[u8] = b"\x6a\x0b\x08\xc9\x01\x1a\x06secret\x08\x02";

#[tokio::test]
async fn a_response_that_the_release_stores_after_a_redaction_is_replayed_and_can_be_redacted() {
    let layer = layer(MemoryStore::new());
    let app =
        App::with(&layer, async |_, _| (axum::Extension(tower_idempotency::Effect::None), ""));
    app.send(keyed("k")).await;
    let operator = layer.engine().operator();
    operator.redact("acme", "k").await.unwrap();
    let second_attempt = b"\x40\x02";
    rewrite_as_released(layer.store(), &[second_attempt, COMMITTED].concat()).await;
    assert_eq!(app.send(keyed("k")).await.body, "secret");

    operator.redact("acme", "k").await.unwrap();
    assert!(!holds(&stored(layer.store(), "k").await, "secret"));
    assert!(record(&layer, "k").await.is_redacted());
}

#[tokio::test]
async fn a_journal_that_the_release_has_left_is_dropped_unless_an_attempt_needs_it() {
    let failed = b"\x08\x04";
    for fields in [COMMITTED, failed] {
        let keep = tower_idempotency::KeepRequests::new();
        let layer = layer(MemoryStore::new()).resumable().keep_requests(keep);
        let app = App::with(&layer, async |_, request| {
            let card = async |_: &str| Ok::<_, ()>("secret value".to_owned());
            attempt_of(&request).steps().once("card", card).await.unwrap();
            http::StatusCode::BAD_GATEWAY
        });
        app.send(keyed("k").carrying("secret request")).await;
        rewrite_as_released(layer.store(), fields).await;
        let redacted = layer.engine().operator().redact("acme", "k").await;
        let has_secrets = holds(&stored(layer.store(), "k").await, "secret");
        if fields == COMMITTED {
            assert!(redacted.is_ok() && !has_secrets);
        } else {
            assert!(matches!(redacted, Err(OperatorError::NotSettled)) && has_secrets);
        }
    }
}

#[tokio::test]
async fn a_jobs_value_that_no_longer_decodes_is_not_quoted() {
    let (layer, job) = (layer(MemoryStore::new()), Job::json("acme", "k", "1").name("pay"));
    layer.engine().run(job.clone(), async |_| Ok::<_, u8>("secret".to_owned())).await.unwrap();
    let error = layer.engine().run(job, async |_| Ok::<u64, u8>(1)).await.unwrap_err().to_string();
    assert!(error.contains("another type than `u64`") && !error.contains("secret"), "{error}");
}
