//! What the engine runs, and how its result gets back to the caller.

use bytes::Bytes;
use tokio::sync::oneshot;

use super::{Attempt, Doubt, register::Sight};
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

pub(crate) struct Finished<T> {
    pub(crate) outcome: Outcome,
    /// Held back until the outcome is recorded.
    pub(crate) delivery: Delivery<T>,
}

impl<T> Finished<T> {
    /// A response that is not whole, where only a whole one can commit. Nothing of it is delivered.
    pub(crate) fn unstorable() -> Self {
        let outcome =
            Outcome::Committed { reply: Bytes::new(), is_whole: false, keeps_writes: false };
        Self { outcome, delivery: Delivery::EndOfStream(Box::new(|| ())) }
    }
}

pub(crate) enum Delivery<T> {
    Whole(T),
    /// Forwards the end of a stream. Dropping it breaks the stream instead.
    EndOfStream(Box<dyn FnOnce() + Send>),
}

/// An attempt's effect, with what its record needs.
pub(crate) enum Outcome {
    Committed {
        reply: Bytes,
        /// Whether the reply has the response's body or the job's value.
        is_whole: bool,
        /// Whether a shared transaction keeps the handler's writes, and not just the record.
        keeps_writes: bool,
    },
    Refused,
    NoEffect,
    Unknown(Doubt),
}

/// The request that started an attempt. It may have gone, and is answered at most once.
pub(crate) struct Caller<W: Work>(Option<oneshot::Sender<Report<W>>>);

pub(super) enum Report<W: Work> {
    Answer(Result<W::Output, Rejection>),
    /// Another request got to the key first. The work comes back unrun, with what was there.
    Beaten(Box<(W, Sight)>),
}

impl<W: Work> Caller<W> {
    pub(super) fn new() -> (Self, oneshot::Receiver<Report<W>>) {
        let (sender, receiver) = oneshot::channel();
        (Self(Some(sender)), receiver)
    }

    pub(crate) fn answer(&mut self, output: W::Output) {
        self.report(Report::Answer(Ok(output)));
    }

    pub(super) fn deliver(&mut self, delivery: Delivery<W::Output>) {
        match delivery {
            Delivery::Whole(output) => self.answer(output),
            Delivery::EndOfStream(forward) => forward(),
        }
    }

    pub(super) fn reject(&mut self, rejection: Rejection) {
        self.report(Report::Answer(Err(rejection)));
    }

    pub(super) fn give_back(&mut self, work: W, sight: Result<Sight, Rejection>) {
        match sight {
            Ok(sight) => self.report(Report::Beaten(Box::new((work, sight)))),
            Err(rejection) => self.reject(rejection),
        }
    }

    fn report(&mut self, report: Report<W>) {
        if let Some(sender) = self.0.take() {
            // A caller that has gone finds the outcome in the store when it retries.
            let _ = sender.send(report);
        }
    }
}
