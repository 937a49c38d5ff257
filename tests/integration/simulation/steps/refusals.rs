//! What a client is told is what happens.

use super::{
    history::StepEvent,
    program::{Kind, Program},
};
use crate::simulation::{
    history::{Event, Request},
    invariants::Invariant::{self, HarmlessRefusalStands, NothingRefusedIsDone},
};

/// The attempts at one key, and the 4xx answers that they gave.
#[derive(Default)]
pub(super) struct Refusals {
    /// How often a client has claimed the key while it had no unfinished operation.
    life: usize,
    /// In the order in which they started, each with the life that it belongs to.
    attempts: Vec<(Request, usize)>,
    /// The attempts that made a response to be stored.
    issued: Vec<Request>,
    /// The attempts that refused before any effect, each with its owner, who has not yet let go.
    harmless: Vec<(Request, usize)>,
    has_reached_an_effect: bool,
    /// Whether a client has been refused, and none has asked since.
    stands: bool,
}

impl Refusals {
    pub(super) fn release(&mut self, owner: usize) {
        self.harmless.retain(|it| it.1 != owner);
    }

    /// `has_effect` tells whether the attempt of a request may have had one.
    pub(super) fn add(
        &mut self,
        program: &Program,
        event: Event,
        has_effect: impl Fn(Request) -> bool,
        require: &mut impl FnMut(Invariant, bool),
    ) {
        match event {
            Event::Sent(_) => self.stands = false,
            Event::Claimed { is_first: true, .. } => {
                self.life += 1;
                self.stands = false;
            }
            Event::Started(request, _) => self.attempts.push((request, self.life)),
            Event::Issued(request, _) => self.issued.push(request),
            // Any other handler may have been halted before it refused.
            Event::Refusing(request, owner)
                if !self.has_reached_an_effect
                    && program.fork.is_none()
                    && program.optional.is_none() =>
            {
                self.harmless.push((request, owner));
            }
            Event::Step(_, step, event) if program.kinds[step] != Kind::Read => match event {
                StepEvent::Reached { .. } => self.has_reached_an_effect = true,
                StepEvent::Began { .. } => require(NothingRefusedIsDone, !self.stands),
                _ => {}
            },
            Event::Refused(request) => {
                let index = self.attempts.iter().position(|it| it.0 == request).expect("it ran");
                let life = self.attempts[index].1;
                // A stored 402 may speak of what went before it.
                let from = if self.issued.contains(&request) { index + 1 } else { 0 };
                // Without finishers, any later attempt is one that a client has asked for.
                let to = if program.has_finishers { self.attempts.len() } else { index + 1 };
                let mut denied = self.attempts[from..to].iter().filter(|it| it.1 <= life);
                require(NothingRefusedIsDone, !denied.any(|it| has_effect(it.0)));
                self.stands |= program.has_finishers && life == self.life;
            }
            Event::Answered(request, _) => {
                require(HarmlessRefusalStands, self.harmless.iter().all(|it| it.0 != request));
            }
            _ => {}
        }
    }
}
