//! What a handler knows of its attempt, and can say about it.

use std::{fmt, sync::Arc};

use bytes::Bytes;

use super::{
    Doubt, Engine, Outcome, answers,
    claim::{Claim, WriteError},
    derived_key::derived_key,
    record::Phase,
};
use crate::{rejection::Rejection, store::StoreError};

/// A note is rewritten with every renewal, so it stays small.
const MAX_NOTE_BYTES: usize = 4096;

/// What an attempt did to the world.
///
/// It is normally read from the response's status. A handler that knows better puts one in the
/// response's extensions (with axum, by returning it as a response part) or calls [`Attempt::mark`].
///
/// ```
/// # #[cfg(feature = "axum")] {
/// use axum::{http::StatusCode, response::IntoResponse};
/// use tower_idempotency::Effect;
///
/// async fn charge() -> impl IntoResponse {
///     // The provider could not be reached, so nothing was sent, and a retry may simply run.
///     (StatusCode::SERVICE_UNAVAILABLE, Effect::None, "try again")
/// }
/// # }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Effect {
    /// The operation is over. Its response is stored and replayed.
    Committed,
    /// The request was turned away before any work. The key is free, also for a corrected request.
    Refused,
    /// The attempt failed and changed nothing. The same request may run again.
    None,
    /// The effect may have happened. Nothing runs again until someone finds out.
    Unknown,
}

/// One run of a keyed operation.
///
/// The layer puts it in the extensions of each request that it has claimed, and a job's closure
/// gets it as its argument. With axum it is an extractor; take `Option<Attempt>` unless the route
/// [requires a key](crate::IdempotencyLayer::require_key).
///
/// ```
/// use tower_idempotency::{Attempt, NoteError};
///
/// async fn charge(attempt: Attempt) -> Result<String, NoteError> {
///     let provider_key = attempt.derived_key("charge");
///     attempt.save_note("provider=eu-1").await?;
///     // Call the provider with `provider_key` here.
///     attempt.set_resource_id("ch_1");
///     Ok(provider_key)
/// }
/// ```
#[derive(Clone)]
pub struct Attempt(pub(super) Arc<Claim>);

impl Attempt {
    pub(super) fn new(claim: Arc<Claim>) -> Self {
        Self(claim)
    }

    /// The idempotency key.
    pub fn key(&self) -> &str {
        self.0.id.key()
    }

    /// The scope; empty in a single-tenant application.
    pub fn scope(&self) -> &str {
        self.0.id.scope()
    }

    /// Which attempt this is, from 1. Every earlier one is confirmed to have had no effect.
    pub fn number(&self) -> u32 {
        self.0.number
    }

    /// An idempotency key for the downstream call named `label`, in the form of a UUID.
    ///
    /// Every attempt at this operation gets the same one, and so does the reconciler, from
    /// [`Record::derived_key`](crate::Record::derived_key).
    pub fn derived_key(&self, label: &str) -> String {
        derived_key(&self.0.id, self.0.fingerprint, label)
    }

    /// Names the resource that this attempt created, for conflicts and operators to point to. It is
    /// stored with the record's next write.
    pub fn set_resource_id(&self, id: impl Into<String>) {
        self.0.progress().resource_id = Some(id.into());
    }

    /// Says what the effect is if the handler now returns, in place of what its status or error would
    /// mean. An [`Effect`] in the response's extensions still wins, and a panic or a stop is unknown.
    ///
    /// Mark just before returning. A mark that nothing happened lapses if the handler goes on to save
    /// a note or to succeed, but nothing can tell that it tried again and failed. With a timeout's
    /// status (408, 499, 504, `CANCELLED`, `DEADLINE_EXCEEDED`), any mark counts as unknown.
    pub fn mark(&self, effect: Effect) {
        self.0.progress().effect = Some(effect);
    }

    /// Stores a note of up to 4 KiB for the reconciler, in place of any earlier one. Once this
    /// returns `Ok`, the note survives a crash.
    ///
    /// A note means that work has begun. From then on no status can say that the attempt had no
    /// effect; only an explicit [`Effect`] can.
    ///
    /// # Errors
    ///
    /// If the note may not be stored. Do not go on to an effect that could only be found through it.
    pub async fn save_note(&self, note: impl Into<String>) -> Result<(), NoteError> {
        let note = note.into();
        if note.len() > MAX_NOTE_BYTES {
            return Err(NoteError::TooLong);
        }
        if self.is_transactional() {
            return Err(NoteError::InTransaction);
        }
        let mut held = self.0.held.lock().await;
        if !matches!(held.data.phase, Phase::InFlight { .. }) || self.0.has_lapsed() {
            return Err(NoteError::AttemptOver);
        }
        held.data.note = Some(note);
        self.0.progress().begin_work();
        self.0.renew(&mut held).await.map_err(|error| match error {
            WriteError::Lost => NoteError::AttemptOver,
            WriteError::Store(error) => NoteError::Store(error),
        })
    }

    pub(crate) fn is_transactional(&self) -> bool {
        self.0.transaction.get().is_some()
    }

    /// Whether this attempt's claim also protects what `engine` would run.
    pub(crate) async fn is_claimed_on(&self, engine: &Engine) -> Result<bool, Rejection> {
        if Arc::ptr_eq(&self.0.engine.0.store, &engine.0.store) {
            return Ok(true);
        }
        let entry = engine.read(&self.0.id).await.map_err(|e| answers::store_unavailable(&e))?;
        Ok(entry.is_some_and(|entry| self.0.owns(&entry)))
    }

    /// Makes this attempt a part of `outer`, whose handler cannot reach that any more.
    pub(crate) fn nest_in(&self, outer: Self) {
        self.0.progress().outer = Some(outer);
    }

    /// The outcome of an attempt whose handler has returned. `reply` is called if it is committed.
    pub(crate) fn outcome(&self, ending: Ending, reply: impl FnOnce() -> Bytes) -> Outcome {
        let mut progress = self.0.progress();
        let stated = ending.stated.or_else(|| ending.after(progress.effect?));
        let (has_begun, outer) = (progress.has_begun, progress.outer.take());
        drop(progress);
        let outcome = match (stated, stated.unwrap_or(ending.inferred)) {
            (None, Effect::Refused | Effect::None) if has_begun => {
                Outcome::Unknown(Doubt::WorkHadBegun)
            }
            (_, Effect::Refused) => Outcome::Refused,
            (_, Effect::None) => Outcome::NoEffect,
            // The rollback makes it certain. A success stays apart, as it must not be passed on.
            (_, Effect::Unknown) if self.is_transactional() && !ending.is_success => {
                Outcome::NoEffect
            }
            (_, Effect::Unknown) => Outcome::Unknown(ending.doubt),
            (_, Effect::Committed) => Outcome::Committed {
                reply: reply(),
                is_whole: ending.is_whole,
                keeps_writes: ending.is_success || stated.is_some(),
            },
        };
        if let (Some(outer), Outcome::Committed { .. } | Outcome::Unknown(_)) = (outer, &outcome) {
            outer.0.progress().begin_work();
        }
        outcome
    }
}

/// How a handler returned.
pub(crate) struct Ending {
    /// What the response itself says.
    pub(crate) stated: Option<Effect>,
    /// What its status suggests.
    pub(crate) inferred: Effect,
    /// The cause, should the effect be unknown.
    pub(crate) doubt: Doubt,
    pub(crate) is_success: bool,
    /// Whether all of the response can be stored.
    pub(crate) is_whole: bool,
}

impl Ending {
    /// The handler returned an error, and so no response of which a part could be missing.
    pub(crate) const ERROR: Self = Self {
        stated: None,
        inferred: Effect::Unknown,
        doubt: Doubt::HandlerFailed,
        is_success: false,
        is_whole: true,
    };

    /// What an earlier `mark` still says, now that the handler has ended so.
    fn after(&self, mark: Effect) -> Option<Effect> {
        let went_on = self.is_success || self.doubt == Doubt::ResponseBroken;
        match mark {
            // A timeout layer inside may have dropped the handler long after its mark.
            _ if self.doubt == Doubt::TimedOut => Some(Effect::Unknown),
            Effect::None | Effect::Refused if went_on => None,
            mark => Some(mark),
        }
    }
}

impl fmt::Debug for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attempt").field("id", &self.0.id).field("number", &self.0.number).finish()
    }
}

/// Why [`Attempt::save_note`] failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum NoteError {
    /// The note is longer than 4 KiB.
    #[error("the note is longer than {MAX_NOTE_BYTES} bytes")]
    TooLong,
    /// The attempt has ended, or has lost its lease.
    #[error("the attempt has ended or has lost its lease")]
    AttemptOver,
    /// In transactional mode a crash rolls everything back, so no note could survive it.
    #[error("a note cannot be saved in transactional mode")]
    InTransaction,
    /// The store failed.
    #[error("the note may not have been stored")]
    Store(#[source] StoreError),
}
