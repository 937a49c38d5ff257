//! The body of `POST /resolve` and `POST /resolve-all`.

use std::collections::BTreeMap;

use base64::{Engine as _, prelude::BASE64_STANDARD};
use http::{HeaderName, HeaderValue, Response, StatusCode, header::CONTENT_TYPE};
use serde::{Deserialize, Deserializer, de::IgnoredAny};
use serde_json::value::RawValue;

use super::Failure;
use crate::{Reply, Resolution, store::Version};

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

pub(super) fn parse_version(text: &str) -> Result<Version, Failure> {
    text.trim()
        .parse()
        .map_err(|_| Failure::invalid("version must be the one that the record shows"))
}

pub(super) fn parse(json: &[u8]) -> Result<(Target, Resolution), Failure> {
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

fn http_reply(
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
