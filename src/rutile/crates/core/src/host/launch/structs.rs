//! What launchers take for a struct that holds arrays: a tuple of what they would take for each field.

use super::arguments::Argument;
use super::atomics::{Array, LendsAs};
use super::segments::SegmentOffsets;
use super::slices::{KernelSliceArg, KernelSliceArgMut, Matrix, MatrixMut, RowWidth};
use cuda_device::{Appender, DisjointSlice, ScatterSlice, SegmentsMut, SpaceLayout, View2D, ViewMut2D};
use std::marker::PhantomData;

/// What a kernel's parameter of type `S` takes, if that type has a lifetime.
///
/// # Safety
/// The arguments must be those of `S`'s fields, in their order.
#[diagnostic::on_unimplemented(
    message = "a kernel cannot take a `{Self}` as a `{S}`",
    note = "derive `KernelStruct` for a struct that holds arrays, and pass a tuple with an argument for each field"
)]
pub unsafe trait StructArg<S> {
    fn arguments<'a>(self) -> Vec<Argument<'a>>
    where
        Self: 'a;
}

/// A value that borrows. Only an `unsafe` launch accepts one.
unsafe impl<S: Copy> StructArg<S> for S {
    fn arguments<'a>(self) -> Vec<Argument<'a>> {
        vec![Argument::owned(self)]
    }
}

/// What a field of type `F` takes, unless it is a plain value.
///
/// # Safety
/// The arguments must be those that a parameter of that type has.
#[diagnostic::on_unimplemented(message = "a kernel cannot take a `{Self}` as a field of type `{F}`")]
pub unsafe trait FieldArg<F> {
    fn arguments<'a>(self) -> Vec<Argument<'a>>
    where
        Self: 'a;
}

macro_rules! fields {
    ($([$($generics:tt)*] $given:ty as $field:ty => |$own:pat_param| $arguments:expr;)*) => {$(
        unsafe impl<T, $($generics)*> FieldArg<$field> for $given {
            fn arguments<'a>(self) -> Vec<Argument<'a>>
            where
                Self: 'a,
            {
                let $own = self;
                $arguments.into_iter().collect()
            }
        }
    )*};
}
fields! {
    [B: KernelSliceArg<T> + ?Sized] &B as &[T] => |own| [Argument::slice(own)];
    [B: Array<Element: LendsAs<T>> + KernelSliceArgMut<B::Element> + ?Sized] &mut B as &[T]
        => |own| [Argument::slice_mut(own)];
    [B: KernelSliceArgMut<T> + ?Sized] &mut B as &mut [T] => |own| [Argument::slice_mut(own)];
    [B: KernelSliceArgMut<T> + ?Sized] &mut B as ScatterSlice<'_, T> => |own| [Argument::slice_mut(own)];
    [B: KernelSliceArgMut<T> + ?Sized, S: SpaceLayout] &mut B as DisjointSlice<'_, T, S>
        => |own| [Argument::slice_mut(own)];
    [S: SpaceLayout] RowWidth<'_, T> as DisjointSlice<'_, T, S> => |own| [Argument::rows(own)];
    [] Matrix<'_, T> as View2D<'_, T> => |own| [Argument::matrix(own)];
    [] MatrixMut<'_, T> as ViewMut2D<'_, T> => |own| [Argument::matrix_mut(own)];
    [B: KernelSliceArgMut<T> + ?Sized, C: KernelSliceArgMut<u32> + ?Sized] (&mut B, &mut C) as Appender<'_, T>
        => |(items, count)| [Argument::slice_mut(items), Argument::slice_mut(count)];
    [B: KernelSliceArgMut<T> + ?Sized] (&mut B, &SegmentOffsets) as SegmentsMut<'_, T>
        => |(items, offsets)| [Argument::slice_mut(items), Argument::slice(offsets.as_buffer())];
    [G: FieldArg<T>, const N: usize] [G; N] as [T; N] => |own| own.into_iter().flat_map(G::arguments);
    [] PhantomData<T> as PhantomData<T> => |_| [];
}
