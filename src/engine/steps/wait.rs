//! A step that waits for a signal or for a time, and holds nothing meanwhile.

use std::{any::type_name, convert::Infallible, fmt, future::Pending, pin::Pin, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::sleep;

use super::{
    run::{Running, Start, decode, recall, start, until_quiet, visit},
    undo::rest,
};
use crate::{
    engine::{Attempt, signals},
    model::{
        journal::{Kind, Name, Waiting},
        rejections::Cause,
        resolution::{IntoReply, Reply},
        signal::{Found, LONGEST_WAIT, Slot, TIMED_OUT},
        undo::Course,
    },
    timing::millis,
};

/// A shorter wait is spent in place, which is cheaper than coming back.
const LINGER: Duration = Duration::from_millis(100);

type Test<'a, T> = Box<dyn Fn(&T) -> bool + Send + Sync + 'a>;

/// A wait for a signal, made by [`Steps::wait`](crate::Steps::wait).
///
/// Await [`or_find`](Self::or_find) to give it a look-up, or await it as it is.
#[must_use = "a step does nothing until it is awaited"]
pub struct WaitStep<'a, T> {
    attempt: &'a Attempt,
    name: Name,
    /// `None` for a sleep.
    topic: Option<String>,
    is_across_scopes: bool,
    limit: Duration,
    ends: Test<'a, T>,
    interim: Option<Option<Reply>>,
}

impl<'a, T: Serialize + DeserializeOwned> WaitStep<'a, T> {
    pub(super) fn new(
        attempt: &'a Attempt,
        name: Name,
        topic: Option<String>,
        limit: Duration,
    ) -> Self {
        let ends = Box::new(|_: &T| true);
        Self { attempt, name, topic, is_across_scopes: false, limit, ends, interim: None }
    }

    /// Says which values end the wait, for a provider that sends "processing" before "paid". By default
    /// any value does.
    pub fn until(self, ends: impl Fn(&T) -> bool + Send + Sync + 'a) -> Self {
        Self { ends: Box::new(ends), ..self }
    }

    /// What requests get while the operation waits, in place of `WAITING`: an axum response or a
    /// [`Reply`]. It must not be an error, and it gets the header `Idempotency-State: waiting`.
    pub fn meanwhile(self, response: impl IntoReply) -> Self {
        Self { interim: Some(response.into_reply()), ..self }
    }

    /// Takes its signal from [`Engine::signal_across_scopes`](crate::Engine::signal_across_scopes), for a
    /// webhook that does not know the scope. Use it only for a topic that no caller can choose.
    pub fn across_scopes(self) -> Self {
        Self { is_across_scopes: true, ..self }
    }

    /// Waits, and also asks `find` once in `every`, and once more before the wait is closed. So a lost
    /// webhook is never reported as a timeout.
    ///
    /// `find` gives `None` while the provider has no answer. Its error is no answer either: the wait goes on
    /// or, if it was about to be closed, the step returns the error and stays open.
    pub async fn or_find<E>(
        self,
        every: Duration,
        find: impl AsyncFnOnce() -> Result<Option<T>, E>,
    ) -> Result<Option<T>, E> {
        self.run(Some(every), Some(Box::pin(async move { find().await }))).await
    }

    async fn run<E>(
        self,
        every: Option<Duration>,
        find: Option<Pin<Box<impl Future<Output = Result<Option<T>, E>>>>>,
    ) -> Result<Option<T>, E> {
        let step = async {
            let result = match start(self.attempt, &self.name, Kind::Wait).await? {
                Start::Finished(result) => result,
                Start::Run(step) => match self.wait(&step, every, find).await? {
                    Ok(result) => step.finish_with(result),
                    Err(error) => return Ok(Err(error)),
                },
                Start::LookUp(_) => return Err(Cause::KindChanged),
            };
            (result != TIMED_OUT).then(|| recall(&result)).transpose().map(Ok)
        };
        visit(self.attempt, &self.name, Kind::Wait, step).await
    }

    /// Gives the wait's result, unless the operation is parked first.
    async fn wait<E>(
        &self,
        step: &Running<'_>,
        every: Option<Duration>,
        mut find: Option<Pin<Box<impl Future<Output = Result<Option<T>, E>>>>>,
    ) -> Result<Result<Bytes, E>, Cause> {
        let (attempt, hold) = (self.attempt, self.attempt.hold());
        let interim = self.check()?;
        let next_poll = || every.map(|every| hold.now().saturating_add(millis(every.max(LINGER))));
        let mut waiting = step
            .enter_wait(Waiting {
                topic: self.topic.clone(),
                is_across_scopes: self.is_across_scopes,
                deadline: hold.now() + millis(self.limit),
                next_poll: next_poll(),
            })
            .await;
        loop {
            let is_given_up = match attempt.course() {
                Course::UndoAsked(_) => {
                    step.idle(rest(attempt)).await;
                    continue;
                }
                course => course.is_back(),
            };
            if is_given_up {
                // The decision is in the store before the wait is closed for it.
                hold.until_saved().await;
            }
            let is_over = is_given_up || hold.now() >= waiting.deadline;
            let is_to_ask =
                every.is_some() && (is_over || waiting.next_poll.is_none_or(|at| hold.now() >= at));
            let mut found = self.visit_slot(&waiting, None).await?;
            if let Found::Ended(result) = found {
                return Ok(Ok(result));
            }
            // An undecodable signal may say "paid", so it is never passed over as a timeout.
            let mut result =
                (is_given_up || is_over && found == Found::Nothing).then_some(TIMED_OUT);
            if is_to_ask {
                // A closure is called only once, so a second question is for the next attempt.
                let Some(find) = find.take() else { return Err(self.park(hold.now(), interim)) };
                match step.poll(find).await {
                    Ok(Some(value)) if (self.ends)(&value) => {
                        result = Some(step.encode(&value).map_err(Cause::ValueRefused)?);
                    }
                    Ok(_) => {}
                    Err(error) if is_over => return Ok(Err(error)),
                    Err(_) => {
                        tracing::warn!(id = ?attempt.id(), step = &*self.name, "a wait's look-up failed")
                    }
                }
                waiting.next_poll = next_poll();
                step.update_wait(waiting.clone());
            }
            if result.is_some() {
                found = self.visit_slot(&waiting, result.as_ref()).await?;
            }
            match found {
                Found::Ended(result) => return Ok(Ok(result)),
                Found::Undecodable => return Err(Cause::SignalUndecodable(type_name::<T>())),
                Found::AnotherWaiter | Found::Nothing => {}
            }

            let wakes_at = waiting
                .next_poll
                .filter(|_| every.is_some())
                .into_iter()
                .chain(attempt.deadline())
                .fold(waiting.deadline, u64::min);
            let left = Duration::from_millis(wakes_at.saturating_sub(hold.now()));
            attempt.visits().wakes.insert(self.name.to_string(), (wakes_at, interim.clone()));
            let is_quiet = step.idle(async {
                tokio::select! {
                    biased;
                    () = sleep(left) => false,
                    () = until_quiet(attempt), if left > LINGER => true,
                }
            });
            if is_quiet.await && !attempt.course().is_back() {
                return Err(self.park(wakes_at, interim));
            }
        }
    }

    /// Refuses what could never work, and gives the interim response as it is stored.
    fn check(&self) -> Result<Option<Bytes>, Cause> {
        if self.limit > LONGEST_WAIT || self.limit.is_zero() && self.topic.is_some() {
            return Err(Cause::BadDeadline);
        }
        if !self.attempt.can_come_back() {
            return Err(Cause::CannotWait);
        }
        if let Some(topic) = &self.topic {
            Slot::new(self.name.own(), topic).id("", None).map_err(Cause::BadTopic)?;
        }
        let Some(reply) = &self.interim else { return Ok(None) };
        let reply = reply.as_ref().filter(|reply| !reply.is_error);
        reply.and_then(|reply| self.attempt.adopt(reply)).map(Some).ok_or(Cause::BadReply)
    }

    /// Looks for a signal. If there is none, the wait ends with `otherwise`, or goes on.
    async fn visit_slot(
        &self,
        waiting: &Waiting,
        otherwise: Option<&Bytes>,
    ) -> Result<Found, Cause> {
        let Some(topic) = &waiting.topic else {
            return Ok(otherwise.cloned().map_or(Found::Nothing, Found::Ended));
        };
        let (waiter, empty) = (self.attempt.id(), Slot::new(self.name.own(), topic));
        let scope = (!waiting.is_across_scopes).then(|| waiter.scope());
        let id = empty.id(waiter.namespace(), scope).map_err(Cause::BadTopic)?;
        let ends = |json: &[u8]| decode(json).ok().map(|value| (self.ends)(&value));
        let records = self.attempt.hold().engine().records();
        let visited =
            signals::update(records, &id, &empty, |slot| slot.visit(waiter, ends, otherwise));
        match visited.await.map_err(|_| Cause::SlotUnavailable)?.0 {
            // Whoever gives up needs nothing from a slot that was never theirs.
            Found::AnotherWaiter if self.attempt.course().is_back() => Ok(Found::Ended(TIMED_OUT)),
            Found::AnotherWaiter => Err(Cause::TopicTaken),
            found => Ok(found),
        }
    }

    /// Has the operation woken for the first of the waits that its handler is at.
    fn park(&self, wakes_at: u64, interim: Option<Bytes>) -> Cause {
        let visits = self.attempt.visits();
        // What has gone wrong beside the wait is tried again without waiting for it.
        if visits.failed().is_some() || visits.halt.is_some() {
            return Cause::Waiting;
        }
        let others =
            || visits.wakes.iter().filter(|(name, _)| **name != *self.name && visits.is_at(name));
        let wakes_at = others().map(|(_, (at, _))| *at).fold(wakes_at, u64::min);
        let interim = interim.or_else(|| others().find_map(|(_, (_, interim))| interim.clone()));
        self.attempt.hold().edit_journal(|journal| {
            journal.wakes_at = Some(journal.wakes_at.map_or(wakes_at, |at| at.min(wakes_at)));
            journal.interim = journal.interim.take().or(interim);
        });
        Cause::Waiting
    }
}

/// Waits without a look-up. It gives the signal's value, or `None` at the deadline.
impl<'a, T: Serialize + DeserializeOwned + Send + 'a> IntoFuture for WaitStep<'a, T> {
    type Output = Option<T>;
    type IntoFuture = BoxFuture<'a, Option<T>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async {
            let Ok(value) = self.run::<Infallible>(None, None::<Pin<Box<Pending<_>>>>).await;
            value
        })
    }
}

impl<T> fmt::Debug for WaitStep<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WaitStep").field("name", &&*self.name).finish_non_exhaustive()
    }
}
