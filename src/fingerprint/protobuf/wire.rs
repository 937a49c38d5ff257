//! Protobuf's wire format.
//!
//! What is malformed here decides a stored format, so none of it is left to prost's internals.

/// How a value is laid out. The numbers are those on the wire.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WireType {
    Varint = 0,
    SixtyFourBit = 1,
    LengthDelimited = 2,
    StartGroup = 3,
    EndGroup = 4,
    ThirtyTwoBit = 5,
}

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
    let (number, wire_type) = key(input)?;
    Some(Occurrence { number, wire_type, value: value(input, wire_type)? })
}

pub(super) fn value<'a>(input: &mut &'a [u8], wire_type: WireType) -> Option<Value<'a>> {
    let little_endian =
        |bytes: &[u8]| bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte));
    Some(match wire_type {
        WireType::Varint => Value::Number(varint(input)?),
        WireType::SixtyFourBit => Value::Number(little_endian(input.split_off(..8)?)),
        WireType::ThirtyTwoBit => Value::Number(little_endian(input.split_off(..4)?)),
        WireType::LengthDelimited => {
            let length = usize::try_from(varint(input)?).ok()?;
            Value::Bytes(input.split_off(..length)?)
        }
        WireType::StartGroup => Value::Bytes(group(input)?),
        WireType::EndGroup => return None,
    })
}

/// Takes the rest of a group off `input`, if it and the groups in it each close with their own
/// number, within `levels`. Decoders ask that much; the canonical form does not.
pub(super) fn matched_group(input: &mut &[u8], number: u32, levels: usize) -> Option<()> {
    let levels = levels.checked_sub(1)?;
    loop {
        match key(input)? {
            (inner, WireType::StartGroup) => matched_group(input, inner, levels)?,
            (closing, WireType::EndGroup) => return (closing == number).then_some(()),
            (_, other) => drop(value(input, other)?),
        }
    }
}

/// Finds the end of a group by counting, so groups may nest to any depth.
fn group<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let mut rest = *input;
    let mut depth = 1_usize;
    while depth > 0 {
        match key(&mut rest)?.1 {
            WireType::StartGroup => depth += 1,
            WireType::EndGroup => depth -= 1,
            other => drop(value(&mut rest, other)?),
        }
    }
    input.split_off(..input.len() - rest.len())
}

/// A field's number, which is never zero, and its wire type.
fn key(input: &mut &[u8]) -> Option<(u32, WireType)> {
    let key = u32::try_from(varint(input)?).ok()?;
    let wire_type = match key % 8 {
        0 => WireType::Varint,
        1 => WireType::SixtyFourBit,
        2 => WireType::LengthDelimited,
        3 => WireType::StartGroup,
        4 => WireType::EndGroup,
        5 => WireType::ThirtyTwoBit,
        _ => return None,
    };
    (key >= 8).then_some((key / 8, wire_type))
}

/// Up to ten bytes, of which the tenth holds only the 64th bit.
fn varint(input: &mut &[u8]) -> Option<u64> {
    let mut number = 0;
    for shift in (0..64).step_by(7) {
        let byte = *input.split_off_first()?;
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return (shift < 63 || byte < 2).then_some(number);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_varint_has_at_most_ten_bytes_and_64_bits() {
        for (hex, number) in [
            ("00", Some(0)),
            ("ac02", Some(300)),
            ("81808080808080808000", Some(1)),
            ("ffffffffffffffffff01", Some(u64::MAX)),
            ("ffffffffffffffffff02", None),
            ("8180808080808080808000", None),
            ("80", None),
            ("", None),
        ] {
            assert_eq!(varint(&mut &hex::decode(hex).unwrap()[..]), number, "{hex}");
        }
    }

    #[test]
    fn a_key_has_32_bits_a_number_and_one_of_six_wire_types() {
        for (hex, expected) in [
            ("08", Some((1, 0))),
            ("fdffffff0f", Some(((1 << 29) - 1, 5))),
            ("8880808010", None),
            ("02", None),
            ("0e", None),
            ("0f", None),
        ] {
            let read = key(&mut &hex::decode(hex).unwrap()[..]);
            assert_eq!(read.map(|(number, wire_type)| (number, wire_type as u8)), expected);
        }
    }
}
