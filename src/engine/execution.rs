//! Claims, runs and settles one attempt, in a task that outlives its caller.
//!
//! Servers drop a request's future when its client goes. Between a claim and its outcome, that would
//! leave the effect half done.
//!
//! Not even the first poll is made in the caller's future. A handler would then see the caller's
//! task-locals until it first waited, and what counts as an await would depend on the caller's budget.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::Poll,
};

use bytes::Bytes;
use tokio::sync::oneshot;
use tracing::{Instrument, Span};

use super::{
    attempt::{Attempt, hold::Settled},
    limits::Permit,
    single_flight::Leader,
    steps,
    telemetry::{self, spans},
};
use crate::{
    decision::{Decision, Reason},
    model::{
        end::{Answer, End, Outcome},
        ending::{Effect, Ending, Exit, Stop},
        record::Reading,
        rejections::{self, Cause},
        request::Request,
        undo::Course,
    },
    rejection::Rejection,
    store::Written,
};

/// A handler with its request, or a job's closure.
pub(crate) trait Work: Send + Sized + 'static {
    type Output: Send + 'static;

    /// What to compare with the `recorded` request, if that is not the operation's own request.
    fn request_for(&self, recorded: &Request) -> Option<Request> {
        let _ = recorded;
        None
    }

    /// Performs the attempt. A stream answers `caller` with its head, and finishes when it ends.
    fn run(
        self,
        attempt: Attempt,
        caller: &mut Caller<Self>,
    ) -> impl Future<Output = Finished<Self::Output>> + Send;
}

/// Work that has ended, and whose outcome is not recorded yet.
pub(crate) struct Finished<T> {
    pub(crate) end: End,
    /// What retries will get, if the outcome is committed.
    pub(crate) reply: Bytes,
    pub(crate) delivery: Delivery<T>,
}

impl<T> Finished<T> {
    pub(crate) fn without_answer(end: End) -> Self {
        Self { end, reply: Bytes::new(), delivery: Delivery::Nothing }
    }
}

/// What the first caller is given once the outcome is recorded.
pub(crate) enum Delivery<T> {
    Whole(T),
    /// Forwards the end of a stream. Dropping it breaks the stream instead.
    EndOfStream(Box<dyn FnOnce() + Send>),
    /// The reply that the handler gave when it decided to undo.
    Reply(Bytes),
    /// The request is at fault, and what the work answered does not stand.
    Rejection(Rejection),
    /// The work left nothing to give, so the engine answers with a rejection.
    Nothing,
}

/// The request that started an attempt. It may have gone, and is answered at most once.
pub(crate) struct Caller<W: Work>(Option<oneshot::Sender<Reported<W>>>);

pub(super) enum Reported<W: Work> {
    Ran(W::Output),
    Undone(Bytes),
    Rejected(Rejection),
    /// Another request got to the key first. The work comes back unrun, with what was there.
    LostRace(Box<(W, Reading)>),
}

impl<W: Work> Caller<W> {
    pub(super) fn new() -> (Self, oneshot::Receiver<Reported<W>>) {
        let (sender, receiver) = oneshot::channel();
        (Self(Some(sender)), receiver)
    }

    pub(crate) fn answer(&mut self, output: W::Output) {
        self.send(Reported::Ran(output));
    }

    pub(super) fn send(&mut self, answer: Reported<W>) {
        if let Some(sender) = self.0.take() {
            // A caller that has gone finds the outcome in the store when it retries.
            let _ = sender.send(answer);
        }
    }
}

/// An attempt that `decide` has allowed, and that has written nothing yet.
pub(super) struct Execution {
    pub(super) attempt: Attempt,
    /// It is reported only if the claim is won.
    pub(super) decision: Decision,
    pub(super) is_by_finisher: bool,
    pub(super) span: Span,
    pub(super) permit: Permit,
    /// For the requests with the same key that wait to hear what the claim finds.
    pub(super) leader: Leader,
}

impl Execution {
    /// Spawns the attempt. Its answer is missing only if its runtime shuts down or the store panics.
    pub(super) fn spawn<W: Work>(self, work: W) -> impl Future<Output = Option<Reported<W>>> {
        let (caller, answer) = Caller::new();
        // Boxed, because tokio would copy all of it many times on the way into its task.
        tokio::spawn(Box::pin(self.run(work, caller).in_current_span()));
        async { answer.await.ok() }
    }

    async fn run<W: Work>(mut self, work: W, mut caller: Caller<W>) {
        let hold = self.attempt.hold();
        match hold.acquire().await {
            Ok(Written::Applied) => {
                self.leader.resign();
                telemetry::decided(&self.span, self.decision);
                if self.decision.reason() == Reason::Interrupted {
                    telemetry::resumed(if self.is_by_finisher { "finisher" } else { "retry" });
                }
            }
            Ok(lost) => {
                let reading = hold.engine().records().reading_after(hold.id(), lost);
                self.leader.share(&reading);
                // The caller may claim again at once, and needs the permit for that.
                drop(self.permit);
                caller.send(match reading {
                    Ok(reading) => Reported::LostRace(Box::new((work, reading))),
                    Err(rejection) => {
                        // The caller reads what is left of an upload, if the work has let go of it.
                        drop(work);
                        Reported::Rejected(rejection)
                    }
                });
                return Box::pin(hold.remove_own_parts()).await;
            }
            Err(error) => {
                let may_have_landed = !error.changed_nothing();
                let rejection = rejections::store_unavailable(error);
                self.leader.share(&Err(rejection.clone()));
                // The work holds the request and the inner service's readiness, and a withdrawal may take long.
                drop(work);
                caller.send(Reported::Rejected(rejection));
                if may_have_landed {
                    // Rare paths are boxed, here and below, to keep the task of every request small.
                    Box::pin(hold.withdraw()).await;
                } else {
                    Box::pin(hold.remove_own_parts()).await;
                }
                return;
            }
        }
        pin!(perform(&self.attempt, work, caller)).instrument(spans::attempt(&self.attempt)).await;
    }
}

/// Runs and settles an attempt that holds its key.
pub(super) async fn perform<W: Work>(attempt: &Attempt, work: W, mut caller: Caller<W>) -> Outcome {
    // In a block, so that the task keeps no room for these while it settles.
    let (Finished { end: End { outcome, answer, .. }, reply, delivery }, has_lapsed) = {
        let mut ended = {
            let handler = pin!(work.run(attempt.clone(), &mut caller));
            attempt.note_start();
            attempt.hold().supervise(pin!(until_halted(attempt, handler))).await.flatten()
        };
        if matches!(ended, Err(Stop::Halted))
            && attempt.halted_by().is_some_and(|it| it.cause == Cause::TurningBack)
        {
            ended = Box::pin(undo(attempt)).await;
        }
        let has_lapsed = matches!(ended, Err(Stop::LeaseLapsed));
        (ended.unwrap_or_else(|stop| stopped(attempt, stop)), has_lapsed)
    };
    let settled = attempt.hold().finish(outcome, reply).await;
    count(attempt, outcome, settled.effect, has_lapsed || settled.is_lost);
    // Before the answer, since a process that runs one job may exit then.
    if attempt.hold().has_spent_parts() {
        Box::pin(attempt.hold().remove_spent_parts()).await;
    }
    tell(caller, attempt, answer, delivery, &settled);
    // The caller does not wait while a write that has failed is retried.
    if let Some(write) = settled.unwritten {
        Box::pin(attempt.hold().keep_writing(*write)).await;
    }
    outcome
}

/// Runs the undos in place of the handler.
async fn undo<T>(attempt: &Attempt) -> Result<Finished<T>, Stop> {
    let undos = pin!(steps::run_undos(attempt));
    let ending = attempt.hold().supervise(pin!(until_halted(attempt, undos))).await.flatten()?;
    let end = attempt.end(ending);
    Ok(match attempt.hold().inspect(|data| data.course().clone()) {
        Course::Undoing(Some(reply)) if end.outcome.stores_reply() => {
            Finished { end, reply: reply.clone(), delivery: Delivery::Reply(reply) }
        }
        _ => Finished::without_answer(end),
    })
}

/// Polls `handler`, until it ends or one of its steps has halted it.
pub(super) fn until_halted<F: Future>(
    attempt: &Attempt,
    mut handler: Pin<&mut F>,
) -> impl Future<Output = Result<F::Output, Stop>> {
    poll_fn(move |cx| match handler.as_mut().poll(cx) {
        Poll::Pending if attempt.must_stop() => Poll::Ready(Err(Stop::Halted)),
        poll => poll.map(Ok),
    })
}

fn stopped<T>(attempt: &Attempt, stop: Stop) -> Finished<T> {
    Finished::without_answer(attempt.end(Ending::without_status(Exit::Stopped(stop))))
}

/// Counts an attempt's end in the metrics, and against its scope's budget.
fn count(attempt: &Attempt, outcome: Outcome, effect: Effect, has_lost_lease: bool) {
    let (engine, id) = (attempt.hold().engine(), attempt.id());
    if has_lost_lease {
        telemetry::lease_lost(id);
    }
    if !matches!(outcome, Outcome::Interrupted | Outcome::Waiting) {
        telemetry::attempt_ended(effect);
    }
    if let (Some(budget), Effect::None | Effect::Unknown) = (engine.settings().budget, effect)
        && outcome != Outcome::Waiting
    {
        engine.0.budgets.spend(budget, id);
    }
}

/// Answers the caller of an attempt that has ended. What the store has made of the last write comes first.
fn tell<W: Work>(
    mut caller: Caller<W>,
    attempt: &Attempt,
    answer: Answer,
    delivery: Delivery<W::Output>,
    settled: &Settled,
) {
    let is_heard = settled.rejection.is_none() && attempt.halted_by().is_none();
    let mut answer = settled.rejection.clone().map_or(answer, Answer::Instead);
    if matches!(answer, Answer::OwnIfRecorded) && settled.unwritten.is_some() {
        answer = Answer::Instead(rejections::interrupted(None));
    }
    // Nothing goes on from an attempt that holds no key, and no record makes its retry safe.
    if attempt.is_dry_run() && settled.effect == Effect::Unknown {
        answer = match delivery {
            Delivery::Whole(_) | Delivery::EndOfStream(_) if is_heard => Answer::Own,
            _ => Answer::Instead(rejections::unrecorded(attempt.halted_by())),
        };
    }
    match (answer, delivery) {
        (Answer::Instead(rejection), _) => caller.send(Reported::Rejected(rejection)),
        (Answer::Unfinished, _) | (_, Delivery::Nothing) => {
            caller.send(Reported::Rejected(attempt.hold().unfinished()))
        }
        (_, Delivery::Whole(output)) => caller.answer(output),
        (_, Delivery::EndOfStream(forward)) => forward(),
        (_, Delivery::Reply(reply)) => caller.send(Reported::Undone(reply)),
        (_, Delivery::Rejection(rejection)) => caller.send(Reported::Rejected(rejection)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Nothing;

    impl Work for Nothing {
        type Output = ();

        async fn run(self, attempt: Attempt, _: &mut Caller<Self>) -> Finished<()> {
            Finished::without_answer(attempt.end(Ending::SUCCESS))
        }
    }

    /// Each first run allocates this future and moves it into place, which is why rare paths are boxed.
    #[test]
    fn the_task_of_an_attempt_stays_small() {
        fn size<F>(_: impl FnOnce(Execution, Nothing, Caller<Nothing>) -> F) -> usize {
            size_of::<F>()
        }
        let size = size(Execution::run);
        assert!(size <= 1280, "{size} bytes");
    }
}
