//! The modules in which NVIDIA's crate keeps these items.

pub mod context {
    pub use crate::{ContextLimit, CudaContext, StreamPriorityRange};
}

pub mod device_buffer {
    pub use crate::{DeviceBuffer, DeviceBufferView, DeviceCopy};
}

pub mod event {
    pub use crate::CudaEvent;
}

pub mod module {
    pub use crate::{CudaFunction, CudaModule};
}

pub mod pinned_host_buffer {
    pub use crate::PinnedHostBuffer;
}

pub mod stream {
    pub use crate::CudaStream;
}
