//! Histories of a payment that waits for its bank, and that can be undone or cancelled.

mod handler;
mod invariants;
mod parties;
mod regressions;
mod terms;

pub(super) use self::{
    handler::{configure, handle},
    invariants::{Past, PaymentEvent},
    parties::{audit, interfere},
    terms::Terms,
};
