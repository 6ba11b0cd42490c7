//! The arithmetic of `INCRBYFLOAT` and `HINCRBYFLOAT`: that of an x86 `long double`, on any machine.

pub(crate) use rustc_apfloat::ieee::X87DoubleExtended as LongDouble;
use rustc_apfloat::{Float, Round, Status};

/// Redis reads no longer text as a long double.
const MAX_TEXT_BYTES: usize = 5 * 1024 - 1;
const DECIMALS: u32 = 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FloatError {
    /// What was stored is not a number.
    Stored,
    /// The increment is not a number.
    Increment,
    /// The sum is infinite or NaN.
    NotFinite,
}

/// The sum as text: no exponent, up to 17 decimals, no trailing zeros.
pub(crate) fn add_floats(stored: &[u8], increment: &[u8]) -> Result<Vec<u8>, FloatError> {
    let stored = parse(stored).ok_or(FloatError::Stored)?;
    let sum = (stored + parse(increment).ok_or(FloatError::Increment)?).value;
    if sum.is_finite() { Ok(format(sum)) } else { Err(FloatError::NotFinite) }
}

pub(crate) fn parse(text: &[u8]) -> Option<LongDouble> {
    let text = str::from_utf8(text).ok().filter(|text| text.len() <= MAX_TEXT_BYTES)?;
    if let Some(value) = parse_short(text) {
        return Some(value);
    }
    // Rust's decimal syntax is C's; the soft float's own is laxer, and spells infinity otherwise.
    match text.parse::<f64>() {
        Err(_) => parse_hex(text),
        Ok(value) if value.is_nan() => None,
        Ok(value) if text.ends_with(char::is_alphabetic) => {
            Some(if value < 0.0 { -LongDouble::INFINITY } else { LongDouble::INFINITY })
        }
        Ok(_) => parse_in_range(text),
    }
}

/// Plain decimals of up to 19 digits are a quotient of exact integers, which rounds correctly.
fn parse_short(text: &str) -> Option<LongDouble> {
    let unsigned = text.strip_prefix('-').unwrap_or(text);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    if !(1..=19).contains(&(whole.len() + fraction.len())) {
        return None;
    }
    let mut digits = whole.chars().chain(fraction.chars());
    let digits =
        digits.try_fold(0, |sum, digit| Some(sum * 10 + u128::from(digit.to_digit(10)?)))?;
    let divisor = LongDouble::from_u128(10u128.pow(fraction.len() as u32)).value;
    let value = (LongDouble::from_u128(digits).value / divisor).value;
    Some(if unsigned.len() < text.len() { -value } else { value })
}

/// C's hexadecimal notation, such as `0x1.8p3`.
pub(super) fn parse_hex<F: Float>(text: &str) -> Option<F> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let number = unsigned.strip_prefix("0x").or_else(|| unsigned.strip_prefix("0X"))?;
    let (digits, exponent) = number.split_once(['p', 'P']).unwrap_or((number, "0"));
    let exponent: i16 = exponent.parse().ok()?;
    let sign = &text[..text.len() - unsigned.len()];
    (text.len() <= MAX_TEXT_BYTES)
        .then(|| parse_in_range(&format!("{sign}0x{digits}p{exponent}")))?
}

fn parse_in_range<F: Float>(text: &str) -> Option<F> {
    let parsed = F::from_str_r(text, Round::NearestTiesToEven).ok()?;
    let vanished = parsed.value.is_zero() && parsed.status != Status::OK;
    (parsed.value.is_finite() && !vanished).then_some(parsed.value)
}

/// The magnitude of a finite number, as a significand and a power of two.
pub(super) fn split(value: LongDouble) -> (u64, i32) {
    let bits = value.to_bits();
    (bits as u64, ((bits >> 64) as i32 & 0x7fff).max(1) - 16383 - 63)
}

pub(crate) fn format(value: LongDouble) -> Vec<u8> {
    const ONE: u128 = 10u128.pow(DECIMALS);
    let (significand, exponent) = split(value);
    if exponent > 0 {
        // An integer. The width allows that many trailing zeros before an exponent is used.
        return format!("{value:MAX_TEXT_BYTES$.MAX_TEXT_BYTES$}").into_bytes();
    }
    let (exact, shift) = (u128::from(significand) * ONE, exponent.unsigned_abs().min(127));
    let (floor, twice_rest) = (exact >> shift, (exact % (1 << shift)) * 2);
    let rounded = floor + u128::from(twice_rest + floor % 2 > 1 << shift);

    let mut text = Vec::with_capacity(40);
    if value.is_negative() && rounded != 0 {
        text.push(b'-');
    }
    text.extend_from_slice(itoa::Buffer::new().format(rounded / ONE).as_bytes());
    if !rounded.is_multiple_of(ONE) {
        // Adding one keeps the leading zeros, and its digit makes room for the point.
        let point = text.len();
        let mut buffer = itoa::Buffer::new();
        text.extend_from_slice(buffer.format(ONE + rounded % ONE).trim_end_matches('0').as_bytes());
        text[point] = b'.';
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_are_those_of_redis() {
        for (stored, increment, expected) in [
            ("10.50", "0.1", Ok("10.6")),
            ("5.0e3", "2.0e2", Ok("5200")),
            ("0", "1234567.1234567", Ok("1234567.12345670000001974")),
            ("0", "-1e-999", Ok("0")),
            ("0x10", "-.5", Ok("15.5")),
            ("0", "-1e23", Ok("-100000000000000000000000")),
            ("1", "+Infinity", Err(FloatError::NotFinite)),
            ("1e4932", "1e4932", Err(FloatError::NotFinite)),
            ("1", "1e4933", Err(FloatError::Increment)),
            ("1", "1e-4960", Err(FloatError::Increment)),
            ("1", "nan", Err(FloatError::Increment)),
            ("1 ", "1e", Err(FloatError::Stored)),
            (".", "1", Err(FloatError::Stored)),
        ] {
            let sum = add_floats(stored.as_bytes(), increment.as_bytes());
            assert_eq!(sum, expected.map(Vec::from), "{stored} + {increment}");
        }
        let huge = add_floats(b"0", b"1e999").unwrap();
        assert!(huge.len() == 1000 && huge.starts_with(b"1000000000000000000030087767474952398"));
    }
}
