//! Checks of settings, which panic where they are set.

use std::time::Duration;

use http::HeaderName;

/// Longer times are cut to this, so that adding one to a clock cannot overflow.
pub(crate) const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

#[track_caller]
pub(crate) fn nonzero(time: Duration, name: &str) -> Duration {
    assert!(!time.is_zero(), "the {name} must not be zero");
    time.min(CENTURY)
}

/// Takes any letter case.
#[track_caller]
pub(crate) fn header_name(name: &str) -> HeaderName {
    match name.parse() {
        Ok(name) => name,
        Err(_) => panic!("{name:?} is not a valid header name"),
    }
}
