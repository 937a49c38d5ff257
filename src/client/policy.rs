//! Whether there is another attempt, and when.

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, Request, Response, StatusCode};
use tokio::time::{Sleep, sleep};
use tower::retry::{self, budget::Budget};

use super::{Error, advice, config::Config, operation::Operation};

/// The policy of one call.
#[derive(Clone)]
pub(super) struct Policy {
    config: Arc<Config>,
    operation: Arc<Operation>,
    /// For the next retry, before jitter.
    backoff: Duration,
}

impl Policy {
    pub(super) fn new(config: Arc<Config>, operation: Arc<Operation>) -> Self {
        config.budget.deposit();
        Self { backoff: config.first_backoff, config, operation }
    }

    /// How long to wait before the next attempt; `None` if the last one is final. `response` is its
    /// head, if it got one.
    pub(super) fn wait(&mut self, response: Option<(StatusCode, &HeaderMap)>) -> Option<Duration> {
        let least_wait = match response {
            Some((status, headers)) => advice::least_wait(status, headers)?,
            None => Duration::ZERO,
        };
        let attempts = self.operation.attempts();
        // The budget comes last, so that only a retry that is made is paid for.
        if attempts >= self.config.max_attempts
            || least_wait > self.config.max_retry_after
            || !self.config.budget.withdraw()
        {
            return None;
        }
        // On top of `Retry-After` too, or all who were braked together would come back together.
        let jitter = self.backoff.mul_f64(fastrand::f64() / 2.0);
        let wait = least_wait.max(self.backoff) + jitter;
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
