//! Devices, streams, buffers and launches for Rust hosts.
//!
//! Everything works on a GPU and on the CPU device, where work is done by the time it has been enqueued. A buffer
//! remembers the streams that use it, so safe code can neither race on it nor free it too early.
//!
//! ```
//! use cuda_core::{CudaContext, DeviceBuffer};
//!
//! let stream = CudaContext::new(0)?.default_stream();
//! let mut numbers = DeviceBuffer::from_host(&stream, &[1, 2, 3, 4])?;
//! numbers.slice_mut(2..).fill_zeros(&stream)?;
//! assert_eq!(numbers.to_host_vec(&stream)?, [1, 2, 0, 0]);
//! # Ok::<(), cuda_core::DriverError>(())
//! ```
#![cfg_attr(not(feature = "host"), no_std)]
#![cfg_attr(feature = "f16", feature(f16))]

#[cfg(feature = "host")]
mod host;
#[cfg(feature = "host")]
pub use host::*;

use core::{marker::PhantomData, mem::MaybeUninit, num::Wrapping};
use cuda_device::half::{bf16, f16};
pub use cuda_device::narrow::*;
use cuda_device::vector::{F32x2, F32x4, F64x2, U16x4, U16x8, U32x2, U32x4};
pub use cuda_macros::DeviceCopy;

/// Plain data, of which a buffer can start as zeros, or be cast from another.
///
/// # Safety
/// Every bit pattern must be a value of the type, and it must hold no reference.
#[diagnostic::on_unimplemented(
    note = "derive `DeviceCopy` for a type of your own",
    note = "`DeviceBuffer::from_host` takes any `Copy` type, and `zeroed_pod` and `cast_pod` take `bytemuck`'s plain data"
)]
pub unsafe trait DeviceCopy: Copy {}

/// Builds plain data from its 32-bit words, in device code. Not part of the API.
#[doc(hidden)]
pub fn __from_words<T: DeviceCopy>(word: impl FnMut(usize) -> u32) -> T {
    // SAFETY: any bits are a value of the type.
    unsafe { cuda_device::__private::assemble(word) }
}

macro_rules! plain {
    ($($t:ty),*) => { $(unsafe impl DeviceCopy for $t {})* };
}
plain!((), u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize, f16, bf16, f32, f64);
#[cfg(feature = "half")]
plain!(half::f16, half::bf16);
plain!(tf32, f8e4m3fn, f8e5m2, f8e5m3fnu, f8e8m0fnu, f4e2m1fn, f4e2m1fnx2, i4);
plain!(F32x2, F32x4, F64x2, U32x2, U32x4, U16x4, U16x8);

macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        unsafe impl<$first: DeviceCopy, $($rest: DeviceCopy),*> DeviceCopy for ($first, $($rest),*) {}
        tuples!($($rest)*);
    };
}
tuples!(A B C D E F G H);

unsafe impl<T: DeviceCopy, const N: usize> DeviceCopy for [T; N] {}
unsafe impl<T: ?Sized> DeviceCopy for *const T {}
unsafe impl<T: ?Sized> DeviceCopy for *mut T {}
unsafe impl<T: ?Sized> DeviceCopy for PhantomData<T> {}
unsafe impl<T: DeviceCopy> DeviceCopy for MaybeUninit<T> {}
unsafe impl<T: DeviceCopy> DeviceCopy for Wrapping<T> {}

#[cfg(feature = "f16")]
mod primitive {
    unsafe impl super::DeviceCopy for f16 {}
}
