//! The host's side: tensors, and launches as lazy operations. `docs/tile-host.md` is its manual.

pub mod api;
pub(crate) mod arguments;
pub mod bench;
mod compiler;
mod convert;
mod device_vec;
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
pub use cuda_core::{self, DType, DTypeId};

/// What most hosts use.
pub mod prelude {
    pub use super::api::{self, DeviceOpReshape, DeviceOpReshapeShared};
    pub use super::error::Error;
    pub use super::tensor::{IntoPartition, MappedLaunchPartition, OWNED, Partition, PartitionMut, PartitionOp};
    pub use super::tensor::{KernelInput, KernelOutput, TryPartition, Unpartition};
    pub use super::tensor::{Reshape, Tensor, TensorView, ToHostVec, ToHostVecOp};
    pub use super::tile_kernel::{CompileOptions, TileKernel};
    pub use cuda_async::prelude::*;
    pub use cuda_core::{Context, DType, Device, Stream};
    pub use std::sync::Arc;
}
