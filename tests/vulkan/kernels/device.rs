use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Each block notes its own place, and the grid's extents.
#[kernel]
fn places(out: &[AtomicU32]) {
    let (x, y) = (thread::blockIdx_x(), thread::blockIdx_y());
    out[(y * thread::gridDim_x() + x) as usize].fetch_add(x + 7 * y + thread::gridDim_x(), Relaxed);
}

/// Its arguments fit in no device's push constants.
#[kernel]
fn look_up(table: [u32; 100], out: &mut [u32]) {
    let i = thread::index_1d();
    out[i] += table[i.get() % 100];
}

static LAUNCHES: AtomicU32 = AtomicU32::new(10);
static NAMES: [&str; 3] = ["one", "three", "eleven"];

#[kernel]
fn count_launch(which: usize) {
    LAUNCHES.fetch_add(NAMES[which].len() as u32, Relaxed);
}

#[kernel]
fn read_launches(out: &mut [u32]) {
    out[thread::index_1d()] = LAUNCHES.load(Relaxed);
}

#[kernel]
fn halve(x: &mut [f64]) {
    x[thread::index_1d()] *= 0.3;
}

#[cutile::module]
mod tiles {
    use cutile::core::*;

    #[cutile::entry]
    fn bump(data: &mut Tensor<f32, { [4] }>, by: f32) {
        let old = data.load();
        data.store(old + by);
    }
}
