//! The sandbox's routes, flags and switches, as `docs/sandbox.md` has them.

use std::process::Stdio;

use serde_json::json;

use super::rig::{Rig, admin, id_in, switched};
use crate::{
    example::Example,
    servers::sqlite_url,
    support::{Edit, TENANT, eventually, keyed, post},
};

#[tokio::test]
async fn every_route_pays_once_for_each_tenant() {
    let rig = Rig::new("memory");
    let server = rig.start("").await;
    for path in ["/v1/charges", "/v2/charges", "/v1/refunds"] {
        let first = server.send(keyed(path).at(path).carrying("any body")).await;
        let replay = server.send(keyed(path).at(path).carrying("any body")).await;
        assert_eq!([first.gist(), replay.gist()], ["201 ran", "201 replay"]);
        assert_eq!(rig.ids(path).await, [id_in(&replay)]);
        assert_eq!(replay.header("location"), Some(&*format!("{path}/{}", id_in(&first))));
        assert_eq!(replay.headers.get_all("link").iter().count(), 2);
        assert!(first.header("set-cookie").is_some() && replay.header("set-cookie").is_none());
    }
    assert_eq!(server.gist(keyed("k")).await, "201 ran");
    assert_eq!(server.gist(keyed("k").at("/v2/charges")).await, "409 KEY_REUSED");
    assert_eq!(server.gist(keyed("k").without(TENANT)).await, "201 ran");
    assert_eq!(server.gist(keyed("k").with(TENANT, "demo")).await, "201 replay");
    assert_eq!(server.gist(post("/v1/charges", "")).await, "201 ran");
    let tenants: Vec<_> = rig.effects().await.into_iter().map(|effect| effect.tenant).collect();
    assert_eq!(tenants[3..], ["acme", "demo", "acme"]);
}

#[tokio::test]
async fn each_switch_has_its_effect_and_its_verdict() {
    let rig = Rig::new("memory");
    let server = rig.start("").await;
    for (switch, first, effects, retry) in [
        ("before=1, AFTER = 1", "201 ran", 1, "201 replay"),
        ("status=402", "402 ran", 1, "402 replay"),
        ("status=500", "500 ran", 1, "500 RECONCILE_REQUIRED"),
        ("refuse=422", "422 ran", 0, "201 ran"),
        ("refuse=500", "500 ran", 0, "201 ran"),
        ("no-effect", "503 ran", 0, "201 ran"),
        ("panic", "500 RECONCILE_REQUIRED", 1, "500 RECONCILE_REQUIRED"),
        ("bytes=4194304", "201 ran", 1, "201 replay"),
        ("bytes=4194305", "201 ran", 1, "500 RESPONSE_NOT_STORED"),
        ("before=soon", "400 ran", 0, "201 ran"),
        ("status=100", "400 ran", 0, "201 ran"),
    ] {
        let answer = server.send(switched(switch, switch)).await;
        assert_eq!((&*answer.gist(), rig.ids(switch).await.len()), (first, effects), "{switch}");
        if let Some(size) = switch.strip_prefix("bytes=") {
            assert_eq!(answer.body.len().to_string(), size);
        }
        assert_eq!(server.gist(keyed(switch)).await, retry, "{switch}");
    }
}

#[tokio::test]
async fn flags_set_the_dialect_the_retention_and_the_need_for_a_key() {
    let rig = Rig::new("memory");
    for (dialect, status) in [("default", 409), ("ietf", 422), ("Stripe", 400)] {
        let server = rig.start(&format!("--dialect {dialect}")).await;
        server.send(keyed("k")).await;
        assert_eq!(server.gist(keyed("k").carrying("{}")).await, format!("{status} KEY_REUSED"));
    }
    let server = rig.start("--require-key --retention-ms 50").await;
    assert_eq!(server.gist(post("/v1/charges", "")).await, "400 KEY_MISSING");
    assert_eq!(server.gist(keyed("brief")).await, "201 ran");
    let reran = async || (server.gist(keyed("brief")).await == "201 ran").then_some(());
    eventually("the record expire", reran).await;
}

#[tokio::test]
async fn a_bad_flag_stops_the_server_and_is_named() {
    for (flags, named) in [
        ("--transactional", "--transactional"),
        ("--store mysql://nowhere", "mysql"),
        ("--lease-ms 0", "--lease-ms"),
        ("--max-operations 0", "--max-operations"),
        ("--dialect klingon", "--dialect"),
        ("--ledger /dev/null/ledger", "/dev/null/ledger"),
    ] {
        let mut command = Example::command("sandbox");
        let output = command.args(flags.split(' ')).stderr(Stdio::piped()).output().await.unwrap();
        assert!(!output.status.success() && output.stdout.is_empty(), "{output:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(named), "{output:?}");
    }
}

#[tokio::test]
async fn only_the_admin_token_settles_a_key() {
    let rig = Rig::new("memory");
    let server = rig.start("").await;
    server.send(switched("k", "status=500")).await;
    let version = &server.sees("k", "unconfirmed").await["version"];
    let body = json!({"version": version, "effect": "not_applied"}).to_string();
    let resolve = || admin("resolve?scope=acme&key=k").by("POST").carrying(body.clone());
    assert_eq!(server.send(resolve().without("authorization")).await.status, 401);
    for wrong in ["Bearer secre", "Bearer secrets", "Bearer", "Basic secret", "secret"] {
        assert_eq!(server.send(resolve().with("authorization", wrong)).await.status, 401);
    }
    assert_eq!(server.gist(keyed("k")).await, "500 RECONCILE_REQUIRED");
    assert_eq!(server.send(resolve()).await.status, 200);
    assert_eq!(server.send(resolve()).await.status, 409);
    assert_eq!(server.gist(keyed("k")).await, "201 ran");

    let tokenless = Example::start("sandbox", &[]).await;
    assert_eq!(tokenless.client().send(admin("records")).await.status, 404);
}

#[tokio::test]
async fn the_reconciler_needs_no_ledger_flag() {
    let server = Example::start("sandbox", &["--reconcile"]).await;
    let failed = server.client().send(switched("k", "status=500")).await;
    let retry = server.client().send(keyed("k")).await;
    assert_eq!((&*retry.gist(), id_in(&retry)), ("201 replay", id_in(&failed)));
}

#[tokio::test]
async fn a_ledger_line_that_a_kill_cut_short_is_no_effect_and_hides_no_other() {
    let rig = Rig::new("memory");
    let server = rig.start("--reconcile").await;
    let line = r#"{"id":"ch_cut","tenant":"acme","key":"cüt"}"#.as_bytes();
    for length in 1..=line.len() {
        rig.append_to_ledger(&line[..length]);
        assert_eq!(rig.effects().await.len(), length - 1);

        // The key looks like the start of a line.
        let key = format!(r#"{length}{{"id":"#);
        let failed = server.send(switched(&key, "status=500")).await;
        let retry = server.send(keyed(&key)).await;
        assert_eq!(retry.gist(), "201 replay", "after {length} bytes");
        assert_eq!(id_in(&retry), id_in(&failed));
        assert_eq!(rig.ids(&key).await, [id_in(&failed)]);
    }
}

#[tokio::test]
async fn a_signal_drains_a_handler_whose_client_has_gone() {
    for signal in ["TERM", "INT"] {
        let rig = Rig::new(sqlite_url().await);
        let (owner, other) = rig.pair("", "").await;
        let first = tokio::spawn(owner.process.client().send(switched("k", "before=1500")));
        eventually("a record", async || other.record("k").await.is_object().then_some(())).await;
        first.abort();
        owner.process.signal(signal);
        assert!(owner.process.exited().await.success());
        let replay = other.send(keyed("k")).await;
        assert_eq!(replay.gist(), "201 replay");
        assert_eq!(rig.ids("k").await, [id_in(&replay)]);
    }
}
