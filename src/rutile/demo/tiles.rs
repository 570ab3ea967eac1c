//! The demo's Tile kernels: a softmax and a matrix product. Neither needs its tiles to divide the arrays.

#[cutile::module]
mod tiles {
    use cutile::core::*;

    #[cutile::entry]
    fn softmax(out: &mut Tensor<f32, { [4, 128] }>, x: &Tensor<f32, { [-1, -1] }>) {
        assert!(x.shape()[1] <= 128, "a row must fit one tile");
        let x = x.load_tile_like(out).padded(f32::NEG_INFINITY);
        let weights = exp(x - x.row_max().broadcast(x.shape()));
        out.store(weights / weights.row_sum().broadcast(x.shape()));
    }

    #[cutile::entry]
    fn matmul(c: &mut Tensor<f32, { [64, 64] }>, a: &Tensor<f16, { [-1, -1] }>, b: &Tensor<f16, { [-1, -1] }>) {
        let (row, column, _) = get_tile_block_id();
        let (a, b) = (a.partition(const_shape![64, 32]), b.partition(const_shape![32, 64]));
        let mut total = constant(0.0f32, const_shape![64, 64]);
        for k in 0..num_tiles(&a, 1) {
            total = mma(a.load([row, k]), b.load([k, column]), total);
        }
        c.store(total);
    }
}
