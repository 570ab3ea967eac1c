//! Macros and loaders for Rust hosts of SIMT kernels.
//!
//! A launcher takes a buffer, or a view of one that gives it a shape:
//!
//! ```
//! use cuda_core::{CudaContext, DeviceBuffer};
//! use cuda_host::Matrix;
//!
//! let stream = CudaContext::new(0)?.default_stream();
//! let buffer = DeviceBuffer::<f32>::zeroed(&stream, 12)?;
//! // What a kernel's `View2D<f32>` of 4 rows and 3 columns takes.
//! let columns = Matrix::new(&buffer, 3, 4).transposed();
//! # Ok::<(), cuda_core::DriverError>(())
//! ```

pub mod kernel_family;
#[cfg(feature = "async")]
mod lazy;
pub mod tiling;

pub use cuda_core::__private::{CudaKernel, GenericCudaKernel, type_key as type_id_u128};
pub use cuda_core::{AtomicSliceArg, embedded};
pub use cuda_core::{KernelSliceArg, KernelSliceArgMut, Matrix, MatrixMut, RowWidth, RowWidthOwned, SegmentOffsets};
pub use cuda_macros::{cuda_launch, cuda_module};
pub use embedded::{EmbeddedModuleError, load_embedded_module};
pub use kernel_family::*;
pub use ltoir::{LtoirError, load_kernel_module};
pub use tiling::*;
#[cfg(feature = "async")]
pub use {cuda_macros::cuda_launch_async, lazy::Lazy};

/// What a launcher takes by value.
pub trait KernelScalar: Copy {}
impl<T: Copy> KernelScalar for T {}

pub fn type_id_u128_of_val<T: ?Sized>(_: &T) -> u128 {
    type_id_u128::<T>()
}

/// cuda-oxide links libdevice when it loads a module. Our kernels already hold what they need of it.
pub mod ltoir {
    pub use crate::embedded::{EmbeddedModuleError as LtoirError, load_embedded_module as load_kernel_module};
}

/// What the macros expand to. Not part of the API.
#[doc(hidden)]
pub mod __private {
    #[cfg(feature = "async")]
    pub use crate::lazy::*;
    pub use cuda_core::__private::*;
}
