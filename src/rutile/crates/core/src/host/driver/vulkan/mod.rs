//! Any maker's GPU, through the system's Vulkan driver. `runtime/vulkan` does the same for Python.
//!
//! A device has one queue, so its work runs in the order in which it is enqueued, whatever the streams. The rest of the
//! crate knows only the traits here. What implements them needs the feature `vulkan`.

#[cfg(feature = "vulkan")]
mod adapter;
#[cfg(feature = "vulkan")]
mod device;
#[cfg(feature = "vulkan")]
mod features;
#[cfg(feature = "vulkan")]
mod memory;
#[cfg(feature = "vulkan")]
mod queue;

use super::mailbox::Mailbox;
use super::sys;
use crate::host::error::DriverError;
use crate::host::launch::arguments::Packed;
use crate::host::launch::shape::Shape;
use crate::host::lock;
use crate::host::program::{Code, Kernel};
use std::sync::Mutex;

pub struct About {
    pub ordinal: usize,
    pub name: String,
    /// The name of its target, which spells its properties.
    pub target: String,
    pub multiprocessors: u32,
    pub max_shared_bytes: u32,
    pub max_threads: u32,
}

impl About {
    /// Gives those of CUDA's attributes that have a meaning here.
    pub fn attribute(&self, name: sys::CUdevice_attribute) -> Option<u32> {
        // The driver numbers these from 1: a block's threads, its extents, the grid's extents, and its shared memory.
        let limits = [
            self.max_threads,
            self.max_threads,
            self.max_threads,
            64,
            (1 << 31) - 1,
            65535,
            65535,
            self.max_shared_bytes,
        ];
        match name {
            sys::CUdevice_attribute_enum_CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => {
                Some(self.max_shared_bytes)
            }
            sys::CUdevice_attribute_enum_CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH
            | sys::CUdevice_attribute_enum_CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE => Some(0),
            _ => limits.get((name as usize).wrapping_sub(1)).copied(),
        }
    }
}

pub trait Device: Sync + std::panic::RefUnwindSafe {
    fn about(&self) -> &About;
    fn mailbox(&self) -> &Mailbox;

    fn allocate(&self, bytes: usize) -> Result<u64, DriverError>;
    /// Work that is enqueued may still use the memory.
    fn free(&self, address: u64) -> Result<(), DriverError>;
    /// # Safety
    /// `from` must have that many bytes. They have been read when this returns.
    unsafe fn upload(&self, to: u64, from: *const u8, bytes: usize) -> Result<(), DriverError>;
    /// # Safety
    /// `to` must have room for that many bytes. They have been written when this returns.
    unsafe fn download(&self, to: *mut u8, from: u64, bytes: usize) -> Result<(), DriverError>;
    fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<(), DriverError>;
    fn fill(&self, to: u64, value: u8, bytes: usize) -> Result<(), DriverError>;

    /// Gives the code's number, and the address of its data segment.
    fn load(&self, kernel: &'static Kernel, code: &'static Code) -> Result<(usize, u64), DriverError>;
    /// Checks a shape against the device's limits, and has the driver compile the code for its block.
    fn prepare(&self, function: usize, shape: &Shape) -> Result<(), DriverError>;
    /// # Safety
    /// The launch must suit the code.
    unsafe fn launch(&self, function: usize, shape: &Shape, packed: &Packed) -> Result<(), DriverError>;

    /// Marks the end of all that has been enqueued.
    fn mark(&'static self, is_timed: bool) -> Result<Box<dyn Mark>, DriverError>;
    /// Shows what kernels have printed. If one has panicked, it waits for all work, and gives the panic.
    fn collect(&self) -> Result<(), DriverError>;

    /// Gives an earlier launch's panic, if it has arrived.
    fn raise_panic(&self) -> Result<(), DriverError> {
        if self.mailbox().has_panic() { self.collect() } else { Ok(()) }
    }

    /// Waits for all work, and leaves a kernel's panic where it is.
    fn wait(&'static self) -> Result<(), DriverError> {
        self.mark(false)?.wait()
    }

    fn synchronize(&'static self) -> Result<(), DriverError> {
        self.wait()?;
        self.collect()
    }
}

/// A point in a device's work.
pub trait Mark: Send + Sync + std::fmt::Debug {
    fn is_reached(&self) -> Result<bool, DriverError>;
    fn wait(&self) -> Result<(), DriverError>;
    /// When the device reached it, by the device's clock. It is `None` if the mark or the device keeps no time.
    fn nanoseconds(&self) -> Result<Option<f64>, DriverError>;
}

pub fn unsupported(what: &str) -> DriverError {
    DriverError::with_message(sys::cudaError_enum_CUDA_ERROR_NOT_SUPPORTED, format!("a Vulkan device has no {what}"))
}

/// Devices are never closed.
static OPENED: Mutex<Vec<&'static dyn Device>> = Mutex::new(Vec::new());

pub fn opened() -> Vec<&'static dyn Device> {
    lock(&OPENED).clone()
}

pub fn open(ordinal: usize) -> Result<&'static dyn Device, DriverError> {
    let mut opened = lock(&OPENED);
    if let Some(known) = opened.iter().find(|device| device.about().ordinal == ordinal) {
        return Ok(*known);
    }
    opened.push(start(ordinal)?);
    Ok(opened[opened.len() - 1])
}

#[cfg(feature = "vulkan")]
pub use {adapter::count, device::start};

#[cfg(not(feature = "vulkan"))]
pub fn count() -> Result<usize, DriverError> {
    start(0).map(|_| 0)
}

#[cfg(not(feature = "vulkan"))]
fn start(_: usize) -> Result<&'static dyn Device, DriverError> {
    let message = "this program was built without Vulkan; turn on the feature `vulkan` of the package `rutile-core`";
    Err(DriverError::with_message(sys::cudaError_enum_CUDA_ERROR_NO_DEVICE, message))
}

/// The handles that stand for streams count down from that of the CPU device's.
const FIRST_STREAM: usize = usize::MAX - 1;
const MOST_DEVICES: usize = 256;

pub fn stream_of(device: &dyn Device) -> sys::CUstream {
    (FIRST_STREAM - device.about().ordinal) as sys::CUstream
}

/// Gives the device of a stream's handle, if it is one of Vulkan's.
#[inline]
pub fn of_stream(stream: sys::CUstream) -> Option<&'static dyn Device> {
    let ordinal = FIRST_STREAM.checked_sub(stream as usize).filter(|&ordinal| ordinal < MOST_DEVICES)?;
    lock(&OPENED).iter().copied().find(|device| device.about().ordinal == ordinal)
}
