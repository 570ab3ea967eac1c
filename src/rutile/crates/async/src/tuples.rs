//! From a tuple of operations to an operation with a tuple as its output, and back.

use crate::device_operation::{DeviceOp, ExecutionContext, Output};
use crate::error::DeviceError;
use crate::once::{Once, Part};
use std::sync::Arc;

/// `zip!(a, b)` runs operations in order on one stream, and gives the tuple of their outputs.
#[macro_export]
macro_rules! zip {
    ($($op:expr),+ $(,)?) => { $crate::device_operation::Zippable::zip(($($op,)+)) };
}

/// `unzip!(op)` is `op.unzip()`.
#[macro_export]
macro_rules! unzip {
    ($op:expr) => {
        $crate::device_operation::DeviceOp::unzip($op)
    };
}

/// A tuple of operations.
pub trait Zippable: Sized {
    fn zip(self) -> Zip<Self> {
        Zip(self)
    }
}

pub struct Zip<Ops>(Ops);

/// An output that can be taken apart.
pub trait Tuple: Sized {
    type First: Send;
    type Last: Send;
    /// An operation for each member.
    type Parts<O>;
    /// Each member in an `Option`.
    #[doc(hidden)]
    type Slots: Send;

    #[doc(hidden)]
    fn into_first(self) -> Self::First;
    #[doc(hidden)]
    fn into_last(self) -> Self::Last;
    #[doc(hidden)]
    fn into_slots(self) -> Self::Slots;
    #[doc(hidden)]
    fn parts<O: DeviceOp>(op: O) -> Self::Parts<O>;
}

macro_rules! zipped {
    ($($T:ident $at:tt)*) => {
        impl<$($T: DeviceOp),*> Zippable for ($($T,)*) {}

        impl<$($T: DeviceOp),*> DeviceOp for Zip<($($T,)*)> {
            type Output = ($(Output<$T>,)*);

            unsafe fn execute(self, _context: &ExecutionContext) -> Result<Output<Self>, DeviceError> {
                Ok(($(unsafe { self.0.$at.execute(_context) }?,)*))
            }

            fn device_id(&self) -> Option<usize> {
                None$(.or(self.0.$at.device_id()))*
            }
        }
        awaitable!([$($T: DeviceOp),*] Zip<($($T,)*)>);
    };
}

macro_rules! tuples {
    ([$($T:ident $at:tt)*]) => {};
    ([$($T:ident $at:tt)*] $Last:ident $last:tt $($rest:tt)*) => {
        zipped!($($T $at)* $Last $last);
        tuples!(@ $Last $last; $($T $at)* $Last $last);
        tuples!([$($T $at)* $Last $last] $($rest)*);
    };
    (@ $Last:ident $last:tt; $($T:ident $at:tt)*) => {
        impl<$($T: Send),*> Tuple for ($($T,)*) {
            type First = T0;
            type Last = $Last;
            type Parts<O> = ($(Part<O, Self::Slots, $T>,)*);
            type Slots = ($(Option<$T>,)*);

            fn into_first(self) -> T0 {
                self.0
            }

            fn into_last(self) -> $Last {
                self.$last
            }

            fn into_slots(self) -> Self::Slots {
                ($(Some(self.$at),)*)
            }

            fn parts<O: DeviceOp>(op: O) -> Self::Parts<O> {
                let whole = Arc::new(Once::new(op));
                ($(Part::new(whole.clone(), |slots: &mut Self::Slots| slots.$at.take()),)*)
            }
        }
    };
}

zipped!();
tuples!([] T0 0 T1 1 T2 2 T3 3 T4 4 T5 5 T6 6 T7 7 T8 8 T9 9 T10 10 T11 11 T12 12 T13 13 T14 14 T15 15
    T16 16 T17 17 T18 18 T19 19 T20 20 T21 21 T22 22 T23 23 T24 24 T25 25 T26 26 T27 27 T28 28 T29 29 T30 30 T31 31);
