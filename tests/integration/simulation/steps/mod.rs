//! Histories of a resumable handler, with finishers and with deploys that change its steps.

mod effects;
mod handler;
mod history;
mod invariants;
mod program;
mod refusals;
mod regressions;
mod settlers;

pub(super) use self::{
    effects::{Failure, Visit},
    handler::{handle, report_panics},
    history::{Call, Finding, StepEvent},
    invariants::Past,
    program::{Kind, Program, Step},
    settlers::{declare_routes, leave_to_finishers, make_resumable, operate, spawn_finisher},
};
