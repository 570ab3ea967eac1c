//! The host's side: tensors, and launches as lazy operations. `docs/tile-host.md` is its manual.

pub mod api;
pub(crate) mod arguments;
mod compiler;
mod convert;
pub(crate) mod entry;
pub mod error;
pub(crate) mod generics;
mod interop;
pub mod jit_cache;
mod layout;
mod partition;
mod plan;
mod random;
mod request;
mod storage;
pub mod tensor;
pub mod tile_kernel;
pub mod tune;
pub mod utils;
mod variants;

pub use cuda_async;
pub use cuda_core::{self, DType};

/// What most hosts use.
pub mod prelude {
    pub use super::api::{self, DeviceOpReshape};
    pub use super::error::Error;
    pub use super::tensor::{IntoPartition, OWNED, Partition, PartitionOp, TryPartition, Unpartition};
    pub use super::tensor::{Reshape, Tensor, TensorView, ToHostVec, ToHostVecOp};
    pub use super::tile_kernel::{CompileOptions, TileKernel};
    pub use cuda_async::prelude::*;
    pub use cuda_core::{DType, Device, Stream};
    pub use std::sync::Arc;
}

const _: () = {
    use crate::narrow::{f8e4m3fn, f8e5m2, f8e5m3fnu, f8e8m0fnu, tf32};
    cuda_core::__dtypes!(tf32, f8e4m3fn, f8e5m2, f8e5m3fnu, f8e8m0fnu: |value| Self::from_f64(value));
};

const _: () = {
    use crate::element::ElementType;
    use crate::nibbles::{f4e2m1fn, f4e2m1fnx2, i4};
    cuda_core::__dtypes!(f4e2m1fn, i4: |value| value.cast());
    cuda_core::__dtypes!(f4e2m1fnx2: |value| Self::from_bits(0x11 * f4e2m1fn::from_f64(value).0));
};
