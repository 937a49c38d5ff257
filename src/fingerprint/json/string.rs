//! Strings, written with their escapes resolved.

use super::{Cursor, Stop};

/// Copies a string from after its opening quote, and moves past its closing one.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn write(input: &[u8], output: &mut [u8], mut at: Cursor) -> Result<Cursor, Stop> {
    loop {
        let word = match input.get(at.read()..at.read() + 8).and_then(<[u8]>::first_chunk) {
            Some(word) => *word,
            None => last_word(&input[at.read()..]),
        };
        // Whatever is copied past the end of the string is overwritten by the next token.
        output[at.written()..at.written() + 8].copy_from_slice(&word);
        let word = u64::from_le_bytes(word);
        let special = special_bytes(word);
        if special == 0 {
            at = at.advance(8, 8);
            continue;
        }
        let plain = special.trailing_zeros() as usize / 8;
        at = at.advance(plain + 1, plain);
        match (word >> (8 * plain)) as u8 {
            b'"' => return Ok(at),
            b'\\' => at = unescape(input, output, at).ok_or(Stop::Malformed)?,
            _ => return Err(Stop::Malformed),
        }
    }
}

/// Pads with zeros, which no string may hold.
#[cold]
fn last_word(rest: &[u8]) -> [u8; 8] {
    let mut word = [0; 8];
    word[..rest.len()].copy_from_slice(rest);
    word
}

/// Sets the high bit of the first quote, backslash or control character, and of no byte before it.
#[inline]
fn special_bytes(word: u64) -> u64 {
    const fn each(byte: u8) -> u64 {
        u64::from_ne_bytes([byte; 8])
    }
    // Flipping bit 1 turns a quote into 0x20, next to the control characters, and a space into 0x22.
    let quote_or_control = (word ^ each(0x02)).wrapping_sub(each(0x21));
    let backslash = (word ^ each(b'\\')).wrapping_sub(each(0x01));
    (quote_or_control | backslash) & !word & each(0x80)
}

/// Resolves the escape whose backslash is just before `at`.
#[cold]
fn unescape(input: &[u8], output: &mut [u8], at: Cursor) -> Option<Cursor> {
    output[at.written()] = match *input.get(at.read())? {
        byte @ (b'"' | b'\\' | b'/') => byte,
        b'b' => 0x08,
        b'f' => 0x0c,
        b'n' => b'\n',
        b'r' => b'\r',
        b't' => b'\t',
        _ => return unescape_unicode(input, output, at),
    };
    Some(at.advance(1, 1))
}

fn unescape_unicode(input: &[u8], output: &mut [u8], at: Cursor) -> Option<Cursor> {
    const ESCAPE_LEN: usize = r"\u0000".len();
    let start = at.read() - 1;
    let first = code_unit(&input[start..])?;
    let second = code_unit(&input[start + ESCAPE_LEN..]);
    let output = &mut output[at.written()..];
    let (units, written) = match char::decode_utf16([first].into_iter().chain(second)).next()? {
        Ok(character) => (character.len_utf16(), character.encode_utf8(output).len()),
        // A lone surrogate gets the three bytes that UTF-8 would give it, which no text has.
        Err(_) => {
            let continuation = |bits: u16| 0x80 + (bits % 64) as u8;
            output[..3].copy_from_slice(&[0xed, continuation(first >> 6), continuation(first)]);
            (1, 3)
        }
    };
    Some(at.advance(units * ESCAPE_LEN - 1, written))
}

fn code_unit(input: &[u8]) -> Option<u16> {
    let mut unit = [0; 2];
    hex::decode_to_slice(input.strip_prefix(br"\u")?.get(..4)?, &mut unit).ok()?;
    Some(u16::from_be_bytes(unit))
}
