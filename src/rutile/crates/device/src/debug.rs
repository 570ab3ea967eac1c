//! Timers, and signals to tools. On the CPU device the timers count nanoseconds, and the signals do nothing.

use crate::instruction::text;

instructions! {
    /// The multiprocessor's cycles.
    safe fn clock() -> u32;
    /// The multiprocessor's cycles.
    safe fn clock64() -> u64;
    /// Nanoseconds.
    safe fn globaltimer() -> u64;
    /// Stops in a debugger. Without one, a GPU fails the launch and the process loses it.
    safe fn breakpoint();
}

/// Ends the launch with a panic, which unlike a trap leaves the GPU usable.
#[track_caller]
pub fn trap() -> ! {
    panic!("the kernel called `trap`")
}

/// Counts an event for a profiler.
pub fn prof_trigger<const N: u32>() {
    const { assert!(N < 16, "the profiler's events are numbered from 0 to 15") };
    unsafe { crate::__instruction!([text("prof_trigger")], N) }
}
