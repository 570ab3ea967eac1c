//! The products. Each starts `D = A * B`, plus the old D if `adds`. D is in tensor memory, and B in shared memory.
//!
//! | Constant | Values, from 0 |
//! |---|---|
//! | `KIND` | `f16` or `bf16`; `tf32`; floats of 8, 6 or 4 bits; 8-bit integers, which sm_103 lacks |
//! | `KIND`, with scales | MXFP8, MXFP6 or MXFP4 in bytes; MXFP4; that with NVFP4's scales, for 32 elements; for 16 |
//! | `COLLECTOR_A`, `B_USAGE` | Keep nothing; use the kept operand a last time; read it and keep it; use and keep it |

use crate::instruction::{number, text};
use cuda_macros::each;

/// Defines a product whose name in the table is its own, followed by its constants.
macro_rules! product {
    ($(#[$about:meta])* $name:ident<$($constant:ident),*>($A:ty $(, $extra:ident: $kind:ty)*)) => {
        $(#[$about])*
        pub unsafe fn $name<$(const $constant: u32),*>(d: u32, a: $A, b: u64, descriptor: u32, adds: bool $(, $extra: $kind)*) {
            unsafe {
                crate::__instruction!(
                    [text(stringify!($name)) $(, text("_"), number($constant as usize))*], d, a, b, descriptor, adds $(, $extra)*
                )
            }
        }
    };
}

each!((place, A) in [(shared, u64), (tensor, u32), (tensor_ashift, u32)] =>
    product! {
        /// The name says which memory A is in. With `ashift`, its rows then move down by one.
        @[tcgen05_mma_ @place]<KIND, CTA_GROUP, COLLECTOR_A>(@A)
    }
    product! {
        /// The same for a sparse A, whose metadata is in tensor memory.
        @[tcgen05_mma_sp_ @place]<KIND, CTA_GROUP, COLLECTOR_A>(@A, metadata: u32)
    }
);

each!((place, A) in [(shared, u64), (tensor, u32)] =>
    product! {
        /// Multiplies each block of elements along K by its scale first. The scales are in tensor memory.
        @[tcgen05_mma_scaled_ @place]<KIND, CTA_GROUP>(@A, a_scales: u32, b_scales: u32)
    }
    product! {
        /// The weight-stationary form, which can keep B in one of four buffers.
        @[tcgen05_mma_ws_ @place]<KIND, B_BUFFER, B_USAGE>(@A)
    }
    product! {
        /// The same, with a descriptor of the columns of B that count as zeros.
        @[tcgen05_mma_ws_ @place _zero_col_mask]<KIND, B_BUFFER, B_USAGE>(@A, zeros: u64)
    }
    product! {
        /// The weight-stationary form for a sparse A.
        @[tcgen05_mma_ws_sp_ @place]<KIND, B_BUFFER, B_USAGE>(@A, metadata: u32)
    }
    product! {
        /// The same, with a descriptor of the columns of B that count as zeros.
        @[tcgen05_mma_ws_sp_ @place _zero_col_mask]<KIND, B_BUFFER, B_USAGE>(@A, metadata: u32, zeros: u64)
    }
);

each!((pair, group) in [("", 1), (_cg2, 2)] =>
    /// The product of `f16` or `bf16`, with both factors in shared memory.
    pub unsafe fn @[tcgen05_mma_f16 @pair](d: u32, a: u64, b: u64, descriptor: u32, adds: bool) {
        unsafe { tcgen05_mma_shared::<0, @group, 0>(d, a, b, descriptor, adds) }
    }
);

each!((name, kind) in [(f16, 0), (bf16, 0), (tf32, 1), (e4m3, 2), (e5m2, 2), (e3m2, 2), (e2m3, 2), (e2m1, 2)] =>
    /// The weight-stationary product with A in tensor memory. The third argument is ignored.
    pub unsafe fn @[tcgen05_mma_ws_ @name](d: u32, a: u32, _: u64, b: u64, descriptor: u32, adds: bool) {
        unsafe { tcgen05_mma_ws_tensor::<@kind, 0, 0>(d, a, b, descriptor, adds) }
    }
);

/// What a weight-stationary product does with one of the four buffers that can keep B.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CollectorUsage {
    Fill(u8),
    Use(u8),
    LastUse(u8),
    Discard(u8),
}

/// As [`tcgen05_mma_ws_f16`], with a buffer for B.
#[track_caller]
pub unsafe fn tcgen05_mma_ws_f16_with_collector(
    d: u32,
    a: u32,
    _: u64,
    b: u64,
    descriptor: u32,
    adds: bool,
    collector: CollectorUsage,
) {
    each!((Usage, usage) in [(Discard, 0), (LastUse, 1), (Fill, 2), (Use, 3)], buffer in [0, 1, 2, 3] =>
        if let CollectorUsage::@Usage(@buffer) = collector {
            return unsafe { tcgen05_mma_ws_tensor::<0, @buffer, @usage>(d, a, b, descriptor, adds) };
        }
    );
    panic!("the buffers of the collector are numbered from 0 to 3")
}
