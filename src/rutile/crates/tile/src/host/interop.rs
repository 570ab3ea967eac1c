//! Tensors of memory from elsewhere, and tensors as the buffers of SIMT kernels and of cudarc. Nothing here copies.

use super::error::Error;
use super::layout::Layout;
use super::storage::Storage;
use super::tensor::{Tensor, TensorView};
use cuda_core::__private::Region;
use cuda_core::cudarc::driver::CudaSlice;
use cuda_core::sys::CUdeviceptr;
use cuda_core::{CudaStream, DType, DeviceAllocation, DeviceBuffer, DeviceCopy, DeviceView};
use cuda_core::{KernelSliceArg, KernelSliceArgMut, Place, RawDeviceBuffer};
use std::sync::Arc;

impl<T: DType> Tensor<T> {
    /// Keeps `owner` until all our work on its memory has ended. Panics if the elements do not fit in it.
    ///
    /// # Safety
    /// No work of its owner's may conflict with work on the tensor.
    #[track_caller]
    pub unsafe fn from_foreign(owner: Arc<dyn DeviceAllocation>, shape: Vec<i32>, strides: Vec<i32>) -> Self {
        let bytes = owner.len_bytes();
        unsafe { Self::over(RawDeviceBuffer::foreign(owner, bytes), shape, strides) }
    }

    /// Takes over `bytes` bytes from `malloc_async`. Panics if the elements do not fit in them.
    ///
    /// # Safety
    /// Nothing else may use or free the memory. Earlier work on it must have ended, or be on the stream `place`.
    #[track_caller]
    pub unsafe fn from_raw_parts(
        address: CUdeviceptr,
        bytes: usize,
        place: impl Place,
        shape: Vec<i32>,
        strides: Vec<i32>,
    ) -> Self {
        unsafe { Self::over(RawDeviceBuffer::from_raw_parts_async(address, bytes, place.stream()), shape, strides) }
    }

    /// Borrows memory. Dropping the tensor waits for our work on it, unless a graph still holds it.
    ///
    /// # Safety
    /// The memory must be valid until then, and no other work may conflict with work on the tensor.
    #[track_caller]
    pub unsafe fn borrow_raw_parts(
        address: CUdeviceptr,
        place: impl Place,
        shape: Vec<i32>,
        strides: Vec<i32>,
    ) -> Self {
        let context = place.stream().context().clone();
        unsafe {
            Self::over(RawDeviceBuffer::borrowed_from_raw_parts(address, isize::MAX as usize, context), shape, strides)
        }
    }

    #[track_caller]
    unsafe fn over(memory: RawDeviceBuffer, shape: Vec<i32>, strides: Vec<i32>) -> Self {
        let (address, bytes) = (memory.address(), memory.len_bytes());
        let layout = Layout::new(shape, strides).expect("a tensor can be made of the memory");
        let needed = layout.span().saturating_mul(size_of::<T>());
        assert!(needed <= bytes, "a tensor with {layout:?} needs {needed} bytes, and the memory has {bytes}");
        assert!(
            address.is_multiple_of(align_of::<T>() as u64),
            "{address:#x} is not aligned for `{}`",
            T::DTYPE.as_str()
        );
        Self::of(unsafe { Storage::new(Some(memory.allocation().clone()), address, layout, size_of::<T>()) })
    }
}

/// The shape for [`Tensor::from_buffer`]. If it does not fit, a slice or an array gives an error, and a `Vec<i32>` panics.
pub trait BufferShape {
    type Made<X>;

    #[doc(hidden)]
    fn make<X>(self, make: impl FnOnce(&[usize]) -> Result<X, Error>) -> Self::Made<X>;
}

impl<S: AsRef<[usize]> + ?Sized> BufferShape for &S {
    type Made<X> = Result<X, Error>;

    fn make<X>(self, make: impl FnOnce(&[usize]) -> Result<X, Error>) -> Result<X, Error> {
        make(self.as_ref())
    }
}

impl BufferShape for Vec<i32> {
    type Made<X> = X;

    fn make<X>(self, make: impl FnOnce(&[usize]) -> Result<X, Error>) -> X {
        let extents = self.into_iter().map(|extent| usize::try_from(extent).expect("no extent is negative"));
        make(&Vec::from_iter(extents)).expect("the shape fits the buffer")
    }
}

macro_rules! buffers {
    ($($Kind:ty),*) => {$(
        impl<T: DType + DeviceCopy> $Kind {
            /// Fails unless the elements are contiguous.
            pub fn as_buffer(&self) -> Result<DeviceView<'_, T>, Error> {
                self.storage.contiguous_bytes("`as_buffer`")?;
                let memory = self.storage.memory()?;
                let offset = if self.size() == 0 { 0 } else { (self.storage.address - memory.address()) as usize };
                Ok(unsafe { DeviceView::borrow_storage(memory, offset, self.size()) }?)
            }
        }
    )*};
}
buffers!(Tensor<T>, TensorView<'_, T>);

impl<T: DType + DeviceCopy> Tensor<T> {
    /// The shape must have as many elements as the buffer.
    pub fn from_buffer<S: BufferShape>(buffer: DeviceBuffer<T>, shape: S) -> S::Made<Self> {
        shape.make(|shape| {
            let (layout, length) = (Layout::row_major(shape)?, buffer.len());
            if layout.size() != length {
                return Err(Error::Tensor(format!("a buffer of {length} elements cannot take the shape {shape:?}")));
            }
            let (allocation, address) = (buffer.allocation().clone(), buffer.region().address());
            Ok(Self::of(unsafe { Storage::new(Some(allocation), address, layout, size_of::<T>()) }))
        })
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
