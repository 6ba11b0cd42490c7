//! `math.random` on POSIX's `lrand48`, so that a seed gives the numbers it gives in Redis.

use crate::script::vm::{Flow, Native, Raise, Stack};

pub(in crate::script) const FUNCTIONS: &[(&str, Native)] =
    &[("random", random), ("randomseed", seed)];

pub(in crate::script) struct Generator(u64);

impl Default for Generator {
    fn default() -> Self {
        Self(fastrand::u64(..1 << 48))
    }
}

impl Generator {
    /// A number from 0 up to but not including 1.
    fn next(&mut self) -> f64 {
        self.0 = self.0.wrapping_mul(0x5_DEEC_E66D).wrapping_add(0xB) & ((1 << 48) - 1);
        ((self.0 >> 17) % i32::MAX as u64) as f64 / f64::from(i32::MAX)
    }
}

fn random(stack: &mut Stack) -> Result<Flow, Raise> {
    let fraction = stack.context.state.borrow_mut().random.next();
    let (low, high) = match stack.arg_count() {
        0 => return stack.return_number(fraction),
        1 => (1.0, stack.number_arg(1)?.trunc()),
        2 => (stack.number_arg(1)?.trunc(), stack.number_arg(2)?.trunc()),
        _ => return Err("wrong number of arguments".into()),
    };
    if low > high {
        return Err(Raise::Argument(stack.arg_count(), "interval is empty".into()));
    }
    stack.return_number((fraction * (high - low + 1.0)).floor() + low)
}

fn seed(stack: &mut Stack) -> Result<Flow, Raise> {
    let seed = stack.number_arg(1)? as i64 as u32;
    stack.context.state.borrow_mut().random = Generator(u64::from(seed) << 16 | 0x330E);
    Ok(Flow::Return(0))
}
