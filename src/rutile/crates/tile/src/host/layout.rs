//! The shape and strides of a tensor.

use super::error::Error;
use std::ops::Range;

#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    pub shape: Vec<i32>,
    /// In elements.
    pub strides: Vec<i32>,
}

impl Layout {
    pub fn row_major(shape: &[usize]) -> Result<Self, Error> {
        let narrow = |count: usize| {
            i32::try_from(count)
                .map_err(|_| Error::Tensor(format!("the shape {shape:?} has an extent or a stride of 2^31 or more")))
        };
        let (mut strides, mut step) = (vec![0; shape.len()], 1usize);
        for (stride, &extent) in strides.iter_mut().zip(shape).rev() {
            *stride = narrow(step)?;
            step = step.saturating_mul(extent.max(1));
        }
        Ok(Self { shape: shape.iter().map(|&extent| narrow(extent)).collect::<Result<_, _>>()?, strides })
    }

    pub fn new(shape: Vec<i32>, strides: Vec<i32>) -> Result<Self, Error> {
        let count = shape.iter().try_fold(1i64, |count, &extent| count.checked_mul(extent.into()));
        if shape.len() != strides.len() || shape.iter().chain(&strides).any(|&value| value < 0) || count.is_none() {
            return Err(Error::Tensor(format!("the shape {shape:?} and the strides {strides:?} describe no tensor")));
        }
        Ok(Self { shape, strides })
    }

    pub fn size(&self) -> usize {
        self.shape.iter().map(|&extent| extent as usize).product()
    }

    /// The extent and the stride of each axis.
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        self.shape.iter().zip(&self.strides).map(|(&extent, &stride)| (extent as usize, stride as usize))
    }

    /// How many elements there are from the first to the last, gaps included.
    pub fn span(&self) -> usize {
        match self.size() {
            0 => 0,
            _ => self.axes().fold(1, |span, (extent, stride)| span.saturating_add((extent - 1) * stride)),
        }
    }

    pub fn is_contiguous(&self) -> bool {
        let mut axes = self.axes().rev().filter(|&(extent, _)| extent != 1);
        self.size() == 0 || axes.try_fold(1, |step, (extent, stride)| (stride == step).then(|| step * extent)).is_some()
    }

    /// False if each axis steps over all that the smaller ones reach, as in any slice or transpose of a whole tensor.
    pub fn may_repeat(&self) -> bool {
        let mut axes: Vec<_> = self.axes().filter(|&(extent, _)| extent > 1).collect();
        axes.sort_by_key(|&(_, stride)| stride);
        let grow = |reach, &(extent, stride): &(usize, usize)| (stride > reach).then(|| reach + stride * (extent - 1));
        self.size() > 0 && axes.iter().try_fold(0, grow).is_none()
    }

    /// The offset of each element, in row-major order.
    pub fn offsets(&self) -> impl Iterator<Item = usize> {
        (0..self.size()).map(|number| {
            let step = |(rest, offset), (extent, stride)| (rest / extent, offset + rest % extent * stride);
            self.axes().rev().fold((number, 0), step).1
        })
    }

    /// The same bytes in another shape, where an element had `old` bytes and now has `new`.
    pub fn reshaped(&self, shape: &[usize], old: usize, new: usize) -> Result<Self, Error> {
        let layout = Self::row_major(shape)?;
        if !self.is_contiguous() {
            let strides = &self.strides;
            return Err(Error::Tensor(format!(
                "only a contiguous tensor can change its shape, and the strides are {strides:?}"
            )));
        }
        if layout.size().checked_mul(new) != Some(self.size() * old) {
            return Err(Error::Tensor(format!("a tensor of shape {:?} cannot take the shape {shape:?}", self.shape)));
        }
        Ok(layout)
    }

    pub fn permuted(&self, order: &[usize]) -> Result<Self, Error> {
        let rank = self.shape.len();
        if order.len() != rank || !(0..rank).all(|axis| order.contains(&axis)) {
            return Err(Error::Tensor(format!(
                "{order:?} is no order of the axes of a tensor of shape {:?}",
                self.shape
            )));
        }
        let picked = |values: &[i32]| order.iter().map(|&axis| values[axis]).collect();
        Ok(Self { shape: picked(&self.shape), strides: picked(&self.strides) })
    }

    /// The part in `ranges`, and the offset of its first element. Axes past the ranges are whole.
    pub fn sliced(&self, ranges: &[Range<usize>]) -> Result<(Self, usize), Error> {
        let fits = |(range, (extent, _)): (&Range<usize>, _)| range.start <= range.end && range.end <= extent;
        if ranges.len() > self.shape.len() || !ranges.iter().zip(self.axes()).all(fits) {
            return Err(Error::Tensor(format!("{ranges:?} is no slice of a tensor of shape {:?}", self.shape)));
        }
        let mut part = self.clone();
        part.shape.iter_mut().zip(ranges).for_each(|(extent, range)| *extent = range.len() as i32);
        let offset = ranges.iter().zip(self.axes()).map(|(range, (_, stride))| range.start * stride).sum();
        let offset = if part.size() == 0 { 0 } else { offset };
        Ok((part, offset))
    }
}
