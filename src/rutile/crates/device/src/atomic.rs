//! Atomic numbers at the scope of a block, a device or the system.
//!
//! `core::sync::atomic` works too, at system scope. A kernel can take a slice of either kind as a parameter.

#[cfg(not(feature = "f16"))]
use crate::half::f16;
use crate::intrinsics::{self, scope};
use core::cell::UnsafeCell;

/// As `core::sync::atomic::Ordering`. An ordering that an operation cannot have is strengthened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum AtomicOrdering {
    Relaxed = 0,
    Acquire = 1,
    Release = 2,
    AcqRel = 3,
    SeqCst = 4,
}

/// The operations of the intrinsics `atomic_16`, `atomic_32` and `atomic_64`, in the compiler's order.
enum Operation {
    Load,
    Store,
    Swap,
    Add,
    And,
    Or,
    Xor,
    MinSigned,
    MaxSigned,
    MinUnsigned,
    MaxUnsigned,
    AddFloat,
}

macro_rules! read_modify_write {
    ($t:ty; $($method:ident $operation:ident),*) => {$(
        /// Updates the value, and gives the one before.
        pub fn $method(&self, value: $t, ordering: AtomicOrdering) -> $t {
            self.apply(Operation::$operation, value, ordering)
        }
    )*};
}

macro_rules! common {
    ($Name:ident, $scope:ident, $t:ty, $bits:ty, $intrinsic:ident, $add:ident, $negate:expr) => {
        #[doc = concat!("An atomic `", stringify!($t), "` at ", stringify!($scope), " scope.")]
        #[repr(transparent)]
        #[derive(Default)]
        pub struct $Name(UnsafeCell<$t>);

        // SAFETY: every access is atomic.
        unsafe impl Sync for $Name {}

        impl $Name {
            pub const fn new(value: $t) -> Self {
                Self(UnsafeCell::new(value))
            }

            /// # Safety
            /// `ptr` must be aligned and valid for `'a`, and meanwhile be accessed only atomically, within this scope.
            pub const unsafe fn from_ptr<'a>(ptr: *mut $t) -> &'a Self {
                unsafe { &*ptr.cast() }
            }

            fn apply(&self, operation: Operation, value: $t, ordering: AtomicOrdering) -> $t {
                let (address, bits) = (self.0.get().cast(), <$bits>::from_ne_bytes(value.to_ne_bytes()));
                // SAFETY: the address is this cell's.
                let old = unsafe { intrinsics::$intrinsic(operation as u32, scope::$scope, ordering as u32, address, bits) };
                <$t>::from_ne_bytes(old.to_ne_bytes())
            }

            pub fn load(&self, ordering: AtomicOrdering) -> $t {
                self.apply(Operation::Load, <$t>::default(), ordering)
            }

            pub fn store(&self, value: $t, ordering: AtomicOrdering) {
                self.apply(Operation::Store, value, ordering);
            }

            read_modify_write!($t; swap Swap, fetch_add $add);

            /// Updates the value, and gives the one before.
            pub fn fetch_sub(&self, value: $t, ordering: AtomicOrdering) -> $t {
                self.fetch_add($negate(value), ordering)
            }
        }
    };
}

macro_rules! integers {
    ($t:ty, $bits:ty, $intrinsic:ident, $exchange:ident, $min:ident, $max:ident: $($Name:ident $scope:ident),*) => {$(
        common!($Name, $scope, $t, $bits, $intrinsic, Add, <$t>::wrapping_neg);

        impl $Name {
            read_modify_write!($t; fetch_and And, fetch_or Or, fetch_xor Xor, fetch_min $min, fetch_max $max);

            /// Stores `new` if the value is `current`. Gives the value before, as `Ok` if it was replaced.
            pub fn compare_exchange(
                &self, current: $t, new: $t, success: AtomicOrdering, failure: AtomicOrdering,
            ) -> Result<$t, $t> {
                // `Acquire | Release` is `AcqRel`, and anything with `SeqCst` is at least 4.
                let ordering = (success as u32 | failure as u32).min(AtomicOrdering::SeqCst as u32);
                // SAFETY: the address is this cell's.
                let old = unsafe {
                    intrinsics::$exchange(scope::$scope, ordering, self.0.get().cast(), current as $bits, new as $bits)
                } as $t;
                if old == current { Ok(old) } else { Err(old) }
            }
        }
    )*};
}

macro_rules! floats {
    ($t:ty, $bits:ty, $intrinsic:ident: $($Name:ident $scope:ident),*) => {
        $(common!($Name, $scope, $t, $bits, $intrinsic, AddFloat, core::ops::Neg::neg);)*
    };
}

/// A GPU has no such instruction. But floats with the sign bit clear are ordered as signed integers are, and those with it
/// set are in the reverse order of unsigned integers.
macro_rules! float_extremes {
    ($t:ty, $exchange:ident: $($Name:ident $scope:ident),*) => {$(
        impl $Name {
            /// Keeps the larger value, and gives the one before. Like `max`, it ignores a NaN on either side.
            pub fn fetch_max(&self, value: $t, ordering: AtomicOrdering) -> $t {
                self.keep(value, ordering, true)
            }

            /// Keeps the smaller value, and gives the one before. Like `min`, it ignores a NaN on either side.
            pub fn fetch_min(&self, value: $t, ordering: AtomicOrdering) -> $t {
                self.keep(value, ordering, false)
            }

            fn keep(&self, value: $t, ordering: AtomicOrdering, larger: bool) -> $t {
                let (address, order) = (self.0.get().cast(), ordering as u32);
                let mut old = self.load(AtomicOrdering::Relaxed);
                if value.is_nan() {
                    return self.apply(Operation::Or, 0.0, ordering);
                }
                while old.is_nan() {
                    // SAFETY: the address is this cell's.
                    let found = unsafe { intrinsics::$exchange(scope::$scope, order, address, old.to_bits(), value.to_bits()) };
                    if found == old.to_bits() {
                        return old;
                    }
                    old = <$t>::from_bits(found);
                }
                // Most values lose, and threads that only read do not queue up.
                if ordering == AtomicOrdering::Relaxed && if larger { value <= old } else { value >= old } {
                    return old;
                }
                match (larger, value.is_sign_positive()) {
                    (true, true) => self.apply(Operation::MaxSigned, value, ordering),
                    (false, true) => self.apply(Operation::MinSigned, value, ordering),
                    (false, false) => self.apply(Operation::MaxUnsigned, value, ordering),
                    (true, false) => self.apply(Operation::MinUnsigned, value, ordering),
                }
            }
        }
    )*};
}

integers!(u32, u32, atomic_32, compare_exchange_32, MinUnsigned, MaxUnsigned:
    BlockAtomicU32 BLOCK, DeviceAtomicU32 DEVICE, SystemAtomicU32 SYSTEM);
integers!(i32, u32, atomic_32, compare_exchange_32, MinSigned, MaxSigned:
    BlockAtomicI32 BLOCK, DeviceAtomicI32 DEVICE, SystemAtomicI32 SYSTEM);
integers!(u64, u64, atomic_64, compare_exchange_64, MinUnsigned, MaxUnsigned:
    BlockAtomicU64 BLOCK, DeviceAtomicU64 DEVICE, SystemAtomicU64 SYSTEM);
integers!(i64, u64, atomic_64, compare_exchange_64, MinSigned, MaxSigned:
    BlockAtomicI64 BLOCK, DeviceAtomicI64 DEVICE, SystemAtomicI64 SYSTEM);
floats!(f16, u16, atomic_16: BlockAtomicF16 BLOCK, DeviceAtomicF16 DEVICE, SystemAtomicF16 SYSTEM);
floats!(f32, u32, atomic_32: BlockAtomicF32 BLOCK, DeviceAtomicF32 DEVICE, SystemAtomicF32 SYSTEM);
floats!(f64, u64, atomic_64: BlockAtomicF64 BLOCK, DeviceAtomicF64 DEVICE, SystemAtomicF64 SYSTEM);
float_extremes!(f32, compare_exchange_32: BlockAtomicF32 BLOCK, DeviceAtomicF32 DEVICE, SystemAtomicF32 SYSTEM);
float_extremes!(f64, compare_exchange_64: BlockAtomicF64 BLOCK, DeviceAtomicF64 DEVICE, SystemAtomicF64 SYSTEM);

cuda_macros::each!(kind in [f16x2, bf16x2] =>
    /// Adds to each half of a pair, and gives the pair before. `bf16x2` needs sm_90.
    ///
    /// # Safety
    /// `pair` must be valid, and meanwhile be accessed only atomically.
    pub unsafe fn @[atom_add_ @kind](pair: *mut u32, value: u32) -> u32 {
        if !crate::arch::is_cpu() {
            return unsafe { crate::__instruction!([crate::instruction::text(stringify!(@[atom_add_ @kind]))], pair, value) };
        }
        let (cell, relaxed) = (unsafe { DeviceAtomicU32::from_ptr(pair) }, AtomicOrdering::Relaxed);
        loop {
            let old = cell.load(relaxed);
            if cell.compare_exchange(old, crate::@kind::@[add_ @kind](old, value), relaxed, relaxed).is_ok() {
                return old;
            }
        }
    }
);
