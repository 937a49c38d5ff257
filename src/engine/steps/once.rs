//! A step that must not be repeated.

use std::{fmt, future::Pending, pin::Pin, time::Duration};

use futures_util::future::BoxFuture;
use serde::{Serialize, de::DeserializeOwned};

use super::run::{Start, recall, start, visit};
use crate::{
    engine::Attempt,
    model::{
        journal::{Kind, Name, Progress},
        rejections::Cause,
    },
};

type ErrorTest<'a, E> = Box<dyn FnOnce(&E) -> bool + Send + 'a>;

/// When a look-up that finds nothing shows that nothing has happened.
#[derive(Clone, Copy)]
enum LookUp {
    After(Duration),
    Voiding,
}

/// A step that must not be repeated, made by [`Steps::once`](crate::Steps::once).
///
/// Await [`or_find`](Self::or_find) to give it a look-up, or await it as it is.
#[must_use = "a step does nothing until it is awaited"]
pub struct OnceStep<'a, F, E> {
    attempt: &'a Attempt,
    name: Name,
    effect: Pin<Box<F>>,
    had_no_effect: Option<ErrorTest<'a, E>>,
}

impl<'a, F, T, E> OnceStep<'a, F, E>
where
    F: Future<Output = Result<T, E>>,
    T: Serialize + DeserializeOwned,
{
    pub(super) fn new(attempt: &'a Attempt, name: Name, effect: Pin<Box<F>>) -> Self {
        Self { attempt, name, effect, had_no_effect: None }
    }

    /// Says which errors prove that nothing was sent, such as a refused connection. After one of those
    /// the step simply runs again, with no look-up.
    pub fn no_effect_if(mut self, had_no_effect: impl FnOnce(&E) -> bool + Send + 'a) -> Self {
        self.had_no_effect = Some(Box::new(had_no_effect));
        self
    }

    /// Runs the step. If an earlier attempt left it in doubt, `find` is first asked, with the step's key,
    /// whether it happened.
    ///
    /// | `find` gives | Then |
    /// |---|---|
    /// | `Ok(Some(value))` | That is the step's value, and nothing runs. |
    /// | `Ok(None)` | The step runs, if `quiet_period` has passed since the earlier attempt stopped. Until then the caller is told when to retry. |
    /// | `Err(error)` | The step returns the error, and stays in doubt. |
    ///
    /// Make `quiet_period` longer than a call can take to show up where `find` looks. Look in the source
    /// itself, not in a search index, and never turn a failed look-up into `None`.
    pub async fn or_find(
        self,
        quiet_period: Duration,
        find: impl AsyncFnOnce(&str) -> Result<Option<T>, E>,
    ) -> Result<T, E> {
        self.with_look_up(LookUp::After(quiet_period), find).await
    }

    /// The same for a call to another service that uses this crate. `find` makes the key void if that service
    /// has no record of it, so its `None` is exact, and no quiet period is needed. The step then runs under
    /// a next key.
    pub async fn or_void(
        self,
        find: impl AsyncFnOnce(&str) -> Result<Option<T>, E>,
    ) -> Result<T, E> {
        self.with_look_up(LookUp::Voiding, find).await
    }

    async fn with_look_up(
        self,
        how: LookUp,
        find: impl AsyncFnOnce(&str) -> Result<Option<T>, E>,
    ) -> Result<T, E> {
        let key = self.attempt.step_key(&self.name);
        self.run(Some((how, Box::pin(async move { find(&key).await })))).await
    }

    async fn run(
        self,
        look_up: Option<(LookUp, Pin<Box<impl Future<Output = Result<Option<T>, E>>>>)>,
    ) -> Result<T, E> {
        let Self { attempt, name, effect, had_no_effect } = self;
        let kind = Kind::Once { has_look_up: look_up.is_some() };
        let step = async {
            let step = match (start(attempt, &name, kind).await?, look_up) {
                (Start::Finished(json), _) => return recall(&json).map(Ok),
                (Start::Run(step), _) => step,
                (Start::LookUp(_), None) => return Err(Cause::InDoubt),
                (Start::LookUp(step), Some((how, find))) => {
                    // This is measured first, because a call can land while the look-up is under way.
                    let quiet_left = match how {
                        LookUp::After(quiet_period) => {
                            attempt.hold().quiet_left(&name, quiet_period)
                        }
                        LookUp::Voiding => Duration::ZERO,
                    };
                    match step.poll(find).await {
                        Ok(Some(value)) => return step.finish(&value).map(Ok),
                        Ok(None) if quiet_left.is_zero() => {}
                        Ok(None) => return Err(Cause::QuietPeriod(quiet_left)),
                        Err(error) => return Ok(Err(error)),
                    }
                    attempt
                        .hold()
                        .edit(|data| data.note_absence(&name, matches!(how, LookUp::Voiding)));
                    step
                }
            };
            step.enter().await;
            match step.poll(effect).await {
                Ok(value) => step.finish(&value).map(Ok),
                Err(error) => {
                    if had_no_effect.is_some_and(|had_no_effect| had_no_effect(&error)) {
                        step.record(Progress::NotApplied);
                    }
                    Ok(Err(error))
                }
            }
        };
        visit(attempt, &name, kind, step).await
    }
}

/// Runs the step without a look-up. If it is interrupted, an operator must settle it.
impl<'a, F, T, E> IntoFuture for OnceStep<'a, F, E>
where
    F: Future<Output = Result<T, E>> + Send + 'a,
    T: Serialize + DeserializeOwned + Send + 'a,
    E: Send + 'a,
{
    type Output = Result<T, E>;
    type IntoFuture = BoxFuture<'a, Result<T, E>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run(None::<(_, Pin<Box<Pending<_>>>)>))
    }
}

impl<F, E> fmt::Debug for OnceStep<'_, F, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OnceStep").field("name", &&*self.name).finish_non_exhaustive()
    }
}
