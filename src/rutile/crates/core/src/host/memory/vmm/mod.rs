//! Virtual memory: reserve addresses, and map memory to them piece by piece, so that an array can grow in place.
//!
//! All of this is for the device that `CudaContext::new` opens. Sizes and offsets are multiples of
//! [`allocation_granularity`]. A mapping can be used once [`set_access`] has been called for it.

mod cpu;
mod multicast;

use super::pool::{ON_DEVICE, Properties};
use crate::host::driver::{context, vulkan};
use crate::host::error::{DriverError, check, fetch, refused};
use crate::host::lock;
use crate::host::sys::{CUdevice, CUdeviceptr, CUmemGenericAllocationHandle};
use cudarc::driver::sys as driver;
pub use multicast::*;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

type Outcome<T> = Result<T, DriverError>;

/// Whether these calls go to CUDA, and not to the CPU device's model of them.
fn uses_gpu() -> Outcome<bool> {
    if crate::host::settings::pins_vulkan() { Err(vulkan::unsupported("virtual memory")) } else { context::uses_gpu() }
}

pub fn allocation_granularity(device: CUdevice) -> Outcome<usize> {
    if !uses_gpu()? {
        return cpu::require_device(device).map(|()| cpu::GRANULARITY);
    }
    let (properties, least) =
        (Properties::on(device), driver::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    unsafe { fetch(|size| driver::cuMemGetAllocationGranularity(size, (&raw const properties).cast(), least)) }
}

/// Rounds up to a multiple. Panics if the granularity is 0, or the result is too large.
#[track_caller]
pub fn align_size(size: usize, granularity: usize) -> usize {
    size.checked_next_multiple_of(granularity).expect("the granularity is not 0, and the size does not overflow")
}

fn require_granules(what: &str, size: usize, granularity: usize) -> Outcome<()> {
    match size > 0 && size.is_multiple_of(granularity) {
        true => Ok(()),
        false => Err(refused(format!("{what} must be a positive multiple of {granularity} bytes, not {size}"))),
    }
}

/// Memory with no address. It is freed once this and all its mappings have been dropped.
#[derive(Debug)]
pub struct PhysicalAllocation {
    /// On the CPU device, a file's descriptor.
    handle: CUmemGenericAllocationHandle,
    size: usize,
    device: CUdevice,
}

impl PhysicalAllocation {
    pub fn new(device: CUdevice, size: usize) -> Outcome<Self> {
        require_granules("an allocation's size", size, allocation_granularity(device)?)?;
        let properties = Properties::on(device);
        let create = |handle| unsafe { driver::cuMemCreate(handle, size, (&raw const properties).cast(), 0) };
        Ok(Self { handle: if uses_gpu()? { super::allocated(size, create) } else { cpu::create(size) }?, size, device })
    }

    pub fn handle(&self) -> CUmemGenericAllocationHandle {
        self.handle
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn device(&self) -> CUdevice {
        self.device
    }
}

impl Drop for PhysicalAllocation {
    fn drop(&mut self) {
        match uses_gpu() {
            Ok(true) => _ = unsafe { driver::cuMemRelease(self.handle) },
            _ => _ = unsafe { libc::close(self.handle as _) },
        }
    }
}

#[derive(Debug)]
struct Reserved {
    addresses: Range<u64>,
    mapped: Mutex<Vec<Range<u64>>>,
}

static RESERVED: Mutex<Vec<Weak<Reserved>>> = Mutex::new(Vec::new());

impl Reserved {
    /// The reservation that holds a range, and that range.
    fn around(address: CUdeviceptr, size: usize) -> Outcome<(Arc<Self>, Range<u64>)> {
        let wanted = address..address.saturating_add(size as u64);
        let holds = |each: &Arc<Self>| each.addresses.start <= wanted.start && wanted.end <= each.addresses.end;
        let found = lock(&RESERVED).iter().filter_map(Weak::upgrade).find(holds);
        let outside = || refused(format!("the {size} bytes at {address:#x} are not within one `VirtualReservation`"));
        Ok((found.ok_or_else(outside)?, wanted))
    }
}

/// The number of addresses that two ranges share.
fn overlap(a: &Range<u64>, b: &Range<u64>) -> u64 {
    a.end.min(b.end).saturating_sub(a.start.max(b.start))
}

impl Drop for Reserved {
    fn drop(&mut self) {
        let Range { start, end } = self.addresses;
        match uses_gpu() {
            Ok(true) => _ = unsafe { driver::cuMemAddressFree(start, (end - start) as usize) },
            _ => unsafe { cpu::unreserve(start..end) },
        }
    }
}

/// Addresses with no memory. They are given back once this and all the mappings in it have been dropped.
#[derive(Debug)]
pub struct VirtualReservation(Arc<Reserved>);

impl VirtualReservation {
    /// `alignment` is a power of two, or 0 for the granularity.
    pub fn new(size: usize, alignment: usize) -> Outcome<Self> {
        require_granules("a reservation's size", size, allocation_granularity(0)?)?;
        if alignment != 0 && !alignment.is_power_of_two() {
            return Err(refused(format!("a reservation's alignment must be 0 or a power of two, not {alignment}")));
        }
        let reserve = |base| unsafe { driver::cuMemAddressReserve(base, size, alignment, 0, 0) };
        let base = if uses_gpu()? { unsafe { fetch(reserve) } } else { cpu::reserve(size, alignment) }?;
        let reserved = Arc::new(Reserved { addresses: base..base + size as u64, mapped: Mutex::default() });
        let mut all = lock(&RESERVED);
        all.retain(|each| each.strong_count() > 0);
        all.push(Arc::downgrade(&reserved));
        Ok(Self(reserved))
    }

    pub fn base(&self) -> CUdeviceptr {
        self.0.addresses.start
    }

    pub fn size(&self) -> usize {
        (self.0.addresses.end - self.base()) as usize
    }
}

/// Memory at a part of a reservation. Work that uses it must end before it is dropped.
#[derive(Debug)]
pub struct Mapping {
    reserved: Arc<Reserved>,
    addresses: Range<u64>,
}

impl Mapping {
    /// Puts the `size` bytes from `offset` in `memory` at `address`. A GPU's driver may take only the offset 0.
    pub fn new(address: CUdeviceptr, size: usize, memory: &PhysicalAllocation, offset: usize) -> Outcome<Self> {
        Self::of(address, size, (memory.handle, memory.size), offset)
    }

    /// A write to this mapping goes to the memory of each device in the group.
    pub fn new_multicast(address: CUdeviceptr, size: usize, group: &MulticastObject, offset: usize) -> Outcome<Self> {
        Self::of(address, size, (group.handle(), group.size()), offset)
    }

    fn of(address: CUdeviceptr, size: usize, (handle, whole): (u64, usize), offset: usize) -> Outcome<Self> {
        let granularity = allocation_granularity(0)?;
        require_granules("a mapping's size", size, granularity)?;
        if !(address as usize | offset).is_multiple_of(granularity) {
            return Err(refused(format!("a mapping's address and offset must be multiples of {granularity} bytes")));
        }
        if offset.saturating_add(size) > whole {
            return Err(refused(format!("{size} bytes from the offset {offset} do not fit in memory of {whole}")));
        }
        let (reserved, addresses) = Reserved::around(address, size)?;
        let mut mapped = lock(&reserved.mapped);
        if mapped.iter().any(|other| overlap(other, &addresses) > 0) {
            return Err(refused(format!("some of the {size} bytes at {address:#x} are mapped already")));
        }
        match uses_gpu()? {
            true => check(unsafe { driver::cuMemMap(address, size, offset, handle, 0) }),
            false => unsafe { cpu::map(&addresses, Some((handle, offset))) },
        }?;
        mapped.push(addresses.clone());
        drop(mapped);
        Ok(Self { reserved, addresses })
    }

    /// Its first address.
    pub fn va(&self) -> CUdeviceptr {
        self.addresses.start
    }

    pub fn size(&self) -> usize {
        (self.addresses.end - self.va()) as usize
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let mut mapped = lock(&self.reserved.mapped);
        match uses_gpu() {
            Ok(true) => _ = unsafe { driver::cuMemUnmap(self.va(), self.size()) },
            _ => _ = unsafe { cpu::map(&self.addresses, None) },
        }
        mapped.retain(|other| *other != self.addresses);
    }
}

/// Lets these devices read and write a range, which must be made of whole mappings.
pub fn set_access(address: CUdeviceptr, size: usize, devices: &[CUdevice]) -> Outcome<()> {
    let (reserved, addresses) = Reserved::around(address, size)?;
    let mapped = lock(&reserved.mapped);
    let within = mapped.iter().filter(|each| addresses.start <= each.start && each.end <= addresses.end);
    if within.map(|each| each.end - each.start).sum::<u64>() != size as u64 {
        return Err(refused(format!("the {size} bytes at {address:#x} are not made of whole mappings")));
    }
    if !uses_gpu()? {
        return devices
            .iter()
            .try_for_each(|&device| cpu::require_device(device).and(unsafe { cpu::open(&addresses) }));
    }
    const READ_AND_WRITE: i32 = 3;
    let grants = Vec::from_iter(devices.iter().map(|&device| [ON_DEVICE, device, READ_AND_WRITE]));
    check(unsafe { driver::cuMemSetAccess(address, size, grants.as_ptr().cast(), grants.len()) })
}
