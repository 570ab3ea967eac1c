//! The parts of the C library that `core` expects.
//!
//! Some routines take two more arguments. `is_wide` says that their addresses are multiples of 16, and `unit` is a power
//! of two that divides the addresses and the length. Such a routine takes 16 bytes at a time if it may, and the rest in
//! units.

/// An unsigned integer that one access can load or store.
trait Word: Copy + Eq {
    fn repeating(byte: u8) -> Self;

    /// Says whether this word's bytes come before another's in a dictionary.
    fn precedes(self, other: Self) -> bool;
}

macro_rules! words {
    ($($kind:ty),*) => {$(
        impl Word for $kind {
            fn repeating(byte: u8) -> Self {
                Self::MAX / 255 * Self::from(byte)
            }

            fn precedes(self, other: Self) -> bool {
                self.to_be() < other.to_be()
            }
        }
    )*};
}

words!(u8, u16, u32, u64, u128);

/// Calls a function that is generic over a word, for the word of `unit` bytes.
macro_rules! in_units {
    ($unit:expr, $function:ident($($argument:expr),*)) => {
        match $unit {
            16 => $function::<u128>($($argument),*),
            8 => $function::<u64>($($argument),*),
            4 => $function::<u32>($($argument),*),
            2 => $function::<u16>($($argument),*),
            _ => $function::<u8>($($argument),*),
        }
    };
}

/// The bytes that go 16 at a time.
fn wide_part(length: usize, is_wide: bool) -> usize {
    if is_wide { length & !15 } else { 0 }
}

unsafe fn copy_up<T: Word>(target: *mut u8, source: *const u8, start: usize, end: usize) {
    for i in start / size_of::<T>()..end / size_of::<T>() {
        // SAFETY: the caller's addresses are aligned for `T`, and valid up to `end`.
        unsafe { *target.cast::<T>().add(i) = *source.cast::<T>().add(i) };
    }
}

unsafe fn copy_down<T: Word>(target: *mut u8, source: *const u8, start: usize, end: usize) {
    for i in (start / size_of::<T>()..end / size_of::<T>()).rev() {
        // SAFETY: as in `copy_up`.
        unsafe { *target.cast::<T>().add(i) = *source.cast::<T>().add(i) };
    }
}

unsafe fn fill_words<T: Word>(target: *mut u8, byte: u8, start: usize, end: usize) {
    for i in start / size_of::<T>()..end / size_of::<T>() {
        // SAFETY: as in `copy_up`.
        unsafe { *target.cast::<T>().add(i) = T::repeating(byte) };
    }
}

unsafe fn compare_words<T: Word>(a: *const u8, b: *const u8, start: usize, end: usize) -> i32 {
    for i in start / size_of::<T>()..end / size_of::<T>() {
        // SAFETY: as in `copy_up`.
        let (a, b) = unsafe { (*a.cast::<T>().add(i), *b.cast::<T>().add(i)) };
        if a != b {
            return if a.precedes(b) { -1 } else { 1 };
        }
    }
    0
}

routines! {
    fn copy(target: *mut u8, source: *const u8, length: usize, is_wide: bool, unit: usize) {
        let wide = wide_part(length, is_wide);
        copy_up::<u128>(target, source, 0, wide);
        in_units!(unit, copy_up(target, source, wide, length));
    }

    fn copy_overlapping(target: *mut u8, source: *const u8, length: usize, is_wide: bool, unit: usize) {
        if target.addr().wrapping_sub(source.addr()) >= length {
            return copy(target, source, length, is_wide, unit);
        }
        let wide = wide_part(length, is_wide);
        in_units!(unit, copy_down(target, source, wide, length));
        copy_down::<u128>(target, source, 0, wide);
    }

    fn fill(target: *mut u8, byte: u8, length: usize, is_wide: bool, unit: usize) {
        let wide = wide_part(length, is_wide);
        fill_words::<u128>(target, byte, 0, wide);
        in_units!(unit, fill_words(target, byte, wide, length));
    }

    fn compare(a: *const u8, b: *const u8, length: usize, is_wide: bool, unit: usize) -> i32 {
        let wide = wide_part(length, is_wide);
        match compare_words::<u128>(a, b, 0, wide) {
            0 => in_units!(unit, compare_words(a, b, wide, length)),
            order => order,
        }
    }

    fn memcmp(a: *const u8, b: *const u8, length: usize) -> i32 {
        compare_words::<u8>(a, b, 0, length)
    }

    fn strlen(text: *const u8) -> usize {
        let mut length = 0;
        while *text.add(length) != 0 {
            length += 1;
        }
        length
    }
}
