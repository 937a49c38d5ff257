//! What handlers see of each database driver's transaction.

use std::ops::{Deref, DerefMut};

use sqlx::PgConnection;

use crate::{Attempt, SharedTransaction, TransactionUnavailable};

/// The transaction that holds the attempt's record, in transactional mode.
///
/// What the handler writes through it commits together with the record, or not at all. **Effects
/// outside this database are not covered**: after a crash they would run again.
///
/// It dereferences to the connection. Do not commit or roll it back; the response decides. With axum
/// it is an extractor, and elsewhere it comes from [`Attempt::transaction`].
///
/// ```
/// use tower_idempotency::Transaction;
///
/// async fn pay(mut transaction: Transaction) -> Result<(), sqlx::Error> {
///     sqlx::query("INSERT INTO payments (amount) VALUES (100)").execute(&mut *transaction).await?;
///     Ok(())
/// }
/// ```
#[derive(Debug)]
pub struct Transaction(SharedTransaction<PgConnection>);

impl Deref for Transaction {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        &self.0
    }
}

impl DerefMut for Transaction {
    fn deref_mut(&mut self) -> &mut PgConnection {
        &mut self.0
    }
}

impl Attempt {
    /// Borrows the transaction that holds this attempt's record. Drop it before the handler returns.
    ///
    /// # Errors
    ///
    /// Outside transactional mode, while it is already borrowed, and after the attempt.
    pub fn transaction(&self) -> Result<Transaction, TransactionUnavailable> {
        self.shared_transaction().map(Transaction)
    }
}

#[cfg(feature = "axum")]
impl<S: Sync> axum::extract::FromRequestParts<S> for Transaction {
    type Rejection = crate::layer::ExtractError;

    async fn from_request_parts(
        head: &mut http::request::Parts,
        state: &S,
    ) -> Result<Self, Self::Rejection> {
        SharedTransaction::from_request_parts(head, state).await.map(Self)
    }
}
