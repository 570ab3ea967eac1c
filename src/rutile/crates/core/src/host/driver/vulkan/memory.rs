//! A device's memory, in large buffers that allocations share. `runtime/vulkan/memory.py` describes the policy.

use super::adapter::Adapter;
use super::queue::Queue;
use crate::host::error::{DriverError, refused};
use crate::host::sys;
use ash::prelude::VkResult;
use ash::vk::{self, BufferUsageFlags as Usage, MemoryPropertyFlags as Property};
use std::collections::{BTreeMap, BTreeSet};

const ALIGNMENT: u64 = 256;
const BLOCK_BYTES: u64 = 64 << 20;

/// A buffer with memory of its own: the device's, or else the host's, which is then mapped.
#[derive(Clone, Copy, Default)]
pub struct Buffer {
    pub handle: vk::Buffer,
    memory: vk::DeviceMemory,
    size: u64,
    pub address: u64,
    pub host_address: usize,
}

impl Buffer {
    pub fn new(functions: &ash::Device, adapter: &Adapter, size: u64, on_host: bool) -> VkResult<Self> {
        if size > adapter.max_allocation_bytes {
            return Err(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY);
        }
        let usage = Usage::TRANSFER_SRC | Usage::TRANSFER_DST | Usage::STORAGE_BUFFER | Usage::SHADER_DEVICE_ADDRESS;
        let handle =
            unsafe { functions.create_buffer(&vk::BufferCreateInfo::default().size(size).usage(usage), None) }?;
        let mut buffer = Self { handle, size, ..Self::default() };
        buffer.back(functions, adapter, on_host).map(|()| buffer).inspect_err(|_| buffer.destroy(functions))
    }

    fn back(&mut self, functions: &ash::Device, adapter: &Adapter, on_host: bool) -> VkResult<()> {
        let needs = unsafe { functions.get_buffer_memory_requirements(self.handle) };
        let kind = memory_type(&adapter.memory, &needs, on_host).ok_or(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY)?;
        let mut addressed = vk::MemoryAllocateFlagsInfo::default().flags(vk::MemoryAllocateFlags::DEVICE_ADDRESS);
        let description = vk::MemoryAllocateInfo::default().allocation_size(needs.size).memory_type_index(kind);
        unsafe {
            self.memory = functions.allocate_memory(&description.push_next(&mut addressed), None)?;
            functions.bind_buffer_memory(self.handle, self.memory, 0)?;
            self.address =
                functions.get_buffer_device_address(&vk::BufferDeviceAddressInfo::default().buffer(self.handle));
            if on_host {
                self.host_address =
                    functions.map_memory(self.memory, 0, self.size, vk::MemoryMapFlags::empty())? as usize;
            }
        }
        Ok(())
    }

    fn destroy(&self, functions: &ash::Device) {
        unsafe { functions.destroy_buffer(self.handle, None) };
        unsafe { functions.free_memory(self.memory, None) };
    }

    /// Its first aligned address, and its last.
    fn bounds(&self) -> (u64, u64) {
        (self.address.next_multiple_of(ALIGNMENT), (self.address + self.size) & !(ALIGNMENT - 1))
    }
}

/// Drivers list the types best first, and the host reads a cached one much faster.
fn memory_type(all: &vk::PhysicalDeviceMemoryProperties, needs: &vk::MemoryRequirements, on_host: bool) -> Option<u32> {
    let mapped = Property::HOST_VISIBLE | Property::HOST_COHERENT;
    let plain = mapped | Property::DEVICE_LOCAL | Property::HOST_CACHED;
    let required = if on_host { mapped } else { Property::DEVICE_LOCAL };
    let usable = all.memory_types_as_slice().iter().zip(0..).filter(|(kind, number)| {
        needs.memory_type_bits >> number & 1 != 0
            && kind.property_flags & (required | !plain) == required
            && needs.size <= all.memory_heaps[kind.heap_index as usize].size
    });
    let best = usable.min_by_key(|(kind, _)| on_host && !kind.property_flags.contains(Property::HOST_CACHED));
    best.map(|(_, number)| number)
}

/// Hands out the smallest run of free bytes that is large enough.
#[derive(Default)]
pub struct Heap {
    /// By their addresses.
    buffers: BTreeMap<u64, Buffer>,
    /// The end of each allocation and of each free run, by its start.
    taken: BTreeMap<u64, u64>,
    runs: BTreeMap<u64, u64>,
    /// The size and the start of each free run.
    by_size: BTreeSet<(u64, u64)>,
}

impl Heap {
    pub fn allocate(&mut self, queue: &mut Queue, adapter: &Adapter, bytes: usize) -> Result<u64, DriverError> {
        let size = (bytes as u64).clamp(1, 1 << 62).next_multiple_of(ALIGNMENT);
        // A small allocation never goes into a large one's buffer, which it would keep from being freed.
        let suits = |start: &u64| self.buffer_at(*start).is_some_and(|buffer| buffer.size <= BLOCK_BYTES.max(2 * size));
        let start = match self.by_size.range((size, 0)..).map(|(_, start)| *start).find(suits) {
            Some(start) => start,
            None => self.grow(queue, adapter, size)?.map_err(|_| {
                let message = format!("cannot allocate {bytes} bytes on {}", adapter.name);
                DriverError::with_message(sys::cudaError_enum_CUDA_ERROR_OUT_OF_MEMORY, message)
            })?,
        };
        let end = self.take(start);
        if end > start + size {
            self.give(start + size, end);
        }
        self.taken.insert(start, start + size);
        Ok(start)
    }

    /// Later work runs after all that is enqueued, so the memory can be handed out again at once.
    pub fn free(&mut self, queue: &mut Queue, adapter: &Adapter, mut start: u64) -> Result<(), DriverError> {
        let mut end = self.taken.remove(&start).ok_or_else(|| foreign(start))?;
        let whole @ (first, last) = self.buffer_at(start).ok_or_else(|| foreign(start))?.bounds();
        if let Some((&before, _)) = self.runs.range(first..start).next_back().filter(|(_, to)| **to == start) {
            self.take(before);
            start = before;
        }
        if end != last && self.runs.contains_key(&end) {
            end = self.take(end);
        }
        self.give(start, end);
        let heaps = adapter.memory.memory_heaps_as_slice().iter();
        let own = heaps.filter(|heap| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL)).map(|heap| heap.size);
        if (start, end) == whole && self.unused().map(|buffer| buffer.size).sum::<u64>() > own.max().unwrap_or(0) / 8 {
            self.release_unused(queue)?;
        }
        Ok(())
    }

    /// Gives the buffer that holds some bytes, and their offset in it.
    pub fn locate(&self, address: u64, bytes: usize) -> Result<(vk::Buffer, u64), DriverError> {
        let holds = |buffer: &&Buffer| (address - buffer.address).saturating_add(bytes as u64) <= buffer.size;
        let buffer = self.buffer_at(address).filter(holds).ok_or_else(|| foreign(address))?;
        Ok((buffer.handle, address - buffer.address))
    }

    fn buffer_at(&self, address: u64) -> Option<&Buffer> {
        self.buffers.range(..=address).next_back().map(|(_, buffer)| buffer)
    }

    fn unused(&self) -> impl Iterator<Item = Buffer> {
        self.buffers.values().copied().filter(|buffer| self.runs.get(&buffer.bounds().0) == Some(&buffer.bounds().1))
    }

    fn release_unused(&mut self, queue: &mut Queue) -> Result<(), DriverError> {
        queue.wait()?;
        for buffer in Vec::from_iter(self.unused()) {
            self.take(buffer.bounds().0);
            self.buffers.remove(&buffer.address);
            buffer.destroy(queue.timeline.functions);
        }
        Ok(())
    }

    /// Adds a buffer, and gives its free run. Short of memory, it frees what it can and asks for the least.
    fn grow(&mut self, queue: &mut Queue, adapter: &Adapter, size: u64) -> Result<VkResult<u64>, DriverError> {
        let (functions, least) = (queue.timeline.functions, size + ALIGNMENT);
        let mut made = Buffer::new(functions, adapter, if size > BLOCK_BYTES / 2 { least } else { BLOCK_BYTES }, false);
        if made.is_err() {
            self.release_unused(queue)?;
            made = Buffer::new(functions, adapter, least, false);
        }
        Ok(made.map(|buffer| {
            let (first, last) = buffer.bounds();
            self.buffers.insert(buffer.address, buffer);
            self.give(first, last);
            first
        }))
    }

    fn give(&mut self, start: u64, end: u64) {
        self.runs.insert(start, end);
        self.by_size.insert((end - start, start));
    }

    /// Removes a free run, and gives its end.
    fn take(&mut self, start: u64) -> u64 {
        let end = self.runs.remove(&start).expect("it is free");
        self.by_size.remove(&(end - start, start));
        end
    }
}

fn foreign(address: u64) -> DriverError {
    refused(format!("the memory at {address:#x} was not allocated on this Vulkan device"))
}
