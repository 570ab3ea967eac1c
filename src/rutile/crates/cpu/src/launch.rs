//! The blocks of one launch, handed out in order.
//!
//! A block starts only after all lower blocks have been taken, and a worker finishes a block before it starts another.
//! So a block may wait for a lower one, as it may on a GPU.

use crate::fault::Fault;
use crate::interface::{Launch, Outcome, Status};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub struct Job {
    pub launch: Launch,
    pub blocks: u64,
    /// How many blocks a worker takes at a time.
    batch: u64,
    next: AtomicU64,
    failure: OnceLock<Fault>,
}

// SAFETY: the parameters are only read.
unsafe impl Sync for Job {}

impl Job {
    pub fn new(launch: Launch) -> Self {
        let blocks: u64 = launch.grid.iter().map(|&n| u64::from(n)).product();
        let batch = (blocks / (u64::from(launch.workers) * 16)).clamp(1, 256);
        Self { launch, blocks, batch, next: AtomicU64::new(0), failure: OnceLock::new() }
    }

    pub fn helpers_wanted(&self) -> usize {
        let workers = if self.launch.check.is_null() { self.launch.workers } else { 1 };
        self.blocks.min(u64::from(workers)).saturating_sub(1) as usize
    }

    pub fn take(&self) -> Option<Range<u64>> {
        let start = self.next.fetch_add(self.batch, Relaxed);
        (start < self.blocks && !self.has_failed()).then(|| start..self.blocks.min(start + self.batch))
    }

    /// Records the first failure, which stops the launch.
    pub fn fail(&self, fault: Fault) {
        self.failure.get_or_init(|| fault);
    }

    pub fn has_failed(&self) -> bool {
        self.failure.get().is_some() || crate::interrupt::is_pending()
    }

    pub fn report(&self, outcome: &mut Outcome) {
        let (status, message) = self.failure.get().map_or((Status::Finished, ""), |f| (f.status, &f.message));
        let length = message.floor_char_boundary(outcome.message.len() - 1);
        outcome.status = status;
        outcome.message[..length].copy_from_slice(&message.as_bytes()[..length]);
        outcome.message[length] = 0;
    }
}

/// The place of a block in its grid, or of a thread in its block.
pub fn coordinates(number: u64, extents: [u32; 3]) -> [u32; 3] {
    let [width, height, _] = extents.map(u64::from);
    if number < width {
        [number as u32, 0, 0]
    } else {
        [number % width, number / width % height, number / width / height].map(|n| n as u32)
    }
}
