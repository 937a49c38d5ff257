//! The times in a record, as people read them.

use std::time::{Duration, SystemTime};

/// The last second of the year 9999, past which RFC 3339 has no spelling.
const LAST_DATE: Duration = Duration::from_secs(253_402_300_799);

/// The time that is `millis` after the Unix epoch.
pub(super) fn time_of(millis: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(millis).min(LAST_DATE)
}

/// A time as answers and operator routes write it.
pub(crate) fn rfc3339(time: SystemTime) -> String {
    let time = time.clamp(SystemTime::UNIX_EPOCH, SystemTime::UNIX_EPOCH + LAST_DATE);
    humantime::format_rfc3339_millis(time).to_string()
}
