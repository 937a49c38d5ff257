//! Protobuf's wire format.

use prost_reflect::prost::encoding::{WireType, decode_key, decode_varint};

/// One occurrence of a field.
#[derive(Clone, Copy)]
pub(super) struct Occurrence<'a> {
    pub(super) number: u32,
    pub(super) wire_type: WireType,
    pub(super) value: Value<'a>,
}

#[derive(Clone, Copy)]
pub(super) enum Value<'a> {
    /// A varint, or the bits of a fixed-width number.
    Number(u64),
    /// What a length covers, or all of a group after its opening key.
    Bytes(&'a [u8]),
}

/// Takes one occurrence off `input`. `None` if that is empty or malformed.
pub(super) fn occurrence<'a>(input: &mut &'a [u8]) -> Option<Occurrence<'a>> {
    let (number, wire_type) = decode_key(input).ok()?;
    Some(Occurrence { number, wire_type, value: value(input, wire_type)? })
}

pub(super) fn value<'a>(input: &mut &'a [u8], wire_type: WireType) -> Option<Value<'a>> {
    let little_endian =
        |bytes: &[u8]| bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte));
    Some(match wire_type {
        WireType::Varint => Value::Number(decode_varint(input).ok()?),
        WireType::SixtyFourBit => Value::Number(little_endian(input.split_off(..8)?)),
        WireType::ThirtyTwoBit => Value::Number(little_endian(input.split_off(..4)?)),
        WireType::LengthDelimited => {
            let length = usize::try_from(decode_varint(input).ok()?).ok()?;
            Value::Bytes(input.split_off(..length)?)
        }
        WireType::StartGroup => Value::Bytes(group(input)?),
        WireType::EndGroup => return None,
    })
}

/// Finds the end of a group by counting, so groups may nest to any depth.
fn group<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let mut rest = *input;
    let mut depth = 1_usize;
    while depth > 0 {
        match decode_key(&mut rest).ok()?.1 {
            WireType::StartGroup => depth += 1,
            WireType::EndGroup => depth -= 1,
            other => drop(value(&mut rest, other)?),
        }
    }
    input.split_off(..input.len() - rest.len())
}
