//! Memory that the threads of a block share.

use crate::atomic::BlockAtomicU32;
use crate::{intrinsics, words};
use core::marker::PhantomData;
use core::mem::{ManuallyDrop, MaybeUninit, needs_drop};
use core::ops::{Index, IndexMut};

/// Zeroed memory that the threads of a block share: `let tile = shared!([f32; 256]);` is a `&mut [f32; 256]`.
///
/// Every thread gets the same reference, and the compiler proves that they do not race. All zeros must be a value of the
/// type, which may hold atomics. Each use has storage of its own, so it cannot be in a loop.
#[macro_export]
macro_rules! shared {
    ($kind:ty $(,)?) => {
        $crate::shared::__zeroed::<$kind>()
    };
}

#[doc(hidden)]
pub fn __zeroed<'k, T: Send + 'static>() -> &'k mut T {
    const { assert!(!needs_drop::<T>(), "the type of a `shared!` must not need to be dropped") };
    // SAFETY: this runs at compile time, which refuses a type that cannot be all zeros.
    let _ = const { ManuallyDrop::new(unsafe { core::mem::zeroed::<T>() }) };
    // SAFETY: the compiler zeroes it, unless any bits will do and it is written first.
    unsafe { &mut *storage(true) }
}

/// Shared words that start with arbitrary numbers, which saves the zeros where no proof could.
#[doc(hidden)]
pub fn scratch<'k, const N: usize>() -> &'k [BlockAtomicU32; N] {
    // SAFETY: any bits are a value of the type.
    unsafe { &*storage(false) }
}

/// The compiler proves the accesses free of races. Storage that is not fresh holds anything, and may be used in a loop.
pub(crate) fn storage<T>(is_fresh: bool) -> *mut T {
    intrinsics::shared_storage(
        size_of::<T>(),
        align_of::<T>(),
        is_fresh,
        const { words::has_invalid_bits::<T>() },
        stand_for::<T>,
    )
    .cast()
}

/// The compiler finds the layout of `T` in the debug information of this function.
#[inline]
#[allow(clippy::extra_unused_type_parameters)]
fn stand_for<T>() {}

/// One uninitialised array for each block.
///
/// Declare it as `static mut TILE: SharedArray<f32, 256> = SharedArray::UNINIT;`. Using a `static mut` takes `unsafe`:
/// the author promises that no element is read before it is written, and that threads do not race. Indices are checked.
/// `ALIGN` raises the alignment, in bytes.
#[repr(C)]
pub union SharedArray<T, const N: usize, const ALIGN: usize = 0> {
    elements: ManuallyDrop<MaybeUninit<[T; N]>>,
    marker: *const u8,
}

impl<T, const N: usize, const ALIGN: usize> SharedArray<T, N, ALIGN> {
    /// The initialiser of a shared `static mut`. The compiler refuses it anywhere else.
    pub const UNINIT: Self = {
        assert!(ALIGN == 0 || ALIGN.is_power_of_two(), "the alignment of a `SharedArray` must be a power of two");
        Self { marker: intrinsics::SHARED_MARKER.wrapping_add(Self::alignment()) }
    };

    pub const fn len() -> usize {
        N
    }

    pub const fn is_empty() -> bool {
        N == 0
    }

    pub const fn alignment() -> usize {
        if ALIGN > align_of::<T>() { ALIGN } else { align_of::<T>() }
    }

    pub fn as_ptr(&self) -> *const T {
        (self as *const Self).cast()
    }

    pub fn as_mut_ptr(&mut self) -> *mut T {
        (self as *mut Self).cast()
    }

    /// The first element's address, without making a reference to the array.
    ///
    /// # Safety
    /// `this` must point to a shared static.
    pub unsafe fn as_raw_mut_ptr(this: *mut Self) -> *mut T {
        this.cast()
    }
}

impl<T, const N: usize, const ALIGN: usize> Index<usize> for SharedArray<T, N, ALIGN> {
    type Output = T;

    #[track_caller]
    fn index(&self, index: usize) -> &T {
        // SAFETY: the array is only reachable through a `static mut`, whose user vouches for the contents.
        unsafe { &(*self.as_ptr().cast::<[T; N]>())[index] }
    }
}

impl<T, const N: usize, const ALIGN: usize> IndexMut<usize> for SharedArray<T, N, ALIGN> {
    #[track_caller]
    fn index_mut(&mut self, index: usize) -> &mut T {
        // SAFETY: as for `index`.
        unsafe { &mut (*self.as_mut_ptr().cast::<[T; N]>())[index] }
    }
}

/// The block's shared memory whose size is given at launch. All uses in a kernel see the same region.
pub struct DynamicSharedArray<T, const ALIGN: usize = 16>(PhantomData<T>);

impl<T, const ALIGN: usize> DynamicSharedArray<T, ALIGN> {
    pub const fn alignment() -> usize {
        ALIGN
    }

    pub fn get() -> *mut T {
        Self::offset(0)
    }

    pub fn get_raw() -> *mut u8 {
        const { assert!(ALIGN.is_power_of_two(), "the alignment of a `DynamicSharedArray` must be a power of two") };
        intrinsics::dynamic_shared(const { if ALIGN > align_of::<T>() { ALIGN } else { align_of::<T>() } })
    }

    pub fn offset(bytes: usize) -> *mut T {
        Self::get_raw().wrapping_add(bytes).cast()
    }
}

/// The bytes of dynamic shared memory that the launch gave each block.
pub fn dynamic_smem_size() -> u32 {
    intrinsics::dynamic_shared_size()
}

instructions! {
    /// The bytes of static and dynamic shared memory that each block has. A GPU rounds them up.
    safe fn total_smem_size() -> u32 = total_shared_size();
}

/// The offset that instructions know an address by.
///
/// # Safety
/// The address must be in the shared memory of the block, or of its cluster.
pub unsafe fn cvta_generic_to_shared_offset(address: *const u8) -> u64 {
    let offset: u32 = unsafe { crate::__instruction!([crate::instruction::text("shared_offset")], address) };
    offset.into()
}
