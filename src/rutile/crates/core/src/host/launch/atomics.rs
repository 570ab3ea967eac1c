//! What launchers take for a kernel's slices of atomics. A mutable borrow lends them ordinary numbers.

use super::arguments::Argument;
use super::slices::{KernelSliceArg, KernelSliceArgMut};
use crate::host::{DeviceBuffer, DeviceViewMut, PlainData};
use cuda_macros::each;
use cudarc::driver::{CudaSlice, CudaViewMut};

/// What a kernel's `&[A]` takes if `A` is atomic: `&buffer` if that holds atomics, or `&mut buffer` if it holds the
/// plain numbers.
///
/// # Safety
/// The argument must hold values of `A`, which nothing may use but atomically while it is lent.
#[diagnostic::on_unimplemented(message = "a kernel cannot use a `{Self}` as a slice of `{A}`")]
pub unsafe trait AtomicSliceArg<A> {
    #[doc(hidden)]
    fn argument(&mut self) -> Argument<'_>;
}

unsafe impl<A, B: KernelSliceArg<A> + ?Sized> AtomicSliceArg<A> for &B {
    #[inline]
    fn argument(&mut self) -> Argument<'_> {
        Argument::slice(*self)
    }
}

unsafe impl<A, B: Array<Element: LendsAs<A>> + KernelSliceArgMut<B::Element> + ?Sized> AtomicSliceArg<A> for &mut B {
    #[inline]
    fn argument(&mut self) -> Argument<'_> {
        Argument::slice_mut(&mut **self)
    }
}

/// Names the element of a mutable array, which its `KernelSliceArgMut` leaves open.
pub trait Array {
    type Element;
}

macro_rules! arrays {
    ($([$($generics:tt)*] $kind:ty => $element:ty),*) => {$(
        impl<$($generics)*> Array for $kind {
            type Element = $element;
        }
    )*};
}
arrays!([T] DeviceBuffer<T> => T, [T] DeviceViewMut<'_, T> => T, [T] CudaSlice<T> => T, [T] CudaViewMut<'_, T> => T);
arrays!([T] [T] => T, [T] Vec<T> => T, [T, const N: usize] [T; N] => T);
arrays!([B: Array + ?Sized] &mut B => B::Element, [B: Array + ?Sized] Box<B> => B::Element);

/// # Safety
/// The two types must have the same size and the same values. A launch checks the alignment.
#[diagnostic::on_unimplemented(message = "a buffer of `{Self}` cannot be lent as one of `{A}`")]
pub unsafe trait LendsAs<A> {}

unsafe impl<A> LendsAs<A> for A {}

macro_rules! atomic {
    ($plain:ty, $atomic:ty) => {
        unsafe impl LendsAs<$atomic> for $plain {}
        unsafe impl<const N: usize> LendsAs<[$atomic; N]> for [$plain; N] {}
        unsafe impl PlainData for $atomic {}
        unsafe impl<const N: usize> PlainData for [$atomic; N] {}
    };
}

macro_rules! scoped {
    ($($plain:ident $name:ident),*) => {$(
        each!(scope in [Block, Device, System] => atomic!($plain, cuda_device::atomic::@[@scope Atomic $name]););
    )*};
}
scoped!(i32 I32, u32 U32, i64 I64, u64 U64, f32 F32, f64 F64);

const _: () = {
    use std::sync::atomic::*;
    macro_rules! standard {
        ($($plain:ident $name:ident),*) => { $(atomic!($plain, $name);)* };
    }
    standard!(i8 AtomicI8, u8 AtomicU8, i16 AtomicI16, u16 AtomicU16, i32 AtomicI32, u32 AtomicU32);
    standard!(i64 AtomicI64, u64 AtomicU64, isize AtomicIsize, usize AtomicUsize);
};

// Whichever type these hold, it has the bits of IEEE's half precision.
use cuda_device::half::f16;
scoped!(f16 F16);
