//! Finds a block whose threads poll for ever.
//!
//! While memory does not change, a block's whole state is on its fibers' stacks. If that state comes round again, the
//! block will never leave the cycle.

use crate::fiber::{Fiber, State};
use std::hash::{DefaultHasher, Hasher};

#[derive(Default)]
pub struct Progress {
    has_changed: bool,
    /// The address of the last atomic write, and the bytes that were there before it.
    watched: Option<(usize, usize, [u8; 16])>,
    /// As in Brent's algorithm: a state to compare with, which is replaced after 1, 2, 4, .. rounds.
    landmark: u64,
    rounds: u64,
}

impl Progress {
    #[inline]
    pub fn change(&mut self) {
        self.has_changed = true;
    }

    /// For an atomic write that is about to be made, and may leave the value as it is.
    ///
    /// # Safety
    /// The range must stay readable until the launch ends.
    pub unsafe fn watch(&mut self, address: usize, bytes: usize) {
        self.settle();
        if !self.has_changed {
            self.watched = Some((address, bytes, unsafe { contents(address, bytes) }));
        }
    }

    fn settle(&mut self) {
        if let Some((address, bytes, before)) = self.watched.take() {
            // SAFETY: by the promise made to `watch`.
            self.has_changed |= unsafe { contents(address, bytes) } != before;
        }
    }

    /// To be asked after each round of the scheduler.
    pub fn goes_in_circles(&mut self, fibers: &[Fiber]) -> bool {
        if !fibers.iter().any(|fiber| fiber.state == State::Paused) {
            return false;
        }
        self.settle();
        if std::mem::take(&mut self.has_changed) {
            self.rounds = 0;
            return false;
        }
        let mut hasher = DefaultHasher::new();
        for fiber in fibers {
            hasher.write_usize(fiber.stack);
            for word in (fiber.stack..fiber.place.stack_top).step_by(8) {
                // SAFETY: this is the part of a suspended stack that is in use.
                hasher.write_u64(unsafe { (word as *const u64).read_volatile() });
            }
        }
        let state = hasher.finish();
        if self.rounds > 0 && state == self.landmark {
            return true;
        }
        self.rounds += 1;
        if self.rounds.is_power_of_two() {
            self.landmark = state;
        }
        false
    }
}

unsafe fn contents(address: usize, bytes: usize) -> [u8; 16] {
    let mut copy = [0; 16];
    unsafe { copy.as_mut_ptr().copy_from(address as *const u8, bytes.min(16)) };
    copy
}
