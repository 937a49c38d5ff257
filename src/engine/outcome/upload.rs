//! What a body that streams to its handler means for the outcome.
//!
//! Such a request is claimed under a digest that its client gave. Nothing may be recorded as that
//! digest's result until the body has been seen to match it.

use super::{Marks, Mode, Outcome};
use crate::engine::record::Doubt;

/// Where a request's body stands. The numbers count finished steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::engine) enum Upload {
    /// It has matched its digest, or did not need to.
    #[default]
    Sound,
    Unread,
    Reading {
        steps_before: u32,
    },
    /// Any step past the sound ones may hold what it made of a wrong or a partial body.
    Failed {
        sound_steps: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum UploadEvent {
    Lent,
    Read,
    Matched,
    Mismatched,
    /// It broke off, stalled or grew too large. Nothing speaks against what had come by then.
    Cut,
}

impl Upload {
    pub(in crate::engine) fn after(self, event: UploadEvent, finished_steps: u32) -> Self {
        match (self, event) {
            (Self::Failed { .. }, _) => self,
            (_, UploadEvent::Lent) => Self::Unread,
            (Self::Unread, UploadEvent::Read) => Self::Reading { steps_before: finished_steps },
            (_, UploadEvent::Read) => self,
            (_, UploadEvent::Matched) => Self::Sound,
            (Self::Reading { steps_before }, UploadEvent::Mismatched) => {
                Self::Failed { sound_steps: steps_before }
            }
            (_, UploadEvent::Mismatched | UploadEvent::Cut) => {
                Self::Failed { sound_steps: finished_steps }
            }
        }
    }
}

/// Overrules an `outcome` that would vouch for a body that has not matched, or bind the key to it.
pub(super) fn with_upload(mode: Mode, outcome: Outcome, marks: Marks) -> Outcome {
    let unknown = Outcome::Unknown(Doubt::BodyUnverified);
    match (marks.upload, outcome, mode) {
        (Upload::Sound, ..) => outcome,
        // The next attempt would recall that step, and commit its value under a body that matches.
        (Upload::Failed { sound_steps }, _, Mode::Resumable)
            if marks.finished_steps > sound_steps =>
        {
            unknown
        }
        (_, Outcome::Committed(_), Mode::Lease) => unknown,
        (_, Outcome::Committed(_), Mode::Resumable) if marks.has_begun => Outcome::Interrupted,
        (_, Outcome::Committed(_), _) => Outcome::Refused,
        // It may be the digest that was wrong, and the corrected request has another.
        (Upload::Failed { .. }, Outcome::NoEffect, _) => Outcome::Refused,
        // Whoever settles it must know that what they find may be of other content.
        (Upload::Failed { .. }, Outcome::Unknown(_), Mode::Lease) => unknown,
        _ => outcome,
    }
}
