//! Numbers, written exactly: a sign, digits that neither start nor end with a zero, and a power of
//! ten unless that is zero. `-12.50` is `-125e-1`, and any zero is `0`.

use super::{Cursor, Stop, tag};

/// An exponent of this many digits fits an `i64`, also when the length of a body is added.
const MAX_SMALL_EXPONENT_DIGITS: usize = 18;

/// Writes the number at `at`, with its tag.
#[inline]
pub(super) fn write(input: &[u8], output: &mut [u8], at: Cursor) -> Result<Cursor, Stop> {
    let sign = usize::from(input.get(at.read) == Some(&b'-'));
    output[at.written..at.written + 2].copy_from_slice(&[tag::NUMBER, b'-']);
    let first = Cursor { read: at.read + sign, written: at.written + 1 + sign };

    let mut end = match input.get(first.read) {
        Some(b'0') => Cursor { read: first.read + 1, ..first },
        Some(b'1'..=b'9') => copy_digits(input, output, first),
        _ => return Err(Stop::Malformed),
    };
    let mut power = 0;
    if input.get(end.read) == Some(&b'.') {
        let fraction = end.read + 1;
        end.read = fraction;
        if end.written == first.written {
            end.read += count(&input[fraction..], |byte| byte == b'0');
        }
        end = copy_digits(input, output, end);
        if end.read == fraction {
            return Err(Stop::Malformed);
        }
        power -= (end.read - fraction) as i64;
    }
    let mut exponent = None;
    if matches!(input.get(end.read), Some(b'e' | b'E')) {
        exponent = Some(Exponent::read(input, &mut end.read)?);
    }

    if end.written == first.written {
        output[at.written + 1] = b'0';
        return Ok(Cursor { written: at.written + 2, ..end });
    }
    while output[end.written - 1] == b'0' {
        end.written -= 1;
        power += 1;
    }
    end.written += match exponent {
        None => write_power(&mut output[end.written..], power),
        Some(exponent) => exponent.write_plus(&mut output[end.written..], power),
    };
    Ok(end)
}

#[inline]
fn copy_digits(input: &[u8], output: &mut [u8], mut at: Cursor) -> Cursor {
    while let Some(&digit @ b'0'..=b'9') = input.get(at.read) {
        output[at.written] = digit;
        at = Cursor { read: at.read + 1, written: at.written + 1 };
    }
    at
}

fn count(bytes: &[u8], test: impl Fn(u8) -> bool) -> usize {
    bytes.iter().take_while(|&&byte| test(byte)).count()
}

/// Returns how many bytes it wrote.
#[inline]
fn write_power(output: &mut [u8], power: i64) -> usize {
    if power == 0 {
        return 0;
    }
    let start = write_marker(output, power.is_negative());
    let mut rest = power.unsigned_abs();
    let end = start + if rest < 10 { 1 } else { rest.ilog10() as usize + 1 };
    for digit in output[start..end].iter_mut().rev() {
        *digit = b'0' + (rest % 10) as u8;
        rest /= 10;
    }
    end
}

#[inline]
fn write_marker(output: &mut [u8], negative: bool) -> usize {
    output[..2].copy_from_slice(b"e-");
    1 + usize::from(negative)
}

/// An exponent as it was sent, which may be of any length.
struct Exponent<'a> {
    negative: bool,
    /// Without leading zeros.
    digits: &'a [u8],
}

impl<'a> Exponent<'a> {
    /// Reads from the `e` at `position`, and moves that past the last digit.
    #[inline]
    fn read(input: &'a [u8], position: &mut usize) -> Result<Self, Stop> {
        let sign = input.get(*position + 1).filter(|byte| matches!(byte, b'+' | b'-'));
        let start = *position + 1 + usize::from(sign.is_some());
        *position = start + count(&input[start..], |byte| byte.is_ascii_digit());
        let digits = &input[start..*position];
        if digits.is_empty() {
            return Err(Stop::Malformed);
        }
        let digits = &digits[count(digits, |byte| byte == b'0')..];
        Ok(Self { negative: sign == Some(&b'-'), digits })
    }

    /// Writes the sum of this and `power`, and returns how many bytes that took.
    #[cold]
    fn write_plus(self, output: &mut [u8], power: i64) -> usize {
        let sign = if self.negative { -1 } else { 1 };
        if self.digits.len() <= MAX_SMALL_EXPONENT_DIGITS {
            let size = self.digits.iter().fold(0, |sum, digit| sum * 10 + i64::from(digit - b'0'));
            return write_power(output, sign * size + power);
        }
        // Long addition. `power` is far too small to change the sign, or to add a second digit.
        let start = write_marker(output, self.negative);
        let sum = &mut output[start..=start + self.digits.len()];
        sum[0] = b'0';
        sum[1..].copy_from_slice(self.digits);
        let mut carry = sign * power;
        for digit in sum.iter_mut().rev() {
            carry += i64::from(*digit - b'0');
            *digit = b'0' + carry.rem_euclid(10) as u8;
            carry = carry.div_euclid(10);
        }
        let zeros = count(sum, |byte| byte == b'0');
        sum.copy_within(zeros.., 0);
        start + sum.len() - zeros
    }
}
