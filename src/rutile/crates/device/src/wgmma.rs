//! Matrix products of four warps, which go on in the background. Only sm_90 has them.
//!
//! # Safety
//! All 128 threads of a warpgroup call these together. `wgmma_fence` comes before the first product, and after other
//! code has written its registers. Nothing may use the totals, or write an operand, until its group has been waited for.
#![allow(clippy::missing_safety_doc)]

use crate::half::{bf16, f16};
use crate::instruction::{number, text};
use crate::shared::cvta_generic_to_shared_offset;
use cuda_macros::each;

instructions! {
    /// Puts earlier accesses to registers before the products that follow.
    safe fn wgmma_fence();
    /// Ends a group of products.
    safe fn wgmma_commit_group() = wgmma_commit();
}

/// Waits for all groups but the newest `N`.
pub fn wgmma_wait_group<const N: u32>() {
    unsafe { crate::__instruction!([text("wgmma_wait")], N) }
}

each!(name in [raise_registers, lower_registers] =>
    /// Changes the registers of each thread of the warpgroup to `N`. The kernel needs `#[launch_bounds]` with both numbers.
    pub unsafe fn @name<const N: u32>() {
        const { assert!(N >= 24 && N <= 256 && N.is_multiple_of(8), "a thread has 24 to 256 registers, in eights") };
        unsafe { crate::__instruction!([text(stringify!(@name))], N) }
    }
);

/// Describes a matrix in shared memory. The offsets are in bytes, and `swizzle` is 0, 32, 64 or 128 bytes.
#[track_caller]
pub unsafe fn matrix_descriptor(start: *const u8, leading: u32, stride: u32, swizzle: u32) -> u64 {
    let mode: u64 = match swizzle {
        0 => 0,
        128 => 1,
        64 => 2,
        32 => 3,
        _ => panic!("a swizzle has 0, 32, 64 or 128 bytes, not {swizzle}"),
    };
    let field = |bytes: u64| bytes >> 4 & 0x3fff;
    let address = unsafe { cvta_generic_to_shared_offset(start) };
    field(address) | field(leading.into()) << 16 | field(stride.into()) << 32 | mode << 62
}

/// `matrix_descriptor(start, 128, 128, 32)`.
pub unsafe fn make_smem_desc(start: *const u8) -> u64 {
    unsafe { matrix_descriptor(start, 128, 128, 32) }
}

/// As [`matrix_descriptor`], with a swizzle of 128 bytes or none.
pub unsafe fn make_smem_desc_custom(start: *const u8, leading_dim: u32, stride: u32, swizzle_128b: bool) -> u64 {
    unsafe { matrix_descriptor(start, leading_dim, stride, if swizzle_128b { 128 } else { 0 }) }
}

each!(Name in [Tf32, E4m3, E5m2, B1] =>
    /// Names a type of element. The product of two `B1`, which are single bits, is their `&`.
    pub enum @Name {}
);

mod sealed {
    pub trait Sealed {}
}

/// A type that products take.
pub trait Element: sealed::Sealed {
    type Total: Total;
    /// Types with the same one may be mixed.
    type Kin;
    #[doc(hidden)]
    const NAME: &'static str;
}

each!((T, name, Total, Kin) in [
    (f16, "_f16", f32, f16), (bf16, "_bf16", f32, bf16), (Tf32, "_tf32", f32, Tf32), (E4m3, "_e4m3", f32, E4m3),
    (E5m2, "_e5m2", f32, E4m3), (i8, "_s8", i32, i8), (u8, "_u8", i32, i8), (B1, "_b1", i32, B1),
] =>
    impl sealed::Sealed for @T {}
    impl Element for @T {
        type Total = @Total;
        type Kin = @Kin;
        const NAME: &'static str = @name;
    }
);

/// A type that products are summed in.
pub trait Total: Copy + sealed::Sealed {
    #[doc(hidden)]
    const NAME: &'static str;
}

each!((T, name) in [(f32, "f32"), (i32, "i32"), (u32, "i32")] =>
    impl sealed::Sealed for @T {}
    impl Total for @T {
        const NAME: &'static str = @name;
    }
);

/// A type whose products can be summed in `f16`.
pub trait HalfElement: Element {}
each!(T in [f16, E4m3, E5m2] => impl HalfElement for @T {});

/// A descriptor of 16-bit elements whose rows run along M or N, and not along K.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Transposed(pub u64);

/// Half of an A whose K is twice as long, and the thread's metadata, both as for [`crate::wmma`]'s products of that K.
///
/// The metadata is ordered. `SELECTOR` may be 1 for elements of 16 bits or more.
#[derive(Clone, Copy)]
#[repr(C, packed)]
pub struct Sparse<A, const SELECTOR: usize = 0>(pub A, pub u32);

/// A descriptor or a [`Transposed`] one. A can also be a thread's four registers, and any of these in a [`Sparse`].
pub trait Operand: Copy + sealed::Sealed {
    #[doc(hidden)]
    const IS_TRANSPOSED: bool;
    #[doc(hidden)]
    const IN_REGISTERS: bool;
    #[doc(hidden)]
    const SELECTOR: Option<usize> = None;
}

each!((T, is_transposed, in_registers) in [(u64, false, false), (Transposed, true, false), ([u32; 4], false, true)] =>
    impl sealed::Sealed for @T {}
    impl Operand for @T {
        const IS_TRANSPOSED: bool = @is_transposed;
        const IN_REGISTERS: bool = @in_registers;
    }

    impl<const SELECTOR: usize> sealed::Sealed for Sparse<@T, SELECTOR> {}
    impl<const SELECTOR: usize> Operand for Sparse<@T, SELECTOR> {
        const IS_TRANSPOSED: bool = @is_transposed;
        const IN_REGISTERS: bool = @in_registers;
        const SELECTOR: Option<usize> = Some(SELECTOR);
    }
);

/// Starts a product of 64 x K by K x N, where K is 32 bytes of elements and N is twice the number of totals.
///
/// It replaces the totals, or `adds` to them. Thread `t` has the rows `t / 32 * 16 + t % 32 / 4` and 8 more. Total `i` is
/// in the lower of those if `i & 2` is set, at the column `i / 4 * 8 + t % 4 * 2 + i % 2`.
pub unsafe fn mma<A: Element, B: Element<Kin = A::Kin, Total = A::Total>, const COUNT: usize>(
    totals: &mut [A::Total; COUNT],
    a: impl Operand,
    b: impl Operand,
    adds: bool,
) {
    unsafe { product::<A, B, _, _, _, COUNT, false>(totals, a, b, adds) }
}

/// As [`mma`], with totals in pairs of `f16`. So N is four times `COUNT`.
pub unsafe fn mma_f16_totals<A: HalfElement, B: HalfElement<Kin = A::Kin>, const COUNT: usize>(
    totals: &mut [u32; COUNT],
    a: impl Operand,
    b: impl Operand,
    adds: bool,
) {
    unsafe { product::<A, B, _, _, _, COUNT, true>(totals, a, b, adds) }
}

unsafe fn product<A: Element, B: Element, T: Total, L: Operand, R: Operand, const COUNT: usize, const IS_HALF: bool>(
    totals: &mut [T; COUNT],
    a: L,
    b: R,
    adds: bool,
) {
    const {
        assert!(
            size_of::<A>() == 2 || !(L::IS_TRANSPOSED || R::IS_TRANSPOSED),
            "only `f16` and `bf16` can be transposed"
        );
        assert!(size_of::<R>() == 8, "B is in shared memory, and is not sparse");
    }
    *totals = unsafe {
        crate::__instruction!(
            [
                text("wgmma_n"),
                number(if IS_HALF { 4 * COUNT } else { 2 * COUNT }),
                text(A::NAME),
                text(B::NAME),
                text(if IS_HALF { "_half" } else { "" }),
                text(if L::SELECTOR.is_some() { "_sparse" } else { "" }),
                if let Some(selector) = L::SELECTOR { number(selector) } else { text("") },
                text(if L::IN_REGISTERS { "_registers_plain" } else { "_plain" })
            ],
            *totals,
            a,
            b,
            adds,
            L::IS_TRANSPOSED as u32,
            R::IS_TRANSPOSED as u32
        )
    };
}

/// Keeps the compiler from moving the totals' other uses past this point. Put it before a fence and after a wait, or the
/// assembler may have to run the products one at a time.
pub fn hold<T: Total, const COUNT: usize>(totals: &mut [T; COUNT]) {
    let mut index = 0;
    while index < COUNT {
        crate::__unroll!(u32::MAX);
        totals[index] = unsafe { crate::__instruction!([text("wgmma_hold_"), text(T::NAME)], totals[index]) };
        index += 1;
    }
}

/// The 32 totals of a 64 x 64 product.
pub type Acc64x64 = [[f32; 8]; 4];

pub const fn zero_accumulator() -> Acc64x64 {
    [[0.0; 8]; 4]
}

each!((name, T) in [(bf16, bf16), (f16, f16), (tf32, Tf32)] =>
    /// [`mma`] with N = 64, adding. For `tf32`, K is 8.
    pub unsafe fn @[wgmma_mma_m64n64k16_f32_ @name](totals: &mut Acc64x64, a: u64, b: u64) {
        unsafe { mma::<@T, @T, 32>(&mut *core::ptr::from_mut(totals).cast(), a, b, true) }
    }
);
