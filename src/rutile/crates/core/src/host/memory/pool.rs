//! Pools from which streams allocate. On the CPU device a pool only counts, since freed memory goes back at once.

use super::allocation::Allocation;
use crate::host::driver::stream::CPU_STREAM;
use crate::host::error::{DriverError, check, fetch};
use crate::host::{CudaContext, CudaStream, DeviceBuffer, lock, memory, sys};
use cudarc::driver::sys::{self as driver, CUmemPool_attribute as Attribute};
use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex};

type Outcome<T> = Result<T, DriverError>;

/// In bytes. Each `high` is the most since the pool was made, or since that mark was reset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PoolMemStats {
    pub used_current: u64,
    pub used_high: u64,
    /// What the pool holds of the device's memory, whether or not it is in use.
    pub reserved_current: u64,
    pub reserved_high: u64,
}

type Counts = Arc<Mutex<PoolMemStats>>;

static CPU_DEFAULT: LazyLock<Counts> = LazyLock::new(Counts::default);
/// The pool and the size of each allocation on the CPU device, by its address.
static CPU_ALLOCATIONS: Mutex<BTreeMap<u64, (Counts, u64)>> = Mutex::new(BTreeMap::new());

/// Allocates on the CPU device, in the default pool unless another is given.
pub(super) fn allocate_on_cpu(bytes: usize, pool: Option<&Counts>) -> Outcome<u64> {
    let (mut address, counts) = (std::ptr::null_mut(), pool.unwrap_or(&CPU_DEFAULT));
    if unsafe { libc::posix_memalign(&mut address, memory::ALIGNMENT, bytes.max(1)) } != 0 {
        return Err(memory::out_of_memory(bytes));
    }
    lock(&CPU_ALLOCATIONS).insert(address as u64, (counts.clone(), bytes as u64));
    let stats = &mut *lock(counts);
    stats.used_current += bytes as u64;
    stats.reserved_current = stats.used_current;
    stats.used_high = stats.used_high.max(stats.used_current);
    stats.reserved_high = stats.reserved_high.max(stats.used_current);
    Ok(address as u64)
}

pub(super) unsafe fn free_on_cpu(address: u64) {
    if let Some((counts, bytes)) = lock(&CPU_ALLOCATIONS).remove(&address) {
        let stats = &mut *lock(&counts);
        stats.used_current -= bytes;
        stats.reserved_current = stats.used_current;
    }
    unsafe { libc::free(address as _) };
}

/// What the driver's properties of a pool and of an allocation begin with. cudarc's fields vary with its version of CUDA.
#[repr(C)]
pub(super) struct Properties {
    kind: u32,
    handle_kinds: u32,
    location: [i32; 2],
    rest: [u64; 9],
}

/// The driver's name for a location on a GPU.
pub(super) const ON_DEVICE: i32 = 1;

impl Properties {
    pub fn on(device: sys::CUdevice) -> Self {
        const PINNED: u32 = 1;
        Self { kind: PINNED, handle_kinds: 0, location: [ON_DEVICE, device], rest: [0; 9] }
    }
}

/// A pool of one device's memory. What has been allocated from it stays valid after it is dropped.
#[derive(Debug)]
pub struct MemPool {
    context: Arc<CudaContext>,
    handle: usize,
    is_default: bool,
    /// Only the CPU device keeps these itself.
    counts: Counts,
}

impl CudaContext {
    pub fn new_mem_pool(self: &Arc<Self>) -> Outcome<Arc<MemPool>> {
        let properties = Properties::on(self.cu_device());
        self.pool(false, |pool| unsafe { driver::cuMemPoolCreate(pool, (&raw const properties).cast()) })
    }

    /// The pool of all buffers for which no other is named.
    pub fn default_mem_pool(self: &Arc<Self>) -> Outcome<Arc<MemPool>> {
        self.pool(true, |pool| unsafe { driver::cuDeviceGetDefaultMemPool(pool, self.cu_device()) })
    }

    fn pool(
        self: &Arc<Self>,
        is_default: bool,
        open: impl FnOnce(*mut sys::CUmemoryPool) -> driver::CUresult,
    ) -> Outcome<Arc<MemPool>> {
        if self.is_vulkan() {
            return Err(crate::host::driver::vulkan::unsupported("pools"));
        }
        let handle = self.gpu.map(|gpu| gpu.aside(|| unsafe { fetch(open) })).transpose()?.unwrap_or_default() as usize;
        let counts = if is_default { CPU_DEFAULT.clone() } else { Counts::default() };
        Ok(Arc::new(MemPool { context: self.clone(), handle, is_default, counts }))
    }
}

impl MemPool {
    /// Null on the CPU device.
    pub fn cu_pool(&self) -> sys::CUmemoryPool {
        self.handle as _
    }

    pub fn context(&self) -> &Arc<CudaContext> {
        &self.context
    }

    /// How many bytes the pool may keep when the host waits. It starts as 0, and more makes allocating faster.
    pub fn set_release_threshold(&self, bytes: u64) -> Outcome<()> {
        self.set(Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, bytes)
    }

    pub fn mem_stats(&self) -> Outcome<PoolMemStats> {
        let Some(gpu) = self.context.gpu else { return Ok(*lock(&self.counts)) };
        gpu.bind()?;
        let get = |name| unsafe {
            fetch(|value: *mut u64| driver::cuMemPoolGetAttribute(self.cu_pool(), name, value.cast()))
        };
        Ok(PoolMemStats {
            used_current: get(Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?,
            used_high: get(Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH)?,
            reserved_current: get(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?,
            reserved_high: get(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)?,
        })
    }

    pub fn reset_used_high(&self) -> Outcome<()> {
        let stats = &mut *lock(&self.counts);
        stats.used_high = stats.used_current;
        self.set(Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0)
    }

    pub fn reset_reserved_high(&self) -> Outcome<()> {
        let stats = &mut *lock(&self.counts);
        stats.reserved_high = stats.reserved_current;
        self.set(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, 0)
    }

    fn set(&self, name: Attribute, mut value: u64) -> Outcome<()> {
        let set = || check(unsafe { driver::cuMemPoolSetAttribute(self.cu_pool(), name, (&raw mut value).cast()) });
        self.context.gpu.map_or(Ok(()), |gpu| gpu.aside(set))
    }

    /// The memory is for `free_async`.
    pub(crate) fn allocate(&self, stream: &CudaStream, bytes: usize) -> Outcome<sys::CUdeviceptr> {
        stream.context().require_same(&self.context, "the pool")?;
        let (pool, stream) = (self.cu_pool(), stream.cu_stream());
        if stream == CPU_STREAM {
            return allocate_on_cpu(bytes, Some(&self.counts));
        }
        self.context.bind_to_thread()?;
        memory::allocated(bytes, |address| unsafe {
            driver::cuMemAllocFromPoolAsync(address, bytes.max(1), pool, stream)
        })
    }
}

impl Drop for MemPool {
    fn drop(&mut self) {
        if let Some(gpu) = self.context.gpu.filter(|_| !self.is_default) {
            _ = gpu.aside(|| check(unsafe { driver::cuMemPoolDestroy(self.cu_pool()) }));
        }
    }
}

impl<T: Copy> DeviceBuffer<T> {
    /// As [`Self::uninitialized`], from a pool. A stream that is recording a graph allocates outside any pool.
    ///
    /// # Safety
    /// No element may be read before it is written.
    pub unsafe fn uninitialized_in(pool: &MemPool, stream: &CudaStream, length: usize) -> Outcome<Self> {
        if stream.is_recording() {
            return unsafe { Self::uninitialized(stream, length) };
        }
        let address = pool.allocate(stream, super::buffer::bytes_for::<T>(length)?)?;
        Ok(unsafe { Self::from_allocation(address, length, Allocation::adopt(stream, address)) })
    }
}
