//! CPU models of Hopper's instructions, in the form that `instructions.rs` describes.

pub mod barriers;
pub mod clusters;
pub mod tensors;
pub mod wgmma;

use crate::interface::{Place, Room};
use crate::models::SERVICES;
use crate::position::cpu_lane;

/// What a thread has started in the background.
#[repr(C)]
struct Thread {
    products: wgmma::Groups,
    stores: tensors::Stores,
    /// At each `Gate`: the rounds that it has passed, and whether it has arrived in the next.
    rounds: [u32; 2],
    has_arrived: [bool; 2],
}

unsafe fn place<'a>() -> &'a Place {
    unsafe { &*(SERVICES.place)() }
}

unsafe fn thread<'a>() -> &'a mut Thread {
    const { assert!(size_of::<Thread>() <= size_of::<Room>()) };
    unsafe { &mut *(SERVICES.thread_room)().cast() }
}

/// The address of a byte in rows of `row_bytes` that are swizzled, given the one that it would have otherwise.
fn swizzled(address: u64, row_bytes: u32) -> u64 {
    address ^ (address >> 3 & u64::from(row_bytes.saturating_sub(16)))
}

routines! {
    fn model_nothing(_operands: *const u64, _results: *mut u32) {}

    fn model_elect(_operands: *const u64, results: *mut u32) {
        *results = u32::from(cpu_lane() == 0);
    }

    fn model_shared_offset(operands: *const u64, results: *mut u32) {
        *results = (*operands).wrapping_sub(place().shared as u64) as u32;
    }
}
