//! What a record holds.

use std::{fmt, num::NonZeroU64, time::Duration};

use bytes::Bytes;

use super::journal::Journal;
use crate::{
    decision::Evidence,
    fingerprint::{Content, ContentError, Fingerprint, Fingerprinter, RawDigest},
    store::Version,
};

/// Stands where a request has its method, in a job's fingerprint and record.
pub(crate) const JOB_METHOD: &str = "JOB";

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
    /// Fields that a later release wrote, which every rewrite keeps.
    pub(crate) unknown_fields: Vec<u8>,
}

/// What is kept of a request: never its body, its query or its headers.
#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub(crate) protocol: Protocol,
    /// The method, a space and the path.
    pub(crate) endpoint: String,
    pub(crate) fingerprint: Fingerprint,
    /// `None` where the fingerprint was precomputed.
    pub(crate) raw: Option<RawDigest>,
    /// A digest of the settings that the fingerprint was taken under.
    pub(crate) settings: u32,
    /// A digest of what decides how a handler reads the content, and is no part of the fingerprint.
    pub(crate) interpretation: Option<NonZeroU64>,
}

/// How an operation was asked for, which says how its reply is encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    Http,
    Grpc,
    Job,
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
            Self::Other => "other",
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Http => "an HTTP response",
            Self::Grpc => "a gRPC response",
            Self::Job => "a job's value",
        })
    }
}

impl Request {
    /// Hashes a request. One that is byte for byte the `recorded` one is spared its canonical form.
    pub(crate) fn of(
        protocol: Protocol,
        content: Content<'_>,
        fingerprinter: &Fingerprinter,
        recorded: Option<&Self>,
    ) -> Result<Self, ContentError> {
        let raw = fingerprinter.raw(content);
        let fingerprint = match recorded {
            Some(recorded) if recorded.is_identical(Some(&raw)) => recorded.fingerprint,
            _ => fingerprinter.fingerprint(content)?,
        };
        let request = Self::precomputed(protocol, content.endpoint(), fingerprint);
        let interpretation = Some(fingerprinter.interpretation(content));
        Ok(Self { raw: Some(raw), settings: fingerprinter.settings(), interpretation, ..request })
    }

    pub(crate) fn precomputed(
        protocol: Protocol,
        (method, path): (&str, &str),
        fingerprint: Fingerprint,
    ) -> Self {
        let endpoint = [method, " ", path].concat();
        Self { protocol, endpoint, fingerprint, raw: None, settings: 0, interpretation: None }
    }

    pub(crate) fn method_and_path(&self) -> (&str, &str) {
        self.endpoint.split_once(' ').unwrap_or((&self.endpoint, ""))
    }

    /// The evidence of `submitted`, for a key that is bound to this request.
    pub(crate) fn compare(&self, submitted: &Self) -> Evidence {
        // An identical request is the same one, even if a deploy has changed its fingerprint.
        let is_identical = self.is_identical(submitted.raw.as_ref());
        Evidence::new(if is_identical { self } else { submitted }.fingerprint)
            .settings_changed(self.may_differ_by_settings(submitted))
            .known_to_differ(self.differs_beyond_fingerprint(submitted))
    }

    fn differs_beyond_fingerprint(&self, other: &Self) -> bool {
        // A precomputed fingerprint does not cover its job's name.
        let has_another_name = self.protocol == other.protocol
            && (self.raw.is_none() || other.raw.is_none())
            && self.endpoint != other.endpoint;
        let interpretations = self.interpretation.zip(other.interpretation);
        has_another_name
            || self.settings == other.settings && interpretations.is_some_and(|(a, b)| a != b)
    }

    /// Whether `raw` is the digest of this very request, byte for byte.
    fn is_identical(&self, raw: Option<&RawDigest>) -> bool {
        raw.zip(self.raw.as_ref()).is_some_and(|(raw, recorded)| raw.matches(recorded))
    }

    /// Whether the two could be one request, fingerprinted before and after a deploy.
    ///
    /// Routes may differ in their settings, and a key on another route is a plain conflict. One path
    /// may still end in the other, because the `axum` feature decides whether a prefix is seen.
    fn may_differ_by_settings(&self, other: &Self) -> bool {
        let ((method, path), (other_method, other_path)) =
            (self.method_and_path(), other.method_and_path());
        self.settings != other.settings
            && method == other_method
            && (path.ends_with(other_path) || other_path.ends_with(path))
    }
}
