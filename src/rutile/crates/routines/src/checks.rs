//! What a model of an instruction tells the scheduler and the checker, and what the compiler adds to checked kernels.
//!
//! The checker does not see a routine's own loads and stores, so a model reports those that the instruction makes, before
//! it makes them. They count as the running thread's, at the line of the instruction. `fail`, `aligned` and `wait_until`
//! always work, and the others do nothing unless the launch is checked.
//!
//! A synchronisation object is any address and key, and lives as long as the block. It only accumulates, so an object
//! that is used over and over, such as a barrier, takes the low bits of its phase as the key.

use crate::interface::{Status, how};
use crate::models::SERVICES;

pub unsafe fn read(address: u64, bytes: usize) {
    unsafe { (SERVICES.access)(address as usize, bytes, how::READS) }
}

pub unsafe fn write(address: u64, bytes: usize) {
    unsafe { (SERVICES.access)(address as usize, bytes, how::WRITES) }
}

/// Starts an asynchronous read. It comes after all that the running thread comes after, but it comes before only what
/// follows a later `acquire` of the object, even in this thread.
pub unsafe fn read_later(address: u64, bytes: usize, object: u64, key: u32) {
    unsafe { (SERVICES.access_later)(address as usize, bytes, how::READS, object as usize, key) }
}

/// As `read_later`.
pub unsafe fn write_later(address: u64, bytes: usize, object: u64, key: u32) {
    unsafe { (SERVICES.access_later)(address as usize, bytes, how::WRITES, object as usize, key) }
}

/// All that the running thread has done or comes after will come before what follows a later `acquire` of the object.
pub unsafe fn release(object: u64, key: u32) {
    unsafe { (SERVICES.release)(object as usize, key) }
}

pub unsafe fn acquire(object: u64, key: u32) {
    unsafe { (SERVICES.acquire)(object as usize, key) }
}

/// Ends the launch with a `CheckError`. `{}` in the message stands for `value`.
pub unsafe fn fail(message: &str, value: u64) -> ! {
    unsafe { (SERVICES.fail)(Status::Instruction, message.as_ptr(), message.len(), value) }
}

/// A GPU faults on an access that is not aligned to its size.
pub unsafe fn aligned(address: u64, size: u32) -> *mut u8 {
    if address & u64::from(size - 1) != 0 {
        let message = "the instruction needs an address that is a multiple of {}";
        unsafe { (SERVICES.fail)(Status::Alignment, message.as_ptr(), message.len(), size.into()) }
    }
    address as *mut u8
}

/// Lets the block's other threads run until they make a condition true. If none of them can, that is a deadlock.
pub unsafe fn wait_until(mut is_done: impl FnMut() -> bool) {
    let mut again = false;
    while !is_done() {
        unsafe { (SERVICES.stall)(again) };
        again = true;
    }
}

routines! {
    fn check_begin(labels: *const u8, length: usize) -> bool {
        (SERVICES.begin)(labels, length)
    }

    fn check_declare(start: *const u8, bytes: usize, writable: bool, name: u32) {
        (SERVICES.declare)(start as usize, bytes, writable, name)
    }

    fn check_at(site: u32) {
        (SERVICES.at)(site)
    }

    fn check_access(address: *const u8, bytes: usize, how: u32, origin: u32, site: u32, value: *const u8) {
        (SERVICES.touch)(address as usize, bytes, how, origin, site, value)
    }

    fn check_local(address: *const u8, bytes: usize, how: u32, start: *const u8, size: usize, site: u32) {
        let offset = (address as usize).wrapping_sub(start as usize);
        if bytes != 0 && (bytes > size || offset > size - bytes) {
            (SERVICES.overrun)(offset as isize, bytes, how, size, site);
        } else if address as usize & ((how >> how::ALIGNMENT_SHIFT) as usize - 1) != 0 {
            check_access(address, bytes, how, crate::interface::ANYWHERE, site, core::ptr::null());
        }
    }

    fn check_fence(how: u32) {
        (SERVICES.fence)(how)
    }
}
