//! The tensor cores of sm_100, sm_103 and sm_110, which keep their totals in a memory of their own: tensor memory.
//!
//! It has 128 lanes of 512 columns, and an address has the lane in its upper half. A function that ends in `_cg2` is
//! for a pair of blocks that multiply together. A kernel uses either only those, or none of them.
//!
//! # Safety
//! A whole warp allocates, frees, loads and stores, and reaches only the 32 lanes that its number in its warpgroup
//! gives. One thread starts a product, a copy or a shift, and commits it to a barrier. All that a block has allocated is
//! freed before it ends. Descriptors must agree with what is in memory.
#![allow(clippy::missing_safety_doc)]

mod descriptors;
mod guard;
mod products;

pub use crate::convert::cvt_bf16x2_f32 as cvt_f32x2_bf16x2;
pub use crate::cusimd::{TmemRegs4 as TmemF32x4, TmemRegs32 as TmemF32x32};
pub use {descriptors::*, guard::*, products::*};

use crate::cusimd::CuSimd;
use crate::instruction::text;
use cuda_macros::each;

each!((pair, group) in [("", _1), (_cg2, _2)] => instructions! {
    /// Allocates a power of two of columns, from 32 on, and writes their address to shared memory.
    unsafe fn @[tcgen05_alloc @pair](address: *mut u32, columns: u32) = @[tcgen05_alloc @group](address, columns);
    /// Frees columns.
    unsafe fn @[tcgen05_dealloc @pair](address: u32, columns: u32) = @[tcgen05_dealloc @group](address, columns);
    /// Promises that the block will allocate no more.
    safe fn @[tcgen05_relinquish_alloc_permit @pair]() = @[tcgen05_relinquish_alloc_permit @group]();
    /// Has a barrier get one arrival when all that this thread has started is done.
    unsafe fn @[tcgen05_commit @pair](barrier: *mut u64) = @[tcgen05_commit @group](barrier);
    /// The same.
    unsafe fn @[tcgen05_commit_shared_cluster @pair](barrier: *mut u64) = @[tcgen05_commit @group](barrier);
    /// The same for that barrier in each block of the cluster that `blocks` has a bit for.
    unsafe fn @[tcgen05_commit_multicast @pair](barrier: *mut u64, blocks: u16) = @[tcgen05_commit_multicast @group](barrier, blocks);
    /// Starts moving 32 bytes of each lane down by one lane.
    unsafe fn @[tcgen05_shift_down @pair](address: u32) = @[tcgen05_shift @group](address);
    /// Starts copying 128 lanes of 256 bits from shared memory.
    unsafe fn @[tcgen05_cp_smem_to_tmem @pair](address: u32, source: u64) = @[tcgen05_cp_128x256b @group](address, source);
});

each!(
    (pair, group) in [("", _1), (_cg2, _2)],
    shape in [_128x256b, _4x256b, _128x128b, _64x128b_warpx2_01_23, _64x128b_warpx2_02_13, _32x128b_warpx4],
    form in ["", _b4x16_p64, _b6x16_p32] => instructions! {
        /// Starts copying lanes from shared memory. Elements of 4 or 6 bits get a byte each.
        unsafe fn @[tcgen05_cp @shape @form @pair](address: u32, source: u64) = @[tcgen05_cp @shape @form @group](address, source);
    }
);

instructions! {
    /// Puts this thread's earlier work on tensor memory before a barrier that follows.
    safe fn tcgen05_fence_before_thread_sync();
    /// Puts its later work after a barrier that it has passed.
    safe fn tcgen05_fence_after_thread_sync();
    /// Waits for the thread's loads from tensor memory.
    safe fn tcgen05_load_wait() = tcgen05_wait_ld();
    /// Waits for its stores.
    safe fn tcgen05_store_wait() = tcgen05_wait_st();
    /// Starts loading 16 lanes of 8 floats, laid out as the totals of `mma.sync` are.
    unsafe fn tcgen05_ld_16x256b_pure(address: u32) -> TmemF32x4 = tcgen05_ld_16x256b_x1_raw(address);
    /// The same for 64 floats.
    unsafe fn tcgen05_ld_16x256b_x8_pure(address: u32) -> TmemF32x32 = tcgen05_ld_16x256b_x8_raw(address);
}

each!(N in [2, 4, 8, 16, 32, 64, 128] => type @[Words @N] = CuSimd<u32, @N>;);

/// Defines the loads and the stores of some shapes, for each count of repeats and the words that it gives a thread.
macro_rules! accesses {
    ($shapes:tt $counts:tt) => {
        each!(shape in $shapes, (count, Words) in $counts, (load, store) in [(raw, raw), (pack16, unpack16)] => instructions! {
            /// Starts a load. `pack16` puts the low halves of two columns in each word.
            unsafe fn @[tcgen05_ld @shape _ @count _ @load](address: u32) -> @Words;
            /// Starts a store. `unpack16` gives each half of a word a column.
            unsafe fn @[tcgen05_st @shape _ @count _ @store](address: u32, words: @Words);
        });
    };
}

accesses!([_32x32b, _16x64b] [(x1, u32), (x2, Words2), (x4, Words4), (x8, Words8), (x16, Words16), (x32, Words32), (x64, Words64), (x128, Words128)]);
accesses!([_16x128b] [(x1, Words2), (x2, Words4), (x4, Words8), (x8, Words16), (x16, Words32), (x32, Words64), (x64, Words128)]);
accesses!([_16x256b] [(x1, Words4), (x2, Words8), (x4, Words16), (x8, Words32), (x16, Words64), (x32, Words128)]);

each!(
    (count, Words) in [(x1, u32), (x2, Words2), (x4, Words4), (x8, Words8), (x16, Words16), (x32, Words32), (x64, Words64), (x128, Words128)],
    (load, store) in [(raw, raw), (pack16, unpack16)] =>
    /// Starts a load in which the second half of the warp reads `OFFSET` columns further on.
    pub unsafe fn @[tcgen05_ld_16x32bx2_ @count _ @load]<const OFFSET: i32>(address: u32) -> @Words {
        unsafe { crate::__instruction!([text(stringify!(@[tcgen05_ld_16x32bx2_ @count _ @load]))], address, OFFSET) }
    }

    /// Starts such a store.
    pub unsafe fn @[tcgen05_st_16x32bx2_ @count _ @store]<const OFFSET: i32>(address: u32, words: @Words) {
        unsafe { crate::__instruction!([text(stringify!(@[tcgen05_st_16x32bx2_ @count _ @store]))], address, OFFSET, words) }
    }
);

each!(form in ["", _trans] => instructions! {
    /// As [`crate::wmma::stmatrix_x2`]. It needs only sm_90.
    unsafe fn @[stmatrix_m8n8_x2 @form](row: *mut u8, a: u32, b: u32) = @[stmatrix_x2 @form](row, a, b);
    /// As [`crate::wmma::stmatrix_x4`]. It needs only sm_90.
    unsafe fn @[stmatrix_m8n8_x4 @form](row: *mut u8, a: u32, b: u32, c: u32, d: u32) = @[stmatrix_x4 @form](row, a, b, c, d);
});

/// The bits of a `bf16`, rounded toward zero.
pub fn f32_to_bf16(value: f32) -> u16 {
    (value.to_bits() >> 16) as u16
}

/// The bits of the nearest `bf16`.
pub fn f32_to_bf16_rne(value: f32) -> u16 {
    crate::half::bf16::from_f32(value).to_bits()
}

each!(name in [pack_bf16_pair, pack_f16_pair] =>
    /// Puts two halves in a word.
    pub fn @name(low: u16, high: u16) -> u32 {
        u32::from(low) | u32::from(high) << 16
    }
);

/// Two `bf16` in a word, each rounded toward zero.
pub fn f32_pair_to_packed_bf16(low: f32, high: f32) -> u32 {
    pack_bf16_pair(f32_to_bf16(low), f32_to_bf16(high))
}
