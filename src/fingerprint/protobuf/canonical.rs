//! The canonical form of a protobuf message.
//!
//! Occurrences are only reordered, and only where no decoder can tell. Those of one field, one oneof
//! or one map key override or extend each other, so they keep their order.

use prost_reflect::prost::encoding::WireType;

use super::{
    schema::{Holds, MessageType},
    wire::{self, Occurrence, Value},
};
use crate::fingerprint::{error::Stop, hasher::Hasher};

/// Two values that the wire format leaves unused, in place of a key's wire type.
const NESTED: u8 = 6;
const EXCLUDED: u8 = 7;

pub(in crate::fingerprint) fn digest(
    of: MessageType<'_>,
    message: &[u8],
    max_depth: usize,
) -> Result<[u8; 32], Stop> {
    let mut hasher = Hasher::new();
    write_message(&mut hasher, of, message, max_depth)?;
    Ok(hasher.finish())
}

fn write_message(
    hasher: &mut Hasher,
    of: MessageType<'_>,
    message: &[u8],
    levels: usize,
) -> Result<(), Stop> {
    let levels = levels.checked_sub(1).ok_or(Stop::TooDeep)?;
    for place in sorted_places(of, message).ok_or(Stop::Malformed)? {
        let occurrence = place.read(message).ok_or(Stop::Malformed)?;
        match nested(of, occurrence) {
            Some((inner, bytes)) => {
                write_key(hasher, occurrence.number, NESTED);
                write_message(hasher, inner, bytes, levels)?;
            }
            None => write_flat(hasher, of, occurrence).ok_or(Stop::Malformed)?,
        }
    }
    hasher.byte(0);
    Ok(())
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

/// The message that an occurrence holds, if it holds one that counts.
fn nested<'s, 'a>(
    of: MessageType<'s>,
    occurrence: Occurrence<'a>,
) -> Option<(MessageType<'s>, &'a [u8])> {
    let field = of.field(occurrence.number)?;
    let Value::Bytes(bytes) = occurrence.value else { return None };
    (!field.excluded && field.wire_type == occurrence.wire_type)
        .then_some((of.inside(field)?, bytes))
}

/// `None` if the occurrence does not fit its field.
fn write_flat(hasher: &mut Hasher, of: MessageType<'_>, occurrence: Occurrence<'_>) -> Option<()> {
    let Occurrence { number, wire_type, value } = occurrence;
    match of.field(number) {
        // Setting it clears the rest of its oneof.
        Some(field) if field.excluded && field.oneof.is_some() => {
            write_key(hasher, number, EXCLUDED);
        }
        Some(field) if field.excluded => {}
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
