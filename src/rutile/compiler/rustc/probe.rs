//! Two shapes that a toolchain must leave alone: rustc's own optimiser does not know what a barrier is.
#![no_std]

unsafe extern "C" {
    safe fn barrier();
    safe fn before();
    safe fn after();
}

/// Must keep one call of `barrier`.
#[unsafe(no_mangle)]
pub fn guarded_twice(i: usize, n: usize) {
    let inside = i < n;
    if inside {
        before();
    }
    barrier();
    if inside {
        after();
    }
}

/// Must keep two loads.
#[unsafe(no_mangle)]
pub fn loaded_twice(x: &u32) -> u32 {
    let first = *x;
    barrier();
    first ^ *x
}
