//! Lets a function take either a value or an operation that gives one.

use crate::device_buffer::DevicePointer;
use crate::device_operation::{DeviceOp, Value, value};
use crate::error::DeviceError;
use std::sync::Arc;

/// An operation that gives a `T`, or a `T` itself.
pub trait IntoDeviceOp<T: Send> {
    type Op: DeviceOp<Output = T>;

    fn into_op(self) -> Self::Op;
}

impl<T: Send, O: DeviceOp<Output = T>> IntoDeviceOp<T> for O {
    type Op = O;

    fn into_op(self) -> O {
        self
    }
}

/// Makes types into operations that give the value itself.
#[doc(hidden)]
#[macro_export]
macro_rules! ready {
    ($([$($generics:tt)*] $Kind:ty),* $(,)?) => {$(
        impl<$($generics)*> $crate::device_operation::IntoDeviceOp<$Kind> for $Kind {
            type Op = $crate::device_operation::Value<Self>;

            fn into_op(self) -> Self::Op {
                $crate::device_operation::value(self)
            }
        }
    )*};
}
ready!([] u8, [] u16, [] u32, [] u64, [] usize, [] i8, [] i16, [] i32, [] i64, [] f32, [] f64, [] bool);
ready!([] cuda_core::__private::f16, [] cuda_core::__private::bf16, [T: Send + Sync] Arc<T>, [T] DevicePointer<T>);
#[cfg(feature = "half")]
ready!([] half::f16, [] half::bf16);

impl<T: Send + Sync> IntoDeviceOp<Arc<T>> for &Arc<T> {
    type Op = Value<Arc<T>>;

    fn into_op(self) -> Self::Op {
        value(self.clone())
    }
}

/// `unwrap_arc` for an operation that gives an `Arc`.
pub trait DeviceOpUnwrapArc<T: Send + Sync>: DeviceOp<Output = Arc<T>> {
    /// Fails unless nothing else shares the output.
    fn unwrap_arc(self) -> impl DeviceOp<Output = T> {
        let is_shared = |_| DeviceError::Launch("`unwrap_arc` was given an `Arc` that is still shared".into());
        self.try_map(move |output| Arc::try_unwrap(output).map_err(is_shared))
    }
}

impl<T: Send + Sync, O: DeviceOp<Output = Arc<T>>> DeviceOpUnwrapArc<T> for O {}
