#[cutile::module]
mod kernels {
    use cutile::core::*;

    #[cutile::entry]
    fn product<E: ElementType, const M: i32, const N: i32, const K: i32>(
        c: &mut Tensor<f32, { [M, N] }>,
        a: &Tensor<E, { [-1, -1] }>,
        b: &Tensor<E, { [-1, -1] }>,
    ) {
        let (row, column, _) = get_tile_block_id();
        let (a, b) = (a.partition(const_shape![M, K]), b.partition(const_shape![K, N]));
        let mut sum = constant(0.0f32, c.shape());
        for k in 0..num_tiles(&a, 1) {
            sum = mmaf(a.load([row, k]), b.load([k, column]), sum);
        }
        c.store(sum);
    }

    /// Its accumulator starts from memory, is scaled in each step, and becomes the factor of another product.
    #[cutile::entry]
    fn chained(c: &mut Tensor<f32, { [16, 32] }>, a: &Tensor<f16, { [16, -1] }>, b: &Tensor<f16, { [32, -1] }>) {
        let (a, b) = (a.partition(const_shape![16, 32]), b.partition(const_shape![32, 32]));
        let mut sum = c.load();
        for k in 0..num_tiles(&a, 1) {
            sum = mmaf(a.load([0, k]), b.load([0, k]).transpose(), sum * 0.5);
        }
        c.store(mmaf(sum.cast::<f16>(), b.load([0, 0]), sum));
    }

    /// Where a device has several shapes, its two products take different ones.
    #[cutile::entry]
    fn narrowing(c: &mut Tensor<f32, { [32, 8] }>, a: &Tensor<f16, { [32, 32] }>) {
        let (square, thin) = (a.load_tile(const_shape![32, 32], [0, 0]), a.load_tile(const_shape![32, 8], [0, 0]));
        let first = mmaf(square, square, constant(0.0f32, square.shape()));
        let sum = mmaf(first.cast::<f16>(), thin, c.load());
        c.store(sum);
    }

    /// Two stages of its factors take all of 32 KiB, and its sums need shuffles.
    #[cutile::entry]
    fn crowded(c: &mut Tensor<f32, { [32, 1] }>, a: &Tensor<f32, { [32, -1] }>, b: &Tensor<f32, { [-1, 32] }>) {
        let (a, b) = (a.partition(const_shape![32, 64]), b.partition(const_shape![64, 32]));
        let mut sum = constant(0.0f32, const_shape![32, 32]);
        for k in 0..num_tiles(&a, 1) {
            sum = mmaf(a.load([0, k]), b.load([k, 0]), sum);
        }
        c.store(sum.row_sum());
    }

    #[cutile::entry]
    fn bytes<E: ElementType>(
        c: &mut Tensor<i32, { [2, 16, 16] }>,
        a: &Tensor<E, { [2, 16, 32] }>,
        b: &Tensor<E, { [2, 32, 16] }>,
    ) {
        let (a, b) = (a.load_tile(const_shape![2, 16, 32], [0; 3]), b.load_tile(const_shape![2, 32, 16], [0; 3]));
        let sum = mmaf(a, b, c.load());
        c.store(sum);
    }
}
