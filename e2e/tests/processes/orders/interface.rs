//! What `docs/sandbox.md` says of orders, on the memory store.

use super::*;
use crate::support::Edit;

#[tokio::test]
async fn each_call_is_a_line_with_its_step_and_a_key_of_its_own() {
    let rig = Rig::new("memory");
    let server = rig.start("").await;
    let answer = server.send(order("k", "before:reserve=1, AFTER : Charge = 1,")).await;
    assert_eq!(server.send(order("k", "")).await.body, answer.body);
    assert_eq!(server.gist(order("k", "").with("x-tenant-id", "other")).await, "201 ran");

    let lines = rig.effects().await;
    assert_eq!(answer.json(), serde_json::json!({"id": lines[1].id}));
    let steps: Vec<_> = lines.iter().map(|line| line.step.as_deref().unwrap()).collect();
    assert_eq!(steps, ["reserve", "charge", "receipt"].repeat(2));
    let keys: std::collections::HashSet<_> = lines.iter().flat_map(|line| &line.r#ref).collect();
    assert_eq!(keys.len(), 6);
}

#[tokio::test]
async fn a_bad_switch_or_a_missing_key_runs_nothing() {
    let rig = Rig::new("memory");
    let server = rig.start("").await;
    for switch in ["before:pay=1", "during:charge=1", "after:charge=soon", "after:charge", "panic"]
    {
        let answer = server.send(order("k", switch)).await;
        assert_eq!(answer.gist(), "400 ran");
        assert!(answer.message().contains(switch), "{answer:?}");
    }
    assert_eq!(server.gist(order("k", "").without("idempotency-key")).await, "400 KEY_MISSING");
    assert!(rig.effects().await.is_empty());
    assert_eq!(server.gist(order("k", "")).await, "201 ran");
}

#[tokio::test]
async fn a_server_that_is_told_to_stop_ends_its_orders_first() {
    let rig = Rig::new("memory");
    let server = rig.start("").await;
    let client = tokio::spawn(server.try_send(order("k", "before:receipt=1000")));
    let charged = async || (rig.effects().await.len() >= 2).then_some(());
    crate::support::eventually("the charge", charged).await;
    client.abort();
    server.process.signal("TERM");
    assert!(server.process.exited().await.success());
    assert_eq!(rig.effects().await.len(), 3);
}
