//! Attention over whole sequences, with or without the causal mask. `flash.rs` has the loops.
//!
//! An output's first axis runs over batch and heads. If `CAUSAL`, the last query sees every key, and each query before
//! it one fewer.
//!
//! By default the gradients take two kernels that each work out the weights again: one for a tile of queries, and then
//! one for a tile of keys. No sum then depends on the order in which blocks run. `attention_grad_atomic` does without
//! the first, and so takes five products in place of seven. A last kernel replaces the results for any head whose
//! scores are too large for the others, and usually does nothing.

#[cutile::module]
mod attention {
    use crate::careful::has_large_lse;
    use crate::flash::*;
    use cutile::core::*;

    fn plain<E: ElementType>(q: &Heads<E>, k: &Heads<E>, causal: bool, scale: f32) -> Scoring<'static, bool> {
        let band = Band { queries: q.shape()[2], keys: k.shape()[2], causal, window: None };
        Scoring { band, scale, cap: None, mask: None }
    }

    /// Stores the attention of this block's queries, and gives the logarithm of each one's sum of exponentials.
    fn store<E: ElementType, const BM: i32, const BN: i32, const D: i32, const CAUSAL: bool>(
        out: &mut Tensor<E, { [1, BM, D] }>,
        (q, k, v): (&Heads<E>, &Heads<E>, &Heads<E>),
        scale: f32,
    ) -> Tile<f32, { [BM, 1] }> {
        let (head, query_tile, scoring) = (Head::of_block(q), get_tile_block_id().1, plain(q, k, CAUSAL, scale));
        let (key_head, tiles) = (head.of_keys(q, k), scoring.band.key_tiles::<BM, BN>(query_tile));
        let (keys, values) = (|tile| key_head.rows::<E, BN, D>(k, tile), |tile| key_head.rows::<E, BN, D>(v, tile));
        let queries = head.rows::<E, BM, D>(q, query_tile);
        let (result, lse) = attend(scoring, (head, query_tile), queries, keys, values, tiles);
        out.store(result.cast().reshape(const_shape![1, BM, D]));
        lse
    }

    #[cutile::entry]
    fn attention<E: ElementType, const BM: i32, const BN: i32, const D: i32, const CAUSAL: bool>(
        out: &mut Tensor<E, { [1, BM, D] }>,
        q: &Tensor<E, { [-1, -1, -1, -1] }>,
        k: &Tensor<E, { [-1, -1, -1, -1] }>,
        v: &Tensor<E, { [-1, -1, -1, -1] }>,
        scale: f32,
    ) {
        store::<E, BM, BN, D, CAUSAL>(out, (q, k, v), scale);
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
        lse.store(store::<E, BM, BN, D, CAUSAL>(out, (q, k, v), scale).reshape(const_shape![1, BM]));
    }

    /// Computes the gradient of a tile of queries.
    ///
    /// It also gives `attention_grad_kv` two numbers for each query: its `level`, which is `lse` to the base 2, and
    /// the weighted `mean` of the gradients of its weights.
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
        let backward = Backward { scoring: plain(q, k, CAUSAL, scale), grad, q, k, v };
        let (place, lse) = ((Head::of_block(q), get_tile_block_id().1), lse.load_tile_like(levels));
        let result = backward.of_queries::<BM, BN, D, D>(place, out, lse, |level, mean| {
            levels.store(level);
            means.store(mean);
        });
        grad_q.store(result.reshape(const_shape![1, BM, D]));
    }

    /// Computes the gradients of a tile of keys and of their values.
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
        let backward = Backward { scoring: plain(q, k, CAUSAL, scale), grad, q, k, v };
        let (place, kept) = ((Head::of_block(k), get_tile_block_id().1), kept_by_head(q, levels, means));
        let (for_keys, for_values) = backward.of_keys::<BM, BN, D, D>(place, false, kept, no_share());
        grad_k.store(for_keys.reshape(const_shape![1, BN, D]));
        grad_v.store(for_values.reshape(const_shape![1, BN, D]));
    }

    /// Gives `attention_grad_atomic` the levels and the means, and zeros to add to.
    #[cutile::entry]
    fn attention_grad_start<E: ElementType, const BM: i32, const D: i32>(
        sums: &mut Tensor<f32, { [1, BM / 8, 8 * D] }>,
        levels: &mut Tensor<f32, { [1, BM] }>,
        means: &mut Tensor<f32, { [1, BM] }>,
        grad: &Tensor<E, { [-1, -1, -1, -1] }>,
        out: &Tensor<E, { [-1, -1, -1, -1] }>,
        lse: &Tensor<f32, { [-1, -1] }>,
    ) {
        let own = |of| Head::of_block(grad).rows::<E, BM, D>(of, get_tile_block_id().1);
        let (mean, level) =
            (mean_gradient(own(grad), own(out)), lse.load_tile_like(levels) * core::f32::consts::LOG2_E);
        sums.store(constant(0.0, const_shape![1, BM / 8, 8 * D]));
        levels.store(level);
        means.store(mean.reshape(const_shape![1, BM]));
    }

    /// Does the work of `attention_grad_kv`, and adds its keys' share of the queries' gradients to `sums`, unscaled.
    /// It has no causal mask. `RAGGED` says that the keys do not fill their last tile.
    ///
    /// A row of `sums` is for 8 queries. It has them in blocks of 8 x 16, each in the order in which a warp holds the
    /// result of a product, so that one instruction adds to 512 consecutive bytes.
    #[cutile::entry]
    fn attention_grad_atomic<E: ElementType, const BM: i32, const BN: i32, const D: i32, const RAGGED: bool>(
        grad_k: &mut Tensor<E, { [1, BN, D] }>,
        grad_v: &mut Tensor<E, { [1, BN, D] }>,
        sums: &AtomicTensor<f32, { [-1, -1, -1] }>,
        grad: &Tensor<E, { [-1, -1, -1, -1] }>,
        q: &Tensor<E, { [-1, -1, -1, -1] }>,
        k: &Tensor<E, { [-1, -1, -1, -1] }>,
        v: &Tensor<E, { [-1, -1, -1, -1] }>,
        levels: &Tensor<f32, { [-1, -1] }>,
        means: &Tensor<f32, { [-1, -1] }>,
        scale: f32,
    ) {
        let backward = Backward { scoring: plain(q, k, false, scale), grad, q, k, v };
        let (place, kept) = ((Head::of_block(k), get_tile_block_id().1), kept_by_head(q, levels, means));
        let add = |head: Head, tile, share: Tile<f32, { [BM, D] }>| {
            let blocks: Tile<f32, { [BM / 8, D / 16, 8, 4, 2, 2] }> =
                permute(share.reshape(const_shape![BM / 8, 8, D / 16, 2, 4, 2]), const_array![0, 2, 1, 4, 3, 5]);
            let start = [head.0 * q.shape()[1] + head.1, tile * (BM / 8), 0];
            sums.add_at(blocks.reshape(const_shape![1, BM / 8, 8 * D]), start);
        };
        let (for_keys, for_values) = backward.of_keys::<BM, BN, D, D>(place, RAGGED, kept, Some(add));
        grad_k.store(for_keys.reshape(const_shape![1, BN, D]));
        grad_v.store(for_values.reshape(const_shape![1, BN, D]));
    }

    /// Turns the sums of `attention_grad_atomic` into the queries' gradients.
    #[cutile::entry]
    fn attention_grad_finish<E: ElementType, const BM: i32, const D: i32>(
        grad_q: &mut Tensor<E, { [1, BM, D] }>,
        sums: &Tensor<f32, { [-1, -1, -1] }>,
        scale: f32,
    ) {
        let (head, tile, _) = get_tile_block_id();
        let blocks = sums.load_tile(const_shape![1, BM / 8, 8 * D], [head, tile, 0]) * scale;
        let rows: Tile<f32, { [BM / 8, 8, D / 16, 2, 4, 2] }> =
            permute(blocks.reshape(const_shape![BM / 8, D / 16, 8, 4, 2, 2]), const_array![0, 2, 1, 4, 3, 5]);
        grad_q.store(rows.reshape(const_shape![1, BM, D]).cast());
    }

    /// Computes the gradients again for one head of keys and its `GROUP` heads of queries, if any has a large `lse`.
    ///
    /// It runs after the other kernels, and takes all their inputs.
    #[cutile::entry]
    fn attention_grad_careful<E: ElementType, const B: i32, const D: i32, const GROUP: i32, const CAUSAL: bool>(
        grad_q: &mut Tensor<E, { [GROUP, -1, D] }>,
        grad_k: &mut Tensor<E, { [1, -1, D] }>,
        grad_v: &mut Tensor<E, { [1, -1, D] }>,
        statistics: &mut Tensor<f32, { [GROUP, 3, -1] }>,
        grad: &Tensor<E, { [-1, -1, -1, -1] }>,
        q: &Tensor<E, { [-1, -1, -1, -1] }>,
        k: &Tensor<E, { [-1, -1, -1, -1] }>,
        v: &Tensor<E, { [-1, -1, -1, -1] }>,
        _out: &Tensor<E, { [-1, -1, -1, -1] }>,
        lse: &Tensor<f32, { [-1, -1] }>,
        scale: f32,
    ) {
        if has_large_lse::<E>(lse, GROUP) {
            let backward = Backward { scoring: plain(q, k, CAUSAL, scale), grad, q, k, v };
            backward.replace::<B, D, D, GROUP>(grad_q, grad_k, grad_v, statistics);
        }
    }
}
