//! Virtual memory on the CPU device, where an allocation is a file in memory.

use super::Outcome;
use crate::host::{DriverError, sys};
use std::ops::Range;
use std::os::fd::{FromRawFd, IntoRawFd};

/// As a GPU's is, so that a program meets the same rules on both.
pub const GRANULARITY: usize = 2 << 20;
const UNBACKED: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

fn failure(what: &str) -> DriverError {
    let message = format!("cannot {what}: {}", std::io::Error::last_os_error());
    DriverError::with_message(sys::cudaError_enum_CUDA_ERROR_OUT_OF_MEMORY, message)
}

fn size_of(addresses: &Range<u64>) -> usize {
    (addresses.end - addresses.start) as usize
}

pub fn require_device(device: sys::CUdevice) -> Outcome<()> {
    crate::CudaContext::new(device as usize).map(drop)
}

pub fn create(size: usize) -> Outcome<u64> {
    let descriptor = unsafe { libc::memfd_create(c"rutile".as_ptr(), libc::MFD_CLOEXEC) };
    let file = (descriptor >= 0).then(|| unsafe { std::fs::File::from_raw_fd(descriptor) });
    let sized = file.filter(|file| file.set_len(size as u64).is_ok());
    Ok(sized.ok_or_else(|| failure(&format!("allocate {size} bytes")))?.into_raw_fd() as u64)
}

pub fn reserve(size: usize, alignment: usize) -> Outcome<u64> {
    let slack = alignment.max(GRANULARITY);
    let start =
        unsafe { libc::mmap(std::ptr::null_mut(), size.saturating_add(slack), libc::PROT_NONE, UNBACKED, -1, 0) };
    if start == libc::MAP_FAILED {
        return Err(failure(&format!("reserve {size} bytes")));
    }
    let (start, base) = (start as u64, (start as u64).next_multiple_of(slack as u64));
    for spare in [start..base, base + size as u64..start + (size + slack) as u64] {
        unsafe { unreserve(spare) };
    }
    Ok(base)
}

/// # Safety
/// For this and the functions below, the addresses must be from `reserve`.
pub unsafe fn unreserve(addresses: Range<u64>) {
    unsafe { libc::munmap(addresses.start as _, size_of(&addresses)) };
}

/// Puts a file there, from an offset, or else nothing. Neither can be accessed yet.
pub unsafe fn map(addresses: &Range<u64>, source: Option<(u64, usize)>) -> Outcome<()> {
    let (flags, file, offset) =
        source.map_or((UNBACKED, -1, 0), |(file, offset)| (libc::MAP_SHARED, file as _, offset));
    let (start, flags) = (addresses.start as _, flags | libc::MAP_FIXED);
    let mapped = unsafe { libc::mmap(start, size_of(addresses), libc::PROT_NONE, flags, file, offset as _) };
    if mapped == libc::MAP_FAILED { Err(failure("map the memory")) } else { Ok(()) }
}

pub unsafe fn open(addresses: &Range<u64>) -> Outcome<()> {
    let status =
        unsafe { libc::mprotect(addresses.start as _, size_of(addresses), libc::PROT_READ | libc::PROT_WRITE) };
    if status == 0 { Ok(()) } else { Err(failure("give access to the memory")) }
}
