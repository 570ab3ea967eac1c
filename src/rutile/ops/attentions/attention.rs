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
        let (result, lse) = attend(scoring, (head, query_tile), queries, keys, values, (tiles, 1));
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

    /// Says whether an `lse` has too few digits after the point to give weights as accurate as `E`.
    fn is_large<E>(lse: f32) -> bool {
        lse.is_finite() & (lse.abs() > if size_of::<E>() == 4 { 64.0 } else { 1024.0 })
    }

    /// Says whether any query of this block's `group` heads has a large `lse`.
    fn has_large_lse<E>(lse: &ByQuery, group: i32) -> bool {
        let (first, shape) = (get_tile_block_id().0 * group, const_shape![1, 4096]);
        let (tiles, mut counts) = (lse.partition(shape).with_padding(0.0), constant(0i32, shape));
        for head in first..first + group {
            for tile in 0..num_tiles(&tiles, 1) {
                counts = counts + tiles.load([head, tile]).map(|lse| i32::from(is_large::<E>(lse)));
            }
        }
        tile_to_scalar::<i32, i32>(counts.row_sum().reshape(const_shape![])) != 0
    }

    /// Computes the gradients again for one head of keys and its `GROUP` heads of queries, if any has a large `lse`.
    ///
    /// It runs after the other two kernels and takes all their inputs, but trusts neither `out` nor `lse`. A weight is
    /// `exp2((score - top) * rate - level)` here, where `top` is the query's largest score. The weighted mean of the
    /// gradients of the weights comes from the products that it is later subtracted from, so the two cancel exactly
    /// where one key has all the weight. `statistics` is a workspace for each query's top, level and mean.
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
        if !has_large_lse::<E>(lse, GROUP) {
            return;
        }
        let (own, (sign, rate)) = (Head::of_block(k), sign_and_rate(scale));
        let (shape, column, row) = (const_shape![B, B], const_shape![B, 1], const_shape![1, 1, B]);
        let (zeros, slab_tile) = (constant(0.0f32, const_shape![B, D]), const_shape![1, B, D]);
        let (band, query_tiles) = (plain(q, k, CAUSAL, scale).band, ceil_div(q.shape()[2], B));
        let head = |member| Head(own.0, own.1 * GROUP + member);
        // Each pass gets its scores from this one place, so that all of them round alike.
        let products = |member, query_tile, key_tile| {
            let product = |left, right| {
                let left = head(member).rows::<E, B, D>(left, query_tile);
                mma(left, own.rows::<E, B, D>(right, key_tile).transpose(), constant(0.0f32, shape))
            };
            (band.hide((query_tile, key_tile), product(q, k) * sign, f32::NEG_INFINITY), product(grad, v))
        };
        let weights_and_grad_scores = |member, query_tile, key_tile, statistics: [Tile<f32, { [B, 1] }>; 3]| {
            let [top, level, mean] = statistics.map(|each| each.broadcast(shape));
            let (scores, grad_weights) = products(member, query_tile, key_tile);
            let weights = exp2((scores - top) * rate - level, ftz::Enabled);
            (weights.cast::<E>(), (weights * (grad_weights - mean)).cast::<E>())
        };

        for iteration in 0..GROUP * query_tiles {
            let (member, query_tile) = (iteration / query_tiles, iteration % query_tiles);
            let key_tiles = band.key_tiles::<B, B>(query_tile).end;
            let mut top = constant(f32::MIN, column);
            let (mut sum, mut weighted_sum) = (constant(0.0f32, column), constant(0.0f32, column));
            for key_tile in 0..key_tiles {
                let (scores, grad_weights) = products(member, query_tile, key_tile);
                let new_top = max_tile(top, scores.row_max());
                let weights = exp2((scores - new_top.broadcast(shape)) * rate, ftz::Enabled);
                let shrink = exp2((top - new_top) * rate, ftz::Enabled);
                sum = sum * shrink + weights.row_sum();
                weighted_sum = weighted_sum * shrink + (weights * grad_weights).row_sum();
                top = new_top;
            }
            // The sum is at least 1, unless the query sees no key.
            let sum = max_tile(sum, constant(1.0, column));
            let found = [top, log2(sum), weighted_sum / sum];
            let mut saved = statistics.partition_mut(row);
            [0, 1, 2].map(|index| saved.store(found[index].reshape(row), [member, index as i32, query_tile]));

            let mut accumulator = zeros;
            for key_tile in 0..key_tiles {
                let (_, grad_scores) = weights_and_grad_scores(member, query_tile, key_tile, found);
                accumulator = mma(grad_scores, own.rows::<E, B, D>(k, key_tile), accumulator);
            }
            let result = (accumulator * scale).cast().reshape(slab_tile);
            grad_q.partition_mut(slab_tile).store(result, [member, query_tile, 0]);
        }

        for key_tile in 0..ceil_div(k.shape()[2], B) {
            let (mut for_keys, mut for_values) = (zeros, zeros);
            for iteration in 0..GROUP * query_tiles {
                let (member, query_tile) = (iteration / query_tiles, iteration % query_tiles);
                // A top and a level of `f32::MAX` leave no weight to a query past the end.
                let saved = statistics.partition(row).with_padding(f32::MAX);
                let found = [0, 1, 2].map(|index| saved.load([member, index, query_tile]).reshape(column));
                let (weights, grad_scores) = weights_and_grad_scores(member, query_tile, key_tile, found);
                for_values = mma(weights.transpose(), head(member).rows::<E, B, D>(grad, query_tile), for_values);
                for_keys = mma(grad_scores.transpose(), head(member).rows::<E, B, D>(q, query_tile), for_keys);
            }
            grad_k.partition_mut(slab_tile).store((for_keys * scale).cast().reshape(slab_tile), [0, key_tile, 0]);
            grad_v.partition_mut(slab_tile).store(for_values.cast().reshape(slab_tile), [0, key_tile, 0]);
        }
    }
}
