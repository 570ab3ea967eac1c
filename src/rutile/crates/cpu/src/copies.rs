//! One thread's asynchronous copies.
//!
//! A copy spoils its target at once, and lands as late as it may. So a missing wait or barrier gives a wrong result.

use crate::check::Time;
use std::collections::VecDeque;

struct Copy {
    target: *mut u8,
    source: *const u8,
    bytes: usize,
    size: usize,
    group: usize,
    /// By the checker's clock.
    started: Time,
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
    pub unsafe fn start(&mut self, target: *mut u8, source: *const u8, bytes: usize, size: usize, started: Time) {
        unsafe { target.write_bytes(0xff, size) };
        self.pending.push_back(Copy { target, source, bytes, size, group: self.committed, started });
    }

    pub fn commit(&mut self) {
        self.committed += 1;
    }

    /// Tells when the last of the copies that landed was started.
    pub fn wait(&mut self, groups_left: usize) -> Option<Time> {
        let mut last = None;
        let is_due = |copy: &mut Copy| groups_left == u32::MAX as usize || copy.group + groups_left < self.committed;
        while let Some(copy) = self.pending.pop_front_if(is_due) {
            // SAFETY: by the promise made to `start`.
            unsafe {
                copy.target.write_bytes(0, copy.size);
                if copy.bytes > 0 {
                    copy.target.copy_from(copy.source, copy.bytes);
                }
            }
            last = Some(copy.started);
        }
        last
    }
}
