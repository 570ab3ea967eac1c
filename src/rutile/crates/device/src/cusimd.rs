//! A few values that travel together in registers.

use core::ops::{Index, IndexMut};
use cuda_macros::each;

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct CuSimd<T, const N: usize>([T; N]);

each!((Name, T, N) in [
    (Float2, f32, 2), (Float4, f32, 4), (Double2, f64, 2), (Int2, i32, 2), (Int4, i32, 4), (Uint2, u32, 2), (Uint4, u32, 4),
    (TmemRegs4, f32, 4), (TmemRegs8, f32, 8), (TmemRegs16, f32, 16), (TmemRegs32, f32, 32),
] => pub type @Name = CuSimd<@T, @N>;);

impl<T: Copy, const N: usize> CuSimd<T, N> {
    pub const fn new(elements: [T; N]) -> Self {
        Self(elements)
    }

    pub const fn get<const I: usize>(&self) -> T {
        const { assert!(I < N, "the index is outside the `CuSimd`") };
        self.0[I]
    }

    #[track_caller]
    pub const fn at(&self, index: usize) -> T {
        self.0[index]
    }

    pub const fn to_array(self) -> [T; N] {
        self.0
    }

    each!((name, index) in [(x, 0), (y, 1), (z, 2), (w, 3)] =>
        pub const fn @name(&self) -> T {
            self.get::<@index>()
        }
    );
}

impl<T: Copy> CuSimd<T, 2> {
    pub const fn xy(&self) -> (T, T) {
        (self.x(), self.y())
    }
}

impl<T: Copy> CuSimd<T, 4> {
    /// The first two.
    pub const fn lo(&self) -> CuSimd<T, 2> {
        CuSimd([self.x(), self.y()])
    }

    /// The last two.
    pub const fn hi(&self) -> CuSimd<T, 2> {
        CuSimd([self.z(), self.w()])
    }
}

impl<T, const N: usize> Index<usize> for CuSimd<T, N> {
    type Output = T;

    #[track_caller]
    fn index(&self, index: usize) -> &T {
        &self.0[index]
    }
}

impl<T, const N: usize> IndexMut<usize> for CuSimd<T, N> {
    #[track_caller]
    fn index_mut(&mut self, index: usize) -> &mut T {
        &mut self.0[index]
    }
}
