//! Lazy device operations, for SIMT and Tile hosts alike.
//!
//! An operation does nothing until it is given a stream: by `sync`, `sync_on`, `.await`, or a graph's capture. All the
//! parts of a composed operation go to that one stream, with no wait between them. The crate has no runtime of its own,
//! so any executor can await an operation.
//!
//! ```
//! use cuda_async::prelude::*;
//!
//! let sum = zip!(value(2), value(3)).then(|(a, b)| value(a + b));
//! assert_eq!(sum.sync()?, 5);
//! # Ok::<(), DeviceError>(())
//! ```

/// Lets a `DeviceOp` be awaited, on the next stream of its device.
#[doc(hidden)]
#[macro_export]
macro_rules! awaitable {
    ([$($generics:tt)*] $Op:ty $(where $($bounds:tt)*)?) => {
        impl<$($generics)*> ::core::future::IntoFuture for $Op $(where $($bounds)*)? {
            type Output = Result<$crate::device_operation::Output<Self>, $crate::error::DeviceError>;
            type IntoFuture = $crate::device_future::DeviceFuture<$crate::device_operation::Output<Self>, Self>;

            fn into_future(self) -> Self::IntoFuture {
                $crate::device_future::DeviceFuture::on_next_stream(self)
            }
        }
    };
}

mod basic;
mod conversions;
pub mod cuda_graph;
pub mod device_box;
pub mod device_buffer;
pub mod device_context;
pub mod device_future;
pub mod device_operation;
pub mod error;
mod execution_context;
pub mod launch;
mod launch_builder;
mod once;
pub mod scheduling_policies;
mod tuples;

/// What most programs use.
pub mod prelude {
    pub use crate::cuda_graph::{CudaGraph, GraphLaunch, Scope};
    pub use crate::device_buffer::DevicePointer;
    pub use crate::device_operation::{
        BoxedDeviceOp, DeviceOp, DeviceOpUnwrapArc, DeviceOpVec, ExecutionContext, GraphNode, IntoDeviceOp,
        SharedDeviceOp, Value, Zippable, value, with_context,
    };
    #[doc(hidden)]
    pub use crate::device_operation::{Unzippable1, Unzippable2, Unzippable3, Unzippable4, Unzippable5, Unzippable6};
    pub use crate::error::DeviceError;
    pub use crate::{unzip, zip};
}
