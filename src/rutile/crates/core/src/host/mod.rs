//! The host's side: `driver` has the devices, `memory` their buffers, `program` the kernels, and `launch` runs them.

mod driver;
pub mod error;
pub mod launch;
pub mod memory;
mod paths;
mod program;
mod settings;
mod tile_names;

#[cfg(feature = "bytemuck")]
pub use bytemuck;
pub use cudarc;
pub use driver::borrowed::{ForeignOwner, KeepAlive};
pub use driver::completion;
pub use driver::context::{CudaContext, init};
pub use driver::event::CudaEvent;
pub use driver::graph::CudaGraph;
pub use driver::queries::{ContextLimit, DeviceLaunchLimits, StreamPriorityRange, SyncPolicy, peer};
pub use driver::stream::CudaStream;
pub use driver::sys;
pub use error::{DriverError, IntoResult, KernelPanic};
pub use launch::atomics::AtomicSliceArg;
pub use launch::config::*;
pub use launch::contract::{LaunchContractError, PreparedLaunch};
pub use launch::segments::SegmentOffsets;
pub use launch::slices::{KernelSliceArg, KernelSliceArgMut, Matrix, MatrixMut, RowWidth, RowWidthOwned};
pub use launch::spec::*;
pub use memory::buffer::{DeviceBuffer, DeviceView, DeviceViewMut, PlainData};
pub use memory::dtype::{DType, DTypeId};
pub use memory::interop::Lent;
pub use memory::pinned::PinnedHostBuffer;
pub use memory::pool::{MemPool, PoolMemStats};
pub use memory::raw::{AllocationLease, DeviceAllocation, DeviceRepr, Place, RawDeviceBuffer};
#[doc(inline)]
pub use memory::{curand, vmm};
pub use paths::*;
pub use program::constants::ConstantHandle;
pub use program::embedded::{self, EmbeddedModule, EmbeddedModuleError};
pub use program::foreign::*;
pub use program::module::{CudaFunction, CudaModule};
pub use tile_names::*;

/// What the macros expand to, and what Rutile's other host crates build on. Not part of the API.
#[doc(hidden)]
pub mod __private {
    pub use super::AtomicSliceArg;
    pub use super::DynamicSharedMemoryRequirement;
    pub use super::driver::dependencies::{Access, predecessors};
    pub use super::error::refused;
    pub use super::launch::arguments::{Argument, Packed};
    pub use super::launch::contract::{launch_prepared, prepare};
    pub use super::launch::descriptors::{can_describe, describe};
    pub use super::launch::plan::{Geometry, Plan};
    pub use super::launch::shape::Shape;
    pub use super::launch::slices::Region;
    pub use super::launch::structs::{FieldArg, StructArg};
    pub use super::launch::{launch, submit};
    pub use super::memory::allocation::Allocation;
    pub use super::memory::transfers::{copy_unborrowed, fill};
    pub use super::program::json::Json;
    pub use super::program::loaded::{Loaded, set_constant, set_constant_on};
    pub use super::program::marker::{CudaKernel, GenericCudaKernel, KernelMarker, instance_symbol, type_key};
    pub use super::program::prebuilt::{Prebuilt, PrebuiltKernel};
    pub use super::program::rules::{Condition, Expression, Inference, Rules};
    pub use super::program::{Code, Descriptor, Kernel, Parameter, ParameterKind, Program};
    pub use super::{BlockRequirement, CudaContext, CudaModule, CudaStream, DriverError, KernelLaunchContract};
    pub use super::{KernelSliceArg, KernelSliceArgMut, Matrix, MatrixMut, RowWidth, RowWidthOwned, SegmentOffsets};
    pub use super::{LaunchConfig, LaunchConfig1D, LaunchConfig2D, LaunchConfig3D};
    pub use super::{LaunchContractError, LaunchContractSpec, PreparedLaunch};
    pub use cuda_device::__private::Kernel as Declaration;
    pub use cuda_device::half::{bf16, f16};
    pub use std::sync::Arc;
}

/// No invariant of ours spans a panic, so a poisoned lock is as good as any.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
