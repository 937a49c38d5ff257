//! The stored form of a journal. `docs/formats.md` specifies it.

use bytes::Bytes;

use super::journal::{Journal, Kind, Progress, Step};
use crate::wire::{Field, Malformed, Writer};

mod field {
    pub(super) const ATTEMPT: u64 = 1;
    pub(super) const HAS_BEGUN: u64 = 2;
    pub(super) const STEP: u64 = 3;
    pub(super) const KEPT_REQUEST: u64 = 4;
    pub(super) const FINISHER_TRIES: u64 = 5;
}

mod step_field {
    pub(super) const NAME: u64 = 1;
    pub(super) const KIND: u64 = 2;
    pub(super) const PROGRESS: u64 = 3;
    pub(super) const VALUE: u64 = 4;
    pub(super) const STARTED_AT: u64 = 5;
    pub(super) const FINISHED_AT: u64 = 6;
    pub(super) const STOPPED_AT: u64 = 7;
}

pub(super) fn encode(journal: &Journal) -> Bytes {
    let kept_len = journal.kept_request.as_ref().map_or(0, Bytes::len);
    let mut out = Writer::with_capacity(16 + kept_len + journal.size() + 40 * journal.steps.len());
    out.number(field::ATTEMPT, journal.attempt.into())
        .number(field::HAS_BEGUN, journal.has_begun.into())
        .number(field::FINISHER_TRIES, journal.finisher_tries.into());
    for step in &journal.steps {
        out.bytes(field::STEP, encode_step(step));
    }
    if let Some(request) = &journal.kept_request {
        out.bytes(field::KEPT_REQUEST, request);
    }
    out.finish()
}

fn encode_step(step: &Step) -> Bytes {
    let mut out = Writer::with_capacity(64);
    let kind = match step.kind {
        Kind::Repeatable => 1,
        Kind::Once { has_look_up: false } => 2,
        Kind::Once { has_look_up: true } => 3,
        Kind::Transaction => 4,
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
        .number(step_field::KIND, kind)
        .number(step_field::PROGRESS, progress)
        .number(step_field::STARTED_AT, step.started_at)
        .number(step_field::FINISHED_AT, step.finished_at.unwrap_or(0));
    out.finish()
}

/// A field that this release does not know makes the journal unreadable: to resume without it could
/// repeat an effect.
pub(super) fn decode(bytes: &Bytes) -> Result<Journal, Malformed> {
    let (mut journal, mut input) = (Journal::default(), &bytes[..]);
    while let Some(next) = Field::next(&mut input)? {
        match next.number {
            field::ATTEMPT => journal.attempt = next.as_number()?,
            field::HAS_BEGUN => journal.has_begun = next.as_number::<u64>()? != 0,
            field::STEP => journal.steps.push(decode_step(&bytes.slice_ref(next.as_bytes()?))?),
            field::KEPT_REQUEST => journal.kept_request = Some(bytes.slice_ref(next.as_bytes()?)),
            field::FINISHER_TRIES => journal.finisher_tries = next.as_number()?,
            _ => return Err(Malformed("its journal has an unknown field")),
        }
    }
    Ok(journal)
}

fn decode_step(bytes: &Bytes) -> Result<Step, Malformed> {
    let (mut name, mut value, mut input) = ("", None, &bytes[..]);
    let (mut kind, mut progress, mut started_at, mut finished_at, mut stopped_at) = (0, 0, 0, 0, 0);
    while let Some(next) = Field::next(&mut input)? {
        match next.number {
            step_field::NAME => name = next.as_str()?,
            step_field::KIND => kind = next.as_number::<u64>()?,
            step_field::PROGRESS => progress = next.as_number::<u64>()?,
            step_field::VALUE => value = Some(bytes.slice_ref(next.as_bytes()?)),
            step_field::STARTED_AT => started_at = next.as_number()?,
            step_field::FINISHED_AT => finished_at = next.as_number()?,
            step_field::STOPPED_AT => stopped_at = next.as_number()?,
            _ => return Err(Malformed("a step has an unknown field")),
        }
    }
    let kind = match kind {
        1 => Kind::Repeatable,
        2 | 3 => Kind::Once { has_look_up: kind == 3 },
        4 => Kind::Transaction,
        _ => return Err(Malformed("a step's kind is missing or unknown")),
    };
    let progress = match (progress, value) {
        (1, None) => Progress::NotApplied,
        (2, None) => Progress::Begun { stopped_at: (stopped_at != 0).then_some(stopped_at) },
        (3, Some(value)) => Progress::Finished(value),
        (4, None) => Progress::ValueLost,
        _ => return Err(Malformed("a step's progress is missing or unknown")),
    };
    let finished_at = (finished_at != 0).then_some(finished_at);
    Ok(Step { name: name.to_owned(), kind, progress, started_at, finished_at })
}
