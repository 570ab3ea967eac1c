//! Any `Copy` value as 32-bit words, which is how it travels between threads.

use crate::intrinsics;
use core::mem::MaybeUninit;

/// The number of words that a `T` takes.
pub const fn count<T>() -> usize {
    size_of::<T>().div_ceil(4)
}

/// A value, with room after it up to a whole word.
#[repr(C, align(4))]
#[derive(Clone, Copy)]
struct Padded<T>(T);

/// One word of a value. Padding gives arbitrary bits.
pub fn word<T: Copy>(value: T, index: usize) -> u32 {
    assert!(index < count::<T>());
    let padded = Padded(value);
    // SAFETY: the word lies within the padded value.
    intrinsics::freeze(unsafe { (&raw const padded).cast::<MaybeUninit<u32>>().add(index).read() })
}

/// # Safety
/// The words must make up a value of `T`.
pub unsafe fn assemble<T: Copy>(mut word: impl FnMut(usize) -> u32) -> T {
    let mut padded = MaybeUninit::<Padded<T>>::uninit();
    for index in 0..count::<T>() {
        crate::__private::unroll(u32::MAX);
        // SAFETY: the word lies within the padded value.
        unsafe { padded.as_mut_ptr().cast::<u32>().add(index).write(word(index)) };
    }
    unsafe { padded.assume_init().0 }
}

/// Whether some bits are not a value of `T`.
pub const fn has_invalid_bits<T>() -> bool {
    size_of::<Option<T>>() == size_of::<T>()
}
