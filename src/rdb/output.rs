//! Writes the primitives of the RDB format.

use super::format::prefix;
use crate::base::Millis;

pub(super) trait Output {
    fn number(&mut self, number: u64);
    fn length(&mut self, length: usize);
    fn moment(&mut self, moment: Millis);
    fn string(&mut self, bytes: &[u8]);
}

impl Output for Vec<u8> {
    fn number(&mut self, number: u64) {
        if number < 1 << 6 {
            self.push(number as u8);
        } else if number < 1 << 14 {
            self.extend([prefix::LENGTH_14 | (number >> 8) as u8, number as u8]);
        } else if let Ok(number) = u32::try_from(number) {
            self.push(prefix::LENGTH_32);
            self.extend(number.to_be_bytes());
        } else {
            self.push(prefix::LENGTH_64);
            self.extend(number.to_be_bytes());
        }
    }

    fn length(&mut self, length: usize) {
        self.number(length as u64);
    }

    fn moment(&mut self, moment: Millis) {
        self.extend(moment.to_le_bytes());
    }

    fn string(&mut self, bytes: &[u8]) {
        self.length(bytes.len());
        self.extend_from_slice(bytes);
    }
}
