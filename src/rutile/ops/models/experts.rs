//! A mixture of experts: the choice of each token's experts, and the products with their weights.
//!
//! Choice `j` of token `t` has the *slot* `t * k + j`. The slots are listed expert by expert, and each expert's part is
//! filled with -1 up to a whole number of tiles. So every tile of the list has one expert, its *owner*.

#[cutile::module]
mod experts {
    use crate::layers::layers::element;
    use crate::rows::rows::exp_fast;
    use cutile::core::*;

    type Matrix<E> = Tensor<E, { [-1, -1] }>;

    fn softmax<const R: i32, const N: i32>(x: Tile<f32, { [R, N] }>) -> Tile<f32, { [R, N] }> {
        let powers = exp_fast(x - x.row_max().broadcast(x.shape())).padded(0.0);
        powers / powers.row_sum().broadcast(x.shape())
    }

    fn load_logits<E: ElementType, const R: i32, const N: i32>(logits: &Matrix<E>) -> Tile<f32, { [R, N] }> {
        logits.load_tile(const_shape![R, N], [get_tile_block_id().0, 0]).cast().padded(f32::NEG_INFINITY)
    }

    /// Chooses the `k` experts with the greatest logits. Their weights are a softmax over them, or over all experts.
    #[cutile::entry]
    fn route<E: ElementType, const R: i32, const N: i32, const K: i32>(
        weights: &mut Tensor<f32, { [R, K] }>,
        experts: &mut Tensor<i32, { [R, K] }>,
        logits: &Tensor<E, { [-1, -1] }>,
        k: i32,
        normalize: bool,
    ) {
        let (x, shape) = (load_logits::<E, R, N>(logits), const_shape![R, K]);
        let (best, chosen) = x.top_k(1, direction::Descending, shape);
        let is_wanted = lt_tile(iota::<i32, _>(const_shape![1, K]).broadcast(shape), constant(k, shape));
        let top = x.row_max();
        let powers = select(is_wanted, exp_fast(best - top.broadcast(shape)), constant(0.0, shape));
        let sum = if normalize { powers.row_sum() } else { exp_fast(x - top.broadcast(x.shape())).row_sum() };
        weights.store(powers / sum.broadcast(shape));
        experts.store(chosen);
    }

    #[cutile::entry]
    fn route_grad<E: ElementType, const R: i32, const N: i32>(
        grad_logits: &mut Tensor<E, { [R, N] }>,
        grad: &Tensor<f32, { [-1, -1] }>,
        logits: &Tensor<E, { [-1, -1] }>,
        experts: &Tensor<i32, { [-1, -1] }>,
        normalize: bool,
    ) {
        let (block, shape, x) = (get_tile_block_id().0, const_shape![R, N], load_logits::<E, R, N>(logits));
        let mut counted = if normalize { constant(f32::NEG_INFINITY, shape) } else { x };
        let mut spread = constant(0.0f32, shape);
        for choice in 0..experts.shape()[1] {
            let expert = experts.load_tile(const_shape![R, 1], [block, choice]).broadcast(shape);
            let is_chosen = eq_tile(expert, iota(const_shape![1, N]).broadcast(shape));
            counted = select(is_chosen, x, counted);
            spread = select(is_chosen, grad.load_tile(const_shape![R, 1], [block, choice]).broadcast(shape), spread);
        }
        let weights = softmax(counted);
        grad_logits.store((weights * (spread - (weights * spread).row_sum().broadcast(shape))).cast());
    }

    /// Gives 1 for each slot of a step that goes to this block's expert, and otherwise 0.
    fn is_own<I: ElementType>(experts: &Tensor<I, { [-1] }>, step: i32) -> Tile<i32, { [2048] }> {
        let own = i64::from(get_tile_block_id().0);
        experts.load_tile(const_shape![2048], [step]).cast().map(move |expert: i64| i32::from(expert == own)).padded(0)
    }

    fn sum(tile: Tile<i32, { [2048] }>) -> i32 {
        let sum: Tile<i32, { [1] }> = reduce_sum(tile, 0);
        tile_to_scalar(sum.reshape(const_shape![]))
    }

    /// Counts the slots of each expert.
    #[cutile::entry]
    fn count_slots<I: ElementType>(counts: &mut Tensor<i32, { [1] }>, experts: &Tensor<I, { [-1] }>, count: i64) {
        let mut total = constant(0, const_shape![2048]);
        for step in 0..ceil_div(experts.shape()[0], 2048) {
            experts.load_tile(const_shape![2048], [step]).cast().map(move |expert: i64| {
                assert!((0..count).contains(&expert), "the expert {expert} is not one of the {count} experts");
                expert
            });
            total = total + is_own(experts, step);
        }
        counts.store(constant(sum(total), const_shape![1]));
    }

    /// Lists one expert's slots, in order. One more block marks the tiles that are left over with its own number.
    #[cutile::entry]
    fn list_slots<I: ElementType>(
        slots: &ScatterTensor<i32, { [-1] }>,
        owners: &ScatterTensor<i32, { [-1] }>,
        experts: &Tensor<I, { [-1] }>,
        counts: &Tensor<i32, { [-1] }>,
        height: i32,
    ) {
        let (own, shape) = (get_tile_block_id().0, const_shape![2048]);
        let first = sum((counts.narrow(0, 0, own).load_tile(shape, [0]) + (height - 1)) / height);
        let mut next = first * height;
        for step in 0..ceil_div(experts.shape()[0], 2048) {
            let marks = is_own(experts, step);
            let places = (scan_sum(marks, 0, reverse::Forward, 0) + next) * marks - 1;
            slots.scatter([places], iota::<i32, _>(shape) + step * 2048);
            next += sum(marks);
        }
        let end = if own < counts.shape()[0] { ceil_div(next, height) } else { owners.shape()[0] };
        for at in (next..end * height).step_by(2048) {
            slots.narrow(0, 0, end * height).store_at(constant(-1, shape), [at]);
        }
        for at in (first..end).step_by(2048) {
            owners.narrow(0, 0, end).store_at(constant(own, shape), [at]);
        }
    }

    /// Gives the row of `x` that each slot reads, if `sharing` slots in a row read the same one.
    fn sources<const N: i32>(slots: Tile<i32, { [N] }>, sharing: i32) -> Tile<i32, { [N] }> {
        slots.map(move |slot| if slot < 0 { -1 } else { slot / sharing.max(1) })
    }

    /// Multiplies the input of each slot by its expert's weights.
    #[cutile::entry]
    fn expert_matmul<E: ElementType, const BM: i32, const BN: i32, const BK: i32>(
        out: &ScatterTensor<E, { [-1, -1] }>,
        x: &Tensor<E, { [-1, -1] }>,
        weights: &Tensor<E, { [-1, -1, -1] }>,
        slots: &Tensor<i32, { [-1] }>,
        owners: &Tensor<i32, { [-1] }>,
        sharing: i32,
    ) {
        let (column, block, _) = get_tile_block_id();
        let (slots, expert) = (slots.load_tile(const_shape![BM], [block]), element(owners, block));
        let (rows, mut total) = (sources(slots, sharing), constant(0.0f32, const_shape![BM, BN]));
        for k in 0..if expert < weights.shape()[0] { ceil_div(x.shape()[1], BK) } else { 0 } {
            let part = weights.load_tile(const_shape![1, BK, BN], [expert, k, column]).reshape(const_shape![BK, BN]);
            total = mma(x.gather_rows(rows, const_shape![BM, BK], BK * k), part, total);
        }
        out.scatter_rows(slots, total.cast(), BN * column);
    }

    /// Sums `a[slot / a_sharing]ᵀ · b[slot / b_sharing]` over each expert's slots. `starts` has its first tile.
    #[cutile::entry]
    fn expert_weights_grad<E: ElementType, const BM: i32, const BN: i32, const BK: i32>(
        out: &mut Tensor<E, { [1, BM, BN] }>,
        a: &Tensor<E, { [-1, -1] }>,
        b: &Tensor<E, { [-1, -1] }>,
        slots: &Tensor<i32, { [-1] }>,
        starts: &Tensor<i32, { [-1] }>,
        height: i32,
        a_sharing: i32,
        b_sharing: i32,
    ) {
        let (expert, row, column) = get_tile_block_id();
        let mut total = constant(0.0f32, const_shape![BM, BN]);
        for k in element(starts, expert) * height / BK..element(starts, expert + 1) * height / BK {
            let slots = slots.load_tile(const_shape![BK], [k]);
            let left = a.gather_rows(sources(slots, a_sharing), const_shape![BK, BM], BM * row);
            let right = b.gather_rows(sources(slots, b_sharing), const_shape![BK, BN], BN * column);
            total = mma(left.transpose(), right, total);
        }
        out.store(total.cast().reshape(const_shape![1, BM, BN]));
    }
}
