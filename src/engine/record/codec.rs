//! The stored form of a record, format version 1. `docs/formats.md` specifies it.

use std::{num::NonZeroU64, time::Duration};

use bytes::Bytes;

use super::{
    data::{Data, Doubt, Phase, Protocol, Request},
    journal_codec,
};
use crate::{
    fingerprint::{Fingerprint, RawDigest},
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
const DOUBTS: [Doubt; 8] = [
    Doubt::Other,
    Doubt::LeaseLapsed,
    Doubt::HandlerFailed,
    Doubt::Panicked,
    Doubt::TimedOut,
    Doubt::ResponseBroken,
    Doubt::WorkHadBegun,
    Doubt::StepInDoubt,
];

/// In place of a doubt. It is far from them, so that their list can grow.
const INTERRUPTED: usize = 64;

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
        (field::RECONCILER, &data.reconciler),
        (field::NOTE, &data.note),
        (field::RESOURCE_ID, &data.resource_id),
    ] {
        if let Some(text) = text {
            out.bytes(field, text);
        }
    }
    if let Some(journal) = &data.journal {
        out.bytes(field::JOURNAL, journal_codec::encode(journal));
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

/// Reads a record, or `None` for a tombstone.
pub(crate) fn decode(bytes: &Bytes) -> Result<Option<Data>, Malformed> {
    let Some((&FORMAT_VERSION, mut input)) = bytes.split_first() else {
        return Err(Malformed("its format version is not 1"));
    };
    let (mut state, mut owner, mut lease_ms, mut doubt, mut protocol) = (0, 0, 0, 0, 0);
    let (mut settings, mut recorded_at, mut attempts, mut failures) = (0, 0, 0, 0);
    let (mut fingerprint, mut raw, mut reply, mut endpoint) = (None, None, None, "");
    let (mut reconciler, mut note, mut resource_id) = (None, None, None);
    let (mut interpretation, mut retention, mut journal) = (0, 0, None);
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
        unknown_fields,
    }))
}

/// Rounded up, because others must never think a lease or a retention shorter than it is.
fn millis(time: Duration) -> u64 {
    time.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX)
}

fn position<T: PartialEq>(all: &[T], value: T) -> u64 {
    all.iter().take_while(|&other| *other != value).count() as u64
}
