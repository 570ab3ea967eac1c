//! Attention with any of a mask, lengths, a window and a soft cap, and with values of a size of their own.
//!
//! An output's first axis runs over batch and heads. If `RAGGED`, each sequence has only as many keys as `lengths`
//! says. `MASK_ROWS` is 0 for no mask, 1 for a mask that all queries share, and otherwise more.

#[cutile::module]
mod masked_attention {
    use crate::careful::has_large_lse;
    use crate::flash::*;
    use cutile::core::*;

    /// Holds the options of a call that only some instances look at.
    struct Options<'a, M, L> {
        mask: Option<&'a Heads<M>>,
        lengths: Option<&'a Tensor<L, { [-1] }>>,
        causal: bool,
        window: i32,
        scale: f32,
        cap: f32,
    }

    impl<'a, M: ElementType, L: ElementType> Options<'a, M, L> {
        /// Calls `work` with the scoring, the keys and the values of one sequence.
        fn apply<E: ElementType, T, const MASK_ROWS: i32, const RAGGED: bool, const CAPPED: bool>(
            self,
            sequence: i32,
            (q, k, v): (&Heads<E>, &Heads<E>, &Heads<E>),
            work: impl FnOnce(Scoring<'a, M>, &Heads<E>, &Heads<E>) -> T,
        ) -> T {
            let room = k.shape()[2];
            let keys = if RAGGED { length_of(self.lengths.unwrap(), sequence, room) } else { room };
            let band = Band { queries: q.shape()[2], keys, causal: self.causal, window: Some(self.window) };
            let mask =
                (MASK_ROWS > 0).then(|| Mask::Tensor { tensor: self.mask.unwrap(), varies_by_query: MASK_ROWS > 1 });
            let scoring = Scoring { band, scale: self.scale, cap: CAPPED.then_some(self.cap), mask };
            if RAGGED { work(scoring, &k.narrow(2, 0, keys), &v.narrow(2, 0, keys)) } else { work(scoring, k, v) }
        }
    }

    /// If `SPREAD`, the keys are split along the grid's last axis, as in Flash-Decoding (Dao and others, 2023), and
    /// `merge_attention` must combine the results.
    #[cutile::entry]
    fn masked_attention<
        E: ElementType,
        O: ElementType,
        M: ElementType,
        L: ElementType,
        const BM: i32,
        const BN: i32,
        const D: i32,
        const DV: i32,
        const MASK_ROWS: i32,
        const RAGGED: bool,
        const CAPPED: bool,
        const SPREAD: bool,
    >(
        out: &mut Tensor<O, { [1, BM, DV] }>,
        lse: &mut Tensor<f32, { [1, BM, 1] }>,
        q: &Tensor<E, { [-1, -1, -1, -1] }>,
        k: &Tensor<E, { [-1, -1, -1, -1] }>,
        v: &Tensor<E, { [-1, -1, -1, -1] }>,
        mask: Option<&Tensor<M, { [-1, -1, -1, -1] }>>,
        lengths: Option<&Tensor<L, { [-1] }>>,
        causal: bool,
        window: i32,
        scale: f32,
        cap: f32,
    ) {
        let (head, (_, query_tile, part)) = (Head::of_block(q), get_tile_block_id());
        let (key_head, options) = (head.of_keys(q, k), Options { mask, lengths, causal, window, scale, cap });
        let (result, sums) = options.apply::<E, _, MASK_ROWS, RAGGED, CAPPED>(head.0, (q, k, v), |scoring, k, v| {
            let tiles = scoring.band.key_tiles::<BM, BN>(query_tile);
            let tiles = if SPREAD { part_of(&tiles, part, get_num_tile_blocks().2) } else { tiles };
            let keys = |tile| key_head.rows::<E, BN, D>(k, tile);
            let values = |tile| key_head.rows::<E, BN, DV>(v, tile);
            attend(scoring, (head, query_tile), head.rows::<E, BM, D>(q, query_tile), keys, values, tiles)
        });
        out.store(result.cast().reshape(const_shape![1, BM, DV]));
        lse.store(sums.reshape(const_shape![1, BM, 1]));
    }

    /// Combines one query's attention to each of at most `P` parts of its keys.
    #[cutile::entry]
    fn merge_attention<E: ElementType, const P: i32, const DV: i32>(
        out: &mut Tensor<E, { [1, DV] }>,
        lse: &mut Tensor<f32, { [1, 1] }>,
        part_outs: &Tensor<f32, { [-1, -1, -1] }>,
        part_lses: &Tensor<f32, { [-1, -1] }>,
    ) {
        let (query, row, shape) = (get_tile_block_id().0, const_shape![1, P], const_shape![P, DV]);
        let outs = part_outs.load_tile(const_shape![1, P, DV], [query, 0, 0]).reshape(shape);
        let lses = part_lses.load_tile(row, [query, 0]).padded(f32::NEG_INFINITY);
        let top = max_tile(lses.row_max(), constant(f32::MIN, const_shape![1, 1]));
        let weights = exp(lses - top.broadcast(row));
        let sum = weights.row_sum();
        let shares = weights * sum.map(|sum| if sum > 0.0 { sum.recip() } else { 0.0 }).broadcast(row);
        let total: Tile<f32, { [1, DV] }> = reduce_sum(outs * shares.reshape(const_shape![P, 1]).broadcast(shape), 0);
        out.store(total.cast());
        lse.store(top + log(sum));
    }

    /// Computes the gradient of a tile of queries, and the levels and the means for `masked_attention_grad_kv`.
    #[cutile::entry]
    fn masked_attention_grad_q<
        E: ElementType,
        M: ElementType,
        L: ElementType,
        const BM: i32,
        const BN: i32,
        const D: i32,
        const DV: i32,
        const MASK_ROWS: i32,
        const RAGGED: bool,
        const CAPPED: bool,
    >(
        grad_q: &mut Tensor<E, { [1, BM, D] }>,
        levels: &mut Tensor<f32, { [1, BM] }>,
        means: &mut Tensor<f32, { [1, BM] }>,
        grad: &Tensor<E, { [-1, -1, -1, -1] }>,
        out: &Tensor<E, { [-1, -1, -1, -1] }>,
        lse: &Tensor<f32, { [-1, -1] }>,
        q: &Tensor<E, { [-1, -1, -1, -1] }>,
        k: &Tensor<E, { [-1, -1, -1, -1] }>,
        v: &Tensor<E, { [-1, -1, -1, -1] }>,
        mask: Option<&Tensor<M, { [-1, -1, -1, -1] }>>,
        lengths: Option<&Tensor<L, { [-1] }>>,
        causal: bool,
        window: i32,
        scale: f32,
        cap: f32,
    ) {
        let (head, options) = (Head::of_block(q), Options { mask, lengths, causal, window, scale, cap });
        let result = options.apply::<E, _, MASK_ROWS, RAGGED, CAPPED>(head.0, (q, k, v), |scoring, k, v| {
            let (place, lse) = ((head, get_tile_block_id().1), lse.load_tile_like(levels));
            Backward { scoring, grad, q, k, v }.of_queries::<BM, BN, D, DV>(place, out, lse, |level, mean| {
                levels.store(level);
                means.store(mean);
            })
        });
        grad_q.store(result.reshape(const_shape![1, BM, D]));
    }

    /// Computes the gradients of a tile of keys and of their values.
    #[cutile::entry]
    fn masked_attention_grad_kv<
        E: ElementType,
        M: ElementType,
        L: ElementType,
        const BM: i32,
        const BN: i32,
        const D: i32,
        const DV: i32,
        const MASK_ROWS: i32,
        const RAGGED: bool,
        const CAPPED: bool,
    >(
        grad_k: &mut Tensor<E, { [1, BN, D] }>,
        grad_v: &mut Tensor<E, { [1, BN, DV] }>,
        grad: &Tensor<E, { [-1, -1, -1, -1] }>,
        levels: &Tensor<f32, { [-1, -1] }>,
        means: &Tensor<f32, { [-1, -1] }>,
        q: &Tensor<E, { [-1, -1, -1, -1] }>,
        k: &Tensor<E, { [-1, -1, -1, -1] }>,
        v: &Tensor<E, { [-1, -1, -1, -1] }>,
        mask: Option<&Tensor<M, { [-1, -1, -1, -1] }>>,
        lengths: Option<&Tensor<L, { [-1] }>>,
        causal: bool,
        window: i32,
        scale: f32,
        cap: f32,
    ) {
        let (head, options) = (Head::of_block(k), Options { mask, lengths, causal, window, scale, cap });
        let results = options.apply::<E, _, MASK_ROWS, RAGGED, CAPPED>(head.0, (q, k, v), |scoring, k, v| {
            let (place, kept) = ((head, get_tile_block_id().1), kept_by_head(q, levels, means));
            Backward { scoring, grad, q, k, v }.of_keys::<BM, BN, D, DV>(place, true, kept, no_share())
        });
        grad_k.store(results.0.reshape(const_shape![1, BN, D]));
        grad_v.store(results.1.reshape(const_shape![1, BN, DV]));
    }

    /// Does the work of `attention_grad_careful`.
    #[cutile::entry]
    fn masked_attention_grad_careful<
        E: ElementType,
        M: ElementType,
        L: ElementType,
        const B: i32,
        const D: i32,
        const DV: i32,
        const GROUP: i32,
        const MASK_ROWS: i32,
        const RAGGED: bool,
        const CAPPED: bool,
    >(
        grad_q: &mut Tensor<E, { [GROUP, -1, D] }>,
        grad_k: &mut Tensor<E, { [1, -1, D] }>,
        grad_v: &mut Tensor<E, { [1, -1, DV] }>,
        statistics: &mut Tensor<f32, { [GROUP, 3, -1] }>,
        grad: &Tensor<E, { [-1, -1, -1, -1] }>,
        _out: &Tensor<E, { [-1, -1, -1, -1] }>,
        lse: &Tensor<f32, { [-1, -1] }>,
        q: &Tensor<E, { [-1, -1, -1, -1] }>,
        k: &Tensor<E, { [-1, -1, -1, -1] }>,
        v: &Tensor<E, { [-1, -1, -1, -1] }>,
        mask: Option<&Tensor<M, { [-1, -1, -1, -1] }>>,
        lengths: Option<&Tensor<L, { [-1] }>>,
        causal: bool,
        window: i32,
        scale: f32,
        cap: f32,
    ) {
        if has_large_lse::<E>(lse, GROUP) {
            let options = Options { mask, lengths, causal, window, scale, cap };
            options.apply::<E, _, MASK_ROWS, RAGGED, CAPPED>(Head::of_block(k).0, (q, k, v), |scoring, k, v| {
                Backward { scoring, grad, q, k, v }.replace::<B, D, DV, GROUP>(grad_q, grad_k, grad_v, statistics)
            });
        }
    }
}
