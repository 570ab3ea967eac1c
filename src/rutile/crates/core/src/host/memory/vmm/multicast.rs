//! Groups of GPUs on an NVLink switch, for which one write reaches the memory of all.

use super::{Outcome, PhysicalAllocation};
use crate::host::driver::queries::{ask, unsupported_by_default};
use crate::host::driver::{context::uses_gpu, gpu};
use crate::host::error::check;
use crate::host::sys::{self, CUdevice, CUmemGenericAllocationHandle};
use cudarc::driver::sys::{self as driver, CUresult};
use std::sync::Arc;

/// Calls a function of CUDA 12.1, which cudarc may have been built without.
macro_rules! call {
    ($name:literal($($argument:expr => $kind:ty),*)) => {
        match uses_gpu()? {
            true => unsafe { check(gpu::entry::<unsafe extern "C" fn($($kind),*) -> CUresult>($name, 12010)?($($argument),*)) },
            false => Err(unsupported_by_default("multicast")),
        }
    };
}

#[repr(C)]
struct Properties {
    devices: u32,
    size: usize,
    rest: [u64; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MulticastGranularity {
    Minimum,
    Recommended,
}

pub fn multicast_supported(device: CUdevice) -> Outcome<bool> {
    const MULTICAST_SUPPORTED: sys::CUdevice_attribute = 132;
    Ok(uses_gpu()? && unsafe { ask(|answer| sys::cuDeviceGetAttribute(answer, MULTICAST_SUPPORTED, device)) }? != 0)
}

pub fn multicast_granularity(devices: u32, size: usize, kind: MulticastGranularity) -> Outcome<usize> {
    let (mut found, properties) = (0, Properties { devices, size, rest: [0; 2] });
    call!(c"cuMulticastGetGranularity"(&mut found => *mut usize, &properties => *const Properties, kind as u32 => u32))?;
    Ok(found)
}

#[derive(Debug)]
struct Group(CUmemGenericAllocationHandle);

impl Drop for Group {
    fn drop(&mut self) {
        unsafe { driver::cuMemRelease(self.0) };
    }
}

/// Add all its devices, bind memory of each, and then map it with `Mapping::new_multicast`.
#[derive(Debug)]
pub struct MulticastObject {
    group: Arc<Group>,
    size: usize,
    devices: u32,
}

impl MulticastObject {
    pub fn new(devices: u32, size: usize) -> Outcome<Self> {
        let (mut handle, properties) = (0, Properties { devices, size, rest: [0; 2] });
        call!(c"cuMulticastCreate"(&mut handle => *mut u64, &properties => *const Properties))?;
        Ok(Self { group: Arc::new(Group(handle)), size, devices })
    }

    pub fn add_device(&self, device: CUdevice) -> Outcome<()> {
        call!(c"cuMulticastAddDevice"(self.handle() => u64, device => CUdevice))
    }

    /// Backs `size` bytes from `offset` with those from `start` in `memory`. It waits until all devices have been added.
    pub fn bind_mem(
        &self,
        offset: usize,
        memory: &PhysicalAllocation,
        start: usize,
        size: usize,
    ) -> Outcome<MulticastBinding> {
        let (group, backing) = (self.handle(), memory.handle());
        call!(c"cuMulticastBindMem"(group => u64, offset => usize, backing => u64, start => usize, size => usize, 0 => u64))?;
        Ok(MulticastBinding { group: self.group.clone(), device: memory.device(), offset, size })
    }

    pub fn handle(&self) -> CUmemGenericAllocationHandle {
        self.group.0
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn num_devices(&self) -> u32 {
        self.devices
    }
}

/// One device's memory in a group. Dropping it takes the memory out.
#[derive(Debug)]
pub struct MulticastBinding {
    group: Arc<Group>,
    device: CUdevice,
    offset: usize,
    size: usize,
}

impl MulticastBinding {
    pub fn device(&self) -> CUdevice {
        self.device
    }

    fn unbind(&self) -> Outcome<()> {
        let Self { device, offset, size, .. } = *self;
        call!(c"cuMulticastUnbind"(self.group.0 => u64, device => CUdevice, offset => usize, size => usize))
    }
}

impl Drop for MulticastBinding {
    fn drop(&mut self) {
        _ = self.unbind();
    }
}
