//! How a command to Redis fails.

use redis::RedisError;

use crate::BoxError;

/// Why one sending of a command failed.
pub(super) enum Failure {
    NotSent(BoxError),
    Sent(RedisError),
}

impl Failure {
    pub(super) fn too_late() -> Self {
        Self::NotSent("the claim's time ran out before it could be sent to Redis".into())
    }
}

/// Whether the server's error has this code. Redis 6.2 wraps an error inside a script in an `ERR`,
/// where most codes follow a hyphen.
pub(super) fn says(error: &RedisError, code: &str) -> bool {
    let wraps = |detail: &str| {
        detail.starts_with("Error running script")
            && detail.split(' ').any(|word| word.trim_start_matches('-') == code)
    };
    error.code() == Some(code) || error.detail().is_some_and(wraps)
}
