//! What the macros expand to. Not part of the API.

pub use crate::instruction::{Pair, Piece, bytes, sized, text};
use crate::intrinsics;
pub use crate::intrinsics::instruction;
#[cfg(rutile_device)]
pub use crate::intrinsics::unroll;
pub use crate::shared::scratch;
pub use crate::words::{assemble, word};

/// A host may run a helper whose loop is marked.
#[cfg(not(rutile_device))]
pub fn unroll(_: u32) {}

/// The compiler reads these out of statics, field by field.
#[repr(C)]
pub struct Kernel {
    description: *const u8,
    description_length: usize,
    entry: Option<unsafe fn(*const *const u8)>,
    max_threads: u32,
    min_blocks: u32,
    /// Gives the number by which a Rust host asks for the kernel.
    key: Option<fn() -> u128>,
}

// SAFETY: the only pointer is to a string literal.
unsafe impl Sync for Kernel {}

impl Kernel {
    pub const GENERIC: Self = Self {
        description: core::ptr::null(),
        description_length: 0,
        entry: None,
        max_threads: u32::MAX,
        min_blocks: 0,
        key: None,
    };

    /// A host build forgets the entry, so that it neither compiles nor links the kernel's code.
    pub const fn new(entry: unsafe fn(*const *const u8), max_threads: u32, min_blocks: u32) -> Self {
        Self { entry: if cfg!(rutile_device) { Some(entry) } else { None }, max_threads, min_blocks, ..Self::GENERIC }
    }

    pub const fn keyed(self, key: fn() -> u128) -> Self {
        Self { key: Some(key), ..self }
    }

    pub const fn described(self, text: &'static str) -> Self {
        Self { description: text.as_ptr(), description_length: text.len(), ..self }
    }
}

/// Prints by the C format that is the first argument.
pub fn printf(arguments: core::fmt::Arguments<'_>) {
    intrinsics::printf(arguments);
}

/// Sleeps for about so many nanoseconds on a GPU.
pub fn pause(nanoseconds: u32) {
    // SAFETY: it touches no memory, and waits for no other thread.
    unsafe { crate::barrier::nanosleep(nanoseconds) }
}

/// The lanes of the warp that have the same byte. It is faster than `match_any_sync` when most lanes differ.
pub fn match_byte(byte: u8) -> u32 {
    // SAFETY: it touches no memory.
    unsafe { crate::__instruction!([text("match_byte")], u32::MAX, u32::from(byte)) }
}

/// Asks a GPU to bring the line that an element starts in into its L2 cache.
pub fn prefetch<T>(element: &T) {
    // SAFETY: it changes no memory.
    unsafe { crate::__instruction!([text("prefetch_l2")], core::ptr::from_ref(element).addr()) }
}
