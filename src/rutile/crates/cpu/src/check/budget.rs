//! Counts what this library has allocated, so that the checker stops before the machine runs out of memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// What the C library takes for each allocation, roughly.
const OVERHEAD: usize = 16;

static USED: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        USED.fetch_add(layout.size() + OVERHEAD, Relaxed);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        USED.fetch_sub(layout.size() + OVERHEAD, Relaxed);
        unsafe { System.dealloc(start, layout) }
    }
}

#[inline]
pub fn used() -> usize {
    USED.load(Relaxed)
}
