//! The tower layer, and the types that it wraps a service in.

// A request goes from `service` through `request`, which reads and checks it, to `keyed`, which puts
// it to the engine. Its answer comes from `response`: captured from the handler, replayed or rendered.

mod accept;
mod body;
mod builder;
mod config;
mod credentials;
#[cfg(feature = "axum")]
mod extract;
mod finisher;
mod key_status;
mod keyed;
mod nesting;
mod observe;
#[cfg(feature = "utoipa-6")]
mod openapi;
mod prefer;
mod protocol;
mod request;
mod response;
mod service;

#[cfg(feature = "axum")]
pub use self::extract::ExtractError;
pub use self::{
    builder::IdempotencyLayer,
    finisher::{KeepRequests, KeptBody},
    key_status::KeyStatus,
    request::{BodyDigest, KeySource, RequestBody, Scope},
    response::{Dialect, ResponseBody, Streamed},
    service::{Idempotency, ResponseFuture},
};
