use std::ops::{Index, IndexMut};

const PAGE_ITEMS: usize = 1024;

/// A vector that never copies more than a page when it grows, and frees pages as it shrinks.
#[derive(Clone)]
pub(super) struct Paged<T> {
    /// None is empty, and all but the last are full.
    pages: Vec<Vec<T>>,
    len: usize,
}

impl<T> Paged<T> {
    pub(super) fn new() -> Self {
        Self { pages: Vec::with_capacity(1), len: 0 }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn push(&mut self, item: T) {
        match self.pages.last_mut() {
            Some(page) if page.len() < PAGE_ITEMS => page.push(item),
            _ => self.pages.push(vec![item]),
        }
        self.len += 1;
    }

    pub(super) fn pop(&mut self) -> Option<T> {
        let item = self.pages.last_mut()?.pop();
        self.pages.pop_if(|page| page.is_empty());
        self.len -= 1;
        item
    }

    #[inline]
    pub(super) fn heap_bytes(&self) -> usize {
        let spare = self.pages.last().map_or(0, |page| page.capacity() - page.len());
        (self.len + spare) * size_of::<T>() + self.pages.capacity() * size_of::<Vec<T>>()
    }
}

impl<T> Index<usize> for Paged<T> {
    type Output = T;

    #[inline]
    fn index(&self, index: usize) -> &T {
        &self.pages[index / PAGE_ITEMS][index % PAGE_ITEMS]
    }
}

impl<T> IndexMut<usize> for Paged<T> {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut T {
        &mut self.pages[index / PAGE_ITEMS][index % PAGE_ITEMS]
    }
}
