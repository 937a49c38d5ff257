//! What a response says about sending its request again.

use std::time::{Duration, SystemTime};

use http::{
    HeaderMap, StatusCode,
    header::{AsHeaderName, DATE, RETRY_AFTER},
};

use crate::{
    headers::{IDEMPOTENCY_ERROR, IDEMPOTENT_REPLAYED},
    rejection::Code,
};

/// The codes that always pass. The others do so only if they come with `Retry-After`.
const PASSING: [Code; 3] = [Code::LimitReached, Code::StoreUnavailable, Code::Overloaded];

/// The least time to wait before a retry; `None` if the response is final.
pub(super) fn least_wait(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    should_retry(status, headers).then(|| retry_after(headers).unwrap_or_default())
}

pub(super) fn is_replay(headers: &HeaderMap) -> bool {
    flag(headers, IDEMPOTENT_REPLAYED) == Some(true)
}

fn should_retry(status: StatusCode, headers: &HeaderMap) -> bool {
    // Codes come before statuses, which differ by dialect and which a server can change.
    let code = text(headers, IDEMPOTENCY_ERROR);
    let is = |known: Code| code.is_some_and(|code| code.eq_ignore_ascii_case(known.as_str()));
    if is_replay(headers) || is(Code::KeyReused) {
        return false;
    }
    if is(Code::InFlight) {
        return true;
    }
    let is_invited = code.is_some() && headers.contains_key(RETRY_AFTER);
    if code.is_some() && !PASSING.into_iter().any(is) && !is_invited {
        return false;
    }
    let may_pass =
        is_invited || status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error();
    match flag(headers, "stripe-should-retry") {
        // Stripe's own answer to a key in flight is a 409.
        Some(true) => may_pass || status == StatusCode::CONFLICT,
        Some(false) => false,
        None => may_pass,
    }
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    // As a float, so that more digits than fit are a very long wait and not an unreadable one.
    if let Ok(seconds @ 0.0..) = text(headers, RETRY_AFTER)?.parse::<f64>() {
        return Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
    }
    let date = |name| httpdate::parse_http_date(text(headers, name)?).ok();
    // The server's clock may differ from ours.
    let now = date(DATE).unwrap_or_else(SystemTime::now);
    date(RETRY_AFTER)?.duration_since(now).ok()
}

fn flag(headers: &HeaderMap, name: impl AsHeaderName) -> Option<bool> {
    text(headers, name)?.to_ascii_lowercase().parse().ok()
}

fn text(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok().map(str::trim)
}
