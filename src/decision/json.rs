//! The JSON form of evidence and decisions.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Deserializer};
use serde_json::{json, value::RawValue};

use super::{CONTRACT_VERSION, Evidence, decide};
use crate::{
    fingerprint::{Content, ContentError, Fingerprint, Fingerprinter},
    key::{InvalidName, Part},
};

/// [`decide`], from evidence in JSON to a decision in JSON.
///
/// ```
/// let decision = tower_idempotency::decision::decide_json(
///     r#"{
///         "contractVersion": 1,
///         "key": "order-17",
///         "endpoint": "POST /v1/charges",
///         "body": {"amount": 100},
///         "record": {"state": "committed", "endpoint": "POST /v1/charges", "body": {"amount": 1e2}}
///     }"#,
/// )?;
/// assert!(decision.contains(r#""verdict":"replay_stored""#));
/// # Ok::<(), tower_idempotency::decision::ContractError>(())
/// ```
///
/// # Errors
///
/// If the evidence is of an unknown contract version, or is not in the form of its version.
pub fn decide_json(evidence: &str) -> Result<String, ContractError> {
    let (version, evidence) = parse(evidence.trim_start_matches('\u{feff}'))?;
    let decision = decide(&evidence);
    let retry_after_ms = decision.retry_after().map(|time| time.as_millis() as u64);
    Ok(json!({
        "contractVersion": version,
        "verdict": decision.verdict().as_str(),
        "reason": decision.reason().as_str(),
        "retryAfterMs": retry_after_ms,
        "requestHash": evidence.fingerprint,
    })
    .to_string())
}

/// Evidence that [`decide_json`] cannot read. The message names the cause.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct ContractError(#[from] Cause);

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error("the evidence is malformed: {0}")]
    Json(#[from] serde_json::Error),
    #[error("contractVersion is {0}, and only 1 to {CONTRACT_VERSION} are supported")]
    Version(serde_json::Value),
    #[error(transparent)]
    Key(#[from] InvalidName),
    #[error(transparent)]
    Content(#[from] ContentError),
    #[error("{0}")]
    Shape(&'static str),
}

/// Read first and alone, so that another version's members are not reported as mistakes.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Versioned {
    contract_version: serde_json::Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Input<'a> {
    contract_version: u32,
    resumable: Option<bool>,
    key: Option<String>,
    endpoint: Option<String>,
    #[serde(borrow, default, deserialize_with = "null_is_a_body")]
    body: Option<&'a RawValue>,
    request_hash: Option<Fingerprint>,
    record: Option<Record<'a>>,
    failure_limit: Option<FailureLimit>,
    budget: Option<Budget>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Record<'a> {
    state: State,
    endpoint: Option<String>,
    #[serde(borrow, default, deserialize_with = "null_is_a_body")]
    body: Option<&'a RawValue>,
    request_hash: Option<Fingerprint>,
    #[serde(default)]
    settings_changed: bool,
    lease_left_ms: Option<u64>,
    failures: Option<u32>,
    since_failure_ms: Option<u64>,
    retry_after_ms: Option<u64>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum State {
    InFlight,
    Committed,
    Unconfirmed,
    Failed,
    Interrupted,
    Waiting,
    Cancelled,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct FailureLimit {
    failures: u32,
    cool_down_ms: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Budget {
    limit: u32,
    spent: u32,
    refills_in_ms: u64,
}

fn null_is_a_body<'de, D: Deserializer<'de>>(body: D) -> Result<Option<&'de RawValue>, D::Error> {
    Deserialize::deserialize(body).map(Some)
}

fn parse(text: &str) -> Result<(u32, Evidence), Cause> {
    let Versioned { contract_version } = serde_json::from_str(text)?;
    if !(1..=CONTRACT_VERSION).any(|known| contract_version == known) {
        return Err(Cause::Version(contract_version));
    }
    let input: Input<'_> = serde_json::from_str(text)?;
    let version = input.contract_version;
    let state = input.record.as_ref().map(|record| record.state);
    let is_later_state =
        matches!(state, Some(State::Interrupted | State::Waiting | State::Cancelled));
    if version == 1 && (input.resumable.is_some() || is_later_state) {
        return Err(Cause::Shape(
            "resumable and the states interrupted, waiting and cancelled need contractVersion 2",
        ));
    }
    let submitted = fingerprint(input.endpoint.as_deref(), input.body, input.request_hash)?;
    let Some(key) = input.key else {
        return Ok((version, Evidence::without_key()));
    };
    Part::Key.check(&key)?;

    let mut evidence = Evidence::new(submitted).resumable(input.resumable.unwrap_or_default());
    if let Some(record) = input.record {
        evidence = with_record(evidence, &record)?;
    }
    if let Some(FailureLimit { failures, cool_down_ms }) = input.failure_limit {
        evidence = evidence.failure_limit(failures, Duration::from_millis(cool_down_ms));
    }
    if let Some(Budget { limit, spent, refills_in_ms }) = input.budget {
        evidence = evidence.budget(limit, spent, Duration::from_millis(refills_in_ms));
    }
    Ok((version, evidence))
}

fn with_record(evidence: Evidence, record: &Record<'_>) -> Result<Evidence, Cause> {
    // A void key has no content.
    let recorded = || fingerprint(record.endpoint.as_deref(), record.body, record.request_hash);
    let evidence = evidence.settings_changed(record.settings_changed);
    Ok(match record.state {
        State::Committed => evidence.committed(recorded()?),
        State::Cancelled => evidence.cancelled(),
        State::Waiting => {
            let missing = Cause::Shape("a waiting record needs retryAfterMs");
            evidence
                .waiting(recorded()?, Duration::from_millis(record.retry_after_ms.ok_or(missing)?))
        }
        State::Unconfirmed => evidence.unconfirmed(recorded()?),
        State::InFlight => {
            let missing = Cause::Shape("an in_flight record needs leaseLeftMs");
            evidence
                .in_flight(recorded()?, Duration::from_millis(record.lease_left_ms.ok_or(missing)?))
        }
        state @ (State::Failed | State::Interrupted) => {
            let missing =
                Cause::Shape("a failed or interrupted record needs failures and sinceFailureMs");
            let (failures, since) = record.failures.zip(record.since_failure_ms).ok_or(missing)?;
            let add =
                if let State::Failed = state { Evidence::failed } else { Evidence::interrupted };
            add(evidence, recorded()?, failures, Duration::from_millis(since))
        }
    })
}

/// The same fingerprint that the layer takes of that endpoint and JSON body.
fn fingerprint(
    endpoint: Option<&str>,
    body: Option<&RawValue>,
    hash: Option<Fingerprint>,
) -> Result<Fingerprint, Cause> {
    match (endpoint, body, hash) {
        (None, None, Some(hash)) => Ok(hash),
        (Some(endpoint), Some(body), None) => {
            let (method, target) =
                endpoint.trim().split_once(' ').unwrap_or(("POST", endpoint.trim()));
            let (path, query) = target.split_once('?').unwrap_or((target, ""));
            let method = method.to_ascii_uppercase();
            let body = Bytes::copy_from_slice(body.get().as_bytes());
            let content = Content::new(&method, path.trim_start(), &body).query(query).json();
            Ok(Fingerprinter::new().fingerprint(content)?)
        }
        _ => Err(Cause::Shape("give either endpoint with body, or requestHash")),
    }
}
