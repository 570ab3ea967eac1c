//! Flash attention, `softmax(q · kᵀ · scale) · v`, and its gradients.
//!
//! Inputs are `[batch, heads, positions, size]`, and an output's first axis runs over batch and heads. Several heads of
//! queries may share one of keys and values. A tile has `BM` queries or `BN` keys. If `CAUSAL`, the last query sees
//! every key, and each query before it one fewer.
//!
//! A block can add only to its own slab, so the gradients take two kernels that each work out the weights again: one
//! for a tile of queries, and then one for a tile of keys. No sum depends on the order in which blocks run.

#[cutile::module]
mod attention {
    use core::f32::consts::{LN_2, LOG2_E};
    use cutile::core::*;

    type Heads<E> = Tensor<E, { [-1, -1, -1, -1] }>;
    type ByQuery = Tensor<f32, { [-1, -1] }>;

    /// One head of one sequence.
    #[derive(Clone, Copy)]
    struct Head(i32, i32);

    impl Head {
        fn of_block<E: ElementType>(heads: &Heads<E>) -> Self {
            let (number, count) = (get_tile_block_id().0, heads.shape()[1]);
            Self(number / count, number % count)
        }

        fn rows<E: ElementType, const R: i32, const D: i32>(self, of: &Heads<E>, tile: i32) -> Tile<E, { [R, D] }> {
            of.load_tile(const_shape![1, 1, R, D], [self.0, self.1, tile, 0]).reshape(const_shape![R, D])
        }
    }

    /// The keys that this block's queries see.
    struct Sight<const BM: i32, const BN: i32, const CAUSAL: bool> {
        head: Head,
        /// The first query sees the keys below this.
        first: i32,
        tiles: i32,
    }

    impl<const BM: i32, const BN: i32, const CAUSAL: bool> Sight<BM, BN, CAUSAL> {
        fn new<E: ElementType>(q: &Heads<E>, k: &Heads<E>) -> Self {
            let (Head(batch, head), keys) = (Head::of_block(q), k.shape()[2]);
            let first = if CAUSAL { get_tile_block_id().1 * BM + keys - q.shape()[2] + 1 } else { keys };
            let last = if CAUSAL { keys.min(first + BM - 1) } else { keys };
            Self { head: Head(batch, head / (q.shape()[1] / k.shape()[1])), first, tiles: ceil_div(last, BN) }
        }

        fn is_partial(&self, tile: i32) -> bool {
            (tile + 1) * BN > self.first
        }

        fn hide(&self, tile: i32, values: Tile<f32, { [BM, BN] }>, filler: f32) -> Tile<f32, { [BM, BN] }> {
            let shape = const_shape![BM, BN];
            let sees = iota::<i32, _>(const_shape![BM, 1]) * i32::from(CAUSAL) + self.first;
            let key = iota(const_shape![1, BN]) + tile * BN;
            select(lt_tile(key.broadcast(shape), sees.broadcast(shape)), values, constant(filler, shape))
        }
    }

    /// Gives the logarithm of each query's sum of exponentials.
    fn attend<E: ElementType, const BM: i32, const BN: i32, const D: i32, const CAUSAL: bool>(
        out: &mut Tensor<E, { [1, BM, D] }>,
        (q, k, v): (&Heads<E>, &Heads<E>, &Heads<E>),
        scale: f32,
    ) -> Tile<f32, { [BM, 1] }> {
        let (sight, shape) = (Sight::<BM, BN, CAUSAL>::new(q, k), const_shape![BM, BN]);
        let queries = Head::of_block(q).rows::<E, BM, D>(q, get_tile_block_id().1);

        // Scaling after the maximum saves a step, but needs a positive scale. Any other is applied with the mask.
        let (early, scale) = if scale > 0.0 { (1.0, scale * LOG2_E) } else { (scale, LOG2_E) };
        let mut top = constant(f32::MIN, const_shape![BM, 1]);
        let mut sum = constant(0.0f32, const_shape![BM, 1]);
        let mut total = constant(0.0f32, const_shape![BM, D]);
        for tile in 0..sight.tiles {
            let mut scores = mma(queries, sight.head.rows::<E, BN, D>(k, tile).transpose(), constant(0.0f32, shape));
            if sight.is_partial(tile) || early != 1.0 {
                scores = sight.hide(tile, scores * early, f32::NEG_INFINITY);
            }
            let new_top = max_tile(top, scores.row_max() * scale);
            let weights = exp2(scores * scale - new_top.broadcast(shape), ftz::Enabled);
            let shrink = exp2(top - new_top, ftz::Enabled);
            sum = sum * shrink + weights.row_sum();
            total = mma(weights.cast::<E>(), sight.head.rows(v, tile), total * shrink.broadcast(total.shape()));
            top = new_top;
        }
        let share = sum.map(|sum| if sum > 0.0 { sum.recip() } else { 0.0 });
        out.store((total * share.broadcast(total.shape())).cast().reshape(const_shape![1, BM, D]));
        (top + log2(sum)) * LN_2
    }

    #[cutile::entry]
    fn attention<E: ElementType, const BM: i32, const BN: i32, const D: i32, const CAUSAL: bool>(
        out: &mut Tensor<E, { [1, BM, D] }>,
        q: &Tensor<E, { [-1, -1, -1, -1] }>,
        k: &Tensor<E, { [-1, -1, -1, -1] }>,
        v: &Tensor<E, { [-1, -1, -1, -1] }>,
        scale: f32,
    ) {
        attend::<E, BM, BN, D, CAUSAL>(out, (q, k, v), scale);
    }

    #[cutile::entry]
    fn attention_with_lse<E: ElementType, const BM: i32, const BN: i32, const D: i32, const CAUSAL: bool>(
        out: &mut Tensor<E, { [1, BM, D] }>,
        lse: &mut Tensor<f32, { [1, BM] }>,
        q: &Tensor<E, { [-1, -1, -1, -1] }>,
        k: &Tensor<E, { [-1, -1, -1, -1] }>,
        v: &Tensor<E, { [-1, -1, -1, -1] }>,
        scale: f32,
    ) {
        lse.store(attend::<E, BM, BN, D, CAUSAL>(out, (q, k, v), scale).reshape(const_shape![1, BM]));
    }

    /// Also gives the next kernel two numbers for each query: its `level`, which is `lse` to the base 2, and the
    /// weighted `mean` of the gradients of its weights.
    #[cutile::entry]
    fn attention_grad_q<E: ElementType, const BM: i32, const BN: i32, const D: i32, const CAUSAL: bool>(
        grad_q: &mut Tensor<E, { [1, BM, D] }>,
        levels: &mut Tensor<f32, { [1, BM] }>,
        means: &mut Tensor<f32, { [1, BM] }>,
        grad: &Tensor<E, { [-1, -1, -1, -1] }>,
        q: &Tensor<E, { [-1, -1, -1, -1] }>,
        k: &Tensor<E, { [-1, -1, -1, -1] }>,
        v: &Tensor<E, { [-1, -1, -1, -1] }>,
        out: &Tensor<E, { [-1, -1, -1, -1] }>,
        lse: &Tensor<f32, { [-1, -1] }>,
        scale: f32,
    ) {
        let (sight, shape) = (Sight::<BM, BN, CAUSAL>::new(q, k), const_shape![BM, BN]);
        let own = |of| Head::of_block(q).rows::<E, BM, D>(of, get_tile_block_id().1);
        let (queries, grads) = (own(q), own(grad));
        let mean = (grads.cast::<f32>() * own(out).cast::<f32>()).row_sum();
        let level = lse.load_tile_like(levels).reshape(const_shape![BM, 1]) * LOG2_E;
        levels.store(level.reshape(const_shape![1, BM]));
        means.store(mean.reshape(const_shape![1, BM]));

        let mut total = constant(0.0f32, const_shape![BM, D]);
        for tile in 0..sight.tiles {
            let (keys, values) = (sight.head.rows::<E, BN, D>(k, tile), sight.head.rows::<E, BN, D>(v, tile));
            let scores = mma(queries, keys.transpose(), constant(0.0f32, shape));
            let grad_weights = mma(grads, values.transpose(), constant(0.0f32, shape));
            let mut weights = exp2(scores * (scale * LOG2_E) - level.broadcast(shape), ftz::Enabled);
            if sight.is_partial(tile) {
                weights = sight.hide(tile, weights, 0.0);
            }
            total = mma((weights * (grad_weights - mean.broadcast(shape))).cast(), keys, total);
        }
        grad_q.store((total * scale).cast().reshape(const_shape![1, BM, D]));
    }

    /// Its weights are transposed, so that they can be the left side of a product without leaving their registers.
    /// A query past the end adds nothing, since its gradient and its mean are zero.
    #[cutile::entry]
    fn attention_grad_kv<E: ElementType, const BM: i32, const BN: i32, const D: i32, const CAUSAL: bool>(
        grad_k: &mut Tensor<E, { [1, BN, D] }>,
        grad_v: &mut Tensor<E, { [1, BN, D] }>,
        grad: &Tensor<E, { [-1, -1, -1, -1] }>,
        q: &Tensor<E, { [-1, -1, -1, -1] }>,
        k: &Tensor<E, { [-1, -1, -1, -1] }>,
        v: &Tensor<E, { [-1, -1, -1, -1] }>,
        levels: &Tensor<f32, { [-1, -1] }>,
        means: &Tensor<f32, { [-1, -1] }>,
        scale: f32,
    ) {
        let ((number, block, _), own, shape) = (get_tile_block_id(), Head::of_block(k), const_shape![BN, BM]);
        let (keys, values) = (own.rows::<E, BN, D>(k, block), own.rows::<E, BN, D>(v, block));
        let (group, count) = (q.shape()[1] / k.shape()[1], q.shape()[2]);
        // The block's first key is seen by the queries from this one on.
        let seen_from = if CAUSAL { block * BN + count - k.shape()[2] } else { 0 };
        let tiles = seen_from.max(0) / BM..ceil_div(count, BM);

        let mut for_keys = constant(0.0f32, const_shape![BN, D]);
        let mut for_values = for_keys;
        let (mut member, mut tile) = (0, tiles.start);
        for _ in 0..group * (tiles.end - tiles.start) {
            let head = Head(own.0, own.1 * group + member);
            let (queries, grads) = (head.rows::<E, BM, D>(q, tile), head.rows::<E, BM, D>(grad, tile));
            let row =
                |of: &ByQuery| of.load_tile(const_shape![1, BM], [number * group + member, tile]).broadcast(shape);
            let (level, mean) = (row(levels), row(means));
            let scores = mma(keys, queries.transpose(), constant(0.0f32, shape));
            let grad_weights = mma(values, grads.transpose(), constant(0.0f32, shape));
            let mut weights = exp2(scores * (scale * LOG2_E) - level, ftz::Enabled);
            if CAUSAL && tile * BM < seen_from + BN - 1 {
                let query = (iota::<i32, _>(const_shape![1, BM]) + tile * BM).broadcast(shape);
                let first = (iota(const_shape![BN, 1]) + seen_from).broadcast(shape);
                weights = select(ge_tile(query, first), weights, constant(0.0, shape));
            }
            let grad_scores = (weights * (grad_weights - mean)).cast();
            for_values = mma(weights.cast(), grads, for_values);
            for_keys = mma(grad_scores, queries, for_keys);
            (member, tile) = if tile + 1 == tiles.end { (member + 1, tiles.start) } else { (member, tile + 1) };
        }
        grad_k.store((for_keys * scale).cast().reshape(const_shape![1, BN, D]));
        grad_v.store(for_values.cast().reshape(const_shape![1, BN, D]));
    }
}
