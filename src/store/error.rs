//! Why a store call failed.

use crate::BoxError;

/// A store call that failed. Its [`source`](std::error::Error::source) is the driver's error.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct StoreError(Kind);

#[derive(Debug, thiserror::Error)]
enum Kind {
    #[error("the store is unavailable")]
    Unavailable(#[source] BoxError),
    #[error("the store is unavailable")]
    NotSent(#[source] BoxError),
    #[error("the store is full")]
    Full(#[source] BoxError),
    #[error("a part of the store is unavailable")]
    Local(#[source] BoxError),
    #[cfg(any(feature = "postgres-core", feature = "redis"))]
    #[error("a part of the store is unavailable")]
    LocalNotSent(#[source] BoxError),
    #[error("the store refuses this write")]
    Refused(#[source] BoxError),
    #[error("the cursor is not one that this store gave out")]
    InvalidCursor,
}

impl StoreError {
    /// The call failed, and may or may not have taken effect. When in doubt, use this.
    pub fn unavailable(source: impl Into<BoxError>) -> Self {
        Self(Kind::Unavailable(source.into()))
    }

    /// The store is unavailable, and is certain that the call has not taken effect and never will,
    /// as when it got no connection. A claim that fails so needs no withdrawal.
    pub fn not_sent(source: impl Into<BoxError>) -> Self {
        Self(Kind::NotSent(source.into()))
    }

    /// The store has no room, and is certain that the call changed nothing.
    pub fn full(source: impl Into<BoxError>) -> Self {
        Self(Kind::Full(source.into()))
    }

    /// The call failed for a cause that leaves other ids unharmed, such as a locked row or one silent
    /// shard, so it is no sign of an outage. It may or may not have taken effect.
    pub fn local(source: impl Into<BoxError>) -> Self {
        Self(Kind::Local(source.into()))
    }

    /// The store will never take this write, as when it is too large, and nothing changed.
    pub fn refused(source: impl Into<BoxError>) -> Self {
        Self(Kind::Refused(source.into()))
    }

    /// A [`Query`](super::Query) had a cursor that the store cannot read.
    pub fn invalid_cursor() -> Self {
        Self(Kind::InvalidCursor)
    }

    /// The same failure, of a part of the store alone.
    #[cfg(any(feature = "postgres-core", feature = "redis"))]
    pub(super) fn into_local(self) -> Self {
        Self(match self.0 {
            Kind::Unavailable(source) => Kind::Local(source),
            Kind::NotSent(source) => Kind::LocalNotSent(source),
            other => other,
        })
    }

    /// Whether this is [`StoreError::full`].
    pub fn is_full(&self) -> bool {
        matches!(self.0, Kind::Full(_))
    }

    /// Whether this is [`StoreError::refused`].
    pub fn is_refused(&self) -> bool {
        matches!(self.0, Kind::Refused(_))
    }

    /// Whether the store as a whole may be down.
    pub fn is_outage(&self) -> bool {
        matches!(self.0, Kind::Unavailable(_) | Kind::NotSent(_))
    }

    /// Whether the call is certain to have changed nothing, now or later.
    pub fn changed_nothing(&self) -> bool {
        !matches!(self.0, Kind::Unavailable(_) | Kind::Local(_))
    }

    /// Whether this is [`StoreError::invalid_cursor`].
    pub fn is_invalid_cursor(&self) -> bool {
        matches!(self.0, Kind::InvalidCursor)
    }
}
