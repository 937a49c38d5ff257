//! Numbered fields in the protobuf wire format, for stored records and gRPC status details.
//!
//! Generated protobuf code drops the fields it does not know. Records must keep them.

use bytes::Bytes;

const VARINT: u64 = 0;
const LENGTH_DELIMITED: u64 = 2;

/// Builds a message.
pub(crate) struct Writer(Vec<u8>);

impl Writer {
    pub(crate) fn with_capacity(capacity: usize) -> Self {
        Self(Vec::with_capacity(capacity))
    }

    #[inline]
    pub(crate) fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    /// Writes a number, unless it is zero, which is what an absent one reads as.
    #[inline]
    pub(crate) fn number(&mut self, field: u64, value: u64) -> &mut Self {
        if value != 0 {
            self.head(field << 3 | VARINT, value);
        }
        self
    }

    pub(crate) fn bytes(&mut self, field: u64, value: impl AsRef<[u8]>) -> &mut Self {
        let value = value.as_ref();
        self.head(field << 3 | LENGTH_DELIMITED, value.len() as u64);
        self.raw(value)
    }

    /// Writes one field whose value is `pieces`, end to end.
    #[inline]
    pub(crate) fn joined(&mut self, field: u64, pieces: &[&[u8]]) -> &mut Self {
        let len = pieces.iter().map(|piece| piece.len() as u64).sum();
        self.head(field << 3 | LENGTH_DELIMITED, len);
        pieces.iter().fold(self, |writer, piece| writer.raw(piece))
    }

    pub(crate) fn finish(self) -> Bytes {
        self.0.into()
    }

    /// Writes a field's tag, and then its number or its length.
    // A request runs through most of its code once, so fewer copies mean fewer cache misses.
    #[inline(never)]
    fn head(&mut self, tag: u64, number: u64) {
        if (tag | number) < 0x80 {
            return self.0.extend_from_slice(&[tag as u8, number as u8]);
        }
        self.varint(tag);
        self.varint(number);
    }

    #[inline]
    fn varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
    }
}

/// One field of a message.
pub(crate) struct Field<'a> {
    pub(crate) number: u64,
    value: Value<'a>,
    /// The field as it was written, with its tag.
    pub(crate) raw: &'a [u8],
}

enum Value<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

/// Why stored bytes cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Malformed(pub(crate) &'static str);

const CUT_SHORT: Malformed = Malformed("it is cut short");
const WRONG_TYPE: Malformed = Malformed("a field has the wrong type");

impl<'a> Field<'a> {
    /// Takes the next field off the front of `input`.
    #[inline]
    pub(crate) fn next(input: &mut &'a [u8]) -> Result<Option<Self>, Malformed> {
        let start = *input;
        if start.is_empty() {
            return Ok(None);
        }
        let (tag, number) = (varint(input)?, varint(input)?);
        let value = match tag & 7 {
            VARINT => Value::Number(number),
            LENGTH_DELIMITED => {
                let length = usize::try_from(number).map_err(|_| CUT_SHORT)?;
                Value::Bytes(input.split_off(..length).ok_or(CUT_SHORT)?)
            }
            _ => return Err(WRONG_TYPE),
        };
        Ok(Some(Self { number: tag >> 3, value, raw: &start[..start.len() - input.len()] }))
    }

    pub(crate) fn as_number<T: TryFrom<u64>>(&self) -> Result<T, Malformed> {
        match self.value {
            Value::Number(n) => n.try_into().map_err(|_| Malformed("a number is out of range")),
            Value::Bytes(_) => Err(WRONG_TYPE),
        }
    }

    pub(crate) fn as_bytes(&self) -> Result<&'a [u8], Malformed> {
        match self.value {
            Value::Bytes(bytes) => Ok(bytes),
            Value::Number(_) => Err(WRONG_TYPE),
        }
    }

    pub(crate) fn as_str(&self) -> Result<&'a str, Malformed> {
        str::from_utf8(self.as_bytes()?).map_err(|_| Malformed("a text is not UTF-8"))
    }
}

#[inline]
fn varint(input: &mut &[u8]) -> Result<u64, Malformed> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *input.split_off_first().ok_or(CUT_SHORT)?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(value);
        }
    }
    Err(Malformed("a number is too long"))
}
