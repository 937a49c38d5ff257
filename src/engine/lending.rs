//! Lends a handler the transaction that holds its record.

use std::{
    any::{Any, type_name},
    fmt,
    ops::{Deref, DerefMut},
};

use tokio::sync::{OwnedMappedMutexGuard, OwnedMutexGuard};

use super::{attempt::Attempt, hold::Shareable};

/// The transaction that holds the attempt's record in transactional mode, on any database driver.
///
/// It dereferences to `C`, the type that the store lends. What the handler writes through it commits
/// together with the record, or not at all. **Effects outside this database are not covered**: after
/// a crash they would run again.
///
/// Do not commit or roll it back; the response decides. With axum it is an extractor, and elsewhere it
/// comes from [`Attempt::shared_transaction`].
pub struct SharedTransaction<C>(OwnedMappedMutexGuard<Option<Shareable>, C>);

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

/// Why an [`Attempt`] has no transaction to lend. The message names the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("there is no transaction to lend, because {0}")]
pub struct TransactionUnavailable(Cause);

#[derive(Clone, Debug, thiserror::Error)]
enum Cause {
    #[error("the layer or engine is not in transactional mode")]
    NotTransactional,
    #[error("it is borrowed")]
    Borrowed,
    #[error("the attempt is over")]
    Over,
    #[error("the store's driver does not lend a `{0}`")]
    OtherDriver(&'static str),
}

impl Attempt {
    /// Borrows the transaction that holds this attempt's record. Drop it before the handler returns.
    ///
    /// # Errors
    ///
    /// Outside transactional mode, while it is already borrowed, after the attempt, and if the store
    /// lends another type than `C`.
    pub fn shared_transaction<C: Any>(
        &self,
    ) -> Result<SharedTransaction<C>, TransactionUnavailable> {
        let slot = self.hold().transaction_slot();
        let slot = slot.ok_or(TransactionUnavailable(Cause::NotTransactional))?;
        let guard = slot.try_lock_owned().map_err(|_| TransactionUnavailable(Cause::Borrowed))?;
        OwnedMutexGuard::try_map(guard, |slot| slot.as_mut()?.get().connection().downcast_mut())
            .map(SharedTransaction)
            .map_err(|slot| match *slot {
                Some(_) => TransactionUnavailable(Cause::OtherDriver(type_name::<C>())),
                None => TransactionUnavailable(Cause::Over),
            })
    }
}
