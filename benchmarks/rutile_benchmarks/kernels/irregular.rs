//! Safe kernels that go where their data says, and others on narrow numbers, written as a user would write them.

#[cutile::module]
mod irregular {
    use cutile::core::*;

    type Matrix = Tensor<bf16, { [-1, -1] }>;
    type Heads = Tensor<bf16, { [-1, -1, -1] }>;
    type Numbers = Tensor<i32, { [-1] }>;

    fn number(numbers: &Numbers, at: i32) -> i32 {
        tile_to_scalar(numbers.load_tile(const_shape![1], [at]).reshape(const_shape![]))
    }

    /// Multiplies each token by its experts' weights. Row `slot` of `out` is for token `slot / choices`.
    ///
    /// `slots` lists each expert's rows, filled with -1 up to a multiple of `BM`. `owners` gives each block's expert.
    #[cutile::entry]
    fn experts<const BM: i32, const BN: i32>(
        out: &ScatterTensor<bf16, { [-1, -1] }>,
        x: &Matrix,
        weights: &Heads,
        slots: &Numbers,
        owners: &Numbers,
        choices: i32,
    ) {
        let (column, block, _) = get_tile_block_id();
        let (slots, expert) = (slots.load_tile(const_shape![BM], [block]), number(owners, block));
        let tokens = slots.map(move |slot| if slot < 0 { -1 } else { slot / choices.max(1) });
        let mut total = constant(0.0f32, const_shape![BM, BN]);
        for k in 0..ceil_div(x.shape()[1], 64) {
            let part = weights.load_tile(const_shape![1, 64, BN], [expert, k, column]).reshape(const_shape![64, BN]);
            total = mma(x.gather_rows(tokens, const_shape![BM, 64], 64 * k), part, total);
        }
        out.scatter_rows(slots, total.cast(), BN * column);
    }

    /// Adds each token's gradient to its row of the table.
    #[cutile::entry]
    fn embedding_grad<const R: i32, const N: i32>(
        table: &AtomicTensor<f32, { [-1, -1] }>,
        ids: &Tensor<i64, { [-1] }>,
        grads: &Matrix,
    ) {
        let (part, block, _) = get_tile_block_id();
        let grads = grads.load_tile(const_shape![R, N], [block, part]);
        table.scatter_add_rows(ids.load_tile(const_shape![R], [block]), grads.cast(), N * part);
    }

    /// Copies each token's keys to its slot of a paged cache.
    #[cutile::entry]
    fn append<const R: i32, const N: i32>(
        cache: &ScatterTensor<bf16, { [-1, -1] }>,
        slots: &Tensor<i64, { [-1] }>,
        keys: &Matrix,
    ) {
        let (part, block, _) = get_tile_block_id();
        let keys = keys.load_tile(const_shape![R, N], [block, part]);
        cache.scatter_rows(slots.load_tile(const_shape![R], [block]), keys, N * part);
    }

    /// Multiplies 16 rows by int4 weights `[columns, K / 2]`, which have a scale for each group of 128.
    #[cutile::entry]
    fn int4<const BN: i32, const PARTS: i32>(
        out: &mut Tensor<f16, { [16, BN] }>,
        x: &Tensor<f16, { [-1, -1] }>,
        packed: &Tensor<u8, { [-1, -1] }>,
        scales: &Tensor<f16, { [-1, -1] }>,
    ) {
        let ((row, column, _), shape) = (get_tile_block_id(), const_shape![16, BN]);
        let share = ceil_div(scales.shape()[0], PARTS);
        let compute = |part| {
            let mut total = constant(0.0f32, shape);
            for group in part * share..(part + 1) * share {
                let weights: Tile<i4, { [BN, 128] }> = unpack(packed.load_tile(const_shape![BN, 64], [column, group]));
                let inputs = x.load_tile(const_shape![16, 128], [row, group]);
                let scale = scales.load_tile(const_shape![1, BN], [group, column]).cast::<f32>();
                total += mma(inputs, weights.cast().transpose(), constant(0.0f32, shape)) * scale.broadcast(shape);
            }
            total
        };
        out.store(split_reduce(PARTS, compute, |a, b| a + b).cast());
    }

    /// Converts each row of 128 numbers to FP8, with a scale that fills that type's range.
    #[cutile::entry]
    fn quantise<const R: i32>(
        out: &mut Tensor<f8e4m3fn, { [R, 128] }>,
        scales: &mut Tensor<f32, { [R, 1] }>,
        x: &Matrix,
    ) {
        let x = x.load_tile_like(out).cast::<f32>();
        let scale = absf(x).row_max().map(|top| top.max(1e-10) * 448f32.recip());
        out.store((x * (1.0 / scale).broadcast(out.shape())).cast());
        scales.store(scale);
    }
}
