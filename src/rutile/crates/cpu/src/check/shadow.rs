//! The history of each word of memory that a launch touches.

use super::Map;
use super::history::History;
use std::ops::Range;

const PAGE_WORDS: usize = 16;

#[derive(Default)]
pub struct Shadow {
    pages: Map<usize, Box<[History; PAGE_WORDS]>>,
    /// The addresses of the block's shared memory.
    pub shared: Range<usize>,
    shared_words: Vec<History>,
    is_written: Vec<bool>,
    /// The offsets in shared memory that this block may have touched.
    dirty: Range<usize>,
}

impl Shadow {
    pub fn new(shared: Range<usize>) -> Self {
        let shared_words = std::iter::repeat_with(History::default).take(shared.len().div_ceil(4)).collect();
        Self { shared_words, is_written: vec![false; shared.len()], dirty: 0..shared.len(), shared, ..Self::default() }
    }

    /// Shared memory starts as zeros, so that what follows a read of it is the same in every run.
    pub fn start_block(&mut self) {
        let Range { start, end } = std::mem::replace(&mut self.dirty, self.shared.len()..0);
        if start < end {
            self.shared_words[start / 4..end.div_ceil(4)].iter_mut().for_each(History::clear);
            self.is_written[start..end].fill(false);
            // SAFETY: this is the block's shared memory, and none of its threads has started.
            unsafe { ((self.shared.start + start) as *mut u8).write_bytes(0, end - start) };
        }
    }

    /// Whether each byte of a range of shared memory has been written.
    #[inline]
    pub fn written(&mut self, address: usize, bytes: usize) -> &mut [bool] {
        let start = address - self.shared.start;
        self.dirty = self.dirty.start.min(start)..self.dirty.end.max(start + bytes);
        &mut self.is_written[start..start + bytes]
    }

    /// `address` is a multiple of 4.
    #[inline]
    pub fn word(&mut self, address: usize) -> &mut History {
        if self.shared.contains(&address) {
            &mut self.shared_words[(address - self.shared.start) / 4]
        } else {
            &mut self.pages.entry(address / 4 / PAGE_WORDS).or_default()[address / 4 % PAGE_WORDS]
        }
    }
}
