//! Doubles as Redis reads and writes them.

use std::sync::LazyLock;

use rustc_apfloat::{
    Float,
    ieee::{Double, X87DoubleExtended},
};

use super::long_double::{parse_hex, split};

/// A double, decimal or hexadecimal. Infinities may be spelt out; NaN and numbers that overflow or
/// underflow are refused.
pub(crate) fn parse_float(text: &[u8]) -> Option<f64> {
    if let Some(integer) = super::parse_int(text) {
        return Some(integer as f64);
    }
    let text = str::from_utf8(text).ok()?;
    let Ok(value) = text.parse::<f64>() else {
        return parse_hex::<Double>(text).map(|value| f64::from_bits(value.to_bits() as u64));
    };
    let out_of_range = (value.is_infinite() || value == 0.0) && is_far_out_of_range(text);
    (!value.is_nan() && !out_of_range).then_some(value)
}

/// Given a decimal that rounds to zero or infinity. Redis lets those pass that its quick parser can
/// handle: up to 19 digits, times a power of ten in that parser's table.
fn is_far_out_of_range(text: &str) -> bool {
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let decimals = mantissa.split_once('.').map_or(0, |(_, fraction)| fraction.len()) as i64;
    let is_quick = mantissa.bytes().filter(u8::is_ascii_digit).count() <= 19
        && exponent.parse().is_ok_and(|power| (decimals - 342..=decimals + 308).contains(&power));
    !is_quick && mantissa.contains(|digit| matches!(digit, '1'..='9'))
}

/// Appends the text that Redis gives `value`, which reads back as `value`.
pub(crate) fn write_float(out: &mut Vec<u8>, value: f64) {
    const LARGEST_PLAIN_INTEGER: f64 = (i64::MAX / 2) as f64;
    if value.is_nan() {
        return out.extend_from_slice(b"nan");
    }
    if value.is_sign_negative() {
        out.push(b'-');
    }
    let value = value.abs();
    if value.is_infinite() {
        out.extend_from_slice(b"inf");
    } else if value <= LARGEST_PLAIN_INTEGER && value == value as i64 as f64 {
        out.extend_from_slice(itoa::Buffer::new().format(value as i64).as_bytes());
    } else {
        let (digits, scale) = decimal(value);
        lay_out(out, itoa::Buffer::new().format(digits).as_bytes(), scale);
    }
}

/// Appends `digits` times ten to the `scale`, choosing the notation as Redis does.
fn lay_out(out: &mut Vec<u8>, digits: &[u8], scale: i32) {
    let before_point = digits.len() as i32 + scale;
    let exponent = before_point - 1;
    let zeros = |count: i32| std::iter::repeat_n(b'0', count as usize);
    if (0..8).contains(&scale) {
        out.extend(digits.iter().copied().chain(zeros(scale)));
    } else if scale < 0 && (scale > -7 || exponent.abs() < 4) {
        let (whole, fraction) = digits.split_at(before_point.max(0) as usize);
        out.extend_from_slice(if whole.is_empty() { b"0" } else { whole });
        out.push(b'.');
        out.extend(zeros((-before_point).max(0)));
        out.extend_from_slice(fraction);
    } else {
        out.push(digits[0]);
        if digits.len() > 1 {
            out.push(b'.');
            out.extend_from_slice(&digits[1..]);
        }
        out.extend_from_slice(if exponent < 0 { b"e-" } else { b"e+" });
        out.extend_from_slice(itoa::Buffer::new().format(exponent.abs()).as_bytes());
    }
}

const LOWEST_POWER: i32 = -348;
const POWER_STEP: i32 = 8;

/// Every eighth power of ten, as a 64-bit significand and a binary exponent.
static POWERS_OF_TEN: LazyLock<[(u64, i32); 87]> = LazyLock::new(|| {
    std::array::from_fn(|index| {
        let text = format!("1e{}", LOWEST_POWER + POWER_STEP * index as i32);
        split(text.parse::<X87DoubleExtended>().expect("a well-formed number"))
    })
});

/// A positive finite `value` as digits and a power of ten, by Loitsch's Grisu2. About one double in
/// a thousand has a shorter spelling, which formatting libraries would find; Redis prints this one.
fn decimal(value: f64) -> (u64, i32) {
    const HIDDEN_BIT: u64 = 1 << 52;
    let (fraction, biased) = (value.to_bits() % HIDDEN_BIT, (value.to_bits() >> 52) as i32);
    let significand = if biased == 0 { fraction } else { fraction | HIDDEN_BIT };

    // The value and the midpoints to its neighbours, in quarters of its last place.
    let quarters = significand * 4;
    let (below, above) = (quarters - if fraction == 0 { 1 } else { 2 }, quarters + 2);
    let shift = above.leading_zeros();
    let exponent = biased.max(1) - 1075 - 2 - shift as i32;

    // Scale all three so that 32 to 60 of their bits lie after the binary point.
    let estimate = (f64::from(-(exponent + 87)) * std::f64::consts::LOG10_2) as i32;
    let mut index = ((estimate - LOWEST_POWER) / POWER_STEP) as usize;
    let point = |index: usize| -(exponent + POWERS_OF_TEN[index].1 + 64);
    while point(index) > 60 {
        index += 1;
    }
    let (power, point) = (u128::from(POWERS_OF_TEN[index].0), point(index));
    let scaled = |edge: u64| ((u128::from(edge << shift) * power + (1 << 63)) >> 64) as u64;
    let top = scaled(above) - 1;
    let (mut range, mut to_value) = (top - (scaled(below) + 1), top - scaled(quarters));

    // Keep the fewest digits of `top` that stay in range. `rest` is what the others were worth.
    let mut scale = -(LOWEST_POWER + POWER_STEP * index as i32);
    let (mut digits, mut rest, mut unit) = (top >> point, top % (1 << point), 1u64 << point);
    while digits >= 10 && rest + digits % 10 * unit <= range {
        (digits, rest, unit, scale) =
            (digits / 10, rest + digits % 10 * unit, unit * 10, scale + 1);
    }
    while rest > range {
        (rest, range, to_value, scale) = (rest * 10, range * 10, to_value * 10, scale - 1);
        (digits, rest) = (digits * 10 + (rest >> point), rest % unit);
    }
    // Then step down while that gets closer to the value.
    while rest < to_value
        && range - rest >= unit
        && (rest + unit < to_value || to_value - rest > rest + unit - to_value)
    {
        (digits, rest) = (digits - 1, rest + unit);
    }
    (digits, scale)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(value: f64) -> String {
        let mut out = Vec::new();
        write_float(&mut out, value);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn floats_out_of_range_are_refused() {
        assert_eq!(parse_float(b"-inf"), Some(f64::NEG_INFINITY));
        assert_eq!(parse_float(b"0e5"), Some(0.0));
        assert_eq!(parse_float(b"-0X1.8P+1"), Some(-3.0));
        assert_eq!(parse_float(b"2e308"), Some(f64::INFINITY));
        assert_eq!(parse_float(b"0x10"), Some(16.0));
        for refused in ["", "nan", " 1", "1e999", "1e-999", "1e", "0x", "0x1p", "0x1p9999"] {
            assert_eq!(parse_float(refused.as_bytes()), None, "{refused:?}");
        }
    }

    #[test]
    fn doubles_are_spelt_as_redis_spells_them() {
        for (value, expected) in [
            (1e20, "1e+20"),
            (1e23, "99999999999999990000000"),
            (-1.5e-7, "-1.5e-7"),
            (0.0001234, "1.234e-4"),
            (0.001, "0.001"),
            (1234567.1234567, "1.2345671234567e+6"),
            (5e-324, "5e-324"),
            (-0.0, "-0"),
            (f64::MAX, "1.7976931348623157e+308"),
        ] {
            assert_eq!(text(value), expected);
        }
    }

    #[test]
    fn every_double_reads_back() {
        let powers_of_two = (1..2047).map(|exponent| exponent << 52);
        let bits = powers_of_two.chain(std::iter::repeat_with(|| fastrand::u64(..)).take(20_000));
        for value in bits.map(f64::from_bits).filter(|value| !value.is_nan()) {
            assert_eq!(parse_float(text(value).as_bytes()), Some(value));
        }
    }
}
