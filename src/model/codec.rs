//! The stored form of a record. `docs/formats.md` specifies it.
//!
//! A record that holds something which a reader must understand, and does not, is unreadable to it, and
//! so runs nothing. That goes for its first byte, its state, all of its journal, and a range of fields.

use std::{num::NonZeroU64, ops::RangeInclusive, time::Duration};

use bytes::Bytes;

use super::{
    data::{Data, Doubt, Phase},
    journal::{Journal, Kind, Progress, Step, Waiting},
    parts::Parts,
    request::{CallerDigest, Extras, Protocol, Request},
    schedule::{Change, Group, Schedule},
    trace::TraceParent,
    undo::Course,
};
use crate::{
    fingerprint::{Fingerprint, Outline, RawDigest},
    store::Version,
    timing::millis,
    wire::{Field, Malformed, Writer},
};

const FORMAT_VERSION: u8 = 1;

/// The first byte of a part of a journal.
const PART: u8 = 5;

/// No attempt writes as many parts, and a damaged number must not keep their remover busy for ever.
const MAX_PARTS: u32 = 1 << 20;

/// How many steps a finished operation remembers, since every retry reads them.
const MAX_HISTORY: usize = 256;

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
    pub(super) const CREDENTIALS: u64 = 26;
    pub(super) const TRACE: u64 = 28;
    pub(super) const CORRECTABLE: u64 = 30;
    pub(super) const STOPPED_BECAUSE: u64 = 31;
    pub(super) const SCHEDULE: u64 = 32;
    pub(super) const HISTORY: u64 = 34;
    pub(super) const SPENT_PARTS: u64 = 35;
}

mod schedule_field {
    pub(super) const VERSION: u64 = 1;
    pub(super) const GROUP: u64 = 2;
    pub(super) const DUE_IN: u64 = 3;
    pub(super) const ASKS: u64 = 4;
    pub(super) const URGENT: u64 = 5;
    pub(super) const CHANGE_VERSION: u64 = 6;
    pub(super) const CHANGED_AT: u64 = 7;
}

mod journal_field {
    pub(super) const ATTEMPT: u64 = 1;
    pub(super) const HAS_BEGUN: u64 = 2;
    pub(super) const STEP: u64 = 3;
    pub(super) const KEPT_REQUEST: u64 = 4;
    pub(super) const FINISHER_TRIES: u64 = 5;
    pub(super) const IS_ACCEPTED: u64 = 6;
    pub(super) const COURSE: u64 = 7;
    pub(super) const UNDO_REPLY: u64 = 8;
    pub(super) const CLOCK: u64 = 9;
    pub(super) const DEADLINE: u64 = 10;
    pub(super) const WAKES_AT: u64 = 11;
    pub(super) const INTERIM: u64 = 12;
    pub(super) const PARTS: u64 = 13;
}

mod parts_field {
    pub(super) const WRITER: u64 = 1;
    pub(super) const START: u64 = 2;
    pub(super) const END: u64 = 3;
}

mod step_field {
    pub(super) const NAME: u64 = 1;
    pub(super) const KIND: u64 = 2;
    pub(super) const PROGRESS: u64 = 3;
    pub(super) const VALUE: u64 = 4;
    pub(super) const STARTED_AT: u64 = 5;
    pub(super) const FINISHED_AT: u64 = 6;
    pub(super) const STOPPED_AT: u64 = 7;
    pub(super) const IS_UNDO: u64 = 8;
    pub(super) const SPENT_KEYS: u64 = 9;
    pub(super) const TOPIC: u64 = 10;
    pub(super) const IS_ACROSS_SCOPES: u64 = 11;
    pub(super) const DEADLINE: u64 = 12;
    pub(super) const NEXT_POLL: u64 = 13;
    pub(super) const ITEM_LEN: u64 = 14;
}

mod state {
    pub(super) const IN_FLIGHT: u64 = 1;
    pub(super) const COMMITTED: u64 = 2;
    pub(super) const UNCONFIRMED: u64 = 3;
    pub(super) const FAILED: u64 = 4;
    pub(super) const RELEASED: u64 = 5;
    pub(super) const FREE: u64 = 6;
    pub(super) const WAITING: u64 = 7;
    pub(super) const CANCELLED: u64 = 8;
}

// Each is stored as its position here.
const PROTOCOLS: [Protocol; 3] = [Protocol::Http, Protocol::Grpc, Protocol::Job];
const DOUBTS: [Doubt; 10] = [
    Doubt::Other,
    Doubt::LeaseLapsed,
    Doubt::HandlerFailed,
    Doubt::Panicked,
    Doubt::TimedOut,
    Doubt::ResponseBroken,
    Doubt::WorkHadBegun,
    Doubt::StepInDoubt,
    Doubt::BodyUnverified,
    Doubt::PastReturn,
];

/// In place of a doubt. It is far from them, so that their list can grow.
const INTERRUPTED: usize = 64;

/// A tombstone that version 0.1.1 wrote under a key from joined header lines.
const BARRIER: &[u8] = &[3];

/// What version 0.1.1 wrote in a resumable record in place of a reconciler's name.
const NO_RECONCILER: &str = "\u{1}steps";

/// A later release gives one of these numbers to a field that no reader may pass over.
const MUST_UNDERSTAND: RangeInclusive<u64> = 48..=63;

/// What a freed key leaves behind.
pub(crate) fn tombstone() -> Bytes {
    let mut out = Writer::with_capacity(3);
    out.raw(&[FORMAT_VERSION]).number(field::STATE, state::FREE);
    out.finish()
}

/// `version` is that of the write, to which the schedule is bound.
pub(crate) fn encode(data: &Data, schedule: &Schedule, version: Version) -> Bytes {
    let request = &data.request;
    let reply_len = if let Phase::Committed(reply) = &data.phase { reply.len() } else { 0 };
    // Room for the digests and numbers of a usual record, which then never has to grow.
    let mut out = Writer::with_capacity(192 + request.endpoint.len() + reply_len);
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
        .number(field::CORRECTABLE, data.is_correctable.into())
        .raw(&data.unknown_fields);
    if data.phase.is_unsettled()
        && let Some(retention) = data.retention
    {
        out.number(
            field::RETENTION,
            retention.map_or(FOR_EVER, |time| millis(time).saturating_add(FOR_EVER)),
        );
    }
    if let Some(credentials) = &request.credentials {
        out.bytes(field::CREDENTIALS, credentials.0);
    }
    if let Some(raw) = &request.raw {
        out.bytes(field::RAW_DIGEST, raw.as_bytes());
    }
    for (field, text) in [
        (field::RECONCILER, data.reconciler.as_deref()),
        (field::NOTE, data.note.as_deref()),
        (field::RESOURCE_ID, data.resource_id.as_deref()),
        (field::SETTLED_BY, data.settled_by.as_deref()),
        (field::STOPPED_BECAUSE, data.stopped_because.as_deref()),
    ] {
        if let Some(text) = text {
            out.bytes(field, text);
        }
    }
    if let Some(journal) = &data.journal {
        out.bytes(field::JOURNAL, encode_journal(journal, data.attempts));
    }
    if let Some(history) = &data.history {
        out.bytes(field::HISTORY, history);
    }
    encode_parts(&data.spent_parts, field::SPENT_PARTS, &mut out);
    if let Some(extras) = &request.extras {
        encode_extras(extras, &mut out);
    }
    if schedule.is_worth_storing() {
        out.bytes(field::SCHEDULE, encode_schedule(schedule, version));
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
        Phase::Waiting => state::WAITING,
        Phase::Cancelled => state::CANCELLED,
        Phase::Failed => state::FAILED,
        Phase::Released => state::RELEASED,
    };
    // The state comes last, so that a record cut short has none and is unreadable.
    out.number(field::STATE, state);
    out.finish()
}

fn encode_extras(extras: &Extras, out: &mut Writer) {
    out.number(field::ANY_CONTENT, extras.matches_any_content.into());
    if let Some(trace) = extras.trace {
        out.bytes(field::TRACE, trace.to_string());
    }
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

/// Reads a record that is stored at `version`, or `None` for a tombstone or a barrier.
pub(crate) fn decode(
    bytes: &Bytes,
    version: Version,
) -> Result<Option<(Data, Option<Schedule>)>, Malformed> {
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
    let (mut is_correctable, mut stopped_because, mut history) = (false, None, None);
    let (mut credentials, mut schedule, mut unknown_fields) = (None, None, Vec::new());
    let mut spent_parts = Parts::default();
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
            field::JOURNAL => journal = Some(decode_journal(&bytes.slice_ref(next.as_bytes()?))?),
            field::HISTORY => history = Some(next.as_bytes()?.into()),
            field::SPENT_PARTS => decode_parts(next.as_bytes()?, &mut spent_parts)?,
            field::CALLER => extras.get_or_insert_default().caller = Some(sender(&next)?),
            field::CREDENTIALS => credentials = Some(sender(&next)?),
            field::REQUEST_ID => {
                extras.get_or_insert_default().request_id = Some(next.as_str()?.to_owned());
            }
            field::TRACE => {
                extras.get_or_insert_default().trace = TraceParent::parse(next.as_bytes()?)
            }
            field::SETTLED_BY => settled_by = Some(next.as_str()?.into()),
            field::CORRECTABLE => is_correctable = next.as_number::<u64>()? != 0,
            field::STOPPED_BECAUSE => stopped_because = Some(next.as_str()?.into()),
            field::REDACTED => redacted_attempt = next.as_number::<u32>()?,
            field::ANY_CONTENT => {
                extras.get_or_insert_default().matches_any_content = next.as_number::<u64>()? != 0;
            }
            // A copy, because a listing must not hold on to the reply that lies in the same bytes.
            field::OUTLINE => {
                let outline = Outline(Bytes::copy_from_slice(next.as_bytes()?));
                extras.get_or_insert_default().outline = Some(outline);
            }
            field::SCHEDULE => schedule = decode_schedule(next.as_bytes()?, version)?,
            number if MUST_UNDERSTAND.contains(&number) => {
                return Err(Malformed("it has a field that only a later release understands"));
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
        state::WAITING if journal.is_none() => return Err(Malformed("it waits without a journal")),
        state::WAITING => Phase::Waiting,
        state::CANCELLED => Phase::Cancelled,
        state::FAILED => Phase::Failed,
        state::RELEASED => Phase::Released,
        _ => return Err(Malformed("its state is missing or unknown")),
    };
    let (phase, journal) = match journal {
        Some((journal, attempt)) => with_journal(phase, journal, attempt == attempts),
        None => (phase, None),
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
        credentials,
        extras,
    };
    let data = Data {
        phase,
        request,
        recorded_at,
        attempts,
        failures,
        reconciler: reconciler.filter(|name| name != NO_RECONCILER),
        retention: retention
            .checked_sub(FOR_EVER)
            .map(|ms| (ms > 0).then(|| Duration::from_millis(ms))),
        note,
        resource_id,
        journal,
        spent_parts,
        history,
        settled_by,
        // Version 0.1.0 kept this field when it started another attempt.
        is_redacted: redacted_attempt == u32::max(attempts, 1),
        is_correctable,
        stopped_because,
        unknown_fields,
    };
    Ok(Some((data, schedule)))
}

fn encode_schedule(schedule: &Schedule, version: Version) -> Bytes {
    let mut out = Writer::with_capacity(48);
    out.number(schedule_field::VERSION, version.to_bits())
        .number(schedule_field::GROUP, schedule.group as u64)
        .number(
            schedule_field::DUE_IN,
            schedule.due_in.map_or(0, |it| millis(it).saturating_add(1)),
        )
        .number(schedule_field::ASKS, schedule.asks.into())
        .number(schedule_field::URGENT, schedule.is_urgent.into());
    if let Some(Change { version, at }) = schedule.last_change {
        out.number(schedule_field::CHANGE_VERSION, version.to_bits())
            .number(schedule_field::CHANGED_AT, at);
    }
    out.finish()
}

/// Gives `None` for a schedule that was not made for the write of `version`. Version 0.1 keeps this
/// field as it is when it changes a record.
fn decode_schedule(mut input: &[u8], version: Version) -> Result<Option<Schedule>, Malformed> {
    let (mut bound_to, mut group, mut due_in, mut asks, mut is_urgent) = (0, 0, 0, 0, false);
    let (mut change_version, mut changed_at) = (0, 0);
    while let Some(next) = Field::next(&mut input)? {
        match next.number {
            schedule_field::VERSION => bound_to = next.as_number()?,
            schedule_field::GROUP => group = next.as_number()?,
            schedule_field::DUE_IN => due_in = next.as_number::<u64>()?,
            schedule_field::ASKS => asks = next.as_number()?,
            schedule_field::URGENT => is_urgent = next.as_number::<u64>()? != 0,
            schedule_field::CHANGE_VERSION => change_version = next.as_number()?,
            schedule_field::CHANGED_AT => changed_at = next.as_number()?,
            _ => {}
        }
    }
    let change = Change { version: Version::from_bits(change_version), at: changed_at };
    let group = Group::of_number(group).filter(|_| bound_to == version.to_bits());
    Ok(group.map(|group| Schedule {
        group,
        due_in: due_in.checked_sub(1).map(Duration::from_millis),
        asks,
        is_urgent,
        last_change: (changed_at != 0).then_some(change),
    }))
}

/// Version 0.1.0 knew nothing of journals, and kept one as it was when it settled or claimed its record.
fn with_journal(phase: Phase, journal: Journal, is_current: bool) -> (Phase, Option<Box<Journal>>) {
    let phase = match phase {
        Phase::Committed(_) | Phase::Cancelled => return (phase, None),
        _ if is_current && phase.is_unsettled() => phase,
        _ if !journal.has_begun => return (phase, None),
        // Its "no effect" did not speak for the steps.
        Phase::Failed | Phase::Released => Phase::Interrupted,
        // A handler without steps has run since.
        Phase::InFlight { .. } | Phase::Interrupted => Phase::Unconfirmed(Doubt::LeaseLapsed),
        Phase::Unconfirmed(_) | Phase::Waiting => phase,
    };
    (phase, Some(Box::new(journal)))
}

/// What is left of a redacted reply: the statuses of a response, which are its only numbers.
pub(crate) fn statuses_of(protocol: Protocol, reply: &[u8]) -> Bytes {
    let mut input = if protocol == Protocol::Job { &[] } else { reply };
    let fields = std::iter::from_fn(|| Field::next(&mut input).ok()?);
    fields
        .filter(|field| field.as_number::<u64>().is_ok())
        .flat_map(|field| field.raw)
        .copied()
        .collect()
}

fn sender(field: &Field<'_>) -> Result<CallerDigest, Malformed> {
    let digest = field.as_bytes()?.try_into();
    digest.map(CallerDigest).map_err(|_| Malformed("its caller has the wrong length"))
}

fn position<T: PartialEq>(all: &[T], value: T) -> u64 {
    all.iter().take_while(|&other| *other != value).count() as u64
}

fn encode_journal(journal: &Journal, attempt: u32) -> Bytes {
    let kept_len = journal.kept_request.as_ref().map_or(0, Bytes::len);
    let steps_len: usize = journal.steps.iter().map(|step| 40 + step.size()).sum();
    let mut out = Writer::with_capacity(16 + kept_len + steps_len);
    out.number(journal_field::ATTEMPT, attempt.into())
        .number(journal_field::HAS_BEGUN, journal.has_begun.into())
        .number(journal_field::FINISHER_TRIES, journal.finisher_tries.into())
        .number(journal_field::IS_ACCEPTED, journal.is_accepted.into())
        .number(journal_field::CLOCK, plus_one(journal.clock))
        .number(journal_field::DEADLINE, plus_one(journal.deadline))
        .number(journal_field::WAKES_AT, plus_one(journal.wakes_at));
    let (course, reply) = match &journal.course {
        Course::Forward => (0, None),
        Course::PastReturn => (1, None),
        Course::UndoAsked(reply) => (2, reply.as_ref()),
        Course::Undoing(reply) => (3, reply.as_ref()),
    };
    out.number(journal_field::COURSE, course);
    encode_parts(&journal.parts, journal_field::PARTS, &mut out);
    for step in &journal.steps {
        out.bytes(journal_field::STEP, encode_step(step));
    }
    for (field, bytes) in [
        (journal_field::KEPT_REQUEST, journal.kept_request.as_ref()),
        (journal_field::UNDO_REPLY, reply),
        (journal_field::INTERIM, journal.interim.as_ref()),
    ] {
        if let Some(bytes) = bytes {
            out.bytes(field, bytes);
        }
    }
    out.finish()
}

/// A part is a journal that is framed, so that one which is cut short is unreadable.
pub(crate) fn encode_part(content: &Journal) -> Bytes {
    let journal = encode_journal(content, 0);
    let mut out = Writer::with_capacity(8 + journal.len());
    out.raw(&[PART]).bytes(field::JOURNAL, journal);
    out.finish()
}

pub(crate) fn decode_part(bytes: &Bytes) -> Result<Journal, Malformed> {
    const NO_PART: Malformed = Malformed("it is not a part of a journal");
    let Some((&PART, mut input)) = bytes.split_first() else { return Err(NO_PART) };
    let framed = Field::next(&mut input)?.filter(|it| it.number == field::JOURNAL);
    let framed = framed.filter(|_| input.is_empty()).ok_or(NO_PART)?;
    let (content, _) = decode_journal(&bytes.slice_ref(framed.as_bytes()?))?;
    let is_empty = content.steps.is_empty() && content.kept_request.is_none();
    if is_empty { Err(NO_PART) } else { Ok(content) }
}

fn encode_parts(parts: &Parts, field: u64, out: &mut Writer) {
    for (writer, numbers) in &parts.0 {
        let mut range = Writer::with_capacity(24);
        range
            .number(parts_field::WRITER, writer.to_bits())
            .number(parts_field::START, numbers.start.into())
            .number(parts_field::END, numbers.end.into());
        out.bytes(field, range.finish());
    }
}

/// Adds one range to `parts`.
fn decode_parts(mut input: &[u8], parts: &mut Parts) -> Result<(), Malformed> {
    let (mut writer, mut numbers) = (0, 0..0);
    while let Some(next) = Field::next(&mut input)? {
        match next.number {
            parts_field::WRITER => writer = next.as_number()?,
            parts_field::START => numbers.start = next.as_number()?,
            parts_field::END => numbers.end = next.as_number()?,
            _ => return Err(Malformed("a range of parts has an unknown field")),
        }
    }
    if numbers.is_empty() || numbers.end > MAX_PARTS {
        return Err(Malformed("a range of parts is empty or too long"));
    }
    parts.0.push((Version::from_bits(writer), numbers));
    Ok(())
}

/// A journal of only the last steps of `journal`, without their values and topics.
pub(crate) fn encode_history(journal: &Journal) -> Box<[u8]> {
    let kept = journal.step_count().min(MAX_HISTORY);
    let mut out = Writer::with_capacity(40 * kept);
    for step in journal.all_steps().skip(journal.step_count() - kept) {
        let mut step = Step { wait: None, ..step.clone() };
        // An empty value says that no signal has ended a wait.
        if let Progress::Finished(value) = &mut step.progress
            && !value.is_empty()
        {
            *value = Bytes::from_static(b"0");
        }
        out.bytes(journal_field::STEP, encode_step(&step));
    }
    out.finish()[..].into()
}

/// A history decides nothing, so one that cannot be read has no steps.
pub(crate) fn decode_history(history: &[u8]) -> Vec<Step> {
    let decoded = decode_journal(&Bytes::copy_from_slice(history));
    decoded.map(|(journal, _)| journal.steps).unwrap_or_default()
}

/// An absent number reads as zero, so a time that may be absent is stored one higher.
fn plus_one(time: Option<u64>) -> u64 {
    time.map_or(0, |time| time.saturating_add(1))
}

fn encode_step(step: &Step) -> Bytes {
    let mut out = Writer::with_capacity(64);
    let kind = match step.kind {
        Kind::Repeatable => 1,
        Kind::Once { has_look_up: false } => 2,
        Kind::Once { has_look_up: true } => 3,
        Kind::Transaction => 4,
        Kind::Read => 5,
        Kind::Wait => 6,
        Kind::List => 7,
    };
    let progress = match &step.progress {
        Progress::NotApplied => 1,
        Progress::Begun { stopped_at } => {
            out.number(step_field::STOPPED_AT, stopped_at.unwrap_or(0));
            2
        }
        Progress::Finished(value) => {
            out.bytes(step_field::VALUE, value);
            3
        }
        Progress::ValueLost => 4,
    };
    out.bytes(step_field::NAME, &step.name)
        .number(step_field::ITEM_LEN, step.item_len as u64)
        .number(step_field::KIND, kind)
        .number(step_field::PROGRESS, progress)
        .number(step_field::STARTED_AT, step.started_at)
        .number(step_field::FINISHED_AT, step.finished_at.unwrap_or(0))
        .number(step_field::IS_UNDO, step.is_undo.into())
        .number(step_field::SPENT_KEYS, step.spent_keys.into());
    if let Some(wait) = &step.wait {
        out.number(step_field::IS_ACROSS_SCOPES, wait.is_across_scopes.into())
            .number(step_field::DEADLINE, plus_one(Some(wait.deadline)))
            .number(step_field::NEXT_POLL, plus_one(wait.next_poll));
        if let Some(topic) = &wait.topic {
            out.bytes(step_field::TOPIC, topic);
        }
    }
    out.finish()
}

/// Gives the journal, and the number of the last attempt that kept it.
fn decode_journal(bytes: &Bytes) -> Result<(Journal, u32), Malformed> {
    let (mut attempt, mut course, mut reply) = (0, 0, None);
    let (mut journal, mut input) = (Journal::default(), &bytes[..]);
    while let Some(next) = Field::next(&mut input)? {
        match next.number {
            journal_field::ATTEMPT => attempt = next.as_number()?,
            journal_field::HAS_BEGUN => journal.has_begun = next.as_number::<u64>()? != 0,
            journal_field::STEP => {
                journal.steps.push(decode_step(&bytes.slice_ref(next.as_bytes()?))?)
            }
            journal_field::KEPT_REQUEST => {
                journal.kept_request = Some(bytes.slice_ref(next.as_bytes()?))
            }
            journal_field::FINISHER_TRIES => journal.finisher_tries = next.as_number()?,
            journal_field::IS_ACCEPTED => journal.is_accepted = next.as_number::<u64>()? != 0,
            journal_field::COURSE => course = next.as_number::<u64>()?,
            journal_field::UNDO_REPLY => reply = Some(bytes.slice_ref(next.as_bytes()?)),
            journal_field::CLOCK => journal.clock = next.as_number::<u64>()?.checked_sub(1),
            journal_field::DEADLINE => journal.deadline = next.as_number::<u64>()?.checked_sub(1),
            journal_field::WAKES_AT => journal.wakes_at = next.as_number::<u64>()?.checked_sub(1),
            journal_field::INTERIM => journal.interim = Some(bytes.slice_ref(next.as_bytes()?)),
            journal_field::PARTS => decode_parts(next.as_bytes()?, &mut journal.parts)?,
            _ => return Err(Malformed("its journal has an unknown field")),
        }
    }
    journal.course = match course {
        0 => Course::Forward,
        1 => Course::PastReturn,
        2 => Course::UndoAsked(reply),
        3 => Course::Undoing(reply),
        _ => return Err(Malformed("its course is unknown")),
    };
    Ok((journal, attempt))
}

fn decode_step(bytes: &Bytes) -> Result<Step, Malformed> {
    let (mut name, mut item_len, mut value, mut input) = ("", 0, None, &bytes[..]);
    let (mut kind, mut progress, mut started_at, mut finished_at, mut stopped_at) = (0, 0, 0, 0, 0);
    let (mut is_undo, mut spent_keys, mut wait) = (false, 0, None::<Box<Waiting>>);
    while let Some(next) = Field::next(&mut input)? {
        match next.number {
            step_field::NAME => name = next.as_str()?,
            step_field::ITEM_LEN => item_len = next.as_number()?,
            step_field::KIND => kind = next.as_number::<u64>()?,
            step_field::PROGRESS => progress = next.as_number::<u64>()?,
            step_field::VALUE => value = Some(bytes.slice_ref(next.as_bytes()?)),
            step_field::STARTED_AT => started_at = next.as_number()?,
            step_field::FINISHED_AT => finished_at = next.as_number()?,
            step_field::STOPPED_AT => stopped_at = next.as_number()?,
            step_field::IS_UNDO => is_undo = next.as_number::<u64>()? != 0,
            step_field::SPENT_KEYS => spent_keys = next.as_number()?,
            step_field::TOPIC => wait.get_or_insert_default().topic = Some(next.as_str()?.into()),
            step_field::IS_ACROSS_SCOPES => {
                wait.get_or_insert_default().is_across_scopes = next.as_number::<u64>()? != 0
            }
            step_field::DEADLINE => {
                wait.get_or_insert_default().deadline = next.as_number::<u64>()?.saturating_sub(1)
            }
            step_field::NEXT_POLL => {
                wait.get_or_insert_default().next_poll = next.as_number::<u64>()?.checked_sub(1)
            }
            _ => return Err(Malformed("a step has an unknown field")),
        }
    }
    let kind = match kind {
        1 => Kind::Repeatable,
        2 | 3 => Kind::Once { has_look_up: kind == 3 },
        4 => Kind::Transaction,
        5 => Kind::Read,
        6 => Kind::Wait,
        7 => Kind::List,
        _ => return Err(Malformed("a step's kind is missing or unknown")),
    };
    let progress = match (progress, value) {
        (1, None) => Progress::NotApplied,
        (2, None) => Progress::Begun { stopped_at: (stopped_at != 0).then_some(stopped_at) },
        (3, Some(value)) => Progress::Finished(value),
        (4, None) => Progress::ValueLost,
        _ => return Err(Malformed("a step's progress is missing or unknown")),
    };
    if !name.is_char_boundary(item_len) {
        return Err(Malformed("a step's item is no part of its name"));
    }
    let finished_at = (finished_at != 0).then_some(finished_at);
    Ok(Step {
        name: name.to_owned(),
        item_len,
        kind,
        progress,
        started_at,
        finished_at,
        is_undo,
        spent_keys,
        wait,
    })
}
