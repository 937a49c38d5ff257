//! Histories of a resumable handler, with finishers and with deploys that change its steps.

mod effects;
mod handler;
mod history;
mod invariants;
mod program;
mod regressions;
mod settlers;

pub(super) use self::{
    handler::handle,
    history::{Call, Finding, StepEvent},
    invariants::Past,
    program::{Program, Step},
    settlers::{leave_to_finishers, make_resumable, operate},
};
