//! The stored form of a record, format version 1. `docs/formats.md` specifies it.

use std::{num::NonZeroU64, time::Duration};

use bytes::Bytes;

use super::{
    data::{Data, Doubt, Phase},
    journal_codec,
    request::{CallerDigest, Extras, Protocol, Request},
};
use crate::{
    fingerprint::{Fingerprint, Outline, RawDigest},
    store::Version,
    wire::{Field, Malformed, Writer},
};

const FORMAT_VERSION: u8 = 1;

/// The retention that never ends. Any other is stored as this plus its milliseconds.
const FOR_EVER: u64 = 1;

mod field {
    pub(super) const STATE: u64 = 1;
    pub(super) const FINGERPRINT: u64 = 2;
    pub(super) const RAW_DIGEST: u64 = 3;
    pub(super) const SETTINGS: u64 = 4;
    pub(super) const PROTOCOL: u64 = 5;
    pub(super) const ENDPOINT: u64 = 6;
    pub(super) const RECORDED_AT: u64 = 7;
    pub(super) const ATTEMPTS: u64 = 8;
    pub(super) const FAILURES: u64 = 9;
    pub(super) const OWNER: u64 = 10;
    pub(super) const LEASE: u64 = 11;
    pub(super) const DOUBT: u64 = 12;
    pub(super) const REPLY: u64 = 13;
    pub(super) const RECONCILER: u64 = 14;
    pub(super) const NOTE: u64 = 15;
    pub(super) const RESOURCE_ID: u64 = 16;
    pub(super) const INTERPRETATION: u64 = 17;
    pub(super) const RETENTION: u64 = 18;
    pub(super) const JOURNAL: u64 = 19;
    pub(super) const CALLER: u64 = 20;
    pub(super) const REQUEST_ID: u64 = 21;
    pub(super) const SETTLED_BY: u64 = 22;
    pub(super) const REDACTED: u64 = 23;
    pub(super) const ANY_CONTENT: u64 = 24;
    pub(super) const OUTLINE: u64 = 25;
}

mod state {
    pub(super) const IN_FLIGHT: u64 = 1;
    pub(super) const COMMITTED: u64 = 2;
    pub(super) const UNCONFIRMED: u64 = 3;
    pub(super) const FAILED: u64 = 4;
    pub(super) const RELEASED: u64 = 5;
    pub(super) const FREE: u64 = 6;
}

// Each is stored as its position here.
const PROTOCOLS: [Protocol; 3] = [Protocol::Http, Protocol::Grpc, Protocol::Job];
const DOUBTS: [Doubt; 9] = [
    Doubt::Other,
    Doubt::LeaseLapsed,
    Doubt::HandlerFailed,
    Doubt::Panicked,
    Doubt::TimedOut,
    Doubt::ResponseBroken,
    Doubt::WorkHadBegun,
    Doubt::StepInDoubt,
    Doubt::BodyUnverified,
];

/// In place of a doubt. It is far from them, so that their list can grow.
const INTERRUPTED: usize = 64;

/// No record either, but version 0.1.0 cannot read it, and so runs nothing under its key.
pub(crate) const BARRIER: &[u8] = &[3];

/// What a freed key leaves behind.
pub(crate) fn tombstone() -> Bytes {
    let mut out = Writer::with_capacity(3);
    out.raw(&[FORMAT_VERSION]).number(field::STATE, state::FREE);
    out.finish()
}

pub(crate) fn encode(data: &Data) -> Bytes {
    let request = &data.request;
    let reply_len = if let Phase::Committed(reply) = &data.phase { reply.len() } else { 0 };
    let mut out = Writer::with_capacity(128 + request.endpoint.len() + reply_len);
    out.raw(&[FORMAT_VERSION])
        .bytes(field::FINGERPRINT, request.fingerprint.as_bytes())
        .number(field::SETTINGS, request.settings.into())
        .number(field::PROTOCOL, position(&PROTOCOLS, request.protocol))
        .bytes(field::ENDPOINT, &request.endpoint)
        .number(field::RECORDED_AT, data.recorded_at)
        .number(field::ATTEMPTS, data.attempts.into())
        .number(field::FAILURES, data.failures.into())
        .number(field::INTERPRETATION, request.interpretation.map_or(0, NonZeroU64::get))
        .number(field::REDACTED, if data.is_redacted { data.attempts.max(1).into() } else { 0 })
        .raw(&data.unknown_fields);
    if data.phase.is_unsettled()
        && let Some(retention) = data.retention
    {
        out.number(
            field::RETENTION,
            retention.map_or(FOR_EVER, |time| millis(time).saturating_add(FOR_EVER)),
        );
    }
    if let Some(raw) = &request.raw {
        out.bytes(field::RAW_DIGEST, raw.as_bytes());
    }
    for (field, text) in [
        (field::RECONCILER, data.reconciler.as_deref()),
        (field::NOTE, data.note.as_deref()),
        (field::RESOURCE_ID, data.resource_id.as_deref()),
        (field::SETTLED_BY, data.settled_by.as_deref()),
    ] {
        if let Some(text) = text {
            out.bytes(field, text);
        }
    }
    if let Some(journal) = &data.journal {
        out.bytes(field::JOURNAL, journal_codec::encode(journal));
    }
    if let Some(extras) = &request.extras {
        encode_extras(extras, &mut out);
    }
    let state = match &data.phase {
        Phase::InFlight { owner, lease } => {
            out.number(field::OWNER, owner.to_bits()).number(field::LEASE, millis(*lease));
            state::IN_FLIGHT
        }
        Phase::Committed(reply) => {
            out.bytes(field::REPLY, reply);
            state::COMMITTED
        }
        Phase::Unconfirmed(doubt) => {
            out.number(field::DOUBT, position(&DOUBTS, *doubt));
            state::UNCONFIRMED
        }
        Phase::Interrupted => {
            out.number(field::DOUBT, INTERRUPTED as u64);
            state::UNCONFIRMED
        }
        Phase::Failed => state::FAILED,
        Phase::Released => state::RELEASED,
    };
    // The state comes last, so that a record cut short has none and is unreadable.
    out.number(field::STATE, state);
    out.finish()
}

fn encode_extras(extras: &Extras, out: &mut Writer) {
    out.number(field::ANY_CONTENT, extras.matches_any_content.into());
    for (field, bytes) in [
        (field::CALLER, extras.caller.as_ref().map(|caller| &caller.0[..])),
        (field::REQUEST_ID, extras.request_id.as_deref().map(str::as_bytes)),
        (field::OUTLINE, extras.outline.as_ref().map(|outline| &outline.0[..])),
    ] {
        if let Some(bytes) = bytes {
            out.bytes(field, bytes);
        }
    }
}

/// Reads a record, or `None` for a tombstone or a barrier.
pub(crate) fn decode(bytes: &Bytes) -> Result<Option<Data>, Malformed> {
    if bytes == BARRIER {
        return Ok(None);
    }
    let Some((&FORMAT_VERSION, mut input)) = bytes.split_first() else {
        return Err(Malformed("its format version is not 1"));
    };
    let (mut state, mut owner, mut lease_ms, mut doubt, mut protocol) = (0, 0, 0, 0, 0);
    let (mut settings, mut recorded_at, mut attempts, mut failures) = (0, 0, 0, 0);
    let (mut fingerprint, mut raw, mut reply, mut endpoint) = (None, None, None, "");
    let (mut reconciler, mut note, mut resource_id) = (None, None, None);
    let (mut interpretation, mut retention, mut journal) = (0, 0, None);
    let (mut settled_by, mut redacted_attempt, mut extras) = (None, 0, None::<Box<Extras>>);
    let mut unknown_fields = Vec::new();
    while let Some(next) = Field::next(&mut input)? {
        match next.number {
            field::STATE => state = next.as_number()?,
            field::FINGERPRINT => fingerprint = next.as_bytes()?.try_into().ok(),
            field::RAW_DIGEST => {
                let digest = RawDigest::from_bytes(next.as_bytes()?);
                raw = Some(digest.ok_or(Malformed("its raw digest has the wrong length"))?);
            }
            field::SETTINGS => settings = next.as_number()?,
            field::PROTOCOL => protocol = next.as_number::<usize>()?,
            field::ENDPOINT => endpoint = next.as_str()?,
            field::RECORDED_AT => recorded_at = next.as_number()?,
            field::ATTEMPTS => attempts = next.as_number()?,
            field::FAILURES => failures = next.as_number()?,
            field::OWNER => owner = next.as_number()?,
            field::LEASE => lease_ms = next.as_number()?,
            field::DOUBT => doubt = next.as_number::<usize>()?,
            field::REPLY => reply = Some(bytes.slice_ref(next.as_bytes()?)),
            field::RECONCILER => reconciler = Some(next.as_str()?.to_owned()),
            field::NOTE => note = Some(next.as_str()?.to_owned()),
            field::RESOURCE_ID => resource_id = Some(next.as_str()?.to_owned()),
            field::INTERPRETATION => interpretation = next.as_number()?,
            field::RETENTION => retention = next.as_number::<u64>()?,
            field::JOURNAL => {
                journal = Some(journal_codec::decode(&bytes.slice_ref(next.as_bytes()?))?)
            }
            field::CALLER => {
                let digest = next.as_bytes()?.try_into();
                let digest = digest.map_err(|_| Malformed("its caller has the wrong length"))?;
                extras.get_or_insert_default().caller = Some(CallerDigest(digest));
            }
            field::REQUEST_ID => {
                extras.get_or_insert_default().request_id = Some(next.as_str()?.to_owned());
            }
            field::SETTLED_BY => settled_by = Some(next.as_str()?.into()),
            field::REDACTED => redacted_attempt = next.as_number::<u32>()?,
            field::ANY_CONTENT => {
                extras.get_or_insert_default().matches_any_content = next.as_number::<u64>()? != 0;
            }
            // A copy, because a listing must not hold on to the reply that lies in the same bytes.
            field::OUTLINE => {
                let outline = Outline(Bytes::copy_from_slice(next.as_bytes()?));
                extras.get_or_insert_default().outline = Some(outline);
            }
            _ => unknown_fields.extend_from_slice(next.raw),
        }
    }
    let phase = match state {
        state::FREE => return Ok(None),
        state::IN_FLIGHT => Phase::InFlight {
            owner: Version::from_bits(owner),
            lease: Duration::from_millis(lease_ms),
        },
        state::COMMITTED => Phase::Committed(reply.ok_or(Malformed("it has no reply"))?),
        state::UNCONFIRMED if doubt == INTERRUPTED => Phase::Interrupted,
        state::UNCONFIRMED => Phase::Unconfirmed(*DOUBTS.get(doubt).unwrap_or(&Doubt::Other)),
        state::FAILED => Phase::Failed,
        state::RELEASED => Phase::Released,
        _ => return Err(Malformed("its state is missing or unknown")),
    };
    let request = Request {
        protocol: *PROTOCOLS.get(protocol).ok_or(Malformed("its protocol is unknown"))?,
        endpoint: endpoint.to_owned(),
        fingerprint: Fingerprint::from_bytes(
            fingerprint.ok_or(Malformed("it has no fingerprint"))?,
        ),
        raw,
        settings,
        interpretation: NonZeroU64::new(interpretation),
        extras,
    };
    Ok(Some(Data {
        phase,
        request,
        recorded_at,
        attempts,
        failures,
        reconciler,
        retention: retention
            .checked_sub(FOR_EVER)
            .map(|ms| (ms > 0).then(|| Duration::from_millis(ms))),
        note,
        resource_id,
        journal: journal.map(Box::new),
        settled_by,
        // A release that knows nothing of redaction keeps the field when it starts another attempt.
        is_redacted: redacted_attempt == u32::max(attempts, 1),
        unknown_fields,
    }))
}

/// What is left of a redacted reply: the statuses of a response, which are its only numbers.
pub(super) fn statuses_of(protocol: Protocol, reply: &[u8]) -> Bytes {
    let mut input = if protocol == Protocol::Job { &[] } else { reply };
    let fields = std::iter::from_fn(|| Field::next(&mut input).ok()?);
    fields
        .filter(|field| field.as_number::<u64>().is_ok())
        .flat_map(|field| field.raw)
        .copied()
        .collect()
}

/// Rounded up, because others must never think a lease or a retention shorter than it is.
fn millis(time: Duration) -> u64 {
    time.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX)
}

fn position<T: PartialEq>(all: &[T], value: T) -> u64 {
    all.iter().take_while(|&other| *other != value).count() as u64
}
