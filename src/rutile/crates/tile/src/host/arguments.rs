//! What a launcher takes for each kind of parameter.

use super::partition::{IntoPartition, MappedPartition, Partition};
use super::storage::Storage;
use super::tensor::{Tensor, TensorView};
use cuda_async::device_buffer::DevicePointer;
use cuda_async::device_operation::{DeviceOp, ExecutionContext};
use cuda_async::error::DeviceError;
use cuda_core::DType;
use std::borrow::Borrow;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::Arc;

/// The role of a `&Tensor<E, _>`.
pub struct Input<E>(PhantomData<E>);
/// The role of a `&mut Tensor<E, _>`.
pub struct Slab<E>(PhantomData<E>);
/// The role of a `MappedPartitionMut<E, _, _>`.
pub struct Mapped<E>(PhantomData<E>);
/// The role of a `&ScatterTensor<E, _>` or an `&AtomicTensor<E, _>`.
pub struct Written<E>(PhantomData<E>);
/// The role of an `Option` of a tensor whose role is `R`.
pub struct Optional<R>(PhantomData<R>);
/// The role of a `*mut E`.
pub struct Pointer<E>(PhantomData<E>);
/// The role of any other `T`.
pub struct Plain<T>(PhantomData<T>);

/// An argument without its type.
pub enum Bound<'a> {
    /// `slab` and `map` are empty where the tensor has none.
    Tensor {
        storage: &'a Storage,
        slab: &'a [usize],
        map: &'a [usize],
        blocks: Option<u32>,
        /// Whether the launch owns the tensor, or has it by `&mut`, so that the kernel may write it.
        is_exclusive: bool,
        /// Whether the grid may leave out some of its slabs.
        is_prefix: bool,
    },
    /// An optional tensor that is left out.
    Absent,
    Address(u64),
    /// Its bytes, which may include padding.
    Value(&'a [MaybeUninit<u8>]),
}

/// A value that can fill a parameter of some role.
pub trait Bind<Role>: Send {
    fn bound(&self) -> Bound<'_>;
}

/// Whatever a launcher takes for a `&Tensor<T, _>`, as a bound for a function that passes it on.
pub trait KernelInput<T>: Bind<Input<T>> {}
impl<T, V: Bind<Input<T>>> KernelInput<T> for V {}

/// The same for a `&mut Tensor<T, _>`.
pub trait KernelOutput<T>: Bind<Slab<T>> {}
impl<T, V: Bind<Slab<T>>> KernelOutput<T> for V {}

macro_rules! whole_tensors {
    ($Role:ident, $is_exclusive:literal: $($Given:ty),*) => {$(
        impl<T: DType> Bind<$Role<T>> for $Given {
            fn bound(&self) -> Bound<'_> {
                Bound::Tensor { storage: &self.storage, slab: &[], map: &[], blocks: None, is_exclusive: $is_exclusive, is_prefix: false }
            }
        }
    )*};
}
whole_tensors!(Input, false: Tensor<T>, &Tensor<T>, &mut Tensor<T>, Arc<Tensor<T>>, &Arc<Tensor<T>>);
whole_tensors!(Input, false: TensorView<'_, T>, &TensorView<'_, T>);
// The kernel shares such a tensor among its blocks, but nothing on the host may see it change.
whole_tensors!(Written, true: Tensor<T>, &mut Tensor<T>);

impl<R, V: Bind<R>> Bind<Optional<R>> for Option<V> {
    fn bound(&self) -> Bound<'_> {
        self.as_ref().map_or(Bound::Absent, V::bound)
    }
}

impl<T: DType, X: IntoPartition<Element = T> + Borrow<Tensor<T>> + Send> Bind<Slab<T>> for Partition<X> {
    fn bound(&self) -> Bound<'_> {
        Bound::Tensor {
            storage: &self.tensor.borrow().storage,
            slab: &self.partition_shape,
            map: &[],
            blocks: None,
            is_exclusive: true,
            is_prefix: self.is_prefix,
        }
    }
}

impl<T: DType, X: IntoPartition<Element = T> + Borrow<Tensor<T>> + Send> Bind<Mapped<T>> for MappedPartition<X> {
    fn bound(&self) -> Bound<'_> {
        let Partition { tensor, partition_shape: shape, .. } = &self.partition;
        Bound::Tensor {
            storage: &tensor.borrow().storage,
            slab: shape,
            map: &self.map,
            blocks: Some(self.blocks),
            is_exclusive: true,
            is_prefix: false,
        }
    }
}

impl<T> Bind<Pointer<T>> for DevicePointer<T> {
    fn bound(&self) -> Bound<'_> {
        Bound::Address(self.cu_deviceptr())
    }
}

impl<T: Copy + Send> Bind<Plain<T>> for T {
    fn bound(&self) -> Bound<'_> {
        // SAFETY: any byte is a `MaybeUninit<u8>`.
        Bound::Value(unsafe { std::slice::from_raw_parts(std::ptr::from_ref(self).cast(), size_of::<T>()) })
    }
}

/// A value for a parameter, or an operation that gives one. rustc infers `How`, which keeps the two cases apart.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be this argument of the kernel, whose role is `{Role}`",
    note = "a `&mut Tensor` takes `tensor.partition([..])`, and a `MappedPartitionMut` that with `.map([..], blocks)`",
    note = "a `&Tensor` takes a tensor, an `Arc`, a reference or a view; a `*mut` takes `tensor.device_pointer()`",
    note = "a `&ScatterTensor` or an `&AtomicTensor` is written, so it takes a tensor or a `&mut` to one",
    note = "an `Option` takes `Some(..)`, or a `None` with a type, such as `None::<&Tensor<f32>>`",
    note = "the types of elements must match, and an operation can stand in for any argument"
)]
pub trait Argument<Role, How> {
    type Op: DeviceOp<Output: Bind<Role>>;

    fn into_op(self) -> Self::Op;
}

pub struct Ready;
pub struct Lazy;

impl<Role, V: Bind<Role>> Argument<Role, Ready> for V {
    type Op = Given<V>;

    fn into_op(self) -> Given<V> {
        let device_id = if let Bound::Tensor { storage, .. } = self.bound() { storage.device_id() } else { None };
        Given { value: self, device_id }
    }
}

/// A ready argument. A tensor ties its launch to its device.
pub struct Given<V> {
    value: V,
    device_id: Option<usize>,
}

impl<V: Send> DeviceOp for Given<V> {
    type Output = V;

    unsafe fn execute(self, _: &ExecutionContext) -> Result<V, DeviceError> {
        Ok(self.value)
    }

    fn device_id(&self) -> Option<usize> {
        self.device_id
    }
}
cuda_async::awaitable!([V: Send] Given<V>);

impl<Role, O: DeviceOp<Output: Bind<Role>>> Argument<Role, Lazy> for O {
    type Op = O;

    fn into_op(self) -> O {
        self
    }
}
