use crate::{
    base::allocation_size,
    value::packed::{integer_bytes, read_integer},
};

/// Integers in ascending order: a byte that gives their common width, then each in that width.
#[derive(Clone, Default)]
pub(super) struct Integers(pub(super) Box<[u8]>);

impl Integers {
    #[inline]
    fn width(&self) -> usize {
        self.0.first().map_or(1, |&width| width.into())
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.0.len().saturating_sub(1) / self.width()
    }

    pub(super) fn heap_bytes(&self) -> usize {
        allocation_size(self.0.len())
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> i64 {
        read_integer(&self.0[1 + index * self.width()..][..self.width()])
    }

    /// Where `value` is, or else where it belongs.
    pub(super) fn search(&self, value: i64) -> Result<usize, usize> {
        let (mut low, mut high) = (0, self.len());
        while low < high {
            let middle = low.midpoint(high);
            match self.get(middle).cmp(&value) {
                std::cmp::Ordering::Less => low = middle + 1,
                std::cmp::Ordering::Equal => return Ok(middle),
                std::cmp::Ordering::Greater => high = middle,
            }
        }
        Err(low)
    }

    pub(super) fn insert(&mut self, index: usize, value: i64) {
        let width = self.width().max(integer_bytes(value));
        let mut bytes = if width > self.width() || self.0.is_empty() {
            let values =
                (0..self.len()).flat_map(|at| self.get(at).to_le_bytes().into_iter().take(width));
            [width as u8].into_iter().chain(values).collect()
        } else {
            Vec::from(std::mem::take(&mut self.0))
        };
        bytes.reserve_exact(width);
        bytes.extend_from_slice(&value.to_le_bytes()[..width]);
        bytes[1 + index * width..].rotate_right(width);
        self.0 = bytes.into();
    }

    pub(super) fn remove(&mut self, index: usize) {
        let width = self.width();
        let mut bytes = Vec::from(std::mem::take(&mut self.0));
        bytes.drain(1 + index * width..=(index + 1) * width);
        self.0 = bytes.into();
    }
}
