//! Values that are the same in all threads of a launch.

use crate::intrinsics;
use cuda_macros::each;

/// A kernel's parameter of this type takes a plain `T`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Uniform<T>(T);

impl<T: Copy> Uniform<T> {
    /// # Safety
    /// All threads must give the same value.
    pub const unsafe fn new_unchecked(value: T) -> Self {
        Self(value)
    }

    pub const fn get(self) -> T {
        self.0
    }
}

impl Uniform<u32> {
    each!(name in [wrapping_add, wrapping_sub, wrapping_mul, saturating_add, saturating_sub, min, max] =>
        pub fn @name(self, other: Self) -> Self {
            Self(self.0.@name(other.0))
        }
    );

    each!(name in [wrapping_add, wrapping_mul] =>
        pub const fn @[@name _const]<const C: u32>(self) -> Self {
            Self(self.0.@name(C))
        }
    );
}

each!(name in [block_dim_x, block_dim_y, block_dim_z, grid_dim_x, grid_dim_y, grid_dim_z] =>
    pub fn @name() -> Uniform<u32> {
        Uniform(intrinsics::@name())
    }
);
