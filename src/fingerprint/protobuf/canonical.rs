//! The canonical form of a protobuf message.
//!
//! Occurrences are only reordered, and only where no decoder can tell. Those of one field, one oneof
//! or one map key override or extend each other, so they keep their order.

use super::{
    schema::{Holds, MessageType},
    wire::{self, Occurrence, Value, WireType},
};
use crate::fingerprint::{content::ContentError, grpc::unreadable, hasher::Hasher};

/// Two values that the wire format leaves unused, in place of a key's wire type.
const NESTED: u8 = 6;
const EXCLUDED: u8 = 7;

/// How the messages of one call are read.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    pub(crate) input: MessageType<'a>,
    pub(crate) max_depth: usize,
    /// Whether a message that a server could not decode is an error. Otherwise it has no digest, or
    /// has one although a string is not UTF-8 or an excluded field is malformed.
    pub(crate) must_decode: bool,
}

/// Why a message has no canonical form.
enum Flaw<'s> {
    TooDeep,
    Malformed(MessageType<'s>),
    /// The field's number, and what is wrong with it.
    InField(MessageType<'s>, u32, &'static str),
}

impl Reader<'_> {
    /// `None` if the message does not fit its type.
    pub(crate) fn digest(self, message: &[u8]) -> Result<Option<[u8; 32]>, ContentError> {
        let mut hasher = Hasher::new();
        let cause = match self.write_message(&mut hasher, self.input, message, self.max_depth) {
            Ok(()) => return Ok(Some(hasher.finish())),
            Err(Flaw::TooDeep) => return Err(ContentError::TooDeep { limit: self.max_depth }),
            Err(_) if !self.must_decode => return Ok(None),
            Err(Flaw::Malformed(of)) => format!("a {} is cut off or malformed", of.full_name()),
            Err(Flaw::InField(of, number, flaw)) => {
                let name = of.field(number).map_or(number.to_string(), |field| field.name.clone());
                format!("the field {}.{name} {flaw}", of.full_name())
            }
        };
        Err(unreadable(format!("the gRPC message cannot be decoded: {cause}")))
    }

    fn write_message<'s>(
        self,
        hasher: &mut Hasher,
        of: MessageType<'s>,
        message: &[u8],
        levels: usize,
    ) -> Result<(), Flaw<'s>> {
        let levels = levels.checked_sub(1).ok_or(Flaw::TooDeep)?;
        for place in sorted_places(of, message).ok_or(Flaw::Malformed(of))? {
            let occurrence = place.read(message).ok_or(Flaw::Malformed(of))?;
            let Some(field) = of.field(occurrence.number).filter(|field| field.excluded) else {
                self.write_occurrence(hasher, of, occurrence, levels)?;
                continue;
            };
            // Setting it clears the rest of its oneof.
            if field.oneof.is_some() {
                write_key(hasher, field.number, EXCLUDED);
            }
            if self.must_decode {
                self.check_occurrence(of, occurrence, levels)?;
            }
        }
        hasher.byte(0);
        Ok(())
    }

    /// Never inlined, so that only the levels that need it have a second hasher on their stack.
    #[inline(never)]
    fn check_occurrence<'s>(
        self,
        of: MessageType<'s>,
        occurrence: Occurrence<'_>,
        levels: usize,
    ) -> Result<(), Flaw<'s>> {
        self.write_occurrence(&mut Hasher::new(), of, occurrence, levels)
    }

    fn write_occurrence<'s>(
        self,
        hasher: &mut Hasher,
        of: MessageType<'s>,
        occurrence: Occurrence<'_>,
        levels: usize,
    ) -> Result<(), Flaw<'s>> {
        if let Some((inner, bytes)) = nested(of, occurrence) {
            write_key(hasher, occurrence.number, NESTED);
            return self.write_message(hasher, inner, bytes, levels);
        }
        let flaw = match write_flat(hasher, of, occurrence) {
            None => Some("does not hold its declared type"),
            Some(()) if self.must_decode => flaw_in_bytes(of, occurrence, levels),
            Some(()) => None,
        };
        flaw.map_or(Ok(()), |flaw| Err(Flaw::InField(of, occurrence.number, flaw)))
    }
}

/// What a decoder would refuse in bytes that the canonical form takes as they are.
fn flaw_in_bytes(
    of: MessageType<'_>,
    Occurrence { number, wire_type, value }: Occurrence<'_>,
    levels: usize,
) -> Option<&'static str> {
    let Value::Bytes(mut bytes) = value else { return None };
    if wire_type == WireType::StartGroup {
        let is_matched = wire::matched_group(&mut bytes, number, levels).is_some();
        return (!is_matched).then_some("is a group that is closed wrongly or nested too deeply");
    }
    (of.field(number)?.holds == Holds::Text && str::from_utf8(bytes).is_err())
        .then_some("is not valid UTF-8")
}

/// Where an occurrence is, kept small because a message may have one for every two bytes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    /// The field's number, or its oneof's.
    rank: u32,
    /// A frame's length has 32 bits.
    offset: u32,
}

impl Place {
    fn read(self, message: &[u8]) -> Option<Occurrence<'_>> {
        wire::occurrence(&mut &message[self.offset as usize..])
    }
}

fn sorted_places(of: MessageType<'_>, message: &[u8]) -> Option<Vec<Place>> {
    let mut places = Vec::new();
    let mut rest = message;
    while !rest.is_empty() {
        let offset = (message.len() - rest.len()) as u32;
        let number = wire::occurrence(&mut rest)?.number;
        let rank = of.field(number).and_then(|field| field.oneof).unwrap_or(number);
        places.push(Place { rank, offset });
    }
    places.sort_unstable();

    for run in places.chunk_by_mut(|a, b| a.rank == b.rank) {
        let inner = of.field(run[0].rank).and_then(|field| of.inside(field));
        if let Some(entry) = inner.filter(|inner| inner.is_map_entry()) {
            run.sort_by_cached_key(|place| map_key(entry, place.read(message)?.value));
        }
    }
    Some(places)
}

/// The key as a decoder sees it, so that two spellings of one key are not taken for two keys.
fn map_key<'a>(of: MessageType<'_>, entry: Value<'a>) -> Option<(u64, &'a [u8])> {
    let Value::Bytes(mut entry) = entry else { return None };
    let holds = of.field(1)?.holds;
    let mut key = (0, &[][..]);
    while let Some(Occurrence { number, value, .. }) = wire::occurrence(&mut entry) {
        match (number, value, holds) {
            (1, Value::Bytes(text), _) => key.1 = text,
            (1, Value::Number(bits), Holds::Bool) => key.0 = bits.min(1),
            (1, Value::Number(bits), Holds::Narrow) => key.0 = u64::from(bits as u32),
            (1, Value::Number(bits), _) => key.0 = bits,
            _ => {}
        }
    }
    Some(key)
}

/// The message that an occurrence holds, if it holds one.
fn nested<'s, 'a>(
    of: MessageType<'s>,
    occurrence: Occurrence<'a>,
) -> Option<(MessageType<'s>, &'a [u8])> {
    let field = of.field(occurrence.number)?;
    let Value::Bytes(bytes) = occurrence.value else { return None };
    (field.wire_type == occurrence.wire_type).then_some((of.inside(field)?, bytes))
}

/// `None` if the occurrence does not fit its field.
fn write_flat(hasher: &mut Hasher, of: MessageType<'_>, occurrence: Occurrence<'_>) -> Option<()> {
    let Occurrence { number, wire_type, value } = occurrence;
    match of.field(number) {
        Some(field) if field.wire_type != wire_type => {
            let packable =
                field.repeated && matches!(field.holds, Holds::Bool | Holds::Narrow | Holds::Wide);
            let (true, WireType::LengthDelimited, Value::Bytes(mut packed)) =
                (packable, wire_type, value)
            else {
                return None;
            };
            while !packed.is_empty() {
                let element = wire::value(&mut packed, field.wire_type)?;
                write_value(hasher, number, field.wire_type, element);
            }
        }
        _ => write_value(hasher, number, wire_type, value),
    }
    Some(())
}

fn write_value(hasher: &mut Hasher, number: u32, wire_type: WireType, value: Value<'_>) {
    write_key(hasher, number, wire_type as u8);
    match value {
        Value::Number(bits) => hasher.varint(bits),
        Value::Bytes(bytes) => hasher.framed(bytes),
    }
}

fn write_key(hasher: &mut Hasher, number: u32, wire_type: u8) {
    hasher.varint(u64::from(number) * 8 + u64::from(wire_type));
}
