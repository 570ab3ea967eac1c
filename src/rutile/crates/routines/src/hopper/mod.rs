//! CPU models of Hopper's instructions, in the form that `instructions.rs` describes. A cluster is always one block.

pub mod barriers;
pub mod tensors;
pub mod wgmma;

use crate::interface::Room;
use crate::models::SERVICES;
use crate::position::cpu_lane;

supplied! {
    fn dynamic_shared(alignment: u64) -> *mut u8;
}

/// What a thread has started in the background.
#[repr(C)]
struct Thread {
    products: wgmma::Groups,
    stores: tensors::Stores,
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
        *results = (*operands).wrapping_sub(dynamic_shared(1) as u64) as u32;
    }

    fn model_cluster_rank(_operands: *const u64, results: *mut u32) {
        *results = 0;
    }

    fn model_cluster_size(_operands: *const u64, results: *mut u32) {
        *results = 1;
    }

    fn model_sync_cluster(_operands: *const u64, _results: *mut u32) {
        (SERVICES.barrier)();
    }
}
