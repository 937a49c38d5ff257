//! A client layer that retries a request with one key and one body.
//!
//! [`RetryLayer`] wraps any cloneable HTTP service, such as hyper-util's client. Each response has a
//! [`Receipt`] in its extensions, and each [`Error`] has the key, for another try later.
//!
//! ```no_run
//! use http::Request;
//! use hyper_util::{client::legacy::Client, rt::TokioExecutor};
//! use tower::{Layer, ServiceExt};
//! use tower_idempotency::client::{Receipt, RetryLayer};
//!
//! # async fn charge() -> Result<(), Box<dyn std::error::Error>> {
//! let client = RetryLayer::new().layer(Client::builder(TokioExecutor::new()).build_http());
//!
//! let request = Request::post("http://127.0.0.1:3000/v1/charges")
//!     .header("idempotency-key", "order-17:charge")
//!     .body(r#"{"amount": 100}"#.to_owned())?;
//! let response = client.oneshot(request).await?;
//! let is_replay = response.extensions().get().is_some_and(Receipt::is_replay);
//! # Ok(())
//! # }
//! ```
//!
//! With the feature `reqwest-0-13`, the same value is a middleware for `reqwest-middleware`.
//!
//! **The server must honour the key.** To one that ignores it, each attempt is a new operation.
//!
//! # What is retried
//!
//! Network errors, timeouts, 429, 5xx, a key in flight or waiting, and a stalled upload. Never another 4xx, a
//! reused or cancelled key, a replay, or one of this crate's 500s without `Retry-After`. The
//! [guide](crate::manual::client) has the whole table.
//!
//! When the retries run out, the caller gets the last attempt's response or error.
//!
//! An attempt ends when the inner service answers, which hyper does at the response's head. To have
//! a body that is cut off retried too, read it inside this layer, as the middleware for reqwest does.

mod error;
mod layer;
mod look_up;
mod policy;
#[cfg(feature = "reqwest-0-13")]
mod reqwest_0_13;
mod service;

pub use self::{
    error::{Error, ErrorKind},
    layer::RetryLayer,
    look_up::{LookUp, LookUpError},
    service::{Receipt, ResponseFuture, Retry},
};
