//! The blocks of one launch, handed out in order.
//!
//! A block starts only after all lower blocks have been taken, and a worker finishes a block before it starts another.
//! So a block may wait for a lower one, as it may on a GPU.

use crate::interface::{Launch, Outcome, Status};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub struct Job {
    pub launch: Launch,
    blocks: u64,
    /// How many blocks a worker takes at a time.
    batch: u64,
    next: AtomicU64,
    failure: OnceLock<Outcome>,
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
        self.blocks.min(u64::from(self.launch.workers)).saturating_sub(1) as usize
    }

    pub fn take(&self) -> Option<Range<u64>> {
        let start = self.next.fetch_add(self.batch, Relaxed);
        (start < self.blocks && !self.has_failed()).then(|| start..self.blocks.min(start + self.batch))
    }

    pub fn coordinates(&self, block: u64) -> [u32; 3] {
        let [width, height, _] = self.launch.grid.map(u64::from);
        if block < width {
            [block as u32, 0, 0]
        } else {
            [block % width, block / width % height, block / width / height].map(|n| n as u32)
        }
    }

    /// Records the first failure, which stops the launch.
    pub fn fail(&self, status: Status, block: [u32; 3]) {
        self.failure.get_or_init(|| Outcome { status, block });
    }

    pub fn has_failed(&self) -> bool {
        self.failure.get().is_some() || crate::interrupt::is_pending()
    }

    pub fn outcome(&self) -> Outcome {
        self.failure.get().copied().unwrap_or_default()
    }
}
