//! What handlers, the provider, the database and the operator saw of steps.

use super::program::Step;
use crate::simulation::history::Request;

/// What a step gave. No two runs of a step give the same.
pub(super) type Value = u32;

/// The steps whose values a handler has in hand, one bit each.
pub(super) type Inputs = u8;

/// Each is about one step, in the attempt of one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in super::super) enum StepEvent {
    /// The handler came to this step, on this node.
    Reached { node: usize },
    /// The handler declared that it no longer has this step.
    Dropped,
    /// Its closure was called, with a key of this digest. A transaction or a read has none.
    Began { key: Option<u64>, inputs: Inputs, value: Value },
    /// The provider took the call, or the database committed the rows.
    Applied,
    /// Its closure gave an error that is declared to prove that nothing was sent.
    Unsent,
    /// Its closure gave a value that has no JSON form.
    Unstorable,
    /// The handler got this value for it.
    Gave(Value),
    /// The handler got an error for it, or gave up on its effect.
    Failed,
    /// The handler got its value before that of the step that it was raced with.
    Won,
}

/// What was found out about a step's earlier runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in super::super) enum Finding {
    AbsentAtLookUp,
    AbsentToOperator,
    PresentToOperator,
}

/// A once step's call to the provider, which does not deduplicate.
pub(in super::super) struct Call {
    pub(in super::super) request: Request,
    pub(in super::super) step: Step,
    pub(super) reference: String,
    pub(super) value: Value,
}
