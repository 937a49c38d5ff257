//! The canonical form of each kind of token.

/// Each token starts with one of these. None occurs in UTF-8, so text needs no escapes or lengths.
pub(super) mod tag {
    /// An element that the selection leaves out.
    pub(crate) const HOLE: u8 = 0xf5;
    pub(crate) const NULL: u8 = 0xf6;
    pub(crate) const FALSE: u8 = 0xf7;
    pub(crate) const TRUE: u8 = 0xf8;
    pub(crate) const NUMBER: u8 = 0xf9;
    pub(crate) const STRING: u8 = 0xfa;
    pub(crate) const NAME: u8 = 0xfb;
    pub(crate) const ARRAY: u8 = 0xfc;
    pub(crate) const OBJECT: u8 = 0xfd;
    pub(crate) const END: u8 = 0xfe;
}

/// Why a parser gave up on a document.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    Malformed,
    TooDeep,
}

/// How far the input has been read, and the output written.
///
/// With 32 bits each, the compiler knows that adding to them cannot overflow a `usize`.
#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    pub(super) read: u32,
    pub(super) written: u32,
}

impl Cursor {
    #[inline(always)]
    pub(super) fn read(self) -> usize {
        self.read as usize
    }

    #[inline(always)]
    pub(super) fn written(self) -> usize {
        self.written as usize
    }

    #[inline(always)]
    pub(super) fn advance(self, read: usize, written: usize) -> Self {
        Self { read: self.read + read as u32, written: self.written + written as u32 }
    }
}

pub(super) fn without_bom(body: &[u8]) -> &[u8] {
    body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body)
}

pub(super) fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\n' | b'\r')
}

/// Copies a string from after its opening quote with its escapes resolved, and moves past its closing one.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn write_string(
    input: &[u8],
    output: &mut [u8],
    mut at: Cursor,
) -> Result<Cursor, Stop> {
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

/// The longest plain spelling, without its sign.
const MAX_PLAIN_LEN: usize = 15;

/// An exponent of this many digits fits an `i64`, also when the length of a body is added.
const MAX_SMALL_EXPONENT_DIGITS: usize = 18;

/// Holds a plain number and the byte that ends it.
const WINDOW: usize = MAX_PLAIN_LEN + 1;

/// Writes the number at `at`, with its tag, exactly and in one spelling for each value.
///
/// That is the plain one where it is short (`-12.5`, `1000`, `0`), since most numbers are sent so.
/// Otherwise it is digits that neither start nor end with a zero, and a power of ten (`125e-30`).
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn write_number(input: &[u8], output: &mut [u8], at: Cursor) -> Result<Cursor, Stop> {
    if let Some(text) = input.get(at.read()..at.read() + WINDOW).and_then(<[u8]>::first_chunk) {
        let to = &mut output[at.written()..at.written() + 1 + WINDOW];
        to[0] = tag::NUMBER;
        to[1..].copy_from_slice(text);
        if let Some((taken, len)) = measure_plain(text) {
            return Ok(at.advance(taken, 1 + len));
        }
    }
    let written = write_any_number(&input[at.read()..], &mut output[at.written()..]);
    written.map(|(taken, len)| at.advance(taken, 1 + len)).ok_or(Stop::Malformed)
}

/// The length of a short number that has no sign or exponent, as sent and in canonical form.
#[inline(always)]
fn measure_plain(text: &[u8; WINDOW]) -> Option<(usize, usize)> {
    let whole = text.iter().position(|byte| !byte.is_ascii_digit())?;
    if whole == 0 || (whole > 1 && text[0] == b'0') {
        return None;
    }
    let (mut taken, mut len) = (whole, whole);
    if text[whole] == b'.' {
        taken += 1;
        while let digit @ b'0'..=b'9' = *text.get(taken)? {
            taken += 1;
            if digit != b'0' {
                len = taken;
            }
        }
        if taken == whole + 1 {
            return None;
        }
    }
    (!matches!(text[taken], b'e' | b'E')).then_some((taken, len))
}

/// Returns how many bytes it took, and how many it wrote after the tag. `None` if malformed.
#[cold]
fn write_any_number(from: &[u8], to: &mut [u8]) -> Option<(usize, usize)> {
    let mut rest = from;
    let negative = take(&mut rest, b"-").is_some();
    let whole = take_digits(&mut rest).filter(|digits| !matches!(digits, [b'0', _, ..]))?;
    let fraction = if take(&mut rest, b".").is_some() { take_digits(&mut rest)? } else { &[] };
    let mut exponent = Exponent::default();
    if take(&mut rest, b"eE").is_some() {
        exponent.negative = take(&mut rest, b"+-") == Some(b'-');
        exponent.digits = without_leading_zeros(take_digits(&mut rest)?);
    }
    let taken = from.len() - rest.len();

    let (head, tail) = match whole {
        b"0" => (without_leading_zeros(fraction), &[][..]),
        _ => (whole, fraction),
    };
    if head.is_empty() {
        to[..2].copy_from_slice(&[tag::NUMBER, b'0']);
        return Some((taken, 1));
    }
    to[..2].copy_from_slice(&[tag::NUMBER, b'-']);
    let sign = usize::from(negative);
    let to = &mut to[1 + sign..];
    let all = head.len() + tail.len();
    to[..head.len()].copy_from_slice(head);
    to[head.len()..all].copy_from_slice(tail);
    let digits = to[..all].iter().rposition(|&digit| digit != b'0')? + 1;

    let shift = (all - digits) as i64 - fraction.len() as i64;
    let len = match exponent.value() {
        Some(value) => finish_plain(to, digits, value + shift)
            .unwrap_or_else(|| digits + write_power(&mut to[digits..], value + shift)),
        None => digits + exponent.write_plus(&mut to[digits..], shift),
    };
    Some((taken, sign + len))
}

/// Turns the first `digits` of `to` into the plain spelling of them times ten to the `power`, if
/// that is short enough, and returns its length.
fn finish_plain(to: &mut [u8], digits: usize, power: i64) -> Option<usize> {
    let places = usize::from(u8::try_from(power.unsigned_abs()).ok()?);
    let len = if power >= 0 { digits + places } else { digits.max(places + 1) + 1 };
    if len > MAX_PLAIN_LEN {
        return None;
    }
    if power >= 0 {
        to[digits..len].fill(b'0');
    } else {
        let (point, moved) = (len - places - 1, digits.min(places));
        to.copy_within(digits - moved..digits, len - moved);
        to[digits - moved..len - moved].fill(b'0');
        to[point] = b'.';
    }
    Some(len)
}

/// Returns how many bytes it wrote.
fn write_power(to: &mut [u8], power: i64) -> usize {
    let start = write_marker(to, power.is_negative());
    let mut rest = power.unsigned_abs();
    let end = start + rest.checked_ilog10().unwrap_or(0) as usize + 1;
    for digit in to[start..end].iter_mut().rev() {
        *digit = b'0' + (rest % 10) as u8;
        rest /= 10;
    }
    end
}

fn write_marker(to: &mut [u8], negative: bool) -> usize {
    to[..2].copy_from_slice(b"e-");
    1 + usize::from(negative)
}

fn take(rest: &mut &[u8], one_of: &[u8]) -> Option<u8> {
    rest.first().filter(|byte| one_of.contains(byte))?;
    rest.split_off_first().copied()
}

/// Takes one digit or more.
fn take_digits<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let count = rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
    rest.split_off(..count).filter(|digits| !digits.is_empty())
}

fn without_leading_zeros(digits: &[u8]) -> &[u8] {
    &digits[digits.iter().take_while(|&&digit| digit == b'0').count()..]
}

/// An exponent as it was sent, which may be of any length.
#[derive(Default)]
struct Exponent<'a> {
    negative: bool,
    /// Without leading zeros.
    digits: &'a [u8],
}

impl Exponent<'_> {
    fn sign(&self) -> i64 {
        if self.negative { -1 } else { 1 }
    }

    /// `None` if it is too large to compute with.
    fn value(&self) -> Option<i64> {
        let size = || self.digits.iter().fold(0, |sum, digit| sum * 10 + i64::from(digit - b'0'));
        (self.digits.len() <= MAX_SMALL_EXPONENT_DIGITS).then(|| self.sign() * size())
    }

    /// Writes the sum of this and `shift` by long addition, and returns how many bytes that took.
    /// `shift` is far too small to change the sign, or to add a second digit.
    #[cold]
    fn write_plus(&self, to: &mut [u8], shift: i64) -> usize {
        let start = write_marker(to, self.negative);
        let sum = &mut to[start..=start + self.digits.len()];
        sum[0] = b'0';
        sum[1..].copy_from_slice(self.digits);
        let mut carry = self.sign() * shift;
        for digit in sum.iter_mut().rev() {
            carry += i64::from(*digit - b'0');
            *digit = b'0' + carry.rem_euclid(10) as u8;
            carry = carry.div_euclid(10);
        }
        let len = without_leading_zeros(sum).len();
        sum.copy_within(sum.len() - len.., 0);
        start + len
    }
}
