//! The Tile kernels of the conformance suite. `tile.py` says what each must give.

#[cutile::module]
mod tile {
    use cutile::core::*;

    type Matrix<E> = Tensor<E, { [-1, -1] }>;

    #[cutile::entry]
    fn centred_sums(out: &mut Tensor<i32, { [8, 512] }>, x: &Matrix<i32>) {
        let rows = x.load_tile_like(out);
        let greatest = rows.padded(i32::MIN).row_max().broadcast(rows.shape());
        out.store(scan_sum(rows, 1, reverse::Forward, 0) - greatest);
    }

    #[cutile::entry]
    fn sorted_columns(out: &mut Tensor<f32, { [32, 128] }>, x: &Matrix<f32>) {
        let columns = x.load_tile(const_shape![128, 32], [0, get_tile_block_id().0]).padded(f32::INFINITY);
        out.store(columns.transpose().sort(1, direction::Ascending));
    }

    #[cutile::entry]
    fn round_trip<E: ElementType>(out: &mut Tensor<f32, { [1024] }>, x: &Tensor<f32, { [-1] }>) {
        out.store(x.load_tile_like(out).cast::<E>().cast());
    }

    #[cutile::entry]
    fn product<E: ElementType, T: ElementType, const BM: i32, const BN: i32, const BK: i32>(
        c: &mut Tensor<T, { [BM, BN] }>,
        a: &Matrix<E>,
        b: &Matrix<E>,
    ) {
        let (row, column, _) = get_tile_block_id();
        let (a, b) = (a.partition(const_shape![BM, BK]), b.partition(const_shape![BK, BN]));
        let mut total = constant(T::ZERO, c.shape());
        for k in 0..num_tiles(&a, 1) {
            total = mma(a.load([row, k]), b.load([k, column]), total);
        }
        c.store(total);
    }
}
