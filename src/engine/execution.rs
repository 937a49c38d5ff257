//! Claims, runs and settles one attempt, in a task that outlives its caller.
//!
//! Servers drop a request's future when its client goes. Between a claim and its outcome, that would
//! leave the effect half done.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::Poll,
};

use tracing::{Instrument, Span};

use super::{
    attempt::Attempt,
    first_calls::Leader,
    operations::Permit,
    outcome::{Effect, Ending, Exit, Outcome, Stop},
    record::Doubt,
    rejections, telemetry,
    work::{Answer, Caller, Delivery, Finished, Work},
};
use crate::{
    decision::{Decision, Reason},
    store::Written,
};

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
    pub(super) fn spawn<W: Work>(self, work: W) -> impl Future<Output = Option<Answer<W>>> {
        let (caller, answer) = Caller::new();
        tokio::spawn(self.run(work, caller).in_current_span());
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
                let reading = hold.context().records.reading_after(hold.id(), lost);
                self.leader.share(&reading);
                // The caller may claim again at once, and needs the permit for that.
                drop(self.permit);
                return caller.send(match reading {
                    Ok(reading) => Answer::LostRace(Box::new((work, reading))),
                    Err(rejection) => {
                        // The caller reads what is left of an upload, if the work has let go of it.
                        drop(work);
                        Answer::Rejected(rejection)
                    }
                });
            }
            Err(error) => {
                let may_have_landed = !error.changed_nothing();
                let rejection = rejections::store_unavailable(error);
                self.leader.share(&Err(rejection.clone()));
                // The work holds the request and the inner service's readiness, and a withdrawal may take long.
                drop(work);
                caller.send(Answer::Rejected(rejection));
                if may_have_landed {
                    // Rare paths are boxed, here and below, to keep the task of every request small.
                    Box::pin(hold.withdraw()).await;
                }
                return;
            }
        }
        perform(&self.attempt, work, caller).await;
    }
}

/// Runs and settles an attempt that holds its key.
pub(super) async fn perform<W: Work>(attempt: &Attempt, work: W, mut caller: Caller<W>) -> Outcome {
    let finished = {
        let handler = pin!(work.run(attempt.clone(), &mut caller));
        attempt.hold().supervise(pin!(until_halted(attempt, handler))).await.flatten()
    };
    let has_lapsed = matches!(finished, Err(Stop::LeaseLapsed));
    let finished = finished.unwrap_or_else(|stop| stopped(attempt, stop));
    let outcome = finished.outcome;
    settle(attempt, finished, has_lapsed, caller).await;
    outcome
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
    let outcome = attempt.end(Ending::without_status(Exit::Stopped(stop)));
    Finished::without_answer(outcome)
}

/// Writes the outcome, then answers the caller, and then retries the write if it failed.
async fn settle<W: Work>(
    attempt: &Attempt,
    finished: Finished<W::Output>,
    has_lapsed: bool,
    mut caller: Caller<W>,
) {
    let hold = attempt.hold();
    let settled = hold.finish(finished.outcome, finished.reply).await;

    if has_lapsed || settled.is_lost {
        telemetry::lease_lost(hold.id());
    }
    if finished.outcome != Outcome::Interrupted {
        telemetry::attempt_ended(settled.effect);
    }
    let context = hold.context();
    if let (Some(budget), Effect::None | Effect::Unknown) =
        (context.settings.budget, settled.effect)
    {
        context.budgets.spend(budget, hold.id());
    }

    let rejection = attempt.halted_by().map(|halt| halt.rejection()).or(settled.rejection);
    let is_unrecorded = attempt.is_dry_run() && settled.effect == Effect::Unknown;
    match (rejection, finished.delivery) {
        (None, Delivery::Whole(output)) if is_unrecorded => caller.answer(output),
        (None, Delivery::EndOfStream(forward)) if is_unrecorded => forward(),
        // Every other rejection counts on a record, to make a retry safe or for an operator to settle.
        _ if is_unrecorded => {
            caller.send(Answer::Rejected(rejections::unrecorded(attempt.halted_by())));
        }
        (None, _) if finished.outcome == Outcome::Unknown(Doubt::StepInDoubt) => {
            caller.send(Answer::Rejected(hold.unfinished()));
        }
        (Some(rejection), _) | (None, Delivery::Rejection(rejection)) => {
            caller.send(Answer::Rejected(rejection));
        }
        (None, Delivery::Whole(output)) => caller.answer(output),
        (None, Delivery::EndOfStream(forward)) => forward(),
        (None, Delivery::Nothing) => caller.send(Answer::Rejected(hold.unfinished())),
    }
    if let Some(write) = settled.unwritten {
        Box::pin(hold.keep_writing(*write)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Nothing;

    impl Work for Nothing {
        type Output = ();

        async fn run(self, _: Attempt, _: &mut Caller<Self>) -> Finished<()> {
            Finished::without_answer(Outcome::Refused)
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
