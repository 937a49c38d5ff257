//! Steps, which let an interrupted handler finish with each effect once.

mod each;
mod once;
mod run;
mod undo;
mod wait;

use std::{
    any::{Any, type_name},
    fmt::Display,
    future::pending,
    time::Duration,
};

use futures_util::FutureExt;

use serde::{Serialize, de::DeserializeOwned};

use self::run::{Start, decode, halt, recall, start, visit};
pub use self::{once::OnceStep, undo::StepNames, wait::WaitStep};
pub(super) use self::{
    run::{conclude, is_inside_transaction},
    undo::{Undo, run_undos},
};
use super::attempt::{Attempt, transaction::StepTransaction};
use crate::{
    model::{
        ending::Mode,
        journal::{Kind, Name},
        rejections::Cause,
        resolution::IntoReply,
        signal::LONGEST_WAIT,
    },
    timing::millis,
};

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
/// Steps are matched by name, so each needs its own: go through a list with [`each`](Self::each). A
/// step's key is the [derived key](Attempt::derived_key) of its name. Its value is stored as JSON,
/// and every attempt, the first too, gets what that JSON decodes to.
///
/// A business failure, such as a declined card, should be a value. An `Err` is never stored, and no new
/// step starts after one.
///
/// # Errors
///
/// A step returns only its own closure's error. When the step itself cannot go on, as with a name that
/// is used twice or a value that no longer decodes, it does not return. The handler is dropped once its
/// other steps have ended, and the caller gets a [`Rejection`](crate::Rejection) that names the step and
/// the cause.
#[derive(Debug)]
pub struct Steps {
    attempt: Attempt,
    /// What the names of an item's steps start with. It is empty outside [`each`](Self::each).
    item: String,
}

impl Steps {
    pub(super) fn new(attempt: Attempt) -> Self {
        Self::of_item(attempt, String::new())
    }

    fn of_item(attempt: Attempt, item: String) -> Self {
        attempt.visits().handles += 1;
        Self { attempt, item }
    }

    /// A step that only pins a value, so that every attempt sees the same one: a price, a check, a time
    /// or a random number. It begins no work, so a refusal after it stands, and it costs no write.
    pub async fn read<T, E>(
        &self,
        name: impl Into<String>,
        read: impl AsyncFnOnce() -> Result<T, E>,
    ) -> Result<T, E>
    where
        T: Serialize + DeserializeOwned,
    {
        self.rerunnable(name.into(), Kind::Read, async |_| read().await).await
    }

    /// A call that is safe to make again, because its receiver deduplicates by the key that `run` is given.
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
        self.rerunnable(name.into(), Kind::Repeatable, run).await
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
        // A look-up may spend the key, so it is made only when the effect begins.
        let recorded = name.clone();
        OnceStep::new(
            &self.attempt,
            name,
            Box::pin(async move { run(&self.attempt.step_key(&recorded)).await }),
        )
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
            let step = match start(&self.attempt, &name, Kind::Transaction).await? {
                Start::Finished(json) => return recall(&json).map(Ok),
                Start::Run(step) => step,
                Start::LookUp(_) => return Err(Cause::KindChanged),
            };
            step.enter().await;
            let mut transaction = StepTransaction::begin(step.attempt.hold()).await?;
            let connection =
                transaction.connection().ok_or(Cause::OtherDriver(type_name::<C>()))?;
            let result = step.poll(Box::pin(async { run(connection).await })).await;
            let stored =
                result.map(|value| step.encode(&value).and_then(|json| Ok((decode(&json)?, json))));
            match stored {
                Ok(Ok((value, json))) => step.commit(transaction, json).await.map(|()| Ok(value)),
                Ok(Err(cause)) => {
                    transaction.rollback(&name).await.and(Err(Cause::ValueRefused(cause)))
                }
                Err(error) => transaction.rollback(&name).await.map(|()| Err(error)),
            }
        };
        visit(&self.attempt, &name, Kind::Transaction, step).await
    }

    /// Runs `step` for each of `items`, `concurrency` at a time, and gives their values in the list's order.
    ///
    /// An item is a pair of an id and a value. It gets `Steps` of its own, whose names and keys come from
    /// that id, and **its effects belong in those steps**. The list is pinned, so every attempt goes through the
    /// same one. See the [guide](crate::manual::many_items).
    ///
    /// # Errors
    ///
    /// With the first error in the list, once the other items have finished. The next attempt runs only
    /// what is left. Once 256 items have failed, no new one starts.
    pub fn each<Id, Item, T, E>(
        &self,
        name: impl Into<String>,
        items: impl IntoIterator<Item = (Id, Item)>,
        concurrency: usize,
        step: impl AsyncFnOnce(Self, (Id, Item)) -> Result<T, E> + Clone,
    ) -> impl Future<Output = Result<Vec<T>, E>>
    where
        Id: Serialize + DeserializeOwned,
        Item: Serialize + DeserializeOwned,
    {
        let (name, items) = (self.recorded_name(name.into()), items.into_iter().collect());
        each::run(&self.attempt, name, items, concurrency.max(1), step)
    }

    /// Waits for a [signal](crate::Engine::signal) with this `name` and `topic`, for at most `limit` from
    /// when the step is first reached. It gives the signal's value, or `None` at the deadline.
    ///
    /// The topic is whatever the sender will know, such as the provider's id. Only one operation of a scope
    /// may ever wait for it. Meanwhile the handler is dropped, and the operation holds nothing but its
    /// record. See the [guide](crate::manual::waiting).
    pub fn wait<T>(
        &self,
        name: impl Into<String>,
        topic: impl Display,
        limit: Duration,
    ) -> WaitStep<'_, T>
    where
        T: Serialize + DeserializeOwned,
    {
        WaitStep::new(
            &self.attempt,
            self.recorded_name(name.into()),
            Some(topic.to_string()),
            limit,
        )
    }

    /// A [wait](Self::wait) that nobody signals.
    pub async fn sleep(&self, name: impl Into<String>, duration: Duration) {
        WaitStep::<()>::new(&self.attempt, self.recorded_name(name.into()), None, duration).await;
    }

    /// Keeps the next attempt from starting for `pause`, as a provider's `Retry-After` asks. Call it before
    /// passing on a step's error.
    pub fn not_before(&self, pause: Duration) {
        let hold = self.attempt.hold();
        let at = hold.now() + millis(pause.min(LONGEST_WAIT));
        hold.edit_journal(|journal| journal.wakes_at = journal.wakes_at.max(Some(at)));
    }

    /// Registers what takes back the steps `names`. Call it right after them.
    ///
    /// `undo` is ordinary step code. It runs only if the operation is undone and one of those steps has
    /// happened, after the undos that were registered later. An effect that no undo names is the point of
    /// no return. See the [guide](crate::manual::undoing).
    pub fn on_undo<Fut, T, E>(
        &self,
        names: impl StepNames,
        undo: impl FnOnce(Self) -> Fut + Send + 'static,
    ) where
        Fut: Future<Output = Result<T, E>> + Send + 'static,
    {
        let names = self.make_undoable(names);
        let run = Box::new(|steps| undo(steps).map(|result| result.is_ok()).boxed());
        self.attempt.undos().push(Undo { names, item: self.item.clone(), run });
    }

    /// Says that the steps `names` leave nothing to take back, as a declined charge does, so that they are
    /// no point of no return.
    pub fn needs_no_undo(&self, names: impl StepNames) {
        self.make_undoable(names);
    }

    /// Undoes the operation, and ends it with `response`: an axum response or a [`Reply`](crate::Reply).
    ///
    /// It never returns. The decision is stored, the handler is dropped, and its undos run.
    pub async fn undo<T>(&self, response: impl IntoReply) -> T {
        let cause = match response.into_reply().and_then(|reply| self.attempt.adopt(&reply)) {
            _ if self.attempt.mode() != Mode::Resumable => Cause::NotResumable,
            _ if self.attempt.visits().is_undoing => Cause::Nested,
            Some(reply) => match undo::decide(&self.attempt, reply).await {},
            None => Cause::BadReply,
        };
        halt(&self.attempt, "undo", cause);
        pending().await
    }

    /// Declares that the step now called `to` used to be called `from`. Call it before the first step.
    ///
    /// The step keeps its old name in the journal, and so its old key. Replicas from before and after
    /// the deploy therefore agree on it, and removing this line later is another rename. An operation
    /// that ran the step under its new name, before this was declared, keeps that name.
    pub fn renamed(&self, from: impl Into<String>, to: impl Into<String>) -> &Self {
        let (from, to) =
            (self.recorded_name(from.into()).to_string(), self.item.clone() + &to.into());
        let mut visits = self.attempt.visits();
        self.attempt.hold().inspect(|data| visits.rename(data.journal.as_deref(), from, to));
        self
    }

    /// Declares that the handler no longer has this step, so that operations which ran it may go on.
    /// Call it before the first step, for as long as such operations can be unfinished.
    pub fn dropped(&self, name: impl Into<String>) -> &Self {
        let name = self.recorded_name(name.into());
        self.attempt.visits().dropped.insert(name.to_string());
        self
    }

    /// Declares that this step was added before existing ones, so that it may run in operations which
    /// have already passed its place. Call it before the first step. A step added at the end needs none.
    pub fn inserted(&self, name: impl Into<String>) -> &Self {
        let name = self.recorded_name(name.into());
        self.attempt.visits().inserted.insert(name.to_string());
        self
    }

    /// Whether this operation went past the place of the step `name` before a deploy added that step.
    ///
    /// Ask at that place. Such an operation may have been charged or shipped, so keep it on the old path:
    ///
    /// ```
    /// # async fn screen() -> std::io::Result<bool> { Ok(true) }
    /// # async fn checkout(steps: tower_idempotency::Steps) -> std::io::Result<&'static str> {
    /// if !steps.has_passed("screen") && !steps.read("screen", async || screen().await).await? {
    ///     return Ok("refused, and not charged");
    /// }
    /// # Ok("") }
    /// ```
    pub fn has_passed(&self, name: impl Into<String>) -> bool {
        let (name, visits) = (self.recorded_name(name.into()), self.attempt.visits());
        self.attempt.hold().inspect(|data| {
            let journal = data.journal.as_deref();
            journal.is_some_and(|it| {
                it.step(&name).is_none() && visits.missed_in(it, &self.item).is_some()
            })
        })
    }

    /// The attempt that these steps belong to.
    pub fn attempt(&self) -> &Attempt {
        &self.attempt
    }

    async fn rerunnable<T, E>(
        &self,
        name: String,
        kind: Kind,
        run: impl AsyncFnOnce(&str) -> Result<T, E>,
    ) -> Result<T, E>
    where
        T: Serialize + DeserializeOwned,
    {
        let name = self.recorded_name(name);
        let step = async {
            let step = match start(&self.attempt, &name, kind).await? {
                Start::Finished(json) => return recall(&json).map(Ok),
                Start::Run(step) => step,
                Start::LookUp(_) => return Err(Cause::KindChanged),
            };
            step.enter().await;
            let key = self.attempt.step_key(&name);
            match step.poll(Box::pin(async { run(&key).await })).await {
                Ok(value) => step.finish(&value).map(Ok),
                Err(error) => Ok(Err(error)),
            }
        };
        visit(&self.attempt, &name, kind, step).await
    }

    fn make_undoable(&self, names: impl StepNames) -> Vec<String> {
        let names = names.into_names().into_iter();
        let names: Vec<_> = names.map(|name| self.recorded_name(name).to_string()).collect();
        self.attempt.visits().undoable.extend(names.iter().cloned());
        names
    }

    fn recorded_name(&self, own: String) -> Name {
        let name = Name::new(&self.item, &own);
        let earlier = self.attempt.visits().renamed.get(&*name).cloned();
        let earlier = earlier.as_ref().and_then(|it| it.strip_prefix(&self.item));
        earlier.map_or(name, |own| Name::new(&self.item, own))
    }
}

impl Clone for Steps {
    fn clone(&self) -> Self {
        Self::of_item(self.attempt.clone(), self.item.clone())
    }
}

impl Drop for Steps {
    fn drop(&mut self) {
        self.attempt.visits().handles -= 1;
        self.attempt.hold().wake();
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
