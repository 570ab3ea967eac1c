//! The kernels of GPT-2. They store `E`, and compute in `f32`.
//!
//! The position of the newest token is in an array, so that every step of decoding makes the very same launches.

#[cutile::module]
mod gpt2 {
    use cutile::core::*;

    type Vector<E> = Tensor<E, { [-1] }>;
    type Matrix<E> = Tensor<E, { [-1, -1] }>;

    /// What becomes of a layer's `x · weightᵀ + bias`.
    #[derive(Clone, Copy)]
    pub enum Finish {
        Store,
        Gelu,
        Add,
    }

    impl Finish {
        fn apply<E: ElementType, S: Dims>(self, out: &mut Tensor<E, S>, y: Tile<f32, S>) {
            let y = match self {
                Finish::Store => y,
                Finish::Gelu => y.map(|y| 0.5 * y * (1.0 + (0.797_884_6 * (y + 0.044715 * y * y * y)).tanh())),
                Finish::Add => y + out.load().cast::<f32>(),
            };
            out.store(y.cast());
        }
    }

    fn element(vector: &Vector<i32>, index: i32) -> i32 {
        tile_to_scalar(vector.partition(const_shape![1]).load([index]).reshape(const_shape![]))
    }

    fn row<E: ElementType, const N: i32>(vector: &Vector<E>, tile: i32) -> Tile<f32, { [1, N] }> {
        vector.load_tile(const_shape![N], [tile]).reshape(const_shape![1, N]).cast()
    }

    /// Row `r` is for the token at `position + r`.
    #[cutile::entry]
    fn embed<E: ElementType>(
        x: &mut Tensor<E, { [1, 256] }>,
        text: &Tensor<i32, { [-1] }>,
        position: &Tensor<i32, { [-1] }>,
        tokens: &Tensor<E, { [-1, -1] }>,
        places: &Tensor<E, { [-1, -1] }>,
    ) {
        let (row, column, _) = get_tile_block_id();
        let place = element(position, 0) + row;
        let look_up = |table: &Matrix<E>, index| table.partition(const_shape![1, 256]).load([index, column]);
        x.store(look_up(tokens, element(text, place)) + look_up(places, place));
    }

    /// A layer for the many rows of a prompt, on tensor cores.
    #[cutile::entry]
    fn linear<E: ElementType, const BK: i32>(
        out: &mut Tensor<E, { [64, 64] }>,
        x: &Tensor<E, { [-1, -1] }>,
        weight: &Tensor<E, { [-1, -1] }>,
        bias: &Tensor<E, { [-1] }>,
        finish: Finish,
    ) {
        let (down, across, _) = get_tile_block_id();
        let (x, weight) = (x.partition(const_shape![64, BK]), weight.partition(const_shape![64, BK]));
        let mut total = row::<E, 64>(bias, across).broadcast(const_shape![64, 64]);
        for k in 0..num_tiles(&x, 1) {
            total = mma(x.load([down, k]), weight.load([across, k]).transpose(), total);
        }
        finish.apply(out, total);
    }

    /// A layer for one row. Its time goes in reading the weights, so a block asks for all of its own at once, first.
    fn project<E: ElementType, const R: i32, const K: i32>(
        weight: &Matrix<E>,
        bias: &Vector<E>,
        x: impl FnOnce() -> Tile<f32, { [1, K] }>,
    ) -> Tile<f32, { [R] }> {
        let (block, shape) = (get_tile_block_id().0, const_shape![R, K]);
        assert!(weight.shape()[1] <= K, "a row of weights must fit one tile");
        let (weight, bias) = (weight.load_tile(shape, [block, 0]), bias.load_tile(const_shape![R], [block]));
        let x = x().broadcast(shape);
        (weight.cast::<f32>() * x).row_sum().reshape(const_shape![R]) + bias.cast::<f32>()
    }

    #[cutile::entry]
    fn linear_row<E: ElementType, const R: i32, const K: i32>(
        out: &mut Tensor<E, { [R] }>,
        x: &Tensor<E, { [-1] }>,
        weight: &Tensor<E, { [-1, -1] }>,
        bias: &Tensor<E, { [-1] }>,
        finish: Finish,
    ) {
        finish.apply(out, project::<E, R, K>(weight, bias, || row(x, 0)));
    }

    /// Each block works out the layer norm for itself, which is quicker than a launch.
    #[cutile::entry]
    fn norm_and_linear_row<E: ElementType, const R: i32, const K: i32>(
        out: &mut Tensor<E, { [R] }>,
        x: &Tensor<E, { [-1] }>,
        norm_weight: &Tensor<E, { [-1] }>,
        norm_bias: &Tensor<E, { [-1] }>,
        epsilon: f32,
        weight: &Tensor<E, { [-1, -1] }>,
        bias: &Tensor<E, { [-1] }>,
        finish: Finish,
    ) {
        let length = x.shape()[0] as f32;
        let mean = |x: Tile<f32, { [1, K] }>| (x.row_sum() / length).broadcast(const_shape![1, K]);
        let norm = || {
            let (x, gain, shift) = (row::<E, K>(x, 0), row::<E, K>(norm_weight, 0), row::<E, K>(norm_bias, 0));
            let x = (x - mean(x)).padded(0.0);
            x * rsqrt(mean(x * x) + epsilon, ftz::Disabled) * gain + shift
        };
        finish.apply(out, project::<E, R, K>(weight, bias, norm));
    }

    #[cutile::entry]
    fn copy<E: ElementType, const D: i32>(to: &mut Tensor<E, { [1, 32, D] }>, from: &Tensor<E, { [-1, -1, -1] }>) {
        to.store(from.load_tile_like(to));
    }

    /// Adds the newest token to the cache, and has it attend to all that is there. Each block owns one head's cache.
    #[cutile::entry]
    fn attend<E: ElementType, const N: i32, const D: i32>(
        out: &mut Tensor<E, { [1, D] }>,
        keys: &mut Tensor<E, { [1, -1, D] }>,
        values: &mut Tensor<E, { [1, -1, D] }>,
        qkv: &Tensor<E, { [3, -1, D] }>,
        position: &Tensor<i32, { [-1] }>,
    ) {
        let (place, one, shape) = (element(position, 0), const_shape![1, 1, D], const_shape![N, D]);
        let [query, key, value] = [0, 1, 2].map(|part| qkv.load_tile(one, [part, get_tile_block_id().0, 0]));
        keys.partition_mut(one).store(key, [0, place, 0]);
        values.partition_mut(one).store(value, [0, place, 0]);

        let query = (query.cast::<f32>() / (D as f32).sqrt()).reshape(const_shape![1, D]).broadcast(shape);
        let mut top = constant(f32::MIN, const_shape![1, 1]);
        let mut sum = constant(0.0f32, const_shape![1, 1]);
        let mut total = constant(0.0f32, const_shape![1, D]);
        for tile in 0..place / N + 1 {
            let rows = |cache: &Tensor<E, { [1, -1, D] }>| cache.load_tile(const_shape![1, N, D], [0, tile, 0]);
            let (keys, values) = (rows(keys).reshape(shape), rows(values).reshape(shape));
            let column = const_shape![N, 1];
            let is_seen = le_tile(iota(column) + tile * N, constant(place, column));
            let scores = select(is_seen, (keys.cast::<f32>() * query).row_sum(), constant(f32::NEG_INFINITY, column));
            let new_top = max_tile(top, reduce_max(scores, 0));
            let (weights, shrink) = (exp(scores - new_top.broadcast(column)), exp(top - new_top));
            let mixed: Tile<f32, { [1, D] }> = reduce_sum(values.cast::<f32>() * weights.broadcast(shape), 0);
            let added: Tile<f32, { [1, 1] }> = reduce_sum(weights, 0);
            (top, sum, total) = (new_top, sum * shrink + added, total * shrink.broadcast(total.shape()) + mixed);
        }
        out.store((total / sum.broadcast(total.shape())).cast());
    }

    /// Moves on by one position, and puts the likeliest token there: the first, if several tie. It is one block.
    #[cutile::entry(optimization_hints = (sm_90 = (num_worker_warps_per_cta = 32)))]
    fn choose<E: ElementType>(
        text: &mut Tensor<i32, { [-1] }>,
        position: &mut Tensor<i32, { [1] }>,
        logits: &Tensor<E, { [-1] }>,
    ) {
        const N: i32 = 8192;
        let (shape, one) = (const_shape![N], const_shape![1]);
        let logits = logits.partition(shape).with_padding(convert_scalar(f32::NEG_INFINITY));
        let (mut best, mut token) = (constant(f32::NEG_INFINITY, shape), constant(0, shape));
        for tile in 0..num_tiles(&logits, 0) {
            let next = logits.load([tile]).cast::<f32>();
            token = select(gt_tile(next, best), iota(shape) + tile * N, token);
            best = max_tile(best, next);
        }
        let top: Tile<f32, { [1] }> = reduce_max(best, 0);
        let chosen = reduce_min(select(eq_tile(best, top.broadcast(shape)), token, constant(i32::MAX, shape)), 0);
        let place = position.load() + 1;
        position.store(place);
        text.partition_mut(one).store(chosen, [tile_to_scalar(place.reshape(const_shape![]))]);
    }
}
