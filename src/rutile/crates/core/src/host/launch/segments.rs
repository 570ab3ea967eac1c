//! The offsets of a kernel's `SegmentsMut`.

use crate::host::error::{DriverError, refused};
use crate::host::{CudaStream, DeviceBuffer};
use std::ops::Range;

/// Offsets that cut an array into runs, on a device. They have been checked, and cannot change.
#[derive(Debug)]
pub struct SegmentOffsets {
    offsets: DeviceBuffer<usize>,
    span: Range<usize>,
}

impl SegmentOffsets {
    /// Copies the start of each run, and the end of the last. Fails if there is no offset, or if they ever fall.
    pub fn new(stream: &CudaStream, offsets: &[usize]) -> Result<Self, DriverError> {
        let end = *offsets.last().ok_or_else(|| refused("segments need at least one offset".to_owned()))?;
        if let Some(at) = offsets.windows(2).position(|pair| pair[0] > pair[1]) {
            let (start, next) = (offsets[at], offsets[at + 1]);
            return Err(refused(format!("segment {at} would start at {start} and end at {next}")));
        }
        Ok(Self { offsets: DeviceBuffer::from_host(stream, offsets)?, span: offsets[0]..end })
    }

    /// The number of runs.
    pub fn len(&self) -> usize {
        self.offsets.len() - 1
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// From the start of the first run to the end of the last.
    pub fn span(&self) -> Range<usize> {
        self.span.clone()
    }

    /// The offsets, for a kernel's `&[usize]`.
    pub fn as_buffer(&self) -> &DeviceBuffer<usize> {
        &self.offsets
    }
}
