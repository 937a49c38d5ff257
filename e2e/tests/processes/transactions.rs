//! `kill -9` at each step of a shared transaction.

use sqlx::PgPool;

use super::rig::{Rig, Sandbox, race, runs_among};
use crate::{
    servers::postgres_url,
    support::{eventually, keyed},
};

/// While the table `gate` is locked, a payment's COMMIT waits.
const GATE: &str = "CREATE TABLE gate (); \
    CREATE FUNCTION pass_gate() RETURNS trigger LANGUAGE plpgsql \
    AS 'BEGIN PERFORM FROM gate; RETURN NULL; END'; \
    CREATE CONSTRAINT TRIGGER gated AFTER INSERT ON sandbox_payments INITIALLY DEFERRED \
    FOR EACH ROW EXECUTE FUNCTION pass_gate()";

const AT_THE_GATE: &str = "SELECT FROM pg_locks WHERE relation = 'gate'::regclass AND NOT granted";

async fn start() -> (Rig, Sandbox, Sandbox) {
    let rig = Rig::transactional(postgres_url().await);
    let (owner, other) = rig.pair("", "").await;
    (rig, owner, other)
}

/// How many of 16 retries run the charge. They stop at `RECONCILE_REQUIRED`, which is final here.
async fn reruns(rig: &Rig, other: &Sandbox) -> usize {
    let restarted = rig.start("").await;
    runs_among(&race([&restarted, other], "k").await, rig, "k").await
}

#[tokio::test]
async fn a_kill_in_the_handler_leaves_neither_row_nor_record() {
    for switch in ["before=hold", "after=hold"] {
        let (rig, owner, other) = start().await;
        owner.hold("k", switch).await;
        assert_eq!(other.gist(keyed("k")).await, "429 IN_FLIGHT");
        owner.process.kill().await;
        assert!(rig.ids("k").await.is_empty() && other.record("k").await.is_null());
        assert_eq!(reruns(&rig, &other).await, 1);
    }
}

#[tokio::test]
async fn a_kill_during_the_commit_leaves_both_row_and_record() {
    let (rig, owner, other) = start().await;
    let pool = PgPool::connect(&rig.store).await.unwrap();
    sqlx::raw_sql(GATE).execute(&pool).await.unwrap();
    let gate = pool.begin_with("BEGIN; LOCK TABLE gate").await.unwrap();
    let first = tokio::spawn(owner.try_send(keyed("k")));
    let waiting = async || sqlx::query(AT_THE_GATE).fetch_optional(&pool).await.unwrap();
    eventually("the commit begin", waiting).await;
    owner.process.kill().await;
    assert!(first.await.unwrap().is_err(), "the client was answered before the commit");
    assert_eq!(other.gist(keyed("k")).await, "429 IN_FLIGHT");
    gate.rollback().await.unwrap();
    assert_eq!(reruns(&rig, &other).await, 0);
}

#[tokio::test]
async fn a_kill_after_the_answer_leaves_both_row_and_record() {
    let (rig, owner, other) = start().await;
    assert_eq!(owner.gist(keyed("k")).await, "201 ran");
    owner.process.kill().await;
    assert_eq!(reruns(&rig, &other).await, 0);
}
