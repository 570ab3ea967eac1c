//! TMA. A load lands at once, and the checker knows that it need not have.
//!
//! A store is made only when it is waited for, or when four more have been started.

use super::barriers::Barrier;
use super::clusters::mapped;
use super::{place, swizzled, thread};
use crate::checks::{self, aligned, fail};
use crate::scatters::model_sum;

const MAX_RANK: usize = 5;

/// `runtime/cuda/descriptors.py` writes these in place of the driver's.
#[repr(C)]
struct Descriptor {
    address: u64,
    strides: [u64; MAX_RANK],
    extents: [u32; MAX_RANK],
    sizes: [u32; MAX_RANK],
    rank: u32,
    element_bytes: u32,
    swizzle: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Transfer {
    descriptor: *const Descriptor,
    shared: u64,
    corner: [i32; MAX_RANK],
    group: u32,
}

#[repr(C)]
pub(super) struct Stores {
    pending: [Transfer; 4],
    count: u32,
    committed: u32,
    finished: u32,
}

impl Stores {
    unsafe fn land_oldest(&mut self) {
        let [store, second, third, fourth] = self.pending;
        unsafe {
            store.each_chunk(|shared, global, bytes| {
                if bytes != 0 {
                    checks::write(global, bytes);
                    (global as *mut u8).copy_from_nonoverlapping(shared, bytes);
                }
            })
        };
        (self.pending, self.count) = ([second, third, fourth, store], self.count - 1);
    }
}

impl Transfer {
    unsafe fn new(operands: *const u64, coordinates: usize, rank: u32) -> Self {
        unsafe {
            let descriptor = &*(*operands.add(1) as *const Descriptor);
            let row = descriptor.sizes[0] * descriptor.element_bytes;
            if descriptor.rank != rank {
                fail("the descriptor has {} axes, and the copy another number", descriptor.rank.into());
            }
            if row & 15 != 0 || (descriptor.swizzle != 0 && row != descriptor.swizzle) {
                fail("a box's rows of {} bytes must be whole chunks, and as wide as any swizzle", row.into());
            }
            if let Some(&size) = descriptor.sizes.iter().find(|size| !(1..=256).contains(*size)) {
                fail("a box has from 1 to 256 elements along an axis, not {}", size.into());
            }
            aligned(descriptor.strides.iter().skip(1).fold(descriptor.address, |all, stride| all | stride), 16);
            let corner =
                core::array::from_fn(
                    |axis| if axis < rank as usize { *operands.add(coordinates + axis) as i32 } else { 0 },
                );
            aligned(corner[0] as u64 * u64::from(descriptor.element_bytes), 16);
            let shared = aligned(*operands.add(2), (8 * descriptor.swizzle).max(128)) as u64;
            Self { descriptor, shared, corner, group: 0 }
        }
    }

    unsafe fn bytes(&self) -> usize {
        let descriptor = unsafe { &*self.descriptor };
        (descriptor.sizes.iter().product::<u32>() * descriptor.element_bytes) as usize
    }

    /// Gives `visit` each chunk of 16 bytes in shared memory, with its address in the tensor and the bytes that are there.
    unsafe fn each_chunk(&self, visit: impl Fn(*mut u8, u64, usize)) {
        let descriptor = unsafe { &*self.descriptor };
        let size = descriptor.element_bytes.max(1);
        for offset in (0..unsafe { self.bytes() } as u32 / 16).map(|chunk| 16 * chunk) {
            let (mut rest, mut address, mut bytes) = (offset / size, descriptor.address, 16);
            for axis in 0..MAX_RANK {
                let index = i64::from(self.corner[axis]) + i64::from(rest % descriptor.sizes[axis].max(1));
                let room = if index < 0 { 0 } else { (i64::from(descriptor.extents[axis]) - index).max(0) };
                bytes = if axis == 0 { (room * i64::from(size)).min(16) } else { bytes * room.min(1) };
                address = address.wrapping_add((index as u64).wrapping_mul(descriptor.strides[axis]));
                rest /= descriptor.sizes[axis].max(1);
            }
            visit(swizzled(self.shared + u64::from(offset), descriptor.swizzle) as *mut u8, address, bytes as usize);
        }
    }
}

routines! {
    /// `multicast` is 1 for a pair of blocks, and 2 if a mask follows the coordinates.
    #[inline(never)]
    fn model_tensor_load(operands: *const u64, _results: *mut u32, rank: u32, multicast: u32) {
        if *operands != 0 {
            let mut load = Transfer::new(operands, 4, rank);
            let mask = match multicast { 0 => 1 << place().cluster_rank, 1 => 3, _ => *operands.add(4 + rank as usize) };
            for block in (0..16).filter(|block| mask >> block & 1 == 1) {
                let map = |address| if multicast == 0 { address } else { mapped(address, block) };
                let (address, barrier) = (map(*operands.add(3)), Barrier::at(map(*operands.add(3))));
                load.shared = map(load.shared);
                checks::write_later(load.shared, load.bytes(), address, barrier.phase());
                load.each_chunk(|shared, global, bytes| {
                    shared.write_bytes(0, 16);
                    if bytes != 0 {
                        checks::read(global, bytes);
                        shared.copy_from_nonoverlapping(global as *const u8, bytes);
                    }
                });
                barrier.count(0, -(load.bytes() as i32));
            }
        }
    }

    #[inline(never)]
    fn model_tensor_store(operands: *const u64, _results: *mut u32, rank: u32) {
        if *operands != 0 {
            let stores = &mut thread().stores;
            let store = Transfer { group: stores.committed, ..Transfer::new(operands, 3, rank) };
            checks::read_later(store.shared, store.bytes(), &raw const *stores as u64, store.group & 15);
            if stores.count as usize == stores.pending.len() {
                stores.land_oldest();
            }
            stores.pending[stores.count as usize % 4] = store;
            stores.count += 1;
        }
    }

    /// The sums are made at once. The checker knows that the buffer may be read until they are waited for.
    #[inline(never)]
    fn model_bulk_sum_f32(operands: *const u64, results: *mut u32) {
        if *operands != 0 {
            let (global, shared, bytes) = (aligned(*operands.add(1), 16), aligned(*operands.add(2), 16), *operands.add(3));
            let stores = &thread().stores;
            checks::read_later(shared as u64, bytes as usize, &raw const *stores as u64, stores.committed & 15);
            for offset in (0..bytes as usize / 4).map(|index| 4 * index) {
                let one = [global.add(offset) as u64, 1, shared.add(offset).cast::<u32>().read().into()];
                model_sum(one.as_ptr(), results, 4, 1, 0);
            }
        }
    }

    fn model_commit_stores(_operands: *const u64, _results: *mut u32) {
        thread().stores.committed += 1;
    }

    #[inline(never)]
    fn model_wait_stores(operands: *const u64, _results: *mut u32) {
        let stores = &mut thread().stores;
        while stores.count != 0 && stores.pending[0].group + (*operands as u32) < stores.committed {
            stores.land_oldest();
        }
        while stores.finished + (*operands as u32) < stores.committed {
            checks::acquire(&raw const *stores as u64, stores.finished & 15);
            stores.finished += 1;
        }
    }
}
