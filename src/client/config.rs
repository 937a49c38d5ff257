//! The settings that a layer shares with its services.

use std::{sync::Arc, time::Duration};

use http::HeaderName;
use tower::retry::budget::TpsBudget;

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
}
