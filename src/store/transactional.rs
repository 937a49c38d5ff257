//! Writing a record in the same database transaction as the application's own rows.

use std::{any::Any, fmt, sync::Arc};

use async_trait::async_trait;

use super::{RecordId, Store, StoreError, Version, Write, Written};

/// A store that can hold a key with an open transaction, which is what transactional mode needs.
///
/// An implementation promises that:
///
/// - of all the claims on one id at one version, in a transaction or not, at most one is applied;
/// - while the transaction is open, other writes to the id are answered [`Written::Locked`] without
///   waiting, and reads do not see the claim;
/// - the id is free again as soon as the transaction rolls back, or its process dies.
#[async_trait]
#[diagnostic::on_unimplemented(
    note = "transactional mode needs a PostgreSQL store: `PostgresStore` or `DriverStore`"
)]
pub trait TransactionalStore: Store {
    /// Begins a transaction and writes `claim` in it: over the `expected` version, or, if that is
    /// `None`, where there is no entry.
    ///
    /// If this future is dropped or fails, the transaction is rolled back.
    async fn claim_in_transaction(
        &self,
        id: &RecordId,
        expected: Option<Version>,
        claim: &Write,
    ) -> Result<TransactionClaim, StoreError>;
}

#[async_trait]
impl<S: TransactionalStore + ?Sized> TransactionalStore for Arc<S> {
    async fn claim_in_transaction(
        &self,
        id: &RecordId,
        expected: Option<Version>,
        claim: &Write,
    ) -> Result<TransactionClaim, StoreError> {
        S::claim_in_transaction(self, id, expected, claim).await
    }
}

/// What became of [`TransactionalStore::claim_in_transaction`].
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub enum TransactionClaim {
    /// The claim is written in this transaction.
    Held(Box<dyn OpenTransaction>),
    /// Another write got there first: a mismatch, or [`Written::Locked`]. The transaction has ended.
    Lost(Written),
}

/// A transaction that a handler writes in. Dropping it rolls it back.
#[async_trait]
pub trait OpenTransaction: Send + 'static {
    /// What the handler runs its statements on: the driver's own connection or transaction.
    fn connection(&mut self) -> &mut (dyn Any + Send);

    /// Writes `record` under `id`, over the `expected` version, and commits.
    ///
    /// If the entry has another version, the whole transaction is rolled back.
    async fn commit(
        self: Box<Self>,
        id: &RecordId,
        expected: Version,
        record: &Write,
        writes: HandlerWrites,
    ) -> Result<(), TransactionError>;

    /// Undoes everything. Once this has been polled, the rollback goes on even if it is dropped.
    ///
    /// # Errors
    ///
    /// Only with [`TransactionError::Escaped`]. A transaction whose connection is lost never commits.
    async fn rollback(self: Box<Self>) -> Result<(), TransactionError>;
}

impl fmt::Debug for dyn OpenTransaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OpenTransaction").finish_non_exhaustive()
    }
}

/// Whether a commit includes what the handler wrote.
///
/// The list is closed on purpose: a store must not guess what a new case would mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum HandlerWrites {
    /// They commit with the record.
    Keep,
    /// They are undone, and the record commits alone. This must work after a failed statement too.
    Undo,
}

/// Why a transaction did not end as it was asked to.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TransactionError {
    /// It is certain that nothing was committed.
    #[error("the transaction was rolled back")]
    RolledBack(#[source] StoreError),
    /// The record and the handler's writes were both committed, or neither was.
    #[error("the database did not confirm the commit")]
    InDoubt(#[source] StoreError),
    /// The handler ended the transaction itself, so its writes may stand without a record.
    #[error("the handler ended the transaction itself")]
    Escaped,
}
