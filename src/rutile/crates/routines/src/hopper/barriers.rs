//! mbarriers, and named barriers.

use super::clusters::{at_offset, mapped};
use super::place;
use crate::checks::{self, aligned, fail};
use crate::models::SERVICES;

/// A phase completes when its arrivals have all come, and the bytes that they announced.
#[repr(C)]
pub(super) struct Barrier {
    bytes: i32,
    pending: u16,
    /// The arrivals of a phase, above the low two bits of the phase's number.
    state: u16,
}

impl Barrier {
    pub(super) unsafe fn at<'a>(address: u64) -> &'a mut Self {
        unsafe {
            checks::read(address, 8);
            let barrier = &mut *aligned(address, 8).cast::<Self>();
            if barrier.state >> 2 == 0 {
                fail("the mbarrier at byte {} of shared memory is not initialised", address - place().shared as u64);
            }
            barrier
        }
    }

    pub(super) fn phase(&self) -> u32 {
        u32::from(self.state & 3)
    }

    pub(super) fn count(&mut self, arrivals: u16, bytes: i32) {
        self.bytes = self.bytes.wrapping_add(bytes);
        self.pending = self.pending.wrapping_sub(arrivals);
        if self.pending == 0 && self.bytes == 0 {
            self.pending = self.state >> 2;
            self.state = self.state & !3 | self.state.wrapping_add(1) & 3;
        }
    }
}

/// Gives the phase that it arrived in.
unsafe fn arrive(address: u64, bytes: i32) -> u32 {
    unsafe {
        let barrier = Barrier::at(address);
        if barrier.pending == 0 {
            fail("the mbarrier has had all {} arrivals of its phase", (barrier.state >> 2).into());
        }
        let phase = barrier.phase();
        checks::release(address, phase);
        barrier.count(1, bytes);
        phase
    }
}

routines! {
    fn model_barrier_init(operands: *const u64, _results: *mut u32) {
        if !(1..1 << 14).contains(&*operands.add(1)) {
            fail("an mbarrier on the CPU device takes from 1 to 16383 arrivals, not {}", *operands.add(1));
        }
        let count = *operands.add(1) as u16;
        checks::write(*operands, 8);
        aligned(*operands, 8).cast::<Barrier>().write(Barrier { bytes: 0, pending: count, state: count << 2 });
    }

    fn model_barrier_expect(operands: *const u64, _results: *mut u32) {
        arrive(*operands, *operands.add(1) as i32);
    }

    fn model_barrier_arrive(operands: *const u64, _results: *mut u32) {
        if *operands.add(1) != 0 {
            arrive(*operands, 0);
        }
    }

    fn model_barrier_arrive_in(operands: *const u64, _results: *mut u32) {
        if *operands.add(1) != 0 {
            arrive(mapped(*operands, *operands.add(2) as u32), 0);
        }
    }

    /// The word lands at once, and the checker knows that it need not have.
    fn model_store_async_in(operands: *const u64, _results: *mut u32) {
        let [target, address] = [0, 2].map(|index| mapped(*operands.add(index), *operands.add(3) as u32));
        let barrier = Barrier::at(address);
        checks::write_later(target, 4, address, barrier.phase());
        aligned(target, 4).cast::<u32>().write(*operands.add(1) as u32);
        barrier.count(0, -4);
    }

    fn model_barrier_arrive_remote(operands: *const u64, _results: *mut u32) {
        arrive(at_offset(*operands as i32), 0);
    }

    fn model_barrier_invalidate(operands: *const u64, _results: *mut u32) {
        Barrier::at(*operands).state = 0;
        checks::write(*operands, 8);
    }

    #[inline(never)]
    fn model_barrier_token(operands: *const u64, results: *mut u32, has_bytes: u32, may_complete: u32) {
        let phase = arrive(*operands, if has_bytes == 0 { 0 } else { *operands.add(1) as i32 });
        if may_complete == 0 && Barrier::at(*operands).phase() != phase {
            fail("an arrival that must not complete phase {} of the mbarrier does", phase.into());
        }
        results.cast::<u64>().write_unaligned(phase.into());
    }

    /// A token is a phase's number, so its parity serves too. A test that fails lets the other threads run.
    #[inline(never)]
    fn model_barrier_test(operands: *const u64, results: *mut u32) {
        let phase = Barrier::at(*operands).phase();
        *results = (phase ^ *operands.add(1) as u32) & 1;
        if *results == 0 { (SERVICES.pause)() } else { checks::acquire(*operands, phase.wrapping_sub(1) & 3) }
    }

    /// The thread's copies land here and now.
    #[inline(never)]
    fn model_barrier_after_copies(operands: *const u64, _results: *mut u32, is_counted: u32) {
        (SERVICES.wait)(u32::MAX);
        Barrier::at(*operands).pending += u16::from(is_counted == 0);
        arrive(*operands, 0);
    }

    #[inline(never)]
    fn model_barrier_wait(operands: *const u64, _results: *mut u32) {
        let (address, parity) = (*operands, *operands.add(1) as u32 & 1);
        Barrier::at(address);
        let phase = || (address as *const Barrier).read_volatile().phase();
        checks::wait_until(|| phase() & 1 != parity);
        checks::acquire(address, phase().wrapping_sub(1) & 3);
    }

    /// A named barrier's word has the number of its round above the threads that have come.
    #[inline(never)]
    fn model_group_barrier(operands: *const u64, _results: *mut u32, waits: u32) {
        let word = (SERVICES.block_room)().cast::<u64>().add(*operands as usize % 16);
        let (round, count) = (*word >> 32, *word & 0xffff_ffff);
        checks::release(word as u64, round as u32 & 3);
        *word = if count + 1 == *operands.add(1) { (round + 1) << 32 } else { *word + 1 };
        if waits != 0 {
            checks::wait_until(|| word.read_volatile() >> 32 != round);
            checks::acquire(word as u64, round as u32 & 3);
        }
    }
}
