//! A tensor without its type of element.

use super::error::Error;
use super::layout::Layout;
use cuda_async::device_operation::ExecutionContext;
use cuda_core::__private::Allocation;
use cuda_core::{DeviceBuffer, RawDeviceBuffer};
use std::ops::Range;
use std::sync::Arc;

#[derive(Clone)]
pub struct Storage {
    /// None for a tensor that is only a shape.
    memory: Option<RawDeviceBuffer>,
    pub(crate) address: u64,
    pub(crate) layout: Layout,
    pub(crate) element_bytes: usize,
    /// Counts the tensors that safe code has made of this memory. Only a lone one may be written.
    sharers: Arc<()>,
}

impl Storage {
    /// # Safety
    /// The elements must lie within the allocation.
    pub(crate) unsafe fn new(
        allocation: Option<Arc<Allocation>>,
        address: u64,
        layout: Layout,
        element_bytes: usize,
    ) -> Self {
        let bytes = layout.span() * element_bytes;
        let memory = allocation.map(|allocation| unsafe { RawDeviceBuffer::within(allocation, address, bytes) });
        Self { memory, address, layout, element_bytes, sharers: Arc::default() }
    }

    /// # Safety
    /// Work that writes all of it must be the next on the context's stream.
    pub(crate) unsafe fn allocate(
        context: &ExecutionContext,
        layout: Layout,
        element_bytes: usize,
    ) -> Result<Self, Error> {
        let (stream, bytes) = (context.get_cuda_stream(), layout.size().saturating_mul(element_bytes));
        // A graph's writes may never come.
        let buffer = match context.get_pool() {
            _ if stream.is_recording() => DeviceBuffer::<u8>::zeroed(&*stream.context().new_stream()?, bytes)?,
            Some(pool) => unsafe { DeviceBuffer::uninitialized_in(pool, stream, bytes) }?,
            None => unsafe { DeviceBuffer::uninitialized(stream, bytes) }?,
        };
        let allocation = buffer.allocation().clone();
        Ok(unsafe { Self::new(Some(allocation.clone()), allocation.address(), layout, element_bytes) })
    }

    pub(crate) fn allocation(&self) -> Result<&Arc<Allocation>, Error> {
        self.memory().map(RawDeviceBuffer::allocation)
    }

    /// That of the tensor which this is, or is a part of.
    pub(crate) fn memory(&self) -> Result<&RawDeviceBuffer, Error> {
        self.memory.as_ref().ok_or_else(|| Error::Tensor("a tensor from `api::meta` has no memory".into()))
    }

    pub(crate) fn device_id(&self) -> Option<usize> {
        self.memory.as_ref().map(RawDeviceBuffer::device_id)
    }

    pub(crate) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.sharers) > 1
    }

    pub(crate) fn require_unshared(&self) -> Result<(), Error> {
        match self.is_shared() {
            true => Err(Error::Tensor("a tensor cannot be written while a reshaped `Arc` shares its memory".into())),
            false => Ok(()),
        }
    }

    /// The same memory, where something else keeps writers away: a borrow, or the caller's promise.
    pub(crate) fn uncounted(&self) -> Self {
        Self { sharers: Arc::default(), ..self.clone() }
    }

    /// From the first element to the end of the last.
    pub(crate) fn addresses(&self) -> Range<u64> {
        self.address..self.address + (self.layout.span() * self.element_bytes) as u64
    }

    /// The bytes at [`Self::addresses`]. The result is an alias, which must not reach the user.
    pub(crate) fn bytes(&self) -> Result<DeviceBuffer<u8>, Error> {
        let length = self.layout.span() * self.element_bytes;
        Ok(unsafe { DeviceBuffer::from_allocation(self.address, length, self.allocation()?.clone()) })
    }

    /// `what` needs the elements in one run.
    pub(crate) fn contiguous_bytes(&self, what: &str) -> Result<DeviceBuffer<u8>, Error> {
        let Layout { shape, strides } = &self.layout;
        match self.layout.is_contiguous() {
            true => self.bytes(),
            false => Err(Error::Tensor(format!(
                "{what} needs a contiguous tensor, and this one has the shape {shape:?} and the strides {strides:?}"
            ))),
        }
    }

    pub(crate) fn reshaped(mut self, shape: &[usize]) -> Result<Self, Error> {
        self.layout = self.layout.reshaped(shape, self.element_bytes, self.element_bytes)?;
        Ok(self)
    }

    pub(crate) fn sliced(mut self, ranges: &[Range<usize>]) -> Result<Self, Error> {
        let offset;
        (self.layout, offset) = self.layout.sliced(ranges)?;
        self.address += (offset * self.element_bytes) as u64;
        Ok(self)
    }
}

impl std::fmt::Debug for Storage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "shape {:?}, strides {:?}", self.layout.shape, self.layout.strides)?;
        self.memory.iter().try_for_each(|memory| write!(f, ", on {:?}", memory.context()))
    }
}
