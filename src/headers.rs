//! The names of the headers that this crate reads and writes.

use http::HeaderName;

/// Carries a request's key, and echoes it in the response.
pub const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

/// Is `true` on a response that was stored, and that no handler ran for.
pub const IDEMPOTENT_REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");

/// Carries a rejection's [`Code`](crate::Code), in every dialect.
pub const IDEMPOTENCY_ERROR: HeaderName = HeaderName::from_static("idempotency-error");

/// Marks a response that is not the operation's result: an interim response, or a 202.
pub const IDEMPOTENCY_STATE: HeaderName = HeaderName::from_static("idempotency-state");
