//! What running a job gives back.

use std::time::Duration;

use crate::{
    engine::Effect,
    rejection::{Code, Rejection},
};

/// A job's value, fresh or stored. Acknowledge the message.
#[derive(Clone, Debug)]
pub struct Completed<T> {
    pub(super) value: T,
    pub(super) is_replay: bool,
}

impl<T> Completed<T> {
    /// What the closure returned, now or the first time.
    pub fn value(&self) -> &T {
        &self.value
    }

    /// Takes the value.
    pub fn into_value(self) -> T {
        self.value
    }

    /// Whether the value was stored, and the closure did not run.
    pub fn is_replay(&self) -> bool {
        self.is_replay
    }
}

/// A job that gave no value. [`disposition`](Self::disposition) says what to do with its message.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum JobError<E> {
    /// The closure ran and returned an error.
    #[error("the job failed")]
    #[non_exhaustive]
    Failed {
        /// The closure's error.
        #[source]
        error: E,
        /// Unknown, unless the closure [marked](crate::Attempt::mark) another.
        effect: Effect,
    },
    /// The engine did not run the closure, or had to stop it.
    #[error(transparent)]
    Rejected(#[from] Rejection),
}

/// What a consumer should do with a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Disposition {
    /// The operation is done.
    Acknowledge,
    /// Another delivery may succeed, or learn the outcome. It cannot repeat the effect.
    Redeliver,
    /// No delivery can succeed until a person has looked.
    DeadLetter,
}

impl<E> JobError<E> {
    /// What to do with the message.
    pub fn disposition(&self) -> Disposition {
        match self {
            Self::Failed { effect: Effect::Committed, .. } => Disposition::Acknowledge,
            Self::Failed { effect: Effect::Refused, .. } => Disposition::DeadLetter,
            Self::Failed { effect: Effect::None | Effect::Unknown, .. } => Disposition::Redeliver,
            Self::Rejected(r) if r.code() == Code::ResponseNotStored => Disposition::Acknowledge,
            Self::Rejected(r) if r.retry_after().is_some() => Disposition::Redeliver,
            Self::Rejected(_) => Disposition::DeadLetter,
        }
    }

    /// How long to hold a redelivery back, where the engine knows.
    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Failed { .. } => None,
            Self::Rejected(rejection) => rejection.retry_after(),
        }
    }
}
