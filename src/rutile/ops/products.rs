#[cutile::module]
mod products {
    use core::ops::Range;
    use cutile::core::*;

    type Batch<E> = Tensor<E, { [-1, -1, -1] }>;

    /// Counts the tiles of `a` along K.
    fn step_count<E: ElementType, const BM: i32, const BK: i32>(a: &Batch<E>) -> i32 {
        num_tiles(&a.partition(const_shape![1, BM, BK]), 2)
    }

    /// Sums the products for one tile of the result, over some steps along K.
    fn product<E: ElementType, const BM: i32, const BN: i32, const BK: i32>(
        a: &Batch<E>,
        b: &Batch<E>,
        (batch, row, column): (i32, i32, i32),
        steps: Range<i32>,
    ) -> Tile<f32, { [1, BM, BN] }> {
        let (a, b) = (a.partition(const_shape![1, BM, BK]), b.partition(const_shape![1, BK, BN]));
        let mut accumulator = constant(0.0f32, const_shape![1, BM, BN]);
        for k in steps {
            accumulator = mmaf(a.load([batch, row, k]), b.load([batch, k, column]), accumulator);
        }
        accumulator
    }

    /// Computes `c = a · b` for each matrix of a batch.
    #[cutile::entry]
    fn matmul<E: ElementType, const BM: i32, const BN: i32, const BK: i32>(
        c: &mut Tensor<E, { [1, BM, BN] }>,
        a: &Tensor<E, { [-1, -1, -1] }>,
        b: &Tensor<E, { [-1, -1, -1] }>,
    ) {
        c.store(product::<E, BM, BN, BK>(a, b, get_tile_block_id(), 0..step_count::<E, BM, BK>(a)).cast());
    }

    /// Does the same for tiles whose width is no power of two. They may fill the GPU more evenly.
    #[cutile::entry]
    fn wide_matmul<E: ElementType, const BM: i32, const BN: i32, const EXTRA: i32, const BK: i32>(
        c: &mut Tensor<E, { [1, BM, BN + EXTRA] }>,
        a: &Tensor<E, { [-1, -1, -1] }>,
        b: &Tensor<E, { [-1, -1, -1] }>,
    ) {
        let (batch, row, column) = get_tile_block_id();
        let start = column * (BN + EXTRA);
        let mut left = constant(0.0f32, const_shape![1, BM, BN]);
        let mut right = constant(0.0f32, const_shape![1, BM, EXTRA]);
        for k in 0..step_count::<E, BM, BK>(a) {
            let factor = a.load_tile(const_shape![1, BM, BK], [batch, row, k]);
            left = mmaf(factor, b.load_at(const_shape![1, BK, BN], [batch, k * BK, start]), left);
            right = mmaf(factor, b.load_at(const_shape![1, BK, EXTRA], [batch, k * BK, start + BN]), right);
        }
        c.partition_mut(left.shape()).store(left.cast(), [0, 0, 0]);
        c.partition_mut(right.shape()).store(right.cast(), [0, 0, BN / EXTRA]);
    }

    /// Does the same with K split into `PARTS`, which run side by side.
    #[cutile::entry]
    fn split_matmul<E: ElementType, const BM: i32, const BN: i32, const BK: i32, const PARTS: i32>(
        c: &mut Tensor<E, { [1, BM, BN] }>,
        a: &Tensor<E, { [-1, -1, -1] }>,
        b: &Tensor<E, { [-1, -1, -1] }>,
    ) {
        let (place, steps) = (get_tile_block_id(), step_count::<E, BM, BK>(a));
        let share = ceil_div(steps, PARTS);
        let compute = |part| product::<E, BM, BN, BK>(a, b, place, part * share..steps.min((part + 1) * share));
        c.store(split_reduce(PARTS, compute, |x, y| x + y).cast());
    }

    /// Writes the products over each `share` of the steps along K to a workspace, for any number of parts.
    #[cutile::entry]
    fn matmul_parts<E: ElementType, const BM: i32, const BN: i32, const BK: i32>(
        parts: &mut Tensor<f32, { [1, 1, BM, BN] }>,
        a: &Tensor<E, { [-1, -1, -1] }>,
        b: &Tensor<E, { [-1, -1, -1] }>,
        share: i32,
    ) {
        let ([part, batch, row, column], steps) = (parts.slab_index(), step_count::<E, BM, BK>(a));
        let own = product::<E, BM, BN, BK>(a, b, (batch, row, column), part * share..steps.min((part + 1) * share));
        parts.store(own.reshape(parts.shape()));
    }

    /// Multiplies each matrix by a vector, given as a row. The tensor cores would waste most of their work.
    #[cutile::entry]
    fn split_matvec<E: ElementType, const R: i32, const BK: i32, const PARTS: i32>(
        c: &mut Tensor<E, { [1, R, 1] }>,
        matrix: &Batch<E>,
        vector: &Batch<E>,
    ) {
        let ((batch, row, _), shape) = (get_tile_block_id(), const_shape![1, R, BK]);
        let compute = |part: i32| -> Tile<f32, { [1, R, 1] }> {
            let mut products = constant(0.0f32, shape);
            for k in (part..step_count::<E, R, BK>(matrix)).step_by(PARTS as usize) {
                let factors = vector.load_tile(const_shape![1, 1, BK], [batch, 0, k]).cast::<f32>();
                products += matrix.load_tile(shape, [batch, row, k]).cast::<f32>() * factors.broadcast(shape);
            }
            reduce_sum(products, 2)
        };
        c.store(split_reduce(PARTS, compute, |x, y| x + y).cast());
    }

    /// Copies a batch of matrices to one with longer rows, and fills those up with zeros.
    #[cutile::entry]
    fn pad_rows<E: ElementType, const R: i32, const N: i32>(out: &mut Tensor<E, { [1, R, N] }>, x: &Batch<E>) {
        out.store(x.load_tile_like(out).padded(convert_scalar(0.0f32)));
    }
}
