//! One thread's asynchronous copies.
//!
//! A copy spoils its target at once, and lands as late as it may. So a missing wait or barrier gives a wrong result.

use std::collections::VecDeque;

struct Copy {
    target: *mut u8,
    source: *const u8,
    bytes: usize,
    size: usize,
    group: usize,
}

#[derive(Default)]
pub struct Copies {
    pending: VecDeque<Copy>,
    committed: usize,
}

impl Copies {
    pub fn clear(&mut self) {
        self.pending.clear();
    }

    /// # Safety
    /// Until the copy lands, `target` must be valid for `size` bytes, and `source` for `bytes`.
    pub unsafe fn start(&mut self, target: *mut u8, source: *const u8, bytes: usize, size: usize) {
        unsafe { target.write_bytes(0xff, size) };
        self.pending.push_back(Copy { target, source, bytes, size, group: self.committed });
    }

    pub fn commit(&mut self) {
        self.committed += 1;
    }

    pub fn wait(&mut self, groups_left: usize) {
        while let Some(copy) = self.pending.pop_front_if(|copy| copy.group + groups_left < self.committed) {
            // SAFETY: by the promise made to `start`.
            unsafe {
                copy.target.write_bytes(0, copy.size);
                if copy.bytes > 0 {
                    copy.target.copy_from(copy.source, copy.bytes);
                }
            }
        }
    }
}
