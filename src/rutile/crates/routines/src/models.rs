//! What GPU instructions do, for the CPU device, and the entries that its scheduler calls.

use crate::interface::{Meeting, Place, Services};
use crate::position::cpu_lane;

unsafe extern "Rust" {
    /// Set by the runtime when it loads a kernel.
    #[link_name = "rutile_services"]
    pub(crate) static SERVICES: &'static Services;
}

supplied! {
    fn thread_main(parameters: *const u8, place: *const Place, x: u32, y: u32, z: u32);
    fn stack_pointer() -> usize;
}

/// The `value` of lane `source`, once every lane in `mask` has come with one.
unsafe fn value_of(mask: u32, value: u32, source: u32) -> u32 {
    unsafe { (SERVICES.exchange)(Meeting::Shuffle, mask, value, source).value }
}

routines! {
    /// The entry of a kernel whose threads wait for each other: one thread.
    fn cpu_run_thread(parameters: *const u8, place: *const Place) {
        let [x, y, z] = (*place).thread;
        thread_main(parameters, place, x, y, z);
    }

    /// The entry of any other kernel: a whole block, as a loop.
    fn cpu_run_block(parameters: *const u8, place: *const Place) {
        let [width, height, depth] = (*place).block_dim;
        for z in 0..depth {
            for y in 0..height {
                for x in 0..width {
                    thread_main(parameters, place, x, y, z);
                }
            }
        }
    }

    fn cpu_place() -> *const Place {
        (SERVICES.place)()
    }

    fn cpu_exit() -> ! {
        (SERVICES.abandon)()
    }

    fn cpu_pause() {
        (SERVICES.pause)()
    }

    fn cpu_stack_used() -> u64 {
        ((*cpu_place()).stack_top - stack_pointer()) as u64
    }

    fn cpu_sync_threads() {
        (SERVICES.barrier)()
    }

    fn cpu_sync_warp(mask: u32) {
        (SERVICES.exchange)(Meeting::Barrier, mask, 0, 0);
    }

    fn cpu_shuffle_idx(mask: u32, value: u32, lane: u32) -> u32 {
        value_of(mask, value, lane % 32)
    }

    fn cpu_shuffle_bfly(mask: u32, value: u32, lanes: u32) -> u32 {
        value_of(mask, value, cpu_lane() ^ (lanes % 32))
    }

    fn cpu_shuffle_up(mask: u32, value: u32, delta: u32) -> u32 {
        value_of(mask, value, cpu_lane().wrapping_sub(delta % 32))
    }

    fn cpu_shuffle_down(mask: u32, value: u32, delta: u32) -> u32 {
        value_of(mask, value, cpu_lane() + delta % 32)
    }

    fn cpu_ballot(mask: u32, predicate: bool) -> u32 {
        (SERVICES.exchange)(Meeting::Vote, mask, u32::from(predicate), 0).nonzero
    }

    fn cpu_f32_to_bf16(value: f32) -> u16 {
        let bits = value.to_bits();
        if value.is_nan() { 0x7fff } else { ((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16 }
    }
}
