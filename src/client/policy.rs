//! Whether there is another attempt, and when.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use http::{
    HeaderMap, Request, Response, StatusCode,
    header::{AsHeaderName, DATE, RETRY_AFTER},
};
use tokio::time::{Instant, Sleep, sleep};
use tower::retry::{self, budget::Budget};

use super::{Error, layer::Config, service::Operation};
use crate::{
    headers::{IDEMPOTENCY_ERROR, IDEMPOTENCY_STATE, IDEMPOTENT_REPLAYED},
    rejection::Code,
};

/// The codes that always pass. The others do so only if they come with `Retry-After`.
const PASSING: [Code; 3] = [Code::LimitReached, Code::StoreUnavailable, Code::Overloaded];

/// The policy of one call.
#[derive(Clone)]
pub(super) struct Policy {
    config: Arc<Config>,
    operation: Arc<Operation>,
    /// For the next retry, before jitter.
    backoff: Duration,
    began_at: Instant,
    /// How many attempts had been made when the operation was last heard to be under way.
    followed_to: u32,
}

impl Policy {
    pub(super) fn new(config: Arc<Config>, operation: Arc<Operation>) -> Self {
        config.budget.deposit();
        Self {
            backoff: config.first_backoff,
            began_at: Instant::now(),
            followed_to: 0,
            config,
            operation,
        }
    }

    /// How long to wait before the next attempt; `None` if the last one is final. `response` is its
    /// head, if it got one.
    pub(super) fn wait(&mut self, response: Option<(StatusCode, &HeaderMap)>) -> Option<Duration> {
        let least_wait = response.and_then(|(_, headers)| retry_after(headers)).unwrap_or_default();
        if least_wait > self.config.max_retry_after {
            return None;
        }
        // On top of `Retry-After` too, or all who were braked together would come back together.
        let jitter = self.backoff.mul_f64(fastrand::f64() / 2.0);
        let wait = least_wait.max(self.backoff) + jitter;
        let attempts = self.operation.attempts();
        let goes_on = match (self.config.follows_for, response) {
            (Some(limit), Some((status, headers))) if can_be_followed(status, headers) => {
                self.followed_to = attempts;
                self.began_at.elapsed() + wait <= limit
            }
            // The budget comes last, so that only a retry that is made is paid for.
            _ => {
                response.is_none_or(|(status, headers)| should_retry(status, headers))
                    && attempts - self.followed_to < self.config.max_attempts
                    && self.config.budget.withdraw()
            }
        };
        if !goes_on {
            return None;
        }
        self.backoff = (self.backoff * 2).min(self.config.max_backoff);
        tracing::debug!(attempts, ?wait, "retrying a request");
        Some(wait)
    }
}

impl<B: Clone, ResB> retry::Policy<Request<B>, Response<ResB>, Error> for Policy {
    type Future = Sleep;

    fn retry(
        &mut self,
        _: &mut Request<B>,
        result: &mut Result<Response<ResB>, Error>,
    ) -> Option<Sleep> {
        let head = result.as_ref().ok().map(|response| (response.status(), response.headers()));
        self.wait(head).map(sleep)
    }

    fn clone_request(&mut self, request: &Request<B>) -> Option<Request<B>> {
        Some(request.clone())
    }
}

pub(super) fn is_unfinished(headers: &HeaderMap) -> bool {
    !is_replay(headers) && (headers.contains_key(IDEMPOTENCY_STATE) || is_told_to_wait(headers))
}

/// An interim response with another status than 202 may ask the caller to act, and so is returned.
fn can_be_followed(status: StatusCode, headers: &HeaderMap) -> bool {
    is_unfinished(headers) && (status == StatusCode::ACCEPTED || is_told_to_wait(headers))
}

fn is_told_to_wait(headers: &HeaderMap) -> bool {
    has_code(headers, Code::InFlight) || has_code(headers, Code::Waiting)
}

fn has_code(headers: &HeaderMap, code: Code) -> bool {
    text(headers, IDEMPOTENCY_ERROR).is_some_and(|text| text.eq_ignore_ascii_case(code.as_str()))
}

pub(super) fn is_replay(headers: &HeaderMap) -> bool {
    flag(headers, IDEMPOTENT_REPLAYED) == Some(true)
}

fn should_retry(status: StatusCode, headers: &HeaderMap) -> bool {
    // Codes come before statuses, which differ by dialect and which a server can change.
    let code = text(headers, IDEMPOTENCY_ERROR);
    let is = |known: Code| has_code(headers, known);
    if is_replay(headers) || is(Code::KeyReused) || is(Code::Cancelled) {
        return false;
    }
    if is_told_to_wait(headers) {
        return true;
    }
    let is_invited = code.is_some() && headers.contains_key(RETRY_AFTER);
    if code.is_some() && !PASSING.into_iter().any(is) && !is_invited {
        return false;
    }
    // Other servers answer so while a key is in flight.
    let is_busy =
        matches!(status, StatusCode::CONFLICT | StatusCode::LOCKED | StatusCode::TOO_EARLY)
            && headers.contains_key(RETRY_AFTER);
    let may_pass = is_invited
        || is_busy
        || status == StatusCode::TOO_MANY_REQUESTS
        || status.is_server_error();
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
