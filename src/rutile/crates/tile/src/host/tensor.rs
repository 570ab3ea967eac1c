//! Arrays in a device's memory, and the ways to cut them up for a launch.

use super::error::Error;
use super::layout::Layout;
use super::storage::Storage;
use cuda_async::device_buffer::DevicePointer;
use cuda_async::device_operation::{DeviceOp, Output, operation};
use cuda_core::{CudaContext, CudaStream, DType, DTypeId};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Arc;

pub use super::arguments::{KernelInput, KernelOutput};
pub use super::device_vec::{DeviceVec, DeviceVecIntoIter};
pub use super::interop::BufferShape;
pub use super::partition::{IntoPartition, IntoPartition as PartitionMut, MappedLaunchPartition, MappedPartition};
pub use super::partition::{OWNED, Partition, PartitionOp, TryPartition, Unpartition};

/// A strided array on a device. Dropping it frees the memory once all work on it has ended.
pub struct Tensor<T> {
    pub(crate) storage: Storage,
    element: PhantomData<T>,
}

/// A tensor in another shape, or a part of one, for reading.
pub struct TensorView<'a, T> {
    pub(crate) storage: Storage,
    element: PhantomData<&'a T>,
}

macro_rules! readable {
    ($($Kind:ty),*) => {$(
        impl<T: DType> $Kind {
            pub fn shape(&self) -> &[i32] {
                &self.storage.layout.shape
            }

            /// In elements.
            pub fn strides(&self) -> &[i32] {
                &self.storage.layout.strides
            }

            /// The number of elements.
            pub fn size(&self) -> usize {
                self.storage.layout.size()
            }

            pub fn num_bytes(&self) -> usize {
                self.size() * size_of::<T>()
            }

            pub fn dtype(&self) -> DTypeId {
                T::DTYPE
            }

            /// Panics if the tensor is from `api::meta`, and so has no memory.
            pub fn context(&self) -> &Arc<CudaContext> {
                self.storage.memory().expect("the tensor is on a device").context()
            }

            /// For a tensor from `api::meta`, the default device.
            pub fn device_id(&self) -> usize {
                self.storage.device_id().unwrap_or_else(cuda_async::device_context::get_default_device)
            }

            pub fn is_contiguous(&self) -> bool {
                self.storage.layout.is_contiguous()
            }

            /// The caller must order the work that uses this address. Freeing the tensor will wait for the whole device.
            pub fn device_pointer(&self) -> DevicePointer<T> {
                self.storage.allocation().into_iter().for_each(|allocation| allocation.expose());
                unsafe { DevicePointer::from_cu_deviceptr(self.storage.address) }
            }

            /// The same elements in another shape. They must be contiguous.
            pub fn view(&self, shape: &[usize]) -> Result<TensorView<'_, T>, Error> {
                Ok(TensorView { storage: self.storage.uncounted().reshaped(shape)?, element: PhantomData })
            }

            /// A range along each of the first axes.
            pub fn slice(&self, ranges: &[Range<usize>]) -> Result<TensorView<'_, T>, Error> {
                Ok(TensorView { storage: self.storage.uncounted().sliced(ranges)?, element: PhantomData })
            }

            /// The view whose axis `k` is this one's axis `order[k]`.
            pub fn permute(&self, order: &[usize]) -> Result<TensorView<'_, T>, Error> {
                let mut storage = self.storage.uncounted();
                storage.layout = storage.layout.permuted(order)?;
                Ok(TensorView { storage, element: PhantomData })
            }

            /// A copy, of the elements as they are when the operation runs. They must be contiguous.
            pub fn dup(&self) -> impl DeviceOp<Output = Tensor<T>> + use<T> {
                super::api::duplicate(&self.storage)
            }
        }

        impl<T: DType> std::fmt::Debug for $Kind {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, "Tensor<{}>({:?})", T::DTYPE.as_str(), self.storage)
            }
        }
    )*};
}
readable!(Tensor<T>, TensorView<'_, T>);
cuda_async::ready!([T: DType] Tensor<T>, ['a, T: DType] &'a Tensor<T>, ['a, 'b, T: DType] &'a TensorView<'b, T>);

impl<T: DType> Tensor<T> {
    pub(crate) fn of(storage: Storage) -> Self {
        debug_assert_eq!(storage.element_bytes, size_of::<T>());
        Self { storage, element: PhantomData }
    }

    /// A tensor of one axis. No element may be read before it is written, and the memory is freed only by the tensor
    /// that `assume_init` gives.
    pub fn uninitialized(length: usize) -> impl DeviceOp<Output = MaybeUninit<Self>> {
        operation(None, move |context| {
            let storage = unsafe { Storage::allocate(context, Layout::row_major(&[length])?, size_of::<T>()) }?;
            Ok(MaybeUninit::new(Self::of(storage)))
        })
    }

    /// The same bytes as elements of another type, which cannot be `bool`.
    pub fn reinterpret<U: DType>(self: &Arc<Self>, shape: &[usize]) -> Result<Arc<Tensor<U>>, Error> {
        let mut storage = self.storage.clone();
        if is_bool::<T>() != is_bool::<U>() || !storage.address.is_multiple_of(align_of::<U>() as u64) {
            let (from, to, at) = (T::DTYPE.as_str(), U::DTYPE.as_str(), storage.address);
            return Err(Error::Tensor(format!("the `{from}`s at {at:#x} cannot be read as `{to}`s")));
        }
        storage.layout = storage.layout.reshaped(shape, size_of::<T>(), size_of::<U>())?;
        storage.element_bytes = size_of::<U>();
        Ok(Arc::new(Tensor::of(storage)))
    }

    /// A second tensor of the same memory.
    ///
    /// # Safety
    /// No two threads may start work on the two at once, if either is written.
    pub unsafe fn into_shared_alias(&self) -> Arc<Self> {
        Arc::new(Self::of(self.storage.uncounted()))
    }
}

fn is_bool<T: DType>() -> bool {
    T::DTYPE == bool::DTYPE
}

/// The same elements in another shape, with no copy. They must be contiguous.
pub trait Reshape: Sized {
    type Reshaped: Send;

    fn reshape(self, shape: &[usize]) -> Result<Self::Reshaped, Error>;
}

impl<T: DType> Reshape for Tensor<T> {
    type Reshaped = Self;

    fn reshape(self, shape: &[usize]) -> Result<Self, Error> {
        self.storage.reshaped(shape).map(Self::of)
    }
}

impl<T: DType> Reshape for &Arc<Tensor<T>> {
    type Reshaped = Arc<Tensor<T>>;

    fn reshape(self, shape: &[usize]) -> Result<Arc<Tensor<T>>, Error> {
        Ok(Arc::new(Tensor::of(self.storage.clone().reshaped(shape)?)))
    }
}

impl<T: DType> Reshape for Arc<Tensor<T>> {
    type Reshaped = Self;

    fn reshape(self, shape: &[usize]) -> Result<Self, Error> {
        Reshape::reshape(&self, shape)
    }
}

/// `reshape` for an operation that gives a tensor.
pub trait DeviceOpReshape: DeviceOp<Output: Reshape> {
    fn reshape(self, shape: &[usize]) -> impl DeviceOp<Output = <Output<Self> as Reshape>::Reshaped> + use<Self> {
        let shape = shape.to_vec();
        self.try_map(move |tensor| Ok(Reshape::reshape(tensor, &shape)?))
    }
}

impl<O: DeviceOp<Output: Reshape>> DeviceOpReshape for O {}

pub trait ToHostVec: Sized + Send {
    type Element: DType;

    #[doc(hidden)]
    fn storage(&self) -> &Storage;

    /// The elements in row-major order. When it runs, it waits for its stream.
    fn to_host_vec(self) -> impl DeviceOp<Output = Vec<Self::Element>> {
        operation(self.storage().device_id(), move |context| Ok(read(self.storage(), context.get_cuda_stream())?))
    }
}

macro_rules! to_host {
    ($($Kind:ty),*) => {$(
        impl<T: DType> ToHostVec for $Kind {
            type Element = T;

            fn storage(&self) -> &Storage {
                &self.storage
            }
        }
    )*};
}
to_host!(Tensor<T>, &Tensor<T>, Arc<Tensor<T>>, &Arc<Tensor<T>>, TensorView<'_, T>, &TensorView<'_, T>);

/// `to_host_vec` for an operation that gives a tensor.
pub trait ToHostVecOp: DeviceOp<Output: ToHostVec> {
    fn to_host_vec(self) -> impl DeviceOp<Output = Vec<<Output<Self> as ToHostVec>::Element>> {
        self.then(ToHostVec::to_host_vec)
    }
}

impl<O: DeviceOp<Output: ToHostVec>> ToHostVecOp for O {}

pub(crate) fn read<T: DType>(storage: &Storage, stream: &CudaStream) -> Result<Vec<T>, Error> {
    assert_eq!(storage.element_bytes, size_of::<T>());
    let (source, mut span) = (storage.bytes()?, vec![T::zero(); storage.layout.span()]);
    // SAFETY: any bytes make a `T`, once those of a `bool` are 0 or 1.
    let bytes = unsafe { std::slice::from_raw_parts_mut(span.as_mut_ptr().cast::<u8>(), source.len()) };
    source.copy_to_host(stream, bytes)?;
    if is_bool::<T>() {
        bytes.iter_mut().for_each(|byte| *byte = (*byte).min(1));
    }
    Ok(if storage.layout.is_contiguous() { span } else { storage.layout.offsets().map(|at| span[at]).collect() })
}
