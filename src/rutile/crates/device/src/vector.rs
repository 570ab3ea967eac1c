//! Arrays that are aligned to their size, so that each is one load or store.

use cuda_macros::each;

mod sealed {
    pub trait Sealed {}
}

/// One of this module's types.
pub trait Vector: Copy + sealed::Sealed {
    type Element: Copy;
}

each!((Name, T, N, bytes) in [
    (F32x2, f32, 2, 8), (F32x4, f32, 4, 16), (F64x2, f64, 2, 16), (U32x2, u32, 2, 8), (U32x4, u32, 4, 16),
    (U16x4, u16, 4, 8), (U16x8, u16, 8, 16),
] =>
    #[derive(Clone, Copy, Debug, Default, PartialEq)]
    #[repr(C, align(@bytes))]
    pub struct @Name(pub [@T; @N]);

    impl sealed::Sealed for @Name {}

    impl Vector for @Name {
        type Element = @T;
    }

    impl @Name {
        pub const fn new(elements: [@T; @N]) -> Self {
            Self(elements)
        }

        pub const fn splat(element: @T) -> Self {
            Self([element; @N])
        }

        pub const fn to_array(self) -> [@T; @N] {
            self.0
        }

        pub const fn as_slice(&self) -> &[@T] {
            &self.0
        }

        pub const fn as_mut_slice(&mut self) -> &mut [@T] {
            &mut self.0
        }
    }
);

fn count<V: Vector>(elements: &[V::Element]) -> Option<usize> {
    let fits = elements.as_ptr().cast::<V>().is_aligned() && size_of_val(elements).is_multiple_of(size_of::<V>());
    fits.then_some(size_of_val(elements) / size_of::<V>())
}

/// The elements as vectors, if they are aligned and fill whole ones.
pub fn as_vectors<V: Vector>(elements: &[V::Element]) -> Option<&[V]> {
    // SAFETY: a vector is just its elements, and the slice suits it.
    count::<V>(elements).map(|count| unsafe { core::slice::from_raw_parts(elements.as_ptr().cast(), count) })
}

/// As [`as_vectors`].
pub fn as_vectors_mut<V: Vector>(elements: &mut [V::Element]) -> Option<&mut [V]> {
    // SAFETY: as above.
    count::<V>(elements).map(|count| unsafe { core::slice::from_raw_parts_mut(elements.as_mut_ptr().cast(), count) })
}
