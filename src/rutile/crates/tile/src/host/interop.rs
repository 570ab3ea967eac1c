//! Tensors of memory from elsewhere, and tensors as the buffers of SIMT kernels and of cudarc. Nothing here copies.

use super::error::Error;
use super::layout::Layout;
use super::storage::Storage;
use super::tensor::{Tensor, TensorView};
use cuda_async::device_buffer::DeviceAllocation;
use cuda_async::device_context::with_cuda_context;
use cuda_core::__private::{Allocation, Region};
use cuda_core::cudarc::driver::CudaSlice;
use cuda_core::sys::CUdeviceptr;
use cuda_core::{CudaContext, CudaStream, DType, DeviceBuffer, DeviceCopy, KernelSliceArg, KernelSliceArgMut};
use std::sync::Arc;

impl<T: DType> Tensor<T> {
    /// Keeps `owner` until all our work on its memory has ended. Panics if the elements do not fit in it.
    ///
    /// # Safety
    /// No work of its owner's may conflict with work on the tensor.
    #[track_caller]
    pub unsafe fn from_foreign(owner: Arc<dyn DeviceAllocation>, shape: Vec<i32>, strides: Vec<i32>) -> Self {
        let (address, bytes, device_id) = (owner.device_ptr(), owner.len_bytes(), owner.device_id());
        let adopt = |context: &_| unsafe { Allocation::foreign(context, address, Box::new(owner)) };
        unsafe { Self::over(address, bytes, device_id, shape, strides, adopt) }
    }

    /// Takes over `bytes` bytes from `malloc_async`. Panics if the elements do not fit in them.
    ///
    /// # Safety
    /// Nothing else may use or free the memory, and earlier work on it must have ended.
    #[track_caller]
    pub unsafe fn from_raw_parts(
        address: CUdeviceptr,
        bytes: usize,
        device_id: usize,
        shape: Vec<i32>,
        strides: Vec<i32>,
    ) -> Self {
        let adopt = |context: &Arc<CudaContext>| unsafe { Allocation::adopt(&context.default_stream(), address) };
        unsafe { Self::over(address, bytes, device_id, shape, strides, adopt) }
    }

    /// Borrows memory. Dropping the tensor waits for our work on it, unless a graph still holds it.
    ///
    /// # Safety
    /// The memory must be valid until then, and no other work may conflict with work on the tensor.
    #[track_caller]
    pub unsafe fn borrow_raw_parts(address: CUdeviceptr, device_id: usize, shape: Vec<i32>, strides: Vec<i32>) -> Self {
        let adopt = |context: &_| unsafe { Allocation::foreign(context, address, Box::new(())) };
        unsafe { Self::over(address, isize::MAX as usize, device_id, shape, strides, adopt) }
    }

    #[track_caller]
    unsafe fn over(
        address: CUdeviceptr,
        bytes: usize,
        device_id: usize,
        shape: Vec<i32>,
        strides: Vec<i32>,
        adopt: impl FnOnce(&Arc<CudaContext>) -> Arc<Allocation>,
    ) -> Self {
        let layout = Layout::new(shape, strides).expect("a tensor can be made of the memory");
        let needed = layout.span().saturating_mul(size_of::<T>());
        assert!(needed <= bytes, "a tensor with {layout:?} needs {needed} bytes, and the memory has {bytes}");
        assert!(
            address.is_multiple_of(align_of::<T>() as u64),
            "{address:#x} is not aligned for `{}`",
            T::DTYPE.as_str()
        );
        let allocation = with_cuda_context(device_id, adopt).expect("the device opens");
        Self::of(unsafe { Storage::new(Some(allocation), address, layout, size_of::<T>()) })
    }
}

impl<T: DType + DeviceCopy> Tensor<T> {
    /// Fails unless the shape has as many elements as the buffer.
    pub fn from_buffer(buffer: DeviceBuffer<T>, shape: &[usize]) -> Result<Self, Error> {
        let layout = Layout::row_major(shape)?;
        if layout.size() != buffer.len() {
            return Err(Error::Tensor(format!(
                "a buffer of {} elements cannot take the shape {shape:?}",
                buffer.len()
            )));
        }
        let (allocation, address) = (buffer.allocation().clone(), buffer.region().address());
        Ok(Self::of(unsafe { Storage::new(Some(allocation), address, layout, size_of::<T>()) }))
    }

    /// Fails unless the tensor is contiguous.
    pub fn into_buffer(self) -> Result<DeviceBuffer<T>, Error> {
        self.storage.require_unshared()?;
        let allocation = self.storage.contiguous_bytes("`into_buffer`")?.allocation().clone();
        Ok(unsafe { DeviceBuffer::from_allocation(self.storage.address, self.size(), allocation) })
    }

    pub fn from_cudarc(buffer: CudaSlice<T>, shape: &[usize]) -> Result<Self, Error> {
        Self::from_buffer(DeviceBuffer::from_cudarc(buffer)?, shape)
    }

    /// Hands the memory to cudarc, as a buffer of `stream`.
    pub fn into_cudarc(self, stream: &CudaStream) -> Result<CudaSlice<T>, Error> {
        self.into_buffer()?.into_cudarc(stream).map_err(|(_, error)| error.into())
    }
}

/// A launcher cannot be told of an error here.
fn as_slice<T>(storage: &Storage) -> Region<'_> {
    storage.contiguous_bytes("a kernel's slice").expect("the tensor is a slice");
    let allocation = storage.allocation().expect("the tensor has memory");
    unsafe { Region::device::<T>(allocation, storage.address, storage.layout.size()) }
}

/// Panics unless the tensor is contiguous.
unsafe impl<T: DType> KernelSliceArg<T> for Tensor<T> {
    fn region(&self) -> Region<'_> {
        as_slice::<T>(&self.storage)
    }
}

/// Panics unless the view is contiguous.
unsafe impl<T: DType> KernelSliceArg<T> for TensorView<'_, T> {
    fn region(&self) -> Region<'_> {
        as_slice::<T>(&self.storage)
    }
}

unsafe impl<T: DType> KernelSliceArgMut<T> for Tensor<T> {
    fn region_mut(&mut self) -> Region<'_> {
        self.storage.require_unshared().expect("the tensor can be written");
        as_slice::<T>(&self.storage)
    }
}
