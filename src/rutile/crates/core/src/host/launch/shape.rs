//! Decides a launch's grid and block, and holds them to the kernel's rules, as `runtime/device/grids.py` does.

use super::arguments::Packed;
use crate::host::LaunchConfig;
use crate::host::error::DriverError;
use crate::host::program::rules::{Condition, Rules};
use crate::host::program::{Code, Kernel};
use std::sync::atomic::Ordering::Relaxed;

const MAX_GRID: [u64; 3] = [(1 << 31) - 1, 65535, 65535];
const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
const DEFAULT_THREADS: u32 = 256;
/// The hidden extents of a launch that is not inferred.
pub const NO_LIMITS: [u64; 3] = [1 << 62; 3];

#[derive(Clone, Copy, Debug, Default)]
pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    /// In clusters of two.
    pub is_paired: bool,
    pub is_cooperative: bool,
}

impl Shape {
    #[inline]
    pub(crate) fn given(config: &LaunchConfig, rules: &Rules) -> Self {
        let (grid, block, is_cooperative) = (config.grid_dim.into(), config.block_dim.into(), rules.is_cooperative);
        let shared_bytes = if config.shared_mem_bytes == 0 { rules.own_shared_bytes } else { config.shared_mem_bytes };
        Self { grid, block, shared_bytes, is_paired: false, is_cooperative }
    }

    /// Also gives the extents past which threads do nothing.
    pub(crate) fn inferred(kernel: &Kernel, arguments: &Packed) -> Result<(Self, [u64; 3]), DriverError> {
        const ADVICE: &str = "; give it a `LaunchConfig`";
        let rules = &kernel.rules;
        let Some(inference) = &rules.inference else {
            return Err(
                kernel.refuse(format_args!("has no inferred launch, because {}{ADVICE}", rules.why_not_inferred))
            );
        };
        let mut extents = [1; 3];
        for (extent, expression) in extents.iter_mut().zip(&inference.extents) {
            let value = expression.evaluate(arguments, &Self::default());
            *extent = value.map_or(u64::MAX, |value| value.clamp(0, u64::MAX.into()) as u64);
        }
        let extents = if extents.contains(&0) { [0, 1, 1] } else { extents };
        let block = rules.block.unwrap_or_else(|| choose_block(rules, extents));
        let grid = [0, 1, 2].map(|axis| extents[axis].div_ceil(block[axis].into()).min(u32::MAX.into()) as u32);
        let shape = Self { grid, block, shared_bytes: rules.shared_bytes, ..Self::default() };
        match shape.first_unmet(&inference.conditions, arguments) {
            Some(unmet) => Err(kernel.refuse(format_args!("{}{ADVICE}", unmet.message))),
            None => Ok((shape, extents)),
        }
    }

    pub fn threads(&self) -> u64 {
        self.block.iter().fold(1, |product, &size| product.saturating_mul(size.into()))
    }

    pub fn blocks(&self) -> u64 {
        self.grid.iter().fold(1, |product, &size| product.saturating_mul(size.into()))
    }

    pub(crate) fn is_flat(&self) -> bool {
        [self.grid[1], self.grid[2], self.block[1], self.block[2]] == [1; 4]
    }

    #[inline]
    pub(crate) fn check_limits(&self, kernel: &Kernel) -> Result<(), DriverError> {
        let (rules, Self { grid, block, .. }) = (&kernel.rules, self);
        let problem = if let Some(declared) = rules.block.filter(|declared| declared != block) {
            format!("declares the block {declared:?}, but the launch has {block:?}")
        } else if !(1..=rules.max_threads.into()).contains(&self.threads()) || block[2] > MAX_BLOCK[2] {
            format!(
                "takes a block of 1 to {} threads, at most {} along z, not {block:?}",
                rules.max_threads, MAX_BLOCK[2]
            )
        } else if let Some(cluster) = rules.cluster.filter(|sizes| (0..3).any(|axis| grid[axis] % sizes[axis] != 0)) {
            format!("runs in clusters of {cluster:?}, which do not make up the grid {grid:?}")
        } else if (0..3).any(|axis| u64::from(grid[axis]) > MAX_GRID[axis]) {
            format!("cannot have the grid {grid:?}, which is past the limit of {MAX_GRID:?} blocks")
        } else {
            return Ok(());
        };
        Err(kernel.refuse(problem))
    }

    #[inline]
    pub fn first_unmet<'a>(&self, conditions: &'a [Condition], arguments: &Packed) -> Option<&'a Condition> {
        conditions.iter().find(|condition| !condition.test.holds(arguments, self))
    }

    /// Completes "kernel `k` ...".
    pub(crate) fn explain(&self, unmet: &Condition) -> String {
        format!("{}; the grid is {:?} and the block is {:?}", unmet.message, self.grid, self.block)
    }

    /// Says once for each kernel that a launch is not known to be safe.
    #[inline]
    pub fn warn(&self, kernel: &Kernel, conditions: &[Condition], arguments: &Packed) {
        if !kernel.has_warned.load(Relaxed)
            && let Some(unmet) = self.first_unmet(conditions, arguments)
            && !kernel.has_warned.swap(true, Relaxed)
        {
            eprintln!("rutile: warning: kernel `{}` {}", kernel.name, self.explain(unmet));
        }
    }

    /// Takes fewer threads, if the code can give each several elements. The extent along y then counts the groups.
    #[inline]
    pub(crate) fn fit_groups(&mut self, code: &Code, arguments: &Packed, limits: [u64; 3]) -> [u64; 3] {
        let (Some((width, bounds)), extent) = (&code.groups, limits[0]) else { return limits };
        let least = || bounds.iter().fold(extent, |least, &(at, size)| least.min(arguments.read(at, size) as u64));
        let count = if limits == NO_LIMITS { 0 } else { least() / width };
        if count > 0 {
            self.grid = [(extent - count * (width - 1)).div_ceil(self.block[0].into()) as u32, 1, 1];
        }
        [extent, count, 1]
    }
}

fn choose_block(rules: &Rules, extents: [u64; 3]) -> [u32; 3] {
    let usual = DEFAULT_THREADS.min(rules.max_threads);
    if let [length @ ..=0x7FFF_FFFF, 1, 1] = extents {
        return [(length as u32).next_power_of_two().min(1 << usual.ilog2()), 1, 1];
    }
    // First what the grid's limits demand, then a warp along x, then the rest where there are threads to put in it.
    // A block of a volume is two planes thick, so that a stencil finds half of its neighbours along z in the L1 cache.
    let demanded = [2, 1, 0].map(|axis| (axis, extents[axis].div_ceil(MAX_GRID[axis]), rules.max_threads));
    let wanted = [(0, 32), (2, 2), (1, u64::MAX), (2, u64::MAX), (0, u64::MAX)]
        .map(|(axis, most)| (axis, extents[axis].min(most), usual));
    let mut block = [1; 3];
    for (axis, goal, threads) in demanded.into_iter().chain(wanted) {
        while u64::from(block[axis]) < goal.min(MAX_BLOCK[axis].into()) && 2 * block.iter().product::<u32>() <= threads
        {
            block[axis] *= 2;
        }
    }
    block
}
