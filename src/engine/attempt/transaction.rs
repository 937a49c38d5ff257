//! The transactions that handlers write in: the one that holds a key, and that of a step.

use std::{
    any::{Any, type_name},
    fmt,
    ops::{Deref, DerefMut},
    sync::{
        Arc, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::sync::{Mutex, MutexGuard, OwnedMappedMutexGuard, OwnedMutexGuard};

use super::hold::{Hold, Settled, Stored, UnconfirmedStep};
use crate::{
    model::{
        data::Doubt,
        end::{Outcome, Rollback},
        ending::Effect,
        journal::Progress,
        rejections::{self, Cause},
    },
    rejection::Rejection,
    store::{
        HandlerWrites, OpenTransaction, StoreError, TransactionClaim, TransactionError,
        TransactionalStore, Version, Written,
    },
    timing::{unix_millis, within},
};

/// The transaction that holds the attempt's record in transactional mode, on any database driver.
///
/// It dereferences to `C`, the type that the store lends. What the handler writes through it commits
/// together with the record, or not at all. **Effects outside this database are not covered**: after
/// a crash they would run again.
///
/// Do not commit or roll it back; the response decides. With axum it is an extractor, and elsewhere it
/// comes from [`Attempt::shared_transaction`](crate::Attempt::shared_transaction).
pub struct SharedTransaction<C>(OwnedMappedMutexGuard<Option<Shareable>, C>);

/// The [`SharedTransaction`] of a [`PostgresStore`](crate::PostgresStore).
///
/// ```
/// use tower_idempotency::Transaction;
///
/// async fn pay(mut transaction: Transaction) -> Result<(), sqlx::Error> {
///     sqlx::query("INSERT INTO payments (amount) VALUES (100)").execute(&mut *transaction).await?;
///     Ok(())
/// }
/// ```
#[cfg(feature = "postgres")]
pub type Transaction = SharedTransaction<sqlx::PgConnection>;

impl<C: Any> SharedTransaction<C> {
    pub(super) fn borrow(hold: &Hold) -> Result<Self, TransactionUnavailable> {
        let transaction = hold.transaction.as_ref();
        let transaction =
            transaction.ok_or(TransactionUnavailable(Unavailable::NotTransactional))?;
        transaction.was_lent.store(true, Relaxed);
        let slot = transaction.slot.clone();
        let guard =
            slot.try_lock_owned().map_err(|_| TransactionUnavailable(Unavailable::Borrowed))?;
        OwnedMutexGuard::try_map(guard, |slot| slot.as_mut()?.get().connection().downcast_mut())
            .map(SharedTransaction)
            .map_err(|slot| match *slot {
                Some(_) => TransactionUnavailable(Unavailable::OtherDriver(type_name::<C>())),
                None => TransactionUnavailable(Unavailable::Over),
            })
    }
}

impl<C> Deref for SharedTransaction<C> {
    type Target = C;

    fn deref(&self) -> &C {
        &self.0
    }
}

impl<C> DerefMut for SharedTransaction<C> {
    fn deref_mut(&mut self) -> &mut C {
        &mut self.0
    }
}

impl<C> fmt::Debug for SharedTransaction<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedTransaction").finish_non_exhaustive()
    }
}

/// Why an [`Attempt`](crate::Attempt) has no transaction to lend. The message names the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("there is no transaction to lend, because {0}")]
pub struct TransactionUnavailable(Unavailable);

#[derive(Clone, Debug, thiserror::Error)]
enum Unavailable {
    #[error("the layer or engine is not in transactional mode")]
    NotTransactional,
    #[error("it is borrowed")]
    Borrowed,
    #[error("the attempt is over")]
    Over,
    #[error("the store's driver does not lend a `{0}`")]
    OtherDriver(&'static str),
}

/// Holds the transaction while the handler may borrow it.
type TransactionSlot = Arc<Mutex<Option<Shareable>>>;

/// Makes a transaction `Sync`, so that handlers can hold a reference to it across an await. The
/// mutex is never locked.
struct Shareable(std::sync::Mutex<Box<dyn OpenTransaction>>);

impl Shareable {
    fn get(&mut self) -> &mut dyn OpenTransaction {
        &mut **self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    fn into_inner(self) -> Box<dyn OpenTransaction> {
        self.0.into_inner().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The transaction that holds a key in transactional mode.
pub(super) struct ClaimTransaction {
    store: Arc<dyn TransactionalStore>,
    slot: TransactionSlot,
    was_lent: AtomicBool,
}

impl ClaimTransaction {
    pub(super) fn new(store: Arc<dyn TransactionalStore>) -> Self {
        Self { store, slot: TransactionSlot::default(), was_lent: false.into() }
    }

    pub(super) async fn acquire(&self, hold: &Hold) -> Result<Written, StoreError> {
        let (expected, claim) = (hold.turn().await.version, hold.claim());
        let _pass = hold.engine().records().breaker.try_pass(hold.id()).await?;
        let claiming = self.store.claim_in_transaction(hold.id(), expected, &claim);
        Ok(match hold.engine().records().call("begin", hold.id(), claiming).await? {
            TransactionClaim::Held(transaction) => {
                *self.slot.lock().await = Some(Shareable(transaction.into()));
                Written::Applied
            }
            TransactionClaim::Lost(written) => written,
        })
    }

    pub(super) async fn finish(&self, hold: &Hold, outcome: Outcome, reply: Bytes) -> Settled {
        let Some(transaction) = self.take_back(hold).await else {
            return Settled::new(Effect::None, Some(rolled_back(Rollback::TransactionKept)));
        };
        let rejection = match outcome {
            Outcome::Committed(_) | Outcome::Correctable | Outcome::Unknown(_) => {
                return self.commit(hold, transaction, outcome, reply).await;
            }
            Outcome::RolledBack(rollback) => Some(rolled_back(rollback)),
            _ => None,
        };
        // A rollback that takes longer goes on in the background, and nothing can commit meanwhile.
        match within(hold.engine().records().timeout, transaction.rollback()).await {
            Some(Err(_)) => leave_unknown(hold).await,
            _ => Settled::new(outcome.effect(), rejection),
        }
    }

    async fn commit(
        &self,
        hold: &Hold,
        transaction: Box<dyn OpenTransaction>,
        outcome: Outcome,
        reply: Bytes,
    ) -> Settled {
        let writes =
            if let Outcome::Committed(writes) = outcome { writes } else { HandlerWrites::Keep };
        hold.data().end(outcome, reply);
        let record = hold.snapshot();
        let committing = transaction.commit(hold.id(), hold.owner, &record, writes);
        match hold.engine().records().commit(committing).await {
            Ok(()) => Settled::new(outcome.effect(), None),
            // Whatever this handler did is outside the transaction, so its outcome must be written anyway.
            Err(_) if !self.was_lent.load(Relaxed) => {
                let unwritten = hold.close(|_| {}).await.unwrap_or_default();
                Settled { unwritten, ..Settled::new(outcome.effect(), None) }
            }
            Err(TransactionError::RolledBack(_)) => {
                Settled::new(Effect::None, Some(rejections::commit_failed()))
            }
            Err(TransactionError::InDoubt(_)) => {
                Settled::new(Effect::Unknown, Some(rejections::commit_in_doubt()))
            }
            Err(TransactionError::Escaped) => leave_unknown(hold).await,
        }
    }

    /// The transaction, unless the handler has given it to a task that keeps it past the store timeout.
    async fn take_back(&self, hold: &Hold) -> Option<Box<dyn OpenTransaction>> {
        let slot = self.slot.clone();
        let mut returned = Box::pin(async move { slot.lock().await.take() });
        let transaction = within(hold.engine().records().timeout, &mut returned).await;
        if transaction.is_none() {
            // It rolls back once that task lets go, however long a clone of the attempt lives.
            tokio::spawn(returned.map(drop));
        }
        transaction.flatten().map(Shareable::into_inner)
    }
}

fn rolled_back(rollback: Rollback) -> Rejection {
    let rejection = rejections::rolled_back(rollback);
    tracing::error!(cause = rejection.message(), "an attempt was rolled back");
    rejection
}

/// Once a handler has ended its transaction, nothing ties its writes to a record, so a retry must
/// not simply run.
async fn leave_unknown(hold: &Hold) -> Settled {
    tracing::warn!(id = ?hold.id(), "a handler ended its own transaction, so its effect is unknown");
    let unwritten = hold
        .close(|data| data.end(Outcome::Unknown(Doubt::HandlerFailed), Bytes::new()))
        .await
        .unwrap_or_default();
    Settled { unwritten, ..Settled::new(Effect::Unknown, Some(hold.unfinished())) }
}

/// The transaction of one step, whose writes commit together with its entry in the journal.
///
/// While this is open, the owner makes no other write to its record, and so no renewal. Under a strict
/// isolation level such a write would fail the commit, and on SQLite the two would wait for each other.
pub(crate) struct StepTransaction<'a> {
    transaction: Box<dyn OpenTransaction>,
    stored: MutexGuard<'a, Stored>,
    hold: &'a Hold,
}

impl<'a> StepTransaction<'a> {
    pub(crate) async fn begin(hold: &'a Hold) -> Result<Self, Cause> {
        let mut stored = hold.turn().await;
        // The commit is conditional on the version, which must therefore be known.
        if stored.may_be_stale || hold.is_due() {
            hold.renew(&mut stored).await.map_err(|_| Cause::TransactionFailed)?;
        }
        hold.write_parts(&mut stored).await.map_err(|_| Cause::TransactionFailed)?;
        let transaction =
            hold.engine().records().begin().await.map_err(|_| Cause::TransactionFailed)?;
        let transaction = transaction.ok_or(Cause::NoTransactions)?;
        Ok(Self { transaction, stored, hold })
    }

    pub(crate) fn connection<C: Any>(&mut self) -> Option<&mut C> {
        self.transaction.connection().downcast_mut()
    }

    /// Commits the step `name` with its value.
    pub(crate) async fn commit(self, name: &str, value: Bytes) -> Result<(), Cause> {
        let Self { transaction, mut stored, hold } = self;
        let expected = stored.version.ok_or(Cause::TransactionFailed)?;
        let (version, finished_at, renewal) =
            (Version::fresh(), unix_millis(), hold.begin_renewal());
        let mut data = hold.current_data().clone();
        data.finish_step(name, Some(value.clone()), finished_at);
        let (records, write) =
            (hold.engine().records(), hold.engine().records().encode(hold.id(), &data, version));

        // From here on the commit may land unseen, even if this future is dropped.
        stored.may_be_stale = true;
        stored.unconfirmed_step =
            Some(Box::new(UnconfirmedStep { version, name: name.to_owned(), value, finished_at }));
        match records
            .commit(transaction.commit(hold.id(), expected, &write, HandlerWrites::Keep))
            .await
        {
            Ok(()) => {
                hold.found_own(&mut stored, version, version);
                hold.end_renewal(renewal);
                Ok(())
            }
            Err(TransactionError::Escaped) => Err(escaped(hold, name)),
            Err(_) => {
                // A renewal finds the commit if it has landed, and otherwise keeps it from landing.
                let _ = hold.renew(&mut stored).await;
                let is_finished =
                    hold.data().step(name).is_some_and(|step| step.finished_at.is_some());
                is_finished.then_some(()).ok_or(Cause::TransactionFailed)
            }
        }
    }

    pub(crate) async fn rollback(self, name: &str) -> Result<(), Cause> {
        match within(self.hold.engine().records().timeout, self.transaction.rollback()).await {
            Some(Err(_)) => Err(escaped(self.hold, name)),
            _ => Ok(()),
        }
    }
}

fn escaped(hold: &Hold, name: &str) -> Cause {
    hold.edit(|data| data.set_progress(name, Progress::Begun { stopped_at: None }));
    Cause::Escaped
}
