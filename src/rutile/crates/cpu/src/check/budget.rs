//! Counts what this library has allocated, so that the checker stops before the machine runs out of memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

/// What the C library takes for each allocation, roughly.
const OVERHEAD: isize = 16;

/// A checked launch has one thread, so it needs no atomic updates. Other launches may make it drift.
static USED: AtomicIsize = AtomicIsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        USED.store(USED.load(Relaxed).wrapping_add(layout.size() as isize + OVERHEAD), Relaxed);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        USED.store(USED.load(Relaxed).wrapping_sub(layout.size() as isize + OVERHEAD), Relaxed);
        unsafe { System.dealloc(start, layout) }
    }
}

pub fn restart() {
    USED.store(0, Relaxed);
}

#[inline]
pub fn exceeds(megabytes: u32) -> bool {
    USED.load(Relaxed) >> 20 >= megabytes as isize
}
