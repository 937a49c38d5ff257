//! What a record holds.

use std::time::Duration;

use bytes::Bytes;

use super::{journal::Journal, request::Request};
use crate::store::Version;

/// How long a settled record is kept. `None` is for ever.
pub(crate) type Retention = Option<Duration>;

/// The part of a record that the store sees as opaque bytes.
#[derive(Clone, Debug)]
pub(crate) struct Data {
    pub(crate) phase: Phase,
    /// That of the first attempt, so that derived keys outlast a change of settings.
    pub(crate) request: Request,
    /// When the key was first claimed, in milliseconds since the Unix epoch. It decides nothing, so
    /// the claiming process's clock will do.
    pub(crate) recorded_at: u64,
    pub(crate) attempts: u32,
    /// How many attempts are confirmed to have failed with no effect.
    pub(crate) failures: u32,
    pub(crate) reconciler: Option<String>,
    /// That of the route that made the latest claim, for whoever settles the record in its place.
    pub(crate) retention: Option<Retention>,
    /// The note and the resource id are the latest attempt's.
    pub(crate) note: Option<String>,
    pub(crate) resource_id: Option<String>,
    /// Only an unfinished operation that was claimed as resumable has one.
    pub(crate) journal: Option<Box<Journal>>,
    /// The operator or the reconciler that last said what became of an attempt.
    pub(crate) settled_by: Option<Box<str>>,
    /// Whether an operator has dropped the reply.
    pub(crate) is_redacted: bool,
    /// Fields that a later release wrote, which every rewrite keeps.
    pub(crate) unknown_fields: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// The lease runs from the entry's write time. The owner's id is the version of its claim.
    InFlight {
        owner: Version,
        lease: Duration,
    },
    /// Holds the encoded reply.
    Committed(Bytes),
    Unconfirmed(Doubt),
    /// A resumable attempt has stopped. It is stored as unconfirmed, which is all that a release without
    /// steps may make of it.
    Interrupted,
    /// The latest attempt failed with no effect, at the entry's write time.
    Failed,
    /// The latest attempt was refused or never started. Without earlier failures the key is free,
    /// and the record is written as a tombstone.
    Released,
}

impl Phase {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::InFlight { .. } => "in_flight",
            Self::Committed(_) => "committed",
            Self::Unconfirmed(_) => "unconfirmed",
            Self::Interrupted => "interrupted",
            Self::Failed => "failed",
            Self::Released => "free",
        }
    }

    /// Whether the operation has yet to be settled, so that its record must not expire.
    pub(crate) fn is_unsettled(&self) -> bool {
        matches!(self, Self::InFlight { .. } | Self::Unconfirmed(_) | Self::Interrupted)
    }
}

/// Why nobody knows whether an attempt had its effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Doubt {
    /// The owner stopped renewing its lease: it crashed, froze or lost the store.
    LeaseLapsed,
    /// The handler returned an error, or a status that leaves the effect open.
    HandlerFailed,
    /// The handler panicked.
    Panicked,
    /// The handler was stopped at the run-time limit, or its status was that of a timeout.
    TimedOut,
    /// The response's body failed, or was dropped while it streamed.
    ResponseBroken,
    /// The handler saved a note or named a resource, and then gave a status that means no effect.
    WorkHadBegun,
    /// A later release of this crate recorded a cause that this one does not know.
    Other,
    /// A step may have had its effect, or has lost its value, and no attempt can get past it.
    StepInDoubt,
    /// The handler acted on an upload that was cut off, or that did not match its `Content-Digest`.
    BodyUnverified,
}

impl Doubt {
    /// The name in JSON and logs, such as `lease_lapsed`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::LeaseLapsed => "lease_lapsed",
            Self::HandlerFailed => "handler_failed",
            Self::Panicked => "panicked",
            Self::TimedOut => "timed_out",
            Self::ResponseBroken => "response_broken",
            Self::WorkHadBegun => "work_had_begun",
            Self::StepInDoubt => "step_in_doubt",
            Self::BodyUnverified => "body_unverified",
            Self::Other => "other",
        }
    }
}
