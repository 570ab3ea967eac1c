//! Fills and copies for lazy operations.

use crate::host::error::{DriverError, check};
use crate::host::{CudaStream, DeviceBuffer, memory};
use cudarc::driver::sys as driver;

/// Repeats `pattern`, whose length must divide the buffer's, and the address.
pub fn fill(stream: &CudaStream, buffer: &mut DeviceBuffer<u8>, pattern: &[u8]) -> Result<(), DriverError> {
    let (to, bytes, pattern) = (buffer.address, buffer.length, pattern.to_vec());
    let is_cuda = stream.as_cudarc().is_some();
    stream.transfer(&[(buffer.allocation(), true)], move |stream| unsafe {
        match *pattern {
            _ if bytes == 0 => Ok(()),
            [first, ..] if pattern.iter().all(|&byte| byte == first) => {
                memory::memset_d8_async(to, first, bytes, stream)
            }
            [a, b] if is_cuda => check(driver::cuMemsetD16Async(to, u16::from_le_bytes([a, b]), bytes / 2, stream)),
            [a, b, c, d] if is_cuda => {
                check(driver::cuMemsetD32Async(to, u32::from_le_bytes([a, b, c, d]), bytes / 4, stream))
            }
            _ => {
                (to..).zip(&pattern).try_for_each(|(at, &byte)| memory::memset_d8_async(at, byte, 1, stream))?;
                let filled = std::iter::successors(Some(pattern.len()), |done| done.checked_mul(2));
                let double =
                    |done: usize| memory::memcpy_dtod_async(to + done as u64, to, done.min(bytes - done), stream);
                filled.take_while(|&done| done < bytes).try_for_each(double)
            }
        }
    })
}

/// Copies between buffers of one length, which other threads may be using: a lazy copy borrows neither.
pub fn copy_unborrowed(stream: &CudaStream, to: &DeviceBuffer<u8>, from: &DeviceBuffer<u8>) -> Result<(), DriverError> {
    assert_eq!(to.length, from.length);
    let _alone = stream.context().enter_alone()?;
    let uses = [(to.allocation(), true), (from.allocation(), false)];
    let (to, from, bytes) = (to.address, from.address, to.length);
    stream.transfer_entered(&uses, move |stream| unsafe { memory::memcpy_dtod_async(to, from, bytes, stream) })
}
