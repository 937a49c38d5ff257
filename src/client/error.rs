//! Why a call got no response.

use std::fmt;

use crate::BoxError;

/// A call that got no response. Its source is the cause, such as the inner service's error.
///
/// **Unless [`attempts`](Self::attempts) is zero, the operation may have had its effect.** Send the
/// request again later with the same [`key`](Self::key); a new one could repeat the effect.
///
/// ```
/// use http::{Request, Response};
/// use tower::{Layer, ServiceExt, service_fn};
/// use tower_idempotency::client::RetryLayer;
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), http::Error> {
/// let down = service_fn(async |_| Err::<Response<()>, _>("connection reset"));
/// let request = Request::post("/v1/charges").body("amount=100")?;
///
/// let error = RetryLayer::new().layer(down).oneshot(request).await.unwrap_err();
/// assert_eq!(error.attempts(), 5);
/// let key_to_save = error.key().expect("a POST always gets a key");
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Error {
    pub(super) kind: ErrorKind,
    pub(super) key: Option<String>,
    pub(super) attempts: u32,
    pub(super) source: Option<BoxError>,
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A key is required, and the request has none. Nothing was sent.
    KeyMissing,
    /// The key is empty, blank, too long, not text, or given twice. Nothing was sent.
    KeyInvalid,
    /// The inner service's `poll_ready` failed, so it cannot be called again.
    NotReady,
    /// The last attempt ran out of time.
    TimedOut,
    /// The last attempt ended in an error of the inner service.
    Failed,
}

impl Error {
    pub(super) fn unsent(kind: ErrorKind, source: Option<BoxError>) -> Self {
        Self { kind, key: None, attempts: 0, source }
    }

    /// What kind of error this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The key, as its header had it. `None` if nothing was sent, or for a safe method without one.
    pub fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// How many times the request was handed to the inner service.
    pub fn attempts(&self) -> u32 {
        self.attempts
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let attempts = self.attempts;
        match self.kind {
            ErrorKind::KeyMissing => f.write_str("the request needs an idempotency key"),
            ErrorKind::KeyInvalid => f.write_str("the request's idempotency key is invalid"),
            ErrorKind::NotReady => f.write_str("the inner service failed to become ready"),
            ErrorKind::TimedOut => write!(f, "attempt {attempts} timed out"),
            ErrorKind::Failed => write!(f, "attempt {attempts} got no response"),
        }?;
        match &self.key {
            Some(key) => write!(f, "; the request may have run, so retry it with the key {key}"),
            None if attempts == 0 => f.write_str("; nothing was sent"),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.source.as_deref()?)
    }
}
