//! Why a request or a job was not run, whatever protocol it came by.

use std::{fmt, time::Duration};

use serde_json::{Map, Value};

use crate::{
    decision::SOON,
    fingerprint::ContentError,
    key::{InvalidName, Part},
    model::resolution::Reply,
};

/// An answer of this crate's own, in place of the handler's.
///
/// Its message says whether anything ran and what to do next. The layer renders it in its
/// [`Dialect`](crate::Dialect), and also puts it in the response's extensions.
///
/// ```
/// use tower_idempotency::{Code, Rejection};
///
/// fn is_conflict<B>(response: &http::Response<B>) -> bool {
///     response.extensions().get().is_some_and(|it: &Rejection| it.code() == Code::KeyReused)
/// }
/// ```
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Rejection(Box<Inner>);

#[derive(Clone, Debug)]
struct Inner {
    code: Code,
    message: String,
    retry_after: Option<Duration>,
    details: Map<String, Value>,
    /// What the handler of a waiting operation has its requests told instead.
    interim: Option<Reply>,
    /// Whether it is about an operation that is sure to end, so that a 202 may take its place.
    is_of_accepted: bool,
}

impl Rejection {
    pub(crate) fn new(code: Code, message: impl Into<String>) -> Self {
        let message = message.into();
        Self(Box::new(Inner {
            code,
            message,
            retry_after: None,
            details: Map::new(),
            interim: None,
            is_of_accepted: false,
        }))
    }

    /// A request that is wrong in itself.
    pub(crate) fn bad_input(code: Code, cause: impl fmt::Display) -> Self {
        Self::new(
            code,
            format!("Nothing ran, because {cause}. Correct the request and send it again."),
        )
    }

    /// A request that met a passing obstacle.
    pub(crate) fn not_now(code: Code, cause: impl fmt::Display) -> Self {
        let message =
            format!("This request did not run, because {cause}. Retry with the same key.");
        Self::new(code, message).with_retry_after(Some(SOON))
    }

    pub(crate) fn with_retry_after(mut self, retry_after: Option<Duration>) -> Self {
        self.0.retry_after = retry_after;
        self
    }

    pub(crate) fn with_detail(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.0.details.insert(name.to_owned(), value.into());
        self
    }

    pub(crate) fn with_interim(mut self, interim: Option<Reply>) -> Self {
        self.0.interim = interim;
        self
    }

    pub(crate) fn interim(&self) -> Option<&Reply> {
        self.0.interim.as_ref()
    }

    pub(crate) fn of_accepted(mut self, is_accepted: bool) -> Self {
        self.0.is_of_accepted = is_accepted;
        self
    }

    pub(crate) fn is_of_accepted(&self) -> bool {
        self.0.is_of_accepted
    }

    /// What kind of rejection this is.
    pub fn code(&self) -> Code {
        self.0.code
    }

    /// What happened and what to do next, for a person. The wording may change.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// When the same request may succeed; `None` if repeating it cannot help.
    pub fn retry_after(&self) -> Option<Duration> {
        self.0.retry_after
    }

    /// Facts for a program, such as both fingerprints of a conflict. Never the stored response.
    pub fn details(&self) -> &Map<String, Value> {
        &self.0.details
    }
}

impl From<InvalidName> for Rejection {
    fn from(error: InvalidName) -> Self {
        let code = if error.part == Part::Key { Code::KeyInvalid } else { Code::ScopeInvalid };
        Self::bad_input(code, error)
    }
}

impl From<ContentError> for Rejection {
    fn from(error: ContentError) -> Self {
        let code = match error {
            ContentError::TooDeep { .. } => Code::BodyTooDeep,
            ContentError::TooLarge { .. } => Code::BodyTooLarge,
            ContentError::Unreadable { .. } => Code::BodyUnreadable,
        };
        Self::bad_input(code, error)
    }
}

/// The kinds of [`Rejection`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Code {
    /// The key is bound to other content.
    KeyReused,
    /// An attempt with this key is running.
    InFlight,
    /// The key's failure limit or the scope's budget is reached.
    LimitReached,
    /// An attempt may have had its effect, and nobody has found out yet.
    ReconcileRequired,
    /// The operation had its effect, but its response was a stream or too large to keep.
    ResponseNotStored,
    /// The key was recorded under other fingerprint settings, so the contents cannot be compared.
    FingerprintChanged,
    /// In transactional mode, the attempt did not finish and everything was rolled back.
    RolledBack,
    /// A key is required, and the request has none.
    KeyMissing,
    /// The key is empty, blank, too long, not text, or given twice.
    KeyInvalid,
    /// The scope is absent, empty, too long, not text, or given twice.
    ScopeInvalid,
    /// The body is nested too deeply.
    BodyTooDeep,
    /// The body was cut off, or is not whole gRPC frames.
    BodyUnreadable,
    /// The body is too large.
    BodyTooLarge,
    /// The store is down, slow or full, or holds an unreadable record.
    StoreUnavailable,
    /// Too many operations are running or waiting.
    Overloaded,
    /// A client-streaming or bidirectional gRPC call, or a Connect stream, has a key.
    StreamUnsupported,
    /// The body stopped arriving.
    BodyStalled,
    /// The server's layers or routes are set up in a way that is not safe. Its log has the cause.
    Misconfigured,
    /// A resumable operation stopped before its end. A retry goes on where it stopped.
    Interrupted,
    /// The key was used with other credentials, which may or may not be the same caller's.
    CredentialsChanged,
    /// The operation has begun, and waits for a signal or a time.
    Waiting,
    /// The key has been cancelled. Nothing of its operation stands, and nothing runs under it.
    Cancelled,
}

impl Code {
    /// The code as clients see it, such as `IDEMPOTENCY_KEY_REUSED`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::KeyReused => "IDEMPOTENCY_KEY_REUSED",
            Self::InFlight => "IDEMPOTENCY_IN_FLIGHT",
            Self::LimitReached => "IDEMPOTENCY_LIMIT_REACHED",
            Self::ReconcileRequired => "IDEMPOTENCY_RECONCILE_REQUIRED",
            Self::ResponseNotStored => "IDEMPOTENCY_RESPONSE_NOT_STORED",
            Self::FingerprintChanged => "IDEMPOTENCY_FINGERPRINT_CHANGED",
            Self::CredentialsChanged => "IDEMPOTENCY_CREDENTIALS_CHANGED",
            Self::RolledBack => "IDEMPOTENCY_ROLLED_BACK",
            Self::KeyMissing => "IDEMPOTENCY_KEY_MISSING",
            Self::KeyInvalid => "IDEMPOTENCY_KEY_INVALID",
            Self::ScopeInvalid => "IDEMPOTENCY_SCOPE_INVALID",
            Self::BodyTooDeep => "IDEMPOTENCY_BODY_TOO_DEEP",
            Self::BodyUnreadable => "IDEMPOTENCY_BODY_UNREADABLE",
            Self::BodyTooLarge => "IDEMPOTENCY_BODY_TOO_LARGE",
            Self::StoreUnavailable => "IDEMPOTENCY_STORE_UNAVAILABLE",
            Self::Overloaded => "IDEMPOTENCY_OVERLOADED",
            Self::StreamUnsupported => "IDEMPOTENCY_STREAM_UNSUPPORTED",
            Self::BodyStalled => "IDEMPOTENCY_BODY_STALLED",
            Self::Misconfigured => "IDEMPOTENCY_MISCONFIGURED",
            Self::Interrupted => "IDEMPOTENCY_INTERRUPTED",
            Self::Waiting => "IDEMPOTENCY_WAITING",
            Self::Cancelled => "IDEMPOTENCY_CANCELLED",
        }
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
