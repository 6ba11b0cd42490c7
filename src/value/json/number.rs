//! What a document's numbers are worth, and arithmetic on them.

use std::cmp::Ordering;

use rustc_apfloat::{
    Float, FloatConvert,
    ieee::{BFloat, Double, Half, Single},
};

use super::{JsonError, Result};
use crate::base::number::parse_int;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Number {
    /// It fits 64 bits, with a sign or without.
    Int(i128),
    Float(f64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operator {
    Add,
    Multiply,
    Power,
}

impl Number {
    /// `text` is a JSON number.
    pub(super) fn of(text: &[u8]) -> Self {
        if let Some(int) = parse_int(text) {
            return Self::Int(int.into());
        }
        let text = str::from_utf8(text).expect("it was checked");
        let float = |_| Self::Float(text.parse().expect("it was checked"));
        text.parse::<u64>().map_or_else(float, |int| Self::Int(int.into()))
    }

    pub(super) fn float(self) -> f64 {
        match self {
            Self::Int(int) => int as f64,
            Self::Float(float) => float,
        }
    }

    pub(crate) fn text(self) -> Vec<u8> {
        match self {
            Self::Int(int) => itoa::Buffer::new().format(int).into(),
            Self::Float(float) => {
                let mut text = serde_json::to_vec(&float).expect("a number is always JSON");
                text.retain(|byte| *byte != b'+');
                text
            }
        }
    }

    /// By value, so that 1 equals 1.0.
    pub(super) fn compare(self, other: Self) -> Ordering {
        match (self, other) {
            (Self::Int(a), Self::Int(b)) => a.cmp(&b),
            _ => self.float().partial_cmp(&other.float()).expect("JSON has no NaN"),
        }
    }

    /// As in RedisJSON, only an element of an array can grow from a signed into an unsigned integer.
    pub(super) fn calculate(
        self,
        operator: Operator,
        operand: Self,
        is_element: bool,
    ) -> Result<Self> {
        if let (Self::Int(a), Self::Int(b)) = (self, operand) {
            let result = match operator {
                Operator::Add => a.checked_add(b),
                Operator::Multiply => a.checked_mul(b),
                Operator::Power => b.try_into().ok().and_then(|b| a.checked_pow(b)),
            };
            let may_be_unsigned = is_element || a.max(b) > i64::MAX.into();
            let fits = |&it: &i128| {
                i64::try_from(it).is_ok() || may_be_unsigned && u64::try_from(it).is_ok()
            };
            return result.filter(fits).map(Self::Int).ok_or(JsonError::Overflow);
        }
        let (a, b) = (self.float(), operand.float());
        let result = match operator {
            Operator::Add => a + b,
            Operator::Multiply => a * b,
            Operator::Power => a.powf(b),
        };
        if result.is_finite() { Ok(Self::Float(result)) } else { Err(JsonError::NotFinite) }
    }
}

/// The floating-point types in which RedisJSON can keep an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Precision {
    BFloat,
    Half,
    Single,
    Double,
}

fn convert<From: FloatConvert<To>, To: Float>(bits: u64) -> u64 {
    From::from_bits(bits.into()).convert(&mut false).value.to_bits() as u64
}

impl Precision {
    fn bits_of(self, float: f64) -> u64 {
        match self {
            Self::BFloat => convert::<Double, BFloat>(float.to_bits()),
            Self::Half => convert::<Double, Half>(float.to_bits()),
            Self::Single => convert::<Double, Single>(float.to_bits()),
            Self::Double => float.to_bits(),
        }
    }

    /// The number that these bits are.
    pub(crate) fn exact(self, bits: u64) -> f64 {
        f64::from_bits(match self {
            Self::BFloat => convert::<BFloat, Double>(bits),
            Self::Half => convert::<Half, Double>(bits),
            Self::Single => convert::<Single, Double>(bits),
            Self::Double => bits,
        })
    }

    /// The shortest decimal that stands for these bits, if they are of a finite number.
    pub(crate) fn decimal(self, bits: u64) -> Option<f64> {
        let exact = Some(self.exact(bits)).filter(|exact| exact.is_finite())?;
        match self {
            Self::Single => format!("{:e}", exact as f32).parse().ok(),
            Self::BFloat | Self::Half if exact.fract() != 0.0 => {
                let mut decimals = (0..5).flat_map(|places| format!("{exact:.places$e}").parse());
                decimals.find(|&decimal| self.bits_of(decimal) == bits)
            }
            _ => Some(exact),
        }
    }

    pub(super) fn round(self, float: f64) -> Option<f64> {
        self.decimal(self.bits_of(float))
    }
}
