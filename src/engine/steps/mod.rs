//! Steps, which let an interrupted handler finish with each effect once.

mod once;
mod run;

use std::any::{Any, type_name};

use serde::{Serialize, de::DeserializeOwned};

pub use self::once::OnceStep;
use self::run::{Start, or_halt, start};
use super::{attempt::Attempt, halt::Cause, hold::StepTransactionError, record::Kind};

/// Runs the effects of a [resumable](crate::IdempotencyLayer::resumable) handler or job.
///
/// After a crash, a panic, a timeout or an error, a retry enters the handler again. Each step that has
/// finished then returns its stored value without running, so the handler goes on where it stopped.
///
/// ```
/// use std::{io, time::Duration};
/// use tower_idempotency::Steps;
///
/// # async fn reserve(_: &str) -> io::Result<()> { Ok(()) }
/// # async fn charge(_: &str) -> io::Result<u64> { Ok(1) }
/// # async fn find_charge(_: &str) -> io::Result<Option<u64>> { Ok(None) }
/// async fn checkout(steps: Steps) -> io::Result<u64> {
///     steps.repeatable("reserve", async |key| reserve(key).await).await?;
///     steps
///         .once("charge", async |key| charge(key).await)
///         .or_find(Duration::from_secs(120), async |key| find_charge(key).await)
///         .await
/// }
/// ```
///
/// With axum it is an extractor, and elsewhere it comes from [`Attempt::steps`].
///
/// # Names, keys and values
///
/// Steps are matched by name, so each needs its own, and they may run in loops or side by side. A
/// step's key is the [derived key](Attempt::derived_key) of its name. Its value is stored as JSON. A
/// business failure, such as a declined card, should be a value: an `Err` is never stored.
///
/// # Errors
///
/// A step returns only its own closure's error. When the step itself cannot go on, as with a name that
/// is used twice or a value that no longer decodes, it does not return. The handler is dropped once its
/// other steps have ended, and the caller gets a [`Rejection`](crate::Rejection) that names the step and
/// the cause. So await steps in the handler, and not in a task that outlives it.
#[derive(Clone, Debug)]
pub struct Steps(Attempt);

impl Attempt {
    /// The steps of this attempt. They run only on a resumable layer or engine.
    pub fn steps(&self) -> Steps {
        Steps(self.clone())
    }
}

impl Steps {
    /// A step that is safe to run again: a call that its receiver deduplicates by the key that `run` is
    /// given, or a read, a time or a random value that later attempts must see unchanged.
    ///
    /// If it is interrupted or fails, the next attempt runs it again, with the same key.
    pub async fn repeatable<T, E>(
        &self,
        name: impl Into<String>,
        run: impl AsyncFnOnce(&str) -> Result<T, E>,
    ) -> Result<T, E>
    where
        T: Serialize + DeserializeOwned,
    {
        let name = self.recorded_name(name.into());
        let step = async {
            let step = match start(&self.0, &name, Kind::Repeatable).await? {
                Start::Finished(value) => return Ok(Ok(value)),
                Start::Run(step) => step,
                Start::LookUp(_) => return Err(Cause::KindChanged),
            };
            step.enter().await;
            let key = self.0.derived_key(&name);
            match step.poll(Box::pin(async { run(&key).await })).await {
                Ok(value) => step.finish(value).map(Ok),
                Err(error) => Ok(Err(error)),
            }
        };
        or_halt(&self.0, &name, step).await
    }

    /// A step that must not be repeated, such as a charge at a provider without idempotency keys. Send
    /// the key that `run` is given as the call's reference, so that a look-up can find it.
    ///
    /// Its intent is stored before it runs. If it is interrupted or fails, it is in doubt, and runs again
    /// only after its [look-up](OnceStep::or_find) or an operator has said that it did not happen.
    pub fn once<T, E>(
        &self,
        name: impl Into<String>,
        run: impl AsyncFnOnce(&str) -> Result<T, E>,
    ) -> OnceStep<'_, impl Future<Output = Result<T, E>>, E>
    where
        T: Serialize + DeserializeOwned,
    {
        let name = self.recorded_name(name.into());
        let key = self.0.derived_key(&name);
        OnceStep::new(&self.0, name, Box::pin(async move { run(&key).await }))
    }

    /// A step that writes to the store's own SQL database. Its writes and its value commit
    /// together, so after an interruption or an error it simply runs again.
    ///
    /// `C` is what the store's driver lends, such as `PgConnection` or `SqliteConnection`. Do not commit
    /// or roll it back; an `Err` rolls back. The lease is not renewed while the step runs, so keep it well
    /// under half of the lease.
    pub async fn transaction<C: Any, T, E>(
        &self,
        name: impl Into<String>,
        run: impl AsyncFnOnce(&mut C) -> Result<T, E>,
    ) -> Result<T, E>
    where
        T: Serialize + DeserializeOwned,
    {
        let name = self.recorded_name(name.into());
        let step = async {
            let step = match start(&self.0, &name, Kind::Transaction).await? {
                Start::Finished(value) => return Ok(Ok(value)),
                Start::Run(step) => step,
                Start::LookUp(_) => return Err(Cause::KindChanged),
            };
            step.enter().await;
            let mut transaction = step.attempt.hold().begin_step().await?;
            let connection =
                transaction.connection().ok_or(Cause::OtherDriver(type_name::<C>()))?;
            let result = step.poll(Box::pin(async { run(connection).await })).await;
            let encoded = result.as_ref().ok().map(|value| step.encode(value));
            match encoded {
                Some(Ok(json)) => step.commit(transaction, json).await?,
                Some(Err(cause)) => {
                    transaction.rollback(&name).await?;
                    return Err(Cause::ValueRefused(cause));
                }
                None => transaction.rollback(&name).await?,
            }
            Ok(result)
        };
        or_halt(&self.0, &name, step).await
    }

    /// Declares that the step now called `to` used to be called `from`. Call it before the first step.
    ///
    /// The step keeps its old name in the journal, and so its old key. Replicas from before and after
    /// the deploy therefore agree on it, and removing this line later is another rename. An operation
    /// that ran the step under its new name, before this was declared, keeps that name.
    pub fn renamed(&self, from: impl Into<String>, to: impl Into<String>) -> &Self {
        let (from, to) = (self.recorded_name(from.into()), to.into());
        let mut visits = self.0.visits();
        self.0.hold().inspect(|data| visits.rename(data.steps(), from, to));
        self
    }

    /// Declares that the handler no longer has this step, so that operations which ran it may go on.
    /// Call it before the first step, for as long as such operations can be unfinished.
    pub fn dropped(&self, name: impl Into<String>) -> &Self {
        let name = self.recorded_name(name.into());
        self.0.visits().dropped.insert(name);
        self
    }

    /// Declares that this step was added before existing ones, so that it may run in operations which
    /// have already passed its place. Call it before the first step. A step added at the end needs none.
    pub fn inserted(&self, name: impl Into<String>) -> &Self {
        let name = self.recorded_name(name.into());
        self.0.visits().inserted.insert(name);
        self
    }

    /// The attempt that these steps belong to.
    pub fn attempt(&self) -> &Attempt {
        &self.0
    }

    fn recorded_name(&self, name: String) -> String {
        self.0.visits().renamed.get(&name).cloned().unwrap_or(name)
    }
}

impl From<StepTransactionError> for Cause {
    fn from(error: StepTransactionError) -> Self {
        match error {
            StepTransactionError::NotOffered => Self::NoTransactions,
            StepTransactionError::Store => Self::TransactionFailed,
            StepTransactionError::Escaped => Self::Escaped,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{hint::black_box, time::Duration};

    use super::*;

    const LARGE: usize = 16 << 10;

    async fn large<T>() -> Result<T, ()> {
        let state = [0u8; LARGE];
        tokio::task::yield_now().await;
        black_box(&state);
        Err(())
    }

    #[test]
    fn a_step_holds_no_copies_of_its_closures_future() {
        fn size<F>(_: impl FnOnce(&'static Steps) -> F) -> usize {
            size_of::<F>()
        }
        let sizes = [
            size(|steps| steps.repeatable("a", async |_| large::<()>().await)),
            size(|steps| steps.transaction("a", async |(): &mut ()| large::<()>().await)),
            size(|steps| {
                let once = steps.once("a", async |_| large::<()>().await);
                once.or_find(Duration::ZERO, async |_| large().await)
            }),
        ];
        assert!(sizes.iter().all(|&size| size < LARGE), "{sizes:?} bytes");
    }
}
