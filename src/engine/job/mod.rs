//! Idempotency for queue consumers and other work that is not a request.
//!
//! [`Engine::run`](crate::Engine::run) gives a [`Job`] the same leases, cancellation safety and reconciler as the layer.
//!
//! ```
//! use tower_idempotency::{
//!     Effect, Engine, MemoryStore,
//!     job::{Disposition, Job},
//! };
//!
//! # async fn send_receipt(key: &str) -> std::io::Result<u64> { Ok(7) }
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() {
//! let engine = Engine::new(MemoryStore::new());
//! let job = Job::json("acme", "order-17", r#"{"to": "billing"}"#).name("send-receipt");
//! let result = engine.run(job, |attempt| async move {
//!     send_receipt(&attempt.derived_key("mail")).await.inspect_err(|error| {
//!         if error.kind() == std::io::ErrorKind::ConnectionRefused {
//!             attempt.mark(Effect::None);
//!         }
//!     })
//! });
//! let disposition = match result.await {
//!     Ok(_) => Disposition::Acknowledge,
//!     Err(error) => error.disposition(),
//! };
//! assert_eq!(disposition, Disposition::Acknowledge);
//! # }
//! ```

mod result;
mod run;

use bytes::Bytes;

pub use self::result::{Completed, Disposition, JobError};
pub(super) use self::run::run;
use crate::fingerprint::{Fingerprint, Fingerprinter};

/// One delivery of an operation: its scope, its key and its content.
///
/// The scope must not be empty; a single-tenant consumer passes a constant.
#[derive(Clone)]
#[must_use]
pub struct Job {
    scope: String,
    key: String,
    name: String,
    payload: Payload,
    fingerprinter: Option<Fingerprinter>,
}

#[derive(Clone)]
enum Payload {
    Json(Bytes),
    Bytes(Bytes),
    Fingerprint(Fingerprint),
}

impl Job {
    /// A job whose payload is JSON, in which member order and spelling make no difference.
    pub fn json(
        scope: impl Into<String>,
        key: impl Into<String>,
        payload: impl Into<Bytes>,
    ) -> Self {
        Self::new(scope.into(), key.into(), Payload::Json(payload.into()))
    }

    /// A job whose payload counts byte for byte.
    pub fn bytes(
        scope: impl Into<String>,
        key: impl Into<String>,
        payload: impl Into<Bytes>,
    ) -> Self {
        Self::new(scope.into(), key.into(), Payload::Bytes(payload.into()))
    }

    /// A job whose content has been hashed already. The fingerprint is used as it is.
    pub fn precomputed(
        scope: impl Into<String>,
        key: impl Into<String>,
        fingerprint: Fingerprint,
    ) -> Self {
        Self::new(scope.into(), key.into(), Payload::Fingerprint(fingerprint))
    }

    /// Names the kind of job, as a path names an endpoint: the same key under another name is a
    /// conflict. The reconciler finds it in [`Record::path`](crate::Record::path).
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Fingerprints the payload with other settings than the default, such as a field selection.
    pub fn fingerprinter(mut self, fingerprinter: Fingerprinter) -> Self {
        self.fingerprinter = Some(fingerprinter);
        self
    }

    fn new(scope: String, key: String, payload: Payload) -> Self {
        Self { scope, key, name: String::new(), payload, fingerprinter: None }
    }
}

impl std::fmt::Debug for Job {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Job")
            .field("scope", &self.scope)
            .field("key", &self.key)
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}
