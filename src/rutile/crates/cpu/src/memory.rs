//! Address space for stacks and shared memory. Only the pages that are touched cost anything.

use std::ffi::{c_int, c_void};

unsafe extern "C" {
    fn mmap(at: *mut c_void, length: usize, protection: c_int, flags: c_int, file: c_int, offset: i64) -> *mut c_void;
    fn munmap(at: *mut c_void, length: usize) -> c_int;
    fn mincore(at: *mut c_void, length: usize, resident: *mut u8) -> c_int;
    safe fn getpagesize() -> c_int;
}

const READ_WRITE: c_int = 0x3;
/// Private, anonymous, not reserved, and a stack, which keeps huge pages out of it.
const FLAGS: c_int = 0x2 | 0x20 | 0x4000 | 0x2_0000;

#[derive(Default)]
pub struct Region {
    start: usize,
    length: usize,
}

impl Region {
    /// The page-aligned start of at least `length` bytes, or `None` if the system has no room. Growing loses the contents.
    pub fn at_least(&mut self, length: usize) -> Option<usize> {
        if length > self.length {
            *self = Self::default();
            // SAFETY: a new anonymous mapping touches nothing that exists.
            let start = unsafe { mmap(std::ptr::null_mut(), length, READ_WRITE, FLAGS, -1, 0) } as usize;
            if start == usize::MAX {
                return None;
            }
            *self = Self { start, length };
        }
        Some(self.start)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.length > 0 {
            // SAFETY: the mapping is this region's own.
            unsafe { munmap(self.start as *mut c_void, self.length) };
        }
    }
}

/// Whether the process has memory at an address.
pub fn is_mapped(address: usize) -> bool {
    let page = address & !(getpagesize() as usize - 1);
    // SAFETY: it writes one byte for the one page.
    unsafe { mincore(page as *mut c_void, 1, &mut 0) == 0 }
}
