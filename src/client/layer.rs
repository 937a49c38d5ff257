//! The layer and its settings.

use std::{sync::Arc, time::Duration};

use http::HeaderName;
use tower::retry::budget::TpsBudget;
use tower_layer::Layer;

use super::Retry;
use crate::{
    headers::IDEMPOTENCY_KEY,
    validate::{header_name, nonzero},
};

/// How long the budget remembers a request or a retry.
const BUDGET_WINDOW: Duration = Duration::from_secs(10);

/// Keeps the budget's arithmetic exact.
const MAX_BUDGET_TERM: u32 = 1_000_000;

/// Sends each request with one key and one body, until it has a final answer.
///
/// The [module](super) says what is retried. Each setter panics at once on a value that makes no
/// sense.
///
/// ```
/// use std::time::Duration;
/// use tower_idempotency::client::RetryLayer;
///
/// let layer = RetryLayer::new().require_key().attempt_timeout(Duration::from_secs(10));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct RetryLayer(pub(super) Arc<Config>);

/// The settings that a layer shares with its services.
#[derive(Clone, Debug)]
pub(super) struct Config {
    pub(super) key_header: HeaderName,
    pub(super) requires_key: bool,
    pub(super) max_attempts: u32,
    pub(super) attempt_timeout: Option<Duration>,
    pub(super) first_backoff: Duration,
    pub(super) max_backoff: Duration,
    pub(super) max_retry_after: Duration,
    pub(super) budget: Arc<TpsBudget>,
    pub(super) follows_for: Option<Duration>,
}

impl RetryLayer {
    /// A layer with the default settings, and a budget of its own.
    pub fn new() -> Self {
        Self(Arc::new(Config {
            key_header: IDEMPOTENCY_KEY,
            requires_key: false,
            max_attempts: 5,
            attempt_timeout: None,
            first_backoff: Duration::from_millis(200),
            max_backoff: Duration::from_secs(10),
            max_retry_after: Duration::from_secs(60),
            budget: budget(10, 5),
            follows_for: None,
        }))
    }

    /// The header that carries the key, instead of `Idempotency-Key`.
    #[track_caller]
    pub fn key_header(self, name: impl AsRef<str>) -> Self {
        let name = header_name(name.as_ref());
        self.configure(|config| config.key_header = name)
    }

    /// Refuses a request without a key, unless its method is safe, such as GET. By default it gets a
    /// random UUID, which protects this call's retries but does not outlive the process.
    pub fn require_key(self) -> Self {
        self.configure(|config| config.requires_key = true)
    }

    /// How often a request is sent at most, the first time included. The default is 5.
    #[track_caller]
    pub fn max_attempts(self, attempts: u32) -> Self {
        assert!(attempts > 0, "the maximum of attempts must not be zero");
        self.configure(|config| config.max_attempts = attempts)
    }

    /// How long the inner service may take over one attempt. By default there is no limit.
    #[track_caller]
    pub fn attempt_timeout(self, timeout: Duration) -> Self {
        let timeout = nonzero(timeout, "attempt timeout");
        self.configure(|config| config.attempt_timeout = Some(timeout))
    }

    /// The wait before the `first` retry, which doubles until it is `max`. Up to half as much again
    /// is added at random. The defaults are 200 ms and 10 s.
    #[track_caller]
    pub fn backoff(self, first: Duration, max: Duration) -> Self {
        assert!(first <= max, "the first backoff must not be longer than the longest");
        let (first, max) = (nonzero(first, "backoff"), nonzero(max, "backoff"));
        self.configure(|config| (config.first_backoff, config.max_backoff) = (first, max))
    }

    /// The longest `Retry-After` that is waited for. A response that asks for more is returned at
    /// once. The default is 60 s.
    #[track_caller]
    pub fn max_retry_after(self, wait: Duration) -> Self {
        let wait = nonzero(wait, "longest Retry-After");
        self.configure(|config| config.max_retry_after = wait)
    }

    /// Follows an operation that is under way to its end, for at most `limit`. By default its 202 is returned.
    ///
    /// The request is sent again while it gets an [unfinished](super::Receipt::is_unfinished) 202, `WAITING`
    /// or `IN_FLIGHT`. These count against neither `max_attempts` nor the budget.
    #[track_caller]
    pub fn follow(self, limit: Duration) -> Self {
        let limit = nonzero(limit, "time to follow an operation");
        self.configure(|config| config.follows_for = Some(limit))
    }

    /// Keeps retries from multiplying the load on a failing server. Over any 10 s it allows
    /// `retries_per_second` on average, and one more for every `requests_per_retry` requests. The
    /// defaults are 10 and 5.
    ///
    /// This makes a new budget, which the layer's later clones and all their services share. Both
    /// numbers are at most 1,000,000.
    #[track_caller]
    pub fn budget(self, retries_per_second: u32, requests_per_retry: u32) -> Self {
        assert!(requests_per_retry > 0, "the budget's requests per retry must not be zero");
        assert!(
            retries_per_second.max(requests_per_retry) <= MAX_BUDGET_TERM,
            "the budget's numbers must be at most {MAX_BUDGET_TERM}"
        );
        self.configure(|config| config.budget = budget(retries_per_second, requests_per_retry))
    }

    fn configure(mut self, change: impl FnOnce(&mut Config)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }
}

fn budget(retries_per_second: u32, requests_per_retry: u32) -> Arc<TpsBudget> {
    // tower inverts the share and rounds down. The half keeps it from landing one short.
    let share = 1.0 / (requests_per_retry as f32 + 0.5);
    Arc::new(TpsBudget::new(BUDGET_WINDOW, retries_per_second, share))
}

impl Default for RetryLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl<S> Layer<S> for RetryLayer {
    type Service = Retry<S>;

    fn layer(&self, inner: S) -> Retry<S> {
        Retry { inner, config: self.0.clone() }
    }
}
