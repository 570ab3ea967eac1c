//! The kernels of soak.py.

use core::sync::atomic::{AtomicU32, Ordering};

static LAUNCHES: AtomicU32 = AtomicU32::new(100);
#[constant]
static OFFSET: ConstantMemory<u32> = ConstantMemory::UNINIT;

#[kernel]
pub fn count_launches(total: &[AtomicU32]) {
    if thread::index_1d() < 1 {
        total[0].store(OFFSET.get() + LAUNCHES.fetch_add(1, Ordering::Relaxed) + 1, Ordering::Relaxed);
    }
}

#[kernel]
pub fn add(amount: u32, total: &mut [u32]) {
    let i = thread::index_1d();
    if i < total.len() {
        total[i] = total[i].wrapping_add(amount);
    }
}

#[kernel]
pub fn add_times<const N: u32>(x: &[u32], total: &mut [u32]) {
    let i = thread::index_1d();
    total[i] = total[i].wrapping_add((N + 1) * x[i]);
}

#[cutile::module]
mod tiles {
    use cutile::core::*;

    #[cutile::entry]
    fn add_tiles(total: &mut Tensor<u32, { [1024] }>, x: &Tensor<u32, { [-1] }>, factor: u32) {
        let sum = total.load() + x.load_tile_like(total) * factor;
        total.store(sum);
    }
}
