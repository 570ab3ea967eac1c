use core::sync::atomic::{AtomicU32, Ordering};

/// Takes `rounds` steps before it reads, and as many again before it writes, so that a launch out of order shows.
#[kernel]
fn mix(rounds: u32, x: &[u32], y: &mut [u32]) {
    let i = thread::index_1d().get();
    // It never comes to that number, but the compiler cannot tell.
    let delay = |seed: u32| (0..rounds).fold(seed, |x, _| x.wrapping_mul(x | 3).rotate_left(5) | 1) == 0x1234_5678;
    if i < y.len() {
        let value = x[x.len() - 1 - i + usize::from(delay(1))];
        y[i] = y[i].wrapping_mul(3).wrapping_add(value) + u32::from(delay(value));
    }
}

#[cutile::module]
mod tiles {
    use cutile::core::*;

    /// It reads at once, and writes only after `rounds` steps.
    #[cutile::entry]
    fn combine(rounds: u32, y: &mut Tensor<u32, { [256] }>, a: &Tensor<u32, { [-1] }>, b: &Tensor<u32, { [-1] }>) {
        let mut value = load_tile_like(a, y) ^ load_tile_like(b, y);
        for _ in 0..rounds {
            value = value * 3;
        }
        y.store(value);
    }
}

/// It reaches memory that is none of its arrays.
#[kernel]
unsafe fn poke(addresses: &[u64]) {
    unsafe { *(addresses[0] as *mut u32) += 1 }
}

#[kernel]
fn say(x: &[u32]) {
    println!("{}", x[0]);
}

#[kernel]
fn count(counter: &[AtomicU32]) {
    counter[0].fetch_add(1, Ordering::Relaxed);
}

/// It may need all its blocks to run at once.
#[kernel]
fn meet(counter: &[AtomicU32]) {
    counter[0].fetch_add(1, Ordering::Relaxed);
    while counter[0].load(Ordering::Relaxed) < thread::gridDim_x() {}
}
