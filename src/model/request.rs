//! What a record keeps of its request, and how a later request compares with that.

use std::{fmt, num::NonZeroU64};

use sha2::{Digest, Sha256};

use super::trace::TraceParent;
use crate::{
    decision::Evidence,
    fingerprint::{Content, ContentError, Fingerprint, Fingerprinter, Outline, RawDigest},
    store::RecordId,
};

/// Stands where a request has its method, in a job's fingerprint and record.
pub(crate) const JOB_METHOD: &str = "JOB";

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
    /// `None` unless only its credentials say who has sent the request.
    pub(crate) credentials: Option<CallerDigest>,
    /// Boxed, so that a request pays for these only if a setting asks for one.
    pub(crate) extras: Option<Box<Extras>>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Extras {
    pub(crate) caller: Option<CallerDigest>,
    pub(crate) request_id: Option<String>,
    /// Only a resumable operation keeps it, for its later attempts to link to.
    pub(crate) trace: Option<TraceParent>,
    pub(crate) outline: Option<Outline>,
    /// The record was imported without its body, so its endpoint alone tells a retry.
    pub(crate) matches_any_content: bool,
}

/// Stands for the caller that a key is bound to. It differs from record to record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CallerDigest(pub(crate) [u8; 16]);

impl CallerDigest {
    /// Those of a request that has none. They differ from all others.
    pub(crate) const NO_CREDENTIALS: Self = Self([0; 16]);

    pub(crate) fn new(id: &RecordId, caller: &str) -> Self {
        Self::of(b"tower-idempotency caller 1\0", id, caller.as_bytes())
    }

    pub(crate) fn of_credentials(id: &RecordId, credentials: &[u8]) -> Self {
        Self::of(b"tower-idempotency credentials 1\0", id, credentials)
    }

    fn of(label: &[u8], id: &RecordId, sender: &[u8]) -> Self {
        let parts = [label, id.as_str().as_bytes(), b"\0", sender];
        let digest = parts.iter().fold(Sha256::new(), Sha256::chain_update).finalize();
        Self(std::array::from_fn(|i| digest[i]))
    }
}

/// How an operation was asked for, which says how its reply is encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    Http,
    Grpc,
    Job,
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Http => "an HTTP response",
            Self::Grpc => "a gRPC response",
            Self::Job => "the value of a job or a step",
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
        needs_outline: bool,
    ) -> Result<Self, ContentError> {
        let raw = fingerprinter.raw(content);
        let fingerprint = match recorded {
            Some(recorded) if recorded.is_identical(Some(&raw)) => recorded.fingerprint,
            _ => fingerprinter.fingerprint(content)?,
        };
        let mut request = Self::precomputed(protocol, content.endpoint(), fingerprint);
        if needs_outline && recorded.is_none_or(|recorded| recorded.fingerprint != fingerprint) {
            request.extras_mut().outline = fingerprinter.outline(content);
        }
        let interpretation = Some(fingerprinter.interpretation(content));
        Ok(Self { raw: Some(raw), settings: fingerprinter.settings(), interpretation, ..request })
    }

    pub(crate) fn precomputed(
        protocol: Protocol,
        (method, path): (&str, &str),
        fingerprint: Fingerprint,
    ) -> Self {
        let endpoint = String::with_capacity(method.len() + 1 + path.len()) + method + " " + path;
        Self {
            protocol,
            endpoint,
            fingerprint,
            raw: None,
            settings: 0,
            interpretation: None,
            credentials: None,
            extras: None,
        }
    }

    /// A request of which only the endpoint is known.
    pub(crate) fn with_any_content(protocol: Protocol, endpoint: (&str, &str)) -> Self {
        let mut request = Self::precomputed(protocol, endpoint, Fingerprint::from_bytes([0; 32]));
        request.extras_mut().matches_any_content = true;
        request
    }

    pub(crate) fn extras(&self) -> &Extras {
        static NONE: Extras = Extras {
            caller: None,
            request_id: None,
            trace: None,
            outline: None,
            matches_any_content: false,
        };
        self.extras.as_deref().unwrap_or(&NONE)
    }

    pub(crate) fn extras_mut(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    /// Binds a record from before callers were bound to the caller of its next attempt.
    pub(crate) fn adopt_caller(&mut self, next: &Self) {
        self.credentials = self.credentials.or(next.credentials);
        if let Some(caller) = next.extras().caller {
            self.extras_mut().caller.get_or_insert(caller);
        }
    }

    /// Whether a request of which only the `credentials` are known may be from someone else. A bound
    /// caller cannot be compared with credentials, and a record with neither is anyone's.
    pub(crate) fn has_other_credentials(&self, credentials: Option<CallerDigest>) -> bool {
        match (self.credentials, credentials) {
            (_, None) => false,
            (Some(own), Some(other)) => own != other,
            (None, Some(_)) => self.extras().caller.is_some(),
        }
    }

    /// The JSON pointers at which `submitted` is known to differ.
    pub(crate) fn differing_fields<'a>(
        &'a self,
        submitted: &'a Self,
    ) -> impl Iterator<Item = &'a str> {
        let outlines = self.extras().outline.as_ref().zip(submitted.extras().outline.as_ref());
        let comparable = outlines.filter(|_| self.settings == submitted.settings);
        comparable.into_iter().flat_map(|(recorded, submitted)| recorded.differences(submitted))
    }

    pub(crate) fn method_and_path(&self) -> (&str, &str) {
        self.endpoint.split_once(' ').unwrap_or((&self.endpoint, ""))
    }

    /// The evidence of `submitted`, for a key that is bound to this request.
    pub(crate) fn compare(&self, submitted: &Self) -> Evidence {
        // An identical request is the same one, even if a deploy has changed its fingerprint.
        let is_identical = self.is_identical(submitted.raw.as_ref())
            || self.extras().matches_any_content && self.endpoint == submitted.endpoint;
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
        // A layer that binds no caller compares none, so that binding can be turned on and off.
        let callers = self.extras().caller.zip(other.extras().caller);
        has_another_name
            || self.has_other_credentials(other.credentials)
            || callers.is_some_and(|(a, b)| a != b)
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
        if self.settings == other.settings {
            return false;
        }
        let ((method, path), (other_method, other_path)) =
            (self.method_and_path(), other.method_and_path());
        method == other_method && (path.ends_with(other_path) || other_path.ends_with(path))
    }
}

/// A key for a downstream call. It is a stored format, because providers keep it.
pub(crate) fn derived_key(id: &RecordId, fingerprint: Fingerprint, label: &str) -> String {
    // An id holds no NUL and a fingerprint has one length, so the parts cannot run together.
    uuid_of(&[
        b"tower-idempotency derived key 1\0",
        id.as_str().as_bytes(),
        b"\0",
        fingerprint.as_bytes(),
        label.as_bytes(),
    ])
}

pub(crate) fn stable_key(id: &RecordId, label: &str) -> String {
    uuid_of(&[b"tower-idempotency stable key 1\0", id.as_str().as_bytes(), b"\0", label.as_bytes()])
}

/// A UUID, because providers differ in the length and the characters they allow, and all take one.
fn uuid_of(parts: &[&[u8]]) -> String {
    let digest = parts.iter().fold(Sha256::new(), Sha256::chain_update).finalize();
    uuid::Builder::from_custom_bytes(std::array::from_fn(|i| digest[i])).into_uuid().to_string()
}
