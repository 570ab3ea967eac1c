//! The CPU device's answers to questions about the hardware. It is one multiprocessor, whose clocks count nanoseconds.

use crate::models::SERVICES;
use crate::position::cpu_thread;

unsafe extern "C" {
    fn clock_gettime(clock: i32, time: *mut [u64; 2]) -> i32;
}

routines! {
    fn model_smid(_operands: *const u64, results: *mut u32) {
        *results = 0;
    }

    fn model_nsmid(_operands: *const u64, results: *mut u32) {
        *results = 1;
    }

    fn model_warpid(_operands: *const u64, results: *mut u32) {
        *results = cpu_thread() / 32;
    }

    fn model_nwarpid(_operands: *const u64, results: *mut u32) {
        *results = 64;
    }

    fn model_gridid(_operands: *const u64, results: *mut u32) {
        results.write_bytes(0, 2);
    }

    fn model_clock(_operands: *const u64, results: *mut u32) {
        const MONOTONIC: i32 = 1;
        let mut time = [0; 2];
        clock_gettime(MONOTONIC, &mut time);
        results.cast::<u64>().write_unaligned(time[0] * 1_000_000_000 + time[1]);
    }

    fn model_total_shared_size(_operands: *const u64, results: *mut u32) {
        *results = (*(SERVICES.place)()).shared_bytes;
    }
}
