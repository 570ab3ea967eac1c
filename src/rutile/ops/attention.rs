#[cutile::module]
mod attention {
    use core::f32::consts::LOG2_E;
    use cutile::core::*;

    /// Flash attention: `softmax(q · kᵀ · scale) · v`, for `BM` queries a block and `BN` keys at a time.
    ///
    /// The first axis runs over batch and heads. `group` query heads share one head of keys and values. If `CAUSAL`,
    /// the last query sees every key, and each query before it one fewer.
    #[cutile::entry]
    fn attention<E: ElementType, const BM: i32, const BN: i32, const D: i32, const CAUSAL: bool>(
        out: &mut Tensor<E, { [1, BM, D] }>,
        q: &Tensor<E, { [-1, -1, -1] }>,
        k: &Tensor<E, { [-1, -1, -1] }>,
        v: &Tensor<E, { [-1, -1, -1] }>,
        group: i32,
        scale: f32,
    ) {
        let (head, block, _) = get_tile_block_id();
        let (scores_shape, keys) = (const_shape![BM, BN], k.shape()[1]);
        let queries = q.load_tile_like(out).reshape(const_shape![BM, D]);
        let shared_head = head / group;
        let rows = |t: &Tensor<E, { [-1, -1, -1] }>, step| {
            t.load_tile(const_shape![1, BN, D], [shared_head, step, 0]).reshape(const_shape![BN, D])
        };

        // The block's first query sees the keys below `first_sees`.
        let first_sees = if CAUSAL { block * BM + keys - q.shape()[1] + 1 } else { keys };
        let last_sees = if CAUSAL { keys.min(first_sees + BM - 1) } else { keys };
        let sees = iota::<i32, _>(const_shape![BM, 1]) * i32::from(CAUSAL) + first_sees;

        // Scaling after the maximum saves a step, but needs a positive scale. Any other is applied with the mask.
        let (early, scale) = if scale > 0.0 { (1.0, scale * LOG2_E) } else { (scale, LOG2_E) };
        let mut top = constant(f32::MIN, const_shape![BM, 1]);
        let mut sum = constant(0.0f32, const_shape![BM, 1]);
        let mut total = constant(0.0f32, const_shape![BM, D]);
        for step in 0..ceil_div(last_sees, BN) {
            let mut scores = mma(queries, rows(k, step).transpose(), constant(0.0f32, scores_shape));
            if (step + 1) * BN > first_sees || early != 1.0 {
                let key = (iota(const_shape![1, BN]) + step * BN).broadcast(scores_shape);
                scores = select(
                    lt_tile(key, sees.broadcast(scores_shape)),
                    scores * early,
                    constant(f32::NEG_INFINITY, scores_shape),
                );
            }
            let new_top = max_tile(top, scores.row_max() * scale);
            let weights = exp2(scores * scale - new_top.broadcast(scores_shape), ftz::Enabled);
            let shrink = exp2(top - new_top, ftz::Enabled);
            sum = sum * shrink + weights.row_sum();
            total = mma(weights.cast(), rows(v, step), total * shrink.broadcast(total.shape()));
            top = new_top;
        }
        let share = sum.map(|sum| if sum > 0.0 { sum.recip() } else { 0.0 });
        out.store((total * share.broadcast(total.shape())).cast().reshape(const_shape![1, BM, D]));
    }
}
