//! The modules in which NVIDIA's crate keeps these items.

pub mod context {
    pub use crate::{Context, ContextLimit, CudaContext, StreamPriorityRange, SyncPolicy};
}

pub mod device_buffer {
    pub use crate::{DeviceBuffer, DeviceBufferView, DeviceCopy};
}

pub mod event {
    pub use crate::{CudaEvent, Event};
}

pub mod module {
    pub use crate::{ConstantHandle, CudaFunction, CudaModule, Function, Module};
}

pub mod pinned_host_buffer {
    pub use crate::PinnedHostBuffer;
}

pub mod stream {
    pub use crate::{CudaStream, Stream};
}

pub mod allocation {
    pub use crate::{AllocationLease, DeviceAllocation, RawDeviceBuffer};
}
