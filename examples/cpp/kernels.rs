//! Kernels that `launch.cpp` launches.

/// `y = a * x + y`. The launch follows from the guard.
#[kernel]
pub fn axpy(a: f32, x: &[f32], y: &mut [f32]) {
    let i = thread::index_1d();
    if i < x.len() {
        y[i] += a * x[i];
    }
}

/// Looks each key up in a table, and panics on one that is past its end.
#[kernel]
pub fn gather(table: &[f32], keys: &[u32], out: &mut [f32]) {
    let i = thread::index_1d();
    if i < keys.len() {
        out[i] = table[keys[i] as usize];
    }
}

#[cutile::module]
mod tiles {
    use cutile::core::*;

    /// `c = a · b`. On Hopper it uses TMA, whose descriptors the header makes.
    #[cutile::entry]
    fn matmul(c: &mut Tensor<f32, { [128, 128] }>, a: &Tensor<f16, { [-1, -1] }>, b: &Tensor<f16, { [-1, -1] }>) {
        let (row, column, _) = get_tile_block_id();
        let (a, b) = (a.partition(const_shape![128, 64]), b.partition(const_shape![64, 128]));
        let mut total = constant(0.0f32, const_shape![128, 128]);
        for k in 0..num_tiles(&a, 1) {
            total = mma(a.load([row, k]), b.load([k, column]), total);
        }
        c.store(total);
    }
}
