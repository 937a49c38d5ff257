//! What the engine runs, and how its result gets back to the caller.

use bytes::Bytes;
use tokio::sync::oneshot;

use super::{attempt::Attempt, outcome::Outcome, records::Reading};
use crate::rejection::Rejection;

/// A handler with its request, or a job's closure.
pub(crate) trait Work: Send + Sized + 'static {
    type Output: Send + 'static;

    /// Performs the attempt. A stream answers `caller` with its head, and finishes when it ends.
    fn run(
        self,
        attempt: Attempt,
        caller: &mut Caller<Self>,
    ) -> impl Future<Output = Finished<Self::Output>> + Send;
}

/// Work that has ended, and whose outcome is not recorded yet.
pub(crate) struct Finished<T> {
    pub(crate) outcome: Outcome,
    /// What retries will get, if the outcome is committed.
    pub(crate) reply: Bytes,
    pub(crate) delivery: Delivery<T>,
}

impl<T> Finished<T> {
    pub(crate) fn without_answer(outcome: Outcome) -> Self {
        Self { outcome, reply: Bytes::new(), delivery: Delivery::Nothing }
    }
}

/// What the first caller is given once the outcome is recorded.
pub(crate) enum Delivery<T> {
    Whole(T),
    /// Forwards the end of a stream. Dropping it breaks the stream instead.
    EndOfStream(Box<dyn FnOnce() + Send>),
    /// The request is at fault, and what the work answered does not stand.
    Rejection(Rejection),
    /// The work left nothing to give, so the engine answers with a rejection.
    Nothing,
}

/// The request that started an attempt. It may have gone, and is answered at most once.
pub(crate) struct Caller<W: Work>(Option<oneshot::Sender<Answer<W>>>);

pub(super) enum Answer<W: Work> {
    Ran(W::Output),
    Rejected(Rejection),
    /// Another request got to the key first. The work comes back unrun, with what was there.
    LostRace(Box<(W, Reading)>),
}

impl<W: Work> Caller<W> {
    pub(super) fn new() -> (Self, oneshot::Receiver<Answer<W>>) {
        let (sender, receiver) = oneshot::channel();
        (Self(Some(sender)), receiver)
    }

    pub(crate) fn answer(&mut self, output: W::Output) {
        self.send(Answer::Ran(output));
    }

    pub(super) fn send(&mut self, answer: Answer<W>) {
        if let Some(sender) = self.0.take() {
            // A caller that has gone finds the outcome in the store when it retries.
            let _ = sender.send(answer);
        }
    }
}
