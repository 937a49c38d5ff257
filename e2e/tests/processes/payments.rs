//! What `docs/sandbox.md` says of payments.

use super::rig::{Rig, Sandbox, confirmation, id_in, of_key, order, payment};
use crate::support::{Edit, TENANT, eventually};

const UNDONE: &str = "reserve charge refund release";

async fn steps(rig: &Rig, key: &str) -> String {
    let lines = rig.effects().await.into_iter().filter(|line| line.key.as_deref() == Some(key));
    lines.map(|line| line.step.unwrap()).collect::<Vec<_>>().join(" ")
}

async fn state(server: &Sandbox, key: &str) -> String {
    server.send(of_key("GET", key)).await.json()["state"].as_str().unwrap().to_owned()
}

async fn until(server: &Sandbox, key: &str, expected: &str) {
    eventually(expected, async || (state(server, key).await == expected).then_some(())).await;
}

on_durable_stores! {
    async fn a_payment_waits_through_a_kill_and_another_server_ends_it(rig) {
        let (first, second) = rig.pair("", "--finish").await;
        for key in ["yes", "no", "cancel"] {
            assert_eq!(first.gist(payment(key, "")).await, "429 WAITING");
        }
        first.process.kill().await;
        assert_eq!(state(&second, "yes").await, "waiting");

        assert_eq!(second.send(confirmation("yes", true)).await.status, 200);
        assert_eq!(second.send(confirmation("no", false)).await.status, 200);
        assert_eq!(second.send(of_key("DELETE", "cancel")).await.status, 202);
        for (key, end, gist, effects) in [
            ("yes", "committed", "201 replay", "reserve charge ship"),
            ("no", "committed", "402 replay", UNDONE),
            ("cancel", "cancelled", "409 CANCELLED", UNDONE),
        ] {
            until(&second, key, end).await;
            assert_eq!(second.gist(payment(key, "")).await, gist);
            assert_eq!(steps(&rig, key).await, effects);
        }
        assert_eq!(second.send(of_key("DELETE", "cancel")).await.status, 200);
        assert_eq!(second.send(of_key("DELETE", "yes")).await.status, 409);
        assert_eq!(second.send(confirmation("cancel", true)).await.status, 409);
    }
}

#[tokio::test]
async fn the_bank_keeps_a_silent_confirmation_for_other_processes_and_silence_ends_in_a_402() {
    let rig = Rig::new(crate::servers::sqlite_url().await);
    let first = rig.start("").await;
    assert_eq!(first.send(confirmation("silent&silent=true", true)).await.status, 200);
    let of_other = confirmation("never&silent=true", true).with(TENANT, "other");
    assert_eq!(first.send(of_other).await.status, 200);
    first.process.kill().await;

    let second = rig.start("--finish --confirm-ms 1500").await;
    for (key, gist, effects) in
        [("silent", "201 replay", "reserve charge ship"), ("never", "402 replay", UNDONE)]
    {
        assert_eq!(second.gist(payment(key, "")).await, "429 WAITING");
        until(&second, key, "committed").await;
        assert_eq!(second.gist(payment(key, "")).await, gist);
        assert_eq!(steps(&rig, key).await, effects);
    }
    assert_eq!(second.send(confirmation("never", true)).await.status, 409);
}

#[tokio::test]
async fn without_a_finisher_the_retry_goes_on_and_the_first_confirmation_wins() {
    let rig = Rig::new("memory");
    let server = rig.start("").await;
    assert_eq!(server.gist(payment("k", "")).await, "429 WAITING");
    let of_other = confirmation("k", false).with(TENANT, "other");
    assert_eq!(server.send(of_other).await.status, 200);
    for (ok, status) in [(true, 200), (true, 200), (false, 409)] {
        assert_eq!(server.send(confirmation("k", ok)).await.status, status);
    }
    let answer = server.send(payment("k", "")).await;
    assert_eq!(id_in(&answer), rig.effects().await[1].id);
    assert_eq!(steps(&rig, "k").await, "reserve charge ship");

    assert_eq!(server.gist(payment("c", "")).await, "429 WAITING");
    assert_eq!(server.send(of_key("DELETE", "c")).await.status, 202);
    assert_eq!(state(&server, "c").await, "undoing");
    assert_eq!(server.gist(payment("c", "")).await, "409 CANCELLED");
    assert_eq!(steps(&rig, "c").await, UNDONE);
}

#[tokio::test]
async fn a_client_that_prefers_it_gets_a_202_and_where_to_ask() {
    let rig = Rig::new("memory");
    let server = rig.start("--finish").await;
    for (key, request) in [("o", order("o", "after:charge=hold")), ("p", payment("p", ""))] {
        let answer = server.send(request.with("prefer", "respond-async")).await;
        assert_eq!(
            (answer.status, answer.header("location")),
            (202, Some(&*format!("/v1/keys/{key}")))
        );
    }
    server.reaches("held", 1).await;
    server.release().await;
    assert_eq!(server.send(confirmation("p", true)).await.status, 200);
    for key in ["o", "p"] {
        until(&server, key, "committed").await;
        assert_eq!(server.send(of_key("GET", key)).await.json()["response"]["status"], 201);
    }
}

#[tokio::test]
async fn bad_input_runs_nothing_and_a_void_key_stays_void() {
    let rig = Rig::new("memory");
    let server = rig.start("").await;
    for request in [
        payment("k", "after:receipt=1"),
        confirmation("", true),
        confirmation("k&silent=perhaps", true),
        confirmation("k", true).at("/v1/confirmations"),
        confirmation("k", true).carrying(r#"{"ok": "yes"}"#),
    ] {
        assert_eq!(server.send(request).await.status, 400);
    }
    assert_eq!(server.send(of_key("DELETE", "k")).await.status, 200);
    assert_eq!(server.gist(payment("k", "")).await, "409 CANCELLED");
    assert!(rig.effects().await.is_empty());
}
