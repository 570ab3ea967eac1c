//! Values in constant memory.

use crate::half::{bf16, f16};
use core::cell::UnsafeCell;

/// A type that can live in constant memory.
///
/// # Safety
/// All zeros must be a value of the type, and it must hold no reference.
pub unsafe trait ConstantMemoryValue: Copy {}

macro_rules! plain {
    ($($t:ty),*) => { $(unsafe impl ConstantMemoryValue for $t {})* };
}
plain!((), u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize, f16, bf16, f32, f64);

#[cfg(feature = "f16")]
mod primitive {
    unsafe impl super::ConstantMemoryValue for f16 {}
}

macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        unsafe impl<$first: ConstantMemoryValue, $($rest: ConstantMemoryValue),*> ConstantMemoryValue for ($first, $($rest),*) {}
        tuples!($($rest)*);
    };
}
tuples!(A B C D E F G H);

unsafe impl<T: ConstantMemoryValue, const N: usize> ConstantMemoryValue for [T; N] {}
unsafe impl<T> ConstantMemoryValue for *const T {}
unsafe impl<T> ConstantMemoryValue for *mut T {}

/// A value that kernels only read: `#[constant] static X: ConstantMemory<f32> = ConstantMemory::UNINIT;`.
#[repr(transparent)]
pub struct ConstantMemory<T: ConstantMemoryValue>(UnsafeCell<T>);

// SAFETY: kernels have no way to write it.
unsafe impl<T: ConstantMemoryValue> Sync for ConstantMemory<T> {}

impl<T: ConstantMemoryValue> ConstantMemory<T> {
    /// All zeros.
    #[allow(clippy::declare_interior_mutable_const)]
    pub const UNINIT: Self = Self(UnsafeCell::new(unsafe { core::mem::zeroed() }));

    pub fn get(&self) -> T {
        *self.get_ref()
    }

    pub fn get_ref(&self) -> &T {
        // SAFETY: it does not change during a launch.
        unsafe { &*self.0.get() }
    }
}
