//! Why an operator's call was refused.

use crate::{
    key::InvalidName,
    store::{RecordId, StoreError, Version},
    wire::Malformed,
};

/// An operator's call that failed. Only [`Store`](Self::Store) may have changed anything.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OperatorError {
    /// No record can have that scope or key.
    #[error(transparent)]
    InvalidName(#[from] InvalidName),
    /// The cursor is not from an earlier page.
    #[error("the cursor is not one that a listing gave out")]
    InvalidCursor,
    /// The reply does not suit the record, such as an HTTP response for a job.
    #[error(transparent)]
    WrongReply(Box<dyn std::error::Error + Send + Sync>),
    /// The key has no record.
    #[error("that key has no record")]
    NotFound,
    /// The record is no longer at that version.
    #[error("the record has changed since that version; look at it again")]
    Changed,
    /// Only an unconfirmed or interrupted record can be resolved.
    #[error("the record is not unconfirmed, so there is nothing to resolve")]
    NotUnconfirmed,
    /// An attempt is running under a live lease.
    #[error("the record is in flight; wait until its attempt ends or its lease lapses")]
    InFlight,
    /// The record cannot be decoded.
    #[error(transparent)]
    Unreadable(#[from] Unreadable),
    /// The store failed.
    #[error(transparent)]
    Store(StoreError),
    /// Only the record of an operation that has ended can be redacted.
    #[error("the operation has not ended; wait for that, or resolve it first")]
    NotSettled,
    /// The record has no step of this name.
    #[error("the record has no step named {0:?}")]
    NoSuchStep(String),
    /// This step is known to have had its effect, so it cannot be resolved as not applied.
    #[error("the step {0:?} is known to have had its effect; it can only be given a value")]
    StepApplied(String),
    /// Recovery has nothing to try: the operation has ended, needs a resolution first, or has no kept
    /// request or reconciler.
    #[error(
        "nothing can try this record again: it has ended, has a doubt to resolve first, or has no kept \
         request or reconciler"
    )]
    NothingToResume,
}

impl From<StoreError> for OperatorError {
    fn from(error: StoreError) -> Self {
        if error.is_invalid_cursor() { Self::InvalidCursor } else { Self::Store(error) }
    }
}

/// A record that cannot be decoded. Requests with its key are refused until it is forgotten.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the record at version {version} is unreadable: {cause}")]
pub struct Unreadable {
    id: RecordId,
    version: Version,
    cause: Malformed,
}

impl Unreadable {
    pub(super) fn new(id: &RecordId, version: Version, cause: Malformed) -> Self {
        Self { id: id.clone(), version, cause }
    }

    /// The record's scope.
    pub fn scope(&self) -> &str {
        self.id.scope()
    }

    /// The record's key.
    pub fn key(&self) -> &str {
        self.id.key()
    }

    #[cfg(feature = "console")]
    pub(crate) fn cause(&self) -> String {
        self.cause.to_string()
    }

    /// The version to give to [`Operator::forget`](super::Operator::forget).
    pub fn version(&self) -> Version {
        self.version
    }
}
