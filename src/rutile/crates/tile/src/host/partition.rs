//! How an output is shared out among blocks.

use super::error::Error;
use super::tensor::Tensor;
use cuda_async::device_operation::{DeviceOp, Output};
use cuda_core::{DType, DTypeId};
use std::borrow::Borrow;
use std::sync::Arc;

/// A tensor, or a `&mut` to one, that is cut into a slab for each block. It is the argument for a `&mut Tensor`.
#[derive(Debug)]
pub struct Partition<X> {
    pub(crate) tensor: X,
    pub partition_shape: Vec<usize>,
    pub(crate) is_prefix: bool,
}

/// In a map, an axis whose tiles all go to one block.
pub const OWNED: usize = 0;

/// A partition whose tiles are shared out among a number of blocks. It is the argument for a `MappedPartitionMut`.
#[derive(Debug)]
pub struct MappedPartition<X> {
    pub(crate) partition: Partition<X>,
    pub(crate) map: Vec<usize>,
    pub(crate) blocks: u32,
}

/// The type that `map` gives for a partition of type `P`.
pub type MappedLaunchPartition<P> = MappedPartition<<P as Partitioned>::Whole>;

cuda_async::ready!([X: Send] Partition<X>, [X: Send] MappedPartition<X>);

/// Only what nothing else can read may become an output.
mod sealed {
    pub trait Exclusive {}
    impl<T: super::DType> Exclusive for super::Tensor<T> {}
    impl<T: super::DType> Exclusive for &mut super::Tensor<T> {}
}

pub trait IntoPartition: Sized + sealed::Exclusive {
    type Element: DType;

    fn partition<const R: usize>(self, shape: [usize; R]) -> Partition<Self> {
        Partition { tensor: self, partition_shape: shape.to_vec(), is_prefix: false }
    }

    /// A partition with [`prefix`](Partition::prefix).
    fn partition_prefix<const R: usize>(self, shape: [usize; R]) -> Partition<Self> {
        self.partition(shape).prefix()
    }
}

impl<T: DType> IntoPartition for Tensor<T> {
    type Element = T;
}

impl<T: DType> IntoPartition for &mut Tensor<T> {
    type Element = T;
}

pub trait TryPartition<T> {
    /// Fails unless nothing else shares the tensor.
    fn try_partition<const R: usize>(self, shape: [usize; R]) -> Result<Partition<Tensor<T>>, Error>;
}

impl<T: DType> TryPartition<T> for Arc<Tensor<T>> {
    fn try_partition<const R: usize>(self, shape: [usize; R]) -> Result<Partition<Tensor<T>>, Error> {
        let tensor = Arc::into_inner(self).filter(|tensor| !tensor.storage.is_shared());
        let shared = || Error::Tensor("a tensor that is still shared cannot be partitioned".into());
        Ok(tensor.ok_or_else(shared)?.partition(shape))
    }
}

impl<X: IntoPartition + Borrow<Tensor<X::Element>>> Partition<X> {
    pub fn unpartition(self) -> X {
        self.tensor
    }

    /// The number of slabs along each axis. With more than three, x counts those along all but the last two.
    pub fn grid(&self) -> Result<(u32, u32, u32), Error> {
        let whole = self.tensor.borrow().shape();
        if self.partition_shape.len() != whole.len()
            || !(1..=6).contains(&whole.len())
            || self.partition_shape.contains(&0)
        {
            return Err(Error::Tensor(format!(
                "a tensor of shape {whole:?} cannot be cut into pieces of {:?}: both need the same 1 to 6 axes",
                self.partition_shape
            )));
        }
        let count = |axis| {
            whole.get(axis).map_or(1, |&extent: &i32| (extent as usize).div_ceil(self.partition_shape[axis]) as u32)
        };
        let row_axis = whole.len().max(3) - 2;
        Ok(((0..row_axis).map(count).fold(1, u32::saturating_mul), count(row_axis), count(row_axis + 1)))
    }

    pub fn num_bytes(&self) -> usize {
        self.tensor.borrow().num_bytes()
    }

    /// In whole units of 10^6 bytes.
    pub fn num_mb(&self) -> usize {
        self.num_bytes() / 1_000_000
    }

    /// In whole units of 10^9 bytes.
    pub fn num_gb(&self) -> usize {
        self.num_mb() / 1000
    }

    pub fn dtype(&self) -> DTypeId {
        X::Element::DTYPE
    }

    pub fn dtype_str(&self) -> &'static str {
        self.dtype().as_str()
    }

    /// Has at most `blocks` blocks share out the tiles, in the order that `map` gives.
    pub fn map<const R: usize>(self, map: [usize; R], blocks: u32) -> MappedPartition<X> {
        MappedPartition { partition: self, map: map.to_vec(), blocks }
    }
}

impl<X> Partition<X> {
    /// Lets a launch have a smaller grid, which writes only the first slabs along each axis. All of the launch's
    /// partitions must allow that.
    pub fn prefix(self) -> Self {
        Self { is_prefix: true, ..self }
    }
}

impl<X> From<Partition<X>> for Arc<X> {
    fn from(partition: Partition<X>) -> Self {
        Self::new(partition.tensor)
    }
}

impl<X> MappedPartition<X> {
    pub fn unpartition(self) -> X {
        self.partition.tensor
    }
}

/// `partition` for an operation that gives a tensor.
pub trait PartitionOp: DeviceOp<Output: IntoPartition> {
    fn partition<const R: usize>(self, shape: [usize; R]) -> impl DeviceOp<Output = Partition<Output<Self>>> {
        self.map(move |tensor| IntoPartition::partition(tensor, shape))
    }
}

impl<O: DeviceOp<Output: IntoPartition>> PartitionOp for O {}

/// Either kind of partition.
pub trait Partitioned {
    type Whole: Send;

    fn into_whole(self) -> Self::Whole;
}

impl<X: Send> Partitioned for Partition<X> {
    type Whole = X;

    fn into_whole(self) -> X {
        self.tensor
    }
}

impl<X: Send> Partitioned for MappedPartition<X> {
    type Whole = X;

    fn into_whole(self) -> X {
        self.unpartition()
    }
}

/// `unpartition` for an operation that gives a partition.
pub trait Unpartition: DeviceOp<Output: Partitioned> {
    fn unpartition(self) -> impl DeviceOp<Output = <Output<Self> as Partitioned>::Whole> {
        self.map(Partitioned::into_whole)
    }
}

impl<O: DeviceOp<Output: Partitioned>> Unpartition for O {}

/// [`Unpartition::unpartition`] as a function.
pub fn unwrap_partition<X: Send>(op: impl DeviceOp<Output = Partition<X>>) -> impl DeviceOp<Output = X> {
    op.map(Partitioned::into_whole)
}
