//! What running a job gives back.

use std::{error::Error, fmt, time::Duration};

use crate::{
    model::ending::Effect,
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
///
/// It is an [`Error`] for any `E` that can be displayed, so the closure may fail with a boxed error
/// or `anyhow`'s, which are not errors themselves.
#[derive(Debug)]
#[non_exhaustive]
pub enum JobError<E> {
    /// The closure ran and returned an error.
    #[non_exhaustive]
    Failed {
        /// The closure's error.
        error: E,
        /// What the closure [marked](crate::Attempt::mark). Otherwise it is unknown, or none where
        /// the job's transaction was rolled back.
        effect: Effect,
        /// After an unknown effect, when a delivery can get further: by resuming the job, or because the
        /// reconciler may know more.
        retry_after: Option<Duration>,
    },
    /// The engine did not run the closure, or had to stop it.
    Rejected(Rejection),
}

impl<E: fmt::Display> fmt::Display for JobError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (error, effect) = match self {
            Self::Failed { error, effect, .. } => (error, effect),
            Self::Rejected(rejection) => return rejection.fmt(f),
        };
        f.write_str(match effect {
            Effect::Committed => "the job failed after its effect: ",
            Effect::Refused => "the job was refused: ",
            Effect::None => "the job failed with no effect: ",
            Effect::Unknown => "the job failed, and may have had its effect: ",
        })?;
        error.fmt(f)
    }
}

impl<E: fmt::Debug + fmt::Display> Error for JobError<E> {}

impl<E> From<Rejection> for JobError<E> {
    fn from(rejection: Rejection) -> Self {
        Self::Rejected(rejection)
    }
}

/// What a consumer should do with a message.
///
/// The list is closed on purpose: a wildcard arm would have to guess, and could lose a message.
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
            Self::Failed { effect: Effect::None, .. } => Disposition::Redeliver,
            Self::Rejected(r) if r.code() == Code::ResponseNotStored => Disposition::Acknowledge,
            _ if self.retry_after().is_some() => Disposition::Redeliver,
            _ => Disposition::DeadLetter,
        }
    }

    /// How long to hold a redelivery back, where the engine knows.
    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Failed { retry_after, .. } => *retry_after,
            Self::Rejected(rejection) => rejection.retry_after(),
        }
    }
}
