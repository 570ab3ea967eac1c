//! Operations that make and copy tensors. All are lazy, and all can be part of a graph.

use super::error::Error;
use super::layout::Layout;
use super::storage::Storage;
use super::tensor::{Tensor, ToHostVec};
use cuda_async::device_operation::{DeviceOp, ExecutionContext, GraphNode, operation};
use cuda_core::__private::{copy_unborrowed, fill as fill_bytes};
use cuda_core::{DType, DeviceBuffer};
use std::sync::Arc;

pub use super::convert::convert;
pub use super::random::{rand, randn, randn_f16};
pub use super::tensor::{DeviceOpReshape, DeviceOpReshape as DeviceOpReshapeShared};

pub fn zeros<T: DType>(shape: &[usize]) -> impl DeviceOp<Output = Tensor<T>> + use<T> {
    full(T::zero(), shape)
}

pub fn ones<T: DType>(shape: &[usize]) -> impl DeviceOp<Output = Tensor<T>> + use<T> {
    full(T::one(), shape)
}

pub fn full<T: DType>(value: T, shape: &[usize]) -> impl DeviceOp<Output = Tensor<T>> + use<T> {
    let layout = Layout::row_major(shape);
    operation(None, move |context| {
        let storage = unsafe { Storage::allocate(context, layout?, size_of::<T>()) }?;
        fill_bytes(context.get_cuda_stream(), &mut storage.bytes()?, bytes_of(&[value]))?;
        Ok(Tensor::of(storage))
    })
}

/// Sets every element of a contiguous tensor.
pub fn fill<T: DType>(tensor: Tensor<T>, value: T) -> impl DeviceOp<Output = Tensor<T>> {
    operation(tensor.storage.device_id(), move |context| {
        tensor.storage.require_unshared()?;
        fill_bytes(context.get_cuda_stream(), &mut tensor.storage.contiguous_bytes("`fill`")?, bytes_of(&[value]))?;
        Ok(tensor)
    })
}

/// 0 to `length - 1`.
pub fn arange<T: DType>(length: usize) -> impl DeviceOp<Output = Tensor<T>> {
    computed(&[length], |size| (0..size).map(|at| T::from_number(at as f64)).collect())
}

/// `length` evenly spaced values, from `start` to `stop`.
pub fn linspace(start: f32, stop: f32, length: usize) -> impl DeviceOp<Output = Tensor<f32>> {
    let step = (f64::from(stop) - f64::from(start)) / (length.max(2) - 1) as f64;
    computed(&[length], move |size| (0..size).map(|at| (f64::from(start) + at as f64 * step) as f32).collect())
}

pub fn eye(size: usize) -> impl DeviceOp<Output = Tensor<f32>> {
    eye_rect(size, size)
}

/// Ones on the diagonal, and zeros elsewhere.
pub fn eye_rect(rows: usize, columns: usize) -> impl DeviceOp<Output = Tensor<f32>> {
    computed(&[rows, columns], move |size| {
        let mut values = vec![0.0; size];
        (0..rows.min(columns)).for_each(|at| values[at * columns + at] = 1.0);
        values
    })
}

/// A tensor of one axis.
pub fn copy_host_vec_to_device<T: DType>(values: &Arc<Vec<T>>) -> impl DeviceOp<Output = Tensor<T>> + use<T> {
    let values = values.clone();
    operation(None, move |context| Ok(upload(context, Layout::row_major(&[values.len()])?, &values)?))
}

/// [`ToHostVec::to_host_vec`], which shares the tensor and does not borrow it.
pub fn copy_device_to_host_vec<T: DType>(tensor: &Arc<Tensor<T>>) -> impl DeviceOp<Output = Vec<T>> + use<T> {
    tensor.clone().to_host_vec()
}

/// A shape with no memory, for [`compile`](crate::tile_kernel::TileKernel::compile).
pub fn meta<T: DType>(shape: &[usize]) -> impl DeviceOp<Output = Tensor<T>> + use<T> {
    let layout = Layout::row_major(shape);
    operation(None, move |_| Ok(Tensor::of(unsafe { Storage::new(None, 0, layout?, size_of::<T>()) })))
}

/// [`Tensor::dup`].
pub fn dup<T: DType>(tensor: &Tensor<T>) -> impl DeviceOp<Output = Tensor<T>> + use<T> {
    tensor.dup()
}

/// Copies between contiguous tensors of one size. The operation keeps both alive, and borrows neither.
#[allow(clippy::implied_bounds_in_impls)] // Through `GraphNode` alone, `Output` would be ambiguous.
pub fn memcpy<T: DType>(to: &mut Tensor<T>, from: &Tensor<T>) -> impl GraphNode + DeviceOp<Output = ()> + use<T> {
    let ends = || {
        to.storage.require_unshared()?;
        let (written, read) = (to.storage.addresses(), from.storage.addresses());
        if to.size() != from.size() || (written.start < read.end && read.start < written.end) {
            return Err(Error::Tensor(format!(
                "`memcpy` needs two separate tensors of one size, not {to:?} and {from:?}"
            )));
        }
        Ok((to.storage.contiguous_bytes("`memcpy`")?, from.storage.contiguous_bytes("`memcpy`")?))
    };
    let ends = ends();
    operation(to.storage.device_id(), move |context| {
        let (to, from) = ends?;
        Ok(copy_unborrowed(context.get_cuda_stream(), &to, &from)?)
    })
}

pub(crate) fn duplicate<T: DType>(source: &Storage) -> impl DeviceOp<Output = Tensor<T>> + use<T> {
    let (from, layout) = (source.contiguous_bytes("`dup`"), source.layout.clone());
    operation(source.device_id(), move |context| {
        let (stream, from) = (context.get_cuda_stream(), from?);
        let storage = unsafe { Storage::allocate(context, layout, size_of::<T>()) }?;
        copy_unborrowed(stream, &storage.bytes()?, &from)?;
        Ok(Tensor::of(storage))
    })
}

/// The tensor whose elements the host computes, given their number.
pub(crate) fn computed<T, F>(shape: &[usize], values: F) -> impl DeviceOp<Output = Tensor<T>> + use<T, F>
where
    T: DType,
    F: FnOnce(usize) -> Vec<T> + Send,
{
    let layout = Layout::row_major(shape);
    operation(None, move |context| {
        let layout = layout?;
        let values = values(layout.size());
        Ok(upload(context, layout, &values)?)
    })
}

pub(crate) fn upload<T: DType>(context: &ExecutionContext, layout: Layout, values: &[T]) -> Result<Tensor<T>, Error> {
    let stream = context.get_cuda_stream();
    let storage = unsafe { Storage::allocate(context, layout, size_of::<T>()) }?;
    if stream.is_recording() {
        // A graph cannot read the host's memory, so it keeps the values on the device.
        let kept = DeviceBuffer::from_host(&*stream.context().new_stream()?, bytes_of(values))?;
        storage.bytes()?.copy_from_device(stream, kept.slice(..))?;
    } else {
        storage.bytes()?.copy_from_host(stream, bytes_of(values))?;
    }
    Ok(Tensor::of(storage))
}

fn bytes_of<T: DType>(values: &[T]) -> &[u8] {
    // SAFETY: elements have no padding.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}
