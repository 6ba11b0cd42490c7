//! Numbers as Redis reads and writes them.

/// A decimal integer in its one canonical spelling: no sign but `-`, no leading zero or space.
#[inline]
pub(crate) fn parse_int(text: &[u8]) -> Option<i64> {
    let (negative, digits) = match text {
        b"0" => return Some(0),
        [b'-', digits @ ..] => (true, digits),
        _ => (false, text),
    };
    if digits.len() > 19 || !matches!(digits, [b'1'..=b'9', ..]) {
        return None;
    }
    let mut magnitude = 0u64;
    for digit in digits {
        let digit = digit.wrapping_sub(b'0');
        if digit > 9 {
            return None;
        }
        magnitude = magnitude * 10 + u64::from(digit);
    }
    if negative { 0i64.checked_sub_unsigned(magnitude) } else { magnitude.try_into().ok() }
}

/// A double. Infinities may be spelt out; NaN and numbers that overflow or underflow are refused.
pub(crate) fn parse_float(text: &[u8]) -> Option<f64> {
    let value: f64 = str::from_utf8(text).ok()?.parse().ok()?;
    let has_magnitude = || {
        let mut mantissa = text.iter().take_while(|byte| !byte.eq_ignore_ascii_case(&b'e'));
        mantissa.any(|byte| matches!(byte, b'1'..=b'9'))
    };
    let out_of_range = (value.is_infinite() || value == 0.0) && has_magnitude();
    (!value.is_nan() && !out_of_range).then_some(value)
}

/// Appends the shortest text that reads back as `value`.
pub(crate) fn write_float(out: &mut Vec<u8>, value: f64) {
    const LARGEST_PLAIN_INTEGER: f64 = (i64::MAX / 2) as f64;
    if !value.is_finite() {
        let text = if value.is_nan() {
            "nan"
        } else if value > 0.0 {
            "inf"
        } else {
            "-inf"
        };
        out.extend_from_slice(text.as_bytes());
    } else if value == 0.0 && value.is_sign_negative() {
        out.extend_from_slice(b"-0");
    } else if value.abs() <= LARGEST_PLAIN_INTEGER && value == value as i64 as f64 {
        out.extend_from_slice(itoa::Buffer::new().format(value as i64).as_bytes());
    } else {
        out.extend_from_slice(zmij::Buffer::new().format_finite(value).as_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_have_one_spelling() {
        assert_eq!(parse_int(b"-9223372036854775808"), Some(i64::MIN));
        assert_eq!(parse_int(b"9223372036854775807"), Some(i64::MAX));
        for refused in ["", "-", "-0", "01", "+1", " 1", "1 ", "9223372036854775808", "1.0"] {
            assert_eq!(parse_int(refused.as_bytes()), None, "{refused:?}");
        }
    }

    #[test]
    fn floats_out_of_range_are_refused() {
        assert_eq!(parse_float(b"-inf"), Some(f64::NEG_INFINITY));
        assert_eq!(parse_float(b"0e5"), Some(0.0));
        for refused in ["", "nan", " 1", "1e999", "1e-999"] {
            assert_eq!(parse_float(refused.as_bytes()), None, "{refused:?}");
        }
    }
}
