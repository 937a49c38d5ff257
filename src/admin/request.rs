//! What the routes read from a request: who sends it, its parameters, and a resolution.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use axum::extract::{FromRequestParts, Query};
use base64::{Engine as _, prelude::BASE64_STANDARD};
use http::{HeaderName, HeaderValue, Response, StatusCode, header::CONTENT_TYPE, request::Parts};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::value::RawValue;

use super::{Actor, Failure};
use crate::{
    Reply, Resolution,
    operator::{Filter, Operator},
    store::Version,
};

/// The most records on one page.
const MAX_LIMIT: usize = 1000;

/// A call on many records answers after about this long, well before a proxy would give up on it.
const BULK_TIME: Duration = Duration::from_secs(5);

/// The operator API, with the request's actor and reason for the audit trail, and its cursor.
pub(super) struct Acting(pub(super) Operator);

impl FromRequestParts<Operator> for Acting {
    type Rejection = Failure;

    async fn from_request_parts(head: &mut Parts, operator: &Operator) -> Result<Self, Failure> {
        #[derive(Deserialize)]
        struct Common {
            reason: Option<String>,
            cursor: Option<String>,
        }
        let Query(Common { reason, cursor }) = Query::try_from_uri(&head.uri)?;
        let mut operator = operator.for_at_most(BULK_TIME);
        if let Some(actor) = head.extensions.get::<Actor>() {
            operator = operator.acting_as(&actor.name);
        }
        if let Some(cursor) = cursor.filter(|cursor| !cursor.is_empty()) {
            operator = operator.continuing(cursor);
        }
        Ok(Self(reason.map(|reason| operator.because(reason)).unwrap_or(operator)))
    }
}

/// The query's parameters, refused in the routes' own form of error.
pub(super) struct Params<T>(pub(super) T);

impl<T: DeserializeOwned> FromRequestParts<Operator> for Params<T> {
    type Rejection = Failure;

    async fn from_request_parts(head: &mut Parts, _: &Operator) -> Result<Self, Failure> {
        Ok(Self(Query::try_from_uri(&head.uri)?.0))
    }
}

/// Without a scope, a key is that of a single-tenant application.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct KeyParams {
    #[serde(default)]
    pub(super) scope: String,
    pub(super) key: String,
    pub(super) version: Option<String>,
    /// `Acting` reads it.
    #[serde(default, rename = "reason")]
    _reason: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ScopeParams {
    pub(super) scope: String,
    #[serde(default, rename = "cursor")]
    _cursor: String,
    #[serde(default, rename = "reason")]
    _reason: String,
}

/// One key, or without one the whole scope.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RedactParams {
    #[serde(default)]
    pub(super) scope: String,
    pub(super) key: Option<String>,
    #[serde(default, rename = "cursor")]
    _cursor: String,
    #[serde(default, rename = "reason")]
    _reason: String,
}

/// In a listing, a filter that is empty is not set, as a form or a shell variable would send it.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct FilterParams {
    scope: Option<String>,
    state: Option<String>,
    path: Option<String>,
    doubt: Option<String>,
    recorded_from: Option<String>,
    updated_until: Option<String>,
    limit: Option<String>,
    cursor: Option<String>,
    #[serde(rename = "reason")]
    _reason: String,
}

impl FilterParams {
    pub(super) fn filter(self) -> Result<Filter, Failure> {
        let given = |value: Option<String>| value.filter(|value| !value.is_empty());
        let mut filter = Filter::new();
        if let Some(scope) = given(self.scope) {
            filter = filter.scope(scope);
        }
        if let Some(state) = given(self.state) {
            filter = match state.trim().eq_ignore_ascii_case("abandoned") {
                true => filter.abandoned(),
                false => filter.state(parse_name("state", &state)?),
            };
        }
        if let Some(path) = given(self.path) {
            filter = filter.path(path);
        }
        if let Some(doubt) = given(self.doubt) {
            filter = filter.doubt(parse_name("doubt", &doubt)?);
        }
        if let Some(time) = given(self.recorded_from) {
            filter = filter.recorded_from(parse_time("recorded_from", &time)?);
        }
        if let Some(time) = given(self.updated_until) {
            filter = filter.updated_until(parse_time("updated_until", &time)?);
        }
        if let Some(limit) = given(self.limit) {
            filter = filter.limit(parse_limit(&limit)?);
        }
        Ok(given(self.cursor).into_iter().fold(filter, Filter::cursor))
    }

    /// The filter of a change that cannot be taken back.
    pub(super) fn filter_of_seen(self) -> Result<Filter, Failure> {
        if self.updated_until.is_none() {
            return Err(Failure::invalid(
                "updated_until is required, so that attempts which end later are not settled unseen",
            ));
        }
        self.strict_filter()
    }

    /// The filter of a change, which an unset shell variable must not widen.
    pub(super) fn strict_filter(self) -> Result<Filter, Failure> {
        if self.limit.is_some() {
            return Err(Failure::invalid(
                "limit belongs to a listing; this changes every record that matches",
            ));
        }
        for (name, value) in [
            ("scope", &self.scope),
            ("state", &self.state),
            ("path", &self.path),
            ("doubt", &self.doubt),
            ("recorded_from", &self.recorded_from),
            ("updated_until", &self.updated_until),
            ("cursor", &self.cursor),
        ] {
            if value.as_deref() == Some("") {
                return Err(Failure::invalid(format!("{name} is empty")));
            }
        }
        self.filter()
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct LimitParams {
    limit: String,
}

impl LimitParams {
    pub(super) fn limit(&self) -> Result<usize, Failure> {
        if self.limit.is_empty() { Ok(MAX_LIMIT) } else { parse_limit(&self.limit) }
    }
}

fn parse_limit(text: &str) -> Result<usize, Failure> {
    let limit = text.trim().parse().ok().filter(|limit| (1..=MAX_LIMIT).contains(limit));
    limit.ok_or_else(|| Failure::invalid(format!("limit must be a number from 1 to {MAX_LIMIT}")))
}

fn parse_name<T: DeserializeOwned>(parameter: &str, text: &str) -> Result<T, Failure> {
    serde_json::from_value(text.trim().to_ascii_lowercase().into())
        .map_err(|error| Failure::invalid(format!("{parameter}: {error}")))
}

fn parse_time(parameter: &str, text: &str) -> Result<SystemTime, Failure> {
    humantime::parse_rfc3339_weak(&text.trim().to_ascii_uppercase()).map_err(|_| {
        Failure::invalid(format!("{parameter} must be a time in UTC, such as 2030-01-31T12:00:00Z"))
    })
}

/// The body of `POST /resolve` and `POST /resolve-all`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Body {
    version: Option<String>,
    step: Option<String>,
    effect: Finding,
    resource_id: Option<String>,
    status: Option<u16>,
    headers: Option<BTreeMap<String, String>>,
    body: Option<String>,
    /// In base64.
    grpc_message: Option<String>,
    #[serde(default, deserialize_with = "null_is_a_value")]
    value: Option<Box<RawValue>>,
}

/// What within one record a resolution is about.
pub(super) struct Target {
    pub(super) version: Option<String>,
    pub(super) step: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Finding {
    Applied,
    NotApplied,
}

fn null_is_a_value<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Box<RawValue>>, D::Error> {
    Deserialize::deserialize(value).map(Some)
}

pub(super) fn parse_version(text: Option<String>) -> Result<Version, Failure> {
    let version = text.unwrap_or_default().trim().parse();
    version.map_err(|_| Failure::invalid("version must be the one that the record shows"))
}

pub(super) fn parse_resolution(json: &[u8]) -> Result<(Target, Resolution), Failure> {
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
    let body: Body = serde_json::from_slice(json)
        .map_err(|error| Failure::invalid(format!("the resolution is malformed: {error}")))?;
    let target = Target { version: body.version, step: body.step };
    let has_http_parts = body.headers.is_some() || body.body.is_some();
    let reply = match (body.effect, body.status, body.grpc_message, body.value) {
        (Finding::NotApplied, None, None, None)
            if !has_http_parts && body.resource_id.is_none() =>
        {
            return Ok((target, Resolution::NotApplied));
        }
        (Finding::NotApplied, ..) => {
            return Err(Failure::invalid("not_applied takes only a version, and no response"));
        }
        (_, Some(status), None, None) => http_reply(status, body.headers, body.body)?,
        (_, None, Some(message), None) if !has_http_parts => {
            let invalid = |error| Failure::invalid(format!("grpc_message is not base64: {error}"));
            Reply::grpc(BASE64_STANDARD.decode(message).map_err(invalid)?)
        }
        (_, None, None, Some(value)) if !has_http_parts => {
            Reply::value(&value).map_err(Failure::invalid)?
        }
        _ => {
            let cause =
                "applied needs one of status (with body and headers), grpc_message or value";
            return Err(Failure::invalid(cause));
        }
    };
    let reply = body.resource_id.into_iter().fold(reply, Reply::resource_id);
    Ok((target, Resolution::Applied(reply)))
}

pub(crate) fn http_reply(
    status: u16,
    headers: Option<BTreeMap<String, String>>,
    body: Option<String>,
) -> Result<Reply, Failure> {
    let mut response = Response::new(body.unwrap_or_default());
    *response.status_mut() = StatusCode::from_u16(status)
        .ok()
        .filter(|_| (200..600).contains(&status))
        .ok_or_else(|| Failure::invalid("status must be from 200 to 599"))?;
    for (name, value) in headers.unwrap_or_default() {
        let header = HeaderName::try_from(&name).ok().zip(HeaderValue::try_from(value).ok());
        header
            .and_then(|(name, value)| response.headers_mut().try_append(name, value).ok())
            .ok_or_else(|| Failure::invalid(format!("the header {name:?} is invalid")))?;
    }
    // Most clients parse a JSON body only when it is labelled so.
    if serde_json::from_str::<IgnoredAny>(response.body()).is_ok() {
        let json = HeaderValue::from_static("application/json");
        if let Ok(entry) = response.headers_mut().try_entry(CONTENT_TYPE) {
            let _ = entry.or_try_insert(json);
        }
    }
    Ok(Reply::http(response))
}
