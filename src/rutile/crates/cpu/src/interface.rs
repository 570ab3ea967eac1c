//! The C interface between hosts, kernels and the scheduler. It is part of the bundle format.

/// A kernel's entry: runs one thread, or one block if the kernel needs no fibers.
pub type Entry = unsafe extern "C" fn(parameters: *const u8, place: *const Place);

/// One launch, as a host gives it to `rutile_cpu_launch`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Launch {
    pub entry: Entry,
    pub parameters: *const u8,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub static_shared_bytes: u32,
    pub dynamic_shared_bytes: u32,
    pub stack_bytes: u64,
    /// Nonzero if each thread needs a stack of its own.
    pub fibers: u32,
    /// The most operating-system threads to use.
    pub workers: u32,
}

/// How a launch ended.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Outcome {
    pub status: Status,
    /// The block that did not finish.
    pub block: [u32; 3],
}

#[repr(u32)]
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Status {
    #[default]
    Finished = 0,
    Panicked = 1,
    Deadlocked = 2,
    OutOfMemory = 3,
}

/// Where a thread is. Compiled kernels read it by offset.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Place {
    pub thread: [u32; 3],
    pub block: [u32; 3],
    pub block_dim: [u32; 3],
    pub grid_dim: [u32; 3],
    /// The block's static shared memory, followed by its dynamic shared memory.
    pub shared: usize,
    pub stack_top: usize,
    pub dynamic_shared_bytes: u32,
}

/// What a lane learns from an exchange within its warp.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Exchanged {
    /// The value of the source lane, or the caller's own if that lane took no part.
    pub value: u32,
    /// A bit for each lane that brought a value other than 0.
    pub nonzero: u32,
}

/// What a running thread can ask of the scheduler.
#[repr(C)]
pub struct Services {
    pub place: unsafe extern "C" fn() -> *const Place,
    pub barrier: unsafe extern "C" fn(),
    pub exchange: unsafe extern "C" fn(mask: u32, value: u32, source: u32) -> Exchanged,
    /// Lets the block's other threads run.
    pub pause: unsafe extern "C" fn(),
    /// Ends the launch, after a panic.
    pub abandon: unsafe extern "C" fn() -> !,
    /// Room for 8 words from each lane of the thread's warp.
    pub warp_room: unsafe extern "C" fn() -> *mut [[u64; 8]; 32],
    /// Starts a copy of `bytes`, followed by zeros up to `size`. It lands only when it is waited for.
    pub copy: unsafe extern "C" fn(target: *mut u8, source: *const u8, bytes: u32, size: u32),
    /// Ends a group of copies.
    pub commit: unsafe extern "C" fn(),
    /// Completes all groups but the newest `pending`.
    pub wait: unsafe extern "C" fn(pending: u32),
}
