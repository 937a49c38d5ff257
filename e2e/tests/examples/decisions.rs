use std::path::{Path, PathBuf};

use axum::{BoxError, body::Body};
use http::Request;
use serde_json::{Value, json};
use sqlx::{ConnectOptions, SqliteConnection, sqlite::SqliteConnectOptions};
use tokio::task::JoinHandle;
use tower_idempotency::{Engine, SqliteStore, operator::State};

use super::stop_cleanly;
use crate::{
    example::Example,
    servers::sqlite_path,
    support::{Answer, Edit, PATIENCE, TENANT, eventually, millis, post},
};

struct Api {
    server: Example,
    path: PathBuf,
}

impl Api {
    async fn new() -> Self {
        Self::on(sqlite_path()).await
    }

    async fn on(path: PathBuf) -> Self {
        Self { server: Example::start("decisions", &["--db", path.to_str().unwrap()]).await, path }
    }

    fn send(&self, request: Request<Body>) -> impl Future<Output = Answer> + use<> {
        self.server.client().send(request)
    }

    async fn list(&self, tenant: &str, query: &str) -> Answer {
        self.send(post(&format!("/v1/decisions{query}"), "").by("GET").with(TENANT, tenant)).await
    }

    async fn decisions(&self) -> Vec<Value> {
        self.list("acme", "").await.json()["items"].as_array().unwrap().clone()
    }

    fn records_path(&self) -> PathBuf {
        self.path.with_added_extension("idempotency")
    }

    async fn state(&self) -> Option<State> {
        let operator =
            Engine::new(SqliteStore::open(self.records_path()).await.unwrap()).operator();
        operator.record("acme", "k").await.unwrap().map(|record| record.state())
    }

    /// Sends `refund("k")`, whose handler waits to insert until the connection is dropped.
    async fn hold_a_request(&self) -> (SqliteConnection, JoinHandle<Result<Answer, BoxError>>) {
        let lock = write_lock(&self.path).await;
        let first = tokio::spawn(self.server.client().try_send(record(&refund("k"))));
        eventually("the claim", async || self.state().await).await;
        (lock, first)
    }
}

async fn write_lock(path: &Path) -> SqliteConnection {
    let options = SqliteConnectOptions::new().filename(path).busy_timeout(PATIENCE);
    let mut connection = options.connect().await.unwrap();
    sqlx::raw_sql("BEGIN IMMEDIATE").execute(&mut connection).await.unwrap();
    connection
}

fn refund(key: &str) -> Value {
    json!({
        "context": {"decision_type": "refund", "fields": {"amount": 80}},
        "options": {"idempotency_key": key},
    })
}

/// `refund("k")` with one more member, or one changed.
fn refund_with(path: &[&str], value: Value) -> Value {
    let mut body = refund("k");
    *path.iter().fold(&mut body, |parent, name| &mut parent[name]) = value;
    body
}

fn record(body: &Value) -> Request<Body> {
    post("/v1/decisions/record", body.to_string())
}

#[track_caller]
fn assert_replays(retry: &Answer, decision: &Value) {
    assert_eq!(retry.gist(), "200 replay");
    assert_eq!(retry.json(), json!({"is_new": false, "decision": decision}));
}

#[tokio::test]
async fn without_arguments_a_new_key_records_a_decision_and_its_retry_gets_the_same_one() {
    let server = Example::start("decisions", &[]).await;
    let first = server.client().send(record(&refund("k"))).await;
    assert_eq!((first.status, &first.json()["is_new"]), (201, &json!(true)));
    let decision = &first.json()["decision"];
    assert_eq!(
        (&decision["idempotency_key"], &decision["outcome"]),
        (&json!("k"), &json!("approve"))
    );
    assert_replays(&server.client().send(record(&refund("k"))).await, decision);
    stop_cleanly(server).await;
}

#[tokio::test]
async fn a_key_stays_bound_after_a_restart() {
    let api = Api::new().await;
    let decision = api.send(record(&refund("k"))).await.json()["decision"].take();
    stop_cleanly(api.server).await;
    let api = Api::on(api.path).await;
    assert_replays(&api.send(record(&refund("k"))).await, &decision);
    assert_eq!(
        api.send(record(&refund_with(&["context", "evidence"], json!(1)))).await.status,
        409
    );
    assert_eq!(api.decisions().await, [decision]);
}

#[tokio::test]
async fn a_duplicate_waits_for_the_first_and_past_the_wait_gets_503() {
    let api = Api::new().await;
    let (lock, first) = api.hold_a_request().await;
    let late = api.send(record(&refund("k"))).await;
    assert_eq!((late.gist().as_str(), late.header("retry-after")), ("503 IN_FLIGHT", Some("1")));
    let other = api.send(record(&refund_with(&["context", "evidence"], json!(1)))).await;
    assert_eq!(other.gist(), "409 KEY_REUSED");

    let mut waiting = tokio::spawn(api.send(record(&refund("k"))));
    assert!(tokio::time::timeout(millis(300), &mut waiting).await.is_err(), "it did not wait");
    drop(lock);
    let decision = first.await.unwrap().unwrap().json()["decision"].take();
    assert_replays(&waiting.await.unwrap(), &decision);
    assert_eq!(api.decisions().await, [decision]);
}

#[tokio::test]
async fn other_content_is_a_conflict_that_says_what_counts() {
    let api = Api::new().await;
    let decision = api.send(record(&refund("k"))).await.json()["decision"].take();
    for (path, value) in [
        (&["context", "decision_type"][..], json!("loan")),
        (&["context", "fields", "amount"], json!(81)),
        (&["context", "evidence"], json!(["receipt"])),
        (&["context", "source_artifact"], json!("scan.pdf")),
        (&["context", "metadata", "channel"], json!("web")),
    ] {
        let conflict = api.send(record(&refund_with(path, value))).await;
        assert_eq!(conflict.status, 409, "{path:?}");
        let error = &conflict.json()["error"];
        assert_eq!(error["code"], "IDEMPOTENCY_KEY_REUSED");
        let details = &error["details"];
        assert_eq!(details["existing_decision_id"], decision["id"]);
        assert_eq!(details.get("existing_resource_id"), None);
        humantime::parse_rfc3339(details["existing_recorded_at"].as_str().unwrap()).unwrap();
        let fingerprint = |whose| details[format!("{whose}_request_fingerprint")].as_str().unwrap();
        assert_ne!(fingerprint("submitted"), fingerprint("recorded"));
        let covers = json!([
            "/context/decision_type",
            "/context/fields",
            "/context/evidence",
            "/context/source_artifact",
            "/context/metadata"
        ]);
        let excludes =
            json!(["/context/metadata/correlation_id", "/context/metadata/agent_licence_*"]);
        let ignores =
            json!(["/action", "/options/chain", "/evidence_manifest", "/evidence_manifest_digest"]);
        assert_eq!(details["fingerprint_covers"], covers);
        assert_eq!(details["fingerprint_excludes"], excludes);
        assert_eq!(details["fingerprint_ignores"], ignores);
        let remedies: Vec<_> = details["remedy"].as_object().unwrap().keys().collect();
        assert_eq!(remedies, ["to_record_this_request", "to_replay_the_recorded_decision"]);
    }
    assert_eq!(api.decisions().await, [decision]);
}

#[tokio::test]
async fn what_is_excluded_or_ignored_makes_no_difference() {
    let api = Api::new().await;
    let decision = api.send(record(&refund("k"))).await.json()["decision"].take();
    for path in [
        &["context", "metadata", "correlation_id"][..],
        &["context", "metadata", "agent_licence_tier"],
        &["action"],
        &["options", "chain"],
        &["evidence_manifest"],
        &["evidence_manifest_digest"],
    ] {
        assert_replays(&api.send(record(&refund_with(path, json!("other")))).await, &decision);
    }
    // A client may send back the context that the server has written its members into.
    let echoed = refund_with(&["context", "metadata"], decision["context"]["metadata"].clone());
    assert_replays(&api.send(record(&echoed)).await, &decision);
}

#[tokio::test]
async fn without_a_key_every_request_is_recorded_and_the_list_is_newest_first() {
    let api = Api::new().await;
    let unkeyed = refund_with(&["options"], json!({}));
    let mut recorded = Vec::new();
    for body in [&unkeyed, &refund("k"), &unkeyed] {
        let answer = api.send(record(body)).await;
        assert_eq!(answer.gist(), "201 ran");
        recorded.insert(0, answer.json()["decision"].take());
    }
    assert_ne!(recorded[0]["id"], recorded[2]["id"]);
    assert_eq!(api.decisions().await, recorded);
    assert_eq!(api.list("acme", "?limit=2").await.json(), json!({"items": recorded[..2]}));
    for bad in ["?limit=0", "?limit=-1", "?limit=many", "?limit=1001"] {
        assert_eq!(api.list("acme", bad).await.status, 400, "{bad}");
    }
}

#[tokio::test]
async fn tenants_share_neither_keys_nor_decisions() {
    let api = Api::new().await;
    for tenant in ["acme", "o'neil", "münchen"] {
        let answer = api.send(record(&refund("k")).with(TENANT, tenant)).await;
        assert_eq!(answer.gist(), "201 ran");
        assert_eq!(api.list(tenant, "").await.json()["items"], json!([answer.json()["decision"]]));
    }
    let anonymous = |body: Value| api.send(record(&body).without(TENANT));
    assert_eq!(anonymous(refund("k")).await.gist(), "400 SCOPE_INVALID");
    assert_eq!(anonymous(refund_with(&["options"], Value::Null)).await.status, 400);
    assert_eq!(api.list("", "").await.status, 400);
}

#[tokio::test]
async fn bad_input_records_nothing_and_leaves_the_key_free() {
    let api = Api::new().await;
    let cut_off = r#"{"options": {"idempotency_key": "k"}, "context": {"#;
    for (request, gist) in [
        (record(&json!({"options": {"idempotency_key": "k"}})), "422 ran"),
        (record(&refund_with(&["context", "fields"], json!(80))), "422 ran"),
        (record(&refund_with(&["context", "decision_type"], json!(" "))), "422 ran"),
        (record(&refund("k")).carrying(cut_off), "400 ran"),
        (record(&refund("k")).with("content-type", "text/plain"), "415 ran"),
        (record(&refund(" ")), "400 KEY_INVALID"),
        (record(&refund(&"k".repeat(256))), "400 KEY_INVALID"),
        (record(&refund_with(&["options", "idempotency_key"], json!(1.5))), "400 KEY_INVALID"),
    ] {
        let answer = api.send(request).await;
        assert_eq!(answer.gist(), gist);
        assert!(!answer.message().is_empty());
    }
    assert!(api.decisions().await.is_empty());
    assert_eq!(api.send(record(&refund("k"))).await.gist(), "201 ran");
}

#[tokio::test]
async fn long_numbers_are_recorded_and_replayed_digit_for_digit() {
    let api = Api::new().await;
    let number = "0.12345678901234567890123";
    let body = refund("k").to_string().replace("80", number);
    for status in [201, 200] {
        let answer = api.send(record(&Value::Null).carrying(body.clone())).await;
        assert_eq!(answer.status, status);
        assert!(str::from_utf8(&answer.body).unwrap().contains(number));
    }
}

#[tokio::test]
async fn evaluating_applies_the_rule_each_time_and_records_nothing() {
    let api = Api::new().await;
    for (amount, evidence, outcome) in [
        (json!(10_000), Value::Null, "approve"),
        (json!(10_001), Value::Null, "deny"),
        (json!(10_001), json!(["invoice"]), "review"),
        (json!(-1), Value::Null, "deny"),
        (json!("80"), Value::Null, "review"),
    ] {
        let mut body = refund_with(&["context", "fields", "amount"], amount);
        body["context"]["evidence"] = evidence;
        let answer = api.send(record(&body).at("/v1/decisions/evaluate")).await;
        assert_eq!(
            (answer.gist().as_str(), &answer.json()["outcome"]),
            ("200 ran", &json!(outcome))
        );
    }
    assert!(api.decisions().await.is_empty());
    assert_eq!(api.state().await, None);
}

/// Retries as this API's clients do.
async fn retry_past_server_errors(api: &Api) -> Answer {
    let retry = async || Some(api.send(record(&refund("k"))).await).filter(|a| a.status < 500);
    eventually("an answer", retry).await
}

#[tokio::test]
async fn a_kill_between_the_insert_and_the_settlement_ends_in_that_one_decision() {
    let api = Api::new().await;
    let (decisions_lock, first) = api.hold_a_request().await;
    let records_lock = write_lock(&api.records_path()).await;
    drop(decisions_lock);
    let decision = eventually("the insert", async || api.decisions().await.pop()).await;
    api.server.kill().await;
    assert!(first.await.unwrap().is_err());
    drop(records_lock);

    let api = Api::on(api.path).await;
    assert_replays(&retry_past_server_errors(&api).await, &decision);
    let conflict = api.send(record(&refund_with(&["context", "evidence"], json!(1)))).await;
    assert_eq!(conflict.json()["error"]["details"]["existing_decision_id"], decision["id"]);
    assert_eq!(api.decisions().await, [decision]);
}

#[tokio::test]
async fn a_kill_before_the_insert_ends_in_one_new_decision() {
    let api = Api::new().await;
    let (lock, first) = api.hold_a_request().await;
    api.server.kill().await;
    assert!(first.await.unwrap().is_err());
    drop(lock);

    let api = Api::on(api.path).await;
    let retry = retry_past_server_errors(&api).await;
    assert_eq!(retry.gist(), "201 ran");
    assert_eq!(api.decisions().await, [retry.json()["decision"].take()]);
}
