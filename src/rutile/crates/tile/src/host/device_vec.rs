//! Many tensors as one argument.

use super::api::copy_host_vec_to_device;
use super::tensor::Tensor;
use cuda_async::device_operation::DeviceOp;
use cuda_core::DType;
use std::sync::Arc;

/// Tensors, with a table of their addresses on the device for an `unsafe` kernel.
#[derive(Debug)]
pub struct DeviceVec<X> {
    tensors: Vec<Arc<X>>,
    addresses: Arc<Tensor<i64>>,
}

impl<X> Clone for DeviceVec<X> {
    fn clone(&self) -> Self {
        Self { tensors: self.tensors.clone(), addresses: self.addresses.clone() }
    }
}

impl<T: DType> DeviceVec<Tensor<T>> {
    pub fn len(&self) -> usize {
        self.tensors.len()
    }

    pub fn is_empty(&self) -> bool {
        self.tensors.is_empty()
    }

    /// The table.
    ///
    /// # Safety
    /// The caller must keep the tensors alive, and order the work that uses their addresses.
    pub unsafe fn inner(&self) -> &Arc<Tensor<i64>> {
        &self.addresses
    }
}

/// The table goes to the first tensor's device. Panics if that fails.
impl<T: DType> From<Vec<Tensor<T>>> for DeviceVec<Tensor<T>> {
    fn from(tensors: Vec<Tensor<T>>) -> Self {
        let addresses = Vec::from_iter(tensors.iter().map(|tensor| tensor.device_pointer().cu_deviceptr() as i64));
        let copy = copy_host_vec_to_device(&Arc::new(addresses));
        let table = match tensors.first() {
            Some(first) => copy.sync_on(&first.context().default_stream()),
            None => copy.sync(),
        };
        Self {
            addresses: Arc::new(table.expect("the table is made")),
            tensors: tensors.into_iter().map(Arc::new).collect(),
        }
    }
}

impl<X> std::ops::Index<usize> for DeviceVec<X> {
    type Output = Arc<X>;

    fn index(&self, index: usize) -> &Arc<X> {
        &self.tensors[index]
    }
}

pub type DeviceVecIntoIter<X> = std::iter::Map<std::vec::IntoIter<Arc<X>>, fn(Arc<X>) -> X>;

/// Panics at a tensor that is still shared.
impl<X> IntoIterator for DeviceVec<X> {
    type Item = X;
    type IntoIter = DeviceVecIntoIter<X>;

    fn into_iter(self) -> Self::IntoIter {
        self.tensors.into_iter().map(|tensor| Arc::into_inner(tensor).expect("nothing else shares the tensor"))
    }
}
