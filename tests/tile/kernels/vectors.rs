//! Products of a matrix and a vector, which load their matrices early and spread their sums over lanes.

#[cutile::module]
mod vectors {
    use cutile::core::*;

    /// It asks for the vector first, and for the matrix after a check. It writes only after `rounds` more steps.
    #[cutile::entry]
    fn project(
        y: &mut Tensor<i32, { [16] }>,
        x: &Tensor<i32, { [-1] }>,
        matrix: &Tensor<i32, { [-1, -1] }>,
        extra: Option<&Tensor<i32, { [-1] }>>,
        rounds: i32,
    ) {
        let shape = const_shape![16, 256];
        let x = x.load_tile(const_shape![256], [0]).reshape(const_shape![1, 256]).broadcast(shape);
        assert!(rounds >= 0, "{rounds} rounds");
        let mut sums = (matrix.load_tile(shape, [get_tile_block_id().0, 0]) * x).row_sum().reshape(const_shape![16]);
        if let Some(extra) = extra {
            sums = sums + extra.load_tile_like(y);
        }
        for _ in 0..rounds {
            sums = sums * 3;
        }
        y.store(sums);
    }

    /// On a GPU with clusters, each half of the columns has a block.
    #[cutile::entry]
    fn in_halves(y: &mut Tensor<i32, { [16] }>, x: &Tensor<i32, { [-1] }>, matrix: &Tensor<i32, { [-1, -1] }>) {
        let half = |part| {
            let rows = matrix.load_tile(const_shape![16, 128], [get_tile_block_id().0, part]);
            let x = x.load_tile(const_shape![128], [part]).reshape(const_shape![1, 128]);
            (rows * x.broadcast(rows.shape())).row_sum().reshape(const_shape![16])
        };
        y.store(split_reduce(2, half, |a, b| a + b));
    }

    /// In this order of each row, the 16 bytes that a thread loads are those that it must give to the tensor cores.
    fn in_load_order<const N: i32>(rows: Tile<f16, { [2, N, 64] }>) -> Tile<f16, { [2, N, 64] }> {
        let reordered: Tile<f16, { [4 * N, 4, 4, 2] }> =
            permute(rows.reshape(const_shape![4 * N, 4, 4, 2]), const_array![0, 2, 1, 3]);
        reordered.reshape(rows.shape())
    }

    #[cutile::entry]
    fn on_tensor_cores(
        y: &mut Tensor<f32, { [32] }>,
        x: &Tensor<f16, { [2, 1, 64] }>,
        matrix: &Tensor<f16, { [2, -1, 64] }>,
    ) {
        let rows = in_load_order::<32>(matrix.load_tile(const_shape![2, 32, 64], [0, get_tile_block_id().0, 0]));
        let x = in_load_order::<1>(x.load_tile(const_shape![2, 1, 64], [0, 0, 0])).reshape(const_shape![2, 64, 1]);
        let sums = mmaf(rows, x, constant(0.0f32, const_shape![2, 32, 1]));
        y.store(reduce_sum(sums.reshape(const_shape![2, 32]), 0));
    }
}
