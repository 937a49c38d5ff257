//! A key's state and its responses, as JSON.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response};
use serde_json::{Map, Value, json};

use crate::{
    engine::{Protocol, Record, rfc3339, unreadable},
    layer::{
        config::Config,
        response::{
            rewritten,
            stored::{Stored, decode},
        },
    },
    operator::State,
    rejection::Rejection,
};

pub(super) fn not_recorded(key: &str) -> Value {
    let message = "There is no record of this key now. That does not mean that its request did not \
                   run or never will: it may be on its way or running, or its record may have \
                   expired. To get an outcome, send the request again with the same key.";
    json!({"key": key, "state": "not_recorded", "message": message})
}

pub(super) fn record(config: &Config, key: &str, record: &Record) -> Result<Value, Rejection> {
    // A void key has had no request.
    let has_endpoint = !record.method().is_empty();
    let rewrite = |response| match &config.replay_hook {
        Some(hook) => rewritten(response, &**hook),
        None => response,
    };
    let mut described = json!({
        "key": key,
        "state": if record.is_undoing() { json!("undoing") } else { json!(record.state()) },
        "message": advice(record),
        "method": has_endpoint.then(|| record.method()),
        "path": has_endpoint.then(|| record.path()),
        "recorded_at": rfc3339(record.recorded_at()),
        "expires_at": record.expires_at().map(rfc3339),
        "resource_id": record.resource_id(),
        "response": record.reply().map(|stored| reply(record, stored, rewrite)).transpose()?,
    });
    if described["state"] == "waiting"
        && let Some(interim) = record.data.journal.as_ref().and_then(|it| it.interim.as_ref())
    {
        described["interim_response"] = reply(record, interim, |response| response)?;
    }
    Ok(described)
}

/// The response as a retry would get it.
fn reply(
    record: &Record,
    reply: &Bytes,
    rewrite: impl FnOnce(Response<Bytes>) -> Response<Bytes>,
) -> Result<Value, Rejection> {
    let mut response = match decode(reply).map_err(|cause| unreadable(record.id(), cause))? {
        Stored::Whole(response) => response,
        Stored::WithoutBody { status, .. } => return Ok(json!({"status": status.as_u16()})),
    };
    let trailers = response.body_mut().trailers.take();
    let response = rewrite(response.map(|body| body.data));
    let mut described =
        json!({"status": response.status().as_u16(), "headers": headers(response.headers())});
    match str::from_utf8(response.body()) {
        Ok(text) if record.protocol() == Protocol::Http => described["body"] = text.into(),
        _ => described["body_base64"] = BASE64_STANDARD.encode(response.body()).into(),
    }
    if let Some(trailers) = trailers {
        described["trailers"] = headers(&trailers);
    }
    Ok(described)
}

fn advice(record: &Record) -> &'static str {
    match record.state() {
        _ if record.is_undoing() => {
            "An undo has been asked for, and may yet be too late. Ask again later."
        }
        State::InFlight => "The request is running. Ask again later.",
        State::Committed => "The request has run, and will not run again.",
        State::Unconfirmed => "The request may have had its effect. A new key could repeat it.",
        State::Failed => {
            "The request had no effect so far. It runs if it is sent again with this key."
        }
        State::Waiting => "The request has begun, and is waiting. Ask again later.",
        State::Cancelled => "Nothing of the request stands, and it will never run.",
        State::Interrupted => {
            "The request is partly done. Send it again with this key to finish it."
        }
    }
}

/// The values of one name are joined, as HTTP allows.
fn headers(headers: &HeaderMap) -> Value {
    let text = |value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
    let joined = |name| headers.get_all(name).iter().map(text).collect::<Vec<_>>().join(", ");
    headers.keys().map(|name| (name.to_string(), joined(name).into())).collect::<Map<_, _>>().into()
}
