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
pub use cuda_core::AtomicSliceArg;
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

/// The kernels that the executable holds.
pub mod embedded {
    use cuda_core::__private::Program;
    use cuda_core::{CudaContext, CudaModule};
    use std::sync::Arc;

    pub type EmbeddedModuleError = cuda_core::DriverError;

    /// The kernels of one crate.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct ArtifactBundle {
        /// Its package's name.
        pub name: String,
        pub kernels: Vec<String>,
    }

    pub fn artifact_bundles_from_current_exe() -> Result<Vec<ArtifactBundle>, EmbeddedModuleError> {
        let describe = |program: &&Program| ArtifactBundle {
            name: program.name.clone(),
            kernels: program.kernels.iter().map(|kernel| kernel.name.clone()).collect(),
        };
        Ok(Program::embedded()?.iter().filter(|program| !program.name.is_empty()).map(describe).collect())
    }

    /// Fails unless the executable has the kernels of the package `name`.
    pub fn load_embedded_module(
        context: &Arc<CudaContext>,
        name: &str,
    ) -> Result<Arc<CudaModule>, EmbeddedModuleError> {
        CudaModule::embedded(context, Some(name))
    }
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
